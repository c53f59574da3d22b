"""Brings the data of Keras's `fit()` to where a finished epoch has left it, and describes TensorFlow's datasets."""

import inspect
import json
import pickle
import random
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.trainers.fit_loop import Epochs
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.frames import is_users_class, is_users_function

DATA = ("x", "y", "sample_weight", "validation_data")
_DEEPEST_CLOSURE = 4
_MAY_DRAW = r"Shuffle|Random|Rng|Sample|Normal|Multinomial|Generator|PyFunc|Call|If|While"  # the last hold other steps


class KerasEpochs(Epochs):
    """Reads the data of finished epochs again, where its position is more than the random generators."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are the variables of the running `fit()`."""
        data = {name: arguments[name] for name in DATA if not isinstance(arguments[name], Iterator)}
        super().__init__(lambda: max(0, arguments["epochs"] - arguments["initial_epoch"]), data)
        self._arguments, self._iterator = arguments, arguments["epoch_iterator"]
        self._since: list[str] = []  # a mark of the start of each epoch, from the last that began afresh
        x, goes_on = arguments["x"], self._iterator.steps_per_epoch is not None
        if self._iterator.steps_per_execution > 1 and (goes_on or isinstance(x, Iterator)):
            raise NbenvError("A resume could not find its place in this data. Compile with `steps_per_execution=1`.")
        has_workers = kinds.is_loader(x) and x.num_workers and (goes_on or x.persistent_workers)
        self._shuffles_validation = _draws_in_tensorflow(arguments["validation_data"])
        # Later cells may read on from where the fit has left the user's own objects.
        self._outlasts_the_fit = bool(
            has_workers or isinstance(x, Iterator) or _draws_in_tensorflow(x) or self._shuffles_validation
        )
        is_arrays = type(self._iterator.data_adapter).__name__ == "ArrayDataAdapter"
        shuffles_arrays = is_arrays and arguments["shuffle"] and is_on_tensorflow(self._iterator) and _has_a_seed()
        self._remembers = self._outlasts_the_fit or bool(shuffles_arrays)

    def note_an_epoch(self) -> None:
        self._since = self.position(0)

    def position(self, done: int) -> list[str]:
        """Notes what an epoch's order is drawn from, which in newer releases of Keras is a count of the epochs."""
        is_afresh = not self._remembers and not (self._iterator.steps_per_epoch and self._iterator._steps_seen)
        mark = json.dumps([global_rng.capture(), vars(self._iterator.data_adapter).get("_epoch")])
        return [*([] if is_afresh else self._since), mark]

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        if done:
            self._go_through(position, done)
        return super().reopen(done, position)

    def pass_over(self, done: int, position: Any) -> None:
        if self._outlasts_the_fit:
            self._go_through(position, done)

    def _go_through(self, marks: list[str], done: int) -> None:
        self._since = marks[:-1]
        if len(self._since) > 1:
            say(f"The data of {len(self._since)} finished epochs is read again, to come to the same batches.")
        validation = self._validation_iterator() if self._shuffles_validation else None
        for number, mark in enumerate(marks):
            self._go_to(mark, has_an_iterator=not number and len(self._since) < done)
            if number < len(self._since):
                drawn = {*self.drawing_from, *_read_an_epoch(self._iterator)}
                # TensorFlow's thread is then some batches ahead, and not by as many as when a mark was made.
                is_ahead = is_on_tensorflow(self._iterator) and self._iterator.steps_per_epoch
                self.drawing_from = drawn if is_ahead and self._iterator._steps_seen else ()
                epoch, model = self._arguments["initial_epoch"] + number, self._arguments["self"]
                if validation and model._should_eval(epoch, self._arguments["validation_freq"]):
                    validation.reset()
                    _read_an_epoch(validation)

    def _go_to(self, mark: str, *, has_an_iterator: bool) -> None:
        """With `steps_per_epoch`, an epoch reads from the iterator that the one before has made as it ended."""
        (generators, count), iterator = json.loads(mark), self._iterator
        if has_an_iterator and iterator.steps_per_epoch:
            vars(iterator.data_adapter).update({} if count is None else {"_epoch": count - 1})
            iterator._current_iterator = iter(iterator._get_iterator())
        vars(iterator.data_adapter).update({} if count is None else {"_epoch": count})
        global_rng.put_back({name: each for name, each in generators.items() if name not in self.drawing_from})

    def _validation_iterator(self) -> Any:
        options = {"x": self._arguments["validation_data"], "steps_per_epoch": self._arguments["validation_steps"]}
        if is_on_tensorflow(self._iterator):
            options["distribute_strategy"] = self._iterator._distribute_strategy
        return type(self._iterator)(**options)


