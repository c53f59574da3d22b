"""Notes the first files that a loop reads, so that a rerun can tell when one of them has other content."""

import os
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from nbenv._checkpoints.loop.file_names import FileNames

_MOST_FILES, _BLOCKS, _BLOCK = 100, 4, 16_384
_HEADER = 16  # bytes, in which gzip has the time
_NOT_DATA = (".py", ".pyc", ".ipynb", ".ttf")
_SYSTEMS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/")


class ReadFiles:
    """Is told of each file that the loop's thread opens to read."""

    def __init__(self, names: FileNames) -> None:
        self._names = names
        self._new: dict[Path, None] = {}
        self.sums: dict[str, str] = {}  # by name

    def note_opened(self, file: object) -> None:
        if len(self._new) + len(self.sums) < _MOST_FILES and isinstance(file, (str, bytes, os.PathLike)):
            path = os.path.abspath(os.fsdecode(file))
            name = self._names.name_of(Path(path))
            is_a_librarys = "-packages" + os.sep in path or os.sep + "." in name
            is_data = not is_a_librarys and not path.endswith(_NOT_DATA) and not path.startswith(_SYSTEMS)
            if is_data and name not in self.sums:
                self._new[Path(path)] = None

    def as_they_are(self, written: Collection[Path]) -> dict[str, str]:
        """Leaves out those that the loop writes too."""
        new, self._new = self._new, {}
        self.sums |= {self._names.name_of(path): total for path in new if (total := _sum_of(path))}
        for path in written:
            self.sums.pop(self._names.name_of(path), None)
        return dict(self.sums)


def first_that_differs(sums: Mapping[str, str], names: FileNames) -> Path | None:
    """One that is gone may be in a new temporary folder, or may no longer be needed."""
    paths = {names.path_of(name): total for name, total in sums.items()}
    changed = (path for path, total in paths.items() if _sum_of(path) not in (None, total))
    return next((path for path in changed if not names.has_written(path)), None)


def _sum_of(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file():
            size, total = path.stat().st_size, 0
            with path.open("rb") as file:
                first = _HEADER if file.read(2) == b"\x1f\x8b" else 0
                for start in range(first, size, max(_BLOCK, size // _BLOCKS)):
                    file.seek(start)
                    total = zlib.crc32(file.read(_BLOCK), total)
            return f"{size} {total:08x}"
    return None
