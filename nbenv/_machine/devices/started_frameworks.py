"""Looks at the frameworks that this process has already started. Never imports or starts one."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._machine.facts import Trial
from nbenv._machine.frameworks import TORCH_PLUGINS

# These take a GPU too, and are not asked whether they have.
_OTHER_GPU_USERS = ("tensorflow", "cupy", "mlx.core")


class Notes:
    """What nbenv has done to the frameworks in this process, and cannot read back from them."""

    def __init__(self) -> None:
        self.started: dict[str, Trial] = {}  # starting MPS or MLX leaves no trace
        self.jax_platforms_before: list[str | None] = []  # JAX's own setting, while ours is in its place
        self.has_told_choice = False  # which of torch and JAX `env.device` belongs to


def jax_is_started() -> bool:
    return _asks_true(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized")


def xla_is_started() -> bool:
    return _asks_true(sys.modules.get("torch_xla"), "_XLAC._xla_runtime_is_initialized")


def torch_backend() -> tuple[str, Any] | None:
    """The name and module of the accelerator backend that torch has started, if any."""
    for name in ("cuda", "xpu", *(plugin.backend for plugin in TORCH_PLUGINS.values())):
        module = getattr(sys.modules.get("torch"), "__dict__", {}).get(name)
        if module and _asks_true(module, "is_initialized"):
            return name, module
    return None


def backend_label(torch: Any, name: str) -> str:
    """Names a backend for the user. ROCm's torch calls its devices `cuda`."""
    return "rocm" if name == "cuda" and getattr(torch.version, "hip", None) else name


def device_names(module: Any) -> tuple[str, ...]:
    return tuple(str(module.get_device_name(index)) for index in range(usable_count(module)))


def usable_count(module: Any) -> int:
    """Counts the devices that torch can really use.

    torch counts by the mask as it is now, though CUDA goes by the mask as it was when CUDA started.
    """
    return min(int(module.device_count()), _true_count(module))


def _true_count(module: Any) -> int:
    torch = sys.modules["torch"]
    ask_cuda = getattr(getattr(torch, "_C", None), "_cuda_getDeviceCount", None) if module is torch.cuda else None
    return int(ask_cuda() if ask_cuda and module.is_initialized() else module.device_count())


def _uuids(module: Any) -> tuple[str | None, ...]:
    uuids: list[str | None] = [None] * _true_count(module)
    for index in range(usable_count(module)):
        with failing_alone("Reading a GPU's UUID"):  # older releases do not tell
            uuids[index] = str(module.get_device_properties(index).uuid)
    return tuple(uuids)


def holders() -> frozenset[str]:
    """The libraries that may hold an accelerator in this process."""
    started = {"torch": torch_backend(), "jax": jax_is_started(), "torch_xla": xla_is_started()}
    return frozenset(name for name, holds in started.items() if holds) | (sys.modules.keys() & _OTHER_GPU_USERS)


def views(notes: Notes) -> tuple[Trial, ...]:
    """The devices as each started framework sees them."""
    seen = dict(notes.started)
    with failing_alone("Asking torch for its devices"):
        if backend := torch_backend():
            label, module = backend_label(sys.modules["torch"], backend[0]), backend[1]
            seen["torch"] = Trial("torch", label, device_names(module), gpus=_uuids(module))
    with failing_alone("Asking torch_xla for its devices"):
        if xla_is_started():
            xla = sys.modules["torch_xla"]
            seen["torch_xla"] = Trial("torch_xla", xla.runtime.device_type().lower(), tuple(xla.real_devices()))
    with failing_alone("Asking JAX for its devices"):
        if jax_is_started():
            devices = sys.modules["jax"].local_devices()
            seen["jax"] = Trial("jax", devices[0].platform.lower(), tuple(d.device_kind for d in devices))
    return tuple(seen.values())


def allocated_memory(notes: Notes) -> dict[str, int]:
    """Bytes of accelerator memory that each started framework has handed out."""
    readers: dict[str, Callable[[], int]] = {}
    modules, backends = sys.modules, {name: trial.backend for name, trial in notes.started.items()}
    if backend := torch_backend():
        readers["torch"] = lambda: sum(map(backend[1].memory_allocated, range(backend[1].device_count())))
    elif backends.get("torch") == "mps":
        readers["torch"] = lambda: modules["torch"].mps.current_allocated_memory()
    if xla_is_started():
        readers["torch_xla"] = lambda: sum(
            modules["torch_xla.core.xla_model"].get_memory_info(device)["bytes_used"]
            for device in modules["torch_xla"].devices()
        )
    if jax_is_started():
        readers["jax"] = lambda: sum(d.memory_stats()["bytes_in_use"] for d in modules["jax"].local_devices())
    if "mlx" in backends:
        readers["mlx"] = lambda: modules["mlx.core"].get_active_memory()
    allocated = {}
    for name, read in readers.items():
        with failing_alone(f"Reading the memory of {name}"):  # on the CPU, JAX and torch_xla keep no count
            allocated[name] = int(read())
    return allocated


def _asks_true(module: object, function: str) -> bool:
    """Whether a module is loaded and its function says yes. Some of these are private, so a failure counts as no."""
    if module is not None:
        with failing_alone(f"Calling {function}()"):
            return bool(attrgetter(function)(module)())
    return False
