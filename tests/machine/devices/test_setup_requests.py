"""What setup() refuses and what it changes, with frameworks that are only metadata."""

import os

import pytest

from tests.rig import parts
from tests.rig.envs import REPO

KAGGLE_TPU = {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0", "TPU_WORKER_ID": "0"}
CHANGES = """
    def changes(**keywords):
        nbenv.setup(**keywords)
        names = (before.keys() | os.environ.keys())
        return {n: os.environ.get(n) for n in names if "NBENV" not in n and os.environ.get(n) != before.get(n)}
    before = dict(os.environ)
"""


@pytest.fixture
def tpu_vm(machine):
    machine.bare().with_files(parts.tpus(8)).install_torch("2.9.0+cpu").install("libtpu", "0.0.21", files={})
    return machine.install("jax", "0.7.2").install("torch_xla", "2.9.0")


def test_only_what_is_needed_and_unset_is_set_and_then_restored(tpu_vm):
    calls = "[changes(), changes(framework='jax'), changes(framework='pt'), changes(accelerator='cpu')]"
    assert tpu_vm.run(CHANGES + f"    tell({calls})") == [
        {"JAX_PLATFORMS": "tpu,cpu", "PJRT_DEVICE": "TPU"},
        {"JAX_PLATFORMS": "tpu,cpu"},
        {"PJRT_DEVICE": "TPU"},
        {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"},
    ]
    assert "JAX_PLATFORMS=tpu,cpu · PJRT_DEVICE=TPU" in tpu_vm.last.stdout
    assert tpu_vm.with_variables(JAX_PLATFORMS="tpu", PJRT_DEVICE="CPU").run(CHANGES + "    tell(changes())") == {}


def test_a_value_that_the_user_set_since_is_theirs(tpu_vm):
    assert (
        tpu_vm.run(
            "nbenv.setup(); os.environ['PJRT_DEVICE'] = 'CPU'; nbenv.setup(framework='jax'); "
            "tell(os.environ['PJRT_DEVICE'])"
        )
        == "CPU"
    )


def test_kaggles_presets_are_dropped_but_not_a_launchers_own(tpu_vm):
    tpu_vm.with_variables(**KAGGLE_TPU, KAGGLE_KERNEL_RUN_TYPE="Interactive")
    for_torch, for_jax = tpu_vm.run(CHANGES + "    tell([changes(framework='torch'), changes(framework='jax')])")
    assert for_torch == {"PJRT_DEVICE": "TPU", "TPU_PROCESS_ADDRESSES": None, "CLOUD_TPU_TASK_ID": None}
    assert for_jax == {"JAX_PLATFORMS": "tpu,cpu"}
    assert "TPU_PROCESS_ADDRESSES removed (was local)" in tpu_vm.last.stdout
    tpu_vm.with_variables(
        PJRT_DEVICE="TPU", PJRT_LOCAL_PROCESS_RANK="3", CLOUD_TPU_TASK_ID="3", TPU_PROCESS_ADDRESSES="a,b"
    )
    assert tpu_vm.run(CHANGES + "    tell(changes(framework='torch'))") == {}


def test_with_no_framework_named_kaggles_presets_stay_until_torch_xla_is_imported(tpu_vm):
    tpu_vm.with_variables(**KAGGLE_TPU, KAGGLE_KERNEL_RUN_TYPE="Interactive")
    tpu_vm.install("torch_xla", "2.9.0", files={"torch_xla/__init__.py": "from . import core", "torch_xla/core.py": ""})
    assert tpu_vm.run("""
        import importlib.util
        seen = []
        def note(): seen.append(os.environ.get("TPU_PROCESS_ADDRESSES"))
        nbenv.setup(); importlib.util.find_spec("torch_xla"); import jax; note()
        import torch_xla; note()
        nbenv.setup(); note()
        nbenv.setup(framework="jax"); note()
        tell(seen)
    """) == ["local", None, None, "local"]


def test_an_ambiguous_choice_on_a_tpu_is_an_error(tpu_vm):
    neither, imported, both = tpu_vm.run("""
        env = nbenv.setup()
        neither, imported = error_of(lambda: env.device), list(sys.modules.keys() & {"torch", "jax"})
        import jax, torch
        tell([neither, imported, error_of(lambda: env.device)])
    """)
    assert neither == both
    assert "framework='torch' or framework='jax'" in both
    assert imported == []


@pytest.mark.parametrize(
    ("prepare", "arguments", "words"),
    [
        (lambda m: m.as_kaggle(), "accelerator='TPU'", "Settings > Accelerator, and pick a TPU"),
        (lambda m: m.with_variables(SLURM_JOB_ID="1"), "accelerator='gpu'", "--gres=gpu:1"),
        (lambda m: m.with_gpus(), "accelerator='tpu'", "only a Tesla T4"),
        (
            lambda m: m.with_gpus().with_variables(CUDA_VISIBLE_DEVICES="3"),
            "accelerator='gpu'",
            "CUDA_VISIBLE_DEVICES='3' hides",
        ),
        (lambda m: m.with_gpus("err.nvmlInitWithFlags=18"), "accelerator='gpu'", "different versions"),
        (lambda m: m.with_gpus(), "framework='jax'", "JAX is not installed. Run `"),
        (
            lambda m: (m.cwd / "mlx").mkdir() or m.with_variables(PYTHONPATH=f"{m.cwd}{os.pathsep}{REPO}"),
            "framework='mlx'",
            "MLX is not installed",
        ),
    ],
)
def test_an_unmet_request_raises_from_setup_and_makes_nothing(machine, prepare, arguments, words):
    error = prepare(machine.bare()).run(f"tell(error_of(lambda: nbenv.setup('mnist', {arguments})))")
    assert error.startswith("NbenvError")
    assert words in error
    assert not (machine.cwd / "mnist").exists()


def test_a_missing_or_broken_framework_at_first_use(machine):
    ask = "tell(error_of(lambda: nbenv.setup().device))"
    assert "None of torch, JAX and MLX is installed" in machine.bare().run(ask)
    error = machine.install_torch("2.11.0", code="raise OSError('libcudart.so.12: no such file')").run(ask)
    assert error.startswith("NbenvError")
    assert "libcudart.so.12" in error
    assert "The cause is unknown" in error
    (machine.site / "torch/version.py").unlink()
    error = machine.run(ask)
    assert "torch/version.py, a file of torch, is missing" in error
    assert "--force-reinstall torch==2.11.0" in error
    error = machine.install("torch_npu", "2.9.0", requires=["torch==2.9.0"]).run(ask)
    assert "libcudart.so.12" in error
    assert "install torch==2.9.0" in error


@pytest.mark.parametrize(
    ("variables", "prints"),
    [
        ({"WORLD_SIZE": "4", "RANK": "2", "LOCAL_RANK": "0"}, False),
        (
            {
                "WORLD_SIZE": "4",
                "RANK": "0",
                "LOCAL_RANK": "0",
                "SLURM_NTASKS": "2",
                "SLURM_PROCID": "1",
                "SLURM_LOCALID": "1",
            },
            True,
        ),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}, False),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_JOB_NAME": "bash"}, False),
        ({"PJRT_LOCAL_PROCESS_COUNT": "4", "PJRT_LOCAL_PROCESS_RANK": "3"}, False),
        ({"RANK": "3"}, True),
    ],
)
def test_only_rank_zero_prints(machine, variables, prints):
    assert bool(machine.with_variables(**variables).cli("setup", "mnist").stdout) is prints
    assert (machine.cwd / "mnist/model").is_dir()
