"""Loops that release 0.3 left in the middle of an epoch. It ran this file to write tests/data/loops-of-0.3.tar.xz."""

import random
import tarfile

import nbenv

SAMPLES, EPOCHS, STOPPED_AT = 600, 3, 900  # the last is half way through the second epoch


def epochs_over(checkpoints, seen, until, batches_of, **options):
    for _ in checkpoints.loop(range(EPOCHS), every=0 if until else "1h", progress=False, **options):
        for batch in checkpoints.loop(batches_of(), every="1h", progress=False):
            if len(seen) == until:
                raise InterruptedError
            seen += [int(sample) for sample in batch]
            if len(seen) == STOPPED_AT:
                checkpoints.score(0)
    return seen


def with_a_loader(env, until, *, folder="loader", wrap=lambda loader: loader, **options):
    import torch

    loader = wrap(torch.utils.data.DataLoader(range(SAMPLES), 1, shuffle=True, **options))
    return epochs_over(env.checkpoints({"seen": (seen := [])}, folder=folder, keep=1), seen, until, lambda: loader)


def with_workers(env, until):
    return with_a_loader(env, until, folder="workers", num_workers=2)


def with_accelerate(env, until):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    return with_a_loader(env, until, folder="accelerate", wrap=accelerator.prepare)


def with_a_key(env, until):
    import jax

    def batches():
        run["key"], key = jax.random.split(run["key"])
        return jax.random.permutation(key, SAMPLES).reshape(-1, 100)

    run = {"key": jax.random.key(0)}
    return epochs_over(env.checkpoints({"seen": (seen := []), "run": run}, folder="key", keep=1), seen, until, batches)


def after_another_loop(env, until):
    def batches():
        order = dice.sample(range(SAMPLES), SAMPLES)
        return (order[start : start + 100] for start in range(0, SAMPLES, 100))

    dice, first = random.Random(), []
    checkpoints = env.checkpoints({"seen": (seen := []), "dice": dice, "first": first}, folder="second", keep=1)
    for number in checkpoints.loop(range(2), name="first", progress=False):
        assert until, "the first loop has run again"
        first.append(number)
    assert first == [0, 1]
    return epochs_over(checkpoints, seen, until, batches, name="second")


RUNS = (with_a_loader, with_workers, with_accelerate, with_a_key, after_another_loop)

if __name__ == "__main__":
    for run in RUNS:
        try:
            run(nbenv.setup("loops", show=False, record=False), STOPPED_AT)
        except InterruptedError:
            continue
    with tarfile.open("loops-of-0.3.tar.xz", "w:xz") as archive:
        archive.add("loops/model")
