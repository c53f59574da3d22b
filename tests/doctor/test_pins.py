"""From metadata on disk to the problem and its fix, without a process."""

import json
import os
import sys

import pytest

from nbenv._base.system import System
from nbenv._machine.software import requirements
from nbenv._machine.software.distributions import Installed
from tests.rig.facts import MadeFacts
from tests.rig.machine import COLAB_DATA

REAL = json.loads((COLAB_DATA / "requires-dist.json").read_text())
GPU, TPU = MadeFacts().with_gpus(), MadeFacts().with_tpus()
TORCH = "torch", "2.11.0"
CUDNN, OLD_CUDNN = "nvidia-cudnn-cu12", "nvidia-cudnn-cu12==9.1.0.70"
PLUGIN = "jax-cuda12-plugin", "0.7.2", *REAL["jax-cuda12-plugin==0.7.2"]


def judged(disk, *packages, on=GPU, tag="cu128", thorough=True):
    """Each package is its name, its version and its requirements."""
    for name, version, *requires in packages:
        disk.install(name, version, requires=requires)
    installed = Installed([(str(disk.site), os.listdir(disk.site))], System())
    made = on.with_packages(**{name: installed.version(name) for name in ("torchvision", "torchaudio", "numpy")})
    if version := installed.version("torch"):
        made = made.with_torch(f"{version}+{tag}")
    for name in ("torch_xla", "jax"):
        if version := installed.version(name):
            made = made.with_framework(name, version, "cuda", "tpu")
    return made.with_software(mismatches=requirements.mismatches(installed, thorough))


@pytest.fixture(autouse=True)
def nothing_imported(monkeypatch):
    monkeypatch.setattr(requirements, "sys", type("Sys", (), {"modules": {"sys": sys}}))


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize(
    ("packages", "fix"),
    [
        ([("torch_xla", "2.9.0")], '"torch==2.9.*"'),
        ([("torch_xla", "2.11.1", "jax==0.7.1; extra == 'pallas'"), ("jax", "0.7.2")], None),
        ([("torchvision", "0.24.0", "torch (==2.9.0)"), ("torchaudio", "2.9.0", "torch==2.9.0")], "torch==2.9.0"),
        ([("torchvision", "0.26.0+cpu", "torch==2.11.0+cpu")], None),
        ([("torchvision", "0.26.0", "torch==2.9.0; sys_platform == 'plan9'")], None),
        ([("jax", "0.7.2", "jaxlib<=0.7.2,>=0.7.2"), ("jaxlib", "0.7.1")], '"jaxlib<=0.7.2,>=0.7.2"'),
        ([("jax", "0.7.2", 'jaxlib==0.7.1; extra == "ci"'), ("jaxlib", "0.7.2")], None),
        (
            [
                ("jax", "0.7.2", 'jax-cuda12-plugin[with-cuda]==0.7.2; extra == "cuda12"'),
                ("jax-cuda12-plugin", "0.5.1"),
            ],
            "jax-cuda12-plugin==0.7.2",
        ),
        ([("jax", "0.7.2", "numpy>=2.0"), ("numpy", "1.26.4")], '"numpy>=2.0"'),
        ([("flask", "3.0", "click>=9"), ("click", "8.0")], None),
        (
            [("tool", "1.0", "torch==2.4.0; extra == 'old'", "torch @ https://example.invalid/t.whl", "?", "torch>>1")],
            None,
        ),
    ],
)
def test_which_pins_bind(disk, packages, fix, thorough):
    problems = judged(disk, TORCH, *packages, thorough=thorough).problems()
    assert [(problem.code, fix in problem.fix) for problem in problems] == ([("version-mismatch", True)] if fix else [])


def test_the_fix_for_torch_keeps_its_build_and_brings_its_companions(disk):
    made = judged(disk, TORCH, ("torch_xla", "2.9.0"), ("torchvision", "0.26.0", "torch==2.11.0"), tag="cu126")
    assert '"torch==2.9.*" torchvision --index-url https://download.pytorch.org/whl/cu126`' in made.problems()[0].fix


