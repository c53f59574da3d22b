"""Follows the files that a loop itself writes, such as `best.pt`. A file's time would not say who has written it."""

import functools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._checkpoints.loop.file_names import FileNames
from nbenv._machine.software.conflicts import process_start

WRITES_WEIGHTS = "nbenv.weights"  # an audit event of our own
# These write without Python's `open()`. Each is given with the place of the path among its arguments.
_SILENT_WRITERS = (("torch.serialization", "_open_zipfile_writer", 0), ("safetensors.torch", "serialize_file", 1))
_MOST_FILES, _SHORTEST_PART = 1000, 4
_COARSENESS = 0.01  # seconds, by which a file's time may lag behind the clock

Stamp = tuple[int, int]  # a file's size and time


class Written(NamedTuple):
    """A file that the loop has written."""

    parts: dict[str, str]  # the texts in its path that variables held, by variable. The next run may have others
    is_weights: bool
    is_updated: bool  # the loop has read it first, so it may hold what others have put there
    is_written_above: bool  # before the loop, by this process or by another loop
    stamp: Stamp = (0, 0)


class WrittenFiles:
    """Is told of each file that the loop's thread opens or renames."""

    def __init__(self, names: FileNames, scratch: Path) -> None:
        self._names, self._scratch = names, scratch
        self.texts: Mapping[str, str] = {}  # that the loop could reach as it began, by their names
        self._named: set[Path] = set()
        self.files: dict[Path, Written] = {}
        self._read_lately: deque[Any] = deque(maxlen=8)
        self._began, self._process_began = time.time() - _COARSENESS, process_start() - _COARSENESS
        _announce_silent_writers()

    def begin(self, texts: Mapping[str, str]) -> None:
        self.texts, self._named = texts, set(map(_absolute, texts.values()))

    def note_opened(self, file: object, flags: int, *, is_weights: bool = False) -> None:
        if not isinstance(file, (str, bytes, os.PathLike)):  # a descriptor, or a buffer
            return
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self._read_lately.append(file)
        elif self._is_followed(path := _absolute(file)):
            is_read = not flags & (os.O_TRUNC | os.O_EXCL) or path in map(_absolute, self._read_lately)
            self._follow(path, is_weights=is_weights, is_updated=is_read and not is_weights)

    def note_renamed(self, source: Any, target: Any) -> None:
        """Follows a file that is written under another name first."""
        file, path = self.files.pop(_absolute(source), None), _absolute(target)
        if file and self._is_followed(path):
            is_read = path in map(_absolute, self._read_lately)
            self._follow(path, is_weights=file.is_weights, is_updated=is_read and not file.is_weights)

    def _is_followed(self, path: Path) -> bool:
        has_room = path in self.files or len(self.files) < _MOST_FILES
        is_hidden = path.name.startswith(".") or path.parent.name == "__pycache__"
        return has_room and not is_hidden and not path.is_relative_to(self._scratch)

    def _follow(self, path: Path, *, is_weights: bool, is_updated: bool) -> None:
        if not (known := self.files.get(path)):
            is_above = os.path.isfile(path) and (self.is_made_above(path) or self._names.is_another_loops(path))
            known = Written(self.parts_of(path), is_weights, is_updated, is_above)
        self.files[path] = known._replace(is_weights=is_weights, is_updated=is_updated or known.is_updated)
        if self._is_users(path):
            self._names.note_writing(path)

    def is_made_above(self, path: Path) -> bool:
        return os.path.isfile(path) and self._process_began <= os.path.getmtime(path) < self._began + 2 * _COARSENESS

    def parts_of(self, path: Path) -> dict[str, str]:
        texts = {name: os.path.normpath(text) for name, text in self.texts.items() if len(text) >= _SHORTEST_PART}
        return {name: text for name, text in texts.items() if text in str(path)}

    def place_of(self, file: Written, first_place: Path) -> Path:
        """Returns where this run's variables lead, as into a new temporary folder or one that is named for the time."""
        place = str(first_place)
        for name, text in sorted(file.parts.items(), key=lambda part: -len(part[1])):
            if name in self.texts:
                place = place.replace(text, os.path.normpath(self.texts[name]))
        return Path(place)

    def as_they_are(self, texts: Collection[str]) -> dict[Path, Written]:
        """Lists the files that are still there. `texts` are those that the loop's variables hold now."""
        self._named |= set(map(_absolute, texts))
        self.files = {path: file for path, file in self.files.items() if os.path.isfile(path)}
        return {path: file._replace(stamp=stamp_of(path)) for path, file in self.files.items() if self._is_users(path)}

    def is_named(self, path: Path) -> bool:
        """Whether one of the loop's texts is this path, or a folder above it."""
        return not self._named.isdisjoint((path, *path.parents[:-1]))

    def _is_users(self, path: Path) -> bool:
        """Whether a file is none of a library's caches, which are hidden or lie elsewhere."""
        is_visible = self._names.hold(path) and "/." not in self._names.name_of(path).replace(":", "/")
        return is_visible or self.files[path].is_weights or self.is_named(path)


def _absolute(file: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(file)))


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _announce_silent_writers() -> None:
    """Has `torch.save()` and safetensors raise an audit event, as `open()` does. They change in no other way."""
    for module, name, place in _SILENT_WRITERS:
        writer = getattr(sys.modules.get(module), name, None)
        if writer and not hasattr(writer, "is_announced"):
            setattr(sys.modules[module], name, _announcing(writer, place))


def _announcing(writer: Callable[..., Any], place: int) -> Callable[..., Any]:
    @functools.wraps(writer)
    def announce_and_write(*arguments: Any, **options: Any) -> Any:
        sys.audit(WRITES_WEIGHTS, arguments[place] if place < len(arguments) else None)
        return writer(*arguments, **options)

    vars(announce_and_write)["is_announced"] = True
    return announce_and_write
