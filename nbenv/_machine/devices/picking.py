"""Meets a model's list of devices with what torch can use right now."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nbenv._base.errors import NbenvError, explain
from nbenv._base.log import failing_alone
from nbenv._base.system import whole_number
from nbenv._base.words import listing, plural
from nbenv._machine.devices.backends import TORCH_BACKENDS, is_usable, start_xla, wants_xla
from nbenv._machine.probing import current_tpus

if TYPE_CHECKING:
    import torch

_ALIASES = {"multi-gpu": "multi-cuda", "multi_gpu": "multi-cuda", "multi_cuda": "multi-cuda", "tpu": "xla"}
_KNOWN = ("cpu", "gpu", "multi-cuda", "xla", *TORCH_BACKENDS)


def _canonical(torch: Any, name: object) -> str:
    if not isinstance(name, (str, torch.device)):
        raise TypeError(f"A device is named by a string, such as 'cuda', not by {type(name).__name__}.")
    kind, colon, index = str(name).strip().lower().partition(":")
    return _ALIASES.get(kind, kind) + colon + index


def _present(torch: Any, *, with_xla: bool) -> list[str]:
    present = ["cpu", "xla"] if with_xla else ["cpu"]
    for name in TORCH_BACKENDS:
        with failing_alone(f"Asking torch for {name} devices"):  # a plugin that does not load offers no device
            if is_usable(torch, name):
                present.append(name)
    if "cuda" in present and torch.cuda.device_count() > 1:
        present.append("multi-cuda")
    return present


def _resolve(request: str, as_written: object, possible: list[str], gpus: list[str]) -> tuple[str, int | None]:
    kind, colon, number = request.partition(":")
    index = whole_number(number)
    if colon and (index is None or kind == "multi-cuda"):
        raise ValueError(f"{as_written!r} is not a device. An index looks like 'cuda:1'.")
    if kind != "gpu":
        return kind, index
    if not gpus:
        raise ValueError(f"{as_written!r} was asked for, but torch sees no GPU on this machine.")
    in_order = [*gpus, "multi-cuda"] if index is None else gpus
    return next((name for name in in_order if name in possible), gpus[0]), index


def _devices(torch: Any, kind: str, index: int | None) -> list[torch.device]:
    if kind == "multi-cuda":
        return [torch.device("cuda", each) for each in range(torch.cuda.device_count())]
    if index is None:
        return [start_xla().device() if kind == "xla" else torch.device(kind)]
    if kind == "xla":
        count = len(start_xla().devices)
    else:
        count = 1 if kind in ("cpu", "mps") else getattr(torch, kind).device_count()
    if index >= count:
        raise ValueError(
            f"'{kind}:{index}' was asked for, but torch sees {plural(count, f'{kind} device')}, counted from 0."
        )
    return [torch.device(kind, index)]


def pick_devices(architecture_devices: Iterable[str], desired_device: str | None = None) -> list[torch.device]:
    """The torch devices to train on, given those that a model supports, best first.

    `desired_device` is one of `cpu`, `gpu`, `multi-gpu`, `cuda`, `cuda:1`, `multi-cuda`, `mps`, `xpu`, `xla`,
    `tpu`, `mlu`, `musa`, `npu`, `sdaa` or `hpu`, in any letter case. A mismatch is a ValueError. Leaving a
    preferred device, or more GPUs, unused is a UserWarning.

    >>> nbenv.pick_devices(["cpu"])
    [device(type='cpu')]
    """
    if isinstance(architecture_devices, str) or not isinstance(architecture_devices, Iterable):
        raise TypeError("architecture_devices must be a list of names, such as ['cuda', 'cpu'].")
    try:
        import torch
    except Exception as error:
        raise NbenvError(f"pick_devices needs torch, which cannot be imported ({explain(error)}).") from error

    supported = list(dict.fromkeys(_canonical(torch, name) for name in architecture_devices))
    request = None if desired_device is None else _canonical(torch, desired_device)
    involves_xla = "xla" in supported or (request or "").startswith("xla")
    present = _present(torch, with_xla=involves_xla and wants_xla(bool(current_tpus())))
    gpus = [name for name in present if name in TORCH_BACKENDS]
    supported = [each for name in supported for each in (gpus or ["gpu"] if name == "gpu" else [name])]
    possible = list(dict.fromkeys(name for name in supported if name in present))
    if not possible:
        needs = listing(supported, "or") if supported else "no device at all"
        raise ValueError(f"The architecture runs on {needs}, and this machine has only {listing(present)}.")

    kind, index = _resolve(request or possible[0], desired_device, possible, gpus) if request != "" else ("", None)
    choices = f"Choose {listing(possible, 'or')}."
    if kind not in _KNOWN:
        raise ValueError(f"{desired_device!r} is not a kind of device. {choices}")
    if kind not in present:
        lack = "fewer than two CUDA devices" if kind == "multi-cuda" else f"no {kind} device"
        raise ValueError(f"{desired_device!r} was asked for, but torch sees {lack} on this machine. {choices}")
    if kind not in supported:
        raise ValueError(f"{desired_device!r} was asked for, but the architecture does not run on {kind}. {choices}")
    devices = _devices(torch, kind, index)
    if kind != possible[0]:
        warnings.warn(f"Using {kind}, though the architecture prefers {possible[0]}, which is available.", stacklevel=2)
    if kind == "cuda" and index is None and "multi-cuda" in possible:
        count = torch.cuda.device_count()
        warnings.warn(f"Using 1 of {count} GPUs. Ask for 'multi-gpu' to use them all.", stacklevel=2)
    return devices
