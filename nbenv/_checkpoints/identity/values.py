"""Makes the trait of one value that is not taken apart any further: a number, a text, an array or data."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.identity import samples
from nbenv._checkpoints.identity.contents import MUCH, Contents, is_an_address
from nbenv._checkpoints.identity.findings import Way
from nbenv._checkpoints.identity.seeds import LARGEST_TYPED, Seeds
from nbenv._checkpoints.identity.texts import Texts
from nbenv._checkpoints.identity.trained import Trained
from nbenv._checkpoints.identity.traits import Live, Trait, digest_of
from nbenv._checkpoints.state.machine_parts import is_a_switch
from nbenv._checkpoints.state.pandas_handlers import is_table
from nbenv._checkpoints.state.walk import PLAIN
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.kinds import Kind

_LARGEST_SHOWN = 1e10  # a longer number may be an account's
_START_OF_A_FILE = 1 << 16  # bytes


class Values:
    def __init__(self, texts: Texts, seeds: Seeds, trained: Sequence[Trained]) -> None:
        self._texts, self._seeds, self._trained, self.contents = texts, seeds, trained, Contents(texts)

    def setting(self, value: Any, name: str, *, library: str = "") -> Trait | None:
        """Returns None for a clock or a switch of the machine. A text is shown only if it is an option of torch's."""
        value = value.item() if is_a(value, "numpy", "generic") and value.dtype.kind in "biufU" else value
        if is_a_switch(name, value) or is_an_address(value) or self._texts.is_a_clock(value):
            return None
        if is_a(value, "torch", "dtype"):
            return Trait("setting", [re.sub(r"b?float(16|32)", "float", str(value))])
        if type(value) is str or isinstance(value, PurePath):
            text = str(value)
            shown = text if library.startswith("torch") and re.fullmatch(r"[a-z_]{1,20}", text) else None
            return Trait("setting", [digest_of(self._texts.steady(text, name)), digest_of(text)], shown)
        if type(value) in PLAIN:
            is_a_word = value is None or (type(value) is float and not math.isfinite(value))  # JSON has no infinity
            shown = str(value) if is_a_word else value if abs(value) < _LARGEST_SHOWN else None
            return Trait("setting", [digest_of(repr(value))], shown)
        return Trait("setting", [str(self.contents.checksum(value))])

    def short_list(self, items: list[Any], way: Way) -> Trait:
        parts = [self.setting(each, way.last) for each in items]
        shown = str(tuple(items)) if way.library.startswith("torch") and str not in map(type, items) else None
        return Trait("setting", [digest_of(str([each and each.sums[0] for each in parts]))], shown)

    def other(self, value: Any, kind: Kind, name: str) -> Trait | None:
        if kind is Kind.GENERATOR:
            return _seed_of(value)
        if kind is Kind.FILE:
            return self._file(value)
        is_long = hasattr(value, "__len__") and not isinstance(value, str)
        return (
            self.setting(value, name)
            if kind is Kind.VALUE and not is_long and not is_a(value, "PIL.Image", "Image")
            else self.data(value)
        )

    def subset(self, subset: Any) -> Trait:
        trait = self.data(subset.indices)
        trait.length, trait.live = len(subset.indices), Live(subset=subset)
        return trait

    def array(self, array: Any, most: int, *, is_weights: bool, values: Any = None) -> Trait:
        """`values` are those of a weight that is offloaded."""
        sample = samples.sample_of(array if values is None else values, most)
        if sample is None and getattr(array.dtype, "hasobject", False):
            return self.data(array)
        if sample and most == samples.WHOLE:
            sample = sample._replace(of_all=samples.checksum_of_all(array))
        form = ("frozen " if kinds.is_parameter(array) and not array.requires_grad else "") + samples.form_of(array)
        trait = Trait("weights" if is_weights else "array", [form], form, sample=sample)
        is_a_buffer = is_weights and kinds.is_tensor(array) and not kinds.is_parameter(array)
        trait.live = Live(array=id(array), is_a_buffer=is_a_buffer)
        few = samples.sample_of(array, samples.FEW) if sample and sample.size > samples.FEW else sample
        if few and few.is_uneven:
            known_by = tuple(each for each in self._trained if each.knows(array, few))
            trait.live = trait.live._replace(checksum=few.checksum, known_by=known_by)
            trait.is_trained = any(each.has_a_copy_of(few) for each in known_by)
            trait.may_be_drawn = not known_by and (is_weights or self._seeds.may_be_unseeded(array))
        return trait

    def data(self, value: Any) -> Trait:
        return Trait("data", [str(self.contents.checksum(value, MUCH))])

    def growing(self, value: Any) -> Trait:
        """Describes data that may get more items at its end, of which an earlier run has had the first part."""

        def whole(part: Any) -> Trait:
            return self.array(part, samples.WHOLE, is_weights=False) if samples.is_array(part) else self.data(part)

        def first_part(length: int) -> Trait:
            if is_a(value, "datasets", "Dataset"):
                return self.data(value.select(range(length)))
            return whole(value.iloc[:length] if is_table(value) else value[:length])

        trait = whole(value)
        trait.length, trait.live = len(value), trait.live._replace(first_part=first_part)
        return trait

    def _file(self, file: Any) -> Trait | None:
        """Describes a file that gives a loop its lines, by how it begins."""
        if (
            not isinstance(name := getattr(file, "name", None), str)
            or not os.path.isfile(name)
            or file.closed
            or file.writable()
        ):
            return None
        with open(name, "rb") as reader:
            return self.growing(reader.read(_START_OF_A_FILE))


def can_grow(value: object) -> bool:
    is_long = samples.is_array(value) and bool(value.shape)  # type: ignore[attr-defined]
    return is_long or type(value) in (list, str, range) or is_table(value) or is_a(value, "datasets", "Dataset")


def _seed_of(generator: Any) -> Trait | None:
    """Describes a generator by the seed that it was given, if that can be told."""
    if is_a(generator, "torch", "Generator"):
        seed = generator.initial_seed()
    else:
        bits = getattr(generator, "_bit_generator", generator)
        if is_a(generator, "numpy.random", "RandomState") and bits._seed_seq is None:
            return Trait("data", [digest_of(repr(generator.get_state()[1].tolist()))])
        seed = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    return Trait("seed", [str(seed)], seed) if type(seed) is int and seed < LARGEST_TYPED else None
