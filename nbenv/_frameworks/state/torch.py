"""Handlers for torch's tensors, generators, modules and optimizers."""

from __future__ import annotations

import io
import sys
import zlib
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from nbenv._frameworks import generators
from nbenv._frameworks.state import frozen, shards
from nbenv._frameworks.state.array_file import Stored
from nbenv._frameworks.state.errors import Misfit, require_same_names, require_same_shape
from nbenv._frameworks.state.files import require_loadable
from nbenv._frameworks.state.objects import STATE_DICT, Stateful
from nbenv._frameworks.state.places import Place
from nbenv._frameworks.state.walk import Handler, Pending, Restorer, Saver

# What torch.compile, DataParallel and DDP, FSDP and activation checkpointing call the module that they wrap.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FINGERPRINT_BLOCKS = 1024


def _is_a(value: object, *names: str) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, tuple(getattr(torch, name) for name in names)))


def _is_dense(tensor: Any) -> bool:
    """Whether it is a block of ordinary numbers."""
    is_special = (
        tensor.is_nested or tensor.is_quantized or tensor.is_meta or sys.modules["torch"].nn.parameter.is_lazy(tensor)
    )
    return not is_special and tensor.layout is sys.modules["torch"].strided


def _memory_of(tensor: Any) -> tuple[object, int]:
    """Returns something that tensors have in common if they share memory, and this one's offset there."""
    torch = sys.modules["torch"]
    has_address = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type != "xla"
    if has_address and _is_dense(tensor) and tensor.numel():
        return (tensor.device, tensor.untyped_storage().data_ptr()), tensor.storage_offset()
    return id(tensor), 0


def _claim(live: Any, saved: Any) -> tuple[Any, object]:
    """Returns the memory that filling `live` writes to, and its source. Views that were saved as such agree on that."""
    (memory, offset), (source, saved_offset) = _memory_of(live), _memory_of(saved)
    return memory, (source, saved_offset - offset)


def _fill(live: Any, saved: Any) -> None:
    with sys.modules["torch"].inference_mode(live.is_inference()):
        live.detach().copy_(saved.detach())


class Tensors(Handler):
    def takes(self, value: Any) -> bool:
        return _is_a(value, "Tensor") and not shards.is_sharded(value)

    def can_fill(self, value: Any) -> bool:
        if not (_is_dense(value) and value.is_leaf):
            return False
        return all(stride or size <= 1 for size, stride in zip(value.shape, value.stride(), strict=True))

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        torch = sys.modules["torch"]
        if value.is_meta or torch.nn.parameter.is_lazy(value):
            if saver.is_trial:  # it may yet be given its values
                return None
            raise TypeError(
                f"{place} has no values: it is on the meta device, or in a lazy layer that has not run. "
                "If it is a frozen weight, trainable_only=True leaves it out."
            )
        if saver.is_trial and type(value) not in (torch.Tensor, torch.nn.Parameter, *saver.checked_types):
            torch.save(value, file := io.BytesIO())
            file.seek(0)
            require_loadable(file, place.text)
            saver.checked_types.add(type(value))
        saver.needs_torch = True
        saver.device_types.add(value.device.type)
        if value.device.type != "cpu" and not place.in_object:
            saver.notes.devices[place.text] = str(value.device)
        if value.device.type == "xla" and not saver.is_trial:
            return value.cpu()  # only torch_xla could load it otherwise
        saver.tensors.append(value)
        return value

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        if not _is_a(live, "Tensor"):
            return _moved(saved, _device_named(restorer.notes.devices.get(place.text)))
        saved = shards.laid_out_like(live, saved)
        if place.in_object:
            return saved
        if live.requires_grad and live.is_leaf:  # an optimizer holds this very tensor
            require_same_shape(live.shape, saved.shape, place.short)
        else:
            fits = self.can_fill(live) and _is_dense(saved) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
            if not (fits and restorer.may_fill(place, *_claim(live, saved))):
                return _moved(saved, None if live.is_meta else live.device)
        restorer.change_later(_fill, live, saved)
        return live


