"""A loop's timing and signals, for Hugging Face's Trainer."""

import atexit
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.log import failing_alone
from nbenv._base.modules import is_a
from nbenv._base.output import warn
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.save_timer import Timer
from nbenv._checkpoints.loop.signals import Signals
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.messages import say, say_what_is_lost, tell
from nbenv._checkpoints.ranks import Ranks, current_ranks, own_rank
from nbenv._checkpoints.trainers.trainer_batches import TrainersBatches
from nbenv._checkpoints.trainers.trainer_rotation import TrainersRotation
from nbenv._checkpoints.trainers.trainer_run import TrainerRun
from nbenv._checkpoints.variables.frames import callers
from nbenv._machine.hosts.frontends import is_called_from
from nbenv._project.caches import weigh


class TrainerCallback:
    """Tells Trainer when to save, and deletes its old checkpoints. Trainer writes them itself."""

    def __init__(self, starter: Starter, options: Options) -> None:
        self._starter, self._options, self._every = starter, options, options.every
        self._resumer = resumer = starter.resumer_of(starter.base)
        self._signals = Signals(
            resumer.folder.current_registry, lambda: None, lambda: self._pause, _is_training, is_patient=True
        )
        self._pause: float | None = None
        self._ranks: Ranks | None = None
        self._is_urgent = self._is_at_the_limit = self._owes_a_save = self._has_stopped = False
        self._run: TrainerRun | None = None
        self._step = self._saved_step = 0
        self._last_save = ExitStack()  # which the time limit does not interrupt
        self._replaced = ExitStack()
        self._batches: TrainersBatches | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        trainer = _calling_trainer()
        self._run = TrainerRun(self._starter, self._resumer.registry, self._options, trainer, is_late=False)
        if self._run.is_in_our_folder:
            self._run.choose()
        if trainer.accelerator.scaler is None:  # it would fail on the scaler that a GPU has saved
            trainer._load_scaler = lambda checkpoint: None

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        registry, trainer = self._resumer.registry, _calling_trainer()
        for earlier in list(registry.trainings.values()):  # those that raised, of which Trainer tells no callback
            earlier.end()
        registry.time_limit.require_time_to_begin()
        if self._run is None:  # the callback has been added to a Trainer that was there
            self._run = TrainerRun(self._starter, registry, self._options, trainer, is_late=True)
        self._has_stopped = self._run.begin(trainer, others["optimizer"], others["lr_scheduler"])
        self._folder = self._resumer.folder.beside(Path(args.output_dir).absolute())
        # Frequent saves would fill the disk, or each make a commit on the Hub.
        is_seldom = not args.save_total_limit or args.push_to_hub
        self._timer = Timer(is_on_drive=self._folder.is_on_drive, is_seldom=is_seldom)
        self._ranks, self._pause, self._owes_a_save = current_ranks(), None, False
        self._step = self._saved_step = self._first_step = state.global_step
        self._last_chance = self._save_began = self._saved_at = time.monotonic()
        if not self._run.is_in_our_folder and not own_rank():
            ours = self._resumer.folder.path
            warn(f"Trainer saves in {args.output_dir}, but latest() looks in {ours}. Give that as `output_dir`.")
        if not args.save_total_limit:
            say("Trainer keeps every checkpoint, which can fill the disk. `save_total_limit=3` keeps the newest three.")
        self._rotation = TrainersRotation(args, state, self._folder)
        registry.trainings[self._folder.path] = self
        registry.hooks.add("post_run_cell", self._after_cell)
        atexit.register(self._tell_of_lost_work)
        self._signals.install()
        # As the last callback, it sees what the others have asked for.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda each: each is self)
        self._has_stopped |= state.global_step >= state.max_steps > 0
        self._batches, loader = None, others["train_dataloader"]
        if self._has_stopped:
            say(f"This run has ended at step {state.global_step}, so nothing is left to train.")
            control.should_training_stop = True  # which Trainer looks at only after a step
            self._replace(trainer, "_run_epoch", lambda *arguments, **others: None)
            self._replace(trainer, "get_batch_samples", lambda *arguments: ([], None))  # before it had the former
        elif isinstance(loader, sys.modules["torch"].utils.data.DataLoader) and hasattr(loader, "set_epoch"):
            checkpoint = self._folder.path / stored.name_of(state.global_step)
            self._batches = TrainersBatches(trainer, loader, checkpoint, self._run.batches, self._options.ignore)
            self._replace(trainer, "get_batch_samples", self._batches)
            if self._batches.has_to_catch_up:  # which restores the generators sooner
                self._replace(trainer, "_load_rng_state", lambda checkpoint: None)

    def _replace(self, owner: Any, name: str, value: object) -> None:
        """Sets an attribute until the training ends."""
        if name in vars(owner):
            self._replaced.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._replaced.callback(delattr, owner, name)
        setattr(owner, name, value)

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._rotation.hand_back()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        now = self._save_began = time.monotonic()
        pause = self._pause = now - self._last_chance
        self._last_chance, self._step, registry = now, state.global_step, self._resumer.registry
        is_last = state.global_step >= state.max_steps or control.should_training_stop
        answer = [
            bool(self._signals.held) or now >= self._timer.last_chance_at(pause),
            registry.time_limit.left <= self._timer.time_to_go_on(pause) and not is_last,
            now >= self._timer.due_at(self._every, pause) or is_last,
        ]
        answers = self._ranks.gather(f"after step {state.global_step}", answer) if self._ranks else [answer]
        self._is_urgent, self._is_at_the_limit, is_due = map(any, zip(*answers, strict=True))
        if self._is_urgent or self._is_at_the_limit or is_due or self._owes_a_save:
            control.should_save = True
        if self._is_at_the_limit and not control.should_evaluate:
            self._last_save.enter_context(registry.time_limit.not_interrupting())
        self._owes_a_save = control.should_save
        # A resume would skip the evaluation that ends this epoch, so the save comes after it.
        if args.eval_strategy == "epoch" and (is_last or float(state.epoch).is_integer()):
            control.should_save = False
        self._expect_a_save(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._owes_a_save |= control.should_training_stop and not self._has_stopped
        control.should_save = control.should_save or self._owes_a_save
        if self._has_stopped and self._step == self._first_step:
            control.should_save = control.should_evaluate = False
        self._save_began = time.monotonic()
        self._expect_a_save(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._save_began = time.monotonic()  # Trainer evaluates before it saves
        if self in self._resumer.registry.trainings.values():
            self._rotation.take_over()
            self._owes_a_save |= control.should_training_stop and not self._has_stopped
            control.should_save = control.should_save or self._owes_a_save
            if self._owes_a_save and args.save_strategy == "best":  # or Trainer would save only a better model
                self._last_save.callback(setattr, args, "save_strategy", args.save_strategy)
                args.save_strategy = type(args.save_strategy)("steps")

    def _expect_a_save(self, control: Any) -> None:
        if control.should_evaluate:
            self._rotation.hand_back()
        else:
            self._rotation.take_over()
        if control.should_save:  # until on_save() shows that it has worked
            self._resumer.registry.store.last_saves[self._folder.path] = False

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        step, registry = state.global_step, self._resumer.registry
        self._saved_step, self._saved_at, self._owes_a_save = step, self._save_began, False
        self._is_at_the_limit &= not control.should_training_stop  # it has finished in time
        self._has_stopped = control.should_training_stop
        own = self._batches.as_data() if self._batches else {}
        batches = self._ranks.gather(f"saving step {step}", own) if self._ranks else [own]
        if not own_rank():
            self._finish_the_checkpoint(state, others["model"], batches)
        self._timer.note_save(self._save_began, self._every, self._pause or 0.0)
        registry.record.cell_watcher.note_save(step, str(Path(args.output_dir)))
        registry.store.last_saves[self._folder.path] = True
        registry.store.logs.copy_soon()
        self._last_save.close()
        if not control.should_training_stop:  # at its end, Trainer may delete the checkpoint that a rerun needs
            self._rotation.hand_back()
        # Several ranks must agree on a signal that has come during the save, which they do after the next step.
        if self._is_urgent or self._is_at_the_limit or (self._signals.held and not self._ranks):
            self._stop_if_asked(step)
        self._last_chance = time.monotonic()

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._resumer.registry.store.logs.copy_soon()
        self._step = self._saved_step
        self.end()

    def end(self) -> None:
        registry = self._resumer.registry
        self._tell_of_lost_work()
        self._rotation.hand_back()
        self._last_save.close()
        self._replaced.close()
        self._batches = None  # which holds the Trainer
        registry.hooks.remove("post_run_cell", self._after_cell)
        for folder in [folder for folder, each in registry.trainings.items() if each is self]:
            del registry.trainings[folder]
        self._signals.deliver()

    def leave_to_parent(self) -> None:
        atexit.unregister(self._tell_of_lost_work)
        self._signals.remove()

    def _finish_the_checkpoint(self, state: Any, model: Any, batches: list[Any]) -> None:
        checkpoint = self._folder.path / stored.name_of(state.global_step)
        if not checkpoint.is_dir():  # as in a search, which saves elsewhere
            return
        assert self._run
        diverged = self._resumer.find_divergence({"model": model}, f"step {state.global_step}")
        is_early = self._has_stopped and state.global_step < state.max_steps
        self._run.write(checkpoint, diverged, batches, has_stopped=is_early)
        try:
            tell(self._timer.note_written(0.0, self._folder.watched(lambda: weigh(checkpoint))))
            self._rotation.rotate(checkpoint, state.best_model_checkpoint)
        except NbenvError as error:
            warn(f"The checkpoint is saved, but older ones were not deleted. {error}")

    def _stop_if_asked(self, step: int) -> None:
        registry, is_at_the_limit = self._resumer.registry, self._is_at_the_limit
        self._is_urgent = self._is_at_the_limit = False
        with failing_alone("Copying the logs"):
            registry.store.copy_logs_now()
        if self._ranks:
            self._ranks.gather(f"waiting for step {step} to be saved")
        if self._signals.held or is_at_the_limit:
            say(f"Saved step {step}. Run the same code again to go on from there.")
        self._signals.deliver_after_a_save()
        if is_at_the_limit:
            registry.time_limit.end_the_block()

    def _tell_of_lost_work(self) -> None:
        atexit.unregister(self._tell_of_lost_work)
        say_what_is_lost(self._step, self._saved_step, self._last_chance - self._saved_at, "step")

    def _after_cell(self, result: object) -> None:
        if not _is_training():
            self.end()


def _calling_trainer() -> Any:
    owners = (frame.f_locals.get("self") for frame in callers(sys._getframe()))
    return next(each for each in owners if is_a(each, "transformers.trainer", "Trainer"))


def _is_training() -> bool:
    return is_called_from("transformers.trainer", "train")
