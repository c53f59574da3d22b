"""The public records of the run record, and how they are read from a journal. Sizes are bytes, and unknown is None."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from nbenv._base.redaction import without_exported_secrets
from nbenv._doctor.checks.run_checks import explain_ending, name_run
from nbenv._machine.facts import Ending
from nbenv._record.cell_watcher import KEPT_CELLS
from nbenv._record.journal import Line
from nbenv._record.sampling.timeline import OWN_LIMIT, SERIES, Timeline

# The status of the cell that a run was in, by the run's ending.
_UNFINISHED = {"running": "running", "unknown": "running", "ended": "interrupted", "terminated": "interrupted"}


class AtLeast(int):
    """A figure that may really have been higher. Only the views tell it from any other number."""


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One run of one cell, from `env.cells()`. The figures include the kernel's children.

    `status` is "ok", "error" or "interrupted". In an earlier run, the cell that it died in is "died", and one that is
    still going is "running". `energy` is in joules. `verdict` says why a long cell was slow, where that shows.

    >>> slow = [cell.source for cell in env.cells() if cell.seconds > 60]
    """

    number: int
    source: str
    started: datetime
    seconds: float
    status: str
    cpu_seconds: float | None = None
    ram_peak: int | None = None
    ram_change: int | None = None
    gpu_memory_peak: int | None = None
    gpu_percent: float | None = None
    energy: float | None = None
    verdict: str | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    """Something that differs from an earlier run, from `env.changes()`. None means that it was not there.

    >>> before = {change.name: change.before for change in env.changes()}
    """

    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True, kw_only=True)
class RunFields:
    """The fields of a run. `nbenv.Run` adds the views."""

    id: str
    started: datetime
    seconds: float
    ending: str
    cells: Sequence[Cell]
    explanation: str = ""
    script: str | None = None
    readings: Sequence[Mapping[str, Any]] = ()
    saves: Sequence[Mapping[str, Any]] = ()
    ram_limit: int | None = None
    gpu_memory_limit: int | None = None


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds).astimezone()


def cell_of(entry: Mapping[str, Any]) -> Cell:
    known = {field.name: entry[field.name] for field in fields(Cell) if field.name in entry}
    if entry.get("ram_peak_may_be_higher") and entry.get("ram_peak"):
        known["ram_peak"] = AtLeast(entry["ram_peak"])
    return Cell(**{**known, "source": without_exported_secrets(entry["source"]), "started": moment(entry["started"])})


def run_fields(run_id: str, lines: Sequence[Line], ending: Ending, now: float) -> dict[str, Any]:
    """Makes the fields of a Run from its journal.

    Raises KeyError, TypeError or ValueError if the journal makes no sense.
    """
    header, timeline = lines[0][1], Timeline()
    cells, saves, unfinished = [], [], None
    for kind, entry in lines:
        if kind == "reading":
            timeline.add({name: float(entry[name]) for name in ("time", *SERIES, OWN_LIMIT) if name in entry})
        elif kind == "save":
            saves.append({"step": entry["step"], "time": moment(entry["time"])})
        elif kind == "cell":
            cells.append(entry)
        if kind in ("start", "cell"):
            unfinished = entry if kind == "start" else None
    end = now if ending.how == "running" else ending.heard
    if unfinished:
        status = _UNFINISHED.get(ending.how, "died")
        if ending.how == "ended" and ending.last_act:  # giving the runtime up was its last line
            status = "error" if ending.error else "ok"
        cells.append({**unfinished, "seconds": max(0.0, end - unfinished["started"]), "status": status})
    return {
        "id": run_id,
        "started": moment(header["started"]),
        "seconds": max(0.0, end - header["started"]),
        "ending": ending.how,
        "cells": [cell_of(cell) for cell in cells[-KEPT_CELLS:]],
        "explanation": explain_ending(ending, name_run(ending)),
        "script": ending.script,
        "readings": tuple(
            {**dict.fromkeys(SERIES), **point, "time": moment(point["time"])} for point in timeline.points
        ),
        "saves": tuple(saves),
        "ram_limit": header.get("ram_limit"),
        "gpu_memory_limit": header.get("gpu_memory_limit"),
    }
