"""The journal's files. Each run has one, `<UTC date>-<time>-<random>.jsonl`, in which each line is `[kind, entry]`.

    run        the first line: the `format`, who is running where, and on what
    start      a cell has started
    reading    load and memory, while a cell or a script runs
    cell       a cell has ended, with its figures
    save       a checkpoint was saved
    error      a long cell, a script or an unattended block has failed, or a later block has not
    flush      a flush of Drive has `begun`, is `done` or has `failed`, and whether it is to `release` the runtime
    packages   every installed version, and what has been imported; the last such line counts
    end        how the run ended, written by the run itself or by the one that found it dead

A reader passes over a line that it cannot read, and a kind or a key that it does not know. It passes over the whole
run if a key that it knows has the wrong type.
"""

import errno
import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, cast

FORMAT = 1
FOLDER = Path(".nbenv", "runs")  # in the project
KEPT_RUNS = 100
MAX_BYTES = 1 << 20
_SUFFIX = ".jsonl"
_EDGE_BYTES = 4096
_MOST_LINES, _MOST_DAMAGED_LINES = 60_000, 200  # a file with more is no journal
_ID_TIME = "%Y%m%d-%H%M%S"
# What a mount of an object store, such as a Databricks volume, answers to a write at the end of a file.
_CANNOT_APPEND = (errno.ESPIPE, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EPERM)
_SECONDS_BETWEEN_REWRITES = 30.0

Line = tuple[str, dict[str, Any]]


def find_runs(folders: Iterable[Path]) -> dict[str, Path]:
    """Finds the journals, by id and oldest first. Of two files of one run, the one in the later folder counts."""
    found = {}
    for folder in folders:
        with suppress(OSError):
            found.update({name: folder for name in os.listdir(folder) if name.endswith(_SUFFIX) and name[0].isdigit()})
    return {name.removesuffix(_SUFFIX): found[name] / name for name in sorted(found)}


def path_of(folder: Path, run_id: str) -> Path:
    return folder / f"{run_id}{_SUFFIX}"


def new_id(now: float, earlier_ids: Iterable[str]) -> str:
    """Makes the id of a run that starts now. It sorts after the earlier ones, even if their clock was ahead."""
    run_id = f"{time.strftime(_ID_TIME, time.gmtime(now))}-{int(now % 1 * 1000):03}{os.urandom(2).hex()}"
    for later in sorted((other for other in earlier_ids if other >= run_id), reverse=True):
        with suppress(ValueError, OverflowError):  # some other file
            second = datetime.strptime(later[:15], _ID_TIME) + timedelta(seconds=1)
            return second.strftime(_ID_TIME) + run_id[15:]
    return run_id


def read(path: Path, *, edges_only: bool = False) -> list[Line]:
    """Reads a journal's lines.

    Empty if it is no journal that this version can read. `edges_only` leaves out the middle of a long one.
    """
    try:
        with path.open("rb") as file:
            header = _parse_header(file.readline(_EDGE_BYTES))
            if header is None:
                return []
            if edges_only and (size := os.fstat(file.fileno()).st_size) > 2 * _EDGE_BYTES:
                file.seek(size - _EDGE_BYTES)
            data = file.read(2 * MAX_BYTES)
    except OSError:
        return []
    if data.count(b"\n") > _MOST_LINES:
        return []
    lines, damaged = [("run", header)], 0
    for text in filter(None, data.splitlines()):
        if line := _parse(text):
            lines.append(line)
        elif (damaged := damaged + 1) > _MOST_DAMAGED_LINES:
            return []
    return lines if all(_has_right_types(*line) for line in lines) else []


def read_header(path: Path) -> dict[str, Any] | None:
    """Reads the entry of a journal's first line alone, and checks no types. None if it is not of this format."""
    with suppress(OSError), path.open("rb") as file:
        return _parse_header(file.readline(_EDGE_BYTES))
    return None


def encode(kind: str, entry: dict[str, Any]) -> bytes:
    return json.dumps([kind, entry], separators=(",", ":")).encode() + b"\n"


