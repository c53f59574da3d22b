"""A loop that release 0.3 has saved goes on at its position, and the rest of its epoch sees each other sample once."""

import tarfile

import pytest

from tests.release.projects.loops_0_3 import EPOCHS, RUNS, SAMPLES, STOPPED_AT
from tests.rig import needs
from tests.rig.envs import REPO


@pytest.mark.full
def test_each_epoch_has_each_sample_once(machine):
    for module in ("torch", "accelerate", "jax"):
        needs.module(module)
    with tarfile.open(REPO / "tests/data/loops-of-0.3.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(machine.cwd)
    code = """
        from tests.release.projects.loops_0_3 import RUNS
        tell([run(nbenv.setup("loops", show=False), None) for run in RUNS])
    """
    resumed = machine.run(code)
    said = machine.last.stderr
    assert (said.count("Resumed at iteration 2 of 3"), said.count("Warning: nbenv")) == (len(RUNS), 0), said
    for seen in resumed:
        epochs = [sorted(seen[start : start + SAMPLES]) for start in range(0, len(seen), SAMPLES)]
        assert epochs == [list(range(SAMPLES))] * EPOCHS
        assert seen[:STOPPED_AT] != sorted(seen[:STOPPED_AT])
    assert machine.run(code) == resumed
    assert machine.last.stderr.count("Nothing is left to do") == len(RUNS) + 1
