"""`to=`, `sha256=`, Kaggle's inputs, the bar, and a machine that allows few threads."""

import hashlib
import io
import os
import shutil
import threading

import pytest

import nbenv
from nbenv._machine.hosts.platforms import KAGGLE
from nbenv._project.drive.google_drive import Drive
from nbenv._staging.stage import stage as stage_source
from nbenv._staging.stage_progress import Progress
from tests.rig.tree import write_files
from tests.staging.test_archives import FILES, contents, tarred, zipped


def test_to_gives_a_copy_that_keeps_what_a_script_adds(env, here):
    write_files(env.paths.data, {"a.zip": zipped(FILES)})
    assert env.stage("a.zip", to="work/set") == here / "work/set"
    assert contents(here / "work/set") == FILES
    write_files(here, {"work/set/labels.cache": b"mine"})
    shutil.rmtree(env.paths.scratch)
    assert contents(env.stage("a.zip", to="work/set")) == {**FILES, "labels.cache": b"mine"}
    write_files(env.paths.data, {"a.zip": zipped({"new": b""})})
    with pytest.raises(nbenv.NbenvError, match="has changed since it was staged"):
        env.stage("a.zip", to="work/set")
    assert contents(here / "work/set") == {**FILES, "labels.cache": b"mine"}


def test_an_untouched_copy_follows_its_source_and_outlives_a_bad_one(env, here):
    write_files(here, {"data/a.zip": zipped(FILES), "data/b.zip": zipped({"b": b""}), "out": None})
    env.stage("a.zip", to="out")
    write_files(env.paths.data, {"a.zip": zipped(FILES)[:-9]})
    with pytest.raises(nbenv.NbenvError, match="cut short"):
        env.stage("a.zip", to="out")
    assert contents(here / "out") == FILES
    assert not list(here.glob("*partial*"))
    write_files(env.paths.data, {"a.zip": zipped({"new": b""})})
    assert contents(env.stage("a.zip", to="out")) == {"new": b""}
    with pytest.warns(UserWarning, match=r"replaced the copy of .*a\.zip"):
        assert contents(env.stage("b.zip", to="out")) == {"b": b""}


@pytest.mark.parametrize("to", ["mine", "mine/notes.txt", "data", "data/a.zip", ".", "once ours"])
def test_to_never_replaces_what_we_did_not_make(env, here, to):
    write_files(here, {"data/a.zip": zipped(FILES), "mine/notes.txt": "1"})
    shutil.rmtree(env.stage("a.zip", to="once ours"))
    write_files(here, {"once ours/notes.txt": "2"})
    before = contents(here)
    with pytest.raises(nbenv.NbenvError, match=r"did not make it|working directory|would be copied to"):
        env.stage("a.zip", to=to)
    assert contents(here) == before


def test_to_copies_what_is_local_and_read_only(env, here):
    write_files(env.paths.data, {"set/a.csv": "1"})
    (env.paths.data / "set/a.csv").chmod(0o444)
    copies = [env.stage("set", to="copy") / "a.csv", *(env.stage("set/a.csv", to=to) for to in ("b.csv", "new/", "."))]
    assert copies == [here / name for name in ("copy/a.csv", "b.csv", "new/a.csv", "a.csv")]
    for copy in copies:
        assert copy.stat().st_mode & 0o200
        assert copy.read_text() == "1"
        assert not copy.samefile("data/set/a.csv")
    assert env.stage("set/a.csv", to="b.csv") == here / "b.csv"
    with pytest.raises(nbenv.NbenvError, match="would be copied to"):
        env.stage("set", to="data/set/inner")


def test_sha256_of_a_local_file(env):
    write_files(env.paths.data, {"a.zip": zipped(FILES), "a.csv": "1", "set": None})
    for name in ("a.zip", "a.csv"):
        right = hashlib.sha256((env.paths.data / name).read_bytes()).hexdigest()
        for spelling in (right, f"sha256:{right}", f" {right.upper()}\n", f"{right}  {name}"):
            assert env.stage(name, sha256=spelling) == env.stage(name)
        write_files(env.paths.data, {name: "22"})
        with pytest.raises(nbenv.NbenvError, match=f"SHA-256 is {hashlib.sha256(b'22').hexdigest()}"):
            env.stage(name, sha256=right)
    with pytest.raises(nbenv.NbenvError, match="is a folder"):
        env.stage("set", sha256=right)
    with pytest.raises(ValueError, match=r"64 hexadecimal.*32 characters"):
        env.stage("a.csv", sha256=right[:32])


