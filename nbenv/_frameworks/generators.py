"""The global random generators of Python, NumPy and torch, for each rank of a run."""

from __future__ import annotations

import json
import random
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbenv._frameworks.launch import current_rank, is_first

_FILE = "nbenv-random.json"
_DEVICE_TYPES = ("cuda", "mps", "xpu")
_WAIT_SECONDS, _SHORT_WAIT_SECONDS = 10.0, 0.2


def rank() -> int:
    """Also in a process group that was made by hand, with none of a launcher's variables."""
    if group := process_group():
        return int(group.get_rank())
    if is_first():
        return 0
    return max(1, launched.world if (launched := current_rank()) else 1)


class Exchange:
    """Brings every rank's generators to rank 0, through torch.distributed's key-value store.

    A collective call would hang the run of anyone who saves only `if rank == 0`.
    """

    def __init__(self, folder: Path) -> None:
        self._prefix = f"nbenv/{folder}"
        self._wait = _WAIT_SECONDS

    def offer(self, step: int, device_types: Collection[str]) -> None:
        if group := process_group():
            _store(group).set(f"{self._prefix}/{step}/{rank()}", json.dumps(capture(device_types)))

    def collect(self, step: int, device_types: Collection[str]) -> dict[str, Any]:
        """Returns the generators of each rank that has offered them in time, with this one's."""
        states = {"0": capture(device_types)}
        if group := process_group():
            store, deadline = _store(group), time.monotonic() + self._wait
            keys = {other: f"{self._prefix}/{step}/{other}" for other in range(1, group.get_world_size())}
            while keys and not store.check(list(keys.values())) and time.monotonic() < deadline:
                time.sleep(0.005)
            for other, key in keys.items():
                if store.check([key]):
                    states[str(other)] = json.loads(store.get(key))
                    store.delete_key(key)
            self._wait = _WAIT_SECONDS if len(states) > len(keys) else _SHORT_WAIT_SECONDS
        return states


def write(folder: Path, states: dict[str, Any]) -> Path:
    (folder / _FILE).write_text(json.dumps(states))
    return folder / _FILE


def read(folder: Path) -> dict[str, Any]:
    """This rank's. Another's would make two ranks draw the same numbers. Raises ValueError for a damaged file."""
    try:
        return dict(json.loads((folder / _FILE).read_bytes()).get(str(rank()), {}))
    except FileNotFoundError:
        return {}


def put_back(states: dict[str, Any]) -> None:
    """Those of libraries that are loaded, and of devices that this machine has."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if "python" in states:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words), gauss))
    if numpy and "numpy" in states:
        numpy.random.set_state(states["numpy"])
    for device_type, text in states.get("torch", {}).items() if torch else ():
        assert torch
        state = torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")
        if device_type == "cpu":
            torch.set_rng_state(state)
        elif device_type in _DEVICE_TYPES and _is_available(torch, device_type):
            with suppress(RuntimeError):  # another vendor's GPU, whose generator differs
                getattr(torch, device_type).set_rng_state(state)


def capture(device_types: Collection[str]) -> dict[str, Any]:
    """It starts no device: only CUDA, if it is running, and those that the state's tensors are on are asked."""
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = json.loads(json.dumps(numpy.random.get_state(legacy=False), default=lambda a: a.tolist()))
    if torch := sys.modules.get("torch"):
        tensors = {kind: getattr(torch, kind).get_rng_state() for kind in _DEVICE_TYPES if kind in device_types}
        if torch.cuda.is_initialized():
            tensors["cuda"] = torch.cuda.get_rng_state()
        tensors["cpu"] = torch.get_rng_state()
        states["torch"] = {kind: bytes(tensor.tolist()).hex() for kind, tensor in tensors.items()}
    return states


def _is_available(torch: Any, device_type: str) -> bool:
    module = torch.backends.mps if device_type == "mps" else getattr(torch, device_type, None)
    return bool(module and module.is_available())


def process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def _store(distributed: Any) -> Any:
    return distributed.distributed_c10d._get_default_store()
