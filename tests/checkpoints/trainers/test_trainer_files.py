"""`latest()` and `best()` on what Lightning, Keras and Trainer write."""

import os
import pickle
import zipfile

import pytest

import nbenv
from tests.checkpoints.test_checkpoints import Payload, safetensors, trainers, write_zip
from tests.rig import needs
from tests.rig.tree import write_files

pytestmark = pytest.mark.filterwarnings("error:nbenv")


def write_ckpt(file, **fields):
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(fields, protocol=2))


def test_lightnings_files_go_by_their_step_and_run_no_code(env):
    steps = {"lightning_logs/version_0/checkpoints/a.ckpt": 9, "last.ckpt": 70_000, "checkpoints/b.ckpt": 300}
    for name, step in steps.items():
        write_ckpt(env.paths.model / name, epoch=1, global_step=step, **{"pytorch-lightning_version": "2"}, x=Payload())
    write_ckpt(env.paths.model / "not-lightnings.ckpt", weights=[])
    assert [each.step for each in env.checkpoints().all()] == [9, 300, 70_000]
    assert not os.path.exists("ran")
    assert env.checkpoints({"state": []}).latest() is None
    os.truncate(env.paths.model / "last.ckpt", 50)
    os.utime(env.paths.model / "last.ckpt", (2e9, 2e9))
    with pytest.warns(UserWarning, match="last.ckpt: it is cut short"):
        assert env.checkpoints().latest().step == 300
    env.checkpoints().start_over()
    assert env.checkpoints().latest() is None
    assert env.checkpoints(folder="checkpoints.earlier-1").all()[0].step == 9


@pytest.mark.parametrize(
    ("oldest_first", "latest", "step"),
    [
        (["m-10-0.50.keras", "m-09-0.99.keras"], 0, 10),
        (["resnet50_epoch12.keras", "resnet50_epoch3.keras"], 0, 12),
        (["7.keras", "last.keras"], 1, 0),
        (["loss-0.9.keras", "loss-0.1.keras"], 1, 0),
    ],
)
def test_keras_files_go_by_their_number_or_else_their_time(env, oldest_first, latest, step):
    for moment, name in enumerate(oldest_first):
        write_zip(env.paths.model / name)
        os.utime(env.paths.model / name, (moment, moment))
    assert env.checkpoints().latest() == nbenv.Checkpoint(path=env.paths.model / oldest_first[latest], step=step)


TORN = {
    "mine/adapter_model.safetensors is cut short": lambda folder: os.truncate(
        folder / "mine/adapter_model.safetensors", 99
    ),
    "the weights of the adapter mine are missing": lambda folder: (folder / "mine/adapter_model.safetensors").unlink(),
    "adapter_config.json is missing": lambda folder: (folder / "mine/adapter_config.json").unlink(),
    "optimizer.pt is missing": lambda folder: (folder / "optimizer.pt").unlink(),
}


@pytest.mark.parametrize("flaw", TORN)
def test_a_named_adapter(env, flaw):
    for step in (1, 2):
        folder = trainers(env.paths.model, step)
        (folder / "model.safetensors").unlink()
        write_files(folder, {"mine/adapter_config.json": "{}"})
        (folder / "mine/adapter_model.safetensors").write_bytes(safetensors(100))
    assert env.checkpoints().latest().step == 2
    TORN[flaw](folder)
    with pytest.warns(UserWarning, match=flaw):
        assert env.checkpoints().latest().step == 1


def test_deepspeeds_checkpoint_has_no_optimizer_at_its_top(env):
    write_files(trainers(env.paths.model, 4), {"global_step4/x": "x"})
    (env.paths.model / "checkpoint-4/optimizer.pt").unlink()
    assert env.checkpoints().latest().step == 4


@pytest.mark.parametrize("best", [None, "min"])
def test_the_best_of_a_trainer_that_gives_only_a_path(env, best):
    for step, best_step, metric in (1, 1, 0.9), (2, 2, 0.5), (12, 2, 0.5):
        trainers(
            env.paths.model, step, best_model_checkpoint=f"/old/machine/checkpoint-{best_step}", best_metric=metric
        )
    found = env.checkpoints(best=best).best()
    assert (found.step, found.metric) == (2, 0.5)


@pytest.mark.full
def test_real_lightning_resumes_and_real_keras_loads(machine):
    for library in ("lightning", "keras"):
        needs.module(library)
    steps, loaded, damaged = machine.with_variables(KERAS_BACKEND="torch").run("""
        import keras, lightning, numpy, torch
        env, steps = nbenv.setup(show=False), []
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                steps.append(self.global_step)
                return self.layer(batch).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        for epochs in (1, 2):
            trainer = lightning.Trainer(default_root_dir=env.paths.model, max_epochs=epochs, enable_progress_bar=False, accelerator="cpu")
            trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(2, 1)), ckpt_path=env.checkpoints().latest())
        steps.append(env.checkpoints().latest().step)

        loaded, damaged, x = [], [], numpy.ones((2, 1))
        for suffix in (".keras", ".weights.h5"):
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            saver = keras.callbacks.ModelCheckpoint(f"{env.paths.model}/k{suffix}/{{epoch:02d}}{suffix}", save_weights_only="h5" in suffix)
            model.fit(x, x, epochs=2, callbacks=[saver], verbose=0)
            latest, other = env.checkpoints(folder=f"k{suffix}").latest(), keras.models.clone_model(model)
            other.load_weights(latest.path)
            loaded.append([latest.step, bool(other.get_weights()[0] == model.get_weights()[0])])
            os.truncate(latest, latest.path.stat().st_size - 1)
            damaged.append(env.checkpoints(folder=f"k{suffix}").latest().step)
        tell([steps, loaded, damaged])
    """)
    assert (steps, loaded, damaged) == ([0, 1, 2, 3, 4], [[2, True]] * 2, [1, 1])
