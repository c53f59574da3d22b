"""Each fix that is Python runs as it is copied, however the first cell was written, and the problem then goes.

The locale's fixes are run in test_codes.py, and the pip lines in test_pip_commands.py.
"""

import shutil
from collections import namedtuple

import pytest

from tests.rig.tree import write_files

pytestmark = pytest.mark.stack

FirstCell = namedtuple("FirstCell", ["code", "own_call"])
ARGUMENTS = "'pets', model='small', chdir=True, cache='scratch'"
FIRST_CELLS = {
    "usual": FirstCell(f"import nbenv\nenv = nbenv.setup({ARGUMENTS})", f"env = nbenv.setup({ARGUMENTS})"),
    "renamed": FirstCell(
        f"import nbenv as nb\nenv = 'a gym'\nmine = nb.setup({ARGUMENTS})",
        f"import nbenv; mine = nbenv.setup({ARGUMENTS})",
    ),
    "unnamed": FirstCell(f"from nbenv import setup\nsetup({ARGUMENTS});", f"import nbenv; nbenv.setup({ARGUMENTS})"),
    "magic": FirstCell(
        "%load_ext nbenv\n%nbenv setup pets --model small --chdir --cache scratch --var e",
        f"import nbenv; e = nbenv.setup({ARGUMENTS})",
    ),
}
every_way = pytest.mark.parametrize("first_cell", FIRST_CELLS.values(), ids=FIRST_CELLS)


class Notebook:
    """Reads fixes off the panel, as a user does, and brings no name of its own into the kernel."""

    def __init__(self, machine, first_cell=FIRST_CELLS["renamed"], before=""):
        self.kernel = machine.kernel()
        self.kernel.run(before)
        self.panel = self.kernel.run(first_cell.code)

    def shell(self, command):
        self.kernel.run(f"assert __import__('os').system({command!r}) == 0")

    def fix_for(self, code):
        self.kernel.click("Refresh")
        return self.panel.text.split(f"[{code}]\n")[1].splitlines()[0]

    def line_for(self, code, index=0):
        return self.fix_for(code).split("`")[1::2][index]

    def assert_mended_by(self, code, line):
        cell = self.kernel.run(line)
        self.panel = cell if "nbenv:" in cell.text else self.panel
        self.kernel.click("Refresh")
        assert "nbenv: pets" in self.panel.text
        assert f"[{code}]" not in self.panel.text


@every_way
def test_a_deleted_project(machine, first_cell):
    notebook = Notebook(machine.bare(), first_cell)
    shutil.rmtree(machine.cwd / "pets")
    line = notebook.line_for("folder-unusable")
    assert line == first_cell.own_call
    notebook.assert_mended_by("folder-unusable", line)
    assert (machine.cwd / "pets/model/small").is_dir()
    assert notebook.kernel.value("__import__('os').getcwd()") == str(machine.cwd / "pets")


@pytest.mark.parametrize("code", ["folder-unusable", "storage-temporary"])
def test_a_read_only_disk_keeps_the_other_arguments(machine, code):
    mount = "!mount -t tmpfs none /disk\n%cd /disk\n" + "!mount -o remount,ro /disk" * (code == "storage-temporary")
    notebook = Notebook(machine.bare().with_files({"/disk": None}), before=mount)
    notebook.shell("mount -o remount,ro --bind /disk")
    line = notebook.line_for(code)
    notebook.assert_mended_by(code, line)
    assert notebook.kernel.value("[mine.paths.model, __import__('os').getcwd(), env]") == [
        *(str(machine.home / "pets/model/small"), str(machine.home / "pets")),
        "a gym",
    ]
    assert "cache='scratch'" in line


def test_a_root_for_each_platform_stays_as_it_was_typed(machine):
    call = "env = nbenv.setup('pets', root={'slurm': '$SCRATCH', 'default': 'ml'}, drive=False, record=False)"
    notebook = Notebook(
        machine.bare(), FirstCell("import nbenv, pathlib\n" + call.replace("'ml'", "pathlib.Path('ml')"), "")
    )
    shutil.rmtree(machine.cwd / "ml")
    assert notebook.line_for("folder-unusable") == call
    notebook.assert_mended_by("folder-unusable", call)


