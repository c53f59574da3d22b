"""The small charts in the tiles. Now is at the right edge, and a missing reading leaves a gap."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice, takewhile

from nbenv._machine.hardware.readings import CHARTED, Reading

_HEIGHT, _MARGIN = 100, 3  # in whole steps
_DOT = "l0 0"  # so that a reading between two gaps shows


class Sparklines:
    """One viewer's charts. Only new readings are drawn, since drawing all of them costs more than taking them."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._newest: dict[str, Mapping[str, Reading]] = {}  # the last sample in each line

    def svg(self, recent: Sequence[Mapping[str, Reading]], column: str, top: float) -> str:
        line, newest = self._lines.get(column), self._newest.get(column)
        new = list(takewhile(lambda sample: sample is not newest, reversed(recent)))[::-1]
        if line is None or line.top != top or len(new) == len(recent):
            line, new = _Line(top), list(recent)
        for sample in new:
            line.add(sample.get(column))
        self._lines[column], self._newest[column] = line, recent[-1]
        return f'<svg viewBox="0 0 {CHARTED - 1} {_HEIGHT}" preserveAspectRatio="none"><path d="{line.path()}"/></svg>'


class _Line:
    """The path of one small chart.

    Each step is relative to the one before, so that it still holds when the chart has moved on.
    """

    def __init__(self, top: float) -> None:
        self.top = top
        self._steps: deque[str] = deque(maxlen=CHARTED)
        self._places: deque[tuple[int, bool]] = deque(maxlen=CHARTED)  # a height, and whether it was read

    def add(self, value: Reading) -> None:
        last, was_read = self._places[-1] if self._places else (0, False)
        if value is None:
            y, step = last, "m1 0"
        else:
            y = max(_MARGIN, _HEIGHT - _MARGIN - int(value / self.top * (_HEIGHT - 2 * _MARGIN)))
            step = f" 1 {y - last}" if was_read else f"m1 {y - last}{_DOT}"
        self._steps.append(step)
        self._places.append((y, value is not None))

    def path(self) -> str:
        y, was_read = self._places[0]
        start = f"M{CHARTED - len(self._steps)} {y}{_DOT if was_read else ''}"
        return start + "".join(islice(self._steps, 1, None))
