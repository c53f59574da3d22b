"""Looks at folders and disks. Writes nothing and mounts nothing."""

import functools
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from nbenv._base.system import System
from nbenv._base.words import GIB, MIB
from nbenv._machine.facts import Cache, Folder, MachineStorage, Platform, ProjectStorage
from nbenv._machine.hosts.interpreter import in_container
from nbenv._machine.mounts import Mount, mount_of, read_mounts
from nbenv._machine.report_records import Disk, Paths
from nbenv._project.caches import installed_caches, weigh

_TEMPORARY = ("/tmp", "/var/tmp")
_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "SLURM_TMPDIR")


def survey(
    root: Path,
    folders: Mapping[str, Path],
    platform: Platform,
    system: System,
    *,
    temporary: bool,
    with_caches: bool = True,
) -> ProjectStorage:
    """Labels each of a project's folders by where it really lies: any of them may be a link."""
    mounts = read_mounts(system)
    labelled = {}
    disks: dict[object, Disk] = {}
    for role, path in folders.items():
        real = Path(os.path.realpath(path))
        persistent, why = judge(real, platform, mounts, system)
        if (role == "scratch" or temporary) and persistent is not False:
            persistent, why = False, "when temporary files are cleared"
        disk = measure(real, mounts, system)
        labelled[role] = Folder(role, path, persistent, why, disk.free if disk else None, _trouble(real, role))
        # A full disk under the data is no trouble: it may be a read-only dataset.
        if disk and role != "data":
            disks.setdefault(real.stat().st_dev, disk)  # not by mount: one disk may be bound in several places
    # Checkpoints are what people lose, so the project is only as safe as its model folder.
    verdicts = (labelled["project"].persistent, labelled["model"].persistent)
    paths = Paths(root=root, **folders, persistent=False if False in verdicts else all(verdicts) or None)
    caches = default_caches(platform, system) if with_caches else ()
    return ProjectStorage(
        paths, caches=caches, folders=tuple(labelled.values()), disks=tuple(disks.values()), temporary=temporary
    )


def default_disks(platform: Platform, system: System) -> tuple[Disk, ...]:
    """Measures the disk that a project would get, for a report that has none."""
    with suppress(OSError):
        if disk := measure(Path(platform.default_root or Path.cwd()), read_mounts(system), system):
            return (disk,)
    return ()


def default_caches(platform: Platform, system: System) -> tuple[Cache, ...]:
    """The libraries' caches, wherever they are now. One is weighed only if its disk is nearly full."""
    mounts, found = read_mounts(system), []
    for library, folder in installed_caches():
        real = Path(os.path.realpath(folder))
        disk = measure(real, mounts, system)
        size = weigh(real, seconds=1.0) if disk and is_nearly_full(disk.free, disk.total) else None
        found.append(
            Cache(library.name, library.variable, folder, judge(real, platform, mounts, system)[0], size, disk)
        )
    return tuple(found)


def measure_again(storage: MachineStorage | ProjectStorage, system: System) -> MachineStorage | ProjectStorage:
    """Reads the free space of the disks that a survey found, and nothing else."""

    @functools.cache  # or a disk that is filling would get one figure in a warning, and another in its folder's row
    def measured(real: Path) -> Disk | None:
        return measure(real, (), system)  # no mounts are needed: the survey has left FUSE out

    def now(disk: Disk) -> Disk:
        return measured(Path(disk.path)) or disk

    def free_in(folder: Folder) -> int | None:
        disk = None if folder.free is None else measured(Path(os.path.realpath(folder.path)))
        return disk.free if disk else folder.free

    caches = tuple(cache._replace(disk=cache.disk and now(cache.disk)) for cache in storage.caches)
    storage = storage._replace(disks=tuple(map(now, storage.disks)), caches=caches)
    if isinstance(storage, ProjectStorage):
        return storage._replace(folders=tuple(folder._replace(free=free_in(folder)) for folder in storage.folders))
    return storage


def has_other_trouble(storage: ProjectStorage) -> bool:
    """Whether any folder is missing or read-only that was not so in the survey, or the other way round."""
    try:
        return any(_trouble(folder.path, folder.role) != folder.trouble for folder in storage.folders)
    except OSError:  # its mount has died
        return True


def is_nearly_full(free: int, total: int) -> bool:
    return free < max(100 * MIB, min(2 * GIB, total // 10))


def spare_root(platform: Platform, instead_of: Path, system: System) -> Path | None:
    """Another place for projects, which can be written to and is not known to be lost."""
    for place in (*platform.kept, "~"):
        folder = Path(os.path.expanduser(place))
        is_lost = judge(Path(os.path.realpath(folder)), platform, read_mounts(system), system)[0] is False
        if folder != instead_of and not is_lost and os.access(folder, os.W_OK | os.X_OK):
            return folder
    return None


def _trouble(folder: Path, role: str) -> Literal["missing", "read-only"] | None:
    try:
        if not stat.S_ISDIR(folder.stat().st_mode):
            return "missing"
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    except PermissionError:
        return "read-only"
    return "read-only" if role != "data" and not os.access(folder, os.W_OK | os.X_OK) else None


def judge(path: Path, platform: Platform, mounts: Sequence[Mount], system: System) -> tuple[bool | None, str]:
    """Tells whether a resolved path is kept (True), lost (False) or unknown (None), and why."""
    mount = mount_of(path, mounts) or Mount("", "")
    if mount.is_drive:
        return True, "on Google Drive"
    if mount.is_memory:
        return False, "when the machine restarts (held in memory)"
    if _is_under(path, platform.kept) and not (platform.kept_is_volume and mount.point == "/"):
        if platform.kept_only and not mount.is_network:
            return None, f"kept only {platform.kept_only}"
        return True, f"by {platform.label}"
    if mount.is_network:
        return True, "on a network disk"
    if mount.is_fuse:
        return None, f"that is up to the {mount.fstype} mount that it is on"
    if platform.lost_when:
        return False, f"when {platform.lost_when}"
    temporary = (*_TEMPORARY, *map(system.env, _TEMPORARY_VARIABLES))
    # Some clusters point TMPDIR at home, which is no less kept for that.
    if _is_under(path, (folder for folder in temporary if folder not in ("", system.env("HOME")))):
        return None, "the system may clear this folder"
    if in_container(system) or mount.fstype == "overlay":
        return None, "it is in a container, and kept only if it is a volume"
    if platform.runs_jobs and not _is_under(path, ["~"]):
        return None, "this node's own disk may be cleared after the job"
    if not mount.fstype:
        return None, "its file system is unknown"
    return True, "on this disk"


def measure(path: Path, mounts: Sequence[Mount], system: System) -> Disk | None:
    """Room on the disk that holds a resolved path. FUSE mounts, Drive among them, invent their figures."""
    mount = mount_of(path, mounts)
    usage = None if mount and mount.is_fuse else system.disk_usage(str(path))
    return Disk(path=str(path), total=usage[0], used=usage[1], free=usage[2]) if usage and usage[0] else None


def _is_under(path: Path, folders: Iterable[str]) -> bool:
    return any(path.is_relative_to(os.path.realpath(os.path.expanduser(folder))) for folder in folders)
