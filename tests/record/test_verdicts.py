import random

import pytest

from nbenv._machine.hardware.sensor import Chip, Limits
from nbenv._record.cell_samples import CellSamples
from nbenv._record.sampling.sampler import Round
from nbenv._record.sampling.timeline import POINTS, Timeline

GIB = 1 << 30
T4 = Chip("gpu0", "GPU 0", "T4", 15 * GIB, True)


def sampled(row, chips=(T4,), cores=4, held=frozenset()):
    samples = CellSamples(Limits(cores, 16 * GIB, None, "/", None, chips))
    for second in range(1, 30, 2):
        samples.add(Round(second, {"time": second, "gpu0_memory_used": GIB, **row}, {}, {}, {}, held))
    return samples


@pytest.mark.parametrize(
    ("row", "busy_cores", "options", "words"),
    [
        ({"gpu0_percent": 95}, 1.0, {}, None),
        ({"gpu0_percent": 12}, 2.0, {}, "The GPU waited for the CPU: it was 12% busy, while 2.0 of 4 cores"),
        ({"gpu0_percent": 0}, 3.5, {}, "The GPU was never used"),
        ({"gpu0_percent": 0}, 0.01, {}, None),
        ({"gpu0_percent": None}, 3.5, {}, None),
        ({"gpu0_percent": 0}, 3.5, {"chips": (T4._replace(visible=False),)}, None),
        ({}, 1.0, {"chips": ()}, "One core did all the work"),
        ({}, 1.0, {"chips": (), "cores": 1}, None),
        ({}, 3.8, {"chips": ()}, None),
        ({"gpu0_percent": 5, "disk_read": 5 << 20}, 0.1, {}, "It waited on reads: 5 MiB a second"),
        ({"disk_read": 200 << 10, "io_wait_percent": 60}, 0.1, {}, "It waited on reads"),
        ({"disk_read": 2 << 10, "io_wait_percent": 60}, 0.1, {}, None),
        ({"gpu0_percent": 95, "disk_read": 500 << 20}, 0.3, {}, None),
        ({"gpu0_percent": 99, "gpu0_throttled": 1}, 1.0, {}, "throttled by heat, in 100%"),
        ({"gpu0_percent": 99, "gpu0_throttled": 2}, 1.0, {}, None),
    ],
)
def test_a_verdict_needs_its_evidence(row, busy_cores, options, words):
    samples = sampled(row, **options)
    verdict = samples.verdict(30, 30 * busy_cores)
    assert words in verdict if words else verdict is None
    assert samples.verdict(5, 5 * busy_cores) is None


def test_a_burst_of_reads_before_a_sleep_is_no_waiting_on_reads():
    samples = CellSamples(Limits(4, 16 * GIB, None, "/", None, ()))
    for second in range(1, 30, 2):
        samples.add(Round(second, {"time": second, "disk_read": 30 << 20 if second < 8 else 0}, {}, {}, {}, set()))
    assert samples.mean("disk_read") > 5 << 20
    assert samples.verdict(30, 6) is None


def test_a_reading_held_from_an_earlier_cell_is_not_this_ones():
    assert "ram_own" in sampled({"ram_own": GIB}).peaks
    assert "ram_own" not in sampled({"ram_own": GIB}, held={"ram_own"}).peaks


@pytest.mark.parametrize("seed", range(3))
def test_thinning_is_bounded_even_and_keeps_each_peak_in_its_place(seed):
    timeline, spike, hours = Timeline(), random.Random(seed).randrange(6 * 3600), 6 * 3600
    for second in range(hours):
        timeline.add({"time": 1.79e9 + second, "ram": 99 if second == spike else 1})
    [peak] = [point["time"] - 1.79e9 for point in timeline.points if point["ram"] == 99]
    assert POINTS / 2 <= len(timeline.points) <= POINTS
    assert 0 <= spike - peak <= 2 * hours / POINTS