@pytest.mark.parametrize(
    ("torch", "numpy", "fires"), [("2.1.2", "2.1.3", True), ("2.1.2", "1.26.4", False), ("2.3.0", "2.1.3", False)]
)
def test_an_old_torch_beside_numpy_2(disk, torch, numpy, fires):
    made = judged(disk, ("torch", torch), ("numpy", numpy), tag="cu121")
    assert made.severities() == ({"version-mismatch": "error"} if fires else {})
    assert all('install "numpy<2"' in problem.fix and "A newer torch" in problem.fix for problem in made.problems())


def test_numpy_is_not_taken_from_a_package_that_needs_it(disk):
    made = judged(disk, ("torch", "2.1.2"), ("numpy", "2.1.3"), ("jax", "0.7.2", "numpy>=2.0"), tag="cu121")
    [problem] = made.problems()
    assert "jax 0.7.2 needs numpy>=2.0" in problem.message
    assert "install --upgrade torch numpy==2.1.3`" in problem.fix


@pytest.mark.skipif(sys.platform != "linux", reason="the plugin's requirements are for Linux")
def test_two_frameworks_that_pin_cudnn_are_both_named_and_the_fix_ends_it(disk):
    made = judged(disk, ("torch", "2.5.1", OLD_CUDNN), ("jax", "0.7.2"), PLUGIN, (CUDNN, "9.1.0.70"), tag="cu124")
    [problem] = made.asking(framework="jax").problems()
    assert problem.severity == "warning"
    assert f'install "{CUDNN}<10.0,>=9.8"' in problem.fix
    assert f"needs {CUDNN}<10.0,>=9.8" in problem.message
    assert f"torch 2.5.1 needs {OLD_CUDNN}" in problem.message
    (disk.site / "nvidia_cudnn_cu12-9.1.0.70.dist-info").rename(disk.home / "old")
    [after] = judged(disk, (CUDNN, "9.8.0.87"), tag="cu124").problems()
    assert after.severity == "info"
    assert "pip" not in after.fix


@pytest.mark.parametrize(
    ("pin", "found", "on", "severity"),
    [
        ("triton==3.6.0", "3.1.0", GPU, "warning"),
        ("triton==3.6.0", "3.1.0", MadeFacts(), "info"),
        (OLD_CUDNN, "8.9.2.26", GPU, "warning"),
        (OLD_CUDNN, "9.3.0.75", GPU, "info"),
    ],
)
def test_torchs_own_libraries(disk, pin, found, on, severity):
    [problem] = judged(disk, (*TORCH, pin), (pin.partition("=")[0], found), on=on).problems()
    assert problem.severity == severity
    assert f"install {pin}`" in problem.fix


def test_only_the_parts_of_the_toolkit_that_torch_asks_for_bind(disk):
    lines = [f"nvidia-{name}-cu12==12.8.4.*; extra == '{name}'" for name in ("cublas", "cccl")]
    libraries = [(f"nvidia-{name}-cu12", "12.1.0") for name in ("cublas", "cccl")]
    made = judged(disk, (*TORCH, "cuda-toolkit[cublas]==12.8.1"), ("cuda-toolkit", "12.8.1", *lines), *libraries)
    [problem] = made.problems()
    assert "torch 2.11.0 needs nvidia-cublas-cu12==12.8.4.*" in problem.message


@pytest.mark.parametrize(
    ("packages", "severity", "command"),
    [
        ([("vllm", "0.10.1", "torch==2.7.1")], "warning", "install torch==2.7.1 --index-url"),
        ([("vllm", "0.6.3", "torch==2.4.0")], "warning", "install torch==2.4.0`"),
        (
            [("vllm", "0.6.3", "torch==2.4.0"), ("xformers", "0.0.35", "torch>=2.10")],
            "warning",
            "install --upgrade vllm torch==2.11.0`",
        ),
        ([("fastai", "2.7", "torch<2.6,>=1.10")], "info", "install --upgrade fastai torch==2.11.0`"),
        ([("gensim", "4.3.3", "numpy<2.0"), ("numpy", "2.1.3")], "info", "install --upgrade gensim numpy==2.1.3`"),
    ],
)
def test_any_packages_pin(disk, packages, severity, command):
    [problem] = judged(disk, TORCH, *packages).problems()
    assert problem.severity == severity
    assert command in problem.fix
    assert f"{packages[0][0]} {packages[0][1]} needs {packages[0][2]}" in problem.message


