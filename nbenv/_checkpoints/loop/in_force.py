"""Puts edited settings back after a restore has overridden them, for `if_edited="continue"`."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nbenv._base.modules import is_a
from nbenv._checkpoints.loop.object_settings import number_in
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.frames import Scope


class Edited(NamedTuple):
    """A setting that has been edited."""

    holder: Any
    key: Any  # or attribute
    before: Any = None  # its value in the run so far, if that is a number


class InForce:
    """Reads the settings before the restore. A scheduled rate changes by as much as its base rate has."""

    def __init__(self, edits: Iterable[Edited]) -> None:
        edits = list(edits)
        self._scaled = [
            (group, group["lr"], number_in(group[key]) / before)
            for group, key, before in edits
            if key == "initial_lr" and before
        ]
        has_another_schedule = any(key == "initial_lr" or hasattr(holder, "base_lrs") for holder, key, _ in edits)
        self._settings = [
            (holder, key, _copy_of(holder, key))
            for holder, key, _ in edits
            if not (key == "lr" and has_another_schedule and isinstance(holder, dict) and "initial_lr" in holder)
        ]

    def apply(self, replaced: Mapping[int, Any] | None = None) -> None:
        """`replaced` has, by id, the holders that the restore has made anew, as `load_state_dict()` does its groups."""
        replaced = replaced or {}
        for before, edited, factor in self._scaled:
            group = replaced.get(id(before), before)
            if group["lr"] is not edited or kinds.is_tensor(edited):  # else the checkpoint has left it alone
                _set(group, "lr", number_in(group["lr"]) * factor)
        for holder, key, value in self._settings:
            _set(replaced.get(id(holder), holder), key, value)
        for scheduler in (holder for holder, key, _ in self._settings if _is_a_schedulers(holder, key)):
            if is_a(scheduler, "torch.optim.lr_scheduler", "CosineAnnealingLR"):  # which goes by its last rate, even 0
                for group, rate in zip(scheduler.optimizer.param_groups, scheduler._get_closed_form_lr(), strict=True):
                    _set(group, "lr", rate)
            scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]
        self._scaled, self._settings = [], []


def _is_a_schedulers(holder: Any, key: Any) -> bool:
    return key in ("base_lrs", "T_max", "eta_min") and hasattr(holder, "optimizer")


def _copy_of(holder: Any, key: Any) -> Any:
    values = holder.read() if isinstance(holder, Scope) else holder
    value = values[key] if isinstance(values, dict) and key in values else getattr(holder, key)
    return number_in(value) if key in ("lr", "initial_lr", "learning_rate") else copy.copy(value)


def _set(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict) and key in holder:
        if kinds.is_tensor(holder[key]):  # the rate of a compiled optimizer
            holder[key].fill_(value)
        else:
            holder[key] = value
    elif isinstance(getattr(type(holder), key, None), property):  # the rate of Keras's and MLX's optimizers
        setattr(holder, key, value)
    else:
        kinds.set_attributes(holder, {key: value}, [])
