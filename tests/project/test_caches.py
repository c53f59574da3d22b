"""Libraries that a variable of their own takes out of Hugging Face's cache."""

import os
import sys

import pytest

import nbenv
from nbenv._machine.software import distributions
from nbenv._project.caches import installed_caches
from tests.rig.machine import Machine


@pytest.mark.parametrize(
    ("package", "version", "variable", "is_read"),
    [
        ("transformers", "4.57.1", "TRANSFORMERS_CACHE", True),
        ("transformers", "4.57.1", "PYTORCH_TRANSFORMERS_CACHE", True),
        ("transformers", "5.0.0", "TRANSFORMERS_CACHE", False),
        ("sentence_transformers", "5.7.0", "SENTENCE_TRANSFORMERS_HOME", True),
        ("other", "1.0", "SENTENCE_TRANSFORMERS_HOME", False),
    ],
)
def test_its_folder_is_listed_and_said_to_stay(here, monkeypatch, capsys, package, version, variable, is_read):
    disk = Machine(here, None).install(package, version)
    monkeypatch.setattr(distributions, "search_path", lambda path: [str(disk.site)])
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    os.environ[variable] = str(disk.home)
    nbenv.setup("p", cache="project", show=False)
    assert (f"You have set {variable}, so the models of {package} were not moved" in capsys.readouterr().err) == is_read
    assert ((package, disk.home) in [(library.name, folder) for library, folder in installed_caches()]) == is_read