def test_a_root_that_colab_will_wipe(colab):
    notebook = Notebook(colab, FirstCell("import nbenv\ne = nbenv.setup('pets', root='/content/x', chdir=True)", ""))
    line = notebook.line_for("storage-temporary")
    assert line == "e = nbenv.setup('pets', chdir=True)"
    notebook.assert_mended_by("storage-temporary", line)


def test_drive_refused_and_then_dead(colab):
    colab.answer("refused")
    notebook = Notebook(colab)
    line = notebook.line_for("drive-not-mounted")
    colab.answer("granted")
    notebook.assert_mended_by("drive-not-mounted", line)
    notebook.kernel.run("from google.colab import drive; drive.signal_daemon(9)")
    assert line == FIRST_CELLS["renamed"].own_call
    notebook.assert_mended_by("drive-stale", notebook.line_for("drive-stale"))


def test_a_cache_that_fills_its_disk(machine):
    machine.bare().install("huggingface_hub", "0.26.5").with_files({"/small": None})
    fill = "!mount -t tmpfs -o size=200m none /small && mkdir -p /small/huggingface/hub\n"
    fill += "!fallocate -l 190MiB /small/huggingface/hub/weights"
    first_cell = FirstCell("import nbenv\ne = nbenv.setup('pets', chdir=True)", "")
    notebook = Notebook(machine.with_variables(XDG_CACHE_HOME="/small"), first_cell, before=fill)
    line = notebook.line_for("disk-low")
    assert line == "e = nbenv.setup('pets', chdir=True, cache='project')"
    notebook.assert_mended_by("disk-low", line)


@pytest.mark.parametrize(
    ("code", "gpus", "variables"),
    [
        ("gpu-hidden", "", {"CUDA_VISIBLE_DEVICES": "2"}),
        ("gpu-hidden", "", {"JAX_PLATFORMS": "cpu"}),
        ("gpu-busy", "gpus=2;mem_used_mib.0=14000", {}),
    ],
)
def test_a_variable(machine, code, gpus, variables):
    machine.bare().with_gpus(gpus).install("jax", "0.7.2").install("jax-cuda12-plugin", "0.7.2")
    notebook = Notebook(machine.with_variables(**variables))
    notebook.assert_mended_by(code, notebook.line_for(code))


@every_way
def test_the_lines_that_look_at_the_past(machine, first_cell):
    machine.bare().install_torch("2.10.0+cpu")
    earlier = Notebook(machine, first_cell).kernel
    earlier.start("import ctypes; ctypes.string_at(0)")
    earlier.manager.provisioner.process.wait(60)
    shutil.rmtree(machine.site / "torch-2.10.0.dist-info")
    notebook = Notebook(machine.install_torch("2.11.0+cpu"), first_cell)
    lines = [notebook.line_for("kernel-died", -1), notebook.line_for("environment-changed")]
    doctor = notebook.line_for("kernel-died")
    assert "crashed" in notebook.kernel.run(lines[0]).text
    assert "2.10.0" in notebook.kernel.run(lines[1]).text
    assert "framework-broken" in notebook.kernel.run(doctor).text  # this torch is an empty stand-in


@every_way
def test_a_damaged_checkpoint(machine, first_cell):
    machine.bare().run("""
        checkpoints = nbenv.setup("pets", model="small", record=False).checkpoints({"losses": [0.5]})
        checkpoints.save(1)
        tell([path.unlink() for path in checkpoints.save(2).path.iterdir() if "manifest" not in path.name])
    """)
    notebook = Notebook(machine, first_cell)
    assert "checkpoint-1" in notebook.kernel.run(notebook.line_for("checkpoint-incomplete")).text


def test_a_shadowed_module(machine):
    write_files(machine.cwd, {"pets/torch.py": ""})
    notebook = Notebook(machine.bare().install_torch("2.11.0+cpu"))
    notebook.assert_mended_by("shadowed-module", notebook.line_for("shadowed-module"))
