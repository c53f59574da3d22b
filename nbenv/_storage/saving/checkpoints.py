"""Checkpoints on disk: their manifest, and whether one is whole. docs/checkpoints.md describes the format.

An OSError other than a missing file passes through: a disk that cannot be read says nothing of the checkpoint.
"""

from __future__ import annotations

import json
import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._core.facts import WEIGHTS_SUFFIXES, Saved
from nbenv._core.frozen import Frozen
from nbenv._storage.saving.refusals import plain_content

MANIFEST = "nbenv-manifest.json"
FORMAT = 1
_NAME = re.compile(r"checkpoint-([0-9]+)")
_TRAINER_STATE = "trainer_state.json"
_TRAINER_MARKER = "checkpoint-is-incomplete.txt"
# Only a checkpoint of ours or of Trainer's has one of these.
_TRACES = ("nbenv-", "training_args.bin", "optimizer.pt", "rng_state", _TRAINER_MARKER)
_UNKNOWN = f"it has neither {MANIFEST} nor Trainer's {_TRAINER_STATE}"
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_BYTES = 22
_LONGEST_ZIP_COMMENT = 0xFFFF
_LONGEST_SAFETENSORS_HEADER = 100_000_000


class Checkpoint(Frozen):
    """One whole checkpoint. It is also the path of its folder, wherever a path is taken.

    >>> checkpoint = env.checkpoints({"losses": [0.5]}).save(1, metric=0.5)
    >>> checkpoint.step, checkpoint.metric, checkpoint.path.name
    (1, 0.5, 'checkpoint-1')
    """

    path: Path
    step: int
    metric: float | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


class Manifest(NamedTuple):
    metric: float | None
    best: str | None  # "min" or "max", as the run that saved it was told
    files: dict[str, int]


class _Flaw(Exception):
    """A reason why a checkpoint cannot be used. Its message is a clause."""


def name_of(step: int) -> str:
    return f"checkpoint-{step}"


def newest_first(folder: Path, names: Iterable[str] | None = None) -> list[tuple[int, Path]]:
    """The step and the path of all that is named like a checkpoint."""
    try:
        matches = map(_NAME.fullmatch, os.listdir(folder) if names is None else names)
    except FileNotFoundError:
        return []
    return sorted(((int(match[1]), folder / match[0]) for match in matches if match), reverse=True)


def write_manifest(folder: Path, step: int, metric: float | None, best: str | None) -> Path:
    sizes = {
        path.relative_to(folder).as_posix(): status.st_size
        for path, status in plain_content(folder)
        if stat.S_ISREG(status.st_mode) and path != folder / MANIFEST
    }
    manifest = {
        "format": FORMAT,
        "step": step,
        "metric": metric if metric is None or math.isfinite(metric) else str(metric),  # JSON has no NaN
        "best": best,
        "saved": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "files": sizes,
    }
    (folder / MANIFEST).unlink(missing_ok=True)  # the block may have copied or linked an older checkpoint's
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    return folder / MANIFEST


def read_manifest(folder: Path) -> Manifest | None:
    """Reads a checkpoint's manifest. Returns None unless it is ours, in a format that this release knows."""
    try:
        return _read_manifest(folder)
    except (_Flaw, FileNotFoundError, NotADirectoryError):
        return None


def examine(step: int, folder: Path) -> Saved:
    try:
        names = os.listdir(folder)
        if MANIFEST in names:
            return Saved(folder, step, _examine_ours(folder))
        if _TRAINER_STATE in names:
            return Saved(folder, step, _examine_trainers(folder, step, names))
        return Saved(folder, step, flaw=_UNKNOWN if names else "it is empty")
    except _Flaw as flaw:
        return Saved(folder, step, flaw=str(flaw))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        missing = Path(error.filename)
        flaw_ = "it is not a folder" if missing == folder else f"{os.path.relpath(missing, folder)} is missing"
        return Saved(folder, step, flaw=flaw_)


