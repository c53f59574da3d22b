"""Asks a web server for a file, and reads its answer.

No error of requests is ever shown or chained: they quote the URL, token and all.
"""

import os
import re
import socket
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import responses
from itertools import chain

import requests
import urllib3

from nbenv._base.errors import causes
from nbenv._base.log import failing_alone
from nbenv._base.threads import Background, abandonment, stop_if_abandoned
from nbenv._base.words import duration
from nbenv._staging.limits import Unusable
from nbenv._staging.urls import Url, may_get_hf_token
from nbenv._version import __version__

TIMEOUT = (15.0, 60.0)  # to connect, and between two pieces
LONGEST_WAIT = 301.0  # that a server may ask for: Hugging Face's five minutes, rounded up
_TICK = 0.05
_PIECE = 1 << 16  # a cut loses the piece that was on its way
# For attempts that get no further. The download counts them itself, so that Stop can end a pause.
RETRIES = urllib3.Retry(total=4, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504))
_NEEDS_A_LOGIN = "The link needs a login, or has expired. Get a direct link, or download the file and give its path"
_ADVICE = {401: _NEEDS_A_LOGIN, 403: _NEEDS_A_LOGIN, 404: "Check the link: a private file may also get this answer"}
# Servers put these in Content-Encoding too, though they have done nothing to the file.
_NO_ENCODING = ("", "identity", "none", "binary", "7bit", "8bit", "utf-8", "utf8", "aws-chunked")
# The encodings that a file's name may show, in which case the file is wanted as it is.
_SUFFIXES = {"gzip": (".gz", ".tgz"), "zstd": (".zst", ".zstd", ".tzst"), "br": (".br",), "compress": (".z",)}
_GZIP_START = b"\x1f\x8b"


class Interrupted(Exception):
    """A failure that is worth another attempt, after at least `wait` seconds."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class _TokenSession(requests.Session):
    """Sends a token for as long as the redirects stay on Hugging Face's own host."""

    def __init__(self, token: str) -> None:
        super().__init__()
        self._token = token
        self.auth = self._add_token

    def _add_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        if not may_get_hf_token(prepared_request.url or ""):
            prepared_request.headers.pop("Authorization", None)


class Server:
    """The server behind one URL."""

    def __init__(self, url: Url, internet_menu: str | None) -> None:
        self._url, self._internet_menu = url, internet_menu
        self._token = os.environ.get("HF_TOKEN", "").strip() if url.takes_hf_token else ""
        self._has_answered = False

    @contextmanager
    def ask(self, start: int = 0, version: str | None = None) -> Iterator[requests.Response]:
        """Asks for the file from byte `start` on, provided that it is still that `version`. Stop ends any wait."""
        headers = {"Accept-Encoding": "identity", "User-Agent": f"nbenv/{__version__}"}  # Zenodo refuses requests' own
        if start:
            headers |= {"Range": f"bytes={start}-"} | ({"If-Range": version} if version else {})
        asking = Background(lambda: self._get(headers), "nbenv-files")
        while not asking.wait(_TICK):
            stop_if_abandoned()
        with asking.result() as response:
            self._has_answered = True
            if not (response.status_code == 200 or (start and response.status_code in (206, 416))):
                raise self._refusal(response)
            with _cut_when_stopped(response):
                yield response

    def _get(self, headers: dict[str, str]) -> requests.Response:
        if not re.fullmatch(r"[!-~]*", self._token):
            raise Unusable("HF_TOKEN has a character that no token has. Copy it again")
        try:
            with _TokenSession(self._token) if self._token else requests.Session() as session:
                return session.get(self._url.text, headers=headers, stream=True, timeout=TIMEOUT)
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise self._unreachable(error) from None

    def _refusal(self, response: requests.Response) -> Exception:
        status = response.status_code
        answer = f"the server answered {status} {responses.get(status, '')}".strip()
        if RETRIES.is_retry("GET", status):
            wait = _retry_after(response)
            if wait > LONGEST_WAIT:
                return Unusable(f"{answer}, and asks for a wait of {duration(wait)}. Run the cell again after that")
            return Interrupted(answer, wait)
        if self._url.takes_hf_token and status in (401, 403):
            if not self._token:
                return Unusable(f"{answer}. Check the link. For a private or gated file, run `env.secret('HF_TOKEN')`")
            if "Authorization" in response.request.headers:
                return Unusable(f"{answer}. Check that HF_TOKEN is valid, and that its account has access to the file")
            return Unusable(f"{answer} after a redirect to another host, which gets no HF_TOKEN. Use huggingface_hub")
        return Unusable(f"{answer}. {_ADVICE.get(status, 'Check the link')}")

    def _unreachable(self, error: Exception) -> Exception:
        if isinstance(error, requests.TooManyRedirects):
            return Unusable(f"the server redirects in a circle. {_NEEDS_A_LOGIN}")
        if isinstance(error, ValueError):
            return Unusable("the link, or one that it redirects to, is not a valid web address")
        if self._has_answered:
            return Interrupted(f"the server could no longer be reached ({_cause(error)})")
        if isinstance(error, requests.exceptions.SSLError):
            return Unusable(f"no secure connection could be made ({_cause(error)})")
        menu = self._internet_menu
        advice = f"If the internet is off, switch it on under {menu}" if menu else "Check the link and the network"
        return Unusable(f"the server cannot be reached ({_cause(error)}). {advice}")


