"""Who may read a loop: a `for` statement, directly or through `enumerate()`, tqdm and the user's own generators.

Anything else may take an item before the work on the last one is done, or keep a count that a resume cannot set.
"""

import ctypes
import gc
import inspect
import sys
from collections.abc import Iterable
from itertools import islice
from types import CellType, FrameType, GeneratorType
from typing import Any, NamedTuple, cast

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.variables.bytecode import For, flow_of
from nbenv._checkpoints.variables.frames import Locals, callers, is_users, package_of

_SEQUENCE_ITERATORS = ("list_iterator", "tuple_iterator", "range_iterator", "iterator")
_MOST_READERS = 6  # frames, by which a place in the code is known
_MEND = "Write `for item in env.loop(items):`. `enumerate()` and tqdm may go around it, and anything else inside it"
_IN_PARTS = (
    "Give the pool a part of the items in each iteration, as in `for start in env.loop(range(0, len(items), 100)):` "
    "and `results += pool.map(work, items[start : start + 100])`"
)


class Unwrapped(NamedTuple):
    """An iterable without the `enumerate()` and the tqdm that it was given in."""

    iterable: Any
    first_number: int | None  # of `enumerate()`
    bar: Any  # tqdm's


class Reading:
    """How one run through a loop is read."""

    def __init__(self, given: Unwrapped) -> None:
        self.given = given
        self.statements: list[For] = []  # the first reads the loop, and each further one reads a generator
        self.counted: list[FrameType] = []  # those of the generators that an `enumerate()` reads
        self.bar_frames: list[FrameType] = []
        self.is_collected = False  # a generator of the user's hands the items to something else than a `for`
        self.is_counted = given.first_number is not None

        self.bars: list[Any] = [] if given.bar is None else [given.bar]  # the user's own, around the loop or in it

        self.bar_ids: set[int] = set()
        self.has_bar = given.bar is not None and not given.bar.disable

    def skip(self, count: int) -> None:
        """Has each `enumerate()` and each bar count the iterations that a resume leaves out."""
        for frame in self.counted if count else ():
            for counter in _counters_around(frame):
                _add_to_count(counter, count)
        for frame in self.bar_frames:
            own = Locals("tqdm", frame, ("n",))
            if "n" in (values := own.read()):
                own.write({"n": values["n"] + count, "last_print_n": values["n"] + count})
        for bar in {id(bar): bar for bar in self.bars}.values():
            set_count(bar, bar.n + count)

    def let_go_of_bars(self) -> None:
        """A bar may hold the loop's generator, which would then outlive a `break`."""
        self.counted.clear()
        self.bar_ids = set(map(id, self.bars))
        self.bars.clear()

    def release(self) -> None:
        self.bar_frames.clear()
        if self.given.bar is not None:
            self.given.bar.close()


def set_count(bar: Any, count: float) -> None:
    if not bar.disable:
        bar.initial = bar.last_print_n = bar.n = count
        bar.refresh()


def unwrap(iterable: Any) -> Unwrapped:
    """Takes tqdm and `enumerate()` off an iterable, since what is inside them can be brought to a position."""
    first_number, bar = None, None
    while True:
        if type(iterable) is enumerate and first_number is None:
            inner, first_number = cast(Any, iterable.__reduce__()[1])
            iterable = _behind(inner)
        elif is_a(iterable, "tqdm.std", "tqdm") and iterable.iterable is not None and bar is None:
            bar, iterable = iterable, iterable.iterable
        else:
            break
    if isinstance(iterable, (set, frozenset)):
        raise TypeError("A set has another order each time that Python starts. Give loop() `sorted(...)` of it.")
    name = iterable.__name__ if type(iterable) is GeneratorType else type(iterable).__name__
    if name in ("as_completed", "IMapUnorderedIterator"):
        raise NbenvError(f"These results come in another order each time. {_IN_PARTS}.")
    if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
        advice = f", such as range({iterable})" if type(iterable) is int else ""
        raise TypeError(f"loop() needs something to iterate over{advice}, not {type(iterable).__name__}.")
    return Unwrapped(iterable, first_number, bar)


def _behind(iterator: Any) -> Any:
    """Finds what a fresh iterator reads, if that can be told. Otherwise it returns the iterator."""
    if type(iterator).__name__ in _SEQUENCE_ITERATORS:
        _, (sequence,), *position = iterator.__reduce__()
        return iterator if any(position) else sequence
    if isinstance(iterator, GeneratorType) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
        owner = inspect.getgeneratorlocals(iterator).get("self")
        if iterator.__name__ == "__iter__" and owner is not None:  # as for tqdm, accelerate and `datasets`
            return owner
    return iterator


