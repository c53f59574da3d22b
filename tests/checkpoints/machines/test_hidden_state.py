"""What a machine keeps outside a run's objects. The GPUs are stand-ins that follow torch's own source."""

import contextlib

import pytest

from nbenv._checkpoints.state import global_rng
from tests.rig import needs

pytestmark = pytest.mark.full


def test_apples_generator_comes_back_though_env_device_was_never_asked(env, torch, monkeypatch):
    state = torch.zeros(8, dtype=torch.uint8)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 512)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device="mps": state.clone())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda new, device="mps": state.copy_(new))

    def draw():
        torch.mps.set_rng_state(torch.mps.get_rng_state() + 1)
        return int(torch.mps.get_rng_state()[0])

    def train(stop_at):
        state.zero_()
        seen = []
        for _ in env.loop(range(2), every=0, ignore=["stop_at", "draw"]):
            of_the_epoch = draw()
            for _ in env.loop(range(2)):
                if len(seen) == stop_at:
                    raise InterruptedError
                seen.append((of_the_epoch, draw()))
        return seen

    with contextlib.suppress(InterruptedError):
        train(3)
    assert train(None) == [(1, 2), (1, 3), (4, 5), (4, 6)]
    assert "mps" in global_rng.capture()["torch"]


@pytest.mark.parametrize(
    ("layers", "dropout", "has_cudnn", "is_said"), [(2, 0.1, True, True), (2, 0, True, False), (2, 0.1, False, False)]
)
def test_a_resume_says_that_cudnns_dropout_is_not_saved(
    env, torch, said, monkeypatch, layers, dropout, has_cudnn, is_said
):
    model = torch.nn.LSTM(2, 2, layers, dropout=dropout)
    by_hand = env.checkpoints({"model": model}, folder="by hand")
    by_hand.save(1)
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", has_cudnn)

    def train(stop_at):
        for step in env.loop(range(3), every=0, ignore=["stop_at"]):
            if step == stop_at:
                raise InterruptedError
            model.weight_ih_l0.data += 1

    with contextlib.suppress(InterruptedError):
        train(1)
    assert "cuDNN" not in said()
    train(None)
    assert ("cuDNN draws the dropout inside your LSTM" in said()) == is_said
    by_hand.restore()
    assert ("cuDNN draws the dropout inside your LSTM" in said()) == is_said


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_that_another_process_has_forked_end_with_the_script(machine, method):
    needs.module("torch")
    needs.linux()
    (script := machine.cwd / "train.py").write_text(f"""
import torch, nbenv
if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True, multiprocessing_context={method!r})
    for batch in nbenv.setup("p", show=False, record=False).loop(loader):
        [worker] = torch.multiprocessing.active_children()
    worker.terminate()  # as Python does at its exit, before it waits for each
    worker.join(10)
    print("ended" if worker.exitcode is not None else "hangs")
    worker.kill()
""")
    assert machine.process(str(script)).stdout == "ended\n"
