"""Projects that releases really wrote must open whole for good. projects/write.py makes one for a new release."""

import json
import re
import tarfile
from datetime import datetime

import pytest

import nbenv
from tests.release.test_first_release import assert_same_shape
from tests.rig import needs
from tests.rig.envs import REPO
from tests.rig.web import Page, Web

pytestmark = pytest.mark.parametrize("version", ["0.2", "0.3", "0.4"])

# For each folder of a run: its config, its best metric, and its steps as they were left and after the run has ended.
FOLDERS = {
    "0.2": {
        "": (None, 0.5, [1, 2], [1, 4]),
        "wrapped/adam": (None, None, [2], [4]),
        "sampling": (None, 3, [1, 2], [1, 2, 3, 4]),
        "by-hand": (None, None, [1, 2], [3, 4]),
    },
    "0.3": {
        "layers=2_3,lr=0.1-d1f1c9f3": ({"lr": 0.1, "layers": [2, 3]}, 0.5, [3, 5], [3, 9]),
        "jax": (None, None, [5], [9]),
        "mlx": (None, None, [5], [9]),
        "frozen": (None, None, [5], [9]),
    },
    "0.4": dict.fromkeys(["", "run-2-epoch-7e1d", "jax", "items"], (None, None, [1, 3, 4, 5], [7, 8, 9])),
}


def unpack(version, root):
    """Puts the project `pets` in a root, and returns what the release said of it."""
    with tarfile.open(REPO / f"tests/data/project-of-{version}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(root)
    return json.loads((root / "said.json").read_text())


def leaves(value, place=""):
    """Flattens JSON data into its values, by place."""
    if not value or not isinstance(value, (dict, list)):
        return {place: repr(value) if isinstance(value, (dict, list)) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {below: leaf for key, item in items for below, leaf in leaves(item, f"{place}/{key}").items()}


@pytest.mark.full
def test_its_values_come_back_and_its_runs_go_on_as_its_unbroken_ones_did(machine, version):
    needs.no_accelerator()
    for module in ("torch", "jax", "optax", "mlx"):
        needs.module(module)
    said = unpack(version, machine.cwd)
    found = machine.run(f"""
        from tests.release.projects import program_{version.replace(".", "_")} as program, read
        tell(read.read(program))
    """)
    assert len(found["values"]) >= 3
    assert found["after"].keys() == found["before"].keys()  # so nothing was taken for an edit
    assert found["last.pt"] == [0, 1, 2]
    for folder, (given, restored, saved_anew) in found["values"].items():
        assert restored == given, folder
        assert saved_anew == given, folder
        assert found["before"].pop(folder) == [None, None, [0], 0]
    for folder, (config, metric, before, after) in FOLDERS[version].items():
        assert found["before"].pop(folder) == [config, metric, before, before[-1]]
        assert found["after"][folder] == [config, metric, after, after[-1]]
    assert found["before"] == {}
    assert found["warnings"] == []
    # Another processor may round differently. A generator or a moment that was lost would show far above that.
    for runs in (found["resumed"], said["unbroken"]):
        # A loader's later epochs now have the order that it has without nbenv, so only the one that was cut compares.
        runs |= {folder: runs[folder][0][:6] for folder in runs if folder.startswith("layers=")}
    resumed, unbroken = leaves(found["resumed"]), leaves(said["unbroken"])
    assert list(resumed) == list(unbroken)
    for place, value in unbroken.items():
        assert resumed[place] == (pytest.approx(value, 1e-4, 1e-6) if isinstance(value, float) else value), place


@pytest.mark.full
def test_its_downloads_need_no_request_and_a_cut_one_goes_on(here, version, monkeypatch, request):
    needs.module("torch")
    from tests.release.projects.program_0_2 import LARGE, TABLE, URLS, stage

    web = Web()
    request.addfinalizer(web.close)
    monkeypatch.setenv("http_proxy", web.add(""))  # a download's folder is named after its port too
    monkeypatch.setenv("no_proxy", "localhost")
    unpack(version, here)
    env = nbenv.setup("pets", show=False)
    assert (stage(env, "archive") / "cats/tom.txt").read_text() == "meow"
    assert stage(env, "signed").read_bytes() == TABLE
    assert env.stage(URLS["signed"].replace("first", "second")).read_bytes() == TABLE
    assert web.requests == []
    web.pages[URLS["cut"]] = Page(LARGE)
    assert stage(env, "cut").read_bytes() == LARGE
    assert len(web.requests) == 1
    assert web.sent < len(LARGE) / 3


def assert_holds(old, new, where=""):
    """Today's data may have more keys, and other words for people."""
    if isinstance(old, dict):
        for key in old.keys() - {"explanation"}:
            assert_holds(old[key], new[key], f"{where}/{key}")
    elif isinstance(old, list):
        for number, pair in enumerate(zip(old, new, strict=True)):
            assert_holds(*pair, f"{where}/{number}")
    elif where.endswith(("/time", "/started")):
        assert datetime.fromisoformat(old) == datetime.fromisoformat(new), where
    else:
        assert old == new, where


def test_on_colab_its_runs_logs_and_files_are_found_and_left_as_they_were(colab, version):
    root = colab.my_drive / "Colab Notebooks"
    said = unpack(version, root)
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    colab.install("petnames", "2.0").with_variables(COLAB_RELEASE_TAG="newer")
    kernel = colab.kernel()
    kernel.run("import nbenv, petnames; env = nbenv.setup('pets', show=False); env.restore_logs(); env.flush()")
    [death] = kernel.value("[each.message for each in env.problems if each.code == 'kernel-died']")
    assert "cell 4" in death
    assert "time.sleep(3)" in death
    assert kernel.value("(env.paths.logs / 'loss.csv').read_text()") == "1,0.5\n2,0.25\n"
    assert kernel.value("(env.paths.model / 'final/config.json').read_text()") == '{"layers": 2}'

    endings = ["ended", "killed", "crashed", "ended", "vanished", "running"]
    assert kernel.value("[run.ending for run in env.runs()]") == endings
    assert re.search(r"train\.py, line 4", kernel.value("env.runs()[2].explanation"))
    assert "1 / 0" in kernel.run("env.runs()[0]").text
    assert kernel.value("len(env.runs()[0].saves)") > 10
    listed = json.loads(kernel.run("%load_ext nbenv\n%nbenv runs pets --json").stdout)
    assert_holds(said["runs"], listed[:-1])
    for since in ("", "env.runs()[0]"):
        changes = kernel.value(f"{{each.name: [each.before, each.after] for each in env.changes({since})}}")
        assert changes["petnames"] == ["1.0", "2.0"]
        assert changes["accelerator"][0] == "Tesla T4"
        assert changes["image"] == ["release-colab_20260819", "newer"]

    for path, content in before.items():  # only the dead run's journal has grown, by its end
        assert path.read_bytes() == content or (path.suffix == ".jsonl" and path.read_bytes().startswith(content))


def test_a_program_that_read_its_report_reads_todays(colab, version):
    old, new = unpack(version, colab.cwd)["report"], colab.with_gpus().report()
    assert_same_shape(old, new, "")
    assert (new["schema"], new["accelerators"], new["energy"]) == (old["schema"], old["accelerators"], old["energy"])
