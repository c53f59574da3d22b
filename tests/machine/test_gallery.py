"""Each made-up machine, probed in a process of its own through the real nvidia-ml-py."""

import pytest

from tests.machine.gallery import GALLERY
from tests.rig import needs
from tests.rig.parts import mac
from tests.rig.tree import write_files

pytestmark = pytest.mark.stack

PROBE = """
    from nbenv._machine.probing import gather_facts
    from nbenv._ui.report import build_report
    from nbenv._machine.devices.started_frameworks import Notes
    from nbenv._machine.hosts.frontends import SCRIPT
    from nbenv._machine.hosts.platforms import detect_platform
    from tests.rig.tree import TreeSystem

    system = TreeSystem({root!r}, {variables!r}, **{system!r})
    facts, _ = gather_facts(system, detect_platform(system), SCRIPT, Notes(), {{}})
    report = build_report(facts)
    tell([report.to_dict(), str(report), report.to_markdown(), report._repr_html_()])
"""


def probe(machine, files, variables=None, system=None):
    needs.linux()
    write_files(machine.tree, files)
    return machine.run(PROBE.format(root=str(machine.tree), variables=variables or {}, system=system or {}))


def narrowed(actual, expected):
    """`actual`, with only the keys that `expected` has."""
    if isinstance(expected, dict):
        return {key: narrowed(actual[key], value) for key, value in expected.items()}
    if isinstance(expected, list) and len(actual) == len(expected):
        return list(map(narrowed, actual, expected))
    return actual


@pytest.mark.parametrize("name", GALLERY)
def test_the_gallery(machine, name):
    example = GALLERY[name]
    if example.gpus is not None:
        machine.with_gpus(example.gpus)
    report, *views = probe(machine, example.files, example.variables, example.system)
    assert narrowed(report, example.expected) == example.expected
    assert [problem for problem in report["problems"] if problem["code"] == "probe-failed"] == []
    for view in views:
        assert all(chip["name"] in view for chip in report["accelerators"])
        assert "None" not in view


def test_eight_like_gpus_share_one_row(machine):
    text = machine.with_gpus("gpus=8").with_variables(CUDA_VISIBLE_DEVICES="0,1,2,5").cli("setup").stdout
    assert "8 × Tesla T4 (4 hidden)" in text
    assert [line.split(" compute")[0].strip() for line in text.splitlines() if line.startswith("GPU")] == [
        "GPU 0–2, 5",
        "GPU 3–4, 6–7 hidden ·",
    ]


def test_garbage_in_a_file_costs_one_field_and_is_explained(machine):
    files = dict(GALLERY["mixed-workstation"].files) | GALLERY["limited-container"].files
    spoilt = ["/sys/class/drm/renderD128/device/mem_info_vram_total", "/sys/fs/cgroup/memory.max"]
    report, *_ = probe(machine, files | dict.fromkeys(spoilt, b"\xff\xfe?"))
    assert [(chip["vendor"], chip["memory_total"]) for chip in report["accelerators"]] == [
        ("amd", None),
        ("intel", None),
    ]
    assert report["memory"]["usable"] == report["memory"]["total"]
    assert report["cpu"]["usable_cores"] == 3
    [message] = [problem["message"] for problem in report["problems"] if problem["code"] == "probe-failed"]
    assert all(path in message for path in spoilt)


def test_rosetta(machine):
    report, *_ = probe(machine, mac(translated=1, brand="VirtualApple @ 2.50GHz"), system={"platform": "darwin"})
    assert report["accelerators"][0]["name"] == "Apple silicon"
    assert [problem["code"] for problem in report["problems"]] == ["rosetta"]
    report, *_ = probe(machine, mac(), system={"platform": "darwin", "machine": "arm64"})
    assert report["problems"] == []
