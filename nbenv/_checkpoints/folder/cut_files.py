"""Tells from a file's first and last bytes that it is not whole."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_BYTES = 22
_LONGEST_ZIP_COMMENT = 0xFFFF
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_HDF5_START = b"\x89HDF\r\n\x1a\n"
# For each version of HDF5's superblock: where it gives the width of an address, and where its addresses begin.
_HDF5_LAYOUTS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
_HDF5_HEAD_BYTES = 64


class Flaw(Exception):
    """A reason why a checkpoint cannot be used. Its message is a clause."""


def read_json(file: Path) -> dict[str, Any]:
    """Reads a JSON object. Raises Flaw if the file holds anything else."""
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Flaw(f"{file.name} is damaged")
    return fields


def is_cut_short(file: Path) -> bool:
    """Whether a file of weights ends too early. A format that does not say where it ends passes."""
    check = {".safetensors": _safetensors_is_short, ".h5": _hdf5_is_short}.get(file.suffix, _zip_is_short)
    with file.open("rb") as reader:
        return check(reader, os.fstat(reader.fileno()).st_size)


def _safetensors_is_short(reader: BinaryIO, size: int) -> bool:
    start = reader.read(9)
    header_size = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or header_size > _LONGEST_SAFETENSORS_HEADER:
        return size < 9
    reader.seek(8)
    try:
        tensors = json.loads(reader.read(header_size))
        ends = [entry["data_offsets"][1] for name, entry in tensors.items() if name != "__metadata__"]
        return size < 8 + header_size + int(max(ends, default=0))
    except (LookupError, TypeError, ValueError):
        return size < 8 + header_size


def _hdf5_is_short(reader: BinaryIO, size: int) -> bool:
    head = reader.read(_HDF5_HEAD_BYTES)
    if not _HDF5_START.startswith(head[:8]):
        return False
    if size < _HDF5_HEAD_BYTES:
        return True
    if head[8] not in _HDF5_LAYOUTS:
        return False
    width_at, addresses_at = _HDF5_LAYOUTS[head[8]]
    width = head[width_at]
    end_at = addresses_at + 2 * width  # the third address is that of the file's end
    return size < int.from_bytes(head[end_at : end_at + width], "little")


def _zip_is_short(reader: BinaryIO, size: int) -> bool:
    if not _ZIP_START.startswith(reader.read(4)):
        return False
    reader.seek(max(0, size - _ZIP_END_BYTES - _LONGEST_ZIP_COMMENT))
    tail = reader.read()
    end = tail.rfind(_ZIP_END)
    comment_size = int.from_bytes(tail[end + _ZIP_END_BYTES - 2 : end + _ZIP_END_BYTES], "little")
    return end < 0 or end + _ZIP_END_BYTES + comment_size > len(tail)
