"""Each launch forks its ranks, which meet over gloo on this machine's loopback. It needs a sandbox, with a folder /small."""

import itertools
import json
import os
import pickle
import signal
import traceback
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import nbenv
from nbenv._checkpoints.state import shards
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Damaged, Misfit
from tests.checkpoints.state.common import restore

STEPS = 6
launches = itertools.count()
torch.set_num_threads(1)
warnings.filterwarnings("error", "nbenv")


def launch(ranks, work, *, exit_code=0):
    """With 0 ranks, it is one process that has no group."""
    meeting, pids = Path(f"meeting-{next(launches)}").absolute(), []
    for rank in range(max(ranks, 1)):
        if not (pid := os.fork()):
            try:
                if ranks:
                    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=ranks)
                work()
                if ranks:
                    dist.barrier()
                os.kill(os.getpid(), -exit_code) if exit_code else os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        pids.append(pid)
    assert {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids} == {exit_code}


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(model):
    return fully_shard(model, mesh=mesh()) if dist.is_initialized() else model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).tolist()


def checkpoints_of(state, folder, **options):
    return nbenv.setup("p", show=False, record=False).checkpoints(state, folder=folder, **options)


class Run:
    """Its sizes are odd, so the ranks' parts are not equal."""

    def __init__(self, seed, wrap=sharded):
        rank = dist.get_rank() if dist.is_initialized() else 0
        torch.manual_seed(seed)
        self.model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Dropout(0.3), torch.nn.Linear(5, 1)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)
        self.own = torch.Generator().manual_seed(10 * seed + rank)
        torch.manual_seed(10 * seed + rank)

    def checkpoints(self, folder):
        return checkpoints_of({"optimizer": self.optimizer, "model": self.model, "own": self.own}, folder, keep=None)

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(8, 4, generator=self.own)).square().mean().backward()
        self.optimizer.step()

    def train(self, folder, first, last):
        checkpoints = self.checkpoints(folder)
        assert checkpoints.restore() == first
        for step in range(first, last):
            self.step()
            checkpoints.save(step + 1)

    def result(self):
        states = [self.optimizer.state[weight] for weight in self.model.parameters()]
        return [*map(whole, self.model.parameters()), *(whole(state[key]) for state in states for key in sorted(state))]


def check_the_resumed_run():
    (resumed := Run(2)).train("fsdp", 4, STEPS)
    unbroken = Run(0)
    for _ in range(STEPS):
        unbroken.step()
    assert resumed.result() == unbroken.result()
    Path(f"result-{dist.get_rank()}").write_text(json.dumps(resumed.result()))


def restores_the_result(wrap=sharded, folder="fsdp"):
    run = Run(3, wrap)
    assert run.checkpoints(folder).restore() == STEPS
    assert run.result() == json.loads(Path("result-0").read_text())
    return run


def check_on_fewer_ranks():
    restores_the_result().step()


def check_on_more_ranks():
    run = restores_the_result()
    dist.all_gather_object(draws := [None] * 3, torch.rand(1, generator=run.own).item())
    assert len(set(draws)) == 3  # the new rank does not repeat rank 0's numbers
    run.step()


def check_without_a_group():
    run = restores_the_result()
    run.checkpoints("whole").save(STEPS)
    run.step()


def check_into_shards_and_across_ddp():
    restores_the_result(folder="whole").step()
    run = restores_the_result(torch.nn.parallel.DistributedDataParallel, "whole")
    run.checkpoints("ddp").save(STEPS)
    dist.barrier()
    restores_the_result(lambda model: model, "ddp")


def check_lone_dtensors():
    def build(value):
        full = torch.arange(12.0).reshape(3, 4) * value
        return [distribute_tensor(full, mesh(), [placement]) for placement in (Shard(0), Shard(1), Replicate())]

    checkpoints_of({"parts": build(1)}, "lone").save(1)
    dist.barrier()
    checkpoints_of({"parts": list(live := build(0))}, "lone").restore()
    assert list(map(whole, live)) == list(map(whole, build(1)))


def check_lora_on_shards():
    def build(base_seed, seed):
        torch.manual_seed(base_seed)
        base = torch.nn.Linear(99, 99).requires_grad_(False)
        torch.manual_seed(seed)
        return sharded(torch.nn.Sequential(base, torch.nn.Linear(99, 1)))

    saved = checkpoints_of({"model": (model := build(0, 1))}, "lora", trainable_only=True).save(1)
    dist.barrier()
    assert sum(file.stat().st_size for file in (saved.path / shards.FOLDER).iterdir()) < 99 * 99
    checkpoints_of({"model": (other := build(0, 2))}, "lora").restore()
    assert list(map(whole, other.parameters())) == list(map(whole, model.parameters()))
    with pytest.raises(nbenv.NbenvError, match="another base"):
        checkpoints_of({"model": build(1, 1)}, "lora").restore()


