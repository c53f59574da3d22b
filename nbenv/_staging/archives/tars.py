"""Unpacks a tar, plain or compressed, in one pass."""

import gzip
import importlib
import shutil
import stat
import tarfile
from collections.abc import Iterator
from typing import IO, Any, Literal

from nbenv._base.errors import explain
from nbenv._base.modules import is_regular
from nbenv._base.threads import stop_if_abandoned
from nbenv._staging.archives import programs
from nbenv._staging.archives.unpacker import Archive, Unpacker
from nbenv._staging.limits import Damaged, FreeSpace, Unusable
from nbenv._staging.retrying_reads import CHUNK
from nbenv._staging.stage_progress import Step

_ZSTD_WINDOW_BITS = 31  # the most that `zstd --long` writes


def unpack_tar(archive: Archive, module: str | None = None) -> None:
    """Unpacks a tar archive, compressed or not.

    `module` has an `open()` that decompresses. tarfile's own streaming would not check gzip's checksum.
    """
    with _open(archive) as file:
        _unpack(importlib.import_module(module).open(file) if module else file, archive)


def unpack_zstd_tar(archive: Archive) -> None:
    if is_regular("compression.zstd"):  # from Python 3.14
        unpack_tar(archive, "compression.zstd")
    elif program := shutil.which("zstd"):
        FreeSpace(archive.target.parent).claim(archive.path.stat().st_size)
        with programs.output_of([program, "-dcqf", f"--long={_ZSTD_WINDOW_BITS}", str(archive.path)]) as output:
            _unpack(output, archive, "r|", archive.progress.begin("Staging", None))
    elif is_regular("zstandard"):
        decompressor = importlib.import_module("zstandard").ZstdDecompressor(max_window_size=1 << _ZSTD_WINDOW_BITS)
        with _open(archive) as file:
            _unpack(decompressor.stream_reader(file, read_across_frames=True), archive, "r|")
    else:
        raise Unusable(f"it is compressed with Zstandard. Run `pip install zstandard`, or {programs.REPACK}")


def _open(archive: Archive) -> IO[bytes]:
    size = archive.path.stat().st_size
    FreeSpace(archive.target.parent).claim(size)  # a tar has no index, so this is all that is known at first
    return archive.open(archive.progress.begin("Staging", size).advance)


def _unpack(stream: Any, archive: Archive, mode: Literal["r:", "r|"] = "r:", step: Step | None = None) -> None:
    """Unpacks the members of a tar stream.

    `r|` is for a stream that cannot seek, and `step` for one whose source is read by another process.
    """
    unpacker, space = Unpacker(archive.target), FreeSpace(archive.target)
    encoding = archive.encoding or "utf-8"
    try:
        with tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictHeader, encoding=encoding) as tar:
            while member := tar.next():
                stop_if_abandoned()
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep a record of each
                space.claim(member.size)
                if destination := unpacker.path_of(member.name):
                    _write(tar, member, destination, unpacker)
                if step:
                    step.advance(member.size)
    except tarfile.TarError as error:
        raise Damaged(explain(error)) from error
    _read_to_the_checksum(stream)
    unpacker.finish()


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, destination: str, unpacker: Unpacker) -> None:
    if member.isdir():
        unpacker.folder(destination)
    elif member.issym():
        unpacker.symbolic_link(destination, member.linkname)
    elif member.islnk():
        unpacker.hard_link(destination, member.linkname)
    elif member.isfile():
        unpacker.file(destination, _content(tar, member), executable=bool(member.mode & stat.S_IXUSR))
    else:
        raise Unusable(f"its member {member.name!r} is a device or a pipe, not a file")


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    reader = tar.extractfile(member)
    assert reader
    while chunk := reader.read(min(CHUNK, member.size)):
        stop_if_abandoned()
        yield chunk


def _read_to_the_checksum(stream: IO[bytes]) -> None:
    try:
        while stream.read(CHUNK):
            stop_if_abandoned()
    except gzip.BadGzipFile as error:
        # This comes only after the checksum has passed. Like tar, we overlook what follows that.
        if not str(error).startswith("Not a gzipped file"):
            raise


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises when it is damaged.

    tarfile takes a missing or damaged header for the end of the archive. Only a block of zeros is.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None
