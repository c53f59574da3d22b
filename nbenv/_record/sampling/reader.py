"""Reads every sensor once, without waiting for one that is stuck."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from nbenv._base.threads import Deadline, SpareThread, gather
from nbenv._machine.hardware.readings import Holder, Reading
from nbenv._machine.hardware.sensor import Sensor

_WAIT_SECONDS = 0.5
# A costly sensor rests for this many times as long as it took, which holds it to a quarter of a percent.
_REST_FACTOR = 400
_LONGEST_REST = 30.0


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
