"""`env.checkpoints()` on a disk, in this process. Whole runs that are killed are in test_killed_runs.py."""

import json
import math
import os
import pickle
import random
import shutil
import struct
import threading
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import nullcontext
from pathlib import Path

import pytest

import nbenv
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder import model_survey
from tests.rig import needs
from tests.rig.tree import write_files

pytestmark = pytest.mark.filterwarnings("error:nbenv")


@pytest.fixture
def env(here):
    return nbenv.setup("p", show=False)


@pytest.fixture
def torch():
    needs.module("torch")
    return __import__("torch")


class Counting:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def save_steps(env, metrics, **options):
    history = []
    checkpoints = env.checkpoints({"history": history}, **options)
    for step, metric in enumerate(metrics, 1):
        history.append(step)
        checkpoints.save(step, metric=metric)
    return checkpoints


def names(folder):
    return sorted(os.listdir(folder))


def incomplete():
    problems = nbenv.setup("p", show=False).problems
    return " ".join(f"{each.message} {each.fix}" for each in problems if each.code == "checkpoint-incomplete")


def rewrite_manifest(folder, step):
    """As someone who has tampered with a checkpoint would."""
    stored.write_manifest(folder, step, stored.read_manifest(folder)._replace(checksums=stored.own_checksums(folder)))


def safetensors(size):
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(size)


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data.pkl", "x" * 100)


def trainers(folder, step, **state):
    folder = folder / f"checkpoint-{step}"
    write_files(folder, {"trainer_state.json": json.dumps({"global_step": step, **state}), "config.json": "{}"})
    (folder / "model.safetensors").write_bytes(safetensors(100))
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        write_zip(folder / name)
    return folder


def test_a_first_run_has_none(env):
    checkpoints = env.checkpoints({"history": [1]}, best="min")
    assert (checkpoints.restore(), checkpoints.latest(), checkpoints.best(), checkpoints.all()) == (0, None, None, [])
    assert env.checkpoints(folder="new").latest() is None
    assert names(env.paths.model) == []


def test_everything_is_restored_in_place(env, capsys):
    def build(count):
        losses = [0.5] * count
        return {"counter": Counting(count), "log": {"losses": losses, "parts": [Counting(count)], count: 1}}, losses

    random.seed(1)
    saved = env.checkpoints(build(2)[0]).save(7, metric="0.25")
    expected = random.random()
    state, losses = build(5)
    assert env.checkpoints(state).restore() == 7
    assert random.random() == expected
    assert (state["counter"].count, state["log"]["parts"][0].count, losses) == (2, 2, [0.5, 0.5])
    assert list(state["log"]) == ["losses", "parts", 2, 5]  # a key that is new since the save is kept
    assert "It has nothing for state['log'][5], where your values stay" in capsys.readouterr().err
    assert (saved.path, saved.step, saved.metric) == (env.paths.model / "checkpoint-7", 7, 0.25)
    assert saved == env.checkpoints().latest()
    assert Path(saved) == saved.path == Path(f"{saved}")


VALUES = [
    *(None, True, -(2**70), math.inf, "é\0", b"", b"\xff", Path("a/b"), (1, [2]), {1, (2, 3)}, deque([1, 2], 2)),
    *({(1, 2): 3}, {"__nbenv__": "set"}, OrderedDict(a=1), OrderedDict({1: 2}), Counter(a=2), defaultdict(list, a=[1])),
]


def test_plain_values_come_back_as_they_were(env):
    env.checkpoints({"values": VALUES}).save(1)
    env.checkpoints({"values": (values := [])}).restore()
    assert repr(values) == repr(VALUES)


@pytest.mark.parametrize(
    ("options", "metrics", "kept", "best"),
    [
        ({}, [None] * 11, [9, 10, 11], None),
        ({"keep": None, "best": "max"}, [1, 2, 2, 0, 0], [1, 2, 3, 4, 5], 2),
        ({"keep": 2, "best": "min"}, [5, 1, 4, 3, 2], [2, 4, 5], 2),
        ({"keep": 1, "best": "max"}, [math.nan, -1, None, math.nan], [2, 4], 2),
        ({"keep": 1, "best": "min"}, [math.nan, math.inf, math.nan], [2, 3], 2),
        ({"keep": 1, "best": "min"}, [math.nan, math.nan], [2], None),
    ],
)
def test_rotation_keeps_the_newest_and_the_best(env, options, metrics, kept, best):
    checkpoints = save_steps(env, metrics, **options)
    assert [each.step for each in checkpoints.all()] == kept
    assert len(names(env.paths.model)) == len(kept)
    if "best" in options:
        assert [getattr(each.best(), "step", None) for each in (checkpoints, env.checkpoints())] == [best] * 2
    else:
        with pytest.warns(UserWarning, match="best='min'"):
            assert checkpoints.best() is None


