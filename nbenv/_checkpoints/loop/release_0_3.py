"""Resumes from a loop's checkpoint that release 0.3 wrote. It holds the named state, and no other variable."""

import json
import random
import sys
from collections import UserList, deque
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice, pairwise, repeat
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.identity.samples import is_array
from nbenv._checkpoints.loop import object_settings
from nbenv._checkpoints.loop.data_loaders import Batches
from nbenv._checkpoints.loop.feeds import NoPosition, base_of, set_state
from nbenv._checkpoints.loop.finished_items import is_table, quick_checksum
from nbenv._checkpoints.loop.level import Level, Mark, Position
from nbenv._checkpoints.loop.seeded_order import samplers_of
from nbenv._checkpoints.loop.way_back import WayBack
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.resumer import DoesNotFit, Loaded, Resumer
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.class_handlers import attributes_of, is_record
from nbenv._checkpoints.state.state import State, unpack, unpack_into
from nbenv._checkpoints.variables.loop_variables import Homes, Variables
from nbenv._checkpoints.variables.stack import Stack
from nbenv._machine.facts import Saved


def names_in(run: Mapping[str, Any]) -> tuple[str, list[str]] | None:
    """Returns the name of the loop that saved a checkpoint, and those of the loops that had ended before it."""
    first = (run.get("loop") or {}).get("0")
    return (first["name"], list(first["finished"])) if first else None


