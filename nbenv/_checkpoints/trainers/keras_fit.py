"""Resumes Keras's `fit()` at the end of an epoch, with its callbacks and its place in the data."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.trainers.fit_loop import Epochs, FitLoop, by_class, name_of
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.calls import Given
from nbenv._checkpoints.variables.frames import callers, is_users_function, package_of

_DATA = ("x", "y", "sample_weight", "validation_data")
_SETTINGS = (
    *("batch_size", "shuffle", "class_weight", "initial_epoch", "steps_per_epoch"),
    *("validation_steps", "validation_batch_size", "validation_freq"),
)


def join_keras(placeholder: object, callbacks: Any, starter: Starter, options: Options) -> None:
    """Gives a CallbackList that is being set up a last callback, which so sees what all the others have done."""
    base = sys.modules["keras"].callbacks.Callback
    callbacks.callbacks[:] = [base() if each is placeholder else each for each in callbacks.callbacks]
    if not any(isinstance(each, _KerasFit) for each in callbacks.callbacks):
        kind = type("NbenvCallback", (_KerasFit, base), {"__module__": __name__})
        callbacks.callbacks.append(kind(callbacks, starter, options))


class _KerasFit:
    model: Any

    def __init__(self, callbacks: Any, starter: Starter, options: Options) -> None:
        super().__init__()
        self._callbacks, self._starter, self._options = callbacks, starter, options

    def on_train_begin(self, logs: object = None) -> None:
        running = _frame_of_fit()
        arguments, model = dict(running.f_locals), self.model
        others = [
            each for each in self._callbacks.callbacks if type(each) is not sys.modules["keras"].callbacks.Callback
        ]
        _require_a_fit_that_can_resume(arguments, others)
        _build(model, arguments["epoch_iterator"])
        tables = [each for each in others if is_a(each, "keras.callbacks", "CSVLogger")]
        data, first = {name: arguments[name] for name in _DATA}, arguments["initial_epoch"]
        self._past: dict[str, Any] = {"logs": [], "columns": []}
        self._tables, self._epochs = (
            tables,
            _Epochs(max(0, arguments["epochs"] - first), data, arguments["epoch_iterator"]),
        )
        self._epochs.variables["past"] = self._past
        working = by_class([each for each in others if kinds.kind_of(each) is not kinds.Kind.OUTPUT])
        given = Given(
            objects={name_of(model, running): model, **working},
            settings={name: _described(arguments[name]) for name in (*_DATA, *_SETTINGS)},
            saved={f"CSVLogger_{number}": each.csv_file for number, each in enumerate(tables) if each.append},
            if_read={"params": ("epochs", arguments["epochs"])},
        )
        self._loop = FitLoop(self._starter, self._options, running, given, self._epochs)
        if self._loop.done:
            model._initial_epoch = max(arguments["epochs"], 1) if self._loop.has_ended else first + self._loop.done
            self._go_on(first)

    def _go_on(self, first: int) -> None:
        """Gives the tables the rows that they have emptied, and `on_train_end()` the logs that it would have had."""
        for table, columns in zip(self._tables, self._past["columns"], strict=False):
            table.keys, table.append_header = columns, not table.append
            for epoch, logs in enumerate([] if table.append else self._past["logs"], first):
                table.on_epoch_end(epoch, logs)
        if self._loop.has_ended:
            self._callbacks.on_train_end = partial(self._wind_up, dict(self._past["logs"][-1]))

    def _wind_up(self, last: dict[str, Any], logs: object = None) -> None:
        del self._callbacks.on_train_end
        self._callbacks.on_train_end(last)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.model._initial_epoch = None  # or the model's next fit() would begin there too
        self._epochs.note_an_epoch()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._past["logs"].append(dict(logs or {}))
        self._past["columns"] = [each.keys for each in self._tables]
        self._loop.end_epoch(stops=bool(self.model.stop_training))

    def on_train_end(self, logs: object = None) -> None:
        self.model._initial_epoch = None
        self._loop.close()


class _Epochs(Epochs):
    """Brings Keras's iterator to its position, where that is more than the generators, by reading the data again."""

    def __init__(self, count: int, data: dict[str, Any], iterator: Any) -> None:
        super().__init__(count, {name: each for name, each in data.items() if not isinstance(each, Iterator)})
        self._iterator = iterator
        self._since: list[str] = []  # a mark of the start of each epoch, from the last that began afresh
        x, goes_on = data["x"], iterator.steps_per_epoch is not None
        is_tensorflows = _is_tensorflows_dataset(x) or (
            hasattr(iterator, "_distributed_dataset") and type(iterator.data_adapter).__name__ == "ArrayDataAdapter"
        )
        has_workers = kinds.is_loader(x) and x.num_workers and (goes_on or x.persistent_workers)
        # These draw from generators that cannot be read. Without a seed, TensorFlow's differ in each run anyway.
        self._remembers = bool(has_workers or (is_tensorflows and _tensorflow_has_a_seed()) or isinstance(x, Iterator))
        if iterator.steps_per_execution > 1 and (self._remembers or goes_on):
            raise NbenvError("A resume could not find its place in this data. Compile with `steps_per_execution=1`.")

    def _is_afresh(self) -> bool:
        return not self._remembers and not (self._iterator.steps_per_epoch and self._iterator._steps_seen)

    def _mark(self) -> str:
        """Notes what an epoch's order is drawn from, which in newer releases of Keras is a count of the epochs."""
        return json.dumps([global_rng.capture(), vars(self._iterator.data_adapter).get("_epoch")])

    def _go_to(self, mark: str, *, has_an_iterator: bool = False) -> None:
        """With `steps_per_epoch`, an epoch reads from the iterator that the one before has made as it ended."""
        (generators, count), iterator = json.loads(mark), self._iterator
        if has_an_iterator and iterator.steps_per_epoch:
            vars(iterator.data_adapter).update({} if count is None else {"_epoch": count - 1})
            iterator._current_iterator = iter(iterator._get_iterator())
        vars(iterator.data_adapter).update({} if count is None else {"_epoch": count})
        global_rng.put_back(generators)

    def note_an_epoch(self) -> None:
        self._since = [*([] if self._is_afresh() else self._since), self._mark()]

    def position(self, done: int) -> Any:
        return [*([] if self._is_afresh() else self._since), self._mark()]

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        if done and done < (self.total or 0):
            self._since = position[:-1]
            if len(self._since) > 1:
                say(f"The data of {len(self._since)} finished epochs is read again, to come to the same batches.")
            for number, mark in enumerate(position):
                self._go_to(mark, has_an_iterator=not number and len(self._since) < done)
                if number < len(self._since):
                    self._read_an_epoch()
        return super().reopen(done, position)

    def _read_an_epoch(self) -> None:
        with self._iterator.catch_stop_iteration():
            for *_, batches in self._iterator:
                if not isinstance(batches, list):  # only on torch has the iterator read them itself
                    next(batches)