def check_failures_commit_nothing_and_hang_nobody():
    checkpoints = checkpoints_of({"model": sharded(torch.nn.Linear(400, 400))}, "/small")
    with pytest.raises((nbenv.NbenvError, OSError), match="No space left"):
        checkpoints.save(1)
    dist.barrier()
    assert not list(Path("/small").glob("checkpoint-*"))

    snapshot = State({"model": sharded(torch.nn.Linear(2, 2))}).snapshot()
    assert snapshot.is_sharded
    snapshot.write_own_part() if dist.get_rank() else snapshot.cancel()

    checkpoints = checkpoints_of({"model": sharded(torch.nn.Linear(2, 2))}, "alone")
    checkpoints.save(1)
    if dist.get_rank() == 0:
        shards._WAIT_SECONDS, checkpoints._resumer._exchange._wait = 0.1, 0.1
        with pytest.raises(nbenv.NbenvError, match="every rank has to save"):
            checkpoints.save(2)
        assert checkpoints.latest().step == 1


def check_the_older_fsdp():
    wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    (unbroken := Run(0, wrap)).train("older", 0, 2)
    unbroken.step()
    dist.barrier()
    (resumed := Run(1, wrap)).train("older", 2, 3)
    assert list(map(whole, resumed.model.parameters())) == list(map(whole, unbroken.model.parameters()))
    with pytest.raises(TypeError, match="Put that model in the state too"):
        State({"optimizer": resumed.optimizer})
    with pytest.raises(TypeError, match="fully_shard"):
        Run(0, partial(wrap, use_orig_params=True)).checkpoints("older")
    objects = {"model": resumed.model, "optimizer": resumed.optimizer}
    with pytest.raises(Misfit, match="only rank 0's part"):  # as release 0.2 saved it
        State(objects).put_back({name: each.state_dict() for name, each in objects.items()})
    FullyShardedDataParallel.set_state_dict_type(resumed.model, StateDictType.LOCAL_STATE_DICT)
    with pytest.raises(TypeError, match="ShardedTensor"):
        State({"model": resumed.model}).snapshot()


def check_what_release_0_2_saved():
    """It gave rank 0's state_dict() to torch.save."""
    weight = torch.arange(4.0)
    for name, placement in ("one-shard", Shard(0)), ("replicated", Replicate()):
        tensor = distribute_tensor(weight, mesh(), [placement])
        if dist.get_rank() == 0:
            Path(name).mkdir()
            torch.save({"w": [tensor]}, f"{name}/nbenv-state.pt")
    dist.barrier()
    check_old_checkpoints()


def check_old_checkpoints():
    with pytest.raises(Misfit, match="only rank 0's part"):
        restore({"w": []}, Path("one-shard"))
    restore({"w": (whole_one := [])}, Path("replicated"))
    assert whole_one[0].tolist() == [0, 1, 2, 3]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def check_damaged_shards():
    folder, state = Path(f"p/model/fsdp/checkpoint-{STEPS}"), State({"model": Run(0).model})
    os.truncate(next(folder.glob("*/__1_0.distcp")), 10)
    with pytest.raises(Damaged, match="nbenv-shards"):
        state.read(folder)
    (folder / shards.FOLDER / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(Damaged, match="not plain data"):
        state.read(folder)
    assert not os.path.exists("ran")


def in_turn(*checks):
    def work():
        for check in checks:
            check()
            os.write(1, f"passed {check.__name__}\n".encode())  # in one piece, since the ranks share the pipe

    return work


assert os.system("mount -t tmpfs -o size=64k none /small") == 0
launch(2, lambda: Run(0).train("fsdp", 0, 2), exit_code=-signal.SIGKILL)
launch(2, lambda: Run(1).train("fsdp", 2, 4), exit_code=-signal.SIGKILL)
launch(
    2,
    in_turn(
        check_the_resumed_run,
        check_lone_dtensors,
        check_lora_on_shards,
        check_the_older_fsdp,
        check_what_release_0_2_saved,
    ),
)
launch(1, in_turn(check_on_fewer_ranks))
launch(3, in_turn(check_on_more_ranks))
launch(0, in_turn(check_without_a_group, check_old_checkpoints, check_damaged_shards))
launch(2, in_turn(check_into_shards_and_across_ddp, check_failures_commit_nothing_and_hang_nobody))
