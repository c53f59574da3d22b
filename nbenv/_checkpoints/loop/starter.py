"""Starts the outermost loops of one `Checkpoints`: finds each one's folder, and the checkpoint to go on from."""

import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.identity import wording
from nbenv._checkpoints.identity.contents import Contents
from nbenv._checkpoints.identity.texts import Texts
from nbenv._checkpoints.loop import release_0_3, turns
from nbenv._checkpoints.loop.appended_files import NOTES
from nbenv._checkpoints.loop.chooser import Choice, Chooser
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.loop.loop_files import Files
from nbenv._checkpoints.loop.run import Run
from nbenv._checkpoints.loop.run_identity import RunIdentity
from nbenv._checkpoints.loop.sighting import sight
from nbenv._checkpoints.loop.turns import Turn
from nbenv._checkpoints.loop.way_back import FromRecord, WayBack, no_position
from nbenv._checkpoints.ranks import current_ranks, own_rank
from nbenv._checkpoints.resumer import LOOP, Resumer
from nbenv._machine.facts import Platform
from nbenv._machine.hosts.frontends import current_execution
from nbenv._machine.report_records import Paths


class Starter:
    """Knows which folders the loops of one `Checkpoints` have used."""

    def __init__(self, resumer: Resumer, paths: Paths, platform: Platform, *, is_one_run: bool) -> None:
        """If the folder `is_one_run`, its checkpoints are meant, whichever run in it was used last."""
        self._is_one_run = is_one_run
        self._first, self.paths, self._platform = resumer, paths, platform
        self.base = resumer.folder.path
        self._resumers = {self.base: resumer}
        self.used: list[Resumer] = []  # the last is the latest
        self._last_execution: object = ...
        self._wanted: tuple[Path, int] | None = None

    def resumer_of(self, folder: Path) -> Resumer:
        if folder not in self._resumers:
            self._resumers[folder] = self._first.in_folder(folder)
        return self._resumers[folder]

    def use(self, folder: Path) -> Resumer:
        """Makes a run the one that was used last."""
        resumer = self.resumer_of(folder)
        self.used = [*(each for each in self.used if each is not resumer), resumer]
        self._first.registry.used_last[self.base] = folder
        return resumer

    def used_last(self) -> Resumer:
        if self.used or self._is_one_run:
            return self.used[-1] if self.used else self._first
        registry = self._first.registry
        registry.wait_for_saves()
        last = registry.used_last.get(self.base)
        return self.resumer_of(self._first.folder.watched(lambda: run_folders.used_last(self.base, last)))

    def for_a_save(self) -> Resumer:
        """Returns the run that these checkpoints have used, or else the last that `save()` has written to."""
        if self.used or not self._first.folder.watched(
            lambda: run_folders.subfolders(self.base) or self.base in self._first.registry.used_last
        ):
            return self.used[-1] if self.used else self._first
        folder = self.used_last().folder
        run = folder.watched(lambda: run_folders.read_run(folder.path))
        return self._first if run and run.loop else self.resumer_of(folder.path)

    def open_run(self, *, of_any_folder: bool = False) -> Run | None:
        """Returns the innermost run that this thread has open."""
        runs: list[Run] = list(self._first.registry.runs)
        for run in reversed(runs):
            if run.thread == threading.get_ident():
                run.close_those_left()
                if run.levels and (of_any_folder or run.base == self.base):
                    return run
        return None

    def go_on_from(self, folder: Path, step: int | None) -> None:
        """Has the next loop go on from a step that the user has restored, unless that came right after a loop."""
        follows_a_loop = self.used and self._last_execution == current_execution()
        self._wanted = None if step is None or follows_a_loop else (folder, step)

    def start_over(self) -> None:
        registry = self._first.registry
        self._first.start_over(lambda: run_folders.subfolders(self.base))
        for name in (NOTES, run_folders.USED):
            self._first.folder.watched(partial((self.base / name).unlink, missing_ok=True))
        self._resumers, self.used, self._wanted = {self.base: self._first}, [], None
        registry.used_last.pop(self.base, None)
        registry.trainers.pop(self.base, None)
        for key in [key for key in registry.turns if key[0] == self.base]:
            del registry.turns[key]

    def start(self, level: Level) -> tuple[Run, Callable[[], Iterator[Any]]]:
        """Returns a new run, and the call that begins it. Raises NbenvError."""
        first, registry, name = self._first, self._first.registry, level.options.name or ""
        if not registry.runs:
            registry.time_limit.require_time_to_begin()
        statement = level.statements[-1]
        label = name or "_".join(statement.targets).strip("_") or "loop"
        if outer := self.open_run(of_any_folder=True):  # which saves elsewhere, and may skip its first iterations
            label += "".join(f"-in-{each.done + 1}" for each in outer.levels)
        order, site = sum(map(len, registry.turns.values())), (statement.flow.code, statement.head)
        turn = turns.next_turn(registry.turns.setdefault((self.base, label), []), label, site, order)
        in_the_folder = (each for (base, _), all_ in registry.turns.items() if base == self.base for each in all_)
        others = [each for each in in_the_folder if each.keeps_its_run_from(turn)]
        registry.wait_for_saves()
        if turn.folder:
            registry.save_what_failed(turn.folder)
        first.follow_variables(statement.frame)
        earlier = (
            first.folder.watched(self._loops_of_release_0_3) if first.state.objects and turn.key == label else None
        )
        choice, turn.folder = self._choose_on_every_rank(level, turn, others, earlier)
        registry.restored.pop(turn.folder, None)
        resumer = self.use(turn.folder)
        self._last_execution = current_execution()
        related = [each.folder for each in others if each.folder]
        files = Files(resumer.folder, self.base, related, self.paths, self._platform)
        run = Run(resumer, self.base, turn, files, RunIdentity(turn, choice, registry))

        def begin() -> Iterator[Any]:
            run.wait_for_the_ranks()
            way_back = self._way_back(resumer, name)
            if way_back is None and earlier and name in earlier[1] and (found := first.find()):
                way_back = release_0_3.FromState(first, *found, name)
            return run.begin_outermost(level, way_back)

        return run, begin

    def _choose_on_every_rank(
        self, level: Level, turn: Turn, others: list[Turn], earlier: tuple[str, list[str]] | None
    ) -> tuple[Choice, Path]:
        """Rank 0 chooses, since the others have data of their own."""
        first, ranks, texts = self._first, current_ranks(), Texts(self.paths)
        level.feed.remember_items(Contents(texts, reads_weights=False))
        look = partial(sight, level, first.state.objects, turn, texts, first.registry)
        chooser = Chooser(first.folder, level, turn, others, look, self._wanted, self.paths)
        if ranks and ranks.rank:
            name, error = ranks.gather("choosing a run")[0]
            if error:
                raise NbenvError(error)
            return chooser.follow(), self.base / name
        try:
            choice = chooser.choose()
            folder = first.folder.watched(lambda: self._folder_for(choice, level, turn, others, earlier))
        except NbenvError as error:
            if ranks:
                ranks.gather("choosing a run", ["", str(error)])
            raise
        if ranks:
            ranks.gather("choosing a run", [str(folder.relative_to(self.base)), ""])
        return choice, folder

    def _folder_for(
        self, choice: Choice, level: Level, turn: Turn, others: list[Turn], earlier: tuple[str, list[str]] | None
    ) -> Path:
        if choice.folder:
            run_folders.note_use(choice.folder, self.base)
            return choice.folder
        taken = [each.folder for each in others if each.folder]
        taken += self._first.registry.failed_saves
        tag, name = choice.sighting.identity.tag(turn.key), level.options.name or ""
        if self.base not in taken and (saved := run_folders.read_run(self.base)) is None:
            choice.reservation = None if own_rank() else run_folders.reserve(self.base, self.paths.project, tag)
            if choice.reservation or own_rank():
                return self.base
        elif self.base not in taken and saved and not saved.loop:
            # With a state, it is the loop that release 0.3 has saved there, or one that has to be told of a `save()`.
            is_unnamed = self._first.state.objects and not name and not turn.repeats
            if earlier[0] == name if earlier else is_unnamed:
                return self.base
        reason = wording.for_a_name(choice.edits) if choice.edits else re.sub(r"-\d+$", "", turn.key)
        return run_folders.new_subfolder(self.base, reason, tag, taken)

    def _way_back(self, resumer: Resumer, name: str) -> WayBack | None:
        wanted, self._wanted = self._wanted, None
        step = wanted[1] if wanted and wanted[0] == resumer.folder.path else None
        found = resumer.find(step, of_a_loop=True)
        if found is None:
            return None
        saved, loaded = found
        if loaded.state and LOOP in loaded.state:
            return FromRecord(resumer, saved, loaded)
        if not loaded.run.get("loop"):
            raise no_position(saved.path, "save() wrote it, outside a loop. `restore()` returns its step")
        return release_0_3.FromState(resumer, saved, loaded, name)

    def _loops_of_release_0_3(self) -> tuple[str, list[str]] | None:
        for _, path in stored.newest_first(self.base):
            try:
                return release_0_3.names_in(run_folders.read_record(path))
            except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
                continue
        return None
