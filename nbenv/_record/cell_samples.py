"""What the readings taken during a cell add up to, and what they say about why it was slow."""

from collections import defaultdict

from nbenv._base.words import MIB, size
from nbenv._machine.hardware.sensor import Limits
from nbenv._record.sampling.energy import EnergyTotals
from nbenv._record.sampling.sampler import Round
from nbenv._record.sampling.timeline import Point, fullness, point_of

LONG_SECONDS = 10.0  # a shorter cell gets no verdict
_ENOUGH_SAMPLES = 3
_IDLE_PERCENT = 40
_ONE_CORE = (0.85, 1.15)


class CellSamples:
    def __init__(self, limits: Limits) -> None:
        self._cores = limits.cores
        self._chips = [chip for chip in limits.chips if chip.visible and chip.key.startswith("gpu")]
        self._energy = EnergyTotals()
        self._rounds = 0
        self._first_clock = self._last_clock = 0.0
        self._power: float | None = None
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._lows: dict[str, float] = {}
        self.peaks: dict[str, float] = {}
        self.fullest: Point = {}  # the reading at which a GPU had used the largest share of its memory

    def add(self, taken: Round) -> Point:
        # A held reading may be an earlier cell's, and so are the first rates, which reach back to the round before.
        stale = taken.held | ({"cpu_percent", "disk_read", "io_wait_percent"} if not self._rounds else set())
        row = {column: value for column, value in taken.row.items() if column not in stale}
        point = point_of(row, self._chips)
        throttled = [row.get(f"{chip.key}_throttled") for chip in self._chips]
        memories = (row.get(f"{chip.key}_memory_used") for chip in self._chips)
        values = {
            **{name: row.get(name) for name in ("ram_own", "disk_read")},
            "gpu_percent": point.get("gpu_percent"),
            "all_gpu_memory": sum(used for used in memories if used is not None),
            "hot": float(1 in throttled),
            "reading": _is_reading(row.get("disk_read"), row.get("io_wait_percent")),
        }
        for name, value in values.items():
            if value is not None:
                self._sums[name] += value
                self._counts[name] += 1
                self.peaks[name] = max(value, self.peaks.get(name, value))
                self._lows[name] = min(value, self._lows.get(name, value))
        self.fullest = max(self.fullest, point, key=fullness)
        self._power = self._energy.enter(taken.clock, taken.joules, taken.watts)
        self._first_clock, self._last_clock = self._first_clock or taken.clock, taken.clock
        self._rounds += 1
        return point

    def mean(self, name: str) -> float | None:
        return self._sums[name] / self._counts[name] if self._counts[name] else None

    def energy(self, seconds: float) -> float | None:
        """Estimates the energy of the whole cell.

        Joules. The mean power between the first and the last reading is taken for the whole cell.
        """
        watched = self._last_clock - self._first_clock
        watts = self._energy.joules / watched if self._energy.joules and watched > 0.5 else self._power
        return None if watts is None else watts * seconds

    def verdict(self, seconds: float, cpu_seconds: float) -> str | None:
        if seconds < LONG_SECONDS or self._rounds < _ENOUGH_SAMPLES:
            return None
        cores, gpu, hot = cpu_seconds / seconds, self.mean("gpu_percent"), self.mean("hot") or 0
        if hot >= 0.25:
            return f"The GPU was throttled by heat, in {hot:.0%} of the readings."
        if gpu is not None and gpu >= _IDLE_PERCENT:
            return None
        if cores < 0.5:
            return self._waited_on_reads(cores)
        at_work = f"{cores:.1f} of {self._cores:g} cores" if self._cores else f"{cores:.1f} cores"
        if gpu == 0 and self.peaks["all_gpu_memory"] == self._lows["all_gpu_memory"]:
            return f"The GPU was never used: it was 0% busy throughout, while {at_work} worked."
        if gpu and cores >= _ONE_CORE[0]:
            return f"The GPU waited for the CPU: it was {gpu:.0f}% busy, while {at_work} worked."
        if _ONE_CORE[0] <= cores <= _ONE_CORE[1] and (self._cores or 0) >= 2:
            return f"One core did all the work: {at_work} were busy."
        return None

    def _waited_on_reads(self, cores: float) -> str | None:
        """Words the verdict that the cell waited for its data, if it did.

        It must have read for most of the time: a cell that imports torch and then sleeps has a high mean too.
        """
        if (self.mean("reading") or 0) <= 0.5:
            return None
        reads = size(self.mean("disk_read") or 0)
        return f"It waited on reads: {reads} a second came in, while {cores:.0%} of one core worked."


def _is_reading(rate: float | None, waiting_percent: float | None) -> bool | None:
    """Whether a sample shows the cell reading from a disk.

    A cell that sleeps, or waits for the network, reads next to nothing.
    """
    if rate is None:
        return None
    return rate >= MIB or (rate >= MIB / 16 and (waiting_percent or 0) >= 20)
