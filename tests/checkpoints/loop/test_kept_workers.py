"""Persistent workers go on with their random draws after a resume, wherever their loader is read."""

import pytest

from tests.checkpoints.conftest import serving
from tests.rig import needs

pytestmark = pytest.mark.full
programs = serving("import torch", needed=("torch",))

START = """
import random, numpy, torch
from torch.utils import data
torch.manual_seed(0)
class Augmented(data.Dataset):
    def __init__(self): self.dice = random.Random(0)
    def __len__(self): return 6
    def __getitem__(self, index):
        return torch.tensor([index, random.random(), numpy.random.rand(), torch.rand(1).item(), self.dice.random()])
class Uneven(data.IterableDataset):
    epoch = 0
    def __iter__(self):
        self.epoch += 1
        info = data.get_worker_info()
        self.dice = getattr(self, "dice", None) or random.Random(info.seed)
        for _ in range(2 + 2 * info.id): yield random.random() + self.dice.random() + self.epoch + info.seed % 97
class Counting(data.Sampler):
    def __init__(self): self.epoch, self.dice = 0, random.Random(0)
    def __iter__(self): self.epoch += 1; return iter([self.epoch, *self.dice.sample(range(99), 5)])
def kept(dataset, **options): return data.DataLoader(dataset, 2, num_workers=2, persistent_workers=True, **options)
result = []
def work(batch): print("tick"); result.append((batch.tolist(), torch.rand(1).item()))
"""
LOADERS = {
    "augmented": "kept(Augmented(), shuffle=True)",
    "without draws": "kept(range(6), shuffle=True)",
    "a sampler with a memory": "kept(range(999), sampler=Counting())",
    "a stream": "kept(Uneven())",
}
UNWRAPPED = """
for epoch in env.loop(range(3)):
    for batch in loader: work(batch)"""
WRAPPED = UNWRAPPED.replace("in loader", "in env.loop(loader)")
PLACES = {
    "before an inner loop": UNWRAPPED + "\n    for number in env.loop(torch.arange(2)): work(number)",
    "left early": UNWRAPPED + "; break\n    for batch in loader: work(batch)",
    "made by the loop": """
for epoch in env.loop(range(3)):
    if not epoch: loader = kept(Augmented(), shuffle=True)
    for batch in loader: work(batch)""",
    "one for each fold": """
for fold in env.loop(range(2)):
    loader = kept(Augmented(), shuffle=True)
    for epoch in env.loop(range(2)):
        for batch in loader: work(batch)""",
    "looked at, and then wrapped": "\nnext(iter(loader))" + WRAPPED,
}
SHARED = {
    "left early": WRAPPED + "; break\n    for batch in env.loop(loader): work(batch)",
    "left early, with no loop around it": """
for epoch in range(3):
    for number, batch in enumerate(env.loop(loader)):
        work(batch)
        if number: break""",
    "read unwrapped after each epoch": WRAPPED + "\n    work(torch.cat(list(loader)))",
    "read unwrapped after the loop": WRAPPED + "\nresult.append(torch.cat(list(loader)).tolist())",
    "read unwrapped between loops": """
for epoch in range(3):
    for batch in env.loop(loader): work(batch)
    result.append(next(iter(loader)).tolist())""",
}


@pytest.mark.parametrize("name", LOADERS)
def test_an_unwrapped_loader(programs, name):
    programs.require_exact(f"{START}loader = {LOADERS[name]}{UNWRAPPED}", [5, 5], most_redone=3)


@pytest.mark.parametrize("name", PLACES)
def test_a_loader_in_another_place(programs, name):
    programs.require_exact(f"{START}loader = {LOADERS['augmented']}{PLACES[name]}", [5, 5], most_redone=4)


@pytest.mark.parametrize("name", SHARED)
def test_a_wrapped_loader_has_one_set_of_workers(programs, name):
    long = "Augmented.__len__ = lambda self: 14\n" if "left early" in name else ""  # which is not all loaded ahead
    code = f"{START}{long}loader = {LOADERS['augmented']}{SHARED[name]}"
    programs.require_exact(code, [], [2, 2, 2, 2], [5, 2], most_redone=None)


def test_torchdatas_loader_has_one_set_too(programs):
    needs.module("torchdata")
    start = (
        START + "from torchdata.stateful_dataloader import StatefulDataLoader\ndata.DataLoader = StatefulDataLoader\n"
    )
    code = f"{start}loader = {LOADERS['augmented']}{SHARED['read unwrapped after each epoch']}"
    programs.require_exact(code, [], [2, 5], most_redone=None)


@pytest.mark.parametrize("name", ["left early", "read unwrapped after each epoch"])
def test_accelerates_loader_has_one_set_too(programs, name):
    needs.module("accelerate")
    code = f"""{START}Augmented.__len__ = lambda self: 14
from accelerate import Accelerator
loader = Accelerator(cpu=True).prepare({LOADERS["augmented"]}){SHARED[name]}"""
    programs.require_exact(code, [], [2, 7], most_redone=None)


def test_a_loader_that_is_started_again_while_a_loop_reads_it(programs):
    code = f"{START}loader = {LOADERS['augmented']}{WRAPPED}; next(iter(loader))"
    assert "Give the other use a DataLoader of its own" in programs.run(code).error


@pytest.mark.parametrize(
    "loops", [WRAPPED, WRAPPED + "; break\n    for batch in env.loop(loader): work(batch)"], ids=["whole", "left early"]
)
def test_a_wrapped_stream(programs, loops):
    programs.require_exact(f"{START}loader = {LOADERS['a stream']}{loops}", [2, 3, 2, 3], most_redone=3)


def test_workers_that_have_ended_are_not_saved_as_if_they_were_new(programs):
    ending = "\n    for worker in loader._iterator._workers: worker.terminate(); worker.join()"
    code = f"{START}loader = {LOADERS['augmented']}{UNWRAPPED}{ending}".replace("range(3)", "range(1)")
    assert "persistent workers have ended" in programs.run(code).error
    assert programs.run(code.replace("range(1)", "range(1), ignore='loader'")).error == ""
