"""Tensors that are spread over the ranks of a run. `torch.distributed.checkpoint` writes and reads them."""

import errno
import pickle
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from nbenv._base.errors import NbenvError, causes
from nbenv._base.modules import is_a
from nbenv._checkpoints.ranks import own_rank, process_group, shared_store
from nbenv._checkpoints.state.state_errors import Misfit

FOLDER = "nbenv-shards"
_WAIT_SECONDS = 300.0
_CANCELLED = ""
# All that the index of a folder of tensors is made of. torch itself would unpickle anything.
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "TensorProperties"),
        *("ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
}


def is_sharded(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


class Writer:
    """One rank's share in a save. The ranks meet in torch.distributed's store, where a wait can have a limit."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self._tensors = tensors
        self._has_told = False

    def write_with_the_others(self, folder: Path) -> list[Path]:
        """On rank 0: tells the other ranks the folder, and returns what all have written."""
        store, folder = shared_store(), (folder / FOLDER).absolute()
        turn, others = self._take_turn(), range(1, process_group().get_world_size())
        deadline, is_ready = time.monotonic() + _WAIT_SECONDS, False
        try:
            while late := [rank for rank in others if store.add(f"nbenv/shards/turn/{rank}", 0) < turn]:
                if time.monotonic() > deadline:
                    raise NbenvError(
                        f"The state is sharded, so every rank has to save, and rank {late[0]} has not begun to in "
                        f"{_WAIT_SECONDS:.0f} s. Call save() on all of them, and not under `if rank == 0`."
                    )
                time.sleep(0.005)
            folder.mkdir()
            is_ready = True
        finally:
            self._tell(turn, str(folder) if is_ready else _CANCELLED)
        self._write(folder)
        names = {path.relative_path for path in _read_index(folder).storage_data.values()}
        if unseen := sorted(name for name in names if not (folder / name).exists()):
            raise OSError(errno.ENOENT, f"another rank wrote {unseen[0]} to a disk that rank 0 does not share")
        return [folder, *sorted(folder.iterdir())]

    def join_rank_0(self) -> None:
        store, key = shared_store(), f"nbenv/shards/folder/{self._take_turn()}/{own_rank()}"
        folder = store.get(key).decode()
        store.delete_key(key)
        if folder != _CANCELLED:
            self._write(Path(folder))

    def cancel(self) -> None:
        if not self._has_told:
            self._tell(self._take_turn(), _CANCELLED)

    def _take_turn(self) -> int:
        """Counts this rank's sharded saves, so that all ranks have the same number for the same one."""
        return int(shared_store().add(f"nbenv/shards/turn/{own_rank()}", 1))

    def _tell(self, turn: int, folder: str) -> None:
        self._has_told = True
        for rank in range(1, process_group().get_world_size()):
            shared_store().set(f"nbenv/shards/folder/{turn}/{rank}", folder)

    def _write(self, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        class Files(dcp.FileSystemWriter):  # type: ignore[misc]
            def write_data(self, *arguments: Any) -> Any:
                try:
                    return super().write_data(*arguments)
                except RuntimeError as error:  # on its way to the other ranks, it would lose its cause
                    raise next((each for each in causes(error) if isinstance(each, OSError)), error) from None

        with _first_failure():
            dcp.save(self._tensors, storage_writer=Files(folder))


@contextmanager
def _first_failure() -> Iterator[None]:
    """Raises the lowest rank's own error. torch gathers them all in one that is not even an Exception."""
    import torch.distributed.checkpoint as dcp

    try:
        yield
    except dcp.CheckpointException as errors:
        raise errors.failures[min(errors.failures)][0] from errors


class Part:
    """This rank's part of a saved tensor. Which part that is depends on the live tensor, so it is read last."""

    def __init__(self, key: str, shape: list[int], dtype: Any) -> None:
        self.key, self._shape, self._dtype = key, tuple(shape), dtype
        self.tensor: Any = None

    def for_the_place_of(self, live: Any) -> Any:
        """Returns the tensor that `read` fills: sharded as `live` is, or else whole."""
        import torch

        if self.tensor is None and is_sharded(live) and live.shape == self._shape:
            self.tensor = torch.empty_like(live.detach(), dtype=self._dtype, device="cpu")
        elif self.tensor is None:
            self.tensor = torch.empty(self._shape, dtype=self._dtype, device="cpu")
        return self.tensor


def laid_out_like(live: Any, saved: Any) -> Any:
    """Returns a whole tensor as this rank's part of it, if the live one is sharded. No other rank is asked."""
    if is_sharded(saved) or not is_sharded(live):
        return saved
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = live.placements if live.shape == saved.shape else [Replicate()] * live.device_mesh.ndim
    return distribute_tensor(saved.detach(), live.device_mesh, placements, src_data_rank=None)


def read(parts: list[Part], folder: Path) -> None:
    """Fills the parts that are wanted. Each rank reads alone, so that none waits for one that has failed."""
    import torch.distributed.checkpoint as dcp

    class Files(dcp.FileSystemReader):  # type: ignore[misc]
        def read_metadata(self, *arguments: Any, **options: Any) -> Any:
            return index

    index = _read_index(folder / FOLDER)
    if tensors := {part.key: part.tensor for part in parts if part.tensor is not None}:
        with _first_failure(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.load(tensors, storage_reader=Files(folder / FOLDER), no_dist=True)


def _read_index(folder: Path) -> Any:
    with (folder / ".metadata").open("rb") as file:
        return _IndexOnly(file).load()


class _IndexOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        torch = sys.modules["torch"]
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # where it was written
            return PurePosixPath
        if name in _INDEX_CLASSES.get(module, ()) or (module == "torch" and type(vars(torch).get(name)) is torch.dtype):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is not data")


def whole(tensor: Any) -> Any:
    """Returns the content of a DTensor that was saved like any other tensor, if rank 0 held all of it."""
    local = tensor._local_tensor
    if local.shape != tensor.shape or any(placement.is_partial() for placement in tensor.placements):
        raise Misfit(
            "its model was sharded, and the earlier nbenv that saved it kept only rank 0's part of each weight. "
            "The other parts were never written, so it cannot be restored"
        )
    return local
