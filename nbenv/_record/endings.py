"""How a run ended, from its journal and from what this machine can still tell."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from nbenv._base.system import System
from nbenv._machine.facts import Ending
from nbenv._machine.hardware import cgroups
from nbenv._record import owners
from nbenv._record.crashes import read_trace
from nbenv._record.journal import Line

# A run at work writes at least every ten seconds, unless one long call holds the GIL.
_SILENT_SECONDS = 600.0
_SILENT_SECONDS_AT_THE_LIMIT = 20.0
_AT_THE_LIMIT = 0.95  # of the RAM
_NEAR_THE_JOBS_END = 90.0  # seconds. SLURM looks at the time limits about once a minute
_SECONDS_TO_OBEY_A_SIGNAL = 120.0
# A run that is still heard from this long after a flush, or after it gave its runtime back, has gone on.
_SECONDS_TO_LEAVE = {"flushed": 8.0, "released": 120.0}


class EndingTracker:
    """Follows a journal's lines. `ending` is the last that was heard, with `how` still unknown."""

    def __init__(self, header: Mapping[str, Any]) -> None:
        self.kills: int | None = header.get("kills")  # the count of out-of-memory kills, when it was last read
        self._leaves_by, self._does_error_last = math.inf, False
        notebook = header.get("notebook")
        self.ending = Ending(
            "unknown",
            float(header["started"]),
            header.get("script"),
            ram_limit=header.get("ram_limit"),
            notebook=notebook and PureWindowsPath(notebook).name,  # which splits at either kind of slash
            job=header.get("job"),
        )

    def follow(self, kind: str, entry: Mapping[str, Any]) -> None:
        self.kills = entry.get("kills", self.kills)
        news: dict[str, Any]
        if kind == "start":
            news = {"heard": entry["started"], "cell": entry["number"], "source": entry["source"], "error": None}
        elif kind == "reading":
            news = {"heard": entry["time"], "ram": entry.get("ram")}
        elif kind == "cell":
            news = {"heard": entry["started"] + entry["seconds"], "cell": None, "source": None, "ram": None}
        elif kind == "save":
            news = {"step": entry["step"], "saved_in": entry.get("folder") or None, "saved_at": entry["time"]}
            news |= {"heard": entry["time"], "error": None, "last_act": None}
            if entry.get("folder") == self.ending.saved_in:  # the run that a limit had ended has gone on
                news["limit_at"] = None
        elif kind == "error":
            news = {"error": entry["error"], "failed_cell": entry.get("cell"), "failed_at": entry["time"]}
            self._does_error_last = entry.get("lasts") is True
        elif kind == "limit":
            news = {"heard": entry["time"], "limit_at": entry["time"]}
        elif kind == "flush":
            act = "released" if entry.get("release") else "flushed"
            news = {"heard": entry["time"], "last_act": None if entry["state"] == "failed" else act}
            self._leaves_by = entry["time"] + _SECONDS_TO_LEAVE[act] if entry["state"] == "done" else math.inf
        else:
            return
        if self._does_error_last and kind != "error":
            news.pop("error", None)
        if news.get("heard", 0) > self._leaves_by:
            news["last_act"] = None
        self.ending = self.ending._replace(**news)


def ending_of(lines: Sequence[Line], *, machines_vanish: bool) -> Ending:
    """Works out how a run ended. `machines_vanish` holds on a host that gives each session a new machine."""
    header, (last_kind, last) = lines[0][1], lines[-1]
    tracker = EndingTracker(header)
    if last_kind == "end":
        known = {name: last[name] for name in Ending._fields if last.get(name) is not None}
        return tracker.ending._replace(**{**known, "how": last["how"]})
    for line in lines:
        tracker.follow(*line)
    ending = tracker.ending
    if owners.is_alive(header):
        return ending._replace(how="running")
    if ending.last_act == "released":
        return ending._replace(how="ended")
    ending = _by_its_trace(header, ending) or (
        _gone_from_here(header, tracker) if owners.ran_here(header) else _elsewhere(header, ending, machines_vanish)
    )
    is_out_of_time = abs(ending.heard - (header.get("job_ends") or math.inf)) < _NEAR_THE_JOBS_END
    return ending._replace(is_out_of_time=is_out_of_time)


