"""Reads a torch DataLoader from any batch on. It gives the batches that the loader itself would, and loads no other.

A resume draws the epoch's order again, and leaves out the indices that are done. With workers, each batch also brings
back its worker's random generators, from which that worker goes on after a resume.
"""

import gc
import json
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count, islice
from types import FrameType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.identity.contents import Contents
from nbenv._checkpoints.identity.seeds import LARGEST_TYPED
from nbenv._checkpoints.loop.feeds import Feed, NoPosition, base_of, drawing_frame
from nbenv._checkpoints.loop.finished_items import FinishedItems, quick_checksum
from nbenv._checkpoints.loop.seeded_order import samplers_of, seeded_order
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.variables import kept_workers
from nbenv._checkpoints.variables.kept_workers import Lane

_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "persistent_workers", "prefetch_factor")
# Persistent workers outlast a loop, so the user's loader holds ours, and their generators, which are saved with it.
_OWN_LOADER, _GENERATORS = "_nbenv_loader", "_nbenv_generators"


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
    is_unseeded = sys.modules["torch"].initial_seed() >= LARGEST_TYPED
    loader = _loader_behind(iterator) if iterator._num_workers and is_outermost and is_unseeded else None
    if loader is not None and loader.generator is None:
        return Batches(loader)
    return StartedBatches(iterator)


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
        if _GENERATORS not in vars(self._base) and kept_workers.iterator_of(self._base) is not None:
            # A look at a batch has started the loader's own workers, and ours go on from those.
            vars(self._base)[_GENERATORS] = [json.loads(each)[0] for each in kept_workers.capture(self._base)]
        if position and len(position["generators"]) == self._lanes:
            self._generators = dict(enumerate(position["generators"], done))
        elif kept := vars(self._base).get(_GENERATORS):
            self._generators = {done + lane: kept[(done + lane) % len(kept)] for lane in range(self._lanes)}
        if self.iterable is self._base:
            return self._load(done, position)
        # accelerate's wrapper still moves the batches and marks the last, but takes them from us. It reads one ahead,
        # so a resume has it pass on a placeholder first.
        batches = self._through_the_wrapper(lambda: chain([None] if done else [], self._load(done, position)))
        if done:
            next(batches)
        return batches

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
        if base.num_workers:
            return self._load_in_workers(done, position)
        batches = iter(base)
        indices = self._order() if self._seeds else batches._sampler_iter
        batches._sampler_iter = self._indices(indices, done, position)
        return batches if self.iterable is base else self._noting_generators(batches, done)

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
        base, padding = self._base, done % self._lanes  # with which each worker gets the batches that it would have
        given = dict(self._generators)

        def tickets(indices: Iterator[Any] | None) -> Iterator[tuple[Any, Any] | None]:
            rest = self._indices(self._order() if indices is None else indices, done, position)
            yield from [None] * padding
            for number, each in enumerate(rest, done):
                yield each, given.get(number)

        is_kept = base.persistent_workers and _GENERATORS in vars(base)
        own = vars(base).get(_OWN_LOADER) if is_kept else None
        own = own or _OwnLoader(base, draws_a_seed=not is_kept)
        # The loader's own iterator asks its sampler for one at once. Workers that are kept are asked only once.
        own.sampler.tickets = lambda: tickets(None if is_kept else self._order())
        if base.persistent_workers:
            vars(base).setdefault(_GENERATORS, [None] * self._lanes)
            vars(base)[_OWN_LOADER] = own
        batches = iter(own.loader)
        own.sampler.tickets = partial(iter, ())  # or the user's loader would hold this feed, and the feed the loader
        return self._unpacking(islice(batches, padding, None), done)

    def _unpacking(self, batches: Iterator[Any], done: int) -> Iterator[Any]:
        for number, (batch, generators) in enumerate(batches, done):
            self._generators[number + self._lanes] = generators.states
            self._generators.pop(number - 2, None)
            if self._base.persistent_workers:
                vars(self._base)[_GENERATORS][number % self._lanes] = generators.states
            yield batch


class _OwnLoader:
    """A DataLoader like the user's, whose sampler gives tickets, and whose dataset loads a batch for each."""

    def __init__(self, base: Any, *, draws_a_seed: bool) -> None:
        torch = sys.modules["torch"]
        self.sampler = _Sampler()
        self.loader = torch.utils.data.DataLoader(
            _BatchLoader(base),
            batch_size=None,
            sampler=self.sampler,
            collate_fn=_as_it_is,
            worker_init_fn=partial(_start_worker, os.getpid(), base.worker_init_fn),
            generator=base.generator if draws_a_seed else _spare_generator(),
            **{name: getattr(base, name) for name in _OPTIONS},
        )


def _spare_generator() -> Any:
    """Returns one for a loader that must draw from no other. It draws on the device that new tensors are on."""
    torch = sys.modules["torch"]
    kind = torch.empty(0).device.type
    return torch.Generator(kind if global_rng.is_available(torch, kind) else "cpu")


class _Sampler:
    def __init__(self) -> None:
        self.tickets: Callable[[], Iterator[Any]] = partial(iter, ())

    def __iter__(self) -> Iterator[Any]:
        return self.tickets()


class _Generators:
    """A lane's random generators, in a class that a DataLoader does not look into."""

    def __init__(self, states: list[Any]) -> None:
        self.states = states


class _BatchLoader:
    """In a worker, loads one of the user's batches, and reports the generators as that has left them."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._lane: Lane | None = None

    def __getitem__(self, ticket: tuple[Any, Any] | None) -> tuple[Any, _Generators] | None:
        if ticket is None:
            return None
        indices, states = ticket
        # Not sooner, since the user's `worker_init_fn` may make a generator.
        self._lane = self._lane or Lane(dataset=self.dataset, collate_fn=self.collate_fn)
        if states:
            self._lane.put_back(states)
        return self._load(indices), _Generators(self._lane.capture())

    def _load(self, indices: Any) -> Any:
        if not self._is_batched:
            return self.collate_fn(self.dataset[indices])
        if load_all := getattr(self.dataset, "__getitems__", None):
            return self.collate_fn(load_all(indices))
        return self.collate_fn([self.dataset[index] for index in indices])


class _Substitute:
    """A DataLoader whose batches come from elsewhere."""

    def __init__(self, loader: Any, load: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._load = loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._load()


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(parent: int, users_start: Callable[[int], None] | None, number: int) -> None:
    """`parent` is the process of the loop. Under forkserver, that is not the one that has forked this worker."""
    info = sys.modules["torch"].utils.data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own there
    _leave_signals_to(parent)
    if users_start:
        users_start(number)


def _leave_signals_to(parent: int) -> None:
    """Keeps a worker alive while its parent finishes the iteration. Stop and SLURM signal every process at once."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def end_when_the_parent_says() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=end_when_the_parent_says, daemon=True).start()
