"""Runs a script's runs, and then its checks, each time in a fork: a new process that has paid for the imports."""

import os
import signal
import sys
import traceback
import warnings

import nbenv

STEPS = 7


def in_a_fork(work):
    """Returns the exit code, which is negative for a signal. No framework may have run before."""
    sys.stdout.flush()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        work()
        sys.stdout.flush()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def train(run, seed, first, last):
    """Resumes a run, which must be at step `first`, and takes it to `last`. Returns its losses and its result.

    A run is a function of a seed. It returns the state, a function that takes a step and returns the loss, a function
    that returns the result, and any options.
    """
    state, step, result, *options = run(seed)
    losses = []
    env = nbenv.setup("p", show=False, record=False)
    checkpoints = env.checkpoints(state | {"losses": losses}, folder=run.__name__, **dict(*options))
    assert checkpoints.restore() == first
    for number in range(first, last):
        losses.append(step())
        checkpoints.save(number + 1)
    return losses, result()


def unbroken(run):
    _, step, result, *_ = run(0)
    return [step() for _ in range(STEPS)], result()


def killed_twice(runs):
    """Checks that each run ends as an unbroken one does. A resumed one starts from another seed."""

    def until(seed, first, last):
        for run in runs:
            train(run, seed, first, last)
        os.kill(os.getpid(), signal.SIGKILL)

    def finish():
        for run in runs:
            resumed, expected = train(run, 2, 5, STEPS), unbroken(run)
            assert resumed == expected, f"{run.__name__}: {resumed} is not {expected}"
            assert len(set(resumed[0])) == STEPS
            print("passed", run.__name__)

    assert in_a_fork(lambda: until(0, 0, 2)) == in_a_fork(lambda: until(1, 2, 5)) == -signal.SIGKILL
    assert in_a_fork(finish) == 0


def main(namespace):
    """Takes the functions whose names start with `run_` and `check_`, or those of them that the command names."""
    warnings.filterwarnings("error", "nbenv")

    def named(prefix):
        return [
            each for name, each in namespace.items() if name.startswith(prefix) and name in (sys.argv[1:] or [name])
        ]

    if runs := named("run_"):
        killed_twice(runs)
    for check in named("check_"):
        check()
        print("passed", check.__name__)
