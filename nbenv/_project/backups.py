"""Backups: what is in the way of new content is kept beside it, as `<name>.earlier-<n>`."""

import os
from pathlib import Path

from nbenv._base.system import whole_number


def rename_as_backup(path: Path) -> Path | None:
    """Renames what is at `path`, if anything, to `<name>.earlier-<n>`."""
    return path.rename(next_backup_name(path)) if os.path.lexists(path) else None


def is_backup(path: Path) -> bool:
    return ".earlier-" in path.name


def next_backup_name(path: Path) -> Path:
    """Returns the next `<name>.earlier-<n>` beside `path`."""
    taken = backups_of(path)
    number = int(taken[-1].name.rpartition("-")[2]) + 1 if taken else 1
    return path.with_name(f"{path.name}.earlier-{number}")


def backups_of(path: Path) -> list[Path]:
    """Lists the backups of this path, the oldest first."""
    start = f"{path.name}.earlier-"
    try:
        names = [name for name in os.listdir(path.parent) if name.startswith(start)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    numbered = {whole_number(name.removeprefix(start)): name for name in names}
    return [path.with_name(numbered[number]) for number in sorted(filter(None, numbered))]
