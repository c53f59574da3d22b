"""The checksums of a checkpoint's own files, which show what sizes cannot: a file of zeros, or a changed byte."""

from __future__ import annotations

import os
import zipfile
import zlib
from pathlib import Path

from nbenv._checkpoints.folder.manifest import MANIFEST, OWN, Manifest, own_paths, read_manifest

_CHUNK = 1 << 20
# File times are coarse, so a checkpoint that is quick to read is read again rather than trusted.
_WORTH_REMEMBERING = 4 << 20

_Stamp = list[tuple[int, int, int]]  # each file's size and times


def of_own_files(folder: Path) -> dict[str, str]:
    """Computes the CRC-32 of each file that nbenv has written in a checkpoint, by its name in the manifest."""
    own = [path for path in own_paths(folder) if path != folder / MANIFEST]
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in sorted(own) if path.is_file()}


def find_damage(folder: Path) -> str | None:
    """Reads a checkpoint's own files, and says in a clause which is damaged, if one is."""
    manifest = read_manifest(folder)
    if manifest is None:
        return None
    for name in _own_files(manifest):
        try:
            if name in manifest.checksums:
                is_sound = _checksum(folder / name) == manifest.checksums[name]
            else:
                is_sound = not name.endswith(".pt") or _zip_is_sound(folder / name)
        except FileNotFoundError:
            return f"{name} is missing"
        if not is_sound:
            return f"a checksum is wrong in {name}"
    return None


class DamageCache:
    """Remembers which checkpoints are sound and which are damaged, for as long as their files stay the same."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[_Stamp, str | None]] = {}

    def note(self, folder: Path, damage: str | None) -> None:
        self._known[folder] = _stamp(folder), damage

    def known_damage(self, folder: Path) -> str | None:
        """Returns the damage that has been found in a checkpoint, without reading it."""
        stamp, damage = self._known.get(folder, ([], None))
        return damage if damage and stamp == _stamp(folder) else None

    def damage(self, folder: Path) -> str | None:
        """Returns the damage in a checkpoint, and reads it if that is not known."""
        now = _stamp(folder)
        stamp, damage = self._known.get(folder, ([], None))
        if stamp != now or (not damage and sum(size for size, _, _ in now) < _WORTH_REMEMBERING):
            damage = find_damage(folder)
            self._known[folder] = now, damage
        return damage


def _own_files(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if name.startswith(OWN)]


def _stamp(folder: Path) -> _Stamp:
    manifest = read_manifest(folder)
    try:
        statuses = [os.stat(folder / name) for name in (MANIFEST, *_own_files(manifest))] if manifest else []
    except FileNotFoundError:
        return []
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def _checksum(file: Path) -> str:
    checksum = 0
    with file.open("rb", buffering=0) as reader:
        while chunk := reader.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _zip_is_sound(file: Path) -> bool:
    """Checks a file of torch's that the manifest has no checksum for. torch writes its own, unless told not to."""
    try:
        with zipfile.ZipFile(file) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError, zlib.error):
        return False
