import functools
import importlib.util
import os
import signal

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import engine

import nbenv
from nbenv import _session
from tests.rig import envs, needs, nvml
from tests.rig.machine import Machine

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")
engine.MAX_SHRINKING_SECONDS = 20  # Hypothesis has no setting for this, and would spend five minutes on a failure


def pytest_configure():
    """Let the tests press Stop. A shell starts a background job with SIGINT ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """`make quick` takes the tests that start no process. `make test-pythons` leaves out those with their own Python."""
    for item in items:
        if {"either_stack", "colab"} & set(item.fixturenames):
            item.add_marker("own_python")
        if "machine" not in item.fixturenames and not any(map(item.get_closest_marker, ("full", "spawns"))):
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def fresh_session(monkeypatch):
    monkeypatch.setattr(_session, "_session", fresh := _session.Session())
    yield
    fresh.record.close()


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    """Builds the stand-in driver library when it is first called."""

    @functools.cache
    def build():
        needs.linux()
        needs.program("gcc")
        return nvml.build(tmp_path_factory.mktemp("nvml"))

    return build


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Not named after the test, as pytest's is: a DataLoader's worker hangs if its socket's path has over 107 bytes."""
    return tmp_path_factory.mktemp("test")


@pytest.fixture
def machine(tmp_path, nvml_folder):
    made = Machine(tmp_path.resolve(), nvml_folder)
    yield made
    made.close()


@pytest.fixture(params=["newest", "colab"])
def either_stack(request, machine):
    """A machine with the newest Jupyter stack, then one with Colab's."""
    if request.param == "colab":
        machine.python = needs.interpreter("colab")
    return machine


@pytest.fixture
def bare(machine):
    return machine.bare()


@pytest.fixture
def colab(machine):
    return machine.bare().as_colab()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """For calling setup() in the test's own process: a working directory, and an environment that is put back."""
    before = dict(os.environ)
    for folder in ("cwd", "temp", "house"):
        (tmp_path / folder).mkdir()
    os.environ.update(TMPDIR=str(tmp_path / "temp"), HOME=str(tmp_path / "house"), USERPROFILE=str(tmp_path / "house"))
    os.environ.pop("NBENV_ROOT", None)
    monkeypatch.chdir(tmp_path / "cwd")
    yield (tmp_path / "cwd").resolve()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def env(here):
    return nbenv.setup(show=False)


@pytest.fixture
def fresh(here):
    """For starting patched frameworks in the test's own process."""
    needs.no_accelerator()
    for name in ("torch", "jax", "mlx"):
        needs.module(name)
    return here


@pytest.fixture
def original():
    """Loads one file of a package that nbenv replaces, without the rest of that package."""
    needs.interpreter("replaced")

    def load(path):
        spec = importlib.util.spec_from_file_location("original", envs.ENVS / "replaced" / path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(autouse=True)
def no_leaked_variables():
    def ours():
        return {
            name: value for name, value in os.environ.items() if "NBENV" in name or name.startswith(("JAX_", "PJRT_"))
        }

    before = ours()
    yield
    assert ours() == before
