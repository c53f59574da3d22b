"""Notices that a cell has been edited since its checkpoint: it compares the objects, as they looked when new."""

import json
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._base.log import failing_alone
from nbenv._base.words import listing
from nbenv._checkpoints.loop.in_force import Edited, InForce
from nbenv._checkpoints.loop.object_settings import (
    KIND,
    Settings,
    describe,
    has_scheduler,
    holders,
    number_in_text,
    rates,
)

_MOST_TOLD = 6
_ABSENT = "absent"
_FOLLOW_A_SETTING = {"T_0": ("T_i",)}  # what a scheduler has worked out from one


class KnownObject:
    """What is remembered of one object of a state, for as long as it lives."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._settings = name, settings
        self.is_surely_new = True
        self.is_used = False  # it has been saved, restored or trained in a loop
        self.rates: dict[str, float] = {}  # an optimizer's, by part, as nbenv last saw them
        self.are_rates_final = False  # nothing has trained since
        self.numbers: dict[str, Any] = {}  # a Trainer's callback's, before it was used

    def note_rates(self, value: object, *, is_final: bool) -> None:
        self.rates, self.are_rates_final = rates(self.name, value), is_final

    def settings(self, name: str) -> Settings:
        """How it looked when it was first seen, under the name that it has in this state."""
        return {name + part.removeprefix(self.name): values for part, values in self._settings.items()}


def recognise(
    name: str, value: object, by_id: MutableMapping[int, KnownObject], container_ids: set[int]
) -> KnownObject:
    """Returns the record of an object, and describes the object if it is new. It does not keep the object alive.

    The caller must hold the record for no longer than it holds the object, since an id is used again.
    """
    if known := by_id.get(id(value)):
        return known
    known = by_id[id(value)] = KnownObject(name, _described(name, value))
    known.note_rates(value, is_final=False)
    try:
        weakref.finalize(value, lambda record: None, known)  # which keeps the record while the object lives
    except TypeError:  # a list or a dict cannot be followed, so one with a familiar id may be an old one
        known.is_surely_new = id(value) not in container_ids
        known.is_used = not known.is_surely_new and isinstance(value, list) and bool(value)
        container_ids.add(id(value))
    return known


class Edit(NamedTuple):
    part: str
    setting: str
    before: str
    now: str
    is_used: bool  # restoring has left it as the cell has it
    places: list[Edited] | None = None  # of an optimizer's or a scheduler's, which a checkpoint would override
    words: str = ""  # for what traits have shown
    cause: str = ""  # a sentence on what else than an edit it may be


def find_edits(began: Settings, known: Mapping[str, KnownObject], restored: Mapping[str, Any]) -> list[Edit]:
    """Compares the settings that a run began with to those of the objects, into which it has just been restored."""
    edits = []
    for name, value in restored.items():
        after = _described(name, value, as_built=False)
        for part, setting, before, now in _differences(_parts_of(name, began), known[name].settings(name)):
            used = after.get(part, {}).get(setting, _ABSENT)
            # What the run itself changes may only be further on, in a list or a dict that has been used before.
            if known[name].is_surely_new or used == before:
                edits.append(Edit(part, setting, before, now, is_used=used == now))
    return edits


def before_a_restore(began: Settings, known: Mapping[str, KnownObject], objects: Mapping[str, Any]) -> list[Edit]:
    """Compares the settings that a run began with to those of the objects, before anything is restored."""
    edits, held = [], holders(objects)
    for name in objects:
        if began and name in held and not _parts_of(name, began):
            edits.append(Edit(name, KIND, _ABSENT, type(objects[name]).__name__, is_used=True))
        for part, setting, before, now in _differences(_parts_of(name, began), known[name].settings(name)):
            if part in held or known[name].is_surely_new:
                places = _places(held, part, setting, number_in_text(before))
                edits.append(Edit(part, setting, before, now, is_used=places is None, places=places))
    return edits


def _places(held: Mapping[str, Any], part: str, setting: str, before: float | None) -> list[Edited] | None:
    holder = held.get(part)
    if setting == KIND or holder is None:
        return None if holder is None else []
    if not isinstance(holder, dict):
        is_overridden = setting == "learning_rate" or not hasattr(
            holder, "learning_rate"
        )  # Keras and MLX save no other
        following = [name for name in _FOLLOW_A_SETTING.get(setting, ("_schedule_phases",)) if hasattr(holder, name)]
        return [Edited(holder, name) for name in (setting, *following)] if is_overridden else None
    if setting != "lr" or "initial_lr" not in holder:
        return [Edited(holder, setting)]
    schedulers = [each for each in held.values() if hasattr(each, "base_lrs")]
    return [Edited(holder, "initial_lr", before), *(Edited(each, "base_lrs") for each in schedulers)]


def keeping(edits: Sequence[Edit], objects: Mapping[str, Any]) -> Callable[[], None]:
    """Is called before a restore, and returns what puts the edits in force after it."""
    in_force, before = InForce(place for edit in edits for place in edit.places or ()), holders(objects)
    return lambda: in_force.apply({id(before.get(part)): each for part, each in holders(objects).items()})


def edits_by_hand(known: Mapping[str, KnownObject], objects: Mapping[str, Any]) -> list[Edit]:
    """Lists the learning rates that have been set since nbenv saw them last, if no training has come between."""
    edits = []
    for name, value in objects.items():
        held = holders({known[name].name: value}) if known[name].are_rates_final else {}
        for part, rate in rates_set_by_hand(known, {name: value}).items() if held else ():
            edits.append(
                Edit(part, "lr", f"{known[name].rates[part]:.7g}", f"{rate:.7g}", False, [Edited(held[part], "lr")])
            )
    return edits


def sentence(edits: Sequence[Edit]) -> str:
    """Words edits, as in `optimizer's lr is 0.001 and was 0.01`."""
    clauses = []
    for edit in edits[:_MOST_TOLD]:
        name = edit.part if edit.setting in (KIND, "value") else f"{edit.part}'s {edit.setting}"
        is_hidden = "#" in (edit.now[:1], edit.before[:1])
        words = f"{name} has changed" if is_hidden else f"{name} is {edit.now} and was {edit.before}"
        clauses.append(edit.words or words)
    return listing(clauses)


def rates_set_by_hand(known: Mapping[str, KnownObject], objects: Mapping[str, Any]) -> dict[str, float]:
    """Finds the learning rates that have changed since nbenv saw them, where no scheduler can have done it."""
    return {
        part: rate
        for name, value in objects.items()
        for part, rate in rates(known[name].name, value).items()
        if rate != known[name].rates.get(part, rate) and (known[name].are_rates_final or not has_scheduler(objects))
    }


def overridden_rates(set_by_hand: Mapping[str, float], known: Mapping[str, KnownObject]) -> list[Edit]:
    """Lists those of the rates that a restore has just changed back."""
    restored = {part: rate for each in known.values() for part, rate in each.rates.items()}
    return [
        Edit(part, "lr", f"{restored[part]:.7g}", f"{rate:.7g}", is_used=False)
        for part, rate in set_by_hand.items()
        if restored.get(part, rate) != rate
    ]


def settings_in_use(began: Settings, mine: Settings, edits: list[Edit]) -> Settings:
    """Returns the settings of the run from here on: the cell's, but for those that the checkpoint has overridden."""
    settings = {part: dict(values) for part, values in mine.items()}
    used = {(edit.part, edit.setting) for edit in edits if edit.is_used}
    for part, values in settings.items():
        kept = {key: text for key, text in began.get(part, {}).items() if (part, key) not in used}
        values.update({key: text for key, text in kept.items() if key in values})
    return settings


