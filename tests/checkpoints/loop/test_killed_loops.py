"""Real runs in `loop()` that are killed end exactly as unbroken ones do."""

import json

import pytest

from tests.rig import needs

# A fork is a new process that has not paid for the imports again. None has run the framework before it forks.
RUNTIMES = """
import logging, shutil, signal, traceback
def on_a_new_runtime(name, doom):
    for local in ("/content/logs", *Path(os.environ["TMPDIR"]).glob("nbenv-*")):
        shutil.rmtree(local, ignore_errors=True)
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    try:
        os.setpgid(0, 0)
        iterations = logging.Filter()  # which no loop restores, or takes for an edit
        iterations.count, iterations.doom = 0, doom
        def in_iteration(*place):
            iterations.count += 1
            if list(place) == iterations.doom:
                os.killpg(0, signal.SIGKILL)  # the last save may be anywhere on its way to Drive
        env = nbenv.setup(name, show=False)
        assert env.paths.model.is_relative_to("/content/drive")
        tell([train(env, in_iteration), iterations.count])
        os._exit(0)
    finally:
        traceback.print_exc(); os._exit(1)
from google.colab import drive
drive.start_daemon("/content/drive")
tell([on_a_new_runtime("unbroken", None), *(on_a_new_runtime("broken", doom) for doom in [*DOOMS, None])])
"""

TORCH = """
import random, numpy, torch, torch._dynamo
class Noisy:
    def __len__(self): return 16
    def __getitem__(self, index): return torch.full([8], index / 16) + torch.randn(8) * random.random() + numpy.random.rand()
def train(env, in_iteration):
    torch.set_num_threads(1); torch.manual_seed(0); random.seed(0); numpy.random.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2)
    checkpoints = env.checkpoints(dict(model=model, optimizer=optimizer, schedule=schedule, losses=losses), best="min")
    for epoch in checkpoints.loop(range(3), every=0):
        for number, x in enumerate(checkpoints.loop(loader)):
            in_iteration(epoch, number)
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            if number % 2:
                optimizer.step(); optimizer.zero_grad()
            losses.append(loss.item())
        schedule.step()
        checkpoints.score(losses[-1])
    return losses, [value.tolist() for value in model.state_dict().values()], checkpoints.best().step
"""

JAX = """
os.environ.update(JAX_COMPILATION_CACHE_DIR=os.environ["HOME"], JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
import jax, jax.numpy as jnp, optax
def train(env, in_iteration):
    x, adam = jax.random.normal(jax.random.key(1), (16, 8)), optax.adam(0.05)
    run, losses = {"weights": jnp.zeros(8), "key": jax.random.key(0)}, []
    run["adam"] = adam.init(run["weights"])
    def step(weights, state, batch, key):
        noisy = batch * jax.random.bernoulli(key, 0.8, batch.shape)
        loss, slope = jax.value_and_grad(lambda weights: jnp.mean((noisy @ weights - batch.sum(1)) ** 2))(weights)
        change, state = adam.update(slope, state)
        return weights + change, state, loss
    step, checkpoints = jax.jit(step, donate_argnums=(0, 1)), env.checkpoints({"run": run, "losses": losses})
    for epoch in checkpoints.loop(range(3), every=0):
        run["key"], shuffle = jax.random.split(run["key"])
        order = jax.random.permutation(shuffle, 16).reshape(4, 4)
        for number in checkpoints.loop(range(4)):
            in_iteration(epoch, number)
            run["key"], drop = jax.random.split(run["key"])
            run["weights"], run["adam"], loss = step(run["weights"], run["adam"], x[order[number]], drop)
            losses.append(float(loss))
    return losses, run["weights"].tolist()
"""

NNX = """
os.environ.update(JAX_COMPILATION_CACHE_DIR=os.environ["HOME"], JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
import jax, optax
from flax import nnx
def train(env, in_iteration):
    x, rngs, losses = jax.random.normal(jax.random.key(1), (16, 8)), nnx.Rngs(0), []
    model = nnx.Sequential(nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    @nnx.jit
    def step(model, optimizer, batch):
        loss, slopes = nnx.value_and_grad(lambda model: ((model(batch)[:, 0] - batch.sum(1)) ** 2).mean())(model)
        optimizer.update(model, slopes)
        return loss
    checkpoints = env.checkpoints(dict(model=model, optimizer=optimizer, rngs=rngs, losses=losses))
    for epoch in checkpoints.loop(range(3), every=0):
        for number, rows in enumerate(checkpoints.loop(jax.random.permutation(rngs(), 16).reshape(4, 4))):
            in_iteration(epoch, number)
            losses.append(float(step(model, optimizer, x[rows])))
    return losses, model.layers[1].kernel[...].tolist()
"""