def _read_an_epoch(iterator: Any) -> set[str]:
    """Returns the names of the global generators that TensorFlow's batches have drawn from."""
    first = last = None
    with iterator.catch_stop_iteration():
        for *_, batches in iterator:
            if not isinstance(batches, list):  # only on torch has the iterator read them itself
                first = first or _pythons_generators()
                next(batches)
                for _ in range(iterator.steps_per_execution - 1):
                    next(batches, None)
                last = _pythons_generators()
                if iterator._steps_seen == 1 and hasattr(iterator.data_adapter, "py_dataset"):
                    first["python"] = last["python"]  # Keras has drawn the order, and is done with that
    return {name for name in first if first[name] != last[name]} if first and last else set()


def _pythons_generators() -> dict[str, bytes]:
    return {"python": pickle.dumps(random.getstate()), "numpy": pickle.dumps(sys.modules["numpy"].random.get_state())}


def is_on_tensorflow(iterator: Any) -> bool:
    return hasattr(iterator, "_distributed_dataset")


def _has_a_seed() -> bool:
    """Without one, TensorFlow draws other numbers in each run anyway."""
    return sys.modules["tensorflow.python.eager.context"].global_seed() is not None


def _is_a_dataset(value: object) -> bool:
    return is_a(value, "tensorflow.python.data.ops.dataset_ops", "DatasetV2")


def _draws_in_tensorflow(data: Any) -> bool:
    """Whether a dataset may give another epoch each time, by a seeded generator that cannot be read."""
    if not (_is_a_dataset(data) and _has_a_seed()):
        return False
    operations = (each.type for step in data._functions() for each in step.function.graph.get_operations())
    may_draw = any(re.search(_MAY_DRAW, name) for name in (type(data).__name__, *operations))
    return may_draw or any(map(_draws_in_tensorflow, data._inputs()))


def require_no_hidden_draws(model: Any, checked: set[int]) -> None:
    """Refuses a traced step that draws from a seeded generator of TensorFlow's, which no checkpoint can have."""
    steps = [each for each in (model.train_function, model.test_function) if type(each) is FunctionType]
    for function in (each for step in steps for each in inspect.getclosurevars(step).nonlocals.values()):
        for traced in getattr(function, "_list_all_concrete_functions", list)():
            if id(traced) in checked:
                continue
            checked.add(id(traced))
            graph = traced.graph.as_graph_def()
            nodes = chain(graph.node, *(each.node_def for each in graph.library.function))
            if node := next(filter(_is_a_seeded_draw, nodes), None):
                raise NbenvError(
                    f"The model draws from tf.random in {node.name}, and a resume could not go on with those numbers. "
                    "Set `self.seeds = keras.random.SeedGenerator()` in `__init__()`, and draw as in "
                    "`keras.random.normal(shape, seed=self.seeds)`. If the result does not depend on it, give "
                    'env.checkpoints() `ignore=["tf.random"]`.'
                )


def _is_a_seeded_draw(node: Any) -> bool:
    if node.op == "RngReadAndSkip":  # of a tf.random.Generator
        return _has_a_seed()
    return "seed2" in node.attr and bool(node.attr["seed"].i or node.attr["seed2"].i)


def described(value: Any) -> Any:
    """Turns TensorFlow's tensors into arrays, and a dataset into its steps, each with its arguments."""
    if type(value) in (list, tuple) and len(value) < 100:
        return [described(each) for each in value]
    if type(value) is dict:
        return {key: described(each) for key, each in value.items()}
    if is_a(value, "tensorflow", "Tensor"):
        return value._numpy() if value.dtype.is_numpy_compatible else None
    if not _is_a_dataset(value):
        return value
    arguments = [each for part in vars(value).values() for each in _arguments_in(part, _DEEPEST_CLOSURE)]
    return [type(value).__name__, *map(described, arguments), *map(described, value._inputs())]


def _arguments_in(value: Any, depth: int) -> list[Any]:
    """Finds what the user has given to a step, also in the functions that TensorFlow or Keras has put around it."""
    value = getattr(value, "_func", getattr(value, "_generator", value))
    if type(value) in (list, tuple) and not all(type(each) is str for each in value):
        return [each for item in value[:100] for each in _arguments_in(item, depth)]
    is_eager = is_a(value, "tensorflow.python.framework.ops", "EagerTensor")
    if is_eager or type(value) in (int, float, bool, partial, MethodType) or is_users_function(value):
        return [value]
    is_an_option = type(value) is str and depth < _DEEPEST_CLOSURE
    if is_an_option or is_a(value, "keras", "Layer") or is_users_class(type(value)):
        return [value]
    cells = value.__closure__ or () if type(value) is FunctionType and depth else ()
    held = (each for cell in cells for each in kinds.attributes_of(cell, kinds.Kind.HOLDER).values())
    return [each for part in held for each in _arguments_in(part, depth - 1)]
