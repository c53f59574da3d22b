"""A loop over a DataLoader or a stream gives the batches of an unbroken run."""

import dataclasses
import gc
import os
import random
import tempfile
from functools import partial
from types import SimpleNamespace

import pytest

import nbenv
from tests.checkpoints.loop.test_loops import Fuse, Killed, after_kills, as_in_a_new_process, drain
from tests.rig import needs
from tests.rig.programs import Bare

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error:nbenv")]


class Augmented:
    """Draws from all three global generators, and notes each sample that is loaded."""

    def __init__(self, log=int, length=12):
        self.log, self.length = log, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        import numpy
        import torch

        self.log(index)
        return torch.tensor([index, random.random(), numpy.random.rand(), torch.rand(1).item()])


class WithGenerator(Augmented):
    def __init__(self):
        super().__init__()
        self.transforms = [SimpleNamespace(dice=random.Random(0))]

    def __getitem__(self, index):
        return super().__getitem__(index) + self.transforms[0].dice.random()


@pytest.fixture
def runner(env, torch, monkeypatch):
    """Makes a run of three epochs, which returns its batches, each with a draw that stands in for dropout."""
    import numpy

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def make(make_loader, *, seed=0, before_epoch=lambda loader, epoch: None, wrap=lambda loop, loader: loop(loader)):
        folder = tempfile.mkdtemp(dir=env.paths.model)

        def run(fuse, *, is_plain=False):
            for seeder in (torch.manual_seed, random.seed, numpy.random.seed):
                seeder(seed)
            loader, seen = make_loader(), []
            checkpoints = Bare() if is_plain else env.checkpoints(folder=folder)
            for epoch in checkpoints.loop(range(3), every=0, progress=False):
                before_epoch(loader, epoch)
                for batch in wrap(checkpoints.loop, loader):
                    fuse()
                    seen.append((repr(batch), torch.rand(1).item() + random.random()))
            return seen

        return run

    return make


def require_exact(runner, make_loader, *, kills=(2, 1, 1, 1, 4), **options):
    """With four batches an epoch, the kills fall in the middle, and at an epoch's last and first batch."""
    unbroken = runner(make_loader, **options)(Fuse())
    assert unbroken == runner(make_loader, **options)(Fuse(), is_plain=True)
    assert after_kills(runner(make_loader, **options), *kills) == unbroken
    assert len({batch for batch, _ in unbroken}) > len(unbroken) / 2, "the epochs are alike"
    return unbroken


