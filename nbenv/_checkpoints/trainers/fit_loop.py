"""Runs the epochs of Keras's or Lightning's `fit()` as a loop, which the library's callback moves on."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.loop.feeds import Feed
from nbenv._checkpoints.loop.level import Level, Options
from nbenv._checkpoints.loop.readers import Reading, Unwrapped
from nbenv._checkpoints.loop.run import Ending
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.variables.calls import Call, Given, caller_of
from nbenv._checkpoints.variables.frames import visible_variables


class Epochs(Feed):
    """Only counts, since the library reads the data. Its `variables` are saved without being named to the user."""

    kind, draws, checks_its_items = "fit()", False, True

    def __init__(self, count: Callable[[], int | None], variables: Mapping[str, Any]) -> None:
        """`count` may change while an earlier run of the cell is being taken back."""
        super().__init__(None)
        self.count = count
        self.variables |= variables

    @property
    def total(self) -> int | None:
        return self.count()

    def open(self) -> Iterator[Any]:
        return self.reopen(0, None)

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        return iter([done] if self.total is None or done < self.total else [])


class FitLoop:
    """Begins as it is made, and has then restored all that it was given. `running` is the frame of the `fit()`."""

    def __init__(self, starter: Starter, options: Options, running: FrameType, given: Given, epochs: Epochs) -> None:
        reading = Reading(Unwrapped(None, None, None))
        reading.statements.append(Call(running, given))
        self._level = Level(epochs, reading, options)
        with _in_the_words_of_a_fit():
            self._run, begin = starter.start(self._level)
        total = epochs.total
        epochs.count = lambda: total
        with self.closing_on_an_error():
            self.has_ended = next(begin(), None) is None

    @property
    def done(self) -> int:
        return self._level.done

    def end_epoch(self, *, stops: bool) -> None:
        """Saves if that is due. The last save comes before the library winds up, so a rerun has it do that again."""
        level, now = self._level, time.monotonic()
        level.pause, level.began = now - level.began, now
        with self.closing_on_an_error():
            if stops:
                self._run.end(level, "left")
            else:
                level.done += 1
                self._run.between(level, now)
                if level.done == level.feed.total:
                    self._run.end(level, "finished")
        self.has_ended = stops or level.done == level.feed.total

    def close(self, ending: Ending = "finished") -> None:
        self._run.close(self._level, ending)

    @contextmanager
    def closing_on_an_error(self) -> Iterator[None]:
        try:
            with _in_the_words_of_a_fit():
                yield
        except BaseException as error:
            self.close("refused" if isinstance(error, NbenvError) else "raised")
            raise


@contextmanager
def _in_the_words_of_a_fit() -> Iterator[None]:
    """The options that a loop's errors offer are given to `env.checkpoints()` here."""
    try:
        yield
    except NbenvError as error:
        error.args = (re.sub(r"(?<=give )(loop\(\)|the outer loop)", "env.checkpoints()", str(error)),)
        raise


def name_of(model: object, running: FrameType) -> str:
    """Returns the variable in which the caller of `fit()` has its model."""
    variables = visible_variables(caller_of(running))
    names = [name for name, value in variables.items() if value is model and not name.startswith("_")]
    return "model" if "model" in names or not names else names[0]


def by_class(callbacks: list[Any]) -> dict[str, Any]:
    """Names callbacks by their classes, with a number from the second of a class on."""
    named: dict[str, Any] = {}
    for each in callbacks:
        count = sum(type(other).__name__ == type(each).__name__ for other in named.values())
        named[type(each).__name__ + (f"_{count + 1}" if count else "")] = each
    return named
