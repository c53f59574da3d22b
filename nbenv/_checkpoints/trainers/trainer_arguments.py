"""The arguments of a Trainer that decide its result, and what an edit to one of them needs."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbenv._checkpoints.folder.run_folders import RUN_FILE, read_record
from nbenv._checkpoints.identity.traits import digest_of
from nbenv._checkpoints.loop import object_settings
from nbenv._checkpoints.loop.edits import Edit

PART = "Trainer"
# How long it trains, what it reports and saves, and how it uses the machine.
_NO_EDITS = (
    r"num_train_epochs|max_steps|_.*|(.*_)?(log|logging|save|eval|report|hub|push|run|output|dir|metrics?|cache)(_.*)?"
    r"|(dataloader|ddp|fsdp|torch|tpu|use|do|include|trackio|skip|gradient_checkpointing)_(?!drop_last).*"
    r"|(fp16|bf16|tf32|deepspeed|accelerator|parallelism|local_rank|debug|disable_tqdm|resume|project).*|.*num_proc"
    r"|fsdp|no_cuda|gradient_checkpointing|load_best_model_at_end|greater_is_better|distributed_state|full_determinism"
    r"|auto_find_batch_size|prediction_loss_only|ignore_data_skip|restore_callback_states_from_checkpoint"
)
_IN_THE_OPTIMIZER = {"adam_epsilon": "eps", "weight_decay": "weight_decay"}


def settings_of(arguments: Any) -> dict[str, str]:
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


def write(checkpoint: Path, arguments: Any) -> None:
    with suppress(OSError):  # Trainer may have saved elsewhere
        (checkpoint / RUN_FILE).write_text(json.dumps({"settings": {PART: settings_of(arguments)}}))


def edits_since(arguments: Any, record: Mapping[str, Any]) -> list[Edit]:
    """Compares only what both have, since a release of transformers adds arguments and drops others."""
    before, now = record.get("settings", {}).get(PART, {}), settings_of(arguments)
    return [
        Edit(PART, name, old, now[name], is_used=False) for name, old in before.items() if now.get(name, old) != old
    ]


def edits_since_the_checkpoint(arguments: Any, checkpoint: Path, optimizer: Any) -> list[Edit]:
    """One that was saved without the callback has only its learning rate to go by."""
    with suppress(OSError, ValueError, TypeError):
        return edits_since(arguments, read_record(checkpoint))
    rates = {f"{group['initial_lr']:.7g}" for group in getattr(optimizer, "param_groups", ()) if "initial_lr" in group}
    is_trainers_own = len(rates) == 1 and len(optimizer.param_groups) == 2
    return edits_since(arguments, {"settings": {PART: {"learning_rate": rates.pop()}}}) if is_trainers_own else []


def put_in_force(edits: Sequence[Edit], arguments: Any, optimizer: Any, scheduler: Any) -> None:
    """Gives the optimizer and the scheduler the edits that the checkpoint has overridden. Trainer reads the others."""
    scheduler, groups = object_settings.unwrapped(scheduler), optimizer.param_groups
    for edit in edits:
        if edit.setting == "learning_rate":
            factor = arguments.learning_rate / float(edit.before)
            for group in groups:
                group.update({key: group[key] * factor for key in ("lr", "initial_lr") if key in group})
            for name in {"base_lrs", "_last_lr"} & vars(scheduler).keys():
                setattr(scheduler, name, [rate * factor for rate in getattr(scheduler, name)])
        elif edit.setting in ("adam_beta1", "adam_beta2"):
            for group in groups:
                group.update({"betas": (arguments.adam_beta1, arguments.adam_beta2)} if "betas" in group else {})
        elif key := _IN_THE_OPTIMIZER.get(edit.setting):
            for group in groups[:1] if key == "weight_decay" else groups:  # the second group has none
                group[key] = getattr(arguments, edit.setting)
