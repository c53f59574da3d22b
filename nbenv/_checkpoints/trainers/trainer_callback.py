"""What `checkpoints.callback()` returns: a loop's timing and signals, for Hugging Face's Trainer."""

import importlib
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.log import failing_alone
from nbenv._base.output import warn
from nbenv._checkpoints import edited_settings
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.loop import edits
from nbenv._checkpoints.loop.object_settings import KIND
from nbenv._checkpoints.loop.save_timer import Timer, read_every
from nbenv._checkpoints.loop.signals import Signals
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.ranks import Ranks, current_ranks, own_rank
from nbenv._checkpoints.trainers import trainer_arguments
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

    def on_init_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """Points Trainer and `latest()` to the run that has these arguments."""
        starter = self._starter
        if self._saves_in_our_folder(args):
            news = edited_settings.choose_a_run(starter, partial(trainer_arguments.edits_since, args), self._if_edited)
            folder = starter.used_last().folder.path
            if not (run := run_folders.read_run(folder)) or not run.loop:
                args.output_dir = (
                    str(folder)
                    if folder != starter.base or run_folders.number_of(Path(args.output_dir))
                    else args.output_dir
                )
            if news:
                say(f"{news} Trainer saves it in {folder}.")

    def _saves_in_our_folder(self, args: Any) -> bool:
        folder = Path(os.path.realpath(args.output_dir))
        return str(folder.parent if run_folders.number_of(folder) else folder) == os.path.realpath(self._starter.base)

    def _see_to_edits(self, args: Any, state: Any, optimizer: Any, scheduler: Any) -> None:
        checkpoint = Path(args.output_dir, stored.name_of(state.global_step))
        found = trainer_arguments.edits_since_the_checkpoint(args, checkpoint, optimizer)
        if found and self._if_edited == "new":
            raise NbenvError(
                f"Trainer has loaded {checkpoint}, though {edits.sentence(found)}. For a new run, call `latest()` "
                "after you have made the Trainer, or call `checkpoints.start_over()` once."
            )
        # The state of another optimizer is of no use.
        found = [edit._replace(part="optim", setting=KIND) if edit.setting == "optim" else edit for edit in found]
        edited_settings.require_a_choice(found, checkpoint, self._if_edited)
        if found:
            trainer_arguments.put_in_force(found, args, optimizer, scheduler)
            say(f"It goes on with the edit: {edits.sentence(found)}.")

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.global_step:
            self._see_to_edits(args, state, others.get("optimizer"), others.get("lr_scheduler"))
        self._timer, self._ranks, self._pause = Timer(), current_ranks(), None
        self._last_chance = self._save_began = time.monotonic()
        folder, registry = self._resumer.folder.path, self._resumer.registry
        if not self._saves_in_our_folder(args) and not own_rank():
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
        if not own_rank():
            trainer_arguments.write(Path(args.output_dir, stored.name_of(step)), args)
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
