"""Every recent sample, and an evenly thinned record of the whole run, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from nbenv._machine.hardware.readings import Reading

RECENT = 600
OLDER = 1440  # between 720 and 1,440 are kept: over 12 hours, about one a minute

Sample = Mapping[str, Reading]


class History:
    def __init__(self) -> None:
        self.recent: deque[Sample] = deque()
        self.peaks: dict[str, float] = {}
        self.lows: dict[str, float] = {}
        self._older: list[Sample] = []
        self._retired = 0
        self._stride = 1

    def add(self, sample: Sample) -> None:
        self.recent.append(sample)
        for column, value in sample.items():
            if value is not None:
                if value >= self.peaks.get(column, value):
                    self.peaks[column] = value
                if value <= self.lows.get(column, value):
                    self.lows[column] = value
        if len(self.recent) > RECENT:
            self._retire(self.recent.popleft())

    def samples(self) -> list[Sample]:
        return [*self._older, *self.recent]

    def _retire(self, sample: Sample) -> None:
        if self._retired % self._stride == 0:
            self._older.append(sample)
        self._retired += 1
        if len(self._older) > OLDER:
            self._older, self._stride = self._older[::2], self._stride * 2
