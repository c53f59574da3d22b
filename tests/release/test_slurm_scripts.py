"""The batch scripts of docs/slurm.md, run by bash. The tests send the signals that SLURM's daemons would."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.release.test_docs import examples, text_of
from tests.rig import needs

ALONE, WITH_SRUN = (script for script in examples("slurm.md", "sh") if "#SBATCH" in script)
# The task is a step of its own. As the real srun does, this answers SIGTERM by killing it.
SRUN = f"""#!{sys.executable}
import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: task.kill())
task = subprocess.Popen(sys.argv[1:], start_new_session=True)
sys.exit(task.wait())
"""
SECOND_EPOCH_WAITS = """\
    print("doing", epoch)
    if epoch == 1:
        Path("pid.new").write_text(str(os.getpid()))
        os.rename("pid.new", "pid")
        while not os.path.exists("go"):
            time.sleep(0.02)
print(losses)
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Job:
    """A job that has reached its second epoch."""

    def __init__(self, machine, script):
        self._machine, self._pid_file = machine, machine.cwd / "pid"
        (machine.cwd / "job.sh").write_text(script)
        environ = machine.full_environ()
        environ["PATH"] = f"{machine.cwd}{os.pathsep}{environ['PATH']}"
        self.shell = subprocess.Popen(
            [needs.program("bash"), "job.sh"],
            cwd=machine.cwd,
            env=environ,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def wait_for_python(self):
        until(lambda: self._pid_file.exists() or self.shell.poll() is not None)
        self.python = int(self._pid_file.read_text())

    def kill_the_batch_step(self):
        with contextlib.suppress(ProcessLookupError, PermissionError):  # nothing is left of it
            os.killpg(self.shell.pid, signal.SIGKILL)

    def finish(self):
        """Lets the epoch end. Whatever the batch script leaves behind in its own step is killed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.shell.wait(0.5)
            self.kill_the_batch_step()
        (self._machine.cwd / "go").touch()
        self.shell.communicate(timeout=60)  # until the task too has closed the output


@pytest.fixture
def submit(machine):
    needs.posix()
    machine.with_variables(SLURM_JOB_ID="13", SCRATCH=str(machine.home))
    [train] = examples("slurm.md")
    (machine.cwd / "train.py").write_text(f"import os, time\nfrom pathlib import Path\n{train}{SECOND_EPOCH_WAITS}")
    for name, text in {"srun": SRUN, "nbenv": "#!/bin/sh\n"}.items():
        (machine.cwd / name).write_text(text)
        (machine.cwd / name).chmod(0o755)
    jobs = []

    def start(script):
        jobs.append(job := Job(machine, script))
        job.wait_for_python()
        return job

    yield start
    for job in jobs:
        job.kill_the_batch_step()
        (machine.cwd / "go").touch()
        job.shell.stdout.close()
        job.shell.wait()


def require_two_epochs_saved(machine):
    """Runs the script again, which has only the last epoch left to do."""
    again = machine.process("train.py")
    assert re.findall(r"^doing (\d)", again.stdout, re.MULTILINE) == ["2"], again.stderr
    assert str([1.0, 1 / 2, 1 / 3]) in again.stdout


@pytest.mark.parametrize("reaches", ["the script", "every process"])
def test_a_cancelled_job_saves(machine, submit, reaches):
    job = submit(ALONE)
    send = os.kill if reaches == "the script" else os.killpg
    send(job.shell.pid, signal.SIGTERM)
    job.finish()
    require_two_epochs_saved(machine)


def test_a_cancelled_job_saves_under_srun(machine, submit):
    job = submit(WITH_SRUN)
    os.kill(job.python, signal.SIGTERM)
    os.kill(job.shell.pid, signal.SIGTERM)
    job.finish()
    require_two_epochs_saved(machine)


@pytest.mark.parametrize("number", [0, 1], ids=["alone", "with srun"])
def test_the_warning_for_an_older_slurm_saves(machine, submit, number):
    to_the_script, name = re.findall(r"--signal=(B:)?(\w+)@", text_of("slurm.md"))[number]
    job = submit((ALONE, WITH_SRUN)[number])
    is_a_task = job.python != job.shell.pid
    assert bool(to_the_script) != is_a_task
    os.kill(job.python, signal.Signals[f"SIG{name}"])
    job.finish()
    require_two_epochs_saved(machine)
