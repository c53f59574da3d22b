"""Wording shared by messages and views."""

import time
from collections import Counter
from collections.abc import Callable, Iterable

Say = Callable[[str], None]  # tells the user something, now

GIB = 1 << 30
MIB = 1 << 20


def size(count: float) -> str:
    """Writes a number of bytes, as in `15.0 GiB` or `64 MiB`."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB)):
        if count >= scale:
            return f"{count / scale:.{0 if count >= 99.95 * scale else 1}f} {unit}"
    for unit, scale in (("MiB", MIB), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.0f} {unit}"
    return f"{count:.0f} B"


def counted(names: Iterable[str]) -> list[str]:
    """Groups like names, as in `2 × Tesla T4`."""
    return [f"{count} × {name}" if count > 1 else name for name, count in Counter(names).items()]


def duration(seconds: float) -> str:
    """Writes a length of time, as in `35 ms`, `4.2 s`, `3 min 05 s` or `6 h 02 min`."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def energy(joules: float) -> str:
    hours = joules / 3600
    return f"{hours / 1000:.2f} kWh" if hours >= 1000 else f"{hours:.{2 if hours < 10 else 0}f} Wh"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def with_article(noun: str) -> str:
    """Writes `a list` or `an int`. A leading `u` is left to `a`, as in `a uint8` and `a UUID`."""
    return f"{'an' if noun.lower().startswith((*'aeio', 'ndarray', 'nvidia')) else 'a'} {noun}"


def listing(items: Iterable[str], conjunction: str = "and") -> str:
    """Joins items as a sentence does: `a, b and c`."""
    *rest, last = items
    return f"{', '.join(rest)} {conjunction} {last}" if rest else last


def first_few(items: Iterable[str], most: int = 3, rest: str = "more") -> list[str]:
    """Cuts a long list to `most` items, of which the last counts the others: `a`, `b`, `5 more`."""
    named = list(items)
    return named if len(named) <= most else [*named[: most - 1], f"{len(named) - most + 1} {rest}"]


def clock(moment: float, *, with_date: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z" if with_date else "%H:%M:%S %Z", time.localtime(moment))
