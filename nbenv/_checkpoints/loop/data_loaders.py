"""Reads a torch DataLoader from any batch on. It gives the batches that the loader itself would, and loads no other.

A resume draws the epoch's order again, and leaves out the indices that are done. With workers, each batch also brings
back its worker's random generators, from which that worker goes on after a resume.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from types import FrameType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.identity.contents import Contents
from nbenv._checkpoints.identity.seeds import LARGEST_TYPED
from nbenv._checkpoints.loop import loader_workers
from nbenv._checkpoints.loop.feeds import Feed, NoPosition, base_of, drawing_frame
from nbenv._checkpoints.loop.finished_items import FinishedItems, quick_checksum
from nbenv._checkpoints.loop.loader_workers import Ticket
from nbenv._checkpoints.loop.seeded_order import samplers_of, seeded_order
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.variables import kept_workers
from nbenv._checkpoints.variables.kept_workers import Lane


def loader_feed(iterable: Any, *, is_outermost: bool) -> Feed | None:
    """Returns a feed for a map-style DataLoader, also accelerate's or torchdata's, or for a fresh iterator of one."""
    if is_a(iterable, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):  # as from `loop(enumerate(loader))`
        return _feed_of_iterator(iterable, is_outermost=is_outermost)
    base = base_of(iterable)
    if not is_a(base, "torch.utils.data", "DataLoader") or is_a(base.dataset, "torch.utils.data", "IterableDataset"):
        return None
    is_usual = type(base).__iter__.__module__.startswith(("torch.", "torchdata."))
    return Batches(iterable) if is_usual and type(iterable).__name__ != "DataLoaderDispatcher" else None


def _feed_of_iterator(iterator: Any, *, is_outermost: bool) -> Feed | None:
    if iterator._num_yielded or is_a(iterator._dataset, "torch.utils.data", "IterableDataset"):
        return None
    if iterator._persistent_workers:
        raise NbenvError(
            "enumerate() has started this loader's persistent workers, whose random generators cannot be saved then. "
            "Put it outside, as in `for number, batch in enumerate(env.loop(loader)):`."
        )
    # Its workers have drawn the order already. Without a seed, no resume could draw it again, and any other will do.
    loader = _loader_behind(iterator) if iterator._num_workers and is_outermost and not _is_seeded() else None
    if loader is not None and loader.generator is None:
        return Batches(loader)
    return StartedBatches(iterator)


def _is_seeded() -> bool:
    return bool(sys.modules["torch"].initial_seed() < LARGEST_TYPED)


def _loader_behind(iterator: Any) -> Any:
    holders = gc.get_referrers(iterator._index_sampler)
    holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
    return next((each for each in holders if is_a(each, "torch.utils.data", "DataLoader")), None)


class StartedBatches(Feed):
    """A loader's own iterator. With workers, the batches that a resume leaves out have to be loaded all the same."""

    kind = "DataLoader"

    def open(self) -> Iterator[Any]:
        return self.iterable  # type: ignore[no-any-return]

    def position(self, done: int) -> Any:
        return {"seed": self.iterable._base_seed, "total": self.total}

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        iterator = self.iterable
        if iterator._num_workers and position["seed"] != iterator._base_seed:
            raise NoPosition("enumerate() has drawn another order this time. Write `enumerate(env.loop(loader))`")
        if position["total"] != self.total:
            raise NoPosition(f"the loader had {position['total']} batches, and has {self.total}")
        deque(islice(iterator if iterator._num_workers else iterator._sampler_iter, done), maxlen=0)
        return self.open()


