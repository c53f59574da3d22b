"""Writes a small value as JSON data, in the files that a state would have for it."""

from __future__ import annotations

import base64
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbenv._checkpoints.state.snapshot import Snapshot
from nbenv._checkpoints.state.state import State

Packed = dict[str, str]  # each file's content, by its name


def pack(value: object) -> Packed:
    """Turns a value into JSON data. Raises TypeError for a value that a state cannot hold."""
    return pack_snapshot(State({"value": [value]}).snapshot())


def unpack(packed: Packed) -> Any:
    unpack_into({"value": (box := list[Any]())}, packed)
    return box[0]


def pack_snapshot(snapshot: Snapshot) -> Packed:
    with tempfile.TemporaryDirectory() as folder:
        return {file.name: base64.b64encode(file.read_bytes()).decode() for file in snapshot.write(Path(folder))}


def unpack_into(objects: Mapping[str, Any], packed: Packed) -> None:
    state = State(objects)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in packed.items():
            Path(folder, Path(name).name).write_bytes(base64.b64decode(content))
        state.put_back(state.read(Path(folder)) or {}, undoing=True)
