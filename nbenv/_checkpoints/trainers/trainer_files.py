"""The checkpoints that Hugging Face's Trainer, Lightning and Keras write. Looking at them runs no code of theirs."""

import json
import os
import pickletools
import re
import zipfile
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from nbenv._machine.facts import WEIGHTS_SUFFIXES, Saved

TRAINER_STATE = "trainer_state.json"
_TRAINER_MARKER = "checkpoint-is-incomplete.txt"
TRAINER_TRACES = (TRAINER_STATE, _TRAINER_MARKER, "training_args.bin", "optimizer.pt", "rng_state")
_TRAINER_WEIGHTS = (*WEIGHTS_SUFFIXES, ".bin")
# DeepSpeed and FSDP keep the weights and the optimizer in these, each in its own way.
_ENGINE_FOLDERS = ("global_step", "pytorch_model_fsdp", "optimizer_")
_KERAS_SUFFIXES = (".keras", ".weights.h5")
# Where Lightning saves, below its `default_root_dir`: by a `dirpath`, with no logger, and with one.
_LIGHTNING_FILES = ("*.ckpt", "checkpoints/*.ckpt", "*/version_*/checkpoints/*.ckpt")
# What other savers make: Orbax, accelerate, TensorFlow and Flax.
_OTHER_NAMES = (
    r"\d+|(checkpoints?|ckpt|epoch|step)([-_.].*)?|lightning_logs|.*\.(keras|h5|npz|msgpack|bin|pth\.tar|eqx)"
)
_MOST_OPCODES = 200  # Lightning's step and version are the first things in its pickle
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_BYTES = 22
_LONGEST_ZIP_COMMENT = 0xFFFF
_LONGEST_SAFETENSORS_HEADER = 100_000_000
_HDF5_START = b"\x89HDF\r\n\x1a\n"
# For each version of HDF5's superblock: where it gives the width of an address, and where its addresses begin.
_HDF5_LAYOUTS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
_HDF5_HEAD_BYTES = 64


def examine_trainers(folder: Path, step: int, names: list[str]) -> float | None:
    """Returns the metric of a checkpoint of Trainer's, if it was the best so far. Raises Flaw unless it is complete.

    Trainer writes its JSON last, but lists no files, and Drive may upload them in any order.
    """
    if _TRAINER_MARKER in names:
        raise Flaw(f"Trainer has left {_TRAINER_MARKER} in it")
    state = read_json(folder / TRAINER_STATE)
    subfolders = {name: os.listdir(folder / name) for name in names if os.path.isdir(folder / name)}
    files = [name for name in names if name.endswith(_TRAINER_WEIGHTS) and name not in subfolders]
    has_own_layout = False
    for name, inside in subfolders.items():
        weights = [f"{name}/{file}" for file in inside if file.endswith(_TRAINER_WEIGHTS)]
        if any(file.startswith("adapter_") for file in inside):  # PEFT's, for an adapter not called "default"
            if not weights:
                raise Flaw(f"the weights of the adapter {name} are missing")
            read_json(folder / name / "adapter_config.json")
            files += weights
        elif name.startswith(_ENGINE_FOLDERS) or weights:
            has_own_layout = True
    if not has_own_layout:
        _require_trainers_parts(folder, names, files)
    for name in files:
        if os.path.isfile(folder / name) and is_cut_short(folder / name):
            raise Flaw(f"{name} is cut short")
    if "best_global_step" in state:
        is_best = state["best_global_step"] == step
    else:  # transformers 4.49 and older give only a path, which may be another machine's
        is_best = PureWindowsPath(str(state.get("best_model_checkpoint"))).name == folder.name
    metric = state.get("best_metric")
    return float(metric) if is_best and isinstance(metric, (int, float)) else None


def _require_trainers_parts(folder: Path, names: list[str], files: list[str]) -> None:
    if not any("model" in name for name in files):
        raise Flaw("the weights are missing")
    indexes = [name for name in names if name.endswith(".index.json")]
    if not indexes and any(re.search(r"-\d{5}-of-\d{5}\.", name) for name in files):
        raise Flaw("the index of its weights is missing")
    for index in indexes:
        for shard in set(read_json(folder / index).get("weight_map", {}).values()):
            (folder / shard).stat()
    # With save_only_model there is none of the three.
    parts = {"optimizer": "optimizer.pt", "scheduler": "scheduler.pt", "rng_state": "rng_state.pth"}
    missing = [file for part, file in parts.items() if not any(part in name for name in files)]
    if 0 < len(missing) < len(parts):
        raise Flaw(f"{missing[0]} is missing")


def single_files(folder: Path) -> list[Saved]:
    """Lists the checkpoints of Lightning and Keras, which are one file each, the newest first."""
    lightnings = [file for pattern in _LIGHTNING_FILES for file in folder.glob(pattern)]
    kerases = [file for suffix in _KERAS_SUFFIXES for file in folder.glob(f"*{suffix}")]
    files = [file for file in (*lightnings, *kerases) if file.is_file() and not file.name.startswith(".")]
    found = [saved for file in files if (saved := _examine_file(file))]
    by_step = all(saved.step is not None for saved in found)
    found.sort(key=lambda saved: (saved.step if by_step else 0, saved.path.stat().st_mtime_ns, saved.path))
    return found[::-1]


def lightnings_files(folder: Path, names: list[str]) -> list[Saved]:
    """Lists Lightning's complete checkpoints in one folder, the newest first."""
    files = [folder / name for name in names if name.endswith(".ckpt") and not name.startswith(".")]
    found = [saved for file in files if file.is_file() and (saved := _examine_file(file)) and not saved.flaw]
    return sorted(found, key=lambda saved: saved.step or 0, reverse=True)


def lookalikes(folder: Path) -> list[str]:
    """Names what looks like another tool's checkpoints in a folder."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [
        name
        for name in names
        if not name.startswith(".")
        and ".earlier-" not in name
        and (name.endswith(WEIGHTS_SUFFIXES) or re.fullmatch(_OTHER_NAMES, name))
        and not _is_ours(folder / name)
    ]


def _is_ours(path: Path) -> bool:
    return path.is_dir() and any(path.glob("checkpoint-*/nbenv-*"))


def _examine_file(file: Path) -> Saved | None:
    """Reads one file's step, or its flaw. Returns None for a `.ckpt` that is not Lightning's."""
    if is_cut_short(file):
        return Saved(file, _step_in_name(file.name), flaw="it is cut short")
    if file.suffix != ".ckpt":
        return Saved(file, _step_in_name(file.name))
    step = _lightnings_step(file)
    return None if step is None else Saved(file, step)


def _step_in_name(name: str) -> int | None:
    """Reads 400 from `epoch=3-step=400` and 3 from `model-03-0.25`, but nothing from `resnet50` or `loss-0.25`."""
    for pattern in (r"step[-_=]?(\d+)", r"epoch[-_=]?(\d+)", r"(?<![A-Za-z\d])(?<!\d\.)(\d+)(?![A-Za-z\d]|\.\d)"):
        if found := re.search(pattern, name):
            return int(found[1])
    return None


def _lightnings_step(file: Path) -> int | None:
    """Reads `global_step` from the start of the pickle, as text and numbers. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as pickle:
                opcodes = islice(pickletools.genops(pickle), _MOST_OPCODES)
                values = [value for code, value, _ in opcodes if value is not None and "PUT" not in code.name]
        step = values[values.index("global_step") + 1]
    except (zipfile.BadZipFile, StopIteration, IndexError, ValueError):
        return None
    return step if isinstance(step, int) and "pytorch-lightning_version" in values else None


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
