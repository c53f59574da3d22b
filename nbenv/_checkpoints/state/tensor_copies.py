"""Copies torch's tensors by their memory, so that tied weights stay tied and a slice costs only its own size."""

import copy
import ctypes
import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from nbenv._checkpoints.state.buffers import Need

_MOST = 0.9  # of a storage
_MOST_COMPARED = 100_000  # values


class TensorCopies:
    """The tensors of one snapshot. Each method that copies returns the copies, by the id of each tensor."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._by_storage: dict[tuple[Any, ...], list[Any]] = {}
        self._unusual: list[Any] = []
        for tensor in tensors:
            if _is_plain(tensor) and tensor.numel() > 0:
                storage = tensor.untyped_storage()
                self._by_storage.setdefault((tensor.device, storage.data_ptr(), tensor.dtype), []).append(tensor)
            else:
                self._unusual.append(tensor)
        self.unbuffered_bytes = sum(map(_bytes_of, self._unusual))

    @property
    def needs(self) -> list[Need]:
        return [Need(_new_storage, tied[0].untyped_storage().nbytes()) for tied in self._by_storage.values()]

    def cut_out_slices(self) -> dict[int, Any]:
        """Copies the slices whose larger tensor is not here, since torch would write all of that."""
        copies = {id(each): _empty_like(each) for each in self._unusual if _is_plain(each) and not each.numel()}
        self._unusual = [each for each in self._unusual if id(each) not in copies]
        for key, tied in list(self._by_storage.items()):
            if cut := _cut_out(tied):
                copies |= cut
                del self._by_storage[key]
        return copies

    def copy_into(self, storages: list[Any]) -> dict[int, Any]:
        copies = {id(tensor): _copy_of_unusual(tensor) for tensor in self._unusual}
        for tied, storage in zip(self._by_storage.values(), storages, strict=True):
            storage.copy_(tied[0].untyped_storage())
            copies |= {id(each): _view(each, storage, each.storage_offset(), each.stride()) for each in tied}
        return copies


def fetch_from_xla(tensors: list[Any]) -> dict[int, Any]:
    """Copies tensors to the CPU at once, since torch_xla runs a graph and makes a transfer for each call."""
    if not tensors:
        return {}
    copies = sys.modules["torch_xla"]._XLAC._xla_get_cpu_tensors([each.detach() for each in tensors])
    return {
        id(each): made.detach().requires_grad_(each.requires_grad) for each, made in zip(tensors, copies, strict=True)
    }


def write_to_each_page(storage: Any) -> None:
    """Has the system provide a new storage's RAM, which takes several times as long as a copy into it."""
    ctypes.memset(storage.data_ptr(), 0, storage.nbytes())


def _cut_out(tied: list[Any]) -> dict[int, Any]:
    """Copies the views of one storage, unless they use most of it. If any two overlap, they stay views of one."""
    whole = tied[0].untyped_storage().nbytes()
    if any(each.is_contiguous() and each.nbytes >= _MOST * whole for each in tied):
        return {}
    views = list({_place_of(each): each for each in tied}.values())
    used = sum(each.nbytes for each in views)
    # Closing the gaps between a tensor's values can change how a sum of them is rounded, so it must save much.
    is_worth_it = used < _MOST * whole if all(map(_has_no_gaps, views)) else used < whole / 2
    if is_worth_it and not _overlap(views):
        own = {_place_of(each): _on_the_cpu(each.detach()) for each in views}
        copies = [(each, own[_place_of(each)]) for each in tied]
        return {id(each): _view(each, made.untyped_storage(), 0, made.stride()) for each, made in copies}
    starts, ends = zip(*map(_span_of, views), strict=True)
    first = min(starts)
    stretch = tied[0].detach().as_strided([max(ends) - first], [1], first)
    if stretch.nbytes >= _MOST * whole:
        return {}
    storage = _on_the_cpu(stretch).untyped_storage()
    return {id(each): _view(each, storage, each.storage_offset() - first, each.stride()) for each in tied}


def keeps_its_strides(tensor: Any) -> bool:
    """Whether a tensor is saved with the strides that it has."""
    return bool(_has_no_gaps(tensor) or tensor.nbytes >= tensor.untyped_storage().nbytes() / 2)


def _has_no_gaps(tensor: Any) -> bool:
    start, end = _span_of(tensor)
    return bool(end - start == tensor.numel())


def _overlap(views: list[Any]) -> bool:
    """Whether two values may be in one place. Large views that lie through each other are taken to be so."""
    if any(0 in each.stride() and not each.is_contiguous() for each in views):
        return True
    if not any(start < end for (_, end), (start, _) in pairwise(sorted(map(_span_of, views)))):
        return False
    if sum(each.numel() for each in views) > _MOST_COMPARED:
        return True
    places = [place for each in views for place in _places_of_values(each)]
    return len(set(places)) < len(places)


def _places_of_values(tensor: Any) -> list[int]:
    places = [tensor.storage_offset()]
    for length, step in zip(tensor.shape, tensor.stride(), strict=True):
        places = [place + index * step for place in places for index in range(length)]
    return places


def _place_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _span_of(tensor: Any) -> tuple[int, int]:
    start, shape, strides = _place_of(tensor)
    return start, start + 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))


def _on_the_cpu(tensor: Any) -> Any:
    return tensor.to("cpu", copy=True)


def _is_plain(tensor: Any) -> bool:
    """Whether a storage, and a way to view it, is all that there is to a tensor."""
    torch = sys.modules["torch"]
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not is_special


def _bytes_of(tensor: Any) -> int:
    is_sparse = tensor.layout is not sys.modules["torch"].strided and not tensor.is_nested
    # A sparse tensor has at most an index of 8 bytes for each dimension of each value.
    return int(tensor._nnz() * (tensor.element_size() + 8 * tensor.ndim) if is_sparse else tensor.nbytes)


def _new_storage(nbytes: int) -> Any:
    return sys.modules["torch"].UntypedStorage(nbytes, device="cpu")


def _empty_like(tensor: Any) -> Any:
    return _view(tensor, _new_storage(0), 0, tensor.stride())


def _view(like: Any, storage: Any, offset: int, strides: tuple[int, ...]) -> Any:
    torch = sys.modules["torch"]
    view = torch.empty(0, dtype=like.dtype, device="cpu")
    view.set_(storage, offset, like.shape, strides)
    if type(like) is torch.nn.Parameter:
        return torch.nn.Parameter(view, like.requires_grad)
    return view.requires_grad_(like.requires_grad)


def _copy_of_unusual(tensor: Any) -> Any:
    if tensor.is_leaf:
        return deep_copy(tensor, {}) if tensor.device.type == "cpu" else tensor.cpu()
    return _on_the_cpu(tensor.detach()).requires_grad_()


def deep_copy(tensor: Any, storages: dict[Any, Any]) -> Any:
    """Copies a tensor with all that it has. With the same `storages`, views of one tensor stay so."""
    torch = sys.modules["torch"]
    if tensor.is_nested or tensor.layout not in (torch.strided, torch.sparse_coo):  # which deepcopy() refuses
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) or hasattr(tensor, "__tensor_flatten__"):
        return copy.deepcopy(tensor, storages)
    values = copy.deepcopy(tensor.as_subclass(torch.Tensor).detach(), storages)  # deepcopy() refuses most subclasses
    made = values.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
    vars(made).update(copy.deepcopy(vars(tensor), storages))
    return made
