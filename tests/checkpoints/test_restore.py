"""What `restore()` says, going back to an older checkpoint, and starting over."""

import json
import os
import time

import pytest

import nbenv
from tests.checkpoints.test_checkpoints import names, save_steps
from tests.rig import needs
from tests.rig.tree import write_files

pytestmark = pytest.mark.filterwarnings("error:nbenv")


def everything_in(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_one_line_says_what_happened(here, said):
    env = nbenv.setup("p", show="text", record=False)
    env.checkpoints({"history": []}).restore()
    assert said() == f"nbenv: Starting afresh: there is no checkpoint in {env.paths.model}.\n"
    manifest = save_steps(env, [0.5, 0.25]).latest().path / "nbenv-manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "time": time.time() - 3.5 * 3600}))
    env.checkpoints({"history": []}).restore()
    assert said() == f"nbenv: Resumed from step 2, metric 0.25, saved 3 hours ago: {manifest.parent}\n"


def test_a_quiet_script_is_told_only_of_a_resume_and_only_on_rank_0(env, said, monkeypatch):
    env.checkpoints({"history": []}).restore()
    assert said() == ""
    save_steps(env, [None])
    env.checkpoints({"history": []}).restore()
    assert "Resumed from step 1" in said()
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert env.checkpoints({"history": []}).restore() == 1
    assert said() == ""


@pytest.mark.stack
def test_a_notebook_is_told_in_its_output_and_warned_at_every_rerun(machine):
    kernel, cell = machine.kernel(), "c = env.checkpoints({'hp': {'lr': %s}}); c.save(c.restore() + 1);"
    kernel.run("import nbenv; env = nbenv.setup('p')")
    first, second, third = (kernel.run(cell % rate) for rate in (0.1, 0.2, 0.2))
    assert "Starting afresh" in first.stdout
    assert "Resumed from step 1" in second.stdout
    assert first.stderr == ""
    assert all("was 0.1, and is now 0.2" in again.stderr for again in (second, third))
    table = kernel.run("%load_ext nbenv\n%nbenv experiments")
    assert "<td" in table.html
    assert "model" in table.text


@pytest.mark.parametrize("other", ["last.pt", "12/state", "epoch=1.ckpt", "a.keras", "checkpoint_3/x", "m.weights.h5"])
def test_another_tools_checkpoints_are_named(env, said, other):
    write_files(env.paths.model, {other: "x", "notes.txt": "x"})
    env.checkpoints({"a": []}, folder="checkpoints").save(1)
    assert env.checkpoints({"a": []}).restore() == 0
    assert f"The folder has {other.partition('/')[0]}, which restore() cannot load" in said()


def test_objects_that_have_been_trained_are_not_called_new(env, said):
    history = [1]
    first = env.checkpoints({"history": history}, config={"lr": 1})
    first.save(1)
    env.checkpoints({"history": history}, config={"lr": 2}).restore()
    assert "'history' is not new" in said()
    env.checkpoints({"history": []}, config={"lr": 2}).restore()
    assert "not new" not in said()


def test_looking_at_an_older_checkpoint_changes_nothing(env):
    save_steps(env, [3, 1, 2, 4, 5], best="min")
    before, checkpoints = everything_in(env.paths.model), env.checkpoints({"history": (history := [])})
    assert (checkpoints.restore("best"), history) == (2, [1, 2])
    assert (checkpoints.restore(4), history) == (4, [1, 2, 3, 4])
    assert checkpoints.restore() == 5
    assert everything_in(env.paths.model) == before
    checkpoints.save(6)
    assert names(env.paths.model) == [f"checkpoint-{step}" for step in (2, 4, 5, 6)]


def test_training_on_from_an_older_one_sets_the_later_ones_aside(env, said):
    save_steps(env, [None] * 5)
    checkpoints = env.checkpoints({"history": (history := [])}, keep=1)
    checkpoints.restore(3)
    with pytest.raises(nbenv.NbenvError, match=r"checkpoint-3 is later.*restore\(step\).*start_over\(\)"):
        checkpoints.save(2)
    assert [each.step for each in checkpoints.all()] == [3, 4, 5]
    history.append("again")
    checkpoints.save(4)
    checkpoints.save(5)
    assert said().count("checkpoints.earlier-1") == 1
    assert [each.step for each in checkpoints.all()] == [5]
    assert env.checkpoints({"history": (old := [])}, folder="checkpoints.earlier-1").restore(4) == 4
    assert (old, history) == ([1, 2, 3, 4], [1, 2, 3, "again"])


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (9, nbenv.NbenvError, "no checkpoint of step 9, only of 1 and 3"),
        (2, nbenv.NbenvError, "checkpoint-2: nbenv-state.pkl is missing"),
        ("best", nbenv.NbenvError, "best='min'"),
        ("last", ValueError, "'best'"),
        (-1, ValueError, "at least 0"),
        (1.0, TypeError, "whole number"),
        (True, TypeError, "whole number"),
    ],
)
def test_a_checkpoint_that_is_not_there_is_never_replaced_by_another(env, step, error, words):
    save_steps(env, [None] * 3)
    (env.paths.model / "checkpoint-2/nbenv-state.pkl").unlink()
    with pytest.raises(error, match=words):
        env.checkpoints({"history": (history := [])}).restore(step)
    assert history == []


