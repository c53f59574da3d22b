import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.stack


def test_loading_shows_a_read_only_panel(either_stack):
    machine = either_stack.as_colab()
    kernel = machine.kernel()
    before = kernel.value("__import__('os').listdir('/content')")
    cell = kernel.run("%load_ext nbenv")
    assert len(cell.widgets) == 1
    assert "%nbenv setup" in cell.html
    assert kernel.value("__import__('os').listdir('/content')") == before
    assert machine.events == []
    assert list(machine.tmp.glob("nbenv*")) == []
    assert kernel.run("pass").displays == []


def test_the_life_of_the_extension(either_stack):
    kernel = either_stack.kernel()
    cell = kernel.run("%load_ext nbenv\n%nbenv setup 'my project' --model run#2  #a comment")
    assert len(cell.displays) == 2
    assert "my project" in cell.html
    assert kernel.value("env.paths.model") == str(either_stack.cwd / "my project/model/run#2")
    assert len(kernel.run("%reload_ext nbenv").widgets) == 1
    assert kernel.run("%nbenv setup other --show false").displays == []
    assert kernel.value("env.paths.project.name") == "other"
    assert "%nbenv setup [PROJECT]" in kernel.value("get_ipython().object_inspect_text('%nbenv')")
    assert "--framework" in kernel.run("%nbenv setup --help").stdout
    assert json.loads(kernel.run("%nbenv --json").stdout)["host"]["frontend"] == "jupyter"
    assert "Packages" in kernel.run("%nbenv").html
    kernel.run("%unload_ext nbenv")
    assert "not found" in kernel.attempt("%nbenv").stderr


def test_an_unrelated_env_is_never_overwritten(machine):
    kernel = machine.kernel()
    kernel.run("%load_ext nbenv\nenv = {'gym': 1}")
    assert "--var" in kernel.attempt("%nbenv setup mnist").stderr
    assert list(machine.cwd.iterdir()) == []
    kernel.run("%nbenv setup mnist --var nb")
    assert kernel.value("[env, nb.paths.project.name]") == [{"gym": 1}, "mnist"]
    for line, words in {
        "setup --var 1x": "not a name",
        "sett": "invalid choice",
        "setup $typo": "not replaced",
        "setup 'open": "quotation",
    }.items():
        assert words in kernel.attempt(f"%nbenv {line}").stderr


@pytest.mark.parametrize("option", ["extensions=nbenv", "exec_lines=%load_ext nbenv"])
def test_loaded_at_start_up_it_is_silent(either_stack, option):
    kernel = either_stack.kernel(f"--InteractiveShellApp.{option}")
    cell = kernel.run("pass")
    assert (cell.displays, cell.stdout, kernel.models) == ([], "", {})
    assert len(kernel.run("%nbenv setup mnist").widgets) == 1


def test_setup_and_report_in_a_shell(machine):
    assert "Python" in machine.cli().stdout
    assert machine.cli("report", "--markdown").stdout.startswith("### nbenv report")
    assert list(machine.cwd.iterdir()) == list(machine.tmp.iterdir()) == list(machine.home.iterdir()) == []
    done = machine.cli("setup", "mnist", "--model", "small", "--drive", "False")
    assert done.returncode == 0
    assert str(machine.cwd / "mnist/model/small") in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("dashboard", 2),
        ("--json --markdown", 2),
        ("--js", 2),
        ("setup ..", 2),
        ("setup --framework tf", 2),
        ("setup --accelerator tpu", 1),
        ("setup --drive true", 1),
        ("--config-file missing.yaml", 1),
    ],
)
def test_exit_statuses(machine, arguments, status):
    done = machine.cli(*arguments.split())
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert bool(done.stderr) == bool(status) != bool(done.stdout)


@pytest.mark.full
def test_the_installed_command():
    command = Path(sys.executable).with_name("nbenv")
    assert subprocess.run([command, "--version"], capture_output=True, text=True).stdout.startswith("nbenv 0.")


def test_variables_in_the_magics_line(either_stack):
    kernel = either_stack.kernel()
    kernel.run("%load_ext nbenv\nname, flags = 'mnist', '--model small'")
    for line in ("run_{nope}", "exp-$nope", "$name --model run_$nope", "'exp-$nope'"):
        assert re.match(r"UsageError: \$?nope was not replaced", kernel.attempt(f"%nbenv setup {line}").stderr), line
    assert "has no attribute 'nope'" in kernel.attempt("%nbenv setup {name.nope}").stderr
    assert list(either_stack.cwd.iterdir()) == []
    kernel.run("%nbenv setup {name.upper()}-$$5 $flags --show false  # not $nope")
    assert kernel.value("env.paths.model") == str(either_stack.cwd / "MNIST-$5/model/small")
    kernel.run("def inside(local):\n    %nbenv setup $local --show false\ninside('nine')")
    assert kernel.value("env.paths.project.name") == "nine"