def append_to_another(path: Path, kind: str, entry: dict[str, Any]) -> None:
    Writer(path).append(b"\n" + encode(kind, entry))  # its last line may be damaged


class Writer:
    """Appends to a journal. What it has written survives SIGKILL. A line that cannot be written is left out.

    It keeps no file open, which would stop the disk from being unmounted and, on Windows, the project from being moved.
    Where a file cannot be appended to, it writes the whole file anew.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._is_damaged = False
        self._content: bytes | None = None  # the file's content, once an append has been refused
        self._rewritten = 0.0

    def append(self, data: bytes, *, can_wait: bool = False) -> None:
        """Adds a line. Where that takes a rewrite, one that `can_wait` may be kept for a later one."""
        with suppress(OSError):
            if self._content is None and not self._try_to_append(data):
                self._content = self.path.read_bytes()
            if self._content is not None:
                self._content += data
                is_due = not can_wait or time.monotonic() - self._rewritten > _SECONDS_BETWEEN_REWRITES
                if is_due and self.path.exists():
                    self.replace(self._content)

    def replace(self, data: bytes) -> None:
        new = self.path.with_name(f".{self.path.name}.new")
        try:
            new.write_bytes(data)
            os.replace(new, self.path)
        except OSError:
            with suppress(OSError):
                new.unlink()
        self.size = len(data)  # after a failure too, which is then not tried again for every line
        if self._content is not None:
            self._content, self._rewritten = data, time.monotonic()

    def _try_to_append(self, data: bytes) -> bool:
        """Appends to the file. Returns False if this file system cannot append. Raises any other OSError."""
        data = b"\n" + data if self._is_damaged else data
        self._is_damaged = True
        try:
            with open(self.path, "r+b", buffering=0) as file:  # one that was deleted stays so
                file.seek(0, os.SEEK_END)
                self._is_damaged = file.write(data) != len(data)
        except OSError as error:
            if error.errno in _CANNOT_APPEND:
                return False
            raise
        self.size += len(data)
        return True


def _parse_header(text: bytes) -> dict[str, Any] | None:
    line = _parse(text)
    return line[1] if line and line[0] == "run" and line[1].get("format") == FORMAT else None


def _parse(text: bytes) -> Line | None:
    with suppress(ValueError, TypeError, RecursionError):
        kind, entry = json.loads(text)
        if isinstance(kind, str) and isinstance(entry, dict):
            return kind, entry
    return None


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and abs(cast(float, value)) < 1e18  # which NaN is not


def _is_time(value: object) -> bool:
    return _is_number(value) and 0 <= cast(float, value) < 3e10  # the clock's functions take no more


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_texts(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_versions(value: object) -> bool:
    return isinstance(value, dict) and all(version is None or _is_text(version) for version in value.values())


# A key has one type, whatever the kind of its line.
_KEYS: dict[Callable[[object], bool], str] = {
    _is_time: "started time heard saved_at failed_at limit_at job_ends",
    _is_number: "seconds number cell failed_cell step pid attempt kills cpu_seconds cpu_percent energy ram ram_limit "
    "ram_peak ram_change gpu_percent gpu_memory gpu_memory_limit gpu_memory_peak",
    _is_text: "how status source verdict script notebook job task machine birth init kill_counter crash_file signal "
    "folder saved_in error state last_act inode cell_id kernel code",
    _is_texts: "open imported stack",
    _is_versions: "environment versions",
}
_CHECKS = {key: check for check, keys in _KEYS.items() for key in keys.split()}
_NEVER_NULL = frozenset(
    ["started", "time", "heard", "seconds", "number", "how", "status", "open", "imported", "environment", "versions"]
)
_KINDS = frozenset(["run", "start", "reading", "cell", "save", "error", "flush", "limit", "packages", "end"])


def _has_right_types(kind: str, entry: dict[str, Any]) -> bool:
    return kind not in _KINDS or all(
        key not in _NEVER_NULL if value is None else _CHECKS[key](value)
        for key, value in entry.items()
        if key in _CHECKS
    )
