"""What a URL is called, in messages and on disk. Any part of it but the host and the file's name may be a token."""

from __future__ import annotations

import re
from email.message import Message
from email.utils import collapse_rfc2231_value
from urllib.parse import parse_qsl, unquote, urlsplit

from nbenv._core.redaction import MASK, is_secret_name, mask_secrets
from nbenv._storage.staging.unpack import format_of
from nbenv._storage.staging.verify import fingerprint

# These sign a link to S3, Google Cloud or Azure, and are new each time that it is asked for.
_SIGNING = r"x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|sig|s[et]|sk[et]"
_LONGEST_NAME = 200  # bytes, which leaves room for a prefix
_NO_NAME = "download"


class Url:
    def __init__(self, text: str) -> None:
        self.text = text.strip()
        try:
            self._parts = urlsplit(self.text)
            self.host, self._port = self._parts.hostname or "", self._parts.port
        except ValueError:
            raise ValueError("source looks like a URL, but its host or its port is not valid.") from None
        if self._parts.scheme not in ("http", "https") or not self.host:
            raise ValueError(
                "source is a URL that does not start with http:// or https:// and a host. "
                "Download it with its own tool, and give its path."
            )
        self._query = parse_qsl(self._parts.query, keep_blank_values=True)
        self.name = self._safe(_last_part(self.text))

    def __str__(self) -> str:
        port = f":{self._port}" if self._port else ""
        folders = "/…" if self._parts.path.count("/") > 1 else ""
        return f"{self._parts.scheme}://{self.host}{port}{folders}/{self.name}"

    @property
    def key(self) -> str:
        """The name of its folder, which is the same for a link that has only been signed anew."""
        is_signed = any(name.lower().endswith(("signature", "sig")) for name, _ in self._query)
        query = [pair for pair in self._query if not (is_signed and re.fullmatch(_SIGNING, pair[0].lower()))]
        return fingerprint([self._parts.username, self.host, self._port, self._parts.path, query])[:12]

    @property
    def is_drive_share_link(self) -> bool:
        """Whether it leads to one of Google Drive's pages. `/uc?id=` and `/export?format=` give the file itself."""
        is_googles = self.host in ("drive.google.com", "docs.google.com")
        return is_googles and self._parts.path.rpartition("/")[2] not in ("uc", "export", "pub", "tq")

    def file_name(self, disposition: str, final_url: str) -> str:
        """Chooses the name of the downloaded file.

        From the server's word, this URL or the one that it led to: an archive's name, else one with a suffix.
        """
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


def _last_part(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2].partition(";")[0])
