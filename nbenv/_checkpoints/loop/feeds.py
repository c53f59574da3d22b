"""Where a loop's items come from, and how each kind of iterable is brought back to a position."""

from __future__ import annotations

import zlib
from array import array
from collections import UserList, deque
from collections.abc import Callable, Generator, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

from nbenv._base.modules import is_a
from nbenv._base.output import warn
from nbenv._checkpoints.loop import data_loaders
from nbenv._checkpoints.state.state import pack, unpack
from nbenv._checkpoints.state.walk import is_stateful

Position = dict[str, Any]
Order = Generator[tuple[int, Any], None, None]  # the seed and the indices of each batch
_SHUFFLE_A_COPY = "If you shuffle them, loop over a shuffled copy, or put them in the state"
_PLAIN = (str, bytes, int, float, type(None), PurePath)
_SAMPLED = 64  # values of an array, or rows of a table


class NoPosition(Exception):
    """An iterable is not the one that a checkpoint was saved in. The message is a clause that says how."""


class Start(NamedTuple):
    """Where a feed is to start, and what it may need for that."""

    done: int  # passes
    position: Position | None  # None unless it resumes
    step: int
    epoch: int  # the index of the loop around it
    is_inner: bool
    is_in_state: bool  # the iterable is one of the run's own objects
    capture: Callable[[], Any]  # these two get and set the run's generators
    put_back: Callable[[Any], None]


class Feed:
    """Gives a loop the items of one iterable, from its start or from a saved position."""

    kind: str
    can_change_the_state = False  # since fetching runs the user's code, in this process

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self.is_new = True  # no loop in its position has been started before

    def start(self, start: Start) -> Iterator[Any]:
        """Returns the items from a position on. It, or the first item, raises NoPosition if they have changed."""
        raise NotImplementedError

    def position(self, index: int, *, is_exhausted: bool = False) -> Position:
        """Returns, as JSON data, what `start` needs to give the item of this index next."""
        raise NotImplementedError

    def inexactness(self) -> str | None:
        """Says what will not come back exactly, if anything."""
        return None

    def carried(self, *, is_exhausted: bool) -> Any:
        """Returns what the iterable keeps from this run through it to the next, if anything."""
        return None

    def take(self, carried: Any) -> None:
        """Gives the iterable what `carried` returned."""

    def stop(self) -> None:
        """Lets go of the present run through the iterable."""


def feed_for(iterable: Any) -> Feed:
    if isinstance(iterable, (Mapping, KeysView, ValuesView, ItemsView)):
        return Indexed([*iterable])
    if is_a(iterable, "pandas", "Series"):  # whose items go by their labels
        return Indexed(iterable.tolist())
    if data_loaders.can_be_read_exactly(iterable):
        return Batches(iterable)
    kind = type(iterable)
    has_items = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    is_dataset = is_a(iterable, "datasets", "Dataset") or not hasattr(kind, "__iter__")
    if isinstance(iterable, Sequence) or (has_items and (is_dataset or is_array(iterable))):
        return Indexed(iterable)
    return Stream(iterable)


class Indexed(Feed):
    """A list, a range, an array or a dataset. A checksum of the finished items shows whether they have changed."""

    kind = "sequence"

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        self._head: int | None = None  # of its first items, as the last run through it began
        self._has_been_reordered = False

    def start(self, start: Start) -> Iterator[Any]:
        items, saved = self.iterable, start.position
        self._finished = FinishedItems(items, saved)
        if is_in_memory(items) and not start.is_in_state:
            before, self._head = self._head, checksum([items[number] for number in range(min(8, len(items)))])
            self._has_been_reordered = before not in (None, self._head)
            self.is_new |= self._has_been_reordered
        if saved and (change := self._finished.change(start.done, saved)):
            may_be_shuffled = start.is_inner and is_in_memory(items) and not start.is_in_state
            raise NoPosition(f"{change}. {_SHUFFLE_A_COPY}" if may_be_shuffled else change)
        return self._from(start.done)

    def position(self, index: int, *, is_exhausted: bool = False) -> Position:
        return self._finished.up_to(index)

    def inexactness(self) -> str | None:
        if self._has_been_reordered:
            return f"This loop's items have been changed in place, which a resume cannot repeat. {_SHUFFLE_A_COPY}."
        return None

    def _from(self, index: int) -> Iterator[Any]:
        while index < len(self.iterable):  # which may grow
            yield self.iterable[index]
            index += 1


