"""Finds the sensors that this machine has."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.system import System
from nbenv._base.threads import PROBE_SECONDS, Deadline, gather
from nbenv._machine.hardware import cpu, ram, rapl, vendors
from nbenv._machine.hardware import disk as disks
from nbenv._machine.hardware.process_tree import ProcessTree
from nbenv._machine.hardware.sensor import Chip, Limits, Sensor, SensorContext
from nbenv._machine.mounts import read_mounts
from nbenv._machine.report_records import Accelerator
from nbenv._project.survey import measure


class Instruments:
    """The machine's sensors, and the limits that their readings are measured against.

    `limits` is replaced when the project moves or a failed chip recovers, so read it anew for each sample.

    Close `resources` whenever the sampling stops. The sensors work again afterwards.
    """

    def __init__(self, limits: Limits, sensors: list[Sensor], system: System, resources: ExitStack) -> None:
        self.limits, self.sensors, self.system, self.resources = limits, sensors, system, resources
        self._lock = threading.Lock()

    def describe(self, chip: Chip) -> None:
        with self._lock:
            chips = tuple(chip if each.key == chip.key else each for each in self.limits.chips)
            self.limits = self.limits._replace(chips=chips)

    def follow_disk(self, folder: Path) -> None:
        """Measures this folder's disk from now on, unless it does not answer."""
        found, _ = gather({"disk": partial(_project_disk, self.system, folder)}, Deadline(PROBE_SECONDS))
        if found:
            path, total = found["disk"]
            with self._lock:
                self.limits = self.limits._replace(disk_path=path, disk=total)


def discover(system: System, disk: Path | None = None) -> Instruments:
    """Finds the machine's sensors.

    `disk` is the project's folder. Without it, the variables that a `setup()` has exported name the project.
    """
    deadline = Deadline(PROBE_SECONDS)
    extras: dict[str, Callable[[], Any]] = {
        "cores": partial(cpu.usable_cores, system),
        "disk": partial(_project_disk, system, disk),
    }
    found, _ = gather({**vendors.probes(system, deadline), **extras}, deadline)
    memory, by_vendor = vendors.assemble(found).memory, _numbered(vendors.chips_by_vendor(found))
    chips = tuple(chip for pairs in by_vendor.values() for _, chip in pairs)
    disk_path, disk_total = found.get("disk", (os.sep, None))
    limits = Limits(found.get("cores"), memory.usable, disk_total, disk_path, memory.shm, chips)
    instruments, process_tree = Instruments(limits, [], system, ExitStack()), ProcessTree(reuse_seconds=0.01)

    groups: list[Callable[[], list[Sensor]]] = [
        lambda: list(cpu.sensors(system, limits.cores or 1, process_tree)),
        lambda: list(ram.sensors(system, limits, process_tree)),
        lambda: list(disks.sensors(system, lambda: instruments.limits.disk_path, process_tree)),
        lambda: list(rapl.sensors(system)),
    ]
    for vendor, pairs in by_vendor.items():
        context = SensorContext(system, pairs, instruments.resources, instruments.describe)
        groups.append(partial(vendors.vendor_sensors, vendor, context))
    made, _ = gather(dict(enumerate(groups)), Deadline(1.0))
    instruments.sensors += [sensor for group in made.values() for sensor in group]
    return instruments


def _numbered(by_vendor: Mapping[str, Sequence[Accelerator]]) -> dict[str, list[tuple[Accelerator, Chip]]]:
    """The GPUs and TPUs, numbered straight through, since two vendors may each have a GPU 0."""
    counts: Counter[str] = Counter()
    numbered: dict[str, list[tuple[Accelerator, Chip]]] = {}
    for vendor, accelerators in by_vendor.items():
        for each in accelerators:
            if each.type in ("gpu", "tpu"):
                key, label = f"{each.type}{counts[each.type]}", f"{each.type.upper()} {counts[each.type]}"
                counts[each.type] += 1
                chip = Chip(key, label, each.name or "unknown", each.memory_total, each.visible is not False)
                numbered.setdefault(vendor, []).append((each, chip))
    return numbered


def _project_disk(system: System, folder: Path | None) -> tuple[str, int | None]:
    """The project's disk. Drive's figures are made up, and what is written to it fills the local disk first."""
    mounts = read_mounts(system)
    places = [os.path.realpath(folder)] if folder else [system.env("NBENV_PROJECT_DIR"), system.env("NBENV_LOG_DIR")]
    with suppress(OSError):
        places.append(os.getcwd())
    measured = (measure(Path(place), mounts, system) for place in (*filter(None, places), os.sep))
    disk = next(filter(None, measured))
    return disk.path, disk.used + disk.free
