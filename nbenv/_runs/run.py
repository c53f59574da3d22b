"""This process's run in one project: it finds out how the earlier ones ended, and keeps its own journal."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._checks.runs import environment
from nbenv._core.facts import Facts
from nbenv._core.last_run import DEATHS, Ending, LastRun
from nbenv._core.log import failing_alone
from nbenv._core.system import System
from nbenv._core.threads import stop_if_abandoned
from nbenv._hardware import cgroups
from nbenv._runs import endings, journal
from nbenv._runs.cell_watcher import CellWatcher, Entry
from nbenv._runs.crashes import catch_crashes

_NEWEST = 3  # runs that start at the same moment do not know of each other
_MOST_OPEN = 8
_COPY_AFTER = 10.0  # seconds into a cell


class Dead(NamedTuple):
    """A run that is over, and whose journal does not say so yet."""

    id: str
    journal: Path
    ending: Ending
    crash_file: str | None


class EarlierRuns(NamedTuple):
    total: int = 0
    last: LastRun | None = None
    still_open: Sequence[str] = ()  # the ids of those that may be running, which the next run will have to look at
    dead: Sequence[Dead] = ()


def read_earlier_runs(runs: Mapping[str, Path], *, machines_vanish: bool, own_ids: Sequence[str]) -> EarlierRuns:
    """Finds out how the latest runs ended. It writes nothing, since it may finish too late to be heard."""
    newest = list(runs)[-_NEWEST:]
    waiting = list(newest)
    environments, dead, still_open = {}, [], []
    for run_id in waiting:
        with suppress(KeyError, TypeError, ValueError):  # a journal that makes no sense costs only its own story
            lines = journal.read(runs[run_id], edges_only=True)
            if not lines:
                continue
            if run_id in newest:
                waiting += [other for other in lines[0][1]["open"] if other not in waiting]
            if run_id not in own_ids:
                environments[run_id] = dict(lines[0][1]["environment"])
            if lines[-1][0] == "end":
                continue
            lines = journal.read(runs[run_id])
            ending = endings.ending_of(lines, machines_vanish=machines_vanish)
            if ending.how in ("running", "unknown"):
                still_open.append(run_id)
                continue
            dead.append(Dead(run_id, runs[run_id], ending, lines[0][1].get("crash_file")))
    deaths = [run.ending for run in dead if run.ending.how in DEATHS]
    latest_death = max(deaths, key=lambda death: death.heard, default=None)
    last_run = LastRun(max(environments), environments[max(environments)], latest_death) if environments else None
    return EarlierRuns(len(runs), last_run, sorted(still_open)[-_MOST_OPEN:], dead)


def close_journals(dead: Sequence[Dead]) -> None:
    """Writes an end into the journals of dead runs, so that each death is told once."""
    for run in dead:
        stop_if_abandoned()
        journal.append_to_another(run.journal, "end", run.ending._asdict())
        _remove(run.crash_file, run.id)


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
        crash_folder: Path,
        still_open: Sequence[str],
        script: str | None,
        on_long_cell: Callable[[], None],
    ) -> None:
        self.started = time.time()
        milliseconds = int(self.started % 1 * 1000)
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(self.started))}-{milliseconds:03}{os.urandom(2).hex()}"
        self._cell_watcher, self._on_long_cell = cell_watcher, on_long_cell
        self._lock = threading.RLock()
        self._writer: journal.Writer | None = journal.Writer(journal.path_of(folder, self.id))
        self._crash_file = catch_crashes(crash_folder / self.id)
        self._kill_counter: str | None
        self._kill_counter, kills = cgroups.oom_kills(System()) or (None, None)
        self._packages: Entry | None = None
        self._module_count = 0
        self._last_cell_seconds = 0.0
        gpus = [chip for chip in facts.hardware.accelerators if chip.visible is not False]
        self.header: Entry = {
            "format": journal.FORMAT,
            "started": round(self.started, 3),
            "script": script,
            **endings.this_process(),
            "open": list(still_open),
            "environment": {**environment(facts), "image": host_image()},
            "ram_limit": facts.hardware.memory.usable,
            "gpu_memory_limit": max((gpu.memory_total or 0 for gpu in gpus), default=0) or None,
            "kill_counter": self._kill_counter,
            "kills": kills,
            "crash_file": self._crash_file and str(self._crash_file.path),
        }
        self.write("run", self.header)
        atexit.register(self.end)

    def write(self, kind: str, entry: Entry) -> None:
        if kind in ("start", "reading") and self._kill_counter:
            entry = {**entry, "kills": cgroups.read_oom_kills(System(), self._kill_counter)}
        with self._lock:
            if self._writer is None:
                return
            self._writer.append(journal.encode(kind, entry))
            if self._writer.size > journal.MAX_BYTES and kind in ("cell", "reading"):
                self._writer.replace(b"".join(journal.encode(*line) for line in self._lines_to_keep(kind, entry)))

    def catch_up(self, cell_seconds: float) -> None:
        if len(sys.modules) != self._module_count:
            from nbenv._runs.changes import current_packages

            self._module_count = len(sys.modules)
            if (packages := current_packages()) != self._packages:
                self._packages = packages
                self.write("packages", packages)
        if self._last_cell_seconds < _COPY_AFTER <= cell_seconds:
            self._on_long_cell()
        self._last_cell_seconds = cell_seconds

    def end(self) -> None:
        if self._writer is None:
            return
        with failing_alone("Recording the packages"):
            self.catch_up(0.0)
        with self._lock:
            self.write("end", {"how": "ended", "heard": round(time.time(), 3)})
            self._writer = None
        if self._crash_file:
            self._crash_file.close()
            _remove(str(self._crash_file.path), self.id)
        atexit.unregister(self.end)

    def has_journal(self) -> bool:
        return self._writer is not None and self._writer.path.exists()

    def leave_to_parent(self) -> None:
        """Lets go of the journal in a forked process, whose cells, crash and exit are not this run's."""
        self._writer, self._lock = None, threading.RLock()  # a thread that the fork left behind may hold the lock
        if self._crash_file:
            self._crash_file.close()

    def _lines_to_keep(self, last_kind: str, last: Entry) -> Iterator[journal.Line]:
        """The lines that a journal keeps when it has reached its limit."""
        cell_watcher, since = self._cell_watcher, self.header["started"]
        yield "run", self.header
        if self._packages:
            yield "packages", self._packages
        points: list[Any] = cell_watcher.timeline.points if cell_watcher.timeline else []
        yield from (("reading", point) for point in points if point["time"] >= since)
        yield from (("save", save) for save in list(cell_watcher.saves) if save["time"] >= since)
        yield from (("cell", cell) for cell in list(cell_watcher.cells) if cell["started"] + cell["seconds"] >= since)
        if last_kind == "reading" and cell_watcher.running:
            yield from (("start", cell_watcher.running), (last_kind, last))


def host_image() -> str | None:
    """Names the host's image. Kaggle's is built on Colab's, and has both variables."""
    return os.environ.get("KAGGLE_DOCKER_IMAGE") or os.environ.get("COLAB_RELEASE_TAG") or None


def drop_old_runs(folders: Sequence[Path]) -> None:
    """Deletes the journals of all but the newest runs.

    Only journals of this format or an older one: a newer version looks after its own.
    """
    for run_id, path in list(journal.find_runs(folders).items())[: -journal.KEPT_RUNS]:
        with suppress(OSError):
            if journal.read(path, edges_only=True) or path.stat().st_size == 0:
                for folder in folders:
                    journal.path_of(folder, run_id).unlink(missing_ok=True)


def _remove(crash_file: str | None, run_id: str) -> None:
    if crash_file and Path(crash_file).name == run_id:  # a journal's word alone deletes nothing
        with suppress(OSError):
            os.unlink(crash_file)
