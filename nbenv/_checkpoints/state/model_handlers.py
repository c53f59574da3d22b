"""The handler for torch's models."""

import sys
from collections import OrderedDict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state import frozen_weights, read_only_weights
from nbenv._checkpoints.state.class_handlers import STATE_DICT, Stateful
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import Misfit, require_same_names
from nbenv._checkpoints.state.torch_handlers import claim, fingerprint, is_dense, is_tensor
from nbenv._checkpoints.state.walk import Restorer, Saver

# What torch.compile, DataParallel and DDP, FSDP and activation checkpointing call the module that they wrap.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Modules(Stateful):
    """torch's modules.

    Their weights are stored under the names that they have, and are renamed if a wrapper has come or gone.
    """

    def takes(self, value: Any) -> bool:
        return is_a(value, "torch.nn", "Module")

    def is_loader(self, value: Any) -> bool:
        return False  # though a Sequential can be iterated

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        read_only = _require_unchanged(value, path, saver)
        weights = {name: weight for name, weight in _weights_of(value).items() if name not in read_only}
        names = [name for name, weight in weights.items() if not weight.requires_grad]
        base = frozen_weights.left_out(weights, names, fingerprint, path, saver)
        content = self.early_state(value) if saver.is_trial else value.state_dict()
        left_out = {*read_only, *(() if base is None else names if saver.is_trial else base)}
        if not _has_torchs_own_state(value):
            saver.loads[path] = value, partial(_load_without, left_out)
        if content is None or (base is None and not read_only):
            return saver.save(content, path.inside(STATE_DICT))
        data = saver.save(_without(left_out, content), path.inside(STATE_DICT))
        data._left_out = (base or {}) | read_only
        return data

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        pattern = self.pattern(live)
        if not (isinstance(pattern, dict) and isinstance(saved, dict)):
            return super().restore(live, saved, path, restorer)
        base, read_only = getattr(saved, "_left_out", None), _require_the_same(live, saved, path, restorer)
        frozen = base and {name: each for name, each in base.items() if name not in read_only}
        frozen_weights.require_same_base(_weights_of(live), frozen, fingerprint, path, restorer)
        left_out = {*(base or ()), *read_only}
        wanted = list(_without(left_out, pattern) if left_out else pattern)
        saved = _renamed(_without(left_out, saved) if read_only else saved, wanted, getattr(pattern, "_metadata", {}))
        if left_out:
            require_same_names(set(wanted), set(saved), path)
        for key, tensor in pattern.items():
            if is_tensor(tensor):
                restorer.reserve(*claim(tensor, saved[key] if is_tensor(saved.get(key)) else tensor))
        content = restorer.restore(pattern, saved, path.inside(STATE_DICT)._replace(is_lent=_only_copies(live)))
        restorer.load_later(path, partial(live.load_state_dict, **({"strict": False} if left_out else {})), content)
        return live


def _require_unchanged(model: Any, path: KeyPath, saver: Saver) -> dict[str, str]:
    """Returns the fingerprints of the weights that cannot be loaded. Raises TypeError if the run has changed one."""
    first = saver.start.read_only.setdefault(path.text, {})
    now = read_only_weights.fingerprints_of(model, first, _unwrapped)
    for name, each in now.items():
        if first.setdefault(name, each) != each:
            raise TypeError(
                f"{name} in {path} has changed, and a quantized or offloaded weight cannot be restored. Train an "
                "adapter instead, and merge it after the last save."
            )
    return now


def _require_the_same(model: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Collection[str]:
    """Names the weights that cannot be loaded. Raises Misfit unless they are as the checkpoint needs them."""
    now = read_only_weights.fingerprints_of(model, restorer.start.read_only.get(path.text, {}), _unwrapped)
    whole = {_unwrapped(key): item for key, item in saved.items() if is_tensor(item)} if now else {}
    base, weights = getattr(saved, "_left_out", {}), _weights_of(model) if now else {}
    for name, each in now.items():
        expected = fingerprint(whole[name]) if name in whole else base.get(name)
        # Release 0.3 summed up no scales, and only the shape of an offloaded weight.
        if expected not in (each, each.partition("-")[0]) and not (
            name in weights and expected == fingerprint(weights[name])
        ):
            raise Misfit(
                f"it was saved with another {name} in {path.short}, which is quantized or offloaded here, and so "
                "cannot be loaded. Load the same pretrained weights as then, with the same quantization"
            )
    return now.keys()


def _without(weights: Collection[str], state: Any) -> Any:
    kept = OrderedDict((key, item) for key, item in state.items() if not _is_part_of(key, weights))
    vars(kept).update(getattr(state, "__dict__", {}))
    return kept


def _load_without(left_out: Collection[str], model: Any, state: Any) -> None:
    """Loads a state as a restore would, and raises for a key that the model gives and does not take."""
    if not left_out:
        model.load_state_dict(state)
    elif unexpected := getattr(model.load_state_dict(_without(left_out, state), strict=False), "unexpected_keys", ()):
        raise KeyError(f"it does not take {unexpected[0]}")


def _has_torchs_own_state(model: Any) -> bool:
    """Whether nothing but torch's own code gives and takes its state."""
    plain = sys.modules["torch"].nn.Module
    return _only_copies(model) and not any(
        type(layer).state_dict is not plain.state_dict
        or type(layer)._save_to_state_dict is not plain._save_to_state_dict
        or type(layer).get_extra_state is not plain.get_extra_state
        or layer._state_dict_hooks
        for layer in model.modules()
    )


def _only_copies(module: Any) -> bool:
    """Whether `load_state_dict()` is known to keep none of the tensors that it is given."""
    torch = sys.modules["torch"]
    plain = torch.nn.Module
    loaders = (plain._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)
    return type(module).load_state_dict is plain.load_state_dict and not (
        torch.__future__.get_swap_module_params_on_conversion()
        or any(
            type(layer)._load_from_state_dict not in loaders
            or type(layer).set_extra_state is not plain.set_extra_state
            or layer._load_state_dict_pre_hooks
            for layer in module.modules()
        )
    )


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _weights_of(module: Any) -> dict[str, Any]:
    """Returns the parameters that could be left out, by the names that they have without wrappers."""
    named = dict(module.named_parameters(remove_duplicate=False))
    weights = {_unwrapped(name): weight for name, weight in named.items()}
    if len(weights) < len(named):  # those names are ambiguous
        return {}
    return {name: each for name, each in weights.items() if (is_dense(each) or each.is_meta) and not is_flattened(each)}


def _is_part_of(key: str, weights: Collection[str]) -> bool:
    """Whether a key is one of these weights, or a further entry of a quantized one, such as `weight.absmax`."""
    name = _unwrapped(key)
    layer, dot, last = name.rpartition(".")
    is_beside_one = last in read_only_weights.KEYS_BESIDE_A_WEIGHT and f"{layer}{dot}weight" in weights
    return is_beside_one or any(name.rsplit(".", parts)[0] in weights for parts in (0, 1, 2))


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


def is_flattened(parameter: Any) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False))
