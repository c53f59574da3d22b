"""It runs on the back end that KERAS_BACKEND names."""

import keras
import numpy
import pytest

from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Misfit
from tests.checkpoints.state.common import carry, carry_from
from tests.checkpoints.state.scripts import harness


def values_of(*owners):
    return [keras.ops.convert_to_numpy(each).tolist() for owner in owners for each in owner.variables]


def network(width=4, dtype=None):
    layers = keras.layers
    hidden = [layers.Dense(width, dtype=dtype), layers.BatchNormalization(), layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])


def run_fit(seed):
    keras.utils.set_random_seed(seed)
    model, x = network(), numpy.arange(64.0).reshape(16, 4) / 64
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 20)), "mse")

    def step():
        noise = keras.ops.convert_to_numpy(keras.random.normal((16, 4)))  # from Keras's global generator
        return model.fit(x + noise, x.sum(1), batch_size=8, shuffle=True, verbose=0).history["loss"][0]

    return {"model": model}, step, lambda: values_of(model, model.optimizer)


def run_own_loop_on_a_frozen_base(seed):
    keras.utils.set_random_seed(0)
    base = keras.layers.Dense(4, trainable=False)
    base.build((4,))
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(1)])
    optimizer, seeds, mean = (
        keras.optimizers.SGD(0.1, momentum=0.9),
        keras.random.SeedGenerator(seed),
        keras.metrics.Mean(),
    )

    def step():
        slopes = [keras.random.normal(each.shape, seed=seeds) for each in model.trainable_variables]
        optimizer.apply(slopes, model.trainable_variables)
        mean.update_state(slopes[0])
        return float(mean.result())

    state = {"optimizer": optimizer, "model": model, "seeds": seeds, "mean": mean}
    return state, step, lambda: values_of(model, optimizer), {"trainable_only": True}


def check_a_save_from_a_callback_in_the_middle_of_fit():
    model, other = network(), network()
    for each in (model, other):
        each.compile("sgd", "mse")
    state = State({"model": model})
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: carry_from(state, {"model": other})
    )
    model.fit(numpy.ones((4, 4)), numpy.ones(4), batch_size=2, callbacks=[callback], verbose=0)
    assert values_of(other, other.optimizer) == values_of(model, model.optimizer)


def check_bfloat16_and_a_detached_snapshot():
    model, other = network(dtype="bfloat16"), network(dtype="bfloat16")
    before = values_of(model)
    carry_from(State({"model": model}), {"model": other}, meanwhile=lambda: [w.assign(w + 1) for w in model.weights])
    assert values_of(other) == before != values_of(model)


def check_what_does_not_fit_is_refused():
    with pytest.raises(TypeError, match=r"not built.*keras.Input"):
        State({"model": keras.Sequential([keras.layers.Dense(1)])})
    with pytest.raises(TypeError, match=r"not built.*optimizer.build"):
        State({"optimizer": keras.optimizers.Adam()})
    with pytest.raises(Misfit, match=r"kernel in 'model' has the shape \(4, 4\), not \(4, 5\)"):
        carry({"model": network()}, {"model": network(5)})
    (compiled := network()).compile("adam", "mse")
    with pytest.raises(Misfit, match=r"compile\(\) the model"):
        carry({"model": compiled}, {"model": network()})
    bases = network(), network()
    bases[0].trainable = bases[1].trainable = False
    with pytest.raises(Misfit, match="on another base"):
        carry({"model": bases[0]}, {"model": bases[1]}, trainable_only=True)


harness.main(globals())