def worth_reporting(model: Path, names: list[str]) -> Iterator[Saved | None]:
    """The newest whole checkpoint, torn ones that are newer, and files that are cut short.

    It yields None for whatever else it has looked at, so that the caller can stop at any time.
    """
    strangers = []  # which may be whole checkpoints of some other program, unless they lie among known ones
    for step, folder in newest_first(model, names):
        saved = examine(step, folder)
        if saved.flaw and not _has_traces(folder):
            strangers.append(saved)
            yield None
            continue
        yield from strangers
        strangers.clear()
        yield saved
        if not saved.flaw:
            break
    for name in sorted(names, key=lambda name: (len(name), name), reverse=True):
        if name.endswith(WEIGHTS_SUFFIXES) and not name.startswith(".") and os.path.isfile(model / name):
            yield Saved(model / name, flaw="it is cut short") if _is_cut_short(model / name) else None


def _has_traces(folder: Path) -> bool:
    names = os.listdir(folder) if folder.is_dir() else ["a file"]
    return not names or any(name.startswith((*_TRACES, _TRAINER_STATE)) for name in names)


def _read_manifest(folder: Path) -> Manifest:
    fields = _read_json(folder / MANIFEST)
    try:
        if fields["format"] > FORMAT:
            raise _Flaw(f"its format, {fields['format']}, needs a newer nbenv")
        metric = None if fields.get("metric") is None else float(fields["metric"])
        return Manifest(metric, fields.get("best"), {name: int(size) for name, size in fields["files"].items()})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _Flaw(f"{MANIFEST} is damaged") from None


def _examine_ours(folder: Path) -> float | None:
    manifest = _read_manifest(folder)
    for name, size in manifest.files.items():
        if (found := (folder / name).stat().st_size) != size:
            raise _Flaw(f"{name} has {found:,} bytes instead of {size:,}")
    return manifest.metric


def _examine_trainers(folder: Path, step: int, names: list[str]) -> float | None:
    """Checks that a checkpoint of Trainer's is whole, and returns its metric.

    Trainer writes its JSON last, but lists no files, and Drive may upload them in any order.
    """
    if _TRAINER_MARKER in names:
        raise _Flaw(f"Trainer has left {_TRAINER_MARKER} in it")
    state = _read_json(folder / _TRAINER_STATE)
    files = [name for name in names if name.endswith((*WEIGHTS_SUFFIXES, ".bin"))]
    # Adapters, FSDP and DeepSpeed keep their parts in subfolders, each in its own way.
    if not any(os.path.isdir(folder / name) for name in names):
        _require_trainers_parts(folder, names, files)
    for name in files:
        if os.path.isfile(folder / name) and _is_cut_short(folder / name):
            raise _Flaw(f"{name} is cut short")
    metric = state.get("best_metric") if state.get("best_global_step") == step else None
    return float(metric) if isinstance(metric, (int, float)) else None


def _require_trainers_parts(folder: Path, names: list[str], files: list[str]) -> None:
    if not any("model" in name for name in files):
        raise _Flaw("the weights are missing")
    indexes = [name for name in names if name.endswith(".index.json")]
    if not indexes and any(re.search(r"-\d{5}-of-\d{5}\.", name) for name in files):
        raise _Flaw("the index of its weights is missing")
    for index in indexes:
        for shard in set(_read_json(folder / index).get("weight_map", {}).values()):
            (folder / shard).stat()
    # With save_only_model there is none of the three.
    parts = {"optimizer": "optimizer.pt", "scheduler": "scheduler.pt", "rng_state": "rng_state.pth"}
    missing = [file for part, file in parts.items() if not any(part in name for name in files)]
    if 0 < len(missing) < len(parts):
        raise _Flaw(f"{missing[0]} is missing")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise _Flaw(f"{file.name} is damaged")
    return fields


def _is_cut_short(file: Path) -> bool:
    """Whether a file of weights ends too early.

    Only on evidence: a format that does not say where it ends, such as torch's old one, passes.
    """
    with file.open("rb") as reader:
        size, start = os.fstat(reader.fileno()).st_size, reader.read(9)
        if file.suffix == ".safetensors":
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
        if not _ZIP_START.startswith(start[:4]):
            return False
        reader.seek(max(0, size - _ZIP_END_BYTES - _LONGEST_ZIP_COMMENT))
        tail = reader.read()
        end = tail.rfind(_ZIP_END)
        comment_size = int.from_bytes(tail[end + _ZIP_END_BYTES - 2 : end + _ZIP_END_BYTES], "little")
        return end < 0 or end + _ZIP_END_BYTES + comment_size > len(tail)
