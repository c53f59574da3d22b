"""The ranks of a run under torch.distributed or torch_xla. They talk through a key-value store, with no device."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.xla_launch import store_of_the_launch, xla_runtime
from nbenv._machine.devices.launchers import current_rank, is_first

_WAIT_SECONDS = 1800.0  # as long as torch's own collective calls wait
_OFFER_SECONDS, _SHORT_OFFER_SECONDS = 10.0, 0.2  # the second, once a rank has failed to offer
_LONGEST_NAP = 0.005
_PIECE = 4_000_000  # characters. The store takes at most 8 MiB at a time


def own_rank() -> int:
    """Returns this process's rank, also in a process group that was made by hand, without a launcher's variables."""
    if group := process_group():
        return int(group.get_rank())
    if runtime := xla_runtime():
        return int(runtime.global_ordinal())
    if is_first():
        return 0
    return max(1, launched.world if (launched := current_rank()) else 1)


def rank_count() -> int:
    """Counts the ranks that can talk to each other."""
    if group := process_group():
        return int(group.get_world_size())
    return int(runtime.global_device_count()) if (runtime := xla_runtime()) else 1


def process_group() -> Any:
    """Returns the module `torch.distributed` if a process group has been started, and else None."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def shared_store() -> Any:
    """Returns the key-value store that the ranks share."""
    return group.distributed_c10d._get_default_store() if (group := process_group()) else store_of_the_launch()


class Ranks:
    """The ranks of one outermost loop. Each must make the same calls, in the same order."""

    def __init__(self) -> None:
        self.rank, self.count = own_rank(), rank_count()
        self._store = shared_store()
        prefix = f"nbenv/loop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"  # the store outlives a restart
        self._prefix = f"{prefix}/{self._store.add(f'{prefix}/count/{self.rank}', 1)}"
        self._round = 0

    def gather(self, position: str, value: object = None) -> list[Any]:
        """Waits for every rank, and returns what each gave. `position` says where this rank is, which must be alike."""
        self._round += 1
        keys = [f"{self._prefix}/{self._round}/{rank}" for rank in range(self.count)]
        self._store.set(keys[self.rank], json.dumps([position, value]))
        nap, deadline = 0.00005, time.monotonic() + _WAIT_SECONDS
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                raise _out_of_step(f"rank {self.rank} has waited {_WAIT_SECONDS / 60:.0f} minutes {position}")
            if (
                nap == _LONGEST_NAP
                and self._store.check([left := f"{self._prefix}/left"])
                and not self._store.check(keys)
            ):
                raise NbenvError(
                    f"Rank {self._store.get(left).decode()} has left the loop with an error. torch_xla shows only one "
                    "rank's, so catch it in the launched function, and print it there."
                )
            time.sleep(nap := min(nap * 1.2, _LONGEST_NAP))
        positions, values = zip(*(json.loads(self._store.get(key)) for key in keys), strict=True)
        self._store.delete_key(f"{self._prefix}/{self._round - 1}/{self.rank}")  # all have read that one by now
        for rank, other in enumerate(positions):
            if other != positions[0]:
                raise _out_of_step(f"rank 0 is {positions[0]}, and rank {rank} is {other}")
        return list(values)

    def leave(self) -> None:
        """Tells the others not to wait for this rank. Unlike torchrun, `torch_xla.launch` would not end them."""
        if not process_group() and xla_runtime():
            self._store.compare_set(f"{self._prefix}/left", "", str(self.rank))

    def send_to_first(self, text: str) -> dict[int, str]:
        """Brings a text of any length from each other rank to rank 0, which gets them by rank."""
        pieces = [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]
        prefix = f"{self._prefix}/{self._round}/text"
        for number, piece in enumerate(pieces):
            self._store.set(f"{prefix}/{self.rank}/{number}", piece)
        counts, texts = self.gather("sending its variables", len(pieces)), {}
        for rank in () if self.rank else range(1, self.count):
            keys = [f"{prefix}/{rank}/{number}" for number in range(counts[rank])]
            texts[rank] = "".join(self._store.get(key).decode() for key in keys)
            for key in keys:
                self._store.delete_key(key)
        return texts


def current_ranks() -> Ranks | None:
    """Joins the other ranks for one loop. Returns None if there are none."""
    return Ranks() if rank_count() > 1 else None


class Exchange:
    """Brings a value from every rank that saves to rank 0, which waits only a little for each.

    A collective call would hang the run of anyone who saves only `if rank == 0`.
    """

    def __init__(self, folder: Path) -> None:
        self._prefix = f"nbenv/{folder}"
        self._wait = _OFFER_SECONDS

    def offer(self, step: int, value: object) -> None:
        if rank_count() > 1:
            shared_store().set(f"{self._prefix}/{step}/{own_rank()}", json.dumps(value))

    def collect(self, step: int, value: object) -> dict[str, Any]:
        """Returns, by rank, this one's value and those that the others have offered in time."""
        values = {"0": value}
        if rank_count() > 1:
            store, deadline = shared_store(), time.monotonic() + self._wait
            keys = {other: f"{self._prefix}/{step}/{other}" for other in range(1, rank_count())}
            while keys and not store.check(list(keys.values())) and time.monotonic() < deadline:
                time.sleep(_LONGEST_NAP)
            for other, key in keys.items():
                if store.check([key]):
                    values[str(other)] = json.loads(store.get(key))
                    store.delete_key(key)
            self._wait = _OFFER_SECONDS if len(values) > len(keys) else _SHORT_OFFER_SECONDS
        return values


def _out_of_step(how: str) -> NbenvError:
    return NbenvError(
        f"The ranks are out of step: {how}. Every rank must run each wrapped loop, for the same number of iterations. "
        "Leave a loop that only one rank runs unwrapped."
    )
