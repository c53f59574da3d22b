"""Copies local logs to Drive, by one rule: a copy is extended only while it is a prefix of its log.

Any other copy that has the log's name is kept as `<name>.earlier-<n>`. A log that was renamed, as rotation does, takes
its copy along. Every step is a rename or an append, so a copier may be killed anywhere.
"""

import json
import os
import stat
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nbenv._base.system import System
from nbenv._base.threads import stop_if_abandoned
from nbenv._project.backups import backups_of, rename_as_backup
from nbenv._project.drive import watchdog
from nbenv._project.drive.google_drive import Drive
from nbenv._project.logs import local_logs

_CHUNK = 1 << 20
_LEDGER = ".nbenv-copied"  # beside the logs, and shared by every process that copies them
PARTIAL = ".nbenv-copy"
_NOT_LOGS = (local_logs.MARKER, _LEDGER, PARTIAL, ".nbenv-save-")
# File times are coarse. A log that was written more recently than this may change again without its time changing.
_SETTLING_NS = 50_000_000


class Log(NamedTuple):
    name: str
    inode: int  # which follows it through a rename


class Copied(NamedTuple):
    """A log as it was when its copy last equalled it."""

    size: int
    modified: int
    checksum: int
    settled: bool


# None: the log may have a copy of this name, but only reading it will tell.
Ledger = dict[Log, Copied | None]


@contextmanager
def copy_lock(source: Path) -> Iterator[None]:
    """Locks a folder against other copiers, threads and processes alike. The lock needs no room on the disk."""
    if sys.platform == "win32" or not source.is_dir():
        yield
        return
    import fcntl

    folder = os.open(source, os.O_RDONLY)
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            stop_if_abandoned()
            time.sleep(0.02)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # closing is not enough, if a worker was forked in the meantime
        os.close(folder)


class FolderCopy:
    """A local folder that is copied to Drive."""

    def __init__(self, source: Path, mount_point: Path, drive: Drive) -> None:
        self.source, self.mount_point, self.drive = source, mount_point, drive

    def copy_changed(self, *, verify: bool = False) -> None:
        """Copies the files that have changed.

        Raises the first OSError, once every file has had its turn. `verify` also looks for copies that have gone.
        """
        with copy_lock(self.source):
            self._copy_all(verify)

    def _copy_all(self, verify: bool) -> None:
        raise NotImplementedError

    def make_on_drive(self, folder: Path) -> None:
        if self.drive.mounted_at() != self.mount_point:
            raise OSError(f"it is not mounted at {self.mount_point}")
        watchdog.make_below(self.mount_point, folder)


