"""The handler for any object that has `state_dict()` and `load_state_dict()`."""

from __future__ import annotations

from collections import deque
from typing import Any

from nbenv._base.log import log_failure
from nbenv._checkpoints.ranks import process_group
from nbenv._checkpoints.state.container_handlers import lacks_its_factory
from nbenv._checkpoints.state.key_paths import Place
from nbenv._checkpoints.state.walk import Handler, Pending, Restorer, Saver, are_plain, is_stateful

STATE_DICT = ".state_dict()"


class Stateful(Handler):
    """Objects with `state_dict()`. What that returns is stored as it is, so that it can be loaded by hand."""

    is_object = True

    def takes(self, value: Any) -> bool:
        return is_stateful(value)

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        content = self.early_state(value) if saver.is_trial else value.state_dict()
        return saver.save(content, place.inside(STATE_DICT))

    def early_state(self, value: Any) -> Any:
        """Returns an object's state before the run has begun, or None if asking could do harm or is too early."""
        # Among ranks the answer may need them all, and a data loader would start its workers.
        if process_group() or self.is_loader(value):
            return None
        try:
            return value.state_dict()
        except Exception as error:
            log_failure("Asking an object for its state before the run", error)
            return None

    def is_loader(self, value: Any) -> bool:
        return hasattr(value, "__iter__") or hasattr(value, "__next__")

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        inside = place.inside(STATE_DICT)
        has_objects = any(other.startswith(inside.text) for other in restorer.notes.objects)
        pattern = self.pattern(live) if has_objects or _needs_a_pattern(saved) else None
        restorer.load_later(place, live.load_state_dict, restorer.restore(pattern, saved, inside))
        return live

    def pattern(self, live: Any) -> Any:
        """Returns the object's present state, which tells how the saved one's parts are to be built."""
        try:
            return None if self.is_loader(live) else live.state_dict()
        except Exception as error:  # it may have no state before it has run
            log_failure("Asking an object for its state before restoring it", error)
            return None


def _needs_a_pattern(saved: Any) -> bool:
    if not isinstance(saved, (dict, list, tuple, deque)):
        return isinstance(saved, Pending)
    if lacks_its_factory(saved):
        return True
    values = saved.values() if isinstance(saved, dict) else saved
    return not are_plain(values) and any(map(_needs_a_pattern, values))
