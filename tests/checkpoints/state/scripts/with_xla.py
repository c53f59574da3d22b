import torch
import torch_xla

from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.state import State
from nbenv._machine.devices import started_frameworks
from tests.checkpoints.state.common import carry_from
from tests.checkpoints.state.scripts import harness


def run_dropout_on_the_device(seed):
    torch.manual_seed(seed)
    torch_xla.manual_seed(seed)
    device = torch_xla.device()
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)).to(device)
    optimizer, total, kept = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), torch.zeros((), device=device), []
    torch_xla.sync()

    def step():
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        total.add_(loss.detach())
        kept.append(loss.detach())
        torch_xla.sync()
        return loss.item()

    def result():
        return [each.tolist() for each in (*model.parameters(), total, torch.stack(kept))]

    return {"model": model, "optimizer": optimizer, "total": total, "kept": kept}, step, result


def check_looking_at_the_generators_starts_nothing():
    assert "torch_xla" not in global_rng.capture()
    assert not started_frameworks.xla_is_started()


def check_a_detached_snapshot_without_frozen_weights():
    def build(seed):
        torch.manual_seed(0)
        base = torch.nn.Linear(64, 64).requires_grad_(False)
        torch.manual_seed(seed)
        return torch.nn.Sequential(base, torch.nn.Linear(64, 1))

    model, on_the_cpu = build(1).to(torch_xla.device()), build(2)
    before = model[1].weight.tolist()
    state = State({"model": model}, trainable_only=True)
    carry_from(state, {"model": on_the_cpu}, meanwhile=model[1].weight.data.zero_)
    assert on_the_cpu[1].weight.tolist() == before


harness.main(globals())
