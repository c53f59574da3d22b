import os
import shutil
import stat
import sys
import threading
from pathlib import Path

import pytest

import nbenv
from nbenv._project.saving import swap
from tests.rig import needs
from tests.rig.tree import write_files

OLD, NEW = {"a.bin": "old a", "only-old": "old"}, {"a.bin": "new a", "sub/b.bin": "new b"}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["one step", "two steps"])
def either_swap(request, monkeypatch):
    if request.param == "two steps":
        monkeypatch.setattr(swap, "_exchange", lambda one, other: False)


def test_a_file(here):
    target = here / "new/folder/best.pt"
    for text in ("first", "second"):
        with nbenv.saving("new/folder/best.pt") as tmp:
            assert tmp.name == "best.pt"
            assert not tmp.exists()
            tmp.write_text(text)
            assert [path.read_text() for path in target.parent.glob("*.pt")] == ["first"] * (text == "second")
    assert os.listdir(target.parent) == ["best.pt"]
    assert target.read_text() == "second"


def test_a_folder_is_replaced_and_not_merged(here, either_swap):
    for files in (OLD, NEW):
        with nbenv.saving(here / "checkpoint") as tmp:
            write_files(tmp, files)
    assert contents(here / "checkpoint") == NEW
    assert os.listdir(here) == ["checkpoint"]


def test_permissions_and_links_are_kept(here, either_swap):
    needs.linux()
    write_files(here, {"real.pt": "old", "folder/a": "old"})
    (here / "link.pt").symlink_to("real.pt")
    (here / "real.pt").chmod(0o640)
    (here / "folder").chmod(0o2750)
    with nbenv.saving("link.pt") as file, nbenv.saving("folder") as folder:
        file.write_text("new")
        write_files(folder, NEW)
    assert (here / "link.pt").is_symlink()
    assert (here / "real.pt").read_text() == "new"
    assert [stat.S_IMODE((here / name).stat().st_mode) for name in ("real.pt", "folder")] == [0o640, 0o2750]


def test_the_content_is_flushed_before_it_replaces(here, monkeypatch):
    needs.linux()
    calls, real_replace = [], os.replace
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: calls.append(Path(os.readlink(f"/proc/self/fd/{descriptor}")).name)
    )
    monkeypatch.setattr(os, "replace", lambda *paths: (calls.append("replace"), real_replace(*paths)))
    with nbenv.saving("best.pt") as tmp:
        tmp.write_text("new")
    assert calls == ["best.pt", "replace", here.name]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, OSError])
def test_an_error_in_the_block_passes_through_and_leaves_the_old(here, error):
    (here / "best.pt").write_text("old")
    with pytest.raises(error) as caught, nbenv.saving("best.pt") as tmp:
        tmp.write_text("half")
        raise error
    assert caught.type is error
    assert contents(here) == {"best.pt": "old"}
    assert os.listdir(here) == ["best.pt"]


def test_a_block_that_writes_to_the_final_path_is_not_told_that_the_old_content_is_safe(here):
    (here / "best.pt").write_text("old")
    with pytest.raises(nbenv.NbenvError, match="that write was not protected") as caught, nbenv.saving("best.pt"):
        (here / "best.pt").write_text("direct")
    assert "old content" not in str(caught.value)
    assert contents(here) == {"best.pt": "direct"}


def test_without_a_with_it_says_how_it_is_used(here):
    with pytest.raises(TypeError, match=r"with nbenv\.saving\(path\) as tmp"), open(nbenv.saving("best.pt"), "w"):
        pass
    assert "saves nothing" in repr(nbenv.saving("best.pt"))
    assert os.listdir(here) == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have notes from Python 3.11")
def test_writing_into_a_folder_that_was_not_made_gets_a_note(here):
    with pytest.raises(FileNotFoundError) as into, nbenv.saving("folder") as tmp:
        (tmp / "w.pt").write_text("x")
    with pytest.raises(FileNotFoundError) as unrelated, nbenv.saving("folder"):
        (here / "absent").read_text()
    assert "mkdir()" in into.value.__notes__[0]
    assert not hasattr(unrelated.value, "__notes__")


