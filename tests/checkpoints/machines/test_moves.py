"""A run that is killed on one machine, and goes on with another's scaler, optimizer, compiler, workers or device.

torch_xla's CPU device is the real second device. A scale that is a power of two changes no result, so each moved run
must end as an unbroken one does.
"""

import ast

import pytest

from tests.checkpoints.conftest import serving

pytestmark = pytest.mark.full
programs = serving("import numpy, torch, torch._dynamo, accelerate", needed=("torch", "accelerate"))
with_xla = serving(
    "import numpy, torch, torch._dynamo, torch_xla", interpreter="xla", PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1"
)

START = """
import copy, os, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
use_gpu = os.environ["MACHINE"] == "gpu"
torch.manual_seed(0)
X = torch.randn(24, 4); Y = X.sum(1, keepdim=True)
def network(): return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
def numbers(*tensors): return [x for each in tensors for x in each.detach().flatten().tolist()]
"""
SWITCHED = """
model = network()
optimizer = torch.optim.Adam(model.parameters(), 0.05, fused=use_gpu, foreach=not use_gpu)
model = torch.compile(model, backend="eager") if use_gpu else model
loader = DataLoader(TensorDataset(X, Y), 6, shuffle=True, num_workers=2 * use_gpu)
"""
CHECK = """
group = optimizer.param_groups[0]
assert (group["fused"], group["foreach"]) == (use_gpu, not use_gpu)
result = numbers(*model.parameters())
"""
STEPS = """
for epoch in loop(range(3)):
    for number, (x, y) in enumerate(loop(loader)):
        print("tick")
        scaler.scale((model(x) - y).square().mean()).backward()
        if number % 2:
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
assert scaler.is_enabled() == use_gpu
"""
SCALER = 'scaler = torch.amp.GradScaler("cpu", enabled=use_gpu, growth_interval=2)\n'
MOVED = {
    "a scaler, between two batches that add up": SWITCHED + SCALER + "loop = env.loop" + STEPS + CHECK,
    "a named state": SWITCHED
    + SCALER
    + 'loop = env.checkpoints({"model": model, "optimizer": optimizer, "scaler": scaler}).loop'
    + STEPS
    + CHECK,
    "a scaler or None, in a function": SWITCHED
    + """
scaler = torch.amp.GradScaler("cpu") if use_gpu else None
def train(model, scaler):
    use_amp = scaler is not None
    for number, (x, y) in enumerate(env.loop(loader)):
        print("tick")
        assert use_amp == use_gpu == (scaler is not None)
        loss = (model(x) - y).square().mean()
        (scaler.scale(loss) if use_amp else loss).backward()
        if number % 2:
            (scaler.step(optimizer), scaler.update()) if use_amp else optimizer.step()
            optimizer.zero_grad()
for epoch in env.loop(range(3)):
    train(model, scaler)
"""
    + CHECK,
    "all made for each fold": """
for fold in env.loop(range(3)):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.05, fused=use_gpu, foreach=not use_gpu)
    scaler = torch.amp.GradScaler("cpu", enabled=use_gpu)
    for number in env.loop(range(4)):
        print("tick")
        assert (scaler.is_enabled(), optimizer.param_groups[0]["fused"]) == (use_gpu, use_gpu)
        scaler.scale((model(X[number::4]) - Y[number::4]).square().mean()).backward()
        if number % 2:
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    kept = numbers(*model.parameters()) + (kept if fold else [])
result = kept
""",
    "accelerate": """
import accelerate
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
accelerator.scaler = torch.amp.GradScaler("cpu") if use_gpu else None  # as mixed_precision="fp16" has it on a GPU
model = network()
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05), DataLoader(TensorDataset(X, Y), 6))
for epoch in env.loop(range(3)):
    for x, y in env.loop(loader):
        print("tick")
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - y).square().mean()); optimizer.step(); optimizer.zero_grad()
result = numbers(*model.parameters())
""",
}
BY_HAND = (
    START
    + SWITCHED
    + SCALER
    + """
state = {"model": model, "optimizer": optimizer} | ({"scaler": scaler} if use_gpu or always else {})
checkpoints = env.checkpoints(state)
for step in range(checkpoints.restore(), 12):
    print("tick")
    scaler.scale((model(X) - Y).square().mean()).backward()
    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
    checkpoints.save(step + 1)
"""
    + CHECK
)


def on(machine):
    return f"import os; os.environ['MACHINE'] = {machine!r}"


def require_the_same_end(programs, code, machines, *, is_plain=True):
    """Kills a run on each machine but the last, at the fourth of twelve ticks."""
    unbroken, folder = programs.run(code, is_plain=is_plain, before=on("cpu")), programs.new_folder()
    assert unbroken.result, unbroken.error
    for number, machine in enumerate(machines, 1):
        last = programs.run(code, folder, kill=4 if number < len(machines) else None, before=on(machine))
        assert not last.error, f"on machine {number}: {last.error}"
        assert "new run" not in last.said
    assert last.ticks == 12 - 3 * (len(machines) - 1)
    assert ast.literal_eval(last.result) == pytest.approx(ast.literal_eval(unbroken.result), abs=1e-4)


@pytest.mark.parametrize("machines", ["cpu gpu cpu", "gpu cpu gpu"])
@pytest.mark.parametrize("name", MOVED)
def test_a_loop_has_the_switches_of_the_machine_that_it_is_on(programs, name, machines):
    require_the_same_end(programs, START + MOVED[name], machines.split())


