"""Handlers for MLX's arrays, modules and optimizers."""

import sys
from typing import Any

from nbenv._base.modules import is_a, is_regular
from nbenv._checkpoints.state import frozen_weights
from nbenv._checkpoints.state.array_file import Stored
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import Misfit, require_same_names, require_same_shape
from nbenv._checkpoints.state.walk import Handler, Restorer, Saver


def to_numpy(array: Any) -> Any:
    """Evaluates an array, which only its own thread may do, and returns a view of it: of bfloat16, as integers."""
    import numpy

    mx = sys.modules["mlx.core"]
    # The view is of a handle of our own, since `array += 1` would take the memory away from under the user's.
    return numpy.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else mx.array(array))


def _fingerprint(array: Any) -> str:
    return frozen_weights.fingerprint_of_array(to_numpy(array))


class Arrays(Handler):
    name = "mlx array"

    def takes(self, value: Any) -> bool:
        return is_a(value, "mlx.core", "array")

    def can_fill(self, value: Any) -> bool:
        return True

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        is_fixed = saver.first_shape(value.shape, path) == value.shape
        if not saver.is_trial:
            dtype = str(value.dtype).rpartition(".")[2]
            return self.tagged([saver.arrays.add(to_numpy(value)), dtype, is_fixed])
        if not is_regular("numpy"):
            raise TypeError(f"{path} is an array of MLX's, which is stored through NumPy. Install numpy.")
        return None

    def load(self, content: Any, stored: Stored) -> Any:
        return super().load([stored.array(*content[0]), *content[1:]], stored)

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        import mlx.core as mx

        content, dtype, is_fixed = saved
        if dtype == "bfloat16":
            array = mx.array(content).view(mx.bfloat16)
        else:
            array = mx.array(content, mx.float64 if dtype == "float64" else None)
        if not self.takes(live):
            return array
        if is_fixed and live.size:  # else the run may have let it grow
            require_same_shape(live.shape, array.shape, path.short)
        if (live.shape, live.dtype) != (array.shape, array.dtype) or not restorer.may_fill(path, id(live), id(saved)):
            return array
        restorer.change_later(live.__setitem__, ..., array)
        return live


def _arrays_of(tree: Any) -> dict[str, Any]:
    from mlx.utils import tree_flatten

    return {name: leaf for name, leaf in tree_flatten(tree) if Arrays().takes(leaf)}


class Modules(Handler):
    """MLX's modules, with their private arrays, which start with `_` and which MLX does not count as weights."""

    name, is_object = "mlx module", True

    def takes(self, value: Any) -> bool:
        return is_a(value, "mlx.nn", "Module")

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        weights, trained = _arrays_of(value.parameters()), _arrays_of(value.trainable_parameters())
        base = frozen_weights.left_out(
            weights, [name for name in weights if name not in trained], _fingerprint, path, saver
        )
        arrays = {name: array for name, array in _arrays_of(value).items() if name not in (base or ())}
        return self.tagged([{name: saver.save(each, path.inside(f".{name}")) for name, each in arrays.items()}, base])

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        from mlx.utils import tree_unflatten

        (content, base), weights, arrays = saved, _arrays_of(live.parameters()), _arrays_of(live)
        frozen_weights.require_same_base(weights, base, _fingerprint, path, restorer)
        private = {name for name in content if name.startswith("_") or "._" in name}
        require_same_names(set(weights), {*content, *(base or ())} - private, path)
        restored = {}
        for name in content.keys() & arrays.keys():
            restored[name] = restorer.restore(arrays[name], content[name], path.inside(f".{name}"))
            restorer.reserve(id(arrays[name]), None)
        if restored:
            restorer.load_later(path, live.update, tree_unflatten(sorted(restored.items())))
        return live


class Optimizers(Handler):
    name, is_object = "mlx optimizer", True

    def takes(self, value: Any) -> bool:
        return is_a(value, "mlx.optimizers", "Optimizer")

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return self.tagged(saver.save([each.state for each in _parts_of(value)], path.inside(".state")))

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        if len(saved) != len(_parts_of(live)):
            raise Misfit(f"its {path.short} is made of {len(saved)} optimizers, not {len(_parts_of(live))}")
        for part, state in zip(_parts_of(live), restorer.restore(None, saved, path.inside(".state")), strict=True):
            restorer.load_later(path, _set_state, part, state)
        return live


def _parts_of(optimizer: Any) -> list[Any]:
    """Lists the optimizers inside a MultiOptimizer, or else the optimizer itself."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def _set_state(optimizer: Any, state: dict[str, Any]) -> None:
    own = optimizer.state  # a compiled step holds this very dict
    own.clear()
    own.update(state)
    optimizer.state = own
