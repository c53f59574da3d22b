"""The hint for a worker that dies, in real kernels. The count of kills for lack of RAM is a made-up file."""

import pytest

from tests.rig import needs
from tests.rig.tree import write_files

DATASET = """
import os, torch
class Squares(torch.utils.data.Dataset):
    def __init__(self, act=None): self.act = act
    def __len__(self): return 4
    def __getitem__(self, index): return exec(self.act) if self.act else index ** 2
"""
FIRST_CELL = """
import multiprocessing, nbenv, torch
from concurrent.futures import ProcessPoolExecutor
from torch.utils.data import DataLoader, Subset
env = nbenv.setup(show=False)
def load(data, method, **options): return list(DataLoader(data, num_workers=1, multiprocessing_context=method, **options))
"""


@pytest.fixture
def kernel(machine):
    needs.linux()
    needs.module("torch")
    write_files(machine.cwd, {"mine.py": DATASET, "events": "oom_kill 0\n"})
    made = machine.with_variables(CGROUP_MEMORY_EVENTS=str(machine.cwd / "events")).kernel()
    made.run(FIRST_CELL + DATASET + "import mine")
    return made


def hint(kernel, code):
    cell = kernel.attempt(code)
    assert cell.error
    return cell.text


@pytest.mark.full
def test_a_worker_that_starts_afresh_lacks_what_the_notebook_defines(kernel):
    kernel.run("load(Squares(), 'fork')")
    for method in ("spawn", "forkserver"):
        told = hint(kernel, f"load(Subset(Squares(), [0, 1]), {method!r})")
        assert f"({method}), so they do not have `Squares`, which this notebook defines." in told
    assert "do not have a lambda" in hint(kernel, "load(mine.Squares(), 'spawn', collate_fn=lambda batch: batch)")
    kernel.run("load(mine.Squares(), 'spawn')")  # as the hint advises
    assert not hint(kernel, "load(mine.Squares('os._exit(1)'), 'spawn')")
    assert not hint(kernel, "load(Squares('os._exit(1)'), 'fork')")


@pytest.mark.full
def test_so_does_a_pools(kernel):
    kernel.run("def double(x): return 2 * x\ndef leave(x): os._exit(1)")
    pool = "with ProcessPoolExecutor(1, multiprocessing.get_context({!r})) as pool:\n    list(pool.map({}, [1]))"
    assert "do not have `double`" in hint(kernel, pool.format("spawn", "double"))
    each = "[pool.submit(double, n) for n in range(2)][0].result()"
    assert "`double`" in hint(kernel, pool.format("spawn", "f").replace("list(pool.map(f, [1]))", each))
    assert not hint(kernel, "list(map(double, [1]))\n" + pool.format("spawn", "os._exit"))
    assert not hint(kernel, pool.format("fork", "leave"))


@pytest.mark.full
def test_a_killed_worker_lacked_ram_only_if_the_system_says_so(kernel):
    counts = "open('events', 'w').write('oom_kill 1'); "
    killed = 'load(Squares("{}os.kill(os.getpid(), {})"), "fork")'
    assert "lack of RAM" in hint(kernel, killed.format(counts, 9))
    assert not hint(kernel, killed.format("", 9))  # that count is an earlier cell's
    assert "/dev/shm" in hint(kernel, killed.format("", 7))


@pytest.mark.full
def test_a_forked_worker_cannot_use_the_gpu(kernel):
    """torch itself raises this, once it is told that its parent had started CUDA."""
    forked = "torch.cuda._is_in_bad_fork = lambda: True; torch.cuda.init()"
    assert "cannot use the GPU" in hint(kernel, f"load(Squares({forked!r}), 'fork')")
    assert not hint(kernel, "load(Squares('1 / 0'), 'fork')")
