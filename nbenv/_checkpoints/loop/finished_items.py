"""A checksum of the items that a loop has finished, which shows whether they are still the same when it resumes."""

from __future__ import annotations

import zlib
from collections import UserList, deque
from pathlib import PurePath
from typing import Any

from nbenv._base.modules import is_a

_PLAIN = (str, bytes, int, float, type(None), PurePath)
_SAMPLED = 64  # values of an array, or rows of a table


class FinishedItems:
    """Sums up the first items of a sequence: all that are in memory, a sample of a table's, and none of any other's."""

    def __init__(self, items: Any, saved: dict[str, Any] | None) -> None:
        self._items, self._count, self._checksum = items, 0, 0
        # A loop may write its results into its rows, so only the keys that they had at first count.
        first = items[0] if is_in_memory(items) and not is_array(items) and len(items) else None
        keys = [key for key in first if isinstance(key, str)] if isinstance(first, dict) else None
        self._keys = saved["keys"] if saved else keys

    def up_to(self, count: int) -> dict[str, Any]:
        """Returns the checksum as JSON data. Each item is read once, so `count` must not go down."""
        items, count = self._items, min(count, len(self._items))
        if isinstance(items, range):
            # Where it steps through batches, the last was a short one if its end fell within that step.
            end = items.start + count * items.step
            self._checksum = checksum([items.start, items.step, min(end, items.stop, key=lambda n: n * items.step)])
        elif is_in_memory(items):
            for number in range(self._count, count):
                self._checksum = checksum(self._row(items[number]), self._checksum)
            self._count = count
        elif type(items).__module__.startswith("datasets.") or is_a(items, "torch.utils.data", "TensorDataset"):
            rows = items.with_format(None) if hasattr(items, "with_format") else items  # a transform may be random
            self._checksum = checksum([rows[number] for number in range(0, count, count // _SAMPLED + 1)])
        return {"checksum": self._checksum if count else 0, "keys": self._keys}

    def change(self, count: int, saved: dict[str, Any]) -> str | None:
        """Says in a clause how the first items differ from those that were summed up, if they do."""
        if len(self._items) < count:
            return f"it had done {count:,} items, and there are now only {len(self._items):,}"
        if self.up_to(count) == saved:
            return None
        if isinstance(self._items, range):
            return f"the range starts or steps otherwise, or the last of its {count:,} finished steps was a short one"
        return f"the {count:,} items that it had done are no longer the first ones, in that order"

    def _row(self, item: Any) -> Any:
        return [item.get(key) for key in self._keys] if self._keys is not None and isinstance(item, dict) else item


def is_in_memory(items: object) -> bool:
    """Whether reading an item costs nothing, and runs none of the user's code."""
    return type(items) in (list, tuple, deque, UserList, str, bytes) or is_array(items)


def is_label(item: object) -> bool:
    """Whether an item is a name, a number or a short list of those, which would be the same at each reading."""
    parts = item[:_SAMPLED] if isinstance(item, (tuple, list)) else [item]
    return all(isinstance(part, (str, int, PurePath)) for part in parts)


def is_array(value: object) -> bool:
    kinds = ("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("mlx.core", "array")
    return any(is_a(value, *kind) for kind in kinds)


def checksum(item: object, so_far: int = 0) -> int:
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
