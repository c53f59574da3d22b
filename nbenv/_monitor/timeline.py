"""A whole run's load and memory in a bounded number of points. Thinning keeps the peaks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

POINTS = 360
# A point has a `time`, and these. With several GPUs they are of the busiest and of the fullest.
SERIES = ("gpu_percent", "gpu_memory", "cpu_percent", "ram")

Point = dict[str, float]


def point_of(row: Mapping[str, float | None], chip_keys: Sequence[str]) -> Point:
    """Makes a timeline's point from a row of readings. A missing reading is left out."""

    def highest(reading: str) -> float | None:
        return max((value for key in chip_keys if (value := row.get(f"{key}_{reading}")) is not None), default=None)

    values = highest("percent"), highest("memory_used"), row.get("cpu_percent"), row.get("ram_used")
    known: Point = {name: round(value) for name, value in zip(SERIES, values, strict=True) if value is not None}
    return {"time": round(row["time"] or 0, 2), **known}


class Timeline:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._step = 0.0  # the seconds that one point stands for

    def add(self, point: Point) -> None:
        _merge_into(self.points, point, self._step)
        while len(self.points) > POINTS:
            span = self.points[-1]["time"] - self.points[0]["time"]
            self._step = max(2 * self._step, min(span / POINTS, 1.0), 0.01)
            self.points = thinned(self.points, self._step)


def thinned(points: Sequence[Point], step: float) -> list[Point]:
    """At most one point for each `step` seconds, which has the highest of their values."""
    kept: list[Point] = []
    for point in points:
        _merge_into(kept, point, step)
    return kept


def _merge_into(points: list[Point], point: Point, step: float) -> None:
    if not points or not step or point["time"] // step > points[-1]["time"] // step:
        points.append(point)
        return
    last = points[-1]
    highest = {name: max(value, last.get(name, value)) for name, value in point.items() if name != "time"}
    points[-1] = {**last, **highest}
