"""What each format's reader is handed, and the loop for those formats that have an index."""

from __future__ import annotations

import io
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple

from nbenv._base.threads import in_parallel
from nbenv._project.drive.watchdog import Job
from nbenv._staging.archives.unpacker import Unpacker
from nbenv._staging.limits import Damaged, FreeSpace
from nbenv._staging.retrying_reads import CHUNK, RetryingFile
from nbenv._staging.stage_progress import Progress

_LONGEST_LINK = 4096
_WRITERS = 2  # one makes a file while the other holds the GIL; more only wait for it
_BATCH = 256


class Archive(NamedTuple):
    parts: Sequence[Path]  # several if it is split, with the one to open first
    target: Path
    encoding: str | None
    job: Job
    progress: Progress

    @property
    def path(self) -> Path:
        return self.parts[0]

    def open(self, on_read: Callable[[int], None] | None = None) -> IO[bytes]:
        return io.BufferedReader(RetryingFile(self.path, self.job, on_read), CHUNK)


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
    unpacker, job = Unpacker(archive.target), archive.job
    # Everything that the index can give away is refused before a byte is written.
    places = [unpacker.place(member.name) for member in members]
    FreeSpace(archive.target).claim(*(member.size for member in members))
    step = archive.progress.begin("Staging", sum(member.size for member in members))
    # Of two members with one name the later wins, so the order of writing does not matter.
    wanted = {place: member for member, place in zip(members, places, strict=True) if place}

    def content(number: int, member: Member) -> Iterator[bytes]:
        size = crc = 0
        for chunk in read(number) if member.size else ():
            job.check()
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
            step.advance(len(chunk))
            yield chunk
        if size != member.size or member.crc not in (None, crc):
            raise Damaged(f"{member.name!r} fails its checksum")

    def batches() -> Iterator[_Batch]:
        """Yields batches of small files for other threads, and makes the rest itself."""
        batch: _Batch = []
        held = 0
        for number, (member, place) in enumerate(zip(members, places, strict=True)):
            chunks = content(number, member)
            if place is None or wanted[place] is not member:
                deque(chunks, maxlen=0)  # the next member may follow it in one stream
            elif member.kind == "folder":
                unpacker.folder(place)
            elif member.kind == "link" and member.size < _LONGEST_LINK:
                unpacker.symbolic_link(place, member.leads_to or b"".join(chunks).decode(errors="surrogateescape"))
            elif member.size > CHUNK:
                unpacker.file(place, chunks, executable=member.executable)
                deque(chunks, maxlen=0)  # a resource fork is left unread
            elif member.leads_to is None:
                batch.append((place, member, list(chunks)))
                held += member.size
            if len(batch) == _BATCH or held > CHUNK:
                job.check()
                yield batch
                batch, held = [], 0
        yield batch

    unwritten, lock = batches(), threading.Lock()

    def write_a_batch(task: None) -> list[None]:
        with lock:
            batch = next(unwritten, None)
        for place, member, chunks in batch or ():
            unpacker.file(place, chunks, executable=member.executable)
        return [] if batch is None else [task]

    in_parallel(write_a_batch, [None] * _WRITERS, _WRITERS)
    for place, member in wanted.items():
        if member.kind == "hard link":
            unpacker.hard_link(place, member.leads_to or "")
        elif member.kind == "copy":
            unpacker.copy(place, member.leads_to or "")
    unpacker.finish()


def pieces(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """The next `size` bytes, or as many as there are."""
    while size and (chunk := stream.read(min(CHUNK, size))):
        size -= len(chunk)
        yield chunk
