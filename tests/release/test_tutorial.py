"""Follows the tutorial as a new user would, on a simulated Colab and in JupyterLab."""

import json
import os
import re
import signal

import pytest

from tests.release.test_docs import examples, text_of
from tests.release.test_notebooks import code_cells, on_a_new_runtime
from tests.rig import browser, needs

FIRST, TRAIN, FLUSH, TABLE = (cell.rstrip() for cell in examples("tutorial.md"))
EDITED = TRAIN.replace("lr=0.01", "lr=0.001")
LATE = "epoch 1[3-9]/20"  # on the bar
[NEW_RUN] = re.findall("nbenv: A new run.*", text_of("tutorial.md"))


def without_nbenv(machine, cell):
    """Returns the line that the training prints when it is left alone."""
    return machine.process(machine.script(cell.replace("env.loop", "").replace("0.03", "0"))).stdout.strip()


def test_the_readme_and_the_quickstart_have_the_tutorials_loop():
    assert examples("README.md")[1].rstrip() == TRAIN
    assert TRAIN in code_cells("quickstart")


@pytest.mark.full
def test_on_colab_it_is_stopped_and_resumes_in_a_new_runtime(machine):
    needs.module("torch")
    unbroken = without_nbenv(machine, TRAIN)
    kernel = machine.as_colab().kernel()
    kernel.run(FIRST)
    training = kernel.start(TRAIN, stop_on_error=False)
    kernel.wait_until(lambda: re.search(LATE, kernel.last_update), seconds=120)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(training).error.startswith("KeyboardInterrupt")
    kernel.run(FLUSH)
    panel, resumed, *_ = on_a_new_runtime(machine, [FIRST, TRAIN, FLUSH, TABLE])
    assert "Ready" in panel.text
    assert re.search(r"checkpoint-\d+", panel.text)
    assert "Resumed at epoch" in resumed.stdout
    assert unbroken in resumed.stdout
    assert resumed.stderr == ""


def run_all(lab):
    lab.command("notebook:run-all-cells")
    lab.wait_until_idle()


def lose_the_kernel(lab, project, how):
    """Runs all cells until the bar has passed epoch 12."""
    lab.command("notebook:run-all-cells", wait=False)
    lab.output(1).get_by_text(re.compile(LATE)).wait_for(timeout=120_000)
    if how == "killed":
        [journal] = project.glob(".nbenv/runs/*.jsonl")
        os.kill(json.loads(journal.read_text().partition("\n")[0])[1]["pid"], signal.SIGKILL)
        lab.page.get_by_role("button", name="Ok").click()
    else:
        lab.command("kernelmenu:restart", wait=False)
        lab.page.get_by_role("button", name="Confirm Kernel Restart").click()
        lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus != 'busy'")
    lab.wait_until_idle()


def edit_and_run(lab, source):
    change = "source => jupyterapp.shell.currentWidget.content.widgets[1].model.sharedModel.setSource(source)"
    lab.page.evaluate(change, source)
    return lab.run(1).inner_text()


@pytest.mark.full
@pytest.mark.parametrize("how", ["killed", "restarted"])
def test_in_jupyterlab_it_resumes_and_is_edited_and_the_edit_is_undone(machine, how):
    needs.posix()
    needs.module("torch")
    unbroken, edited = (without_nbenv(machine, cell) for cell in (TRAIN, EDITED))
    assert unbroken != edited
    browser.write_notebook(machine.cwd / "new.ipynb", FIRST, TRAIN, FLUSH, TABLE)
    with browser.jupyterlab(machine, height=2000) as lab:
        lab.open("new.ipynb")
        lose_the_kernel(lab, machine.cwd / "tutorial", how)
        run_all(lab)
        assert re.search(r"checkpoint-\d+", lab.output(0).inner_text())
        assert re.search(f"(?s)Resumed at epoch.*{unbroken}", lab.output(1).inner_text())
        assert re.search(f"(?s){NEW_RUN}.*{edited}", edit_and_run(lab, EDITED))
        assert re.search(r"(?s)optimizer.lr.*0\.01.*0\.001", lab.run(3).inner_text())
        assert re.search(f"(?s)Nothing is left to do.*{unbroken}", edit_and_run(lab, TRAIN))
