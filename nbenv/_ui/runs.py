"""What `env.cells()`, `env.runs()` and `env.changes()` return."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from nbenv._base import escape
from nbenv._base.errors import NbenvError
from nbenv._base.output import frame, message_html
from nbenv._base.words import duration
from nbenv._doctor.checks.run_checks import environment
from nbenv._machine.facts import Ending, Facts
from nbenv._project.drive import watchdog
from nbenv._record import changes, endings, journal
from nbenv._record.cells_and_runs import Cell, Change, RunFields, cell_of, run_fields
from nbenv._record.run_record import journal_folders
from nbenv._record.run_writer import host_image
from nbenv._session import Project, Session
from nbenv._ui import tables, timeline_chart

T = TypeVar("T")


class Cells(tables.Table[Cell]):
    layout = tables.CELLS


class Changes(tables.Table[Change]):
    layout = tables.CHANGES


class Run(RunFields):
    """One kernel's or one script's time in a project, from `env.runs()`. In a notebook it shows its timeline.

    `ending` is "running", "ended", "stopped" (while no cell ran), "out-of-memory", "crashed", "killed", "vanished",
    "terminated" (as by a restart of a stuck kernel) or "unknown" (it is on another machine). `explanation` says so in
    words, with the notebook, the job and any error. `readings` has rows of load and memory over time, and `saves` the
    checkpoints' steps and times.

    >>> env.runs()[-1].ending
    'running'
    """

    def __repr__(self) -> str:
        heading = escape.printable(f"{self._title()}. {self.explanation}")
        return f"{heading}\n\n{Cells(self.cells)}" if self.cells else heading

    def _repr_html_(self) -> str:
        heading = f"<div><b>{escape.html(self._title())}</b></div><div>{message_html(self.explanation)}</div>"
        if not self.cells:
            return frame(heading)
        start = self.started.timestamp()
        points = [{name: value for name, value in row.items() if value is not None} for row in self.readings]
        chart = timeline_chart.Chart(
            start=start,
            end=start + self.seconds,
            points=[{**point, "time": point["time"].timestamp()} for point in points],
            cells=self.cells,
            saves=[{**save, "time": save["time"].timestamp()} for save in self.saves],
            ram_limit=self.ram_limit,
            gpu_memory_limit=self.gpu_memory_limit,
        )
        return frame(heading + timeline_chart.chart_html(chart, as_image=True))

    def _title(self) -> str:
        return f"{self.script or 'Run'} of {self.started:%Y-%m-%d %H:%M}, {duration(self.seconds)}"


class Runs(tables.Table[Run]):
    def __init__(self, runs: Iterable[Run] = (), endings: Mapping[str, Ending] | None = None) -> None:
        super().__init__(runs)
        self._endings = endings or {}

    def __getitem__(self, index: Any) -> Any:
        return Runs(self.data[index], self._endings) if isinstance(index, slice) else self.data[index]

    def _layout(self) -> tables.Layout:
        return tables.runs_layout(self._endings)


def list_cells(session: Session) -> Cells:
    return Cells(map(cell_of, list(session.record.cell_watcher.cells)))


def list_runs(session: Session, project: Project) -> Runs:
    run, vanish = session.record.run, session.platform.lost_when is not None
    own_ids = [each.id for each in (project.last_run, run) if each]
    return _read_journals(project, partial(read_runs, machines_vanish=vanish, own_ids=own_ids))


def list_changes(session: Session, project: Project, since: object) -> Changes:
    facts, last = session.refresh(with_folders=False), project.last_run
    return _read_journals(project, partial(_read_changes, since=since, facts=facts, last_id=last and last.id))


def _read_journals(project: Project, read: Callable[[list[Path]], T]) -> T:
    storage, attached = project.storage, project.attached_journals
    try:
        return watchdog.run(lambda: read([*attached, *journal_folders(storage)]), storage.drive)
    except OSError as error:
        raise NbenvError(f"The run record cannot be read. {watchdog.failure_of(error)}") from error


def read_runs(folders: Sequence[Path], *, machines_vanish: bool, own_ids: Sequence[str] = ()) -> Runs:
    """Reads the runs in these folders, oldest first, but with `own_ids` at the end. It writes nothing."""
    runs, by_id = [], {}
    for run_id, path in journal.find_runs(folders).items():
        with suppress(KeyError, TypeError, ValueError, OverflowError, OSError):  # a journal that makes no sense
            if lines := journal.read(path):
                ending = by_id[run_id] = endings.ending_of(lines, machines_vanish=machines_vanish)
                fields: dict[str, Any] = run_fields(run_id, lines, ending, time.time())
                runs.append(Run(**{**fields, "cells": Cells(fields["cells"])}))
    return Runs(sorted(runs, key=lambda run: own_ids.index(run.id) if run.id in own_ids else -1), by_id)


def _read_changes(folders: Sequence[Path], since: object, facts: Facts, *, last_id: str | None) -> Changes:
    runs = journal.find_runs(folders)
    if not isinstance(since, (Run, str, type(None))):
        raise TypeError(f"since must be one of env.runs(), or its id, not {type(since).__name__}.")
    run_id = since.id if isinstance(since, Run) else last_id if since is None else since
    lines = journal.read(runs[run_id]) if run_id in runs else []
    if not lines:
        if since is None:
            return Changes()
        raise ValueError(f"This project has no run {run_id!r}. `env.runs()` lists those that it has.")
    packages = next((entry for kind, entry in reversed(lines) if kind == "packages"), None)
    environments = lines[0][1].get("environment", {}), {**environment(facts), "image": host_image()}
    return Changes(Change(name=n, before=a, after=b) for n, a, b in changes.compare(environments, packages))
