"""The traits by which a run is known, and how two runs differ in them."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nbenv._checkpoints.identity import samples
from nbenv._checkpoints.identity.samples import Sample

Sort = Literal["code", "class", "setting", "seed", "data", "array", "weights"]
CODE, TEMPORARIES, ITEMS = "the loop's code", "the loop's temporaries", "the items"


class Live(NamedTuple):
    """What only the process that has found a trait knows of it."""

    label: str = ""  # its name with the keys of dicts
    variable: str = ""
    place: tuple[Any, Any] | None = None  # what holds it, with the key or the attribute
    first_part: Callable[[int], "Trait"] | None = None  # describes so many of the first items
    subset: Any = None  # whose indices it is
    array: int = 0  # an id
    checksum: int | None = None  # of a few of that array's values
    is_a_buffer: bool = False
    known_by: tuple[object, ...] = ()  # the records of trained arrays that have one like it


@dataclass
class Trait:
    """One thing that decides a run's result. It holds none of the user's texts, since it is saved."""

    sort: Sort
    sums: list[str]  # it is the same as another if they have one in common
    shown: Any = None  # a number, or the name of a class, a shape or a library's option
    is_required: bool = False  # it is a difference if only one of two runs has it
    length: int | None = None  # of data that may get more items at its end
    sample: Sample | None = None
    may_be_drawn: bool = False  # it may differ by chance, which does no harm if the checkpoint has it
    is_saved: bool = False
    is_trained: bool = False
    is_loaded: bool = False  # at least some of its model's weights are from a file
    draws: str | None = None  # a sum of what torch has drawn since a seed that came before it
    live: Live = field(default=Live(), compare=False, repr=False)

    def as_data(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None and name != "live"}
        return {name: value for name, value in given.items() if value is not False or name == "shown"}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Trait":
        return cls(**{**data, "sample": data.get("sample") and Sample(*data["sample"])})


class Difference(NamedTuple):
    name: str
    saved: Trait | None
    now: Trait | None
    words: str = ""  # for a difference in the items, which is no trait's

    @property
    def sort(self) -> str:
        trait = self.now or self.saved
        return trait.sort if trait else "items"

    @property
    def variable(self) -> str:
        return (self.now and self.now.live.variable) or re.split(r"[.\[]", self.name)[0]


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


def differences(saved: Mapping[str, Trait], now: Mapping[str, Trait], *, is_same_machine: bool) -> list[Difference]:
    """Lists the traits that differ, without the parts of what has become another class."""
    found = []
    for name in {**now, **saved}:
        old, new = saved.get(name), now.get(name)
        if not _are_alike(old, new, is_same_machine) if old and new else _is_missed(name, saved, now):
            found.append(Difference(name, old, new))
    found += _loaded_from_another_file(saved, now)
    replaced = tuple(f"{each.name}{sign}" for each in found if each.sort == "class" for sign in ".[")
    return [each for each in found if not each.name.startswith(replaced)]


def _loaded_from_another_file(saved: Mapping[str, Trait], now: Mapping[str, Trait]) -> Iterator[Difference]:
    """A model that has been loaded may have a new head, but not all of its weights can differ by chance."""
    by_variable: dict[str, list[tuple[Difference, bool]]] = {}
    for name, new in now.items():
        if (
            (old := saved.get(name))
            and (old.is_loaded or new.is_loaded)
            and old.sample
            and new.sample
            and new.sample.is_uneven
        ):
            is_same = samples.are_the_same(old.sample, new.sample, is_same_machine=False)
            by_variable.setdefault(new.live.variable, []).append((Difference(name, old, new), is_same))
    return (each[0][0] for each in by_variable.values() if not any(is_same for _, is_same in each))


def _is_missed(name: str, saved: Mapping[str, Trait], now: Mapping[str, Trait]) -> bool:
    """A layer or a method that only one run has counts if both have its owner. Other code shows in what calls it."""
    trait, owner = saved.get(name) or now[name], re.sub(r"\.[^.]*$", "", name)
    return trait.is_required and (owner == name or (owner in saved and owner in now))


def _are_alike(old: Trait, new: Trait, is_same_machine: bool) -> bool:
    if new.live.first_part and old.length is not None and new.length is not None and old.length < new.length:
        new = new.live.first_part(old.length)
    if type(old.shown) is float and type(new.shown) is float:
        return math.isclose(old.shown, new.shown, rel_tol=1e-6 if is_same_machine else 1e-5)
    if new.live.subset is not None and old.may_be_drawn and new.may_be_drawn and old.length == new.length:
        return True
    if set(old.sums).isdisjoint(new.sums):
        return False
    # An array that the loop fills may begin with whatever was in its memory.
    if old.sample and new.sample and not old.is_saved and samples.differ_elsewhere(old.sample, new.sample):
        return False
    if (
        not old.sample
        or not new.sample
        or samples.are_the_same(old.sample, new.sample, is_same_machine=is_same_machine)
    ):
        return True
    has_the_same_draws = old.draws is not None and old.draws == new.draws
    is_excused = old.is_saved and old.may_be_drawn and new.may_be_drawn and not has_the_same_draws
    return is_excused and samples.may_be_two_draws(old.sample, new.sample)
