"""What is known of the runs before this one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

DEATHS = ("out-of-memory", "crashed", "killed", "vanished")


class Ending(NamedTuple):
    """How a run ended, and the last that was heard from it."""

    how: str  # one of DEATHS, or "running", "ended", "stopped" (while idle) or "unknown"
    heard: float
    script: str | None = None  # None for a kernel
    cell: int | None = None  # the one that was running
    source: str | None = None
    ram: int | None = None
    ram_limit: int | None = None
    gpu_memory: int | None = None
    gpu_memory_limit: int | None = None
    signal: str | None = None  # of a crash, in Python's words
    stack: Sequence[str] = ()  # of a crash, the innermost call first


class LastRun(NamedTuple):
    id: str
    environment: Mapping[str, str | None]  # as `_checks.runs.environment` gave it
    death: Ending | None = None
