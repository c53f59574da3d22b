"""Keeps each iterable's feed from one epoch to the next, and carries what the iterable remembers across a resume."""

import gc
from collections.abc import Sequence
from typing import Any

from nbenv._checkpoints.loop.feeds import Feed, feed_for
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.loop.loop_saver import Keeper
from nbenv._checkpoints.messages import say

_NOTHING: tuple[Any, Any] = (None, None)  # in place of the name of an iterable's type, and what it carries
_ONE_OR_NEW = (
    "A resume is exact only if each iteration around the loop makes a new one, or if they all read the same one, made "
    "before the first of them."
)
_SAME_PLACE = (
    "A resume finds it by counting the inner loops before it, and that count has changed, so it may not be exact. "
    "Put the loops that only some iterations have last, or leave them unwrapped."
)


class Feeds:
    """The feeds of one nest of loops. Each goes by the position of the loop that first read its iterable."""

    def __init__(self, keeper: Keeper, carried: dict[str, Any]) -> None:
        """`carried` is from the checkpoint, if there is one."""
        self._keeper = keeper
        self._feeds: dict[str, Feed] = {}
        self.carried, self._to_give_back = dict(carried), dict(carried)
        self._existing: list[list[object]] = []  # as each loop on the way to the checkpoint's position began
        self._told: set[str] = set()

    def note_what_exists(self) -> None:
        """Notes, as a loop resumes, the objects that may be owed what the checkpoint carries."""
        self._existing.append(_objects_of({kind for kind, _ in self._to_give_back.values() if kind}))

    def choose(self, levels: Sequence[Level]) -> None:
        """Gives the innermost loop its feed, which is the same one for an iterable that has been read before."""
        *outers, level = levels
        is_in_use = any(outer.iterable is level.iterable for outer in outers)
        keys = (key for key, feed in self._feeds.items() if feed.iterable is level.iterable and not is_in_use)
        position = ".".join(str(each.number) for each in levels)
        level.key = next(keys, position)
        earlier = self._feeds.get(level.key)
        level.feed = earlier if earlier and earlier.iterable is level.iterable else feed_for(level.iterable)
        level.feed.is_new = earlier is None or (earlier is level.feed and earlier.is_new)
        self._feeds[level.key] = level.feed
        kind, carried = self.carried.get(level.key, _NOTHING)
        if kind and earlier and earlier is not level.feed:
            self._tell(kind, _ONE_OR_NEW)
        elif kind and level.key != position and carried["passes"] != _iterations_of(outers):
            self._tell(kind, _SAME_PLACE)
        self._give_back(level, outers)

    def note_end(self, level: Level, outers: Sequence[Level]) -> None:
        """Notes what a loop's iterable keeps for its next run, and in which iterations it was read."""
        state = level.feed.carried(is_exhausted=level.is_exhausted)
        carried = {"state": state, "passes": _iterations_of(outers)}
        self.carried[level.key] = _NOTHING if state is None else (type(level.iterable).__name__, carried)

    def release(self) -> None:
        """Lets go of the iterables, which ends persistent workers."""
        self._feeds.clear()
        self._existing.clear()

    def _give_back(self, level: Level, outers: Sequence[Level]) -> None:
        """Gives an iterable what the checkpoint carries for its position, unless that was left by an older one."""
        kind, carried = self._to_give_back.pop(level.key, _NOTHING)
        if kind != type(level.iterable).__name__:
            return
        if self._is_made_after(carried["passes"], level.iterable, outers):
            self._tell(kind, _ONE_OR_NEW)
            return
        before = self._keeper.capture_generators()
        level.feed.take(carried["state"])
        self._keeper.put_back_generators(before)

    def _is_made_after(self, iterations: list[int], iterable: object, outers: Sequence[Level]) -> bool:
        """Whether a later iteration than these has made the iterable, which then cannot have been read in them."""
        for index, outer, existing in zip(iterations, outers, self._existing, strict=False):
            if outer.index != index:
                # What gc does not list, as after gc.freeze(), is in neither list and counts as old.
                now = _objects_of({type(iterable).__name__})
                return id(iterable) in map(id, now) and id(iterable) not in map(id, existing)
        return False

    def _tell(self, kind: str, rule: str) -> None:
        if rule not in self._told:
            self._told.add(rule)
            say(f"This loop's {kind} remembers what it has given. {rule}")


def _iterations_of(levels: Sequence[Level]) -> list[int]:
    """Lists the iteration that each loop is in, as a checkpoint stores it."""
    return [level.index for level in levels]


def _objects_of(kinds: set[str]) -> list[object]:
    """Lists the living objects whose types have these names."""
    return [each for each in gc.get_objects() if type(each).__name__ in kinds] if kinds else []
