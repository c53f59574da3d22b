import os

import pytest

import nbenv
from tests.machine.devices.claimed_devices import jax_claims, torch_claims

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("fresh")]


def setup(framework, **keywords):
    return nbenv.setup(framework=framework, show=False, **keywords)


@pytest.mark.parametrize(
    ("state", "devices", "dtype"),
    [
        ({"cuda": 2, "mps": True, "xpu": 1}, ["cuda:0", "cuda:1"], "bfloat16"),
        ({"cuda": 1, "capabilities": [(7, 5)]}, ["cuda:0"], "float16"),
        ({"cuda": 2, "capabilities": [(9, 0), (7, 5)]}, ["cuda:0", "cuda:1"], "float16"),
        ({"cuda": 1, "capabilities": [(6, 0)]}, ["cuda:0"], "float32"),
        ({"cuda": 1, "hip": "gfx942:sramecc+"}, ["cuda:0"], "bfloat16"),
        ({"cuda": 1, "hip": "gfx906", "capabilities": [(9, 0)]}, ["cuda:0"], "float32"),
        ({"mps": True}, ["mps"], "float32"),
        ({"mps_built": True}, ["cpu"], "float32"),
        ({"xpu": 2}, ["xpu:0", "xpu:1"], "bfloat16"),
        ({"hpu": 1}, ["hpu:0"], "bfloat16"),
    ],
)
def test_torch(state, devices, dtype):
    with torch_claims(**state) as chosen:
        env = setup("torch")
        assert (str(env.device), list(map(str, env.devices)), str(env.amp_dtype)) == (
            devices[0],
            devices,
            f"torch.{dtype}",
        )
        assert str(setup("torch", accelerator="cpu").device) == "cpu"
    assert chosen == []


@pytest.mark.parametrize("name", ["mlu", "musa", "npu", "sdaa"])
def test_a_vendors_plugin(machine, name):
    """Like the real ones, it takes over torch's spare backend when it is imported."""
    plugin = f"""
import types, torch
torch.utils.rename_privateuse1_backend({name!r})
torch.{name} = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, get_device_name=str)
"""
    machine.install(f"torch_{name}", "2.13.0", files={f"torch_{name}.py": plugin})
    assert machine.run(
        f"tell([nbenv.setup(accelerator='gpu').devices, nbenv.pick_devices(['cuda', {name!r}], 'gpu')])"
    ) == [
        [f"{name}:0", f"{name}:1"],
        [name],
    ]


@pytest.mark.parametrize(
    ("variables", "count", "index"),
    [
        ({"WORLD_SIZE": "8", "RANK": "6", "LOCAL_RANK": "2"}, 4, 2),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "3"}, 4, 3),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "3"}, 1, 0),
    ],
)
def test_each_rank_gets_its_own_device_even_if_launched_after_setup(variables, count, index):
    with torch_claims(cuda=count) as chosen, jax_claims("gpu", "NVIDIA L4", count):
        for_torch, for_jax = setup("torch"), setup("jax")
        os.environ.update(variables)
        assert (for_torch.device.index, len(for_torch.devices), chosen, for_jax.device.id) == (index, 1, [index], index)


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "dtype"),
    [
        ("tpu", "TPU v5 lite", None, "bfloat16"),
        ("gpu", "NVIDIA L4", "8.9", "bfloat16"),
        ("gpu", "Tesla T4", "7.5", "float16"),
        ("gpu", "AMD Instinct MI300X", "gfx942", "bfloat16"),
        ("METAL", "Metal", None, "float32"),
    ],
)
def test_jax(platform, kind, capability, dtype):
    with jax_claims(platform, kind, 2, capability) as claimed:
        env = setup("jax")
        assert (env.devices, env.amp_dtype.dtype.name) == (claimed, dtype)


def test_a_batch_script_without_srun_has_every_device():
    os.environ.update(SLURM_NTASKS="8", SLURM_PROCID="0", SLURM_LOCALID="0")
    with torch_claims(cuda=4):
        assert len(setup("torch").devices) == 4


def test_mlx_makes_a_gpu_its_default(monkeypatch):
    import mlx.core as mx

    defaults = []
    monkeypatch.setattr(mx, "is_available", lambda device: True)
    monkeypatch.setattr(mx, "device_count", lambda kind: 1)
    monkeypatch.setattr(mx, "device_info", lambda device: {"device_name": "Apple M3"})
    monkeypatch.setattr(mx, "set_default_device", defaults.append)
    env = setup("mlx")
    assert defaults == [mx.Device(mx.gpu)] == env.devices


@pytest.mark.parametrize(
    ("wanted", "state", "device"),
    [
        ("cuda", {"cuda": 1, "mps": True}, "cuda:0"),
        ("cuda", {"cuda": 1, "hip": "gfx942"}, "cuda:0"),
        ("mps", {"cuda": 1, "mps": True}, "mps"),
        ("cuda", {"mps": True, "xpu": 1}, None),
        ("mps", {"cuda": 1}, None),
        ("xla", {"cuda": 1}, None),
    ],
)
def test_a_backends_name_insists_on_that_backend(monkeypatch, wanted, state, device):
    monkeypatch.setattr("nbenv._doctor.device_requests._missing_hardware", lambda facts: None)
    with torch_claims(**state):
        env = setup("torch", accelerator=wanted)
        if device:
            assert str(env.device) == device
        else:
            with pytest.raises(nbenv.NbenvError, match=f"accelerator='{wanted}' cannot be met by torch"):
                str(env.device)


@pytest.mark.parametrize(("platform", "wanted"), [("gpu", "cuda"), ("METAL", "mps"), ("tpu", "xla")])
def test_jax_meets_only_its_own_backends_name(monkeypatch, platform, wanted):
    monkeypatch.setattr("nbenv._doctor.device_requests.why_refused", lambda facts: None)
    with jax_claims(platform, "chip") as claimed:
        assert setup("jax", accelerator=wanted).devices == claimed
        for other in {"cuda", "mps", "xla"} - {wanted}:
            with pytest.raises(nbenv.NbenvError, match="cannot be met by JAX"):
                str(setup("jax", accelerator=other).device)


def test_the_choice_between_two_imported_frameworks_is_told_once(capsys):
    with torch_claims(), jax_claims("cpu", "cpu"):
        assert setup("jax").device.platform == "cpu"
        assert capsys.readouterr().err == ""
        assert [str(setup(None).device) for _ in range(2)] == ["cpu", "cpu"]
    told = capsys.readouterr().err
    assert told.count("env.device chose torch") == 1
    assert "framework='jax'" in told
