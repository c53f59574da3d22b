import json
import os
import re
import shutil
import textwrap

import pytest

from tests.rig import needs, parts
from tests.rig.envs import REPO

SAYS = {
    "quickstart": r"The loss went from 0\.5\d+ to 0\.[01]",
    "colab_training": "Running on the CPU",
    "fine_tuning": r"Running on the CPU[\s\S]*unseen sentences: (9\d|100)%",
    "embeddings": r"Running on the CPU[\s\S]*Closest: The cat sleeps in the kitchen",
    "tpu_jax": r"Running on the CPU, with 8 device\(s\)\.[\s\S]*Loss: 0\.000",
    "tpu_torch": r"Running on the CPU\. Loss: 0\.000",
    "mlx": r"Running on the CPU\.[\s\S]*Loss: 0\.000",
    "dashboard": r"Running on the CPU[\s\S]*[1-9]\d* readings",
    "self_check": r"Running on the CPU[\s\S]*### nbenv report[\s\S]*6 passed, 0 failed, 21 skipped",
}


def load(name):
    return json.loads((REPO / f"notebooks/{name}.ipynb").read_text(encoding="utf-8"))


def code_cells(name):
    return ["".join(cell["source"]) for cell in load(name)["cells"] if cell["cell_type"] == "code"]


def test_each_is_saved_clean_and_has_the_one_install_cell():
    assert {path.stem for path in REPO.glob("notebooks/*.ipynb")} == set(SAYS)
    for name in SAYS:
        assert "widgets" not in load(name)["metadata"]
        assert not any(cell.get("outputs") for cell in load(name)["cells"])
        assert [cell for cell in code_cells(name) if "pip" in cell] == code_cells("quickstart")[:1]


def test_each_shows_the_loop_and_names_no_state():
    for name in SAYS:
        assert "env.loop(" in "".join(code_cells(name))
        assert name == "self_check" or "env.checkpoints({" not in "".join(code_cells(name))  # it tries save() on Drive


def run_on_the_cpu(machine, name):
    """Runs a notebook in a new kernel, and returns what it showed."""
    needs.no_accelerator()
    for module in ("torch", "jax", "mlx", "transformers"):
        needs.module(module)
    shutil.copy(REPO / f"notebooks/{name}.ipynb", machine.cwd)
    done = machine.with_variables(JAX_NUM_CPU_DEVICES="8").process(REPO / "notebooks/run.py", f"{name}.ipynb")
    assert done.returncode == 0, done.stderr
    assert re.search(SAYS[name], done.stdout), done.stdout
    assert "Warning:" not in done.stdout, done.stdout
    return done.stdout


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in SAYS if name not in ("embeddings", "self_check")])
def test_it_runs_on_the_cpu_and_says_so(machine, name):
    run_on_the_cpu(machine, name)


@pytest.mark.full
def test_the_embeddings_notebook_with_its_real_model(machine):
    """It downloads the model, so it gets this machine's settings for the Hub and for certificates."""
    settings = {
        name: value for name, value in os.environ.items() if re.match("HF_|SSL_CERT|.*_CA_BUNDLE|(?i:.*_proxy)", name)
    }
    machine.with_variables(**{"HF_HOME": os.path.expanduser("~/.cache/huggingface"), **settings})
    run_on_the_cpu(machine, "embeddings")
    assert len(list(machine.cwd.glob("embeddings/model/checkpoint-100"))) == 1


def assert_it_resumes(machine, name):
    """Stops three steps short of the end, which is too few to mend weights that have not come back."""
    code = "\n".join(code_cells(name)[1:]).replace(":.3f}", ":.12f}")
    steps = int(re.search(r"env.loop\(range\((\d+)\)", code)[1])
    variants = (
        code.replace('setup("', 'setup("unbroken-'),
        code.replace(f"range({steps})", f"range({steps - 3})"),
        code,
    )
    unbroken, _, resumed = (machine.process(machine.script(each)) for each in variants)
    assert f"Resumed at iteration {steps - 2} of {steps}" in resumed.stderr, resumed.stderr
    [loss] = re.findall(r"Loss: 0\.000\d+", unbroken.stdout)
    assert loss in resumed.stdout
    return resumed.stdout


