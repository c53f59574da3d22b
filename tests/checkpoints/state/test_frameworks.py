"""Runs the scripts in scripts/. In each, real runs are killed twice, and end as unbroken ones do."""

import re
from pathlib import Path

import pytest

from tests.rig import needs

pytestmark = pytest.mark.full


def run(machine, name):
    """Runs a script, and checks that it got through each of its runs and checks."""
    done = machine.process("-m", f"tests.checkpoints.state.scripts.{name}")
    assert done.returncode == 0, done.stderr
    source = (Path(__file__).with_name("scripts") / f"{name}.py").read_text()
    expected = set(re.findall(r"^def ((?:run|check)_\w+)", source, re.MULTILINE))
    assert expected
    assert expected == set(re.findall(r"passed (\w+)", done.stdout))


def with_jax(machine):
    """The processes share what they compile."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(machine.tmp / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return machine.with_variables(JAX_PLATFORMS="cpu", JAX_DISABLE_MOST_OPTIMIZATIONS="1", **cache)


@pytest.fixture(autouse=True)
def forks():
    needs.linux()
    needs.no_accelerator()


def test_torch_and_lora(machine):
    needs.module("peft")
    run(machine, "with_torch")


def test_jax_optax_flax_and_equinox(machine):
    for module in ("flax", "equinox"):
        needs.module(module)
    run(with_jax(machine).with_variables(JAX_NUM_CPU_DEVICES="4"), "with_jax")


def test_mlx(machine):
    needs.module("mlx")
    run(machine, "with_mlx")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras(machine, backend):
    for module in ("keras", backend):
        needs.module(module)
    run(with_jax(machine).with_variables(KERAS_BACKEND=backend), "with_keras")


def test_torch_xla(machine):
    run(machine.with_files().with_xla(), "with_xla")


def test_fsdp_and_ddp(machine):
    needs.module("torch")
    run(machine.with_files({"/small": None}).with_variables(GLOO_SOCKET_IFNAME="lo"), "with_ranks")


def test_jax_arrays_that_span_hosts_are_refused(machine):
    needs.module("jax")
    error = (
        machine.with_files()
        .with_variables(JAX_PLATFORMS="cpu")
        .run("""
        import jax, numpy
        child = os.fork()
        jax.distributed.initialize("127.0.0.1:29400", 2, int(not child), cluster_detection_method="deactivate")
        sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
        array = jax.make_array_from_callback((2,), sharding, lambda index: numpy.ones(1))
        tell(error_of(lambda: nbenv.setup(show=False).checkpoints({"run": [array]})))
    """)
    )
    assert error.startswith("TypeError: state['run'][0] is spread over several hosts")
    assert "Orbax" in error


@pytest.mark.full
def test_a_keras_seed_generator_that_shuffles_each_epoch_is_wound_back(machine):
    needs.module("keras")
    unbroken, resumed = machine.with_variables(KERAS_BACKEND="jax").run("""
        import contextlib, keras
        def train(folder, stop_at=None):
            seeds, seen = keras.random.SeedGenerator(0), []
            checkpoints = nbenv.setup(show=False).checkpoints({"seeds": seeds, "seen": seen}, folder=folder)
            for epoch in checkpoints.loop(range(2), every=0):
                order = keras.random.shuffle(keras.ops.arange(8), seed=seeds).tolist()
                for item in checkpoints.loop(order):
                    if len(seen) == stop_at:
                        raise InterruptedError
                    seen.append(item)
            return seen
        with contextlib.suppress(InterruptedError):
            train("broken", stop_at=11)
        tell([train("unbroken"), train("broken")])
    """)
    assert resumed == unbroken
    assert unbroken[:8] != unbroken[8:]
