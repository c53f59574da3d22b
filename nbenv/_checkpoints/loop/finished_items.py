"""Sums up the items that a loop has done, so that a rerun can tell whether they are still the same."""

from __future__ import annotations

import zlib
from collections import UserList, deque
from collections.abc import Iterator, MappingView
from pathlib import PurePath
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.identity.contents import Contents, rows_of
from nbenv._checkpoints.identity.samples import is_array

_PLAIN = (str, bytes, int, float, type(None), PurePath)
_SAMPLED = 64  # values of an array


class FinishedItems:
    """Sums up the first items of a sequence: all that are in memory, a sample of a table's, and none of any other's."""

    def __init__(self, items: Any, contents: Contents) -> None:
        is_listed = type(items) in (list, deque, UserList) or isinstance(items, (dict, MappingView))
        self._items = tuple(items) if is_listed or is_a(items, "pandas", "Series") else items
        self._contents, self._count, self._checksum, self._before = contents, 0, 0, 0
        self._rows: dict[int, int] = {}  # the checksums of a table's sample, by place
        self._is_in_memory = type(self._items) in (tuple, str, bytes) or is_array(self._items)
        self._has_rows = is_table(items) or is_a(items, "torch.utils.data", "TensorDataset")
        self.has_content = self._is_in_memory or is_table(items) or isinstance(items, range)
        # A loop may write into an item, so one that can change is summed up before its iteration.
        self.can_change = self._is_in_memory and len(self._items) > 0 and not is_label(self._items[0])

    def anew(self) -> FinishedItems:
        other = FinishedItems(self._items, self._contents)
        other._rows = self._rows
        return other

    def go_on_from(self, count: int, checksum: int | None) -> None:
        if checksum is not None and self._is_in_memory:
            self._count, self._checksum = min(count, len(self._items)), checksum
        self.up_to(count)

    def before_each(self, items: Iterator[Any], done: int) -> Iterator[Any]:
        for count, item in enumerate(items, done + 1):
            self._before = self.up_to(count - 1)
            self.up_to(count)
            yield item

    def up_to(self, count: int) -> int:
        """Each item is read once, so `count` may go down by one at most."""
        items, count = self._items, min(count, len(self._items))
        if not count:
            return 0
        if isinstance(items, range):
            # Where it steps through batches, the last was a short one if its end fell within that step.
            end = items.start + count * items.step
            return quick_checksum([items.start, items.step, min(end, items.stop, key=lambda n: n * items.step)])
        if not self._is_in_memory:
            return quick_checksum([count, *(map(self._row, _ladder(count)) if self._has_rows else ())])
        if count < self._count:
            return self._before
        for number in range(self._count, count):
            self._checksum = self._contents.checksum(items[number], so_far=self._checksum)
        self._count = count
        return self._checksum

    def _row(self, place: int) -> int:
        if place not in self._rows:
            row = rows_of(self._items, [place]) if is_table(self._items) else self._items[place]
            self._rows[place] = self._contents.checksum(row)
        return self._rows[place]


def _ladder(count: int) -> Iterator[int]:
    """Yields places in ever longer steps. They are the same however many items follow."""
    place = 0
    while place < count:
        yield place
        place += 1 + place // 32


def is_table(items: object) -> bool:
    return is_a(items, "datasets", "Dataset")


def is_label(item: object) -> bool:
    """Whether an item is a name, a number or a short tuple of those, which would be the same at each reading."""
    parts = item[:_SAMPLED] if isinstance(item, tuple) else [item]
    return all(isinstance(part, (str, int, PurePath)) for part in parts)


def quick_checksum(item: object, so_far: int = 0) -> int:
    """Sums up plain values and arrays, and only the class of anything else. Checkpoints of release 0.3 have these."""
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
