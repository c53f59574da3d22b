"""The variables that each launcher really sets, and the rank that they stand for."""

import os
import subprocess

import pytest

from nbenv._machine.devices.launchers import current_rank
from tests.rig import needs

JOB = "SLURM_JOB_ID=7 SLURM_NTASKS=4"
FIRST, THIRD = "SLURM_PROCID=0 SLURM_LOCALID=0", "SLURM_PROCID=2 SLURM_LOCALID=2"
STEP = f"{JOB} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"
PTY = f"{STEP} {FIRST} SLURM_PTY_PORT=40405"
LAUNCHES = {
    "salloc's shell, on the login node": (f"{JOB} SLURM_JOB_NAME=interactive", None),
    "salloc's shell, on the node": (f"{JOB} {FIRST} SLURM_STEP_ID=4294967290", None),
    "salloc's shell, in a newer release": (f"{JOB} {FIRST} SLURM_STEP_ID=-6", None),
    "srun under salloc, first task": (f"{STEP} {FIRST} SLURM_JOB_NAME=interactive", (0, 0)),
    "srun under salloc": (f"{STEP} {THIRD} SLURM_JOB_NAME=interactive", (2, 2)),
    "srun bash run.sh": (f"{STEP} {FIRST} SLURM_JOB_NAME=bash", (0, 0)),
    "srun --pty zsh": (f"{PTY} SLURM_JOB_NAME=zsh", None),
    "srun --pty, with PMI": (f"{PTY} PMI_SIZE=4 PMI_RANK=0", None),
    "srun from a pty shell": (f"{STEP} {THIRD} SLURM_PTY_PORT=40405", (2, 2)),
    "srun -n1 in a larger job": (f"{JOB} {FIRST} SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=1", None),
    "srun --mpi=pmi2": (f"{STEP} SLURM_PROCID=3 SLURM_LOCALID=1 PMI_SIZE=4 PMI_RANK=3", (3, 1)),
    "sbatch": (f"{JOB} {FIRST}", None),
    "sbatch in 26.05": (f"{JOB} {FIRST} SLURM_STEP_ID=-5", None),
    "sbatch, unsigned": (f"{JOB} {FIRST} SLURM_STEP_ID=4294967291", None),
    "ssh into a job": (f"{JOB} {FIRST} SLURM_STEP_ID=4294967292", None),
    "Open MPI": ("OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1", (5, 1)),
    "MPICH": ("PMI_SIZE=8 PMI_RANK=5 MPI_LOCALRANKID=1", (5, 1)),
    "MPICH in a batch script": (f"{JOB} {FIRST} PMI_SIZE=4 PMI_RANK=3 MPI_LOCALRANKID=3", (3, 3)),
    "MPICH alone": ("PMI_SIZE=1 PMI_RANK=0 MPI_LOCALRANKID=0", None),
    "MVAPICH": ("MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_LOCAL_RANK=1", (5, 1)),
    "Cray": ("PMI_SIZE=8 PMI_RANK=5 PMI_LOCAL_RANK=1", (5, 1)),
    "Microsoft's MPI": ("PMI_SIZE=2 PMI_RANK=1", (1, 1)),
    "torchrun under srun": (f"{STEP} {THIRD} WORLD_SIZE=8 RANK=4 LOCAL_RANK=0", (4, 0)),
}


def launched_with(variables):
    os.environ.update(pair.split("=") for pair in variables.split())
    return current_rank()


@pytest.mark.parametrize("name", LAUNCHES)
def test_rank(here, name):
    variables, rank = LAUNCHES[name]
    assert launched_with(variables) == rank


@pytest.mark.spawns
def test_a_first_task_that_only_inherited_the_shells_variable(here):
    needs.linux()
    terminal = os.openpty()
    for source, rank in ((terminal[1], None), (subprocess.PIPE, (0, 0))):
        with subprocess.Popen(["sleep", "60"], stdin=source) as task:
            found = launched_with(f"{PTY} SLURM_TASK_PID={task.pid}")
            task.kill()
        assert found == rank
    for end in terminal:
        os.close(end)
