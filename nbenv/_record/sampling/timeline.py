"""A whole run's load and memory in a bounded number of points. Thinning keeps the peaks."""

from collections.abc import Mapping, Sequence

from nbenv._machine.hardware.sensor import Chip

POINTS = 360
# A point has a `time`, and these. With several GPUs they are of the busiest and of the fullest.
SERIES = ("gpu_percent", "gpu_memory", "cpu_percent", "ram")
OWN_LIMIT = "gpu_memory_limit"  # the size of the fullest GPU, in a point of a machine whose GPUs differ in size

Point = dict[str, float]


def point_of(row: Mapping[str, float | None], chips: Sequence[Chip]) -> Point:
    """Makes a timeline's point from a row of readings. A missing reading is left out."""
    loads = [load for chip in chips if (load := row.get(f"{chip.key}_percent")) is not None]
    values = {
        "gpu_percent": max(loads, default=None),
        "cpu_percent": row.get("cpu_percent"),
        "ram": row.get("ram_used"),
    }
    known: Point = {name: round(value) for name, value in values.items() if value is not None}
    are_unlike = len({chip.memory_total for chip in chips}) > 1 and all(chip.memory_total for chip in chips)
    memories: list[Point] = [
        {"gpu_memory": round(used)} | ({OWN_LIMIT: chip.memory_total or 0} if are_unlike else {})
        for chip in chips
        if (used := row.get(f"{chip.key}_memory_used")) is not None
    ]
    return {"time": round(row["time"] or 0, 2), **known, **max(memories, key=fullness, default={})}


def fullness(point: Point) -> float:
    """Gives a figure by which points compare in how full their GPU is."""
    return point.get("gpu_memory", -1) / (point.get(OWN_LIMIT) or 1)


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
    fuller = max(last, point, key=fullness)
    points[-1] = {**last, **highest, **{name: fuller[name] for name in ("gpu_memory", OWN_LIMIT) if name in fuller}}
