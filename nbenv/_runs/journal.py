"""The journal's files. Each run has one, `<UTC date>-<time>-<random>.jsonl`, in which each line is `[kind, entry]`.

    run        the first line: the `format`, who is running where, and on what
    start      a cell has started
    reading    load and memory, while a cell runs
    cell       a cell has ended, with its figures
    save       a checkpoint was saved
    packages   every installed version, and what has been imported; the last such line counts
    end        how the run ended, written by the run itself or by the one that found it dead

A reader passes over a line that it cannot read, and a kind or a key that it does not know.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 1
FOLDER = Path(".nbenv", "runs")  # in the project
KEPT_RUNS = 100
MAX_BYTES = 1 << 20
_SUFFIX = ".jsonl"
_EDGE_BYTES = 4096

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


def read(path: Path, *, edges_only: bool = False) -> list[Line]:
    """Reads a journal's lines.

    Empty if it is no journal that this version can read. `edges_only` leaves out the middle of a long one.
    """
    try:
        with path.open("rb") as file:
            data = file.readline(_EDGE_BYTES)
            if edges_only and (size := os.fstat(file.fileno()).st_size) > 2 * _EDGE_BYTES:
                file.seek(size - _EDGE_BYTES)
            data += file.read(2 * MAX_BYTES)
    except OSError:
        return []
    lines = [line for text in data.splitlines() if (line := _parse(text))]
    return lines if lines and lines[0][0] == "run" and lines[0][1].get("format") == FORMAT else []


def encode(kind: str, entry: dict[str, Any]) -> bytes:
    return json.dumps([kind, entry], separators=(",", ":")).encode() + b"\n"


def append_to_another(path: Path, kind: str, entry: dict[str, Any]) -> None:
    with suppress(OSError), path.open("ab") as file:
        file.write(b"\n" + encode(kind, entry))  # its last line may be torn


class Writer:
    """Appends to a journal. What it has written survives SIGKILL. A line that cannot be written is left out.

    It keeps no file open, which would stop the disk from being unmounted and, on Windows, the project from being moved.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self._is_torn = False
        path.touch()

    def append(self, data: bytes) -> None:
        data = b"\n" + data if self._is_torn else data
        self._is_torn = True
        with suppress(OSError), open(self.path, "r+b", buffering=0) as file:  # one that was deleted stays so
            file.seek(0, os.SEEK_END)
            self._is_torn = file.write(data) != len(data)
            self.size += len(data)

    def replace(self, data: bytes) -> None:
        new = self.path.with_name(f".{self.path.name}.new")
        try:
            new.write_bytes(data)
            os.replace(new, self.path)
        except OSError:
            with suppress(OSError):
                new.unlink()
        self.size = len(data)  # after a failure too, which is then not tried again for every line


def _parse(text: bytes) -> Line | None:
    with suppress(ValueError, TypeError, RecursionError):
        kind, entry = json.loads(text)
        if isinstance(kind, str) and isinstance(entry, dict):
            return kind, entry
    return None
