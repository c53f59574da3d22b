"""A line under a traceback, for the few errors whose cause is certain."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from nbenv._checks import advice, diagnose
from nbenv._checks.finding import installed, wanted_chips
from nbenv._core.facts import Facts
from nbenv._core.mounts import mount_of, read_mounts
from nbenv._core.records import NbenvError
from nbenv._core.system import System
from nbenv._core.threads import within
from nbenv._core.words import size
from nbenv._storage.survey import is_nearly_full, measure

_OUT_OF_GPU_MEMORY = (
    *("CUDA out of memory", "HIP out of memory", "XPU out of memory", "MPS backend out of memory"),
    *("CUDA error: out of memory", "RESOURCE_EXHAUSTED: Out of memory", "RESOURCE_EXHAUSTED: Failed to allocate"),
)
_WRITE_FAILED = ("PytorchStreamWriter failed writing file", "unexpected pos")  # torch.save, which keeps no errno


def hint_for(error: BaseException, look: Callable[[], Facts]) -> str | None:
    """Words a hint for an error, if nbenv recognises it.

    `look` reads the machine afresh, and is called only for an error that is recognised.
    """
    if isinstance(error, NbenvError):  # it has said its piece
        return None
    look = cache(look)
    return next(filter(None, (_hint(each, look) for each in _chain(error))), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(5):
        if error is None:
            return
        yield error
        error = error.__cause__


def _hint(error: BaseException, look: Callable[[], Facts]) -> str | None:
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _full_disk(look(), error.filename2 or error.filename, is_quota=error.errno == errno.EDQUOT)
        fault = look().storage.drive_fault if error.errno == errno.ENOTCONN else None
        return fault and f"{fault.cause} {fault.fix}"
    if not isinstance(error, RuntimeError):
        return None
    text = str(error)[:100_000]
    if any(words in text for words in _OUT_OF_GPU_MEMORY):
        return _out_of_gpu_memory(look())
    if any(words in text for words in _WRITE_FAILED):
        return _full_disk(look(), None, is_quota=False)
    if "DataLoader worker" in text and "Bus error" in text:
        return _bus_error(look())
    if "no kernel image is available" in text:
        return _no_kernel_image(look())
    if "device-side assert triggered" in text:
        return (
            f"The GPU cannot be used again until you {advice.restart(look())}. A label or an index is often out of "
            "range: run the same step on the CPU, which says where."
        )
    if "Attempting to deserialize object on a CUDA device" in text:
        return "This file was saved on a GPU, and torch has none here. Give `torch.load` `map_location=env.device`."
    return None


def _out_of_gpu_memory(facts: Facts) -> str | None:
    chips = wanted_chips(facts, "gpu") or wanted_chips(facts, "tpu")
    if not chips:  # JAX has the same words for RAM
        return None
    chip = max(chips, key=lambda chip: chip.memory_used or 0)
    state = f"The {chip.name or chip.type.upper()} is out of memory"
    if chip.memory_used is not None and chip.memory_total:
        state += f": {size(chip.memory_used)} of its {size(chip.memory_total)} are in use"
    return f"{state}. Run `env.free_memory()` to release what this error still holds, then try a smaller batch."


def _full_disk(facts: Facts, file: object, *, is_quota: bool) -> str | None:
    """Words a hint about the disk that is full, if one is.

    Errno 28 also comes from limits that have nothing to do with a disk, so the disk is looked at.
    """
    disks, mounts = list(facts.storage.disks), read_mounts(System())
    if isinstance(file, (str, os.PathLike)):
        folder = Path(os.path.abspath(file)).parent
        if (mount := mount_of(folder, mounts)) and mount.is_drive:
            return "Google Drive, or the disk that caches it, is full. Its Trash counts until you empty it."
        if is_quota:
            return f"Your quota for {folder} is used up, in bytes or in files."
        disks = list(filter(None, [within(2.0, lambda: measure(folder, mounts, System()))]))
    for disk in disks:
        if is_nearly_full(disk.free, disk.total):
            room = f"{size(disk.free)} free, of {size(disk.total)}"
            return f"The disk that holds {disk.path} has {room}. Delete what you can spare."
    return None


def _bus_error(facts: Facts) -> str:
    shm = facts.hardware.memory.shm
    limit = f", which holds {size(shm)} here" if shm else ""
    return f"DataLoader workers hand over batches in /dev/shm{limit}. Use a smaller batch, or `num_workers=0`."


def _no_kernel_image(facts: Facts) -> str:
    if found := next((problem for problem in diagnose(facts).problems if problem.code == "gpu-unsupported"), None):
        return f"{found.message} {found.fix}"
    gpu, torch = next(iter(wanted_chips(facts, "gpu")), None), installed(facts, "torch")
    name = (
        f"the {gpu.name} (compute capability {gpu.compute_capability})"
        if gpu and gpu.compute_capability
        else "this GPU"
    )
    build = f" torch here is {torch.version}, for {torch.build}." if torch and torch.build else ""
    return f"The package that raised this was not compiled for {name}.{build}"
