"""What users put around a wrapped loop, or inside it: `enumerate()`, tqdm, `zip()`, and the `for` statement itself."""

import dis
import gc
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any, cast

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.loop import data_loaders

# These keep a position of their own, which would start from 0 when the loop inside them resumes.
_COUNTING = (enumerate, zip, itertools.islice)
_WRAPPERS = {*_COUNTING, map, filter, GeneratorType}
_SEQUENCE_ITERATORS = ("list_iterator", "tuple_iterator", "range_iterator", "iterator")


def unwrap(iterable: Any) -> tuple[Any, int | None]:
    """Takes tqdm and `enumerate()` off an iterable. Returns it, and the number that `enumerate()` starts at."""
    first_number = None
    if type(iterable) is enumerate:
        inner, first_number = cast(Any, iterable.__reduce__()[1])
        iterable = _behind(inner)
    if is_a(iterable, "tqdm.std", "tqdm") and iterable.iterable is not None:
        iterable.leave = False
        iterable.close()  # the loop shows a bar that starts at the right position
        iterable = iterable.iterable
    if isinstance(iterable, (set, frozenset)):
        raise TypeError("A set has another order each time that Python starts. Give loop() `sorted(...)` of it.")
    if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
        advice = f", such as range({iterable})" if type(iterable) is int else ""
        raise TypeError(f"loop() needs something to iterate over{advice}, not {type(iterable).__name__}.")
    return iterable, first_number


def _behind(iterator: Any) -> Any:
    """Finds what a fresh iterator reads, if that can be told. Otherwise it returns the iterator."""
    if type(iterator).__name__ in _SEQUENCE_ITERATORS:
        _, (sequence,), *position = iterator.__reduce__()
        return iterator if any(position) else sequence
    if isinstance(iterator, GeneratorType) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
        owner = inspect.getgeneratorlocals(iterator).get("self")
        if iterator.__name__ == "__iter__" and owner is not None:  # as for tqdm, accelerate and `datasets`
            return owner
    loader = data_loaders.loader_behind(iterator)
    return iterator if loader is None else loader


def is_for_statement(frame: FrameType) -> bool:
    """Whether a frame is starting a `for` statement, with nothing between that and the loop."""
    return _instruction(frame) == "GET_ITER" and not _is_generator(frame)


def has_left_on_purpose(frame: FrameType) -> bool:
    """Whether a frame has left its loop by `break` or `return`. After an error it is still at what raised."""
    return _instruction(frame).startswith(("POP_TOP", "POP_ITER", "RETURN_"))


def is_comprehension(frame: FrameType) -> bool:
    """Whether the `for` that a frame is in collects its results in a list, a set or a dict."""
    instructions = list(dis.get_instructions(frame.f_code))
    for start in (each for each in instructions if each.offset == frame.f_lasti and each.opname == "FOR_ITER"):
        body = [each.opname for each in instructions if start.offset < each.offset < start.argval]
        steps = [name for name in body if not name.startswith(("JUMP", "EXTENDED_ARG"))]
        return bool(steps) and steps[-1] in ("LIST_APPEND", "SET_ADD", "MAP_ADD")
    return False


def is_running(frame: FrameType | None) -> bool:
    caller: FrameType | None = sys._getframe()
    while caller and caller is not frame:
        caller = caller.f_back
    return caller is not None


def callers(frame: FrameType) -> tuple[FrameType, list[FrameType]]:
    """Finds the frame that runs a loop's iterations, and those of the generators through which it gets the items."""
    generators = []
    while _is_generator(frame) and frame.f_back:
        generators.append(frame)
        frame = frame.f_back
    return frame, generators


def counter_around(iterations: object, generators: list[FrameType]) -> Iterator[Any] | None:
    """Finds the `enumerate()` that reads a loop directly. Raises if anything else around the loop keeps count."""
    candidates = [each for each in gc.get_objects() if type(each) in _WRAPPERS]
    chain = [
        iterations,
        *(each for each in candidates if isinstance(each, GeneratorType) and each.gi_frame in generators),
    ]
    counter = None
    for inner in chain:
        for outer in candidates:
            if not isinstance(outer, GeneratorType) and _reads(outer, inner):
                if type(outer) is enumerate and inner is iterations:
                    counter = outer
                elif type(outer) in _COUNTING:
                    raise _would_count_wrongly(type(outer).__name__)
                chain.append(outer)
    return counter


def _reads(wrapper: object, iterator: object) -> bool:
    parts = [part for each in gc.get_referents(wrapper) for part in (each if type(each) is tuple else [each])]
    return any(part is iterator for part in parts)


def _would_count_wrongly(name: str) -> NbenvError:
    if name == "enumerate":
        fix = "Write `enumerate(checkpoints.loop(items))` with nothing between the two. The loop shows its own progress"
    else:
        fix = f"Put it inside, as in `checkpoints.loop({name}(...))`"
    return NbenvError(f"The {name}() around this loop would start from the beginning when the loop resumes. {fix}.")


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
