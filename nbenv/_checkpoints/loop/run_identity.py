"""Keeps the identity of one run up to date: from the checkpoint that it goes on from, to each that it saves."""

import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.identity import sources, splits, traits, wording
from nbenv._checkpoints.identity.identity import Identity
from nbenv._checkpoints.identity.saved_traits import SavedTraits
from nbenv._checkpoints.identity.trained import Trained
from nbenv._checkpoints.identity.traits import Difference
from nbenv._checkpoints.loop.chooser import Choice, not_saved
from nbenv._checkpoints.loop.in_force import Edited, InForce
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.loop.loop_saver import LoopSaver
from nbenv._checkpoints.loop.turns import Past, Turn
from nbenv._checkpoints.loop.way_back import WayBack
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.variables.frames import visible_variables
from nbenv._checkpoints.variables.loop_variables import Variables
from nbenv._checkpoints.variables.undoing import Undo

_MOST_PASTS, _MOST_TURNS_WITH_A_PAST = 4, 8


class RunIdentity:
    def __init__(self, turn: Turn, choice: Choice, registry: Registry) -> None:
        self._turn, self._choice, self._registry = turn, choice, registry
        self._sighting, self._identity = choice.sighting, choice.sighting.identity
        self.key, self._began = turn.key, time.monotonic()
        self.news = choice.news() if choice.edits and not choice.folder else ""
        self.edits = ""  # in words: those that it goes on with
        self.in_force = InForce(())
        self.splits: list[bytes] = []
        self._saved: SavedTraits | None = None

    def begin(self, way_back: WayBack | None, level: Level, saver: LoopSaver) -> None:
        """Raises NbenvError if the checkpoint lacks what the cell's last run has changed for good."""
        restored = (*way_back.names, "items") if way_back else ()
        if lost := [name for name in self._sighting.stuck if name not in restored]:
            raise not_saved(lost)
        self._turn.pasts = self._choice.pasts
        record = way_back.loaded.run.get("identity") if way_back else None
        edits = self._go_on_from(Identity.from_data(record), way_back, level, saver) if way_back and record else []
        if way_back and not record:
            level.feed.go_on_from(way_back.positions[0].done, None)
        found = splits.splits_of(self._sighting.subsets, visible_variables(level.statements[0].frame))
        has_other_splits = any(each.name.endswith(".indices") for each in edits)
        for split, saved in zip(found, way_back.splits if way_back and not has_other_splits else (), strict=False):
            if split[0] not in self._registry.used_subsets:
                splits.put_back(split, saved)
        self._registry.used_subsets.update(subset for split in found for subset in split)
        self.splits = splits.indices_of(found)

    def _go_on_from(self, saved: Identity, way_back: WayBack, level: Level, saver: LoopSaver) -> list[Difference]:
        # A checkpoint that is older than the newest may be from before an edit.
        edits = [each for each in self._identity.differences_from(saved) if each.name != traits.TEMPORARIES]
        first_ranks = saver.gather("comparing the settings", [each.name for each in edits])[0]
        edits = [each for each in edits if each.name in first_ranks]
        self.in_force = InForce(
            Edited(*each.now.live.place, each.saved.shown)
            for each in edits
            if each.now
            and each.saved
            and each.now.live.place
            and (each.sort == "setting" or each.name.endswith(".milestones[]"))
        )
        self._identity.go_on_from(saved, {each.name for each in edits})
        if all_edits := edits or self._choice.edits:
            self.edits = wording.sentence(all_edits)
            self._identity.edited_at.append(way_back.saved.step or 0)
        level.feed.go_on_from(saved.done, None if all_edits else saved.items)
        return edits

    def may_say_what_is_done(self, counts: Mapping[str, int], ignored: Collection[str]) -> dict[str, int]:
        """Leaves out the numbers that are typed, and those that the result does not depend on, such as the epochs'."""
        traits = self._identity.traits
        read = set(re.findall(r"\w+", " ".join([*traits, *(each.live.label for each in traits.values())])))
        return {
            name: count
            for name, count in counts.items()
            if name not in self._sighting.typed and (name.rpartition(".")[2] in read or name.startswith(tuple(ignored)))
        }

    def follow(self, variables: Variables) -> None:
        self._saved = SavedTraits(self._identity.traits.values(), self._sighting.optimized, variables)
        self._let_go()

    def as_data(
        self, saved: Collection[str], outermost: Level, ending: str | None, *, is_inside: bool
    ) -> dict[str, Any]:
        """Describes the run for a checkpoint that has these variables."""
        assert self._saved
        self._saved.note_a_save(saved)
        position = {"done": outermost.done, "items": outermost.feed.checksum(outermost.done), "is_inside": is_inside}
        seconds = self._identity.seconds + time.monotonic() - self._began
        return (
            self._identity.as_data()
            | position
            | {"feed": outermost.feed.kind, "ending": ending, "seconds": round(seconds, 1)}
        )

    def close(self, variables: Variables, undo: Undo | None) -> None:
        """Leaves what the loops after this one need to know of it."""
        turn, self._saved = self._turn, None
        self._let_go()
        self.in_force = InForce(())
        if self._choice.reservation:
            run_folders.release(self._choice.reservation)
        unchanged = {trait.live.checksum for trait in self._identity.traits.values()}
        self._registry.trained.append(trained := Trained(variables.by_name().values(), turn.order, unchanged))
        if undo:
            past = Past(
                undo, self._identity, self._sighting.objects, trained, turn.is_over, len(sources.cells_so_far())
            )
            turn.pasts = [*turn.pasts, past][-_MOST_PASTS:]
            others = [each for turns in self._registry.turns.values() for each in turns if each.pasts and each.is_over]
            for other in [each for each in others if each is not turn][_MOST_TURNS_WITH_A_PAST:]:
                other.pasts = []

    def _let_go(self) -> None:
        self._identity.let_go()
        self._sighting.subsets, self._choice.edits = [], []
