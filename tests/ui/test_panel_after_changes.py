"""What the panel and the magic say after the machine has changed under them, in real kernels."""

import re
import shutil
import time
from datetime import datetime

import pytest

from tests.rig.tree import write_files
from tests.ui.test_buttons import FIRST_CELL, Panel

pytestmark = pytest.mark.stack

ON_A_SMALL_DISK = "!mount -t tmpfs -o size=200m none /disk\n%cd /disk\n"


# A fact that is read again


def test_a_project_that_hides_a_module_is_told_of_as_it_is_entered(bare):
    write_files(bare.cwd, {"pets/torch.py": ""})
    panel = Panel(bare.install_torch("2.11.0+cpu"), "import nbenv\nenv = nbenv.setup('pets', chdir=True)")
    assert "[shadowed-module]" in panel.cell.text
    panel.kernel.run("%cd ..")  # the project is still on sys.path
    assert "[shadowed-module]" in panel.click("Refresh")


def test_a_blocked_folder_that_is_writable_again(bare):
    write_files(bare.cwd, {"mnist": "a file in the way"})
    panel = Panel(bare)
    assert "is a file" in panel.click("Refresh")
    (bare.cwd / "mnist").unlink()
    shown = panel.click("Refresh")
    assert f"{bare.cwd / 'mnist'} is writable again" in shown
    assert "is a file" not in shown
    assert "Solved" not in panel.widget
    assert not (bare.cwd / "mnist").exists()
    assert "[Ready]" in panel.kernel.run(shown.split("`")[1]).text


def test_a_read_only_disk_that_is_writable_again(bare):
    panel = Panel(bare.with_files({"/disk": None}), ON_A_SMALL_DISK + "!mount -o remount,ro /disk\n" + FIRST_CELL)
    assert "Read-only" in panel.click("Refresh")
    panel.kernel.run("!mount -o remount,rw /disk")
    assert "is writable again" in panel.click("Refresh")
    assert "Read-only" not in panel.cell.text


def test_a_drive_that_was_mounted_by_hand_afterwards(colab):
    colab.answer("refused")
    panel = Panel(colab)
    colab.answer("granted")
    panel.kernel.run("from google.colab import drive; drive.mount('/content/drive')")
    assert "Google Drive works now" in panel.click("Refresh")
    assert "Solved" not in panel.widget
    assert panel.kernel.value("env.paths.persistent") is False


def test_only_the_top_folder_is_read_only(bare):
    panel = Panel(bare.with_files({"/disk": None}), "%cd /disk\n" + FIRST_CELL)
    panel.kernel.run("!cd mnist; mount --bind model model; mount --bind logs logs")
    panel.kernel.run("!mount --rbind mnist mnist; mount -o remount,ro,bind mnist")
    assert "/disk/mnist is read-only" in panel.click("Refresh")
    assert "folder-unusable" in panel.codes


def test_the_panel_follows_the_live_disk(bare):
    panel = Panel(bare.with_files({"/disk": None}), ON_A_SMALL_DISK + FIRST_CELL)
    panel.click("Go live")
    for taken, free in ((150, "50"), (195, "5")):
        panel.kernel.run(f"!fallocate -l {taken}MiB filler")
        # A reading can fall while the disk is filling, so the first warning need not have the last figure.
        panel.kernel.wait_until(lambda free=free: re.findall(r"(\d+) MiB free", panel.cell.text) == [free, free])
        assert "[disk-low]" in panel.cell.text
        assert "200 MiB free" not in panel.cell.text
    panel.kernel.run("!rm filler")
    panel.kernel.wait_until(lambda: "[disk-low]" not in panel.cell.text and "200 MiB free" in panel.cell.text)


def test_a_disk_that_is_filling_has_one_figure_in_each_live_reading(bare):
    panel = Panel(bare.with_files({"/disk": None}), ON_A_SMALL_DISK + FIRST_CELL)
    panel.kernel.run("""if True:
        import itertools, shutil
        left = itertools.count(99 << 20, -1 << 20)
        def filling(path, real=shutil.disk_usage):
            usage = real(path)
            return usage._replace(free=next(left)) if str(path).startswith("/disk") else usage
        shutil.disk_usage = filling
    """)
    panel.click("Go live")
    panel.kernel.wait_until(lambda: "[disk-low]" in panel.cell.text)
    in_the_warning, in_the_row = re.findall(r"\d+ MiB free", panel.cell.text)
    assert in_the_warning == in_the_row


