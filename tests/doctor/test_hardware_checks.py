"""Chips, drivers, masks and builds, on hand-built facts: a machine that fires each check, and near misses."""

import pytest

from nbenv._base.words import GIB
from nbenv._doctor.device_requests import why_refused
from nbenv._machine.facts import Trial
from tests.rig.facts import APPLE, PYTHON, RADEON, MadeFacts

LAPTOP = MadeFacts()
CPU_TORCH, CUDA_12, CUDA_13 = "2.11.0+cpu", "2.11.0+cu128", "2.11.0+cu130"
P100, V100, BLACKWELL = ({"compute_capability": number} for number in ("6.0", "7.0", "12.0"))
FULL = {"memory_used": 14 * GIB}


def with_gpus(*gpus):
    made = LAPTOP
    for fields in gpus:
        made = made.with_gpus(**fields)
    return made


def with_cuda_jax(made):
    return made.with_framework("jax", "0.7.2", "cuda", cuda=(12,))


def test_no_accelerator():
    kaggle = LAPTOP.on("kaggle")
    assert kaggle.severities() == {"no-accelerator": "info"}
    assert LAPTOP.problems() == kaggle.asking(accelerator="cpu").problems() == kaggle.with_gpus().problems() == ()


@pytest.mark.parametrize(
    ("torch", "gpus", "expected", "fix"),
    [
        (CPU_TORCH, [{}], {"cpu-only-build": "warning"}, "whl/cu126"),
        (CPU_TORCH, [{"cuda": "13.0"}], {"cpu-only-build": "warning"}, "whl/cu130"),
        ("2.9.0+rocm6.4", [{}], {"cpu-only-build": "warning"}, "whl/cu126"),
        (CUDA_12, [{}], {}, None),
        (CUDA_13, [{}], {"driver-too-old": "error"}, "whl/cu126"),
        (CUDA_13, [P100], {"driver-too-old": "error"}, "whl/cu126"),
        (CUDA_12, [{"cuda": "13.0", **P100}], {"gpu-unsupported": "error"}, "whl/cu126"),
        (CUDA_12, [V100], {"gpu-unsupported": "error"}, "whl/cu126"),
        ("2.10.0+cu128", [V100], {}, None),
        ("2.8.0+cu128", [V100], {}, None),
        ("2.8.0+cu128", [P100], {"gpu-unsupported": "error"}, "torch==2.8.0 --index-url"),
        ("2.7.1+cu128", [V100], {"gpu-unsupported": "error"}, "whl/cu126"),
        ("2.7.1+cu128", [{}], {}, None),
        (CUDA_12, [{}, P100], {"gpu-unsupported": "warning"}, "whl/cu126"),
        (CUDA_12, [BLACKWELL, P100], {"gpu-unsupported": "warning"}, "=GPU-00000000"),
        ("2.11.0+cu126", [{"cuda": "12.8", **BLACKWELL}], {"gpu-unsupported": "error"}, "whl/cu128"),
        ("2.5.1+cu124", [{"cuda": "12.8", **BLACKWELL}], {"gpu-unsupported": "error"}, "install torch --index-url"),
        ("2.11.0+cu126", [P100], {}, None),
        ("2.40.0+cu128", [P100], {"probe-failed": "info"}, "nbenv doctor"),
        (CUDA_12, [FULL], {"gpu-busy": "warning"}, "nvidia-smi"),
        (CUDA_12, [FULL, {}], {"gpu-busy": "warning"}, "CUDA_VISIBLE_DEVICES=GPU-00000001"),
        (CUDA_12, [{"memory_used": 5 * GIB}], {}, None),
    ],
)
def test_torch_against_the_gpu(torch, gpus, expected, fix):
    made = with_gpus(*gpus).with_torch(torch)
    assert made.severities() == expected
    assert all(fix in problem.fix and "reinstall" not in problem.fix for problem in made.problems())
    assert made.asking(accelerator="cpu").problems() == made.asking(accelerator="xla").problems() == ()
    assert made.asking(accelerator="cuda").problems() == made.problems()


