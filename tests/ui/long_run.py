"""Six hours and 200 cells, put into a kernel's run record by hand."""

SIX_HOURS = """
import math, random, time, nbenv
from nbenv._session import current_session
from nbenv._record.sampling.timeline import Timeline
env = nbenv.setup("mnist", show=False)
watcher, dice, GIB = current_session().record.cell_watcher, random.Random(0), 1 << 30
timeline, now = Timeline(), time.time() - 6 * 3600 - 5
lengths = [{40: 60, 90: 130, 160: 90}.get(n) or dice.uniform(0.05, 1.5) for n in range(200)]
for number, length in enumerate(lengths):
    seconds, trains = length / sum(lengths) * 6 * 3600, length > 2
    watcher.cells.append({
        "number": number + 1, "started": now, "seconds": seconds * 0.98, "ram_peak": 5 * GIB,
        "source": f"trainer.train(epochs={length})" if trains else "<b>plot</b>(x, y) & '$a$'",
        "status": "error" if number in (41, 120) else "ok", "gpu_percent": 90, "gpu_memory_peak": 9 * GIB,
        **({"verdict": "The GPU waited for the CPU: it was 22% busy, while 1.9 of 2 cores worked."} if number == 40 else {}),
    })
    for tick in range(0, int(seconds), 5):
        load = (22 if number == 40 else 90) * trains + dice.random() * 6
        timeline.add({
            "time": now + tick, "gpu_percent": load, "gpu_memory": (1 + 10 * trains) * GIB,
            "cpu_percent": 95 if number == 40 else 20 + 30 * dice.random(), "ram": (2 + number / 25 + math.sin(tick / 200) ** 2) * GIB,
        })
        if trains and tick % 900 == 895:
            watcher.saves.append({"step": tick, "time": now + tick})
    now += seconds
watcher.timeline = timeline
"""
