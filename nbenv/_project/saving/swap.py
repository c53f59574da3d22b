"""Puts new content in the place of old, so that a reader or a crash finds one or the other, complete.

The new content is made in a hidden work folder beside its target:

    .nbenv-save-<machine>-<pid>-<random>/new/<name>    the new content
    .nbenv-save-<machine>-<pid>-<random>/old/<name>    the old, while two folders change places in two steps

Between those two steps, a note in the project's model folder says where they are being taken, for setup() to find:

    .nbenv-swap-<random>                               the path of the work folder, relative to the note
"""

import ctypes
import errno
import os
import shutil
import socket
import stat
import sys
import time
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from nbenv._base.system import System, whole_number
from nbenv._base.threads import Background, stop_if_abandoned
from nbenv._machine.mounts import mount_of, read_mounts

_PREFIX = ".nbenv-save-"
# Another machine's work folder may be in use, and its process cannot be asked.
_ABANDONED_SECONDS = 24 * 3600
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EACCES, errno.EBADF, errno.EPERM)
_ATTEMPTS = 20
_LARGE_BYTES = 50 << 20
_NOTE = ".nbenv-swap-"

_in_use: set[str] = set()  # the names of the work folders that this process has not finished with


def make_work_folder(parent: Path) -> Path:
    stop_if_abandoned()
    work = parent / f"{_PREFIX}{_machine()}-{os.getpid()}-{os.urandom(4).hex()}"
    _in_use.add(work.name)
    work.mkdir(mode=0o700)
    (work / "new").mkdir()
    return work


def make_durable(path: Path) -> None:
    """Has the disk finish writing a file or a tree."""
    if path.is_symlink():
        return
    if path.is_dir():
        for child in path.iterdir():
            make_durable(child)
    if path.is_dir() or path.is_file():
        _fsync(path)


def put_in_place(work: Path, target: Path, model_folders: Iterable[Path]) -> None:
    """Moves `work/new/<name>` to `target`. The old content, if it was a folder, ends up inside `work`."""
    new = work / "new" / target.name
    _copy_permissions(target, new)
    if not new.is_dir():
        os.replace(new, target)
    elif not _exchange(new, target):
        notes = _leave_notes(work, model_folders)
        _replace_in_two_steps(new, target, work / "old" / target.name)
        for note in notes:
            with suppress(OSError):
                note.unlink()
    with suppress(OSError):  # the content is in place, whatever comes of this
        _fsync(target.parent)


def discard(work: Path) -> None:
    """Removes a work folder, unless it holds the only copy of the old content."""
    with suppress(OSError):
        recover_one(work)
        shutil.rmtree(work, ignore_errors=True)
        if work.exists():
            _make_writable(work)
            shutil.rmtree(work, ignore_errors=True)
    _in_use.discard(work.name)


def remove(folder: Path, *, empty_first: bool = False) -> None:
    """Deletes a folder so that a kill cannot leave a part of it under its name.

    `empty_first` is for Drive, which keeps what is deleted in its Trash, and counts it against the quota.
    """
    work, held = make_work_folder(folder.parent), ExitStack()
    try:
        _hold_large_files(folder, held)
        stop_if_abandoned()
        os.rename(folder, work / "new" / folder.name)
        if empty_first:
            _empty_files(work)
    finally:
        discard(work)
        Background(held.close, "nbenv-files")


def _empty_files(work: Path) -> None:
    """Cuts the files in a work folder to nothing, but for those that have another name or are still being read."""
    system = System()
    # A model that was loaded from a checkpoint may have its file mapped, and would crash if that were cut.
    mapped = [line for line in (system.read("/proc/self/maps", 1 << 26) or "").splitlines() if work.name in line]
    opened = [system.readlink(f"/proc/self/fd/{number}") or "" for number in system.listdir("/proc/self/fd")]
    for parent, _, names in os.walk(work):
        for file in (Path(parent, name) for name in names):
            with suppress(OSError):
                status, ending = file.lstat(), os.path.relpath(file, work.parent)
                is_in_use = any(use.endswith(ending) for use in (*mapped, *opened))
                if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and not is_in_use:
                    os.truncate(file, 0)


def _hold_large_files(folder: Path, held: ExitStack) -> None:
    """Opens a folder's large files, so that deleting them is quick.

    Freeing a file's blocks takes a fifth as long as writing them. If it is open, that waits until it is closed.

    Windows cannot delete an open file, and FUSE and NFS would only hide it.
    """
    mount = mount_of(Path(os.path.realpath(folder)), read_mounts(System())) if os.name == "posix" else None
    if mount and not (mount.is_fuse or mount.is_network):
        with suppress(OSError):
            for file in folder.iterdir():
                if file.is_file() and file.stat().st_size > _LARGE_BYTES:
                    held.enter_context(file.open("rb"))


