"""Each vendor's tools and sensors, read directly."""

import contextlib
import os
import textwrap
import time
from pathlib import Path

import pytest

from nbenv._base.threads import Deadline
from nbenv._machine.hardware import rapl, vendors
from nbenv._record.sampling.instruments import discover
from tests.machine.gallery import GALLERY
from tests.rig import needs, parts
from tests.rig.tree import TreeSystem, write_files

# For a process of its own, which the stand-in driver needs.
PRELUDE = """\
from nbenv._base.system import System
from nbenv._record.sampling.instruments import discover
from tests.machine.test_sensors import read_all
from tests.rig.tree import TreeSystem
def set_driver(settings): Path(os.environ["FAKE_NVML_FILE"]).write_text(settings)
"""


def read_all(instruments):
    readings = {}
    for sensor in instruments.sensors:
        readings |= dict.fromkeys(sensor.columns)
        with contextlib.suppress(Exception):
            readings |= sensor.read()
    return readings


def run(machine, code):
    return machine.run(PRELUDE + textwrap.dedent(code))


def system_over(root, files, variables=None, **options):
    needs.linux()
    needs.no_accelerator()
    write_files(root, files)
    return TreeSystem(root, variables or {}, **options)


def hardware_of(system):
    return vendors.assemble({name: call() for name, call in vendors.probes(system, Deadline(30)).items()})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wsl", {}),
        ("colab-tpu", {"google": ("TPU_VISIBLE_CHIPS", "tpu")}),
        ("jetson", {"nvidia": ("CUDA_VISIBLE_DEVICES", "cuda")}),
        ("mac", {"apple": (None, "mps")}),
        ("cloud-gpus-known-only-by-id", {"amd": ("HIP_VISIBLE_DEVICES", "rocm"), "intel": ("ZE_AFFINITY_MASK", "xpu")}),
        (
            "ascend-and-gaudi",
            {"huawei": ("ASCEND_RT_VISIBLE_DEVICES", "npu"), "intel": ("HABANA_VISIBLE_MODULES", "hpu")},
        ),
    ],
)
def test_each_vendor_that_has_chips_names_its_tools(tmp_path, name, expected):
    example = GALLERY[name]
    hardware = hardware_of(system_over(tmp_path, example.files, example.variables, **example.system))
    assert {vendor: (tools.mask_variable, tools.backend) for vendor, tools in hardware.tools.items()} == expected


def test_a_broken_driver_still_has_its_tools(tmp_path):
    hardware = hardware_of(system_over(tmp_path, parts.linux() | parts.nvidia_card("nouveau")))
    assert (hardware.driver_fault, hardware.tools["nvidia"].status) == ("missing", ("nvidia-smi",))


def test_each_vendor_gives_its_tools(machine):
    files = parts.amd(0, device=0x744C, target=110000, vram_gib=24) | parts.intel(1, 0x56A0) | parts.tpus(1)
    assert machine.with_gpus().with_files(files).run("""
        from nbenv._base.system import System
        from nbenv._base.threads import Deadline
        from nbenv._machine.hardware import vendors
        found = vendors.assemble({name: call() for name, call in vendors.probes(System(), Deadline(30)).items()})
        tell(sorted(found.tools))
    """) == ["amd", "google", "intel", "nvidia"]


def test_the_disk_is_that_of_the_folder_given(tmp_path):
    files = parts.linux() | {"/old": None, "/new": None}
    system = system_over(tmp_path, files, {"NBENV_PROJECT_DIR": "/old"})
    assert [discover(system, disk).limits.disk_path for disk in (None, Path("/new"), Path("/gone"))] == [
        "/old",
        "/new",
        "/",
    ]


def test_the_disk_sensor_follows_the_project(tmp_path, monkeypatch):
    system = system_over(tmp_path, parts.linux())
    monkeypatch.setattr(system, "disk_usage", {"/old": (10, 3, 7), "/new": (100, 10, 90)}.get)
    instruments = discover(system, Path("/old"))
    assert (instruments.limits.disk, read_all(instruments)["disk_free"]) == (10, 7)
    instruments.follow_disk(Path("/new"))
    assert (instruments.limits.disk_path, instruments.limits.disk, read_all(instruments)["disk_free"]) == (
        "/new",
        100,
        90,
    )


