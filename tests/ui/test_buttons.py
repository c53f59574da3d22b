"""The panel tells one story, whichever button was pressed last, in real kernels."""

import os
import re
import shutil
import time

import pytest

from tests.rig import needs

pytestmark = pytest.mark.stack

FIRST_CELL = "import nbenv, os\nenv = nbenv.setup('mnist')"
BROKEN = "raise OSError('libtorch_cpu.so: cannot open shared object file')"


class Panel:
    def __init__(self, machine, code=FIRST_CELL):
        self.kernel = machine.kernel()
        self.cell = self.kernel.run(code)

    def click(self, label):
        """What the output then shows, which is also what a saved notebook keeps."""
        self.kernel.click(label)
        return self.cell.text

    @property
    def widget(self):
        return self.kernel.widget_html(self.cell.widgets[0])

    @property
    def markdown(self):
        return self.widget.partition("### nbenv report")[2]

    @property
    def codes(self):
        return self.kernel.value("[problem.code for problem in env.problems]")


def test_refresh_redraws_everything_from_one_state(either_stack):
    panel = Panel(either_stack.with_gpus("mem_used_mib=14000").bare())
    assert "[1 warning]" in panel.cell.text
    assert ">13.7 GiB<" in panel.cell.html
    either_stack.with_gpus("mem_used_mib=12000")
    shown = panel.click("Refresh")
    assert shown.count("gpu-busy") == 1
    assert shown.count("11.7 GiB") == 2
    assert "13.7 GiB" not in shown + panel.widget
    assert "Solved" not in panel.widget
    either_stack.with_gpus("mem_used_mib=100").install_torch("2.11.0+cu128", "12.8")
    shown = panel.click("Refresh")
    assert "[Ready]" in shown
    assert "torch 2.11.0+cu128" in shown
    assert "gpu-busy" not in panel.cell.html
    assert "Solved: gpu-busy." in panel.widget
    assert panel.kernel.value("env.report.accelerators[0].memory_used") == 100 << 20


def test_a_check_that_did_not_run_solves_nothing(machine):
    starts = "import types\ncuda = types.SimpleNamespace(is_initialized=lambda: True)"
    panel = Panel(machine.bare().with_gpus("mem_used_mib=14000").install_torch("2.11.0+cpu", code=starts))
    assert panel.codes == ["gpu-busy", "cpu-only-build"]
    panel.kernel.run("import torch")
    assert "gpu-busy" not in panel.click("Refresh")
    assert "Solved" not in panel.widget
    machine.with_gpus("err.nvmlInitWithFlags=18")
    assert "cpu-only-build" not in panel.click("Refresh")
    assert "Solved" not in panel.widget
    machine.with_gpus()
    assert "cpu-only-build" in panel.click("Refresh")
    assert "Solved: gpu-driver-broken." in panel.widget


def test_the_doctors_finding_stays_until_the_package_changes(machine):
    panel = Panel(machine.bare().install_torch("2.11.0+cpu", code=BROKEN))
    assert "[Ready]" in panel.cell.text
    for button in ("Doctor", "Refresh", "Markdown"):
        shown = panel.click(button)
        assert "[1 error]" in shown
        assert "libtorch_cpu.so" in shown
        assert "Ready" not in panel.cell.html
        assert panel.codes == ["framework-broken"]
    assert re.search(r"### nbenv report.*Read at \| \d{4}-.*libtorch\\_cpu.so", panel.widget, re.DOTALL)
    assert "[1 error]" in panel.kernel.run(FIRST_CELL).text
    panel.cell = panel.kernel.run("env")
    os.utime(machine.site / "torch-2.11.0.dist-info", (time.time() + 5,) * 2)  # as a reinstall does
    assert "[Ready]" in panel.click("Refresh")
    assert "Solved" not in panel.widget


@pytest.mark.full
def test_a_new_trial_clears_it(machine):
    needs.no_accelerator()
    (blocker := machine.site / "sitecustomize.py").write_text("import sys; sys.modules['torch._C'] = None")
    panel = Panel(machine)
    assert "[1 error]" in panel.click("Doctor")
    blocker.unlink()
    assert "[1 error]" in panel.click("Refresh")
    assert "[Ready]" in panel.click("Doctor")
    assert "runs on cpu" in panel.cell.text
    assert "Solved: framework-broken." in panel.widget


def test_the_magics_doctor_and_a_report_reach_the_panel_too(machine):
    panel = Panel(machine.bare().with_gpus().install_torch("2.11.0+cu128", "12.8", code=BROKEN))
    panel.kernel.run("%load_ext nbenv\n%nbenv doctor")
    assert "[1 error]" in panel.cell.text
    machine.with_gpus("mem_used_mib=2048")
    panel.kernel.run("nbenv.report(packages=['yaml'])")
    assert not panel.kernel.value("'yaml' in env.report.packages")
    panel.kernel.run("nbenv.report()")
    assert "2.0 GiB of 15.0 GiB" in panel.cell.text


