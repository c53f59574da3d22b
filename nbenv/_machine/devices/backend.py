"""The shape that every framework's module has: `start(request) -> Started`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from nbenv._base.versions import release
from nbenv._machine.devices.launchers import Rank

# What the frameworks call each backend that a user can insist on. ROCm's devices are `cuda` too, and JAX's are `gpu`.
_BACKENDS = {"cuda": ("cuda", "rocm", "gpu"), "mps": ("mps", "metal"), "xla": ("xla", "tpu")}


class DeviceRequest(NamedTuple):
    accelerator: str  # auto, cpu, gpu, tpu, cuda, mps or xla
    has_tpu: bool = False
    rank: Rank | None = None
    compute_capability: str | None = None  # the least among the visible NVIDIA GPUs


class Started(NamedTuple):
    kind: str  # cpu, gpu or tpu
    backend: str
    names: tuple[str, ...]
    devices: list[Any]
    device: Callable[[], Any]  # a call, since under torch_xla.launch each thread has its own
    amp_dtype: Any
    fallback: str | None = None  # what the framework said when it could not use an accelerator
    log: str = ""  # what it logged as it started

    def meets(self, accelerator: str) -> bool:
        return accelerator in ("auto", self.kind) or self.backend in _BACKENDS.get(accelerator, ())


def amp_dtype_name(architecture: str | None) -> str:
    """Names the type for mixed precision on a CUDA compute capability (`7.5`) or a ROCm target (`gfx942`).

    Not `is_bf16_supported()`: a T4 says yes to that, and then emulates bfloat16 slowly.
    """
    if architecture and architecture.startswith("gfx"):
        return "bfloat16" if architecture.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")) else "float32"
    capability = release(architecture)
    return "bfloat16" if capability >= (8,) else "float16" if capability >= (7,) else "float32"


def own_index(rank: Rank, count: int) -> int:
    """Chooses this rank's device among `count`.

    A scheduler that binds one GPU to each task leaves every rank with just device 0.
    """
    if 1 < count <= rank.local:
        message = f"Local rank {rank.local} shares a device with another rank: only {count} are visible."
        warnings.warn(message, stacklevel=2)
    return rank.local % count
