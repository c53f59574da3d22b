"""Seeded properties of the visibility-mask, cgroup and version parsers."""

import math
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from nbenv._base.threads import Deadline
from nbenv._base.versions import dotted, release, satisfies
from nbenv._machine.hardware import amd, cgroups, cpu, nvidia
from tests.rig import parts
from tests.rig.tree import TreeSystem, write_files

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-cc44"]


@pytest.mark.parametrize(
    ("mask", "chosen"),
    [
        *[("", []), ("-1", []), ("4", []), ("NoDevFiles", []), ("0,0", []), ("0,1,0", []), ("GPU-aa", [])],
        *[("0,2,-1,1", [0, 2]), ("1gpu2", [1]), ("3, 1", [3, 1]), ("0,9,1", [0]), ("0,,1", [0]), ("0,GPU-bb", [0])],
        *[("GPU-b", [2]), ("GPU-cc,GPU-aa1", [3, 0]), ("GPU-bb,0", [2]), ("GPU-bb,GPU-b", [])],
    ],
)
def test_masks(mask, chosen):
    assert nvidia.select(mask, UUIDS) == chosen


@given(st.permutations(range(4)), st.integers(1, 4), st.booleans(), st.text())
def test_a_mask_keeps_its_order_and_ends_at_an_invalid_entry(order, count, by_uuid, junk):
    entries = [UUIDS[index] if by_uuid else str(index) for index in order[:count]]
    assert nvidia.select(",".join([*entries, "-1", junk]), UUIDS) == order[:count]


@given(st.text() | st.text("0123456789,+- GPUab", max_size=12))
def test_any_mask_gives_distinct_devices(mask):
    chosen = nvidia.select(mask, [*UUIDS, None])
    assert len(set(chosen)) == len(chosen)
    assert set(chosen) <= set(range(5))


