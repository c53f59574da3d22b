"""Handlers for JAX's arrays and pytrees, and for Flax's NNX objects."""

import re
import sys
import zlib
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state.array_file import Stored
from nbenv._checkpoints.state.class_handlers import attributes_of, is_record
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import Misfit, no_object, require_same_names, require_same_shape
from nbenv._checkpoints.state.walk import PLAIN, Handler, Restorer, Saver


def is_array(value: object) -> bool:
    return is_a(value, "jax", "Array")


def require_at_hand(array: Any, path: KeyPath) -> None:
    """Raises TypeError unless this process can read all of the array."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{path} is a value that JAX is tracing. Save outside of jit(), with what it has returned.")
    if array.is_deleted():
        raise TypeError(f"{path} was donated to a jitted function, so it is gone. Assign the result in its place.")
    if not array.is_fully_addressable:
        raise TypeError(
            f"{path} is spread over several hosts, and nbenv writes JAX's arrays from one. Save them with Orbax's "
            "CheckpointManager, in a folder under env.paths.model that all the hosts share."
        )


def placed_like(live: Any, array: Any, path: KeyPath) -> Any:
    """Returns a NumPy array as JAX's. It is tied to devices only if the live one is, since others could not join it."""
    import jax

    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise Misfit(f"its {path.short} has the type {array.dtype}, which JAX has only with jax_enable_x64")
    if not (is_array(live) and not live.is_deleted() and live.committed):
        return jax.device_put(array)
    try:
        return jax.device_put(array, live.sharding)
    except ValueError as error:
        raise Misfit(f"its {path.short} has the shape {array.shape}, which the live sharding cannot split") from error


class Arrays(Handler):
    name = "jax array"

    def takes(self, value: Any) -> bool:
        return is_array(value)

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        jax = sys.modules["jax"]
        require_at_hand(value, path)
        details = {"shape": value.shape, "fixed": saver.first_shape(value.shape, path) == value.shape}
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            details["key"], value = jax.random.key_impl(value), jax.random.key_data(value)
            if not isinstance(details["key"], str):
                raise TypeError(f"{path} is a key of a generator that JAX does not name. Save its key_data().")
        elif value.weak_type:
            details["weak"] = True
        return self.tagged([saver.arrays.add(value), details])

    def load(self, content: Any, stored: Stored) -> Any:
        return super().load([stored.array(*content[0]), content[1]], stored)

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        import jax

        array, details = saved
        if details["fixed"] and is_array(live) and live.size:  # else the run may have let it grow
            require_same_shape(live.shape, details["shape"], path.short)
        if "key" in details:
            return jax.random.wrap_key_data(placed_like(live, array, path), impl=details["key"])
        result = placed_like(live, array, path)
        if details.get("weak"):  # it came from a Python number, so it gives way to the type of whatever it meets
            weak = jax.numpy.full(array.shape, array.dtype.type(0).item()).at[...].set(result)
            return jax.device_put(weak, result.sharding) if result.committed else weak
        return result


def _leaves_of(tree: Any) -> tuple[dict[str, Any], Any]:
    """Returns a tree's leaves by their paths, and its structure. A None counts, since an array may take its place."""
    trees = sys.modules["jax"].tree_util
    leaves, structure = trees.tree_flatten_with_path(tree, is_leaf=lambda node: node is None)
    return {trees.keystr(keys): leaf for keys, leaf in leaves}, structure


def _is_code(leaf: Any) -> bool:
    """Whether a leaf is a function, such as the activation of an Equinox module. It is taken from the live tree."""
    return callable(leaf) and not hasattr(leaf, "state_dict")


def _save_leaves(tree: Any, path: KeyPath, saver: Saver) -> dict[str, Any]:
    leaves, _ = _leaves_of(tree)
    return {keys: saver.save(leaf, path.inside(keys)) for keys, leaf in leaves.items() if not _is_code(leaf)}


def _restore_leaves(tree: Any, saved: dict[str, Any], path: KeyPath, restorer: Restorer) -> Any:
    """Returns a tree like this one, with the saved leaves."""
    leaves, structure = _leaves_of(tree)
    require_same_names({keys for keys, leaf in leaves.items() if not _is_code(leaf)}, set(saved), path)
    return structure.unflatten(
        [
            restorer.restore(leaf, saved[keys], path.inside(keys)) if keys in saved else leaf
            for keys, leaf in leaves.items()
        ]
    )


def _signature_of(tree: Any) -> str:
    """Returns a checksum of what a tree has besides its data: its structure, static fields and functions."""
    leaves, structure = _leaves_of(tree)
    words = f"{structure}{[leaf for leaf in leaves.values() if _is_code(leaf)]}"
    return f"{zlib.crc32(re.sub(r'0x[0-9a-fA-F]+', '', words).encode(errors='replace')):08x}"


class Trees(Handler):
    """Any class that is registered as a pytree, such as an Equinox module or Flax's TrainState.

    Only its leaves are stored. The rest may be code, so it is taken from the live tree.
    """

    name = "pytree"

    def takes(self, value: Any) -> bool:
        jax = sys.modules.get("jax")
        if not jax or jax.tree_util.all_leaves([value]) or hasattr(value, "_fields"):
            return False
        if not is_record(type(value)) or callable(value):
            return True
        # A dataclass of mere data is better stored as one: then it needs no live one to come back.
        leaves = jax.tree_util.tree_leaves(attributes_of(value))
        return not all(type(leaf) in PLAIN or hasattr(leaf, "__array_namespace__") or is_array(leaf) for leaf in leaves)

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        saver.needs_a_live_one(signature := _signature_of(value), path)
        return self.tagged([type(value).__name__, signature, _save_leaves(value, path, saver)])

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        class_name, signature, leaves = saved
        if type(live).__name__ != class_name:  # the best model so far, say, has the same structure as the present one
            others = (other for other in restorer.live_values() if type(other).__name__ == class_name)
            live = next((other for other in others if _signature_of(other) == signature), None)
        if live is None:
            raise no_object(path, class_name)
        return _restore_leaves(live, leaves, path, restorer)


class FlaxObjects(Handler):
    """NNX modules, optimizers, metrics, Rngs and variables, which are updated in place."""

    name, is_object = "nnx object", True

    def takes(self, value: Any) -> bool:
        nnx = sys.modules.get("flax.nnx")
        return bool(nnx and isinstance(value, (getattr(nnx, "Pytree", None) or nnx.Object, nnx.Variable)))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return self.tagged(_save_leaves(self._state_of(value), path, saver))

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        state = _restore_leaves(self._state_of(live), saved, path, restorer)
        nnx = sys.modules["flax.nnx"]
        if isinstance(live, nnx.Variable):
            restorer.load_later(path, nnx.update, [live], state)
        else:
            restorer.load_later(path, nnx.update, live, state)
        return live

    def _state_of(self, value: Any) -> Any:
        nnx = sys.modules["flax.nnx"]
        return nnx.state([value] if isinstance(value, nnx.Variable) else value)
