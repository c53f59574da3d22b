"""The machine's processors, memory and meters. One file a vendor; none knows a framework.

A vendor's file has `probe(system, deadline) -> Chips`, and `sensors(context)` if its chips give live readings.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from nbenv._base.system import System
from nbenv._base.threads import Deadline
from nbenv._machine.facts import Chips, Hardware
from nbenv._machine.hardware import amd, apple, cpu, intel, jetson, npu, nvidia, ram, rapl, tpu
from nbenv._machine.hardware.sensor import Sensor, SensorContext
from nbenv._machine.report_records import Accelerator, Cpu, Memory

_NVIDIA, _JETSON = "NVIDIA GPUs", "the Jetson module"
# What a failure calls the vendor, its file, and the paths of which one must exist for the chips to be usable.
VENDORS = {
    "TPUs": (tpu, ("/sys/bus/pci/devices",)),
    _NVIDIA: (nvidia, ()),
    _JETSON: (jetson, ("/etc/nv_tegra_release", "/sys/firmware/devicetree")),
    "AMD GPUs": (amd, ("/dev/kfd",)),
    "Intel GPUs": (intel, ("/dev/dri",)),
    "Apple silicon": (apple, ("/System/Library",)),
    "Ascend and Gaudi chips": (npu, ("/dev/davinci_manager", "/dev/davinci0", "/dev/accel")),
}
_CPU, _MEMORY, _METERS = "the CPU", "the memory", "the CPU's energy meters"


def probes(system: System, deadline: Deadline) -> dict[str, Callable[[], Any]]:
    """Independent calls, whose results `assemble` takes under the same keys."""
    return {
        _CPU: partial(cpu.probe, system),
        _MEMORY: partial(ram.probe, system),
        _METERS: partial(rapl.probe, system),
        **{name: partial(_probe_vendor, *vendor, system, deadline) for name, vendor in VENDORS.items()},
    }


def _probe_vendor(module: ModuleType, signs: tuple[str, ...], system: System, deadline: Deadline) -> Chips:
    if signs and not any(map(system.exists, signs)):
        return Chips()
    chips: Chips = module.probe(system, deadline)
    return chips


def assemble(results: Mapping[str, Any]) -> Hardware:
    found: list[Chips] = [results[name] for name in VENDORS if name in results]
    return Hardware(
        cpu=results.get(_CPU, Cpu()),
        memory=results.get(_MEMORY, Memory()),
        accelerators=tuple(chip for chips in chips_by_vendor(results).values() for chip in chips),
        energy=(*results.get(_METERS, ()), *(meter for vendor in found for meter in vendor.energy)),
        masks=tuple(vendor.mask for vendor in found if vendor.mask),
        driver_fault=next((vendor.driver_fault for vendor in found if vendor.driver_fault), None),
        rosetta=any(vendor.rosetta for vendor in found),
        complete=len(found) == len(VENDORS) and all(vendor.complete for vendor in found),
        architecture_override=next(filter(None, (vendor.architecture_override for vendor in found)), None),
        # Where two files have chips of one maker, the earlier row's tools stand.
        tools={maker: tools for vendor in reversed(found) for maker, tools in vendor.tools.items()},
    )


def chips_by_vendor(results: Mapping[str, Any]) -> dict[str, list[Accelerator]]:
    """Each chip once, under the row of VENDORS that has its sensors."""
    found: dict[str, Sequence[Accelerator]] = {name: results.get(name, Chips()).accelerators for name in VENDORS}
    if found[_JETSON] and found[_NVIDIA]:
        found[_JETSON], found[_NVIDIA] = [jetson.merge(found[_JETSON][0], found[_NVIDIA][0])], found[_NVIDIA][1:]
    ram = results.get(_MEMORY, Memory()).total
    return {
        name: [replace(chip, memory_total=ram) if chip.unified_memory else chip for chip in chips]
        for name, chips in found.items()
        if chips
    }


def vendor_sensors(vendor: str, context: SensorContext) -> list[Sensor]:
    module = VENDORS[vendor][0]
    return list(module.sensors(context)) if hasattr(module, "sensors") else []
