"""Archives that need 7z, unrar or zstd, with the system's programs and with the versions that Colab has."""

import os
import shutil
import struct
import subprocess
import zlib

import pytest

import nbenv
from tests.rig import envs, needs
from tests.rig.tree import write_files
from tests.staging.test_archives import FILES, contents, flipped, stage, tarred, zipped

pytestmark = pytest.mark.spawns
PACKED = {**FILES, "set/图 = 1.txt": b"x" * 70_000, "set/run.sh": b"#!/bin/sh\n"}


@pytest.fixture(params=["system", "colab"])
def programs(request, env):
    needs.linux()
    needs.program("7z")
    if request.param == "colab":
        needs.interpreter("archivers")
        os.environ["PATH"] = os.pathsep.join([str(envs.ENVS / "archivers/bin"), os.environ["PATH"]])


@pytest.fixture
def pack(here):
    needs.linux()
    for program in ("7z", "zip", "zstd"):
        needs.program(program)
    write_files(here, {**PACKED, "set/.DS_Store": b"clutter"})
    (here / "set/run.sh").chmod(0o755)
    return lambda command: subprocess.run(command, shell=True, check=True, capture_output=True)


def rar(files, flags=0):
    """RAR 4, stored. No free program writes RAR."""

    def block(kind, flags, body):
        header = struct.pack("<BHH", kind, flags, len(body) + 7) + body
        return struct.pack("<H", zlib.crc32(header) & 0xFFFF) + header

    blocks = [b"Rar!\x1a\x07\x00", block(0x73, 0, bytes(6))]
    for name, data in files.items():
        fields = len(data), len(data), 3, zlib.crc32(data), 0x50210000, 20, 0x30, len(name), 0o100644
        blocks += [block(0x74, 0x8000 | flags, struct.pack("<IIBIIBBHI", *fields) + name.encode()), data]
    return b"".join([*blocks, block(0x7B, 0x4000, b"")])


def leftovers(env):
    return {path.name for path in env.paths.scratch.glob("staged/*/*")} - {"lock"}


MADE_BY = {
    "a [1]*.7z": "7z a -mx1 data/a.7z set && mv data/a.7z 'data/a [1]*.7z'",
    "renamed.zip": "7z a -t7z -mx1 data/renamed.zip set",
    "deflate64.zip": "7z a -mm=Deflate64 -mx1 data/deflate64.zip set",
    "split.zip": "zip -r -s 500k data/split.zip set",
    "split.z02": "zip -r -s 500k data/split.zip set",
    "split64.zip": "zip -r -fz -s 500k data/split64.zip set",
    "a.zip.001": "7z a -v500k -mx1 data/a.zip set",
    "a.7z.001": "7z a -v500k -mx1 data/a.7z set",
    "a.tar.zst": "tar c set | zstd --long=31 > data/a.tar.zst",
}


@pytest.mark.parametrize("name", MADE_BY)
def test_what_the_real_tools_make(env, programs, pack, name):
    pack(MADE_BY[name])
    staged = env.stage(name)
    assert contents(staged) == PACKED
    assert staged.name == name.partition(".")[0]
    assert [os.access(staged / file, os.X_OK) for file in ("set/run.sh", "set/empty")] == [True, False]


def test_rar(env, programs):
    assert contents(stage(env, "a.rar", rar(FILES))) == FILES


BAD = {
    "locked.7z": ("7z a -psecret -mx1 data/locked.7z set", "encrypted"),
    "hidden.7z": ("7z a -psecret -mhe -mx1 data/hidden.7z set", "encrypted"),
    "cut.7z": ("7z a -mx1 data/cut.7z set && truncate -s -99 data/cut.7z", "cut short"),
    "flipped.7z": ("7z a -mx0 data/flipped.7z set && echo no | dd of=data/flipped.7z seek=9 conv=notrunc", "damaged"),
    "cut.tzst": ("tar c set | zstd | head -c -2 > data/cut.tzst", "cut short"),
    "split.zip": ("zip -r -s 500k data/split.zip set && rm data/split.z02", "5 parts, and split.z02 is missing"),
    "a.7z.001": ("7z a -v500k -mx1 data/a.7z set && rm data/a.7z.003", "a part after a.7z.002 is missing"),
    "link.zip": ("ln -s ../.. set/up && zip -ry -s 500k data/link.zip set", "leads outside"),
    "up.7z": ("7z a -mx1 data/up.7z set && 7z rn data/up.7z set/run.sh ../up", "leads outside"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_one_is_refused_and_leaves_nothing(env, programs, pack, name):
    command, words = BAD[name]
    pack(command)
    with pytest.raises(nbenv.NbenvError, match=f"{name}: .*{words}"):
        env.stage(name)
    assert not leftovers(env)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rar({"../up": b"x"}), "leads outside"),
        (lambda: rar(FILES, flags=4), "encrypted"),
        (lambda: flipped(rar(FILES), 1 << 20), "damaged"),
        (lambda: rar(FILES)[: 1 << 20], "cut short"),
        (lambda: b"Rar!", "damaged"),
    ],
)
def test_a_bad_rar(env, programs, make, words):
    with pytest.raises(nbenv.NbenvError, match=words):
        stage(env, "a.rar", make())
    assert not leftovers(env)


def test_room_is_checked_before_a_byte_is_written(env, pack, monkeypatch):
    pack("truncate -s 50M zeros && 7z a -mx1 data/a.7z zeros")
    little = shutil.disk_usage(".")._replace(free=20 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: little)
    with pytest.raises(nbenv.NbenvError, match="needs at least 50 MiB"):
        env.stage("a.7z")
    assert not leftovers(env)


def test_a_changed_part_is_staged_again(env, pack):
    pack(MADE_BY["split.zip"])
    (env.stage("split.zip") / "mark").touch()
    os.utime(env.paths.data / "split.z03", (0, 0))
    assert contents(env.stage("split.zip")) == PACKED


def test_encoding_holds_for_a_zip_that_7z_reads(env, programs, pack):
    write_files(env.paths.project, {os.fsdecode("set/训练.txt".encode("gbk")): b"x"})
    pack(MADE_BY["split.zip"])
    assert contents(env.stage("split.zip", encoding="gbk"))["set/训练.txt"] == b"x"


@pytest.mark.full
def test_zstandard_without_the_program(env, pack):
    needs.module("zstandard")
    pack(MADE_BY["a.tar.zst"] + " && head -c -999 data/a.tar.zst > data/cut.tzst")
    os.environ["PATH"] = ""
    assert contents(env.stage("a.tar.zst")) == PACKED
    with pytest.raises(nbenv.NbenvError, match="cut short"):
        env.stage("cut.tzst")


def test_a_missing_program_is_named(env, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr("nbenv._staging.archives.tars.is_regular", lambda name: False)
    deflate64 = zipped({"a": b""}).replace(b"\x14\x00\x00\x00\x08\x00", b"\x14\x00\x00\x00\x09\x00")
    for name, data, words in [
        ("a.zip", deflate64, "Deflate64.*p7zip"),
        ("a.rar", rar(FILES), "RAR.*unrar"),
        ("a.tar.zst", b"x", "pip install zstandard"),
        ("renamed.zip", b"7z\xbc\xaf\x27\x1c", "a 7z archive.*p7zip"),
    ]:
        with pytest.raises(nbenv.NbenvError, match=words):
            stage(env, name, data)
    assert contents(stage(env, "only called.7z", tarred(FILES))) == FILES
