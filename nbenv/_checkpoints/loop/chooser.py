"""Chooses the run that a loop goes on with, or begins a new one. docs/experiments.md has the rules."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nbenv._base.errors import NbenvError
from nbenv._base.words import duration, listing, with_article
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.folder.run_folders import SavedRun
from nbenv._checkpoints.identity import traits, wording
from nbenv._checkpoints.identity.identity import Identity
from nbenv._checkpoints.identity.traits import CODE, Difference
from nbenv._checkpoints.loop.file_names import FileNames
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.loop.read_files import first_that_differs
from nbenv._checkpoints.loop.sighting import Sighting
from nbenv._checkpoints.loop.turns import Past, Turn
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.variables.undoing import Stuck
from nbenv._machine.report_records import Paths

LONG = 600.0  # seconds of work, after which an edit is asked about
_MANY_TURNS = 20


@dataclass
class Choice:
    sighting: Sighting
    folder: Path | None = None  # of the run to go on with
    pasts: list[Past] = field(default_factory=list)  # those of the turn that have not been taken back
    edits: list[Difference] = field(default_factory=list)  # from the run that it goes on with, or from the last
    begins_from: list[str] = field(default_factory=list)  # the variables that are as the last run has left them
    reservation: Path | None = None

    def news(self) -> str:
        """Words why a run is a new one."""
        words = f"A new run, since {wording.sentence(self.edits)}."
        cause = wording.likely_cause(self.edits)
        words += (
            f"{cause} The earlier run is kept." if cause else " The earlier run is kept, and resumes if you undo that."
        )
        if self.begins_from:
            words += f" This one goes on from the present {listing(self.begins_from[:5])}. Run all for a clean start."
        return words


class _Compared(NamedTuple):
    run: SavedRun
    identity: Identity
    differences: list[Difference]
    sighting: Sighting  # of the loop, without what `restore()` has taken from this run


class Chooser:
    """`sight` looks at the loop, after an earlier time has been undone. `others` keep their runs from this turn."""

    def __init__(
        self,
        folder: CheckpointFolder,
        level: Level,
        turn: Turn,
        others: Sequence[Turn],
        sight: Callable[[Past | None, list[Stuck]], Sighting],
        wanted: tuple[Path, int] | None,
        paths: Paths,
    ) -> None:
        self._folder, self._level, self._turn, self._sight, self._wanted = folder, level, turn, sight, wanted
        self._others, self._paths = others, paths
        self._runs: dict[Path, tuple[SavedRun, Identity | None] | None] = {}

    def choose(self) -> Choice:
        """Takes back what this cell has done before, unless it now goes on from that. Raises NbenvError."""
        pasts, stuck, first = list(self._turn.pasts), list[Stuck](), None
        with ExitStack() as redo:
            while first is None or pasts:
                past = pasts.pop() if pasts else None
                stuck += past.undo.apply(redo=redo) if past else []
                sighting = self._sight(past, stuck)
                compared = self._compare(sighting)
                first = first or (sighting, compared)
                if match := self._match_among(compared):
                    redo.pop_all()
                    return Choice(match.sighting, match.run.folder, pasts)
        return self._after_an_edit(*first)

    def follow(self) -> Choice:
        """Looks at the loop on a rank that does not choose."""
        last = self._turn.pasts[-1] if self._turn.pasts else None
        return Choice(self._sight(last, last.undo.apply() if last else []), pasts=self._turn.pasts[:-1])

    def _after_an_edit(self, sighting: Sighting, compared: list[_Compared]) -> Choice:
        rival, pasts = self._rival_among(compared), self._turn.pasts
        edits = rival.differences if rival else []
        if rival and self._level.options.if_edited == "continue":
            return self._undone(Choice(rival.sighting, rival.run.folder, edits=edits))
        if self._level.options.if_edited != "new" and (
            damaged := self._damaged_run()
        ):  # which then says what is wrong with it
            return self._undone(Choice(sighting, damaged))
        if rival and rival.differences:
            self._ask_if_it_is_long(rival)
        is_edited = pasts and (edits or sighting.identity.differences_from(pasts[-1].identity))
        if not (is_edited and (pasts[-1].has_ended or sighting.stuck)):
            if sighting.stuck:
                raise not_saved(sighting.stuck)
            return self._undone(Choice(sighting, edits=edits))
        # Without nbenv, the edited cell would go on from the variables as they are.
        as_it_is = self._sight(None, [])
        left = as_it_is.identity.differences_from(sighting.identity)
        choice = Choice(as_it_is, pasts=pasts if left or sighting.stuck else [], edits=edits)
        if match := self._match_among(self._compare(as_it_is)):
            return Choice(match.sighting, match.run.folder, choice.pasts)
        choice.begins_from = list(
            dict.fromkeys([*sighting.stuck, *(each.variable for each in left if each.now and each.sort != "seed")])
        )
        return choice

    def _undone(self, choice: Choice) -> Choice:
        if self._turn.pasts:
            *choice.pasts, last = self._turn.pasts
            last.undo.apply()
        return choice

    def _ask_if_it_is_long(self, rival: _Compared) -> None:
        is_finished = any(rival.run.folder in turn.finished for turn in (self._turn, *self._others))
        if rival.identity.seconds > LONG and not is_finished and not self._level.options.if_edited:
            raise NbenvError(
                f"This loop differs from its last run, which has taken {duration(rival.identity.seconds)}: "
                f"{wording.sentence(rival.differences)}.{wording.likely_cause(rival.differences)} Undo that to resume. "
                'Or give the outer loop `if_edited="continue"` to go on from its checkpoint with the edit, or '
                '`if_edited="new"` to begin a new run. Nothing is deleted.'
            )

    def _compare(self, sighting: Sighting) -> list[_Compared]:
        """Compares the loop to the runs that no other turn has, until it finds this turn's own."""
        compared = []
        for run, saved in self._free_runs():
            if saved:
                mine = sighting
                if restored := self._folder.current_registry().restored.get(run.folder):
                    mine = replace(sighting, identity=restored.as_it_began(sighting.identity, saved, sighting.objects))
                differences = list(filter(_is_the_same_on_every_rank, mine.identity.differences_from(saved)))
                total = self._level.feed.total
                if not saved.ending or (saved.ending == "finished" and total is not None and total > saved.done):
                    # The next iteration sets those anew, before any cell below can read them.
                    differences = [each for each in differences if each.name != traits.TEMPORARIES]
                if not differences and not own_rank():  # this reads more, and one reason is enough
                    differences = self._other_input(run, saved, sighting)
                compared.append(_Compared(run, saved, differences, mine))
                if self._match_among(compared[-1:]) and self._is_its_own(run) and not saved.edited_at:
                    break
        return compared

    def _other_input(self, run: SavedRun, saved: Identity, sighting: Sighting) -> list[Difference]:
        """Compares the items that a run has done, and the files that it has read."""
        if "items" not in sighting.stuck and (words := _other_items(self._level, saved)):
            return [Difference(traits.ITEMS, None, None, words)]
        names = FileNames(self._paths, self._folder.beside(run.folder), self._folder.path, ())
        file = first_that_differs(saved.files, names)
        return [Difference("a file", None, None, f"{file} has changed")] if file else []

    def _free_runs(self) -> Iterator[tuple[SavedRun, Identity | None]]:
        base, taken = self._folder.path, [each.folder for each in self._others if each.folder]
        folders = [base, *self._folder.watched(lambda: run_folders.subfolders(base))]
        last = max(map(run_folders.number_of, taken), default=0)
        folders.sort(key=lambda folder: (folder != self._turn.folder, run_folders.number_of(folder) < last))
        free = filter(set(folders).difference(taken).__contains__, folders)
        # A loop around a wrapped one may have made thousands, of which the next is the one that fits.
        for folder in islice(free, _MANY_TURNS if self._turn.repeats > _MANY_TURNS else None):
            if folder not in self._runs:
                self._runs[folder] = self._read(folder)
            if found := self._runs[folder]:
                yield found

    def _read(self, folder: Path) -> tuple[SavedRun, Identity | None] | None:
        step = self._wanted[1] if self._wanted and self._wanted[0] == folder else None
        run = self._folder.watched(lambda: run_folders.read_run(folder, step))
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            return run and (run, Identity.from_data(run.record["identity"]))
        return run and (run, None)

    def _is_its_own(self, run: SavedRun) -> bool:
        return run.loop == self._turn.key or run.folder == self._turn.folder

    def _match_among(self, compared: Sequence[_Compared]) -> _Compared | None:
        wants_a_clean_one = self._level.options.if_edited == "new"
        alike = [
            each for each in compared if not each.differences and not (wants_a_clean_one and each.identity.edited_at)
        ]
        own = [each for each in alike if self._is_its_own(each.run)]
        return max(own, key=self._used_at) if len(own) > 1 else next(iter(own or alike), None)

    def _rival_among(self, compared: Sequence[_Compared]) -> _Compared | None:
        """Finds this loop's newest run. Of several loops with its label or its code, it is the most alike."""
        taken, label = {each.key for each in self._others}, _label_in(self._turn.key)
        newest = {}
        for each in sorted(compared, key=self._used_at):
            has_its_code = all(difference.name != CODE for difference in each.differences)
            if each.run.loop not in taken and (has_its_code or _label_in(each.run.loop or "") == label):
                newest[each.run.loop] = each
        return min(
            newest.values(), key=lambda each: (len(each.differences), not self._is_its_own(each.run)), default=None
        )

    def _used_at(self, compared: _Compared) -> float:
        return self._folder.watched(lambda: run_folders.used_at(compared.run.folder))

    def _damaged_run(self) -> Path | None:
        """Finds the newest run if that may be this loop's, but too little of it can be read to tell."""
        runs = list(self._free_runs())
        if all(identity for _, identity in runs):
            return None
        run, identity = max(runs, key=lambda each: self._folder.watched(lambda: run_folders.used_at(each[0].folder)))
        is_unknown = run.manifest is None and not run.record and run.folder != self._folder.path
        return run.folder if identity is None and (run.loop == self._turn.key or is_unknown) else None


