"""Downloads a URL into the project, once, and goes on from where a transfer was cut.

<data>/downloads/<key>/<name>            the file; it gets this name only when it is complete
<data>/downloads/<key>/.download.json    its `DownloadNote`
<data>/downloads/<key>/.partial          what has arrived so far, with its own record in .partial.json
"""

from __future__ import annotations

import errno
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import requests
from urllib3.exceptions import MaxRetryError

from nbenv._base.file_kinds import POINTER, WEB_PAGE, kind_of
from nbenv._base.log import logger
from nbenv._base.system import whole_number
from nbenv._base.threads import sleep_unless_abandoned, stop_if_abandoned
from nbenv._base.words import duration, size
from nbenv._project.backups import rename_as_backup
from nbenv._staging import web
from nbenv._staging.archives.formats import format_of
from nbenv._staging.destinations import locked
from nbenv._staging.limits import FreeSpace, NoSpace, Unusable
from nbenv._staging.retrying_reads import CHUNK
from nbenv._staging.stage_progress import Progress
from nbenv._staging.urls import Url
from nbenv._staging.verify import KnownHashes, LfsPointer, WrongHash, hash_of, is_lfs_pointer

_OVERLAP = 4096  # the last bytes that have arrived are asked for again, and must be the same
_CANNOT_APPEND = (errno.EOPNOTSUPP, errno.ENOSYS, errno.ESPIPE, errno.EINVAL, errno.EPERM, errno.EIO)


class DownloadNote(NamedTuple):
    name: str
    size: int | None
    version: str | None  # the server's ETag or Last-Modified


class _StartOver(Exception):
    """A failure after which what has arrived so far is of no use."""


