"""A program written against nbenv 0.2, with each kind of state that it accepted.

That release ran it to write tests/data/project-of-0.2.tar.xz, and every later one must run it unchanged. Each of
`RUNS` trains up to a step and returns its outcome as JSON data.
"""

import copy
import hashlib
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy
import torch

import nbenv

STOPPED_AT, LAST = 2, 4
TABLE = b"x,y\n" + b"1,2\n" * 50
LARGE = bytes(range(256)) * 1024
URLS = {
    "archive": "http://files.invalid/sets/pets.zip",
    "signed": "http://files.invalid/table.csv?id=7&Signature=first&Expires=1",
    "cut": "http://files.invalid/large.bin",
}


def seed():
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


def as_data(value):
    if hasattr(value, "state_dict"):
        return as_data(value.state_dict())
    if isinstance(value, dict):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, deque)):
        return [as_data(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def network():
    layers = torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Linear(3, 1)
    return torch.nn.Sequential(*layers)


def training(env, until):
    """The usual loop, in the model folder itself. Its best step is its first, which rotation must leave."""
    seed()
    model, losses, best = network(), [], {"weights": None}
    temperature = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [temperature]}], 0.1, momentum=0.9)
    schedulers = [
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    ]
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
    average = torch.optim.swa_utils.AveragedModel(model)
    state = {"model": model, "optimizer": optimizer, "schedulers": schedulers, "scaler": scaler, "average": average}
    state |= {"losses": losses, "best": best, "learnt": {"temperature": temperature}}
    checkpoints = env.checkpoints(state, keep=1, best="min")
    for step in range(checkpoints.restore(), until):
        loss = (model(torch.randn(4, 2)) * temperature - random.random() - numpy.random.rand()).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
        average.update_parameters(model)
        losses.append(loss.item())
        best["weights"] = best["weights"] or copy.deepcopy(model.state_dict())
        checkpoints.save(step + 1, metric=torch.tensor(step + 0.5))
    moments = [each["momentum_buffer"] for each in optimizer.state.values()]
    return as_data([losses, model, average, moments, scaler, best, temperature, schedulers[0].get_last_lr()])


