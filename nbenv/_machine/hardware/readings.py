"""What the monitor hands to the sensors and to the live view. None of it is public."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from nbenv._base.system import System
from nbenv._machine.report_records import Accelerator

CHARTED = 90  # samples in a chart
Reading = float | None  # None: it could not be taken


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
