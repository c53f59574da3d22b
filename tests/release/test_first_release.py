"""A project that nbenv 0.1 really wrote, on a simulated Colab, and was killed in: it must open whole for good."""

import json
from pathlib import Path

from tests.rig.tree import write_files

WRITTEN = json.loads((Path(__file__).parents[1] / "data/written-by-0.1.json").read_text())
FILES = WRITTEN["files on My Drive"]


def test_its_folders_log_copies_and_killed_save(colab):
    write_files(colab.my_drive, FILES)
    kernel = colab.kernel()
    kernel.run("import nbenv; env = nbenv.setup('course/week1', model='small'); env.restore_logs()")
    paths = (
        "data / 'set.csv'",
        "model / 'notes.txt'",
        "model / 'best/weights'",
        "logs / 'train.csv'",
        "logs / 'tb/events'",
    )
    found = [kernel.value(f"(env.paths.{path}).read_text()") for path in paths]
    assert found == ["x,y\n1,2\n", "saved", "old", "0,0.9\n", "events"]
    kernel.run("(env.paths.logs / 'train.csv').write_text('a new run'); env.flush()")
    for name, content in FILES.items():
        assert ".nbenv-s" in name or (colab.my_drive / name).read_text() == content


def assert_same_shape(old, new, where):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_same_shape(value, new[key], f"{where}/{key}")
    elif isinstance(old, list) and old and new:
        assert_same_shape(old[0], new[0], where)
    else:
        assert None in (old, new) or type(old) is type(new), where


def test_a_program_that_read_its_report_reads_todays(colab):
    report = colab.with_gpus().report()
    assert_same_shape(WRITTEN["report"], report, "")
    assert report["schema"] == WRITTEN["report"]["schema"]
    assert report["accelerators"] == WRITTEN["report"]["accelerators"]
