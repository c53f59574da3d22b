"""Where a loop's items come from, and how each kind of iterable is brought back to a position."""

from __future__ import annotations

import zlib
from collections import UserList, deque
from collections.abc import Iterator, MappingView, Sequence, Sized
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from types import FrameType, GeneratorType
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.walk import is_stateful
from nbenv._checkpoints.variables.frames import is_users

_PLAIN = (str, bytes, int, float, type(None), PurePath)
_SAMPLED = 64  # values of an array, or rows of a table


class NoPosition(Exception):
    """An iterable is not the one that a checkpoint was saved in. The message is a clause that says how."""


class Feed:
    """Gives a loop the items of one iterable, from its start or from a saved position."""

    kind: str
    draws = True  # starting it may draw random numbers, or run the user's code

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self.variables = {"items": iterable}  # a resume may put other items here, which the run had at that point

    @property
    def total(self) -> int | None:
        with suppress(TypeError):  # as from a DataLoader over a stream
            return len(self.variables["items"]) if isinstance(self.iterable, Sized) else None
        return None

    @property
    def frame(self) -> FrameType | None:
        """That of the user's generator which gives the items, whose variables are saved too."""
        return None

    def open(self) -> Iterator[Any]:
        """Returns the items, just as the iterable would give them."""
        raise NotImplementedError

    def position(self, done: int) -> Any:
        """Returns what `reopen` needs besides the count, in values that a state can hold."""
        return None

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        """Returns the items after the first `done`. Raises NoPosition.

        It is called with the generators as the loop began with them. The checkpoint's are put back before the next
        item is asked for.
        """
        raise NotImplementedError

    def checksum(self, done: int) -> int | None:
        """Sums up the items that are done, if that costs little."""
        return None

    def remember_items(self) -> None:
        """Has `checksum` go by the items as they are now, whatever the loop does to them."""


