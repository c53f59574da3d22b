from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import pytest
from mlx.utils import tree_flatten

from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Misfit
from tests.checkpoints.state.common import carry, carry_from, round_trip, spelled_out
from tests.checkpoints.state.scripts import harness

mx.disable_compile()  # on Linux, compiling needs g++. What a compiled function captures is still checked below


def leaves_of(tree):
    return [(name, leaf.tolist(), str(leaf.dtype)) for name, leaf in sorted(tree_flatten(tree))]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.Dropout(0.3), nn.Linear(8, 1))


def training(model, optimizer):
    loss_and_slope = nn.value_and_grad(model, lambda x: model(x).square().mean())
    captured = [model.state, optimizer.state, mx.random.state]

    @partial(mx.compile, inputs=captured, outputs=captured)
    def update():
        loss, slope = loss_and_slope(mx.random.normal((8, 4)))
        optimizer.update(model, slope)
        return loss

    return (
        {"model": model, "optimizer": optimizer},
        lambda: update().item(),
        lambda: leaves_of([model, optimizer.state]),
    )


def run_module_and_optimizer(seed):
    mx.random.seed(seed)
    model = network()
    model.set_dtype(mx.bfloat16)
    return training(model, optimizers.AdamW(optimizers.cosine_decay(0.1, 10), bias_correction=True))


def run_several_optimizers(seed):
    mx.random.seed(seed)
    parts = [optimizers.SGD(0.01, momentum=0.9), optimizers.Adam(0.1)]
    return training(network(), optimizers.MultiOptimizer(parts, [lambda name, weight: weight.ndim == 1]))


def run_on_a_frozen_base(seed):
    mx.random.seed(0)
    model = network()
    model.layers[0].freeze()
    mx.random.seed(seed)
    model.layers[3] = nn.Linear(8, 1)
    return *training(model, optimizers.Adam(0.1)), {"trainable_only": True}


def check_arrays_come_back_with_their_types():
    dtypes = (mx.bfloat16, mx.float16, mx.float64, mx.bool_, mx.uint8, mx.int64, mx.complex64)
    with mx.stream(mx.cpu):
        values = [mx.ones(shape, dtype) for dtype in dtypes for shape in ((), (0, 2), (2, 3))]
        values += [mx.arange(6).reshape(2, 3).T, mx.arange(6).astype(mx.bfloat16)[::2]]
        assert spelled_out(round_trip(values)) == spelled_out(values)


def check_in_place():
    total, optimizer = mx.zeros(2), optimizers.Adam(0.1)
    captured = optimizer.state
    carry({"total": mx.ones(2), "optimizer": optimizers.Adam(0.5)}, {"total": total, "optimizer": optimizer})
    assert total.tolist() == [1, 1]
    assert optimizer.state is captured
    assert captured["learning_rate"].item() == 0.5


def check_the_best_weights_do_not_overwrite_the_model():
    def build():
        return {"kept": {"best": (model := network()).parameters()}, "model": model}

    saved, live = build(), build()
    saved["kept"]["best"] = network().parameters()
    carry(saved, live)
    assert leaves_of(live) == leaves_of(saved)


def check_a_detached_snapshot_is_written_by_another_thread():
    run = {"lazy": mx.ones(1000) * 2}
    carry_from(State({"run": run}), {"run": (back := {})}, meanwhile=lambda: mx.eval(run["lazy"].__iadd__(1)))
    assert back["lazy"].tolist() == [2] * 1000


def check_what_does_not_fit_is_refused():
    with pytest.raises(TypeError, match="state must be a dict"):
        State(network())
    with pytest.raises(Misfit, match=r"'model'\.(weight|bias) has the shape"):
        carry({"model": nn.Linear(2, 2)}, {"model": nn.Linear(2, 3)})
    with pytest.raises(Misfit, match="'model' also has bias"):
        carry({"model": nn.Linear(2, 2)}, {"model": nn.Linear(2, 2, bias=False)})
    with pytest.raises(Misfit, match="on another base"):
        carry({"model": nn.Linear(2, 2).freeze()}, {"model": nn.Linear(2, 2).freeze()}, trainable_only=True)


harness.main(globals())
