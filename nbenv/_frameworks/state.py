"""The objects of a run, into files and back. Reading runs no code from a file, so only plain data is written."""

from __future__ import annotations

import copy
import errno
import pickle
import sys
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from nbenv._core.system import explain

_WITH_TENSORS, _WITHOUT_TENSORS = "nbenv-state.pt", "nbenv-state.pkl"
# What torch.load(weights_only=True) cannot build is stored as {_KIND: name, "value": something that it can}.
_KIND = "__nbenv__"
_FACTORIES = {kind.__name__: kind for kind in (dict, float, int, list, set, str)}
_PLAIN = (type(None), bool, int, float, str)


class Damaged(Exception):
    """Its message is a clause that says what is wrong with the files."""


class Misfit(Exception):
    """Its message is a clause that says how what was saved differs from the objects."""


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


class State:
    """The objects that a run saves and restores, by name."""

    def __init__(self, objects: object, *, trainable_only: bool = False) -> None:
        """Raises TypeError for what can be seen not to come back exactly."""
        self.objects = _checked(objects)

    def snapshot(self) -> Snapshot:
        """Takes the objects' present state. Under a launcher, every rank that saves calls this."""
        return Snapshot(self.objects)

    def read(self, folder: Path) -> dict[str, Any] | None:
        """Reads what a Snapshot wrote, by name, and changes no object. Returns None if no Snapshot wrote there.

        Raises Damaged, Misfit, MemoryError or OSError. The caller checks the files' checksums meanwhile.
        """
        return read(folder)

    def put_back(self, saved: Mapping[str, Any]) -> None:
        """Restores what `read` returned into the objects, which may keep parts of it. Raises Misfit."""
        put_back(self.objects, saved)


def _checked(state: object) -> Mapping[str, Any]:
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise TypeError(f'state must be a dict, such as {{"model": model}}, not {type(state).__name__}.')
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"The names in state must be strings, not {name!r}.")
        if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
            raise TypeError(f"state[{name!r}] is what a model's state_dict() returned. Give the model itself.")
        if not (is_stateful(value) or isinstance(value, (list, dict))):
            raise TypeError(
                f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. Give an object that "
                "has state_dict() and load_state_dict(), or put the value in a list or a dict."
            )
    return dict(state)


class Snapshot:
    """A run's state as plain data. It shares the tensors' memory, so write it before they change."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.device_types: set[str] = set()
        self.nbytes = 0  # what detach() would add to the RAM in use
        self.is_sharded = False  # every rank has a part to write, so it cannot be written in the background
        self.note: str | None = None  # a sentence for the user, which the caller says once
        self._arrays: list[Any] = []
        self._has_torch_values = False
        self._data = {name: self._plain(value, f"state[{name!r}]") for name, value in state.items()}

    def detach(self) -> None:
        """Copies all that it shares with the objects, so that another thread can write it while they change."""
        self._data, self._arrays = copy.deepcopy((self._data, self._arrays))

    def write_own_part(self) -> None:
        """Writes this rank's shards beside rank 0's, if the state is sharded. Every rank but rank 0 calls this."""

    def cancel(self) -> None:
        """Tells the ranks that wait in `write_own_part` that rank 0 will not write. After `write` it does nothing."""

    def write(self, folder: Path) -> list[Path]:
        """Writes files whose names start with `nbenv-`, and returns all that it has made. Raises OSError."""
        files = [folder / f"nbenv-array-{number}.npy" for number in range(len(self._arrays))]
        for file, array in zip(files, self._arrays, strict=True):
            sys.modules["numpy"].save(file, array, allow_pickle=False)
        file = folder / (_WITH_TENSORS if self._has_torch_values else _WITHOUT_TENSORS)
        if self._has_torch_values:
            _save_with_torch(self._data, file)
        else:
            file.write_bytes(pickle.dumps(self._data, protocol=4))
        return [*files, file]

    def _plain(self, value: Any, where: str) -> Any:
        kind, numpy, torch = type(value), sys.modules.get("numpy"), sys.modules.get("torch")
        if kind in _PLAIN:
            return value
        if torch and isinstance(value, (torch.Tensor, torch.dtype, torch.device, torch.Size, torch.qscheme)):
            self._has_torch_values = True
            if not isinstance(value, torch.Tensor):
                return value
            self.device_types.add(value.device.type)
            return value.cpu() if value.device.type == "xla" else value  # which only torch_xla could load
        if is_stateful(value):
            return self._plain(value.state_dict(), f"{where}.state_dict()")
        if kind in (list, tuple):
            return kind(self._plain(item, f"{where}[{index}]") for index, item in enumerate(value))
        if kind in (dict, OrderedDict, Counter, defaultdict):
            return self._plain_mapping(value, where)
        if kind is set or kind is deque:
            return _tagged(kind.__name__, [self._plain(list(value), where), getattr(value, "maxlen", None)])
        if kind is bytes:
            return _tagged("bytes", value.hex())
        if isinstance(value, PurePath):
            return _tagged("path", str(value))
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufU":
            return _tagged("scalar", [value.dtype.str, value.item()])
        if numpy and kind is numpy.ndarray and not value.dtype.hasobject:
            self._arrays.append(value)
            return _tagged("array", len(self._arrays) - 1)
        raise TypeError(
            f"{where} is a {kind.__module__}.{kind.__qualname__}, which restore() could not rebuild without running "
            "code from the file. Use numbers, strings, lists, dicts, tensors and NumPy arrays, or write it yourself "
            "inside `with checkpoints.saving(step) as folder:`."
        )

    def _plain_mapping(self, value: Any, where: str) -> Any:
        pairs = [(self._plain(k, f"a key of {where}"), self._plain(v, f"{where}[{k!r}]")) for k, v in value.items()]
        if type(value) is OrderedDict and all(type(key) is str for key in value):
            ordered = OrderedDict(pairs)
            if hasattr(value, "_metadata"):  # the versions of a torch module's layers
                vars(ordered)["_metadata"] = value._metadata
            return ordered
        if type(value) is dict and _KIND not in value and all(type(key) in _PLAIN for key in value):
            return dict(pairs)
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return _tagged(type(value).__name__, [pairs, factory])


def read(folder: Path) -> dict[str, Any] | None:
    """What a Snapshot wrote, with its tensors on the CPU, or None if none did. An OSError passes through."""
    file = next((folder / name for name in (_WITH_TENSORS, _WITHOUT_TENSORS) if (folder / name).exists()), None)
    if file is None:
        return None
    try:
        if file.name == _WITH_TENSORS:
            return dict(_rebuild(_load_with_torch(file), folder))
        with file.open("rb") as reader:
            return dict(_rebuild(_DataOnly(reader).load(), folder))
    except ImportError as error:
        raise Misfit(f"it needs {error.name}, which cannot be imported") from error
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENOENT):
            raise
        is_refused = isinstance(error, pickle.UnpicklingError)
        cause = "it is not plain data" if is_refused else explain(error)
        raise Damaged(f"{file.name} cannot be loaded ({cause})") from error


def put_back(state: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Restores in place. What can be seen not to fit is refused before anything has changed."""
    if missing := [name for name in state if name not in saved]:
        raise Misfit(f"it has no {missing[0]!r}, only {', '.join(map(repr, saved))}")
    for name, live in state.items():
        if not isinstance(saved[name], list if isinstance(live, list) else dict) and not is_stateful(live):
            raise Misfit(f"its {name!r} is a {type(saved[name]).__name__}, not a {type(live).__name__}")
    # Objects go first: if one refuses its state, the lists and dicts are still as they were.
    for name in sorted(state, key=lambda name: not is_stateful(state[name])):
        _restored(state[name], saved[name], repr(name))


