"""A Trainer with our callback does not go on under arguments that have been edited."""

import os

import pytest

import nbenv
from tests.rig import needs

pytestmark = pytest.mark.full


@pytest.fixture
def train(env, torch):
    needs.module("transformers")
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def run(steps, if_edited=None, *, has_callback=True, asks_first=False, own_rate=None, model=None, **edits):
        """Returns each step that is done, with its rate."""
        done = []

        class Noting(TrainerCallback):
            def on_step_begin(self, args, state, control, optimizer, **others):
                done.append((state.global_step, round(optimizer.param_groups[0]["lr"], 9)))

        options = {"learning_rate": 0.1, "lr_scheduler_type": "constant", "per_device_train_batch_size": 2, **edits}
        arguments = TrainingArguments(
            env.paths.model, max_steps=steps, report_to="none", disable_tqdm=True, use_cpu=True, **options
        )
        checkpoints = env.checkpoints(if_edited=if_edited)
        first = checkpoints.latest() if asks_first else None
        callbacks = [Noting, *[checkpoints.callback()] * has_callback]
        model = model or Model(2, 1)
        own = own_rate and torch.optim.SGD(model.parameters(), own_rate)
        trainer = Trainer(
            model, arguments, optimizers=(own, None), train_dataset=[{"x": [1.0, 2.0]}] * 16, callbacks=callbacks
        )
        trainer.train(resume_from_checkpoint=first or checkpoints.latest())
        return done

    run.Model = Model
    return run


def test_an_edit_needs_a_choice_and_going_on_puts_it_in_force(train):
    train(2)
    assert train(3, logging_steps=1, dataloader_pin_memory=False, run_name="other") == [(2, 0.1)]
    for name, value in {"learning_rate": 0.5, "per_device_train_batch_size": 4, "lr_scheduler_type": "cosine"}.items():
        with pytest.raises(nbenv.NbenvError, match=f"Trainer's {name} is {value} and was .*if_edited"):
            train(5, **{name: value})
    assert train(5, "continue", learning_rate=0.5) == [(3, 0.5), (4, 0.5)]
    assert train(6, learning_rate=0.5) == [(5, 0.5)]


def test_a_new_run_gets_a_folder_and_undoing_the_edit_resumes_the_old_one(env, train):
    train(2)
    with pytest.raises(nbenv.NbenvError, match=r"Call `latest\(\)` after"):
        train(1, "new", asks_first=True, learning_rate=0.5)
    assert train(1, "new", learning_rate=0.5) == [(0, 0.5)]
    assert train(3) == [(2, 0.1)]
    assert train(2, learning_rate=0.5) == [(1, 0.5)]
    assert [name[:-5] for name in os.listdir(env.paths.model) if "run" in name] == ["run-2-learning_rate=0.5"]
    assert [run.settings["Trainer.learning_rate"] for run in env.experiments()] == [0.1, 0.5]


def test_a_checkpoint_from_before_the_callback_is_judged_by_its_rate(train):
    train(2, has_callback=False)
    with pytest.raises(nbenv.NbenvError, match=r"learning_rate is 0\.5 and was 0\.1"):
        train(3, learning_rate=0.5)
    assert train(3) == [(2, 0.1)]


def test_the_error_leaves_the_model_as_it_was_and_a_trained_one_begins_no_new_run(train):
    train(2, model=(trained := train.Model(2, 1)))
    before = (model := train.Model(2, 1)).weight.tolist()
    with pytest.raises(nbenv.NbenvError, match="would override"):
        train(3, model=model, learning_rate=0.5)
    assert model.weight.tolist() == before
    with pytest.raises(nbenv.NbenvError, match="`model` has been trained or restored already"):
        train(1, "new", model=trained, learning_rate=0.5)
    assert train(1, "new", model=model, learning_rate=0.5) == [(0, 0.5)]


def test_an_optimizer_of_the_users_counts_too(env, train):
    train(2, own_rate=0.01)
    with pytest.raises(nbenv.NbenvError, match=r"optimizer's lr is 0\.02 and was 0\.01"):
        train(4, own_rate=0.02)
    assert train(4, "continue", own_rate=0.02) == [(2, 0.02), (3, 0.02)]
    assert "It was edited at step 2" in repr(env.experiments())


def test_a_checkpoint_with_another_machines_scaler_and_optimizer_is_no_edit(env, train, torch):
    train(2, optim="adamw_torch_fused")
    torch.save(torch.amp.GradScaler("cpu").state_dict(), env.paths.model / "checkpoint-2/scaler.pt")
    assert train(4, optim="adamw_torch") == [(2, 0.1), (3, 0.1)]
    assert not torch.load(env.paths.model / "checkpoint-4/optimizer.pt")["param_groups"][0]["fused"]
