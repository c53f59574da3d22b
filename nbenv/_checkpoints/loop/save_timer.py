"""When a run is due to be saved."""

import math
import numbers
import os
import re
import time
from datetime import timedelta

from nbenv._base.system import whole_number
from nbenv._base.words import duration
from nbenv._checkpoints.messages import say

_USUAL_SECONDS = 300.0
_SHORTEST, _SHORTEST_ON_DRIVE = 10.0, 60.0
_DRIVES_BYTES_A_SECOND = 2e6  # which it uploads
_USUAL_SHARE, _MOST_OF_THE_TIME = 0.01, 0.03
_SLURM_MARGIN = 120.0  # seconds before the job's end
_UNITS = {"s|secs?|seconds?|": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600}


def read_every(every: object) -> float | None:
    """Reads `every=` as seconds."""
    seconds = None
    if isinstance(every, str):
        for words, length in _UNITS.items():
            if found := re.fullmatch(rf"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:{words})\s*", every.lower()):
                seconds = float(found[1]) * length
    elif isinstance(every, timedelta):
        seconds = every.total_seconds()
    elif isinstance(every, numbers.Real) and not isinstance(every, bool):
        seconds = float(every)
    elif every is None:
        return None
    if seconds is None or not seconds >= 0:
        error = ValueError if isinstance(every, str) or seconds is not None else TypeError
        raise error(f"every must be a number of seconds from 0 up, or like '90s', '10min' or '1h', not {every!r}.")
    return seconds


class Timer:
    """Saves as often as takes under 1% of the time, and before SLURM's limit.

    A run whose saves are slow is still saved every five minutes, unless that would hold it up for 3% of the time.
    """

    def __init__(self, shortest: float = _USUAL_SECONDS, bytes_a_second: float = math.inf) -> None:
        self._shortest, self._bytes_a_second = shortest, bytes_a_second
        self._last_save = time.monotonic()
        self._cost = self._affordable = 0.0  # how long a save holds the run up, and the interval that suits its work
        self._has_told = self._has_failed = False
        end = whole_number(os.environ.get("SLURM_JOB_END_TIME"))
        self._job_ends = self._last_save + end - time.time() if end and end > time.time() else math.inf

    @classmethod
    def for_a_loop(cls, *, is_on_drive: bool) -> "Timer":
        return cls(_SHORTEST_ON_DRIVE, _DRIVES_BYTES_A_SECOND) if is_on_drive else cls(_SHORTEST)

    def interval(self, every: float | None) -> float:
        affordable = min(_USUAL_SECONDS, max(self._affordable, self._cost / _USUAL_SHARE))
        usual = max(self._shortest, affordable, self._cost / _MOST_OF_THE_TIME)
        if every is None:
            return usual
        return min(every, usual) if self._has_failed else every

    def due_at(self, every: float | None, pause: float) -> float:
        """Returns the time from which a save is due. `pause` is how long it will be until the next chance."""
        return self._last_save + self.interval(every) - (pause if every is None else 0)

    def last_chance_at(self, pause: float) -> float:
        """Returns the time from which the job may not last until the next chance."""
        return self._job_ends - _SLURM_MARGIN - 2 * (pause + self._cost)

    def note_save(self, began: float, every: float | None, pause: float) -> None:
        """Starts the next interval. `began` is when the run stopped for the save."""
        if began >= self.last_chance_at(pause):
            self._job_ends = math.inf
        self._last_save, self._cost = began, time.monotonic() - began
        if every is None and self.interval(None) > _USUAL_SECONDS and not self._has_told:
            self._has_told = True
            say(
                f"A save holds the run up for {duration(self._cost)}, so it is saved about every "
                f"{duration(self.interval(None))}, which takes {_MOST_OF_THE_TIME:.0%} of the time. `every=` sets "
                "another interval."
            )

    def note_written(self, seconds: float, size: int) -> None:
        self._affordable, self._has_failed = max(seconds / _USUAL_SHARE, size / self._bytes_a_second), False

    def note_failure(self) -> None:
        self._affordable, self._has_failed = 0.0, True