def not_saved(variables: Sequence[str]) -> NbenvError:
    return NbenvError(
        f"The last run of this loop has changed {listing(f'`{name}`' for name in variables)}, and has not saved that. "
        "Going on from there would not give what Run all gives. Run the cell that makes it again, and then this one."
    )


def _is_the_same_on_every_rank(difference: Difference) -> bool:
    """A rank that has no process group must come to rank 0's choice by itself, though it has data of its own."""
    is_the_rank = difference.now and difference.now.shown == own_rank()
    return not own_rank() or (difference.sort in ("code", "class", "setting") and not is_the_rank)


def _label_in(key: str) -> str:
    return re.sub(r"-\d+$", "", key)


def _other_items(level: Level, saved: Identity) -> str | None:
    """Says in a clause how the items differ from those that a run has done, if they do."""
    feed, total, noun = level.feed, level.feed.total, level.noun
    if saved.feed != feed.kind:
        return f"the items come from {with_article(feed.kind)} and came from {with_article(saved.feed)}"
    is_same = saved.items is None or saved.items == feed.checksum_at_the_start(saved.done)
    # A list that is shorter, and the same as far as it goes, is one that the loop has added to.
    has_grown = is_same and saved.items is not None and isinstance(feed.iterable, list)
    if total is not None and total < saved.done + saved.is_inside and not has_grown:
        return f"the loop ends at {noun} {total:,} and had reached {noun} {saved.done + saved.is_inside:,}"
    if not is_same and isinstance(feed.iterable, range):
        return "the range starts or steps otherwise, or its last step was a short one"
    return None if is_same else "the items that were done are no longer the first ones, in that order"
