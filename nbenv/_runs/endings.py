"""How a run ended, from its journal and from what this machine can still tell."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbenv._core.last_run import Ending
from nbenv._core.system import System
from nbenv._hardware import cgroups
from nbenv._runs.journal import Line

# A kernel on another machine writes every few seconds during a cell, unless one long call holds the GIL.
_SILENT_SECONDS = 600.0


def this_process() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid(), "birth": _birth(os.getpid())}


def ending_of(lines: Sequence[Line], *, machines_vanish: bool) -> Ending:
    """Works out how a run ended. `machines_vanish` holds on a host that gives each session a new machine."""
    run, (last_kind, last) = lines[0][1], lines[-1]
    if last_kind == "end":
        return Ending(**{"script": run.get("script"), **{name: last[name] for name in Ending._fields if name in last}})
    ending, kills = _last_state(lines)
    is_working = ending.cell is not None or ending.script is not None
    if run["machine"] != _machine():
        if ending.script is not None:  # it writes nothing while it runs, so its silence says nothing
            return ending
        if machines_vanish or (is_working and time.time() - ending.heard > _SILENT_SECONDS):
            return ending._replace(how="vanished" if is_working else "stopped")
        return ending
    if _birth(run["pid"]) == run["birth"]:
        return ending._replace(how="running")
    if crash := _crash(run.get("crash_file")):
        return ending._replace(how="crashed", signal=crash[0], stack=crash[1])
    if not is_working:
        return ending._replace(how="stopped")
    now = cgroups.read_oom_kills(System(), run["kill_counter"]) if run.get("kill_counter") else None
    has_risen = now is not None and kills is not None and now > kills
    return ending._replace(how="out-of-memory" if has_risen else "killed")


def _last_state(lines: Sequence[Line]) -> tuple[Ending, int | None]:
    """Finds the last that was heard from a run, with the count of out-of-memory kills at that moment."""
    run = lines[0][1]
    idle = ending = Ending("unknown", float(run["started"]), run.get("script"))._replace(
        ram_limit=run.get("ram_limit"), gpu_memory_limit=run.get("gpu_memory_limit")
    )
    kills = run.get("kills")
    for kind, entry in lines:
        kills = entry.get("kills", kills)
        if kind == "start":
            ending = idle._replace(
                heard=entry["started"], cell=entry["number"], source=entry["source"], ram=entry.get("ram")
            )
        elif kind == "reading":
            ending = ending._replace(heard=entry["time"], ram=entry.get("ram"), gpu_memory=entry.get("gpu_memory"))
        elif kind == "cell":
            ending = idle._replace(heard=entry["started"] + entry["seconds"])
    return ending, kills


def _crash(path: str | None) -> tuple[str, list[str]] | None:
    """What `faulthandler` wrote. On Windows it also notes exceptions that are no crash, by their number."""
    text = System().read(path) if path else None
    if not text:
        return None
    *_, last = [None, *re.finditer(r"(?:Fatal Python error|Windows fatal exception): (?!code 0x)(.+)", text)]
    if last is None:
        return None
    stack = []
    for file, line, function in re.findall(r'File "(.*)", line (\d+) in (.+)', text[last.end() :]):
        if "IPython" in Path(file).parts:  # from here on it is the kernel's own machinery
            break
        is_cell = Path(file).parent.name.startswith("ipykernel_") or file.startswith("<ipython-input")
        function = "the top level" if function.startswith(("<module>", "<cell line")) else function
        stack.append(f"{function} ({'a cell' if is_cell else Path(*Path(file).parts[-2:]).as_posix()}, line {line})")
    return last[1].strip(), stack[:12]


def _machine() -> str:
    """Identifies this machine. Processes that see the same pids get the same answer, until it is restarted."""
    system = System()
    if boot := system.read("/proc/sys/kernel/random/boot_id"):
        return f"{boot[:8]} {system.readlink('/proc/self/ns/pid')}"
    import socket
    import zlib

    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _birth(pid: int) -> str | None:
    """Tells a process from a later one with its number. None once it is dead."""
    if sys.platform == "linux":
        fields = (System().read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
        return fields[19] if len(fields) > 19 and fields[0] != "Z" else None
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(round(process.create_time()))
    except psutil.Error:
        return None
