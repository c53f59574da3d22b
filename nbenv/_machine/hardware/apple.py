"""Apple silicon, through sysctl and ioreg."""

import re
from collections.abc import Iterator

from nbenv._base.modules import has_code
from nbenv._base.system import System, parse_fields
from nbenv._base.threads import Deadline
from nbenv._machine.facts import Chips, Tools
from nbenv._machine.hardware.sensor import Sensor, SensorContext
from nbenv._machine.report_records import Accelerator, EnergyMeter

_METRICS = ("cpu_total", "efficiency_cores", "performance_cores", "dram", "gpu", "gpu_sram", "ane")


def sysctl(system: System, *names: str) -> dict[str, str]:
    return parse_fields(system.run("/usr/sbin/sysctl", *names) or "", ":")


def _gpu_numbers(system: System, timeout: float) -> dict[str, int]:
    """The GPU's entries in the I/O registry: `gpu-core-count`, `Device Utilization %` and so on."""
    text = system.run("/usr/sbin/ioreg", "-rc", "AGXAccelerator", "-d", "1", timeout=timeout) or ""
    return {key: int(value) for key, value in re.findall(r'"([^"]+)" ?= ?(\d{1,20})\b', text)}


def probe(system: System, deadline: Deadline) -> Chips:
    if system.platform != "darwin":
        return Chips()
    # platform.machine() says x86_64 under Rosetta, so the chip itself is asked.
    facts = sysctl(system, "machdep.cpu.brand_string", "hw.optional.arm64", "sysctl.proc_translated")
    translated = facts.get("sysctl.proc_translated") == "1"
    if facts.get("hw.optional.arm64") != "1" and not translated:
        return Chips(complete=bool(facts))
    brand = facts.get("machdep.cpu.brand_string", "")
    name = brand if brand.startswith("Apple") else "Apple silicon"
    cores = _gpu_numbers(system, min(3.0, deadline.inner().remaining)).get("gpu-core-count")
    has_reader = has_code("zeus_apple_silicon")
    note = None if has_reader else "needs `pip install zeus-apple-silicon`"
    return Chips(
        (Accelerator(type="gpu", vendor="apple", index=0, name=name, cores=cores, unified_memory=True),),
        (EnergyMeter(kind="apple", name=name, readable=has_reader, metrics=_METRICS, note=note),),
        rosetta=translated,
        tools={"apple": Tools(backend="mps")},
    )


def sensors(context: SensorContext) -> Iterator[Sensor]:
    [(_, chip)] = context.chips
    sources = {f"{chip.key}_percent": "Device Utilization %", f"{chip.key}_memory_used": "Alloc system memory"}

    def read() -> dict[str, int | None]:
        numbers = _gpu_numbers(context.system, timeout=2.0)
        return {column: numbers.get(name) for column, name in sources.items()}

    yield Sensor(tuple(sources), read, costly=True)
