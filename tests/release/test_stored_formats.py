"""What releases leave on users' disks, written out by hand. Every later release must still read it."""

import dataclasses
import json
import math
import random
import shutil
from collections import deque
from pathlib import Path

import pytest

import nbenv
from tests.rig import needs
from tests.rig.tree import write_files

WORK = ".nbenv-save-0a1b2c3d-4242-9f8e7d6c"


def test_a_project_is_found_where_it_was_left(here):
    files = {"data/set.csv": "1", "model/small/last.pt": "2", "logs/train.log": "3"}
    write_files(here / "course/week1", files)
    paths = nbenv.setup("course/week1", model="small", show=False).paths
    found = (paths.data / "set.csv", paths.model / "last.pt", paths.logs / "train.log")
    assert [file.read_text() for file in found] == ["1", "2", "3"]


def test_a_folder_that_a_killed_save_had_moved_aside_is_put_back(here):
    write_files(
        here / "mnist/model",
        {f"run/{WORK}/old/best/w": "old", f"run/{WORK}/new/best/w": "new", ".nbenv-swap-9f8e7d6c": f"run/{WORK}"},
    )
    model = nbenv.setup("mnist", show=False).paths.model
    assert (model / "run/best/w").read_text() == "old"
    assert [path.name for path in model.iterdir()] == ["run"]


def test_content_that_was_kept_after_a_failed_save_is_never_swept(here):
    write_files(here, {".nbenv-kept-9f8e7d6c/last.pt": "precious"})
    with nbenv.saving(here / "last.pt") as tmp:
        tmp.write_text("later")
    assert (here / ".nbenv-kept-9f8e7d6c/last.pt").read_text() == "precious"


def test_log_copies_are_restored_and_left_untouched(colab):
    files = {"loss.csv": "1\n", "loss.csv.earlier-1": "0\n", ".nbenv-copy-4242": "half"}
    runtime = colab.my_drive / "Colab Notebooks/mnist/logs/20260102-030405-0a1b2c"
    write_files(runtime, files)
    assert colab.run("""
        __import__("google.colab.drive").colab.drive.start_daemon("/content/drive")
        env = nbenv.setup("mnist", show=False); env.restore_logs(); env.sync()
        tell({path.name: path.read_text() for path in env.paths.logs.glob("[!.]*")})
    """) == {"loss.csv": "1\n"}
    assert {path.name: path.read_text() for path in runtime.iterdir()} == files


def test_a_checkpoint_in_format_1(here):
    pickled = "(dS'losses'\n(lF0.5\na(dS'__nbenv__'\nS'bytes'\nsS'value'\nS'ff'\nsas."
    manifest = {"format": 1, "step": 4, "metric": "-inf", "best": "min", "saved": "2026-01-02T03:04:05Z"}
    folder = here / "mnist/model/checkpoint-4"
    write_files(folder, {"nbenv-manifest.json": json.dumps({**manifest, "files": {"nbenv-state.pkl": len(pickled)}})})
    (folder / "nbenv-state.pkl").write_bytes(pickled.encode())
    checkpoints = nbenv.setup("mnist", show=False).checkpoints({"losses": (losses := [])})
    assert (checkpoints.restore(), losses, checkpoints.best().metric) == (4, [0.5, b"\xff"], -math.inf)


REPORT_KEYS = {
    "Report": "schema host cpu memory disks accelerators energy frameworks packages features accelerate problems",
    "Host": "platform frontend os architecture python executable conda venv wsl container",
    "Cpu": "model cores usable_cores",
    "Memory": "total usable used shm",
    "Disk": "path total used free",
    "Accelerator": "name memory_total memory_used unified_memory visible uuid architecture compute_capability cores driver cuda partitions holder_pid hosts type vendor index",
    "Partition": "name uuid memory_total visible",
    "EnergyMeter": "metrics path note kind name readable",
    "Framework": "build backend devices name version",
    "AccelerateConfig": "executable config_file config",
    "Problem": "code severity message fix",
}


def test_the_report_is_still_schema_1():
    """A record's fields are its keys in the JSON. More may come, but none may go."""
    report = nbenv.report().to_dict()
    assert report["schema"] == 1
    assert report.keys() >= set(REPORT_KEYS["Report"].split())
    for record, keys in REPORT_KEYS.items():
        assert {field.name for field in dataclasses.fields(getattr(nbenv, record))} >= set(keys.split())


@pytest.mark.full
@pytest.mark.filterwarnings("error:nbenv")
def test_checkpoints_that_0_2_really_wrote(here):
    """They are of the first two of these four steps. The expected values are those of that release's unbroken run."""
    needs.module("torch")
    import numpy
    import torch

    env = nbenv.setup("p", show=False)
    shutil.unpack_archive(Path(__file__).parents[1] / "data/checkpoints-of-0.2.zip", env.paths.model)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler, extra = (
        torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        {"array": numpy.zeros(2), "recent": deque(maxlen=2)},
    )
    checkpoints = env.checkpoints(
        {"model": model, "optimizer": optimizer, "scheduler": scheduler, "extra": extra}, keep=1
    )
    for step in range(checkpoints.restore(), 4):
        loss = model(torch.randn(4, 2)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        extra["array"] += numpy.random.rand()
        extra["recent"].append(random.random())
        checkpoints.save(step + 1, metric=step)
    assert (loss.item(), extra["array"][0], extra["recent"][1]) == pytest.approx(
        (0.13898687, 2.41164943, 0.25891675), rel=1e-5
    )
    assert [each.step for each in checkpoints.all()] == [1, 4]
    file = env.paths.model / "checkpoint-1/nbenv-state.pt"
    file.write_bytes(file.read_bytes().replace(b"scheduler", b"schedulex"))
    with pytest.raises(nbenv.NbenvError, match="a checksum is wrong"):
        checkpoints.restore(1)
