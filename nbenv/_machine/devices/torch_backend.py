"""torch, with XLA and the vendors' plugins."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from nbenv._base.modules import is_regular
from nbenv._base.system import explain
from nbenv._machine.devices.backend import DeviceRequest, Started, amp_dtype_name, own_index
from nbenv._machine.devices.started_frameworks import backend_label, device_names, usable_count
from nbenv._machine.frameworks import TORCH_PLUGINS

# In order of preference: the device type, and the plugin that adds it to torch.
BACKENDS = {"cuda": None, "mps": None, "xpu": None, **{each.backend: each.module for each in TORCH_PLUGINS.values()}}


def start(request: DeviceRequest) -> Started:
    import torch

    wanted = request.accelerator
    if wanted in ("auto", "tpu") and wants_xla(request.has_tpu):
        return start_xla()
    if wanted == "xla" and is_regular("torch_xla"):
        return start_xla()
    complaints: list[str] = []
    acceptable = [name for name in BACKENDS if wanted in ("auto", "gpu", name)]
    for name in _usable_backends(torch, acceptable, complaints):
        return start_backend(name, request)
    cpu = torch.device("cpu")
    fallback = next(iter(complaints), None)
    return Started("cpu", "cpu", ("CPU",), [cpu], lambda: cpu, torch.float32, fallback, "\n".join(complaints))


def wants_xla(has_tpu: bool) -> bool:
    """Whether to start torch through torch_xla.

    torch_xla without a chip runs on the CPU, more slowly than torch alone.
    """
    runtime = os.environ.get("PJRT_DEVICE")
    if has_tpu:
        return is_regular("torch_xla") and bool(runtime or is_regular("libtpu"))
    return "torch_xla" in sys.modules and runtime not in (None, "", "CPU")


def start_xla() -> Started:
    import torch
    import torch_xla

    devices = torch_xla.devices()
    runtime = torch_xla.runtime.device_type().lower()
    return Started(
        kind=runtime if runtime in ("cpu", "tpu") else "gpu",
        backend="xla",
        names=tuple(torch_xla.real_devices()),
        devices=devices,
        device=torch_xla.device,
        amp_dtype=torch.bfloat16 if runtime == "tpu" else torch.float32,
        fallback="torch_xla runs on the CPU, because of PJRT_DEVICE=CPU" if runtime == "cpu" else None,
    )


def start_backend(name: str, request: DeviceRequest) -> Started:
    import torch

    if name == "mps":
        devices, names = [torch.device("mps")], ("Apple GPU",)
        return Started("gpu", name, names, devices, lambda: devices[0], torch.float32)
    module = getattr(torch, name)
    indices = list(range(usable_count(module)))
    if request.rank:
        indices = [own_index(request.rank, len(indices))]
        module.set_device(indices[0])  # or else NCCL, and every `.cuda()`, would pile onto device 0
    elif name == "cuda" and module.is_initialized():
        indices.sort(key=lambda index: index != module.current_device())  # the user has chosen already
    devices = [torch.device(name, index) for index in indices]
    dtypes = {_amp_dtype_name(torch, name, index) for index in indices}
    return Started(
        kind="gpu",
        backend=backend_label(torch, name),
        names=device_names(module),
        devices=sorted(devices, key=lambda device: device.index),
        device=lambda: devices[0],
        # The one that suits every device.
        amp_dtype=getattr(torch, min(dtypes, key=("float32", "float16", "bfloat16").index)),
    )


def is_usable(torch: Any, name: str) -> bool:
    """Whether torch can use this backend. Raises if a plugin is installed but does not load."""
    plugin = BACKENDS[name]
    if plugin and not hasattr(torch, name) and is_regular(plugin):
        importlib.import_module(plugin)
    if name == "mps":
        return bool(torch.backends.mps.is_built() and torch.backends.mps.is_available())
    return hasattr(torch, name) and bool(getattr(torch, name).is_available())


def _usable_backends(torch: Any, names: list[str], complaints: list[str]) -> Iterator[str]:
    for name in names:
        # torch gives its reason, such as an old driver, only as a warning.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                usable = is_usable(torch, name)
            except Exception as error:
                usable = False
                complaints.append(f"{BACKENDS[name] or name} failed ({explain(error)})")
        if usable:
            yield name
        complaints += [str(warning.message).partition(" (Triggered")[0][:300] for warning in caught]


def _amp_dtype_name(torch: Any, name: str, index: int) -> str:
    if name == "cuda" and getattr(torch.version, "hip", None):
        return amp_dtype_name(getattr(torch.cuda.get_device_properties(index), "gcnArchName", None))
    if name == "cuda":
        return amp_dtype_name(".".join(map(str, torch.cuda.get_device_capability(index))))
    if name == "xpu" and getattr(torch.xpu.get_device_properties(index), "has_bfloat16_conversions", False):
        return "bfloat16"
    return "bfloat16" if name == "hpu" else "float32"
