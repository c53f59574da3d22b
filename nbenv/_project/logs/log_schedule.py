"""When logs are copied: after each cell and each save, every few minutes, and as Python exits."""

import atexit
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from nbenv._base.log import log_failure
from nbenv._base.threads import Background, Cancelled, Deadline
from nbenv._project.drive import watchdog
from nbenv._project.drive.google_drive import Drive
from nbenv._project.logs.log_copy import FolderCopy, JournalCopy, LogCopy, copy_lock

SECONDS = 180.0
EXIT_SECONDS = 10.0
_CLEAN_UP_SECONDS = 3.0
_PAUSE_SECONDS = 0.2  # a loop often writes its log just after it saves
_TOO_SLOW = "Google Drive was too slow. End with `env.sync()`, which waits for as long as it takes."


class LogSchedule:
    """Holds each project's copier, and runs them on a thread or when asked."""

    def __init__(self, drive: Drive, on_change: Callable[[], None]) -> None:
        self._drive, self._on_change = drive, on_change
        self.copies: dict[tuple[Path, Path], LogCopy] = {}
        self.journals: dict[tuple[Path, Path], JournalCopy] = {}
        self._scheduled: list[FolderCopy] = []
        self._wake = threading.Event()
        self._exiting = threading.Event()
        self._untold: list[str] = []
        self._cell_is_running = True

    def log_copy(self, source: Path, project: Path, mount_point: Path) -> LogCopy:
        """Returns the copier of a project's logs, which is the same however often setup() is run."""
        copy = self.copies.setdefault((source, project), LogCopy(source, project, mount_point, self._drive))
        copy.mount_point = mount_point
        return copy

    def keep_copying_journals(self, source: Path, destination: Path, mount_point: Path) -> None:
        """Has the journals in a local folder copied to Drive whenever the logs are."""
        copy = JournalCopy(source, destination, mount_point, self._drive)
        self.keep_copying(self.journals.setdefault((source, destination), copy))

    def keep_copying(self, copy: FolderCopy) -> None:
        if copy in self._scheduled:
            return
        self._scheduled.append(copy)
        if len(self._scheduled) == 1:
            atexit.register(self._at_exit)
            with suppress(RuntimeError):  # with no threads to be had, sync() and the exit still copy
                threading.Thread(target=self._loop, name="nbenv-logs", daemon=True).start()

    def leave_to_parent(self) -> None:
        """Has a forked process copy nothing as it exits."""
        atexit.unregister(self._at_exit)

    def copy_soon(self) -> None:
        self._wake.set()

    def copy_now(self, copy: LogCopy, *, verify: bool) -> None:
        """Copies a project's logs, and waits for it. Raises OSError."""
        before = copy.last_copy, copy.failing
        try:
            self._run(copy, verify)
            copy.failing = False
        except Exception:
            copy.failing = True
            raise
        finally:
            if before != (copy.last_copy, copy.failing):
                self._on_change()

    def copy_journals(self, *, verify: bool) -> None:
        """Copies the journals, and waits for it.

        Nobody asked for these, so a failure is not told. They are tried again each time.
        """
        for copy in list(self.journals.values()):
            try:
                self._run(copy, verify)
            except OSError as error:
                log_failure(f"Copying {copy.source}", error)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps every copy from running during the block.

        A copy that has a file open on Drive would keep it from being unmounted.
        """
        with ExitStack() as locks:
            for source in sorted({source for source, _ in (*self.copies, *self.journals)}):
                locks.enter_context(copy_lock(source))
            yield

    def before_cell(self) -> None:
        self._cell_is_running = True
        self._tell()

    def after_cell(self) -> None:
        self._cell_is_running = False
        self.copy_soon()

    def _run(self, copy: FolderCopy, verify: bool) -> None:
        with self._drive.in_use(copy.mount_point):
            watchdog.run(partial(copy.copy_changed, verify=verify), copy.mount_point, self._make_way_for_the_exit)

    def _make_way_for_the_exit(self) -> None:
        """Cancels a background copy once Python is exiting.

        A long copy in the background would keep the last, small changes waiting.
        """
        if self._exiting.is_set() and threading.current_thread().daemon:
            raise Cancelled

    def _loop(self) -> None:
        told: set[LogCopy] = set()
        with suppress(Cancelled):
            while True:
                self._wake.wait(SECONDS)
                if self._exiting.wait(_PAUSE_SECONDS):
                    return
                self._wake.clear()
                self._copy_in_background(told)

    def _copy_in_background(self, told: set[LogCopy]) -> None:
        for copy in [copy for copy in self._scheduled if isinstance(copy, LogCopy)]:
            try:
                self.copy_now(copy, verify=False)
                told.discard(copy)
            except Cancelled:
                return
            except Exception as error:
                log_failure(f"Copying {copy.source}", error)
                if copy not in told:
                    told.add(copy)
                    self._untold.append(
                        f"nbenv: the logs in {copy.source} were not copied, and will be tried again. "
                        + watchdog.failure_of(error)
                    )
        if self._cell_is_running:
            self._tell()
        self.copy_journals(verify=False)

    def _tell(self) -> None:
        """Prints the failures that have been kept for a running cell.

        What a thread prints between cells may never be shown.
        """
        with suppress(IndexError):
            while True:
                print(self._untold.pop(0), file=sys.stderr, flush=True)

    def _at_exit(self) -> None:
        self._exiting.set()
        running = {copy: Background(copy.copy_changed, "nbenv-files") for copy in self._scheduled}
        deadline = Deadline(EXIT_SECONDS)
        late = [copy for copy, work in running.items() if not work.wait(deadline.remaining)]
        for copy in late:
            running[copy].abandon()
        deadline = Deadline(_CLEAN_UP_SECONDS)
        for copy, work in running.items():
            work.wait(deadline.remaining)
            cause = _TOO_SLOW if copy in late else _failure_of(work)
            if cause and isinstance(copy, LogCopy):
                print(f"nbenv: some logs in {copy.source} were not copied as Python exited. {cause}", file=sys.stderr)


def _failure_of(finished: Background[None]) -> str | None:
    try:
        finished.result()
    except OSError as error:
        return watchdog.failure_of(error)
    return None


def between_copies(local_folder: Path, work: Callable[[], None]) -> None:
    """Starts work on Drive in the background. It takes turns with that folder's copies, and so with flush()."""

    def with_lock() -> None:
        with copy_lock(local_folder):
            work()

    Background(with_lock, "nbenv-files")
