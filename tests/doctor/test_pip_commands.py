"""The requirements in our fixes and extras have wheels for Colab's Python.

A whole dry run would download gigabytes of CUDA libraries, so this only asks pip which releases it could install.
"""

import re
import shlex
import subprocess

import pytest
from packaging.requirements import Requirement

from nbenv._machine.facts import Mismatch
from tests.rig import needs
from tests.rig.envs import REPO
from tests.rig.facts import MadeFacts

COLAB = MadeFacts().on("colab")
TPU = COLAB.with_tpus()
OLD_LIBTPU = Mismatch("jax", "0.7.2", "libtpu", "==0.0.23.*", "0.0.17", optional=True)
SICK = (
    TPU,
    TPU.with_torch("2.11.0+cpu"),
    TPU.with_torch("2.8.0+cpu").with_framework("torch_xla", "2.8.0"),
    TPU.with_framework("jax", "0.7.2"),
    TPU.with_framework("jax", "0.7.2", "tpu").with_software(mismatches=(OLD_LIBTPU,)),
    COLAB.with_gpus().with_framework("jax", "0.7.2"),
)


def requirements():
    fixes = [problem.fix for made in SICK for problem in made.problems()]
    commands = [command for fix in fixes for command in re.findall(r"`%pip install ([^`]*)`", fix)]
    assert len(commands) == len(SICK)
    extras = re.findall(r"^tpu-\w+ = \[(.*)\]$", (REPO / "pyproject.toml").read_text(), re.MULTILINE)
    words = [word.rstrip(",") for line in (*commands, *extras) for word in shlex.split(line)]
    return [Requirement(word) for word in words if not word.startswith("-")]


def test_nothing_asks_for_the_extra_that_cannot_be_installed():
    """torch_xla 2.9's `tpu` extra pins libtpu 0.0.21, which has no wheel for Python 3.13."""
    for each in requirements():
        assert not (each.name == "torch_xla" and each.extras and each.specifier.contains("2.9.0"))


@pytest.mark.full
@pytest.mark.parametrize("name", sorted({each.name for each in requirements()}))
def test_each_requirement_has_a_release_for_colabs_python(name):
    needs.linux()
    command = [needs.interpreter("colab"), "-m", "pip", "index", "versions", "-vv", name]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    listed = re.search(r"Available versions: (.*)", said)
    # A 404 is an answer: there is no such package.
    if not listed and (refusal := re.search(r"Could not fetch URL \S+ (?!404)(.{0,30})", said)):
        pytest.skip(f"the package index did not answer for {name}: {refusal[1]}")
    assert listed, f"{name} has no release for Colab's Python"
    wanted = [each for each in requirements() if each.name == name]
    assert [str(each) for each in wanted if not any(each.specifier.filter(listed[1].split(", ")))] == []
