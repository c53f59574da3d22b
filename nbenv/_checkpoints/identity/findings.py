"""What a survey of a loop has found so far, and the values that it has yet to look at."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbenv._checkpoints.identity.traits import Trait, digest_of


class Way(NamedTuple):
    """How a value is reached."""

    name: str  # such as `model.fc.weight`. The keys of dicts are hidden in it, since they may be the user's data
    label: str  # the same, as the user would type it
    variable: str
    last: str = ""  # the variable or the attribute that holds it
    place: tuple[Any, Any] | None = None  # what holds it, with the key or the attribute
    library: str = ""  # the module of the object that holds it, unless that is the user's
    may_grow: bool = False
    is_one_of_many: bool = False
    is_required: bool = False

    @classmethod
    def from_variable(cls, name: str, **others: Any) -> "Way":
        return cls(name, name, name, name.rpartition(".")[2], **others)

    def on(self, step: str, label: str | None = None, **others: Any) -> "Way":
        given = {"last": "", "place": None, "is_required": False, **others}
        return self._replace(name=self.name + step, label=self.label + (step if label is None else label), **given)

    def to_attribute(self, name: str, owner: Any = None, **others: Any) -> "Way":
        return self.on(f".{name}", last=name, place=None if owner is None else (owner, name), **others)


class Findings:
    def __init__(self) -> None:
        self.traits: dict[str, Trait] = {}
        self._waiting: deque[tuple[Any, Way]] = deque()
        self._if_needed: list[tuple[Callable[[], bool], Any, Way]] = []

    def note(self, trait: Trait | None, way: Way) -> None:
        if trait is None:
            return
        name = way.name
        while name in self.traits and self.traits[name].sums != trait.sums:  # a local and a global may have one name
            name += "'"
        trait.live = trait.live._replace(label=way.label, variable=way.variable, place=way.place)
        trait.is_required |= way.is_required
        self.traits.setdefault(name, trait)

    def note_a_class(self, name: str, way: Way) -> None:
        self.note(Trait("class", [digest_of(name)], name), way)

    def add(self, value: Any, way: Way) -> None:
        self._waiting.append((value, way))

    def add_if(self, is_needed: Callable[[], bool], value: Any, way: Way) -> None:
        """Adds a value as soon as some code that has been found needs it."""
        self._if_needed.append((is_needed, value, way))

    def clear(self) -> None:
        """Drops the user's values at once, which would otherwise wait for the collector."""
        self.traits, self._if_needed = {}, []

    def waiting(self) -> Iterator[tuple[Any, Way]]:
        """Yields the values, also those that are added meanwhile, the nearest to a variable first."""
        while self._waiting:
            while self._waiting:
                yield self._waiting.popleft()
            undecided, self._if_needed = self._if_needed, []
            for is_needed, value, way in undecided:
                if is_needed():
                    self.add(value, way)
                else:
                    self.add_if(is_needed, value, way)
