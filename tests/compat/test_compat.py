import os
import pickle
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

import nbenv
from nbenv import compat
from nbenv.compat._mlenv import MLEnv
from tests.machine.devices.claimed_devices import jax_claims, torch_claims
from tests.rig import needs

full = pytest.mark.full
STATES = {
    "pt-cpu": lambda: torch_claims(),
    "pt-cuda": lambda: torch_claims(cuda=1),
    "pt-mps": lambda: torch_claims(mps=True),
    "pt-mps-only-built": lambda: torch_claims(mps_built=True),
    "jax-cpu": lambda: jax_claims("cpu", "cpu"),
    "jax-t4": lambda: jax_claims("gpu", "Tesla T4"),
    "jax-a100": lambda: jax_claims("gpu", "NVIDIA A100"),
    "jax-tpu": lambda: jax_claims("tpu", "TPU v5 lite", 8),
    "mlx-cpu": nullcontext,
}
NO_GPU = {"is_gpu": False, "gpu_type": None, "gpu_memory": None}
A100, TPU = {"is_gpu": True, "gpu_type": "NVIDIA A100"}, {"is_tpu": True, "tpu_type": "TPU, 8 nodes"}
# The original's faults, and the corrected values. Every other attribute must be equal.
CORRECTED = {
    ("pt-cuda", "fastest"): {"is_cpu": False},  # it sets is_cpu beside is_gpu
    ("pt-mps-only-built", "fastest"): {**NO_GPU, "is_cpu": True},  # it asks is_built
    ("pt-mps-only-built", "gpu"): NO_GPU,
    ("jax-a100", "fastest"): A100,  # its list of names has "Nvidia"
    ("jax-a100", "gpu"): A100,
    ("jax-tpu", "fastest"): TPU,  # it calls the retired setup_tpu
    ("jax-tpu", "tpu"): TPU,
    **{
        (f"jax-{name}", "cpu"): {"is_cpu": True} for name in ("t4", "a100", "tpu")
    },  # it judges by the first device's name
    ("mlx-cpu", "fastest"): {"is_cpu": True},  # it has no fallback when the GPU throws
}


def public(env):
    return {name: value for name, value in vars(env).items() if not name.startswith("_")}


@full
@pytest.mark.parametrize("accelerator", ["fastest", "cpu", "gpu", "tpu"])
@pytest.mark.parametrize("state", STATES)
def test_parity_with_ml_indie_tools(fresh, original, monkeypatch, state, accelerator):
    needs.linux()
    module, platform = original("ml_indie_tools/env_tools.py"), state.partition("-")[0]
    module.subprocess = None  # there is no nvidia-smi to ask
    if "mps" in state or platform == "mlx":  # it tries those only on a Mac
        module.sys = SimpleNamespace(platform="darwin", version=module.sys.version)
    monkeypatch.setattr("nbenv._machine.devices.started_frameworks.jax_is_started", lambda: False)
    with STATES[state](), mock.patch("mlx.core.set_default_device", wraps=refuse_gpu):
        theirs, ours = module.MLEnv(platform, accelerator), MLEnv(platform, accelerator)
    corrected = CORRECTED.get((state, accelerator), {})
    assert not corrected or any(getattr(theirs, name) != value for name, value in corrected.items())
    vars(theirs).update(corrected, os_type="Linux")
    assert public(ours) == public(theirs)
    assert ours.describe() == theirs.describe()
    assert all(type(value) is bool for name, value in public(ours).items() if name.startswith("is_"))


def refuse_gpu(device):
    if "gpu" in str(device):
        raise ValueError("Cannot set gpu device without gpu backend")


@full
@pytest.mark.parametrize("names", [(), ("mnist",), ("mnist", "small")])
def test_the_folders_off_colab_are_the_originals(fresh, original, names):
    ours = MLEnv()
    paths = ours.init_paths(*names)
    assert all(type(path) is str and os.path.isabs(path) and os.path.isdir(path) for path in paths)
    theirs = original("ml_indie_tools/env_tools.py").MLEnv()
    assert list(paths) == list(map(os.path.abspath, theirs.init_paths(*names)))
    assert public(ours).keys() == public(theirs).keys()
    assert ours.has_persistence is True
    assert ours.mount_gdrive() == (False, str(fresh))


