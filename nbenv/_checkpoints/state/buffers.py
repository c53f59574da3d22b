"""RAM that is kept from one snapshot to the next. A copy into it is several times faster than one into new memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Need(NamedTuple):
    make: Callable[[int], Any]
    nbytes: int


class Buffers:
    def __init__(self) -> None:
        self._kept: list[tuple[Need, Any]] = []

    def __reduce__(self) -> tuple[type[Buffers], tuple[()]]:
        return Buffers, ()  # their content is of no use to another process

    def new_bytes(self, needs: Sequence[Need]) -> int:
        """Returns how much `take` would allocate."""
        lacking = Counter(needs) - Counter(need for need, _ in self._kept)
        return sum(need.nbytes * count for need, count in lacking.items())

    def take(self, needs: Sequence[Need]) -> list[Any]:
        """Returns a buffer for each need. Those of the last call are used again, or else freed first."""
        reused = self._reuse(needs)
        self._kept = [
            (need, need.make(need.nbytes) if buffer is None else buffer)
            for need, buffer in zip(needs, reused, strict=True)
        ]
        return [buffer for _, buffer in self._kept]

    def release(self) -> None:
        self._kept = []

    def _reuse(self, needs: Sequence[Need]) -> list[Any]:
        free = defaultdict(list)
        for need, buffer in self._kept:
            free[need].append(buffer)
        self.release()
        return [free[need].pop() if free[need] else None for need in needs]
