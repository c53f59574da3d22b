"""Where a loop's items come from, and how each kind of iterable is brought back to a position."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, MappingView, Sequence, Sized
from contextlib import suppress
from itertools import islice
from types import FrameType, GeneratorType
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.identity.contents import Contents
from nbenv._checkpoints.identity.samples import is_array
from nbenv._checkpoints.loop.finished_items import FinishedItems, is_label, is_table, quick_checksum
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.walk import is_stateful
from nbenv._checkpoints.variables import kept_workers
from nbenv._checkpoints.variables.frames import is_users

_DRAWS = re.compile("rand|choice|shuffle|sample|multinomial|permutation")


class NoPosition(Exception):
    """An iterable is not the one that a checkpoint was saved in. The message is a clause that says how."""


class Feed:
    """Gives a loop the items of one iterable, from its start or from a saved position."""

    kind: str
    draws = True  # starting it may draw random numbers, or run the user's code
    checks_its_items = False  # by their content, in `checksum`
    drawing_from: Collection[str] = ()  # the global generators that a thread reads on from after `reopen`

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

    def pass_over(self, done: int, position: Any) -> None:
        """Is called in place of `reopen` if the loop has ended."""

    def leave(self) -> None:
        """Is called at a `break`, before what the loop leaves behind is saved."""

    def checksum(self, done: int) -> int | None:
        """Sums up the items that are done, if that costs little."""
        return None

    def checksum_at_the_start(self, done: int) -> int | None:
        """Gives what `checksum` will, once so many items are done."""
        return None

    def remember_items(self, contents: Contents) -> None:
        """Has `checksum` go by the content of the items as they are now, whatever the loop does to them."""

    def go_on_from(self, done: int, checksum: int | None) -> None:
        """Takes the sum of the items that an earlier process has done. With None, it sums them up now."""


class Indexed(Feed):
    """A list, a range, a dict, an array or a dataset."""

    kind, draws = "sequence", False

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        self._finished: FinishedItems | None = None

    def remember_items(self, contents: Contents) -> None:
        self._finished = FinishedItems(self.iterable, contents)
        self.checks_its_items = self._finished.has_content

    def checksum_at_the_start(self, done: int) -> int | None:
        return self._finished.anew().up_to(done) if self._finished else None

    def go_on_from(self, done: int, checksum: int | None) -> None:
        if self._finished:
            self._finished.go_on_from(done, checksum)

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
            quick_checksum([items[number] for number in range(0, min(done, len(items)), done // 8 + 1)])
            if is_quick
            else None
        )

    def _from(self, index: int) -> Iterator[Any]:
        items = self.variables["items"]
        if isinstance(items, range):
            yield from items[index:]
        elif hasattr(type(items), "__iter__") and (not index or not (is_array(items) or is_table(items))):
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
    return has_items and (is_array(iterable) or is_table(iterable) or not hasattr(kind, "__iter__"))


class Stream(Feed):
    """Any other iterable. It is asked for its state if that is known to be all of it, and else read up to there."""

    kind = "stream"

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        self._iterator: Any = None
        self._last: Any = None
        self._has_ended = False
        self._is_as_it_was = False  # it has been read again, and has drawn from no global generator

    @property
    def frame(self) -> FrameType | None:
        if type(self._iterator).__name__ == "_SingleProcessDataLoaderIter" and not self._is_as_it_was:
            return drawing_frame(getattr(self._iterator._dataset_fetcher, "dataset_iter", None))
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
        before = global_rng.capture()
        if (count := sum(1 for _ in islice(items, done))) < done:
            raise NoPosition(f"it had done {done:,} items, and there are now only {count:,}")
        # Items that are drawn at random differ now, since the loop's own draws do not come between them.
        self._is_as_it_was = bool(done) and global_rng.capture() == before
        if position["last"] not in (None, self._last_checksum()) and self._is_as_it_was:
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
        flags: dict[str, Any] = {}
        try:
            for number, item in enumerate(items):
                if not number and (kept := kept_workers.iterator_of(base_of(self.iterable))) is not None:
                    (flags := vars(kept))[kept_workers.IS_READ] = True
                self._last = item if is_label(item) else None
                yield item
        finally:
            flags.pop(kept_workers.IS_READ, None)
        self._has_ended = True

    def _last_checksum(self) -> int | None:
        return None if self._last is None else quick_checksum(self._last)


def _starting_once(dataset: Any, items: Iterator[Any]) -> Iterator[Any]:
    """Has one of `datasets`' streams forget its state once it has started, or every epoch would start there."""
    first = list(islice(items, 1))
    dataset.load_state_dict(None)
    yield from first
    yield from items


def drawing_frame(iterator: Any) -> FrameType | None:
    """Returns the frame of the user's generator behind a library's, if its code may draw random numbers.

    Reading it again does not bring back what it remembers, since the loop's own draws do not come between its own.
    """
    frame = iterator.gi_frame if isinstance(iterator, GeneratorType) else None
    if frame and not is_users(frame.f_globals):
        return next(filter(None, map(drawing_frame, (iterator.gi_yieldfrom, *frame.f_locals.values()))), None)
    return frame if frame and any(map(_DRAWS.search, frame.f_code.co_names)) else None


def base_of(loader: Any) -> Any:
    return loader.base_dataloader if is_a(loader, "accelerate.data_loader", "DataLoaderAdapter") else loader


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
