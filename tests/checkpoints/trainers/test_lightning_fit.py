"""Lightning's `fit()` with our callback is killed, and ends as it does without nbenv."""

import pytest

from tests.checkpoints.conftest import serving
from tests.rig import needs

pytestmark = pytest.mark.full
programs = serving("import lightning, torch._dynamo, torchmetrics", needed=("lightning",))

START = """
import lightning as L, torch, torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
L.seed_everything(0, verbose=False)
X = torch.randn(24, 4); data = TensorDataset(X, X.sum(1, keepdim=True) + torch.randn(24, 1))
class Net(L.LightningModule):
    def __init__(self, rate=0.3):
        super().__init__(); self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.error, self.seen = torchmetrics.MeanAbsoluteError(), []
    def on_train_epoch_start(self): print("tick")
    def training_step(self, batch, number):
        loss = (self.layers(batch[0]) - batch[1]).square().mean(); self.log("loss", loss, on_epoch=True); return loss
    def validation_step(self, batch, number):
        self.error(self.layers(batch[0]), batch[1]); self.log("error", self.error)
    def on_train_epoch_end(self): self.seen.append((self.current_epoch, self.global_step, self.optimizers().param_groups[0]["lr"]))
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}
net, ours = Net(), env.checkpoints().callback()
quiet = dict(enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")
"""
END = """
metrics = {name: float(each) for name, each in trainer.callback_metrics.items()}
result = [each.tolist() for each in net.state_dict().values()], net.seen, trainer.global_step, trainer.current_epoch, metrics, globals().get("more")
"""
PLAIN = """
trainer = L.Trainer(max_epochs=6, callbacks=[ours], **quiet)
trainer.fit(net, DataLoader(data, 6, shuffle=True))"""
FITS = {
    "a schedule that goes by the loss": PLAIN,
    "early stopping, the best file and workers": """
stopper, saver = callbacks.EarlyStopping("error", patience=5, min_delta=0.05), callbacks.ModelCheckpoint(monitor="error")
trainer = L.Trainer(max_epochs=40, callbacks=[ours, stopper, saver], accumulate_grad_batches=3, gradient_clip_val=1, **quiet)
trainer.fit(net, DataLoader(data, 6, shuffle=True, num_workers=1), DataLoader(data, 12))
assert 4 < trainer.current_epoch < 40
more = Net.load_from_checkpoint(saver.best_model_path).layers[0].weight.tolist(), saver.best_model_score.item()""",
    "persistent workers that augment": """
class Noisy(TensorDataset):
    def __getitem__(self, index): return [each + torch.randn(()) for each in super().__getitem__(index)]
loaders = [DataLoader(Noisy(*data.tensors), 6, shuffles, num_workers=1, persistent_workers=True) for shuffles in (True, False)]
trainer = L.Trainer(max_epochs=6, callbacks=[ours], limit_val_batches=1, **quiet)
trainer.fit(net, *loaders)""",
    "averaged weights, pruning, and a second phase with the same callbacks": """
Net.configure_optimizers = lambda self: torch.optim.SGD(self.parameters(), 0.01)
others = [callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2), callbacks.ModelCheckpoint("kept")]
first = L.Trainer(max_epochs=3, callbacks=[ours, callbacks.ModelPruning("l1_unstructured", amount=0.1, use_lottery_ticket_hypothesis=False)], **quiet)
first.fit(net, DataLoader(data, 6, shuffle=True))
net.layers[1] = nn.Identity()
trainer = L.Trainer(max_epochs=4, callbacks=[first.callbacks[0], *others], **quiet)
trainer.fit(net, DataLoader(data, 6, shuffle=True))""",
    "a data module, and a number of steps": """
class Data(L.LightningDataModule):
    def setup(self, stage): self.parts = torch.utils.data.random_split(data, [18, 6])
    def train_dataloader(self): return DataLoader(self.parts[0], 6, shuffle=True)
    def val_dataloader(self): return DataLoader(self.parts[1], 6)
trainer = L.Trainer(max_steps=17, callbacks=[ours], check_val_every_n_epoch=2, reload_dataloaders_every_n_epochs=1, **quiet)
trainer.fit(net, datamodule=Data())
more = trainer.validate(net, DataLoader(data, 6), verbose=False)""",
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_that_is_killed_twice_ends_as_an_unbroken_one(programs, name):
    programs.require_exact(START + FITS[name] + END, [3, 3])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Net()", "Net(0.1)", "lr is 0.1 and was 0.3"),
        ("data, 6", "data, 8", "batch_size is 8 and was 6"),
        ("square()", "abs()", "training_step"),
        ("max_epochs=6", "max_epochs=6, gradient_clip_val=0.1", "gradient_clip_val"),
        ("[ours]", "[ours, callbacks.ModelCheckpoint('other')]", "ModelCheckpoint"),
        ("max_epochs=6", "max_epochs=8", None),
    ],
)
def test_an_edit_is_a_new_run_and_more_epochs_go_on(programs, old, new, reason):
    code = START + PLAIN + END
    programs.require_the_edited_result(code, code.replace(old, new), reason)


