"""The journal as a stored format, its limits, and the comparison of runs."""

import json
import time

import pytest

import nbenv
from nbenv._machine.facts import Ending, LastRun
from nbenv._record import journal
from nbenv._record.cell_watcher import KEPT_CELLS
from nbenv._session import current_session
from tests.rig.facts import MadeFacts
from tests.rig.tree import write_files

# Format 1, written out by hand. Every later release must still read it.
DIED = """\
["run",{"format":1,"started":1790000000.0,"script":null,"machine":"0a1b2c3d pid:[1]","pid":42,"birth":"7","open":[],"environment":{"Python":"3.9.1","image":"release-1"},"ram_limit":12348030976,"gpu_memory_limit":null,"kill_counter":null,"kills":null,"crash_file":null}]
["start",{"number":6,"source":"x = 1","started":1790000001.0,"ram":1000}]
["cell",{"number":6,"source":"x = 1","started":1790000001.0,"seconds":2.5,"status":"ok","cpu_seconds":2.0,"ram_peak":5000,"later":"key"}]
["packages",{"versions":{"pyyaml":"0.1","psutil":"0.2","gone":"1","unused":"1"},"imported":["yaml","gone"]}]
["a-later-kind",{}]
["save",{"step":3,"time":1790000004.0}]
["start",{"number":7,"source":"df = pd.read_csv(...)","started":1790000005.0,"ram":1000}]
["reading",{"time":1790000009.0,"cpu_percent":50,"ram":12240656793}]
["reading",{"time":17900
"""
END = '["end",{"how":"out-of-memory","heard":1790000009.0,"cell":7,"source":"df = pd.read_csv(...)","ram":12240656793,"ram_limit":12348030976}]\n'
RUNS = "mnist/.nbenv/runs"


def setup():
    return nbenv.setup("mnist", show=False)


def test_format_1_opens_whole(here):
    write_files(here / RUNS, {"20260921-141320-000abcd.jsonl": DIED + END})
    env = setup()
    old, new = env.runs()
    assert (old.id, old.started.timestamp(), old.seconds, new.ending) == (
        "20260921-141320-000abcd",
        1790000000,
        9,
        "running",
    )
    assert (
        old.explanation
        == "The kernel ran out of RAM in cell 7 (which starts with `df = pd.read_csv(...)`), at 11.4 of 11.5 GiB."
    )
    assert [(cell.number, cell.seconds, cell.status) for cell in old.cells] == [(6, 2.5, "ok"), (7, 4, "died")]
    assert ([row["ram"] for row in old.readings], [save["step"] for save in old.saves]) == ([12240656793], [3])
    changes = {change.name: change.before for change in env.changes()}
    assert {"Python": "3.9.1", "image": "release-1", "pyyaml": "0.1", "gone": "1"}.items() <= changes.items()
    assert "unused" not in changes
    assert env.changes(since=old) == env.changes(old.id)
    assert env.changes(new) == []
    assert [problem.code for problem in env.problems] == ["environment-changed"]


@pytest.mark.parametrize(("since", "error"), [("nope", ValueError), ("../x", ValueError), (-2, TypeError)])
def test_a_bad_since(here, since, error):
    with pytest.raises(error, match=r"env.runs\(\)"):
        setup().changes(since)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\0" * 99,
        DIED.replace('"format":1', '"format":2'),
        '["run",{"format":1}]',
        DIED.replace("1790000000.0", '"x"'),
        DIED.replace("1790000009.0", "1e300"),
        DIED.replace('"source":"x = 1"', '"source":7'),
        DIED.replace('"Python":"3.9.1"', '"torch":[2]'),
        DIED.replace('"open":[]', '"open":null'),
        DIED.replace('"imported":["yaml","gone"]', '"imported":[1]'),
        DIED + END.replace('"cell":7', '"stack":3'),
        pytest.param(DIED + "[\n" * 3_000_000, id="junk"),
    ],
)
def test_a_journal_that_cannot_be_read_is_passed_over_and_left_alone(here, content):
    write_files(here / RUNS, {"20260921-141320-000abcd.jsonl": content, "notes.txt": "mine"})
    env = setup()
    assert [run.ending for run in env.runs()] == ["running"]
    assert "kernel-died" not in str(env.problems)
    assert (here / RUNS / "20260921-141320-000abcd.jsonl").read_text().startswith(content)


@pytest.mark.parametrize(("silent_for", "ending"), [(30, "unknown"), (3600, "vanished")])
def test_a_kernel_on_another_node_is_dead_only_after_a_long_silence(here, silent_for, ending):
    write_files(
        here / RUNS, {"20260921-141320-000abcd.jsonl": DIED.replace("1790000009.0", str(time.time() - silent_for))}
    )
    env = setup()
    assert env.runs()[0].ending == ending
    assert ("kernel-died" in [problem.code for problem in env.problems]) == (ending == "vanished")


def test_old_runs_are_dropped(here):
    write_files(here / RUNS, {f"20260101-000000-{n:07}.jsonl": DIED + END for n in range(journal.KEPT_RUNS + 5)})
    runs = setup().runs()
    assert (len(runs), runs[0].id, runs[-1].ending) == (journal.KEPT_RUNS, "20260101-000000-0000006", "running")


