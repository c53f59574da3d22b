"""The Session's run record: it connects the cell watcher to IPython, and a journal to each project."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from nbenv._base.errors import explain
from nbenv._base.log import failing_alone, log_failure
from nbenv._base.system import System
from nbenv._base.threads import stop_if_abandoned, within
from nbenv._machine.facts import Ending, Facts, LastRun, Platform, ProjectStorage
from nbenv._machine.hosts.frontends import current_cell_id, current_cell_source, current_shell, is_called_from
from nbenv._machine.hosts.ipython_hooks import Hooks
from nbenv._project.folders import temporary_folder
from nbenv._project.logs.log_schedule import between_copies
from nbenv._project.store import Store
from nbenv._record import journal
from nbenv._record.cell_watcher import FIRST_SAMPLE, CellWatcher
from nbenv._record.earlier_runs import (
    EarlierRuns,
    close_journals,
    drop_old_runs,
    read_earlier_runs,
    read_last_success,
    read_past_runs,
)
from nbenv._record.owners import current_owner
from nbenv._record.run_writer import RunWriter

if TYPE_CHECKING:
    from nbenv._record.sampling.sampler import Sampler


_READ_SECONDS = 5.0


def journal_folders(storage: ProjectStorage) -> list[Path]:
    """Lists the folders of a project's journals: its own and, on Drive, the local one that is copied there."""
    project = storage.paths.project
    if storage.drive is None:
        return [project / journal.FOLDER]
    return [project / journal.FOLDER, temporary_folder("runs", project, System())]


