"""Chooses a framework and starts it on a device: torch with XLA and the vendors' plugins, JAX or MLX."""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbenv._base.errors import explain
from nbenv._base.modules import is_regular
from nbenv._base.versions import release
from nbenv._machine.devices import started_frameworks
from nbenv._machine.devices.launchers import Rank, current_rank
from nbenv._machine.devices.started_frameworks import backend_label, device_names, usable_count
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import CHOICES, FRAMEWORKS, TORCH_PLUGINS, candidates, kind_of

# What the frameworks call each backend that a user can insist on. ROCm's devices are `cuda` too, and JAX's are `gpu`.
_BACKEND_NAMES = {"cuda": ("cuda", "rocm", "gpu"), "mps": ("mps", "metal"), "xla": ("xla", "tpu")}

# In order of preference: the device type, and the plugin that adds it to torch.
TORCH_BACKENDS = {
    "cuda": None,
    "mps": None,
    "xpu": None,
    **{each.backend: each.module for each in TORCH_PLUGINS.values()},
}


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
        return accelerator in ("auto", self.kind) or self.backend in _BACKEND_NAMES.get(accelerator, ())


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


def is_installed(framework: str) -> bool:
    return is_regular(FRAMEWORKS[framework].module)


def choose(facts: Facts) -> tuple[str, ...]:
    """The `candidates`, by what is installed and imported now, which may have changed since setup()."""
    return candidates(
        facts.request.framework,
        installed=[name for name in FRAMEWORKS if is_installed(name)],
        imported=[name for name in CHOICES if sys.modules.get(name)],
        started=started_frameworks.holders(),
        tpu=kind_of(facts.request.accelerator) in ("auto", "tpu") and request_for(facts).has_tpu,
    )


def request_for(facts: Facts) -> DeviceRequest:
    chips = [chip for chip in facts.hardware.accelerators if chip.visible is not False]
    capabilities = [chip.compute_capability for chip in chips if chip.compute_capability]
    has_tpu = any(chip.type == "tpu" for chip in chips)
    return DeviceRequest(
        facts.request.accelerator, has_tpu, current_rank(), min(capabilities, key=release, default=None)
    )


def start(framework: str, request: DeviceRequest) -> Started:
    """Starts a framework on the wanted device. Whatever the framework raises is passed on."""
    return {"torch": _start_torch, "jax": _start_jax, "mlx": _start_mlx}[framework](request)


def _start_torch(request: DeviceRequest) -> Started:
    import torch

    wanted = request.accelerator
    if wanted in ("auto", "tpu") and wants_xla(request.has_tpu):
        return start_xla()
    if wanted == "xla" and is_regular("torch_xla"):
        return start_xla()
    complaints: list[str] = []
    acceptable = [name for name in TORCH_BACKENDS if wanted in ("auto", "gpu", name)]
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
    dtypes = {_torch_amp_dtype_name(torch, name, index) for index in indices}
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
    plugin = TORCH_BACKENDS[name]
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
                complaints.append(f"{TORCH_BACKENDS[name] or name} failed ({explain(error)})")
        if usable:
            yield name
        complaints += [str(warning.message).partition(" (Triggered")[0][:300] for warning in caught]


def _torch_amp_dtype_name(torch: Any, name: str, index: int) -> str:
    if name == "cuda" and getattr(torch.version, "hip", None):
        return amp_dtype_name(getattr(torch.cuda.get_device_properties(index), "gcnArchName", None))
    if name == "cuda":
        return amp_dtype_name(".".join(map(str, torch.cuda.get_device_capability(index))))
    if name == "xpu" and getattr(torch.xpu.get_device_properties(index), "has_bfloat16_conversions", False):
        return "bfloat16"
    return "bfloat16" if name == "hpu" else "float32"


def _start_jax(request: DeviceRequest) -> Started:
    import jax
    import jax.numpy as jnp

    with _overheard() as log:  # JAX itself prefers a TPU to a GPU to the CPU
        devices = list(jax.local_devices(backend="cpu" if request.accelerator == "cpu" else None))
    platform = devices[0].platform.lower()
    kind = platform if platform in ("cpu", "tpu") else "gpu"
    names = tuple(device.device_kind for device in devices)
    # After jax.distributed.initialize(), the local devices are this rank's own already.
    if request.rank and kind == "gpu" and jax.process_count() == 1:
        devices = [devices[own_index(request.rank, len(devices))]]
    capability = getattr(devices[0], "compute_capability", None) if kind == "gpu" else None

    amp_dtype = jnp.bfloat16 if kind == "tpu" else getattr(jnp, amp_dtype_name(capability))
    platforms = jax.config.jax_platforms
    fallback = f"JAX started with its platforms set to {platforms!r}" if platforms and kind == "cpu" else None
    return Started(kind, platform, names, devices, lambda: devices[0], amp_dtype, fallback, "\n".join(log))


@contextmanager
def _overheard() -> Iterator[list[str]]:
    """Collects the warnings that JAX logs during the block.

    A plugin that fails to load is only logged. A filter hears that, and leaves it to be printed as usual.
    """
    log: list[str] = []

    def hear(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            log.append(logging.Formatter().format(record))
        return True

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(hear)
    try:
        yield log
    finally:
        logger.removeFilter(hear)


def _start_mlx(request: DeviceRequest) -> Started:
    """Makes the device MLX's default, since MLX arrays are not moved to one."""
    import mlx.core as mx

    if request.accelerator != "cpu" and mx.is_available(mx.gpu):
        kind, backend = "gpu", "metal" if sys.platform == "darwin" else "cuda"
        count = mx.device_count(mx.gpu) if hasattr(mx, "device_count") else 1
        indices = [own_index(request.rank, count)] if request.rank else range(count)
        devices = [mx.Device(mx.gpu, index) for index in indices]
        describe: Any = getattr(mx, "device_info", lambda device: {})  # new in 0.30.4
        names = tuple(str(describe(device).get("device_name", "GPU")) for device in devices)
    else:
        kind, backend, devices, names = "cpu", "cpu", [mx.Device(mx.cpu)], ("CPU",)
    amp_dtype = getattr(mx, amp_dtype_name(request.compute_capability if backend == "cuda" else None))
    started = Started(kind, backend, names, devices, lambda: devices[0], amp_dtype)
    if started.meets(request.accelerator):
        mx.set_default_device(devices[0])
    return started
