"""Describes how a run's objects are set up, so that an edit can be noticed. It reads no weights, and calls nothing."""

import dataclasses
import functools
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from types import BuiltinFunctionType, FunctionType
from typing import Any

from nbenv._base.modules import is_a
from nbenv._base.redaction import is_secret_name, mask_secrets
from nbenv._checkpoints.state.class_handlers import attributes_of, is_record
from nbenv._checkpoints.state.keras_handlers import other_optimizers
from nbenv._checkpoints.state.machine_parts import DEVICES, OPTIMIZERS_SWITCHES
from nbenv._checkpoints.state.walk import PLAIN

Settings = dict[str, dict[str, str]]  # by part, such as "optimizer" or "model.fc1", and then by the setting's name
Part = tuple[str, dict[str, str]]

KIND = "class"  # the setting that says what a layer, an optimizer or a scheduler is
_DEPTH = 4  # of containers
_MOST_ITEMS = 200
_LONGEST_LIST = 16
_LONGEST_TEXT = 80
# These differ from one run to the next though nothing has been edited.
_NOT_SETTINGS = r"training|built|name|(.*_)?(id|uuid|pid|time|timestamp|date|start|started|host|device|path|dir)"
_SCHEDULERS_COUNTERS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "verbose")
NOT_A_GROUPS_SETTINGS = ("params", "param_names", "initial_lr", *OPTIMIZERS_SWITCHES)


def describe(name: str, value: object, *, as_built: bool = True) -> Settings:
    """Lists the settings of one object of a state.

    `as_built` asks for the rate that an optimizer was made with, even if training has moved it since.
    """
    return {part: settings for part, settings in _parts(name, value, as_built, _DEPTH) if settings}


def has_settings(value: object) -> bool:
    """Whether it is a model, an optimizer or a scheduler."""
    kinds = ("torch.optim", "Optimizer"), ("mlx.optimizers", "Optimizer"), ("keras", "Layer"), ("flax.nnx", "Module")
    return is_model(value) or any(is_a(value, *kind) for kind in kinds) or _is_scheduler(unwrapped(value))


def outline(objects: Mapping[str, Any]) -> dict[str, list[str]]:
    """Lists each of torch's optimizers with its class, and each of its models with the names of its weights."""
    outlines = {}
    for name, value in objects.items():
        if is_a(value, "torch.optim", "Optimizer"):
            outlines[name] = [type(unwrapped(value)).__name__]
        elif is_a(value, "torch.nn", "Module"):
            layers = _torch_layers("", value, set())
            outlines[name] = [
                f"{part}.{key}"[1:] for part, layer in layers for key, _ in layer.named_parameters(recurse=False)
            ]
    return outlines


def difference(saved: list[str], now: list[str]) -> str | None:
    """Says in a clause how two of `outline`'s lists differ, if they do."""
    gone, new = [each for each in saved if each not in now], [each for each in now if each not in saved]
    if len(saved) == len(now) == 1 and gone:
        return f"was {gone[0]}, and is now {new[0]}"
    return f"also has {gone[0]}" if gone else f"has no {new[0]}" if new else None


def lacking_a_scheduler(objects: Mapping[str, Any]) -> list[str]:
    """Names the torch optimizers that have had a scheduler which is not in the state."""
    found = contents(objects)
    held = [value for _, each in found for value in (each, *_attributes(each).values())]
    scheduled = [unwrapped(value).optimizer.param_groups for value in held if _is_scheduler(unwrapped(value))]
    return [
        name
        for name, value in found
        if is_a(value, "torch.optim", "Optimizer")
        and any("initial_lr" in group for group in value.param_groups)
        and not any(groups is value.param_groups for groups in scheduled)
    ]


def has_scheduler(objects: Mapping[str, Any]) -> bool:
    """Whether anything may be moving the rate of one of the state's torch optimizers."""
    found = [unwrapped(value) for _, value in contents(objects)]
    return any(map(_is_scheduler, found)) or bool(lacking_a_scheduler(objects))


