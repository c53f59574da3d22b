"""Handlers for Keras 3. Variables are matched by their order, since their names change when a model is built again."""

import sys
from collections.abc import Iterable
from typing import Any

from nbenv._checkpoints.state import frozen_weights, global_rng, jax_handlers, numpy_handlers
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import Misfit, require_same_shape
from nbenv._checkpoints.state.walk import Handler, Restorer, Saver


def _keras() -> Any:
    """Returns Keras if it has been imported, and is of version 3 or later."""
    keras = sys.modules.get("keras")
    return keras if hasattr(keras, "Variable") else None


def _content_of(variable: Any) -> Any:
    """Returns a variable's array, without a copy where the back end allows that."""
    value, keras = variable.value, _keras()
    if keras.backend.backend() == "torch":
        value = value.detach().cpu()
        if variable.dtype != "bfloat16":
            return value.numpy()
    return value if jax_handlers.is_array(value) else keras.ops.convert_to_numpy(value)


def _save(variables: Iterable[Any], path: KeyPath, saver: Saver) -> list[Any]:
    """Stores variables as NumPy's arrays, so that another back end can go on with them. A None stays one."""

    def save(variable: Any) -> Any:
        if jax_handlers.is_array(variable.value):
            jax_handlers.require_at_hand(variable.value, path)
        return None if saver.is_trial else numpy_handlers.Arrays().tagged(saver.arrays.add(_content_of(variable)))

    return [None if variable is None else save(variable) for variable in variables]


def _require_fit(variables: list[Any], arrays: list[Any], path: KeyPath) -> None:
    if len(variables) != len(arrays):
        raise Misfit(f"its {path.short} has {len(arrays)} variables, not {len(variables)}")
    for variable, array in zip(variables, arrays, strict=True):
        if array is not None:
            require_same_shape(variable.shape, array.shape, f"{variable.path} in {path.short}")


def _assign(variables: list[Any], arrays: list[Any], path: KeyPath) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        if array is not None:
            variable.assign(
                jax_handlers.placed_like(variable.value, array, path)
                if jax_handlers.is_array(variable.value)
                else array
            )


def _save_optimizer(optimizer: Any, known: list[Any], path: KeyPath, saver: Saver) -> list[Any]:
    """Returns its variables, and the positions among the known variables of those that it trains."""
    positions = {id(variable): position for position, variable in enumerate(known)}
    trained = [positions.get(id(variable)) for variable in optimizer._trainable_variables]
    return [_save(optimizer.variables, path, saver), trained if optimizer.built else None]


def _load_optimizer(optimizer: Any, known: list[Any], saved: list[Any], path: KeyPath) -> None:
    arrays, trained = saved
    if trained is None and optimizer.built:
        raise Misfit(f"its {path.short} had not been built, and the live one has. Make a new optimizer")
    if trained is not None and not optimizer.built:  # it makes its variables only at its first step
        if not all(position is not None and position < len(known) for position in trained):
            raise Misfit(f"{path.short} is not built. Call its build() with the variables that it trains first")
        optimizer.build([known[position] for position in trained])
    _require_fit(optimizer.variables, arrays, path)
    _assign(optimizer.variables, arrays, path)


def _fingerprint(variable: Any) -> str:
    return frozen_weights.fingerprint_of_array(sys.modules["numpy"].asarray(_content_of(variable)))


def _weights_of(layer: Any) -> dict[str, Any]:
    """Returns the variables that are not seeds, by their positions."""
    weights = set(map(id, layer.weights))
    return {f"variables[{n}]": each for n, each in enumerate(layer.variables) if id(each) in weights}


