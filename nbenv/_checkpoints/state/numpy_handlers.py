"""Handlers for NumPy's arrays, scalars and generators."""

import sys
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state.array_file import Stored, is_from_ml_dtypes
from nbenv._checkpoints.state.global_rng import without_arrays
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.state.walk import Handler, Restorer, Saver

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _require_storable(dtype: Any, path: KeyPath) -> None:
    if dtype.isbuiltin == 1 and not dtype.hasobject:
        return
    if dtype.hasobject:
        raise TypeError(
            f"{path} has the dtype {dtype}, whose items are Python's objects. Use a list, or an array of numbers."
        )
    if dtype.metadata or not (is_from_ml_dtypes(dtype) or _survives_the_format(dtype)):
        raise TypeError(f"{path} has the dtype {dtype}, which NumPy's files cannot hold. Use an array for each field.")


def _survives_the_format(dtype: Any) -> bool:
    import numpy

    try:
        return bool(numpy.lib.format.descr_to_dtype(numpy.lib.format.dtype_to_descr(dtype)) == dtype)
    except (TypeError, ValueError):
        return False


def _is_slice(array: Any) -> bool:
    return bool(array.nbytes < getattr(array.base, "nbytes", 0))


class Arrays(Handler):
    name = "ndarray"

    def takes(self, value: Any) -> bool:
        return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray

    def can_fill(self, value: Any) -> bool:
        return bool(value.flags.writeable)

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        _require_storable(value.dtype, path)
        if not path.in_object and _is_slice(value):
            saver.note_slice(value, path)
        return self.tagged(saver.arrays.add(value))

    def load(self, content: Any, stored: Stored) -> Any:
        return stored.array(*content)

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        fits = self.takes(live) and self.can_fill(live) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        fits = fits and (not _is_slice(live) or restorer.may_fill_slice(live))
        if not (fits and restorer.may_fill(path, id(live), id(saved))):
            return saved
        restorer.change_later(live.__setitem__, ..., saved)
        return live


class ArraysInOwnFiles(Handler):
    """Reads the arrays that nbenv 0.2 wrote, each in a file of its own."""

    name = "array"

    def load(self, content: Any, stored: Stored) -> Any:
        [array] = stored.records_of(f"nbenv-array-{int(content)}.npy")
        return array


class Scalars(Handler):
    """NumPy's scalars. One that Python has a type for is stored as that, and any other as an array."""

    name = "scalar"

    def takes(self, value: Any) -> bool:
        numpy = sys.modules.get("numpy")
        return bool(numpy and isinstance(value, numpy.generic) and type(value) is value.dtype.type)

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        if value.dtype.char in "?bBhHiIlLqQefd" and not is_from_ml_dtypes(value.dtype):
            return self.tagged([value.dtype.str, value.item()])
        return self.tagged([None, saver.save(sys.modules["numpy"].array(value), path)])

    def load(self, content: Any, stored: Stored) -> Any:
        import numpy

        dtype, value = content
        return value[()] if dtype is None else numpy.dtype(dtype).type(value)


class Dtypes(Handler):
    name = "dtype"

    def takes(self, value: Any) -> bool:
        return is_a(value, "numpy", "dtype")

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return self.tagged(saver.save(sys.modules["numpy"].empty(0, value), path))

    def load(self, content: Any, stored: Stored) -> Any:
        return content.dtype


class Generators(Handler):
    """A Generator, a RandomState or a bit generator, with the seeds that its `spawn()` will hand out."""

    name, is_generator = "numpy generator", True

    def takes(self, value: Any) -> bool:
        random = sys.modules.get("numpy.random")
        if not (random and isinstance(value, (random.Generator, random.RandomState, random.BitGenerator))):
            return False
        return all(type(each) is getattr(random, type(each).__name__, None) for each in (value, _bits_of(value)))

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        kind, bits = type(value).__name__, _bits_of(value)
        state = value.get_state(legacy=False) if kind == "RandomState" else bits.state
        seeds = getattr(getattr(bits, "seed_seq", None), "state", None)
        return self.tagged(without_arrays([kind, state, seeds]))

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        import numpy.random

        kind, state, seeds = saved
        algorithm = state["bit_generator"]
        if algorithm not in _BIT_GENERATORS or kind not in ("Generator", "RandomState", algorithm):
            raise Misfit(f"its {path.short} is a {kind} that draws with {algorithm}, which is not known")
        if not self.takes(live):
            bits = getattr(numpy.random, algorithm)()
            live = bits if kind == algorithm else getattr(numpy.random, kind)(bits)
        elif (type(live).__name__, type(_bits_of(live)).__name__) != (kind, algorithm):
            raise Misfit(f"its {path.short} is a {kind} that draws with {algorithm}")
        restorer.load_later(path, _set_state, live, state, seeds)
        return live


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", generator)


def _set_state(generator: Any, state: dict[str, Any], seeds: dict[str, Any] | None) -> None:
    bits = _bits_of(generator)
    if seeds and hasattr(getattr(bits, "seed_seq", None), "state"):
        bits.seed_seq.__init__(**seeds)  # its attributes cannot be assigned
    if hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        bits.state = state
