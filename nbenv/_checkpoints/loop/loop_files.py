"""Puts the files that a loop has written into its checkpoints, if a rerun may not find them, and brings them back."""

import os
import shutil
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.output import warn
from nbenv._base.redaction import exported_secrets
from nbenv._base.system import System
from nbenv._base.words import MIB, size
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.loop.appended_files import AppendedFiles
from nbenv._checkpoints.loop.named_files import NamedFiles, Roots, Stamp, Written, stamp_of
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.resumer import NEW_RUN
from nbenv._machine.facts import Platform
from nbenv._machine.mounts import read_mounts
from nbenv._machine.report_records import Paths
from nbenv._project.survey import judge

FOLDER = "nbenv-files"
_MOST_CARRIED = 1_000_000_000  # bytes
_LARGEST_APPENDED = 16 * MIB  # of a file in a kept folder that is carried too, in case the next run empties it
_MOST_ENTRIES, _LARGEST_FOLDER = 20_000, 1000  # a folder with more files than this is data
_CODE = (".py", ".pyc")
_FEW = 32, 16 * MIB  # files and bytes. So little is carried even if nothing shows that it is at risk


class Files:
    """The files of one run: those that it appends to, that its code names, or whose folder will be lost."""

    def __init__(self, folder: CheckpointFolder, base: Path, paths: Paths, platform: Platform) -> None:
        self._base, self._paths, self._roots = base, paths, Roots(paths)
        self.appended = AppendedFiles(folder, self._roots)
        self.iteration_began = time.time()  # the outermost loop's, whose code a resume may run again
        self._set_aside: dict[Path, Path] = {}  # copies of the files that this code might write over
        self._copies: dict[Path, tuple[Stamp, Path]] = {}
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self.named = NamedFiles(paths, base)
        system, working = System(), self._roots.working
        mounts = read_mounts(system)
        is_lost = [judge(path, platform, mounts, system)[0] is False for path in (working, folder.path)]
        self._mount_points = [Path(mount.point) for mount in mounts]
        self._data: set[Path] = set()  # the folders that had very many files before the loop began
        self._at_start = self._scan(is_first=True) if is_lost == [True, False] else None

    def take(self, texts: Collection[str], *, is_last: bool) -> tuple[dict[str, Any], list[Path]]:
        """Describes the files as they are now, and returns copies of those that go with the checkpoint.

        `texts` are those that the loop's variables hold.
        """
        lengths = self.appended.lengths()
        written = (
            [] if self._at_start is None else [p for p, now in self._scan().items() if now != self._at_start.get(p)]
        )
        if (total := sum(path.stat().st_size for path in written)) > _MOST_CARRIED:
            largest = max(written, key=lambda path: path.stat().st_size)
            raise NbenvError(
                f"The loop has written {size(total)} in {self._roots.working}, which will be lost, and that "
                f"is too much to go with each checkpoint. Write {largest.name} and the like in `env.paths.model`, "
                "which is kept, or in `env.paths.scratch` if nothing needs them later."
            )
        name_of = self._roots.name_of
        described: dict[str, Any] = {"lengths": {name_of(path): length for path, length in lengths.items()}}
        described |= {"counts": self.appended.counts if lengths else {}, "iteration began": self.iteration_began}
        if own_rank():
            return described | {"carried": [], "named": []}, []
        small = [path for path in lengths if lengths[path] <= _LARGEST_APPENDED and path in self.appended.paths]
        copies = {path: self._copy(path) for path in (*written, *small) if _has_no_secret(path)}
        described["carried"] = list(map(name_of, copies))
        self.named.look_again(texts)
        for path in self._named_to_carry(is_last):
            with suppress(OSError):  # another thread may have removed it since
                if path not in copies and _has_no_secret(path):
                    copies[path] = self._copy(path)
        numbers = {path: number for number, path in enumerate(copies)}
        described["named"] = [[name_of(path), numbers.get(path), *each] for path, each in self.named.written.items()]
        return described, list(copies.values())

    def _named_to_carry(self, is_last: bool) -> list[Path]:
        """After the last save, a later loop may write under the same name, as the next fold does."""
        files = self.named.written
        if len(files) <= _FEW[0] and sum(each.stamp[0] for each in files.values()) <= _FEW[1]:
            return list(files)
        chosen = [path for path, each in files.items() if each.is_at_risk or (is_last and each.has_fixed_name)]
        return chosen if sum(files[path].stamp[0] for path in chosen) <= _MOST_CARRIED else []

    def _copy(self, path: Path) -> Path:
        """Copies a file aside, since the loop may write it again while the checkpoint is being written."""
        self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="nbenv-files-")
        stamp, copy = self._copies.get(path, (None, Path(self._temporary.name, str(len(self._copies)))))
        if stamp != stamp_of(path) or path.stat().st_size < MIB:  # file times are coarse
            self._copies[path] = stamp_of(path), shutil.copyfile(path, copy)
        return copy

    def put_back(self, checkpoint: Path, described: Mapping[str, Any], *, has_ended: bool) -> None:
        """Brings the files back that are missing, or that the run has written since. After its end it has not."""
        lengths = described["lengths"]
        for number, name in enumerate(described["carried"]):
            path, carried = self._roots.path_of(name), checkpoint / FOLDER / str(number)
            if not self._roots.hold(path) or path.suffix in _CODE:
                self.appended.contents[path] = carried.read_bytes() if name in lengths else b""
                continue
            is_whole = path.is_file() and (path.stat().st_size >= lengths[name] if name in lengths else has_ended)
            if not is_whole:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(carried, path)
            if self._at_start is not None:
                self._at_start.pop(path, None)

    def put_back_named(self, checkpoint: Path, described: Mapping[str, Any], *, has_ended: bool) -> list[Path]:
        """Brings the files back that the loop has written where its code says. Returns those that it cannot."""
        lost = []
        for name, number, *fields in described["named"]:
            file, first_place = Written(*fields), self._roots.path_of(name)
            place = self.named.place_of(file, first_place)
            path = place or first_place
            if path == first_place and name in described["lengths"]:
                continue
            self.named.written[path] = file
            if path.is_file() and stamp_of(path) == tuple(file.stamp):
                continue
            source = self._set_aside.get(path, first_place) if number is None else checkpoint / FOLDER / str(number)
            is_ours = file.is_spelled or path in self._set_aside or path != first_place or not path.exists()
            is_allowed = (place or self._roots.hold(path) or self._is_vacant(path)) and path.suffix not in _CODE
            if source != path and source.is_file() and is_ours and is_allowed:
                self._replace(path, source, may_have_grown=path == first_place)
            elif not path.is_file() or ((file.is_at_risk or has_ended) and _is_newer(path, file.stamp)):
                lost.append(path)
        return lost

    def set_aside(self, described: Mapping[str, Any]) -> None:
        """Copies the files that the code between two loops may write with later weights on the way back."""
        for path, file in self.named.written.items():
            is_exposed = file.has_fixed_name or file.stamp[1] >= (described["iteration began"] - 2) * 1e9
            if is_exposed and path not in self._set_aside and path.is_file():
                self._set_aside[path] = self._copy(path)

    def _is_vacant(self, path: Path) -> bool:
        return self.named.is_temporary(path) and not os.path.lexists(path)

    def _replace(self, path: Path, source: Path, *, may_have_grown: bool) -> None:
        """A file that has only been added to, as a library's log is, stays as it is."""
        has_right_size = path.is_file() and (may_have_grown or path.stat().st_size == source.stat().st_size)
        if has_right_size and _begins_with(path, source):
            return
        if path.is_file() and not self.named.is_temporary(path) and path not in self._set_aside:
            shutil.copyfile(path, self._base / f"{path.name}.replaced")
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)

    def _scan(self, *, is_first: bool = False) -> dict[Path, Stamp]:
        found: dict[Path, Stamp] = {}
        ours = (self._paths.project, self._paths.logs, self._paths.scratch)
        waiting = [self._roots.working]
        for folder in waiting:
            if folder in self._data:
                continue
            with suppress(OSError):
                entries = [each for each in os.scandir(folder) if not each.name.startswith((".", "__pycache__"))]
                if is_first and (len(entries) > _LARGEST_FOLDER or len(found) > _MOST_ENTRIES):
                    self._data.add(folder)
                    continue
                for entry in entries:
                    path = Path(entry.path)
                    if entry.is_file(follow_symlinks=False):
                        found[path] = stamp_of(path)
                    elif path not in (*ours, *self._mount_points) and entry.is_dir(follow_symlinks=False):
                        waiting.append(path)
        return found


def _begins_with(path: Path, start: Path) -> bool:
    with path.open("rb") as file, start.open("rb") as other:
        return all(file.read(len(piece)) == piece for piece in iter(partial(other.read, MIB), b""))


def _is_newer(path: Path, stamp: Stamp) -> bool:
    """Drive, and some disks, round a file's time."""
    return path.stat().st_size != stamp[0] or path.stat().st_mtime_ns > stamp[1] + 2e9


def warn_of_lost(files: list[Path]) -> None:
    others = f" So are {len(files) - 1:,} more." if len(files) > 1 else ""
    warn(
        f"{files[0]}, which this loop wrote, is gone or was written again.{others} The checkpoint has no copy, and "
        f"the loop will not repeat what it has done. {NEW_RUN}"
    )


def _has_no_secret(path: Path) -> bool:
    secrets = exported_secrets().values()
    if not secrets or path.stat().st_size > _LARGEST_APPENDED:
        return True
    content = path.read_bytes()
    return not any(secret.encode() in content for secret in secrets)