@pytest.mark.parametrize("write", [lambda tmp: None, Path.mkdir, Path.touch])
def test_a_block_that_writes_nothing(here, write):
    (here / "best.pt").write_text("old")
    with pytest.raises(nbenv.NbenvError, match="wrote nothing"), nbenv.saving("best.pt") as tmp:
        write(tmp)
    assert os.listdir(here) == ["best.pt"]
    assert (here / "best.pt").read_text() == "old"


@pytest.mark.parametrize(
    ("written", "words"),
    [(["ckpt.npy"], "wrote ckpt.npy instead"), (["ckpt", "ckpt.data"], "also wrote"), (["ckpt"], "is a folder")],
)
def test_a_surprising_block_loses_neither_version(here, written, words):
    write_files(here / "ckpt", OLD)
    with pytest.raises(nbenv.NbenvError, match=words) as caught, nbenv.saving("ckpt") as tmp:
        write_files(tmp.parent, dict.fromkeys(written, "new"))
    with nbenv.saving("another") as tmp:
        tmp.write_text("its sweep spares what was kept")
    kept = Path(str(caught.value).rpartition("The new content is in ")[2].removesuffix("."))
    assert contents(here / "ckpt") == OLD
    assert (kept if kept.is_file() else kept / "ckpt").read_text() == "new"


def test_folders_that_must_not_be_replaced(here):
    paths = nbenv.setup("mnist", model="a/b", show=False).paths
    nbenv.setup("later", show=False)
    protected = [
        *list(vars(paths).values())[:-1],
        paths.model.parent,
        ".",
        "..",
        "~",
        here.anchor,
        paths.model / "x/..",
    ]
    if os.name != "nt":
        (here / "shortcut").symlink_to(paths.data)
        protected += ["shortcut", "/dev"]
    for folder in protected:
        with pytest.raises(ValueError, match="subfolder"), nbenv.saving(folder):
            pytest.fail(f"the block ran for {folder}")
    with pytest.raises(ValueError, match="not a path"), nbenv.saving(""):
        pytest.fail("the block ran")


def test_a_device_is_not_replaced(here):
    needs.linux()
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="neither a file nor a folder"), nbenv.saving("pipe"):
        pytest.fail("the block ran")


def test_a_save_killed_between_its_two_steps_is_mended_by_setup(machine):
    write_files(machine.cwd / "model/run/ckpt", OLD)
    machine.process(
        machine.script("""
        from nbenv._project.saving import swap
        nbenv.setup()
        swap._exchange = lambda *paths: False
        rename = os.rename
        os.rename = lambda *paths: (rename(*paths), os._exit(9))
        with nbenv.saving("model/run/ckpt") as tmp:
            tmp.mkdir(); (tmp / "a.bin").write_text("new")
    """)
    )
    assert not (machine.cwd / "model/run/ckpt").exists()
    machine.cli("setup")
    assert contents(machine.cwd / "model/run/ckpt") == OLD


def test_a_save_killed_after_its_two_steps_never_brings_the_old_content_back(machine):
    write_files(machine.cwd / "ckpt", OLD)
    machine.process(
        machine.script("""
        from nbenv._project.saving import swap
        swap._exchange, swap.discard = lambda *paths: False, lambda work: os._exit(9)
        with nbenv.saving("ckpt") as tmp:
            tmp.mkdir(); (tmp / "a.bin").write_text("new")
    """)
    )
    assert sorted(contents(machine.cwd).values()) == ["new", "old", "old a"]
    shutil.rmtree(machine.cwd / "ckpt")
    machine.run("""
        with nbenv.saving("another") as tmp:
            tmp.write_text("later")
        tell(None)
    """)
    assert contents(machine.cwd) == {"another": "later"}


