"""Starts the outermost loops of one `Checkpoints`: finds each one's folder, and the checkpoint to go on from."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.loop import release_0_3, turns
from nbenv._checkpoints.loop.appended_files import NOTES
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.loop.loop_files import Files
from nbenv._checkpoints.loop.run import Run
from nbenv._checkpoints.loop.way_back import FromRecord, WayBack, no_position
from nbenv._checkpoints.resumer import LOOP, Resumer, read_run
from nbenv._machine.facts import Platform
from nbenv._machine.hosts.frontends import current_execution
from nbenv._machine.report_records import Paths


class Starter:
    """Knows which folders the loops of one `Checkpoints` have used."""

    def __init__(self, resumer: Resumer, paths: Paths, platform: Platform) -> None:
        self._first, self._paths, self._platform = resumer, paths, platform
        self.base = resumer.folder.path
        self._resumers = {self.base: resumer}
        self.used: list[Resumer] = []  # the last is the latest
        self._last_execution: object = ...
        self._wanted: tuple[Path, int] | None = None

    def resumer_of(self, folder: Path) -> Resumer:
        if folder not in self._resumers:
            self._resumers[folder] = self._first.in_folder(folder)
        return self._resumers[folder]

    def used_last(self) -> Resumer:
        if self.used:
            return self.used[-1]
        registry = self._first.registry
        registry.wait_for_saves()
        last = registry.used_last.get(self.base)
        return self.resumer_of(self._first.folder.watched(lambda: turns.used_last(self.base, last)))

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
        self._first.start_over(lambda: turns.loop_folders(self.base))
        self._first.folder.watched(lambda: (self.base / NOTES).unlink(missing_ok=True))
        self._resumers, self.used, self._wanted = {self.base: self._first}, [], None
        registry.used_last.pop(self.base, None)
        for key in [key for key in registry.turns if key[0] == self.base]:
            del registry.turns[key]

    def start(self, level: Level) -> tuple[Run, Callable[[], Iterator[Any]]]:
        """Returns a new run, and the call that begins it."""
        first, registry, name = self._first, self._first.registry, level.options.name
        has_state, statement = bool(first.state.objects), level.statements[-1]
        label = name or ("loop" if has_state else "_".join(statement.targets).strip("_") or "loop")
        if outer := self.open_run(of_any_folder=True):  # which saves elsewhere, and may skip its first iterations
            label += "".join(f"-in-{each.done + 1}" for each in outer.levels)
        turn = turns.next_turn(
            registry.turns.setdefault((self.base, label), []), label, (statement.flow.code, statement.head)
        )
        registry.wait_for_saves()
        earlier = first.folder.watched(self._loops_of_release_0_3) if has_state and turn.key == label else None
        is_its_own, has_ended = (earlier[0] == (name or ""), (name or "") in earlier[1]) if earlier else (False, False)
        others = [
            each for (base, _), all_ in registry.turns.items() if base == self.base for each in all_ if each is not turn
        ]
        takes_any = is_its_own or (has_state and not earlier and turn.key == "loop")
        if turn.folder not in registry.failed_saves:
            turn.folder = first.folder.watched(
                lambda: turns.folder_for(self.base, turn.key, others, takes_any=takes_any)
            )
        assert turn.folder
        registry.save_what_failed(turn.folder)
        resumer = self.resumer_of(turn.folder)
        self.used, self._last_execution = (
            [*(each for each in self.used if each is not resumer), resumer],
            current_execution(),
        )
        registry.used_last[self.base] = turn.folder
        run = Run(resumer, self.base, turn, Files(resumer.folder, self.base, self._paths, self._platform))

        def begin() -> Iterator[Any]:
            run.wait_for_the_ranks()
            way_back = self._way_back(resumer, name or "")
            if way_back is None and has_ended and (found := first.find()):
                way_back = release_0_3.FromState(first, *found, name or "")
            return run.begin_outermost(level, way_back)

        return run, begin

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
                return release_0_3.names_in(read_run(path))
            except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
                continue
        return None