def test_the_tuners_trials_are_no_runs(programs):
    tuned = PLAIN.replace(
        "trainer.fit",
        "L.pytorch.tuner.Tuner(trainer).lr_find(net, DataLoader(data, 6), num_training=12, attr_name='rate')\ntrainer.fit",
    )
    code, folder = START + tuned + END, programs.new_folder()
    plain = programs.run(code, is_plain=True)
    programs.run(code, folder, kill=plain.ticks - 1)
    assert programs.run(code, folder)[:3] == (plain.result, "", plain.ticks - 4)


def test_an_error_and_then_only_the_call_of_fit_again(programs):
    failing = """
class Failing(L.Callback):
    def on_train_batch_end(self, trainer, *others):
        if trainer.global_step == 14 and os.environ.pop("FAIL", None): raise InterruptedError
trainer, loader = L.Trainer(max_epochs=6, callbacks=[ours, Failing()], **quiet), DataLoader(data, 6, shuffle=True)
for attempt in range(2):
    try: trainer.fit(net, loader); break
    except InterruptedError: pass"""
    code = f"import os{START}{failing}{END}"
    assert programs.run(code, before="import os; os.environ['FAIL'] = '1'")[:3] == (
        programs.run(code, is_plain=True).result,
        "",
        7,
    )


def test_two_ranks(machine):
    needs.module("lightning")
    doomed = """
def begin(self):
    if self.current_epoch == int(os.environ["DOOM"]): env.flush(); self.trainer.strategy.barrier(); os._exit(0)
Net.on_train_epoch_start = begin
ours = env.checkpoints(ignore=["DOOM"]).callback(every=0) if os.environ["DOOM"] != "99" else L.Callback()"""
    fit = PLAIN.replace("**quiet", "strategy='ddp', devices=2, **quiet")
    script = f"import nbenv, os\nenv = nbenv.setup('p', show=False){START}{doomed}{fit}{END}\nif trainer.is_global_zero: print(result)"
    (machine.cwd / "train.py").write_text(script)
    machine.with_files().with_variables(GLOO_SOCKET_IFNAME="lo")
    plain, _, resumed = (machine.with_variables(DOOM=doom).process("train.py") for doom in ("99", "3", "-1"))
    assert "Resumed at epoch 4 of 6" in resumed.stderr
    assert resumed.stdout == plain.stdout != ""


def test_a_fit_that_max_time_has_cut_short_goes_on(programs):
    code, folder = (
        START + PLAIN.replace("max_epochs=6", "max_epochs=6, max_time={'hours': 1}") + END,
        programs.new_folder(),
    )
    late = """
from lightning.pytorch.callbacks import Timer
start = Timer.on_train_epoch_start
def begin(self, trainer, module): self._offset = 7200 * (trainer.current_epoch == 2)
Timer.on_train_epoch_start = begin"""
    assert programs.run(code, folder, before=late).ticks == 3
    assert programs.run(code, folder)[:3] == (programs.run(code, is_plain=True).result, "", 4)


def test_the_runs_are_listed_with_our_callback_and_without(programs):
    own = """
L.Trainer(default_root_dir=env.paths.model, max_epochs=2, **quiet).fit(Net(), DataLoader(data, 6))
result = [(run.folder.relative_to(env.paths.model).as_posix(), run.step, run.settings.get("optimizer.lr")) for run in env.experiments()]
result.append(env.checkpoints(folder=env.experiments()[-1].folder).latest().path.name)"""
    expected = [(".", 6, 0.3), ("lightning_logs/version_0/checkpoints", 8, None), "epoch=1-step=8.ckpt"]
    assert programs.run(START + PLAIN + own)[:2] == (repr(expected), "")


def test_the_callback_and_a_checkpoint_of_lightnings_are_not_mixed(programs):
    again = """
trainer.save_checkpoint("own.ckpt")
L.Trainer(max_epochs=8, callbacks=[ours], **quiet).fit(net, DataLoader(data, 6), ckpt_path="own.ckpt")"""
    assert "leave `ckpt_path` out" in programs.run(START + PLAIN + again).error