def loaders(torch):
    data = torch.utils.data

    class PythonsOrder(list):
        def __iter__(self):
            return (random.sample(range(12), 3) for _ in range(4))

    return {
        "shuffled": lambda: data.DataLoader(Augmented(), 3, shuffle=True),
        "workers": lambda: data.DataLoader(Augmented(), 3, shuffle=True, num_workers=2),
        "persistent": lambda: data.DataLoader(Augmented(), 3, shuffle=True, num_workers=2, persistent_workers=True),
        "generator": lambda: data.DataLoader(range(12), 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
        "weighted": lambda: data.DataLoader(range(99), 3, sampler=data.WeightedRandomSampler([1] * 99, 12)),
        "distributed": lambda: data.DataLoader(range(24), 3, sampler=data.DistributedSampler(range(24), 2, 1)),
        "own sampler": lambda: data.DataLoader(range(12), batch_sampler=PythonsOrder(range(4))),
        "own generators": lambda: data.DataLoader(WithGenerator(), 3, shuffle=True, num_workers=2),
        "own generators, kept": lambda: data.DataLoader(WithGenerator(), 3, num_workers=3, persistent_workers=True),
        "own sampler, workers": lambda: data.DataLoader(
            Augmented(), batch_sampler=PythonsOrder(range(4)), num_workers=1
        ),
        "generator, workers": lambda: data.DataLoader(Augmented(), 3, True, generator=torch.Generator(), num_workers=1),
        "unbatched": lambda: data.DataLoader(Augmented(length=4), None, shuffle=True),
    }


@pytest.mark.parametrize(
    "kind",
    [
        "shuffled",
        "workers",
        "persistent",
        "generator",
        "weighted",
        "distributed",
        "own sampler",
        "unbatched",
        "own generators",
        "own generators, kept",
        "own sampler, workers",
        "generator, workers",
    ],
)
def test_a_dataloader(runner, torch, kind):
    def set_epoch(loader, epoch):
        getattr(loader.sampler, "set_epoch", int)(epoch)

    require_exact(runner, loaders(torch)[kind], before_epoch=set_epoch)


@pytest.mark.parametrize(
    "wrap", [lambda loop, loader: enumerate(loop(loader)), lambda loop, loader: loop(enumerate(loader))]
)
@pytest.mark.parametrize("kind", ["shuffled", "workers"])
def test_with_enumerate(runner, torch, wrap, kind):
    require_exact(runner, loaders(torch)[kind], wrap=wrap, kills=(2, 3))


def test_an_enumerate_that_has_started_the_workers_of_an_unseeded_loader(env, torch):
    def run(fuse, **options):
        torch.seed()
        loader, seen = torch.utils.data.DataLoader(range(12), 3, shuffle=True, num_workers=1, **options), []
        for _, batch in env.loop(enumerate(loader), every=0):
            fuse()
            seen += batch.tolist()
        return seen

    assert sorted(after_kills(run, 2)) == list(range(12))
    with pytest.raises(nbenv.NbenvError, match=r"persistent workers.*enumerate\(env.loop\(loader\)\)"):
        run(Fuse(), persistent_workers=True)


def test_an_unwrapped_loader_whose_workers_stay_draws_no_second_seed(env, torch):
    def run(fuse, loop=lambda items: env.loop(items, every=0)):
        torch.manual_seed(0)
        loader, seen = torch.utils.data.DataLoader(range(4), 2, True, num_workers=1, persistent_workers=True), []
        for _ in loop(range(3)):
            fuse()
            seen.append(([batch.tolist() for batch in loader], torch.rand(1).item()))
        return seen

    assert after_kills(run, 2) == run(Fuse(), loop=iter)


class Urn:
    """Draws each index only as it is asked for, and none twice."""

    def __iter__(self):
        left = list(range(24))
        while left:
            yield left.pop(random.randrange(len(left)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_remembers_what_it_has_drawn(runner, torch, workers):
    require_exact(runner, lambda: torch.utils.data.DataLoader(range(24), 3, sampler=Urn(), num_workers=workers))


def test_a_stream_that_remembers_what_it_has_drawn(runner, torch):
    class Stream(Urn, torch.utils.data.IterableDataset):
        pass

    require_exact(runner, lambda: torch.utils.data.DataLoader(Stream(), 3))


@pytest.mark.parametrize("role", ["dataset", "sampler"])
def test_one_that_shares_a_generator_of_its_own_is_only_read_again(runner, torch, role):
    def numbers(dice):
        for _ in range(12):
            yield dice.randrange(50)

    class Sharing(torch.utils.data.IterableDataset):
        seed = 0

        def __iter__(self):
            dice = random.Random(self.seed)
            for number in numbers(dice):
                yield number + dice.randrange(50)

    require_exact(
        runner,
        lambda: torch.utils.data.DataLoader(**{"dataset": range(99), role: Sharing()}, batch_size=3),
        before_epoch=lambda loader, epoch: setattr(getattr(loader, role), "seed", epoch),
    )


def test_a_sampler_that_counts_keeps_its_order_with_other_workers(runner, torch):
    class Counting:
        def __iter__(self):
            order, place = random.sample(range(24), 24), 0
            while (place := place + 1) <= 24:
                yield order[place - 1]

    options = {"num_workers": 0}
    make = partial(runner, lambda: torch.utils.data.DataLoader(range(24), 3, sampler=Counting(), **options))
    unbroken, run = make()(Fuse()), make()
    for options["num_workers"], count in (0, 3), (2, 2), (1, 4):
        with pytest.raises(Killed):
            run(Fuse(count))
    assert run(Fuse()) == unbroken


def test_a_resume_with_another_number_of_workers_has_the_same_order(runner, torch):
    options = {"num_workers": 2}
    make = partial(runner, lambda: torch.utils.data.DataLoader(range(24), 3, shuffle=True, **options))
    unbroken, run = make()(Fuse()), make()
    for options["num_workers"], count in (2, 3), (0, 2), (1, 4):
        with pytest.raises(Killed):
            run(Fuse(count))
    assert run(Fuse()) == unbroken


def test_each_epoch_has_every_sample_once_and_no_skipped_batch_is_loaded(env, torch):
    def run(fuse):
        log.worked.clear()
        loader = torch.utils.data.DataLoader(Augmented(log, 1000), 2, shuffle=True)
        checkpoints = env.checkpoints({"seen": (seen := [])})
        for number, batch in enumerate(checkpoints.loop(loader), 1):
            fuse()
            seen += batch.tolist()
            if number == 300:
                checkpoints.score(0)
        return seen

    log = Fuse()
    seen = after_kills(run, 310)
    assert sorted(row[0] for row in seen) == list(range(1000))
    assert len({x for row in seen for x in row[1:]}) > 2990
    assert log.worked == [row[0] for row in seen[600:]]


@pytest.mark.parametrize("change", [{"batch_size": 4}, {"dataset": range(50)}])
def test_another_loader_begins_at_its_first_batch(runner, torch, change):
    options = {"dataset": range(12), "batch_size": 3, "shuffle": True}
    run = runner(lambda: torch.utils.data.DataLoader(**options))
    with pytest.raises(Killed):
        run(Fuse(2))
    options.update(change)
    assert run(Fuse()) == run(Fuse(), is_plain=True)


def test_the_users_worker_function_sees_their_dataset(env, torch):
    class Marked(list):
        def __getitem__(self, index):
            return self.mark

    def start(number):
        torch.utils.data.get_worker_info().dataset.mark = 7

    loader = torch.utils.data.DataLoader(Marked([0, 0]), num_workers=1, worker_init_fn=start)
    assert [batch.item() for batch in drain(env.loop(loader))] == [7, 7]


def test_persistent_workers_last_as_long_as_their_loader(env, torch):
    import multiprocessing

    loader, before, fuse = loaders(torch)["persistent"](), set(multiprocessing.active_children()), Fuse()
    for _ in range(2):
        for _ in env.loop(loader, ignore="before"):
            fuse(*set(multiprocessing.active_children()) - before)
            break
    assert len(set(fuse.worked)) == 2
    del loader
    gc.collect()
    assert not any(worker.is_alive() for worker in fuse.worked)


def accelerator_with(**options):
    needs.module("accelerate")
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


@pytest.mark.parametrize("options", [{}, {"use_seedable_sampler": True}, {"use_stateful_dataloader": True}])
def test_accelerates_loader(runner, torch, options):
    accelerator = accelerator_with(**options)
    seen = require_exact(runner, lambda: accelerator.prepare(loaders(torch)["shuffled"]()))
    assert len({tuple(batch[:12] for batch, _ in seen[start : start + 4]) for start in (0, 4, 8)}) == 3


@pytest.mark.parametrize("kind", ["workers", "persistent"])
def test_a_stateful_loader_whose_workers_accelerate_has_started(runner, torch, kind):
    accelerator = accelerator_with(use_stateful_dataloader=True)
    require_exact(runner, lambda: accelerator.prepare(loaders(torch)[kind]()))


def test_a_stateful_loader_that_was_given_a_state(runner, torch):
    needs.module("torchdata")
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        earlier, loader = (StatefulDataLoader(Augmented(), 3, shuffle=True, num_workers=1) for _ in range(2))
        next(iter(earlier))
        loader.load_state_dict(earlier.state_dict())
        return loader

    assert len(require_exact(runner, make)) == 11


def test_an_unseeded_stateful_loader_gives_each_sample_once(env, torch):
    def run(fuse):
        accelerator = accelerator_with(use_stateful_dataloader=True)
        torch.seed()
        loader, seen = accelerator.prepare(torch.utils.data.DataLoader(range(12), 3, shuffle=True, num_workers=1)), []
        for batch in env.loop(loader, every=0):
            fuse()
            seen += batch.tolist()
        return seen

    assert sorted(after_kills(run, 2)) == list(range(12))


def test_accelerates_order_goes_on_in_a_runtime_with_another_seed(env, torch):
    def run(fuse):
        accelerator = accelerator_with(use_seedable_sampler=True)
        torch.manual_seed(seeds.pop())
        loader = accelerator.prepare(torch.utils.data.DataLoader(range(12), 3, shuffle=True))
        for batch in env.checkpoints({"seen": (seen := [])}).loop(loader, every=0):
            fuse()
            seen += batch.tolist()
        return seen

    seeds = [1, 2]
    assert sorted(after_kills(run, 2)) == list(range(12))


def streams(torch):
    for library in ("torchdata", "datasets", "grain"):
        needs.module(library)
    import datasets
    import grain
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Counting(torch.utils.data.IterableDataset):
        place = 0

        def __iter__(self):
            while self.place < 12:
                self.place += 1
                read(self.place)
                yield self.place + random.random()
            self.place = 0

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    def rows():
        return datasets.Dataset.from_dict({"x": range(4)}).to_iterable_dataset(num_shards=2)

    read = Fuse()
    return read, {
        "torchdata, map-style": lambda: StatefulDataLoader(Augmented(), 3, shuffle=True, num_workers=1),
        "torchdata": lambda: StatefulDataLoader(Counting(), 3),
        "datasets": lambda: rows().map(lambda row: {"noise": random.random()}),
        "Grain": lambda: (
            grain.MapDataset.range(12).shuffle(0).batch(3).to_iter_dataset().map(lambda x: x + random.random())
        ),
    }


@pytest.mark.parametrize("kind", ["torchdata, map-style", "torchdata", "datasets", "Grain"])
def test_an_iterable_with_its_own_state(runner, torch, kind):
    read, make = streams(torch)
    require_exact(runner, make[kind])
    assert len(read.worked) <= 3 * 36 + 5 * 6


def test_an_iterator_that_runs_through_all_epochs(runner, torch):
    needs.module("grain")
    import grain

    def four_of(loop, batches):
        for number, batch in enumerate(loop(batches)):
            yield batch
            if number == 3:
                break

    require_exact(runner, lambda: iter(grain.MapDataset.range(99).shuffle(0).to_iter_dataset()), wrap=four_of)


@pytest.mark.parametrize("kind", ["Grain", "torchdata", "accelerate"])
def test_what_each_epoch_makes_anew_takes_nothing_from_the_last(runner, torch, kind):
    accelerator = accelerator_with(use_seedable_sampler=True)
    _, makers = streams(torch)
    make = {
        "Grain": lambda: iter(makers["Grain"]()),
        "torchdata": makers["torchdata"],
        "accelerate": lambda: accelerator.prepare(loaders(torch)["shuffled"]()),
    }[kind]
    require_exact(runner, lambda: None, wrap=lambda loop, _: loop(make()), kills=(4, 4))


def test_a_shuffle_buffer_loses_no_row(runner, torch):
    needs.module("datasets")
    import datasets

    rows = datasets.Dataset.from_dict({"x": range(4)})
    require_exact(
        runner,
        lambda: rows.to_iterable_dataset().shuffle(0, buffer_size=2).map(lambda row: {"noise": random.random()}),
        before_epoch=lambda loader, epoch: loader.set_epoch(epoch),
    )


@pytest.mark.parametrize("with_accelerate", [False, True])
def test_accumulated_gradients_validation_and_a_shuffle_between_the_loops(env, torch, with_accelerate):
    from accelerate import Accelerator

    def run(fuse, folder="broken"):
        torch.manual_seed(0)
        x, own = torch.randn(20, 3), torch.Generator().manual_seed(1)
        model = torch.nn.Sequential(
            torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        )
        optimizer, sums, losses = torch.optim.Adam(model.parameters(), 0.1), {"loss": 0.0, "count": 0}, []
        if with_accelerate:
            accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
            accelerator.sync_gradients = True  # as in a new process
            model, optimizer = accelerator.prepare(model, optimizer)
        state = {"model": model, "optimizer": optimizer, "sums": sums, "losses": losses, "own": own}
        checkpoints = env.checkpoints(state, folder=folder)
        for epoch in checkpoints.loop(range(3), every=0):
            sums.update(loss=0.0, count=0)
            if epoch:  # the first epoch is left in eval, by a slip that a resume must repeat
                model.train(epoch == 1)
            for number, batch in enumerate(checkpoints.loop(torch.randperm(18, generator=own).split(3))):
                fuse()
                if with_accelerate:
                    with accelerator.accumulate(model):
                        accelerator.backward(loss := model(x[batch]).square().mean())
                        optimizer.step()
                        optimizer.zero_grad()
                else:
                    (loss := model(x[batch]).square().mean()).backward()
                    if number % 4 == 3:
                        optimizer.step()
                        optimizer.zero_grad()
                sums.update(loss=sums["loss"] + loss.item(), count=sums["count"] + 1)
            losses.append(sums["loss"] / sums["count"])
            model.eval()
            for batch in checkpoints.loop(x[torch.randperm(20)].split(10)):
                fuse()
                losses.append(model(batch).sum().item())
        return losses, [each.tolist() for each in model.state_dict().values()]

    assert after_kills(run, 2, 4, 5, 4, 5) == run(Fuse(), "unbroken")


@pytest.mark.parametrize("kind", ["DataLoader", "shuffled", "datasets", "Series"])
def test_other_items_in_the_finished_part_are_a_new_run(env, torch, kind):
    import datasets
    import pandas

    make = {
        "DataLoader": lambda texts: torch.utils.data.DataLoader(texts, 2),
        "shuffled": lambda texts: torch.utils.data.DataLoader(texts, 2, shuffle=True),
        "datasets": lambda texts: datasets.Dataset.from_dict({"text": texts}).with_format("numpy"),
        "Series": lambda texts: pandas.Series(texts, index=range(9, 9 + len(texts))),
    }[kind]
    drain(env.checkpoints({"a": []}).loop(make(list("abcd"))))
    as_in_a_new_process()
    assert len(drain(env.checkpoints({"a": []}).loop(make(list("aXcd"))))) == len(make(list("aXcd")))
    as_in_a_new_process()
    if kind != "shuffled":
        assert len(drain(env.checkpoints({"a": []}).loop(make(list("abcdef"))))) == (1 if kind == "DataLoader" else 2)


def test_a_second_loop_with_more_parameters_and_a_save_after_it(env, torch):
    def run(fuse, folder="broken"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model[1].parameters())
        checkpoints = env.checkpoints({"model": model, "optimizer": optimizer}, folder=folder)
        for name in ("head", "all"):
            if name == "all":
                optimizer.add_param_group({"params": model[0].parameters()})
            for _ in checkpoints.loop(range(3), every=0, name=name):
                fuse()
                optimizer.zero_grad()
                model(torch.randn(2)).backward()
                optimizer.step()
        checkpoints.save(10)
        return [each.tolist() for each in model.parameters()]

    assert after_kills(run, 2, 2) == after_kills(run) == run(Fuse(), "unbroken")


def test_what_a_run_changes_at_one_epoch_holds_after_a_resume(env, torch):
    def run(fuse, folder="broken"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Dropout(), torch.nn.Linear(2, 1)
        )
        optimizer = torch.optim.Adam(model.parameters())
        checkpoints = env.checkpoints({"model": model, "optimizer": optimizer}, folder=folder)
        for epoch in checkpoints.loop(range(6), every=0):
            fuse()
            if epoch == 1:
                model.requires_grad_()[1].p = 1 / 3
            model(torch.randn(8, 2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.tolist() for each in model.parameters()]

    assert after_kills(run, 3, 1) == run(Fuse(), "unbroken")


@dataclasses.dataclass(slots=True)
class Parts:
    model: object
    rng: object


class Trainer(SimpleNamespace):
    def state_dict(self):
        return {"model": self.model.state_dict(), "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.rng.setstate(state["rng"])


@pytest.mark.parametrize("holder", [SimpleNamespace, Parts, Trainer, lambda model, rng: [(model, rng)]])
def test_a_model_and_a_generator_inside_another_object_resume_exactly(env, torch, holder):
    def run(fuse, folder="broken"):
        torch.manual_seed(0)
        model, rng = torch.nn.Linear(1, 1), random.Random(0)
        checkpoints = env.checkpoints({"run": holder(model=model, rng=rng), "seen": (seen := [])}, folder=folder)
        for epoch in checkpoints.loop(range(3), every=0):
            order = rng.sample(range(9), 4)
            if epoch == 1:
                model.bias.requires_grad_(False)
            for number in checkpoints.loop(range(4)):
                fuse()
                model(torch.tensor([order[number] + 1.0])).backward()
                seen.append((order[number], model.weight.grad.item(), model.bias.requires_grad))
        return seen

    assert after_kills(run, 2, 7) == run(Fuse(), "unbroken")


def test_a_loader_that_is_changed_between_epochs(env, torch):
    checkpoints, loader, seen = env.checkpoints({"a": []}), torch.utils.data.DataLoader([1, 2], 2), []
    for loader.collate_fn in checkpoints.loop([sum, max]):
        seen += drain(checkpoints.loop(loader))
    assert seen == [3, 2]