def test_rotation_deletes_only_ours_and_only_after_a_commit(env):
    model = env.paths.model
    trainers(model, 1)
    write_files(model, {"checkpoint-0/mine": "x", "checkpoint-best/mine": "x"})
    checkpoints = env.checkpoints({"a": []}, keep=1)
    checkpoints.save(2)
    with pytest.raises(KeyboardInterrupt), checkpoints.saving(3) as folder:
        (folder / "half").write_text("x")
        raise KeyboardInterrupt
    assert checkpoints.latest().step == 2
    checkpoints.save(4)
    assert names(model) == ["checkpoint-0", "checkpoint-1", "checkpoint-4", "checkpoint-best"]


def test_a_damaged_one_does_not_count_as_kept(env):
    checkpoints = save_steps(env, [None] * 2, keep=2)
    (env.paths.model / "checkpoint-2/nbenv-state.pkl").unlink()
    checkpoints.save(3)
    assert [each.step for each in checkpoints.all()] == [1, 3]


DAMAGE = {
    "nbenv-state.pkl is missing": lambda folder: (folder / "nbenv-state.pkl").unlink(),
    "has 3 bytes instead of": lambda folder: os.truncate(folder / "nbenv-state.pkl", 3),
    "has 9,999 bytes instead of": lambda folder: os.truncate(folder / "nbenv-state.pkl", 9999),
    "has neither": lambda folder: (folder / stored.MANIFEST).unlink(),
    "manifest.json is damaged": lambda folder: os.truncate(folder / stored.MANIFEST, 20),
    "nbenv-manifest.json is damaged": lambda folder: (folder / stored.MANIFEST).write_text('{"format": 1, "files": 2}'),
    "needs a newer nbenv": lambda folder: (folder / stored.MANIFEST).write_text('{"format": 2}'),
    "it is empty": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
}


@pytest.mark.parametrize("flaw", DAMAGE)
def test_a_damaged_one_is_passed_over_and_saved_again(env, flaw):
    save_steps(env, [None] * 2)
    assert incomplete() == ""
    DAMAGE[flaw](env.paths.model / "checkpoint-2")
    assert flaw in incomplete()
    assert "Resume from checkpoint-1" in incomplete()
    checkpoints = env.checkpoints({"history": (history := [])})
    with pytest.warns(UserWarning, match=f"checkpoint-2: .*{flaw}") as warned:
        assert (checkpoints.restore(), history, checkpoints.latest().step) == (1, [1], 1)
    assert warned[0].filename == __file__
    is_ours = stored.read_manifest(env.paths.model / "checkpoint-2") is not None
    with nullcontext() if is_ours else pytest.warns(UserWarning, match="now checkpoint-2.earlier-1"):
        checkpoints.save(2)
    assert checkpoints.latest().step == 2
    assert incomplete() == ""


def test_with_none_whole_there_is_no_fresh_start(env):
    checkpoints = save_steps(env, [None] * 2)
    for each in checkpoints.all():
        (each.path / "nbenv-random.json").unlink()
    for call in (checkpoints.restore, checkpoints.latest):
        with pytest.raises(nbenv.NbenvError, match=r"No checkpoint in .* is complete .*checkpoint-2: .*checkpoint-1: "):
            call()
    assert "So is checkpoint-1. There is no complete one" in incomplete()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_restoring_runs_no_code_and_the_run_goes_on(env):
    newest = save_steps(env, [None] * 3).latest().path
    (newest / "nbenv-state.pkl").write_bytes(pickle.dumps({"history": Payload()}))
    rewrite_manifest(newest, 3)
    checkpoints = env.checkpoints({"history": []})
    with pytest.warns(UserWarning, match="not plain data"):
        assert checkpoints.restore() == 2
    assert not os.path.exists("ran")
    assert checkpoints.save(2).step == 2
    assert checkpoints.save(3) == checkpoints.latest()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"history": [9], "other": []}, "has no 'other', only 'history'"),
        ({"history": {}}, "is a list, not a dict"),
        ({"history": Counting()}, "'history' refused its state"),
        ({"history": [9, Counting()]}, "no state for one of the objects"),
    ],
)
def test_a_state_that_does_not_fit(env, state, words):
    save_steps(env, [None])
    before = repr(state)
    with pytest.raises(nbenv.NbenvError, match=words):
        env.checkpoints(state).restore()
    assert repr(state) == before


