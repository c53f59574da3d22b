"""Tells whether a run's weights have turned into NaN or infinity."""

import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from nbenv._base.modules import is_a
from nbenv._base.words import MIB
from nbenv._checkpoints.state.pandas_handlers import is_table
from nbenv._checkpoints.state.walk import PLAIN
from nbenv._checkpoints.variables import arrays, kinds, watches
from nbenv._checkpoints.variables.kinds import Kind

_MOST_ITEMS, _MOST_VALUES = 200, 20_000  # of one container, and of one variable


def check(variables: Mapping[str, Any], finite_before: set[str]) -> tuple[str | None, set[str]]:
    """Returns the first variable that has diverged, and those whose arrays are finite.

    One such number in one of torch's weights is enough. Any other array may hold NaN on purpose, so its variable
    counts only if most of its numbers are so, and were not before.
    """
    diverged, finite = None, set()
    for name, value in variables.items():
        shares = [
            (kinds.is_parameter(each), share) for each in arrays_in(value) if (share := _share_of(each)) is not None
        ]
        is_mostly_so = sum(share for _, share in shares) > len(shares) / 2
        if any(is_weight and share for is_weight, share in shares) or (is_mostly_so and name in finite_before):
            diverged = diverged or name
        if shares and (not is_mostly_so or name in finite_before):
            finite.add(name)
    return diverged, finite


def holds_arrays(value: object) -> bool:
    """Whether a value is or holds an array, other than a single number."""
    return any(getattr(array, "ndim", 0) or kinds.is_parameter(array) for array in arrays_in(value))


def arrays_in(value: Any) -> Iterator[Any]:
    waiting, seen = [value], {id(value)}
    for each in islice(waiting, _MOST_VALUES):
        kind = kinds.kind_of(each)
        if kind is Kind.ARRAY or is_a(each, "jax", "Array"):
            yield each
            continue
        content = kinds.content_of(each, kind) or ()
        parts = [*kinds.attributes_of(each, kind).values()] if kind is Kind.HOLDER and not kinds.is_loader(each) else []
        parts += islice(content.values() if isinstance(content, dict) else content, _MOST_ITEMS)
        if kind is Kind.WRAPPER:
            parts = [*kinds.links_of(each, kind).values()]
        elif kind is Kind.HANDLED and not kinds.is_sharded(each):
            parts = watches.weights_of(each)
        for part in parts:
            if type(part) not in PLAIN and id(part) not in seen:
                seen.add(id(part))
                waiting.append(part)


def _share_of(array: Any) -> float | None:
    """Returns the share of an array's numbers that are not finite. A large one in RAM is judged by a sample."""
    if not any(word in str(getattr(array, "dtype", "")) for word in ("float", "bf16")) or not arrays.size_of(array):
        return None
    if kinds.is_tensor(array):
        if array.device.type in ("xla", "meta") or array.element_size() < 2 or hasattr(array, "to_local"):
            return None
        values = array.detach()
        if values.device.type == "cpu" and values.nbytes > MIB and values.is_contiguous():
            values = values.view(-1)[:: values.numel() // 1021]
        is_judged = kinds.is_parameter(array) or values.ndim
        return (0.0 if values.sum().isfinite() else 1 - float(values.isfinite().float().mean())) if is_judged else None
    if not array.ndim or is_table(array) or (is_a(array, "jax", "Array") and array.is_deleted()):
        return None
    is_mlxs = is_a(array, "mlx.core", "array")
    values = arrays.sample_of(arrays.as_numpy(array.astype(sys.modules["mlx.core"].float32) if is_mlxs else array))
    return 1 - float(sys.modules["numpy"].isfinite(values).mean())
