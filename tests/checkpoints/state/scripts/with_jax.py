"""It needs four devices."""

import equinox as eqx
import flax.linen
import flax.struct
import jax
import jax.numpy as jnp
import numpy
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Misfit
from tests.checkpoints.state.common import carry, carry_from, round_trip, spelled_out
from tests.checkpoints.state.scripts import harness


def leaves_of(tree):
    arrays = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]
    arrays = [jax.random.key_data(each) if jnp.issubdtype(each.dtype, jax.dtypes.prng_key) else each for each in arrays]
    return [(each.tolist(), str(each.dtype)) for each in arrays]


def across(devices):
    return NamedSharding(Mesh(jax.devices()[:devices], "rows"), PartitionSpec("rows"))


def run_optax_sharded_and_donated(seed):
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 10)))
    params = {"w": jax.device_put(jax.random.normal(jax.random.key(seed), (8, 2), jnp.bfloat16), across(4))}
    run = {"params": params, "moments": optimizer.init(params), "key": jax.random.key(seed)}

    def update(params, moments, key):
        key, mask = jax.random.split(key)
        loss, slope = jax.value_and_grad(lambda p: jnp.sum((p["w"] * jax.random.bernoulli(mask, 0.8, (8, 2))) ** 2))(
            params
        )
        changes, moments = optimizer.update(slope, moments, params)
        return optax.apply_updates(params, changes), moments, key, loss

    jitted = jax.jit(update, donate_argnums=(0, 1))

    def step():
        run["params"], run["moments"], run["key"], loss = jitted(run["params"], run["moments"], run["key"])
        return float(loss)

    return {"run": run}, step, lambda: (leaves_of(run), run["params"]["w"].sharding.is_equivalent_to(across(4), 2))


class Linen(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        return flax.linen.Dropout(0.3, deterministic=False)(flax.linen.Dense(4)(x))


def run_train_state(seed):
    params = jax.jit(Linen().init)(jax.random.key(seed), jnp.ones(4))
    run = [TrainState.create(apply_fn=Linen().apply, params=params, tx=optax.adam(0.1)), jax.random.PRNGKey(seed)]

    @jax.jit
    def update(state, key):
        key, mask = jax.random.split(key)
        loss, slope = jax.value_and_grad(lambda p: jnp.sum(state.apply_fn(p, jnp.ones((4, 4)), rngs=mask) ** 2))(
            state.params
        )
        return state.apply_gradients(grads=slope), key, loss

    def step():
        run[0], run[1], loss = update(*run)
        return float(loss)

    return {"run": run}, step, lambda: leaves_of(run)


def run_equinox(seed):
    layers = [eqx.nn.Linear(4, 4, key=jax.random.key(seed)), eqx.nn.Lambda(jax.nn.tanh), eqx.nn.Dropout(0.3)]
    model, optimizer = eqx.nn.Sequential(layers), optax.adam(0.1)
    run = {"model": model, "moments": optimizer.init(eqx.filter(model, eqx.is_array)), "key": jax.random.key(seed)}
    run["previous"] = None

    @eqx.filter_jit
    def update(model, moments, key):
        key, mask = jax.random.split(key)
        loss, slope = eqx.filter_value_and_grad(lambda model: jnp.sum(model(jnp.ones(4), key=mask) ** 2))(model)
        changes, moments = optimizer.update(slope, moments)
        return eqx.apply_updates(model, changes), moments, key, loss

    def step():
        before = float(run["previous"].layers[0].bias[0]) if run["previous"] else 0
        run["previous"] = run["model"]
        run["model"], run["moments"], run["key"], loss = update(run["model"], run["moments"], run["key"])
        return float(loss) + before

    return {"run": run}, step, lambda: leaves_of(run)


def run_nnx(seed):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))
    optimizer, mean = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), nnx.metrics.Average()

    @nnx.jit
    def update(model, optimizer, mean, rngs):
        x = jax.random.normal(rngs(), (8, 4))
        loss, slope = nnx.value_and_grad(lambda model: jnp.sum(model(x) ** 2))(model)
        optimizer.update(model, slope)
        mean.update(values=loss)
        return loss

    state = {"model": model, "optimizer": optimizer, "mean": mean, "rngs": rngs}
    return state, lambda: float(update(**state)), lambda: leaves_of([nnx.state(each) for each in state.values()])