@pytest.mark.full
@pytest.mark.parametrize("name", ["tpu_jax", "tpu_torch", "mlx"])
def test_it_resumes_to_the_loss_of_an_unbroken_run(machine, name):
    needs.no_accelerator()
    for module in ("torch", "jax", "mlx"):
        needs.module(module)
    assert_it_resumes(machine.with_variables(JAX_NUM_CPU_DEVICES="8"), name)


def on_a_new_runtime(machine, cells):
    machine.close()
    (machine.control / "pid").unlink(missing_ok=True)
    kernel = machine.kernel()
    return [kernel.run(cell) for cell in cells]


# What a T4 changes for the notebook, on the CPU: autocast has float16, and the scaler is on.
AS_ON_A_T4 = """
import nbenv, torch
nbenv.Environment.amp_dtype = torch.float16
torch.cuda.amp.common.amp_definitely_not_available = lambda: False
"""


@pytest.mark.full
def test_the_training_run_learns_on_colabs_cpu_and_resumes_in_a_new_runtime_with_a_scaler(machine):
    cells = code_cells("colab_training")
    stopped = [
        cell.replace("    losses.append", "    logging.warning(epoch)\n    losses.append").replace(
            "range(EPOCHS)", "range(EPOCHS), every=0"
        )
        for cell in cells
    ]
    stopping = (
        "import logging\ndef stop(record):\n if record.msg == 3: raise InterruptedError\nlogging.root.addFilter(stop)"
    )
    caught = stopping + "\ntry:\n{}\nexcept InterruptedError: pass"
    stopped = [caught.format(textwrap.indent(cell, " ")) if "logging.warning" in cell else cell for cell in stopped]
    on_a_new_runtime(machine.as_colab(), stopped)
    _, *ran = on_a_new_runtime(machine, [AS_ON_A_T4, *cells, "assert scaler.state_dict()['_growth_tracker'] > 0"])
    said = "".join(cell.stdout for cell in ran)
    assert re.findall(r"Epoch (\d)", said) == ["4", "5", "6"]
    assert "checkpoint-99" in ran[1].text
    assert int(re.search(r"pictures: (\d+)%", said)[1]) > 90
    assert machine.events.count("flushed") == 2
    [history] = machine.my_drive.glob("Colab Notebooks/stripes/logs/*/loss.csv")
    assert [row.partition(",")[0] for row in history.read_text().split()] == list("123456")


@pytest.mark.full
def test_fine_tuning_goes_on_with_its_curve_in_a_new_runtime(machine):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cells, project = code_cells("fine_tuning"), machine.my_drive / "Colab Notebooks/fine-tuning"
    on_a_new_runtime(machine.as_colab(), [cell.replace("max_steps=120", "max_steps=60") for cell in cells])
    (project / "model/checkpoint-60/optimizer.pt").unlink()  # which Drive had not uploaded yet
    ran = on_a_new_runtime(machine, cells)
    assert "checkpoint-60 is incomplete" in " ".join(ran[1].text.split())
    assert "checkpoint-40" in ran[3].stderr
    curve = EventAccumulator(str(max(project.glob("logs/*"))), purge_orphaned_data=False).Reload().Scalars("train/loss")
    assert [event.step for event in curve] == [*range(10, 61, 10), *range(50, 121, 10)]


@pytest.mark.full
def test_the_tpu_branch_of_the_torch_notebook_under_real_torch_xla(machine):
    machine.with_xla().with_files(parts.tpus(1))
    assert "Running on xla:0" in assert_it_resumes(machine, "tpu_torch")