class Indexed(Feed):
    """A list, a range, a dict, an array or a dataset."""

    kind, draws = "sequence", False

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        self._finished: FinishedItems | None = None

    def remember_items(self) -> None:
        self._finished = FinishedItems(self.iterable)

    def open(self) -> Iterator[Any]:
        return self.reopen(0, None)

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        items = self._from(done)
        return self._finished.before_each(items, done) if self._finished and self._finished.can_change else items

    def checksum(self, done: int) -> int | None:
        if self._finished:
            return self._finished.up_to(done)
        items = self.variables["items"]  # of an inner loop, which may well change them from one epoch to the next
        is_quick = isinstance(items, (list, tuple)) or is_array(items)
        return (
            checksum([items[number] for number in range(0, min(done, len(items)), done // 8 + 1)]) if is_quick else None
        )

    def _from(self, index: int) -> Iterator[Any]:
        items = self.variables["items"]
        if isinstance(items, range):
            yield from items[index:]
        elif hasattr(type(items), "__iter__") and (not index or not (is_array(items) or _is_table(items))):
            yield from islice(items, index, None)
        else:
            while index < len(items):
                yield items[index]
                index += 1


def is_indexed(iterable: Any) -> bool:
    kind = type(iterable)
    if isinstance(iterable, (Sequence, dict, MappingView)) or is_a(iterable, "pandas", "Series"):
        return True
    has_items = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return has_items and (is_array(iterable) or _is_table(iterable) or not hasattr(kind, "__iter__"))


class Stream(Feed):
    """Any other iterable. It is asked for its state if that is known to be all of it, and else read up to there."""

    kind = "stream"

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        self._iterator: Any = None
        self._last: Any = None
        self._has_ended = False

    @property
    def frame(self) -> FrameType | None:
        frame = self._iterator.gi_frame if isinstance(self._iterator, GeneratorType) else None
        return frame if frame and is_users(frame.f_globals) else None

    def open(self) -> Iterator[Any]:
        self._iterator = iter(self.iterable)
        return self._noting_the_last(self._iterator)

    def position(self, done: int) -> Any:
        owner = next(filter(_has_state, (self.iterable, self._iterator)), None)
        # One that has ended may give the state of its next run.
        if owner is None or not done or self._has_ended or not _is_all_in_its_state(self.iterable):
            return {"state": None, "last": self._last_checksum()}
        return {"state": owner.state_dict() if is_stateful(owner) else owner.get_state(), "last": None}

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        if position["state"] is not None:
            return self._noting_the_last(self._with_state(position["state"]))
        items = self.open()
        before = global_rng.capture(())
        if (count := sum(1 for _ in islice(items, done))) < done:
            raise NoPosition(f"it had done {done:,} items, and there are now only {count:,}")
        # Items that are drawn at random differ now, since the loop's own draws do not come between them.
        if position["last"] not in (None, self._last_checksum()) and global_rng.capture(()) == before:
            raise NoPosition(f"item {done:,} is not the one that it was. Give loop() items that keep their order")
        return items

    def _with_state(self, state: Any) -> Iterator[Any]:
        if not is_stateful(self.iterable):
            self._iterator = iter(self.iterable)
            set_state(self._iterator, state)
            return self._iterator  # type: ignore[no-any-return]
        self.iterable.load_state_dict(state)
        items: Iterator[Any] = iter(self.iterable)
        self._iterator, dataset = items, getattr(self.iterable, "dataset", self.iterable)
        return _starting_once(dataset, items) if is_a(dataset, "datasets", "IterableDataset") else items

    def _noting_the_last(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self._last = item if _is_label(item) else None
            yield item
        self._has_ended = True

    def _last_checksum(self) -> int | None:
        return None if self._last is None else checksum(self._last)


def _starting_once(dataset: Any, items: Iterator[Any]) -> Iterator[Any]:
    """Has one of `datasets`' streams forget its state once it has started, or every epoch would start there."""
    first = list(islice(items, 1))
    dataset.load_state_dict(None)
    yield from first
    yield from items


def _has_state(owner: object) -> bool:
    return not hasattr(owner, "base_dataloader") and (is_stateful(owner) or hasattr(owner, "set_state"))


def set_state(owner: Any, state: Any) -> None:
    if not (is_stateful(owner) or hasattr(owner, "set_state")):
        raise NoPosition("it was reading something that had a state of its own")
    (owner.load_state_dict if is_stateful(owner) else owner.set_state)(state)


def _is_all_in_its_state(iterable: Any) -> bool:
    """Whether it has neither workers, whose generators no state holds, nor the shuffle buffer of `datasets`."""
    step = getattr(getattr(iterable, "dataset", iterable), "_ex_iterable", None)
    while step is not None and "BufferShuffled" not in type(step).__name__:
        step = getattr(step, "ex_iterable", None)
    return step is None and not getattr(iterable, "num_workers", 0)


class FinishedItems:
    """Sums up the first items of a sequence: all that are in memory, a sample of a table's, and none of any other's."""

    def __init__(self, items: Any) -> None:
        is_listed = type(items) in (list, deque, UserList) or isinstance(items, (dict, MappingView))
        self._items = tuple(items) if is_listed or is_a(items, "pandas", "Series") else items
        self._count = self._checksum = 0
        # A loop may write into an item, so one that can change is summed up before its iteration.
        self.can_change = self._is_in_memory and len(self._items) > 0 and not _is_label(self._items[0])

    @property
    def _is_in_memory(self) -> bool:
        return type(self._items) in (tuple, str, bytes) or is_array(self._items)

    def before_each(self, items: Iterator[Any], done: int) -> Iterator[Any]:
        for count, item in enumerate(items, done + 1):
            self._before = self.up_to(count - 1)
            self.up_to(count)
            yield item

    def up_to(self, count: int) -> int:
        """Each item is read once, so `count` may go down by one at most."""
        items, count = self._items, min(count, len(self._items))
        if isinstance(items, range):
            # Where it steps through batches, the last was a short one if its end fell within that step.
            end = items.start + count * items.step
            self._checksum = checksum([items.start, items.step, min(end, items.stop, key=lambda n: n * items.step)])
        elif self._is_in_memory and count < self._count:
            return self._before
        elif self._is_in_memory:
            for number in range(self._count, count):
                self._checksum = checksum(items[number], self._checksum)
            self._count = count
        elif _is_table(items) or is_a(items, "torch.utils.data", "TensorDataset"):
            rows = items.with_format(None) if hasattr(items, "with_format") else items  # a transform may be random
            self._checksum = checksum([rows[number] for number in range(0, count, count // _SAMPLED + 1)])
        return self._checksum if count else 0


def _is_table(items: object) -> bool:
    return is_a(items, "datasets", "Dataset")


def _is_label(item: object) -> bool:
    """Whether an item is a name, a number or a short tuple of those, which would be the same at each reading."""
    parts = item[:_SAMPLED] if isinstance(item, tuple) else [item]
    return all(isinstance(part, (str, int, PurePath)) for part in parts)


def is_array(value: object) -> bool:
    kinds = ("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("mlx.core", "array")
    return any(is_a(value, *kind) for kind in kinds)


def checksum(item: object, so_far: int = 0) -> int:
    return zlib.crc32(_outline(item, 4).encode(errors="surrogatepass"), so_far)


def _outline(item: Any, depth: int) -> str:
    """Writes an item in a way that is the same in every process. Of a large array it takes a sample."""
    if isinstance(item, _PLAIN):
        return f"{item!s};"
    if depth and isinstance(item, (list, tuple)):
        return f"[{''.join([_outline(each, depth - 1) for each in item])}]"
    if depth and (isinstance(item, dict) or hasattr(item, "__dataclass_fields__")):
        fields = item if isinstance(item, dict) else {name: getattr(item, name) for name in item.__dataclass_fields__}
        return _outline(list(fields.items()), depth)
    if is_array(item) and not getattr(item, "is_sparse", False) and "key<" not in str(item.dtype):
        values = item.reshape(-1)
        return f"{tuple(item.shape)}{_outline(values[:: len(values) // _SAMPLED + 1].tolist(), depth)}"
    return f"{item.item()};" if is_a(item, "numpy", "generic") else type(item).__name__