def version_of(response: requests.Response) -> str | None:
    """Reads the header that identifies this version of the file. If-Range takes no weak ETag."""
    tag = response.headers.get("ETag", "")
    return tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified")


def sent_pieces(response: requests.Response) -> Iterator[bytes]:
    """Yields the body as it was sent."""
    try:
        yield from response.raw.stream(_PIECE, decode_content=False)
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise Interrupted(f"the connection broke ({_cause(error)})") from None
    stop_if_abandoned()  # Stop closes the line, which looks like the end of a body that has no length
    if response.raw.length_remaining:  # urllib3 1 does not mind
        raise Interrupted("the connection was closed early")


def _encodings_of(response: requests.Response) -> list[str]:
    """Lists the compressions that the server says it has applied, the last one first."""
    names = (
        name.strip().removeprefix("x-") for name in response.headers.get("Content-Encoding", "").lower().split(",")
    )
    return [name for name in names if name not in _NO_ENCODING][::-1]


def file_pieces(response: requests.Response, name: str) -> tuple[Iterator[bytes], bool]:
    """Gives the pieces of the file called `name`, and whether they had to be decompressed.

    Some servers compress though asked not to. Others say so of any .gz file, which is wanted as it is.
    """
    pieces, encodings = sent_pieces(response), _encodings_of(response)
    if len(encodings) == 1 and name.lower().endswith(_SUFFIXES.get(encodings[0], ())):
        first = next(pieces, b"")
        pieces = chain([first], pieces)
        if not _is_gzipped_twice(first):
            return pieces, False
    for encoding in encodings:
        if encoding not in ("gzip", "deflate"):
            kind = encoding if re.fullmatch(r"\w{1,12}", encoding) else "an unknown method"
            raise Unusable(f"the server compressed it with {kind}, unasked. Download it another way, and give its path")
        pieces = _inflated(pieces)
    return pieces, bool(encodings)


def _inflated(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Decompresses gzip or deflate. urllib3 could, but takes a stream that is cut short for a complete one."""
    stream = None
    for piece in pieces:
        while piece:
            if stream is None or stream.eof:  # gzip may have several members
                has_header = piece[0] == _GZIP_START[0] or piece[0] & 0x0F == zlib.DEFLATED
                stream = zlib.decompressobj(32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            try:
                yield stream.decompress(piece, _PIECE)
            except zlib.error:
                raise Interrupted("the server's compressed answer was damaged") from None
            piece = stream.unused_data if stream.eof else stream.unconsumed_tail
    if stream:
        yield stream.flush()
        if not stream.eof:
            raise Interrupted("the server's compressed answer was cut short")


def _is_gzipped_twice(start: bytes) -> bool:
    with suppress(zlib.error):
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(start, 2) == _GZIP_START
    return False


@contextmanager
def _cut_when_stopped(response: requests.Response) -> Iterator[None]:
    """Shuts the connection if the work is abandoned during the block. Only that wakes a thread that is reading it."""

    abandoned = abandonment()

    def watch(line: socket.socket) -> None:
        while line.fileno() >= 0 and not abandoned.wait(_TICK):
            pass
        with suppress(OSError):  # the block has ended
            line.shutdown(socket.SHUT_RDWR)

    with ExitStack() as stack:
        with failing_alone("Watching a download"):  # an empty body has no connection any more
            line = stack.enter_context(socket.fromfd(response.raw.fileno(), socket.AF_INET, socket.SOCK_STREAM))
            Background(lambda: watch(line), "nbenv-files")
        yield


def _retry_after(response: requests.Response) -> float:
    """Reads how many seconds the server asks to be left alone for."""
    # Hugging Face gives the requests that remain, and the whole seconds until there are more: "resolvers";r=0;t=55
    used_up = re.search(r";\s*r=0\s*;\s*t=([0-9]{1,9})", response.headers.get("RateLimit", ""))
    if used_up and response.status_code == 429:
        return int(used_up[1]) + 1
    try:
        return RETRIES.get_retry_after(response.raw) or 0.0
    except urllib3.exceptions.InvalidHeader:
        return 0.0


def _cause(error: BaseException) -> str:
    """The system's own words, from under the layers that quote the URL."""
    *_, error = causes(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return "it timed out" if isinstance(error, TimeoutError) else type(error).__name__
