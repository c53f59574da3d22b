"""Unpacks a zip: zipfile reads its index, and 7z the content that Python cannot."""

import io
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Literal
from zipfile import ZipInfo

from nbenv._staging.archives import programs
from nbenv._staging.archives.unpacker import Archive, Member, pieces, unpack_indexed
from nbenv._staging.limits import Encrypted, Unusable, require_within_limit
from nbenv._staging.retrying_reads import CHUNK

_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_OTHER_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field
_ENCRYPTED = 0x1
_DOS_FOLDER = 0x10
_UNIX = 3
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


def unpack_zip(archive: Archive) -> None:
    with archive.open() as file:
        parts, announced_members = _read_end_record(file)
        require_within_limit(announced_members)
        if parts > len(archive.parts):
            missing = archive.path.with_suffix(f".z{len(archive.parts):02}").name
            raise Unusable(f"it is split into {parts} parts, and {missing} is missing. Put all of them in one folder")
        if parts > 1:
            unpack_split_zip(archive)
            return
        with zipfile.ZipFile(file) as zipped:
            entries = zipped.infolist()
        if any(entry.flag_bits & _ENCRYPTED for entry in entries):
            raise Encrypted
        method = next((entry.compress_type for entry in entries if entry.compress_type not in _METHODS), None)
        if method is not None:
            _unpack_with_7z(archive, f"compressed with {_OTHER_METHODS.get(method, f'method {method}')}", entries)
            return
        entries = sorted(entries, key=lambda entry: entry.header_offset)  # a mount reads best from front to back
        names = member_names(entries, archive.encoding, archive.progress.notes)
        unpack_indexed(archive, list(map(_member, entries, names)), lambda number: _read(file, entries[number]))


def unpack_split_zip(archive: Archive) -> None:
    entries: list[zipfile.ZipInfo] = []
    part_with_the_index = archive.path if archive.path.suffix.lower() == ".zip" else archive.parts[-1]
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(part_with_the_index) as zipped:
        entries = zipped.infolist()
    _unpack_with_7z(archive, "a split zip", entries)


def _unpack_with_7z(archive: Archive, what_it_is: str, entries: list[zipfile.ZipInfo]) -> None:
    """Has 7z unpack a zip that Python cannot.

    The names are zipfile's if it could read the index, since each version of 7z decodes them differently.
    """
    members = programs.list_with_7z(archive, what_it_is)
    if [member.size for member in members] == [entry.file_size for entry in entries]:
        names = member_names(entries, archive.encoding, archive.progress.notes)
        members = [member._replace(name=name) for member, name in zip(members, names, strict=True)]
    elif archive.encoding:
        archive.progress.notes.append("`encoding=` was not used, since only 7z can read the names of this split zip")
    programs.extract_with_7z(archive, members)


def _read_end_record(file: IO[bytes]) -> tuple[int, int]:
    """How many parts there are and, for zip64, how many members: zipfile would spend gigabytes on a huge index."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - 66_000))
    tail = file.read()
    start = tail.rfind(b"PK\x06\x06")
    if start >= 0 and tail[start + 56 : start + 60] == b"PK\x06\x07":
        last_part, members = tail[start + 16 : start + 20], tail[start + 32 : start + 40]
        return int.from_bytes(last_part, "little") + 1, int.from_bytes(members, "little")
    start = tail.rfind(b"PK\x05\x06")
    return int.from_bytes(tail[start + 4 : start + 6], "little") + 1 if start >= 0 else 1, 0


def _member(entry: zipfile.ZipInfo, name: str) -> Member:
    if name.endswith("/") or (entry.external_attr & _DOS_FOLDER and not entry.file_size):
        return Member(name, 0, "folder")
    mode = entry.external_attr >> 16 if entry.create_system == _UNIX else 0
    kind: Literal["link", "file"] = "link" if stat.S_ISLNK(mode) else "file"
    return Member(name, entry.file_size, kind, bool(mode & stat.S_IXUSR), entry.CRC)


def _read(file: IO[bytes], entry: zipfile.ZipInfo) -> Iterable[bytes]:
    """The member's content, in pieces of at most CHUNK.

    ZipFile.open() costs more than a small file's whole content, and would make staging much slower than unzip.
    It also expands each piece of bzip2 or LZMA whole, and 4 kB of those can hold a gigabyte.
    """
    file.seek(entry.header_offset)
    file.read(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))))
    if entry.compress_type == zipfile.ZIP_STORED:
        return pieces(file, entry.file_size)
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        return _inflate(file, entry)
    if entry.compress_type == zipfile.ZIP_BZIP2:
        import bz2

        return pieces(bz2.BZ2File(file), entry.file_size)
    import lzma

    header = file.read(9)  # a version, a length, then LZMA's five bytes of properties
    settings = {"lc": header[4] % 9, "lp": header[4] // 9 % 5, "pb": header[4] // 45}
    window = min(int.from_bytes(header[5:], "little"), max(entry.file_size, 4096))
    filters = [{"id": lzma.FILTER_LZMA1, "dict_size": window, **settings}]
    return pieces(lzma.LZMAFile(file, format=lzma.FORMAT_RAW, filters=filters), entry.file_size)


def _inflate(file: IO[bytes], entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Decompresses a member, in pieces. It stops at the announced size, which is what room was claimed for."""
    inflater, left = zlib.decompressobj(-zlib.MAX_WBITS), entry.file_size
    for packed in pieces(file, entry.compress_size):
        while left and (chunk := inflater.decompress(packed, min(CHUNK, left))):
            packed, left = inflater.unconsumed_tail, left - len(chunk)
            yield chunk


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
    """Guesses the code page of names that lack the UTF-8 flag, since a zip does not say which it is.

    A general detector such as charset-normalizer needs more text than a few names give: it takes GBK for Korean.
    """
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
