"""When the callback has Trainer save, what it keeps, and how it answers Stop and a time limit."""

import json
import math
import os
import signal
import time

import pytest

from nbenv._checkpoints import unattended
from nbenv._checkpoints.loop import save_timer, signals
from nbenv._session import current_registry
from tests.rig import needs

pytestmark = pytest.mark.full

TRAINER = """
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
def train(env, steps, in_step=lambda step, model: None, every=None, **options):
    class Hook(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **others):
            control.should_training_stop = in_step(state.global_step + 1, model) is True
    torch.manual_seed(0)
    options = {"save_strategy": "no", "per_device_train_batch_size": 2, "learning_rate": 0.1, **options}
    arguments = TrainingArguments(env.paths.model, max_steps=steps, report_to="none", disable_tqdm=True, use_cpu=True, **options)
    data, checkpoints = [{"x": [1.0, n]} for n in range(16)], env.checkpoints()
    trainer = Trainer(Model(2, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=[Hook, checkpoints.callback(every)])
    trainer.can_return_loss = True
    trainer.train(resume_from_checkpoint=checkpoints.latest())
    return trainer
"""


@pytest.fixture
def train(env, torch):
    needs.module("transformers")
    exec(TRAINER, names := {})
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *arguments, **options: names["train"](env, *arguments, **options)
    end_of_the_cell()
    signal.signal(signal.SIGINT, before)


def end_of_the_cell():
    for training in list(current_registry().trainings.values()):
        training.end()


def steps(env):
    return [each.step for each in env.checkpoints().all()]


@pytest.mark.parametrize(("limit", "saved"), [(9, [1, 2, 3]), (None, [3])])
def test_it_saves_by_cost_unless_every_checkpoint_is_kept(env, train, monkeypatch, limit, saved):
    monkeypatch.setattr(save_timer, "_SHORTEST", 0)
    monkeypatch.setattr(save_timer, "_USUAL_SHARE", math.inf)
    monkeypatch.setattr(save_timer, "_MOST_OF_THE_TIME", math.inf)
    train(3, save_total_limit=limit)
    assert steps(env) == saved


@pytest.mark.parametrize(("limit", "kept"), [(1, [1, 6]), (2, [1, 6]), (3, [1, 5, 6])])
def test_it_keeps_the_best_and_the_newest_as_trainer_does(env, train, limit, kept):
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = train(6, save_total_limit=limit, save_strategy="steps", save_steps=1, **best)
    assert steps(env) == kept
    assert trainer.args.save_total_limit == limit


def test_it_saves_at_the_end_though_trainer_saves_only_the_best(env, train):
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    train(5, save_total_limit=2, save_strategy="best", **best)
    assert steps(env) == [1, 5]
    assert all(current_registry().store.last_saves.values())


def test_an_error_leaves_the_arguments_as_they_were(train):
    with pytest.raises(ZeroDivisionError):
        train(5, lambda step, model: 1 / (3 - step), every=0, save_total_limit=2)
    [training] = current_registry().trainings.values()
    assert training._rotation._arguments.save_total_limit == 2


@pytest.mark.parametrize("field", [{"settings": None}, {"settings": {"Trainer": [1]}}, {"edited_at": 7}])
def test_a_damaged_record_does_not_keep_it_from_resuming(env, train, field):
    train(2)
    (env.paths.model / "checkpoint-2/nbenv-run.json").write_text(json.dumps(field))
    assert "2" in str(env.experiments())
    train(3)
    assert steps(env) == [2, 3]


def test_the_limit_does_not_hide_an_early_stop(env, train, monkeypatch, said):
    def stop_early(step, model):
        current_registry().time_limit._ends_at -= 3600
        return step == 2

    monkeypatch.setattr(unattended, "runtime_began", lambda platform: time.time())
    with env.unattended(limit="1.5h"):
        train(9, stop_early)
    assert steps(env) == [2]
    assert "not finished" not in said()


