"""Formats that Python cannot read, through the system's 7z or unrar.

The program lists the members, then pours their content into a pipe. It writes no file itself, so it cannot be led
outside the folder or fill the disk.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from nbenv._staging.archives.unpacker import Archive, Member, pieces, unpack_indexed
from nbenv._staging.limits import Damaged, Encrypted, Unusable, require_within_limit

REPACK = "pack it as one .zip or .tar.gz"
_GET_7Z = "Install 7-Zip (`apt install p7zip-full`, `brew install sevenzip` or `conda install p7zip`)"
_GET_UNRAR = "Install unrar (`apt install unrar` or `conda install unrar`)"
_7Z_NAMES = ("7z", "7zz", "7za", os.path.expandvars(r"%ProgramFiles%\7-Zip\7z.exe"))
# A made-up password, so that it never asks for one, and no wildcards in the archive's name.
_7Z_OPTIONS = ("-pnone", "-spd", "-sccUTF-8", "--")
_UNRAR_OPTIONS = ("-p-", "-c-", "-cfg-", "-scfr", "--")


def unpack_7z(archive: Archive) -> None:
    extract_with_7z(archive, list_with_7z(archive, "a 7z archive"))


def unpack_rar(archive: Archive) -> None:
    unrar = _find_unrar()
    if unrar is None and _find_7z() is None:
        raise Unusable(f"it is a RAR archive, which needs a program. {_GET_UNRAR}, or {REPACK}")
    if unrar is None:
        extract_with_7z(archive, list_with_7z(archive, "a RAR archive"), remedy=_GET_UNRAR)
        return
    with output_of([unrar, "lt", "-v", *_UNRAR_OPTIONS, str(archive.path)]) as listing:
        # A file that goes on in the next volume is listed there again.
        records = (each for each in _records(listing, "Name", ": ") if each.get("Ratio") not in ("-->", "<->"))
        members = [_member_from_unrar(record) for record in records]
    _extract_from_output(archive, members, [unrar, "p", "-idq", "-ver", *_UNRAR_OPTIONS, str(archive.path)], _GET_UNRAR)


def list_with_7z(archive: Archive, what_it_is: str) -> list[Member]:
    program = _find_7z()
    if program is None:
        raise Unusable(f"it is {what_it_is}, which needs a program. {_GET_7Z}, or {REPACK}")
    with output_of([program, "l", "-slt", "-ba", *_7Z_OPTIONS, str(archive.path)]) as listing:
        return [_member_from_7z(record) for record in _records(listing, "Path", " = ")]


def extract_with_7z(archive: Archive, members: Sequence[Member], remedy: str = "Install a newer 7-Zip") -> None:
    _extract_from_output(archive, members, [_find_7z() or "7z", "x", "-so", *_7Z_OPTIONS, str(archive.path)], remedy)


@contextmanager
def output_of(command: Sequence[str], remedy: str = "Install a newer version of it") -> Iterator[IO[bytes]]:
    """Runs a program, and yields its output.

    If the program fails, its reason replaces whatever its reader made of the missing output.
    """
    # In another locale, these programs print question marks for the letters of a name.
    environ = {**os.environ, "LC_ALL": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"}
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=environ
        )
        assert process.stdout
        try:
            yield process.stdout
            if process.stdout.read(1):
                raise Damaged("it holds more than its index says")
            status = process.wait()
        except Damaged:
            if process.stdout.read(1) or not (status := process.wait()):
                raise
        finally:
            process.kill()
            process.stdout.close()
            process.wait()
        if status:
            errors.seek(0)
            said = errors.read(4096).decode(errors="replace").replace(command[-1], "")
            raise _failure(os.path.basename(command[0]), " ".join(said.split()) or f"exit status {status}", remedy)


def _failure(program: str, said: str, remedy: str) -> Unusable:
    lowered = said.lower()
    if "wrong password" in lowered or "incorrect password" in lowered:
        return Encrypted()
    if "unsupported method" in lowered:
        return Unusable(f"this machine's {program} cannot unpack its kind of compression. {remedy}, or {REPACK}")
    if "missing volume" in lowered or "cannot find volume" in lowered:
        return Unusable(f"one of its parts is missing ({program}: {said[:200]}). Put all of them in one folder")
    return Damaged(f"{program}: {said[:200]}")


def _extract_from_output(archive: Archive, members: Sequence[Member], command: Sequence[str], remedy: str) -> None:
    with output_of(command, remedy) as content:
        unpack_indexed(archive, members, lambda number: pieces(content, members[number].size))


def _find_7z() -> str | None:
    return next(filter(None, map(shutil.which, _7Z_NAMES)), None)


def _find_unrar() -> str | None:
    """Finds the real unrar. Debian also gives this name to unrar-free, which takes other options."""
    found = shutil.which("unrar")
    return None if found is None or "unrar-free" in os.path.realpath(found) else found


def _records(lines: Iterable[bytes], first_field: str, separator: str) -> Iterator[dict[str, str]]:
    record: dict[str, str] = {}
    count = 0
    for line in lines:
        field, _, value = line.decode(errors="surrogateescape").rstrip("\r\n").lstrip().partition(separator)
        if field == first_field:
            require_within_limit(count := count + 1)
            if record:
                yield record
            record = {field: value.replace("\\", "/")}
        elif record:
            record.setdefault(field, value)
    if record:
        yield record


def _member_from_7z(record: dict[str, str]) -> Member:
    if record.get("Encrypted") == "+":
        raise Encrypted
    name, attributes = record["Path"], record.get("Attributes", "")
    mode = attributes.rpartition(" ")[2]  # "A -rwxr-xr-x"
    if record.get("Folder") == "+" or "D" in attributes.partition(" ")[0]:
        return Member(name, 0, "folder")
    if record.get("Symbolic Link") or record.get("Hard Link") or record.get("Copy Link"):
        raise Unusable(f"its member {name!r} is a link, which 7z does not hand over. {_GET_UNRAR}, or {REPACK}")
    crc = int(record["CRC"], 16) if record.get("CRC") else None
    return Member(name, int(record.get("Size") or 0), "link" if mode.startswith("l") else "file", mode[3:4] == "x", crc)


def _member_from_unrar(record: dict[str, str]) -> Member:
    if "encrypted" in record.get("Flags", ""):
        raise Encrypted
    name, kind, target = record["Name"], record["Type"], record.get("Target", "").replace("\\", "/")
    if kind == "File":
        crc = int(record["CRC32"], 16) if "CRC32" in record else None
        return Member(name, int(record["Size"]), "file", record.get("Attributes", "")[3:4] == "x", crc)
    if kind == "Directory":
        return Member(name, 0, "folder")
    if kind == "Hard link":
        return Member(name, 0, "hard link", leads_to=target)
    return Member(name, 0, "copy" if kind == "File reference" else "link", leads_to=target)
