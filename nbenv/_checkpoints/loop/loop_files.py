"""Puts the files that a loop has written into its checkpoints, if a rerun may not find them, and brings them back."""

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.output import warn
from nbenv._base.redaction import exported_secrets
from nbenv._base.system import System
from nbenv._base.words import MIB, size
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.folder.manifest import checksum_of
from nbenv._checkpoints.loop.appended_files import AppendedFiles
from nbenv._checkpoints.loop.file_names import FileNames
from nbenv._checkpoints.loop.read_files import ReadFiles
from nbenv._checkpoints.loop.written_files import WRITES_WEIGHTS, Stamp, Written, WrittenFiles, stamp_of
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.resumer import NEW_RUN
from nbenv._checkpoints.variables.frames import is_users, users_frame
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
    """The files of one run: those that it reads, that it appends to, that it writes, or whose folder will be lost."""

    def __init__(
        self, folder: CheckpointFolder, base: Path, related: Collection[Path], paths: Paths, platform: Platform
    ) -> None:
        self._base, self._paths, self.names = base, paths, FileNames(paths, folder, base, related)
        self.appended = AppendedFiles(folder, self.names)
        self.read = ReadFiles(self.names)
        self.iteration_began = time.time()  # the outermost loop's, whose code a resume may run again
        self._set_aside: dict[Path, Path] = {}  # copies of the files that this code might write over
        self._copies: dict[Path, tuple[Stamp, Path]] = {}
        self._databases: dict[Path, Stamp | None] = {}  # as they were when the user's code first opened them
        self._temporary: str | None = None
        self.written = WrittenFiles(self.names, paths.scratch)
        system, working = System(), self.names.working
        mounts = read_mounts(system)
        is_lost = [judge(path, platform, mounts, system)[0] is False for path in (working, folder.path)]
        self._mount_points = [Path(mount.point) for mount in mounts]
        self._data: set[Path] = set()  # the folders that had very many files before the loop began
        self._at_start = self._scan(is_first=True) if is_lost == [True, False] else None

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Takes one of Python's audit events, which the loop's own work has raised."""
        flags = arguments[2] if event == "open" and isinstance(arguments[2], int) else 0
        with suppress(OSError):  # which would make the user's own call fail
            if event == "os.rename":
                self.written.note_renamed(*arguments[:2])
            elif event == "sqlite3.connect":
                self._note_a_database(arguments[0])
            elif event == WRITES_WEIGHTS:
                self.written.note_opened(arguments[0], os.O_WRONLY, is_weights=True)
            elif flags & os.O_APPEND:
                self.appended.note_opened(arguments[0])
            else:
                self.written.note_opened(arguments[0], flags)
                if not flags & (os.O_WRONLY | os.O_RDWR):
                    self.read.note_opened(arguments[0])

    def _note_a_database(self, file: Any) -> None:
        """A library's own database, such as a logger's, is an output, and is left alone."""
        if isinstance(file, (str, bytes, os.PathLike)) and is_users(users_frame().f_globals):
            path = Path(os.path.abspath(os.fsdecode(file)))
            self._databases.setdefault(path, stamp_of(path) if path.is_file() else None)

    def require_no_changed_database(self, ignored: Collection[str]) -> None:
        """Refuses one that no variable holds open. The iterations that a resume repeats would change it twice."""
        for path, stamp in self._databases.items():
            if path.name not in ignored and path.is_file() and stamp_of(path) != stamp:
                raise NbenvError(
                    f"The loop writes to the database {path.name}, and a resume could not take that back. Collect the "
                    "results in a list, and write them after the loop. If writing a row twice does no harm, give "
                    f'loop() `ignore=["{path.name}"]`.'
                )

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
                f"The loop has written {size(total)} in {self.names.working}, which will be lost, and that "
                f"is too much to go with each checkpoint. Write {largest.name} and the like in `env.paths.model`, "
                "which is kept, or in `env.paths.scratch` if nothing needs them later."
            )
        name_of = self.names.name_of
        described: dict[str, Any] = {"lengths": {name_of(path): length for path, length in lengths.items()}}
        described |= {
            "counts": self.appended.counts if lengths or self.written.files else {},
            "iteration began": self.iteration_began,
        }
        if own_rank():
            return described | {"carried": [], "written": []}, []
        small = [path for path in lengths if lengths[path] <= _LARGEST_APPENDED and path in self.appended.paths]
        copies = {path: self._copy(path) for path in (*written, *small) if has_no_secret(path)}
        described["carried"] = list(map(name_of, copies))
        files = self.written.as_they_are(texts)
        for path in self._worth_carrying(files, texts, is_last=is_last):
            with suppress(OSError):  # another thread may have removed it since
                if path not in copies and has_no_secret(path):
                    copies[path] = self._copy(path)
        numbers = {path: number for number, path in enumerate(copies)}
        files |= {path: Written(self.written.parts_of(path), False, True, False) for path in lengths}
        described["written"] = [[name_of(path), numbers.get(path), *each] for path, each in files.items()]
        return described, list(copies.values())

    def _worth_carrying(self, files: Mapping[Path, Written], texts: Collection[str], *, is_last: bool) -> list[Path]:
        """After the last save, a later loop may write under the same name, as the next fold does."""
        if len(files) <= _FEW[0] and sum(each.stamp[0] for each in files.values()) <= _FEW[1]:
            return list(files)
        spelled = {os.path.basename(text) for text in (*texts, *self.written.texts.values())}
        fixed = [path for path in files if path.name in spelled or _has_no_number(path)]
        chosen = [path for path in fixed if is_last or files[path].is_written_above or self._is_temporary(path)]
        is_little = len(chosen) <= _FEW[0] and sum(files[path].stamp[0] for path in chosen) <= _MOST_CARRIED
        return chosen if is_little else []

    def _copy(self, path: Path) -> Path:
        """Copies a file aside, since the loop may write it again while the checkpoint is being written."""
        if not self._temporary:  # it has to outlast the loop if a failed save is tried again
            self._temporary = tempfile.mkdtemp(prefix="nbenv-files-")
            weakref.finalize(self, shutil.rmtree, self._temporary, ignore_errors=True)
        stamp, copy = self._copies.get(path, (None, Path(self._temporary, str(len(self._copies)))))
        if stamp != stamp_of(path) or path.stat().st_size < MIB:  # file times are coarse
            self._copies[path] = stamp_of(path), shutil.copyfile(path, copy)
        return copy

    def put_back(self, checkpoint: Path, described: Mapping[str, Any], *, has_ended: bool) -> None:
        """Brings the files back that are missing, or that the run has written since. After its end it has not."""
        lengths = described["lengths"]
        for number, name in enumerate(described["carried"]):
            path, carried = self.names.path_of(name), checkpoint / FOLDER / str(number)
            if not self.names.hold(path) or path.suffix in _CODE:
                self.appended.contents[path] = carried.read_bytes() if name in lengths else b""
                continue
            is_whole = path.is_file() and (path.stat().st_size >= lengths[name] if name in lengths else has_ended)
            if not is_whole:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(carried, path)
            if self._at_start is not None:
                self._at_start.pop(path, None)

    def put_back_written(
        self, checkpoint: Path, described: Mapping[str, Any], restored: Collection[str], *, has_ended: bool
    ) -> list[Path]:
        """Brings back the files that the loop has written. Returns those that are not as it left them."""
        lost = []
        goes_back = not has_ended and not self.appended.skips_what_is_written(described["counts"], restored)
        for name, number, *fields in described["written"]:
            file, first_place = Written(*fields), self.names.path_of(name)
            path = self.written.place_of(file, first_place)
            if name not in described["lengths"]:
                self.written.files[path] = file._replace(parts=self.written.parts_of(path))
            elif path == first_place:
                continue
            source = self._set_aside.get(path, first_place) if number is None else checkpoint / FOLDER / str(number)
            has_source = source != path and source.is_file()
            if path.is_file() and (stamp_of(path) == tuple(file.stamp) or (has_source and _are_alike(path, source))):
                continue
            # What the loop adds to by writing it anew goes back, as a file that it appends to is cut back.
            is_ahead = goes_back and file.is_updated and not self.names.is_shared(path)
            if has_source and self._may_write(path, file, is_ahead=is_ahead):
                self._replace(path, source, is_weights=file.is_weights)
            elif not path.exists() or (not file.is_updated and self._is_spoiled(path, file)):
                lost.append(path)
        return lost

    def _is_spoiled(self, path: Path, file: Written) -> bool:
        """Whether the cells above or another loop have written over it. Anybody else's change is their own."""
        is_above = file.is_written_above and self.written.is_made_above(path)
        return is_above or self.names.is_another_loops(path)

    def _may_write(self, path: Path, file: Written, *, is_ahead: bool) -> bool:
        """A checkpoint alone may not change a file that neither lies in our folders nor is named by the loop."""
        is_allowed = self.names.hold(path) or self.written.is_named(path)
        if path.suffix in _CODE or path.is_symlink() or ".." in path.parts:
            return False
        if not path.exists():
            return is_allowed or self._is_temporary(path)
        # In a folder that is named for the time, the cells above may have begun a log anew.
        is_new_log = tuple(file.stamp) == (0, 0) and self.written.is_made_above(path)
        if path in self._set_aside or (is_allowed and (is_new_log or is_ahead)):
            return True
        has_grown = path.stat().st_size > file.stamp[0] and self.names.is_another_loops(path)
        if file.is_updated or (has_grown and not file.is_weights):  # it may hold other runs' results
            return False
        return is_allowed and self._is_spoiled(path, file)

    def set_aside(self, described: Mapping[str, Any]) -> None:
        """Copies the files that the code between two loops may write with later weights on the way back."""
        for path, file in list(self.written.files.items()):
            is_fixed = file.is_weights and _has_no_number(path)
            is_exposed = is_fixed or file.stamp[1] >= (described["iteration began"] - 2) * 1e9
            if is_exposed and path not in self._set_aside and path.is_file():
                self._set_aside[path] = self._copy(path)

    def _is_temporary(self, path: Path) -> bool:
        return path.is_relative_to(os.path.realpath(tempfile.gettempdir())) and not self.names.hold(path)

    def _replace(self, path: Path, source: Path, *, is_weights: bool) -> None:
        """Keeps the file that is there, unless this process has made it, and so the cells can make it again."""
        if path.is_file() and path not in self._set_aside and not self.written.is_made_above(path):
            kept = self._base / f"{path.name}.replaced-{checksum_of(path)}"
            if not kept.exists():
                shutil.copyfile(path, kept)
                say(f"{path} is again as this loop wrote it. The file that was there is now {kept}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_weights:  # tensors that were loaded from it may still be mapped to it
            path.unlink(missing_ok=True)
        shutil.copyfile(source, path)
        self.names.note_writing(path)

    def _scan(self, *, is_first: bool = False) -> dict[Path, Stamp]:
        found: dict[Path, Stamp] = {}
        ours = (self._paths.project, self._paths.logs, self._paths.scratch)
        waiting = [self.names.working]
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


def _has_no_number(path: Path) -> bool:
    return not any(map(str.isdigit, path.name))


def _are_alike(path: Path, other: Path) -> bool:
    return path.stat().st_size == other.stat().st_size and checksum_of(path) == checksum_of(other)


def warn_of_lost(files: list[Path]) -> None:
    others = f" So are {len(files) - 1:,} more." if len(files) > 1 else ""
    warn(
        f"{files[0]}, which this loop wrote, is gone or was written again.{others} nbenv cannot put that back, and "
        f"the loop will not repeat what it has done. {NEW_RUN}"
    )


def has_no_secret(path: Path) -> bool:
    secrets = exported_secrets().values()
    if not secrets or path.stat().st_size > _LARGEST_APPENDED:
        return True
    content = path.read_bytes()
    return not any(secret.encode() in content for secret in secrets)
