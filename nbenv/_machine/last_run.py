"""What is known of the runs before this one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

DEATHS = ("out-of-memory", "crashed", "killed", "vanished")


class Ending(NamedTuple):
    """How a run ended, and the last that was heard from it."""

    how: str  # one of DEATHS, or "running", "ended", "stopped" (while idle), "terminated" or "unknown"
    heard: float
    script: str | None = None  # None for a kernel
    cell: int | None = None  # the one that was running
    source: str | None = None
    ram: int | None = None  # in use in the machine, the container or the job, whichever has the limit
    ram_limit: int | None = None
    signal: str | None = None  # of a crash, in Python's words, or the name of the one that stopped it
    stack: Sequence[str] = ()  # of a crash, the innermost call first
    is_certain: bool = True  # False: a kill may have been a restart, or a lack of RAM shows only in the readings
    notebook: str | None = None  # its file's name
    job: str | None = None  # SLURM's
    is_out_of_time: bool = False  # it ended at its job's time limit
    step: int | None = None  # of its last checkpoint
    saved_in: str | None = None
    saved_at: float | None = None
    error: str | None = None  # the type and the message of one that is news
    failed_cell: int | None = None
    failed_at: float | None = None
    last_act: str | None = None  # "flushed" Drive, or also "released" its runtime


class LastRun(NamedTuple):
    id: str
    environment: Mapping[str, str | None]  # as `_checks.runs.environment` gave it
    death: Ending | None = None  # one that has not been told yet, which need not be the last run's
    ending: Ending | None = None  # the last run's, if it was this notebook's or script's
