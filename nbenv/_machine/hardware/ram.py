"""RAM, how much of it this process may use, and how much is in use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nbenv._base.system import System, whole_number
from nbenv._base.words import MIB
from nbenv._machine.hardware import cgroups
from nbenv._machine.hardware.sensor import Limits, Sensor, single
from nbenv._machine.report_records import Memory

if TYPE_CHECKING:
    from nbenv._machine.hardware.process_tree import ProcessTree


def probe(system: System) -> Memory:
    total, used = _machine_memory(system)
    usable = total
    limit = _binding_limit(system, total)
    if limit:
        usable, used = limit.size, cgroups.memory_used(system, limit)
    slurm = _slurm_limit(system)
    if slurm and (usable is None or slurm < usable):
        usable, used = slurm, None  # the job has no group of its own, so its use is not counted anywhere
    shm = system.disk_usage("/dev/shm") if system.platform == "linux" else None
    return Memory(total=total, usable=usable, used=used, shm=(shm and shm[0]) or None)


def free_ram(system: System) -> int:
    """Counts the bytes that this process may still take. Returns 0 if that is not known."""
    ram = probe(system)
    if ram.usable is None:
        return 0
    if ram.used is None:  # under SLURM, with no count of the job's use
        from nbenv._machine.hardware.process_tree import ProcessTree

        return ram.usable - ProcessTree().memory()
    return ram.usable - ram.used


def _machine_memory(system: System) -> tuple[int | None, int | None]:
    """Total and used bytes."""
    if system.platform != "linux":
        import psutil

        memory = psutil.virtual_memory()
        return memory.total, memory.total - memory.available
    fields = system.read_fields("/proc/meminfo", ":", limit=256)
    total, available = (whole_number(fields.get(key, "").removesuffix(" kB")) for key in ("MemTotal", "MemAvailable"))
    if not total:
        system.fail("/proc/meminfo", "it has no MemTotal", minor=True)
        return None, None
    return total << 10, None if available is None else (total - available) << 10


def _binding_limit(system: System, total: int | None) -> cgroups.MemoryLimit | None:
    limit = cgroups.memory_limit(system)
    # v1 writes "no limit" as a number near 2**63.
    return limit if limit and limit.size < (total or 1 << 60) else None


def _slurm_limit(system: System) -> int | None:
    per_node, per_cpu, cpus = (
        whole_number(system.env(f"SLURM_{name}")) or 0 for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (per_node or per_cpu * cpus) * MIB or None


def sensors(system: System, limits: Limits, process_tree: ProcessTree) -> Iterator[Sensor]:
    total, _ = _machine_memory(system)
    limit = _binding_limit(system, total)
    # SLURM may grant less than the kernel enforces. Only this process tree is then known to count against it.
    is_only_promised = limits.ram is not None and limits.ram < ((limit and limit.size) or total or 0)
    own_columns = ("ram_own", "ram_used") if is_only_promised else ("ram_own",)
    yield Sensor(own_columns, lambda: dict.fromkeys(own_columns, process_tree.memory()), costly=True)
    if not is_only_promised:
        yield single("ram_used", lambda: cgroups.memory_used(system, limit) if limit else _machine_memory(system)[1])
    if limits.shm:
        yield single("shm_used", lambda: (usage := system.disk_usage("/dev/shm")) and usage[1])
