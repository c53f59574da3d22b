"""What the run record costs, beside ipython-memory-usage, in real kernels with one stand-in GPU.

python -m benchmarks.run_record
"""

import random
import statistics
import time

import psutil

from benchmarks.common import new_machine, print_hardware, verdict
from tests.rig.kernel import Kernel

KERNELS = {
    "no record": "import nbenv; env = nbenv.setup(show=False, record=False)",
    "nbenv": "import nbenv; env = nbenv.setup(show=False)",
    "ipython-memory-usage": "%load_ext ipython_memory_usage\n%imu_start",
}
TOOLS = """
import psutil, time
def share(seconds):
    start = time.process_time(); time.sleep(seconds); return (time.process_time() - start) / seconds * 100
def rss(): return psutil.Process().memory_info().rss / 2**20
"""
# The events alone: IPython's own history of 100,000 cells would hide the record's memory.
MANY_CELLS = """
from types import SimpleNamespace
info = SimpleNamespace(raw_cell="loss = model(batch).mean()", store_history=True)
def cells(count):
    for _ in range(count):
        get_ipython().events.trigger("pre_run_cell", info)
        get_ipython().events.trigger("post_run_cell", SimpleNamespace(info=info))
    return rss()
"""


def trivial_cell_ms(kernel: Kernel) -> float:
    start = time.perf_counter()
    kernel.run("x = 1")
    return (time.perf_counter() - start) * 1000


def idle_share(kernel: Kernel, seconds: float) -> float:
    process = psutil.Process(kernel.manager.provisioner.process.pid)
    time.sleep(1)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds * 100


def main() -> None:
    print_hardware()
    with new_machine() as machine:
        kernels = {name: machine.with_gpus().kernel() for name in KERNELS}
        for name, kernel in kernels.items():
            kernel.run(TOOLS)
            kernel.run(KERNELS[name])
            kernel.run("time.sleep(1)")
        # In random order, since the cell that follows ipython-memory-usage's sleep finds the processor's caches cold.
        orders = (random.sample(list(kernels), len(kernels)) for _ in range(1000))
        rounds = [{name: trivial_cell_ms(kernels[name]) for name in order} for order in orders]
        ms = {name: statistics.median(each[name] for each in rounds) for name in kernels}
        busy = {name: float(kernel.run("print(share(30))").stdout.split()[0]) for name, kernel in kernels.items()}
        idle = {name: idle_share(kernel, 30) for name, kernel in kernels.items()}
        for name in list(kernels)[1:]:
            is_ours = name == "nbenv"
            verdict(
                f"{name}: added to a trivial cell", ms[name] - ms["no record"], " ms", at_most=1.5 if is_ours else None
            )
            verdict(
                "  share of a core in a cell", busy[name] - busy["no record"], "%", at_most=0.3 if is_ours else None
            )
            verdict("  share of a core while idle", idle[name] - idle["no record"], "%")
        ours, without = kernels["nbenv"], kernels["no record"]
        verdict("nbenv: memory, with 1,000 cells", ours.value("rss()") - without.value("rss()"), " MiB", at_most=3)
        ours.run(MANY_CELLS)
        early, late = ours.value("[cells(10_000), cells(90_000)]")
        verdict("  added from cell 10,000 to 100,000", late - early, " MiB", at_most=0.5)


if __name__ == "__main__":
    main()