def test_kaggles_inputs_come_after_the_projects_data(env, here):
    inputs = here / "input"
    write_files(inputs, dict.fromkeys(["pets/train.csv", "cars/train.csv", "pets/a[1].csv", "datasets/jane/x/b"], ""))

    def stage(name):
        return stage_source(name, env.paths, KAGGLE._replace(input_folder=str(inputs)), Drive(), None)

    found = [stage(name).relative_to(inputs).as_posix() for name in ("pets", "pets/train.csv", "a[1].csv", "x")]
    assert found == ["pets", "pets/train.csv", "pets/a[1].csv", "datasets/jane/x"]
    with pytest.raises(nbenv.NbenvError, match=r"several inputs.*cars.*pets"):
        stage("train.csv")
    with pytest.raises(nbenv.NbenvError, match=r"no such file.*paths\.data` and .*input"):
        stage("absent")
    write_files(env.paths.data, {"train.csv": ""})
    assert stage("train.csv") == env.paths.data / "train.csv"


@pytest.mark.parametrize("name", ["small.tar.gz", "large.tar", "a.zip"])
def test_progress_ends_at_its_total(env, monkeypatch, name):
    steps, begin = [], Progress.begin
    monkeypatch.setattr(Progress, "begin", lambda *arguments: steps.append(begin(*arguments)) or steps[-1])
    data = {"small.tar.gz": tarred({"a": bytes(9999)}, "gz"), "large.tar": tarred(FILES), "a.zip": zipped(FILES)}[name]
    write_files(env.paths.data, {name: data})
    env.stage(name)
    total = sum(map(len, FILES.values())) if name == "a.zip" else len(data)
    assert [(step.done, step.total) for step in steps] == [(total, total)]


def test_a_bar_never_passes_its_total_or_runs_backwards():
    with Progress("a", screen := io.StringIO()) as progress:
        progress.begin("Staging", 100).advance(200)
        for _ in range(6):
            progress.tick()
    assert "100/100" in screen.getvalue()
    assert "200" not in screen.getvalue()
    assert "-" not in screen.getvalue()


@pytest.mark.parametrize("allowed", [0, 3])
def test_a_machine_that_allows_few_threads(env, monkeypatch, allowed):
    write_files(env.paths.data, {f"set/{n % 5}/{n}": "x" for n in range(200)})
    started, start = [], threading.Thread.start

    def start_if_allowed(thread):
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    assert contents(env.stage("set", to="copy")) == contents(env.paths.data / "set")
    assert len(os.listdir("copy")) == 5


def test_jupyters_folder_is_left_out_of_a_copy_and_told_of_where_there_is_none(env, recwarn):
    write_files(env.paths.data, {"pets/cat/a.png": "", "pets/cat/.ipynb_checkpoints/a-checkpoint.png": ""})
    write_files(env.paths.data, {"code/a.ipynb": "", "code/.ipynb_checkpoints/a-checkpoint.ipynb": ""})
    assert os.listdir(env.stage("pets", to="copy") / "cat") == ["a.png"]
    env.stage("code")
    assert not recwarn
    with pytest.warns(UserWarning, match="hidden folder .*cat.*ipynb_checkpoints"):
        assert (env.stage("pets") / "cat/.ipynb_checkpoints").is_dir()


def test_pointers_in_a_folder_or_an_archive_are_named_each_time(env, recwarn):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 12345\n".encode()
    clone = {"config.json": b"{}", "unet/model.safetensors": pointer}
    write_files(env.paths.data, {"main.zip": zipped(clone), "about/lfs.md": pointer + b"is what a pointer looks like"})
    write_files(env.paths.data / "clone", clone)
    env.stage("about")
    assert not recwarn
    for source, to in [("clone", None), ("clone", "copy"), ("main.zip", None)] * 2:
        with pytest.warns(UserWarning, match="unet/model.safetensors is only a Git LFS pointer"):
            env.stage(source, to=to)
