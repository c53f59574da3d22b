"""What the first cell shows, in real kernels, batch runs and terminals."""

import json
import re

import nbformat
import pytest

from tests.rig import needs

pytestmark = pytest.mark.stack

FIRST_CELL = "import nbenv\nenv = nbenv.setup('mnist')"


def words_of(html):
    return re.sub(r"<style>.*?</style>|<[^>]*>", " ", html, flags=re.DOTALL)


def test_the_summary_is_html_of_its_own_and_no_fact_is_repeated(either_stack):
    kernel = either_stack.with_gpus().kernel()
    cell = kernel.run("import nbenv\nnbenv.setup('mnist', accelerator='cpu')")
    head, widget = cell.displays
    assert set(head) == {"text/html", "text/plain"}
    assert all(fact in head["text/html"] for fact in ("Tesla T4", "mnist", "Scratch"))
    assert "1.0 GiB of 15.0 GiB used" in head["text/plain"]
    assert widget["text/plain"] == ""
    everything = words_of(head["text/html"] + kernel.widget_html(cell.widgets[0]))
    for fact in (
        "Tesla T4",
        "550.54.15",
        "15.0 GiB",
        kernel.value("_.report.host.python"),
        kernel.value("_.report.host.os"),
    ):
        assert everything.count(fact) == 1, fact
    assert (cell.stdout, cell.stderr) == ("", "")


def test_env_shows_its_panel_only_when_that_is_asked_for(either_stack):
    kernel = either_stack.kernel()
    assert len(kernel.run(FIRST_CELL + "\nenv").widgets) == 1
    assert len(kernel.run("env").widgets) == 1
    assert kernel.run("nbenv.setup('mnist', show=False)").displays == []
    assert len(kernel.run("display(nbenv.setup('mnist', show=False))").widgets) == 1
    assert len(kernel.run("env = nbenv.setup('mnist', show=False)\nenv").widgets) == 1


def test_html_creates_no_widget_and_text_no_html(either_stack):
    kernel = either_stack.kernel()
    cell = kernel.run("import nbenv\nenv = nbenv.setup('mnist', show='HTML')\nenv")
    assert len(cell.displays) == 1
    assert "RAM" in cell.html
    assert ":has(" not in cell.html
    assert kernel.run("env").widgets == []
    cell = kernel.run("nbenv.setup('mnist', show='text')")
    assert cell.displays == []
    assert cell.stdout.count("nbenv: mnist") == 1
    assert kernel.models == {}
    assert not kernel.value("'ipywidgets' in __import__('sys').modules")


def test_a_broken_ipywidgets_costs_only_the_buttons(machine):
    cell = machine.install("ipywidgets", "8.0", files={"ipywidgets.py": "raise ImportError"}).kernel().run(FIRST_CELL)
    assert "RAM" in cell.html
    assert cell.widgets == []


def test_names_are_escaped(machine):
    kernel = machine.with_gpus("name=<img src=x onerror=go()>").kernel()
    cell = kernel.run("import nbenv\nenv = nbenv.setup('<script>\"&\\udcff')")
    html = cell.html + kernel.widget_html(cell.widgets[0])
    assert "<script" not in html
    assert "<img" not in html
    assert "&lt;script&gt;&quot;&amp;\\udcff" in html
    assert "&lt;img src=x" in html


def test_tab_completes_the_folders_and_starts_no_framework(either_stack):
    kernel = either_stack.install_torch("2.11.0").kernel()
    kernel.run("import nbenv, sys; env = nbenv.setup(show=False)")
    for typed, wanted in {"env.": "device", "env.paths.": "model", "env.report.cpu.": "usable_cores"}.items():
        reply = kernel.client.complete(typed, reply=True, timeout=120)
        assert wanted in [match.rpartition(".")[2] for match in reply["content"]["matches"]]
    assert not kernel.value("'torch' in sys.modules")


@pytest.mark.parametrize("runner", ["nbclient", pytest.param("papermill", marks=pytest.mark.full)])
def test_a_batch_run_saves_html_and_no_widget(machine, runner):
    needs.module(runner)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(FIRST_CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python", "language": "python"}
    nbformat.write(notebook, machine.cwd / "in.ipynb")
    arguments = {
        "papermill": ["papermill", "in.ipynb", "out.ipynb"],
        "nbclient": ["nbconvert", "--execute", "--to=notebook", "--output=out", "in.ipynb"],
    }
    done = machine.process("-m", *arguments[runner])
    assert done.returncode == 0, done.stderr
    saved = json.loads((machine.cwd / "out.ipynb").read_text(encoding="utf-8"))
    [output] = saved["cells"][0]["outputs"]
    assert set(output["data"]) == {"text/html", "text/plain"}
    assert "Batch run" in "".join(output["data"]["text/html"])
    assert "widgets" not in saved["metadata"]


def test_an_ascii_stream_gets_ascii(machine):
    done = machine.with_variables(PYTHONIOENCODING="ascii").cli("setup", "café")
    assert done.returncode == 0, done.stderr
    assert done.stdout.isascii()
    assert done.stdout.startswith("nbenv: caf\\xe9 | Local | ")


@pytest.mark.full
def test_looking_imports_no_framework_and_changes_nothing_else(machine):
    for name in ("torch", "jax", "mlx", "numpy"):
        needs.module(name)
    kernel = machine.with_gpus().kernel()
    kernel.run(
        "import logging, os, random, sys\n"
        "def state(): return os.getcwd(), random.getstate(), list(logging.root.handlers), list(sys.path)\n"
        "before, variables = state(), set(os.environ.items())\n" + FIRST_CELL + "\n"
        "nbenv.report().to_markdown(); nbenv.available('torch.distributed.rpc'); nbenv.dashboard().stop()\n"
        "import nbenv.compat"
    )
    assert kernel.value("[f.name for f in env.report.frameworks]") == ["torch", "jax", "mlx"]
    assert kernel.value("sorted(sys.modules.keys() & {'torch', 'jax', 'jaxlib', 'mlx', 'numpy'})") == []
    assert kernel.value("state() == before")
    assert all("NBENV_" in name for name, _ in kernel.value("list(set(os.environ.items()) ^ variables)"))


def test_importing_nbenv_imports_nothing_else(machine):
    done = machine.process(
        "-c", "import sys; before = set(sys.modules); import nbenv; print(sorted(set(sys.modules) - before))"
    )
    assert done.stdout.strip() == "['nbenv', 'nbenv._version']"