def test_the_last_finite_checkpoint_is_kept_and_gone_back_to(env, train):
    def spoil(step, model):
        if step == 3:
            model.weight.data[0, 0] = math.nan

    with pytest.warns(UserWarning, match="after step 3. They were finite after step 2"):
        train(6, spoil, every=0, save_total_limit=1)
    assert steps(env) == [2, 6]
    with pytest.warns(UserWarning, match="goes back to checkpoint-2"):
        assert train(6, every=0, save_total_limit=1).model.weight.isfinite().all()
    assert steps(env) == [6]


def test_stop_waits_for_a_long_step(env, train, monkeypatch, said):
    def stop(step, model):
        time.sleep(0.05)
        if step == 3:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.2)

    monkeypatch.setattr(signals, "_SHORT_ITERATION", 0.01)
    with pytest.raises(KeyboardInterrupt):
        train(9, stop)
    end_of_the_cell()
    words = said()
    assert steps(env) == [3]
    assert "Stopping once this step is saved. A step takes about " in words
    assert "not saved" not in words


def test_a_second_stop_does_not_wait_and_says_what_is_lost(env, train, said):
    def stop(step, model):
        for _ in range(2 * (step == 5)):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(9, stop, save_strategy="steps", save_steps=3, save_total_limit=2)
    end_of_the_cell()
    assert "1 finished step is not saved. A rerun goes on from step 3, and repeats " in said()


def test_a_time_limit_ends_it_and_the_next_runtime_goes_on(env, train, monkeypatch, said):
    def an_hour(step, model):
        current_registry().time_limit._ends_at -= 3600

    monkeypatch.setattr(unattended, "runtime_began", lambda platform: time.time())
    weights = []
    for _ in range(2):
        current_registry().limit_reached = 0
        with env.unattended(limit="3.5h"):
            weights.append(train(6, an_hour).model.weight.tolist())
    assert steps(env) == [4, 6]
    assert "Saved step 4." in said()
    env.checkpoints().start_over()
    assert weights == [train(6).model.weight.tolist()]


def test_on_drive_old_ones_are_emptied_and_one_that_is_uploaded_stays(machine):
    needs.module("transformers")
    colab = machine.as_colab()
    kernel = colab.kernel()
    kernel.run(f"import nbenv, os, subprocess; env = nbenv.setup('p', show=False)\n{TRAINER}")
    kernel.run("""
def hold_one(step, model):
    global held
    if step == 4:
        with open(f"{os.environ['FAKE_COLAB']}/cloud/MyDrive/Colab Notebooks/p/model/checkpoint-3/optimizer.pt") as file:
            held = subprocess.Popen(["sleep", "600"], stdin=file)
    if step == 7:
        env.flush()
    seen.append([each.step for each in env.checkpoints().all()])
seen = []
train(env, 10, hold_one, every=0, save_total_limit=1);
""")
    assert kernel.value("os.stat(f'/proc/{held.pid}/fd/0').st_size") == 0
    assert kernel.value("[seen[5], seen[9]]") == [[1, 5], [6, 7, 9]]
    assert not [name for name in os.listdir(colab.my_drive / "Colab Notebooks/p/model") if "nbenv-save" in name]


@pytest.mark.full
def test_a_callback_that_was_made_before_transformers_was_imported(machine):
    needs.module("transformers")
    steps = machine.run("""
        checkpoints = (env := nbenv.setup("p", show=False)).checkpoints()
        callback, was_loaded = checkpoints.callback(every=0), "transformers" in sys.modules
        import torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).sum()}
        arguments = transformers.TrainingArguments(env.paths.model, max_steps=2, report_to="none", use_cpu=True)
        transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": [1.0]}] * 16, callbacks=[callback]).train()
        tell([was_loaded, [each.step for each in checkpoints.all()]])
    """)
    assert steps == [False, [1, 2]]
