"""Where a value is in a state, and what is remembered about those key paths."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbenv._checkpoints.state.tensor_copies import deep_copy


class KeyPath(NamedTuple):
    """The way to a value, as the user would type it. It is the same in the run that saves and the one that resumes."""

    short: str  # such as 'history'['loss'][0]
    text: str  # such as state['history']['loss'][0]
    in_sequence: bool = False  # below an item of a list or a deque, which may be another item by now
    in_object: bool = False  # below an object that is handed its state, and moves it where it needs it
    fills: bool = True  # false where the live value is only a pattern for the restored one
    is_lent: bool = False  # true where the object only reads the tensors, which may therefore stay in the file

    @classmethod
    def of(cls, name: str) -> KeyPath:
        return cls(repr(name), f"state[{name!r}]")

    def __str__(self) -> str:
        return self.text

    def then(self, step: str) -> KeyPath:
        return KeyPath(self.short + step, self.text + step, self.in_sequence, self.in_object, self.fills, self.is_lent)

    def key(self, key: object) -> KeyPath:
        return self.then(f"[{key!r}]")

    def item(self, index: int) -> KeyPath:
        return KeyPath(
            f"{self.short}[{index}]", f"{self.text}[{index}]", True, self.in_object, self.fills, self.is_lent
        )

    def inside(self, step: str) -> KeyPath:
        return self.then(step)._replace(in_object=True, fills=False)


@dataclass
class Start:
    """How the state looked when it was given, by key path. That tells the run's changes from an edit's."""

    trainable_only: bool
    keys: dict[str, Collection[Any]] = field(default_factory=dict)  # of each dict
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of each list, deque and immutable array
    objects: set[str] = field(default_factory=set)  # their key paths, and the signatures of pytrees
    fingerprints: dict[str, dict[str, str]] = field(default_factory=dict)  # of each model's weights, by name
    read_only: dict[str, dict[str, str]] = field(default_factory=dict)  # the same, of those that cannot be loaded
    removed: set[str] = field(default_factory=set)  # the keys that the run had deleted before it was resumed
    slices: dict[str, Any] = field(default_factory=dict)  # the arrays and tensors that are part of a larger one


@dataclass
class Notes:
    """What a checkpoint says of its key paths, beside their values."""

    objects: dict[str, str] = field(default_factory=dict)  # the class of each object that is stored as plain data
    devices: dict[str, str] = field(default_factory=dict)  # of each tensor that was not on the CPU
    removed: list[str] = field(default_factory=list)  # the keys that the run has deleted
    shrunk: list[str] = field(default_factory=list)  # the lists and deques that it has taken items from
    replaced: list[str] = field(default_factory=list)  # the slices that it has put something else in the place of


class SavedState(dict[str, Any]):
    """What was read from a checkpoint, by name. One that has no notes does not tell which values were one object."""

    notes: Notes | None = None
    held: dict[str, Any]  # this rank's own generators, by key path
    mapped: Sequence[Any] = ()  # the tensors, whose values are read from the file as they are used

    def let_go_of_the_file(self) -> None:
        """Copies the tensors to RAM."""
        storages: dict[int, Any] = {}
        for tensor in self.mapped:
            tensor.data = deep_copy(tensor.detach(), storages)
        self.mapped = ()
