"""The panel in Chromium: live, reopened, untrusted and exported."""

import json
import shutil

import pytest

from tests.rig import browser

pytestmark = pytest.mark.full

LASTING = ("Tesla T4", "storage-temporary", "Fix:", "Scratch")


def visible(scope, text):
    return scope.get_by_text(text).filter(visible=True)


def press(scope, label):
    scope.get_by_role("button", name=label).click()


def assert_lasting_part_shows(output):
    output.get_by_text("Scratch", exact=True).wait_for()
    text = output.inner_text()
    assert all(words in text for words in LASTING), text
    assert "model not found" not in text
    assert "Error displaying" not in text
    assert "Loading widget" not in text


def test_the_panel(machine):
    machine.with_gpus().install_torch("2.11.0+cu128", "12.8").install("jax-cuda12-plugin", "0.10.2").install(
        "mlx-cuda-12", "0.32.5"
    )
    failing = "open('blocked', 'w').close(); env = nbenv.setup('blocked')"
    browser.write_notebook(machine.cwd / "a.ipynb", "import nbenv\nnbenv.setup('mnist')", failing + "\nprint('after')")
    with browser.jupyterlab(machine, height=1300) as lab:
        lab.open("a.ipynb")
        output = lab.run(0)
        output.get_by_text("1.0 GiB of 15.0 GiB used").wait_for()
        assert output.inner_text().count("Tesla T4") == 1
        assert "Ready" in output.inner_text()
        assert 250 < output.bounding_box()["height"] < 380
        machine.with_gpus("mem_used_mib=2048")
        output.get_by_role("button", name="Refresh").click()
        visible(output, "2.0 GiB of 15.0 GiB used").wait_for()
        lab.run(1).get_by_role("button", name="Doctor").wait_for()

        lab.page.set_viewport_size({"width": 600, "height": 1800})
        lab.theme("Dark")
        assert output.evaluate("e => [...e.querySelectorAll('.nbenv')].every(n => n.scrollWidth <= n.clientWidth)")
        colours = output.locator(".nbenv").evaluate_all("all => all.map(e => getComputedStyle(e).color)")
        assert set(colours) == {"rgb(255, 255, 255)"}

        lab.save_and_end_kernel()
        lab.open("a.ipynb")
        lab.output(1).get_by_text("model not found").wait_for(state="attached")
        assert_lasting_part_shows(lab.output(1))
        assert "after" in lab.output(1).inner_text()

        (machine.cwd / "untrusted.ipynb").write_text((machine.cwd / "a.ipynb").read_text().replace("mnist", "other"))
        lab.open("untrusted.ipynb")
        assert_lasting_part_shows(lab.output(1))
        assert lab.output(1).locator("style").count() == 0
        assert lab.output(1).get_by_text("2.0 GiB of 15.0 GiB used").is_visible()

        assert machine.process("-m", "nbconvert", "--to=html", "a.ipynb").returncode == 0
        lab.page.goto((machine.cwd / "a.html").as_uri(), wait_until="domcontentloaded")
        assert_lasting_part_shows(lab.page.locator(".jp-OutputArea").nth(1))