@pytest.mark.parametrize(
    ("gpus", "variables", "visible"),
    [
        ("gpus=2", {"CUDA_VISIBLE_DEVICES": "GPU-00000001"}, [False, True]),
        ("gpus=2;name.1=A100", {"CUDA_VISIBLE_DEVICES": "0"}, [None, None]),
        ("gpus=2;name.1=A100", {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [True, False]),
        ("gpus=2;mig=1;mig_instances=2", {"CUDA_VISIBLE_DEVICES": "MIG-GPU-00000001/1/0"}, [False, True]),
        ("gpus=2;mig=1;mig_instances=2", {"CUDA_VISIBLE_DEVICES": "MIG-ffff"}, [False, False]),
    ],
)
def test_masks_over_the_driver(machine, gpus, variables, visible):
    report = machine.with_gpus(gpus).with_variables(**variables).report()
    assert [chip["visible"] for chip in report["accelerators"]] == visible


FIRST, THIRD, OTHER_GPUS = "MIG-00000000-0000", "MIG-00000000-0002", "MIG-00000001-0001"


@pytest.mark.parametrize(
    ("settings", "entries", "visible"),
    [
        ("driver=570.86.15", [FIRST, THIRD, OTHER_GPUS], [[True, False, True], [False, True, False]]),
        ("driver=565.57.01", [FIRST, THIRD, OTHER_GPUS], [[True, False, False], [False] * 3]),
        ("driver=580.65", [THIRD, "MIG-ffff", OTHER_GPUS], [[False, False, True], [False] * 3]),
        ("driver=580.65;mig_name=MIG 1c.3g.20gb", [FIRST, THIRD], [[True, False, None], [False] * 3]),
        ("driver=580.65", [FIRST, "MIG-GPU-00000001/1/0"], [[True, False, False], [None] * 3]),
    ],
)
def test_several_mig_instances_count_from_driver_570(machine, settings, entries, visible):
    machine.with_gpus(f"gpus=2;mig=1;mig_instances=3;{settings}").with_variables(CUDA_VISIBLE_DEVICES=",".join(entries))
    gpus = machine.report()["accelerators"]
    assert [[part["visible"] for part in gpu["partitions"]] for gpu in gpus] == visible
    assert [gpu["visible"] for gpu in gpus] == [row != [False] * 3 for row in visible]


def amd_chips(root, targets, **variables):
    for number, target in enumerate(targets):
        write_files(root, parts.amd(number, device=1, target=target, vram_gib=12))
    return amd.probe(TreeSystem(root, variables), Deadline(30))


@pytest.mark.parametrize(
    ("mask", "by_rocr", "by_hip"),
    [
        *[("", [], []), ("-1", [], []), ("3", [], []), ("1gpu2", [], []), ("0,9,1", [0], [0]), ("0,0", [0], [0])],
        *[("0,0,1", [0], [0, 1]), ("2, 1", [1, 2], [2]), ("GPU-A1", [1], []), ("gpu-a1", [1], [])],
        *[("0,GPU-a2", [0, 2], [0, 2]), ("GPU-a2,0", [0, 2], [0, 2]), ("GPU-a", [], [0]), ("GPU-ff", [], [])],
    ],
)
def test_amds_masks(tmp_path, mask, by_rocr, by_hip):
    for variable, expected in (("ROCR_VISIBLE_DEVICES", by_rocr), ("HIP_VISIBLE_DEVICES", by_hip)):
        gpus = amd_chips(tmp_path, [90402] * 3, **{variable: mask}).accelerators
        assert [gpu.index for gpu in gpus if gpu.visible] == expected


@pytest.mark.parametrize(
    ("value", "override", "listed"),
    [
        ("", None, ["gfx1031", "gfx1035"]),
        ("10.3.0", "gfx1030", ["gfx1031", "gfx1035", "gfx1037"]),
        ("9.0.10", "gfx90a", ["gfx1031", "gfx1035", "gfx1037"]),
    ],
)
def test_amds_own_architecture_is_told_from_the_one_that_it_poses_as(tmp_path, value, override, listed):
    chips = amd_chips(tmp_path, [100301, 100305, 100307], HSA_OVERRIDE_GFX_VERSION=value)
    assert ([gpu.architecture for gpu in chips.accelerators], chips.architecture_override) == (listed, override)


@pytest.mark.parametrize(
    ("group", "mounts", "folder"),
    [
        ("0::/../../kernels", ["/ /a - cgroup2 none rw", "/../../kernels /b - cgroup2 none rw"], "/b"),
        ("0::/../../kernels/one", ["/../../kernels /b - cgroup2 none rw"], "/b/one"),
        ("0::/../../kernels", ["/../../kernels-old /b - cgroup2 none rw"], "/sys/fs/cgroup"),
        ("0::/one", ["/../../kernels /a - cgroup2 none rw", "/ /b - cgroup2 none rw"], "/b/one"),
        ("0::/", [r"/ /my\040groups - cgroup2 none rw"], "/my groups"),
        ("4:memory:/docker/1/one", ["/ /a - cgroup none rw,cpu", "/docker/1 /b - cgroup none rw,memory"], "/b/one"),
    ],
)
def test_a_group_is_found_through_the_mount_that_shows_it(tmp_path, group, mounts, folder):
    limits = {"/a": 1, "/a/one": 1, "/b/one": 2, "/b": 3, "/my groups": 4, "/sys/fs/cgroup": 5}
    for name in ("memory.max", "memory.limit_in_bytes"):
        write_files(tmp_path, {f"{each}/{name}": str(limit) for each, limit in limits.items()})
    table = "".join(f"9 1 0:27 {mount.replace(' - ', ' rw - ')}\n" for mount in mounts)
    write_files(tmp_path, {"/proc/self/cgroup": group, "/proc/self/mountinfo": table})
    assert cgroups.memory_limit(TreeSystem(tmp_path, {})).folder == folder


COLABS_EVENTS = "/var/colab/cgroup/jupyter-children/memory.events"
EVENTS, CONTROL = "oom 7\noom_kill {}\n", "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n"


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        (parts.colab_cgroups(1 << 30, kills=2), {}, (COLABS_EVENTS, 2)),
        (
            parts.colab_cgroups(1 << 30, kills=2) | {"/proc/self/mountinfo": ""},
            {"CGROUP_MEMORY_EVENTS": f"/sys/fs/cgroup/memory.events {COLABS_EVENTS}"},
            (COLABS_EVENTS, 2),
        ),
        (
            {"/proc/self/cgroup": "0::/a/b/c"}
            | {
                "/sys/fs/cgroup/a/b/memory.events": EVENTS.format(0),
                "/sys/fs/cgroup/a/memory.events": EVENTS.format(5),
            },
            {"CGROUP_MEMORY_EVENTS": COLABS_EVENTS},
            ("/sys/fs/cgroup/a/b/memory.events", 0),
        ),
        (
            {"/proc/self/cgroup": "4:memory:/a\n0::/", "/sys/fs/cgroup/memory/a/memory.oom_control": CONTROL.format(3)},
            {},
            ("/sys/fs/cgroup/memory/a/memory.oom_control", 3),
        ),
        ({"/sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\n"}, {}, ("/proc/vmstat", 40)),
        ({"/proc/vmstat": "pgfault 1\n"}, {}, None),
    ],
)
def test_the_nearest_count_of_out_of_memory_kills(tmp_path, files, variables, expected):
    write_files(tmp_path, {"/proc/vmstat": "pgfault 1\noom_kill 40\n"} | files)
    system = TreeSystem(tmp_path, variables)
    assert cgroups.oom_kills(system) == expected
    if expected:
        write_files(tmp_path, {expected[0]: EVENTS.format(41)})
        assert cgroups.read_oom_kills(system, expected[0]) == 41


