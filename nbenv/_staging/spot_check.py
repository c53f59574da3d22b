"""A quick look through a staged folder, for what would mislead the code that reads it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nbenv._base.file_kinds import JUPYTERS_FOLDER
from nbenv._base.words import listing
from nbenv._staging.verify import is_lfs_pointer

# A dataset may have millions of files, and is staged again by every Run all.
_MOST_ENTRIES, _MOST_IN_A_FOLDER = 1000, 500
_MOST_NAMED = 3


def notes_on(top: Path) -> Iterator[str]:
    """Yields a clause on any Git LFS pointers, and one on Jupyter's folder in data that was not copied."""
    pointers, hidden = [], None
    for path in islice(_sample(top), _MOST_ENTRIES):
        with suppress(OSError):
            if path.is_file() and is_lfs_pointer(path):
                pointers.append(path.relative_to(top).as_posix())
            elif path.name == JUPYTERS_FOLDER and not any(path.parent.glob("*.ipynb")):
                hidden = hidden or path
    if pointers:
        names = listing(sorted(pointers)[:_MOST_NAMED] + ["others"] * (len(pointers) > _MOST_NAMED))
        are = "is only a Git LFS pointer" if len(pointers) == 1 else "are only Git LFS pointers"
        yield f"{names} {are}. For the real files, run `git lfs pull` in a clone of the repository, and stage that"
    if hidden:
        yield (
            f"it has Jupyter's hidden folder {hidden}, which a loader may take for a class or a sample. "
            "It holds only backups of what you have edited there, so delete it if you can spare those"
        )


def _sample(top: Path) -> Iterator[Path]:
    """Yields some of the entries of each folder, and of the folders among those."""
    folders = [top]
    while folders:
        folder = folders.pop()
        with suppress(OSError), os.scandir(folder) as entries:
            if (folder / JUPYTERS_FOLDER).is_dir():
                yield folder / JUPYTERS_FOLDER
            for entry in islice((each for each in entries if not each.name.startswith(".")), _MOST_IN_A_FOLDER):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry))
                yield Path(entry)