class LogCopy(FolderCopy):
    """A project's logs, which go to `<project>/logs/<this runtime>`."""

    def __init__(self, source: Path, project: Path, mount_point: Path, drive: Drive) -> None:
        super().__init__(source, mount_point, drive)
        self.project = project
        self.last_copy: float | None = None
        self.failing = False

    def destination(self) -> Path:
        return self.project / "logs" / local_logs.runtime_name(self.source)

    def _copy_all(self, verify: bool) -> None:
        found = self._files(self.source, (Path(os.path.realpath(self.source)),))
        logs = {Log(str(file.relative_to(self.source)), status.st_ino): status for file, status in found}
        if not logs:
            return
        destination, before = self.destination(), self._read_ledger()
        changed = [log for log in logs if not _is_current(before.get(log), logs[log], destination / log.name, verify)]
        if not changed:
            return
        # Written first, so that after a kill nothing is taken on trust, and every name that a copy may have is known.
        inodes = {log.inode for log in logs}
        ledger: Ledger = dict.fromkeys(log for log in (*before, *logs) if log.inode in inodes)
        ledger.update({log: before[log] for log in logs.keys() - changed})
        self._write_ledger(ledger)
        _remove(destination / PARTIAL)  # which a killed copier may have left
        gone = [old for old in before if old not in logs and old.inode in inodes]
        former = {log: [old for old in gone if old.inode == log.inode] for log in changed}
        # Renamed logs fetch their copies before others take their names.
        changed.sort(key=lambda log: (not former[log], _bytes_to_copy(before.get(log), logs[log])))
        errors = []
        try:
            for log in changed:
                stop_if_abandoned()
                names = [old.name for old in former[log] if _may_be_renamed(before[old], logs[log])]
                try:
                    ledger[log] = self._copy(log, before.get(log), names, destination)
                except OSError as error:
                    if os.path.exists(self.source / log.name):  # one that has just been rotated away is no failure
                        errors.append(error)
                if ledger[log]:
                    for old in former[log]:
                        ledger.pop(old, None)
        finally:
            self._write_ledger(ledger)
        if errors:
            raise errors[0]

    def _copy(self, log: Log, known: Copied | None, former_names: list[str], destination: Path) -> Copied | None:
        copy = destination / log.name
        with (self.source / log.name).open("rb") as reader:
            status = os.fstat(reader.fileno())
            if status.st_ino != log.inode and former_names:
                return None  # the names have been shuffled again since the listing
            settled = abs(time.time_ns() - status.st_mtime_ns) > _SETTLING_NS
            self.make_on_drive(copy.parent)
            prefix = _as_prefix(copy, reader, known)
            if former_names:
                prefix = _fetch_renamed(copy, prefix, [destination / name for name in former_names], reader)
            if prefix:
                checksum = _extend(copy, reader, prefix, status.st_size)
            else:
                with partial_copy(reader, status.st_size, destination / PARTIAL) as checksum:
                    rename_as_backup(copy)
                    os.rename(destination / PARTIAL, copy)
            if not prefix or reader.tell() > prefix.size:
                self.last_copy = time.time()
            return Copied(reader.tell(), status.st_mtime_ns, checksum, settled and status.st_ino == log.inode)

    def _files(self, folder: Path, trees: tuple[Path, ...]) -> Iterator[tuple[Path, os.stat_result]]:
        """Yields the logs in a folder, at any depth.

        A link is followed unless it leads to Drive, or to one of the `trees` that are being copied anyway.
        """
        for name in System().listdir(str(folder)):
            entry, below = folder / name, trees
            if name.startswith(_NOT_LOGS):
                continue
            if os.path.islink(entry):
                real = None if self.drive.locate(entry) else Path(os.path.realpath(entry))
                if real is None or any(real.is_relative_to(tree) or tree.is_relative_to(real) for tree in trees):
                    continue
                below = (*trees, real)
            try:
                status = entry.stat()
            except OSError:  # it has just gone, or is a link that leads nowhere
                continue
            if stat.S_ISREG(status.st_mode):
                yield entry, status
            # The logs of "course/week1" lie inside those of "course", and are not its own.
            elif stat.S_ISDIR(status.st_mode) and not local_logs.is_claimed(entry):
                yield from self._files(entry, below)

    def _read_ledger(self) -> Ledger:
        try:
            runtime, rows = json.loads((self.source / _LEDGER).read_bytes())
            ledger = {Log(*log): Copied(*copied) if copied else None for log, copied in rows}
        except (OSError, TypeError, ValueError):
            return {}
        return ledger if runtime == local_logs.runtime_name(self.source) else {}

    def _write_ledger(self, ledger: Ledger) -> None:
        file, new = self.source / _LEDGER, self.source / f"{_LEDGER}.new"
        try:
            new.write_text(json.dumps([local_logs.runtime_name(self.source), list(ledger.items())]))
            os.replace(new, file)
        except OSError:  # on a full disk, better none than one that is out of date
            file.unlink(missing_ok=True)


class JournalCopy(FolderCopy):
    """Copies nbenv's own journals. One that is rewritten has lost nothing, so its copy is simply replaced."""

    def __init__(self, source: Path, destination: Path, mount_point: Path, drive: Drive) -> None:
        super().__init__(source, mount_point, drive)
        self._destination = destination
        self._copied: dict[str, tuple[int, int, int]] = {}

    def _copy_all(self, verify: bool) -> None:
        for name in System().listdir(str(self.source)):
            file, copy = self.source / name, self._destination / name
            if name.startswith(".") or not file.is_file():
                continue
            with suppress(FileNotFoundError), file.open("rb") as reader:
                status = os.fstat(reader.fileno())
                version = status.st_ino, status.st_size, status.st_mtime_ns
                if self._copied.get(name) == version and (not verify or copy.exists()):
                    continue
                self.make_on_drive(self._destination)
                if prefix := _as_prefix(copy, reader):
                    _extend(copy, reader, prefix, status.st_size)
                else:
                    partial = copy.with_name(f"{PARTIAL}-{name}")
                    with partial_copy(reader, status.st_size, partial):
                        os.replace(partial, copy)
                self._copied[name] = version