@pytest.mark.parametrize(
    ("failing", "at_first"),
    [
        ("nvmlDeviceGetHandleByIndex_v2", ["unknown", None]),
        ("nvmlDeviceGetName", ["unknown", 15 << 30]),
        ("nvmlDeviceGetMemoryInfo_v2", ["A10", None]),
    ],
)
def test_a_card_that_recovers_gets_its_name_and_size(machine, failing, at_first):
    assert run(
        machine.with_gpus(f"gpus=2;name.1=A10;err.{failing}.1=15"),
        """
        instruments = discover(System())
        def chips():
            read_all(instruments)
            return [(chip.name, chip.memory_total) for chip in instruments.limits.chips]
        before = chips()
        set_driver("gpus=2;name.1=A10")
        tell([before, chips()])
    """,
    ) == [[["Tesla T4", 15 << 30], second] for second in (at_first, ["A10", 15 << 30])]


TPU_INFO = {
    "tpu_info/__init__.py": "",
    "tpu_info/device.py": "from types import SimpleNamespace as N\nget_local_chips = lambda: (N(value=N(name='v5e')), 1)",
    "tpu_info/metrics.py": """
import itertools, os, types
if os.environ["CHATTER"]: print(os.environ["CHATTER"], flush=True)
calls = itertools.count(1)
get_chip_usage = lambda kind: [types.SimpleNamespace(memory_usage=5, duty_cycle_pct=next(calls))]
""",
}


@pytest.mark.parametrize("chatter", ["", "ERROR: Could not import libtpu"])
def test_a_tpus_readings_are_on_time_and_its_reader_runs_only_while_it_is_read(machine, chatter):
    needs.linux()
    write_files(machine.site, TPU_INFO)
    write_files(machine.tree, parts.linux() | parts.tpus(1))
    assert run(
        machine.with_variables(CHATTER=chatter),
        f"""
        import psutil
        instruments, seen = discover(TreeSystem({str(machine.tree)!r}, {{}})), []
        for _ in range(2):
            seen += [len(psutil.Process().children()), *(read_all(instruments)["tpu0_percent"] for _ in range(2))]
            instruments.resources.close()
        tell([*seen, len(psutil.Process().children())])
    """,
    ) == [0, 1, 2, 0, 1, 2, 0]


def test_throttling_by_the_new_call_and_the_old(machine):
    # Idle, the power cap, both with a set clock; heat three ways; a slowdown, and a power brake two ways.
    expected = {0: 0, 0x1: 0, 0x4: 0, 0x7: 0, 0x20: 1, 0x24: 1, 0x48: 1, 0x8: 2, 0x88: 2, 0xA8: 2}
    new, old = "err.nvmlDeviceGetCurrentClocksEventReasons", "err.nvmlDeviceGetCurrentClocksThrottleReasons"
    assert run(
        machine.with_gpus(),
        f"""
        instruments = discover(System())
        def throttled(settings):
            set_driver(settings)
            return read_all(instruments)["gpu0_throttled"]
        calls = ["{new}=13", "{old}=13", "{new}=3;{old}=3"]
        tell([[throttled(f"{{gone}};reasons={{bits}}") for bits in {list(expected)}] for gone in calls])
    """,
    ) == [list(expected.values()), list(expected.values()), [None] * len(expected)]


@pytest.mark.parametrize(("has_load_file", "percent"), [(False, 97), (True, 42.5)])
def test_a_jetson_with_no_load_file_is_read_through_nvml(machine, has_load_file, percent):
    files = {path: text for path, text in parts.jetson().items() if has_load_file or not path.endswith("/load")}
    write_files(machine.tree, parts.linux() | files)
    readings = run(
        machine.with_gpus("name=NVIDIA Thor;cc=110;util=97"),
        f"tell(read_all(discover(TreeSystem({str(machine.tree)!r}, {{}}))))",
    )
    assert (readings["gpu0_percent"], readings["gpu0_temperature"]) == (percent, 48.5)
    assert [key for key in readings if key.startswith(("watts", "joules"))] == ["watts:VDD_IN"]


def test_a_partition_is_not_given_the_whole_cards_load_or_memory(tmp_path):
    readings = read_all(discover(system_over(tmp_path, parts.linux() | parts.split_mi300x(2))))
    assert sorted(key for key in readings if key.startswith("gpu")) == ["gpu0_power", "gpu0_temperature"]


class RunningCounters(TreeSystem):
    """Every energy counter has gone up between any two readings."""

    reads = 0

    def read_int(self, path, base=10):
        self.reads += 1
        return super().read_int(path, base) + self.reads * 70_000