class Download:
    def __init__(
        self, url: Url, folder: Path, sha256: str | None, area: Path, internet_menu: str | None, progress: Progress
    ) -> None:
        """Prepares a download. `area` is on the local disk that the file will be staged to."""
        self._url, self._folder, self._sha256, self._area = url, folder, sha256, area
        self._server, self._progress = web.Server(url, internet_menu), progress
        self._note_file = folder / ".download.json"
        self._partial, self._partial_note = folder / ".partial", folder / ".partial.json"
        self._earlier_partial = folder / ".partial.earlier"
        self._hashes = KnownHashes(area / "hashes")
        self._fault_of_the_old_copy: str | None = None

    def fetch(self) -> Path:
        if done := self._already_there():
            return done
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with locked(self._area / self._url.key, self._folder / ".lock"):
                try:
                    return self._already_there() or self._keep_trying()
                finally:
                    with suppress(OSError):
                        self._folder.rmdir()  # if nothing arrived
        except Unusable as error:
            if self._fault_of_the_old_copy is None or isinstance(error, (WrongHash, LfsPointer)):
                raise
            raise Unusable(f"the copy that is kept {self._fault_of_the_old_copy}, and {error}") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the last of the room is needed for checkpoints
                self._partial.unlink(missing_ok=True)
            raise

    def _already_there(self) -> Path | None:
        note = _read_note(self._note_file)
        if note is None:
            return None
        path = self._folder / note.name
        if not path.is_file() or path.stat().st_size != note.size:
            return None
        if self._sha256 and (found := self._hashes.sha256(path, self._progress)) != self._sha256:
            self._fault_of_the_old_copy = f"has the SHA-256 {found}, not {self._sha256}"
            return None
        if not self._sha256 and is_lfs_pointer(path):
            self._fault_of_the_old_copy = "is only a Git LFS pointer"
            return None
        return path

    def _keep_trying(self) -> Path:
        furthest, retries = self._arrived(), web.RETRIES
        while True:
            stop_if_abandoned()
            try:
                return self._attempt()
            except _StartOver:
                self._partial.unlink(missing_ok=True)
                cause, asked_wait = "the file keeps changing on the server", 0.0
            except web.Interrupted as error:
                cause, asked_wait = str(error), error.wait
            if self._arrived() > furthest:
                furthest, retries = self._arrived(), web.RETRIES
                continue
            try:
                retries = retries.increment()
            except MaxRetryError:
                so_far = f" after {size(self._arrived())}" if self._arrived() else ""
                raise Unusable(f"the download stopped{so_far}, since {cause}. Run the cell again to go on") from None
            pause = retries.get_backoff_time()
            if asked_wait > pause:
                pause = asked_wait
                self._progress.begin(f"Waiting {duration(pause)}, as the server asks, for", None)
            logger.debug("Trying the download again in %g s, since %s.", pause, cause)
            sleep_unless_abandoned(pause)

    def _attempt(self) -> Path:
        self._folder.mkdir(exist_ok=True)  # a rank that failed has removed it
        begun = _read_note(self._partial_note)
        start = 0
        # Without a version, only the hash can show that two pieces are of one file.
        if begun and begun.size and (begun.version or self._sha256) and self._arrived() <= begun.size:
            start = max(0, self._arrived() - _OVERLAP)
        with self._server.ask(start, begun.version if begun else None) as response:
            if response.status_code == 200 and _is_from_the_start(response):
                return self._begin(response)
            if not (start and begun and self._continues(response, begun, start)):
                raise _StartOver
            return self._go_on(web.sent_pieces(response), begun, start)

    def _continues(self, response: requests.Response, begun: DownloadNote, start: int) -> bool:
        """Whether a response goes on from what has arrived. Not every server heeds If-Range."""
        sent, version = response.headers.get("Content-Range", ""), web.version_of(response)
        is_the_rest = sent.startswith(f"bytes {start}-") and sent.endswith(f"/{begun.size}")
        return is_the_rest and (version == begun.version or bool(self._sha256 and not version))

    def _begin(self, response: requests.Response) -> Path:
        headers = response.headers
        name = self._progress.name = self._url.file_name(headers.get("Content-Disposition", ""), response.url)
        pieces, is_decoded = web.file_pieces(response, name)
        first = next(pieces, b"")
        is_html = "text/html" in headers.get("Content-Type", "") and first.lstrip().startswith(b"<")
        wants_html = self._url.name.lower().endswith((".html", ".htm")) and not format_of(name)
        if (is_html or kind_of(first) == WEB_PAGE) and not wants_html:
            raise Unusable(
                "the server sent a web page, not the file. It may be a login page or a preview. "
                "Get a direct link, or download the file and give its path"
            )
        if kind_of(first) == POINTER and hashlib.sha256(first).hexdigest() != self._sha256:
            raise LfsPointer("Give the link of the file's page, such as https://github.com/<owner>/<name>/blob/main/…")
        has_an_end = "Content-Length" in headers or response.raw.chunked or is_decoded
        if not (has_an_end or self._sha256 or format_of(name)):
            self._progress.notes.append("the server gave no length, so it may be cut short. `sha256=` would show that")
        length = None if is_decoded else whole_number(headers.get("Content-Length"))
        note = DownloadNote(name, length, web.version_of(response))
        self._partial.unlink(missing_ok=True)
        self._require_space(note, 0)
        self._partial_note.write_text(json.dumps(note._asdict()))
        digest = hashlib.sha256()
        with self._partial.open("wb") as file:
            self._write(chain([first], pieces), file, note, digest)
        return self._finish(note, digest, is_resumed=False)

    def _go_on(self, pieces: Iterator[bytes], note: DownloadNote, start: int) -> Path:
        with self._partial.open("rb") as file:
            file.seek(start)
            overlap = file.read()
        sent = b""
        while len(sent) <= len(overlap) and (piece := next(pieces, b"")):
            sent += piece
        if not sent.startswith(overlap):
            raise _StartOver
        self._require_space(note, start)
        self._progress.name = note.name
        digest = hash_of(self._partial, self._progress) if self._sha256 else hashlib.sha256()
        new = sent[len(overlap) :]
        digest.update(new)
        with self._extended(start + len(overlap), new) as extended:
            self._write(pieces, extended, note, digest)
        return self._finish(note, digest, is_resumed=True)

    @contextmanager
    def _extended(self, length: int, new: bytes) -> Iterator[BinaryIO]:
        """Adds `new` to the `length` bytes that have arrived, and opens the file for more.

        A file on a Databricks volume cannot be appended to, so there it is written again from its start.
        """
        try:
            with self._partial.open("ab") as file:
                file.write(new)
        except OSError as error:
            if error.errno not in _CANNOT_APPEND:
                raise
        else:
            with self._partial.open("ab") as file:
                yield file
            return
        earlier = self._partial.replace(self._earlier_partial)
        with self._partial.open("wb") as file:
            with earlier.open("rb") as source:
                while chunk := source.read(min(CHUNK, length - file.tell())):
                    stop_if_abandoned()
                    file.write(chunk)
            earlier.unlink()
            file.write(new)
            yield file

    def _write(self, pieces: Iterator[bytes], file: BinaryIO, note: DownloadNote, digest: hashlib._Hash) -> None:
        step = self._progress.begin("Downloading", note.size, file.tell())
        for piece in pieces:
            stop_if_abandoned()
            file.write(piece)
            step.advance(len(piece))
            if self._sha256:
                digest.update(piece)

    def _require_space(self, note: DownloadNote, start: int) -> None:
        if note.size is None:
            return
        try:
            FreeSpace(self._folder).claim(note.size - start)
            if format_of(note.name):
                FreeSpace(self._area).claim(note.size)
        except NoSpace as error:
            raise NoSpace(f"{error}. Free some room, or use a larger disk") from None

    def _finish(self, note: DownloadNote, digest: hashlib._Hash, *, is_resumed: bool) -> Path:
        """Gives what has arrived the file's name, if it is complete."""
        if note.size is not None and self._arrived() != note.size:
            raise web.Interrupted("the server sent another length than it announced")
        if self._sha256 and digest.hexdigest() != self._sha256:
            if is_resumed:
                raise _StartOver
            self._partial.unlink()
            self._partial_note.unlink()
            raise WrongHash(digest.hexdigest(), self._sha256)
        path = self._folder / note.name
        if backup := rename_as_backup(path):  # the user may have edited it
            self._progress.notes.append(f"it was downloaded again, and the copy that differed is now {backup}")
        self._note_file.write_text(json.dumps(note._replace(size=self._arrived())._asdict()))
        self._partial.rename(path)
        self._partial_note.unlink(missing_ok=True)
        self._earlier_partial.unlink(missing_ok=True)
        if self._sha256:
            self._hashes.remember(path, self._sha256)
        return path

    def _arrived(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0


def _read_note(path: Path) -> DownloadNote | None:
    try:
        note = DownloadNote(**json.loads(path.read_bytes()))
        return note if Path(note.name).name == note.name else None
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _is_from_the_start(response: requests.Response) -> bool:
    """Whether a 200 has the whole file. Some servers give that status to a part too."""
    part = re.fullmatch(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20})", response.headers.get("Content-Range", ""))
    return part is None or (int(part[1]), int(part[2]) + 1) == (0, int(part[3]))
