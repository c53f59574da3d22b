"""Cuts the files that a loop appends to back to their lengths at a checkpoint."""

import json
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.loop.file_names import FileNames
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.variables.frames import callers, is_users, package_of

NOTES = ".nbenv-appended.json"
_OPEN_FOR_THE_CALLER = ("pathlib", "codecs", "io", "os", "gzip", "bz2", "lzma")
_WRITE_FOR_THE_USER = ("pandas", "numpy", "jsonlines")


class AppendedFiles:
    """Follows the files that the user's code opens with `"a"` in one run."""

    def __init__(self, folder: CheckpointFolder, names: FileNames) -> None:
        self._folder, self._names = folder, names
        self.step: int | None = None  # of the newest checkpoint, or 0. None until the run has begun
        self.paths: set[Path] = set()
        self.contents: dict[Path, bytes] = {}  # the checkpoint's copies of those that it may not put back by itself
        # A checkpoint alone may not change a file elsewhere. That gets its length back once the loop opens it.
        self._owed: dict[Path, int] = {}
        self._notes: dict[str, tuple[int, int]] = {}  # for each, a step, and its length before it was next opened
        self.counts: dict[str, int] = {}  # by variable, as the loop began: its length, or the number that it held

    def note_opened(self, file: object) -> None:
        """Is called as any code of the loop's thread opens a file to append to."""
        frames = (each.f_globals for each in callers(sys._getframe(4)))
        opener = next(each for each in frames if package_of(each) not in _OPEN_FOR_THE_CALLER)
        if isinstance(file, (str, bytes, os.PathLike)) and (
            is_users(opener) or package_of(opener) in _WRITE_FOR_THE_USER
        ):
            self._follow(Path(os.path.realpath(os.fsdecode(file))))

    def flush(self, held: Iterable[Any]) -> None:
        """Takes the files that the loop holds open to append to."""
        for file in held:
            file.flush()
            self._follow(Path(os.path.realpath(file.name)))

    def lengths(self) -> dict[Path, int]:
        return {path: path.stat().st_size for path in sorted(self.paths) if path.is_file()} | self._owed

    def _follow(self, path: Path) -> None:
        if path in self._owed:
            self._cut(path, self._owed.pop(path))
        if path not in self.paths and (path.is_file() or not path.exists()):
            self.paths.add(path)
            self._names.note_writing(path)
            self._note_length(path)

    def _note_length(self, path: Path) -> None:
        """Writes down how long a file is that the newest checkpoint does not know, in case no other follows."""
        if self.step is not None and not own_rank():
            self._notes[self._names.name_of(path)] = self.step, path.stat().st_size if path.exists() else 0
            with suppress(NbenvError):
                self._folder.watched(self._write_notes)

    def _write_notes(self) -> None:
        self._folder.path.mkdir(parents=True, exist_ok=True)
        (self._folder.path / NOTES).write_text(json.dumps([self._notes, self.counts]))

    def _read_notes(self) -> dict[str, int]:
        """Returns the counts of the run that wrote them."""
        counts: dict[str, int] = {}
        with suppress(ValueError, NbenvError):
            self._notes, counts = self._folder.watched(lambda: json.loads((self._folder.path / NOTES).read_bytes()))
        return counts

    def forget_notes(self) -> None:
        with suppress(NbenvError):
            self._folder.watched(lambda: (self._folder.path / NOTES).unlink(missing_ok=True))

    def start_afresh(self) -> None:
        """Cuts off what a run has appended that ended before its first save."""
        counts = self._read_notes()
        lengths = {self._names.path_of(name): length for name, (step, length) in self._notes.items() if not step}
        if not self.skips_what_is_written(counts, ()):
            for path, length in lengths.items():
                if self._names.hold(path) and path.is_file() and path.stat().st_size > length:
                    self._cut(path, length)
        self._notes, self.step = {}, 0
        self.forget_notes()
        for path in self.paths:
            self._note_length(path)

    def cut_back(self, step: int, described: Mapping[str, Any], restored: Collection[str], *, has_ended: bool) -> None:
        """Cuts off what was appended after a checkpoint. After a loop's end, that may be anybody's, so it stays."""
        counts = self._read_notes() | described["counts"]
        noted = {name: length for name, (then, length) in self._notes.items() if then >= step}
        lengths = noted if has_ended else noted | described["lengths"]
        if self.skips_what_is_written(counts, restored):
            lengths = {}
        self.step = step
        for name in {**described["lengths"], **lengths}:
            path = self._names.path_of(name)
            if name in lengths and (self._names.hold(path) or path in self.paths):
                self._cut(path, lengths[name])
            elif name in lengths:
                self._owed[path] = lengths[name]
            elif path.is_file() and (whole := self.contents.get(path)) and whole.startswith(path.read_bytes()):
                path.write_bytes(whole)  # the code before a loop that has ended has begun it anew
            elif path in self.paths:
                self._note_length(path)
            if self._names.hold(path) and (name in lengths or not has_ended):
                self.paths.add(path)

    def skips_what_is_written(self, before: Mapping[str, int], restored: Collection[str]) -> bool:
        """Whether the cells may have read from the files what is done, so that lines that were cut would be lost.

        That shows in a variable that is larger than it was in the last run, such as a set or the last id.
        """
        grown = (name for name, count in self.counts.items() if count > before.get(name, count))
        return any(re.split(r"[.\[]", name)[0] not in restored for name in grown)

    def _cut(self, path: Path, length: int) -> None:
        found = path.stat().st_size if path.is_file() else 0
        if found < length <= len(self.contents.get(path, b"")):
            path.write_bytes(self.contents[path][:length])
        elif found < length:
            raise NbenvError(
                f"{path} had {length:,} bytes at the checkpoint, and has only {found:,}. Put it back first."
            )
        if found > length and not self._names.is_shared(path):  # the lines since may be another experiment's
            with path.open("r+b") as file, (self._folder.path / f"{path.name}.cut").open("ab") as kept:
                file.seek(length)
                shutil.copyfileobj(file, kept)
                file.truncate(length)