class Batches(Feed):
    """A map-style DataLoader. A checksum of the finished batches' indices shows whether the order is the same."""

    kind = "DataLoader"

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        self._reader = data_loaders.Reader(iterable)

    def start(self, start: Start) -> Iterator[Any]:
        saved, reader = start.position, self._reader
        reader.set_counters(saved["counters"] if saved else {})
        self._seeds = saved["seeds"] if saved else None
        self._counters, self._checksums = reader.counters(), array("L", [0])
        # The results of an outermost loop go with its items. An inner one may well have new data in each epoch.
        self._finished = (
            None if start.is_inner else FinishedItems(reader.items_in_order(0)[0], saved and saved["items"])
        )
        if self._finished and saved and saved["items"] and self._items(start.done) != saved["items"]:
            raise NoPosition(f"the items of the {start.done:,} batches that it had done are no longer the first ones")
        return reader.read(lambda: self._order(start))

    def position(self, index: int, *, is_exhausted: bool = False) -> Position:
        seeds = self._seeds if index else None  # the first fetch draws them, from generators that are saved too
        return {
            "seeds": seeds,
            "counters": self._counters,
            "checksum": self._checksums[index],
            "items": self._items(index),
        }

    def _items(self, batches: int) -> Position | None:
        dataset, count = self._reader.items_in_order(batches)
        if self._finished is None or not hasattr(dataset, "__len__"):
            return None
        return self._finished.up_to(len(dataset) if count is None else count)

    def inexactness(self) -> str | None:
        name = self._reader.inexactness()
        return name and (
            f"The DataLoader's {name} is a generator of its own, so what it draws after a resume will differ from an "
            "unbroken run. Draw from the global generators of torch, NumPy or `random` instead."
        )

    def carried(self, *, is_exhausted: bool) -> Any:
        return self._reader.counters() or None

    def take(self, carried: Any) -> None:
        self._reader.set_counters(carried)

    def _order(self, start: Start) -> Order:
        self._seeds = self._seeds or self._reader.draw_seeds(start.step)
        order = _noting_checksums(self._reader.order(self._seeds, start.epoch), self._checksums)
        deque(islice(order, start.done), maxlen=0)
        if start.position and self._checksums[start.done :].tolist() != [start.position["checksum"]]:
            raise NoPosition(
                f"the {start.done:,} batches that it had done are no longer the first ones. The dataset, the batch "
                "size, the sampler or the number of ranks has changed"
            )
        return order


def _noting_checksums(order: Iterator[tuple[int, Any]], checksums: array[int]) -> Order:
    for ticket in order:
        indices = ticket[1]
        outline = (len(indices), indices[0], indices[-1]) if type(indices) is list and indices else indices
        checksums.append(checksum(outline, checksums[-1]))
        yield ticket


