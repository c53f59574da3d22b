import sys

import pytest

import nbenv
from tests.rig import needs
from tests.rig.programs import Programs


@pytest.fixture
def env(here):
    return nbenv.setup("p", show=False, record=False)


@pytest.fixture
def torch():
    needs.module("torch")
    return __import__("torch")


@pytest.fixture
def said(capsys):
    """Returns what nbenv has printed since it was last called."""

    def read():
        out, err = capsys.readouterr()
        assert "nbenv: " not in out.replace("nbenv: p ·", "")
        return err

    return read


def serving(imports="", needed=(), interpreter=None, **variables):
    """Makes a fixture that runs programs, with these imports done, perhaps in one of the interpreters in .envs."""

    @pytest.fixture(scope="module")
    def programs(tmp_path_factory):
        needs.posix()
        for module in needed:
            needs.module(module)
        python = needs.interpreter(interpreter) if interpreter else sys.executable
        library = {"LD_LIBRARY_PATH": python.replace("bin/python", "lib")} if interpreter == "xla" else {}
        made = Programs(tmp_path_factory.mktemp("programs").resolve(), imports, python, **variables, **library)
        yield made
        made.close()

    return programs
