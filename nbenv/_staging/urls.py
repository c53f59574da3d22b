"""Where a link leads, and what it is called in messages and on disk.

Any part of it but the host and the file's name may be a token.
"""

import re
from contextlib import suppress
from email.message import Message
from email.utils import collapse_rfc2231_value
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from nbenv._base.redaction import MASK, is_secret_name, mask_secrets
from nbenv._staging.archives.formats import format_of
from nbenv._staging.verify import fingerprint

# These sign a link to S3, Google Cloud or Azure, and are new each time that it is asked for.
_SIGNING = r"x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|sig|s[et]|sk[et]"
_LONGEST_NAME = 200  # bytes, which leaves room for a prefix
_NO_NAME = "download"
_DROPBOX = ("dropbox.com", "www.dropbox.com")
_HUGGING_FACE = ("huggingface.co", "www.huggingface.co", "hf.co")
HF_TOKEN_GOES_TO = ("https://huggingface.co", "https://huggingface.co:443")


class Url:
    def __init__(self, text: str) -> None:
        try:
            self._as_typed = urlsplit(text.strip())
            self._parts = _files_own_address(self._as_typed)
            self.host, self._port = self._parts.hostname or "", self._parts.port
        except ValueError:
            raise ValueError("source looks like a URL, but its host or its port is not valid.") from None
        if self._parts.scheme not in ("http", "https") or not self.host:
            raise ValueError(
                "source is a URL that does not start with http:// or https:// and a host. "
                "Download it with its own tool, and give its path."
            )
        self.text = self._parts.geturl()
        self._query = parse_qsl(self._parts.query, keep_blank_values=True)
        self.name = self._safe(_last_part(self.text))

    def __str__(self) -> str:
        port = f":{self._port}" if self._port else ""
        folders = "/…" if self._parts.path.count("/") > 1 else ""
        return f"{self._parts.scheme}://{self.host}{port}{folders}/{self.name}"

    @property
    def key(self) -> str:
        """The name of its folder, which is the same for a link that has only been signed or shared anew."""
        return _key(self._parts, without=("st", "e") if self.host in _DROPBOX else ())

    @property
    def key_as_typed(self) -> str:
        """The name of the folder in which nbenv 0.2 kept it."""
        return _key(self._as_typed)

    @property
    def takes_hf_token(self) -> bool:
        return may_get_hf_token(self.text)

    @property
    def is_drive_share_link(self) -> bool:
        """Whether it leads to one of Google Drive's pages. `/uc?id=` and `/export?format=` give the file itself."""
        is_googles = self.host in ("drive.google.com", "docs.google.com")
        return is_googles and self._parts.path.rpartition("/")[2] not in ("uc", "export", "pub", "tq")

    def file_name(self, disposition: str, final_url: str) -> str:
        """Chooses the name of the downloaded file.

        From the server's word, this URL or the one that it led to: an archive's name, else one with a suffix.
        """
        with suppress(UnicodeError):  # a header is read as Latin-1, but servers put UTF-8 in it
            disposition = disposition.encode("latin-1").decode()
        header = Message()
        header["Content-Disposition"] = disposition
        offered = [value for key, value in header.get_params([], "Content-Disposition") if key == "filename"]
        servers = collapse_rfc2231_value(offered[-1]) if offered else ""  # the last is `filename*`, if there is one
        names = [self._safe(servers), self.name, self._safe(_last_part(final_url))]
        return max(names, key=lambda name: (format_of(name) is not None, "." in name, name != _NO_NAME))

    def _safe(self, name: str) -> str:
        """A name that every system allows, that stays in its folder, and that holds no token."""
        name = re.split(r"[/\\]", name)[-1]
        tokens = [value for key, value in self._query if is_secret_name(key) or re.fullmatch(_SIGNING, key.lower())]
        for token in (*tokens, unquote(self._parts.password or "")):
            if len(token) >= 6:
                name = name.replace(token, "_")
        name = re.sub(r'[\0-\x1f\x7f:*?"<>|\ud800-\udfff]', "_", mask_secrets(name).replace(MASK, "_"))
        name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore").strip(". ")
        if "." not in name and re.search(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{12}", name):
            return _NO_NAME  # it may be the link's token
        return f"_{name}" if re.match(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)", name) else name or _NO_NAME


def may_get_hf_token(address: str) -> bool:
    """Whether an address, just as it is, is Hugging Face's own, and has no login in it."""
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.lower()}" in HF_TOKEN_GOES_TO


def _files_own_address(link: SplitResult) -> SplitResult:
    """Turns a link to a file's page on Dropbox, GitHub or Hugging Face into one to the file."""
    if link.hostname in _DROPBOX and re.match(r"/(s|sh|scl)/", link.path):
        others = [pair for pair in link.query.split("&") if pair and not pair.startswith(("dl=", "raw="))]
        return link._replace(query="&".join([*others, "dl=1"]))
    if link.hostname in ("github.com", "www.github.com"):
        return link._replace(path=re.sub(r"^(/[^/]+/[^/]+)/blob/", r"\1/raw/", link.path))
    if link.netloc.lower() in _HUGGING_FACE and link.scheme in ("http", "https"):
        # `raw` gives a large file's pointer. The oldest repositories have no owner in their name.
        page = re.match(r"((?:/datasets|/spaces|/kernels)?(?:/[^/]+){1,2})/(?:blob|raw|resolve)(/[^/]+/.+)", link.path)
        if page and not link.path.startswith("/buckets/"):  # the other names, and http, would only redirect
            return link._replace(scheme="https", netloc=_HUGGING_FACE[0], path=f"{page[1]}/resolve{page[2]}")
    return link


def _key(link: SplitResult, without: tuple[str, ...] = ()) -> str:
    query = [pair for pair in parse_qsl(link.query, keep_blank_values=True) if pair[0] not in without]
    if any(name.lower().endswith(("signature", "sig")) for name, _ in query):
        query = [pair for pair in query if not re.fullmatch(_SIGNING, pair[0].lower())]
    return fingerprint([link.username, link.hostname or "", link.port, link.path, query])[:12]


def _last_part(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2].partition(";")[0])