MLX = """
def train(env, in_iteration):
    import mlx.core as mx, mlx.nn as nn, mlx.optimizers
    mx.random.seed(0)
    x, model = mx.random.normal((16, 8)), nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer, losses = mlx.optimizers.Adam(0.05), []
    loss_and_slope = nn.value_and_grad(model, lambda x: ((model(x)[:, 0] - x.sum(1)) ** 2).mean())
    checkpoints = env.checkpoints(dict(model=model, optimizer=optimizer, losses=losses))
    for epoch in checkpoints.loop(range(3), every=0):
        for number, rows in enumerate(checkpoints.loop(mx.random.permutation(16).reshape(4, 4))):
            in_iteration(epoch, number)
            loss, slope = loss_and_slope(x[rows])
            optimizer.update(model, slope)
            losses.append(loss.item())
    return losses, model.layers[1].weight.tolist()
"""

ITEMS = """
import random
def train(env, in_iteration):
    random.seed(0)
    results = []
    for number in env.checkpoints({"results": results}).loop(list(range(12)), every=0):
        in_iteration(*divmod(number, 4))
        results.append(random.random())
    return [results]
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("module", "code"),
    [("torch", TORCH), ("optax", JAX), ("flax", NNX), ("mlx", MLX), ("random", ITEMS)],
    ids=["torch", "JAX", "NNX", "MLX", "items"],
)
def test_on_new_runtimes(machine, module, code):
    needs.module(module)
    dooms = [[0, 3], [1, 0], [1, 3], [2, 1]] if module in ("torch", "mlx", "random") else [[1, 0], [1, 3]]
    statuses = machine.as_colab().run(f"DOOMS = {dooms}\n" + code + RUNTIMES)
    assert statuses == [0, *[9] * len(dooms), 0], machine.last.stderr
    (unbroken, all_iterations), (resumed, last_iterations), _ = machine.told(machine.last)
    epoch, batch = dooms[-1]
    assert resumed == unbroken
    assert len(set(unbroken[0])) == all_iterations == 12
    assert last_iterations <= 12 - 4 * epoch - batch + 1
    assert "Warning" not in machine.last.stderr


RANKS = """
import contextlib, signal, time, traceback, torch, torch._dynamo, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
def train(name, rank, how, doom):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting-{len(statuses)}", rank=rank, world_size=2)
    env = nbenv.setup(name, show=False)
    torch.set_num_threads(1); torch.manual_seed(0)
    x, model = torch.randn(32, 8), torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 600))
    model = fully_shard(model) if how == "FSDP" else torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    loader = torch.utils.data.DataLoader(x, 4, sampler=torch.utils.data.DistributedSampler(x))
    own, state = {}, dict(model=model, optimizer=optimizer, losses=losses)
    checkpoints = env.checkpoints(state if how == "signal" else None, best="min", ignore="doom")
    # Only rank 0's clock says that a save is due.
    for epoch in checkpoints.loop(range(3), every="1h" if rank or how == "signal" else 0):
        loader.sampler.set_epoch(epoch)
        for number, batch in enumerate(checkpoints.loop(loader)):
            if [epoch, number] == doom and (rank or how != "signal"):
                os.kill(os.getpid(), signal.SIGTERM if how == "signal" else signal.SIGKILL)
            with model.no_sync() if how == "DDP" and number % 2 == 0 else contextlib.nullcontext():
                (loss := model(batch).square().mean()).backward()
            if number % 2:
                optimizer.step(); optimizer.zero_grad()
            losses.append(loss.item())
            own[f"{rank} {epoch}"] = number
            if how == "uneven" and rank:
                break
        if rank == 0:
            checkpoints.score(losses[-1])
    weights = [(each.full_tensor() if how == "FSDP" else each).tolist() for each in model.parameters()]
    return losses, own, weights, checkpoints.best().step
def launch(name, how, doom=None):
    pids = []
    for rank in (0, 1):
        if not (pid := os.fork()):
            try:
                Path(f"{name}-{how}-{rank}.json").write_text(json.dumps(train(f"{name}-{how}", rank, how, doom)))
                dist.barrier(); os._exit(0)
            finally:
                traceback.print_exc(); os._exit(1)
        pids.append(pid)
    statuses.append([os.waitpid(pid, 0)[1] for pid in pids])
statuses = []
for how in ("DDP", "FSDP", "signal"):
    launch("unbroken", how); launch("broken", how, [1, 1]); launch("broken", how, [2, 3]); launch("broken", how)
launch("x", "uneven")
tell(statuses)
"""


@pytest.mark.full
def test_two_ranks(machine):
    needs.module("torch")
    statuses = machine.with_files().run(RANKS)
    killed, warned = [[0, 0], [9, 9], [9, 9], [0, 0]], [[0, 0], [256, 15], [256, 15], [0, 0]]
    assert statuses == [*killed, *killed, *warned, [256, 256]], machine.last.stderr
    for how in ("DDP", "FSDP", "signal"):
        unbroken, broken = (
            [json.loads((machine.cwd / f"{name}-{how}-{rank}.json").read_text()) for rank in (0, 1)]
            for name in ("unbroken", "broken")
        )
        assert broken == unbroken
        assert unbroken[0][0] != unbroken[1][0]
    assert "Resumed at epoch 2 of 3, batch 3 of 4" in machine.last.stderr
    assert machine.last.stderr.count("ranks are out of step") == 2
    assert machine.last.stderr.count("Resumed at") + machine.last.stderr.count("Nothing is left") == 6
    assert "nbenv: Step" not in machine.last.stderr
