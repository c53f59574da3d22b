"""What `checkpoints.loop()` returns. docs/checkpoint-reference.md gives the rule by which a loop resumes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

from nbenv._checkpoints.loop import frames
from nbenv._checkpoints.loop.level import END, Level
from nbenv._checkpoints.loop.outermost import Loops
from nbenv._checkpoints.loop.save_timer import read_every
from nbenv._checkpoints.loop.signals import was_held_back
from nbenv._checkpoints.messages import say

T = TypeVar("T")


class Loop(Generic[T]):
    """An iterable that saves between iterations, and goes on where it was. Get one from `checkpoints.loop()`."""

    def __init__(self, loops: Loops, iterable: Iterable[T], every: object, name: object, progress: object) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise (ValueError if name == "" else TypeError)(f"name must be a word or None, not {name!r}.")
        if not isinstance(progress, bool):
            raise TypeError(f"progress must be True or False, not {progress!r}.")
        self._loops, self._every, self._name, self._progress = loops, read_every(every), name or "", progress
        self._iterable, self._first_number = frames.unwrap(iterable)

    def __iter__(self) -> Iterator[T]:
        level = Level(self._iterable, self._name, self._every, shows_progress=self._progress)
        is_bare = frames.is_for_statement(sys._getframe(1))
        return _Iterator(self._loops, level, self._first_number, is_bare=is_bare)

    def __len__(self) -> int:
        """The length of the whole iterable, however much of it has been done."""
        if not isinstance(self._iterable, Sized):
            raise TypeError(f"object of type {type(self._iterable).__name__!r} has no len()")
        return len(self._iterable)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "<checkpoints.loop() does nothing by itself. Use it as `for item in checkpoints.loop(items):`.>"


class _Iterator:
    """One run through a Loop. It is no generator, since it has to be called again while it is starting."""

    def __init__(self, loops: Loops, level: Level, first_number: int | None, *, is_bare: bool) -> None:
        self._loops, self._level, self._first_number, self._is_bare = loops, level, first_number, is_bare
        self._is_catching_up = False

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        if self._is_catching_up:
            return None
        level = self._level
        try:
            item = self._loops.advance(level) if level.has_begun else self._begin()
        except BaseException as error:
            self._loops.close(level, "raised")
            if isinstance(error, KeyboardInterrupt) and was_held_back(error):
                error.__traceback__ = None  # a page of nbenv's own frames would make an orderly stop look like a crash
            raise
        if item is END:
            raise StopIteration
        return item if self._first_number is None else (self._first_number + level.index, item)

    def __del__(self) -> None:
        """Ends a loop that has been left by `break` or by an error. Python lets go of its iterator at once."""
        if self._level.is_open and self._level.frame:
            callers = self._level.frame, sys._getframe().f_back  # the second may be a generator that holds the `for`
            is_left = any(frame and frames.has_left_on_purpose(frame) for frame in callers)
            self._loops.close(self._level, "left" if is_left else "raised")

    def _begin(self) -> Any:
        level, loops = self._level, self._loops
        level.frame, generators = frames.callers(sys._getframe(2))
        if loops.is_new_site(level):  # so that what cannot be resumed is told now, and not after a crash
            if not self._is_bare:
                frames.counter_around(self, generators)
            if frames.is_comprehension(level.frame):
                say(
                    "What a comprehension builds is not in the state, so after a resume it will lack the iterations "
                    "that were done. Write a `for` statement that appends to a list in the state."
                )
        item = loops.begin(level)
        if item is not END and level.index and not self._is_bare:
            self._catch_up(frames.counter_around(self, generators))
        return item

    def _catch_up(self, counter: Iterator[Any] | None) -> None:
        """Has an `enumerate()` around this loop count the skipped iterations. It has no other way to be set."""
        self._is_catching_up = True
        try:
            if counter:
                for _ in range(self._level.index):
                    next(counter)
        finally:
            self._is_catching_up = False
