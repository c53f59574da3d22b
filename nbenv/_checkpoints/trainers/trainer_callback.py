"""What `checkpoints.callback()` returns: a loop's timing and signals, for Hugging Face's Trainer."""

import importlib
import time
from pathlib import Path
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._base.output import warn
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.loop.save_timer import Timer, read_every
from nbenv._checkpoints.loop.signals import Signals
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.ranks import Ranks, current_ranks, own_rank
from nbenv._checkpoints.trainers.trainer_run import TrainerRun
from nbenv._machine.hosts.frontends import is_called_from


def make_callback(starter: Starter, every: object, if_edited: str | None) -> Any:
    seconds = read_every(every)
    base = importlib.import_module("transformers").TrainerCallback
    return type("NbenvCallback", (_Callback, base), {})(starter, seconds, if_edited)


class _Callback:
    """Tells Trainer when to save. Trainer writes and rotates the checkpoints itself."""

    def __init__(self, starter: Starter, every: float | None, if_edited: str | None) -> None:
        self._starter, self._every, self._if_edited = starter, every, if_edited
        self._resumer = resumer = starter.resumer_of(starter.base)
        self._signals = Signals(resumer.folder.current_registry, lambda: None, lambda: self._pause, _is_training)
        self._pause: float | None = None
        self._ranks: Ranks | None = None
        self._is_urgent = False
        self._run: TrainerRun | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._run = TrainerRun(self._starter, self._resumer.registry, self._if_edited, args, others)
        if self._run.is_in_our_folder:
            self._run.choose()

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._run is None:  # the callback has been added to a Trainer that was there
            self._run = TrainerRun(
                self._starter, self._resumer.registry, self._if_edited, args, {"model": others["model"]}
            )
        self._run.begin(state.global_step, others["optimizer"], others["lr_scheduler"])
        self._timer, self._ranks, self._pause = Timer(), current_ranks(), None
        self._last_chance = self._save_began = time.monotonic()
        folder, registry = self._resumer.folder.path, self._resumer.registry
        if not self._run.is_in_our_folder and not own_rank():
            warn(f"Trainer saves in {args.output_dir}, but latest() looks in {folder}. Give that as `output_dir`.")
        if not args.save_total_limit:
            say("Trainer keeps every checkpoint, which can fill the disk. `save_total_limit=3` keeps the newest three.")
        if earlier := registry.trainings.pop(Path(args.output_dir), None):
            earlier.leave_to_parent()  # a training that raised, of which Trainer tells no callback
        registry.trainings[Path(args.output_dir)] = self
        registry.hooks.add("post_run_cell", self._after_cell)
        self._signals.install()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        now = self._save_began = time.monotonic()
        pause = self._pause = now - self._last_chance
        self._last_chance = now
        is_urgent = bool(self._signals.held) or now >= self._timer.last_chance_at(pause)
        answers = [[is_urgent, now >= self._timer.due_at(self._every, pause)]]
        if self._ranks:
            answers = self._ranks.gather(f"after step {state.global_step}", answers[0])
        self._is_urgent = any(urgent for urgent, _ in answers)
        if self._is_urgent or any(due for _, due in answers) or state.global_step >= state.max_steps:
            self._signals.stop_waiting()
            control.should_save = True
        if control.should_save:  # until on_save() shows that it has worked
            self._resumer.registry.store.last_saves[Path(args.output_dir).absolute()] = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._save_began = time.monotonic()  # Trainer evaluates before it saves

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        step, registry = state.global_step, self._resumer.registry
        if self._run and not own_rank():
            self._run.settings.write(Path(args.output_dir, stored.name_of(step)))
        self._timer.note_save(self._save_began, self._every, self._pause or 0.0)
        registry.record.cell_watcher.note_save(step, str(Path(args.output_dir)))
        registry.store.last_saves[Path(args.output_dir).absolute()] = True
        registry.store.logs.copy_soon()
        if self._is_urgent:
            self._is_urgent = False
            with failing_alone("Copying the logs"):
                registry.store.copy_logs_now()
            if self._ranks:
                self._ranks.gather(f"waiting for step {step} to be saved")
            self._signals.deliver_after_a_save(f"Saved step {step}. Run the same code again to go on from there.")
        self._last_chance = time.monotonic()

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._resumer.registry.store.logs.copy_soon()
        self._end()

    def leave_to_parent(self) -> None:
        self._signals.remove()

    def _after_cell(self, result: object) -> None:
        if not _is_training():
            self._end()

    def _end(self) -> None:
        registry = self._resumer.registry
        registry.hooks.remove("post_run_cell", self._after_cell)
        for folder in [folder for folder, each in registry.trainings.items() if each is self]:
            del registry.trainings[folder]
        self._signals.deliver()


def _is_training() -> bool:
    return is_called_from("transformers.trainer", "train")
