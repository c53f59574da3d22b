"""Sensors over made-up files, and the sums that are done with their readings."""

import itertools
import threading
import time

import pytest

from nbenv._base import threads
from nbenv._machine.devices.started_frameworks import Notes
from nbenv._machine.hardware.sensor import Chip, Limits, single
from nbenv._record.sampling import live_series
from nbenv._record.sampling.energy import EnergyTotals
from nbenv._record.sampling.instruments import discover
from nbenv._record.sampling.live_series import LiveSeries, live_warnings
from nbenv._record.sampling.sampler import Reader, Sampler
from nbenv._ui.live_tiles import Sparklines, snapshot_html
from tests.machine.gallery import GALLERY
from tests.rig import needs, parts
from tests.rig.parts import GIB
from tests.rig.tree import TreeSystem, write_files


def sampler_over(root, files, variables=None, **options):
    needs.linux()
    needs.no_accelerator()
    write_files(root, files)
    return LiveSeries(Sampler(discover(TreeSystem(root, variables or {}, **options)), Notes()))


@pytest.mark.parametrize(
    ("name", "expected", "counted"),
    [
        ("mi300x", {"gpu3_percent": 55, "gpu3_memory_used": GIB // 4, "gpu3_temperature": 61, "power": 560}, "4 GPUs"),
        ("jetson", {"gpu0_percent": 42.5, "gpu0_temperature": 48.5, "power": 7}, "VDD_IN"),
        ("mac", {"gpu0_percent": 17, "gpu0_memory_used": 2 * GIB}, None),
        ("limited-container", {"ram_used": GIB}, None),
    ],
)
def test_the_gallery(tmp_path, name, expected, counted):
    example = GALLERY[name]
    snapshot = sampler_over(tmp_path, example.files, example.variables, **example.system).sample()
    assert {key: snapshot.recent[-1][key] for key in expected} == pytest.approx(expected)
    html = snapshot_html(snapshot, "Live", 1, Sparklines())
    assert f"counts {counted}<" in html if counted else "so far" not in html


def test_cpu_is_measured_against_the_quota(tmp_path, monkeypatch):
    clock = [1000.0]
    files = GALLERY["limited-container"].files | {"/sys/fs/cgroup/cpu.stat": "usage_usec 0"}
    sampler = sampler_over(tmp_path, files, cores=96)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    assert sampler.sample().recent[-1]["cpu_percent"] is None
    clock[0] += 2
    write_files(tmp_path, {"/sys/fs/cgroup/cpu.stat": "usage_usec 4000000"})
    assert sampler.sample().recent[-1]["cpu_percent"] == pytest.approx(80)


def test_rapl_wraps_around(tmp_path):
    sampler = sampler_over(
        tmp_path,
        parts.linux() | parts.rapl(0, dram=True, microjoules=262143328850 - 10**6) | parts.rapl(1, name="psys"),
    )
    sampler.run(3600)
    sampler.sample()
    write_files(
        tmp_path, parts.rapl(0, dram=True, microjoules=2 * 10**6) | parts.rapl(1, name="psys", microjoules=10**8)
    )
    snapshot = sampler.sample()
    sampler.pause()
    assert snapshot.recent[-1]["energy"] == pytest.approx(6)
    assert "counts CPU and DRAM" in snapshot_html(snapshot, "Live", 1, Sparklines())


def test_energy():
    book = EnergyTotals()
    assert book.enter(0, {"a": 500}, {"b": 10}) is None
    assert (book.enter(2, {"a": 700}, {"b": 30}), book.joules) == (130, 240)
    book.enter(3, {}, {"b": 30})
    assert book.counted == ["b"]
    assert (book.enter(4, {"a": 900}, {"b": 30}), book.joules) == (130, 500)
    for reset in (5, 10**9):
        book.enter(5, {"a": reset}, {})
    book.interrupt()
    book.enter(99, {"a": 10**9 + 50}, {"b": 30})
    assert book.joules == 500


def test_the_history_is_bounded_and_covers_twelve_hours_evenly():
    record = live_series.History()
    for second in range(12 * 3600):
        record.add({"time": second, "load": 99 if second == 1001 else None if second % 2 else 1})
    times = [sample["time"] for sample in record.samples()]
    assert len(times) <= live_series.RECENT + live_series.OLDER
    assert (times[0], times[-1]) == (0, 12 * 3600 - 1)
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) <= 60
    assert (record.peaks["load"], record.lows["load"]) == (99, 1)


HEALTHY = {
    "ram_used": 8 * GIB,
    "disk_free": 50 * GIB,
    "gpu0_memory_used": 12 * GIB,
    "gpu0_percent": 90,
    "cpu_percent": 99,
}


@pytest.mark.parametrize(
    ("change", "seconds", "words"),
    [
        ({}, 60, None),
        ({"ram_used": 15 * GIB}, 1, "RAM is nearly gone"),
        ({"gpu0_memory_used": 15.5 * GIB}, 1, "nearly gone on GPU 0"),
        ({"disk_free": GIB}, 1, "Only 1.0 GiB of disk"),
        ({"gpu0_percent": 4}, 20, "GPU is mostly idle"),
        ({"gpu0_percent": 4}, 5, None),
        ({"gpu0_percent": 4, "cpu_percent": 20}, 60, None),
        (dict.fromkeys(HEALTHY) | {"cpu_percent": 99}, 60, None),
    ],
)
def test_hints(change, seconds, words):
    limits = Limits(2, 16 * GIB, 100 * GIB, "/", GIB, (Chip("gpu0", "GPU 0", "T4", 16 * GIB, True),))
    recent = [{"time": 1 + second, **HEALTHY, **(change if second >= 60 - seconds else {})} for second in range(60)]
    assert [words in hint for hint in live_warnings(limits, recent)] == [True] * bool(words)


def reader_of(*reads):
    return Reader([single(f"sensor{number}", read) for number, read in enumerate(reads)])


def test_rounds_share_a_thread_which_ends_when_they_do(monkeypatch):
    monkeypatch.setattr(threads, "_SPARE_SECONDS", 1.0)
    used = []
    reader = reader_of(lambda: used.append(threading.current_thread()))
    for _ in range(20):
        reader.read()
        time.sleep(0.02)
    assert len(used) > 10 > len(set(used))
    assert threading.current_thread() not in used
    for thread in used:
        thread.join(30)
        assert not thread.is_alive()
    assert reader.read()
    assert used[-1] not in used[:-1]


def test_a_sensor_that_is_stuck_delays_no_later_round():
    is_free = threading.Event()
    is_free.set()
    reader = reader_of(is_free.wait, lambda: 7)
    assert reader.read().row["sensor0"]
    is_free.clear()
    rows = [reader.read().row for _ in range(3)]
    is_free.set()
    assert [(row["sensor0"], row["sensor1"]) for row in rows] == [(None, 7)] * 3


def test_a_round_is_read_where_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert reader_of(lambda: 7).read().row["sensor0"] == 7
