"""Lists and copies a folder with many reads in flight: on a mount, the wait for each file is the whole cost."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from nbenv._base.file_kinds import JUPYTERS_FOLDER
from nbenv._base.threads import in_parallel
from nbenv._staging.limits import FreeSpace, Unusable, require_within_limit
from nbenv._staging.retrying_reads import CHUNK, RetryingFile, with_retries
from nbenv._staging.stage_progress import Progress, Step

_THREADS = 32
_Visit = tuple[str, tuple[str, ...]]  # a name, and where the links on the way to it have led


class Entry(NamedTuple):
    name: str  # relative to the top
    size: int
    modified: int
    mode: int


def list_tree(top: Path) -> list[Entry]:
    """Lists all that a folder holds, but for the hidden folders that Jupyter leaves.

    Links are followed, since a link into a slow mount would defeat the purpose. Broken ones are left out.
    """
    entries: list[Entry] = []

    def visit(task: _Visit) -> Iterable[_Visit]:
        name, links_above = task
        path = os.path.join(top, name) if name else os.path.realpath(top)
        status = with_retries(lambda: os.lstat(path))
        if stat.S_ISLNK(status.st_mode):
            try:
                status, real = with_retries(lambda: os.stat(path)), os.path.realpath(path)
            except FileNotFoundError:
                return ()
            if stat.S_ISDIR(status.st_mode) and real in links_above:
                raise Unusable(f"the link {name} leads back to a folder that holds it")
            links_above = (*links_above, real)
        if stat.S_ISREG(status.st_mode):
            entries.append(Entry(name, status.st_size, status.st_mtime_ns, status.st_mode))
        if not stat.S_ISDIR(status.st_mode):
            return ()
        entries.append(Entry(name, 0, 0, status.st_mode))
        require_within_limit(len(entries))
        children = with_retries(lambda: os.listdir(path))
        return [(os.path.join(name, child), links_above) for child in children if child != JUPYTERS_FOLDER]

    first: _Visit = "", (os.path.realpath(top),)
    in_parallel(visit, [first], _THREADS)
    return sorted(entries)


def copy_tree(top: Path, entries: list[Entry], target: Path, progress: Progress) -> None:
    """Copies the listed files and folders. A lone file is a tree of one entry, with no name."""
    FreeSpace(target.parent).claim(*(entry.size for entry in entries))
    step = progress.begin("Staging", sum(entry.size for entry in entries))
    for entry in entries:
        if stat.S_ISDIR(entry.mode):
            os.makedirs(target / entry.name, exist_ok=True)

    def copy(entry: Entry) -> tuple[()]:
        _copy_file(top / entry.name, entry, target / entry.name, step)
        return ()

    in_parallel(copy, [entry for entry in entries if stat.S_ISREG(entry.mode)], _THREADS)


def _copy_file(source: Path, entry: Entry, target: Path, step: Step) -> None:
    buffer = memoryview(bytearray(min(entry.size + 1, CHUNK) if entry.size else CHUNK))
    with RetryingFile(source, step.advance) as reader, open(target, "wb") as writer:
        while count := reader.readinto(buffer):
            writer.write(buffer[:count])
    if entry.mode & stat.S_IXUSR:
        target.chmod(0o755)
