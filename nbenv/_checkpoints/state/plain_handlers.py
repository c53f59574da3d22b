"""Handlers for the values of Python's own library that hold no others."""

from __future__ import annotations

import datetime
import pathlib
import random
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from nbenv._checkpoints.state.array_file import Stored
from nbenv._checkpoints.state.global_rng import set_python_state
from nbenv._checkpoints.state.key_paths import Place
from nbenv._checkpoints.state.state_errors import not_data
from nbenv._checkpoints.state.walk import Handler, Restorer, Saver


class Value(Handler):
    """A type whose values never change, with a function that makes one into plain data, and one that makes it again."""

    def __init__(self, name: str, kind: type, to_data: Callable[[Any], Any], from_data: Callable[[Any], Any]) -> None:
        self.name, self._kind, self._to_data, self._from_data = name, kind, to_data, from_data

    def takes(self, value: Any) -> bool:
        return type(value) is self._kind

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        return self.tagged(self._to_data(value))

    def load(self, content: Any, stored: Stored) -> Any:
        return self._from_data(content)


class Times(Value):
    """Dates with a time. Their text says how far a zone is from UTC, but not which zone it is."""

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
            raise not_data(value.tzinfo, place.then(".tzinfo"))
        return super().save(value, place, saver)


class Bytearrays(Value):
    def can_fill(self, value: Any) -> bool:
        return True

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        if not (self.takes(live) and restorer.may_fill(place, id(live), id(saved))):
            return saved
        restorer.change_later(live.__setitem__, slice(None), saved)
        return live


VALUES = (
    Value("bytes", bytes, bytes.hex, bytes.fromhex),
    Bytearrays("bytearray", bytearray, bytearray.hex, bytearray.fromhex),
    Value("complex", complex, lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    Value("Decimal", Decimal, str, Decimal),
    Value("Fraction", Fraction, Fraction.as_integer_ratio, lambda parts: Fraction(*parts)),
    Value("range", range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    Value("path", type(pathlib.Path()), pathlib.Path.as_posix, pathlib.Path),
    Value("PurePosixPath", pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    Value("PureWindowsPath", pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    Value("date", datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    Times(
        "datetime",
        datetime.datetime,
        lambda value: [value.isoformat(), value.fold],
        lambda parts: datetime.datetime.fromisoformat(parts[0]).replace(fold=parts[1]),
    ),
    Value(
        "timedelta",
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
)


class RandomGenerators(Handler):
    name, is_generator = "Random", True

    def takes(self, value: Any) -> bool:
        return type(value) is random.Random

    def save(self, value: Any, place: Place, saver: Saver) -> Any:
        return self.tagged(value.getstate())

    def restore(self, live: Any, saved: Any, place: Place, restorer: Restorer) -> Any:
        generator = live if self.takes(live) else random.Random()
        restorer.load_later(place, set_python_state, generator, saved)
        return generator
