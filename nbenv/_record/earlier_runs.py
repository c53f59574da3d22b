"""A project's earlier runs: how this notebook's or script's last one ended, and which journals can go."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbenv._base.log import failing_alone
from nbenv._base.system import System
from nbenv._base.threads import Deadline, stop_if_abandoned, within
from nbenv._machine.facts import DEATHS, Ending, LastRun, Platform
from nbenv._record import endings, journal
from nbenv._record.owners import Owner

_NEWEST = 3  # runs that start at the same moment do not know of each other
_MOST_OPEN = 8
_SEARCH_SECONDS = 1.5  # for an owner's last run among those of others. Opening a file on Drive is slow

_MOST_PAST_RUNS = 10
_PAST_RUNS_SECONDS = 2.0  # the journals may be on a slow Drive


class Dead(NamedTuple):
    """A run that is over, and whose journal does not say so yet."""

    id: str
    journal: Path
    ending: Ending
    crash_file: str | None


class EarlierRuns(NamedTuple):
    ids: Sequence[str] = ()
    last: LastRun | None = None
    still_open: Sequence[str] = ()  # the ids of those that may be running, which the next run will have to look at
    dead: Sequence[Dead] = ()


def read_earlier_runs(
    runs: Mapping[str, Path], owner: Owner, platform: Platform, own_ids: Sequence[str]
) -> EarlierRuns:
    """Finds out how an owner's latest runs ended. It writes nothing, since it may finish too late to be heard.

    `own_ids` are the runs of this very process.
    """
    edges = _newest_edges(runs, owner, own_ids)
    headers = {run_id: lines[0][1] for run_id, lines in edges.items()}
    owned = [run_id for run_id, header in headers.items() if owner.has_run(header)]
    standing_in = []
    if not owned and platform.is_colab and owner.script is None:  # a rename cannot be seen there
        standing_in = [run_id for run_id, header in headers.items() if header.get("script") is None][:1]
    left_open = (other for run_id in owned for other in headers[run_id].get("open", ()) if other in runs)
    found: dict[str, Ending] = {}
    dead, still_open = [], []
    for run_id in dict.fromkeys([*owned, *standing_in, *left_open]):
        with suppress(KeyError, TypeError, ValueError, OSError):  # one that makes no sense costs only its own story
            lines = edges.get(run_id) or journal.read(runs[run_id], edges_only=True)
            is_closed = bool(lines) and lines[-1][0] == "end"
            lines = lines if is_closed else journal.read(runs[run_id])
            if not lines or run_id in own_ids or not (run_id in standing_in or owner.has_run(lines[0][1])):
                continue
            ending = endings.ending_of(lines, machines_vanish=platform.lost_when is not None)
            if owner.inode and ending.notebook and run_id not in standing_in:  # by the name that it has now
                ending = ending._replace(notebook=Path(owner.notebook or "").name)
            if not (is_closed and ending.how in DEATHS):  # which has been told
                found[run_id] = ending
            if ending.how in ("running", "unknown"):
                still_open.append(run_id)
            elif not is_closed and run_id not in standing_in:
                dead.append(Dead(run_id, runs[run_id], ending, lines[0][1].get("crash_file")))
    last = None
    if last_id := next(iter([*owned, *standing_in, *headers]), None):
        death = next((found[run_id] for run_id in sorted(found, reverse=True) if found[run_id].how in DEATHS), None)
        last = LastRun(last_id, headers[last_id].get("environment", {}), death, found.get(last_id))
    return EarlierRuns(list(runs), last, sorted(still_open)[-_MOST_OPEN:], dead)


def _newest_edges(runs: Mapping[str, Path], owner: Owner, own_ids: Sequence[str]) -> dict[str, list[journal.Line]]:
    """Reads both ends of the newest journals and, if none of those is the owner's, of the latest that is."""
    edges, has_found_one, deadline = {}, False, Deadline(_SEARCH_SECONDS)
    for place, run_id in enumerate(other for other in reversed(list(runs)) if other not in own_ids):
        if place >= _NEWEST:
            if has_found_one or not deadline.remaining:
                break
            if not ((header := journal.read_header(runs[run_id])) and owner.has_run(header)):
                continue
        if lines := journal.read(runs[run_id], edges_only=True):
            edges[run_id] = lines
            has_found_one = has_found_one or owner.has_run(lines[0][1])
    return edges


def close_journals(dead: Sequence[Dead]) -> None:
    """Writes an end into the journals of dead runs, so that each death is told once."""
    for run in dead:
        stop_if_abandoned()
        journal.append_to_another(run.journal, "end", endings.end_entry(run.ending))
        if run.crash_file and Path(run.crash_file).name == run.id:  # a journal's word alone deletes nothing
            with suppress(OSError):
                os.unlink(run.crash_file)


def drop_old_runs(folders: Sequence[Path]) -> None:
    """Deletes the journals of all but the newest runs.

    Only journals of this format or an older one: a newer version looks after its own.
    """
    for run_id, path in list(journal.find_runs(folders).items())[: -journal.KEPT_RUNS]:
        with suppress(OSError):
            if journal.read_header(path) or path.stat().st_size == 0:
                for folder in folders:
                    journal.path_of(folder, run_id).unlink(missing_ok=True)


def read_past_runs(
    folders: Sequence[Path], own_ids: Sequence[str], having: str = "", most: int = _MOST_PAST_RUNS
) -> list[list[journal.Line]]:
    """Reads the latest runs, the newest first, as far as that can be done in time.

    It passes over a journal that lacks the pattern in `having`, since a search is far quicker than reading its lines.
    """
    runs: list[list[journal.Line]] = []

    def read() -> None:
        paths = [path for run_id, path in journal.find_runs(folders).items() if run_id not in own_ids]
        for path in reversed(paths[-_MOST_PAST_RUNS:]):
            stop_if_abandoned()
            if len(runs) == most:
                break
            if not having or re.search(having, System().read(str(path), 2 * journal.MAX_BYTES) or ""):
                runs.append(journal.read(path))

    with failing_alone("Reading the earlier runs"):
        within(_PAST_RUNS_SECONDS, read)
    return list(runs)


def read_last_success(folders: Sequence[Path], own_ids: Sequence[str], code: str) -> list[journal.Line]:
    """Reads the latest run in which the cell with this checksum worked. It is empty if there is none."""
    return next(iter(read_past_runs(folders, own_ids, f'"status":"ok","code":"{code}"', most=1)), [])
