"""Hints for the errors that come from memory, disks and devices."""

import errno
import os
import re
from collections.abc import Callable
from pathlib import Path

from nbenv._base.system import System
from nbenv._base.threads import within
from nbenv._base.words import listing, size
from nbenv._doctor import advice
from nbenv._doctor.finding import wanted_chips
from nbenv._doctor.hints.tracebacks import frames_of, message_of, own_frames
from nbenv._machine.devices.framework_memory import device_of
from nbenv._machine.facts import Facts
from nbenv._machine.mounts import mount_of, read_mounts
from nbenv._machine.report_records import Accelerator
from nbenv._project.survey import is_nearly_full, measure

_OUT_OF_GPU_MEMORY = (
    *("CUDA out of memory", "HIP out of memory", "XPU out of memory", "MPS backend out of memory"),
    *("CUDA error: out of memory", "RESOURCE_EXHAUSTED: Out of memory", "RESOURCE_EXHAUSTED: Failed to allocate"),
)
# torch's and MLX's words for an array that a Mac's GPU cannot hold.
_TOO_LARGE_FOR_METAL = r"^Invalid buffer size: [\d.]+ Gi?B|\[metal::malloc\] (Attempting|Unable) to allocate"
# XLA's words on a TPU, which also come in a ValueError.
_OUT_OF_TPU_MEMORY = (
    r"RESOURCE_EXHAUSTED: (Error allocating device buffer|Error loading program|Attempting to (allocate|reserve))"
    r"|Error allocating device buffer: Attempting to|Ran out of memory in memory space hbm"
)
_WRITE_FAILED = ("PytorchStreamWriter failed writing file", "unexpected pos")  # torch.save, which keeps no errno
_TWO_DEVICES = (
    r"Expected all tensors to be on the same device|is not on the expected device|Input tensor is not an XLA tensor"
    r"|Placeholder storage has not been allocated on MPS|should be either on cpu or on the same device"
    r"|Input type \(torch\.cuda\.\w+\) and weight type \(torch\.\w+\)"
    r"|Input type \(torch\.\w+\) and weight type \((torch\.cuda\.|MPS)\w+\)"
    r"|Input type \(MPS\w+\) and weight type \(torch\.\w+\)"
)
_MOST_NAMED = 3


def machine_hint(error: BaseException, read_facts: Callable[[], Facts], env: str | None) -> str | None:
    """Words a hint for one error. `env` is the user's name for the result of `setup()`, if it has one."""
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _full_disk(read_facts(), error.filename2 or error.filename, is_quota=error.errno == errno.EDQUOT)
        fault = read_facts().storage.drive_fault if error.errno == errno.ENOTCONN else None
        return fault and f"{fault.cause} {fault.fix}"
    text = message_of(error) if isinstance(error, (RuntimeError, ValueError)) else ""
    if re.search(_OUT_OF_TPU_MEMORY, text):
        return _out_of_memory(wanted_chips(read_facts(), "tpu"), env)
    if not isinstance(error, RuntimeError):
        return None
    if any(words in text for words in _OUT_OF_GPU_MEMORY) or re.search(_TOO_LARGE_FOR_METAL, text):
        return _out_of_memory(wanted_chips(read_facts(), "gpu") or wanted_chips(read_facts(), "tpu"), env)
    if any(words in text for words in _WRITE_FAILED):
        return _full_disk(read_facts(), None, is_quota=False)
    if "device-side assert triggered" in text:
        return (
            f"The GPU cannot be used again until you {advice.restart(read_facts())}. "
            "A label or an index is often out of "
            "range: run the same step on the CPU, which says where."
        )
    if "Attempting to deserialize object on a CUDA device" in text:
        device = f"{env}.device" if env else "'cpu'"
        return f"This file was saved on a GPU, and torch has none here. Give `torch.load` `map_location={device}`."
    return _two_devices(error, text, env) if re.search(_TWO_DEVICES, text) else None


def _out_of_memory(chips: list[Accelerator], env: str | None) -> str | None:
    if not chips:  # JAX has the same words for RAM
        return None
    chip = max(chips, key=lambda chip: (chip.memory_used or 0) / (chip.memory_total or 1))
    state = f"The {chip.name or chip.type.upper()} is out of memory"
    if chip.memory_used is not None and chip.memory_total:
        state += f": {size(chip.memory_used)} of its {size(chip.memory_total)} are in use"
    line = f"`{env}.free_memory()`" if env else "`%nbenv free`"
    return f"{state}. Run {line} to release what this error still holds, then try a smaller batch."


def _two_devices(error: BaseException, text: str, env: str | None) -> str:
    """Words where the failed code's tensors and models are, and how to bring them together."""
    names: dict[str, list[str]] = {}
    for own in (each.frame for each in own_frames(frames_of(error))[-1:]):
        variables = {**own.f_globals, **own.f_locals}
        for name in dict.fromkeys((*own.f_code.co_varnames, *own.f_code.co_names)):
            if device := device_of(variables.get(name)):
                names.setdefault(device, []).append(f"`{name}`")
    places = [
        f"{listing(each[:_MOST_NAMED])} {'is' if len(each) == 1 else 'are'} on {at}" for at, each in names.items()
    ]
    state = f"Tensors that are used together must be on one device{f': {listing(places)}' if len(places) > 1 else ''}."
    # A model that is spread over several GPUs must stay so.
    device = f"{env}.device" if env and len(set(re.findall(r"cuda:\d+", text))) < 2 else "y.device"
    return f"{state} A tensor moves only if you keep the result, as in `x = x.to({device})`."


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