@pytest.mark.parametrize("count", [3, journal.KEPT_RUNS])
def test_a_run_comes_after_those_whose_clock_was_ahead(here, count):
    future = {f"20990101-235959-{n:03}ffff.jsonl": DIED + END for n in range(count)}
    write_files(here / RUNS, {**future, "9 of mine.jsonl": "{}"})
    this = setup().runs()[-1]
    assert this.ending == "running"
    assert this.id.startswith("20990102-000000-")
    assert this.started.year < 2099


def test_the_version_that_was_loaded_is_recorded_and_not_the_one_installed_over_it(machine):
    machine.install("states", "1.0").install("silent", "1.0", files={"silent.py": ""}).install("later", "1.0")
    machine.run(f"""
        from nbenv._session import current_session
        def upgrade(name):
            folder = Path({str(machine.site)!r}, f"{{name}}-1.0.dist-info")
            (folder / "METADATA").write_text(f"Name: {{name}}\\nVersion: 2.0\\n")
            folder.rename(folder.with_name(f"{{name}}-2.0.dist-info"))
            for file in folder.parent.glob(f"{{name}}/__init__.py"):
                file.write_text("__version__ = '2.0'  # newer")
        import silent, states
        upgrade("states")
        nbenv.setup("mnist", show=False)
        current_session().record.run.catch_up(0)
        upgrade("silent"); upgrade("later")
        import later
        tell(None)
    """)
    changes = machine.run("tell([list(vars(change).values()) for change in nbenv.setup('mnist').changes()])")
    assert changes == [["silent", "1.0", "2.0"], ["states", "1.0", "2.0"]]


def test_a_long_run_stays_within_its_cap_and_keeps_its_latest_cells(here):
    env, cell_watcher = setup(), current_session().record.cell_watcher
    [path] = (here / RUNS).iterdir()
    for number in range(5000):
        cell_watcher.start_cell(number, "x" * 200)
        cell_watcher.end_cell("ok")
        assert path.stat().st_size < journal.MAX_BYTES + 2000
    assert [cell.number for cell in env.runs()[-1].cells] == list(range(5000 - KEPT_CELLS, 5000))
    assert env.runs()[-1].cells == env.cells()
    assert "the latest and the costliest of 1,000" in str(env.cells())
    assert json.loads(path.read_text().partition("\n")[0])[1]["format"] == 1


def test_each_project_has_its_own_runs_and_a_deleted_record_starts_again(here):
    first, other = setup(), nbenv.setup("other", show=False)
    assert [[run.ending for run in env.runs()] for env in (first, other)] == [["ended"], ["running"]]
    [path] = (here / "other/.nbenv/runs").iterdir()
    path.unlink()
    assert [run.ending for run in nbenv.setup("other", show=False).runs()] == ["running"]


BEFORE = {
    "Python": "3.13.5",
    "accelerator": "Tesla T4",
    "driver": "1",
    "torch": "2.9.0+cu126",
    "torchvision": "0.24.0+cu126",
    "jax": None,
}


def after(made, before=BEFORE, death=None):
    return made.with_fields(last_run=LastRun("id", before, death))


def test_a_changed_framework_is_one_line_with_the_pins():
    problem = after(MadeFacts().on("colab").with_gpus().with_torch("2.11.0+cu128")).problem("environment-changed")
    assert (problem.severity, problem.message) == ("info", "Since the last run: torch 2.9.0+cu126 → 2.11.0+cu128.")
    assert "%pip install torch==2.9.0+cu126 torchvision==0.24.0+cu126 --extra-index-url" in problem.fix


def test_what_counts_as_a_change():
    same = MadeFacts().with_torch("2.9.0+cu126")
    assert after(same.with_gpus().with_framework("jax", "0.7.2", "cuda", cuda=(12,))).severities() == {}
    assert "Tesla T4 → 2 × L4" in after(same.with_gpus(2, name="L4")).problem("environment-changed").message
    assert "Tesla T4 → none" in after(same).problem("environment-changed").message
    assert after(same.with_hardware(complete=False)).severities() == {}
    assert "pip" not in after(same.with_gpus().with_host(python="3.14.0")).problem("environment-changed").fix


@pytest.mark.parametrize("accelerator", [None, "Tesla T4"])
def test_no_pin_undoes_a_move_to_a_gpu_or_to_its_build(accelerator):
    before = {"accelerator": accelerator, "torch": "2.13.0+cpu"}
    problem = after(MadeFacts().with_gpus().with_torch("2.13.0+cu128"), before).problem("environment-changed")
    assert "2.13.0+cpu → 2.13.0+cu128" in problem.message
    assert "pip" not in problem.fix


def test_a_low_last_reading_is_not_passed_off_as_the_peak():
    death = Ending("out-of-memory", 0, None, 7, "load()", 2 << 30, 12 << 30)
    made = after(MadeFacts(), {}, death)
    assert made.problem("kernel-died").message.endswith(
        "(which starts with `load()`). At the last reading, 2.0 of 12.0 GiB of RAM were in use."
    )
    assert "kernel-died" not in after(MadeFacts(), {}).passed()
