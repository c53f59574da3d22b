"""Copies to Drive the files that an unattended block has left on Colab's own disk, which goes with the runtime."""

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from nbenv._base.errors import NbenvError
from nbenv._base.words import size
from nbenv._checkpoints.loop.loop_files import has_no_secret
from nbenv._checkpoints.messages import say
from nbenv._machine.report_records import Paths
from nbenv._project.saving.safe_save import safe_save
from nbenv._project.store import Store

_CONTENT = Path("/content")
_MOST_FILES, _MOST_BYTES = 1000, 1_000_000_000


def keep_left_files(since: float, paths: Paths, store: Store) -> str | None:
    """Copies the files that were written after a time. If it cannot, it returns a clause that says why."""
    try:
        files = [path for path in _files_in(_CONTENT, paths, store) if path.stat().st_mtime >= since]
        total = sum(path.stat().st_size for path in files)
        if len(files) > _MOST_FILES or total > _MOST_BYTES:
            return (
                f"the block has written {size(total)} in {len(files):,} files under {_CONTENT}, such as {files[0]}, "
                "which is too much to copy to Drive. Write what you need no more in `env.paths.scratch`"
            )
        if files := list(filter(has_no_secret, files)):
            _copy(files, paths.project / time.strftime("unattended-%Y%m%d-%H%M%S", time.gmtime()), store)
    except (OSError, NbenvError) as error:
        return f"the block's files under {_CONTENT} could not be copied to Drive ({error})"
    return None


def _files_in(top: Path, paths: Paths, store: Store) -> Iterator[Path]:
    """Leaves out what is hidden, what is on Drive or is copied there anyway, and what is meant to be thrown away."""
    for folder, subfolders, names in os.walk(top):
        below = (Path(folder, name) for name in subfolders if not name.startswith((".", "__pycache__")))
        subfolders[:] = [
            each.name for each in below if each not in (paths.logs, paths.scratch) and not store.drive.locate(each)
        ]
        files = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (file for file in files if not file.is_symlink() and file.is_file())


def _copy(files: list[Path], target: Path, store: Store) -> None:
    with safe_save(target, store) as folder:
        for file in files:
            copy = folder / file.relative_to(_CONTENT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    say(f"What the block has written under {_CONTENT} would go with the runtime, so it is copied to {target}.")
