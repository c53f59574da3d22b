"""Finds the run that has a Trainer's settings, and keeps Trainer from going on under other ones."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import namespace_of
from nbenv._checkpoints import edited_settings
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.identity.texts import Texts
from nbenv._checkpoints.loop import edits, object_settings
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.messages import say
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.registry import Registry, TrainersView
from nbenv._checkpoints.state import machine_parts
from nbenv._checkpoints.trainers.trainer_arguments import TrainersSettings
from nbenv._checkpoints.trainers.trainer_identity import TrainersIdentity
from nbenv._checkpoints.trainers.trainer_stops import TrainersStops

# What the first batch and the first save note in a model's config. To a later loop, their lack would be an edit.
_SET_BY_TRAINING = ("problem_type", "architectures")


class TrainerRun:
    """Is made with the Trainer. It `is_late` if the callback was added later, and Trainer has made its optimizer."""

    def __init__(self, starter: Starter, registry: Registry, options: Options, trainer: Any, *, is_late: bool) -> None:
        self._starter, self._registry, self._if_edited, self._args = starter, registry, options.if_edited, trainer.args
        self._view = registry.trainers.setdefault(starter.base, TrainersView())
        self._model = edits.recognise("model", trainer.model, registry.known_objects, registry.container_ids)
        self._config: Any = namespace_of(getattr(trainer.model, "config", None))
        optimizer, scheduler = (None, None) if is_late else (trainer.optimizer, trainer.lr_scheduler)
        self._settings = TrainersSettings(trainer.args, optimizer, scheduler, registry)
        self._identity = TrainersIdentity(trainer, Texts(starter.paths), options.ignore, registry, self._view, is_late)

    @property
    def is_in_our_folder(self) -> bool:
        folder = Path(os.path.realpath(self._args.output_dir))
        return str(folder.parent if run_folders.number_of(folder) else folder) == os.path.realpath(self._starter.base)

    def choose(self) -> None:
        """Points Trainer and `latest()` to the run that has these settings."""
        self._view.refusal, used = "", ["model"] if self._model.is_used else []
        news = edited_settings.choose_a_run(self._starter, self._edits_since, self._if_edited, used)
        folder = self._starter.used_last().folder.path
        run = run_folders.read_run(folder)
        if run and run.loop:
            return
        if os.path.realpath(self._args.output_dir) != os.path.realpath(folder):
            self._args.output_dir = str(folder)
        if news:
            say(f"{news} Trainer saves it in {folder}.")
        found = self._edits_since(run.record) if run else []
        self._view.refusal = edited_settings.refusal(found, folder, self._if_edited)
        self._settings.prepare_to_go_on(found)

    def _edits_since(self, record: Mapping[str, Any]) -> list[edits.Edit]:
        return self._settings.edits_since(record) + self._identity.edits_since(record.get("works_on"))

    def write(self, checkpoint: Path, diverged: str | None, batches: list[Any], *, has_stopped: bool) -> None:
        """`batches` has each rank's position in its data."""
        record: dict[str, Any] = {"works_on": self._identity.as_data(), "stops": self._stops.as_data(has_stopped)}
        record |= {"batches": dict(enumerate(batches)), "diverged": diverged}
        record["config"] = {name: self._config[name] for name in _SET_BY_TRAINING if self._config.get(name)}
        with suppress(OSError):  # Trainer may have saved elsewhere
            (checkpoint / run_folders.RUN_FILE).write_text(json.dumps(self._settings.as_data() | record))

    def begin(self, trainer: Any, optimizer: Any, scheduler: Any) -> bool:
        """Is called after Trainer has loaded its checkpoint. Says if the run has stopped early. Raises NbenvError."""
        step, self._stops = trainer.state.global_step, TrainersStops(trainer, self._registry)
        self.batches: Mapping[str, Any] = {}  # this rank's position in its data, at the checkpoint
        self._identity.begin()
        self._model.is_used, self._view.refusal = True, ""
        if not step:
            return False
        machine_parts.put_back_switches(object_settings.unwrapped(optimizer))
        checkpoint, given = Path(self._args.output_dir, stored.name_of(step)), self._view.latest
        again = "Trainer has loaded the checkpoint, so run the cell that makes your model again."
        if self.is_in_our_folder and given and given.step == step and given.path.resolve() != checkpoint.resolve():
            raise NbenvError(
                f"{given} is from a run with other settings. Call `latest()` after you make the Trainer. {again}"
            )
        record = {}
        with suppress(OSError, ValueError, TypeError):
            record = run_folders.read_record(checkpoint)
        found = self._settings.edits_since_the_checkpoint(record, optimizer)
        found += self._identity.edits_since(record.get("works_on"))
        if refusal := edited_settings.refusal(found, checkpoint, self._if_edited):
            raise NbenvError(f"{refusal} {again}")
        if found:
            self._settings.put_in_force(found, step, optimizer, scheduler)
            say(f"It goes on with the edit: {edits.sentence(found)}.")
        elif self._config:
            self._config.update(
                {name: each for name, each in record.get("config", {}).items() if name in _SET_BY_TRAINING}
            )
        self.batches = record.get("batches", {}).get(str(own_rank()), {})
        return self._stops.put_back(record.get("stops", {})) and not found