def test_a_part_of_the_state_can_be_restored(env):
    env.checkpoints({"a": [1], "b": [2]}).save(1)
    with pytest.warns(UserWarning, match="also holds 'b'"):
        assert env.checkpoints({"a": (part := [])}).restore() == 1
    assert part == [1]


def test_a_lower_step_loses_neither_run(env):
    save_steps(env, [None] * 5)
    with pytest.raises(nbenv.NbenvError, match="checkpoint-5 is later than step 3") as caught:
        env.checkpoints({"history": ["new run"]}).save(3)
    kept = Path(str(caught.value).rpartition("The new content is in ")[2].removesuffix("."))
    assert env.checkpoints({"history": (new := [])}, folder=kept.parent).restore() == 3
    assert new == ["new run"]
    assert [each.step for each in env.checkpoints().all()] == [3, 4, 5]


def test_the_same_step_replaces_only_this_runs_own(env):
    save_steps(env, [None]).save(1, metric=2)
    assert names(env.paths.model) == ["checkpoint-1"]
    assert env.checkpoints().latest().metric == 2
    with pytest.warns(UserWarning, match="not from this run"):
        env.checkpoints({"history": []}).save(1)
    assert names(env.paths.model) == ["checkpoint-1", "checkpoint-1.earlier-1"]


def test_saving_yields_an_empty_folder_and_adds_the_state(env):
    with env.checkpoints().saving(1, metric=3) as folder:
        assert names(folder) == []
        write_files(folder, {"sub/w": "12345"})
    assert stored.read_manifest(env.paths.model / "checkpoint-1")[:3] == (3, None, {"sub/w": 5})
    assert env.checkpoints().restore() == 1
    with pytest.raises(nbenv.NbenvError, match="not saved with a state"):
        env.checkpoints({"a": []}).restore()
    with env.checkpoints({"a": [1]}).saving(2) as folder:
        (folder / "w").write_text("x")
    assert env.checkpoints({"a": (values := [])}).restore() == 2
    assert values == [1]
    with pytest.raises(nbenv.NbenvError, match="wrote nothing"), env.checkpoints({"a": []}).saving(3):
        pass
    assert "saves nothing by itself" in repr(env.checkpoints().saving(3))


def test_a_file_that_is_still_open_is_not_measured(env):
    needs.linux()
    with pytest.raises(nbenv.NbenvError, match="w was still open"), env.checkpoints().saving(1) as folder:
        file = (folder / "w").open("w")
        file.write("buffered")
    file.close()
    assert env.checkpoints().latest() is None


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda env: env.checkpoints(Counting()), TypeError),
        (lambda env: env.checkpoints({"epoch": 3}), TypeError),
        (lambda env: env.checkpoints({1: []}), TypeError),
        (lambda env: env.checkpoints(keep=0), ValueError),
        (lambda env: env.checkpoints(keep=True), TypeError),
        (lambda env: env.checkpoints(best="lowest"), ValueError),
        (lambda env: env.checkpoints(folder=""), ValueError),
        (lambda env: env.checkpoints().save(1), ValueError),
        (lambda env: env.checkpoints({"a": []}).save(-1), ValueError),
        (lambda env: env.checkpoints({"a": []}).save(1.0), TypeError),
        (lambda env: env.checkpoints({"a": []}).save(1, metric=[1, 2]), TypeError),
        (lambda env: env.checkpoints({"a": []}).saving(1, metric="good"), ValueError),
        (lambda env: env.checkpoints({"a": [{"b": threading.Lock()}]}).save(1), TypeError),
    ],
)
def test_a_bad_argument_changes_nothing(env, call, error):
    with pytest.raises(error):
        call(env)
    assert names(env.paths.model) == []


def test_a_relative_folder_is_under_the_model_folder_unless_that_is_ambiguous(env, here):
    assert env.checkpoints({"a": []}, folder="run2").save(1).path == env.paths.model / "run2/checkpoint-1"
    trainers(here / "out", 5)
    with pytest.raises(ValueError, match="Give a full path"):
        env.checkpoints(folder="out")
    assert env.checkpoints(folder=here / "out").latest().step == 5


def test_only_rank_0_writes(env, monkeypatch):
    save_steps(env, [None])
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    checkpoints, before = env.checkpoints({"history": (history := [])}), random.getstate()
    random.random()
    assert checkpoints.restore() == 1
    assert history == [1]
    assert random.getstate() != before
    assert checkpoints.save(2).step == 2
    with checkpoints.saving(3) as folder:
        (folder / "w").write_text("x")
    assert names(env.paths.model) == ["checkpoint-1"]
    assert not folder.exists()


