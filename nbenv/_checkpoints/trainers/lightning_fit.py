"""Resumes Lightning's `fit()` at the end of an epoch, after all that Lightning does there."""

import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.trainers.fit_loop import Epochs, FitLoop, by_class, name_of
from nbenv._checkpoints.variables.calls import Given
from nbenv._checkpoints.variables.frames import callers
from nbenv._checkpoints.variables.kinds import Kind, kind_of

_SETTINGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches"),
    *("limit_val_batches", "check_val_every_n_epoch", "val_check_interval", "max_steps", "min_epochs", "min_steps"),
    *("overfit_batches", "reload_dataloaders_every_n_epochs"),
)
_ONLY_SHOW = ("ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "Timer")
_OF_A_SAVER = (
    *("monitor", "mode", "save_top_k", "save_last", "save_weights_only", "filename"),
    *("_every_n_epochs", "_every_n_train_steps"),
)
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def join_lightning(placeholder: object, trainer: Any, starter: Starter, options: Options) -> None:
    """Has a Trainer's fits go through a `_LightningFit`, since no hook comes after an epoch's last step."""

    def setup(_: object, trainer: Any, *others: object, **named: object) -> None:
        trainer.fit_loop.run = _LightningFit(trainer, starter, options).run

    base = sys.modules[type(trainer.fit_loop).__module__.partition(".loops")[0]].Callback
    own = type("NbenvCallback", (base,), {"setup": setup, "__module__": __name__})()
    trainer.callbacks[:] = [own if each is placeholder else each for each in trainer.callbacks]
    setup(own, trainer)


class _LightningFit:
    def __init__(self, trainer: Any, starter: Starter, options: Options) -> None:
        self._trainer, self._starter, self._options = trainer, starter, options
        self._loop: FitLoop | None = None
        self._flags: dict[str, Any] = {}  # what the Trainer and its callbacks keep in plain attributes

    def run(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        frames = list(callers(sys._getframe()))
        if any(
            re.match(r"\w*lightning.*\.tuner\.(lr_finder|batch_size)", str(each.f_globals.get("__name__")))
            for each in frames
        ):
            type(loop).run(loop)  # a short trial, which the Tuner takes back
            return
        _require_a_fit_that_can_resume(trainer, frames)
        self._running, self._loop = frames.pop(0), None
        loop.on_run_start, loop.on_advance_end = self._begin, self._end_epoch
        try:
            type(loop).run(loop)
        except BaseException:
            self._close("raised")
            raise
        self._close("finished")

    def _close(self, ending: Any) -> None:
        del self._trainer.fit_loop.on_run_start, self._trainer.fit_loop.on_advance_end, self._running
        if self._loop:
            self._loop.close(ending)
            self._loop = None

    def _begin(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        type(loop).on_run_start(loop)
        self._flags = {}
        metrics = [getattr(trainer._logger_connector, name) for name in _METRICS]
        variables = {"flags": self._flags, "counts": list(_counts_in(loop)), "metrics": metrics}
        epochs = Epochs(
            lambda: trainer.max_epochs - trainer.current_epoch if trainer.max_epochs > 0 else None, variables
        )
        self._savers = [each for each in trainer.callbacks if _is_one_of(each, ["ModelCheckpoint"])]
        self._loop = FitLoop(self._starter, self._options, self._running, self._given(), epochs)
        if self._flags:
            trainer.should_stop, loop.epoch_loop._batches_that_stepped = self._flags["stops"], self._flags["stepped"]
            for saver, folder in zip(self._savers, self._flags["folders"], strict=True):
                saver.dirpath = folder if os.path.isdir(folder or "") else saver.dirpath  # a logger's is new each run
            for each in (loop, loop.epoch_loop):
                each.on_iteration_done()

    def _given(self) -> Given:
        trainer, module = self._trainer, self._trainer.lightning_module
        shown = [each for each in trainer.callbacks if kind_of(each) is Kind.OUTPUT or _is_one_of(each, _ONLY_SHOW)]
        optimizers, schedules = trainer.optimizers, trainer.lr_scheduler_configs
        loaders = trainer.fit_loop._combined_loader.flattened
        if any(isinstance(each, Iterator) for each in loaders):
            raise NbenvError("The training data is a generator, whose position cannot be saved. Give a DataLoader.")
        objects = {
            name_of(module, self._running): module,
            **{f"optimizer_{n + 1}" if n else "optimizer": each for n, each in enumerate(optimizers)},
            **{f"scheduler_{n + 1}" if n else "scheduler": each.scheduler for n, each in enumerate(schedules)},
            **by_class([each for each in trainer.callbacks if each not in (*shown, *self._savers)]),
            "train_dataloaders": loaders,
            "val_dataloaders": trainer.val_dataloaders,
            "datamodule": trainer.datamodule,
        }
        settings = {name: getattr(trainer, name) for name in _SETTINGS}
        settings["intervals"] = [[each.interval, each.frequency, each.monitor] for each in schedules]
        settings["ModelCheckpoint"] = [_settings_of_a_saver(each, trainer) for each in self._savers]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        saved = {**by_class(self._savers), "scaler": scaler, "schedules": schedules}
        length = ("max_epochs", trainer.max_epochs)
        return Given(objects, settings, saved, {"max_epochs": length, "estimated_stepping_batches": length})

    def _end_epoch(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        type(loop).on_advance_end(loop)
        assert self._loop
        timers = [each.time_remaining() for each in trainer.callbacks if _is_one_of(each, ["Timer"])]
        if trainer.should_stop and any(left is not None and left <= 0 for left in timers):
            self._loop.close("raised")  # `max_time` has cut the epoch short, and a rerun has time for it
        else:
            self._flags.update(stops=trainer.should_stop, stepped=loop.epoch_loop._batches_that_stepped)
            self._flags["folders"] = [each.dirpath for each in self._savers]
            has_its_steps = 0 <= trainer.max_steps <= trainer.global_step
            self._loop.end_epoch(stops=has_its_steps or (trainer.should_stop and loop._can_stop_early))


def _settings_of_a_saver(saver: Any, trainer: Any) -> list[Any]:
    is_a_loggers = trainer.loggers and os.path.basename(saver.dirpath or "") == "checkpoints"
    return [None if is_a_loggers else saver.dirpath, *(getattr(saver, name) for name in _OF_A_SAVER)]


def _is_one_of(callback: object, names: Any) -> bool:
    """Goes by the names of Lightning's classes, since it comes as two packages."""
    return any(each.__name__ in names and "lightning" in each.__module__ for each in type(callback).__mro__)


def _counts_in(loop: Any) -> Iterator[Any]:
    """Yields the objects in which a loop, and those inside it, count epochs, batches and steps."""
    for part in vars(loop).values():
        if _is_one_of(part, ["_BaseProgress"]):
            yield part
        elif _is_one_of(part, ["_Loop"]):
            yield from _counts_in(part)


def _require_a_fit_that_can_resume(trainer: Any, frames: list[FrameType]) -> None:
    if any(each.f_code.co_name == "_fit_impl" and each.f_locals["ckpt_path"] for each in frames):
        raise NbenvError(
            "The callback resumes this fit() by itself, so leave `ckpt_path` out. To begin from the weights in a file, "
            "load them with `load_from_checkpoint()`."
        )
    if trainer.reload_dataloaders_every_n_epochs > 1:
        raise NbenvError("A resume would make the loaders at other epochs. Set `reload_dataloaders_every_n_epochs=1`.")
    if not _is_one_of(trainer.strategy, ["SingleDeviceStrategy", "DDPStrategy"]) or _is_one_of(
        trainer.strategy, ["DeepSpeedStrategy"]
    ):
        raise NbenvError(
            f"The callback cannot save {type(trainer.strategy).__name__}'s state. Take it out, and resume with "
            "`ckpt_path=env.checkpoints().latest()`."
        )
