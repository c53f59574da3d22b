"""The one file that holds a state's arrays, whether they are NumPy's, JAX's, MLX's or Keras's.

It is a series of records that `numpy.save` wrote. Each is a stack of arrays that have the same type and shape.
"""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nbenv._checkpoints.state.buffers import Need

NAME = "nbenv-array-0.npy"
_LARGEST_STACK = 1 << 20  # bytes. Stacking saves time for each array, but copies them


def is_from_ml_dtypes(dtype: Any) -> bool:
    """Whether it is bfloat16 or another type that NumPy's format would store as mere bytes."""
    return bool(dtype.type.__module__ == "ml_dtypes")


class ArrayWriter:
    """Gathers arrays without copying them. One on a device is fetched only by `copy_into` or `write`."""

    def __init__(self) -> None:
        self._stacks: list[Any] = []  # lists of arrays, until `copy_into` makes each one array
        self._unfilled: dict[tuple[Any, ...], int] = {}

    def __bool__(self) -> bool:
        return bool(self._stacks)

    def add(self, array: Any) -> list[Any]:
        """Returns where the array will be: its record, its row, and its type's name if the record cannot say it."""
        kind = (array.dtype, array.shape, _is_by_columns(array))
        number = self._unfilled.get(kind)
        if number is None or (len(self._stacks[number]) + 1) * array.nbytes > _LARGEST_STACK or kind[2]:
            number = self._unfilled[kind] = len(self._stacks)
            self._stacks.append([])
        self._stacks[number].append(array)
        return [number, len(self._stacks[number]) - 1, array.dtype.name if is_from_ml_dtypes(array.dtype) else None]

    def needs(self) -> list[Need]:
        return [Need(_new_buffer, len(stack) * stack[0].nbytes) for stack in self._stacks]

    def bytes_to_fetch(self) -> int:
        """Returns the size of JAX's arrays that are not in RAM in one piece. JAX keeps a copy of each that is read."""
        arrays = (array for stack in self._stacks for array in stack if hasattr(array, "sharding"))
        return sum(each.nbytes for each in arrays if [device.platform for device in each.devices()] != ["cpu"])

    def copy_into(self, buffers: Sequence[Any]) -> None:
        self._stacks = [_stacked(stack, buffer) for stack, buffer in zip(self._stacks, buffers, strict=True)]

    def write(self, folder: Path) -> Path:
        import numpy

        with (folder / NAME).open("wb") as file:
            # Given a real file, NumPy writes past Python, and then hides the system's reason for a failure.
            writer = SimpleNamespace(write=file.write)
            for stack in self._stacks:
                if isinstance(stack, list):
                    stack = _stacked(stack, None) if len(stack) > 1 else numpy.asarray(stack[0])[numpy.newaxis]
                if is_from_ml_dtypes(stack.dtype):
                    stack = stack.view(f"V{stack.itemsize}")
                numpy.lib.format.write_array(writer, stack, allow_pickle=False)
        return folder / NAME


def _new_buffer(nbytes: int) -> Any:
    import numpy

    return numpy.empty(nbytes, numpy.uint8)


def _is_by_columns(array: Any) -> bool:
    """Whether it is in Fortran's order, which is kept because the order of a sum's terms follows from it."""
    flags = getattr(array, "flags", None)
    return bool(flags and flags.fnc)


def _stacked(arrays: list[Any], buffer: Any) -> Any:
    import numpy

    first = arrays[0]
    stack = numpy.ndarray((len(arrays), *first.shape), first.dtype, buffer, order="F" if _is_by_columns(first) else "C")
    for row, array in enumerate(arrays):
        stack[row, ...] = numpy.asarray(array)
    return stack


class Stored:
    """What a checkpoint holds beside its plain data, for the handlers to load."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards: list[Any] = []  # the sharded tensors that the data names, which are read last
        self.file = ""  # the name of the one that is being read
        self._records: list[Any] | None = None

    def array(self, record: int, row: int, dtype_name: str | None) -> Any:
        """Returns the array that `ArrayWriter.add` put there."""
        if self._records is None:
            self._records = self.records_of(NAME)
        stack = self._records[record]
        array = stack[row, ...].copy() if len(stack) > 1 else stack[row, ...]
        return array.view(getattr(importlib.import_module("ml_dtypes"), dtype_name)) if dtype_name else array

    def records_of(self, name: str) -> list[Any]:
        import numpy

        records, outer, self.file = [], self.file, name
        with (self.folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while file.tell() < size:
                records.append(numpy.lib.format.read_array(file, allow_pickle=False))
        self.file = outer
        return records
