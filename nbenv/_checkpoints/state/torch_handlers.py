"""Handlers for torch's tensors and generators."""

import io
import sys
import zlib
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.ranks import process_group
from nbenv._checkpoints.state import global_rng, shards
from nbenv._checkpoints.state.array_file import Stored
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import require_same_shape
from nbenv._checkpoints.state.state_file import require_loadable
from nbenv._checkpoints.state.tensor_copies import deep_copy
from nbenv._checkpoints.state.walk import Handler, Pending, Restorer, Saver
from nbenv._machine.devices import started_frameworks

_FINGERPRINT_BLOCKS = 1024


def is_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_dense(tensor: Any) -> bool:
    """Whether it is a block of ordinary numbers."""
    torch = sys.modules["torch"]
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return not is_special and tensor.layout is torch.strided


def has_address(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type != "xla"
    return bool(is_plain and is_dense(tensor) and tensor.numel())


def is_slice(tensor: Any) -> bool:
    return has_address(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()


def _memory_of(tensor: Any) -> tuple[object, int]:
    """Returns something that tensors have in common if they share memory, and this one's offset there."""
    if has_address(tensor):
        return (tensor.device, tensor.untyped_storage().data_ptr()), tensor.storage_offset()
    return id(tensor), 0


def claim(live: Any, saved: Any) -> tuple[Any, object]:
    """Returns the memory that filling `live` writes to, and its source. Views that were saved as such agree on that."""
    (memory, offset), (source, saved_offset) = _memory_of(live), _memory_of(saved)
    if is_slice(live) and not is_slice(saved):  # it was saved by itself, and so overlapped no other
        return (memory, offset, live.shape, live.stride()), source
    return memory, (source, saved_offset - offset)


def _fill(live: Any, saved: Any) -> None:
    with sys.modules["torch"].inference_mode(live.is_inference()):
        live.detach().copy_(saved.detach())


class Tensors(Handler):
    def takes(self, value: Any) -> bool:
        return is_tensor(value) and not shards.is_sharded(value)

    def can_fill(self, value: Any) -> bool:
        if not (is_dense(value) and value.is_leaf):
            return False
        return all(stride or size <= 1 for size, stride in zip(value.shape, value.stride(), strict=True))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        torch = sys.modules["torch"]
        if type(value).__name__ == "ShardedTensor":
            raise TypeError(
                f"{path} is a ShardedTensor, which cannot be restored. Give FSDP a device_mesh, with which it makes "
                "DTensors, or leave its state_dict_type as it was."
            )
        if value.is_meta or torch.nn.parameter.is_lazy(value):
            if saver.is_trial:  # it may yet be given its values
                return None
            raise TypeError(
                f"{path} has no values: it is on the meta device, or in a lazy layer that has not run. "
                "If it is a frozen weight, trainable_only=True leaves it out."
            )
        if saver.is_trial and type(value) not in (torch.Tensor, torch.nn.Parameter, *saver.checked_types):
            torch.save(value, file := io.BytesIO())
            file.seek(0)
            require_loadable(file, path.text)
            saver.checked_types.add(type(value))
        if not path.in_object and is_slice(value):
            saver.note_slice(value, path)
        saver.needs_torch = True
        if value.device.type != "cpu" and not path.in_object:
            saver.notes.devices[path.text] = str(value.device)
        if value.device.type == "xla":  # only torch_xla could load it as it is
            saver.other_bytes += value.nbytes
            saver.on_xla.append(value)
        else:
            saver.tensors.append(value)
        return value

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        if not is_tensor(live):
            device = device_named(restorer.notes.devices.get(path.text))
            return saved if path.is_lent else own_copy(saved, device, restorer.copied_storages)
        saved = shards.laid_out_like(live, saved)
        if path.in_object:
            return saved if path.is_lent else own_copy(saved, None, restorer.copied_storages)
        if live.requires_grad and live.is_leaf:  # an optimizer holds this very tensor
            require_same_shape(live.shape, saved.shape, path.short)
        else:
            fits = self.can_fill(live) and is_dense(saved) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
            fits = fits and (not is_slice(live) or restorer.may_fill_slice(live))
            if not (fits and restorer.may_fill(path, *claim(live, saved))):
                return own_copy(saved, None if live.is_meta else live.device, restorer.copied_storages)
        restorer.change_later(_fill, live, saved)
        return live


def device_named(name: str | None) -> Any:
    """Returns the device that a tensor was on, or this rank's of that type. None if the machine has no such."""
    torch = sys.modules["torch"]
    kind, _, index = (name or "").partition(":")
    if kind == "xla":
        return sys.modules["torch_xla"].device() if started_frameworks.xla_is_started() else None
    if not global_rng.is_available(torch, kind):
        return None
    is_there = index and not process_group() and int(index) < getattr(torch, kind).device_count()
    return torch.device(name if is_there else kind)


def own_copy(tensor: Any, device: Any, storages: dict[Any, Any]) -> Any:
    """Copies a tensor out of its file, straight to a device. With the same `storages`, views stay so on the CPU."""
    if device is None or device == tensor.device:
        is_in_the_file = tensor.device.type == "cpu" and tensor.is_leaf and not shards.is_sharded(tensor)
        return deep_copy(tensor, storages) if is_in_the_file else tensor
    torch, moved = sys.modules["torch"], tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(moved, tensor.requires_grad)
    return moved.requires_grad_(tensor.requires_grad)


class Shards(Tensors):
    """DTensors, of which each rank holds a part. They are stored apart from the rest."""

    name = "shard"

    def takes(self, value: Any) -> bool:
        return shards.is_sharded(value)

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        if any(placement.is_partial() for placement in value.placements):
            raise TypeError(f"{path} is a DTensor whose parts have yet to be summed. Save its full_tensor().")
        saver.needs_torch = True
        saver.other_bytes += value.nbytes
        saver.shards[path.text] = value.detach()
        return self.tagged([path.text, list(value.shape), value.dtype])

    def load(self, content: Any, stored: Stored) -> Any:
        stored.shards.append(part := shards.Part(*content))
        return Pending(self.name, part)

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        return super().restore(live, saved.for_the_place_of(live), path, restorer)


class Descriptions(Handler):
    """The values that describe a tensor, which torch stores itself."""

    def takes(self, value: Any) -> bool:
        return any(is_a(value, "torch", name) for name in ("dtype", "device", "Size", "qscheme"))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        saver.needs_torch = True
        return value


class Generators(Handler):
    name, is_generator = "torch generator", True

    def takes(self, value: Any) -> bool:
        return is_a(value, "torch", "Generator")

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return self.tagged([str(value.device), global_rng.to_text(value.get_state())])

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        import torch

        device, text = saved
        if not self.takes(live):
            live = torch.Generator(device_named(device) or "cpu")
        if live.device.type == device.partition(":")[0]:
            restorer.load_later(path, live.set_state, global_rng.from_text(text))
        else:  # another kind of device draws by another algorithm
            restorer.kept.append(path.text)
        return live


def fingerprint(weight: Any) -> str:
    """Returns a checksum of a weight. It is summed where it is, in whole numbers, so every device gives the same."""
    torch = sys.modules["torch"]
    description = f"{weight.dtype}{tuple(weight.shape)}"
    weight = weight.data.full_tensor() if shards.is_sharded(weight) else weight.data
    if hasattr(weight, "__tensor_flatten__"):  # a quantized one, which is made of other tensors
        description += "".join(fingerprint(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])
    elif not weight.is_meta:
        weight = weight.cpu() if weight.device.type == "xla" else weight
        content = weight.contiguous().reshape(-1).view(torch.uint8)
        if content.storage_offset() % 8:
            content = content.clone()
        whole = len(content) - len(content) % (8 * _FINGERPRINT_BLOCKS)
        sums = content[:whole].view(torch.int64).view(_FINGERPRINT_BLOCKS, whole // 8 // _FINGERPRINT_BLOCKS).sum(1)
        description += f"{sums.tolist()}{content[whole:].tolist()}"
    return f"{zlib.crc32(description.encode()):08x}"
