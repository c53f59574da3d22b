"""Runs a DataLoader's workers so that they report their random generators with each batch, and outlive a Stop.

Workers that are persistent take the place of the loader's own, and so also serve a read of it that is not wrapped.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.variables import kept_workers
from nbenv._checkpoints.variables.kept_workers import Lane

_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "persistent_workers", "prefetch_factor")


@dataclass
class Ticket:
    """A worker's task: the indices of a batch to load or, if it is empty, perhaps generators to go on from."""

    indices: Any = None
    is_empty: bool = True
    generators: list[Any] | None = None


@dataclass
class Generators:
    """A worker's random generators, in a class that a DataLoader does not look into."""

    states: list[Any]


@dataclass
class _Sampler:
    tickets: Callable[[], Iterator[Ticket]]

    def __iter__(self) -> Iterator[Ticket]:
        return self.tickets()


def read(loader: Any, tickets: Callable[[], Iterator[Ticket]]) -> Iterator[Any]:
    """Starts an epoch, which gives a batch and its `Generators` for each ticket, and None for an empty one."""
    if getattr(loader, "_initial_iter_for_state_dict", False):  # torchdata would give the next reader this epoch
        loader._initial_iter_for_state_dict = False
    if not loader.persistent_workers:
        return _start(loader, tickets, loader.generator)  # type: ignore[no-any-return]
    if loader._iterator is None:
        loader._iterator = _start(loader, tickets, loader.generator)
    else:
        if not isinstance(loader._iterator._dataset, _BatchLoader):  # as after a look at a batch, or a resume
            states = kept_workers.capture(loader)
            loader._iterator = _start(loader, partial(iter, ()), _spare_generator())
            kept_workers.put_back(loader, states)
        loader._iterator._index_sampler = _Sampler(tickets)
        loader._iterator._reset(loader)
    loader._iterator._index_sampler = loader._index_sampler  # for a read that is not wrapped
    return as_being_read(loader._iterator)


def as_being_read(iterator: Any) -> Iterator[Any]:
    """Returns an iterator's batches. Until they are dropped, saves and resumes leave its workers to the loop."""
    batches = _read_kept(iterator)
    next(batches)
    return batches


def _read_kept(iterator: Any) -> Iterator[Any]:
    """Yields None once it has marked the workers as being read, and then their batches."""
    epoch = vars(iterator)[kept_workers.IS_READ] = iterator._sampler_iter
    try:
        yield None
        while iterator._sampler_iter is epoch:
            try:
                yield next(iterator)
            except StopIteration:
                return
        raise NbenvError(
            "This DataLoader was started again while a loop was reading it. With persistent workers, torch then "
            "drops the rest of the epoch. Give the other use a DataLoader of its own."
        )
    finally:
        if vars(iterator).get(kept_workers.IS_READ) is epoch:
            del vars(iterator)[kept_workers.IS_READ]


def _start(loader: Any, tickets: Callable[[], Iterator[Ticket]], generator: Any) -> Any:
    """Returns the iterator of a DataLoader like the user's, whose dataset loads a batch for each ticket."""
    kind = sys.modules["torch"].utils.data.DataLoader
    if loader.persistent_workers:  # torchdata's loader expects an iterator of its own class
        kind = next(each for each in type(loader).__mro__ if "__iter__" in vars(each))
    like_it = kind(
        _BatchLoader(loader),
        batch_size=None,
        sampler=_Sampler(tickets),
        collate_fn=_as_it_is,
        worker_init_fn=partial(_start_worker, os.getpid(), loader.worker_init_fn),
        generator=generator,
        **{name: getattr(loader, name) for name in _OPTIONS},
    )
    return iter(like_it)


def _spare_generator() -> Any:
    """Returns one for a loader that must draw from no other. It draws on the device that new tensors are on."""
    torch = sys.modules["torch"]
    kind = torch.empty(0).device.type
    return torch.Generator(kind if global_rng.is_available(torch, kind) else "cpu")


class _BatchLoader:
    """In a worker, loads one of the user's batches. For a ticket, it adds the generators as that has left them."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.users_collate_fn = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._lane: Lane | None = None

    def __getitem__(self, task: Any) -> Any:
        if not isinstance(task, Ticket):
            return self._load(task)
        # Not sooner, since the user's `worker_init_fn` may make a generator.
        self._lane = self._lane or Lane(dataset=self.dataset, collate_fn=self.users_collate_fn)
        if task.generators:
            self._lane.put_back(task.generators)
        return None if task.is_empty else (self._load(task.indices), Generators(self._lane.capture()))

    def _load(self, indices: Any) -> Any:
        if not self._is_batched:
            return self.users_collate_fn(self.dataset[indices])
        if load_all := getattr(self.dataset, "__getitems__", None):
            return self.users_collate_fn(load_all(indices))
        return self.users_collate_fn([self.dataset[index] for index in indices])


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
