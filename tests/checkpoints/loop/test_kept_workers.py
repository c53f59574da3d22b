"""Persistent workers go on with their random draws after a resume, wherever their loader is read."""

import pytest

from tests.checkpoints.conftest import serving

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


@pytest.mark.parametrize("name", LOADERS)
def test_an_unwrapped_loader(programs, name):
    programs.require_exact(f"{START}loader = {LOADERS[name]}{UNWRAPPED}", [5, 5], most_redone=3)


@pytest.mark.parametrize("name", PLACES)
def test_a_loader_in_another_place(programs, name):
    programs.require_exact(f"{START}loader = {LOADERS['augmented']}{PLACES[name]}", [5, 5], most_redone=4)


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
