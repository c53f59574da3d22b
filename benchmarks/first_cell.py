"""The first cell in fresh kernels, beside release 0.3, the floor and the tools that it replaces.

    python -m benchmarks.first_cell [ROUNDS]

A time runs from sending the cell to the kernel's reporting idle. Rounds are interleaved. The release is taken from
the repository's history.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.common import new_machine, print_hardware, verdict
from tests.rig.envs import REPO
from tests.rig.machine import Machine

RELEASE = "5500704"
FLOOR = "import ipywidgets\ndisplay(ipywidgets.HTML('floor'))"
PANEL = "import nbenv\nenv = nbenv.setup('mnist')"


def plain(machine: Machine) -> Machine:
    return machine


def like_colab(machine: Machine) -> Machine:
    return machine.with_gpus().install_image("gpu")


def as_released(machine: Machine) -> Machine:
    archive, folder = machine.folder / "release.tar", machine.folder / "release"
    subprocess.run(["git", "archive", "--output", archive, RELEASE, "nbenv"], cwd=REPO, check=True)
    shutil.unpack_archive(archive, folder)
    return machine.with_variables(PYTHONPATH=machine.environ["PYTHONPATH"].replace(str(REPO), str(folder)))


def crowded(machine: Machine) -> Machine:
    for number in range(6300):
        machine.install(f"filler{number}", "1.0", files={})
    return like_colab(machine)


def with_earlier_runs(machine: Machine) -> Machine:
    machine.run("nbenv.setup('mnist', show=False); tell(None)")
    [journal] = machine.cwd.glob("mnist/.nbenv/runs/*")
    for number in range(99):
        shutil.copy(journal, journal.with_stem(f"20260101-000000-{number:07}"))
    return machine


CELLS: dict[str, tuple[str, Callable[[Machine], Machine]]] = {
    "floor": (FLOOR, plain),
    "nbenv": (PANEL, plain),
    "0.3": (PANEL, as_released),
    "nbenv, 100 earlier runs": (PANEL, with_earlier_runs),
    "nbenv, text": ("import nbenv\nenv = nbenv.setup('mnist', show='text')", plain),
    "MLEnv": (
        "from ml_indie_tools.env_tools import MLEnv\nenv = MLEnv()\nenv.init_paths('mnist')\nprint(env.describe())",
        lambda machine: machine.with_packages("replaced"),
    ),
    "%watermark": ("%load_ext watermark\n%watermark", plain),
    "scooby": ("import scooby\nscooby.Report()", plain),
    "session-info2": ("from session_info2 import session_info\nsession_info()", plain),
    "floor, GPU, 700 distributions": (FLOOR, like_colab),
    "nbenv, GPU, 700 distributions": (PANEL, like_colab),
    "0.3, GPU, 700 distributions": (PANEL, lambda machine: as_released(like_colab(machine))),
    "nbenv, GPU, 7,000 distributions": (PANEL, crowded),
}
SUMMARY = "nbenv, until its summary shows"
ON_COLAB = "GPU, 700 distributions"
RSS = "__import__('psutil').Process().memory_info().rss / 2**20"


def time_cell(machine: Machine, code: str) -> tuple[float, float, float]:
    """Milliseconds until the end and until the first output, and MiB added."""
    kernel = machine.kernel()
    before = kernel.value(RSS)
    time.sleep(0.3)
    start = time.perf_counter()
    cell = kernel.run(code)
    elapsed = time.perf_counter() - start
    added = kernel.value(RSS) - before
    machine.close()
    return elapsed * 1000, ((cell.first_shown or start) - start) * 1000, added


def time_command(machine: Machine, *arguments: str) -> float:
    start = time.perf_counter()
    machine.process(*arguments).check_returncode()
    return (time.perf_counter() - start) * 1000


def print_ratios(ms: dict[str, float]) -> None:
    like_colabs = ms[f"nbenv, {ON_COLAB}"]
    verdict("nbenv / 0.3", ms["nbenv"] / ms["0.3"], "x", at_most=1.4)
    verdict(f"nbenv / 0.3, {ON_COLAB}", like_colabs / ms[f"0.3, {ON_COLAB}"], "x", at_most=1.4)
    verdict("nbenv / floor", ms["nbenv"] / ms["floor"], "x")
    verdict("its summary / floor", ms[SUMMARY] / ms["floor"], "x")
    verdict("nbenv / floor, 100 earlier runs", ms["nbenv, 100 earlier runs"] / ms["floor"], "x")
    verdict("MLEnv / nbenv", ms["MLEnv"] / ms["nbenv"], "x")
    verdict(f"nbenv / floor, {ON_COLAB}", like_colabs / ms[f"floor, {ON_COLAB}"], "x")
    verdict("7,000 distributions / 700", ms["nbenv, GPU, 7,000 distributions"] / like_colabs, "x", at_most=10)
    verdict("nbenv as text / %watermark", ms["nbenv, text"] / ms["%watermark"], "x")
    verdict("accelerate env / nbenv report", ms["accelerate env"] / ms["nbenv report"], "x")


def main(rounds: int) -> None:
    print_hardware()
    scripts = os.path.dirname(sys.executable)
    commands = {"nbenv report": (f"{scripts}/nbenv", "report"), "accelerate env": (f"{scripts}/accelerate", "env")}
    with ExitStack() as stack:
        machines = {name: prepare(stack.enter_context(new_machine())) for name, (_, prepare) in CELLS.items()}
        samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in (*CELLS, *commands)}
        for _ in range(rounds + 1):
            for name, (code, _prepare) in CELLS.items():
                samples[name].append(time_cell(machines[name], code))
            for name, arguments in commands.items():
                samples[name].append((time_command(machines["nbenv"], *arguments), 0, 0))
    medians, fastest, mib = {}, {}, {}
    for name, runs in samples.items():
        times, firsts, sizes = zip(*runs[1:], strict=True)  # the first round compiles bytecode and fills the page cache
        medians[name], fastest[name], mib[name] = statistics.median(times), min(times), statistics.median(sizes)
        if name == "nbenv":
            medians[SUMMARY], fastest[SUMMARY] = statistics.median(firsts), min(firsts)
            print(f"{SUMMARY:<34}{medians[SUMMARY]:7.0f} ms  ({min(firsts):.0f} to {max(firsts):.0f})")
        memory = f"{mib[name]:7.1f} MiB" if name in CELLS else ""
        print(f"{name:<34}{medians[name]:7.0f} ms  ({min(times):.0f} to {max(times):.0f}){memory}")
    print()
    verdict("memory that nbenv adds", mib["nbenv"], " MiB", at_most=10)
    verdict(f"memory that nbenv adds, {ON_COLAB}", mib[f"nbenv, {ON_COLAB}"], " MiB", at_most=15)
    # On a shared machine the medians of two cells can fall in different spells of speed. The fastest runs rarely do.
    for title, ms in (("By the medians", medians), ("By the fastest runs", fastest)):
        print(f"\n{title}")
        print_ratios(ms)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