def _restored(live: Any, saved: Any, where: str) -> Any:
    """`live` with the saved content, where it can take it. Otherwise `saved`."""
    torch = sys.modules.get("torch")
    if is_stateful(live):
        try:
            live.load_state_dict(saved)
        except Exception as error:
            words = " ".join(str(error).split())[:500]
            raise Misfit(f"{where} refused its state ({type(error).__name__}: {words})") from error
    elif isinstance(live, dict) and isinstance(saved, dict):
        _require_nothing_dropped([value for key, value in live.items() if key not in saved], where)
        content = {key: _restored(live.get(key), value, f"{where}[{key!r}]") for key, value in saved.items()}
        live.clear()
        for key, value in content.items():  # not update(), with which a Counter would add
            live[key] = value
    elif isinstance(live, (list, tuple)) and isinstance(saved, (list, tuple)):
        _require_nothing_dropped(live[len(saved) :], where)
        items = [_restored(live[n] if n < len(live) else None, item, f"{where}[{n}]") for n, item in enumerate(saved)]
        if isinstance(live, tuple) or isinstance(saved, tuple):
            return type(saved)(items)
        live[:] = items
    elif torch and isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        if not (live.requires_grad and live.is_leaf):
            return saved.to(live.device)
        if live.shape != saved.shape:
            raise Misfit(f"{where} has the shape {tuple(saved.shape)}, not {tuple(live.shape)}")
        live.detach().copy_(saved.detach())  # an optimizer holds this very tensor
    else:
        return saved
    return live


def _require_nothing_dropped(values: Any, where: str) -> None:
    if any(map(is_stateful, values)):
        raise Misfit(f"it has no state for one of the objects in {where}")


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {_KIND: kind, "value": value}


def _rebuild(value: Any, folder: Path) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_rebuild(item, folder) for item in value)
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        value.update({key: _rebuild(item, folder) for key, item in value.items()})
        return value
    kind, content = value[_KIND], _rebuild(value["value"], folder)
    if kind in ("scalar", "array"):
        import numpy

        if kind == "scalar":
            return numpy.dtype(content[0]).type(content[1])
        return numpy.load(folder / f"nbenv-array-{int(content)}.npy", allow_pickle=False)
    builders: dict[str, Any] = {
        "set": lambda: set(content[0]),
        "deque": lambda: deque(*content),
        "bytes": lambda: bytes.fromhex(content),
        "path": lambda: Path(content),
        "dict": lambda: dict(content[0]),
        "OrderedDict": lambda: OrderedDict(content[0]),
        "Counter": lambda: Counter(dict(content[0])),
        "defaultdict": lambda: defaultdict(_FACTORIES.get(content[1]), content[0]),
    }
    return builders[kind]()


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("collections", "OrderedDict"):
            raise pickle.UnpicklingError(f"{module}.{name} is not data")
        return OrderedDict


def _save_with_torch(data: object, file: Path) -> None:
    import torch

    try:
        torch.save(data, file)
    except RuntimeError:
        # torch's own writer hides the system's reason, such as a full disk. It is the faster, so it is tried first.
        with file.open("wb") as writer:
            try:
                torch.save(data, writer)
            except RuntimeError as error:
                raise (error.__context__ or error) from None
    find_unsafe = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", lambda file: ())  # from torch 2.6
    if unsafe := find_unsafe(file):
        raise TypeError(
            f"The state holds a {unsafe[0]}, which restore() would refuse to load. "
            "If you trust it, pass it to `torch.serialization.add_safe_globals()` first."
        )


def _load_with_torch(file: Path) -> Any:
    import torch

    with zipfile.ZipFile(file) as archive:  # torch writes checksums, unless told not to, but never checks them
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile("a checksum is wrong")
    return torch.load(file, map_location="cpu", weights_only=True)
