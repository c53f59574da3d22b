"""The processor, and how much of it this process may use, and how busy that is."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from nbenv._base.system import System, whole_number
from nbenv._machine.hardware import cgroups
from nbenv._machine.hardware.apple import sysctl
from nbenv._machine.hardware.sensor import Sensor, percent_of_time, single
from nbenv._machine.report_records import Cpu

if TYPE_CHECKING:
    from nbenv._machine.hardware.process_tree import ProcessTree


def probe(system: System) -> Cpu:
    allowance = usable_cores(system)
    return Cpu(
        model=_model(system),
        cores=system.cpu_count(),
        usable_cores=None if allowance is None else math.ceil(allowance),
    )


def usable_cores(system: System) -> float | None:
    slurm = whole_number(system.env("SLURM_CPUS_PER_TASK")) or whole_number(system.env("SLURM_CPUS_ON_NODE"))
    quota = cgroups.cpu_quota(system)
    limits = (system.cpu_count(), len(system.affinity() or ()), quota and quota.cores, slurm)
    return min((limit for limit in limits if limit), default=None)


def _model(system: System) -> str | None:
    if system.platform == "darwin":
        name = sysctl(system, "machdep.cpu.brand_string").get("machdep.cpu.brand_string")
    elif system.platform == "win32":
        name = _from_registry() or system.env("PROCESSOR_IDENTIFIER")
    else:
        # The first entry is enough, and the kernel takes its time over each of them.
        fields = system.read_fields("/proc/cpuinfo", ":", limit=2048)
        name = fields.get("model name") or fields.get("Model") or fields.get("cpu")
    return " ".join((name or "").replace("(R)", "").replace("(TM)", "").replace("(tm)", "").split()) or None


def _from_registry() -> str | None:
    if sys.platform == "win32":
        import winreg

        try:
            key_name = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key_name) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
        except OSError:
            pass
    return None


def sensors(system: System, cores: float, process_tree: ProcessTree) -> Iterator[Sensor]:
    yield single("cpu_percent", percent_of_time(_busy_seconds(system, cores) or process_tree.cpu_seconds, cores))
    yield single("cpu_own_percent", percent_of_time(process_tree.cpu_seconds, cores), costly=True)


def _busy_seconds(system: System, cores: float) -> Callable[[], float | None] | None:
    """A count of the processor time used within the limit that binds."""
    import psutil

    quota, allowed = cgroups.cpu_quota(system), system.affinity()
    if quota and quota.cores <= cores:
        return lambda: cgroups.cpu_seconds(system, quota)
    if cores < len(allowed or range(system.cpu_count() or 1)):
        return None
    if allowed and len(allowed) < (system.cpu_count() or 0):
        return lambda: sum(_busy(times) for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed)
    return lambda: _busy(psutil.cpu_times())


def _busy(times: object) -> float:
    return sum(float(getattr(times, state, 0)) for state in ("user", "nice", "system", "irq", "softirq", "steal"))
