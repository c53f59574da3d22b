"""Measures each cell. The hooks read only what is quick, and a thread samples the cells that last."""

from __future__ import annotations

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from nbenv._base.log import failing_alone
from nbenv._doctor.hints.cell_code import checksum
from nbenv._record.harmless_text import harmless_code
from nbenv._record.process_usage import Meter, Usage
from nbenv._record.sampling.timeline import Point, Timeline

if TYPE_CHECKING:
    from nbenv._record.cell_samples import CellSamples
    from nbenv._record.sampling.sampler import Sampler


KEPT_CELLS = 1000
KEPT_SAVES = 200
FIRST_SAMPLE = 0.25  # seconds into a cell
INTERVAL = 2.0
_SETTLE_SECONDS = 0.5  # so that finding the sensors does not compete with the rest of setup()
_SOURCE_LENGTH = 120
_SAYS_NOTHING = ("#", "%%time", "%%capture")
_IMPORT = r"(?m)^(from \S+ )?import (\([^)]*\)|(\\\n|[^;\n])*$)"  # also one of several lines

Entry = dict[str, Any]  # a cell or a save, as the journal has it


class Listener(Protocol):
    def write(self, kind: str, entry: Entry) -> None: ...
    def catch_up(self, cell_seconds: float) -> None:
        """Does slower work on the watcher's thread: after each sample, and when the cells have stopped."""


class _RunningCell:
    def __init__(self, meter: Meter, code: str) -> None:
        self.started, self.code = time.time(), code
        self.usage = meter.read(ask_children=False)
        self.samples: CellSamples | None = None
        self.ended = threading.Event()
        self.clock = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.clock


class CellWatcher:
    """Takes each cell's figures, keeps the latest, and passes them to a listener."""

    def __init__(self, sampler: Callable[[], Sampler]) -> None:
        self.cells: deque[Entry] = deque(maxlen=KEPT_CELLS)
        self.saves: deque[Entry] = deque(maxlen=KEPT_SAVES)
        self.running: Entry | None = None
        self.timeline = Timeline()
        self.listener: Listener | None = None
        self._sampler, self._meter = sampler, Meter()
        self._cell: _RunningCell | None = None
        self._last_end = time.monotonic()
        self._wake, self._lock = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def start_cell(self, number: int, code: str) -> None:
        if self._cell:  # its end was never told
            self._cell.ended.set()
        if time.monotonic() - self._last_end > FIRST_SAMPLE:
            self._meter.count_childrens_time()
        cell = self._cell = _RunningCell(self._meter, checksum(code))
        self.running = {"number": number, "source": first_line(code), "started": round(cell.started, 3)}
        self.announce_cell()
        self._wake.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="nbenv-record", daemon=True)
            self._thread.start()

    def announce_cell(self) -> None:
        if running := self.running:
            self._tell("start", running)

    def end_cell(self, status: str) -> None:
        cell, running = self._cell, self.running
        if cell is None or running is None:
            return
        seconds = cell.seconds
        cell.ended.set()
        try:
            usage = self._meter.read(ask_children=seconds >= FIRST_SAMPLE)
            if cell.samples:
                self._sample(cell)
        finally:
            self._cell = self.running = None
            self._last_end = time.monotonic()
        before, samples = cell.usage, cell.samples
        peaks = [before.ram, usage.ram, samples.peaks.get("ram_own") if samples else None]
        if usage.own_peak > before.own_peak:
            peaks.append(usage.own_peak + min(before.childrens_ram, usage.childrens_ram))
        if _has_a_new_childs_peak(before, usage):
            peaks.append(usage.child_peak)
        cpu_seconds = max(0.0, usage.cpu_seconds - before.cpu_seconds)
        peak = max(filter(None, peaks), default=None)
        figures = {
            "seconds": round(seconds, 4),
            "status": status,
            "code": cell.code,
            "cpu_seconds": round(cpu_seconds, 4),
            "ram_peak": peak,
            "ram_peak_may_be_higher": (peak and _may_have_missed_a_peak(peak, before, usage)) or None,
            "ram_change": usage.ram - before.ram if usage.ram and before.ram else None,
        }
        if samples:
            figures["gpu_memory_peak"] = samples.fullest.get("gpu_memory")
            figures["gpu_percent"] = _rounded(samples.mean("gpu_percent"))
            figures["energy"] = _rounded(samples.energy(seconds))
            figures["verdict"] = samples.verdict(seconds, cpu_seconds)
        entry = {**running, **{name: value for name, value in figures.items() if value is not None}}
        self.cells.append(entry)
        self._tell("cell", entry)

    def note_save(self, step: int, folder: str = "") -> None:
        """Marks that a checkpoint was saved in `folder`. Any thread may call it."""
        self.saves.append(entry := {"step": step, "time": round(time.time(), 3), "folder": folder})
        self._tell("save", entry)

    def add_reading(self, point: Point) -> None:
        self.timeline.add(point)
        self._tell("reading", point)

    def _watch(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        while self._wake.wait():
            self._wake.clear()
            time.sleep(FIRST_SAMPLE)  # quick cells come and go unseen
            while cell := self._cell:
                with failing_alone("Sampling a cell"):  # a traceback from here would land in somebody's cell
                    if cell.seconds >= FIRST_SAMPLE and not cell.ended.is_set():
                        self._sample(cell)
                        self._catch_up(cell.seconds)
                if cell.ended.wait(INTERVAL if cell.samples else FIRST_SAMPLE):
                    time.sleep(FIRST_SAMPLE)
            with failing_alone("Recording the packages"):
                self._catch_up(0.0)

    def _sample(self, cell: _RunningCell) -> None:
        from nbenv._record.cell_samples import CellSamples

        sampler = self._sampler()
        taken = sampler.read_essentials()
        with self._lock:
            if cell is not self._cell:  # it ended while the sensors were being read
                return
            samples = cell.samples or CellSamples(sampler.instruments.limits)
            point: Point = samples.add(taken)
            cell.samples = samples
            self.add_reading(point)

    def _catch_up(self, cell_seconds: float) -> None:
        if listener := self.listener:
            listener.catch_up(cell_seconds)

    def _tell(self, kind: str, entry: Entry) -> None:
        if listener := self.listener:
            listener.write(kind, entry)


def first_line(code: str) -> str:
    """Picks the line that stands for a cell.

    The first that says what the cell does, less what may be a secret. Imports count only if there is nothing else.
    """
    start = code[:4000]
    lines = (line.strip() for line in (*re.sub(_IMPORT, "", start).splitlines(), *start.splitlines()))
    line = harmless_code(next((line for line in lines if line and not line.startswith(_SAYS_NOTHING)), ""))
    return line if len(line) <= _SOURCE_LENGTH else line[: _SOURCE_LENGTH - 1] + "…"


def _has_a_new_childs_peak(before: Usage, after: Usage) -> bool:
    """Whether the highest peak of any child is one that this cell has reached.

    A child starts with the kernel's own highest, and one that an earlier cell started may have had its peak then.
    """
    is_its_own = after.child_peak > max(before.child_peak, 1.05 * after.own_peak)
    return is_its_own and before.children <= after.children


def _may_have_missed_a_peak(peak: float, before: Usage, after: Usage) -> bool:
    """Whether RAM may have gone higher between two readings. The system keeps only each process's highest ever."""
    had_children = (
        after.ended_childrens_seconds > before.ended_childrens_seconds or after.child_peak > before.child_peak
    )
    return bool(had_children or before.childrens_ram or after.childrens_ram or peak < 0.95 * after.own_peak)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)
