"""Real torch, JAX, MLX and torch_xla, on the CPU."""

import pytest

from tests.rig import needs, parts

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def on_the_cpu():
    needs.no_accelerator()


def test_torch(machine):
    needs.module("torch")
    assert machine.run("""
        import pickle
        env = nbenv.setup("mnist")
        before = "torch" in sys.modules
        device = env.device
        import torch
        with torch.autocast(device.type, dtype=env.amp_dtype, enabled=env.amp_dtype != torch.float32):
            total = torch.ones(3, device=device).sum().item()
        copy = pickle.loads(pickle.dumps(env))
        tell([before, repr(device), env.devices == copy.devices == [device], env.amp_dtype, total, "jax" in sys.modules])
    """) == [False, "device(type='cpu')", True, "torch.float32", 3.0, False]


def test_jax_is_chosen_once_imported(machine):
    needs.module("jax")
    assert machine.with_variables(JAX_NUM_CPU_DEVICES="8").run("""
        env = nbenv.setup()
        import jax, jax.numpy as jnp
        array = jax.device_put(jnp.ones(3, env.amp_dtype), env.devices[5])
        tell([len(env.devices), env.device == jax.devices()[0], array.device.id, float(array.sum()), array.dtype.name])
    """) == [8, True, 5, 3.0, "float32"]


def test_mlx(machine):
    needs.module("mlx")
    assert machine.run("""
        env = nbenv.setup(framework="MLX", accelerator="cpu")
        mx = sys.modules["mlx.core"]
        total = mx.sum(mx.ones(3, env.amp_dtype), stream=env.device).item()
        tell([env.device == mx.default_device() == mx.Device(mx.cpu), len(env.devices), total])
    """) == [True, 1, 3.0]


def test_cpu_overrides_presets_and_an_imported_jax_and_is_undone(machine):
    needs.module("jax")
    assert machine.with_variables(JAX_PLATFORMS="cuda", PJRT_DEVICE="CUDA").run("""
        import jax
        def state(): return [os.environ["JAX_PLATFORMS"], os.environ["PJRT_DEVICE"], jax.config.jax_platforms]
        nbenv.setup(accelerator="cpu"); kept_off = state()
        nbenv.setup(); restored = state()
        tell([kept_off, restored, nbenv.setup(accelerator="cpu").device.platform])
    """) == [["cpu", "CPU", "cpu"], ["cuda", "CUDA", "cuda"], "cpu"]
    assert "JAX_PLATFORMS=cpu (was cuda)" in machine.last.stdout


def test_a_jax_imported_under_cpu_is_let_go_until_it_has_started(machine):
    needs.module("jax")
    platforms, error, variable = machine.with_gpus().run("""
        nbenv.setup(accelerator="cpu")
        import jax
        nbenv.setup()
        platforms = jax.config.jax_platforms
        nbenv.setup(accelerator="cpu").device
        tell([platforms, error_of(lambda: nbenv.setup(accelerator="gpu")), os.environ["JAX_PLATFORMS"]])
    """)
    assert (platforms, variable) == (None, "cpu")
    assert error.startswith("NbenvError")
    assert "already started on the CPU" in error
    assert "Start Python again" in error


def test_the_cpu_beside_a_gpu_says_why(machine):
    needs.module("torch")
    device, error = machine.with_gpus().run("""
        tell([nbenv.setup(show=False).device, error_of(lambda: nbenv.setup(accelerator="gpu", show=False).device)])
    """)
    assert device == "cpu"
    assert error.startswith("NbenvError")
    for message in (machine.last.stderr, error):
        assert "is built for" in message
        assert "Tesla T4" in message
        assert "pip install" in message


def test_the_panels_refresh_shows_what_the_framework_sees(machine):
    needs.module("jax")
    kernel = machine.with_variables(JAX_NUM_CPU_DEVICES="8").kernel()
    [panel] = kernel.run("import nbenv, jax; env = nbenv.setup()").widgets
    kernel.click("Refresh")
    assert "runs on" not in kernel.widget_html(panel)
    kernel.run("jax.devices()")
    kernel.click("Refresh")
    assert "runs on cpu · 8 × cpu" in kernel.widget_html(panel)


def test_torchrun(machine):
    needs.module("torch")
    script = machine.script("""
        import torch, torch.distributed as dist
        env = nbenv.setup("mnist")
        dist.init_process_group("gloo")
        total = torch.ones(1, device=env.device)
        dist.all_reduce(total)
        (env.paths.model / os.environ["RANK"]).write_text(f"{total.item()} {env.paths}")
        dist.destroy_process_group()
    """)
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29511")
    done = machine.with_files().with_variables(GLOO_SOCKET_IFNAME="lo").process(*launcher, script)
    assert done.returncode == 0, done.stderr
    first, second = ((machine.cwd / "mnist/model" / rank).read_text() for rank in "01")
    assert first == second
    assert first.startswith("2.0 ")
    assert done.stdout.count("nbenv: mnist") == 1


@pytest.fixture
def xla(machine):
    """Real torch_xla over made-up chips. The sandbox has no network, and libtpu is never installed."""
    return machine.with_xla().with_files(parts.tpus(4)).with_variables(CPU_NUM_DEVICES="4")


def test_torch_xla(xla):
    *results, error = xla.run("""
        env = nbenv.setup(framework="torch")
        untouched = not sys.modules.keys() & {"torch", "torch_xla"}
        import torch
        total = torch.ones(3, device=env.device).sum()
        from torch_xla._internal.tpu import num_available_chips
        tell([
            untouched, total.device, total.item(), len(env.devices), env.amp_dtype,
            num_available_chips() == len(env.report.accelerators) == 4, nbenv.pick_devices(["tpu", "cpu"], "xla:2"),
            nbenv.setup(accelerator="xla").device, nbenv.setup(accelerator="cpu").device, error_of(lambda: nbenv.setup(accelerator="tpu")),
        ])
    """)
    assert results == [True, "xla:0", 3.0, 4, "torch.float32", True, ["xla:2"], "xla:0", "cpu"]
    assert "already started on the CPU" in error


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_torch_xla_launch_works_after_setup(xla, start_method):
    done = xla.process(
        xla.script(f"""
        env = nbenv.setup("mnist")
        import torch, torch_xla

        def train(index):
            (env.paths.model / str(index)).write_text(str(torch.ones(1, device=env.device).add(1).device))

        if __name__ == "__main__":
            torch_xla.launch(train, start_method={start_method!r})
    """)
    )
    assert done.returncode == 0, done.stderr
    assert {path.name: path.read_text() for path in (xla.cwd / "mnist/model").iterdir()} == {
        str(n): f"xla:{n}" for n in range(4)
    }
    assert done.stdout.count("nbenv: mnist") == 1


def test_jax_counts_the_same_chips_and_can_still_go_distributed(machine):
    needs.module("jax")
    assert machine.with_files(parts.tpus(8)).with_variables(JAX_PLATFORMS="cpu").run("""
        env = nbenv.setup(framework="jax")
        import jax
        from jax._src.hardware_utils import num_available_tpu_chips_and_device_id as count
        nbenv.setup(framework="jax")
        jax.distributed.initialize("127.0.0.1:29512", 1, 0, cluster_detection_method="deactivate")
        tell([count()[0], len(env.report.accelerators), env.device.platform])
    """) == [8, 8, "cpu"]
