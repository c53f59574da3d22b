"""Google TPUs, from the PCI bus. Nothing here opens a chip or libtpu's lock file."""

from __future__ import annotations

import json
import math
import posixpath
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from subprocess import Popen

from nbenv._base.modules import has_code
from nbenv._base.system import System, whole_number
from nbenv._base.threads import Deadline, gather
from nbenv._base.words import GIB
from nbenv._machine.facts import Chips, Tools
from nbenv._machine.hardware import pci
from nbenv._machine.hardware.sensor import Chip, Sensor, SensorContext
from nbenv._machine.report_records import Accelerator

_MASK = "TPU_VISIBLE_CHIPS"
_TOOLS = Tools(("tpu-info",), ("tpu-info",), _MASK, "tpu")
_VENDOR = 0x1AE0
# Device id: generation, and GiB of HBM a chip. The eighth generation's sizes are not published exactly.
_GENERATIONS: dict[int | None, tuple[str, int | None]] = {
    0x005E: ("v4", 32),
    0x0063: ("v5e", 16),
    0x0062: ("v5p", 95),
    0x006F: ("v6e", 32),
    0x0076: ("7x", 192),
    0x0083: ("8i", None),
    0x007C: ("8t", None),
}
_V2_OR_V3 = 0x0027
_BY_SUBSYSTEM: dict[int | None, tuple[str, int | None]] = {0x004E: ("v2", 16), 0x004F: ("v3", 32)}
# Google's virtual disks and network cards have the same vendor id.
_DISK_AND_NETWORK_IDS = (0x001F, 0x0042)
_ORDINARY_CLASSES = range(0x01, 0x07)
# Answers each line on its input with one line of JSON, and ends with its input.
_READER = """
import json, os, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # tpu-info prints to stdout when it cannot import libtpu
from tpu_info import device, metrics

kind, _ = device.get_local_chips()
read = metrics.get_chip_usage_new if kind.value.name == "7x" else metrics.get_chip_usage
for _ in sys.stdin:
    try:
        usage = [(each.memory_usage, each.duty_cycle_pct) for each in read(kind)]
    except Exception:  # nothing is running on the TPU
        usage = []
    print(json.dumps(usage), file=answers, flush=True)
"""


def probe(system: System, deadline: Deadline) -> Chips:
    chips: dict[str, tuple[tuple[str, int | None], list[pci.PciDevice]]] = {}
    for device in pci.find(system, _VENDOR):
        if generation := _generation(system, device):
            chips.setdefault(device.address.partition(".")[0], (generation, []))[1].append(device)
    if not chips:
        return Chips()
    holders, errors = gather({"holders": lambda: _holders(system)}, deadline.inner())
    for error in errors.values():
        system.fail("which process holds the TPU", error, minor=True)
    held = holders.get("holders", {})
    mask = system.env(_MASK) or system.env("TPU_VISIBLE_DEVICES")
    return Chips(
        tuple(
            Accelerator(
                type="tpu",
                vendor="google",
                index=index,
                name=f"TPU {name}",
                architecture=name,
                memory_total=hbm and hbm * GIB,
                visible=not mask or str(index) in mask.replace(" ", "").split(","),
                holder_pid=next((held[n] for n in _nodes(system, index, functions) if n in held), None),
                hosts=_host_count(system),
            )
            for index, ((name, hbm), functions) in enumerate(chips.values())
        ),
        tools={"google": _TOOLS},
    )


def _generation(system: System, device: pci.PciDevice) -> tuple[str, int | None] | None:
    if device.device == _V2_OR_V3:
        return _BY_SUBSYSTEM.get(system.read_int(f"{device.path}/subsystem_device", 16), ("v2 or v3", None))
    if device.device in _GENERATIONS:
        return _GENERATIONS[device.device]
    announced = system.env("TPU_ACCELERATOR_TYPE")
    if not announced or device.device in _DISK_AND_NETWORK_IDS or device.base_class in _ORDINARY_CLASSES:
        return None
    generation = re.sub(r"-\d+$", "", announced).removeprefix("tpu")
    # A generation that has a known id is not this device, whatever the host calls itself.
    known = {name for name, _ in (*_GENERATIONS.values(), *_BY_SUBSYSTEM.values())} | {"v5litepod"}
    return None if generation in known else (generation, None)


def _nodes(system: System, index: int, functions: Collection[pci.PciDevice]) -> list[str]:
    groups = (system.readlink(f"{function.path}/iommu_group") for function in functions)
    return [f"/dev/accel{index}", *(f"/dev/vfio/{posixpath.basename(group)}" for group in groups if group)]


def _holders(system: System) -> dict[str, int]:
    """Maps each device node to the pid that has it open. Other users' processes cannot be seen."""
    holders: dict[str, int] = {}
    for pid in filter(str.isdigit, system.listdir("/proc")):
        for descriptor in system.listdir(f"/proc/{pid}/fd"):
            target = system.readlink(f"/proc/{pid}/fd/{descriptor}") or ""
            if target.startswith(("/dev/accel", "/dev/vfio/")):
                holders.setdefault(target, int(pid))
    return holders


def _host_count(system: System) -> int | None:
    bounds = [whole_number(bound) or 0 for bound in system.env("TPU_HOST_BOUNDS").split(",")]
    names = [name for name in system.env("TPU_WORKER_HOSTNAMES").split(",") if name.strip()]
    return max(math.prod(bounds), len(names)) or None


def sensors(context: SensorContext) -> Iterator[Sensor]:
    """Memory and duty cycle, from the metrics that a running libtpu serves on loopback."""
    if has_code("tpu_info"):
        chips = [chip for _, chip in context.chips]
        columns = tuple(f"{chip.key}_{name}" for chip in chips for name in ("percent", "memory_used"))
        yield Sensor(columns, _Reader(chips, context.resources).read, costly=True)


class _Reader:
    """Reads a TPU's metrics.

    tpu-info does the asking, in a child process: gRPC in the kernel would make every later fork unsafe.
    """

    def __init__(self, chips: Sequence[Chip], resources: ExitStack) -> None:
        self._chips, self._resources = chips, resources
        self._child: Popen[bytes] | None = None

    def read(self) -> dict[str, float]:
        child = self._child or self._start()
        assert child.stdin
        assert child.stdout
        child.stdin.write(b"\n")
        usage = json.loads(child.stdout.readline())
        per_chip, remainder = divmod(len(usage), len(self._chips))
        if remainder or not per_chip:
            return {}
        readings: dict[str, float] = {}
        for number, chip in enumerate(self._chips):
            memory, duty = zip(*usage[number * per_chip : (number + 1) * per_chip], strict=True)
            readings.update({f"{chip.key}_memory_used": sum(memory), f"{chip.key}_percent": max(duty)})
        return readings

    def _start(self) -> Popen[bytes]:
        child = self._child = subprocess.Popen(
            [sys.executable, "-c", _READER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # out of reach of the kernel's interrupts
        )
        self._resources.callback(self._stop, child)
        return child

    def _stop(self, child: Popen[bytes]) -> None:
        self._child = None
        child.kill()
        with suppress(OSError), child:
            pass