LIMITS = st.lists(st.none() | st.integers(1000, 10**12), min_size=1, max_size=4)


@given(LIMITS, st.sampled_from([1, 2]))
def test_the_least_limit_among_the_ancestors_binds(limits, version):
    path = "/g" * (len(limits) - 1)
    files = {"/proc/self/cgroup": f"0::{path}\n" if version == 2 else f"4:memory:{path}\n2:cpu,cpuacct:{path}\n0::/\n"}
    for depth, limit in enumerate(limits):
        group = "/g" * depth
        if version == 2:
            files[f"/sys/fs/cgroup{group}/cpu.max"] = f"{limit or 'max'} 100000"
            files[f"/sys/fs/cgroup{group}/memory.{'high' if depth % 2 else 'max'}"] = str(limit or "max")
        else:
            files[f"/sys/fs/cgroup/cpu,cpuacct{group}/cpu.cfs_quota_us"] = str(limit or -1)
            files[f"/sys/fs/cgroup/cpu,cpuacct{group}/cpu.cfs_period_us"] = "100000"
            files[f"/sys/fs/cgroup/memory{group}/memory.limit_in_bytes"] = str(limit or 2**63 - 4096)
    least = min(filter(None, limits), default=None)
    with tempfile.TemporaryDirectory() as root:
        write_files(root, files)
        system = TreeSystem(root, {}, cores=64)
        assert cpu.probe(system).usable_cores == min(64, math.ceil((least or 10**9) / 100000))
        assert least is None or cgroups.memory_limit(system).size == least
        assert system.failures == []


@given(
    st.binary(max_size=40) | st.text("0123456789 :/.-max\n", max_size=20),
    st.binary(max_size=20) | st.text("0123 -max", max_size=9),
)
def test_garbage_in_cgroup_files_never_gives_a_limit_of_nothing(table, content):
    with tempfile.TemporaryDirectory() as root:
        write_files(
            root, {"/proc/self/cgroup": table, "/sys/fs/cgroup/cpu.max": content, "/sys/fs/cgroup/memory.max": content}
        )
        system = TreeSystem(root, {})
        limit = cgroups.memory_limit(system)
        assert 1 <= cpu.probe(system).usable_cores <= 8
        assert limit is None or limit.size > 0


NUMBERS = st.lists(st.integers(0, 3), min_size=1, max_size=4).map(tuple).map(dotted)
BOUNDS = st.builds(str.__add__, NUMBERS, st.sampled_from(["", "", "a0", ".post1"]))
CLAUSES = st.builds(str.__add__, st.sampled_from(["==", ">=", "<=", "<", ">", "!="]), BOUNDS) | NUMBERS.map(
    "=={}.*".format
)


@given(
    NUMBERS,
    st.sampled_from(["", "", "+cu128", "rc1", ".dev2026", ".post1", "a0+nv24.08"]),
    st.lists(CLAUSES, min_size=1, max_size=2),
)
def test_versions_agree_with_packaging(numbers, suffix, clauses):
    version, specifier = numbers + suffix, ",".join(clauses)
    assert release(version) == Version(version).release
    assert satisfies(version, specifier) is SpecifierSet(specifier).contains(version, prereleases=True)


@given(st.text(), st.text())
def test_no_version_string_raises(version, specifier):
    assert satisfies(version, specifier) in (True, False, None)
    assert all(number >= 0 for number in release(version))


def test_a_vendors_version_is_read_by_its_leading_numbers():
    assert satisfies("2.1.0-mlu_1.17", ">=2.1") is True
    assert satisfies("unknown", ">=2.1") is None
