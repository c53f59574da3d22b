"""Downloads a URL into the project, once, and goes on from where a transfer was cut.

<data>/downloads/<key>/<name>            the file; it gets this name only when it is whole
<data>/downloads/<key>/.download.json    its `DownloadNote`
<data>/downloads/<key>/.partial          what has arrived so far, with its own record in .partial.json

No error of requests is ever shown or chained: they quote the URL, token and all.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from http.client import responses
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import requests
import urllib3

from nbenv._core.log import logger
from nbenv._core.system import whole_number
from nbenv._core.words import size
from nbenv._storage.drive.watch import Job
from nbenv._storage.earlier import set_aside
from nbenv._storage.staging.limits import FreeSpace, NoSpace, Unusable
from nbenv._storage.staging.locking import locked
from nbenv._storage.staging.progress import Progress
from nbenv._storage.staging.unpack import format_of, is_web_page
from nbenv._storage.staging.urls import Url
from nbenv._storage.staging.verify import KnownHashes, WrongHash, hash_of

PAUSES = (0.5, 1.0, 2.0, 4.0)  # between attempts that get no further
TIMEOUT = (15.0, 60.0)  # to connect, and between two pieces
_PIECE = 1 << 16  # a cut loses the piece that was on its way
_BUSY = (408, 429, 500, 502, 503, 504)
_NEEDS_A_LOGIN = "The link needs a login, or has expired. Get a direct link, or download the file and give its path"
_ADVICE = {401: _NEEDS_A_LOGIN, 403: _NEEDS_A_LOGIN, 404: "Check the link: a private file may also get this answer"}


class DownloadNote(NamedTuple):
    name: str
    size: int | None
    version: str | None  # the server's ETag or Last-Modified


class _Interrupted(Exception):
    """A failure that is worth another attempt."""


class _StartOver(Exception):
    """A failure after which what has arrived so far is of no use."""


class Download:
    def __init__(
        self, url: Url, folder: Path, sha256: str | None, area: Path, internet_menu: str | None, progress: Progress
    ) -> None:
        """Prepares a download. `area` is on the local disk that the file will be staged to."""
        self._url, self._folder, self._sha256, self._area = url, folder, sha256, area
        self._internet_menu, self._progress = internet_menu, progress
        self._note_file = folder / ".download.json"
        self._partial, self._partial_note = folder / ".partial", folder / ".partial.json"
        self._hashes = KnownHashes(area / "hashes")
        self._has_had_an_answer = False
        self._hash_of_the_old_copy: str | None = None  # if it is not the one that was asked for

    def fetch(self, job: Job) -> Path:
        if done := self._already_there(job):
            return done
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with locked(self._area / self._url.key, job, self._folder / ".lock"):
                try:
                    return self._already_there(job) or self._keep_trying(job)
                finally:
                    with suppress(OSError):
                        self._folder.rmdir()  # if nothing arrived
        except Unusable as error:
            if self._hash_of_the_old_copy is None or isinstance(error, WrongHash):
                raise
            old = self._hash_of_the_old_copy
            raise Unusable(f"the copy that is kept has the SHA-256 {old}, not {self._sha256}, and {error}") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # the last of the room is needed for checkpoints
                self._partial.unlink(missing_ok=True)
            raise

    def _already_there(self, job: Job) -> Path | None:
        note = _read_note(self._note_file)
        if note is None:
            return None
        path = self._folder / note.name
        if not path.is_file() or path.stat().st_size != note.size:
            return None
        if self._sha256 and (found := self._hashes.sha256(path, job, self._progress)) != self._sha256:
            self._hash_of_the_old_copy = found
            return None
        return path

    def _keep_trying(self, job: Job) -> Path:
        furthest, pauses = self._arrived(), iter(PAUSES)
        while True:
            job.check()
            try:
                return self._attempt(job)
            except _StartOver:
                self._partial.unlink(missing_ok=True)
                cause = "the file keeps changing on the server"
            except _Interrupted as error:
                cause = str(error)
            if self._arrived() > furthest:
                furthest, pauses = self._arrived(), iter(PAUSES)
                continue
            pause = next(pauses, None)
            if pause is None:
                so_far = f" after {size(self._arrived())}" if self._arrived() else ""
                raise Unusable(f"the download stopped{so_far}, since {cause}. Run the cell again to go on")
            logger.debug("Trying the download again in %g s, since %s.", pause, cause)
            job.cancelled.wait(pause)

    def _attempt(self, job: Job) -> Path:
        self._folder.mkdir(exist_ok=True)  # a rank that failed has removed it
        begun = _read_note(self._partial_note)
        start = 0
        # Without a version, only the hash can show that two pieces are of one file.
        if begun and begun.size and (begun.version or self._sha256):
            start = min(self._arrived(), begun.size - 1)  # a server refuses an empty range
        with self._request(start, begun) as response:
            if begun is None or response.status_code == 200:
                return self._begin(response, job)
            if not _continues(response, begun, start):
                raise _StartOver
            return self._receive(self._pieces(response, begun.name), begun, start, job)

    def _request(self, start: int, begun: DownloadNote | None) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        if start and begun:
            headers["Range"] = f"bytes={start}-"
            if begun.version:
                headers["If-Range"] = begun.version
        try:
            response = requests.get(self._url.text, headers=headers, stream=True, timeout=TIMEOUT)
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise self._unreachable(error) from None
        self._has_had_an_answer = True
        status = response.status_code
        if status == 200 or (start and status in (206, 416)):
            return response
        response.close()
        answer = f"the server answered {status} {responses.get(status, '')}".strip()
        if status in _BUSY:
            raise _Interrupted(answer)
        raise Unusable(f"{answer}. {_ADVICE.get(status, 'Check the link')}")

    def _unreachable(self, error: Exception) -> Exception:
        if isinstance(error, requests.TooManyRedirects):
            return Unusable(f"the server redirects in a circle. {_NEEDS_A_LOGIN}")
        if isinstance(error, ValueError):
            return Unusable("the link, or one that it redirects to, is not a valid web address")
        if self._has_had_an_answer:
            return _Interrupted(f"the server could no longer be reached ({_cause(error)})")
        if isinstance(error, requests.exceptions.SSLError):
            return Unusable(f"no secure connection could be made ({_cause(error)})")
        menu = self._internet_menu
        advice = f"If the internet is off, switch it on under {menu}" if menu else "Check the link and the network"
        return Unusable(f"the server cannot be reached ({_cause(error)}). {advice}")

    def _begin(self, response: requests.Response, job: Job) -> Path:
        headers = response.headers
        name = self._progress.name = self._url.file_name(headers.get("Content-Disposition", ""), response.url)
        length = None if _is_encoded(response, name) else whole_number(headers.get("Content-Length"))
        pieces = self._pieces(response, name)
        first = next(pieces, b"")
        is_html = "text/html" in headers.get("Content-Type", "") and first.lstrip().startswith(b"<")
        wants_html = self._url.name.lower().endswith((".html", ".htm")) and not format_of(name)
        if (is_html or is_web_page(first)) and not wants_html:
            raise Unusable(
                "the server sent a web page, not the file. It may be a login page or a preview. "
                "Get a direct link, or download the file and give its path"
            )
        if not ("Content-Length" in headers or response.raw.chunked or self._sha256 or format_of(name)):
            self._progress.notes.append("the server gave no length, so it may be cut short. `sha256=` would show that")
        self._partial.unlink(missing_ok=True)
        note = DownloadNote(name, length, _version(response))
        return self._receive(chain([first], pieces), note, 0, job)

    def _pieces(self, response: requests.Response, name: str) -> Iterator[bytes]:
        try:
            yield from response.raw.stream(_PIECE, decode_content=_is_encoded(response, name))
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise _Interrupted(f"the connection broke ({_cause(error)})") from None
        if response.raw.length_remaining:  # urllib3 1 does not mind
            raise _Interrupted("the connection was closed early")

    def _receive(self, pieces: Iterator[bytes], note: DownloadNote, start: int, job: Job) -> Path:
        self._require_space(note, start)
        if start:
            os.truncate(self._partial, start)
        else:
            self._partial_note.write_text(json.dumps(note._asdict()))
        self._progress.name = note.name
        digest = hash_of(self._partial, job, self._progress) if start and self._sha256 else hashlib.sha256()
        step = self._progress.begin("Downloading", note.size, start)
        with self._partial.open("ab") as file:
            for piece in pieces:
                job.check()
                file.write(piece)
                step.advance(len(piece))
                if self._sha256:
                    digest.update(piece)
        if note.size is not None and self._arrived() != note.size:
            raise _Interrupted("the server sent another length than it announced")
        if self._sha256 and digest.hexdigest() != self._sha256:
            if start:
                raise _StartOver
            self._partial.unlink()
            self._partial_note.unlink()
            raise WrongHash(digest.hexdigest(), self._sha256)
        return self._finish(note._replace(size=self._arrived()))

    def _require_space(self, note: DownloadNote, start: int) -> None:
        if note.size is None:
            return
        try:
            FreeSpace(self._folder).claim(note.size - start)
            if format_of(note.name):
                FreeSpace(self._area).claim(note.size)
        except NoSpace as error:
            raise NoSpace(f"{error}. Free some room, or use a larger disk") from None

    def _finish(self, note: DownloadNote) -> Path:
        path = self._folder / note.name
        if aside := set_aside(path):  # the user may have edited it
            self._progress.notes.append(f"it was downloaded again, and the copy that differed is now {aside}")
        self._note_file.write_text(json.dumps(note._asdict()))
        self._partial.rename(path)
        self._partial_note.unlink(missing_ok=True)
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


def _continues(response: requests.Response, begun: DownloadNote, start: int) -> bool:
    """Whether a response goes on from what has arrived. Not every server heeds If-Range."""
    sent = response.headers.get("Content-Range", "")
    is_the_rest = sent.startswith(f"bytes {start}-") and sent.endswith(f"/{begun.size}")
    return is_the_rest and _version(response) in (None, begun.version) and not _is_encoded(response, begun.name)


def _version(response: requests.Response) -> str | None:
    """Reads the header that identifies this version of the file. If-Range takes no weak ETag."""
    tag = response.headers.get("ETag", "")
    return tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified")


def _is_encoded(response: requests.Response, name: str) -> bool:
    """Whether the response has to be decompressed to give the file.

    Some servers compress though asked not to. Others say so of any .gz file, which is wanted as it is.
    """
    is_said = response.headers.get("Content-Encoding", "identity").lower() != "identity"
    return is_said and not name.lower().endswith((".gz", ".tgz"))


def _cause(error: BaseException) -> str:
    """The system's own words, from under the layers that quote the URL."""
    while below := error.__cause__ or error.__context__:
        error = below
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return "it timed out" if isinstance(error, TimeoutError) else type(error).__name__
