"""The order in which release 0.3 read a DataLoader, for the rest of an epoch that it had begun."""

import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state import global_rng

_DRAWN_AT_ONCE = 256  # batches of indices, under one seed


def samplers_of(sampler: Any) -> list[Any]:
    """Lists a sampler and those that it wraps."""
    attributes = getattr(sampler, "__dict__", {})
    inner = attributes.get("batch_sampler", attributes.get("sampler"))
    return [sampler] if inner is None else [sampler, *samplers_of(inner)]


def seeded_order(loader: Any, seeds: Sequence[int]) -> Iterator[Any]:
    """Returns each batch's indices. `seeds` are those of torch, Python and NumPy, and then the epoch."""
    samplers, before = samplers_of(loader._index_sampler), global_rng.capture()
    given = [getattr(each, "generator", None) for each in (*samplers, loader) if not hasattr(each, "initial_seed")]
    unset = [each for each in samplers if is_a(each, "torch.utils.data", "DistributedSampler") and not each.epoch]
    for sampler in unset:
        sampler.epoch = seeds[3]
    order: list[Any] = []
    indices = None
    for number in count(0, _DRAWN_AT_ONCE):
        for_torch, for_python, for_numpy = (_mix(seed, number) for seed in seeds[:3])
        for generator in filter(None, (sys.modules["torch"].default_generator, *given)):
            generator.manual_seed(for_torch)
        random.seed(for_python)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed((for_numpy ^ 0x9E3779B9) % 2**32)
        indices = indices or iter(loader._index_sampler)
        order += [list(each) if type(each) is list else each for each in islice(indices, _DRAWN_AT_ONCE)]
        if len(order) < number + _DRAWN_AT_ONCE:
            break
    for sampler in unset:
        sampler.epoch = 0
    global_rng.put_back(before)
    return iter(order)


def _mix(seed: int, number: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:7], "big")
