"""One viewer's own series of readings: its interval, history, peaks and energy."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from itertools import islice

from nbenv._machine.hardware.readings import CHARTED, Snapshot
from nbenv._record.sampling.energy import EnergyTotals
from nbenv._record.sampling.history import RECENT, History, Sample
from nbenv._record.sampling.live_warnings import hints
from nbenv._record.sampling.reader import Round
from nbenv._record.sampling.sampler import Sampler, Subscription
from nbenv._record.sampling.timeline import Point, Timeline, point_of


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
                hints=list(hints(limits, history.recent)),
            )
        if self._on_sample:
            self._on_sample(snapshot)
        return snapshot