def starts_a_for(frame: FrameType) -> bool:
    """Whether a frame is asking for an iterator that goes straight to a `for` statement."""
    flow = flow_of(frame.f_code)
    number = flow.number_at(frame.f_lasti)
    return [each.name for each in flow.instructions[number : number + 2]] == ["GET_ITER", "FOR_ITER"]


def find_readers(given: Unwrapped, own: FrameType, known: dict[object, bool], *, is_direct: bool) -> Reading:
    """Follows the frames from a loop's own generator to the `for` that does the work. Raises NbenvError for others.

    `is_direct` says that the generator went straight to a `for`, so that nothing written in C lies between.
    `known` has the readers that have been found to be all right, each with whether it counts.
    """
    reading, read = Reading(given), own
    site = tuple((frame.f_code, frame.f_lasti) for frame in islice(callers(own), _MOST_READERS))
    while frame := read.f_back:
        statement = For(frame)
        is_tqdms = package_of(frame.f_globals) == "tqdm" and frame.f_code.co_name == "__iter__"
        if statement.is_one and statement.is_comprehension:
            raise _no_comprehension(statement)
        if not is_tqdms and not (statement.is_one and (is_users(frame.f_globals) or not statement.yields)):
            break
        if (key := (site, read.f_code)) not in known:
            known[key] = not is_direct and bool(_counters_around(read))
        if known[key] and reading.statements:
            raise NbenvError(f"An enumerate() around a generator with a loop would start at 0 after a resume. {_MEND}.")
        reading.counted += [read] if known[key] else []
        reading.is_counted |= known[key]
        if is_tqdms:
            reading.bar_frames.append(frame)
            reading.bars.append(Locals("tqdm", frame).read()["self"])
            reading.has_bar |= not reading.bars[-1].disable
        else:
            reading.statements.append(statement)
            if not statement.yields:
                return reading
        read, is_direct = frame, False
    if reading.statements:
        reading.is_collected = True
        return reading
    reader = "Something else than a `for` statement" if not frame or is_users(frame.f_globals) else _name_of(frame)
    raise NbenvError(f"{reader} reads this loop, so it would count items as done before their work is. {_MEND}.")


def require_a_reader_that_may_ask_the_length(frame: FrameType) -> None:
    """Refuses a pool before it hands the loop to a thread, where an error would leave it waiting for ever."""
    if package_of(frame.f_globals) in ("multiprocessing", "multiprocess", "concurrent"):
        raise NbenvError(f"{_name_of(frame)} would read this loop ahead of the work. {_IN_PARTS}.")


def _counters_around(frame: FrameType) -> list[Any]:
    """Lists the `enumerate()`s that read the generator of a frame. Raises NbenvError if anything else does.

    Readers that are written in C have no frames, so only the collector knows of them.
    """
    inner: list[Any] = [
        each for each in gc.get_referrers(frame) if type(each) is GeneratorType and each.gi_frame is frame
    ]
    counters: list[Any] = []
    while inner:
        # From Python 3.13, the tuple of the call's own arguments is among them. It is the one that ends in `counters`.
        holders = [each for each in gc.get_referrers(*inner, counters) if each is not inner and each is not counters]
        holders = [each for each in holders if not (type(each) is tuple and each[-1] is counters)]
        inner = [each for each in holders if type(each) is enumerate]
        counters += inner
        for holder in holders:
            is_variable = isinstance(holder, (dict, CellType, FrameType, GeneratorType, enumerate))
            if not is_variable and not is_a(holder, "tqdm.std", "tqdm"):
                reader = "zip() or map()" if type(holder) is tuple else f"{type(holder).__name__}()"
                raise NbenvError(
                    f"The {reader} around this loop would not come back to its position after a resume. Put it "
                    "inside, as in `for pair in env.loop(zip(texts, labels)):`."
                )
        del holders
    return counters


def _add_to_count(counter: Any, count: int) -> None:
    """Sets an `enumerate()` forward. Python has no call for that, but its count is the first field of the object."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value != counter.__reduce__()[1][1] or field.value >= sys.maxsize - count:
        raise NbenvError("This Python cannot set an enumerate() forward. Put it inside: `env.loop(enumerate(items))`.")
    field.value += count


def _name_of(frame: FrameType) -> str:
    return f"{package_of(frame.f_globals)}'s {frame.f_code.co_name}()"


def _no_comprehension(statement: For) -> NbenvError:
    names = ", ".join(statement.targets) or "item"
    return NbenvError(
        "What a comprehension has built so far is in no variable, so it cannot be saved. Write a `for` statement:\n"
        f"    results = []\n    for {names} in env.loop(...):\n        results.append(...)"
    )
