"""One viewer's own series of readings: its interval, history, peaks and energy, and the warnings that they call for."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, takewhile

from nbenv._base.words import listing, size
from nbenv._machine.hardware.sensor import CHARTED, Limits, Reading, Snapshot
from nbenv._project.survey import is_nearly_full
from nbenv._record.sampling.energy import EnergyTotals
from nbenv._record.sampling.sampler import Round, Sampler, Subscription
from nbenv._record.sampling.timeline import Point, Timeline, point_of

RECENT = 600
OLDER = 1440  # between 720 and 1,440 are kept: over 12 hours, about one a minute
Sample = Mapping[str, Reading]
_NEARLY_GONE = 0.9
_GPU_NEARLY_GONE = 0.95
_SUSTAINED_SECONDS = 15.0  # loading a model looks like starvation for a moment
_IDLE_PERCENT, _SATURATED_PERCENT = 30, 85


class LiveSeries:
    def __init__(
        self,
        sampler: Sampler,
        on_sample: Callable[[Snapshot], None] | None = None,
        running_cell: Callable[[], int | None] = lambda: None,
    ) -> None:
        self._sampler, self._on_sample, self._running_cell = sampler, on_sample, running_cell
        self._timeline = Timeline()
        self._recent_points: deque[Point] = deque(maxlen=RECENT)
        self._subscription: Subscription | None = None
        self._history, self._energy = History(), EnergyTotals()
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._subscription is not None

    def run(self, interval: float) -> None:
        """Starts it, resumes it, or changes its interval."""
        earlier, self._subscription = self._subscription, self._sampler.subscribe(self._add, interval)
        if earlier:
            self._sampler.unsubscribe(earlier)

    def pause(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            self._sampler.unsubscribe(subscription)
        self._energy.interrupt()

    def sample(self) -> Snapshot:
        """Takes a sample now, on the caller's thread."""
        return self._add(self._sampler.read())

    def samples(self) -> list[Sample]:
        with self._lock:
            return self._history.samples()

    def points(self, *, recent_only: bool) -> list[Point]:
        """Lists the timeline's points. The recent ones have not been thinned."""
        with self._lock:
            whole = list(self._timeline.points)
            recent = list(self._recent_points) if recent_only else []
        return [point for point in whole if not recent or point["time"] < recent[0]["time"]] + recent

    def _add(self, taken: Round) -> Snapshot:
        history, limits, row = self._history, self._sampler.instruments.limits, dict(taken.row)
        row["cell"] = self._running_cell()
        with self._lock:
            power = self._energy.enter(taken.clock, taken.joules, taken.watts)
            if self._energy.joules is not None:
                row.update(power=power, energy=self._energy.joules)
            if not self.is_running:  # the time until the next sample is not part of the series
                self._energy.interrupt()
            history.add(row)
            point = point_of(row, [chip for chip in limits.chips if chip.visible])
            self._timeline.add(point)
            self._recent_points.append(point)
            snapshot = Snapshot(
                limits=limits,
                time=row["time"] or 0.0,
                recent=list(islice(reversed(history.recent), CHARTED))[::-1],
                peaks=dict(history.peaks),
                lows=dict(history.lows),
                holders=taken.holders,
                counted=self._energy.counted,
                hints=list(live_warnings(limits, history.recent)),
            )
        if self._on_sample:
            self._on_sample(snapshot)
        return snapshot


class History:
    def __init__(self) -> None:
        self.recent: deque[Sample] = deque()
        self.peaks: dict[str, float] = {}
        self.lows: dict[str, float] = {}
        self._older: list[Sample] = []
        self._retired = 0
        self._stride = 1

    def add(self, sample: Sample) -> None:
        self.recent.append(sample)
        for column, value in sample.items():
            if value is not None:
                if value >= self.peaks.get(column, value):
                    self.peaks[column] = value
                if value <= self.lows.get(column, value):
                    self.lows[column] = value
        if len(self.recent) > RECENT:
            self._retire(self.recent.popleft())

    def samples(self) -> list[Sample]:
        return [*self._older, *self.recent]

    def _retire(self, sample: Sample) -> None:
        if self._retired % self._stride == 0:
            self._older.append(sample)
        self._retired += 1
        if len(self._older) > OLDER:
            self._older, self._stride = self._older[::2], self._stride * 2


def live_warnings(limits: Limits, recent: Sequence[Sample]) -> Iterator[str]:
    now = recent[-1]

    def exceeds(column: str, limit: int | None, share: float) -> bool:
        return bool(limit and (now.get(column) or 0) > share * limit)

    if exceeds("ram_used", limits.ram, _NEARLY_GONE):
        yield "RAM is nearly gone, and the kernel dies when it is. Save now, and load less at a time."
    if exceeds("shm_used", limits.shm, _NEARLY_GONE):
        yield "/dev/shm is nearly full. Use fewer DataLoader workers, or a smaller batch."
    full = [
        c.label for c in limits.chips if c.visible and exceeds(f"{c.key}_memory_used", c.memory_total, _GPU_NEARLY_GONE)
    ]
    if full:
        yield f"Memory is nearly gone on {listing(full)}. If it runs out, use a smaller batch or mixed precision."
    for code, cause in ((1, "by heat. Check its cooling"), (2, "by its hardware, often for lack of power")):
        if slowed := [c.label for c in limits.chips if c.visible and now.get(f"{c.key}_throttled") == code]:
            yield f"{listing(slowed)} {'is' if len(slowed) == 1 else 'are'} being slowed down {cause}."
    free = now.get("disk_free")
    if free is not None and limits.disk and is_nearly_full(int(free), limits.disk):
        yield f"Only {size(free)} of disk is left. The next checkpoint may not fit."
    if _is_starved(limits, recent):
        yield (
            "The GPU is mostly idle while the CPU is saturated. Is the model on `env.device`? If so, loading "
            "the data is the bottleneck."
        )


def _is_starved(limits: Limits, recent: Sequence[Sample]) -> bool:
    since = (recent[-1]["time"] or 0) - _SUSTAINED_SECONDS
    window = list(takewhile(lambda sample: (sample["time"] or 0) >= since, reversed(recent)))
    gpus = [f"{chip.key}_percent" for chip in limits.chips if chip.visible and chip.key.startswith("gpu")]
    if not gpus or len(window) == len(recent):  # it has not been watching for that long
        return False

    def mean(column: str) -> float | None:
        values = [value for sample in window if (value := sample.get(column)) is not None]
        return sum(values) / len(values) if values else None

    busiest = [mean(column) for column in gpus]
    return (mean("cpu_percent") or 0) > _SATURATED_PERCENT and all(m is not None and m < _IDLE_PERCENT for m in busiest)
