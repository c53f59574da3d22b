"""`restore()` notices an edited cell, and never an unedited one."""

import gc
import os
import time
import uuid
import warnings
import weakref

import pytest

import nbenv
from tests.checkpoints.loop.test_loops import Fuse, Killed
from tests.rig import needs

pytestmark = pytest.mark.filterwarnings("error:nbenv")


def warnings_of(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return "\n".join(str(each.message) for each in told if "nbenv" in str(each.message))


def test_plain_values(env):
    def cell(rate=0.1, sizes=(8, 4), epsilon=1.0):
        values = {"rate": rate, "sizes": list(sizes), "epsilon": epsilon, "run_id": uuid.uuid4().hex}
        state = {"hp": {**values, "start_time": time.time(), "api_key": uuid.uuid4().hex}, "losses": []}
        kept.append(state)
        checkpoints = env.checkpoints(state)
        step = checkpoints.restore()
        state["hp"]["epsilon"] /= 2
        state["losses"].append(step)
        checkpoints.save(step + 1)

    kept = []
    assert [warnings_of(cell) for _ in range(3)] == [""] * 3
    for _ in range(2):
        told = warnings_of(cell, rate=0.2)
        assert "hp: 'rate' was 0.1, and is now 0.2. The checkpoint's is used" in told
        assert '`config={"rate": 0.2}`' in told
        assert "start_over()" in told
        assert "epsilon" not in told
    assert "was (8, 4), and is now (8, 8)" in warnings_of(cell, sizes=(8, 8))
    assert "was 1, and is now 0.5" in warnings_of(cell, epsilon=0.5)
    assert warnings_of(cell) == ""


def test_values_that_have_moved_on_are_no_edit_when_only_the_loops_cell_is_run_again(env):
    progress = {"best": 0.0}
    for _ in range(3):
        checkpoints = env.checkpoints({"progress": progress})
        step = checkpoints.restore()
        progress["best"] += 1
        checkpoints.save(step + 1)
        progress["best"] += 1  # in an iteration that was never saved
        del checkpoints
    assert progress == {"best": 4}


@pytest.fixture
def train(env, torch):
    nn, schedules = torch.nn, torch.optim.lr_scheduler

    def build(lr=0.01, kind=torch.optim.Adam, act=nn.ReLU, p=0.1, gamma=0.5, more=(), frozen=False, schedule=None):
        model = nn.Sequential(nn.Linear(4, 8), act(), nn.Dropout(p), nn.Linear(8, 1), *more)
        model[0].requires_grad_(not frozen)
        optimizer = kind(model.parameters(), lr=lr)
        scheduler = schedule(optimizer) if schedule else schedules.StepLR(optimizer, 1, gamma)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def run(state=None, *, steps=2, if_edited=None, **edits):
        state = state or build(**edits)
        checkpoints = env.checkpoints(state, if_edited=if_edited)
        first = checkpoints.restore()
        for step in range(first, first + steps):
            state["model"](torch.ones(4)).sum().backward()
            state["optimizer"].step()
            if scheduler := state.get("scheduler"):
                scheduler.step(*[1.0] * isinstance(scheduler, schedules.ReduceLROnPlateau))
            checkpoints.save(step + 1)
        return first, state["optimizer"].param_groups[0]["lr"]

    run.build = build
    return run


@pytest.mark.full
def test_each_kind_of_edit_to_a_torch_run(train, torch):
    train()
    edits = {
        "model.1 was ReLU, and is now Tanh. Yours is used": {"act": torch.nn.Tanh},
        "model.2: p was 0.1, and is now 0.5. Yours is used": {"p": 0.5},
        "model.4 was absent, and is now Sigmoid. Yours is used": {"more": [torch.nn.Sigmoid()]},
        "model.0: requires_grad was True, and is now False. Yours is used": {"frozen": True},
    }
    for words, edit in edits.items():
        told = warnings_of(train, steps=0, **edit)
        assert words in told
        assert told.count(" was ") == 1
    assert warnings_of(train) == ""
    assert "Tanh" in warnings_of(train, act=torch.nn.Tanh)
    assert warnings_of(train, act=torch.nn.Tanh) == ""


@pytest.mark.full
@pytest.mark.parametrize("name", ["OneCycleLR", "ReduceLROnPlateau", "CosineAnnealingWarmRestarts", "LambdaLR"])
def test_what_a_scheduler_moves_is_no_edit(train, torch, name):
    def schedule(optimizer, setting=2):
        options = {
            "OneCycleLR": {"max_lr": setting, "total_steps": 50},
            "ReduceLROnPlateau": {"patience": 0, "factor": 1 / setting},
            "CosineAnnealingWarmRestarts": {"T_0": setting, "T_mult": 2},
            "LambdaLR": {"lr_lambda": lambda step: 1 / (setting + step)},
        }
        return getattr(torch.optim.lr_scheduler, name)(optimizer, **options[name])

    state = train.build(schedule=schedule)
    for each in (state, state, train.build(schedule=schedule), state):
        train(each, steps=3)
    edited = train.build(schedule=lambda optimizer: schedule(optimizer, 3))
    if name == "LambdaLR":  # whose function no checkpoint overrides
        assert " was " in warnings_of(train, edited)
    else:
        with pytest.raises(nbenv.NbenvError, match="would override an edit"):
            train(edited)


@pytest.mark.full
def test_an_edit_that_the_checkpoint_would_override_needs_a_choice(env, train, torch, said):
    assert train() == (0, 0.0025)
    edits = {
        "optimizer's lr is 0.04 and was 0.01.*new.*continue": {"lr": 0.04},
        "scheduler's gamma is 0.9 and was 0.5": {"gamma": 0.9},
        "optimizer is AdamW and was Adam(?!.*continue)": {"kind": torch.optim.AdamW, "if_edited": "continue"},
    }
    for words, edit in edits.items():
        state = train.build(**{key: value for key, value in edit.items() if key != "if_edited"})
        with pytest.raises(nbenv.NbenvError, match=words):
            train(state, if_edited=edit.get("if_edited"))
        assert not state["optimizer"].state
    assert train(lr=0.04, gamma=0.25, if_edited="continue") == (2, 0.01 / 16)
    assert "It goes on with the edit: optimizer's lr is 0.04 and was 0.01 and" in said()
    assert train(lr=0.04, gamma=0.25, steps=1) == (4, 0.01 / 64)


@pytest.mark.full
def test_a_new_run_by_hand_has_its_own_folder_and_undoing_the_edit_resumes_the_old(env, train, said):
    train()
    assert [train(lr=0.5, if_edited=choice)[0] for choice in ("new", "new", None)] == [0, 2, 4]
    assert said().count("A new run, since optimizer's lr is 0.5 and was 0.01.") == 1
    assert env.checkpoints().latest().path.parent.name.startswith("run-2-lr=0.5-")
    assert [train(if_edited=choice)[0] for choice in (None, "new")] == [2, 4]
    assert env.checkpoints().latest().path.parent == env.paths.model
    assert [run.settings["optimizer.lr"] for run in env.experiments()] == [0.5, 0.01]
    env.checkpoints().start_over()
    assert os.listdir(env.paths.model) == ["checkpoints.earlier-1"]


@pytest.mark.full
def test_wrappers_are_no_edit_and_no_model_is_kept_alive(train, torch):
    state = train.build()
    train(state)
    model = weakref.ref(state["model"])
    state = train.build()
    train({**state, "model": torch.nn.DataParallel(state["model"])})
    gc.collect()
    assert model() is None


@pytest.mark.full
def test_a_scheduler_that_is_not_in_the_state(env, train, torch):
    state = train.build()
    scheduler = state.pop("scheduler")
    assert warnings_of(train, state).count("'optimizer' has had a scheduler") == 1
    assert warnings_of(env.checkpoints({**state, "all": [scheduler]}, folder="nested").restore) == ""
    optimizer = torch.optim.SGD(state["model"].parameters(), lr=1)
    checkpoints = env.checkpoints({"optimizer": optimizer}, folder="late")
    checkpoints.restore()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert "has had a scheduler" in warnings_of(checkpoints.save, 1)


BUILDERS = {
    "flax": """
        import optax
        from flax import nnx
        def build(rate, drop):
            model = nnx.Sequential(nnx.Linear(2, 2, rngs=(rngs := nnx.Rngs(0))), nnx.Dropout(drop, rngs=rngs))
            return {"model": model, "optimizer": nnx.Optimizer(model, optax.adamw(rate), wrt=nnx.Param)}
    """,
    "mlx": """
        import mlx.nn as nn, mlx.optimizers
        def build(rate, drop):
            return {"model": nn.Sequential(nn.Linear(2, 2), nn.Dropout(drop)), "optimizer": mlx.optimizers.Adam(rate)}
    """,
    "keras": """
        os.environ["KERAS_BACKEND"] = "jax"
        import keras
        def build(rate, drop):
            model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2), keras.layers.Dropout(drop)])
            model.compile(keras.optimizers.Adam(rate), "mse")
            return {"model": model}
    """,
}


@pytest.mark.full
@pytest.mark.parametrize("library", BUILDERS)
def test_edits_in_the_other_frameworks(machine, library):
    needs.module(library)
    told = machine.run(f"""{BUILDERS[library]}
        import warnings
        env, said = nbenv.setup(show=False), []
        for rate, drop in (0.01, 0.25), (0.01, 0.25), (0.5, 0.25), (0.01, 0.75):
            with warnings.catch_warnings(record=True) as told:
                checkpoints = env.checkpoints(build(rate, drop))
                try: checkpoints.restore() or checkpoints.save(1)
                except nbenv.NbenvError as error: warnings.warn(f"nbenv raised: {{error}}")
            said.append(" ".join(str(each.message) for each in told if "nbenv" in str(each.message)))
        if {library != "flax"}:
            env.checkpoints(state := build(0.5, 0.25), if_edited="continue").restore()
            assert float(state.get("optimizer", getattr(state["model"], "optimizer", None)).learning_rate) == 0.5
        tell(said)
    """)
    assert told[:2] == ["", ""]
    assert "0.01" in told[2]
    assert "0.5" in told[2]
    assert "0.75" in told[3]
    assert ("Yours is used" if library == "flax" else "raised: The checkpoint would override") in told[2]


@pytest.mark.full
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_rate_that_is_set_by_hand_after_an_error_is_an_edit_that_can_be_gone_on_with(env, train, torch, scheduled):
    def loop(fuse, if_edited=None):
        for epoch in env.loop(range(4), every=0, if_edited=if_edited):
            fuse(epoch)
            optimizer.step()
            scheduled and scheduler.step()
        return fuse.worked

    _, optimizer, scheduler = train.build().values()
    optimizer = optimizer if scheduled else torch.optim.SGD(optimizer.param_groups[0]["params"], lr=0.01)
    for count in (2, 1):
        with pytest.raises(Killed):
            loop(Fuse(count))
    optimizer.param_groups[0]["lr"] = 1e-4
    assert loop(Fuse(), "continue") == [3]
    assert optimizer.param_groups[0]["lr"] == (1e-4 / 2 if scheduled else 1e-4)
