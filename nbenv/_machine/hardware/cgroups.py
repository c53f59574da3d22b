"""Limits and counters of control groups, v1 or v2: those of this process's group or any above it."""

from collections.abc import Iterator
from typing import NamedTuple

from nbenv._base.system import System, whole_number
from nbenv._machine.mounts import unescape

_BASE = "/sys/fs/cgroup"


class MemoryLimit(NamedTuple):
    size: int
    folder: str
    version: int


class CpuQuota(NamedTuple):
    cores: float  # may be a fraction
    folder: str
    version: int


class _Mount(NamedTuple):
    root: str  # the group that appears at `point`
    point: str
    version: int


def cpu_quota(system: System) -> CpuQuota | None:
    quotas = []
    for folder, version in _groups(system, "cpu"):
        if version == 2:
            quota, _, period = (system.read(f"{folder}/cpu.max") or "max").partition(" ")
        else:
            quota = system.read(f"{folder}/cpu.cfs_quota_us") or "max"
            period = system.read(f"{folder}/cpu.cfs_period_us") or ""
        allowed, every = _limit(system, quota, f"the CPU quota in {folder}"), whole_number(period)
        if allowed and every:
            quotas.append(CpuQuota(allowed / every, folder, version))
    return min(quotas, default=None)


def cpu_seconds(system: System, quota: CpuQuota) -> float | None:
    """The processor time that the group with the quota has used so far."""
    if quota.version == 2:
        microseconds = whole_number(system.read_fields(f"{quota.folder}/cpu.stat").get("usage_usec"))
        return None if microseconds is None else microseconds / 1e6
    for folder in (quota.folder, quota.folder.replace(f"{_BASE}/cpu", f"{_BASE}/cpuacct", 1)):
        if (nanoseconds := whole_number(system.read(f"{folder}/cpuacct.usage"))) is not None:
            return nanoseconds / 1e9
    return None


def memory_limit(system: System) -> MemoryLimit | None:
    limits = []
    for folder, version in _groups(system, "memory"):
        for name in ("memory.max", "memory.high") if version == 2 else ("memory.limit_in_bytes",):
            path = f"{folder}/{name}"
            if size := _limit(system, system.read(path) or "max", path):
                limits.append(MemoryLimit(size, folder, version))
    return min(limits, default=None)


def memory_used(system: System, limit: MemoryLimit) -> int | None:
    """Use in the group that has the limit, less the file cache, which the kernel drops before it kills anything."""
    usage, prefix = ("memory.current", "") if limit.version == 2 else ("memory.usage_in_bytes", "total_")
    used, fields = system.read_int(f"{limit.folder}/{usage}"), system.read_fields(f"{limit.folder}/memory.stat")
    cache = sum(whole_number(fields.get(f"{prefix}{kind}_file")) or 0 for kind in ("active", "inactive"))
    return None if used is None else max(0, used - cache)


def oom_kills(system: System) -> tuple[str, int] | None:
    """The file that counts out-of-memory kills nearest to this process, and its count. Other processes count too."""
    named_by_colab = reversed(system.env("CGROUP_MEMORY_EVENTS").split())  # the kernels' own group is last
    of_groups = (
        f"{folder}/{'memory.events' if version == 2 else 'memory.oom_control'}"
        for folder, version in _groups(system, "memory")
    )
    for path in (*named_by_colab, *of_groups, "/proc/vmstat"):
        if (count := read_oom_kills(system, path)) is not None:
            return path, count
    return None


def read_oom_kills(system: System, path: str) -> int | None:
    """The count in the file that `oom_kills` found."""
    return whole_number(system.read_fields(path).get("oom_kill"))


def io_pressure_files(system: System) -> list[str]:
    """Lists the files that count waits for a disk, the nearest group's first. Only v2 has them."""
    return [f"{folder}/io.pressure" for folder, version in _groups(system, "io") if version == 2]


def _limit(system: System, text: str, what: str) -> int | None:
    number = whole_number(text)
    if number is None and text not in ("max", "-1"):
        system.fail(what, f"it holds {text[:20]!r}, not a number", minor=True)
    return number


def _groups(system: System, controller: str) -> Iterator[tuple[str, int]]:
    """Folders from this process's group up to the top of what is mounted, with their version."""
    mounts = _mounts(system, controller)
    for line in (system.read("/proc/self/cgroup") or f"0::/\n1:{controller}:/").split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if line.startswith("0::"):
            version = 2
        elif controller in controllers.split(","):
            version = 1
        else:
            continue
        # Colab's kernels lie outside the usual mount, and their group has a mount of its own.
        places = [(mount.point, _below(mount.root, path)) for mount in mounts if mount.version == version]
        reachable = [(point, parts) for point, parts in places if parts is not None]
        if not reachable:
            reachable = [(_usual_point(system, version, controller, controllers), _below("/", path) or [])]
        for point, parts in reachable:
            for depth in range(len(parts), -1, -1):
                yield "/".join([point, *parts[:depth]]), version


def _mounts(system: System, controller: str) -> list[_Mount]:
    found = []
    for line in (system.read("/proc/self/mountinfo", 1 << 24) or "").split("\n"):
        place, is_cgroup, rest = line.partition(" - cgroup")
        if is_cgroup and len(fields := place.split(" ")) > 4:
            version = 2 if rest.startswith("2") else 1
            if version == 2 or controller in rest.rpartition(" ")[2].split(","):
                found.append(_Mount(unescape(fields[3]), unescape(fields[4]), version))
    return found


def _below(root: str, path: str) -> list[str] | None:
    """The names that lead from one group down to another; None if it does not lie below."""
    above, names = ([name for name in each.split("/") if name] for each in (root, path))
    below = names[len(above) :]
    return below if names[: len(above)] == above and ".." not in below and "\0" not in path else None


def _usual_point(system: System, version: int, controller: str, controllers: str) -> str:
    """Gives the usual mount point of a controller, for when the mount table does not tell."""
    first, second = (f"{_BASE}/unified", _BASE) if version == 2 else (f"{_BASE}/{controllers}", f"{_BASE}/{controller}")
    return first if system.exists(first) else second
