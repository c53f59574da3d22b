"""A program written against nbenv 0.3, with what that release added: loops, configs and more kinds of state.

That release ran it to write tests/data/project-of-0.3.tar.xz, and every later one must run it unchanged.
"""

import dataclasses
import datetime
import enum
import random
import types
import typing

import jax
import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy
import optax
import torch

from tests.release.projects import program_0_2
from tests.release.projects.program_0_2 import as_data, network, seed

STOPPED_AT, LAST = 5, 9  # the first is in the middle of an epoch, and of an accumulation


def in_loops(env, until):
    seed()
    model, losses, sums = network(), [], {"loss": 0.0}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = torch.utils.data.DataLoader(torch.randn(12, 2), batch_size=4, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "losses": losses, "sums": sums}
    checkpoints = env.checkpoints(state, keep=1, best="min", config={"lr": 0.1, "layers": [2, 3]})
    for epoch in checkpoints.loop(range(3), every=0, name="train", progress=False):
        sums["loss"] = 0.0
        for batch in checkpoints.loop(loader, progress=False):
            if len(losses) == until:
                return None
            loss = (model(batch) - random.random()).square().mean()
            loss.backward()
            losses.append(loss.item())
            sums["loss"] += loss.item()
            if len(losses) % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        checkpoints.score(epoch + 0.5)
    return as_data([losses, sums, model])


def with_jax(env, until):
    adam, weights = optax.adam(0.1), jax.numpy.ones(2)
    run = {"weights": weights, "moments": adam.init(weights), "key": jax.random.key(0), "count": 0}
    for _ in env.checkpoints({"run": run}, folder="jax", keep=1).loop(range(LAST), every=0, progress=False):
        if run["count"] == until:
            return None
        run["key"], key = jax.random.split(run["key"])
        change, run["moments"] = adam.update(run["weights"] - jax.random.normal(key, (2,)), run["moments"])
        run["weights"] += change
        run["count"] += 1
    return run["weights"].tolist()


def with_mlx(env, until):
    mx.random.seed(0)
    model, optimizer = mlx.nn.Linear(2, 1), mlx.optimizers.Adam(0.1)
    checkpoints = env.checkpoints({"model": model, "optimizer": optimizer}, folder="mlx", keep=1)
    for step in range(checkpoints.restore(), until):
        _, gradient = mlx.nn.value_and_grad(model, lambda x: model(x).square().mean())(mx.random.normal((4, 2)))
        optimizer.update(model, gradient)
        checkpoints.save(step + 1)
    return as_data(model.parameters())


def partly_frozen(env, until):
    """It leaves the frozen layer out, and has generators of its own in the state."""
    seed()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1))
    for weights in model[0].parameters():
        torch.nn.init.constant_(weights, 0.5)  # the same bits on any processor, which its fingerprint needs
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
    own = [random.Random(1), numpy.random.default_rng(2), torch.Generator().manual_seed(3)]
    state = {"model": model, "optimizer": optimizer, "own": own}
    checkpoints = env.checkpoints(state, folder="frozen", keep=1, trainable_only=True)
    for step in range(checkpoints.restore(), until):
        optimizer.zero_grad()
        (model(torch.rand(4, 2, generator=own[2])) - own[0].random() - own[1].random()).square().mean().backward()
        optimizer.step()
        checkpoints.save(step + 1)
    return as_data(model)


CONFIG_FOLDER = "layers=2_3,lr=0.1-d1f1c9f3"
RUNS = {CONFIG_FOLDER: in_loops, "jax": with_jax, "mlx": with_mlx, "frozen": partly_frozen}  # by folder


class Phase(enum.Enum):
    WARM_UP = 1


class Point(typing.NamedTuple):
    x: int
    y: float


@dataclasses.dataclass
class Result:
    name: str
    points: list


def new_values():
    return {
        "atoms": [1j, range(1, 9, 2), frozenset({1}), bytearray(b"ab"), numpy.dtype("f2")],
        "times": [datetime.date(2026, 1, 2), datetime.datetime(2026, 1, 2, 3, 4), datetime.timedelta(seconds=90)],
        "classes": [Phase.WARM_UP, Result("a", [Point(1, 2.5)]), types.SimpleNamespace(rate=0.1)],
        "rows": [numpy.full(2, number) for number in range(5)],  # which share a record of the array file
        "bfloat16": [numpy.arange(3).astype(jax.numpy.bfloat16), jax.numpy.arange(3, dtype="bfloat16")],
        "mlx": mx.arange(3).astype(mx.bfloat16),
    }


VALUES = {**program_0_2.VALUES, "values/new": new_values}
