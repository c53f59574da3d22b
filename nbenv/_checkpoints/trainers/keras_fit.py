"""Resumes Keras's `fit()` at the end of an epoch, with its callbacks."""

import sys
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.identity.contents import is_not_content
from nbenv._checkpoints.loop import object_settings
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.trainers.fit_loop import FitLoop, by_class, name_of
from nbenv._checkpoints.trainers.keras_data import (
    DATA,
    KerasEpochs,
    described,
    is_on_tensorflow,
    require_no_hidden_draws,
)
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.calls import Given
from nbenv._checkpoints.variables.frames import callers, is_users_function, package_of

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
        self._past: dict[str, Any] = {"logs": [], "columns": [], "metrics": []}
        self._tables, self._epochs, first = tables, KerasEpochs(arguments), arguments["initial_epoch"]
        self._epochs.variables["past"] = self._past
        working = by_class([each for each in others if kinds.kind_of(each) is not kinds.Kind.OUTPUT])
        given = Given(
            objects={name_of(model, running): model, **working},
            settings={name: described(arguments[name]) for name in (*DATA, *_SETTINGS)},
            saved={f"CSVLogger_{number}": each.csv_file for number, each in enumerate(tables) if each.append},
            if_read={"params": ("epochs", arguments["epochs"])},
        )
        self._loop = FitLoop(self._starter, self._options, running, given, self._epochs)
        self._outline, self._checked_steps = _outline(model), set[int]()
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
            if len(self.model.metrics_variables) == len(self._past["metrics"]):
                for variable, values in zip(self.model.metrics_variables, self._past["metrics"], strict=True):
                    variable.assign(values)
            self._callbacks.on_train_end = partial(self._wind_up, dict(self._past["logs"][-1]))

    def _wind_up(self, last: dict[str, Any], logs: object = None) -> None:
        del self._callbacks.on_train_end
        self._callbacks.on_train_end(last)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.model._initial_epoch = None  # or the model's next fit() would begin there too
        self._epochs.note_an_epoch()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        with self._loop.closing_on_an_error():
            _require_the_same(self._outline, _outline(self.model))
            if "tf.random" not in self._options.ignore:
                require_no_hidden_draws(self.model, self._checked_steps)
        self._past["metrics"] = [each.numpy().copy() for each in self.model.metrics_variables]
        self._past["logs"].append(dict(logs or {}))
        self._past["columns"] = [each.keys for each in self._tables]
        self._loop.end_epoch(stops=bool(self.model.stop_training))

    def on_train_end(self, logs: object = None) -> None:
        self.model._initial_epoch = None
        self._loop.close()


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
    has_the_usual_step = not is_users_function(type(model).train_step)  # another may never call the model itself
    if is_on_tensorflow(iterator) and has_the_usual_step and not (model.built and model.optimizer.built):
        with model.distribute_strategy.scope():
            model._symbolic_build(data_batch=iterator._distributed_dataset.element_spec)


def _outline(model: Any) -> dict[str, str]:
    """Describes what a checkpoint does not have, and what Keras may have compiled into its step."""
    parts = object_settings.describe("model", model)
    return {
        "the number of the model's variables": str(len(model.variables)),
        "the number of trainable variables": str(len(model.trainable_variables)),
    } | {
        f"{part}.{name}": text
        for part, settings in parts.items()
        for name, text in settings.items()
        if not name.endswith("learning_rate") and not is_not_content(name)
    }


def _require_the_same(before: dict[str, str], now: dict[str, str]) -> None:
    for name, text in before.items():
        if now.get(name, text) != text:
            raise NbenvError(
                f"During fit(), {name} has changed from {text} to {now[name]}, which a resume could not repeat. Build "
                "each layer before fit(), keep a setting that changes in a keras.Variable, and use one fit() for each "
                "phase."
            )