class Layers(Handler):
    """Models and layers, with their seeds and the optimizer that they were compiled with."""

    name, is_object = "keras layer", True

    def takes(self, value: Any) -> bool:
        return bool(_keras() and isinstance(value, _keras().Layer))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        if not (value.built or value.variables):  # a GAN is never called itself, and so never counts as built
            raise TypeError(
                f"{path} is not built, so it has no weights yet for restore() to fill. "
                "Start it with keras.Input(shape), or call it on one batch first."
            )
        if hasattr(value, "jax_state_sync"):  # during fit(), the variables are empty
            value.jax_state_sync()
        weights = _weights_of(value)
        names = [name for name, weight in weights.items() if not weight.trainable]
        base = frozen_weights.left_out(weights, names, _fingerprint, path, saver)
        kept = [None if f"variables[{n}]" in (base or ()) else each for n, each in enumerate(value.variables)]
        optimizer = getattr(value, "optimizer", None)
        has_one = Optimizers().takes(optimizer)
        own = _save_optimizer(optimizer, value.variables, path, saver) if has_one else None
        others = {name: _save_optimizer(each, value.variables, path, saver) for name, each in other_optimizers(value)}
        return self.tagged([_save(kept, path, saver), own, base, _has_run(value), *([others] if others else [])])

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        arrays, optimizer, base, had_run, *others = saved
        if hasattr(live, "jax_state_sync"):
            live.jax_state_sync()
        _require_fit(live.variables, arrays, path)
        frozen_weights.require_same_base(_weights_of(live), base, _fingerprint, path, restorer)
        if optimizer is not None:
            if not Optimizers().takes(getattr(live, "optimizer", None)):
                raise Misfit(f"its {path.short} has an optimizer, so compile() the model before you restore it")
            inside = path.then(".optimizer")
            restorer.load_later(inside, _load_optimizer, live.optimizer, live.variables, optimizer, inside)
        for name, each in other_optimizers(live):
            if others and name in others[0]:
                inside = path.then(f".{name}")
                restorer.load_later(inside, _load_optimizer, each, live.variables, others[0][name], inside)
        restorer.load_later(path, _assign, live.variables, arrays, path)
        if had_run and not _has_run(live) and hasattr(live, "_symbolic_build"):
            restorer.change_later(_keep_generators_through_build, live)
        return live


def other_optimizers(model: Any) -> list[tuple[str, Any]]:
    """Lists those that a model keeps in attributes of its own, as a GAN does."""
    return [(name, each) for name, each in vars(model).items() if name != "optimizer" and Optimizers().takes(each)]


def _has_run(model: Any) -> bool:
    return bool(getattr(getattr(model, "_compile_loss", None), "built", False))


def _keep_generators_through_build(model: Any) -> None:
    """Keeps a model's next fit() from moving the generators as it builds.

    A model's first fit() looks at one batch, which draws random numbers. The saved run is past that.
    """

    def note_call(*arguments: Any, **options: Any) -> None:
        del vars(model)["_symbolic_build"]
        before = global_rng.capture()
        model._symbolic_build(*arguments, **options)
        global_rng.put_back(before)

    vars(model)["_symbolic_build"] = note_call


def _variables_among(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if Layers().takes(value):
            found += value.variables
        elif isinstance(value, _keras().Variable):
            found.append(value)
    return found


class Optimizers(Handler):
    name, is_object = "keras optimizer", True

    def takes(self, value: Any) -> bool:
        return bool(_keras() and isinstance(value, _keras().optimizers.Optimizer))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        known = _variables_among(saver.live_values())
        if not (value.built or known):
            raise TypeError(
                f"{path} is not built, so it has no variables yet for restore() to fill. "
                "Put its model in the state too, or call `optimizer.build(model.trainable_variables)` first."
            )
        return self.tagged(_save_optimizer(value, known, path, saver))

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        restorer.load_later(path, _load_optimizer, live, _variables_among(restorer.live_values()), saved, path)
        return live


class Variables(Handler):
    """A variable, a metric or a SeedGenerator."""

    name, is_object = "keras variables", True

    def takes(self, value: Any) -> bool:
        keras = _keras()
        return bool(keras and isinstance(value, (keras.Variable, keras.Metric, keras.random.SeedGenerator)))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return self.tagged(_save(self._variables_of(value), path, saver))

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        _require_fit(self._variables_of(live), saved, path)
        restorer.load_later(path, _assign, self._variables_of(live), saved, path)
        return live

    def _variables_of(self, value: Any) -> list[Any]:
        return list(value.variables) if isinstance(value, _keras().Metric) else [getattr(value, "state", value)]
