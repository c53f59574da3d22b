"""Brings back the subsets that an unseeded `random_split` has drawn, so that no held-out row has been trained on."""

import gc
import sys
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

Split = list[Any]  # subsets of one dataset, which have no row in common


def indices_of(splits: Sequence[Split]) -> list[bytes]:
    """Returns the indices of each split, of all its subsets in a row."""
    return [array("q", [index for subset in split for index in subset.indices]).tobytes() for split in splits]


def put_back(split: Split, saved: bytes) -> None:
    """Also gives the subsets that the loop does not read, such as the one for testing, the rows that they had."""
    order, start = array("q", saved).tolist(), 0
    order += sorted(set(range(len(split[0].dataset))).difference(order))
    for subset in split:
        subset.indices[:] = order[start : (start := start + len(subset.indices))]  # another subset may share the list


def may_be_drawn(subset: Any) -> bool:
    indices = subset.indices
    return (
        type(indices) is list and all(type(each) is int for each in indices[:1]) and hasattr(subset.dataset, "__len__")
    )


def splits_of(reached: Sequence[Any], variables: Mapping[str, Any]) -> list[Split]:
    """Finds the splits that some subsets belong to. In each, those that the loop reads come first."""
    if not reached:
        return []
    kind, names = sys.modules["torch"].utils.data.Subset, {id(value): name for name, value in variables.items()}
    others = [each for each in gc.get_referrers(kind) if type(each) is kind and may_be_drawn(each)]
    others.sort(key=lambda each: (id(each) not in names, names.get(id(each), ""), len(each)))
    splits: list[tuple[list[Any], set[int]]] = []
    lists: set[int] = set()
    for number, subset in enumerate((*reached, *others)):
        if id(subset.indices) in lists:
            continue
        lists.add(id(subset.indices))
        alike = ((split, rows) for split, rows in splits if len(split[0].dataset) == len(subset.dataset))
        if found := next(((split, rows) for split, rows in alike if rows.isdisjoint(subset.indices)), None):
            found[0].append(subset)
            found[1].update(subset.indices)
        elif number < len(reached):
            splits.append(([subset], set(subset.indices)))
    return [split for split, _ in splits]
