"""Finds the files that a loop writes at the paths that its code names, such as `best.pt`.

They are found by their times, since torch and safetensors write without Python's `open()`.
"""

import os
import re
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil

from nbenv._base.threads import PROBE_SECONDS, within
from nbenv._machine.report_records import Paths
from nbenv._machine.software.conflicts import process_start

_MOST_NAMES, _LARGEST_FOLDER = 20, 1000  # a folder with more files than this is data
_COARSENESS = 0.01  # seconds, by which a file's time may lag behind the clock

Stamp = tuple[int, int]  # a file's size and time


class Roots:
    """Names a file by its place in the project or in the working folder, since those may move."""

    def __init__(self, paths: Paths) -> None:
        self.working = Path(os.path.realpath("."))
        self._roots = {"logs": paths.logs, "project": paths.project, "working folder": self.working}

    def hold(self, path: Path) -> bool:
        return ".." not in path.parts and any(path.is_relative_to(root) for root in self._roots.values())

    def name_of(self, path: Path) -> str:
        label, root = next(((k, root) for k, root in self._roots.items() if path.is_relative_to(root)), ("", None))
        return f"{label}:{(path.relative_to(root) if root else path).as_posix()}"

    def path_of(self, name: str) -> Path:
        label, _, rest = name.partition(":")
        return self._roots[label] / rest if label else Path(rest)


class Written(NamedTuple):
    """A file that the loop has written."""

    label: str  # of the variable or the text that leads to it. In the next run a variable may hold another path
    rest: str  # the way from there
    stamp: Stamp
    is_spelled: bool  # by the loop's texts. Any other file in a folder of the loop's may be another program's
    has_fixed_name: bool  # so another loop may write it too
    is_at_risk: bool  # it is temporary, or the cells above have written it too


class NamedFiles:
    """Knows the paths of one run, and which files have been written there."""

    def __init__(self, paths: Paths, checkpoints: Path) -> None:
        self._places = {f"env.paths.{name}": getattr(paths, name) for name in ("data", "model", "logs")}
        self._places["the working folder"] = Path.cwd()
        self._shared, self._scratch = [*self._places.values(), checkpoints], paths.scratch  # others write there too
        self._names: list[str] = []  # of files, as the code spells them out
        self._pieces = set("0123456789.-")  # of which the code may put a name together
        self._at_start: dict[Path, Stamp] = {}  # the files that this process had made before the loop
        self._data: set[Path] = set()
        self._began, self._process_began = time.time() - _COARSENESS, process_start()
        self.written: dict[Path, Written] = {}

    def begin(self, texts: Mapping[str, str]) -> None:
        """Takes the texts that the loop can reach, by their labels. Any of them may be a path."""
        names = dict.fromkeys(os.path.basename(text) for text in texts.values())
        self._names = [name for name in names if os.path.splitext(name)[1][1:2].isalpha()][:_MOST_NAMES]
        self._add_pieces(texts.values())
        self._places |= {label: Path(os.path.abspath(text)) for label, text in texts.items()}
        with suppress(TimeoutError):
            self._at_start = within(PROBE_SECONDS, lambda: self._look(self._places.values(), self._process_began))

    def look_again(self, texts: Collection[str]) -> None:
        """Brings `written` up to date. `texts` are those that the loop's variables hold now."""
        self._add_pieces(texts)
        named = {Path(os.path.abspath(text)) for text in texts} | {*self._places.values()}

        def look() -> dict[Path, Stamp]:
            found = self._look(named, self._began)
            found = {path: stamp for path, stamp in found.items() if stamp != self._at_start.get(path)}
            found |= {path: stamp_of(path) for path in self.written if path.is_file()}
            in_use = _open_files() if found else ()
            return {path: stamp for path, stamp in found.items() if os.path.realpath(path) not in in_use}

        with suppress(TimeoutError):  # a text that is no path may lead into a folder that hangs
            found = within(PROBE_SECONDS, look)
            labels = {place: label for label, place in self._places.items()}
            self.written = {path: self._describe(path, found[path], named, labels) for path in sorted(found)}

    def place_of(self, file: Written, first_place: Path) -> Path | None:
        """Returns where this run's variables lead for a file of a checkpoint, unless an unrelated file is there."""
        place, rest = self._places.get(file.label), Path(file.rest)
        if not place or place == place.parent or rest.anchor or any(part[0] == "." for part in rest.parts):
            return None
        path = place / rest
        is_its_like = path in self.written or (path in self._at_start and path.suffix == first_place.suffix)
        return path if path == first_place or is_its_like or not path.exists() else None

    def _add_pieces(self, texts: Iterable[str]) -> None:
        self._pieces.update(piece for text in texts for piece in re.split(r"[/\\]|\{.*?\}|%[\d.]*[a-z]", text))

    def _is_spelled(self, name: str) -> bool:
        """Whether a name is made of numbers and of the loop's texts, as `f"fold_{fold}.pt"` is."""
        ends = {0}
        for end in range(1, len(name) + 1):
            if any(name[start:end] in self._pieces for start in ends):
                ends.add(end)
        return len(name) in ends

    def _describe(self, path: Path, stamp: Stamp, named: Collection[Path], labels: Mapping[Path, str]) -> Written:
        if known := self.written.get(path):
            return known._replace(stamp=stamp)
        label = next((labels[place] for place in (path, *path.parents[:-1]) if place in labels), "")
        rest = path.relative_to(self._places[label]).as_posix() if label else ""
        has_fixed_name = path in named or path.name in self._names
        is_at_risk = has_fixed_name and (path in self._at_start or self.is_temporary(path))
        return Written(label, rest, stamp, has_fixed_name or self._is_spelled(path.name), has_fixed_name, is_at_risk)

    def is_temporary(self, path: Path) -> bool:
        is_ours = any(map(path.is_relative_to, self._shared))
        return path.is_relative_to(tempfile.gettempdir()) and ".." not in path.parts and not is_ours

    def _look(self, places: Iterable[Path], since: float) -> dict[Path, Stamp]:
        """Lists the files that have been written since a time. Others may write in a folder too, unless it is new."""
        found: dict[Path, Stamp] = {}
        for place in set(places):
            files = [place]
            if os.path.isdir(place):
                files = [place / name for name in self._names] + self._files_in(place)
            for file in files:
                with suppress(OSError):
                    if os.path.isfile(file) and (stamp := stamp_of(file))[1] >= since * 1e9:
                        found[file] = stamp
        return {path: stamp for path, stamp in found.items() if not path.is_relative_to(self._scratch)}

    def _files_in(self, folder: Path) -> list[Path]:
        if folder in self._data:
            return []
        self._data.add(folder)  # until it has been listed, which may take too long
        is_shared = any(each.is_relative_to(folder) for each in (Path(tempfile.gettempdir()), *self._shared))
        is_its_own = not is_shared and os.path.getmtime(folder) >= self._process_began - _COARSENESS
        found = [folder]
        for each in found if is_its_own else [folder]:
            with suppress(OSError), os.scandir(each) as entries:
                names = [entry.name for entry in islice(entries, _LARGEST_FOLDER)]
                found += [each / name for name in names if not name.startswith((".", "__pycache__"))]
            if len(found) > _LARGEST_FOLDER:
                return []
        self._data.discard(folder)
        return [path for path in found if is_its_own or self._is_spelled(path.name)]


def _open_files() -> set[str]:
    """Names the files that this process is still writing in the middle of, such as a database or a mapped array."""
    return {each.path for each in psutil.Process().open_files() if getattr(each, "mode", "") not in ("r", "a")}


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
