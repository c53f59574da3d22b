"""Writes an archive's members into a folder, and never outside it."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from nbenv._staging.limits import FreeSpace, Unusable
from nbenv._staging.retrying_reads import CHUNK

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
# There, a backslash or a colon could also lead outside.
_FORBIDDEN = frozenset('\\:*?"<>|' if os.name == "nt" else "")
_APPLE_DOUBLE = b"\x00\x05\x16\x07"


class Unpacker:
    """Writes an archive's members into a folder.

    Symbolic links are made last, so that no member can be written through one.
    """

    def __init__(self, target: Path) -> None:
        target.mkdir()
        self._top = os.path.realpath(target)
        self._folders = {""}
        self._links: dict[str, str] = {}
        self._resource_forks: set[str] = set()

    def place(self, member: str) -> str | None:
        """A member's path below the top. None for what macOS adds, and for the top itself."""
        name = posixpath.normpath("." if member == "/" else member)  # Dropbox gives its top that name
        if name.startswith(("/", "../")) or name == ".." or name[1:3] == ":/" or "\0" in name:
            raise Unusable(f"its member {member!r} leads outside the folder that it is unpacked in")
        if not _FORBIDDEN.isdisjoint(name):
            raise Unusable(f"its member {member!r} has a character that Windows does not allow in a name")
        is_clutter = name == "." or "/__MACOSX/" in f"/{name}/" or name.rpartition("/")[2] == ".DS_Store"
        return None if is_clutter else name

    def folder(self, name: str) -> None:
        if name not in self._folders:
            try:
                os.makedirs(f"{self._top}/{name}", exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise _both(name) from None
            self._folders.add(name)

    def file(self, name: str, chunks: Iterable[bytes], *, executable: bool) -> None:
        parent, _, base = name.rpartition("/")
        if base.startswith("._"):  # macOS's tar puts one beside each file, and `._cat.jpg` is not a picture
            chunks = iter(chunks)
            first = next(chunks, b"")
            if first.startswith(_APPLE_DOUBLE):
                self._resource_forks.add(name)
                return
            chunks = chain([first], chunks)
        self.folder(parent)
        path, mode = f"{self._top}/{name}", 0o777 if executable else 0o666
        try:
            descriptor = os.open(path, _CREATE, mode)
        except FileExistsError:
            self._remove_earlier(name)
            descriptor = os.open(path, _CREATE, mode)
        try:
            for chunk in chunks:
                while (written := os.write(descriptor, chunk)) < len(chunk):
                    chunk = chunk[written:]
        finally:
            os.close(descriptor)
        if self._links:
            self._links.pop(name, None)

    def symbolic_link(self, name: str, leads_to: str) -> None:
        self._require_inside(name, posixpath.join(posixpath.dirname(name), leads_to))
        self.folder(posixpath.dirname(name))
        self._links[name] = leads_to

    def hard_link(self, name: str, original: str) -> None:
        self._require_inside(name, original)
        original = posixpath.normpath(original)
        source = f"{self._top}/{original}"
        if original in self._links:
            self.symbolic_link(name, self._links[original])
        elif original in self._resource_forks:
            self._resource_forks.add(name)
        elif not os.path.isfile(source):
            raise Unusable(f"its link {name!r} leads to {original!r}, which it does not hold")
        elif original != name:
            self.folder(posixpath.dirname(name))
            self._remove_earlier(name)
            try:
                os.link(source, f"{self._top}/{name}")
            except OSError:
                self.copy(name, original)

    def copy(self, name: str, original: str) -> None:
        self._require_inside(name, original)
        source = f"{self._top}/{posixpath.normpath(original)}"
        FreeSpace(Path(self._top)).claim(os.path.getsize(source))
        with open(source, "rb") as reader:
            self.file(name, iter(lambda: reader.read(CHUNK), b""), executable=False)

    def finish(self) -> None:
        for name, leads_to in self._links.items():
            self._remove_earlier(name)
            os.symlink(leads_to, f"{self._top}/{name}")
        for name in self._links:  # a link may lead out by way of another
            if not Path(os.path.realpath(f"{self._top}/{name}")).is_relative_to(self._top):
                raise _leads_out(name)

    def _remove_earlier(self, name: str) -> None:
        """Removes the member that has this name already.

        Of two members with one name, the later wins, as it does with tar and unzip.
        """
        path = f"{self._top}/{name}"
        if os.path.isdir(path):
            raise _both(name)
        if os.path.lexists(path):
            os.unlink(path)

    def _require_inside(self, name: str, destination: str) -> None:
        try:
            self.place(destination)
        except Unusable:
            raise _leads_out(name) from None


def _leads_out(name: str) -> Unusable:
    return Unusable(f"its link {name!r} leads outside the folder that it is unpacked in")


def _both(name: str) -> Unusable:
    return Unusable(f"it has {name!r} as a folder, and also as a file or a link")
