"""The parts of a run that belong to its machine: the device, the loss scaler, and how an optimizer computes a step."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from nbenv._base.modules import is_a

DEVICES = r"(cpu|cuda|mps|xla|xpu|gpu|tpu)(:\d+)?"
OPTIMIZERS_SWITCHES = ("foreach", "fused", "capturable", "differentiable")
_SWITCHES = r"(?i)(\w+_)?(cuda|gpu|mps|tpu|amp|fp16|bf16|autocast|mixed_precision|verbose)(_available|_enabled)?"


def is_a_switch(name: str, value: object) -> bool:
    """Whether a variable names a device, or turns on something that the machine has."""
    if type(value) is bool:
        return bool(re.fullmatch(_SWITCHES, name))
    return is_a(value, "torch", "device") or (type(value) is str and bool(re.fullmatch(DEVICES, value)))


def is_scaler(value: object) -> bool:
    return is_a(value, "torch.amp", "GradScaler")


def is_scaling(value: Any) -> bool:
    return is_scaler(value) and bool(value.is_enabled())


def loss_scales(values: Iterable[Any]) -> list[float]:
    """Lists the different factors by which the scalers among some values multiply the gradients."""
    return sorted({float(each.get_scale()) for each in values if is_scaling(each)}) or [1.0]


def switches_of(optimizer: Any) -> list[dict[str, Any]]:
    groups = getattr(optimizer, "param_groups", ())
    return [{key: group[key] for key in OPTIMIZERS_SWITCHES if key in group} for group in groups]


def put_back_switches(optimizer: Any) -> None:
    """Gives an optimizer that other code has loaded the switches that it was made with."""
    own = {key: each for key, each in getattr(optimizer, "defaults", {}).items() if key in OPTIMIZERS_SWITCHES}
    for group in getattr(optimizer, "param_groups", ()):
        if any(group.get(key) != each for key, each in own.items()):
            group.update(own)
            for weight in group["params"]:
                if hasattr(step := optimizer.state.get(weight, {}).get("step"), "to"):
                    optimizer.state[weight]["step"] = step.to(weight.device if counts_on_the_device(group) else "cpu")


def counts_on_the_device(group: dict[str, Any]) -> bool:
    """Whether an optimizer keeps its count of steps beside the weights, and not on the CPU."""
    return bool(group.get("fused") or group.get("capturable"))


def has_hidden_dropout(layer: Any) -> bool:
    """Whether cuDNN draws a layer's dropout, from a generator that torch can seed but cannot read."""
    if not (is_a(layer, "torch.nn", "RNNBase") and layer.dropout and layer.num_layers > 1):
        return False
    return bool(sys.modules["torch"].backends.cudnn.enabled and any(each.is_cuda for each in layer.parameters()))