TORN_BY_TRAINER = {
    "has neither": lambda folder: (folder / "trainer_state.json").unlink(),
    "trainer_state.json is damaged": lambda folder: os.truncate(folder / "trainer_state.json", 5),
    "checkpoint-is-incomplete.txt": lambda folder: (folder / "checkpoint-is-incomplete.txt").touch(),
    "the weights are missing": lambda folder: (folder / "model.safetensors").unlink(),
    "model.safetensors is cut short": lambda folder: os.truncate(folder / "model.safetensors", 150),
    "optimizer.pt is missing": lambda folder: (folder / "optimizer.pt").unlink(),
    "optimizer.pt is cut short": lambda folder: os.truncate(folder / "optimizer.pt", 50),
    "b.safetensors is missing": lambda folder: (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "model.safetensors", "b": "b.safetensors"}}'
    ),
}


@pytest.mark.parametrize("flaw", TORN_BY_TRAINER)
def test_trainers_checkpoints(env, flaw):
    trainers(env.paths.model, 2, best_global_step=2, best_metric=0.5)
    newest = trainers(env.paths.model, 10, best_global_step=2, best_metric=0.5)
    assert [(each.step, each.metric) for each in env.checkpoints().all()] == [(2, 0.5), (10, None)]
    TORN_BY_TRAINER[flaw](newest)
    with pytest.warns(UserWarning, match=flaw):
        assert env.checkpoints().latest().step == 2
    assert flaw in incomplete()


def test_setup_does_not_call_another_programs_checkpoint_damaged(env):
    write_files(env.paths.model, {"checkpoint-5/random_states_0.pkl": "x", "checkpoint-6": "a file"})
    assert incomplete() == ""


def test_setup_finds_files_that_are_cut_short(env):
    model = env.paths.model
    write_zip(model / "whole.pt")
    write_files(model, {"old-format.pt": "\x80 pickle", "folder.ckpt/a": "x"})
    (model / "whole.safetensors").write_bytes(safetensors(10))
    assert incomplete() == ""
    for name, whole in (("a.pt", "whole.pt"), ("a.ckpt", "whole.pt"), ("a.safetensors", "whole.safetensors")):
        for size in (0, 3, 20, -1):
            (model / name).write_bytes((model / whole).read_bytes()[:size])
            assert f"{name} is incomplete: it is cut short" in incomplete()
        (model / name).unlink()


def test_setup_looks_at_no_more_than_it_needs_and_stops_in_time(env, monkeypatch):
    write_files(env.paths.model, {f"checkpoint-{step}": None for step in range(1000)})
    env.checkpoints({"a": []}).save(1000)
    examined, examine, stuck = [], stored.examine, threading.Event()
    monkeypatch.setattr(stored, "examine", lambda step, path: (examined.append(step), examine(step, path))[1])
    assert incomplete() == ""
    assert examined == [1000]
    shutil.rmtree(env.paths.model / "checkpoint-1000")
    monkeypatch.setattr(model_survey, "_CHECKPOINT_SECONDS", 0.3)
    monkeypatch.setattr(stored, "examine", lambda step, path: (step < 995 and stuck.wait(), examine(step, path))[1])
    said = incomplete()
    stuck.set()
    assert "checkpoint-999 is incomplete" in said
    assert "no complete one" not in said


def test_the_first_cell_imports_no_framework_for_a_checkpoint(machine):
    trainers(machine.cwd / "p/model", 40)
    assert machine.run("env = nbenv.setup('p'); tell(sorted(sys.modules.keys() & {'torch', 'numpy'}))") == []
    assert "checkpoint-40" in machine.last.stdout