def _device_named(name: str | None) -> Any:
    """Returns the device that a tensor was on, or this rank's of that type. None if the machine has no such."""
    torch = sys.modules["torch"]
    kind, _, index = (name or "").partition(":")
    if kind == "xla":
        return sys.modules["torch_xla"].device() if "torch_xla" in sys.modules else None
    if not generators.is_available(torch, kind):
        return None
    is_there = index and not generators.process_group() and int(index) < getattr(torch, kind).device_count()
    return torch.device(name if is_there else kind)


def _moved(tensor: Any, device: Any) -> Any:
    if device is None or device == tensor.device:
        return tensor
    torch, moved = sys.modules["torch"], tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(moved, tensor.requires_grad)
    return moved.requires_grad_(tensor.requires_grad)


class Shards(Tensors):
    """DTensors, of which each rank holds a part. They are stored apart from the rest."""

    name = "shard"

    def takes(self, value: Any) -> bool:
        return shards.is_sharded(value)

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        if any(placement.is_partial() for placement in value.placements):
            raise TypeError(f"{place} is a DTensor whose parts have yet to be summed. Save its full_tensor().")
        saver.needs_torch = True
        saver.device_types.add(value.device.type)
        saver.shards[place.text] = value.detach()
        return self.tagged([place.text, list(value.shape), value.dtype])

    def load(self, content: Any, stored: Stored) -> Any:
        stored.shards.append(part := shards.Part(*content))
        return Pending(self.name, part)

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        return super().restore(live, saved.for_the_place_of(live), place, restorer)


class Descriptions(Handler):
    """The values that describe a tensor, which torch stores itself."""

    def takes(self, value: Any) -> bool:
        return _is_a(value, "dtype", "device", "Size", "qscheme")

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        saver.needs_torch = True
        return value


class Generators(Handler):
    name, is_generator = "torch generator", True

    def takes(self, value: Any) -> bool:
        return _is_a(value, "Generator")

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        return self.tagged([str(value.device), generators.to_text(value.get_state())])

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        import torch

        device, text = saved
        if not self.takes(live):
            live = torch.Generator(_device_named(device) or "cpu")
        if live.device.type == device.partition(":")[0]:
            restorer.load_later(place, live.set_state, generators.from_text(text))
        else:  # another kind of device draws by another algorithm
            restorer.kept.append(place.text)
        return live


class Modules(Stateful):
    """Their weights are stored under the names that they have, and are renamed if a wrapper has come or gone."""

    def takes(self, value: Any) -> bool:
        return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)

    def is_loader(self, value: Any) -> bool:
        return False  # though a Sequential can be iterated

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        weights = _weights_of(value)
        names = [name for name, weight in weights.items() if not weight.requires_grad]
        base = frozen.left_out(weights, names, _fingerprint, place, saver)
        content = self.early_state(value) if saver.is_trial else value.state_dict()
        if base is None or content is None:
            return saver.save(content, place.inside(STATE_DICT))
        left_out = set(names if saver.is_trial else base)
        kept = OrderedDict((key, item) for key, item in content.items() if not _is_part_of(key, left_out))
        vars(kept).update(getattr(content, "__dict__", {}))
        data = saver.save(kept, place.inside(STATE_DICT))
        data._left_out = base
        return data

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        pattern = self.pattern(live)
        if not (isinstance(pattern, dict) and isinstance(saved, dict)):
            return super().restore(live, saved, place, restorer)
        base = getattr(saved, "_left_out", None)
        frozen.require_same_base(_weights_of(live), base, _fingerprint, place, restorer)
        wanted = [key for key in pattern if not (base and _is_part_of(key, base))]
        saved = _renamed(saved, wanted, getattr(pattern, "_metadata", {}))
        if base:
            require_same_names(set(wanted), set(saved), place)
        for key, tensor in pattern.items():
            if _is_a(tensor, "Tensor"):
                restorer.reserve(*_claim(tensor, saved[key] if _is_a(saved.get(key), "Tensor") else tensor))
        content = restorer.restore(pattern, saved, place.inside(STATE_DICT))
        restorer.load_later(
            place, (lambda part: live.load_state_dict(part, strict=False)) if base else live.load_state_dict, content
        )
        return live


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _weights_of(module: Any) -> dict[str, Any]:
    """Returns the parameters by the names that they have without wrappers, or none if those names are ambiguous."""
    named = dict(module.named_parameters(remove_duplicate=False))
    weights = {_unwrapped(name): weight for name, weight in named.items()}
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    return {name: each for name, each in weights.items() if not is_lazy(each)} if len(weights) == len(named) else {}


