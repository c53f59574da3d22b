"""Reads a torch DataLoader from any batch on, and gives the batches of an unbroken run.

The order is drawn from one seed, and each batch is loaded under a seed of its own. So a batch does not depend on
those before it, nor on which worker loads it, and none has to be loaded in order to be skipped.
"""

import gc
import hashlib
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.loop import random_sources
from nbenv._checkpoints.ranks import own_rank

_DRAWN_AT_ONCE = 256  # batches of indices
_SAME_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "persistent_workers")
_OTHER_OPTIONS = ("collate_fn", "worker_init_fn", "prefetch_factor")


def can_be_read_exactly(loader: Any) -> bool:
    """Whether it is a map-style DataLoader, or accelerate's or torchdata's, that keeps no state of the user's."""
    base = _base_of(loader)
    if not is_a(base, "torch.utils.data", "DataLoader") or is_a(base.dataset, "torch.utils.data", "IterableDataset"):
        return False
    is_usual = type(base).__iter__.__module__.startswith(("torch.", "torchdata."))
    return is_usual and type(loader).__name__ != "DataLoaderDispatcher" and not _asks_for_state(base)


def loader_behind(iterator: Any) -> Any:
    """Finds the DataLoader that a fresh iterator reads, as in `enumerate(loader)`. Returns None if there is none."""
    if not is_a(iterator, "torch.utils.data.dataloader", "_BaseDataLoaderIter") or iterator._num_yielded:
        return None
    kind = sys.modules["torch.utils.data"].DataLoader
    loaders = (each for each in gc.get_objects() if issubclass(type(each), kind))
    return next((each for each in loaders if each._index_sampler is iterator._index_sampler), None)


class Reader:
    """Reads one DataLoader, any number of times. Persistent workers last as long as it does."""

    def __init__(self, loader: Any) -> None:
        self.loader, self._base = loader, _base_of(loader)
        self._samplers = _chain_of(self._base._index_sampler)
        self._tickets = _Tickets()
        self._options: list[Any] | None = None

    def inexactness(self) -> str | None:
        """Names a generator that no seed of ours reaches, if there is one."""
        if name := random_sources.private_generator(self._base.dataset):
            return f"dataset{name}"
        for sampler in self._samplers:
            attributes = getattr(sampler, "__dict__", {})
            for key, value in attributes.items():
                if not is_a(value, "torch", "Generator") and random_sources.private_generator([value], depth=0):
                    return f"sampler.{key}"
        return None

    def draw_seeds(self, step: int) -> list[int]:
        """Returns the seeds of a new epoch for torch, Python and NumPy. Each follows what the user seeded it with."""
        torch = sys.modules["torch"]
        if given := self._generators():  # which is in no checkpoint, so its seed counts, and not its state
            seed = given[0].initial_seed()
        else:
            seed = int(torch.randint(2**62, (), device="cpu"))
        with _generators_kept():
            numpy = sys.modules.get("numpy")
            others = random.getrandbits(32), int(numpy.random.randint(2**31)) if numpy else 0
        return [_mix(each, step) for each in (seed, *others)]

    def items_in_order(self, batches: int) -> tuple[Any, int | None]:
        """Returns the dataset and, if it is read from its start to its end, how many items so many batches hold."""
        base = self._base
        is_in_order = is_a(self._samplers[-1], "torch.utils.data", "SequentialSampler") and self.loader is base
        return base.dataset, min(len(base.dataset), batches * (base.batch_size or 1)) if is_in_order else None

    def counters(self) -> dict[str, int]:
        """Returns what accelerate's wrapper counts from one epoch to the next. A plain DataLoader counts nothing."""
        if self.loader is self._base:
            return {}
        counters = {"iteration": self.loader.iteration}
        for sampler in self._samplers:
            if hasattr(sampler, "initial_seed"):
                counters["initial_seed"] = sampler.initial_seed
        return counters

    def set_counters(self, counters: dict[str, int]) -> None:
        for name, value in counters.items():
            for each in [self.loader] if name == "iteration" else self._samplers:
                if hasattr(each, name):
                    setattr(each, name, value)

    def read(self, start: Callable[[], Generator[tuple[int, Any], None, None]]) -> Iterator[Any]:
        """Yields the batches. `start` returns each one's seed and indices, and is called as the loading begins."""

        options = [getattr(self._base, name) for name in (*_SAME_OPTIONS, *_OTHER_OPTIONS)]
        if options != self._options:  # a run may change them between two epochs
            self._options, self._own_loader = options, self._make_loader()

        def load() -> Iterator[Any]:
            with closing(start()) as self._tickets.current:  # which would keep persistent workers from ending
                yield from self._own_loader

        if self.loader is self._base:
            yield from load()
            return
        # accelerate's wrapper still moves the batches and marks the last, but takes them from us.
        self.loader.base_dataloader = _Substitute(self._base, load)
        try:
            batches = iter(self.loader)
            first = list(islice(batches, 1))
        finally:
            self.loader.base_dataloader = self._base
        while first:
            yield first.pop()
        yield from batches

    def order(self, seeds: Sequence[int], epoch: int) -> Iterator[tuple[int, Any]]:
        """Yields the seed and the indices of each batch of an epoch. `epoch` is the index of the loop around it."""
        indices, first_seed = None, _mix(seeds[0], own_rank())
        for number in count(0, _DRAWN_AT_ONCE):
            with _generators_kept(self._generators()), self._in_epoch(epoch):
                _seed(*(_mix(seed, number) for seed in seeds))
                for generator in self._generators():
                    generator.manual_seed(_mix(seeds[0], number))
                indices = iter(self._base._index_sampler) if indices is None else indices
                # A sampler may yield one list again and again, with new content.
                drawn = [list(each) if type(each) is list else each for each in islice(indices, _DRAWN_AT_ONCE)]
            yield from enumerate(drawn, first_seed + number)
            if len(drawn) < _DRAWN_AT_ONCE:
                return

    @contextmanager
    def _in_epoch(self, epoch: int) -> Iterator[None]:
        """Gives a DistributedSampler a new order for each epoch, if nobody has called its set_epoch()."""
        unset = [each for each in self._samplers if is_a(each, "torch.utils.data", "DistributedSampler")]
        unset = [each for each in unset if each.epoch == 0]
        for sampler in unset:
            sampler.epoch = epoch
        try:
            yield
        finally:
            for sampler in unset:
                sampler.epoch = 0

    def _generators(self) -> list[Any]:
        """Lists the generators that the user gave. One of accelerate's samplers seeds its own, from the epoch."""
        owners = [each for each in (*reversed(self._samplers), self._base) if not hasattr(each, "initial_seed")]
        given = [getattr(each, "generator", None) for each in owners]
        is_seeded_anew = {id(each.generator) for each in self._samplers if hasattr(each, "initial_seed")}
        return [each for each in given if is_a(each, "torch", "Generator") and id(each) not in is_seeded_anew]

    def _make_loader(self) -> Any:
        torch, base = sys.modules["torch"], self._base
        return torch.utils.data.DataLoader(
            _SeededBatches(base),
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_as_it_is,
            worker_init_fn=partial(_start_worker, base.worker_init_fn),
            generator=torch.Generator(),  # or it would draw from the user's
            prefetch_factor=base.prefetch_factor if base.num_workers else None,
            **{name: getattr(base, name) for name in _SAME_OPTIONS},
        )


