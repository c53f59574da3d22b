"""A training loop in JupyterLab, whose kernel is killed in the middle of an epoch, or whose cells are edited."""

import re

import pytest

from tests.rig import browser, needs

pytestmark = pytest.mark.full

FIRST = "import os, torch, nbenv\nenv = nbenv.setup('p', show=False)"
TRAINING = """torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(64, 4), 4, shuffle=True)
model = torch.nn.Linear(4, 1)
optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
for epoch in env.loop(range(8), every=0):
    running = 0.0
    for number, x in enumerate(batches := env.loop(loader)):
        if (epoch, number) == (6, 7) and os.path.exists("doom"): env.flush(); os.remove("doom"); os.kill(os.getpid(), 9)
        (loss := model(x).square().mean()).backward()
        optimizer.step(); optimizer.zero_grad(); running += loss.item()
        batches.set_postfix(loss=loss.item())
    losses.append(running / len(loader))
print("losses:", [round(each, 6) for each in losses[-2:]])"""
REFUSED = "extra = iter('abc')\nfor step in env.loop(range(3)):\n    next(extra)"


def test_it_resumes_to_the_losses_that_it_has_without_nbenv(machine):
    needs.module("torch")
    plain = TRAINING.replace("env.loop(range(8), every=0)", "range(8)").replace("env.loop(loader)", "loader")
    browser.write_notebook(
        machine.cwd / "a.ipynb", FIRST, TRAINING, REFUSED, plain.replace("batches.set_postfix", "dict")
    )
    (doom := machine.cwd / "doom").touch()
    with browser.jupyterlab(machine, height=1000) as lab:
        lab.open("a.ipynb")
        lab.run(0)
        lab.run(1, wait=False)
        lab.page.get_by_role("button", name="Ok", exact=True).click(timeout=120_000)  # "Kernel Restarting"
        assert not doom.exists()
        lab.wait_until_idle()
        lab.run(0)
        resumed = lab.run(1)
        resumed.get_by_text("losses: [").wait_for()
        assert "Resumed at epoch 7 of 8, batch 8 of 16. Restored model, optimizer," in resumed.inner_text()
        resumed.get_by_text("epoch 8/8").wait_for()
        lab.run(2).get_by_text("The loop draws from `extra`").wait_for()
        assert ".py" not in lab.output(2).inner_text()
        losses = resumed.get_by_text("losses: [").inner_text().splitlines()[-1]
        lab.run(3).get_by_text(losses).wait_for()


MAKING = """torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8, shuffle=True)
model = torch.nn.Linear(4, 1)
optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []"""
SCORING = """checkpoints = env.checkpoints(best="min")
for epoch in checkpoints.loop(range(4)):
    for x in env.loop(loader):
        (loss := model(x).square().mean()).backward()
        optimizer.step(); optimizer.zero_grad()
    losses.append(round(loss.item(), 6)); checkpoints.score(loss)
print("losses:", losses)"""


def test_an_edit_is_a_new_run_and_the_table_compares_the_runs(machine):
    needs.module("torch")
    plain = SCORING.replace("checkpoints.loop", "").replace("env.loop", "").replace("checkpoints.score", "")
    browser.write_notebook(machine.cwd / "a.ipynb", FIRST, MAKING, SCORING, "env.experiments()", plain)

    def run_with(before, after):
        lab.select(1)
        lab.page.locator(".jp-Cell .cm-content").nth(1).fill(MAKING.replace(before, after))
        lab.run(1)
        lab.run(2).get_by_text("losses: [").wait_for()
        said = lab.output(2).inner_text()
        lab.run(1)
        lab.run(4).get_by_text(re.search(r"losses: \[.*\]", said)[0]).wait_for()
        return said

    with browser.jupyterlab(machine, height=1000) as lab:
        lab.open("a.ipynb")
        lab.run(0)
        run_with("", "")
        assert "A new run, since loader's batch_size is 4 and was 8." in run_with("size=8", "size=4")
        assert "Nothing is left to do" in run_with("", "")
        assert "A new run, since optimizer is SGD and was Adam." in run_with("Adam", "SGD")
        lab.run(3).get_by_text("loader.batch_size").wait_for()
        rows = [row.split("\t")[1:3] for row in lab.output(3).inner_text().strip().splitlines() if "\t" in row]
        assert rows == [["loader.batch_size", "optimizer"], ["8", "Adam"], ["4", "Adam"], ["8", "SGD"]]