def test_markdown_is_current_and_stays_until_it_is_closed(machine):
    panel = Panel(machine.with_gpus())
    for button, used in (("Markdown", 2), ("Refresh", 3)):
        machine.with_gpus(f"mem_used_mib={used * 1024}")
        assert f"{used}.0 GiB of 15.0 GiB" in panel.click(button)
        assert f"{used}.0 GiB of 15.0 GiB" in panel.markdown
    panel.click("Close Markdown")
    panel.click("Refresh")
    assert not panel.markdown


def test_live_readings_leave_the_markdown_as_it_is(bare):
    panel = Panel(bare.with_gpus("mem_used_mib=14000"))
    panel.click("Go live")
    panel.click("Markdown")
    bare.with_gpus()
    panel.kernel.wait_until(lambda: "[Ready]" in panel.cell.text)
    assert "13.7 GiB of 15.0 GiB" in panel.markdown
    panel.click("Stop live")
    assert "1.0 GiB of 15.0 GiB" in panel.markdown


def test_an_interrupted_doctor_says_so(either_stack):
    needs.posix()
    panel = Panel(either_stack.install_torch("2.11.0", code="import time; time.sleep(99)"))
    panel.kernel.click("Doctor", wait=False)
    panel.kernel.wait_until(lambda: "Trying torch" in panel.widget)
    panel.kernel.manager.interrupt_kernel()
    panel.kernel.wait_until(lambda: "Interrupted." in panel.widget)


def test_a_deleted_project_is_named_and_its_fix_works(machine):
    panel = Panel(machine.bare())
    shutil.rmtree(machine.cwd / "mnist")
    for button in ("Refresh", "Doctor"):
        shown = panel.click(button)
        assert f"{machine.cwd / 'mnist'} is no longer there" in shown
        assert "[1 error]" in shown
    assert "[missing]" in shown
    assert panel.codes == ["folder-unusable"]
    assert "[Ready]" in panel.kernel.run(FIRST_CELL).text


def test_the_disk_is_measured_again_and_a_read_only_one_gets_a_line_to_run(machine):
    mount = "import os; os.system('mount -t tmpfs -o size=900m none /disk'); os.chdir('/disk')\n"
    panel = Panel(machine.bare().with_files({"/disk": None}), mount + FIRST_CELL)
    assert "900 MiB free" in panel.cell.text
    panel.kernel.run("os.system('fallocate -l 300MiB filler')")
    assert "600 MiB free" in panel.click("Refresh")
    assert "300 MiB of 900 MiB used" in panel.cell.text
    panel.kernel.run("os.system('mount -o remount,ro /disk')")
    assert "/disk/mnist/model and /disk/mnist/logs are read-only" in panel.click("Refresh")
    panel.kernel.run("env = nbenv.setup('other', model='small')")
    line = panel.kernel.value("env.problems[0].fix").split("`")[1]
    assert "[Ready]" in panel.kernel.run(line).text
    assert panel.kernel.value("env.paths.model") == str(machine.home / "other/model/small")


@pytest.mark.parametrize("cell_id", [None, "first"])
def test_running_the_cell_again_closes_its_earlier_widgets(either_stack, cell_id):
    kernel = either_stack.kernel()
    kernel.run(FIRST_CELL, cell_id=cell_id)
    count = len(kernel.models)
    for button in ("Markdown", "Go live", "Refresh"):
        kernel.click(button)
        kernel.run(FIRST_CELL, cell_id=cell_id)
    assert len(kernel.models) == count


def test_another_cells_panel_stays_and_follows(machine):
    kernel = machine.with_gpus().kernel()
    first = kernel.run(FIRST_CELL, cell_id="first")
    second = kernel.run("other = nbenv.setup('digits')", cell_id="second")
    machine.with_gpus("mem_used_mib=2048")
    kernel.click("Refresh")
    assert first.widgets[0] in kernel.models
    assert all("2.0 GiB of 15.0 GiB" in cell.text for cell in (first, second))
    assert "digits" not in first.text
    assert kernel.value("env.paths.project.name") == "mnist"


def test_a_button_does_not_take_the_notebook_for_a_batch_run(machine):
    panel = Panel(machine)
    panel.kernel.run("pass", allow_stdin=False)  # as a variable inspector does
    assert "Jupyter" in panel.click("Refresh")


def test_logs_on_drive_are_not_called_lost(colab):
    lines = {line.split()[0]: line for line in Panel(colab).cell.text.splitlines() if line}
    assert lines["Logs"].endswith("]")
    assert "[copied: to Google Drive" in lines["Logs"]
    assert "[" not in lines["Data"] + lines["Model"]


def test_one_fate_is_said_once(here, capsys):
    import nbenv

    needs.linux()
    nbenv.setup("mnist")
    said = capsys.readouterr().out
    assert len(re.findall(r"\[(kept|may be lost)", said)) == 1
    assert "unknown if" not in said