def test_a_loose_pin_is_a_warning_for_a_compiled_or_imported_package(disk):
    disk.install("ops", "1.0", requires=["torch<2.6"], files={"ops/_C.so": ""})
    requirements.sys.modules["gensim"] = sys
    made = judged(disk, TORCH, ("gensim", "4.3.3", "numpy<2.0"), ("numpy", "2.1.3"))
    assert [problem.severity for problem in made.problems()] == ["warning", "warning"]


def test_the_first_cell_reads_the_latest_installs_and_the_doctor_all(disk):
    filler = [(f"filler{number}", "1.0") for number in range(20)]
    assert judged(disk, TORCH, *filler).problems() == ()
    disk.install("vllm", "0.6.3", requires=["torch==2.4.0"])
    for installed_at, in_first_cell in ((4e9, 1), (0, 0)):
        os.utime(disk.site / "vllm-0.6.3.dist-info", (installed_at, installed_at))
        assert (len(judged(disk, thorough=False).problems()), len(judged(disk).problems())) == (in_first_cell, 1)


def test_parts_of_jax_that_were_left_behind_get_one_command(disk):
    plugin = "jax-cuda12-plugin", "0.5.1", "jax-cuda12-pjrt==0.5.1"
    jax = "jax", "0.7.2", *REAL["jax==0.7.2"]
    problems = judged(disk, jax, ("jaxlib", "0.5.1"), plugin, ("jax-cuda12-pjrt", "0.7.2")).problems()
    [fix] = {problem.fix for problem in problems}
    assert len(problems) == 3
    assert '"jaxlib<=0.7.2,>=0.7.2" "jax-cuda12-plugin<=0.7.2,>=0.7.2"`' in fix


@pytest.mark.parametrize(
    ("add_on", "wanted"),
    [
        (("torchvision", "0.24.0", "torch==2.9.0"), "torch==2.11.0 torchvision"),
        (("vllm", "0.10.1", "torch==2.7.1"), "torch==2.7.1"),
    ],
)
def test_the_wrong_build_in_the_wrong_version_gets_one_plan(disk, add_on, wanted):
    first, second = judged(disk, TORCH, add_on, tag="cpu").problems()
    assert first.fix == second.fix
    assert f"install {wanted} --index-url https://download.pytorch.org/whl/cu126" in first.fix


def kaggles_tpu(disk):
    """As its Dockerfile leaves it: JAX's libtpu would break torch_xla."""
    frameworks = [
        (name, version, *REAL[f"{name}=={version}"]) for name, version in (("jax", "0.7.2"), ("torch-xla", "2.8.0"))
    ]
    return judged(disk, ("torch", "2.8.0"), *frameworks, ("libtpu", "0.0.17"), on=TPU.on("kaggle"), tag="cpu")


def test_kaggles_tpu_image_raises_no_alarm_until_jax_really_fails(disk):
    made = kaggles_tpu(disk)
    assert made.problems() == ()
    error = "XlaRuntimeError: Unexpected PJRT_ExecuteOptions size. This plugin is built with PJRT API version 0.70"
    [problem] = made.with_trial("jax", error=error).problems()
    assert "libtpu 0.0.17 is installed, but JAX is built for libtpu==0.0.23.*" in problem.message
    assert "torch_xla 2.8.0 shares that libtpu" in problem.fix
    assert "pins libtpu==0.0.17" in problem.fix


@pytest.mark.parametrize(("libtpu", "expected"), [("0.0.17", {"version-mismatch": "info"}), ("0.0.23.1", {})])
def test_libtpu_beside_jax_alone(disk, libtpu, expected):
    assert judged(disk, ("jax", "0.7.2", *REAL["jax==0.7.2"]), ("libtpu", libtpu), on=TPU).severities() == expected


def test_a_failure_that_names_the_library_joins_the_pins_problem(disk):
    made = judged(disk, (*TORCH, OLD_CUDNN), (CUDNN, "8.9.2.26"))
    [problem] = made.with_trial("torch", error="ImportError: libcudnn.so.9: cannot open shared object file").problems()
    assert (problem.code, problem.severity) == ("version-mismatch", "error")
    assert "libcudnn.so.9" in problem.message
    assert "The cause is unknown" in made.with_trial("torch", error="KeyError: 3").problem("framework-broken").fix
