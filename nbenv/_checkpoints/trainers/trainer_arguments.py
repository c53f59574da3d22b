"""The settings of a Trainer that decide its result, and what an edit to one of them needs."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nbenv._checkpoints.identity.traits import digest_of
from nbenv._checkpoints.loop import edits, object_settings
from nbenv._checkpoints.loop.edits import Edit
from nbenv._checkpoints.registry import Registry

_PART = "Trainer"
# How long it trains, what it reports and saves, and how it uses the machine.
_NO_EDITS = (
    r"num_train_epochs|max_steps|_.*|(.*_)?(log|logging|save|eval|report|hub|push|run|output|dir|metrics?|cache)(_.*)?"
    r"|(dataloader|ddp|fsdp|torch|tpu|use|do|include|trackio|skip|gradient_checkpointing)_(?!drop_last).*"
    r"|(fp16|bf16|tf32|mixed_precision|deepspeed|accelerator|parallelism|local_rank|debug).*|.*num_proc"
    r"|(disable_tqdm|resume|project).*"
    r"|fsdp|no_cuda|gradient_checkpointing|load_best_model_at_end|greater_is_better|distributed_state|full_determinism"
    r"|auto_find_batch_size|label_names|prediction_loss_only|ignore_data_skip|restore_callback_states_from_checkpoint"
)
_IN_THE_OPTIMIZER = {"adam_epsilon": "eps", "weight_decay": "weight_decay"}


class TrainersSettings:
    """Is made with the Trainer, whose optimizer and scheduler are then those that the user has given it, if any."""

    def __init__(self, arguments: Any, optimizer: Any, scheduler: Any, registry: Registry) -> None:
        self._arguments, self._edited_at = arguments, list[int]()
        self._given = {name: each for name, each in {"optimizer": optimizer, "scheduler": scheduler}.items() if each}
        self._known = {
            name: edits.recognise(name, each, registry.known_objects, registry.container_ids)
            for name, each in self._given.items()
        }
        self._put_in_force = edits.keeping((), {})

    def as_data(self) -> dict[str, Any]:
        settings = {part: each for name, known in self._known.items() for part, each in known.settings(name).items()}
        best = {True: "max", False: "min", None: None}[self._arguments.greater_is_better]
        settings = {_PART: _settings_of(self._arguments), **settings}
        return {"settings": settings, "edited_at": self._edited_at, "best": best}

    def edits_since(self, record: Mapping[str, Any]) -> list[Edit]:
        """Compares only what both have, since a release of transformers adds arguments and drops others."""
        began, now = record.get("settings", {}), _settings_of(self._arguments)
        found = [
            Edit(_PART, name, old, now[name], is_used=False)
            for name, old in began.get(_PART, {}).items()
            if now.get(name, old) != old
        ]
        # The state of another optimizer is of no use.
        found = [
            each._replace(part="optim", setting=object_settings.KIND) if each.setting == "optim" else each
            for each in found
        ]
        return found + [each for each in edits.before_a_restore(began, self._known, self._given) if not each.is_used]

    def prepare_to_go_on(self, found: Sequence[Edit]) -> None:
        """Is called before Trainer loads a checkpoint."""
        self._put_in_force = edits.keeping(
            [each for each in found if not self._is_under_trainers_schedule(each)], self._given
        )

    def edits_since_the_checkpoint(self, record: Mapping[str, Any], optimizer: Any) -> list[Edit]:
        """One that was saved without the callback has only its learning rate to go by."""
        if record:
            self._edited_at = list(record.get("edited_at", ()))
            return self.edits_since(record)
        rates = {f"{group['initial_lr']:.7g}" for group in optimizer.param_groups if "initial_lr" in group}
        is_trainers_own = len(rates) == 1 and "optimizer" not in self._given
        return self.edits_since({"settings": {_PART: {"learning_rate": rates.pop()}}}) if is_trainers_own else []

    def put_in_force(self, found: Sequence[Edit], step: int, optimizer: Any, scheduler: Any) -> None:
        """Puts back the edits that the checkpoint has overridden. Trainer reads the others as it goes."""
        self._put_in_force()
        self._edited_at.append(step)
        scheduler = object_settings.unwrapped(scheduler)
        for edit in found:
            if self._is_under_trainers_schedule(edit):
                _scale(
                    [object_settings.holders(self._given)[edit.part]], float(edit.now) / float(edit.before), scheduler
                )
            elif "optimizer" not in self._given:
                _give_to_the_optimizer(edit, self._arguments, optimizer.param_groups, scheduler)

    def _is_under_trainers_schedule(self, edit: Edit) -> bool:
        return edit.setting == "lr" and "scheduler" not in self._given


def _settings_of(arguments: Any) -> dict[str, str]:
    settings = {}
    for name, given in vars(arguments).items():
        value = getattr(given, "value", given)  # of an enum
        if re.fullmatch(_NO_EDITS, name):
            continue
        if value is None or isinstance(value, (bool, int, float)):
            settings[name] = f"{value:.7g}" if type(value) is float else str(value)
        elif value is not given:
            settings[name] = str(value).removesuffix("_fused")  # which the device chooses
        elif isinstance(value, (str, list, dict)):  # the user's text, which goes into no file
            settings[name] = f"#{digest_of(json.dumps(value, default=lambda each: type(each).__name__))[:6]}"
    return settings


def _give_to_the_optimizer(edit: Edit, arguments: Any, groups: list[dict[str, Any]], scheduler: Any) -> None:
    if edit.setting == "learning_rate":
        _scale(groups, arguments.learning_rate / float(edit.before), scheduler)
    elif edit.setting in ("adam_beta1", "adam_beta2"):
        for group in groups:
            group.update({"betas": (arguments.adam_beta1, arguments.adam_beta2)} if "betas" in group else {})
    elif key := _IN_THE_OPTIMIZER.get(edit.setting):
        for group in groups[:1] if key == "weight_decay" else groups:  # the second group has none
            group[key] = getattr(arguments, edit.setting)


def _scale(groups: list[dict[str, Any]], factor: float, scheduler: Any) -> None:
    for group in groups:
        group.update({key: group[key] * factor for key in ("lr", "initial_lr") if key in group})
    for name, key in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
        if name in vars(scheduler):
            setattr(scheduler, name, [group[key] for group in scheduler.optimizer.param_groups])