def _is_tensorflows_dataset(value: object) -> bool:
    return is_a(value, "tensorflow.python.data.ops.dataset_ops", "DatasetV2")


def _tensorflow_has_a_seed() -> bool:
    return sys.modules["tensorflow.python.eager.context"].global_seed() is not None


def _frame_of_fit() -> FrameType:
    for frame in callers(sys._getframe()):
        if package_of(frame.f_globals) == "keras" and "epoch_iterator" in frame.f_code.co_varnames:
            return frame
    raise NbenvError("Only Keras's own fit() can use this callback. For a loop of yours, use `env.loop()`.")


def _require_a_fit_that_can_resume(arguments: dict[str, Any], callbacks: list[Any]) -> None:
    if any(is_a(each, "keras.callbacks", "BackupAndRestore") for each in callbacks):
        raise NbenvError("BackupAndRestore would resume this fit() too. Take it out of the callbacks.")
    if isinstance(arguments["validation_data"], Iterator):
        raise NbenvError(
            "validation_data is a generator, whose position cannot be saved. Give arrays, a dataset or a PyDataset."
        )


def _build(model: Any, iterator: Any) -> None:
    """Makes the weights and the optimizer's variables, which on TensorFlow would be made only at the first batch."""
    if hasattr(iterator, "_distributed_dataset") and not (model.built and model.optimizer.built):
        with model.distribute_strategy.scope():
            model._symbolic_build(data_batch=iterator._distributed_dataset.element_spec)


def _described(value: Any) -> Any:
    """Turns TensorFlow's tensors into arrays, and a dataset into its steps, each with its arguments."""
    if type(value) in (list, tuple) and len(value) < 100:
        return [_described(each) for each in value]
    if type(value) is dict:
        return {key: _described(each) for key, each in value.items()}
    if is_a(value, "tensorflow", "Tensor"):
        return value._numpy() if value.dtype.is_numpy_compatible else None
    if not _is_tensorflows_dataset(value):
        return value
    arguments = {name: getattr(each, "_func", each) for name, each in vars(value).items() if "seed" not in name}
    known = (each for each in arguments.values() if _is_an_argument(each))
    return [type(value).__name__, *map(_described, known), *map(_described, value._inputs())]


def _is_an_argument(value: Any) -> bool:
    if type(value) is list:
        return bool(value) and all(map(_is_an_argument, value))
    return is_a(value, "tensorflow", "Tensor") or is_users_function(value) or type(value) in (int, float, bool)