def _is_current(copied: Copied | None, status: os.stat_result, copy: Path, verify: bool) -> bool:
    if not (copied and copied.settled and (copied.size, copied.modified) == (status.st_size, status.st_mtime_ns)):
        return False
    return not verify or _size_of(copy) == copied.size


def _bytes_to_copy(copied: Copied | None, status: os.stat_result) -> int:
    """Estimates the work of bringing a log's copy up to date.

    Small jobs go first: a table of results should not wait behind a trace, with the runtime about to end.
    """
    return status.st_size - (copied.size if copied and copied.size < status.st_size else 0)


def _may_be_renamed(copied: Copied | None, status: os.stat_result) -> bool:
    """Whether a file may be a known log under a new name.

    A new file may get a deleted one's inode, and even its content. A rename keeps the time too.
    """
    return copied is None or status.st_size != copied.size or status.st_mtime_ns == copied.modified


class _Prefix(NamedTuple):
    size: int
    checksum: int


def _as_prefix(copy: Path, log: BinaryIO, known: Copied | None = None) -> _Prefix | None:
    """Checks that a copy is the start of its log.

    None unless the log starts with all that is in `copy`. What is `known` of that spares reading it from Drive.
    """
    size, checksum = _size_of(copy), 0
    if size is None or size > os.fstat(log.fileno()).st_size:
        return None
    log.seek(0)
    if known and known.size == size:
        checksum = _transfer(log, None, size, 0)
        return _Prefix(size, checksum) if checksum == known.checksum else None
    with copy.open("rb") as reader:
        while chunk := reader.read(_CHUNK):
            stop_if_abandoned()
            if chunk != log.read(len(chunk)):
                return None
            checksum = zlib.crc32(chunk, checksum)
    return _Prefix(log.tell(), checksum)


def _fetch_renamed(copy: Path, prefix: _Prefix | None, former: Iterable[Path], log: BinaryIO) -> _Prefix | None:
    """Gives a renamed log's copy the new name, unless what has that name is a `prefix` that is as long."""
    # Another log may have displaced it by now.
    sizes = {file: _size_of(file) or 0 for name in (*former, copy) for file in (name, *reversed(backups_of(name)))}
    for candidate in sorted(sizes, key=lambda file: -sizes[file]):
        if sizes[candidate] > (prefix.size if prefix else 0) and (found := _as_prefix(candidate, log)):
            rename_as_backup(copy)
            os.rename(candidate, copy)
            return found
    return prefix


def _extend(copy: Path, log: BinaryIO, prefix: _Prefix, size: int) -> int:
    """Appends the rest of a log to its copy, and returns the checksum.

    Appending spares Drive a whole new file, and its Trash the old one.
    """
    log.seek(prefix.size)
    if size <= prefix.size:
        return prefix.checksum
    try:
        with copy.open("ab") as writer:
            return _transfer(log, writer, size - prefix.size, prefix.checksum)
    except OSError:
        with suppress(OSError):  # the last of Drive's room is better left to the checkpoints
            os.truncate(copy, prefix.size)
        raise


@contextmanager
def partial_copy(reader: BinaryIO, size: int, partial: Path) -> Iterator[int]:
    """Copies to `partial`, for the block to rename, and yields the checksum. Whatever fails, nothing is left."""
    try:
        reader.seek(0)
        with partial.open("wb") as writer:
            checksum = _transfer(reader, writer, size, 0)
        yield checksum
    finally:
        _remove(partial)


def _remove(partial: Path) -> None:
    with suppress(OSError):
        os.truncate(partial, 0)  # or it would go on taking up room in Drive's Trash
        partial.unlink()


def _transfer(reader: BinaryIO, writer: BinaryIO | None, count: int, checksum: int) -> int:
    """Copies bytes, and returns the running checksum.

    Reads at most `count` bytes, so that a log that keeps growing cannot keep the copy going.
    """
    while count > 0 and (chunk := reader.read(min(count, _CHUNK))):
        stop_if_abandoned()
        checksum, count = zlib.crc32(chunk, checksum), count - len(chunk)
        if writer:
            writer.write(chunk)
    return checksum


def _size_of(copy: Path) -> int | None:
    try:
        status = copy.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
