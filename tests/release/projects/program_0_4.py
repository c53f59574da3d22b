"""A program written against nbenv 0.4, with what that release added: loops that name no state, and their runs.

That release ran it to write tests/data/project-of-0.4.tar.xz, and every later one must run it unchanged. A later one
that took this for an edit would cost its users their runs.
"""

import copy
import dataclasses
import random
from functools import partial

import jax
import numpy
import optax
import pandas
import torch
from PIL import Image

from tests.release.projects import program_0_3
from tests.release.projects.program_0_2 import as_data, network, seed

STOPPED_AT, LAST = 5, 9  # the first is in the middle of an epoch, and of an accumulation


@dataclasses.dataclass
class Meter:
    total: float = 0.0
    count: int = 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1


def training(env, until, lr):
    seed()
    until = float(until)  # a whole number that has grown might count the log's lines, which would then be kept
    model, meter, best, best_weights, losses = network(), Meter(), float("inf"), None, []
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    loader = torch.utils.data.DataLoader(torch.randn(12, 2), batch_size=4, shuffle=True)
    log, best_file = (env.paths.data / f"{name}-{lr}" for name in ("log", "best"))
    for epoch in env.loop(range(3), every=0, progress=False, ignore="until"):
        running = 0.0
        for batch in env.loop(loader, progress=False):
            loss = (model(batch) - random.random()).square().mean()
            loss.backward()
            with log.open("a") as file:
                print(epoch, meter.count, file=file)
            if meter.count == until:
                return None
            running += loss.item()
            meter.add(loss.item())
            if meter.count % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        losses.append(running)
        if not epoch and running < best:
            best, best_weights = running, copy.deepcopy(model.state_dict())
            torch.save(best_weights, best_file)
    return as_data([losses, vars(meter), best, best_weights, torch.load(best_file), model, log.read_text()])


def with_jax(env, until):
    adam, weights, key = optax.adam(0.1), jax.numpy.ones(2), jax.random.key(0)
    moments = adam.init(weights)
    for step in env.checkpoints(folder="jax", ignore="until").loop(range(LAST), every=0, progress=False):
        if step == until:
            return None
        key, drawn = jax.random.split(key)
        change, moments = adam.update(weights - jax.random.normal(drawn, (2,)), moments)
        weights += change
    return weights.tolist()


def over_items(env, until):
    """It has a list that is long enough to be stored in blocks, and data that is large enough to be sampled."""
    rows, data = [{"number": number} for number in range(1200)], numpy.arange(1_100_000) / 7
    table, seen, dice = pandas.DataFrame({"value": numpy.zeros(LAST)}), set(), numpy.random.default_rng(0)
    for word in env.checkpoints(folder="items", ignore="until").loop(list("abcdefghi"), every=0, progress=False):
        if (done := len(seen)) == until:
            return None
        rows[done * 100]["word"] = word
        table.loc[done, "value"] = data[done] + dice.random()
        seen.add(word)
    return [rows[::100], table["value"].tolist(), sorted(seen)]


RUNS = {"first": partial(training, lr=0.1), "edited": partial(training, lr=0.01), "jax": with_jax, "items": over_items}


def newest_values():
    table = pandas.DataFrame({"loss": [0.5, 0.25], "epoch": [1, 2]}, index=[3, 4])
    return {"table": table, "column": table["loss"].copy(), "picture": Image.new("RGB", (2, 1), "teal")}


VALUES = {**program_0_3.VALUES, "values/newest": newest_values}