@pytest.mark.parametrize(
    ("zones", "counted"),
    [
        ({"package-0-die-0": 10**9, "package-0-die-1": 10**9}, [0]),
        (
            {"package-0-die-0": 10**9, "package-0-die-1": 10**9, "package-1-die-0": 7**9, "package-1-die-1": 7**9},
            [0, 2],
        ),
        ({"package-0-die-0": 10**9, "package-0-die-1": 10**9 + 10**6}, [0, 1]),
        ({"package-0": 10**9, "package-1": 10**9}, [0, 1]),
    ],
)
def test_dies_that_mirror_one_counter_count_once(tmp_path, zones, counted):
    needs.linux()
    for number, (name, microjoules) in enumerate(zones.items()):
        write_files(tmp_path, parts.rapl(number, name=name, microjoules=microjoules))
    system = RunningCounters(tmp_path, {})
    assert [meter.name for meter in rapl.probe(system)] == [list(zones)[number] for number in counted]
    assert len(list(rapl.sensors(system))) == len(counted)


def pressure(seconds):
    return f"some avg10=0.00 avg60=0.00 avg300=0.00 total={int(seconds * 1e6)}\nfull avg10=0.00 total=1\n"


WAITS = {
    "/sys/fs/cgroup/io.pressure": (pressure(1), pressure(1.2)),
    "/proc/pressure/io": (pressure(5), pressure(5.8)),
    "/proc/stat": ("cpu  9 9 9 9 100 0\ncpu0 1 1 1 1 1", "cpu  9 9 9 9 220 0\ncpu0 1 1 1 1 1"),
}


@pytest.mark.parametrize(("absent", "percent"), [(0, 10), (1, 40), (2, 60), (3, None)])
def test_waiting_for_a_disk_is_read_from_the_nearest_count(tmp_path, monkeypatch, absent, percent):
    present = list(WAITS.items())[absent:]
    files = parts.linux() | {"/proc/stat": "cpu  0 0 0 0 0 0"} | {path: first for path, (first, _) in present}
    instruments, clock = discover(system_over(tmp_path, files)), [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    assert read_all(instruments).get("io_wait_percent") is None
    clock[0] += 2
    write_files(tmp_path, {path: second for path, (_, second) in present})
    assert read_all(instruments).get("io_wait_percent") == pytest.approx(percent)


def test_reading_counts_once_through_fuse_in_a_child_and_from_a_mapped_file(machine):
    needs.fuse()
    for folder in ("back", "front"):
        (machine.folder / folder).mkdir()
    mebibytes = run(
        machine.with_files(),
        f"""
        import mmap, subprocess, time
        os.chdir({str(machine.folder)!r})
        with open("back/data", "wb") as file:
            file.write(os.urandom(32 << 20)); file.flush(); os.fsync(file.fileno())
        daemon = subprocess.Popen(["bindfs", "-f", "back", "front"])
        while not os.path.exists("front/data"): time.sleep(0.02)
        [sensor] = [each for each in discover(System()).sensors if each.columns == ("disk_read",)]
        clock = [0.0]
        time.monotonic = lambda: clock[0]
        def during(work):
            clock[0] += 1; sensor.read()
            work()
            clock[0] += 1
            return sensor.read()["disk_read"] / 2**20
        def mapped():
            with open("back/data", "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).read()
        def in_a_child(): subprocess.run(["dd", "if=back/data", "of=/dev/null", "status=none"])
        tell([during(work) for work in (lambda: None, Path("front/data").read_bytes, in_a_child, mapped)])
        daemon.terminate()
    """,
    )
    assert mebibytes[:3] == pytest.approx([0, 32, 32], abs=1)
    if os.major(machine.folder.stat().st_dev):  # a file held in memory comes from no device
        assert mebibytes[3] == pytest.approx(32, abs=2)


def test_a_child_of_any_thread_counts_and_keeps_its_exit_status(machine):
    needs.linux()
    grown, status = machine.run("""
        import subprocess, sys, threading
        from nbenv._machine.hardware.process_tree import ProcessTree
        tree, started, children = ProcessTree(), threading.Event(), []
        alone = tree.memory()
        def start():
            code = "data = b'x' * (100 << 20); print(flush=True); input(); exit(3)"
            children.append(subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1))
            children[0].stdout.readline(); started.set(); threading.Event().wait()
        threading.Thread(target=start, daemon=True).start(); started.wait()
        grown, [child] = tree.memory() - alone, children
        os.write(child.stdin.fileno(), b"\\n"); os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        tree.memory()
        tell([grown / 2**20, child.wait()])
    """)
    assert grown == pytest.approx(105, abs=15)
    assert status == 3
