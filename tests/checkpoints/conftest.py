import pytest

import nbenv
from tests.rig import needs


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