def test_content_that_changes_after_the_block_has_ended_replaces_nothing(here, monkeypatch):
    (here / "best.pt").write_text("old")
    monkeypatch.setattr(swap, "make_durable", lambda new: new.write_text("half, and a late writer's more"))
    with pytest.raises(nbenv.NbenvError, match="still writing"), nbenv.saving("best.pt") as tmp:
        tmp.write_text("half")
    assert (here / "best.pt").read_text() == "old"


def test_another_machines_leftovers_go_only_once_they_are_old(here):
    for name, age in (("young", None), ("old", (0, 0))):
        work = here / f".nbenv-save-0ther000-1-{name}"
        work.mkdir()
        os.utime(work, age)
    with nbenv.saving("best.pt") as tmp:
        tmp.write_text("new")
    assert sorted(os.listdir(here)) == [".nbenv-save-0ther000-1-young", "best.pt"]


WRITERS = """
    import random, signal, time, psutil, ctypes
    from nbenv import saving

    def save(target, stamp):
        with saving(target) as tmp:
            if not target.endswith(".pt"):
                tmp.mkdir()
            for file in [tmp] if target.endswith(".pt") else [tmp / "a", tmp / "b"]:
                with file.open("wb", buffering=0) as writer:
                    for _ in range(8):
                        writer.write(bytes([stamp]) * 4096)

    def stamp_of(target):
        files = [Path(target)] if target.endswith(".pt") else [Path(target, "a"), Path(target, "b")]
        data = b"".join(file.read_bytes() for file in files)
        assert data == data[:1] * 32768 * len(files), "damaged"
        return data[0]

    def writer(target, stamps):
        pid = os.fork()
        if pid == 0:
            try:
                for stamp in stamps:
                    save(target, stamp)
                os._exit(0)
            finally:
                __import__("traceback").print_exc(); os._exit(1)
        return pid
"""


def test_two_hundred_saves_killed_at_random_moments(machine):
    needs.linux()
    stamps, leftovers, finally_ = machine.run(
        WRITERS
        + """
    random.seed(7)
    stamps, leftovers = set(), 0
    save("best.pt", 0); save("folder", 0)
    for number in range(200):
        target = ("best.pt", "folder")[number % 2]
        if number % 10 == 0:  # how long a save takes depends on the disk, and on what else is running
            began = time.monotonic()
            os.waitpid(writer("folder", [0]), 0)
            one_save = time.monotonic() - began
        pid = writer(target, (stamp % 256 for stamp in range(number, 10**9)))
        time.sleep(random.uniform(0, 2.5 * one_save))
        os.kill(pid, signal.SIGKILL); os.waitpid(pid, 0)
        stamps.add(stamp_of(target))
        leftovers += len(os.listdir()) > 2
        assert [path.name for path in Path().glob("*.pt")] == ["best.pt"]
    save("best.pt", 0)
    tell([len(stamps), leftovers, sorted(os.listdir())])
    """
    )
    assert stamps > 10, "the kills never met a save in progress"
    assert leftovers > 10, "the kills never met a save in progress"
    assert finally_ == ["best.pt", "folder"]


def test_two_writers(machine, either_swap):
    needs.linux()
    two_steps = swap._exchange.__name__ == "<lambda>"
    assert machine.run(
        WRITERS
        + f"""
    if {two_steps}: __import__("importlib").import_module("nbenv._project.saving.swap")._exchange = lambda *paths: False
    pids = [writer(target, [stamp] * 60) for target in ("best.pt", "folder") for stamp in (1, 2)]
    tell([[os.waitpid(pid, 0)[1] for pid in pids], {{stamp_of("best.pt"), stamp_of("folder")}} <= {{1, 2}}, sorted(os.listdir())])
    """
    ) == [[0] * 4, True, ["best.pt", "folder"]]


def test_a_folder_that_another_writer_has_just_moved_aside_is_no_error(here, monkeypatch):
    (here / "folder").mkdir()
    real_stat = Path.stat

    def stat_then_move(path, **options):
        status = real_stat(path, **options)
        if path == here / "folder" and not os.path.exists("aside"):
            os.rename("folder", "aside")
        return status

    monkeypatch.setattr(Path, "stat", stat_then_move)
    with nbenv.saving("folder") as tmp:
        tmp.mkdir()
        (tmp / "a").write_text("new")
    assert (here / "folder/a").read_text() == "new"
    assert os.path.exists("aside")


