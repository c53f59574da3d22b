"""Makes folders, and finds local room for disposable ones."""

import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nbenv._base.errors import explain
from nbenv._base.system import System
from nbenv._base.threads import stop_if_abandoned
from nbenv._machine.mounts import mount_of, read_mounts


class Blocked(Exception):
    """A folder cannot be made or written to. The message names it and says why."""


def make_folders(writable: Iterable[Path], readable: Iterable[Path] = ()) -> None:
    """Makes all of these folders, or none. Other processes may be making the same ones."""
    made: list[Path] = []
    try:
        for folder in writable:
            _make(folder, made)
            _require_writable(folder)
        for folder in readable:
            _make(folder, made)
    except Blocked:
        for folder in reversed(made):
            with suppress(OSError):
                folder.rmdir()
        raise


def are_blocked(folders: Mapping[str, Path]) -> bool:
    """Tells whether something can be seen to keep a project's folders from being written to. It makes nothing."""
    return _is_blocked(folders["model"]) or _is_blocked(folders["logs"])


def _is_blocked(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        _require_writable(nearest)
    except Blocked:
        return True
    return not os.path.isdir(nearest)


def working_directory() -> Path | None:
    """The working directory, or None if it has been deleted."""
    try:
        return Path.cwd()
    except OSError:
        return None


def temporary_folder(purpose: str, owner: Path, system: System) -> Path:
    """A private local folder for `owner`, the same in each of this user's processes. It is made."""
    name = f"{owner.name[:40]}-{zlib.crc32(os.fsencode(owner)):08x}"
    reasons = []
    for base in _temporary_bases(system):
        try:
            folder = _private_folder(base) / purpose / name
            make_folders([folder])
        except Blocked as blocked:
            reasons.append(str(blocked))
        else:
            return folder
    raise Blocked(" ".join(reasons) or "This machine has no temporary folder.")


def _make(folder: Path, made: list[Path]) -> None:
    if os.path.isdir(folder):
        return
    if folder.parent != folder:
        _make(folder.parent, made)
    stop_if_abandoned()
    try:
        folder.mkdir()
        made.append(folder)
    except OSError as error:
        if os.path.isdir(folder):
            return
        if os.path.islink(folder):
            raise Blocked(f"{folder} is a link that leads to no folder.") from error
        if isinstance(error, FileExistsError):
            raise Blocked(f"{folder} is a file, where a folder should be.") from error
        raise Blocked(f"{folder} cannot be made ({explain(error)}).") from error


def _require_writable(folder: Path) -> None:
    """Raises Blocked if a folder is read-only, or its disk is full.

    Asks instead of writing a test file, which on Drive would end up in the Trash.
    """
    if not os.access(folder, os.W_OK | os.X_OK):
        raise Blocked(f"{folder} is read-only.")
    if hasattr(os, "statvfs"):
        with suppress(OSError):
            room = os.statvfs(folder)
            if (room.f_blocks and not room.f_bavail) or (room.f_files and not room.f_favail):
                raise Blocked(f"The disk that holds {folder} is full.")


def _temporary_bases(system: System) -> Iterator[Path]:
    """The system's temporary folders: local disks first, then memory, then the network."""
    names = [*map(system.env, ("SLURM_TMPDIR", "TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp", "/dev/shm"]
    mounts = read_mounts(system)

    def slowness(base: Path) -> int:
        mount = mount_of(base, mounts)
        return 0 if mount is None else 2 if mount.is_network or mount.is_fuse else int(mount.is_memory)

    bases = dict.fromkeys(Path(name) for name in names if os.path.isabs(name))
    return (base for base in sorted(bases, key=slowness) if os.path.isdir(base))


def _private_folder(base: Path) -> Path:
    """Makes this user's own folder in a temporary one.

    Anyone can write to /tmp, so a folder there is used only if it is this user's own.
    """
    user = os.getuid() if hasattr(os, "getuid") else None
    folder = base / ("nbenv" if user is None else f"nbenv-{user}")
    stop_if_abandoned()
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise Blocked(f"{folder} cannot be made ({explain(error)}).") from error
    if not stat.S_ISDIR(status.st_mode) or user not in (None, status.st_uid):
        raise Blocked(f"{folder} belongs to someone else.")
    return folder
