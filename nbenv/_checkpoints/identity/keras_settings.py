"""What decides a Keras model's result besides its layers' attributes: schedules, `compile()`, freezing, its graph."""

import sys
from typing import Any

from nbenv._base.modules import is_a, namespace_of
from nbenv._checkpoints.state.keras_handlers import other_optimizers
from nbenv._checkpoints.variables.watches import optimizer_of


def parts_of(value: Any) -> dict[str, Any]:
    """Returns them by name, for a model or an optimizer, in values that are the same each time it is built."""
    optimizers = [("optimizer", value), *other_optimizers(value)]
    rates = {name: namespace_of(optimizer_of(each)).get("_learning_rate") for name, each in optimizers}
    parts = {f"{name}.schedule": rate for name, rate in rates.items() if not hasattr(rate, "assign")}
    given = getattr(namespace_of(value).get("_compile_config"), "config", {})
    parts |= {name: _plain(given.get(name)) for name in ("loss_weights", "metrics", "weighted_metrics")}
    layers = value._flatten_layers() if is_a(value, "keras", "Layer") else ()
    parts["trainable"] = [each.trainable for each in (*layers, *getattr(value, "weights", ()))]
    return parts | {"graph": [_graph_of(each) for each in layers if hasattr(each, "_nodes_by_depth")]}


def _graph_of(model: Any) -> list[Any]:
    """Lists each call in a functional model: what is called, with which arguments, and on which calls' results."""
    nodes = [node for _, at_a_depth in sorted(model._nodes_by_depth.items()) for node in at_a_depth]
    numbers = {id(node): number for number, node in enumerate(nodes)}
    return [
        [
            type(node.operation).__name__,
            None if is_a(node.operation, "keras", "Layer") else _plain(_public(vars(node.operation))),
            _plain([node.arguments.args, sorted(node.arguments.kwargs.items())]),
            [numbers.get(id(parent)) for parent in node.parent_nodes],
        ]
        for node in nodes
    ]


def _plain(values: Any) -> Any:
    def plain(value: Any) -> Any:
        if is_a(value, "keras", "Metric"):
            own = _public(vars(value)).items()
            return [type(value), {name: each for name, each in own if not is_a(each, "keras", "Variable")}]
        return None if is_a(value, "keras", "KerasTensor") else value

    return sys.modules["keras"].tree.map_structure(plain, values)


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in attributes.items() if name != "name" and not name.startswith("_")}
