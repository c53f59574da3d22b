"""NVIDIA Jetson modules, the older of which have no NVML."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nbenv._base.system import System
from nbenv._base.threads import Deadline
from nbenv._machine.facts import Chips, Mask, Tools
from nbenv._machine.hardware import nvidia
from nbenv._machine.hardware.sensor import Sensor, SensorContext, from_file
from nbenv._machine.report_records import Accelerator, EnergyMeter

_ARCHITECTURE = "tegra"
_DRIVERS = "/sys/bus/i2c/drivers"
_LOAD_FILES = ("/sys/devices/platform/gpu.0/load", "/sys/devices/gpu.0/load")
_WHOLE_MODULE_RAILS = ("VDD_IN", "POM_5V_IN", "VIN")
_INNER_RAILS = ("VDDQ_VDD2_1V8AO",)  # fed from another rail that is measured too


class Rail(NamedTuple):
    name: str
    files: tuple[str, ...]  # the product of their numbers, times `scale`, is watts
    scale: float


def _rails(system: System) -> list[Rail]:
    found = []
    for folder in _monitors(system):
        for file in system.listdir(folder):
            if match := re.fullmatch(r"in(\d+)_label", file):
                files, scale = [f"in{match[1]}_input", f"curr{match[1]}_input"], 1e-6
            elif match := re.fullmatch(r"rail_name_(\d+)", file):
                files, scale = [f"in_power{match[1]}_input"], 1e-3
            else:
                continue
            name, paths = system.read(f"{folder}/{file}"), tuple(f"{folder}/{each}" for each in files)
            if name not in ("NC", "Sum of shunt voltages") and all(map(system.exists, paths)):
                found.append(Rail(name or f"rail {match[1]}", paths, scale))
    return found


def probe(system: System, deadline: Deadline) -> Chips:
    model = system.read("/sys/firmware/devicetree/base/model") or ""
    if "Jetson" not in model and not system.exists("/etc/nv_tegra_release"):
        return Chips()
    name = model.removesuffix(" Developer Kit") or "NVIDIA Jetson"
    mask = system.environ.get(nvidia.MASK)
    gpu = Accelerator(
        type="gpu",
        vendor="nvidia",
        index=0,
        name=name,
        architecture=_ARCHITECTURE,
        unified_memory=True,
        visible=mask is None or bool(nvidia.select(mask, [None])),
    )
    found = _rails(system)
    meter = EnergyMeter(
        kind="jetson",
        name=name,
        readable=all(system.read(file) is not None for rail in found for file in rail.files),
        metrics=tuple(rail.name for rail in found),
    )
    return Chips(
        accelerators=(gpu,),
        energy=(meter,) if found else (),
        mask=None if mask is None else Mask("nvidia", nvidia.MASK, mask),
        tools={"nvidia": Tools(mask_variable=nvidia.MASK, backend="cuda")},  # nvidia-smi comes only with NVML
    )


def merge(module: Accelerator, twin: Accelerator) -> Accelerator:
    """Makes one chip of a Jetson module and its GPU, which NVML finds too on newer ones."""
    return replace(twin, name=module.name, architecture=_ARCHITECTURE, unified_memory=True, memory_used=None)


def _monitors(system: System) -> Iterator[str]:
    for driver, below, prefix in (("ina3221", "/hwmon", "hwmon"), ("ina3221x", "", "iio:device")):
        for device in system.listdir(f"{_DRIVERS}/{driver}"):
            parent = f"{_DRIVERS}/{driver}/{device}{below}"
            yield from (f"{parent}/{name}" for name in system.listdir(parent) if name.startswith(prefix))


def sensors(context: SensorContext) -> Iterator[Sensor]:
    system, [(gpu, chip)] = context.system, context.chips
    if load := next(filter(system.exists, _LOAD_FILES), None):
        yield from_file(system, f"{chip.key}_percent", load, 0.1)
    else:  # Thor has no such file
        yield from nvidia.load_sensors(system, gpu, chip)
    for zone in (f"/sys/class/thermal/{name}" for name in system.listdir("/sys/class/thermal")):
        if (system.read(f"{zone}/type") or "").lower().startswith("gpu"):
            yield from_file(system, f"{chip.key}_temperature", f"{zone}/temp", 1e-3)
            break
    rails = [rail for rail in _rails(system) if rail.name not in _INNER_RAILS]
    whole_module = next((rail for rail in rails if rail.name in _WHOLE_MODULE_RAILS), None)
    for rail in [whole_module] if whole_module else rails:
        yield Sensor((), partial(_rail_watts, system, rail))


def _rail_watts(system: System, rail: Rail) -> dict[str, float]:
    numbers = [number for file in rail.files if (number := system.read_int(file)) is not None]
    return {f"watts:{rail.name}": math.prod(numbers) * rail.scale} if len(numbers) == len(rail.files) else {}
