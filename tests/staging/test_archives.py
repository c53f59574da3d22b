import errno
import io
import os
import random
import shutil
import subprocess
import tarfile
import tracemalloc
import zipfile

import pytest

import nbenv
from nbenv._staging import limits, retrying_reads
from tests.rig import needs
from tests.rig.tree import write_files

FILES = {"set/cats/1.jpg": b"cat" * 100, "set/empty": b"", "set/big.bin": random.Random(0).randbytes(2 << 20)}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo("x")
            member.filename, member.compress_type = name, method  # ZipInfo would turn a backslash round
            archive.writestr(member, data)
    return buffer.getvalue()


def tarred(members, compression=""):
    """A member is its content, or a (type, target) pair."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                member.type, member.linkname, data = *data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def stage(env, name, data):
    (env.paths.data / name).write_bytes(data)
    return env.stage(name)


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


GOOD = {
    "a.zip": lambda: zipped(FILES),
    "STORED.ZIP": lambda: zipped(FILES, zipfile.ZIP_STORED),
    "bzip2.zip": lambda: zipped(FILES, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda: zipped(FILES, zipfile.ZIP_LZMA),
    "junk at the end.tgz": lambda: tarred(FILES, "gz") + b"junk\n",
    "junk at the end.txz": lambda: tarred(FILES, "xz") + b"junk\n",
    "junk at the end.tbz": lambda: tarred(FILES, "bz2") + b"junk\n",
    "linked forks.tar": lambda: tarred({**FILES, "._a": b"\x00\x05\x16\x07", "._b": (tarfile.LNKTYPE, "._a")}),
    "explorer.zip": lambda: zipped({"set\\": b"", **{name.replace("/", "\\"): data for name, data in FILES.items()}}),
    "finder.zip": lambda: zipped({**FILES, "__MACOSX/set/._big.bin": b"x", "set/.DS_Store": b"x"}),
    "colab.zip": lambda: zipped({**FILES, ".ipynb_checkpoints/": b"", "set/.ipynb_checkpoints/a-checkpoint.png": b"x"}),
    "colab.tar": lambda: tarred({**FILES, "set/.ipynb_checkpoints/a-checkpoint.png": b"x"}),
    "dropbox.zip": lambda: zipped({"/": b"", **FILES}),
    "a.tar": lambda: tarred({f"./{name}": data for name, data in FILES.items()}),
    "mac.TGZ": lambda: tarred({**FILES, "set/._big.bin": b"\x00\x05\x16\x07 fork"}, "gz"),
    "a.tar.xz": lambda: tarred(FILES, "xz"),
    "a.tar.bz2": lambda: tarred(FILES, "bz2"),
    "the browser unzipped it.tar.gz": lambda: tarred(FILES),
}


@pytest.mark.parametrize("name", GOOD)
def test_archives_as_people_make_them(env, name):
    data = GOOD[name]()
    staged = stage(env, name, data)
    assert contents(staged) == FILES
    assert staged.name == name.partition(".")[0]
    assert contents(env.paths.data) == {name: data}


def test_archives_from_the_real_tools(env, here):
    needs.linux()
    needs.program("zip")
    write_files(here, {**FILES, "set/run.sh": "#!/bin/sh\n", "set/图 1.jpg": "x"})
    (here / "set/link").symlink_to("cats/1.jpg")
    os.link(here / "set/empty", here / "set/twin")
    expected = {f"set/{name}": data for name, data in contents(here / "set").items()}
    subprocess.run(
        "zip -qry -fz data/64.zip set; tar czf data/a.tgz set; zip -qr -P secret data/locked.zip set",
        shell=True,
        check=True,
    )
    for name in ("64.zip", "a.tgz"):
        staged = env.stage(name)
        assert contents(staged) == expected
        assert (staged / "set/link").is_symlink()
        assert os.access(staged / "set/run.sh", os.X_OK)
    with pytest.raises(nbenv.NbenvError, match="encrypted"):
        env.stage("locked.zip")


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *[("cp850", "données/Größe été.csv"), ("cp850", "año/São João.txt"), ("cp866", "данные/Кошки 1.jpg")],
        *[("cp932", "画像/表ソース.txt"), ("gbk", "训练数据/猫的照片.jpg"), ("cp949", "학습 데이터/고양이.jpg")],
        ("cp950", "訓練資料/貓的照片.jpg"),
    ],
)
def test_legacy_names(env, encoding, name):
    raw = name.encode(encoding)
    with pytest.warns(UserWarning, match=f"read as {encoding}"):
        staged = stage(env, "a.zip", zipped({"#" * len(raw): b"x"}).replace(b"#" * len(raw), raw))
    assert contents(staged) == {name: b"x"}


def test_encoding_settles_the_names_and_needs_no_warning(env, recwarn):
    raw = "ελληνικά.txt".encode("cp737")
    (env.paths.data / "a.zip").write_bytes(zipped({"#" * len(raw): b"x", "图": b"y"}).replace(b"#" * len(raw), raw))
    assert contents(env.stage("a.zip", encoding="cp737")) == {"ελληνικά.txt": b"x", "图": b"y"}
    assert not recwarn
    assert raw.decode("cp437") in contents(env.stage("a.zip", encoding="cp437"))
    with pytest.raises(nbenv.NbenvError, match="names are not in utf-8"):
        env.stage("a.zip", encoding="UTF8")
    for wrong in ("chinese?!x", "hex"):
        with pytest.raises(ValueError, match="is not known"):
            env.stage("a.zip", encoding=wrong)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_that_expands_a_lot_takes_little_memory(here, method):
    env = nbenv.setup(show=False, record=False)  # or the record's thread would be traced too
    (env.paths.data / "a.zip").write_bytes(zipped({"masks": bytes(48 << 20)}, method))
    tracemalloc.start()
    try:
        staged = env.stage("a.zip")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (staged / "masks").stat().st_size == 48 << 20
    assert peak < 24 << 20


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_members_at_the_edge_of_a_piece(env, method):
    files = {
        f"{size}": bytes(size) for size in (1, retrying_reads.CHUNK - 1, retrying_reads.CHUNK, retrying_reads.CHUNK + 1)
    }
    assert contents(stage(env, "a.zip", zipped(files, method))) == files


def test_of_two_members_with_one_name_the_later_wins(env):
    data = zipped({"name1": b"early", "name2": bytes(2 << 20)}).replace(b"name2", b"name1")
    assert contents(stage(env, "a.zip", data)) == {"name1": bytes(2 << 20)}


def test_a_hard_link_to_a_symbolic_link(env):
    needs.symlinks()
    members = {"s/f": b"1", "s/l": (SYMLINK, "f"), "s2/f": (HARD_LINK, "s/f"), "s2/l": (HARD_LINK, "s/l")}
    staged = stage(env, "cp-al.tar", tarred(members))
    assert contents(staged) == dict.fromkeys(members, b"1")
    assert os.readlink(staged / "s2/l") == "f"


SYMLINK, HARD_LINK = tarfile.SYMTYPE, tarfile.LNKTYPE
BAD = {
    "cut.zip": (lambda: zipped(FILES)[:-200], "cut short"),
    "flipped.zip": (lambda: flipped(zipped({"a": b"x" * 99}, zipfile.ZIP_STORED), 60), "checksum"),
    "flipped-big.zip": (lambda: flipped(zipped(FILES, zipfile.ZIP_STORED), 1 << 20), "damaged"),
    "cut.tgz": (lambda: tarred(FILES, "gz")[:-4], "cut short"),
    "flipped.tgz": (lambda: flipped(tarred(FILES, "gz"), 1 << 20), "damaged"),
    "cut-between-members.tar": (lambda: tarred(FILES)[:1024], "cut short"),
    "cut-in-a-member.tar": (lambda: tarred(FILES)[:9000], "cut short"),
    "flipped-bzip2.zip": (lambda: flipped(zipped({"a": b"cat" * 99}, zipfile.ZIP_BZIP2), 60), "damaged"),
    "flipped-lzma.zip": (lambda: flipped(zipped({"a": b"cat" * 99}, zipfile.ZIP_LZMA), 43), "damaged"),
    "wrong-checksum-then-junk.tgz": (lambda: flipped(tarred(FILES, "gz"), -6) + b"junk", "damaged"),
    "alone.z01": (lambda: b"PK", "alone.zip is missing"),
    "a.tar.lz4": (lambda: b"x", "not supported"),
    "page.zip": (lambda: b"<!DOCTYPE html>", "web page"),
    "empty.zip": (lambda: b"", "is empty"),
    "up.zip": (lambda: zipped({"a": b"", "a\\..\\..\\up": b""}), "leads outside"),
    "drive.zip": (lambda: zipped({"C:\\up": b""}), "leads outside"),
    "absolute.tar": (lambda: tarred({"a": b"", "/up": b""}), "leads outside"),
    "link.tar": (lambda: tarred({"a/up": (SYMLINK, "../..")}), "leads outside"),
    "hard.tar": (lambda: tarred({"up": (HARD_LINK, "../up")}), "leads outside"),
    "moved-link.tar": (lambda: tarred({"a/l": (SYMLINK, ".."), "l": (HARD_LINK, "a/l")}), "leads outside"),
    "chain.tar": (lambda: tarred({"a/b": (SYMLINK, ".."), "up": (SYMLINK, "a/b/..")}), "leads outside"),
    "through.tar": (lambda: tarred({"a": (SYMLINK, "b"), "a/file": b"x"}), "also as a file or a link"),
    "pipe.tar": (lambda: tarred({"a": (tarfile.FIFOTYPE, "")}), "device or a pipe"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_archive_is_refused_and_leaves_nothing(env, name):
    make, words = BAD[name]
    if name == "chain.tar":
        needs.symlinks()
    for _ in range(2):
        with pytest.raises(nbenv.NbenvError, match=f"{name}: .*{words}"):
            stage(env, name, make())
    assert {path.name for path in env.paths.scratch.glob("staged/*/*")} <= {"lock"}


@pytest.mark.parametrize("member", ["why?.jpg", "12:30.png"])
def test_a_name_that_only_windows_forbids(env, member):
    if os.name == "nt":
        with pytest.raises(nbenv.NbenvError, match="Windows does not allow"):
            stage(env, "a.tar", tarred({member: b"x"}))
    else:
        assert contents(stage(env, "a.tar", tarred({member: b"x"}))) == {member: b"x"}


def test_a_name_that_the_disk_refuses_is_not_called_damage(env, monkeypatch):
    def open_as_on_exfat(path, *options, real_open=os.open, **keywords):
        if str(path).endswith("refused.jpg"):
            raise OSError(errno.EINVAL, "Invalid argument", path)
        return real_open(path, *options, **keywords)

    monkeypatch.setattr(os, "open", open_as_on_exfat)
    with pytest.raises(nbenv.NbenvError, match=r"a\.zip: Invalid argument at .*refused\.jpg"):
        stage(env, "a.zip", zipped({"refused.jpg": b"x"}))


@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tar", tarred)])
def test_the_limit_on_members(env, monkeypatch, name, pack):
    assert limits.MAX_MEMBERS == 10_000_000
    monkeypatch.setattr(limits, "MAX_MEMBERS", 2)
    with pytest.raises(nbenv.NbenvError, match="more than 2 members"):
        stage(env, name, pack(FILES))


def test_an_archive_that_would_overflow_the_disk(machine):
    bomb = {"small": b"x", "zeros": bytes(50 << 20)}
    write_files(machine.cwd, {"data/a.zip": zipped(bomb), "data/a.tgz": tarred(bomb, "gz")})
    errors, used = machine.with_files().run("""
        import shutil
        env = nbenv.setup(show=False)
        os.system(f"mount -t tmpfs -o size=20m none {env.paths.scratch}")
        tell([[error_of(lambda: env.stage(name)) for name in ("a.zip", "a.tgz")], shutil.disk_usage(env.paths.scratch).used])
    """)
    assert all("needs at least 50 MiB" in error for error in errors)
    assert used == 0


def test_it_is_done_once_until_the_source_or_the_copy_changes(env):
    staged = stage(env, "a.zip", zipped({"a": b"1"}))
    (staged / "mark").touch()
    assert env.stage("a.zip") == staged
    assert (staged / "mark").exists()
    with pytest.raises(nbenv.NbenvError):
        stage(env, "a.zip", b"PK broken")
    assert contents(staged)["a"] == b"1"
    assert contents(stage(env, "a.zip", zipped({"b": b"22"}))) == {"b": b"22"}
    shutil.rmtree(env.paths.scratch)
    assert contents(env.stage("a.zip")) == {"b": b"22"}


def test_what_is_local_is_returned_as_it_is_and_what_is_missing_is_named(env):
    write_files(env.paths.data, {"images/1.jpg": "x", "scan.z12": "x"})
    assert env.stage("scan.z12") == env.paths.data / "scan.z12"
    assert (env.stage("images"), env.stage("images/1.jpg")) == (
        env.paths.data / "images",
        env.paths.data / "images/1.jpg",
    )
    with pytest.raises(nbenv.NbenvError, match=r"absent\.zip: there is no such file"):
        env.stage("absent.zip")


def test_ranks_do_the_work_once_and_a_killed_stage_does_not_count(machine):
    needs.linux()
    write_files(machine.cwd, {"data/a.zip": zipped({f"{n}.jpg": b"x" for n in range(300)})})
    assert machine.run("""
        import multiprocessing, time
        from nbenv._staging.archives import unpacker
        env, finish = nbenv.setup(show=False), unpacker.Unpacker.finish
        def doomed():
            unpacker.Unpacker.finish = lambda self: os._exit(9)
            env.stage("a.zip")
        def counted(self):
            open("unpacked", "a").write("x"); time.sleep(0.5); finish(self)
        def rank(number): return len(os.listdir(env.stage("a.zip")))
        fork = multiprocessing.get_context("fork")
        (process := fork.Process(target=doomed)).start(); process.join()
        unpacker.Unpacker.finish = counted
        tell([fork.Pool(4).map(rank, range(4)), open("unpacked").read(), list(env.paths.scratch.rglob("partial-*"))])
    """) == [[300] * 4, "x", []]


@pytest.mark.parametrize("fails_every", [3, 1])
def test_errno_5_is_retried_from_where_it_struck(env, monkeypatch, fails_every):
    reads = []

    class Flaky(io.FileIO):
        def readinto(self, buffer):
            reads.append(count := super().readinto(buffer))
            if len(reads) % fails_every == 0:
                raise OSError(errno.EIO, "Input/output error")
            return count

    monkeypatch.setattr(retrying_reads, "PAUSES", (0.001, 0.002))
    monkeypatch.setattr(retrying_reads.io, "FileIO", Flaky)
    if fails_every > 1:
        assert contents(stage(env, "a.tar", tarred(FILES))) == FILES
        assert len(reads) > 3
    else:
        with pytest.raises(nbenv.NbenvError, match="Input/output error"):
            stage(env, "a.tar", tarred(FILES))
        assert len(reads) == 3
