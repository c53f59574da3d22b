"""The kernel, the locale and accelerate's configuration, on hand-built facts."""

import pytest

from nbenv._machine.facts import Activated
from nbenv._machine.report_records import AccelerateConfig
from tests.rig.facts import MadeFacts

LAPTOP = MadeFacts()
ONE, TWO = LAPTOP.with_gpus(), LAPTOP.with_gpus(2)
MULTI = {"distributed_type": "MULTI_GPU", "num_processes": 2}


def activating(made, *packages):
    other = Activated("/conda/envs/my ml", "/conda/envs/my ml/bin/python", frozenset(packages))
    return made.with_software(activated=other, foreign_pip=other.python)


def test_the_wrong_kernel_is_one_problem():
    [problem] = activating(LAPTOP.in_notebook(), "torch", "ipykernel").problems()
    assert problem.code == "wrong-kernel"
    assert "pip" not in problem.fix
    assert '`!"/conda/envs/my ml/bin/python" -m ipykernel install --user --name my-ml`' in problem.fix
    assert "pip install ipykernel" in activating(LAPTOP.in_notebook(), "jax").problems()[0].fix
    assert activating(LAPTOP, "torch").problems()[0].fix == 'Run your program with "/conda/envs/my ml/bin/python".'


def test_another_environment_is_no_fault_unless_the_framework_is_only_there():
    for made in (activating(LAPTOP, "ipykernel"), activating(LAPTOP.with_torch("2.11.0+cpu"), "torch")):
        assert made.severities() == {"pip-mismatch": "info"}


def test_a_variable_that_resets_the_locale_harms_only_colab():
    assert ONE.with_fields(locale="variable").problems() == ()
    assert "`!` lines" in ONE.on("colab").with_fields(locale="variable").problem("locale-changed").message
    assert "`open()`" in ONE.with_fields(locale="thread").problem("locale-changed").message


def configured(made, config, executable="/env/bin/accelerate"):
    return made.with_software(accelerate=AccelerateConfig(executable=executable, config_file="/a.yaml", config=config))


@pytest.mark.parametrize(
    ("made", "config", "fitting"),
    [
        (TWO, MULTI, None),
        (ONE, {**MULTI, "num_processes": 4}, "`num_processes: 1` and `distributed_type: 'NO'`"),
        (TWO, {"distributed_type": "FSDP", "num_processes": 8}, "`num_processes: 2`"),
        (TWO.with_mask("1"), MULTI, "`num_processes: 1` and `distributed_type: 'NO'`"),
        (TWO.with_mask("1"), {**MULTI, "gpu_ids": "0,1"}, None),
        (TWO, {**MULTI, "num_processes": 4, "num_machines": 2}, None),
        (TWO, {**MULTI, "num_processes": 8, "num_machines": 2}, "`num_processes: 4`"),
        (ONE, {"distributed_type": "MULTI_CPU", "num_processes": 4}, None),
        (ONE, {**MULTI, "use_cpu": True}, None),
        (ONE, {**MULTI, "compute_environment": "AMAZON_SAGEMAKER"}, None),
        (LAPTOP, MULTI, None),
        (TWO, {**MULTI, "gpu_ids": "[0,1]"}, "`gpu_ids: '0,1'`"),
        (TWO, {**MULTI, "gpu_ids": [0, 1]}, "`gpu_ids: '0,1'`"),
        (TWO, {"gpu_ids": 1}, "`gpu_ids: '1'`"),
        (TWO, {"gpu_ids": "[all]"}, "`gpu_ids: all`"),
        (TWO, {**MULTI, "gpu_ids": "2,3"}, "`gpu_ids: all`"),
        (TWO, {**MULTI, "gpu_ids": "1, 0"}, None),
        (TWO, {**MULTI, "gpu_ids": "GPU-00000000,GPU-00000001"}, None),
        (TWO, {**MULTI, "gpu_ids": "1"}, "`num_processes: 1` and `distributed_type: 'NO'`"),
        (TWO, {"distributed_type": "XLA", "num_processes": 8}, "`num_processes: 2` and `distributed_type: MULTI_GPU`"),
        (ONE, {"mixed_precision": "fp8"}, "`mixed_precision: fp16`"),
        (LAPTOP.with_gpus(compute_capability="8.0"), {"mixed_precision": "bf16"}, None),
        (ONE, {"num_processes": "many", "distributed_type": ["MULTI_GPU"], "mixed_precision": {}}, None),
    ],
)
def test_accelerates_configuration(made, config, fitting):
    told = [(problem.code, problem.severity, problem.fix) for problem in configured(made, config).problems()]
    assert told == ([("accelerate-config", "warning", f"Set {fitting} in /a.yaml.")] if fitting else [])


def test_a_configuration_that_is_only_slow_or_unused_is_an_info():
    assert configured(ONE, {"mixed_precision": "bf16"}).severities() == {"accelerate-config": "info"}
    assert configured(ONE, MULTI, executable=None).severities() == {"accelerate-config": "info"}
