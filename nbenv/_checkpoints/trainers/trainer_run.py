"""Finds the run that has a Trainer's settings, and keeps Trainer from going on under other ones."""

import os
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints import edited_settings
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.loop import edits, object_settings
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.registry import Registry, TrainersView
from nbenv._checkpoints.state import machine_parts
from nbenv._checkpoints.trainers.trainer_arguments import TrainersSettings


class TrainerRun:
    """Is made with the Trainer. `parts` has its model, and the optimizer and the scheduler that it was given."""

    def __init__(self, starter: Starter, registry: Registry, if_edited: str | None, args: Any, parts: dict[str, Any]):
        self._starter, self._if_edited, self._args = starter, if_edited, args
        self._view = registry.trainers.setdefault(starter.base, TrainersView())
        self._model = edits.recognise("model", parts["model"], registry.known_objects, registry.container_ids)
        self.settings = TrainersSettings(args, parts.get("optimizer"), parts.get("lr_scheduler"), registry)

    @property
    def is_in_our_folder(self) -> bool:
        folder = Path(os.path.realpath(self._args.output_dir))
        return str(folder.parent if run_folders.number_of(folder) else folder) == os.path.realpath(self._starter.base)

    def choose(self) -> None:
        """Points Trainer and `latest()` to the run that has these settings."""
        self._view.refusal, used = "", ["model"] if self._model.is_used else []
        news = edited_settings.choose_a_run(self._starter, self.settings.edits_since, self._if_edited, used)
        folder = self._starter.used_last().folder.path
        run = run_folders.read_run(folder)
        if run and run.loop:
            return
        if os.path.realpath(self._args.output_dir) != os.path.realpath(folder):
            self._args.output_dir = str(folder)
        if news:
            say(f"{news} Trainer saves it in {folder}.")
        found = self.settings.edits_since(run.record) if run else []
        self._view.refusal = edited_settings.refusal(found, folder, self._if_edited)
        self.settings.prepare_to_go_on(found)

    def begin(self, step: int, optimizer: Any, scheduler: Any) -> None:
        """Is called as the training begins, after Trainer has loaded the checkpoint of a step. Raises NbenvError."""
        self._model.is_used, self._view.refusal = True, ""
        if not step:
            return
        machine_parts.put_back_switches(object_settings.unwrapped(optimizer))
        checkpoint, given = Path(self._args.output_dir, stored.name_of(step)), self._view.latest
        again = "Trainer has loaded the checkpoint, so run the cell that makes your model again."
        if self.is_in_our_folder and given and given.step == step and given.path.resolve() != checkpoint.resolve():
            raise NbenvError(
                f"{given} is from a run with other settings. Call `latest()` after you make the Trainer. {again}"
            )
        found = self.settings.edits_since_the_checkpoint(checkpoint, optimizer)
        if refusal := edited_settings.refusal(found, checkpoint, self._if_edited):
            raise NbenvError(f"{refusal} {again}")
        if found:
            self.settings.put_in_force(found, step, optimizer, scheduler)
            say(f"It goes on with the edit: {edits.sentence(found)}.")