class Batches(Feed):
    """A map-style DataLoader."""

    kind = "DataLoader"

    def __init__(self, iterable: Any) -> None:
        super().__init__(iterable)
        self._base = base_of(iterable)
        self._lanes = max(1, self._base.num_workers)  # batch n is loaded in lane n % lanes
        self._seeds: list[int] | None = None  # of an order that release 0.3 has drawn
        self._seeded_samplers = [
            each for each in samplers_of(self._base._index_sampler) if hasattr(each, "initial_seed")
        ]
        self._finished: FinishedItems | None = None
        self._first: int | None = None  # a checksum of the first batch's indices
        self._ahead: deque[tuple[int, Any]] = deque(maxlen=(self._base.prefetch_factor or 0) * self._lanes + 2)
        self._is_drawn_out = False
        self._begun_with: int | None = None  # the seed of workers that had begun the epoch before the loop did
        self._generators: dict[int, Any] = {}  # as the loading of a batch begins, by its number
        self._drawing: Iterator[Any] | None = None  # the sampler's iterator

    @property
    def frame(self) -> FrameType | None:
        return drawing_frame(self._drawing)

    def remember_items(self, contents: Contents) -> None:
        is_in_order = is_a(self._base.sampler, "torch.utils.data", "SequentialSampler") and self.iterable is self._base
        if is_in_order and hasattr(self._base.dataset, "__len__"):
            self._finished = FinishedItems(self._base.dataset, contents)

    def checksum(self, done: int) -> int | None:
        return self._finished.up_to(done * (self._base.batch_size or 1)) if self._finished else None

    def checksum_at_the_start(self, done: int) -> int | None:
        return self._finished.anew().up_to(done * (self._base.batch_size or 1)) if self._finished else None

    def go_on_from(self, done: int, checksum: int | None) -> None:
        if self._finished:
            self._finished.go_on_from(done * (self._base.batch_size or 1), checksum)

    def open(self) -> Iterator[Any]:
        return self.reopen(0, None)

    def position(self, done: int) -> Any:
        return {
            "first": self._first,
            "seeds": self._seeds,
            "begun with": self._begun_with,
            "accelerate's seeds": [each.initial_seed for each in self._seeded_samplers],
            "ahead": [indices for number, indices in self._ahead if number >= done],
            "is_drawn_out": self._is_drawn_out,
            "most ahead": self._ahead.maxlen,
            "generators": [self._generators.get(done + lane) for lane in range(self._lanes)],
        }

    def reopen(self, done: int, position: Any) -> Iterator[Any]:
        position = position if done else None
        self._seeds = position and position["seeds"]
        for sampler, seed in zip(self._seeded_samplers, (position or {}).get("accelerate's seeds", ()), strict=False):
            sampler.initial_seed = seed
        if position and len(position["generators"]) == self._lanes:
            self._generators = dict(enumerate(position["generators"], done))
        if self.iterable is self._base:
            return self._load(done, position)
        # accelerate's wrapper still moves the batches and marks the last, but takes them from us. It reads one ahead,
        # so a resume has it pass on a placeholder first.
        batches = self._through_the_wrapper(lambda: chain([None] if done else [], self._load(done, position)))
        if done:
            next(batches)
        return batches

    def leave(self) -> None:
        # Persistent workers go on from the batches that they have loaded ahead, so a save must ask them now.
        if (iterator := kept_workers.iterator_of(self._base)) is not None:
            vars(iterator).pop(kept_workers.IS_READ, None)

    def _order(self) -> Iterator[Any]:
        return seeded_order(self._base, self._seeds) if self._seeds else iter(self._base._index_sampler)

    def _through_the_wrapper(self, load: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self.iterable.base_dataloader = _Substitute(self._base, load)
        try:
            batches = iter(self.iterable)
            first = list(islice(batches, 1))
        finally:
            self.iterable.base_dataloader = self._base
        while first:
            yield first.pop()
        yield from batches

    def _load(self, done: int, position: Any) -> Iterator[Any]:
        base = self._base
        if base.num_workers and (position.get("begun with") is not None if position else self._has_begun()):
            return self._load_as_begun(done, position)
        if base.num_workers:
            return self._load_in_workers(done, position)
        batches = iter(base)
        indices = self._order() if self._seeds else batches._sampler_iter
        batches._sampler_iter = self._indices(indices, done, position)
        return batches if self.iterable is base else self._noting_generators(batches, done)

    def _has_begun(self) -> bool:
        """Whether torchdata has fixed the epoch's order already, as it does when it is given or asked for a state."""
        own = vars(self._base)
        return bool(own.get("next_iter_state") or (own.get("_initial_iter_for_state_dict") and _is_seeded()))

    def _load_as_begun(self, done: int, position: Any) -> Iterator[Any]:
        """Reads the loader's own workers, which have to load the batches that a resume leaves out."""
        iterator = iter(self._base)
        self._begun_with = iterator._base_seed
        if position and position["begun with"] != self._begun_with:
            raise NoPosition("the loader has begun its epoch with another seed this time")
        deque(islice(iterator, done), maxlen=0)
        return loader_workers.as_being_read(iterator)

    def _noting_generators(self, batches: Iterator[Any], done: int) -> Iterator[Any]:
        """Loads for a wrapper that reads one ahead, so that a resume can load that batch as it was loaded."""
        lane, first = Lane(dataset=self._base.dataset, collate_fn=self._base.collate_fn), self._generators.get(done)
        if first:
            lane.put_back(first)
        for number in count(done):
            self._generators = {number: lane.capture()}
            if not (batch := list(islice(batches, 1))):
                return
            yield batch.pop()

    def _indices(self, indices: Iterator[Any], done: int, position: Any) -> Iterator[Any]:
        """Returns the indices of the batches from `done` on, and leaves out the earlier ones at once."""
        ahead = position["ahead"] if position else []
        self._drawing = indices
        if position:
            before = global_rng.capture()
            self._first = quick_checksum(next(indices, None))
            if position["first"] not in (None, self._first) or sum(1 for _ in islice(indices, done - 1)) < done - 1:
                raise NoPosition(
                    f"the {done:,} batches that it had done are no longer the first ones. The dataset, the batch "
                    "size, the sampler or the number of ranks has changed"
                )
            is_drawn_out = position["is_drawn_out"] and done + len(ahead) >= (self.total or 0)
            deque(islice(indices, None if is_drawn_out else len(ahead)), maxlen=0)
            # Its saved variables are not needed if it has drawn nothing, and with other workers are of another batch.
            if global_rng.capture() == before or position.get("most ahead") != self._ahead.maxlen:
                self._drawing = None
        return self._noting(chain(ahead, indices), done)

    def _noting(self, indices: Iterator[Any], done: int) -> Iterator[Any]:
        for number, each in enumerate(indices, done):
            self._first = self._first if number else quick_checksum(each)
            self._ahead.append((number, each.copy() if type(each) is list else each))  # a sampler may use a list again
            yield each
        self._is_drawn_out = True

    def _load_in_workers(self, done: int, position: Any) -> Iterator[Any]:
        # Each worker takes its generators first, and empty tickets then give it the batches that it would have had.
        lanes = range(self._lanes if done else 0)
        leading = [Ticket(generators=self._generators.get(done + (lane - done) % self._lanes)) for lane in lanes]
        leading += [Ticket()] * (done % self._lanes)

        def tickets(order: Iterator[Any]) -> Iterator[Ticket]:
            rest = self._indices(order, done, position)
            yield from leading
            yield from (Ticket(indices, is_empty=False) for indices in rest)

        # The order is asked for at once, as the loader's own iterator does it.
        batches = loader_workers.read(self._base, lambda: tickets(self._order()))
        return self._unpacking(islice(batches, len(leading), None), done)

    def _unpacking(self, batches: Iterator[Any], done: int) -> Iterator[Any]:
        for number, (batch, generators) in enumerate(batches, done):
            self._generators[number + self._lanes] = generators.states
            self._generators.pop(number - 2, None)
            yield batch


class _Substitute:
    """A DataLoader whose batches come from elsewhere."""

    def __init__(self, loader: Any, load: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._load = loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._load()
