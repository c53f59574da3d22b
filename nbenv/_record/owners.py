"""Whose a run is: which notebook or script, in which SLURM job, and which process on which machine."""

import os
import socket
import sys
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._base.system import System, whole_number
from nbenv._machine.hosts.frontends import current_notebook, current_shell


class Owner(NamedTuple):
    """The notebook or script, and the job, that a run belongs to. The fields are keys of a journal's first line."""

    script: str | None  # None for a kernel
    notebook: str | None  # its path, where the front end tells
    job: str | None
    task: str | None  # the job's place in an array of jobs
    attempt: int  # how often the job has been requeued
    job_ends: int | None

    def has_run(self, header: Mapping[str, Any]) -> bool:
        """Whether the journal with this first line is of an earlier run of the same notebook or script."""
        if "notebook" not in header:  # an earlier release recorded no owner
            return True
        if (self.script, self.task) != (header.get("script"), header.get("task")):
            return False
        theirs = header["notebook"]
        if not isinstance(theirs, str) or theirs == self.notebook:
            return True
        # A notebook that has been renamed or moved is no longer where it was.
        return not os.path.exists(theirs) and (self.notebook is None or os.path.exists(self.notebook))


def current_owner() -> Owner:
    system = System()
    return Owner(
        script=None if current_shell() else _script_name(),
        notebook=current_notebook(),
        job=system.env("SLURM_JOB_ID") or None,
        task=system.env("SLURM_ARRAY_TASK_ID") or None,
        attempt=whole_number(system.env("SLURM_RESTART_COUNT")) or 0,
        job_ends=whole_number(system.env("SLURM_JOB_END_TIME")[:10]) or None,
    )


def this_process() -> dict[str, Any]:
    """The keys of a journal's first line by which a later run finds this process."""
    init = _birth(1) if sys.platform == "linux" else None
    return {"machine": _machine(), "init": init, "pid": os.getpid(), "birth": _birth(os.getpid())}


def ran_here(header: Mapping[str, Any]) -> bool:
    """Whether a run was on this machine and in this container, since they were last started."""
    # A new container may get an old one's number, but its first process is another.
    return bool(header["machine"] == _machine() and (header.get("init") is None or header["init"] == _birth(1)))


def ran_in_another_container(header: Mapping[str, Any]) -> bool:
    """Whether a run was on this machine since it was last started, but not in this container."""
    return not ran_here(header) and header["machine"].partition(" ")[0] == _machine().partition(" ")[0]


def was_replaced_by_this_container(header: Mapping[str, Any]) -> bool:
    """Whether this container has the number of a run's own, which it can get only once that one is gone."""
    return not ran_here(header) and header["machine"] == _machine()


def is_alive(header: Mapping[str, Any]) -> bool:
    return ran_here(header) and _birth(header["pid"]) == header["birth"]


def _script_name() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    return (path.parent.name if path.name == "__main__.py" else path.name) or "python"


@cache
def _boot() -> str | None:
    """Identifies this start of the machine. A Mac's host name would not do, since it changes with the network."""
    system = System()
    if system.platform == "darwin":
        return system.run("/usr/sbin/sysctl", "-n", "kern.bootsessionuuid")
    return system.read("/proc/sys/kernel/random/boot_id")


def _machine() -> str:
    """Identifies this machine. Processes that see the same pids get the same answer, until it is restarted."""
    boot = _boot()
    return (
        f"{boot[:8]} {System().readlink('/proc/self/ns/pid')}"
        if boot
        else f"{zlib.crc32(socket.gethostname().encode()):08x}"
    )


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