@pytest.mark.full
def test_torch_and_numpy(env, torch):
    import numpy

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
        extra = {"scale": torch.randn(2, requires_grad=True)}
        optimizer = torch.optim.Adam([*model.parameters(), extra["scale"]])
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
        return {"model": model, "optimizer": optimizer, "schedule": schedule, "extra": extra, "values": []}

    def step(state):
        loss = (state["model"](torch.randn(4, 3)) * state["extra"]["scale"]).square().sum() * numpy.random.rand()
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        return loss

    first, second = build(0), build(1)
    first["values"] += [*VALUES, numpy.float32(0.1), numpy.float64(2), numpy.arange(4).reshape(2, 2), torch.bfloat16]
    loss = step(first)
    saved = env.checkpoints(first).save(numpy.int64(1), metric=loss)
    expected = [step(first).item() for _ in range(3)]
    assert env.checkpoints(second).restore() == 1
    assert saved.metric == loss.item()
    assert [step(second).item() for _ in range(3)] == expected
    assert repr(second["values"]) == repr(first["values"])
    build(2)["model"].load_state_dict(torch.load(saved.path / "nbenv-state.pt")["model"])
    with pytest.raises(nbenv.NbenvError, match=r"'model' refused its state .*size mismatch"):
        env.checkpoints({"model": torch.nn.Sequential(torch.nn.Linear(9, 2), torch.nn.BatchNorm1d(2))}).restore()
    with pytest.raises(TypeError, match="Give the model itself"):
        env.checkpoints({"model": first["model"].state_dict()})


@pytest.mark.full
def test_a_checkpoint_from_a_gpu_is_restored_without_one(env, torch, monkeypatch):
    needs.no_accelerator()
    model = torch.nn.Linear(2, 2)
    with monkeypatch.context() as gpu:  # all that a file knows of its device is this tag
        gpu.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        gpu.setattr(torch.cuda, "is_initialized", lambda: True)
        gpu.setattr(torch.cuda, "get_rng_state", lambda: torch.ones(16, dtype=torch.uint8))
        saved = env.checkpoints({"model": model}).save(1)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(saved.path / "nbenv-state.pt")
    other = torch.nn.Linear(2, 2)
    assert env.checkpoints({"model": other}).restore() == 1
    assert other.weight.equal(model.weight)


@pytest.mark.full
def test_a_gpus_generator_goes_back_to_the_gpu(env, torch, monkeypatch):
    gpus, put_back = torch.ones(16, dtype=torch.uint8), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_rng_state", put_back.append)
    checkpoints = env.checkpoints({"a": []})
    checkpoints.save(1)
    expected = torch.rand(1)
    checkpoints.restore()
    assert torch.rand(1) == expected
    assert [state.tolist() for state in put_back] == [gpus.tolist()]


@pytest.mark.full
def test_a_flipped_byte_and_code_in_torchs_file_are_passed_over(env, torch):
    checkpoints = env.checkpoints({"w": [torch.ones(10_000)]})
    files = [checkpoints.save(step).path / "nbenv-state.pt" for step in (1, 2, 3)]
    with files[1].open("r+b") as file:
        file.seek(20_000)
        file.write(b"\x01")
    torch.save({"w": Payload()}, files[2])
    rewrite_manifest(files[2].parent, 3)
    with pytest.warns(UserWarning, match="not plain data.*a checksum is wrong"):
        assert checkpoints.restore() == 1
    assert not os.path.exists("ran")


@pytest.mark.full
@pytest.mark.parametrize("through", ["nbenv.saving", "checkpoints.saving"])
def test_orbax_must_have_finished(machine, through):
    needs.module("orbax")
    block = "nbenv.saving(env.paths.model / 'checkpoint-1')" if through == "nbenv.saving" else "checkpoints.saving(1)"
    error, after_it, restored = machine.run(f"""
        import jax.numpy as jnp, orbax.checkpoint as ocp
        env = nbenv.setup(show=False)
        checkpoints, saver = env.checkpoints(), ocp.StandardCheckpointer()
        def save(wait):
            with {block} as folder:
                saver.save(folder / "state", {{"w": jnp.arange(1_000_000)}})
                wait()
        error = error_of(lambda: save(lambda: None))
        saver.wait_until_finished()  # which raises if its folder has been moved
        after_it = [name for name in os.listdir(env.paths.model) if not name.startswith(".nbenv-save-")]
        save(saver.wait_until_finished)
        tell([error, after_it, int(saver.restore(env.paths.model / "checkpoint-1/state")["w"][-1])])
    """)
    assert "Orbax was still writing" in error
    assert "wait_until_finished()" in error
    assert (after_it, restored) == ([], 999_999)


@pytest.mark.full
def test_a_full_disk_is_named_and_costs_no_checkpoint(machine):
    needs.module("torch")
    error, left = machine.with_files({"/disk": None}).run("""
        import torch
        os.system("mount -t tmpfs -o size=1m none /disk")
        checkpoints = nbenv.setup(show=False).checkpoints({"w": [torch.ones(150_000)]}, folder="/disk", keep=1)
        checkpoints.save(1)
        tell([error_of(lambda: checkpoints.save(2)), os.listdir("/disk")])
    """)
    assert error.startswith("NbenvError")
    assert "No space left" in error
    assert left == ["checkpoint-1"]
