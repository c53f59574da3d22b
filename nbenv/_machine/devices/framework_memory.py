"""Gives back what the frameworks have cached, and weighs variables. Only loaded frameworks are asked."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._machine.devices import started_frameworks

_MOST_ITEMS = 10_000  # of one container
_DEPTH = 3

Block = tuple[int, bool, int]  # what tells it from others, whether it is on an accelerator, and its bytes


def held_on_accelerators(notes: started_frameworks.Notes) -> int | None:
    """Counts the accelerator memory that this process holds.

    Bytes, with torch's and MLX's caches, which other programs cannot use either. None if nothing has started.
    """
    held = started_frameworks.allocated_memory(notes)
    with failing_alone("Reading torch's reserved memory"):
        if backend := started_frameworks.torch_backend():
            held["torch"] = sum(map(backend[1].memory_reserved, range(backend[1].device_count())))
    with failing_alone("Reading MLX's cache"):
        if "mlx" in held:
            held["mlx"] += sys.modules["mlx.core"].get_cache_memory()
    return sum(held.values()) if held else None


def empty_caches(notes: started_frameworks.Notes) -> None:
    with failing_alone("Emptying torch's cache"):
        if backend := started_frameworks.torch_backend():
            backend[1].empty_cache()
        elif "torch" in notes.started and notes.started["torch"].backend == "mps":
            sys.modules["torch"].mps.empty_cache()
    with failing_alone("Emptying MLX's cache"):
        if "mlx" in notes.started:
            sys.modules["mlx.core"].clear_cache()


def weigh(value: object) -> tuple[int, int]:
    """The bytes that a value holds in RAM, and on accelerators."""
    blocks = set()
    with failing_alone("Weighing a variable"):
        for block in _blocks(value, _DEPTH):
            blocks.add(block)
    in_ram = sum(count for _, on_accelerator, count in blocks if not on_accelerator)
    return in_ram, sum(count for _, on_accelerator, count in blocks if on_accelerator)


def device_of(value: Any) -> str | None:
    """Names the device of a torch tensor, or of a model's first parameter. None for anything else."""
    if _has_type(value, "torch.nn", "Module"):
        value = next(value.parameters(), None)
    return str(value.device) if _has_type(value, "torch", "Tensor") else None


def _blocks(value: Any, depth: int) -> Iterator[Block]:
    """Yields the blocks of memory that a value holds.

    Only known types are looked into: asking any other object for an attribute could run its code.
    """
    if _has_type(value, "torch", "Tensor"):
        if value.device.type in ("cpu", "cuda", "mps", "xpu") and not value.is_sparse:
            storage = value.untyped_storage()
            yield storage.data_ptr(), value.device.type != "cpu", storage.nbytes()
        if value.is_leaf and value.grad is not None:
            yield from _blocks(value.grad, depth)
    elif _has_type(value, "torch.nn", "Module"):
        for tensor in (*value.parameters(), *value.buffers()):
            yield from _blocks(tensor, depth)
    elif _has_type(value, "torch.optim", "Optimizer"):
        yield from _blocks(dict(value.state), depth)
    elif _has_type(value, "jax", "Array"):
        if not value.is_deleted():
            yield id(value), any(device.platform != "cpu" for device in value.devices()), value.nbytes
    elif _has_type(value, "numpy", "ndarray") or _has_type(value, "mlx.core", "array"):
        if not _has_type(value, "numpy", "memmap"):
            yield id(value), False, value.nbytes
    elif _has_type(value, "pandas", "DataFrame"):
        yield id(value), False, int(value.memory_usage().sum())
    elif type(value) in (bytes, bytearray, str):
        yield id(value), False, sys.getsizeof(value)
    elif issubclass(type(value), (list, tuple, set, dict)):
        yield id(value), False, sys.getsizeof(value)
        items = dict.values(value) if issubclass(type(value), dict) else value
        if depth:
            for item in islice(items, _MOST_ITEMS if depth == _DEPTH else 100):
                yield from _blocks(item, depth - 1)


def _has_type(value: object, module: str, name: str) -> bool:
    """Whether a value is of a library's class. Unlike `is_a`, it never reads `__class__`, which could run code."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)