def edits_warning(edits: list[Edit], checkpoint: Path, *, has_config: bool) -> str:
    lines = [f"this cell differs from the run that saved {checkpoint}."]
    for edit in edits[:_MOST_TOLD]:
        what = edit.part if edit.setting in (KIND, "value") else f"{edit.part}: {edit.setting}"
        which = "Yours is used from here on" if edit.is_used else "The checkpoint's is used, not yours"
        lines.append(f"  {what} was {edit.before}, and is now {edit.now}. {which}.")
    if len(edits) > _MOST_TOLD:
        lines.append(f"  {len(edits) - _MOST_TOLD} more settings differ.")
    if any(edit.setting == "lr" for edit in edits):
        lines.append("To change the rate of this same run, set it after the restore.")
    entry = _config_entry(edits[0])
    how = f"add `{entry}` to its config" if has_config else f"give env.checkpoints() `config={{{entry}}}`"
    lines.append(
        f"For a new experiment, {how}, or call `checkpoints.start_over()` first. Then build the objects again. "
        "Neither deletes anything."
    )
    return "\n".join(lines)


def _config_entry(edit: Edit) -> str:
    key, value = edit.part if edit.setting in (KIND, "value") else edit.setting.strip("'"), edit.now.strip("'")
    with suppress(ValueError):
        return f"{json.dumps(key)}: {json.loads(value)!r}"
    return f"{json.dumps(key)}: {json.dumps(value)}"


def _described(name: str, value: object, *, as_built: bool = True) -> Settings:
    with failing_alone(f"Describing {name}"):
        return describe(name, value, as_built=as_built)
    return {}


def _parts_of(name: str, settings: Settings) -> Settings:
    return {part: each for part, each in settings.items() if part == name or part.startswith((f"{name}.", f"{name}["))}


def _differences(before: Settings, now: Settings) -> Iterator[tuple[str, str, str, str]]:
    """Yields the part, the setting, and its two values, for each that differs.

    Only what both have is compared, since a library's next release adds settings. A layer may come or go.
    """
    if before and now:
        for part in {**before, **now}:
            old, new = before.get(part, {}), now.get(part, {})
            kinds = old.get(KIND, _ABSENT), new.get(KIND, _ABSENT)
            if kinds[0] == kinds[1]:
                yield from ((part, key, old[key], new[key]) for key in old if new.get(key, old[key]) != old[key])
            elif _ABSENT not in kinds or not part.endswith("]"):  # a list of objects may grow as the run goes
                yield part, KIND, *kinds