def test_the_folders_on_colab_are_the_originals(colab):
    kernel = colab.with_packages("replaced").kernel()
    kernel.run(
        "import os\nfrom nbenv.compat._mlenv import MLEnv\nfrom ml_indie_tools.env_tools import MLEnv as "
        "Original\nenv = MLEnv()"
    )
    colab.answer("refused")
    assert kernel.value("[env.init_paths('mnist')[1], env.has_persistence, env.mount_gdrive()]") == [
        "/content",
        False,
        [False, "/content"],
    ]
    colab.answer("granted")
    assert kernel.value("env.mount_gdrive('/content/gdrive')") == [True, "/content/gdrive/My Drive"]
    kernel.run("from google.colab import drive; drive.take_away()")
    ours = kernel.value("list(map(os.path.realpath, env.init_paths('mnist', 'small')))")
    assert ours == kernel.value("list(map(os.path.realpath, Original().init_paths('mnist', 'small')))")
    assert ours[2:] == [f"{ours[1]}/model/small", f"{ours[1]}/data", "/content/logs"]
    assert kernel.value("[env.init_paths()[1], env.has_persistence]") == [
        "/content/drive/My Drive/Colab Notebooks/my-project",
        True,
    ]
    assert kernel.value("env.describe_osenv()").endswith(", Colab Jupyter Notebook")
    assert kernel.attempt("env.init_paths('../x')").error.startswith("ValueError")


def test_no_message_offers_an_argument_that_mlenv_lacks(colab):
    kernel = colab.kernel()
    colab.answer("refused")
    cells = [
        kernel.run(
            "import os\nfrom nbenv.compat._mlenv import MLEnv\nenv = MLEnv('jax', 'gpu')\nenv.init_paths('mnist')"
        ),
        kernel.run("del os.environ['TBE_EPHEM_CREDS_ADDR']; env.mount_gdrive()"),
    ]
    said = "".join(cell.stdout + cell.stderr for cell in cells)
    said += "".join(kernel.attempt(f"env.init_paths({name!r})").error for name in ("../x", "/x"))
    for words in ("JAX is not installed", "mounting Google Drive", "not granted", "Only a runtime hosted", "'/x'"):
        assert words in said
    assert not [word for word in ("drive=", "root=", "framework=", "setup()") if word in said]


def test_kaggle_is_not_colab(machine):
    kernel = machine.bare().as_kaggle().kernel()
    kernel.run("from nbenv.compat._mlenv import MLEnv; env = MLEnv()")
    assert kernel.value("[env.is_notebook, env.is_colab, env.is_pytorch, env.describe_mlenv()]") == [
        True,
        False,
        False,
        "(no-ml-platform) ",
    ]


@full
def test_gpu_memory_comes_from_the_driver_and_success_logs_no_error(machine):
    assert (
        machine.with_gpus("name=NVIDIA A100;mem_total_mib=40960").run("""
        from tests.machine.devices.claimed_devices import torch_claims
        with torch_claims(cuda=1):
            tell(nbenv.compat.MLEnv("pt", "gpu").gpu_memory)
    """)
        == "1024MiB / 40960MiB"
    )
    assert machine.last.stderr == ""


@full
def test_mlx_works_on_linux_and_conda_is_told_by_its_files(fresh, machine):
    assert MLEnv("mlx", "cpu").is_mlx is True
    machine.python = needs.interpreter("xla")
    assert machine.run("tell(nbenv.compat.MLEnv('jax').is_conda)") is True


@pytest.mark.parametrize(
    ("arguments", "words"), [(["tf"], "TensorFlow"), (["keras"], "'pt'"), (["pt", "npu"], "'fastest'")]
)
def test_bad_arguments_raise(arguments, words):
    with pytest.raises(ValueError, match=words):
        MLEnv(*arguments)


@pytest.mark.parametrize(
    ("enum", "values"),
    [
        (compat.DeviceType, ["cpu", "gpu", "tpu"]),
        (compat.AMPType, ["apex", "native"]),
        (compat.DistributedType, ["dp", "ddp", "ddp2", "ddp_spawn", "horovod"]),
    ],
)
def test_enums(enum, values):
    assert [member.value for member in enum] == values
    for member, value in zip(enum, values, strict=True):
        for other in (value, value.upper(), value.title(), "other", None, 3, *enum):
            assert (member == other) is (other == member) is (str(other).lower() == value)
            assert (member != other) is (other != member) is not (member == other)
        assert enum.from_str(value.upper()) is enum(value.upper()) is member is pickle.loads(pickle.dumps(member))
        assert {value: 1}[member] == 1
        assert f"{member}" == value
    assert enum.from_str("lower") is enum.from_str(None) is None
    assert nbenv.DeviceType is compat.DeviceType


@full
def test_the_epsilons_are_numpys():
    import numpy

    assert [getattr(compat, f"FLOAT{bits}_EPSILON") for bits in (16, 32, 64)] == [
        numpy.finfo(f"float{bits}").eps for bits in (16, 32, 64)
    ]