def rates(name: str, value: Any) -> dict[str, float]:
    """Reads the present learning rate of each group of a torch optimizer. Anything else has none."""
    groups = value.param_groups if is_a(value, "torch.optim", "Optimizer") else ()
    found = {_group_name(name, number): number_in(group.get("lr")) for number, group in enumerate(groups)}
    return {part: rate for part, rate in found.items() if isinstance(rate, (int, float))}


def holders(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Finds what holds the settings of each optimizer and scheduler, by the names that `describe` gives."""
    found: dict[str, Any] = {}
    waiting = [(name, unwrapped(value)) for name, value in contents(objects)]
    for name, value in waiting:
        if is_a(value, "torch.optim", "Optimizer"):
            found |= {_group_name(name, number): group for number, group in enumerate(value.param_groups)}
        elif _is_scheduler(value):
            found[name] = value
            waiting += [(f"{name}[{number}]", each) for number, each in enumerate(vars(value).get("_schedulers", ()))]
        elif is_a(value, "keras", "Layer"):
            waiting.append((f"{name}.optimizer", getattr(value, "optimizer", None)))
        elif is_a(value, "keras", "Optimizer") or is_a(value, "mlx.optimizers", "Optimizer"):
            found[name] = value
    return found


def _group_name(name: str, number: int) -> str:
    return f"{name}.param_groups[{number}]" if number else name


def contents(objects: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Lists the objects of a state by name, with those that they hold."""
    return [each for name, value in objects.items() for each in _contents(name, value, _DEPTH)]


def _contents(name: str, value: object, depth: int) -> Iterator[tuple[str, Any]]:
    yield name, value
    if depth:
        for step, item in _held_by(value):
            yield from _contents(name + step, item, depth - 1)


def _held_by(value: object) -> list[tuple[str, Any]]:
    """Lists what a container, a dataclass or a namespace holds, and the models of an object with a `state_dict()`.

    Each comes with the way to it, such as `[0]` or `.model`.
    """
    if type(value) in PLAIN or is_model(value):
        return []
    if hasattr(type(value), "state_dict"):
        return [(f".{key}", item) for key, item in _attributes(value).items() if is_model(item)]
    if is_record(type(value)) and not callable(value):
        return [(f".{key}", item) for key, item in attributes_of(value).items()]
    return [(f"[{key!r}]", item) for key, item in _items(value)]


def is_model(value: object) -> bool:
    """Whether it is a module of torch's or of MLX's."""
    return is_a(value, "torch.nn", "Module") or is_a(value, "mlx.nn", "Module")


def _items(value: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        return islice(value.items(), _MOST_ITEMS)
    return islice(enumerate(value) if type(value) in (list, tuple) else (), _MOST_ITEMS)  # type: ignore[arg-type]


def _parts(name: str, value: Any, as_built: bool, depth: int) -> Iterator[Part]:
    value = unwrapped(value)
    if is_a(value, "keras", "Layer"):  # on torch it is a Module too
        yield from _keras_model(name, value)
    elif is_a(value, "keras", "Optimizer"):
        yield name, _keras_optimizer(value)
    elif is_a(value, "torch.nn", "Module"):
        yield from _torch_module(name, value)
    elif is_a(value, "torch.optim", "Optimizer"):
        yield from _torch_optimizer(name, value, as_built)
    elif _is_scheduler(value):
        yield from _torch_scheduler(name, value)
    elif is_a(value, "mlx.nn", "Module"):
        for path, layer in value.named_modules():
            yield f"{name}.{path}".rstrip("."), _object(layer, {**vars(layer), "settings": layer._extra_repr()})
    elif is_a(value, "mlx.optimizers", "Optimizer"):
        schedules = getattr(value, "_schedulers", {})
        yield name, _object(value, {"learning_rate": number_in(value.state.get("learning_rate")), **vars(value)})
        yield from ((f"{name}.{key}", _function(schedule)) for key, schedule in schedules.items())
    elif is_a(value, "flax.nnx", "Module"):
        for path, layer in sys.modules["flax.nnx"].iter_graph(value):
            if is_a(layer, "flax.nnx", "Module"):
                yield ".".join(map(str, (name, *path))), _object(layer)
    elif is_a(transformation := _attributes(value).get("tx"), "optax", "GradientTransformation"):
        yield name, _function(transformation.update)  # type: ignore[union-attr]  # NNX's optimizer, or a TrainState
    elif isinstance(value, dict):
        yield name, _plain_values({repr(key): item for key, item in _items(value) if _is_setting(str(key))})
    elif isinstance(value, list) and depth == _DEPTH:
        yield name, _plain_values({"value": value})
    elif hasattr(type(value), "state_dict") or dataclasses.is_dataclass(value):
        yield name, {key: text for key, text in _object(value).items() if key != KIND}
    if depth:
        for step, item in _held_by(value):
            yield from _parts(name + step, item, as_built, depth - 1)


def _torch_module(name: str, module: Any) -> Iterator[Part]:
    for part, layer in _torch_layers(name, module, set()):
        settings = _object(layer, _layers_values(layer))
        yield part, {**settings, KIND: settings[KIND].removeprefix("FSDP")}


def _torch_layers(name: str, module: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(module := unwrapped(module)) not in seen:
        seen.add(id(module))
        yield name, module
        for key, child in module.named_children():
            yield from _torch_layers(f"{name}.{key}", child, seen)


def _layers_values(layer: Any) -> dict[str, Any]:
    own = [parameter.requires_grad for parameter in layer.parameters(recurse=False)]
    if len(set(own)) > 1:  # as where only the biases are trained
        return {**vars(layer), "requires_grad": own}
    return {**vars(layer), **({"requires_grad": own[0]} if own else {})}


def _torch_optimizer(name: str, optimizer: Any, as_built: bool) -> Iterator[Part]:
    groups = optimizer.param_groups
    for number, group in enumerate(groups):
        values = {key: number_in(value) for key, value in group.items() if key not in NOT_A_GROUPS_SETTINGS}
        if "initial_lr" in group:
            values["lr"] = number_in(group["initial_lr"])
        elif as_built and optimizer.state:  # it has stepped, so its rate may have been moved by hand
            values["lr"] = number_in(optimizer.defaults.get("lr")) if len(groups) == 1 else ...
        if "max_momentum" in group:  # a cyclic schedule moves these too
            values.update(momentum=..., betas=...)
        yield _group_name(name, number), _object(optimizer, values)


def _torch_scheduler(name: str, scheduler: Any) -> Iterator[Part]:
    values = {key: value for key, value in vars(scheduler).items() if key not in (*_SCHEDULERS_COUNTERS, "base_lrs")}
    if "milestones" in values:
        values["milestones"] = sorted(values["milestones"])
    yield name, _object(scheduler, values)
    for number, function in enumerate(values.get("lr_lambdas", ())):
        yield f"{name}.lr_lambdas[{number}]", _function(function)
    for number, inner in enumerate(vars(scheduler).get("_schedulers", ())):
        yield from _torch_scheduler(f"{name}[{number}]", inner)


def _keras_model(name: str, layer: Any) -> Iterator[Part]:
    """Describes a model's layers by their position, since Keras numbers their names anew in each run of a cell."""
    yield name, _object(layer) | _of_held_optimizers(layer)
    for number, inner in enumerate(getattr(layer, "layers", ())):
        yield from _keras_model(f"{name}.layers[{number}]", inner)
    if optimizer := getattr(layer, "optimizer", None):
        yield from _parts(f"{name}.optimizer", optimizer, True, 0)


def _keras_optimizer(optimizer: Any) -> dict[str, str]:
    own = _object(optimizer, {"learning_rate": number_in(optimizer._learning_rate), **vars(optimizer)})
    return own | _of_held_optimizers(optimizer)


def _of_held_optimizers(owner: Any) -> dict[str, str]:
    """Describes a GAN's further optimizers, or the one that mixed precision has wrapped."""
    held = other_optimizers(owner)
    return {f"{name}.{key}": text for name, each in held for key, text in _keras_optimizer(each).items()}


def _function(function: object, depth: int = 2 * _DEPTH) -> dict[str, str]:
    """Finds the numbers in a schedule or an optax transformation: its arguments, and those that it closes over."""
    values: list[tuple[str, Any]] = []
    if isinstance(function, functools.partial):
        values += function.keywords.items()
    elif isinstance(function, FunctionType):
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                values.append((key, cell.cell_contents))
            except ValueError:  # not set yet
                continue
        if function.__name__ == "<lambda>":  # each Python compiles in its own way, so only the same one compares
            numbers = [each for each in function.__code__.co_consts if type(each) in (int, float)]
            values.append((f"numbers (Python 3.{sys.version_info.minor})", numbers))
    settings = _plain_values({key: value for key, value in values if not callable(value)})
    if depth:
        for _, value in values:
            for inner in islice(value, _LONGEST_LIST) if isinstance(value, (tuple, list)) else [value]:
                for key, text in _function(inner, depth - 1).items():
                    settings[key] = f"{settings[key]}, {text}" if key in settings else text
    return settings


def _object(value: object, values: Mapping[str, Any] | None = None) -> dict[str, str]:
    values = _attributes(value) if values is None else values
    settings = {key: each for key, each in values.items() if isinstance(key, str) and _is_setting(key)}
    return {KIND: type(value).__name__, **_plain_values(settings)}


def _plain_values(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: text for key, value in values.items() if (text := _spell(value)) is not None}


def _spell(value: object) -> str | None:
    """Writes a number, a word, a function's name or a short list of those. Anything else gives None."""
    if isinstance(value, (FunctionType, BuiltinFunctionType)):
        return value.__name__
    if isinstance(value, (list, tuple)):
        items = [None if isinstance(each, (list, tuple)) else _spell(each) for each in value[: _LONGEST_LIST + 1]]
        is_plain = 0 < len(items) <= _LONGEST_LIST and None not in items
        return f"({', '.join(map(str, items))})" if is_plain else None
    if type(value) is str:
        is_word = len(value) <= _LONGEST_TEXT and not re.fullmatch(DEVICES, value) and mask_secrets(value) == value
        return repr(value) if is_word else None
    if isinstance(value, float):
        return f"{value:.7g}"  # as much as a float32 holds
    return repr(value) if value is None or type(value) in (bool, int) else None


def number_in(value: Any) -> Any:
    """Reads a rate that is held in an array or a variable."""
    return float(value) if getattr(value, "shape", None) == () else value


def number_in_text(text: str) -> float | None:
    """Reads a setting that `describe` has written, if it is a number."""
    return float(text) if re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", text) else None


def _is_setting(key: str) -> bool:
    return not key.startswith("_") and not re.fullmatch(_NOT_SETTINGS, key) and not is_secret_name(key)


def _attributes(value: object) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def unwrapped(value: Any) -> Any:
    """Takes off what torch.compile, DataParallel, DDP and accelerate wrap around an object."""
    inner = {
        "OptimizedModule": "_orig_mod",
        "DataParallel": "module",
        "DistributedDataParallel": "module",
        "FullyShardedDataParallel": "module",
        "AcceleratedOptimizer": "optimizer",
        "AcceleratedScheduler": "scheduler",
    }.get(type(value).__name__)
    return unwrapped(getattr(value, inner)) if inner else value


def _is_scheduler(value: object) -> bool:
    """Whether it steers a torch optimizer. timm's schedulers, and many a user's, have no base class of torch's."""
    return is_a(_attributes(value).get("optimizer"), "torch.optim", "Optimizer") and hasattr(value, "step")
