"""Real kernels are really killed. The count of out-of-memory kills is a made-up file."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.rig import needs

FIRST_CELL = "import nbenv, os, signal, time\nenv = nbenv.setup('mnist')"
HUNGRY = "df = time.sleep(99)  # `all` of it"


@pytest.fixture
def counter(machine):
    needs.linux()
    path = machine.folder / "memory.events"
    path.write_text("oom 5\noom_kill 2\n")
    machine.with_variables(CGROUP_MEMORY_EVENTS=str(path))
    return path


def started(machine):
    kernel = machine.kernel()
    kernel.first = kernel.run(FIRST_CELL)
    return kernel


def deaths(kernel):
    return kernel.value("[p.message for p in env.problems if p.code == 'kernel-died']")


def journal_text(folder):
    """Tests poll this while a save renames folders, which os.walk passes over and rglob does not."""
    paths = [path for parent, _, names in os.walk(folder) for path in (Path(parent, name) for name in names)]
    return "".join(path.read_text() for path in sorted(paths) if path.match("[!.]*.jsonl"))


def kill(kernel, number=signal.SIGKILL):
    kernel.manager.provisioner.process.send_signal(number)
    kernel.manager.provisioner.process.wait()


def die(kernel):
    kernel.start("os.kill(os.getpid(), signal.SIGKILL)")
    kernel.manager.provisioner.process.wait(60)


def test_out_of_ram_is_told_once_and_remembered(either_stack, counter):
    doomed = started(either_stack)
    doomed.start(HUNGRY)
    doomed.wait_until(lambda: '["reading"' in journal_text(either_stack.cwd).partition("df =")[2])
    counter.write_text("oom 6\noom_kill 3\n")
    kill(doomed)
    kernel = started(either_stack)
    [message] = deaths(kernel)
    assert message.startswith(
        "The last kernel ran out of RAM in cell 2 (which starts with `df = time.sleep(99)  # 'all' of it`)"
    )
    assert "ran out of RAM" in kernel.first.html
    assert "[1 warning]" in kernel.first.text
    kernel.run(FIRST_CELL)
    assert deaths(kernel) == []
    assert "The kernel died here" in kernel.run("env.runs()[-2]").html
    kernel.start("exit()")
    kernel.manager.provisioner.process.wait(60)
    counter.write_text("oom_kill 0\n")
    third = started(either_stack)
    assert deaths(third) == []
    assert third.value("[run.ending for run in env.runs()]") == ["out-of-memory", "ended", "running"]
    assert third.value("[cell.status for cell in env.runs()[0].cells]") == ["ok", "died"]


def test_without_evidence_ram_is_not_blamed(machine, counter):
    doomed = started(machine)
    counter.write_text("oom_kill 3\n")  # an earlier victim, which this kernel outlived
    die(doomed)
    [message] = deaths(started(machine))
    assert message.startswith("The last kernel stopped in cell 2 (which starts with `os.kill(")
    assert "RAM" not in message


def test_a_crash_has_its_stack_and_a_workers_crash_is_not_the_kernels(machine, counter):
    doomed = started(machine)
    doomed.run("import ctypes\ndef load_batch(): ctypes.string_at(0)")
    doomed.start("load_batch()")
    doomed.manager.provisioner.process.wait(60)
    kernel = started(machine)
    [message] = deaths(kernel)
    assert "crashed in cell 3 (which starts with `load_batch()`)" in message
    assert "Segmentation fault" in message
    assert "string_at (ctypes/__init__.py" in message
    assert "called from load_batch (a cell, line 2)" in message
    assert "called from the top level (a cell, line " in message
    kernel.start("import ctypes\nif not os.fork(): ctypes.string_at(0)\nos.wait(); os.kill(os.getpid(), 9)")
    kernel.manager.provisioner.process.wait(60)
    assert "left no trace" in deaths(started(machine))[0]
    assert len(list(machine.tmp.glob("nbenv*/crashes/*"))) == 1


def test_the_users_own_faulthandler_is_left_alone(machine):
    needs.posix()
    done = machine.with_variables(PYTHONFAULTHANDLER="1").process(machine.script("nbenv.setup(); os.abort()"))
    assert "Fatal Python error: Aborted" in done.stderr


def test_what_is_no_death(either_stack, counter):
    alive, idle, restarted = (started(either_stack) for _ in range(3))
    alive.start(HUNGRY)
    restarted.start("time.sleep(98)")
    restarted.wait_until(lambda: all(source in journal_text(either_stack.cwd) for source in ("df =", "sleep(98)")))
    kill(idle)
    restarted.manager.request_shutdown(restart=True)  # too busy to obey, it is then killed
    restarted.wait_until(lambda: '"how":"ended"' in journal_text(either_stack.cwd))
    kill(restarted)
    counter.write_text("oom_kill 9\n")
    kernel = started(either_stack)
    assert deaths(kernel) == []
    assert kernel.value("[run.ending for run in env.runs()]") == ["running", "stopped", "ended", "running"]


def test_each_notebook_is_told_of_its_own_run_even_behind_later_ones(machine, counter):
    def set_up(name):
        (machine.cwd / name).touch()
        return started(machine.with_variables(JPY_SESSION_NAME=str(machine.cwd / name)))

    die(set_up("train.ipynb"))
    machine.run("[nbenv.setup(name, show=False) for name in ('mnist', 'other') * 4]; tell(None)")
    other = set_up("plots.ipynb")
    assert deaths(other) == []
    assert "Ready" in other.first.text
    table = other.run("env.runs()[:1]").text
    assert "Notebook" in table
    assert " train.ipynb  killed" in table
    assert "plots.ipynb" in other.run("env.runs()").html
    assert deaths(set_up("train.ipynb"))[0].startswith("The last kernel of train.ipynb stopped in cell 2")


def test_a_restart_of_a_kernel_that_cannot_answer_is_no_death(either_stack, counter):
    stuck = started(either_stack)
    stuck.run(
        "signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print)); time.sleep(0.3)"
    )  # a handler that came and went
    stuck.start("open('stuck', 'w').close(); sum(range(10**12))")
    stuck.wait_until((either_stack.cwd / "stuck").exists)
    kill(stuck, signal.SIGTERM)  # which is what Jupyter sends once its request has had no answer
    kernel = started(either_stack)
    assert deaths(kernel) == []
    assert "Ready" in kernel.first.text
    assert "stopped by SIGTERM" in kernel.first.text
    assert "may have been a restart" in kernel.first.text
    assert kernel.value("[env.runs()[0].ending, env.runs()[0].cells[-1].status]") == ["terminated", "interrupted"]


def test_a_script_is_one_run_and_only_rank_zero_keeps_it(machine, counter):
    script = machine.script("""
        import multiprocessing
        def worker(): nbenv.setup("mnist", show=False)
        nbenv.setup("mnist", show="again" in sys.argv); nbenv.setup("mnist", show=False)
        child = multiprocessing.get_context("fork").Process(target=worker); child.start(); child.join()
        if "kill" in sys.argv: os.kill(os.getpid(), 9)
    """)
    machine.process(script)
    machine.process(script, "kill")
    listed = json.loads(machine.cli("runs", "mnist", "--json").stdout)
    assert [(run["ending"], run["script"], run["cells"]) for run in listed] == [
        ("ended", script.name, []),
        ("killed", script.name, []),
    ]
    assert machine.run("tell(nbenv.setup('mnist').problems)") == []
    assert f"The last run of {script.name} stopped" in machine.process(script, "again").stdout
    machine.with_variables(WORLD_SIZE="2", RANK="1", LOCAL_RANK="1").process(script)
    assert machine.cli("runs", "mnist").stdout.count(".py") == 5  # four rows, and the note on the death
    refused = machine.cli("runs", "typo")
    assert refused.returncode == 1
    assert "No run has been recorded" in refused.stderr


def new_runtime(colab):
    colab.close()
    (colab.control / "pid").unlink()
    os.rename(colab.tmp, colab.folder / f"lost-{time.time()}")
    colab.tmp.mkdir()
    return started(colab)


def test_a_runtime_that_vanished_is_told_and_an_idle_one_is_not(colab):
    kernel = started(colab)
    kernel.run("import nbenv._record.run_writer as run; run._COPY_AFTER = 1")
    kernel.start(HUNGRY)
    kernel.wait_until(lambda: "df =" in journal_text(colab.my_drive))
    kernel = new_runtime(colab)
    [message] = deaths(kernel)
    assert "last heard from at 20" in message
    assert "in cell 3 (which starts with `df =" in message
    kernel.run("last = 1")
    kernel.wait_until(lambda: '"source":"last = 1","started"' in journal_text(colab.my_drive).rpartition('["cell"')[2])
    kernel = new_runtime(colab)
    assert deaths(kernel) == []
    assert kernel.value("[run.ending for run in env.runs()]") == ["vanished", "stopped", "running"]


def test_no_hook_waits_for_drive(colab):
    kernel = started(colab)
    kernel.run("from google.colab import drive; drive.signal_daemon(signal.SIGSTOP)")
    for _ in range(3):
        kernel.finish(kernel.start("time.sleep(0.3)"), timeout=20)
    assert kernel.value("len(env.cells())") == 5


def test_a_restart_inside_a_loop_is_no_death_either(either_stack, counter):
    stuck = started(either_stack)
    stuck.run("for step in env.loop(range(2)): pass")  # whose handler has come and gone
    stuck.start("for epoch in env.loop(range(3)):\n    os.mkdir('stuck'); sum(range(10**12))")
    stuck.wait_until((either_stack.cwd / "stuck").exists)
    stuck.manager.provisioner.process.terminate()  # which the loop's handler never gets to answer
    stuck.wait_until(lambda: any(file.stat().st_size for file in either_stack.tmp.glob("nbenv*/crashes/*")))
    kill(stuck)
    kernel = started(either_stack)
    assert deaths(kernel) == []
    assert "may have been a restart" in kernel.first.text


def opened(machine, name):
    """A kernel for a notebook, which has not run its first cell yet."""
    (machine.cwd / name).touch()
    return machine.with_variables(JPY_SESSION_NAME=str(machine.cwd / name)).kernel()


@pytest.mark.parametrize("renamed", ["before setup()", "after setup()"])
@pytest.mark.parametrize("sibling", ["plots.ipynb", "Untitled.ipynb"])
def test_a_notebook_keeps_its_runs_through_a_rename(machine, counter, renamed, sibling):
    doomed = opened(machine, "Untitled.ipynb")
    if renamed == "after setup()":
        doomed.run(FIRST_CELL, cell_id="train")
    (machine.cwd / "Untitled.ipynb").rename(machine.cwd / "train.ipynb")
    doomed.run(FIRST_CELL, cell_id="train")
    die(doomed)
    (other := opened(machine, sibling)).run(FIRST_CELL, cell_id="plots")
    assert deaths(other) == []
    (machine.cwd / sibling).rename(machine.cwd / "figures.ipynb")  # whose run must not stand for ours now
    (kernel := opened(machine, "train.ipynb")).run(FIRST_CELL, cell_id="train")
    assert deaths(kernel)[0].startswith("The last kernel of train.ipynb stopped")
    assert kernel.value("[run.ending for run in env.runs()]") == ["running", "killed", "running"]


def test_a_copy_of_a_renamed_notebook_is_not_told(machine, counter):
    (machine.cwd / "Untitled.ipynb").write_text('{"cells": [{"id": "same"}]}')
    (doomed := opened(machine, "Untitled.ipynb")).run(FIRST_CELL, cell_id="same")
    (machine.cwd / "Untitled.ipynb").rename(machine.cwd / "train.ipynb")
    die(doomed)
    (copy := opened(machine, "train-Copy1.ipynb")).run(FIRST_CELL, cell_id="same")
    assert deaths(copy) == []
    (machine.cwd / "moved").mkdir()
    (machine.cwd / "train.ipynb").rename(machine.cwd / "moved/train.ipynb")
    (kernel := opened(machine, "moved/train.ipynb")).run(FIRST_CELL, cell_id="same")
    assert len(deaths(kernel)) == 1


def next_panel(machine, *cells):
    kernel = started(machine)
    kernel.run("import sys, nbenv._record.run_writer as writer; writer._LONG_SECONDS = 0")
    for cell in cells:
        kernel.attempt(cell)
    kernel.start("exit()", store_history=False)
    kernel.manager.provisioner.process.wait(60)
    return started(machine).first.text


def test_a_long_cell_that_ends_in_sys_exit_is_news(machine):
    assert "SystemExit: no data" in next_panel(machine, "sys.exit('no data')")
    assert "Last run" not in next_panel(machine, "sys.exit(0)")


UNATTENDED = "with env.unattended():\n    "


def test_a_program_that_fails_in_an_unattended_block_is_news(either_stack):
    needs.posix()
    (either_stack.cwd / "train.sh").write_text("exit $1")
    block = "def train(status):\n    !env sh train.sh {status}\n" + UNATTENDED + "train(3); train(0)\n    !true"
    told = " ".join(next_panel(either_stack, block, UNATTENDED + "plot = 1").split())
    assert "It failed in cell 3" in told
    assert "Exit status 3, from !env sh train.sh {status}" in told


@pytest.mark.parametrize(
    "cells",
    [
        [UNATTENDED + "!mkdir mnist"],
        [UNATTENDED + "for attempt in range(2):\n        !sh -c 'test -e ok || ! touch ok'"],
        [UNATTENDED + "!sh -c 'test -e ok || ! touch ok'"] * 2,
        [UNATTENDED + "!sh -c false", FIRST_CELL],  # whose panel has told of it
    ],
)
def test_a_harmless_line_or_one_that_has_worked_since_is_not(machine, cells):
    needs.posix()
    assert "Last run" not in next_panel(machine, *cells)