def test_the_whole_panel_follows_the_buttons_also_after_a_reload(machine):
    broken = "import os, time\nif os.path.exists('hang'): time.sleep(99)\nraise OSError('no libtorch_cpu.so')"
    machine.with_gpus("mem_used_mib=14000").install_torch("2.11.0+cu128", "12.8", code=broken)
    for name in ("jax", "mlx"):  # only to save time
        machine.install(name, "0", files={f"{name}.py": "raise SystemExit"})
    browser.write_notebook(machine.cwd / "a.ipynb", "import nbenv\nenv = nbenv.setup('mnist')")
    with browser.jupyterlab(machine, height=1500) as lab:
        lab.open("a.ipynb")
        output = lab.run(0)
        output.locator("code", has_text="nvidia-smi").click(click_count=3)
        assert lab.page.evaluate("getSelection().toString().trim()") == "!nvidia-smi"

        assert visible(output, "Packages").count() == 0
        output.get_by_text("Details").click()
        machine.with_gpus()
        press(output, "Refresh")
        visible(output, "Solved: gpu-busy").wait_for()
        assert visible(output, "Packages").count() == visible(output, "Ready").count() == 1

        (machine.cwd / "hang").touch()
        press(output, "Doctor")
        visible(output, "Trying torch").wait_for()
        lab.command("kernelmenu:interrupt")
        visible(output, "Interrupted.").wait_for(timeout=20_000)
        (machine.cwd / "hang").unlink()

        press(output, "Doctor")
        visible(output, "The doctor finished").wait_for()
        assert visible(output, "1 error").count() == 1
        assert "Ready" not in output.inner_text()
        lab.command("docmanager:save")

        lab.open("a.ipynb")  # the page forgets which outputs it may update
        output = lab.output(0)
        machine.with_gpus("mem_used_mib=2048")
        press(output, "Refresh")
        visible(output, "2.0 GiB of 15.0 GiB used").wait_for()
        assert output.inner_text().count("GiB of 15.0 GiB used") == output.inner_text().count("1 error") == 1

        lab.save_and_end_kernel()
        lab.open("a.ipynb")
        visible(lab.output(0), "no libtorch_cpu.so").wait_for()
        assert "Ready" not in lab.output(0).inner_text()


def note_after(scope, side):
    """The words that a style sheet puts before or after a widget, if they can be seen."""
    script = """(e, side) => {
        const style = getComputedStyle(e, side);
        return style.display != 'none' && style.visibility == 'visible' ? style.content : 'none';
    }"""
    return scope.locator(".nbenv-live").evaluate(script, side)


def wait_for(lab, condition):
    for _ in range(300):
        if condition():
            return
        lab.page.wait_for_timeout(100)
    raise AssertionError("the page never got there")


def test_a_copy_of_the_cell_or_the_notebook_has_one_panel_too(machine):
    browser.write_notebook(machine.with_gpus().cwd / "a.ipynb", "import nbenv\nenv = nbenv.setup('mnist')")
    with browser.jupyterlab(machine, height=1500) as lab:
        lab.open("a.ipynb")
        lab.run(0).get_by_role("button", name="Refresh").wait_for()
        lab.command("notebook:duplicate-below")
        lab.command("docmanager:save")
        shutil.copy(machine.cwd / "a.ipynb", machine.cwd / "b.ipynb")
        lab.command("docmanager:open", path="b.ipynb", options={"mode": "split-right"})
        lab.output(3).get_by_text("Scratch", exact=True).wait_for()
        machine.with_gpus("mem_used_mib=2048")
        press(lab.output(0), "Refresh")
        visible(lab.output(1), "2.0 GiB of 15.0 GiB used").wait_for()
        visible(lab.output(1), "Run it again before you save").wait_for()
        assert [lab.output(index).inner_text().count("GiB of 15.0 GiB used") for index in range(4)] == [1] * 4
        assert "Run it again" not in lab.output(0).inner_text()


