"""The names in a zip. Without the UTF-8 flag they are in some code page, and the zip does not say which.

A general detector such as charset-normalizer needs more text than a few names give: it takes GBK for Korean.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from zipfile import ZipInfo

from nbenv._staging.limits import Unusable

_UTF8_FLAG = 0x800
_UNICODE_PATH = 0x7075
_ACCENTS = "[À-ÖØ-öø-ÿ]{1,2}"
# What the words of a name look like in each code page that Windows Explorer writes. The first best match wins.
_CODE_PAGES = {
    "cp850": rf"(?<=[A-Za-z]){_ACCENTS}(?![^\0-\x7f])|(?<![^\0-\x7f]){_ACCENTS}(?=[A-Za-z])|(?<= )[àéè](?= )",
    "cp866": r"(?<![^\W\d_])[А-ЯЁа-яё]+(?![^\W\d_])",
}
# The same for two-byte code pages, as the bytes of their everyday characters and punctuation.
_TWO_BYTE_PAGES = {
    "cp932": rb"[\x81-\x83\x88-\x98].",
    "cp949": rb"[\xa1\xa3\xb0-\xc8][\xa1-\xfe]",
    "gbk": rb"[\xa1\xa3\xb0-\xd7][\xa1-\xfe]",
    "cp950": rb"[\xa1\xa4-\xc6].",
}
_SAMPLE = 500


def member_names(members: Sequence[ZipInfo], encoding: str | None, notes: list[str]) -> list[str]:
    """The names, with forward slashes. A guess at their code page is added to `notes`."""
    names = [_declared_name(member, encoding) for member in members]
    legacy = [name for name in names if isinstance(name, bytes)]
    page = _guess(legacy) if legacy else None
    decoded = (name.decode(page or "cp437") if isinstance(name, bytes) else name for name in names)
    if page:
        notes.append(f"its file names are not Unicode, and were read as {page}. If they look wrong, give `encoding=`")
    return [name.replace("\\", "/") for name in decoded]  # in that order: 0x5C can be half of a kanji


def _declared_name(member: ZipInfo, encoding: str | None) -> str | bytes:
    name = member.orig_filename
    if name.isascii() or member.flag_bits & _UTF8_FLAG:
        return name
    raw, extra = name.encode("cp437"), member.extra
    while len(extra) >= 9:
        kind, length, _, checksum = struct.unpack_from("<HHBL", extra)
        if kind == _UNICODE_PATH and checksum == zlib.crc32(raw):
            return extra[9 : 4 + length].decode(errors="replace")
        extra = extra[4 + length :]
    for each in filter(None, (encoding, "utf-8")):  # Finder and Info-ZIP write UTF-8 without saying so
        with suppress(UnicodeDecodeError):
            return raw.decode(each)
    if encoding:
        raise Unusable(f"its file names are not in {encoding}. Give another `encoding=`, or none")
    return raw


def _guess(names: Sequence[bytes]) -> str:
    everything = b"/".join(names)
    sample = b"/".join(list(dict.fromkeys(part for name in names[:_SAMPLE] for part in name.split(b"/"))))
    scores = {}
    for page in (*_CODE_PAGES, *_TWO_BYTE_PAGES):
        try:
            everything.decode(page)
        except UnicodeDecodeError:
            continue
        text = sample.decode(page)
        foreign = [character for character in text if not character.isascii()]
        if page in _CODE_PAGES:
            plausible = sum(map(len, re.findall(_CODE_PAGES[page], text)))
        else:
            plausible = sum(bool(re.fullmatch(_TWO_BYTE_PAGES[page], c.encode(page), re.DOTALL)) for c in foreign)
        scores[page] = plausible / len(foreign)
    return max(scores, key=scores.__getitem__)
