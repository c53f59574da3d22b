"""What the dashboard costs, in real kernels over the stand-in NVIDIA library.

python -m benchmarks.dashboard [PAIRS]
"""

import statistics
import sys

from benchmarks.common import new_machine, print_hardware, verdict
from tests.ui.long_run import SIX_HOURS

SHARE = """
import time
def share(seconds):
    start = time.process_time(); time.sleep(seconds); return (time.process_time() - start) / seconds * 100
"""
# Ten minutes of history, with loads that jump about: a flat line is cheaper to draw and to send.
FULL_CHARTS = """
display(d := nbenv.dashboard()); time.sleep(2); d._toggle()
d._opened -= 600; d._series._timeline = Timeline()
for ago in range(600, 0, -1):
    taken = current_session().sampler().read()
    taken.row.update({name: dice.uniform(0, 100) for name in taken.row if name.endswith("percent")})
    taken.row["time"] = time.time() - ago
    d._series._add(taken)
"""
VIEWS = {"the whole run": "d._toggle()", "the last five minutes": "d._zoom(); d._toggle()"}
SECONDS = 120  # one turn of its slowest redrawing
TRAINING = """
import random, time, torch, nbenv
model = torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
optimizer, x, y = torch.optim.Adam(model.parameters()), torch.randn(128, 784), torch.randint(10, (128,))
def steps_a_second(seconds):
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        optimizer.zero_grad(); torch.nn.functional.cross_entropy(model(x), y).backward(); optimizer.step(); steps += 1
    return steps / (time.perf_counter() - start)
optimizer.param_groups[0]["lr"] = 0  # so that every step does the same sums
display(d := nbenv.dashboard(interval=0.02)); steps_a_second(4)
def speed(live):
    d._series.run(1) if live else d._series.pause()
    return steps_a_second(0.99)  # one sample falls in each live block
def slowdown():
    speeds = {live: speed(live) for live in random.sample([True, False], 2)}
    return (1 - speeds[True] / speeds[False]) * 100
pairs = []
"""
ONE_SAMPLE = """
    import statistics, time, gpustat, nvitop
    from nbenv._session import current_session
    from nbenv._record.sampling.live_series import LiveSeries

    def ms(call):
        times = []
        for _ in range(9):
            time.sleep(1.05)  # past any cache of theirs or ours
            start = time.perf_counter(); call(); times.append(time.perf_counter() - start)
        return statistics.median(times) * 1000
    tell([ms(LiveSeries(current_session().sampler()).sample), ms(nvitop.take_snapshots), ms(gpustat.new_query)])
"""
MANY_SAMPLES = """
    import psutil
    from nbenv._session import current_session
    from nbenv._record.sampling.live_series import LiveSeries

    sampler, sizes = LiveSeries(current_session().sampler()), []
    for count in (10_000, 90_000):
        for _ in range(count):
            sampler.sample()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    tell(sizes)
"""


def share_and_traffic(gpus: int, view: str) -> tuple[float, float]:
    """Percent of one core, and kB sent a second, with the record on and six hours behind it."""
    with new_machine() as machine:
        kernel = machine.with_gpus(f"gpus={gpus}").kernel()
        for code in (SHARE, "without = share(20)", SIX_HOURS, FULL_CHARTS, VIEWS[view], "time.sleep(2)"):
            kernel.run(code)
        before = kernel.bytes_received
        kernel.finish(kernel.start(f"percent = share({SECONDS}) - without"), timeout=2 * SECONDS)
        sent = (kernel.bytes_received - before) / SECONDS / 1000
        return kernel.value("percent"), sent


def main(pair_count: int) -> None:
    print_hardware()
    for gpus, target in ((1, 0.5), (8, 1)):
        for view in VIEWS:
            percent, sent = share_and_traffic(gpus, view)
            verdict(f"share of one core, {gpus} GPU, {view}", percent, "%", at_most=target)
            verdict("  sent a second", sent, " kB", at_most=20)
    with new_machine() as machine:
        kernel = machine.with_gpus().kernel()
        kernel.run(TRAINING)
        for _ in range(pair_count):
            kernel.run("pairs.append(slowdown())")
        pairs = kernel.value("pairs")
        verdict(f"slowdown of a torch loop, mean of {len(pairs)} pairs", statistics.mean(pairs), "%", at_most=2)
        verdict("  its standard error", statistics.stdev(pairs) / len(pairs) ** 0.5, "%")
    with new_machine() as machine:
        for name, ms in zip(("nbenv", "nvitop", "gpustat"), machine.with_gpus("gpus=8").run(ONE_SAMPLE), strict=True):
            verdict(f"one sample of 8 GPUs, {name}", ms, " ms")
        early, late = machine.with_gpus().run(MANY_SAMPLES)
        verdict("memory added from sample 10,000 to 100,000", late - early, " MiB", at_most=1)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