def _is_part_of(key: str, weights: Iterable[str]) -> bool:
    """A quantized weight has further entries, such as `weight.absmax`."""
    name = _unwrapped(key)
    return any(name.rsplit(".", parts)[0] in weights for parts in (0, 1, 2))


def _renamed(saved: Any, wanted: list[str], layers: Iterable[str]) -> Any:
    """Returns a state_dict with the keys that the live module has for the same weights."""
    if not all(isinstance(key, str) for key in (*saved, *wanted)) or set(saved) == set(wanted):
        return saved
    names = {_unwrapped(key): key for key in wanted}
    if len(names) < len(wanted) or len(set(map(_unwrapped, saved))) < len(saved):
        return saved
    renamed = OrderedDict((names.get(_unwrapped(key), key), item) for key, item in saved.items())
    # A wrapper comes before what it wraps, so the version that is left for each name is the real layer's.
    versions = {_unwrapped(layer): version for layer, version in getattr(saved, "_metadata", {}).items()}
    vars(renamed)["_metadata"] = {layer: versions.get(_unwrapped(layer), {}) for layer in layers}
    return renamed


def _fingerprint(weight: Any) -> str:
    """Returns a checksum of a weight. It is summed where it is, in whole numbers, so every device gives the same."""
    torch = sys.modules["torch"]
    description = f"{weight.dtype}{tuple(weight.shape)}"
    weight = weight.data.full_tensor() if shards.is_sharded(weight) else weight.data
    if hasattr(weight, "__tensor_flatten__"):  # a quantized one, which is made of other tensors
        description += "".join(_fingerprint(getattr(weight, name)) for name in weight.__tensor_flatten__()[0])
    elif not weight.is_meta:
        weight = weight.cpu() if weight.device.type == "xla" else weight
        content = weight.to_dense().contiguous().reshape(-1).view(torch.uint8)
        if content.storage_offset() % 8:
            content = content.clone()
        whole = len(content) - len(content) % (8 * _FINGERPRINT_BLOCKS)
        sums = content[:whole].view(torch.int64).view(_FINGERPRINT_BLOCKS, whole // 8 // _FINGERPRINT_BLOCKS).sum(1)
        description += f"{sums.tolist()}{content[whole:].tolist()}"
    return f"{zlib.crc32(description.encode()):08x}"


class Optimizers(Stateful):
    def takes(self, value: Any) -> bool:
        return "torch" in sys.modules and isinstance(value, sys.modules["torch"].optim.Optimizer)

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        group = generators.process_group()
        if group and group.get_world_size() > 1 and any(map(_is_flattened, _parameters_of(value))):
            raise TypeError(
                f"{place} belongs to a FullyShardedDataParallel model, so its state_dict() holds only this rank's "
                "part, without saying which. Shard the model with `torch.distributed.fsdp.fully_shard` instead."
            )
        return super().save(value, place, saver)

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        parameters = _parameters_of(live)
        if not any(map(shards.is_sharded, parameters)):
            return super().restore(live, saved, place, restorer)
        try:
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            by_number = dict(zip(numbers, parameters, strict=True))
            pattern = {
                number: {name: by_number[number] for name in state if name != "step"}
                for number, state in saved["state"].items()
            }
        except (KeyError, TypeError, ValueError):
            raise Misfit(f"its {place.short} is not the state of an optimizer of these parameters") from None
        # A new optimizer has no state yet. Each weight's is to be sharded as that weight is.
        content = restorer.restore({"state": pattern}, saved, place.inside(STATE_DICT))
        restorer.load_later(place, live.load_state_dict, content)
        return live


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_flattened(parameter: Any) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False))
