"""Finds the files that a loop writes at the paths that its code names, such as `best.pt`.

They are found by their times, since torch and safetensors write without Python's `open()`.
"""

import os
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


class Written(NamedTuple):
    """A file that the loop has written."""

    label: str  # of the variable or the text that leads to it. In the next run a variable may hold another path
    rest: str  # the way from there
    stamp: Stamp
    has_fixed_name: bool  # so another loop may write it too
    is_at_risk: bool  # it is temporary, or the cells above have written it too


class NamedFiles:
    """Knows the paths of one run, and which files have been written there."""

    def __init__(self, paths: Paths, checkpoints: Path) -> None:
        self._places = {f"env.paths.{name}": getattr(paths, name) for name in ("data", "model", "logs")}
        self._places["the working folder"] = Path.cwd()
        self._shared, self._scratch = [*self._places.values(), checkpoints], paths.scratch  # others write there too
        self._names: list[str] = []  # of files, as the code spells them out
        self._at_start: dict[Path, Stamp] = {}  # the files that this process had made before the loop
        self._data: set[Path] = set()
        self._began, self._process_began = time.time() - _COARSENESS, process_start()
        self.written: dict[Path, Written] = {}

    def begin(self, texts: Mapping[str, str]) -> None:
        """Takes the texts that the loop can reach, by their labels. Any of them may be a path."""
        names = dict.fromkeys(os.path.basename(text) for text in texts.values())
        self._names = [name for name in names if os.path.splitext(name)[1][1:2].isalpha()][:_MOST_NAMES]
        self._places |= {label: Path(os.path.abspath(text)) for label, text in texts.items()}
        with suppress(TimeoutError):
            self._at_start = within(PROBE_SECONDS, lambda: self._look(self._places.values(), self._process_began))

    def look_again(self, texts: Iterable[str]) -> None:
        """Brings `written` up to date. `texts` are those that the loop's variables hold now."""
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

    def place_of(self, file: Written) -> Path | None:
        """Returns where this run's variables lead for a file of a checkpoint."""
        place = self._places.get(file.label)
        return place / file.rest if place and ".." not in file.rest and not os.path.isabs(file.rest) else None

    def _describe(self, path: Path, stamp: Stamp, named: Collection[Path], labels: Mapping[Path, str]) -> Written:
        if known := self.written.get(path):
            return known._replace(stamp=stamp)
        label = next((labels[place] for place in (path, *path.parents[:-1]) if place in labels), "")
        rest = path.relative_to(self._places[label]).as_posix() if label else ""
        has_fixed_name = path in named or path.name in self._names
        is_at_risk = has_fixed_name and (path in self._at_start or self.is_temporary(path))
        return Written(label, rest, stamp, has_fixed_name, is_at_risk)

    def is_temporary(self, path: Path) -> bool:
        is_ours = any(map(path.is_relative_to, self._shared))
        return path.is_relative_to(tempfile.gettempdir()) and ".." not in path.parts and not is_ours

    def _look(self, places: Iterable[Path], since: float) -> dict[Path, Stamp]:
        """Lists the files that have been written since a time. It looks all through a folder only if that is new."""
        found: dict[Path, Stamp] = {}
        for place in set(places):
            files = [place]
            if os.path.isdir(place):
                files = [place / name for name in self._names] + self._all_in(place)
            for file in files:
                with suppress(OSError):
                    if os.path.isfile(file) and (stamp := stamp_of(file))[1] >= since * 1e9:
                        found[file] = stamp
        return {path: stamp for path, stamp in found.items() if not path.is_relative_to(self._scratch)}

    def _all_in(self, folder: Path) -> list[Path]:
        shared = (Path(tempfile.gettempdir()), *self._shared)
        if folder in self._data or any(each.is_relative_to(folder) for each in shared):
            return []
        waiting = [folder] if os.path.getmtime(folder) >= self._process_began - _COARSENESS else []
        for each in waiting:
            with suppress(OSError), os.scandir(each) as entries:
                waiting += [Path(entry.path) for entry in islice(entries, _LARGEST_FOLDER) if entry.name[0] != "."]
            if len(waiting) > _LARGEST_FOLDER:
                self._data.add(folder)
                return []
        return waiting


def _open_files() -> set[str]:
    """Names the files that this process is still writing in the middle of, such as a database or a mapped array."""
    return {each.path for each in psutil.Process().open_files() if getattr(each, "mode", "") not in ("r", "a")}


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
