"""Adds up power and energy over the parts that report them."""

from collections.abc import Mapping
from typing import NamedTuple

_MOST_WATTS = 10_000  # of any one part; a counter that goes back, or faster than this, has been reset


class _Point(NamedTuple):
    time: float
    joules: float | None
    watts: float | None


class EnergyTotals:
    """Adds up the energy that each part has used.

    A part's own counter is used where it has one. Otherwise its power is integrated over time.
    """

    def __init__(self) -> None:
        self.joules: float | None = None
        self.counted: list[str] = []
        self._last: dict[str, _Point] = {}

    def interrupt(self) -> None:
        """Leaves out the time until the next entry, in which a counter may wrap more than once."""
        self._last.clear()

    def enter(self, now: float, joules: Mapping[str, float], watts: Mapping[str, float]) -> float | None:
        """Adds one round of readings, and returns the present power."""
        self.counted = list(dict.fromkeys((*watts, *joules)))
        powers = []
        for part in self.counted:
            last, point = self._last.get(part), _Point(now, joules.get(part), watts.get(part))
            self._last[part] = point
            used = last and _used(last, point)
            self.joules = (self.joules or 0.0) + (used or 0.0)
            from_counter = used / (now - last.time) if last and used is not None and now > last.time else None
            powers.append(from_counter if point.watts is None else point.watts)
        known = [power for power in powers if power is not None]
        return sum(known) if known and len(known) == len(powers) else None


def _used(last: _Point, now: _Point) -> float | None:
    counted = -1.0 if last.joules is None or now.joules is None else now.joules - last.joules
    if 0 <= counted <= _MOST_WATTS * max(1.0, now.time - last.time):
        return counted
    if last.watts is not None and now.watts is not None:
        return (last.watts + now.watts) / 2 * (now.time - last.time)
    return None
