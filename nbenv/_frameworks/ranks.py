"""Lets the ranks of a torch.distributed run agree, through its key-value store, which needs no device."""

from __future__ import annotations

import json
import os
import time
from typing import Any

from nbenv._core.records import NbenvError
from nbenv._frameworks import generators

_WAIT_SECONDS = 1800.0  # as long as torch's own collective calls wait
_LONGEST_NAP = 0.005


class Ranks:
    """The ranks of one outermost loop. Each must make the same calls, in the same order."""

    def __init__(self, group: Any) -> None:
        self.rank, self.count = int(group.get_rank()), int(group.get_world_size())
        self._store = generators.shared_store()
        prefix = f"nbenv/loop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"  # the store outlives a restart
        self._prefix = f"{prefix}/{self._store.add(f'{prefix}/count/{self.rank}', 1)}"
        self._round = 0

    def gather(self, place: str, value: object = None) -> list[Any]:
        """Waits for every rank, and returns what each gave. `place` says where this rank is, which must be alike."""
        self._round += 1
        keys = [f"{self._prefix}/{self._round}/{rank}" for rank in range(self.count)]
        self._store.set(keys[self.rank], json.dumps([place, value]))
        nap, deadline = 0.00005, time.monotonic() + _WAIT_SECONDS
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                raise _out_of_step(f"rank {self.rank} has waited {_WAIT_SECONDS / 60:.0f} minutes {place}")
            time.sleep(nap := min(nap * 1.2, _LONGEST_NAP))
        places, values = zip(*(json.loads(self._store.get(key)) for key in keys), strict=True)
        self._store.delete_key(f"{self._prefix}/{self._round - 1}/{self.rank}")  # all have read that one by now
        for rank, other in enumerate(places):
            if other != places[0]:
                raise _out_of_step(f"rank 0 is {places[0]}, and rank {rank} is {other}")
        return list(values)


def current_ranks() -> Ranks | None:
    """Returns None unless a process group has several ranks."""
    group = generators.process_group()
    return Ranks(group) if group and group.get_world_size() > 1 else None


def _out_of_step(how: str) -> NbenvError:
    return NbenvError(
        f"The ranks are out of step: {how}. Every rank must run each wrapped loop, for the same number of passes. "
        "Leave a loop that only one rank runs unwrapped."
    )