class FromState(WayBack):
    """Such a checkpoint, for the loop that saved it or for one that had ended before."""

    def __init__(self, resumer: Resumer, saved: Saved, loaded: Loaded, name: str) -> None:
        super().__init__(resumer, saved, loaded)
        self.warn_of_other_ranks(len(ranks := loaded.run["loop"]))
        self._own = own = ranks.get(str(own_rank()), ranks["0"])
        self._carried, self.names = dict(own["carried"]), list(resumer.state.objects)
        self.has_more_to_give = bool(self._carried)
        self._earlier = own["finished"].get(name) if name != own["name"] else None
        if self._earlier:
            done = (self._earlier["place"] or {"index": 0})["index"]
            self.positions = [Position(name or None, "iteration", "", 0, done, done, None, None, None, None, [])]
            self.ending, self.must_be_saved_anew = "left", True
        else:
            inner_numbers = [each["number"] for each in own["path"][1:]]
            self.positions = list(map(_position, own["path"], [*inner_numbers, 0]))

    def restore(self, variables: Variables, stack: Stack, homes: Homes | None, *, is_final: bool) -> None:
        resumer, own, objects = self.resumer, self._own, self.resumer.state.objects
        loaded = resumer.folder.watched(lambda: resumer.load(self.saved.path))
        try:
            resumer.put_back(self.saved.path, loaded, leaving=own["own_values"], undoing=True)
        except DoesNotFit:
            if not self._earlier:  # else the code between the loops has yet to add to the objects
                raise
        else:
            _put_back_layers(objects, own["changed"], own["mid_step"]["eval"])
            self._put_back_gradients()
            for name in own["own_values"].keys() & objects.keys():
                unpack_into({name: objects[name]}, own["own_values"][name])
        if self._earlier:
            _put_back_generators(objects, self._earlier["generators"])

    def require_the_same_items(self, level: Level) -> None:
        """Raises NoPosition. Such a checkpoint has no identity, by which other items would be a new run."""
        items, position, total = level.feed.iterable, self.positions[0], level.feed.total
        if total is not None and total < position.done:
            raise NoPosition(f"it has done {level.noun} {position.done:,}, and the loop now ends at {total:,}")
        if isinstance(items, range):
            now = level.feed.checksum_at_the_start(position.done)
        elif type(items) in (list, tuple, deque, UserList, str, bytes) or is_array(items):
            now = reduce(lambda so_far, item: quick_checksum(item, so_far), islice(items, position.done), 0)
        elif is_table(items) or is_a(items, "torch.utils.data", "TensorDataset"):
            rows = items.with_format(None) if is_table(items) else items
            now = quick_checksum([rows[number] for number in range(0, position.done, position.done // 64 + 1)])
        else:
            return
        if position.done and position.items not in (None, now):
            raise NoPosition(
                f"the {position.done:,} items that it had done are no longer the first ones, in that order"
            )

    def _put_back_gradients(self) -> None:
        weights, names = dict(_weights(self.resumer.state.objects)), self._own["mid_step"]["gradients"]
        for weight in weights.values():
            weight.grad = None
        if names:
            sharded = [name for name in names if hasattr(weights[name], "to_local")]
            state = State(
                {"gradients": (gradients := {n: sys.modules["torch"].zeros_like(weights[n]) for n in sharded})}
            )
            state.put_back(state.read(self.saved.path / "nbenv-gradients") or {})
            for name, gradient in gradients.items():
                weights[name].grad = gradient if name in sharded else gradient.to(weights[name].device)

    def rewind(self, mark: Mark, variables: Variables, stack: Stack, homes: Homes | None) -> None:
        if captured := json.loads(mark.generators):
            _put_back_generators(self.resumer.state.objects, captured)

    def reopen(self, level: Level, position: Position) -> Iterator[Any]:
        saved = position.feed
        if self._earlier:
            return iter(())
        if position.kind == "stream":
            return level.feed.reopen(position.done, {"last": None, "state": saved["state"] and unpack(saved["state"])})
        if position.kind != "DataLoader":
            return level.feed.reopen(position.done, None)
        if not isinstance(level.feed, Batches):
            raise NoPosition("enumerate() has started the loader already. Write `enumerate(checkpoints.loop(loader))`")
        _set_counters(level.feed.iterable, saved["counters"])
        paths = self._own["path"]
        epoch = next(
            (outer["index"] for outer, inner in pairwise(paths) if inner["mark"]["feed"] is saved),
            0,
        )
        start: dict[str, Any] = {"first": None, "ahead": [], "is_drawn_out": False, "generators": []}
        return level.feed.reopen(position.done, start | {"seeds": saved["seeds"] and [*saved["seeds"], epoch]})

    def prepare(self, levels: list[Level], variables: Variables) -> None:
        """Gives an iterable that was made before the loops what it had kept from one epoch to the next."""
        iterable = levels[-1].feed.iterable
        kind, carried = self._carried.pop(".".join(str(level.number) for level in levels), (None, None))
        if kind != type(iterable).__name__ or id(iterable) not in variables.reach.nodes:
            return
        if base_of(iterable) is not iterable:
            _set_counters(iterable, carried["state"])
        elif isinstance(iterable, Iterator):
            set_state(iterable, unpack(carried["state"]))


def _position(saved: Mapping[str, Any], loops_before_the_inner: int) -> Position:
    def mark(generators: object) -> Mark:
        return Mark("", [], json.dumps(generators))

    feed, at_start = saved["mark"]["feed"], saved["mark"]["generators"]
    after = [None] * (loops_before_the_inner - 1) + [saved["after_inner"]] if loops_before_the_inner else []
    return Position(
        name=saved["name"] or None,
        noun="",
        kind=saved["kind"],
        number=saved["number"],
        done=saved["index"],
        total=None,
        metric=saved["metric"],
        feed=feed,
        items=feed["checksum"] if saved["kind"] == "sequence" and feed["keys"] is None else None,
        opening=mark(feed["generators"]) if saved["kind"] == "stream" else None,
        marks=list(map(mark, [at_start, *after])),
    )


def _weights(objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each of torch's weights once, named by the first object that has it."""
    seen = set()
    for name, value in object_settings.contents(objects):
        if is_a(value, "torch.nn", "Module"):
            weights = list(value.parameters())
        elif is_a(value, "torch.optim", "Optimizer"):
            weights = [each for group in value.param_groups for each in group["params"]]
        else:
            weights = [value] if is_a(value, "torch", "Tensor") and value.is_leaf else []
        for number, weight in enumerate(weights):
            if id(weight) not in seen:
                seen.add(id(weight))
                yield f"{name}/{number}", weight


def _put_back_layers(objects: Mapping[str, Any], changed: Mapping[str, Any], in_eval: Sequence[str]) -> None:
    for name, model in object_settings.contents(objects):
        if not object_settings.is_model(model):
            continue
        for path, layer in object_settings.unwrapped(model).named_modules():
            setattr(layer, "_training" if isinstance(layer, dict) else "training", f"{name}.{path}" not in in_eval)
            for key, value in changed.get(f"{name}.{path}".rstrip("."), {}).items():
                if key != "requires_grad":
                    setattr(layer, key, value)
                    continue
                flags = value if isinstance(value, list) else repeat(value)
                for weight, flag in zip(layer.parameters(recurse=False), flags, strict=False):
                    weight.requires_grad = flag


def _put_back_generators(objects: Mapping[str, Any], captured: Mapping[str, Any]) -> None:
    global_rng.put_back(captured["global"])
    for path, container, key in _places(objects, "", 4):
        if path in captured["own"]:
            _put_back_generator(container, key, captured["own"][path])


def _places(container: Any, where: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
    for key, value in list(islice(container.items() if isinstance(container, dict) else enumerate(container), 50)):
        yield (path := f"{where}[{key!r}]"), container, key
        if depth and isinstance(value, (dict, list, tuple)):
            yield from _places(list(value) if isinstance(value, tuple) else value, path, depth - 1)
        elif depth and (is_record(type(value)) or hasattr(type(value), "state_dict")):
            yield from _places(getattr(value, "__dict__", None) or attributes_of(value), path, depth - 1)


def _put_back_generator(container: Any, key: Any, saved: Any) -> None:
    value = container[key]
    if type(value) is random.Random:
        global_rng.set_python_state(value, saved)
    elif is_a(value, "numpy.random", "RandomState"):
        value.set_state(saved)
    elif is_a(value, "numpy.random", "Generator"):
        value.bit_generator.state = saved
    elif is_a(value, "torch", "Generator"):
        if len(saved) == len(value.get_state()):  # a GPU's does not fit a CPU's
            value.set_state(global_rng.from_text(bytes(saved).hex()))
    elif is_a(value, "keras.random", "SeedGenerator"):
        value.state.assign(saved)
    elif is_a(value, "mlx.core", "array"):
        container[key] = sys.modules["mlx.core"].array(saved, dtype=value.dtype)
    elif is_a(value, "flax.nnx", "Module") or is_a(value, "flax.nnx", "Rngs"):
        nnx = sys.modules["flax.nnx"]
        nnx.update(value, _with_keys(nnx.state(value, nnx.RngState), saved, are_all_keys=True))
    else:
        container[key] = _with_keys(value, saved, are_all_keys=False)


def _with_keys(tree: Any, keys: list[Any], *, are_all_keys: bool) -> Any:
    jax, remaining = sys.modules["jax"], iter(keys)

    def replace(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array)
        if is_array and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(
                jax.numpy.asarray(next(remaining), "uint32"), impl=jax.random.key_impl(leaf)
            )
        is_key = are_all_keys or (is_array and leaf.shape == (2,) and leaf.dtype == "uint32")
        return jax.numpy.asarray(next(remaining), "uint32") if is_key else leaf

    return jax.tree_util.tree_map(replace, tree)


def _set_counters(loader: Any, counters: Mapping[str, int]) -> None:
    for name, value in counters.items():
        for each in [loader] if name == "iteration" else samplers_of(base_of(loader)._index_sampler):
            if hasattr(each, name):
                setattr(each, name, value)
