"""What holds for every check: it fails alone, and it passes only if it had something to go on."""

import re
from dataclasses import replace

import pytest

from nbenv._base.system import Failure
from nbenv._doctor import diagnosis
from nbenv._doctor.diagnosis import CODES
from nbenv._doctor.finding import Check
from nbenv._machine.facts import Duplicate, Trial
from tests.rig.envs import REPO
from tests.rig.facts import MadeFacts

LAPTOP = MadeFacts()
WITH_GPU = LAPTOP.with_gpus().with_torch("2.11.0+cu128")


def raises(facts):
    raise KeyError("surprise")


def test_a_healthy_machine_has_no_problems():
    assert LAPTOP.problems() == WITH_GPU.problems() == ()


@pytest.mark.parametrize("check", [Check(raises, ("made-up",)), Check(lambda facts: (), ("made-up",), raises)])
def test_a_check_that_raises_takes_nothing_down(monkeypatch, check):
    monkeypatch.setattr(diagnosis, "CHECKS", (check, *diagnosis.CHECKS))
    monkeypatch.setattr(diagnosis, "CODES", diagnosis.CODES | {"made-up"})
    made = WITH_GPU.with_torch("2.11.0+cpu")
    assert made.severities() == {"probe-failed": "warning", "cpu-only-build": "warning"}
    assert "made-up failed (KeyError: 'surprise')" in made.problem("probe-failed").message
    assert "made-up" not in made.passed()
    assert "gpu-busy" in made.passed()


def test_setup_survives_a_check_that_raises(monkeypatch, here):
    import nbenv

    monkeypatch.setattr(diagnosis, "CHECKS", (Check(raises, ("made-up",)), *diagnosis.CHECKS))
    env = nbenv.setup("mnist", show="text")
    assert env.paths.model.is_dir()
    assert "probe-failed" in [problem.code for problem in env.problems]


@pytest.mark.parametrize(
    ("code", "can_tell", "cannot_tell"),
    [
        ("cpu-only-build", WITH_GPU, WITH_GPU.with_mask("")),
        ("driver-too-old", WITH_GPU, WITH_GPU.asking(accelerator="cpu")),
        ("gpu-busy", WITH_GPU, WITH_GPU.with_fields(started=frozenset({"torch"}))),
        ("gpu-driver-broken", WITH_GPU, LAPTOP),
        ("tpu-busy", LAPTOP.with_tpus(), LAPTOP.with_tpus().with_fields(launched=True)),
        ("shm-small", LAPTOP, LAPTOP.with_hardware(memory=replace(LAPTOP.facts.hardware.memory, shm=None))),
        ("framework-broken", WITH_GPU.with_trial("torch", backend="cuda"), WITH_GPU),
        ("framework-broken", WITH_GPU.with_trial("torch", backend="cuda"), WITH_GPU.with_trial("torch", skipped="no")),
        ("version-mismatch", LAPTOP, LAPTOP.with_software(duplicates=(Duplicate("torch", "/site", ("a", "b")),))),
        ("set-too-late", WITH_GPU.with_fields(running=(Trial("torch", "cuda", gpus=(None,)),)), WITH_GPU),
        ("locale-changed", LAPTOP.with_fields(locale="ok"), LAPTOP),
        ("wrong-kernel", WITH_GPU, LAPTOP),
        ("accelerate-config", WITH_GPU, LAPTOP),
        ("pip-mismatch", LAPTOP, LAPTOP.with_fields(failures=(Failure("the pip command", "it did not answer"),))),
    ],
)
def test_a_check_with_nothing_to_go_on_has_not_passed(code, can_tell, cannot_tell):
    assert code in can_tell.passed()
    assert code not in cannot_tell.passed()
    assert code not in cannot_tell.severities()


def test_the_checks_declare_every_code_that_they_give():
    checks = "".join(path.read_text(encoding="utf-8") for path in REPO.glob("nbenv/_doctor/**/*.py"))
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', checks)) <= CODES
