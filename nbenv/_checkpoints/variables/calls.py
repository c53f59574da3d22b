"""A library's call that loops by itself, such as Keras's `fit()`, in the place of a `for` statement."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from nbenv._checkpoints.variables.bytecode import For, Instruction
from nbenv._checkpoints.variables.frames import callers, is_users

GIVEN = "function fit"  # the label of the scope that holds what a call works on


class Given(NamedTuple):
    """What a call works on, by the names that the user is told."""

    objects: Mapping[str, Any]  # the model first. They decide the result, and their changes are saved
    settings: Mapping[str, Any]  # they only decide the result
    saved: Mapping[str, Any]  # they are only saved
    # For a word, a name and a value that decide the result if the user's code has that word.
    if_read: Mapping[str, tuple[str, Any]]


class Call(For):
    """Stands in the user's frame that has made the call. It has no body, and lasts while the library's frame does."""

    def __init__(self, running: FrameType, given: Given) -> None:
        super().__init__(caller_of(running))
        self._running, self.given = running, given

    @property
    def body(self) -> list[Instruction]:
        return []

    @property
    def targets(self) -> list[str]:
        return ["epoch"]

    @property
    def is_inside(self) -> bool:
        return any(frame is self._running for frame in callers(sys._getframe()))


def caller_of(running: FrameType) -> FrameType:
    """Returns the user's frame that has led to a library's."""
    frames = list(callers(running))
    return next((frame for frame in frames if is_users(frame.f_globals)), frames[-1])
