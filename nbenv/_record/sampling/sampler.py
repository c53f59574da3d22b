"""The one sampling thread. It knows no display, and runs for as long as anything subscribes to it."""

from __future__ import annotations

import contextvars
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from nbenv._base.log import failing_alone
from nbenv._base.threads import Deadline, SpareThread, gather
from nbenv._machine.devices import started_frameworks
from nbenv._machine.hardware.sensor import Holder, Reading, Sensor
from nbenv._record.sampling.instruments import Instruments

_FIRST_WAIT = 0.25  # a rate needs two readings, so the second comes soon
_FRESH_SECONDS = 1.0
_ESSENTIAL = ("cpu_percent", "ram_used", "ram_own", "disk_read", "io_wait_percent")
_ESSENTIAL_OF_A_GPU = ("_percent", "_memory_used", "_power", "_throttled")
_WAIT_SECONDS = 0.5
# A costly sensor rests for this many times as long as it took, which holds it to a quarter of a percent.
_REST_FACTOR = 400
_LONGEST_REST = 30.0


class Subscription:
    """Gets a round of readings at its own interval, whatever the other subscribers do."""

    def __init__(self, on_round: Callable[[Round], object], interval: float) -> None:
        self.on_round, self.interval = on_round, interval
        self.due = time.monotonic() + min(interval, _FIRST_WAIT)


class Sampler:
    def __init__(self, instruments: Instruments, notes: started_frameworks.Notes) -> None:
        def allocated() -> dict[str, int]:
            return {f"{name}_allocated": count for name, count in started_frameworks.allocated_memory(notes).items()}

        self.instruments = instruments
        self._reader = Reader([*instruments.sensors, Sensor((), allocated, costly=True)])
        self._subscriptions: list[Subscription] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._latest: Round | None = None

    def read(self) -> Round:
        """Takes a round now, on the caller's thread."""
        taken = self._latest = self._reader.read()
        self.instruments.system.failures.clear()  # a missing reading says it all
        return taken

    def read_essentials(self) -> Round:
        """Takes a round of only the essential readings.

        For the run record, which is always on and must cost little. A viewer's round serves, if it is fresh.
        """
        latest, self._latest = self._latest, None
        if latest and self._subscriptions and time.monotonic() - latest.clock < _FRESH_SECONDS:
            return latest
        taken = self._reader.read(_is_essential)
        self.instruments.system.failures.clear()
        return taken

    def subscribe(self, on_round: Callable[[Round], object], interval: float) -> Subscription:
        subscription = Subscription(on_round, interval)
        with self._changed:
            self._subscriptions.append(subscription)
            if self._thread is None:
                # ipykernel 7.0 refuses a widget update from a thread that lacks the cell's context.
                run = contextvars.copy_context().run
                self._thread = threading.Thread(target=run, args=(self._run,), name="nbenv-monitor", daemon=True)
                self._thread.start()
            self._changed.notify()
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        with self._changed:
            self._subscriptions.remove(subscription)
            ending = None if self._subscriptions else self._thread
            self._changed.notify()
        if ending and ending is not threading.current_thread():
            ending.join(2.0)

    def _run(self) -> None:
        while due := self._wait_for_due():
            with failing_alone("A round of readings"):  # a traceback from here would land in somebody else's cell
                taken = self.read()
                for subscription in due:
                    if subscription in self._subscriptions:
                        with failing_alone("Showing a round of readings"):
                            subscription.on_round(taken)

    def _wait_for_due(self) -> list[Subscription]:
        """Waits until subscribers are due, and returns them. It returns none once nobody subscribes."""
        with self._changed:
            while self._subscriptions:
                now = time.monotonic()
                wait = min(each.due for each in self._subscriptions) - now
                if wait > 0:
                    self._changed.wait(min(wait, threading.TIMEOUT_MAX))
                    continue
                # One that is nearly due shares this round, so that two at one interval cost no more than one.
                due = [each for each in self._subscriptions if each.due - now < each.interval / 2]
                for each in due:
                    each.due = now + each.interval
                return due
            self._thread = None
            self.instruments.resources.close()
            return []


def _is_essential(sensor: Sensor) -> bool:
    """Whether the run record reads this sensor. A TPU is left out, since reading one takes a child process."""
    if not sensor.columns:
        return not sensor.costly  # the energy meters
    column = sensor.columns[0]
    return column in _ESSENTIAL or (column.startswith("gpu") and column.endswith(_ESSENTIAL_OF_A_GPU))


class Round(NamedTuple):
    """One reading of every sensor."""

    clock: float  # monotonic
    row: dict[str, Reading]
    joules: dict[str, float]  # by part
    watts: dict[str, float]
    holders: dict[str, list[Holder]]  # by chip
    held: set[str]  # the columns whose values are from an earlier round


class Reader:
    def __init__(self, sensors: Sequence[Sensor]) -> None:
        self._sensors = sensors
        self._lock, self._spare = threading.Lock(), SpareThread()
        self._columns = [column for sensor in sensors for column in sensor.columns]
        self._in_flight: set[int] = set()
        self._arrived: dict[int, Mapping[str, Any]] = {}
        self._held: dict[int, tuple[float, Mapping[str, Any]]] = {}  # until when a reading stands in for a new one

    def read(self, wanted: Callable[[Sensor], bool] = lambda sensor: True) -> Round:
        with self._lock:
            readings, held = self._read_all([n for n, sensor in enumerate(self._sensors) if wanted(sensor)])
        row: dict[str, Reading] = {"time": time.time(), **dict.fromkeys(self._columns)}
        special: dict[str, dict[str, Any]] = {"joules": {}, "watts": {}, "holders": {}}
        for key, value in readings.items():
            kind, colon, name = key.partition(":")
            if not colon:
                row[key] = value if value is not None and math.isfinite(value) else None
            elif value is not None:
                special[kind][name] = value
        return Round(time.monotonic(), row, held=held, **special)

    def _read_all(self, numbers: list[int]) -> tuple[dict[str, Any], set[str]]:
        now = time.monotonic()
        resting = {n: reading for n, (until, reading) in list(self._held.items()) if now < until}
        due = [n for n in numbers if n not in resting and n not in self._in_flight]
        self._in_flight.update(due)
        gather({n: partial(self._read, n) for n in due}, Deadline(_WAIT_SECONDS), self._spare)
        # One that came too late for the last round is in this one.
        readings = resting | {n: self._arrived.pop(n) for n in list(self._arrived)}
        held = {key for reading in resting.values() for key in reading}
        return {key: value for n in sorted(readings) for key, value in readings[n].items()}, held

    def _read(self, number: int) -> None:
        sensor, began, worked = self._sensors[number], time.monotonic(), time.thread_time()
        try:
            reading = self._arrived[number] = sensor.read()
        finally:
            self._in_flight.discard(number)
        if sensor.costly:
            # Waiting counts for a tenth: it may be a child's work, or only a wait for the GIL.
            cost = max(time.thread_time() - worked, (time.monotonic() - began) / 10)
            self._held[number] = began + min(cost * _REST_FACTOR, _LONGEST_REST), reading
