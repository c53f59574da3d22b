"""All that a run draws random numbers from: the global generators, and the generators and keys in its state.

A loop notes them as an iteration begins. After a resume, the code that shuffles for an inner loop draws what it drew.
"""

import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from nbenv._base.modules import is_a
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.class_handlers import attributes_of, is_record

_DEPTH = 4
_MOST_ITEMS = 50  # of one container. A generator does not hide among a run's results


class _Source(NamedTuple):
    get: Callable[[], Any]  # as JSON data
    put: Callable[[Any], object]


def capture(objects: Mapping[str, Any], device_types: Collection[str]) -> dict[str, Any]:
    """Returns the state of every source, as JSON data."""
    own = {path: source.get() for path, source in _sources(objects, "", _DEPTH)}
    return {"global": global_rng.capture(device_types), "own": own}


def put_back(objects: Mapping[str, Any], captured: Mapping[str, Any]) -> None:
    global_rng.put_back(captured["global"])
    for path, source in _sources(objects, "", _DEPTH):
        if path in captured["own"]:
            source.put(captured["own"][path])


def private_generator(owner: Any, depth: int = _DEPTH) -> str | None:
    """Names a generator that a dataset or a sampler has made for itself, if it has one."""
    if type(owner) in (list, tuple):
        parts = {f"[{number}]": item for number, item in enumerate(owner[:10])}
    else:
        parts = {f".{name}": value for name, value in getattr(owner, "__dict__", {}).items()}
    for name, value in parts.items():
        if _generator(value) and not _is_global(value):
            return name
        if depth and not isinstance(value, (type, type(sys))) and (inner := private_generator(value, depth - 1)):
            return name + inner
    return None


def _is_global(generator: object) -> bool:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    return any(generator is each for each in (numpy and numpy.random.mtrand._rand, torch and torch.default_generator))


def _sources(container: Any, where: str, depth: int) -> Iterator[tuple[str, _Source]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in list(islice(items, _MOST_ITEMS)):
        path = f"{where}[{key!r}]"
        if isinstance(value, (str, int, float)):
            continue
        if source := _generator(value):
            yield path, source
        elif isinstance(value, (dict, list)):
            yield from _sources(value, path, depth - 1) if depth else ()
        elif is_a(value, "mlx.core", "array"):
            if _is_raw_key(value):
                yield path, _Source(value.tolist, partial(_put_mlx_key, container, key))
        elif "jax" in sys.modules and (arrays := [leaf for leaf in _leaves(value) if is_a(leaf, "jax", "Array")]):
            if any(map(_is_jax_key, arrays)):
                yield path, _Source(partial(_jax_keys, value), partial(_put_jax_keys, container, key))
        elif depth and isinstance(value, tuple):
            yield from _sources(list(value), path, depth - 1)
        elif depth and is_record(type(value)):
            yield from _sources(getattr(value, "__dict__", None) or attributes_of(value), path, depth - 1)
        elif depth and hasattr(type(value), "state_dict"):  # its lists may be a whole dataset, so they are not searched
            yield from _sources(getattr(value, "__dict__", {}), path, 0)


def _generator(value: Any) -> _Source | None:
    if type(value) is random.Random:
        return _Source(value.getstate, partial(global_rng.set_python_state, value))
    if is_a(value, "numpy.random", "RandomState"):
        return _Source(lambda: global_rng.without_arrays(value.get_state(legacy=False)), value.set_state)
    if is_a(value, "numpy.random", "Generator"):
        return _Source(
            lambda: global_rng.without_arrays(value.bit_generator.state), partial(setattr, value.bit_generator, "state")
        )
    if is_a(value, "torch", "Generator"):
        return _Source(lambda: value.get_state().tolist(), partial(_put_torch_state, value))
    if is_a(value, "keras.random", "SeedGenerator"):
        return _Source(lambda: value.state.numpy().tolist(), value.state.assign)
    return None


def _put_torch_state(generator: Any, state: list[int]) -> None:
    torch = sys.modules["torch"]
    if len(state) == len(generator.get_state()):  # a GPU's does not fit a CPU's
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))


def _is_raw_key(array: Any) -> bool:
    return tuple(array.shape) == (2,) and str(array.dtype).endswith("uint32")


def _put_mlx_key(container: Any, key: object, words: list[int]) -> None:
    mx = sys.modules["mlx.core"]
    container[key] = mx.array(words, dtype=mx.uint32)


def _leaves(value: object) -> list[Any]:
    return list(sys.modules["jax"].tree_util.tree_leaves(_nnx_state(value)))


def _nnx_state(value: object) -> Any:
    """Gives the generators of one of Flax's NNX objects as a tree. Anything else is returned as it is."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.state(value, nnx.RngState) if nnx and isinstance(value, (nnx.Module, nnx.Rngs)) else value


def _is_jax_key(leaf: Any) -> bool:
    return is_a(leaf, "jax", "Array") and (_is_typed_key(leaf) or _is_raw_key(leaf))


def _is_typed_key(array: Any) -> bool:
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _random_leaves(value: object) -> dict[int, Any]:
    """Finds a tree's keys, by their place among its leaves. NNX also counts how often each has been used."""
    is_nnx = is_a(value, "flax.nnx", "Module") or is_a(value, "flax.nnx", "Rngs")
    return {number: leaf for number, leaf in enumerate(_leaves(value)) if is_nnx or _is_jax_key(leaf)}


def _jax_keys(value: object) -> list[Any]:
    key_data = sys.modules["jax"].random.key_data
    return [(key_data(leaf) if _is_typed_key(leaf) else leaf).tolist() for leaf in _random_leaves(value).values()]


def _put_jax_keys(container: Any, key: object, keys: list[Any]) -> None:
    jax, value = sys.modules["jax"], container[key]
    leaves, shape = jax.tree_util.tree_flatten(tree := _nnx_state(value))
    for (number, leaf), words in zip(_random_leaves(value).items(), keys, strict=False):
        leaves[number] = jax.numpy.asarray(words, dtype="uint32")
        if _is_typed_key(leaf):
            leaves[number] = jax.random.wrap_key_data(leaves[number], impl=jax.random.key_impl(leaf))
    if tree is value:
        container[key] = shape.unflatten(leaves)
    else:
        sys.modules["flax.nnx"].update(value, shape.unflatten(leaves))