def test_windows_is_not_held_to_linuxs_list_of_gpus():
    assert with_gpus(V100).with_torch("2.7.1+cu128").with_host(os="Windows 11").problems() == ()


@pytest.mark.parametrize(
    ("torch", "architecture", "override", "fix"),
    [
        ("2.9.0+rocm6.4", "gfx1100", None, None),
        ("2.9.0+rocm6.4", "gfx1031", None, "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        ("2.14.1+rocm7.2", "gfx1034", None, "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        ("2.9.0+rocm6.4", "gfx1031", "gfx1030", None),
        ("2.9.0+rocm6.4", "gfx1100", "gfx1031", "Unset HSA_OVERRIDE_GFX_VERSION"),
        ("2.9.0+rocm6.4", "gfx1010", None, '"torch[device-gfx1010]" --index-url https://stable.repo.amd.com'),
        ("2.9.0+rocm6.4", "gfx1035", None, "torch[device-gfx1035]"),
        ("2.14.0+rocm10.0.0", "gfx1010", None, None),
        ("2.9.0+rocm6.4", "gfx1013", None, "No published build"),
        ("2.5.1+rocm6.2", "gfx1101", None, "torch --index-url https://download.pytorch.org/whl/rocm7.2"),
        ("2.6.0+rocm6.2.4", "gfx1101", None, None),
        ("2.6.0+rocm6.2.4", "gfx1102", None, "whl/rocm7.2"),
        ("2.6.0+rocm6.2.4", "gfx1201", None, "whl/rocm7.2"),
        ("2.7.0+rocm6.3", "gfx1201", None, None),
        ("2.12.1+rocm7.2", "gfx1103", None, "torch --index-url https://download.pytorch.org/whl/rocm7.2"),
        ("2.14.1+rocm7.2", "gfx1103", None, None),
        ("2.8.0+rocm6.4", "gfx1151", None, "whl/rocm7.2"),
        ("2.9.0+rocm6.4", "gfx1300", None, None),
        ("2.9.0+rocm7.10.0a20251101", "gfx1031", None, None),
    ],
)
def test_torch_against_an_amd_gpu(torch, architecture, override, fix):
    made = LAPTOP.with_chips(RADEON, architecture=architecture).with_torch(torch)
    made = made.with_hardware(architecture_override=override)
    assert made.severities() == ({"gpu-unsupported": "warning"} if fix else {})
    assert all(fix in problem.fix for problem in made.problems())


@pytest.mark.parametrize(
    ("made", "torch", "fix", "note"),
    [
        (
            LAPTOP.with_chips(RADEON),
            "2.14.1",
            "torch==2.14.1 --index-url https://download.pytorch.org/whl/rocm7.2`",
            "",
        ),
        (
            LAPTOP.with_chips(RADEON),
            "2.16.0",
            "torch==2.16.0 --index-url https://download.pytorch.org/whl/rocm10.0`",
            "",
        ),
        (
            LAPTOP.with_chips(RADEON),
            "2.17.0",
            "rocm10.0`",
            " nbenv does not know where torch 2.17 is published, so that may give an older one.",
        ),
        (with_gpus(P100), "2.16.0", "cu126`", " That takes torch back to 2.14, the last release for CUDA 12.6."),
        (
            LAPTOP.with_chips(RADEON, architecture="gfx1036", unified_memory=True).with_chips(RADEON),
            "2.14.1",
            "rocm7.2`",
            "",
        ),
    ],
)
def test_a_fix_keeps_the_release_of_torch_or_says_that_it_does_not(made, torch, fix, note):
    problem = made.with_torch(f"{torch}+cpu").problem("cpu-only-build")
    assert problem.severity == "warning"
    assert problem.fix.endswith(f"{fix}.{note}")


def test_jax_for_an_amd_gpu_brings_rocm_where_it_can():
    made = LAPTOP.with_chips(RADEON).with_framework("jax", "0.10.2")
    assert '"jax[rocm]" --extra-index-url https://repo.amd.com/' in made.problem("cpu-only-build").fix
    assert "needs ROCm 7 on the machine" in made.with_host(python="3.11.9").problem("cpu-only-build").fix


def test_a_release_past_the_tables_is_said_to_be_unchecked_until_it_is_tried():
    old_gpu = with_gpus({"cuda": "13.0", **P100})
    assert old_gpu.with_framework("jax", "0.12.2", "cuda", cuda=(13,)).severities() == {"gpu-unsupported": "error"}
    made = old_gpu.with_framework("jax", "0.13.0", "cuda", cuda=(13,))
    assert made.severities() == {"probe-failed": "info"}
    assert "gpu-unsupported" not in made.passed()
    assert "newer than the builds that nbenv knows" in made.problems()[0].message
    assert made.with_trial("jax", backend="gpu").problems() == made.asking(accelerator="cpu").problems() == ()


@pytest.mark.parametrize(("container", "fix"), [(True, "Restart the container"), (False, "Restart the machine")])
def test_nvmls_unknown_error(container, fix):
    made = LAPTOP.with_hardware(driver_fault="unknown-error").with_host(container=container)
    assert made.severities() == {"gpu-driver-broken": "error"}
    assert made.problems()[0].fix.startswith(fix)
    assert "Delete this runtime" in made.on("colab").problem("gpu-driver-broken").fix
    assert made.asking(accelerator="cpu").problems() == ()


def test_a_framework_that_is_not_chosen_is_only_an_info():
    made = LAPTOP.with_gpus().with_torch(CUDA_12).with_framework("jax", "0.7.2")
    assert made.severities() == {"cpu-only-build": "info"}
    problem = made.asking(framework="jax").problem("cpu-only-build")
    assert problem.severity == "warning"
    assert f'{PYTHON} -m pip install --upgrade "jax[cuda12]"' in problem.fix
    assert "`%pip install --upgrade" in made.in_notebook().problem("cpu-only-build").fix
    assert with_cuda_jax(made).asking(framework="jax").problems() == ()


@pytest.mark.parametrize(("torch", "extra"), [(CUDA_12, "jax[cuda12]"), (CUDA_13, "jax[cuda13]")])
def test_jax_is_given_the_cuda_that_torch_has(torch, extra):
    made = LAPTOP.with_gpus(cuda="13.0").with_torch(torch).with_framework("jax", "0.7.2")
    assert extra in made.problem("cpu-only-build").fix


@pytest.mark.parametrize(
    ("count", "mask", "platforms", "expected"),
    [
        (1, "2", "", {"gpu-hidden": "warning"}),
        (2, "0,0", "", {"gpu-hidden": "warning"}),
        (1, "", "", {"gpu-hidden": "info"}),
        (1, "-1", "", {"gpu-hidden": "info"}),
        (4, "2", "", {}),
        (1, "0", "cpu", {"gpu-hidden": "info"}),
        (1, "0", "cuda,cpu", {}),
    ],
)
def test_gpu_hidden(count, mask, platforms, expected):
    made = with_cuda_jax(LAPTOP.with_gpus(count)).with_mask(mask).with_variables(JAX_PLATFORMS=platforms)
    assert made.severities() == expected


@pytest.mark.parametrize(
    ("gpus", "severity", "fix"), [([{}, FULL], "warning", "=GPU-00000000"), ([FULL, {}], "info", "=GPU-00000001")]
)
def test_a_busy_gpu_matters_if_the_mask_puts_it_first(gpus, severity, fix):
    [problem] = with_gpus(*gpus).with_mask("1,0").problems()
    assert (problem.code, problem.severity) == ("gpu-busy", severity)
    assert fix in problem.fix


@pytest.mark.parametrize(
    ("view", "mask", "platforms", "is_late"),
    [
        (Trial("torch", "cuda", gpus=(None, None)), "1", "", True),
        (Trial("torch", "cuda", gpus=(None, None)), "", "", True),
        (Trial("torch", "cuda", gpus=(None,)), "0,1", "", True),
        (Trial("torch", "cuda", gpus=("00000000",)), "1", "", True),
        (Trial("torch", "cuda", gpus=("00000001",)), "1", "", False),
        (Trial("torch", "cuda", gpus=(None,)), "1", "", False),
        (Trial("torch", "cpu", ("CPU",)), "1", "", False),
        (Trial("jax", "gpu", ("T4", "T4")), "1", "", True),
        (Trial("jax", "gpu", ("T4",)), "0,1", "", False),
        (Trial("jax", "gpu", ("T4", "T4")), "0,1", "cpu", True),
        (Trial("jax", "gpu", ("T4", "T4")), "0,1", "cuda", False),
    ],
)
def test_a_variable_that_was_set_too_late(view, mask, platforms, is_late):
    made = with_cuda_jax(LAPTOP.with_gpus(2)).with_mask(mask).with_variables(JAX_PLATFORMS=platforms)
    assert made.with_fields(running=(view,)).severities() == ({"set-too-late": "warning"} if is_late else {})


def with_tpu(names):
    made, tpu = LAPTOP.with_tpus(), ["tpu"] if "libtpu" in names else []
    if "torch" in names:
        made = made.with_torch("2.9.0+cpu")
    for name, version in (("torch_xla", "2.9.0"), ("jax", "0.7.2")):
        made = made.with_framework(name, version, *tpu) if name in names else made
    return made.with_packages(tensorflow="2.20.0") if "tensorflow" in names else made


@pytest.mark.parametrize(
    ("names", "variables", "expected"),
    [
        ("", {}, {"tpu-runtime-missing": "error"}),
        ("jax", {}, {"tpu-runtime-missing": "error"}),
        ("torch libtpu", {}, {"tpu-runtime-missing": "error"}),
        ("torch torch_xla", {}, {"tpu-runtime-missing": "error"}),
        ("torch jax libtpu", {}, {"tpu-runtime-missing": "info"}),
        ("jax libtpu", {"COLAB_TPU_ADDR": ""}, {}),
        ("jax libtpu", {"COLAB_TPU_ADDR": "retired:8470"}, {"tpu-legacy-setup": "warning"}),
        ("torch torch_xla libtpu tensorflow", {}, {"tpu-tensorflow-conflict": "warning"}),
        ("jax libtpu tensorflow", {}, {}),
    ],
)
def test_tpu_software(names, variables, expected):
    assert with_tpu(names.split()).with_variables(**variables).severities() == expected


@pytest.mark.parametrize(("framework", "fix"), [(None, '"libtpu==0.0.21.*"'), ("jax", '"jax[tpu]==0.7.2"')])
def test_two_frameworks_that_lack_libtpu_get_one_fix(framework, fix):
    first, second = with_tpu(["torch", "torch_xla", "jax"]).asking(framework=framework).problems()
    assert first.fix == second.fix
    assert fix in first.fix


@pytest.mark.parametrize(
    ("made", "accelerator", "words"),
    [
        (LAPTOP.with_gpus(), "cuda", None),
        (LAPTOP.with_chips(RADEON), "cuda", None),
        (LAPTOP.with_chips(APPLE), "mps", None),
        (LAPTOP.with_tpus(), "xla", None),
        (LAPTOP.with_chips(APPLE), "cuda", "only an Apple M3 Max. Use accelerator='gpu'"),
        (LAPTOP.with_gpus(), "mps", "only a Tesla T4. Use accelerator='gpu'"),
        (LAPTOP.on("colab"), "mps", "no Apple GPU. Use accelerator='auto'"),
        (LAPTOP.on("colab"), "cuda", "Change runtime type, and pick a GPU"),
        (LAPTOP.on("colab").with_gpus(), "xla", "Change runtime type, and pick a TPU"),
        (LAPTOP.with_gpus().with_mask("3"), "cuda", "CUDA_VISIBLE_DEVICES='3' hides"),
    ],
)
def test_a_backends_name_needs_its_hardware(made, accelerator, words):
    reason = why_refused(made.asking(accelerator=accelerator).facts)
    assert (
        reason is None if words is None else f"accelerator={accelerator!r} cannot be met" in reason and words in reason
    )
