"""The weights that a run can only read: those that bitsandbytes has quantized, and that accelerate has offloaded.

Neither kind can be loaded into a model, so a checkpoint has only their fingerprints.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state.torch_handlers import fingerprint

# What an 8-bit layer's `state_dict()` has beside its weight. A 4-bit layer's further keys begin with the weight's.
KEYS_BESIDE_A_WEIGHT = ("SCB", "weight_format")


def is_quantized(weight: Any) -> bool:
    if is_a(weight, "bitsandbytes.nn", "Params4bit"):
        return bool(weight.bnb_quantized)
    return is_a(weight, "bitsandbytes.nn", "Int8Params") and not weight.is_floating_point()


def is_repacked(weight: Any) -> bool:
    """Whether bitsandbytes has laid a weight out anew, as it does to evaluate on a CPU that has bfloat16."""
    return hasattr(getattr(weight, "quant_state", None), "packing_format_for_cpu")


def fingerprint_with_scales(weight: Any, layer: Any) -> str:
    """Begins with the fingerprint of the whole numbers alone. An 8-bit layer takes the scales over as it first runs."""
    state = getattr(weight, "quant_state", None)
    scales = [getattr(each, "absmax", None) for each in (state, getattr(state, "state2", None))]
    scales += [getattr(each, "SCB", None) for each in (weight, getattr(layer, "state", None))]
    return "-".join(dict.fromkeys(fingerprint(each) for each in (weight, *scales) if each is not None))


def offloaded_in(layer: Any) -> list[tuple[str, Any, Callable[[], Any]]]:
    """Lists the tensors that a layer's hook loads for each batch: the name, the empty tensor, and what loads it."""
    hook = vars(layer).get("_hf_hook")
    found: list[tuple[str, Any, Callable[[], Any]]] = []
    for each in getattr(hook, "hooks", [hook]):
        if getattr(each, "offload", False):
            options = {"recurse": each.place_submodules, "remove_duplicate": False}
            tensors = (*layer.named_parameters(**options), *layer.named_buffers(**options))
            found += [(name, one, partial(each.weights_map.__getitem__, name)) for name, one in tensors if one.is_meta]
    return found


def fingerprints_of(model: Any, earlier: dict[str, str], renamed: Callable[[str], str]) -> dict[str, str]:
    """Returns those of a model's read-only weights, by name. A weight that has been repacked keeps its earlier one."""
    found = {}
    for prefix, layer in model.named_modules(remove_duplicate=False):
        for key, weight in layer.named_parameters(prefix, recurse=False):
            if is_quantized(weight) and not weight.is_meta:
                name = renamed(key)
                is_known = is_repacked(weight) and name in earlier
                found[name] = earlier[name] if is_known else fingerprint_with_scales(weight, layer)
        for name, _, load in offloaded_in(layer):
            found[renamed(f"{prefix}.{name}".lstrip("."))] = fingerprint(load())
    return found
