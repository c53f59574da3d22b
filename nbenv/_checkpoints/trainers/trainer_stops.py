"""Carries early stopping over a resume, since Trainer forgets how long it has waited and that it has stopped."""

import re
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from nbenv._checkpoints.identity.traits import digest_of
from nbenv._checkpoints.loop import edits
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.trainers.fit_loop import by_class
from nbenv._checkpoints.variables.frames import is_users_class

_CLOCKS = r"time|time_ns|monotonic|perf_counter|now"


class TrainersStops:
    """Is made as a training begins."""

    def __init__(self, trainer: Any, registry: Registry) -> None:
        self._stoppers, self._as_new = stoppers_of(trainer), dict[str, dict[str, Any]]()
        for name, stopper in self._stoppers.items():
            known = edits.recognise(name, stopper, registry.known_objects, registry.container_ids)
            self._as_new[name] = known.numbers = known.numbers or _numbers_in(stopper)
        self._tag = digest_of(str(self._as_new))

    def as_data(self, has_stopped: bool) -> dict[str, Any]:
        changed = {
            name: dict(_numbers_in(stopper).items() - self._as_new[name].items())
            for name, stopper in self._stoppers.items()
        }
        return {"changed": changed, "stopped_by": self._tag if has_stopped and self._stoppers else None}

    def put_back(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether callbacks with these settings have ended the run."""
        for name, stopper in self._stoppers.items():
            if name in saved.get("changed", {}):
                vars(stopper).update(self._as_new[name] | saved["changed"][name])
        return bool(saved.get("stopped_by") == self._tag)


def stoppers_of(trainer: Any) -> dict[str, Any]:
    """Names the callbacks that may end a training for good. After one that reads a clock, a rerun has time again."""
    found = []
    for callback in trainer.callback_handler.callbacks:
        kinds = [
            each for each in type(callback).__mro__ if is_users_class(each) or each.__name__ == "EarlyStoppingCallback"
        ]
        methods = [each for kind in kinds for each in vars(kind).values() if type(each) is FunctionType]
        words = {word for each in methods for word in each.__code__.co_names}
        if "should_training_stop" in words and not any(re.fullmatch(_CLOCKS, word) for word in words):
            found.append(callback)
    return by_class(found)


def _numbers_in(callback: object) -> dict[str, Any]:
    attributes = {
        name: each.item() if getattr(each, "shape", None) == () else each for name, each in vars(callback).items()
    }
    return {name: each for name, each in attributes.items() if each is None or isinstance(each, (int, float))}
