"""The package as a user gets it: built, installed elsewhere, and run outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.release.test_docs import examples
from tests.release.test_notebooks import code_cells
from tests.rig import needs
from tests.rig.envs import REPO
from tests.rig.machine import COLAB_DATA

pytestmark = pytest.mark.full

FIRST_CELL = "import nbenv\nenv = nbenv.setup('mnist')\nprint(nbenv.__file__)"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the wheel from the sdist, so this covers both."""
    needs.module("build")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, REPO)
    assert len(list(folder.glob("nbenv_setup-*.tar.gz"))) == 1
    return next(folder.glob("nbenv_setup-*.whl"))


@pytest.fixture
def stranger(machine):
    """Colab's packages in a venv of its own, with no checkout in sight."""
    needs.linux()
    colab = Path(needs.interpreter("colab"))
    run(colab, "-m", "venv", machine.folder / "venv")
    [theirs], [own] = (
        prefix.glob("lib/python3.??/site-packages") for prefix in (colab.parents[1], machine.folder / "venv")
    )
    (own / "colab.pth").write_text(str(theirs))
    machine.python = str(machine.folder / "venv/bin/python")
    del machine.environ["PYTHONPATH"]
    return machine


def assert_the_first_cell_works(machine, kernel):
    cell = kernel.run(FIRST_CELL)
    assert cell.stdout.startswith(str(machine.folder / "venv"))
    assert "Ready" in cell.html
    assert len(cell.widgets) == 1


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == {
        path.relative_to(REPO).as_posix() for path in (*REPO.glob("nbenv/**/*.py"), REPO / "nbenv/py.typed")
    }


def test_the_notebooks_install_cell(stranger, wheel):
    kernel, cell = stranger.kernel(), code_cells("quickstart")[0]
    assert "the file does not exist" in kernel.run(cell).stdout
    shutil.copy(wheel, stranger.cwd)
    assert "ERROR" not in kernel.run(cell).stdout
    assert kernel.run(cell).stdout == ""
    assert_the_first_cell_works(stranger, kernel)


def test_the_tutorial_installs_as_the_notebooks_do():
    [cell] = examples("tutorial.md", "ipython")
    assert cell.splitlines() == [line for line in code_cells("quickstart")[0].splitlines() if line[:1] != "#"]


def test_the_first_cell_imports_nothing_that_only_data_and_keys_need(machine):
    kernel = machine.kernel()
    kernel.run(f"import sys; before = set(sys.modules)\n{FIRST_CELL}")
    added = kernel.value("sorted(set(sys.modules) - before)")
    later = ("requests", "urllib3", "dotenv", "charset_normalizer", "nbenv._staging")
    assert "nbenv._session" in added
    assert not [name for name in added if name.startswith(later)]


def test_from_a_git_url(stranger):
    needs.program("git")
    run(stranger.python, "-m", "pip", "install", f"git+{REPO.as_uri()}")
    assert_the_first_cell_works(stranger, stranger.kernel())
    assert "Python" in run(stranger.folder / "venv/bin/nbenv", "report", cwd=stranger.cwd)


@pytest.mark.parametrize("image", ["cpu", "gpu", "tpu"])
def test_installing_on_colab_changes_no_version(wheel, image):
    pins = COLAB_DATA / f"{image}.txt"
    options = ("--dry-run", "--ignore-installed", "--quiet", "--report=-", "--constraint", pins)
    plan = json.loads(run(needs.interpreter("colab"), "-m", "pip", "install", *options, wheel))
    chosen = {f"{item['metadata']['name']}=={item['metadata']['version']}".lower() for item in plan["install"]}
    there = set(pins.read_text().lower().replace("_", "-").split())
    added = {pin.partition("==")[0] for pin in chosen if pin.replace("_", "-") not in there}
    assert {"ipython==7.34.0", "ipywidgets==7.7.1", "psutil==5.9.5"} <= chosen
    assert {"requests", "python-dotenv"} <= {pin.partition("==")[0] for pin in chosen} - added
    assert not any(pin.startswith(f"{name}==") for name in added for pin in there)
