"""Real torch_xla on several CPU devices. `launch()` runs those as threads, as it does the two cores of an older TPU."""

import json

import pytest

from tests.checkpoints.conftest import serving

pytestmark = pytest.mark.full
with_xla = serving("import numpy, torch, torch_xla", interpreter="xla", PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")

SCRIPT = """
import json, os, signal, sys, threading
from pathlib import Path
import torch, torch_xla, nbenv

how, folder, doom = sys.argv[1], sys.argv[2], int(sys.argv[3])
meeting = threading.Barrier(3)

def tick(step):
    meeting.wait()  # where the ranks would add up their gradients
    if step == doom:
        nbenv._session.current_registry().finish_save()
        meeting.wait()
        os.kill(os.getpid(), signal.SIGKILL)

def train(rank):
    env, device = nbenv.setup("p", show=False, record=False), torch_xla.device()
    torch_xla.manual_seed(rank + 1)
    weights, seen, steps = torch.zeros(4, device=device, requires_grad=True), [], []
    optimizer, order = torch.optim.SGD([weights], 0.1, momentum=0.5), torch.Generator().manual_seed(rank)
    def step(item):
        (torch.nn.functional.dropout(weights + 1) - item).square().sum().backward()
        optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
    if how == "by hand":
        checkpoints = env.checkpoints({"order": order, "seen": []}, folder=folder)
        for number in range(checkpoints.restore(), 8):
            tick(number); steps.append(number)
            seen.append([torch.rand(1, generator=order).item(), torch.rand(1, device=device).item()]); torch_xla.sync()
            checkpoints.save(number + 1)
        result = seen[-2:]
    else:
        loop = (lambda items, **_: items) if how == "plain" else env.checkpoints(folder=folder).loop
        for epoch in loop(range(2), every=0, ignore=["steps", "doom"]):
            for item in loop((torch.randperm(4, generator=order) + 10 * rank).tolist()):
                tick(len(seen)); steps.append(item); seen.append(item); step(item)
        result = [seen, weights.tolist()]
    Path(f"{folder}-{rank}.json").write_text(json.dumps([result, len(steps)]))

if __name__ == "__main__":
    torch_xla.launch(train)
"""


def with_three_devices(machine, script):
    (machine.cwd / "train.py").write_text(script)
    return machine.with_xla().with_variables(CPU_NUM_DEVICES="3")


@pytest.mark.parametrize(("how", "unbroken"), [("loops", "plain"), ("by hand", "by hand")])
def test_each_rank_gets_its_own_position_and_generators(machine, how, unbroken):
    def launch(how, folder, doom=-1):
        done = with_three_devices(machine, SCRIPT).process("train.py", how, folder, str(doom))
        assert (done.returncode == 0) == (doom < 0), done.stderr
        files = [next(machine.cwd.glob(f"{folder}-{rank}.json"), None) for rank in range(3)]
        return [json.loads(file.read_text()) for file in files if file]

    expected = [result for result, _ in launch(unbroken, "unbroken")]
    assert launch(how, "broken", 6) == []
    assert launch(how, "broken") == [[result, 2] for result in expected]
    assert len(set(map(repr, expected))) == 3


def test_a_rank_that_raises_leaves_no_other_waiting(machine):
    failing = SCRIPT.replace("seen.append(item);", "seen.append(item / (rank - 1));")
    done = with_three_devices(machine, failing).process("train.py", "loops", "broken", "-1")
    assert "Rank 1 has left the loop with an error" in done.stderr


MODEL = """
import torch, torch_xla
from torch_xla.debug import metrics
torch.manual_seed(0); torch_xla.manual_seed(0); device = torch_xla.device()
model = torch.nn.Sequential(*(layer for _ in range(10) for layer in (torch.nn.Linear(4, 4), torch.nn.Dropout(0.1)))).to(device)
optimizer = torch.optim.Adam(model.parameters())
def step():
    optimizer.zero_grad(); model(torch.ones(4, device=device)).sum().backward(); optimizer.step()
def counts(): return [(metrics.metric_data(name) or [0])[0] for name in ("ExecuteTime", "TransferFromDeviceTime")]
"""


@pytest.mark.parametrize(
    "saving",
    [
        'checkpoints = env.checkpoints({"model": model, "optimizer": optimizer}); step(); metrics.clear_all(); checkpoints.save(1)',
        "for number in env.loop([1]): step(); metrics.clear_all()",
    ],
    ids=["by hand", "a loop"],
)
def test_a_save_of_sixty_tensors_is_one_graph_and_one_transfer(with_xla, saving):
    outcome = with_xla.run(f"{MODEL}{saving}\nresult = counts()")
    assert (outcome.error, outcome.result) == ("", "[1, 2]")  # the other transfer is that of the seed


def test_dropout_where_the_step_ends_only_as_the_next_batch_is_fetched(with_xla):
    loop = """
for number in env.loop(range(4)):
    print("tick"); torch_xla.sync(); step()
result = [each.tolist() for each in model.parameters()]"""
    with_xla.require_exact(MODEL + loop, [3])


def test_a_loader_that_brings_the_batches_to_the_device(with_xla):
    loop = """
from torch_xla.distributed.parallel_loader import MpDeviceLoader
loader = MpDeviceLoader(torch.utils.data.DataLoader(torch.rand(3, 4)), device)
for epoch in env.loop(range(3)):
    print("tick")
    for batch in loader: step()
result = [each.tolist() for each in model.parameters()]"""
    with_xla.require_exact(MODEL + loop, [3])