def test_starting_over_deletes_nothing(env, said):
    for number in (1, 2):
        checkpoints = save_steps(env, [1, 2, 3], best="min")
        checkpoints.start_over()
        assert f"checkpoints.earlier-{number}" in said()
        assert (checkpoints.restore(), checkpoints.latest(), checkpoints.best()) == (0, None, None)
    checkpoints.start_over()
    assert names(env.paths.model) == ["checkpoints.earlier-1", "checkpoints.earlier-2"]
    assert [each.step for each in env.checkpoints(folder="checkpoints.earlier-1").all()] == [1, 2, 3]
    assert "Checkpoint " not in str(nbenv.setup("p", show=False))


def test_another_rank_starts_over_without_waiting_for_rank_0(env, monkeypatch):
    save_steps(env, [None])
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    checkpoints = env.checkpoints({"history": []})
    checkpoints.start_over()
    assert checkpoints.restore() == 0
    assert names(env.paths.model) == ["checkpoint-1"]


def test_too_little_ram_is_not_called_damage(env, monkeypatch):
    checkpoints = save_steps(env, [None] * 2)
    with monkeypatch.context() as full:
        full.setattr(checkpoints._resumer.state, "read", lambda folder: bytearray(1 << 60))
        with pytest.raises(nbenv.NbenvError, match="too little free RAM") as caught:
            checkpoints.restore()
    assert isinstance(caught.value, MemoryError)
    assert checkpoints.restore() == 2


@pytest.mark.parametrize("file", ["nbenv-state.pkl", "nbenv-random.json", "nbenv-run.json"])
def test_a_changed_byte_in_any_file_of_ours_is_found(env, file):
    path = save_steps(env, [None] * 2).latest().path / file
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    checkpoints = env.checkpoints({"history": []})
    with pytest.warns(UserWarning, match=f"a checksum is wrong in {file}"):
        assert checkpoints.restore() == 1
    with pytest.warns(UserWarning, match="a checksum is wrong"):
        assert env.checkpoints().latest().step == 1
    path.write_bytes(data)
    os.utime(path, ns=(0, 0))
    assert checkpoints.restore() == 2


def test_drive_out_of_reach_is_told_for_every_folder_of_the_project(colab):
    needs.linux()
    counts = colab.run("""
        import warnings
        env, counts = nbenv.setup("p", show=False), []
        for options in ({}, {"folder": "a"}, {"config": {"lr": 1}}, {"folder": "/content/elsewhere"}):
            with warnings.catch_warnings(record=True) as told:
                env.checkpoints({"s": []}, **options).restore()
            counts.append(sum("out of reach" in str(each.message) for each in told))
        tell(counts)
    """)
    assert counts == [1, 1, 1, 0]