@pytest.mark.parametrize("machines", ["cpu gpu cpu", "gpu cpu gpu"])
@pytest.mark.parametrize("has_a_scaler_everywhere", [True, False])
def test_so_has_a_state(programs, machines, has_a_scaler_everywhere):
    require_the_same_end(programs, f"always = {has_a_scaler_everywhere}\n{BY_HAND}", machines.split(), is_plain=False)


def test_the_precision_of_the_weights_is_the_machines(programs):
    code = (
        START
        + """
model = network().to(torch.bfloat16 if use_gpu else torch.float32); model[0].requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 0.05)
for step in env.loop(range(6)):
    print("tick"); model(X.to(model[0].weight.dtype)).square().mean().backward()
    if step % 2: optimizer.step(); optimizer.zero_grad()
result = {each.dtype for each in (*model.parameters(), optimizer.state[model[2].bias]["exp_avg"])}
"""
    )
    folder = programs.new_folder()
    programs.run(code, folder, kill=4, before=on("cpu"))
    assert programs.run(code, folder, before=on("gpu"))[:3] == ("{torch.bfloat16}", "", 3)


def test_on_the_same_machine_an_optimizers_state_keeps_its_types(programs):
    code = (
        START
        + """
warmth = nn.Parameter(torch.ones((), dtype=torch.float64)); optimizer = torch.optim.NAdam([warmth], 0.1)
for step in env.loop(range(4)):
    print("tick"); optimizer.zero_grad(); warmth.square().backward(); optimizer.step()
result = warmth.item(), [each.dtype for each in optimizer.state[warmth].values()]
"""
    )
    programs.require_exact(code, [3], before=on("cpu"))


def test_gradients_that_may_belong_to_either_of_two_scalers_are_dropped(programs):
    code = (
        START
        + """
pairs = [(nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", scale, enabled=use_gpu)) for scale in (2.0, 8.0)]
for step in env.loop(range(4)):
    print("tick")
    for weight, scaler in pairs: scaler.scale(weight.sum()).backward()
result = [weight.grad.item() / scaler.get_scale() for weight, scaler in pairs]
"""
    )
    programs.require_exact(code, [4], before=on("gpu"))
    programs.run(code, folder := programs.new_folder(), kill=4, before=on("gpu"))
    assert programs.run(code, folder, before=on("cpu")).result == "[1.0, 1.0]"


def test_a_state_has_the_scaler_that_accelerate_keeps(programs):
    code = (
        START
        + """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
model = network()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
checkpoints = env.checkpoints({"model": model, "optimizer": optimizer})
for step in range(checkpoints.restore(), 6):
    print("tick"); accelerator.backward(model(X).square().mean()); optimizer.step(); optimizer.zero_grad()
    checkpoints.save(step + 1)
result = accelerator.scaler.get_scale()
"""
    )
    folder = programs.new_folder()
    programs.run(code, folder, kill=4, before=on("gpu"))
    assert programs.run(code, folder, before=on("gpu"))[:3] == (repr(2.0**19), "", 3)


ON_A_DEVICE = (
    START
    + """
import torch_xla
device = torch_xla.device() if use_gpu else torch.device("cpu")
model, warmth = network().to(device), nn.Parameter(torch.ones((), device=device))
optimizer = torch.optim.Adam([*model.parameters(), warmth], 0.05)
seeds = []
loader, losses, log, hidden = DataLoader(TensorDataset(X, Y), 6, shuffle=True), [], {"outputs": []}, None
def train(model):
    global hidden
    place, total = next(model.parameters()).device, 0
    for number, (x, y) in enumerate(env.loop(loader)):
        print("tick")
        x, y = x.to(place), y.to(place)
        output = warmth * model(x) + (0 if hidden is None else hidden[0] / 9)
        loss = (output - y).square().mean(); loss.backward()
        if number % 2: optimizer.step(); optimizer.zero_grad()
        hidden = (output.detach(),); total += loss.detach(); losses.append(loss.detach())
        seeds.append(torch.get_rng_state()); torch.set_rng_state(seeds[-2:][0]); torch.set_rng_state(seeds[-1])
        fetched = output.detach().cpu(); log["outputs"].append(fetched)
        if use_gpu: torch_xla.sync()
    return total.item()
totals = []
for epoch in env.loop(range(3)):
    totals.append(train(model))
assert {each.device for each in losses} == {device} and {each.device.type for each in log["outputs"]} == {"cpu"}
assert {each["step"].device.type for each in optimizer.state.values()} == {"cpu"}
result = numbers(*model.parameters(), warmth, torch.stack(losses), torch.cat(log["outputs"])) + totals
"""
)


def test_the_tensors_that_a_loop_has_made_follow_it_to_a_device_and_back(with_xla):
    require_the_same_end(with_xla, ON_A_DEVICE, ["cpu", "gpu", "cpu", "gpu"])


def test_a_loader_under_another_default_device(with_xla):
    with_xla.require_exact(
        START
        + """
import torch_xla
torch.set_default_device(torch_xla.device())
model, seen = network(), []; torch_xla.sync()
for epoch in env.loop(range(2)):
    for x in env.loop(DataLoader(list(range(8)), 2, collate_fn=list)):
        print("tick"); seen.append(model(torch.rand(4) * x[0]).item()); torch_xla.sync()
result = seen
""",
        [3, 4],
        before=on("gpu") + "; import torch_xla; torch_xla.manual_seed(0)",
    )
