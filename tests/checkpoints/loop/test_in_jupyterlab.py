"""A training loop in JupyterLab, whose kernel is killed in the middle of an epoch."""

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
