"""Whose a run is: which notebook or script, in which SLURM job, and which process on which machine."""

import os
import re
import socket
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._base.system import System, whole_number
from nbenv._base.threads import within
from nbenv._machine.hosts.frontends import current_cell_id, current_notebook, current_shell

_ANSWER_SECONDS = 1.0
_LARGEST_NOTEBOOK = 1 << 20  # bytes that are read of one. `setup()` is near the start


class Owner(NamedTuple):
    """The notebook or script, and the job, that a run belongs to. The fields are keys of a journal's first line."""

    script: str | None  # None for a kernel
    notebook: str | None  # its path, where the front end tells
    job: str | None
    task: str | None  # the job's place in an array of jobs
    attempt: int  # how often the job has been requeued
    job_ends: int | None
    # A path changes with a rename, and the kernel is not told. These stay as they are.
    inode: str | None = None  # of the notebook's file, which Jupyter saves in place
    cell_id: str | None = None  # of the cell that called `setup()`. A copy of the notebook has the same
    kernel: str | None = None  # Jupyter's id of it, which outlasts a restart

    def has_run(self, header: Mapping[str, Any]) -> bool:
        """Whether the journal with this first line is of an earlier run of the same notebook or script."""
        if "notebook" not in header:  # an earlier release recorded no owner
            return True
        if (self.script, self.task) != (header.get("script"), header.get("task")):
            return False
        return not isinstance(header["notebook"], str) or self._is_this_notebook(header)

    def _is_this_notebook(self, header: Mapping[str, Any]) -> bool:
        theirs, inode, cell = str(header["notebook"]), header.get("inode"), header.get("cell_id")
        if self.kernel and self.kernel == header.get("kernel"):
            return True
        if theirs == self.notebook:
            return not (cell and self.cell_id and cell != self.cell_id and self._has_taken_the_name(inode, cell))
        if not (cell and self.cell_id and self.notebook):  # with nothing more to go by, the next kernel is told
            present = _present_path(theirs, inode)
            return present == self.notebook if present else self.notebook is None or os.path.exists(self.notebook)
        if inode and inode == self.inode:  # which a new file may also have from one that was deleted
            return cell == self.cell_id or _has_cell(self.notebook, cell)
        return cell == self.cell_id and not _has_cell(_present_path(theirs, inode), cell)  # or this is its copy

    def _has_taken_the_name(self, inode: str | None, cell: str) -> bool:
        """Whether a run with this notebook's path, but another first cell, was that of one that has been renamed."""
        if not os.path.isdir(folder := os.path.dirname(self.notebook or "")):  # VS Code may be on another machine
            return False
        if _has_cell(self.notebook, cell):
            return False
        others = [str(each) for each in Path(folder).glob("*.ipynb") if str(each) != self.notebook]
        if inode == self.inode and inode:
            return any(_has_cell(other, cell) for other in others)
        return inode is None or inode in map(_inode, others)


def current_owner() -> Owner:
    system, notebook, inode = System(), current_notebook(), None
    kernel = re.search(r"kernel-([0-9a-f-]{36})\.json", " ".join(sys.orig_argv))  # its connection file
    if notebook:
        with suppress(TimeoutError):
            inode = within(_ANSWER_SECONDS, partial(_inode, notebook))
    return Owner(
        script=None if current_shell() else _script_name(),
        notebook=notebook,
        job=system.env("SLURM_JOB_ID") or None,
        task=system.env("SLURM_ARRAY_TASK_ID") or None,
        attempt=whole_number(system.env("SLURM_RESTART_COUNT")) or 0,
        job_ends=whole_number(system.env("SLURM_JOB_END_TIME")[:10]) or None,
        inode=inode,
        cell_id=current_cell_id() if notebook else None,
        kernel=kernel[1] if kernel and notebook else None,
    )


def _inode(path: str | Path) -> str | None:
    with suppress(OSError, ValueError):
        return str(os.stat(path).st_ino or "") or None
    return None


def _has_cell(notebook: str | None, cell_id: str) -> bool:
    """Whether a notebook had this cell when it was last saved."""
    return notebook is not None and f'"{cell_id}"' in (System().read(notebook, _LARGEST_NOTEBOOK) or "")


def _present_path(path: str, inode: str | None) -> str | None:
    """Finds a notebook under its old name, or under a new one in the same folder."""
    if inode and _inode(path) != inode:
        for sibling in Path(path).parent.glob("*.ipynb"):
            if _inode(sibling) == inode:
                return str(sibling)
    return path if os.path.exists(path) else None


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