class _Tickets:
    """The sampler of our own loader: the seed and the indices of each batch that is still to come."""

    def __init__(self) -> None:
        self.current: Iterator[tuple[int, Any]] = iter(())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.current


class _SeededBatches:
    """The dataset of our own loader: each item is one of the user's batches, loaded under its own seed."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self.is_in_worker = False
        numpys = getattr(sys.modules.get("numpy"), "random", None)
        self._spare = numpys.MT19937() if numpys and hasattr(numpys, "set_bit_generator") else None  # from 1.24
        is_plain = type(self.dataset) in (list, tuple, range) or type(self.dataset).__name__ == "TensorDataset"
        self._needs_a_seed = not (is_plain and str(getattr(self._collate, "__module__", "")).startswith("torch."))

    def __getitem__(self, ticket: tuple[int, Any]) -> Any:
        seed, indices = ticket
        if not self._needs_a_seed:
            return self._load(indices)
        if self.is_in_worker:
            _seed(seed, seed, seed)
            return self._load(indices)
        with _generators_kept(spare=self._spare):  # the model's dropout goes on where it was
            _seed(seed, seed, seed)
            return self._load(indices)

    def _load(self, indices: Any) -> Any:
        if not self._is_batched:
            return self._collate(self.dataset[indices])
        if load_all := getattr(self.dataset, "__getitems__", None):
            return self._collate(load_all(indices))
        return self._collate([self.dataset[index] for index in indices])


class _Substitute:
    """A DataLoader whose batches come from elsewhere."""

    def __init__(self, loader: Any, load: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._load = loader, load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._load()


def _base_of(loader: Any) -> Any:
    return loader.base_dataloader if is_a(loader, "accelerate.data_loader", "DataLoaderAdapter") else loader


def _chain_of(sampler: Any) -> list[Any]:
    """Lists a sampler and those that it wraps."""
    inner = getattr(sampler, "__dict__", {}).get("batch_sampler", getattr(sampler, "__dict__", {}).get("sampler"))
    return [sampler] if inner is None else [sampler, *_chain_of(inner)]


def _asks_for_state(loader: Any) -> bool:
    """Whether it is one of torchdata's, with a dataset or a sampler whose own state it would save."""
    parts = (loader.dataset, *_chain_of(loader._index_sampler))
    return hasattr(loader, "state_dict") and any(hasattr(type(part), "state_dict") for part in parts)


def _as_it_is(batch: Any) -> Any:
    return batch


def _mix(seed: int, number: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:7], "big")


def _seed(for_torch: int, for_python: int, for_numpy: int) -> None:
    sys.modules["torch"].default_generator.manual_seed(for_torch)
    random.seed(for_python)
    if numpy := sys.modules.get("numpy"):
        # Python's and torch's generators are the same algorithm, and would give the same numbers from one seed.
        numpy.random.seed((for_numpy ^ 0x9E3779B9) % 2**32)


@contextmanager
def _generators_kept(others: Sequence[Any] = (), spare: Any = None) -> Iterator[None]:
    """Puts the CPU's global generators, and these others of torch's, back as they were before the block.

    NumPy's takes longer to copy than a small batch takes to load, so a `spare` one can stand in for it meanwhile.
    """
    numpy = sys.modules.get("numpy")
    torchs = [(each, each.get_state()) for each in (sys.modules["torch"].default_generator, *others)]
    pythons, put_back_numpys = random.getstate(), None
    if numpy and spare:
        put_back_numpys = partial(numpy.random.set_bit_generator, numpy.random.get_bit_generator())
        numpy.random.set_bit_generator(spare)
    elif numpy:
        put_back_numpys = partial(numpy.random.set_state, numpy.random.get_state(legacy=False))
    try:
        yield
    finally:
        random.setstate(pythons)
        if put_back_numpys:
            put_back_numpys()
        for generator, state in torchs:
            generator.set_state(state)


def _start_worker(users_start: Callable[[int], None] | None, number: int) -> None:
    info = sys.modules["torch"].utils.data.get_worker_info()
    info.dataset.is_in_worker = True
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own there
    _leave_signals_to(os.getppid())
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