def _by_its_trace(header: Mapping[str, Any], ending: Ending) -> Ending | None:
    trace = read_trace(header.get("crash_file"))
    if trace is None or (not trace.is_crash and ending.heard - trace.time > _SECONDS_TO_OBEY_A_SIGNAL):
        return None
    ending = ending._replace(heard=max(ending.heard, trace.time), signal=trace.signal, stack=trace.stack)
    if trace.is_crash:
        return ending._replace(how="crashed")
    if not _is_working(ending):
        return ending._replace(how="stopped")
    # SIGTERM is also how Jupyter restarts a kernel that is too busy to answer.
    return ending._replace(how="terminated" if ending.script is None else "killed")


def _gone_from_here(header: Mapping[str, Any], tracker: EndingTracker) -> Ending:
    ending = tracker.ending
    if not _is_working(ending):
        return ending._replace(how="stopped")
    now = cgroups.read_oom_kills(System(), header["kill_counter"]) if header.get("kill_counter") else None
    if now is not None and tracker.kills is not None and now > tracker.kills:
        return ending._replace(how="out-of-memory")
    if _is_at_the_limit(ending):
        return ending._replace(how="out-of-memory", is_certain=False)
    may_be_a_restart = ending.script is None and header.get("hears_sigterm") is False
    return ending._replace(how="killed", is_certain=not may_be_a_restart)


def _elsewhere(header: Mapping[str, Any], ending: Ending, machines_vanish: bool) -> Ending:
    """Judges a run on another machine, or in another container, where it may be running still."""
    if ending.script is not None and not header.get("heartbeat"):  # then its silence says nothing
        return ending
    silence = abs(time.time() - ending.heard)  # its clock may be ahead
    is_gone = machines_vanish or owners.was_replaced_by_this_container(header) or _is_its_job_over(header, silence)
    if not _is_working(ending):
        return ending._replace(how="stopped") if is_gone else ending
    if is_gone and ending.last_act == "flushed":
        return ending._replace(how="ended")
    # Kubernetes kills the whole container, and the count of kills goes with it. The next may be on another node.
    has_containers = System().env("KUBERNETES_SERVICE_HOST") or System().env("JUPYTERHUB_USER")
    was_killed = owners.ran_in_another_container(header) or (has_containers and silence > _SILENT_SECONDS_AT_THE_LIMIT)
    if was_killed and _is_at_the_limit(ending):
        return ending._replace(how="out-of-memory", is_certain=False)
    return ending._replace(how="vanished") if is_gone or silence > _SILENT_SECONDS else ending


def _is_its_job_over(header: Mapping[str, Any], silence: float) -> bool:
    if header.get("job") is None:
        return False
    now = owners.current_owner()
    was_requeued = now.job == header["job"] and now.attempt > (header.get("attempt") or 0)
    is_past_its_limit = time.time() > (header.get("job_ends") or math.inf)  # which can be raised while it runs
    return was_requeued or (is_past_its_limit and silence > _NEAR_THE_JOBS_END)


def _is_working(ending: Ending) -> bool:
    return ending.cell is not None or ending.script is not None


def _is_at_the_limit(ending: Ending) -> bool:
    return bool(ending.ram and ending.ram_limit and ending.ram >= _AT_THE_LIMIT * ending.ram_limit)


def end_entry(ending: Ending) -> dict[str, Any]:
    """Makes the entry of an `end` line, which has all that differs from the defaults."""
    return {name: value for name, value in ending._asdict().items() if value != Ending._field_defaults.get(name)}
