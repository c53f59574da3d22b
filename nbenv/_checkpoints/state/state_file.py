"""The file that holds a state's plain data and its torch tensors, and what a failure to read any of its files means.

    nbenv-state.pt      the state by name, as `torch.load` reads it, or else `nbenv-state.pkl`, a pickle of plain data
    nbenv-array-0.npy   the other frameworks' arrays, which array_file.py describes
    nbenv-shards/       the DTensors, as `torch.distributed.checkpoint` writes them

A value that is not plain data is `{"__nbenv__": kind, "value": data}`. The dict's attribute `_notes` has which places
held objects, their devices, and what the run had deleted. A `state_dict()` that lacks some weights has their
fingerprints in `_left_out`, and loads with `strict=False`. A loop adds each torch model that it has changed, under
its variable's name, and the entry "nbenv loop", with its positions and the record of its variables.
"""

import errno
import math
import mmap
import os
import pickle
import pickletools
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbenv._base.errors import explain
from nbenv._base.modules import is_a
from nbenv._base.words import with_article
from nbenv._checkpoints.state import global_rng, shards
from nbenv._checkpoints.state.array_file import Stored
from nbenv._checkpoints.state.key_paths import Notes, SavedState
from nbenv._checkpoints.state.rows import DataOnly
from nbenv._checkpoints.state.state_errors import Damaged, Misfit, is_out_of_memory
from nbenv._checkpoints.state.walk import KIND, Handlers, are_plain

_WITH_TENSORS, _WITHOUT_TENSORS = "nbenv-state.pt", "nbenv-state.pkl"


def write(data: dict[str, Any], notes: Notes, folder: Path, *, with_torch: bool) -> Path:
    # The notes are an attribute, so that whoever loads the file by hand finds only the state's own names.
    content = OrderedDict(data)
    vars(content)["_notes"] = dict(vars(notes))
    if with_torch:
        _save_with_torch(content, folder / _WITH_TENSORS)
        return folder / _WITH_TENSORS
    (folder / _WITHOUT_TENSORS).write_bytes(pickle.dumps(content, protocol=4))
    return folder / _WITHOUT_TENSORS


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
    require_loadable(file, "The state")


def require_loadable(file: Any, what: str) -> None:
    """Raises TypeError if torch has saved something there that it would not load as data."""
    import torch

    find_unsafe = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", lambda file: ())  # from torch 2.6
    try:
        unsafe = find_unsafe(file)
    except pickle.UnpicklingError as error:  # such as for a number with more than 600 digits
        raise TypeError(f"{what} holds a value that torch saves, but does not load ({explain(error)}).") from None
    if unsafe:
        raise TypeError(
            f"{what} holds {with_article(unsafe[0])}, which restore() would refuse to load. "
            "If you trust it, pass it to `torch.serialization.add_safe_globals()` first."
        )


class Reader(Stored):
    """Reads one checkpoint's state, with its tensors on the CPU. They are mapped from the file, so keep only copies."""

    def __init__(self, handlers: Handlers, folder: Path) -> None:
        super().__init__(folder)
        self._handlers = handlers
        self._tensors: list[Any] = []
        # By id: the data, which is kept so that the id stays its own, and its value.
        self._loaded: dict[int, tuple[Any, Any]] = {}

    def read(self) -> SavedState | None:
        self.file = next((name for name in (_WITH_TENSORS, _WITHOUT_TENSORS) if (self.folder / name).exists()), "")
        if not self.file:
            return None
        with self._naming_the_fault():
            data = self._unpickle()
            saved = SavedState({name: self._load(value) for name, value in data.items()})
            saved.notes = Notes(**data._notes) if hasattr(data, "_notes") else None
            saved.mapped = self._tensors
            saved.held = global_rng.read_held(self.folder)
        return saved

    def read_shards(self) -> None:
        self.file = shards.FOLDER
        with self._naming_the_fault():
            shards.read(self.shards, self.folder)

    def _unpickle(self) -> Any:
        if self.file == _WITHOUT_TENSORS:
            with (self.folder / self.file).open("rb") as reader:
                return DataOnly(reader).load()
        return _load_with_torch(self.folder / self.file)

    def _load(self, data: Any) -> Any:
        """Turns plain data back into values. What was stored once for two places is one value again."""
        if not isinstance(data, (dict, list, tuple)):
            value = shards.whole(data) if shards.is_sharded(data) else data
            self._tensors += [value] if is_a(value, "torch", "Tensor") else []
            return value
        if id(data) not in self._loaded:
            self._loaded[id(data)] = data, self._load_container(data)
        return self._loaded[id(data)][1]

    def _load_container(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data if are_plain(data) else type(data)(map(self._load, data))
        if KIND not in data:
            data.update({key: self._load(value) for key, value in data.items()})
            return data
        if data[KIND] not in self._handlers.named:
            raise ValueError(f"a value of the unknown kind {data[KIND]!r}")
        return self._handlers.named[data[KIND]].load(self._load(data["value"]), self)

    @contextmanager
    def _naming_the_fault(self) -> Iterator[None]:
        """Blames the file only for what is not the fault of the machine: a library, its RAM or its disk."""
        try:
            yield
        except Misfit:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                if not _asks_for_too_much(self.folder / self.file, error):
                    raise MemoryError(f"There is not enough memory to read {self.file}.") from error
                cause = "it claims to hold more than it does"
            elif isinstance(error, ImportError):
                raise Misfit(f"it needs {error.name}, which cannot be imported") from error
            elif isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENOENT):
                raise
            else:
                cause = "it is not plain data" if isinstance(error, pickle.UnpicklingError) else explain(error)
            raise Damaged(f"{self.file} cannot be loaded ({cause})") from error


def _load_with_torch(file: Path, *, is_mapped: bool = os.name == "posix") -> Any:
    """Windows could not delete a file that is mapped."""
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=is_mapped)
    except RuntimeError:
        if not is_mapped:
            raise
        return _load_with_torch(file, is_mapped=False)  # not every file system can, and that is no damage
    except pickle.UnpicklingError as error:
        if "DTensor" not in str(error):
            raise
    import torch.distributed.tensor  # which allows them, so that `shards.whole` can judge them

    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_mapped)


def _asks_for_too_much(file: Path, error: Any) -> bool:
    """Whether memory ran out because a size in the file is garbage. Only on evidence."""
    if file.suffix == ".npy" and hasattr(error, "shape"):
        return bool(math.prod(error.shape) * error.dtype.itemsize > file.stat().st_size)
    if file.suffix == ".pt" and (asked := re.search(r"allocate (\d+) bytes", str(error))):
        return int(asked[1]) > max(file.stat().st_size, 1 << 20)
    if file.suffix == ".pkl":
        try:
            with file.open("rb") as reader, mmap.mmap(reader.fileno(), 0, access=mmap.ACCESS_READ) as content:
                for _ in pickletools.genops(content):  # type: ignore[arg-type]
                    pass
        except (ValueError, OverflowError):
            return True
        except (MemoryError, OSError):
            return False
    return False
