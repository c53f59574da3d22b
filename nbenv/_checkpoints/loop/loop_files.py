"""Brings back the files that a loop appends to, and those that it writes and that a rerun may not find as they were."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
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
from nbenv._checkpoints.loop.named_files import NamedFiles, Stamp, Written, stamp_of
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.resumer import NEW_RUN
from nbenv._checkpoints.variables.frames import callers, is_users, package_of
from nbenv._machine.facts import Platform
from nbenv._machine.mounts import read_mounts
from nbenv._machine.report_records import Paths
from nbenv._project.survey import judge

FOLDER = "nbenv-files"
NOTES = ".nbenv-appended.json"
_MOST_CARRIED = 1_000_000_000  # bytes
_LARGEST_APPENDED = 16 * MIB  # of a file in a kept folder that is carried too, in case the next run empties it
_MOST_ENTRIES, _LARGEST_FOLDER = 20_000, 1000  # a folder with more files than this is data
_FEW = 32, 16 * MIB  # files and bytes. So little is carried even if nothing shows that it is at risk
_WRITE_FOR_THE_USER = ("pandas", "numpy", "jsonlines")


class Files:
    """Follows the files of one run. Each goes by its place in the project or in the working folder, which may move."""

    def __init__(self, folder: CheckpointFolder, base: Path, paths: Paths, platform: Platform) -> None:
        self._folder, self._base, self._paths = folder, base, paths
        self._roots = {"logs": paths.logs, "project": paths.project, "working folder": Path(os.path.realpath("."))}
        self.step: int | None = None  # of the newest checkpoint, or 0. None until the run has begun
        self._appended: set[Path] = set()
        # A checkpoint alone may not change a file elsewhere. That gets its length back once the loop opens it.
        self._owed: dict[Path, int] = {}
        self._notes: dict[str, tuple[int, int]] = {}  # for each, a step, and its length before it was next opened
        self._contents: dict[Path, bytes] = {}  # of the small ones among those
        self._copies: dict[Path, tuple[Stamp, Path]] = {}
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self.named = NamedFiles(paths, base)
        system, working = System(), self._roots["working folder"]
        mounts = read_mounts(system)
        is_lost = [judge(path, platform, mounts, system)[0] is False for path in (working, folder.path)]
        self._mount_points = [Path(mount.point) for mount in mounts]
        self._data: set[Path] = set()  # the folders that had very many files before the loop began
        self._at_start = self._scan(is_first=True) if is_lost == [True, False] else None

    def note_opened(self, file: object) -> None:
        """Is called as any code of the loop's thread opens a file to append to."""
        frames = (each.f_globals for each in callers(sys._getframe(3)))
        opener = next(each for each in frames if package_of(each) not in ("pathlib", "codecs", "io", "os"))
        if isinstance(file, (str, bytes, os.PathLike)) and (
            is_users(opener) or package_of(opener) in _WRITE_FOR_THE_USER
        ):
            self._follow(Path(os.path.realpath(os.fsdecode(file))))

    def _follow(self, path: Path) -> None:
        if path in self._owed:
            self._cut(path, self._owed.pop(path))
        if path not in self._appended and (path.is_file() or not path.exists()):
            self._appended.add(path)
            self._note_length(path)

    def _note_length(self, path: Path) -> None:
        """Writes down how long a file is that the newest checkpoint does not know, in case no other follows."""
        if self.step is not None and not own_rank():
            self._notes[self._name(path)] = self.step, path.stat().st_size if path.exists() else 0
            with suppress(NbenvError):
                self._folder.watched(self._write_notes)

    def _write_notes(self) -> None:
        self._folder.path.mkdir(parents=True, exist_ok=True)
        (self._folder.path / NOTES).write_text(json.dumps(self._notes))

    def start_afresh(self) -> None:
        """Cuts off what a run has appended that ended before its first save."""
        self._read_notes()
        for name, (step, length) in self._notes.items():
            if not step and self._is_ours(path := self._path(name)) and path.is_file() and path.stat().st_size > length:
                self._cut(path, length)
        self._notes, self.step = {}, 0
        self.forget_notes()
        for path in self._appended:
            self._note_length(path)

    def forget_notes(self) -> None:
        with suppress(NbenvError):
            self._folder.watched(lambda: (self._folder.path / NOTES).unlink(missing_ok=True))

    def _read_notes(self) -> None:
        with suppress(ValueError, NbenvError):
            self._notes = self._folder.watched(lambda: json.loads((self._folder.path / NOTES).read_bytes()))

    def flush(self, held: Iterable[Any]) -> None:
        """Takes the files that the loop holds open to append to."""
        for file in held:
            file.flush()
            self._follow(Path(os.path.realpath(file.name)))

    def take(self, texts: Iterable[str], *, is_last: bool) -> tuple[dict[str, Any], list[Path]]:
        """Describes the files as they are now, and returns copies of those that go with the checkpoint.

        `texts` are those that the loop's variables hold.
        """
        lengths = {path: path.stat().st_size for path in sorted(self._appended) if path.is_file()} | self._owed
        written = (
            [] if self._at_start is None else [p for p, now in self._scan().items() if now != self._at_start.get(p)]
        )
        if (total := sum(path.stat().st_size for path in written)) > _MOST_CARRIED:
            largest = max(written, key=lambda path: path.stat().st_size)
            raise NbenvError(
                f"The loop has written {size(total)} in {self._roots['working folder']}, which will be lost, and that "
                f"is too much to go with each checkpoint. Write {largest.name} and the like in `env.paths.model`, "
                "which is kept, or in `env.paths.scratch` if nothing needs them later."
            )
        small = [path for path, length in lengths.items() if length <= _LARGEST_APPENDED and path not in self._owed]
        described: dict[str, Any] = {"lengths": {self._name(path): n for path, n in lengths.items()}}
        if own_rank():
            return described | {"carried": [], "named": []}, []
        self.named.look_again(texts)
        carried = list(filter(_has_no_secret, dict.fromkeys([*written, *small])))
        described["carried"] = list(map(self._name, carried))
        carried += [path for path in self._named_to_carry(is_last) if path not in carried and _has_no_secret(path)]
        numbers = {path: number for number, path in enumerate(carried)}
        described["named"] = [[self._name(path), numbers.get(path), *each] for path, each in self.named.written.items()]
        return described, list(map(self._copy, carried))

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
            path, carried = self._path(name), checkpoint / FOLDER / str(number)
            if not self._is_ours(path) or path.suffix == ".py":
                self._contents[path] = carried.read_bytes() if name in lengths else b""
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
            file, first_place = Written(*fields), self._path(name)
            path = self.named.place_of(file) or first_place
            if path == first_place and name in described["lengths"]:
                continue
            self.named.written[path] = file
            if path.is_file() and stamp_of(path) == tuple(file.stamp):
                continue
            source = first_place if number is None else checkpoint / FOLDER / str(number)
            is_allowed = self.named.place_of(file) or self._is_ours(path) or self._is_vacant(path)
            if source != path and source.is_file() and is_allowed and path.suffix != ".py":
                self._replace(path, source, may_have_grown=path == first_place)
            elif not path.is_file() or ((file.is_at_risk or has_ended) and _is_newer(path, file.stamp)):
                lost.append(path)
        return lost

    def _is_vacant(self, path: Path) -> bool:
        return self.named.is_temporary(path) and not os.path.lexists(path)

    def _replace(self, path: Path, source: Path, *, may_have_grown: bool) -> None:
        """A file that has only been added to, as a library's log is, stays as it is."""
        has_right_size = path.is_file() and (may_have_grown or path.stat().st_size == source.stat().st_size)
        if has_right_size and _begins_with(path, source):
            return
        if path.is_file() and not self.named.is_temporary(path):
            shutil.copyfile(path, self._base / f"{path.name}.replaced")
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)

    def cut_back(self, step: int, described: Mapping[str, Any], *, has_ended: bool) -> None:
        """Cuts off what was appended after a checkpoint. After a loop's end, that may be anybody's, so it stays."""
        self._read_notes()
        noted = {name: length for name, (then, length) in self._notes.items() if then >= step}
        lengths = noted if has_ended else noted | described["lengths"]
        self.step = step
        for name in {**described["lengths"], **lengths}:
            path = self._path(name)
            if name in lengths and (self._is_ours(path) or path in self._appended):
                self._cut(path, lengths[name])
            elif name in lengths:
                self._owed[path] = lengths[name]
            elif path.is_file() and (whole := self._contents.get(path)) and whole.startswith(path.read_bytes()):
                path.write_bytes(whole)  # the code before a loop that has ended has begun it anew
            elif path in self._appended:
                self._note_length(path)
            if name in lengths and self._is_ours(path):
                self._appended.add(path)

    def _cut(self, path: Path, length: int) -> None:
        found = path.stat().st_size if path.is_file() else 0
        if found < length <= len(self._contents.get(path, b"")):
            path.write_bytes(self._contents[path][:length])
        elif found < length:
            raise NbenvError(
                f"{path} had {length:,} bytes at the checkpoint, and has only {found:,}. Put it back first."
            )
        if found > length:
            with path.open("r+b") as file, (self._folder.path / f"{path.name}.cut").open("ab") as kept:
                file.seek(length)
                shutil.copyfileobj(file, kept)
                file.truncate(length)

    def _scan(self, *, is_first: bool = False) -> dict[Path, Stamp]:
        found: dict[Path, Stamp] = {}
        ours = (self._paths.project, self._paths.logs, self._paths.scratch)
        waiting = [self._roots["working folder"]]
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

    def _is_ours(self, path: Path) -> bool:
        return ".." not in path.parts and any(path.is_relative_to(root) for root in self._roots.values())

    def _name(self, path: Path) -> str:
        label, root = next(((k, root) for k, root in self._roots.items() if path.is_relative_to(root)), ("", None))
        return f"{label}:{(path.relative_to(root) if root else path).as_posix()}"

    def _path(self, name: str) -> Path:
        label, _, rest = name.partition(":")
        return self._roots[label] / rest if label else Path(rest)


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
