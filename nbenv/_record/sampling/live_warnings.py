"""What the readings call for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from nbenv._base.words import listing, size
from nbenv._machine.hardware.readings import Limits
from nbenv._project.survey import is_nearly_full
from nbenv._record.sampling.history import Sample

_NEARLY_GONE = 0.9
_GPU_NEARLY_GONE = 0.95
_SUSTAINED_SECONDS = 15.0  # loading a model looks like starvation for a moment
_IDLE_PERCENT, _SATURATED_PERCENT = 30, 85


def hints(limits: Limits, recent: Sequence[Sample]) -> Iterator[str]:
    now = recent[-1]

    def exceeds(column: str, limit: int | None, share: float) -> bool:
        return bool(limit and (now.get(column) or 0) > share * limit)

    if exceeds("ram_used", limits.ram, _NEARLY_GONE):
        yield "RAM is nearly gone, and the kernel dies when it is. Save now, and load less at a time."
    if exceeds("shm_used", limits.shm, _NEARLY_GONE):
        yield "/dev/shm is nearly full. Use fewer DataLoader workers, or a smaller batch."
    full = [
        c.label for c in limits.chips if c.visible and exceeds(f"{c.key}_memory_used", c.memory_total, _GPU_NEARLY_GONE)
    ]
    if full:
        yield f"Memory is nearly gone on {listing(full)}. If it runs out, use a smaller batch or mixed precision."
    for code, cause in ((1, "by heat. Check its cooling"), (2, "by its hardware, often for lack of power")):
        if slowed := [c.label for c in limits.chips if c.visible and now.get(f"{c.key}_throttled") == code]:
            yield f"{listing(slowed)} {'is' if len(slowed) == 1 else 'are'} being slowed down {cause}."
    free = now.get("disk_free")
    if free is not None and limits.disk and is_nearly_full(int(free), limits.disk):
        yield f"Only {size(free)} of disk is left. The next checkpoint may not fit."
    if _is_starved(limits, recent):
        yield (
            "The GPU is mostly idle while the CPU is saturated. Is the model on `env.device`? If so, loading "
            "the data is the bottleneck."
        )


def _is_starved(limits: Limits, recent: Sequence[Sample]) -> bool:
    since = (recent[-1]["time"] or 0) - _SUSTAINED_SECONDS
    window = list(takewhile(lambda sample: (sample["time"] or 0) >= since, reversed(recent)))
    gpus = [f"{chip.key}_percent" for chip in limits.chips if chip.visible and chip.key.startswith("gpu")]
    if not gpus or len(window) == len(recent):  # it has not been watching for that long
        return False

    def mean(column: str) -> float | None:
        values = [value for sample in window if (value := sample.get(column)) is not None]
        return sum(values) / len(values) if values else None

    busiest = [mean(column) for column in gpus]
    return (mean("cpu_percent") or 0) > _SATURATED_PERCENT and all(m is not None and m < _IDLE_PERCENT for m in busiest)