def recover_and_clean(parent: Path) -> None:
    """Puts back the folders that killed saves had moved aside, and deletes their work folders."""
    for name in System().listdir(str(parent)):
        with suppress(OSError):
            work, in_use = parent / name, _is_in_use(name)
            stop_if_abandoned()
            if in_use is None:
                recover_one(work)
            if in_use is False or (in_use is None and time.time() - _last_change(work) > _ABANDONED_SECONDS):
                discard(work)


def recover(parent: Path) -> None:
    """Puts back the folders that killed saves had moved aside. It deletes nothing."""
    for name in System().listdir(str(parent)):
        if not _is_in_use(name):
            stop_if_abandoned()
            with suppress(OSError):
                recover_one(parent / name)


def recover_noted(model: Path) -> None:
    """Puts back the folders that the notes in a model folder say were left between their two steps."""
    for name in System().listdir(str(model)):
        if name.startswith(_NOTE):
            with suppress(OSError):
                work = Path(os.path.realpath(model), os.fsdecode((model / name).read_bytes()))
                if not _is_in_use(work.name):
                    stop_if_abandoned()
                    recover_one(work)
                    (model / name).unlink()


def _is_in_use(name: str) -> bool | None:
    """Whether a process is still working in the folder of this name.

    None for another machine's work folder. Anything that is not a work folder is somebody's.
    """
    machine, _, rest = name.removeprefix(_PREFIX).partition("-")
    pid = whole_number(rest.partition("-")[0]) if name.startswith(_PREFIX) else None
    if pid is None:
        return True
    if machine != _machine():
        return None
    return name in _in_use if pid == os.getpid() else _is_running(pid)


def _leave_notes(work: Path, model_folders: Iterable[Path]) -> list[Path]:
    notes = []
    for model in model_folders:
        with suppress(OSError, ValueError):
            real = Path(os.path.realpath(work))
            if any(real.is_relative_to(os.path.realpath(folder)) for folder in (model, model.parent)):
                note = model / f"{_NOTE}{work.name.rpartition('-')[2]}"
                note.write_bytes(os.fsencode(os.path.relpath(real, os.path.realpath(model))))
                notes.append(note)
    return notes


def recover_one(work: Path) -> None:
    """Undoes the first of the two steps, if the second was never taken."""
    if not (work / "old").is_dir():
        return
    for old in list((work / "old").iterdir()):
        target = work.parent / old.name
        if (work / "new" / old.name).exists() and not os.path.lexists(target):
            os.rename(old, target)


def _replace_in_two_steps(new: Path, target: Path, old: Path) -> None:
    old.parent.mkdir(exist_ok=True)
    for attempt in range(1, _ATTEMPTS + 1):
        with suppress(FileNotFoundError):
            os.rename(target, old)
        try:
            os.rename(new, target)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) or attempt == _ATTEMPTS:
                raise
            # Another writer's content has arrived in the gap, so this old copy is no longer the only one.
            with suppress(FileNotFoundError):
                os.rename(old, old.parent.parent / f"older-{attempt}")
        else:
            return


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two paths in one step, where the system and the file system can."""
    names, exchange, here = (os.fsencode(one), os.fsencode(other)), 2, -100  # RENAME_EXCHANGE or _SWAP; AT_FDCWD
    with suppress(AttributeError, OSError):
        if sys.platform == "linux":
            return bool(ctypes.CDLL(None).renameat2(here, names[0], here, names[1], exchange) == 0)
        if sys.platform == "darwin":
            return bool(ctypes.CDLL(None).renamex_np(*names, exchange) == 0)
    return False


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # there may be no old content, and Drive has no permissions
        status = old.stat()
        if stat.S_ISDIR(status.st_mode) == new.is_dir():
            if hasattr(os, "chown"):
                for owner in (status.st_uid, -1):
                    with suppress(OSError):
                        os.chown(new, owner, status.st_gid)
            if new.is_dir():
                for child in new.iterdir():
                    if not child.is_symlink():
                        _copy_permissions(old / child.name, child)
            new.chmod(stat.S_IMODE(status.st_mode))


def _make_writable(path: Path) -> None:
    """Makes a tree deletable. Nothing can be deleted from a read-only folder, and on Windows no read-only file can."""
    with suppress(OSError):
        if not path.is_symlink() and (path.is_dir() or os.name == "nt"):
            path.chmod(stat.S_IRWXU)
            for child in path.iterdir():
                _make_writable(child)


def _fsync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def _last_change(work: Path) -> float:
    return max(path.lstat().st_mtime for path in (work, *work.rglob("*")))


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return True


@cache
def _machine() -> str:
    """Identifies this machine. Only processes that see the same pids get the same answer."""
    system = System()
    identity = (
        socket.gethostname(),
        system.read("/proc/sys/kernel/random/boot_id"),
        system.readlink("/proc/self/ns/pid"),
    )
    return f"{zlib.crc32(ascii(identity).encode()):08x}"
