"""One run through one wrapped loop."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbenv._checkpoints.loop.feeds import Feed


END: Any = object()  # in place of an item, when there are no more


class Level:
    """Where a loop is. The loops that are open at one moment form a nest, from the outermost to the innermost."""

    feed: Feed
    items: Iterator[Any]

    def __init__(self, iterable: Any, name: str, every: float | None, *, shows_progress: bool) -> None:
        self.iterable, self.name, self.every, self.shows_progress = iterable, name, every, shows_progress
        self.has_begun = self.has_items = self.is_open = self.is_exhausted = False
        self.frame: FrameType | None = None  # the user's, in which its iterations run
        self.number = 0  # among the loops of the iteration around it
        self.key = ""  # the position of the loop that first read its iterable
        self.index = 0  # of the present pass
        self.may_have_inner_loops = False
        self.total: int | None = None
        self.pause: float | None = None  # how long its last iteration went on after the last chance to save
        self.check_at = 0.0  # the time until which nothing can be due
        # Of the present iteration:
        self.step_at_start = 0
        self.mark: dict[str, Any] | None = None  # the feed and the generators, before its item was fetched
        self.metric: float | None = None
        self.inner_loops = 0
        self.second_began = 0.0
        self.after_inner: dict[str, Any] | None = None  # the generators, as the last inner loop ended

    @property
    def site(self) -> object:
        """Identifies the line of the `for`."""
        return self.frame and (self.frame.f_code, self.frame.f_lineno)

    @property
    def label(self) -> str:
        return f"the loop {self.name!r}" if self.name else "the loop"

    def let_go(self) -> None:
        """Closes the loop, and drops its iterator, which may have workers."""
        self.is_open, self.frame, self.items = False, None, iter(())
        if self.has_items:
            self.feed.stop()

    def position(self) -> dict[str, Any]:
        """Returns what a checkpoint needs to come back to this iteration."""
        return {
            "name": self.name,
            "number": self.number,
            "index": self.index,
            "kind": self.feed.kind,
            "mark": self.mark,
            "metric": self.metric,
            "after_inner": self.after_inner,
        }
