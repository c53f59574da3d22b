"""This process's run in one project, and its journal."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from nbenv._base.log import failing_alone
from nbenv._base.system import System
from nbenv._base.threads import within
from nbenv._doctor.checks.run_checks import environment
from nbenv._machine.facts import Facts
from nbenv._machine.hardware import cgroups, ram
from nbenv._record import endings, journal, owners
from nbenv._record.cell_watcher import CellWatcher, Entry
from nbenv._record.changes import packages_in_use
from nbenv._record.crashes import CrashFile
from nbenv._record.earlier_runs import EarlierRuns
from nbenv._record.harmless_text import harmless_error

_LAST_UPDATE_SECONDS = 2.0
_COPY_AFTER = 10.0  # seconds into a cell
_LONG_SECONDS = 10.0  # an error that comes sooner was seen by whoever started the work
_HEARTBEAT_SECONDS = (0.5, 10.0)  # the least and the most. In between, it is a twentieth of the script's age


class RunWriter:
    """Writes this process's journal.

    `folder` is on a disk that does not keep a hook waiting. Raises OSError if no journal can be made there.
    """

    def __init__(
        self,
        facts: Facts,
        cell_watcher: CellWatcher,
        folder: Path,
        *,
        owner: owners.Owner,
        earlier: EarlierRuns,
        crash_folder: Path,
        on_long_cell: Callable[[], None],
    ) -> None:
        self.started = time.time()
        self.id = journal.new_id(self.started, earlier.ids)
        self._cell_watcher, self._on_long_cell = cell_watcher, on_long_cell
        self._lock, self._has_ended = threading.RLock(), threading.Event()
        path = journal.path_of(folder, self.id)
        path.touch()
        self._writer: journal.Writer | None = journal.Writer(path)
        self.crash_file: CrashFile | None = None
        with suppress(OSError):
            self.crash_file = CrashFile(crash_folder / self.id)
        self._kill_counter: str | None
        self._kill_counter, kills = cgroups.oom_kills(System()) or (None, None)
        self._latest: dict[str, Entry] = {}  # the last line of each kind
        self._module_count = 0
        self._last_cell_seconds = 0.0
        self._earlier_error = id(getattr(sys, "last_value", None))
        gpus = [chip for chip in facts.hardware.accelerators if chip.visible is not False]
        self.header: Entry = {
            "format": journal.FORMAT,
            "started": round(self.started, 3),
            **owner._asdict(),
            **owners.this_process(),
            "open": list(earlier.still_open),
            "environment": {**environment(facts), "image": host_image()},
            "ram_limit": facts.hardware.memory.usable,
            "gpu_memory_limit": max((gpu.memory_total or 0 for gpu in gpus), default=0) or None,
            "kill_counter": self._kill_counter,
            "kills": kills,
            "crash_file": self.crash_file and str(self.crash_file.path),
            "hears_sigterm": bool(self.crash_file and self.crash_file.hears_sigterm),
            "heartbeat": owner.script is not None,
        }
        self.tracker = endings.EndingTracker(self.header)
        self.write("run", self.header)
        atexit.register(self._at_exit)
        if owner.script is not None:
            with suppress(RuntimeError):  # no threads to be had
                threading.Thread(target=self._beat, name="nbenv-record", daemon=True).start()

    def write(self, kind: str, entry: Entry) -> None:
        if kind in ("start", "reading") and self._kill_counter:
            entry = {**entry, "kills": cgroups.read_oom_kills(System(), self._kill_counter)}
        with self._lock:
            if self._writer is None:
                return
            self.tracker.follow(kind, entry)
            self._latest[kind] = entry
            self._writer.append(journal.encode(kind, entry), can_wait=kind == "reading")
            if self._writer.size > journal.MAX_BYTES and kind in ("cell", "reading"):
                self._writer.replace(b"".join(journal.encode(*line) for line in self._lines_to_keep(kind)))

    def note_error(self, error: BaseException, cell: int | None, *, lasts: bool = False) -> None:
        """Records an error as news for the next run. The next cell or save makes it old, unless it `lasts`."""
        entry = {"error": harmless_error(error), "cell": cell, "time": round(time.time(), 3)}
        self.write("error", {**entry, "lasts": True} if lasts else entry)

    def clear_error(self) -> None:
        if self.tracker.ending.error:
            self.write("error", {"error": None, "time": round(time.time(), 3)})

    def has_seen_a_kill(self) -> bool:
        """Whether the system has killed a process for lack of memory since the latest cell began."""
        before = self._latest.get("start", {}).get("kills")
        now = cgroups.read_oom_kills(System(), self._kill_counter) if self._kill_counter else None
        return before is not None and now is not None and now > before

    def is_long_work(self, since: float) -> bool:
        """Whether the work that began at that time has lasted, or has saved a checkpoint. Its error is then news."""
        return time.time() - since >= _LONG_SECONDS or (self.tracker.ending.saved_at or 0) >= since

    def catch_up(self, cell_seconds: float) -> None:
        if len(sys.modules) != self._module_count:
            self._module_count, known = len(sys.modules), self._latest.get("packages")
            if (packages := packages_in_use(known)) != known:
                self.write("packages", packages)
        if self._last_cell_seconds < _COPY_AFTER <= cell_seconds:
            self._on_long_cell()
        self._last_cell_seconds = cell_seconds

    def end(self) -> None:
        if self._writer is None:
            return
        self._has_ended.set()
        with failing_alone("Recording the packages"):
            within(_LAST_UPDATE_SECONDS, lambda: self.catch_up(0.0))  # a folder of packages may hang
        with self._lock:
            last = self.tracker.ending._replace(how="ended", heard=round(time.time(), 3), cell=None, source=None)
            self.write("end", endings.end_entry(last._replace(last_act=None)))
            self._writer = None
        if self.crash_file:
            self.crash_file.close()
            with suppress(OSError):
                self.crash_file.path.unlink()
        atexit.unregister(self._at_exit)

    def has_journal(self) -> bool:
        return self._writer is not None and self._writer.path.exists()

    def leave_to_parent(self) -> None:
        """Lets go of the journal in a forked process, whose cells, crash and exit are not this run's."""
        self._writer, self._lock = None, threading.RLock()  # a thread that the fork left behind may hold the lock
        if self.crash_file:
            self.crash_file.close()

    def _at_exit(self) -> None:
        """Ends the journal, with the error that Python has just printed if that is what ends a script."""
        error = getattr(sys, "last_value", None)
        is_script = self.header["script"] is not None and not hasattr(sys, "ps1")  # a prompt goes on after an error
        is_new = isinstance(error, BaseException) and id(error) != self._earlier_error
        if error is not None and is_script and is_new and self.is_long_work(self.header["started"]):
            self.note_error(error, None)
        self.end()

    def _beat(self) -> None:
        """Notes now and then that a script is alive, and the RAM in use, since it has no cells to be heard from."""
        (least, most), born = _HEARTBEAT_SECONDS, time.monotonic()
        while not self._has_ended.wait(min(most, max(least, (time.monotonic() - born) / 20))):
            with failing_alone("Recording that the script is alive"):
                used = ram.probe(System()).used
                self._cell_watcher.add_reading({"time": round(time.time(), 2), **({"ram": used} if used else {})})

    def _lines_to_keep(self, last_kind: str) -> Iterator[journal.Line]:
        """The lines that a journal keeps when it has reached its limit."""
        cell_watcher, since, ending = self._cell_watcher, self.header["started"], self.tracker.ending
        yield "run", self.header
        yield from (("reading", point) for point in cell_watcher.timeline.points if point["time"] >= since)
        yield from (("save", save) for save in list(cell_watcher.saves) if save["time"] >= since)
        yield from (("cell", cell) for cell in list(cell_watcher.cells) if cell["started"] + cell["seconds"] >= since)
        still_true = {
            "packages": True,
            "start": ending.cell is not None,
            "error": ending.error,
            "limit": ending.limit_at,
            "flush": ending.last_act,
            "reading": last_kind == "reading",
        }
        yield from ((kind, self._latest[kind]) for kind in still_true if still_true[kind] and kind in self._latest)


def host_image() -> str | None:
    """Names the host's image. Kaggle's is built on Colab's, and has both variables."""
    return os.environ.get("KAGGLE_DOCKER_IMAGE") or os.environ.get("COLAB_RELEASE_TAG") or None