def test_the_panel_follows_the_live_gpu(bare):
    panel = Panel(bare.with_gpus("mem_used_mib=14000"))
    panel.click("Go live")
    bare.with_gpus()
    panel.kernel.wait_until(lambda: "[Ready]" in panel.cell.text)
    bare.with_gpus("mem_used_mib=12000")
    panel.kernel.wait_until(lambda: "holds 11.7 GiB" in panel.cell.text)


@pytest.mark.parametrize(
    ("harm", "mend"),
    [
        ("mv mnist gone", "mv gone mnist"),
        ("mount --bind mnist mnist; mount -o remount,ro,bind mnist", "mount -o remount,rw,bind mnist"),
    ],
)
def test_the_panel_follows_the_live_folders(bare, harm, mend):
    panel = Panel(bare.with_files({"/disk": None}), "%cd /disk\n" + FIRST_CELL)
    panel.click("Go live")
    panel.kernel.run(f"!{harm}")
    panel.kernel.wait_until(lambda: "[1 error]" in panel.cell.text and "[folder-unusable]" in panel.cell.text)
    panel.kernel.run(f"!{mend}")
    panel.kernel.wait_until(lambda: "[Ready]" in panel.cell.text)


def test_the_doctor_tells_when_it_finished(bare):
    panel = Panel(bare.install_torch("2.11.0+cpu", code="import time; time.sleep(3)"))
    began = time.time()
    panel.click("Doctor")
    told = re.search(r"finished at (\d\d:\d\d:\d\d)", panel.widget)[1]
    assert told in [f"{datetime.fromtimestamp(began + seconds):%H:%M:%S}" for seconds in range(3, 90)]


# "Solved" only if it is


@pytest.mark.parametrize("way", ["rename", "leave"])
def test_a_shadow_that_is_loaded_takes_a_restart(bare, way):
    write_files(bare.cwd, {"torch.py": ""})
    panel = Panel(bare.install_torch("2.11.0+cpu"))
    panel.kernel.run("import sys; sys.path.insert(0, ''); import torch")  # ahead of the stand-in, on PYTHONPATH
    shown = panel.click("Refresh")
    assert "then restart the kernel" in shown
    leave = "sys.path[:] = [each for each in sys.path if each != os.getcwd()]\n%cd .."
    panel.kernel.run(shown.split("`")[-2] if way == "rename" else leave)
    shown = panel.click("Refresh")
    assert "is still loaded" in shown
    assert "Restart the kernel." in shown
    assert "Solved" not in panel.widget


def test_a_shadow_stays_after_cd(either_stack):
    write_files(either_stack.cwd, {"yaml.py": ""})
    panel = Panel(either_stack)
    panel.kernel.run("import sys; sys.modules.pop('yaml', None); import yaml\n%cd ..")
    assert "[shadowed-module]" in panel.click("Refresh")


def test_a_shadow_that_was_never_loaded_is_solved_by_its_new_name(bare):
    write_files(bare.cwd, {"torch.py": ""})
    panel = Panel(bare.install_torch("2.11.0+cpu"))
    assert "restart" not in panel.cell.text
    (bare.cwd / "torch.py").rename(bare.cwd / "mine.py")
    for _ in range(2):  # a double click
        assert "[Ready]" in panel.click("Refresh")
        assert "Solved: shadowed-module." in panel.widget


@pytest.mark.parametrize("code", ["", "raise OSError('mine')"])
def test_the_doctors_finding_goes_with_the_shadow_that_caused_it(bare, code):
    write_files(bare.cwd, {"torch.py": code})
    panel = Panel(bare.install_torch("2.11.0+cpu"), "import sys; sys.path.insert(0, '')\n" + FIRST_CELL)
    shown = panel.click("Doctor")
    assert "torch does not work" in shown
    panel.kernel.run(shown.split("`")[-2])
    assert "[Ready]" in panel.click("Refresh")
    assert "Solved: shadowed-module." in panel.widget