def test_a_full_disk(machine):
    error, left = machine.with_files({"/disk": None}).run("""
        os.system("mount -t tmpfs -o size=64k none /disk")
        Path("/disk/best.pt").write_text("old")
        def save():
            with nbenv.saving("/disk/best.pt") as tmp:
                tmp.write_bytes(bytes(100_000))
        tell([error_of(save), {path.name: path.read_text() for path in Path("/disk").iterdir()}])
    """)
    assert "No space left" in error
    assert left == {"best.pt": "old"}


@pytest.mark.full
def test_numpy_and_torch_write_to_the_given_name(here):
    import numpy
    import torch

    with nbenv.saving("a.npy") as array, nbenv.saving("a.pt") as tensor:
        numpy.save(array, numpy.arange(3))
        torch.save(torch.arange(3), tensor)
    assert numpy.load("a.npy").tolist() == torch.load("a.pt").tolist() == [0, 1, 2]


def test_a_parent_step_after_a_link_goes_where_open_would(here):
    needs.linux()
    write_files(here, {"best.pt": "unrelated", "far/run": None})
    (here / "latest").symlink_to("far/run")
    with nbenv.saving("latest/../best.pt") as tmp:
        tmp.write_text("new")
    assert ((here / "best.pt").read_text(), (here / "far/best.pt").read_text()) == ("unrelated", "new")


@pytest.mark.parametrize(
    ("name", "files", "words"), [("file", NEW, "is a file"), ("folder", {"a.bin": ""}, "wrote nothing")]
)
def test_a_folder_replaces_neither_a_file_nor_content_with_nothing(here, name, files, words):
    write_files(here, {"file": "old", "folder/a.bin": "old"})
    with pytest.raises(nbenv.NbenvError, match=words), nbenv.saving(name) as tmp:
        write_files(tmp, files)
    assert (here / "file").read_text() == (here / "folder/a.bin").read_text() == "old"


def test_on_a_disk_a_file_that_is_closed_after_the_block_is_whole(here):
    needs.posix()
    with nbenv.saving("history.json") as tmp:
        file = tmp.open("w")
        file.write("x" * 20_001)
    file.close()
    assert (here / "history.json").read_text() == "x" * 20_001


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_thread_that_is_still_writing_is_named_and_left_alone(here, has_begun):
    needs.linux()
    (here / "best.pt").write_text("old")
    begun, go_on = threading.Event(), threading.Event()

    def write(tmp):
        go_on.wait(0 if has_begun else 60)
        with tmp.open("wb", buffering=0) as file:
            file.write(b"ne")
            begun.set()
            go_on.wait(60)
            file.write(b"w")

    with pytest.raises(nbenv.NbenvError, match="still writing"), nbenv.saving("best.pt") as tmp:
        writer = threading.Thread(target=write, args=[tmp])
        writer.start()
        begun.wait(60 if has_begun else 0)
    go_on.set()
    writer.join()
    assert ((here / "best.pt").read_text(), tmp.read_text()) == ("old", "new")


def test_a_read_only_subfolder_leaves_nothing_behind(machine):
    needs.linux()
    assert machine.run("""
        import ctypes, psutil, socket, tempfile, nbenv._project.saving.safe_save
        nbenv.saving  # imported while that is still allowed
        if os.getuid() == 0: os.setuid(4242)
        with tempfile.TemporaryDirectory(dir="/tmp") as top:
            for _ in range(3):
                with nbenv.saving(Path(top, "best")) as tmp:
                    (tmp / "tokenizer").mkdir(parents=True); (tmp / "tokenizer/vocab").write_text("x")
                    (tmp / "tokenizer").chmod(0o555)
            tell(os.listdir(top))
    """) == ["best"]