class RunRecord:
    """Passes IPython's events to the cell watcher, and opens and closes the latest project's journal."""

    def __init__(
        self, hooks: Hooks, store: Store, sampler: Callable[[], Sampler], read_facts: Callable[[], Facts]
    ) -> None:
        self.cell_watcher = CellWatcher(sampler)
        self.run: RunWriter | None = None
        self.fault: str | None = None  # why there is no journal, when one was wanted
        self.own_ids: list[str] = []
        self._hooks, self._store, self._read_facts = hooks, store, read_facts
        self._project: Path | None = None
        self._folders: list[Path] = []
        self._last_runs: dict[Path, LastRun | None] = {}
        self._untold_failure: Ending | None = None  # of an unattended block in this very run
        self._went_on_in: tuple[str, int | None] | None = None  # the cell and its number, if that was not raised
        self._last_error = 0  # the id of the last error that IPython has printed
        self._gives_hints = False

    def watch_cells(self) -> None:
        """Starts measuring cells, from the present one on. By itself this writes nothing."""
        shell = current_shell()
        if shell is None:
            return
        self._last_error = id(getattr(sys, "last_value", None))
        self._hooks.add("pre_run_cell", self._before_cell)
        self._hooks.add("post_run_cell", self._after_cell)
        self._hooks.add("exit", self._on_exit)
        if self.cell_watcher.running is None and is_called_from("IPython.core.interactiveshell", "run_ast_nodes"):
            self.cell_watcher.start_cell(shell.displayhook.prompt_count, shell.history_manager.input_hist_raw[-1])

    def open(self, facts: Facts, storage: ProjectStorage, attached: Sequence[Path] = ()) -> LastRun | None:
        """Starts this project's journal, unless it is running. Whatever goes wrong costs only the record.

        Returns the last run, with how it ended if that has not been told yet. `attached` are more folders of journals.
        """
        project = storage.paths.project
        self._gives_hints, self.fault = True, None
        with failing_alone("Watching the cells"):
            self.watch_cells()
        if project != self._project or not (self.run and self.run.has_journal()):
            self.close()
            try:
                self._start(facts, storage, attached)
            except Exception as error:
                log_failure("Starting the run record", error)
                self.fault = None if self.run else explain(error)
        return self._tell(project)

    def read_again(self, storage: ProjectStorage, platform: Platform) -> LastRun | None:
        """Looks at journals that have been brought in since the start. Returns the last run if it is another now."""
        project = storage.paths.project
        known = self._last_runs.get(project)
        with failing_alone("Reading the earlier runs"):
            last = self._read_earlier(storage, platform).last
            if last and known and last.id == known.id:
                self._last_runs[project] = known
            elif last:
                return self._tell(project)
        return None

    def note_failed_block(self, error: BaseException | None, *, is_raised: bool) -> None:
        """Records the error of an unattended block, or that it has had none. The next panel tells it.

        One that is not raised lets Run all go on, so it stands until its own cell has been run again.
        """
        cell, number = current_cell_id() or current_cell_source(), (self.cell_watcher.running or {}).get("number")
        if self._went_on_in and error is None and (cell != self._went_on_in[0] or number == self._went_on_in[1]):
            return
        self._untold_failure, self._went_on_in = None, None
        if self.run and error is not None:
            self.run.note_error(error, number, lasts=not is_raised)
            self._untold_failure = self.run.tracker.ending._replace(how="ended", last_act=None)
            self._went_on_in = None if is_raised else (cell, number)
        elif self.run:
            self.run.clear_error()

    def note_limit(self) -> None:
        """Records that an unattended block has been ended by its time limit, with its work unfinished."""
        if self.run:
            self.run.write("limit", {"time": round(time.time(), 3)})

    def note_signal(self, name: str) -> None:
        """Records that a signal such as "SIGTERM" is about to end this process, after a handler has held it up."""
        if self.run and self.run.crash_file:
            self.run.crash_file.note_signal(name)

    def go_on_listening(self) -> None:
        """Listens for SIGTERM again, after a loop has set or removed its handler. Call it on the main thread."""
        if self.run and self.run.crash_file:
            self.run.crash_file.go_on_listening()

    @contextmanager
    def flushing(self, *, release: bool = False) -> Iterator[None]:
        """Marks a flush of Drive in the journal, so that a runtime that is then given up is not taken for lost."""

        def note(state: str) -> None:
            if self.run:
                self.run.write("flush", {"state": state, "release": release, "time": round(time.time(), 3)})

        note("begun")  # the only one of these lines that the flush itself takes to Drive
        try:
            yield
        except BaseException:
            note("failed")
            self._store.logs.copy_soon()
            raise
        note("done")

    def leave_to_parent(self) -> None:
        if self.run:
            self.run.leave_to_parent()

    def close(self) -> None:
        run, self.run, self._project, self.cell_watcher.listener = self.run, None, None, None
        self._untold_failure = None
        if run:
            run.end()

    def turn_off(self) -> None:
        self.close()
        self._gives_hints = False

    def _start(self, facts: Facts, storage: ProjectStorage, attached: Sequence[Path]) -> None:
        project, folders, owner = storage.paths.project, journal_folders(storage), current_owner()
        self._folders = [*attached, *folders]
        earlier = EarlierRuns()
        try:
            earlier = self._read_earlier(storage, facts.platform, attached)
        except TimeoutError as error:
            if storage.drive is None:  # every hook would hang on it too
                raise TimeoutError(f"{folders[0]} did not answer in time") from error
            log_failure("Reading the earlier runs", error)
        # A job's successor is on another node. Anywhere else, no file is kept open on the project's disk.
        crash_home = folders[-1].parent if owner.job and not storage.drive else storage.paths.scratch.parents[1]
        run = RunWriter(
            facts,
            self.cell_watcher,
            folders[-1],
            owner=owner,
            earlier=earlier,
            crash_folder=crash_home / "crashes",
            on_long_cell=self._store.logs.copy_soon,
        )
        self.run, self._project, self.cell_watcher.listener = run, project, run
        self.own_ids.append(run.id)
        self.cell_watcher.announce_cell()
        if storage.drive and not storage.inherited:  # a child's journal is copied with its parent's
            self._store.logs.keep_copying_journals(folders[-1], folders[0], storage.drive)
        if len(earlier.ids) >= journal.KEPT_RUNS and storage.drive:
            between_copies(folders[-1], lambda: drop_old_runs(folders))
        elif len(earlier.ids) >= journal.KEPT_RUNS:
            drop_old_runs(folders)

    def _read_earlier(self, storage: ProjectStorage, platform: Platform, attached: Sequence[Path] = ()) -> EarlierRuns:
        """Finds the last run, and closes the journals of the dead. Raises TimeoutError."""
        project, folders = storage.paths.project, journal_folders(storage)
        owner, known = current_owner(), self._last_runs.get(project)

        def read() -> EarlierRuns:
            _make_ignored(folders[0])
            return read_earlier_runs(journal.find_runs([*attached, *folders]), owner, platform, self.own_ids)

        earlier = within(_READ_SECONDS, read)
        last = self._last_runs[project] = earlier.last
        if last and known and last.id == known.id and last.ending != last.death:  # this process has told of it
            self._last_runs[project] = last._replace(ending=None)
        if dead := [run for run in earlier.dead if run.journal.parent not in attached]:
            within(_READ_SECONDS, lambda: close_journals(dead))
        return earlier

    def _tell(self, project: Path) -> LastRun | None:
        """Hands over the last run, and keeps it without its news."""
        last = self._last_runs.get(project)
        if last:
            self._last_runs[project] = last._replace(death=None, ending=None)
        failure, self._untold_failure = self._untold_failure, None
        if self._went_on_in and self.run:
            self.run.clear_error()
        self._went_on_in = None
        return (last or LastRun("", {}))._replace(ending=failure) if failure else last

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
        cell = self.cell_watcher.running
        if self.run and cell and _is_a_failure(error) and self.run.is_long_work(cell["started"]):
            self.run.note_error(error, cell["number"])
        self.cell_watcher.end_cell("interrupted" if is_interrupt else "ok" if error is None else "error")
        if cell and time.time() - cell["started"] >= FIRST_SAMPLE:  # a trainer's handler may have come and gone
            self._listen_for_sigterm()
        if isinstance(error, Exception) and self._gives_hints:
            self._show_hint(error)

    def _show_hint(self, error: Exception) -> None:
        from nbenv._doctor.hints.error_hints import Recorded, show_hint  # a cell that works needs none of it

        recorded = Recorded(
            cells=list(self.cell_watcher.cells),
            past_runs=partial(read_past_runs, self._folders, self.own_ids),
            last_success=partial(read_last_success, self._folders, self.own_ids),
            has_seen_a_kill=lambda: bool(self.run and self.run.has_seen_a_kill()),
        )
        show_hint(error, self._read_facts, recorded)

    def _listen_for_sigterm(self) -> None:
        if self.run and self.run.crash_file and sys.platform == "linux":  # elsewhere others' handlers cannot be seen
            self.run.crash_file.listen_for_sigterm()

    def _on_exit(self, change: object) -> None:
        """Ends the journal as the kernel is asked to stop.

        A restart is told to the kernel first. It may be killed afterwards, if a cell keeps it busy.
        """
        self.close()


def _is_a_failure(error: BaseException | None) -> TypeGuard[BaseException]:
    """Whether an error is one, unlike Stop or `sys.exit(0)`."""
    return isinstance(error, Exception) or (isinstance(error, SystemExit) and bool(error.code))


def _make_ignored(folder: Path) -> None:
    if not folder.is_dir():
        stop_if_abandoned()
        with suppress(OSError):  # never the project itself, which may be on a Drive that has just gone
            folder.parent.mkdir(exist_ok=True)
            (folder.parent / ".gitignore").write_text("*\n")
            folder.mkdir(exist_ok=True)
