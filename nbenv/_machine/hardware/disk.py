"""Live readings of the disks: their room, what this process tree reads, and the waiting that it causes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from nbenv._base.system import System, whole_number
from nbenv._machine.hardware import cgroups
from nbenv._machine.hardware.sensor import Rate, Sensor, percent_of_time, scaled, single

if TYPE_CHECKING:
    from nbenv._machine.hardware.process_tree import ProcessTree


def sensors(system: System, folder: Callable[[], str], process_tree: ProcessTree) -> Iterator[Sensor]:
    yield single("disk_free", lambda: (usage := system.disk_usage(folder())) and usage[2])
    yield single("disk_read", _ReadRate(process_tree), costly=True)
    if waited := _waited_seconds(system):
        yield single("io_wait_percent", percent_of_time(waited))


class _ReadRate:
    """Measures how fast this process and its children read.

    Bytes a second. Each of the two counts misses what the other sees, and an ordinary read is in both.
    """

    def __init__(self, process_tree: ProcessTree) -> None:
        self._process_tree, self._by_calls, self._from_devices = process_tree, Rate(), Rate()

    def __call__(self) -> float | None:
        by_calls, from_devices = self._process_tree.bytes_read() or (None, None)
        rates = (self._by_calls.update(by_calls), self._from_devices.update(from_devices))
        return max((rate for rate in rates if rate is not None), default=None)


def _waited_seconds(system: System) -> Callable[[], float | None] | None:
    """A count of the time in which something waited for a disk: in this process's group, else on the whole machine."""
    if system.platform != "linux":
        return None
    counts: list[Callable[[], float | None]] = [
        *(partial(_pressure, system, path) for path in (*cgroups.io_pressure_files(system), "/proc/pressure/io")),
        partial(_idle_for_io, system),
    ]
    return next((count for count in counts if count() is not None), None)


def _pressure(system: System, path: str) -> float | None:
    microseconds = system.read_fields(path).get("some", "").partition("total=")[2]
    return scaled(whole_number(microseconds), 1e-6)


def _idle_for_io(system: System) -> float | None:
    """Reads the time that the machine has idled while waiting for a disk.

    It misses a wait while other work keeps the core busy. A sandbox such as gVisor leaves it at zero for good.
    """
    ticks = system.read_fields("/proc/stat", limit=256).get("cpu", "").split()
    waited = whole_number(ticks[4]) if len(ticks) > 4 else None
    return waited / os.sysconf("SC_CLK_TCK") if waited else None