def test_uninstalling_a_framework_solves_nothing(bare):
    panel = Panel(bare.with_gpus().install_torch("2.11.0+cpu"))
    for folder in bare.site.glob("torch*"):
        shutil.rmtree(folder)
    panel.click("Refresh")
    assert "No longer installed: torch. No framework is left." in panel.widget
    assert "Solved" not in panel.widget


def test_a_better_build_solves_nothing_while_the_old_one_is_loaded(bare):
    panel = Panel(bare.with_gpus().install_torch("2.10.0+cpu", code="__version__ = '2.10.0+cpu'"))
    panel.kernel.run("import torch")
    shutil.rmtree(bare.site / "torch-2.10.0.dist-info")
    bare.install_torch("2.11.0+cu128", "12.8")
    assert "[restart-needed]" in panel.click("Refresh")
    assert "Solved" not in panel.widget
    for folder in bare.site.glob("torch*"):
        shutil.rmtree(folder)
    assert "[restart-needed]" not in panel.click("Refresh")
    assert "Solved" not in panel.widget


def test_a_variable_that_jax_has_already_read_solves_nothing(bare):
    bare.with_gpus().install("jax", "0.7.2").install("jax-cuda12-plugin", "0.7.2").with_variables(JAX_PLATFORMS="cpu")
    panel = Panel(bare)
    panel.kernel.run("import jax\n%env JAX_PLATFORMS=")
    assert "[gpu-hidden]" in panel.cell.text
    assert "[gpu-hidden]" not in panel.click("Refresh")
    assert "Solved" not in panel.widget


def test_a_save_in_another_experiment_mends_no_damaged_checkpoint(bare):
    panel = Panel(bare)
    panel.kernel.run(
        "saved = env.checkpoints({'a': [1]}, folder='a').save(1)\n!find {saved.path} -type f -not -name '*manifest*' -delete"
    )
    assert "[checkpoint-incomplete]" in panel.click("Refresh")
    panel.kernel.run("import time; time.sleep(0.05); env.checkpoints({'b': [1]}, folder='b').save(1)")
    assert "[checkpoint-incomplete]" not in panel.click("Refresh")
    assert "Solved" not in panel.widget


# Views that agree


def test_the_first_panel_follows_a_fix_that_is_run_in_another_cell(bare):
    write_files(bare.cwd, {"mnist": "a file in the way"})
    kernel = bare.kernel()
    first = kernel.run(FIRST_CELL, cell_id="first")
    refresh = next(key for key, state in kernel.models.items() if state.get("description") == "Refresh")
    second = kernel.run(first.text.split("`")[1], cell_id="second")
    assert "[Ready]" in first.text
    kernel.send("comm_msg", {"comm_id": refresh, "data": {"method": "custom", "content": {"event": "click"}}})
    assert first.text == second.text


def test_a_panel_stays_with_a_project_that_a_variable_still_holds(bare):
    kernel = bare.kernel()
    first = kernel.run(FIRST_CELL, cell_id="first")
    kernel.run("other = nbenv.setup('mnist', root='elsewhere')", cell_id="second")
    kernel.click("Refresh")
    assert "elsewhere" not in first.text


@pytest.mark.parametrize("later", ["mnist", "digits"])
def test_a_fix_keeps_the_users_variable_after_a_second_setup(bare, later):
    kernel = bare.kernel()
    first = kernel.run("import nbenv\nmine = nbenv.setup('mnist')", cell_id="first")
    kernel.run(f"mine = nbenv.setup({later!r})", cell_id="second")
    shutil.rmtree(bare.cwd / "mnist")
    kernel.click("Refresh")
    assert "`mine = nbenv.setup('mnist')`" in first.text


def test_news_of_a_death_stays_on_the_panel_that_told_it(bare):
    dying = bare.kernel()
    dying.run(FIRST_CELL)
    dying.start("os.kill(os.getpid(), 9)")
    dying.manager.provisioner.process.wait()
    kernel = bare.kernel()
    first, second = (kernel.run(FIRST_CELL, cell_id=name) for name in ("first", "second"))
    assert "[kernel-died]" in first.text
    assert "[kernel-died]" not in second.text


def test_every_view_tells_of_a_deleted_project(bare):
    panel = Panel(bare, "%load_ext nbenv\n" + FIRST_CELL)
    shutil.rmtree(bare.cwd / "mnist")
    for line in ("%nbenv doctor", "%nbenv report", "%nbenv --json", "%nbenv --markdown", "nbenv.report()", "env"):
        cell = panel.kernel.run(line)
        assert "is no longer there" in cell.text + cell.stdout, line
        assert "No problems" not in cell.text, line


