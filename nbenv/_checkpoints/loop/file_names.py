"""Names the files of a project's loops in a way that outlasts a move, and remembers which loop wrote each one last."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.ranks import own_rank
from nbenv._machine.report_records import Paths

_WRITERS = ".nbenv-writers.json"
_MOST_NOTED, _MOST_KEPT = 64, 1000  # files: of one run, and of the project


class FileNames:
    """Names a file by its place in the project or in the working folder.

    `base` has the folder of this run, and `related` are those of the loops that have run before it in this process.
    """

    def __init__(self, paths: Paths, folder: CheckpointFolder, base: Path, related: Collection[Path]) -> None:
        self.working, self._folder, self._list = Path(os.path.realpath(".")), folder, paths.model / _WRITERS
        self._roots = {"logs": paths.logs, "project": paths.project, "working folder": self.working}
        self._base, self._loop = self.name_of(base), self.name_of(folder.path)
        self.is_under_way = False  # it goes on from a checkpoint before its end
        self._related = {self._loop, *map(self.name_of, related)}
        self._noted: set[Path] = set()

    def hold(self, path: Path) -> bool:
        return ".." not in path.parts and any(path.is_relative_to(root) for root in self._roots.values())

    def name_of(self, path: Path) -> str:
        label, root = next(((k, root) for k, root in self._roots.items() if path.is_relative_to(root)), ("", None))
        return f"{label}:{(path.relative_to(root) if root else path).as_posix()}"

    def path_of(self, name: str) -> Path:
        label, _, rest = name.partition(":")
        return self._roots[label] / rest if label else Path(rest)

    def note_writing(self, path: Path) -> None:
        if path in self._noted or len(self._noted) >= _MOST_NOTED or own_rank():
            return
        self._noted.add(path)
        writers = self._read()
        last, base = writers.pop(self.name_of(path), (self._loop, self._base))
        is_overtaken = self.is_under_way and last not in self._related
        writers[self.name_of(path)] = self._loop, base if base == self._base and not is_overtaken else ""
        with suppress(NbenvError):
            self._folder.watched(lambda: self._list.write_text(json.dumps([*writers.items()][-_MOST_KEPT:])))

    def is_shared(self, path: Path) -> bool:
        """Whether the loops of several experiments have written a file, or another run has since this one stopped."""
        last, base = self._read().get(self.name_of(path), (self._loop, self._base))
        return base != self._base or (self.is_under_way and last not in self._related)

    def has_written(self, path: Path) -> bool:
        return self._read().get(self.name_of(path), ("", ""))[0] == self._loop

    def is_another_loops(self, path: Path) -> bool:
        """Whether another loop has written a file since this one has."""
        return self._read().get(self.name_of(path), (self._loop, ""))[0] != self._loop

    def _read(self) -> dict[str, tuple[str, str]]:
        """Gives each file the loop that wrote it last, and the base of all that have, unless they differ in that."""
        with suppress(ValueError, TypeError, NbenvError):
            return dict(self._folder.watched(lambda: json.loads(self._list.read_bytes())))
        return {}
