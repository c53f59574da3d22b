"""What the hint under a traceback costs, in fresh kernels that have Colab's 700 distributions.

    python -m benchmarks.hints [ROUNDS]

A time is that of the whole hook for the kernel's first error, so it includes importing nbenv's code for hints.
"""

import os
import shutil
import statistics
import sys

from benchmarks.common import new_machine, print_hardware, verdict
from tests.rig.machine import Machine

FIRST_CELL = """
import time, nbenv
from nbenv._session import current_session
env = nbenv.setup("mnist", show=False)
events = get_ipython().events.callbacks["post_run_cell"]
events.insert(0, lambda result: clock.append(time.perf_counter()))
events.append(lambda result: clock.append(time.perf_counter()))
clock = []
"""
SETTLE = "time.sleep(1.5)"  # the run record does
WORKED = "import corpora; corpora.load('corpus')"
DIES = """
import concurrent.futures, multiprocessing, os
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
def double(x): return 2 * x
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    pool.submit(double, 1).result()
"""
# The failing cell, and the words that its hint must have.
CELLS = {
    "a typo": ("pritn(1)", ""),
    "a misspelt import": ("import nunpy", ""),
    "a name that the other package lacks": ("import dropped", "does not have"),
    "a keyword that it does not take": ("import calls", "does not take"),
    "an unmet requirement": ("import strict", "%pip install"),
    "a call that worked with another version": (WORKED, "This cell worked"),
    "the user's own slip, inside a package": ("import corpora; corpora.load(None)", ""),
    "a cut file": ("import zipfile; zipfile.ZipFile('cut.zip')", "is cut off"),
    "a worker that has died": (DIES, "do not have `double`"),
}


def crowd(machine: Machine) -> Machine:
    """Installs Colab's packages, each with a list of 300 files, and a hub whose module is not named after it."""
    machine.bare().install_image("gpu")
    for record in machine.site.glob("*.dist-info/RECORD"):
        name = record.parent.name.partition("-")[0]
        with record.open("a") as file:
            file.writelines(f"{name}/part/file{number}.py,sha256={'x' * 43},1000\n" for number in range(300))
    machine.install("zz-models", "2.0", files={"hub.py": "def fetch(): pass"})
    machine.install("dropped", "1.0", files={"dropped.py": "from hub import cached"})
    machine.install("calls", "1.0", files={"calls.py": "import hub; hub.fetch(token=1)"})
    machine.install("strict", "1.0", requires=["zz-models<2"], files={"strict.py": "from hub import cached"})
    (machine.cwd / "cut.zip").write_bytes(b"PK\x03\x04" + bytes(100_000))
    machine.install("corpora", "1.0", files={"corpora.py": "def load(name): pass"})
    kernel = machine.kernel()
    for cell in (FIRST_CELL, SETTLE, WORKED, *["pass"] * 200, "current_session().record.close()"):
        kernel.run(cell)
    machine.close()
    shutil.rmtree(machine.site / "corpora-1.0.dist-info")
    machine.install("corpora", "2.0", requires=["numpy", "pandas"], files={"corpora.py": "def load(name): int(name)"})
    for record in machine.site.glob("*.dist-info"):
        os.utime(record, (1, 1))
    [journal] = machine.cwd.glob("mnist/.nbenv/runs/*")
    for number in range(20):
        shutil.copy(journal, journal.with_stem(f"20260101-000000-{number:07}"))
    return machine


def seconds_for(machine: Machine, cell: str, words: str) -> float:
    kernel = machine.kernel()
    kernel.run(FIRST_CELL)
    kernel.run(SETTLE)
    hint = kernel.attempt(cell).text
    assert words in hint, hint
    assert bool(hint) == bool(words), hint
    seconds: float = kernel.value("clock[-1] - clock[-2]")
    os.unlink(kernel.value("current_session().record.run._writer.path"))  # or these runs would hide the earlier ones
    machine.close()
    return seconds


def main(rounds: int) -> None:
    print_hardware()
    with new_machine() as machine:
        crowd(machine)
        for what, (cell, words) in CELLS.items():
            median = statistics.median(seconds_for(machine, cell, words) for _ in range(rounds))
            verdict(f"The hint for {what}", median * 1000, " ms", at_most=100)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
