"""The Session's run record: it connects the cell watcher to IPython, and a journal to each project."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbenv._app.hooks import Hooks
from nbenv._core.facts import Facts, ProjectStorage
from nbenv._core.last_run import LastRun
from nbenv._core.log import failing_alone, log_failure
from nbenv._core.system import System, explain
from nbenv._core.threads import stop_if_abandoned, within
from nbenv._hosts.frontends import current_shell, is_called_from
from nbenv._runs import journal
from nbenv._runs.cell_watcher import CellWatcher
from nbenv._runs.run import EarlierRuns, RunWriter, close_journals, drop_old_runs, read_earlier_runs
from nbenv._storage.folders import temporary_folder
from nbenv._storage.store import Store

if TYPE_CHECKING:
    from nbenv._monitor.sampler import Sampler

_READ_SECONDS = 5.0


def journal_folders(storage: ProjectStorage) -> list[Path]:
    """Lists the folders of a project's journals: its own and, on Drive, the local one that is copied there."""
    project = storage.paths.project
    if storage.drive is None:
        return [project / journal.FOLDER]
    return [project / journal.FOLDER, temporary_folder("runs", project, System())]


class RunRecord:
    def __init__(self, hooks: Hooks, store: Store, sampler: Callable[[], Sampler], look: Callable[[], Facts]) -> None:
        self.cell_watcher = CellWatcher(sampler)
        self.run: RunWriter | None = None
        self.fault: str | None = None  # why there is no journal, when one was wanted
        self.own_ids: list[str] = []
        self._hooks, self._store, self._look = hooks, store, look
        self._project: Path | None = None
        self._folders: list[Path] = []
        self._last_runs: dict[Path, LastRun | None] = {}
        self._last_error = id(getattr(sys, "last_value", None))
        self._gives_hints = False

    def watch_cells(self) -> None:
        """Starts measuring cells, from the present one on. By itself this writes nothing."""
        shell = current_shell()
        if shell is None:
            return
        self._hooks.add("pre_run_cell", self._before_cell)
        self._hooks.add("post_run_cell", self._after_cell)
        self._hooks.add("exit", self._on_exit)
        if self.cell_watcher.running is None and is_called_from("IPython.core.interactiveshell", "run_ast_nodes"):
            self.cell_watcher.start_cell(shell.displayhook.prompt_count, shell.history_manager.input_hist_raw[-1])

    def open(self, facts: Facts, storage: ProjectStorage) -> LastRun | None:
        """Starts this project's journal, unless it is running. Whatever goes wrong costs only the record."""
        project = storage.paths.project
        self._gives_hints, self.fault = True, None
        with failing_alone("Watching the cells"):
            self.watch_cells()
        if project != self._project or not (self.run and self.run.has_journal()):
            self.close()
            try:
                self._start(facts, storage)
            except Exception as error:
                log_failure("Starting the run record", error)
                self.fault = None if self.run else explain(error)
        return self._last_runs.get(project)

    def leave_to_parent(self) -> None:
        if self.run:
            self.run.leave_to_parent()

    def close(self) -> None:
        run, self.run, self._project, self.cell_watcher.listener = self.run, None, None, None
        if run:
            run.end()

    def turn_off(self) -> None:
        self.close()
        self._gives_hints = False

    def _start(self, facts: Facts, storage: ProjectStorage) -> None:
        project, folders = storage.paths.project, journal_folders(storage)
        self._folders = folders

        def read() -> EarlierRuns:
            _make_ignored(folders[0])
            vanish = facts.platform.lost_when is not None
            return read_earlier_runs(journal.find_runs(folders), machines_vanish=vanish, own_ids=self.own_ids)

        earlier = EarlierRuns()
        try:
            earlier = within(_READ_SECONDS, read)
            self._last_runs.setdefault(project, earlier.last)
            if earlier.dead:
                within(_READ_SECONDS, lambda: close_journals(earlier.dead))
        except TimeoutError as error:
            if storage.drive is None:  # every hook would hang on it too
                raise TimeoutError(f"{folders[0]} did not answer in time") from error
            log_failure("Reading the earlier runs", error)
        run = RunWriter(
            facts,
            self.cell_watcher,
            folders[-1],
            crash_folder=storage.paths.scratch.parents[1] / "crashes",
            still_open=earlier.still_open,
            script=None if current_shell() else os.path.basename(sys.argv[0]) or "python",
            on_long_cell=self._store.copy_soon,
        )
        self.run, self._project, self.cell_watcher.listener = run, project, run
        self.own_ids.append(run.id)
        self.cell_watcher.announce_cell()
        if storage.drive and not storage.inherited:  # a child's journal is copied with its parent's
            self._store.also_copy(storage, folders[-1], folders[0])
        if earlier.total >= journal.KEPT_RUNS and storage.drive:
            self._store.between_copies(folders[-1], lambda: drop_old_runs(folders))
        elif earlier.total >= journal.KEPT_RUNS:
            drop_old_runs(folders)

    def _before_cell(self, info: Any) -> None:
        if info.store_history:  # the rest are cells that a cell runs, and a front end's own requests
            self.cell_watcher.start_cell(current_shell().displayhook.prompt_count, info.raw_cell)

    def _after_cell(self, result: Any) -> None:
        if getattr(result, "info", None) and not result.info.store_history:
            return
        # IPython 7 reports no error for a cell under `%%time`, but has printed it.
        last = getattr(sys, "last_value", None)
        printed, self._last_error = last if id(last) != self._last_error else None, id(last)
        error = getattr(result, "error_before_exec", None) or getattr(result, "error_in_exec", None) or printed
        is_interrupt = result is None or isinstance(error, KeyboardInterrupt)
        self.cell_watcher.end_cell("interrupted" if is_interrupt else "ok" if error is None else "error")
        if isinstance(error, Exception) and self._gives_hints:
            from nbenv._app.hints import show_hint

            show_hint(error, self._look, self._folders, self.own_ids)

    def _on_exit(self, change: object) -> None:
        """Ends the journal as the kernel is asked to stop.

        A restart is told to the kernel first. It may be killed afterwards, if a cell keeps it busy.
        """
        self.close()


def _make_ignored(folder: Path) -> None:
    if not folder.is_dir():
        stop_if_abandoned()
        with suppress(OSError):  # never the project itself, which may be on a Drive that has just gone
            folder.parent.mkdir(exist_ok=True)
            (folder.parent / ".gitignore").write_text("*\n")
            folder.mkdir(exist_ok=True)