def check_arrays_come_back_with_their_types():
    dtypes = (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4, bool, jnp.uint8, jnp.complex64)
    values = [jax.device_put(numpy.ones(shape, dtype)) for dtype in dtypes for shape in ((), (0, 2), (2, 3))]
    values += [jnp.asarray(0.1), jnp.asarray(3), jnp.full(3, 0.5)]
    assert values[-1].weak_type
    assert spelled_out(round_trip(values)) == spelled_out(values)
    for keys in (jax.random.key(1, impl="rbg"), jax.random.split(jax.random.key(1), 3)):
        assert (back := round_trip(keys)).dtype == keys.dtype
        assert (back == keys).all()


def check_arrays_go_to_the_live_devices():
    saved = {name: jax.device_put(jnp.arange(8.0), across(2)) for name in ("split", "third", "free")}
    saved["keys"] = jax.random.split(jax.random.key(0), 4)
    live = {"split": jax.device_put(jnp.zeros(8), across(4)), "third": jax.device_put(jnp.zeros(8), jax.devices()[2])}
    live |= {"free": jnp.zeros(8), "keys": jax.device_put(jax.random.split(jax.random.key(1), 4), across(4))}
    carry({"run": saved}, {"run": live})
    assert leaves_of(live) == leaves_of(saved)
    assert live["split"].sharding == across(4)
    assert live["keys"].sharding.is_equivalent_to(across(4), 1)
    assert live["third"].devices() == {jax.devices()[2]}
    assert not live["free"].committed


def check_a_detached_snapshot_outlives_a_donation():
    run = {"w": jnp.arange(1e6), "key": jax.random.key(0)}
    donate = jax.jit(lambda w: w + 1, donate_argnums=0)
    carry_from(State({"run": run}), {"run": (back := {})}, meanwhile=lambda: donate(run["w"]).block_until_ready())
    assert run["w"].is_deleted()
    assert (back["w"] == jnp.arange(1e6)).all()
    with pytest.raises(TypeError, match=r"state\['run'\]\['w'\] was donated"):
        State({"run": run})


@flax.struct.dataclass
class Transition:
    reward: jax.Array
    kind: str = flax.struct.field(pytree_node=False)


def check_trees_of_mere_data_need_no_live_one():
    values = [Transition(jnp.ones(2), "last"), optax.adam(0.1).init({"w": jnp.ones(2)})]
    assert spelled_out(round_trip(values)) == spelled_out(values)


def check_nnx_variables_and_frozen_dicts():
    live = {"scale": nnx.Param(jnp.zeros(2)), "run": {"params": flax.core.freeze({"w": jnp.zeros(2)})}}
    carry({"scale": nnx.Param(jnp.ones(2)), "run": {"params": flax.core.freeze({"w": jnp.ones(2)})}}, live)
    assert leaves_of(live) == [([1, 1], "float32")] * 2
    assert isinstance(live["run"]["params"], flax.core.FrozenDict)


def check_what_does_not_fit_is_refused():
    def linear(width, **options):
        return eqx.nn.Linear(2, width, key=jax.random.key(0), **options)

    for top in (jnp.ones(2), linear(2)):
        with pytest.raises(TypeError, match=r"cannot be restored in place\. Put it in a dict"):
            State({"model": top})
    with pytest.raises(Misfit, match=r"'run'\[0\].weight has the shape \(2, 2\), not \(3, 2\)"):
        carry({"run": [linear(2)]}, {"run": [linear(3)]})
    with pytest.raises(Misfit, match=r"an object \(Linear\), and there is none"):
        round_trip(linear(2))
    deep, shallow = (nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(count))) for count in (2, 1))
    with pytest.raises(Misfit, match=r"'model' also has \['layers'\]\[1\]"):
        carry({"model": deep}, {"model": shallow})
    with jax.enable_x64(True):
        state = State({"run": [jnp.ones(2, jnp.float64)]})
    with pytest.raises(Misfit, match="jax_enable_x64"):
        carry_from(state, {"run": []})


def check_a_tree_that_came_late_is_told_of():
    state = State({"run": (run := {"model": eqx.nn.Linear(2, 2, key=jax.random.key(0))})})
    run["best"] = run["model"]
    assert state.snapshot().note is None
    run["other"] = eqx.nn.LayerNorm(2)
    assert state.snapshot().note.startswith("state['run']['other'] was not in the state")


def check_an_array_may_grow():
    state = State({"run": (run := {"seen": jnp.zeros(1)})})
    run["seen"] = jnp.ones(3)
    carry_from(state, {"run": (live := {"seen": jnp.zeros(1)})})
    assert live["seen"].tolist() == [1, 1, 1]


harness.main(globals())
