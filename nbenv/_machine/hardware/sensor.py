"""Sensors and their readings. A sensor is one call that can fail or hang without taking another with it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from nbenv._base.system import System
from nbenv._machine.report_records import Accelerator

CHARTED = 90  # samples in a chart
Reading = float | None  # None: it could not be taken


class Sensor(NamedTuple):
    """A source of live readings. `read` returns readings by column name. Three kinds of key are not columns:

    `watts:<part>` and `joules:<part>` (a running count) go to the energy book, and `holders:<chip>` to the view.
    """

    columns: tuple[str, ...]  # these are missing, not absent, when it fails
    read: Callable[[], Mapping[str, Any]]
    costly: bool = False  # it is read less often if it turns out to be slow


def single(column: str, read: Callable[[], float | None], *, costly: bool = False) -> Sensor:
    return Sensor((column,), lambda: {column: read()}, costly)


def scaled(number: int | None, factor: float) -> float | None:
    return None if number is None else number * factor


def from_file(system: System, column: str, path: str, factor: float = 1) -> Sensor:
    return single(column, lambda: scaled(system.read_int(path), factor))


class Rate:
    """Turns a running count into its growth a second. The first count has nothing to compare with."""

    _SHORTEST = 0.05  # the kernel counts time in hundredths of a second

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None
        self._rate: float | None = None

    def update(self, count: float | None) -> float | None:
        now = time.monotonic()
        if count is None:
            self._last = self._rate = None
        elif self._last is None:
            self._last = now, count
        elif now - self._last[0] >= self._SHORTEST:
            self._rate = max(0.0, (count - self._last[1]) / (now - self._last[0]))
            self._last = now, count
        return self._rate


def percent_of_time(seconds: Callable[[], float | None], cores: float = 1) -> Callable[[], float | None]:
    """Makes a reader of load, from a running count of the seconds spent on so many cores."""
    rate = Rate()

    def read() -> float | None:
        share = rate.update(seconds())
        return None if share is None else min(100.0, share / cores * 100)

    return read


class Chip(NamedTuple):
    key: str  # "gpu0", the prefix of its readings
    label: str
    name: str
    memory_total: int | None
    visible: bool


class Limits(NamedTuple):
    """What the readings are measured against."""

    cores: float | None
    ram: int | None
    disk: int | None
    disk_path: str
    shm: int | None
    chips: tuple[Chip, ...]


class SensorContext(NamedTuple):
    """What a vendor's file needs to make the sensors of its chips."""

    system: System
    chips: Sequence[tuple[Accelerator, Chip]]  # that vendor's only
    resources: ExitStack  # closed when the sampling ends
    describe: Callable[[Chip], None]  # takes what has been learnt of a chip since


class Holder(NamedTuple):
    pid: int
    name: str
    memory: int | None


class Snapshot(NamedTuple):
    limits: Limits
    time: float
    recent: Sequence[Mapping[str, Reading]]  # oldest first; the last is now
    peaks: Mapping[str, float]
    lows: Mapping[str, float]
    holders: Mapping[str, Sequence[Holder]]  # by chip
    counted: Sequence[str]  # the parts that power and energy cover
    hints: Sequence[str]
