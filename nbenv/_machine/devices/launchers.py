"""This process's place among those that a launcher started."""

import os
import sys
from typing import NamedTuple

from nbenv._base.system import System, whole_number
from nbenv._machine.devices import started_frameworks

# World size, rank and local rank. All of these also run inside SLURM jobs, so they are asked before SLURM is.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    ("PJRT_LOCAL_PROCESS_COUNT", "CLOUD_TPU_TASK_ID", "PJRT_LOCAL_PROCESS_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),  # MVAPICH
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),  # MPICH and Intel MPI
    ("PMI_SIZE", "PMI_RANK", "PMI_LOCAL_RANK"),  # Cray
)
# SLURM numbers a batch script, and salloc's shell, from here up. Some releases print those as negative.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Rank(NamedTuple):
    world: int
    local: int


def current_rank() -> Rank | None:
    """Reads this process's rank from its launcher's variables.

    None outside a multi-process launch. Read afresh, since notebook_launcher sets it after setup().
    """
    for names in _LAUNCHERS:
        size, world, local = map(_number, names)
        if size is None or local is None:
            continue
        if size > 1:
            return Rank(local if world is None else world, local)
        if names[0] != "PJRT_LOCAL_PROCESS_COUNT":
            return None
    if _number("SLURM_LOCALID") is not None:
        return _slurm_rank()
    world = _number("PMI_RANK")  # Microsoft's MPI gives no local rank
    return Rank(world, world) if world is not None and (_number("PMI_SIZE") or 1) > 1 else None


def _slurm_rank() -> Rank | None:
    """Reads the rank from SLURM's variables, if SLURM launched several tasks.

    A batch script and an interactive shell are told of all the job's tasks, though each is only one process.
    """
    size = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS") or 1
    local = _number("SLURM_LOCALID") or 0
    world = _number("SLURM_PROCID") or local
    if size == 1:
        return None
    if world > 0:  # a script or a shell is always task 0
        return Rank(world, local)
    if "SLURM_STEP_ID" in os.environ:
        step = _number("SLURM_STEP_ID")
        is_launched = step is not None and step < _FIRST_SPECIAL_STEP
    else:
        is_launched = "SLURM_STEP_NUM_TASKS" in os.environ
    return Rank(world, local) if is_launched and not _is_slurm_shell() else None


def _is_slurm_shell() -> bool:
    """Whether this runs in an interactive shell of SLURM's.

    `srun --pty` sets the variable. A step started from that shell can inherit it, but not its terminal.
    """
    if not os.environ.get("SLURM_PTY_PORT"):
        return False
    source = System().readlink(f"/proc/{_number('SLURM_TASK_PID')}/fd/0")
    return source is None or source.startswith("/dev/pts/")


def _number(variable: str) -> int | None:
    return whole_number(os.environ.get(variable))


def is_first() -> bool:
    """Whether this is the one process, and thread, of a launch that should print."""
    processes = sys.modules.get("multiprocessing.process")
    # A spawned worker runs the script's top level again, before its launcher has given it a rank.
    if processes and getattr(processes.current_process(), "_inheriting", False):
        return False
    # torch_xla.launch may run several ranks as threads of one process.
    if "PJRT_LOCAL_PROCESS_RANK" in os.environ and started_frameworks.xla_is_started():
        return bool(sys.modules["torch_xla"].runtime.global_ordinal() == 0)
    rank = current_rank()
    return rank is None or rank.world == 0
