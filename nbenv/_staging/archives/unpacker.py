"""Writes an archive's members into a folder, and never outside it. Every format's reader uses this."""

import io
import os
import posixpath
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Literal, NamedTuple

from nbenv._base.file_kinds import JUPYTERS_FOLDER
from nbenv._base.threads import in_parallel, stop_if_abandoned
from nbenv._staging.limits import Damaged, FreeSpace, Unusable
from nbenv._staging.retrying_reads import CHUNK, RetryingFile
from nbenv._staging.stage_progress import Progress

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
# There, a backslash or a colon could also lead outside.
_FORBIDDEN = frozenset('\\:*?"<>|' if os.name == "nt" else "")
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_LONGEST_LINK = 4096
_WRITERS = 2  # one makes a file while the other holds the GIL; more only wait for it
_BATCH = 256


class Unpacker:
    """Writes an archive's members into a folder.

    Symbolic links are made last, so that no member can be written through one. `tarfile.data_filter` would not do
    instead: it lets an absolute name through, and resolving each member's path takes longer than writing a small file.
    """

    def __init__(self, target: Path) -> None:
        target.mkdir()
        self._top = os.path.realpath(target)
        self._folders = {""}
        self._links: dict[str, str] = {}
        self._resource_forks: set[str] = set()

    def path_of(self, member: str) -> str | None:
        """A member's path below the top. None for what macOS and Jupyter add, and for the top itself."""
        name = posixpath.normpath("." if member == "/" else member)  # Dropbox gives its top that name
        if name.startswith(("/", "../")) or name == ".." or name[1:3] == ":/" or "\0" in name:
            raise Unusable(f"its member {member!r} leads outside the folder that it is unpacked in")
        if not _FORBIDDEN.isdisjoint(name):
            raise Unusable(f"its member {member!r} has a character that Windows does not allow in a name")
        parts = name.split("/")
        is_clutter = name == "." or "__MACOSX" in parts or JUPYTERS_FOLDER in parts or parts[-1] == ".DS_Store"
        return None if is_clutter else name

    def folder(self, name: str) -> None:
        if name not in self._folders:
            try:
                os.makedirs(f"{self._top}/{name}", exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise _both(name) from None
            self._folders.add(name)

    def file(self, name: str, chunks: Iterable[bytes], *, executable: bool) -> None:
        parent, _, base = name.rpartition("/")
        if base.startswith("._"):  # macOS's tar puts one beside each file, and `._cat.jpg` is not a picture
            chunks = iter(chunks)
            first = next(chunks, b"")
            if first.startswith(_APPLE_DOUBLE):
                self._resource_forks.add(name)
                return
            chunks = chain([first], chunks)
        self.folder(parent)
        path, mode = f"{self._top}/{name}", 0o777 if executable else 0o666
        try:
            descriptor = os.open(path, _CREATE, mode)
        except FileExistsError:
            self._remove_earlier(name)
            descriptor = os.open(path, _CREATE, mode)
        try:
            for chunk in chunks:
                while (written := os.write(descriptor, chunk)) < len(chunk):
                    chunk = chunk[written:]
        finally:
            os.close(descriptor)
        if self._links:
            self._links.pop(name, None)

    def symbolic_link(self, name: str, leads_to: str) -> None:
        self._require_inside(name, posixpath.join(posixpath.dirname(name), leads_to))
        self.folder(posixpath.dirname(name))
        self._links[name] = leads_to

    def hard_link(self, name: str, original: str) -> None:
        self._require_inside(name, original)
        original = posixpath.normpath(original)
        source = f"{self._top}/{original}"
        if original in self._links:
            self.symbolic_link(name, self._links[original])
        elif original in self._resource_forks:
            self._resource_forks.add(name)
        elif not os.path.isfile(source):
            raise Unusable(f"its link {name!r} leads to {original!r}, which it does not hold")
        elif original != name:
            self.folder(posixpath.dirname(name))
            self._remove_earlier(name)
            try:
                os.link(source, f"{self._top}/{name}")
            except OSError:
                self.copy(name, original)

    def copy(self, name: str, original: str) -> None:
        self._require_inside(name, original)
        source = f"{self._top}/{posixpath.normpath(original)}"
        FreeSpace(Path(self._top)).claim(os.path.getsize(source))
        with open(source, "rb") as reader:
            self.file(name, iter(lambda: reader.read(CHUNK), b""), executable=False)

    def finish(self) -> None:
        for name, leads_to in self._links.items():
            self._remove_earlier(name)
            os.symlink(leads_to, f"{self._top}/{name}")
        for name in self._links:  # a link may lead out by way of another
            if not Path(os.path.realpath(f"{self._top}/{name}")).is_relative_to(self._top):
                raise _leads_out(name)

    def _remove_earlier(self, name: str) -> None:
        """Removes the member that has this name already.

        Of two members with one name, the later wins, as it does with tar and unzip.
        """
        path = f"{self._top}/{name}"
        if os.path.isdir(path):
            raise _both(name)
        if os.path.lexists(path):
            os.unlink(path)

    def _require_inside(self, name: str, destination: str) -> None:
        try:
            self.path_of(destination)
        except Unusable:
            raise _leads_out(name) from None


def _leads_out(name: str) -> Unusable:
    return Unusable(f"its link {name!r} leads outside the folder that it is unpacked in")


def _both(name: str) -> Unusable:
    return Unusable(f"it has {name!r} as a folder, and also as a file or a link")


class Archive(NamedTuple):
    parts: Sequence[Path]  # several if it is split, with the one to open first
    target: Path
    encoding: str | None
    progress: Progress

    @property
    def path(self) -> Path:
        return self.parts[0]

    def open(self, on_read: Callable[[int], None] | None = None) -> IO[bytes]:
        return io.BufferedReader(RetryingFile(self.path, on_read), CHUNK)


class Member(NamedTuple):
    name: str
    size: int
    kind: Literal["file", "folder", "link", "hard link", "copy"]
    executable: bool = False
    crc: int | None = None
    leads_to: str | None = None  # for a link whose target is in the index, not in its content


_Batch = list[tuple[str, Member, list[bytes]]]


def unpack_indexed(archive: Archive, members: Sequence[Member], read: Callable[[int], Iterable[bytes]]) -> None:
    """Unpacks an archive whose members are known beforehand.

    `read` gives the content of the member with that number. It is called in order, and its result is used up.
    """
    unpacker = Unpacker(archive.target)
    # Everything that the index can give away is refused before a byte is written.
    destinations = [unpacker.path_of(member.name) for member in members]
    FreeSpace(archive.target).claim(*(member.size for member in members))
    step = archive.progress.begin("Staging", sum(member.size for member in members))
    # Of two members with one name the later wins, so the order of writing does not matter.
    wanted = {destination: member for member, destination in zip(members, destinations, strict=True) if destination}

    def content(number: int, member: Member) -> Iterator[bytes]:
        size = crc = 0
        if member.size:
            for chunk in read(number):
                stop_if_abandoned()
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
                step.advance(len(chunk))
                yield chunk
        if size != member.size or member.crc not in (None, crc):
            raise Damaged(f"{member.name!r} fails its checksum")

    def batches() -> Iterator[_Batch]:
        """Yields batches of small files for other threads, and makes the rest itself."""
        batch: _Batch = []
        held = 0
        for number, (member, destination) in enumerate(zip(members, destinations, strict=True)):
            chunks = content(number, member)
            if destination is None or wanted[destination] is not member:
                deque(chunks, maxlen=0)  # the next member may follow it in one stream
            elif member.kind == "folder":
                unpacker.folder(destination)
            elif member.kind == "link" and member.size < _LONGEST_LINK:
                unpacker.symbolic_link(
                    destination, member.leads_to or b"".join(chunks).decode(errors="surrogateescape")
                )
            elif member.size > CHUNK:
                unpacker.file(destination, chunks, executable=member.executable)
                deque(chunks, maxlen=0)  # a resource fork is left unread
            elif member.leads_to is None:
                batch.append((destination, member, list(chunks)))
                held += member.size
            if len(batch) == _BATCH or held > CHUNK:
                stop_if_abandoned()
                yield batch
                batch, held = [], 0
        yield batch

    unwritten, lock = batches(), threading.Lock()

    def write_a_batch(task: None) -> list[None]:
        with lock:
            batch = next(unwritten, None)
        for destination, member, chunks in batch or ():
            unpacker.file(destination, chunks, executable=member.executable)
        return [] if batch is None else [task]

    in_parallel(write_a_batch, [None] * _WRITERS, _WRITERS)
    for destination, member in wanted.items():
        if member.kind == "hard link":
            unpacker.hard_link(destination, member.leads_to or "")
        elif member.kind == "copy":
            unpacker.copy(destination, member.leads_to or "")
    unpacker.finish()


def pieces(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """The next `size` bytes, or as many as there are."""
    while size and (chunk := stream.read(min(CHUNK, size))):
        size -= len(chunk)
        yield chunk
