"""Brings the last runtime's logs back from Drive, so that they can be added to."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nbenv._project.logs.log_copy import PARTIAL, LogCopy, copy_lock, partial_copy

# In a runtime's folder on Drive: the runtime whose logs it went on with. If it ended before it had copied them all
# again, the rest are still there.
_CONTINUES = ".nbenv-continues"
_RUNTIME = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")
_NOT_A_LOG = re.compile(r"\.nbenv-.*|.*\.earlier-\d+")


def restore(copy: LogCopy) -> list[Path]:
    """Brings the last runtime's logs back from Drive.

    Returns the copies that were left on Drive since a local log has their name, unless that was known before.
    """
    copy.source.mkdir(parents=True, exist_ok=True)
    with copy_lock(copy.source):
        own = copy.destination()
        known = _continued_by(own)
        last = known or _last_runtime(own)
        if last is None:
            return []
        if not known:
            copy.make_on_drive(own)
            (own / _CONTINUES).write_text(f"{last.name}\n")
        in_the_way = []
        for name, file in _logs_up_to(last).items():
            if not _bring(file, copy.source / name):
                in_the_way.append(file)
        return [] if known else in_the_way


def _last_runtime(own: Path) -> Path | None:
    try:
        names = os.listdir(own.parent)
    except FileNotFoundError:
        return None
    others = (
        own.parent / name for name in sorted(names, reverse=True) if _RUNTIME.fullmatch(name) and name != own.name
    )
    return next((runtime for runtime in others if any(_logs_in(runtime))), None)


def _continued_by(runtime: Path) -> Path | None:
    with suppress(FileNotFoundError):
        name = (runtime / _CONTINUES).read_text(errors="replace").strip()
        if _RUNTIME.fullmatch(name) and (runtime.parent / name).is_dir():
            return runtime.parent / name
    return None


def _logs_up_to(last: Path) -> dict[Path, Path]:
    """The newest copy of each log."""
    chain = [last]
    while (earlier := _continued_by(chain[-1])) and earlier not in chain:
        chain.append(earlier)
    return {file.relative_to(runtime): file for runtime in reversed(chain) for file in _logs_in(runtime)}


def _logs_in(folder: Path) -> Iterator[Path]:
    if folder.is_dir():
        for entry in sorted(folder.iterdir()):
            if _NOT_A_LOG.fullmatch(entry.name):
                continue
            if entry.is_dir():
                yield from _logs_in(entry)
            else:
                yield entry


def _bring(file: Path, log: Path) -> bool:
    """Copies one log back. Returns False if something else has its name."""
    if os.path.lexists(log):
        return False
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        return False
    partial = log.with_name(PARTIAL)
    with file.open("rb") as reader, partial_copy(reader, file.stat().st_size, partial):
        if os.path.lexists(log):  # a logger has opened it in the meantime
            return False
        os.rename(partial, log)
    return True
