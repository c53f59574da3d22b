"""Remembers the arrays that this process has trained or restored, so that none is taken for a new random draw."""

import weakref
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from nbenv._checkpoints.folder import divergence
from nbenv._checkpoints.identity import samples
from nbenv._checkpoints.identity.samples import Sample

_MOST_ARRAYS = 2000


class Trained:
    """Samples of the arrays that one run has left. It keeps none of them alive."""

    def __init__(self, values: Iterable[Any], order: int, unchanged: Collection[int | None] = ()) -> None:
        """`order` is that of the run's turn. `unchanged` has the checksums of the arrays as the run began."""
        self.order = order
        self._checksums: set[int] = set()
        self._signs: dict[str, set[int]] = {}  # by form
        self._tiny: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        for array in islice((each for value in values for each in divergence.arrays_in(value)), _MOST_ARRAYS):
            sample = samples.sample_of(array, samples.FEW) if samples.is_array(array) else None
            if sample and sample.is_uneven and sample.checksum not in unchanged:
                self._checksums.add(sample.checksum)
                if sample.signs:
                    self._signs.setdefault(samples.form_of(array), set()).add(sample.signs)
                else:
                    self._tiny[id(array)] = array

    def has_a_copy_of(self, sample: Sample) -> bool:
        return sample.checksum in self._checksums

    def knows(self, array: Any, sample: Sample) -> bool:
        """Whether an array may be one of these, also as it was at another epoch. Only a large one shows that."""
        if self.has_a_copy_of(sample) or (not self._signs and self._tiny.get(id(array)) is array):
            return True
        return any(samples.resemble(sample.signs, each) for each in self._signs.get(samples.form_of(array), ()))