class Stream(Feed):
    """Any other iterable. It is asked for its state if it has one, and otherwise read up to its position."""

    _iterator: Iterator[Any]
    kind, can_change_the_state = "stream", True

    def start(self, start: Start) -> Iterator[Any]:
        saved = start.position or {}
        self._at_start = saved.get("generators") or start.capture()
        self._last: Any = None
        if saved.get("state") is not None:
            return self._noting_the_last(self._with_state(unpack(saved["state"])))
        if saved:  # so that one which shuffles as it starts does so in the same way
            start.put_back(self._at_start)
        self._iterator = iter(self.iterable)
        items = self._noting_the_last(self._iterator)
        if saved:
            if (count := sum(1 for _ in islice(items, start.done))) < start.done:
                raise NoPosition(f"it had done {start.done:,} items, and there are now only {count:,}")
            if saved["last"] not in (None, self._last_checksum()):
                warn(
                    f"Item {start.done:,} of this loop is not the one that it was before the resume, so some items "
                    "may now be done twice, and others never. Give loop() a list that is always in the same order."
                )
        return items

    def position(self, index: int, *, is_exhausted: bool = False) -> Position:
        # One that has ended may give the state of its next run.
        state = self._state() if (index or self._iterator is self.iterable) and not is_exhausted else None
        return {"state": state, "generators": self._at_start, "last": self._last_checksum()}

    def inexactness(self) -> str | None:
        if self._owner() is None:
            return (
                f"A {type(self.iterable).__name__} cannot be asked for its position, so a resume reads it again up to "
                "there. That is exact only if it gives the same items each time, and draws no random numbers on its "
                "way. A list or a map-style DataLoader is always exact."
            )
        if getattr(self.iterable, "num_workers", 0):
            return "What this loader's workers draw at random after a resume will differ from an unbroken run."
        if _has_shuffle_buffer(getattr(self.iterable, "dataset", self.iterable)):
            return "`datasets` does not save its shuffle buffer, so a resume leaves out the rows that were in it."
        return None

    def carried(self, *, is_exhausted: bool) -> Any:
        """Returns the state that lasts into the next run.

        An iterator goes on where it stopped, and torchdata's loader keeps its generator.
        """
        keeps_going = is_exhausted and type(self.iterable).__module__.startswith("torchdata.")
        return self._state() if keeps_going or self._iterator is self.iterable else None

    def take(self, carried: Any) -> None:
        _set_state(self.iterable, unpack(carried))
        if is_stateful(self.iterable):
            self.iterable.state_dict()  # torchdata takes its state in only now, and draws a number for that

    def stop(self) -> None:
        self._iterator = iter(())

    def _owner(self) -> Any:
        """Returns the iterable or its iterator, whichever can give its state, or None."""
        return next(filter(_has_state, (self.iterable, self._iterator)), None)

    def _state(self) -> Any:
        if (owner := self._owner()) is None:
            return None
        return pack(owner.state_dict() if is_stateful(owner) else owner.get_state())

    def _with_state(self, state: Any) -> Iterator[Any]:
        if not is_stateful(self.iterable):
            iterator: Iterator[Any] = iter(self.iterable)
            _set_state(iterator, state)
            self._iterator = iterator
            return iterator
        self.iterable.load_state_dict(state)
        self._iterator = iter(self.iterable)
        dataset = getattr(self.iterable, "dataset", self.iterable)
        return (
            _starting_once(dataset, self._iterator) if is_a(dataset, "datasets", "IterableDataset") else self._iterator
        )

    def _noting_the_last(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self._last = item if is_label(item) else None
            yield item

    def _last_checksum(self) -> int | None:
        return None if self._last is None else checksum(self._last)


def _starting_once(dataset: Any, items: Iterator[Any]) -> Iterator[Any]:
    """Has one of `datasets`' streams forget its state once it has started, or every epoch would start there."""
    first = list(islice(items, 1))
    dataset.load_state_dict(None)
    yield from first
    yield from items


def _has_state(owner: object) -> bool:
    is_accelerates_plain = hasattr(owner, "base_dataloader") and not getattr(owner, "use_stateful_dataloader", True)
    return not is_accelerates_plain and (is_stateful(owner) or hasattr(owner, "set_state"))


def _set_state(owner: Any, state: Any) -> None:
    if not _has_state(owner):
        raise NoPosition("it was reading something that had a state of its own")
    (owner.load_state_dict if is_stateful(owner) else owner.set_state)(state)


def _has_shuffle_buffer(dataset: Any) -> bool:
    step = getattr(dataset, "_ex_iterable", None)
    while step is not None and "BufferShuffled" not in type(step).__name__:
        step = getattr(step, "ex_iterable", None)
    return step is not None


class FinishedItems:
    """Sums up the first items of a sequence: all that are in memory, a sample of a table's, and none of any other's."""

    def __init__(self, items: Any, saved: dict[str, Any] | None) -> None:
        self._items, self._count, self._checksum = items, 0, 0
        # A loop may write its results into its rows, so only the keys that they had at first count.
        first = items[0] if is_in_memory(items) and not is_array(items) and len(items) else None
        keys = [key for key in first if isinstance(key, str)] if isinstance(first, dict) else None
        self._keys = saved["keys"] if saved else keys

    def up_to(self, count: int) -> dict[str, Any]:
        """Returns the checksum as JSON data. Each item is read once, so `count` must not go down."""
        items, count = self._items, min(count, len(self._items))
        if isinstance(items, range):
            # Where it steps through batches, the last was a short one if its end fell within that step.
            end = items.start + count * items.step
            self._checksum = checksum([items.start, items.step, min(end, items.stop, key=lambda n: n * items.step)])
        elif is_in_memory(items):
            for number in range(self._count, count):
                self._checksum = checksum(self._row(items[number]), self._checksum)
            self._count = count
        elif type(items).__module__.startswith("datasets.") or is_a(items, "torch.utils.data", "TensorDataset"):
            rows = items.with_format(None) if hasattr(items, "with_format") else items  # a transform may be random
            self._checksum = checksum([rows[number] for number in range(0, count, count // _SAMPLED + 1)])
        return {"checksum": self._checksum if count else 0, "keys": self._keys}

    def change(self, count: int, saved: dict[str, Any]) -> str | None:
        """Says in a clause how the first items differ from those that were summed up, if they do."""
        if len(self._items) < count:
            return f"it had done {count:,} items, and there are now only {len(self._items):,}"
        if self.up_to(count) == saved:
            return None
        if isinstance(self._items, range):
            return f"the range starts or steps otherwise, or the last of its {count:,} finished steps was a short one"
        return f"the {count:,} items that it had done are no longer the first ones, in that order"

    def _row(self, item: Any) -> Any:
        return [item.get(key) for key in self._keys] if self._keys is not None and isinstance(item, dict) else item


def is_in_memory(items: object) -> bool:
    """Whether reading an item costs nothing, and runs none of the user's code."""
    return type(items) in (list, tuple, deque, UserList, str, bytes) or is_array(items)


def is_label(item: object) -> bool:
    """Whether an item is a name, a number or a short list of those, which would be the same at each reading."""
    parts = item[:_SAMPLED] if isinstance(item, (tuple, list)) else [item]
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
