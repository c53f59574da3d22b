"""The mount table. Reading it touches no file system, so it works while one hangs."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from nbenv._base.system import System

_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "afs", "glusterfs")
# MooseFS, which RunPod's network volumes are, may have the plain type `fuse`, and is then known by its source.
_MOOSEFS_TYPES, _MOOSEFS_SOURCE = ("fuse.mfs", "fuse.moosefs"), "mfs#"


class Mount(NamedTuple):
    point: str
    fstype: str
    source: str = ""

    @property
    def is_drive(self) -> bool:
        return self.fstype == "fuse.drive"

    @property
    def is_fuse(self) -> bool:
        return self.fstype == "fuse" or self.fstype.startswith("fuse.")

    @property
    def is_network(self) -> bool:
        is_moosefs = self.fstype in _MOOSEFS_TYPES or self.source.startswith(_MOOSEFS_SOURCE)
        return is_moosefs or self.fstype.removeprefix("fuse.").startswith(_NETWORK)

    @property
    def is_memory(self) -> bool:
        return self.fstype in ("tmpfs", "ramfs", "devtmpfs")


def read_mounts(system: System) -> list[Mount]:
    if system.platform != "linux":
        return _ask_psutil()
    rows = (line.split(" ") for line in (system.read("/proc/self/mounts", 1 << 24) or "").split("\n"))
    return [Mount(unescape(row[1]), row[2], unescape(row[0])) for row in rows if len(row) > 2]


def mount_of(path: PurePath, mounts: Sequence[Mount]) -> Mount | None:
    """The mount that holds a resolved path. Of two on one point, the later covers the earlier."""
    by_point = {mount.point: mount for mount in mounts}
    return next((by_point[str(part)] for part in (path, *path.parents) if str(part) in by_point), None)


def unescape(field: str) -> str:
    """Decodes a field of the mount table. The kernel writes a space as `\\040`, and `#` as `\\043`."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field) if "\\" in field else field


def _ask_psutil() -> list[Mount]:
    import psutil

    try:
        partitions = psutil.disk_partitions(all=True)
    except OSError:
        return []
    # Windows marks a mapped network drive in its options, not in its type.
    return [Mount(str(Path(p.mountpoint)), "smb" if "remote" in p.opts else p.fstype) for p in partitions]