def test_going_live_saving_clearing_waiting_and_restarting(machine):
    threads = "print('threads:', [each.name for each in __import__('threading').enumerate()].count('nbenv-monitor'))"
    cells = (
        "import nbenv, os\nenv = nbenv.setup('mnist', record=False)",
        threads,
        "while not os.path.exists('stop'): pass",
        "nbenv.dashboard()",
    )
    browser.write_notebook(notebook := machine.with_gpus().cwd / "a.ipynb", *cells)
    with browser.jupyterlab(machine, height=1500) as lab:
        lab.open("a.ipynb")
        press(output := lab.run(0), "Go live")
        visible(output, "Live · last reading").wait_for()
        assert "GiB of 15.0 GiB used" not in output.inner_text()
        lab.command("docmanager:save")
        assert "15.0 GiB</span> used" in "".join(
            json.loads(notebook.read_text())["cells"][0]["outputs"][0]["data"]["text/html"]
        )

        visible(lab.run(1), "threads: 1").wait_for()
        lab.select(0)
        lab.command("notebook:clear-cell-output")
        wait_for(lab, lambda: "threads: 0" in lab.run(1).inner_text())

        lab.run(0).get_by_role("button", name="Refresh").wait_for()
        lab.run(2, wait=False)
        lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus == 'busy'")
        press(output, "Refresh")
        wait_for(lab, lambda: "Waiting" in note_after(output, "::after"))
        (machine.cwd / "stop").touch()
        visible(output, "Read at").wait_for()
        wait_for(lab, lambda: note_after(output, "::after") == "none")

        press(output, "Go live")
        visible(output, "Live · last reading").wait_for()
        visible(dashboard := lab.run(3), "Live · last reading").wait_for()
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        for each in (output, dashboard):
            wait_for(lab, lambda each=each: "Run this cell again" in note_after(each, "::before"))
            assert each.locator(".jupyter-widgets-disconnected *").filter(visible=True).count() == 0
        assert "GiB of 15.0 GiB used" in output.inner_text()
        assert dashboard.locator("img").is_visible()


def test_a_rename_and_a_restart_inside_a_loop_are_told_to_that_notebook_alone(machine):
    first = "import nbenv\nenv = nbenv.setup('mnist')"
    stuck = "import os\nfor epoch in env.loop(range(3)):\n    os.mkdir('stuck'); sum(range(10**12))"
    browser.write_notebook(machine.cwd / "Untitled.ipynb", first, stuck)
    browser.write_notebook(machine.cwd / "plots.ipynb", first)
    with browser.jupyterlab(machine, height=1500) as lab:
        lab.open("Untitled.ipynb")
        lab.run(0).get_by_role("button", name="Refresh").wait_for()
        lab.page.evaluate("jupyterapp.shell.currentWidget.context.rename('train.ipynb')")
        lab.run(1, wait=False)
        wait_for(lab, (machine.cwd / "stuck").exists)
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        lab.command("docmanager:save")

        lab.open("plots.ipynb")
        (output := lab.run(0)).get_by_role("button", name="Refresh").wait_for()
        assert "Last run" not in output.inner_text()
        lab.command("docmanager:save")
        lab.open("train.ipynb")
        visible(output := lab.run(0), "That may have been a restart").wait_for()
        assert "kernel-died" not in output.inner_text()


def test_two_live_panels_and_a_dashboard_that_a_cell_stops(machine):
    (machine.with_gpus("gpus=0").cwd / "mnist").write_text("a file in the way")
    cells = (
        "import nbenv, time\nenv = nbenv.setup('mnist')",
        "env = nbenv.setup('mnist', root='elsewhere')",
        "%nbenv dashboard --interval 30",
        "1 / 0",
        "time.sleep(0.3); nbenv.dashboard().stop()",
    )
    browser.write_notebook(machine.cwd / "a.ipynb", *cells)
    with browser.jupyterlab(machine, height=2600) as lab:
        lab.open("a.ipynb")
        visible(first := lab.run(0), "storage-temporary").wait_for()
        visible(second := lab.run(1), "Ready").wait_for()
        visible(first, "Ready").wait_for()

        press(first, "Go live")
        press(first, "Markdown")
        visible(first, "### nbenv report").click()
        shutil.rmtree(machine.cwd / "elsewhere")
        for panel in (first, second):
            visible(panel, "1 error").wait_for()
        assert lab.page.evaluate("getSelection().toString()").startswith("### nbenv report")
        press(first, "Close Markdown")
        first.get_by_text("### nbenv report").wait_for(state="detached")

        visible(dashboard := lab.run(2), "Live · last reading").wait_for()
        lab.run(3)
        visible(dashboard, "It ended in an error.").wait_for(timeout=10_000)
        lab.run(4)
        lab.save_and_end_kernel()
        lab.open("a.ipynb")
        row = lab.output(2).locator("tr", has_text="time.sleep(0.3)")
        assert "MiB" in row.inner_text()
        assert "still running" not in lab.output(2).inner_text()
