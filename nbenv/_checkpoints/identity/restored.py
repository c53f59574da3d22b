"""What a `restore()` has changed, so that a loop which follows it does not take that for an edit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbenv._checkpoints.identity.identity import Identity
from nbenv._checkpoints.identity.traits import Trait
from nbenv._checkpoints.state.walk import PLAIN
from nbenv._checkpoints.variables.frames import Scope
from nbenv._checkpoints.variables.reach import Reach

Numbers = dict[tuple[int | None, Any], Any]  # by the id of what holds each, which is None for a variable, and its key


class Restored:
    """Is made before the restore, and keeps no object alive."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._numbers, self._objects = _numbers_in(variables), set[int]()

    def finish(self, variables: Mapping[str, Any]) -> None:
        before, self._objects = self._numbers, set(map(id, variables.values()))
        self._numbers = {key: each for key, each in _numbers_in(variables).items() if before.get(key, ...) != each}

    def as_it_began(self, now: Identity, saved: Identity, objects: Mapping[str, int]) -> Identity:
        """Gives what is still as the restore has left it the traits that it had when the run began."""
        traits = dict(now.traits)
        for name, trait in now.traits.items():
            is_restored = objects.get(trait.live.variable) in self._objects
            if is_restored and name not in saved.traits and not trait.is_required:
                del traits[name]
            elif (old := saved.traits.get(name)) and self._has_changed(name, old, trait, is_restored=is_restored):
                traits[name] = replace(old, live=trait.live)
        return replace(now, traits=traits)

    def _has_changed(self, name: str, old: Trait, new: Trait, *, is_restored: bool) -> bool:
        if new.sort in ("array", "weights"):
            return is_restored and old.is_saved
        if new.sort == "data" or name.endswith("[]"):
            return is_restored
        if new.sort != "setting" or not new.live.place:
            return False
        holder, key = new.live.place
        values = holder.read() if isinstance(holder, Scope) else holder if isinstance(holder, dict) else None
        value = getattr(holder, key, None) if values is None else values.get(key)
        where = None if name == new.live.variable else id(holder), key
        return type(value) in PLAIN and self._numbers.get(where, ...) == value


def _numbers_in(variables: Mapping[str, Any]) -> Numbers:
    reach = Reach(follows_code=False)
    reach.add_variables(reach.add_scope(Scope("", dict(variables))), variables)
    reach.walk()
    return {
        (id(node.value) if node.parent else None, key): value
        for node in reach.nodes.values()
        for (_, key), value in node.children()
        if type(value) in PLAIN
    }