def test_the_magic_judges_by_what_setup_was_asked_for(bare):
    bare.with_gpus().install_torch("2.11.0+cpu")
    panel = Panel(bare, "%load_ext nbenv\n%nbenv setup mnist --accelerator cpu")
    assert "[Ready]" in panel.cell.text
    assert "[Ready]" in panel.kernel.run("%nbenv report").text


# The magic, and keys


@pytest.mark.parametrize(
    ("cell", "tables"),
    [
        ("%nbenv cells", 1),
        ("%nbenv cells\nx = 1", 1),
        ("%nbenv cells\n%nbenv cells\n# a comment", 2),
        ("if True:\n    %nbenv cells", 1),
        ("rows = %nbenv cells\nassert rows[0].number", 0),
    ],
)
def test_a_table_shows_once_wherever_its_line_is(either_stack, cell, tables):
    kernel = Panel(either_stack, "%load_ext nbenv\n" + FIRST_CELL).kernel
    kernel.run("pass")
    assert kernel.run(cell).html.count("<table") == tables


def test_setup_brings_the_magic(either_stack):
    kernel = Panel(either_stack).kernel
    assert kernel.value("'nbenv._commands.magic' in __import__('sys').modules") is False
    told = kernel.run("%nbenv help")
    assert "experiments" in told.stdout
    assert not told.displays
    assert "--interval" in kernel.run("%nbenv help dashboard").stdout
    assert kernel.run("%nbenv dashboard").widgets
    kernel.run("%unload_ext nbenv")
    assert "not found" in kernel.attempt("%nbenv cells").stderr
    assert "<table" in kernel.run(FIRST_CELL + "\n%nbenv cells").html


def test_a_variable_in_the_way_is_named_with_its_article(bare):
    assert "already holds an int" in bare.kernel().attempt("%load_ext nbenv\nenv = 1\n%nbenv setup").stderr


@pytest.mark.parametrize("key", ["plain-key-123", "key-123 and a word", "back\\slash-key-123"])
def test_the_magic_and_a_trimmed_copy_hide_a_fetched_key(bare, key):
    kernel = Panel(bare.with_variables(KEY=key), FIRST_CELL + "\nkey = env.secret('KEY')").kernel
    for line in ("{key}", "report $key", "dashboard --interval {key}", "{int(key)}"):
        told = kernel.attempt(f"%nbenv {line}").stderr
        assert "UsageError" in told, line
        assert "key-123" not in told, line
    copies = "key.strip(), key.rstrip('\\n').replace('\"', ''), key.splitlines()[0]"
    assert kernel.run(copies).text == "('***', '***', '***')"
    assert kernel.value(f"[{copies}]") == [key] * 3


def test_memory_is_freed_without_a_project(bare):
    assert bare.kernel().run("%load_ext nbenv\n%nbenv free").stdout.startswith("Freed ")


@pytest.mark.parametrize("key", ["plain-key-123", "a//b+c-key-123", "key-123" * 60])
def test_our_errors_hide_a_fetched_key(bare, key):
    kernel = Panel(bare.with_variables(KEY=key), FIRST_CELL + "\nkey = env.secret('KEY')").kernel
    for line in ("env.stage(key)", "env.stage('x', sha256=key)", "env.changes(since=key)", "nbenv.setup(cache=key)"):
        cell = kernel.attempt(line)
        assert cell.error, line
        assert "key-123" not in cell.traceback, line


def test_a_key_beside_the_notebook_is_found_from_inside_the_project(bare):
    write_files(bare.cwd, {".env": "ONE=beside\nTWO=beside\n", "pets/.env": "TWO=inside\n"})
    found = "env = nbenv.setup('pets', chdir=True); tell([str(env.secret(name)) for name in ('ONE', 'TWO')])"
    assert bare.run(found) == ["beside", "inside"]


def test_a_key_in_colabs_files_pane_is_found_from_drive(colab):
    kernel = Panel(colab, "!echo ONE=beside > .env\nimport nbenv\nenv = nbenv.setup('pets', chdir=True)").kernel
    assert kernel.value("env.secret('ONE') == 'beside'")
