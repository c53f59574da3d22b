"""Resumes Lightning's `fit()` at the end of an epoch, after all that Lightning does there."""

import sys
from collections.abc import Iterator
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.trainers.fit_loop import Epochs, FitLoop, by_class, name_of
from nbenv._checkpoints.variables.calls import Given

_SETTINGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches"),
    *("limit_val_batches", "check_val_every_n_epoch", "val_check_interval", "max_steps", "min_epochs", "min_steps"),
    *("overfit_batches", "reload_dataloaders_every_n_epochs"),
)
_ONLY_SHOW = ("ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "Timer")
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def join_lightning(placeholder: object, trainer: Any, base: type, starter: Starter, options: Options) -> None:
    """Has a Trainer's fits go through a `_LightningFit`, since no hook comes after an epoch's last step."""
    trainer.callbacks[:] = [base() if each is placeholder else each for each in trainer.callbacks]
    trainer.fit_loop.run = _LightningFit(trainer, base, starter, options).run


class _LightningFit:
    def __init__(self, trainer: Any, base: type, starter: Starter, options: Options) -> None:
        self._trainer, self._base, self._starter, self._options = trainer, base, starter, options
        self._loop: FitLoop | None = None
        self._flags: dict[str, Any] = {}  # what the Trainer and its loop keep in plain attributes

    def run(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        _require_a_fit_that_can_resume(trainer)
        self._running, self._loop = sys._getframe(), None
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
        count = trainer.max_epochs - trainer.current_epoch if trainer.max_epochs > 0 else None
        epochs = Epochs(count, {"flags": self._flags, "counts": list(_counts_in(loop)), "metrics": metrics})
        self._loop = FitLoop(self._starter, self._options, self._running, self._given(), epochs)
        if self._flags:
            trainer.should_stop, loop.epoch_loop._batches_that_stepped = self._flags["stops"], self._flags["stepped"]

    def _given(self) -> Given:
        trainer, module = self._trainer, self._trainer.lightning_module
        working = [
            each for each in trainer.callbacks if type(each) is not self._base and not _is_one_of(each, _ONLY_SHOW)
        ]
        savers = [each for each in working if _is_one_of(each, ["ModelCheckpoint"])]  # whose folder is new in each run
        optimizers, schedules = trainer.optimizers, trainer.lr_scheduler_configs
        objects = {
            name_of(module, self._running): module,
            **{f"optimizer_{n + 1}" if n else "optimizer": each for n, each in enumerate(optimizers)},
            **{f"scheduler_{n + 1}" if n else "scheduler": each.scheduler for n, each in enumerate(schedules)},
            **by_class([each for each in working if each not in savers]),
            "train_dataloaders": trainer.fit_loop._combined_loader.flattened,
            "val_dataloaders": trainer.val_dataloaders,
        }
        settings = {name: getattr(trainer, name) for name in _SETTINGS}
        settings["intervals"] = [[each.interval, each.frequency, each.monitor] for each in schedules]
        settings["ModelCheckpoint"] = [[each.monitor, each.mode, each.save_top_k] for each in savers]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        saved = {**by_class(savers), "datamodule": trainer.datamodule, "scaler": scaler, "schedules": schedules}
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
            has_its_steps = 0 <= trainer.max_steps <= trainer.global_step
            self._loop.end_epoch(stops=has_its_steps or (trainer.should_stop and loop._can_stop_early))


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


def _require_a_fit_that_can_resume(trainer: Any) -> None:
    if trainer.ckpt_path:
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
