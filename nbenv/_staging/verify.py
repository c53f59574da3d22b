"""Whether a file is the one that is meant: fingerprints that show a change, `sha256=`, and Git LFS's pointers."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from nbenv._base.file_kinds import FIRST_BYTES, POINTER, kind_of
from nbenv._base.system import System
from nbenv._staging.limits import Unusable
from nbenv._staging.retrying_reads import CHUNK, RetryingFile
from nbenv._staging.stage_progress import Progress


class LfsPointer(Unusable):
    def __init__(self, fix: str) -> None:
        super().__init__(f"it is only a Git LFS pointer, which stands in for the real file. {fix}")


class WrongHash(Unusable):
    def __init__(self, found: str, expected: str) -> None:
        super().__init__(f"its SHA-256 is {found}, not {expected}. It is damaged, or is another file than was meant")


def read_sha256(given: object) -> str | None:
    """Reads a hash as sha256sum, PowerShell or pooch writes it."""
    if given is None:
        return None
    if not isinstance(given, str):
        raise TypeError(f"sha256 must be a string, not {type(given).__name__}.")
    found = re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})(\s.*)?", given.strip().lower())
    if not found:
        raise ValueError(f"sha256 must be 64 hexadecimal digits, and what was given has {len(given)} characters.")
    return found[1]


def is_lfs_pointer(file: Path) -> bool:
    """Whether a file is the few lines that Git keeps in place of a large one."""
    return file.stat().st_size < FIRST_BYTES and kind_of(file.read_bytes()) == POINTER


def fingerprint(facts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()


def hash_of(path: Path, progress: Progress) -> hashlib._Hash:
    digest, step = hashlib.sha256(), progress.begin("Checking", path.stat().st_size)
    with RetryingFile(path, step.advance) as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest


class KnownHashes:
    """Remembers, on local disk, what a file of some size and time hashed to, so that it is read once a runtime."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def sha256(self, path: Path, progress: Progress) -> str:
        note = self._note(path)  # first, so that a file that changes meanwhile is read again
        known = System().read(str(note))
        return known if known and len(known) == 64 else self._write(note, hash_of(path, progress).hexdigest())

    def remember(self, path: Path, sha256: str) -> None:
        self._write(self._note(path), sha256)

    def _write(self, note: Path, sha256: str) -> str:
        self._folder.mkdir(parents=True, exist_ok=True)
        note.write_text(sha256)
        return sha256

    def _note(self, path: Path) -> Path:
        status = path.stat()
        return self._folder / fingerprint([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])[:24]
