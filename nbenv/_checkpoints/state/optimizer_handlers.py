"""Handlers for torch's optimizers and loss scalers."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.ranks import process_group
from nbenv._checkpoints.state import machine_parts, shards
from nbenv._checkpoints.state.class_handlers import STATE_DICT, Stateful, needs_a_pattern
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.model_handlers import Modules, is_flattened
from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.state.torch_handlers import is_tensor, own_copy
from nbenv._checkpoints.state.walk import PLAIN, Handler, Pending, Restorer, Saver

_SCALER = "accelerate's scaler"


class Scalers(Stateful):
    """Loss scalers. One that is turned off has an empty state, and one that is on starts afresh from that."""

    def takes(self, value: Any) -> bool:
        return machine_parts.is_scaler(value)

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        return live if saved == {} else super().restore(live, saved, path, restorer)


class Optimizers(Stateful):
    """torch's optimizers, with the scaler that accelerate has given them."""

    def takes(self, value: Any) -> bool:
        return is_a(value, "torch.optim", "Optimizer")

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        data, scaler = super().save(value, path, saver), _accelerates_scaler(value)
        return data | {_SCALER: scaler.state_dict()} if scaler and data else data

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        if isinstance(saved, dict) and _SCALER in saved:
            if scaler := _accelerates_scaler(live):
                restorer.load_later(path, scaler.load_state_dict, saved[_SCALER])
            saved = {key: item for key, item in saved.items() if key != _SCALER}
        if FlatOptimizers().takes(live):
            raise Misfit(f"its {path.short} has only rank 0's part of the state, or is not of a model that FSDP wraps")
        parameters = _parameters_of(live)
        if not any(map(shards.is_sharded, parameters)):
            if _takes_it_as_torch_does(live, saved):
                content = restorer.restore(None, saved, path.inside(STATE_DICT)._replace(is_lent=True))
                restorer.load_later(path, _load_from_the_file, live, content)
            else:
                restorer.load_later(path, _replace_state, live, self.content(live, saved, path, restorer))
            return live
        try:
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            by_key = dict(zip(keys, parameters, strict=True))
            pattern = {key: _pattern_of(state, by_key[key]) for key, state in saved["state"].items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise Misfit(f"its {path.short} is not the state of an optimizer of these parameters") from None
        content = restorer.restore({"state": pattern}, saved, path.inside(STATE_DICT))
        restorer.load_later(path, _replace_state, live, content)
        return live


def _accelerates_scaler(optimizer: Any) -> Any:
    is_prepared = is_a(optimizer, "accelerate.optimizer", "AcceleratedOptimizer")
    return optimizer.scaler if is_prepared and machine_parts.is_scaling(optimizer.scaler) else None


def _takes_it_as_torch_does(optimizer: Any, saved: Any) -> bool:
    """Whether it has torch's own `load_state_dict()`, and what was saved is a state of tensors and numbers for that."""
    if not (_will_replace_its_state(optimizer, saved) and saved.keys() == {"state", "param_groups"}):
        return False
    states = saved["state"].values()
    return not needs_a_pattern(saved) and all(
        type(state) is dict and all(is_tensor(item) or type(item) in PLAIN for item in state.values())
        for state in states
    )


def _will_replace_its_state(optimizer: Any, saved: Any) -> bool:
    if type(optimizer).load_state_dict is not sys.modules["torch"].optim.Optimizer.load_state_dict:
        return False
    try:
        sizes = [len(group["params"]) for group in saved["param_groups"]]
    except (KeyError, TypeError):
        return False
    return sizes == [len(group["params"]) for group in optimizer.param_groups]


def _replace_state(optimizer: Any, content: Any) -> None:
    """Loads a state with the switches that the optimizer has here, by which torch also places its count of steps."""
    if _will_replace_its_state(optimizer, content):  # torch builds the new one on the device while this is still there
        optimizer.state.clear()
    switches = machine_parts.switches_of(optimizer)
    if isinstance(content, dict) and len(groups := content.get("param_groups", ())) == len(switches) > 0:
        content = {**content, "param_groups": [group | own for group, own in zip(groups, switches, strict=True)]}
    optimizer.load_state_dict(content)


def _load_from_the_file(optimizer: Any, content: Any) -> None:
    """Gives an optimizer a state that is still in its file. torch copies only what belongs on another device."""
    _replace_state(optimizer, {"state": content["state"], "param_groups": copy.deepcopy(content["param_groups"])})
    storages: dict[Any, Any] = {}
    for state in optimizer.state.values():
        state.update({name: own_copy(item, None, storages) for name, item in state.items() if is_tensor(item)})


def _pattern_of(state: dict[str, Any], weight: Any) -> dict[str, Any]:
    """Says how one weight's state is sharded: as that weight is, but for lone numbers."""
    return {name: weight for name, item in state.items() if isinstance(item, Pending) or getattr(item, "shape", None)}


class FlatOptimizers(Handler):
    """Optimizers whose weights the older FullyShardedDataParallel has flattened and cut up.

    Their own state_dict() holds this rank's part, and only the model knows which part that is. So FSDP gathers it.
    """

    name, is_object = "fsdp optimizer", True

    def takes(self, value: Any) -> bool:
        group = process_group()
        if not (group and group.get_world_size() > 1 and Optimizers().takes(value)):
            return False
        return any(map(is_flattened, _parameters_of(value)))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        model = self._model_of(value, saver.live_values(), path)
        if model._use_orig_params and model.compute_device.type == "cpu":
            raise TypeError(
                f"On the CPU, with use_orig_params=True, FullyShardedDataParallel gathers wrong values for {path}. "
                "Shard the model with `torch.distributed.fsdp.fully_shard` instead."
            )
        content = None if saver.is_trial else type(model).optim_state_dict(model, value)
        return self.tagged(saver.save(content, path.inside(STATE_DICT)))

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        model = self._model_of(live, restorer.live_values(), path)
        content = restorer.restore(None, saved, path.inside(STATE_DICT))
        restorer.load_later(path, lambda: live.load_state_dict(model.optim_state_dict_to_load(model, live, content)))
        return live

    def _model_of(self, optimizer: Any, values: Iterable[Any], path: KeyPath) -> Any:
        wrapper = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
        trained = set(map(id, _parameters_of(optimizer)))
        for module in filter(Modules().takes, values):
            model = getattr(module, "_orig_mod", module)
            if isinstance(model, wrapper) and trained <= set(map(id, model.parameters())):
                return model
        raise TypeError(f"{path} trains a FullyShardedDataParallel model. Put that model in the state too.")


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
