"""Keeps each iterable's feed from one epoch to the next, and carries what the iterable remembers across a resume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbenv._app.looping.feeds import Feed, feed_for
from nbenv._app.looping.keeper import Keeper
from nbenv._app.looping.level import Level


class Feeds:
    """The feeds of one nest of loops. Each goes by the place of the loop that first read its iterable."""

    def __init__(self, keeper: Keeper, carried: dict[str, Any]) -> None:
        """`carried` is from the checkpoint, if there is one."""
        self._keeper = keeper
        self._feeds: dict[str, Feed] = {}
        self.carried, self._to_give_back = dict(carried), dict(carried)

    def choose(self, levels: Sequence[Level]) -> None:
        """Gives the innermost loop its feed, which is the same one for an iterable that has been read before."""
        *outers, level = levels
        is_in_use = any(outer.iterable is level.iterable for outer in outers)
        keys = (key for key, feed in self._feeds.items() if feed.iterable is level.iterable and not is_in_use)
        level.key = next(keys, "") or ".".join(str(each.number) for each in levels)
        earlier = self._feeds.get(level.key)
        level.feed = earlier if earlier and earlier.iterable is level.iterable else feed_for(level.iterable)
        level.is_made_anew = earlier is not None and earlier is not level.feed
        level.feed.is_new = earlier is None or (earlier is level.feed and earlier.is_new)
        self._feeds[level.key] = level.feed
        kind, carried = self._to_give_back.pop(level.key, (None, None))
        if kind == type(level.iterable).__name__:
            before = self._keeper.capture_generators()
            level.feed.take(carried)
            self._keeper.put_back_generators(before)

    def note_end(self, level: Level) -> None:
        """Notes what a loop's iterable keeps for its next run. One that each epoch makes anew keeps nothing."""
        carried = None if level.is_made_anew else level.feed.carried(is_exhausted=level.is_exhausted)
        self.carried[level.key] = (None, None) if carried is None else (type(level.iterable).__name__, carried)

    def release(self) -> None:
        """Lets go of the iterables, which ends persistent workers."""
        self._feeds.clear()