def wrapped(env, until):
    """The names of these models' weights have a prefix."""
    seed()
    parallel, compiled = torch.nn.DataParallel(torch.nn.Linear(2, 2)), torch.compile(torch.nn.Linear(2, 1))
    optimizer = torch.optim.AdamW([*parallel.parameters(), *compiled.parameters()], 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    state = {"parallel": parallel, "compiled": compiled, "optimizer": optimizer, "scheduler": scheduler}
    checkpoints = env.checkpoints(state, folder="wrapped/adam", keep=1)
    for step in range(checkpoints.restore(), until):
        optimizer.zero_grad()
        compiled._orig_mod(parallel.module(torch.randn(4, 2))).square().mean().backward()  # no compiler is needed
        optimizer.step()
        scheduler.step()
        checkpoints.save(step + 1)
    return as_data([parallel, compiled, scheduler.get_last_lr()])


class Generators:
    """In 0.2, a generator of one's own had to be wrapped like this."""

    def __init__(self):
        self.python, self.numpy = random.Random(1), numpy.random.default_rng(2)
        self.torch = torch.Generator().manual_seed(3)

    def draw(self):
        return [self.python.random(), self.numpy.random(), torch.rand(1, generator=self.torch).item()]

    def state_dict(self):
        return self.python.getstate(), self.numpy.bit_generator.state, self.torch.get_state()

    def load_state_dict(self, state):
        self.python.setstate(state[0])
        self.numpy.bit_generator.state = state[1]
        self.torch.set_state(state[2])


def sampling(env, until):
    """Containers that grow and shrink, and files of its own beside the state."""
    seed()
    generators, draws, rows = Generators(), [], numpy.arange(15.0).reshape(5, 3)
    queue = list(rows)  # of views, through which a restore could overwrite the data
    waiting = {name: len(name) for name in ("a", "bb", "ccc", "dddd", "eeeee")}
    tally = {"sum": numpy.zeros(3), "recent": deque(maxlen=3), "seen": Counter(), "done": defaultdict(list)}
    state = {"generators": generators, "draws": draws, "waiting": waiting, "queue": queue, "tally": tally}
    checkpoints = env.checkpoints(state, folder="sampling", keep=None, best="max")
    for step in range(checkpoints.restore(), until):
        draws.append(generators.draw())
        tally["sum"] += (queue.pop(0) - rows.mean(0)) * draws[-1]
        tally["recent"].append(step)
        tally["seen"][step % 2] += 1
        tally["done"][step % 2].append(waiting.pop(next(iter(waiting))))
        with checkpoints.saving(step + 1, metric=[3, math.nan, 2, 1][step]) as folder:
            (folder / "note.txt").write_text(f"after {step + 1}")
    return as_data([draws, waiting, queue, tally, (checkpoints.best().path / "note.txt").read_text()])


def by_hand(env, until):
    """With no state, which is how 0.2 served JAX and MLX."""
    checkpoints, weights = env.checkpoints(folder="by-hand", keep=2), numpy.arange(3.0)
    if first := checkpoints.restore():
        weights = numpy.load(checkpoints.latest().path / "parts/weights.npy")
    for step in range(first, until):
        weights = weights * 2 + 1
        with checkpoints.saving(step + 1) as folder:
            (folder / "parts").mkdir()
            numpy.save(folder / "parts/weights.npy", weights)
    return weights.tolist()


RUNS = {"": training, "wrapped/adam": wrapped, "sampling": sampling, "by-hand": by_hand}  # by folder


def plain_values():
    return {
        "atoms": [None, True, -3, 2**80, 0.1, math.inf, math.nan, "", "naïve 猫", b"\0\xff", Path("data/a.csv")],
        "sequences": [(), (1, [2, (3,)]), {1, (2, "b")}, set(), deque([1, 2], maxlen=2), deque("ab")],
        "keys": [{1: "a", None: "b", 0.5: "c"}, {(1, 2): 3, b"k": 4}, {"__nbenv__": "set", "value": 1}],
        "mappings": [OrderedDict(b=1, a=2), OrderedDict({2: "b", 1: "a"}), Counter("abb")],
        "factories": [defaultdict(kind, a=kind()) for kind in (dict, float, int, list, set, str)],
    }


def numpy_values():
    grid = numpy.arange(6).reshape(2, 3)
    return {
        "arrays": [grid.astype(kind) for kind in ("?", "u1", ">i4", "f2", "f8", "c8", "U2", "S2", "M8[D]")],
        "shapes": [numpy.array(1.5), numpy.zeros((0, 2)), numpy.asfortranarray(grid), grid[:, ::2]],
        "records": numpy.array([(1, 2.5)], dtype=[("id", "i2"), ("score", "f4")]),
        "scalars": [numpy.bool_(True), numpy.uint64(2**63), numpy.float32(0.1), numpy.float64(0.1), numpy.str_("a")],
        "keyed": {numpy.int64(3): grid},
    }


def torch_values():
    grid = torch.arange(6).reshape(2, 3)
    return {
        "tensors": [grid.to(kind) for kind in (torch.bool, torch.int8, torch.half, torch.bfloat16, torch.complex64)],
        "shapes": [torch.tensor(1.5), torch.zeros(0, 2), grid.T, grid.to_sparse()],
        "learnt": [torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)],
        "descriptions": [torch.float16, torch.device("cuda", 1), grid.shape, torch.per_tensor_affine],
        "others": [plain_values(), numpy_values()],  # which torch's loader then has to read
    }


VALUES = {"values/plain": plain_values, "values/numpy": numpy_values, "values/torch": torch_values}  # by folder


def write_files(env):
    with nbenv.saving(env.paths.model / "last.pt") as tmp:
        torch.save({"weights": torch.arange(3)}, tmp)
    with nbenv.saving(env.paths.model / "final") as tmp:
        tmp.mkdir()
        (tmp / "config.json").write_text('{"layers": 2}')
    (env.paths.logs / "loss.csv").write_text("1,0.5\n2,0.25\n")


def stage(env, name):
    return env.stage(URLS[name], sha256=hashlib.sha256(TABLE).hexdigest() if name == "signed" else None)
