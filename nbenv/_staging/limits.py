"""Why a source is refused, and how much it may take."""

import os
import shutil
from pathlib import Path

from nbenv._base.words import MIB, size

MAX_MEMBERS = 10_000_000  # ImageNet has 1.3 million
_BLOCK = 4096
_SPARE = 64 * MIB


class Unusable(Exception):
    """The source cannot be staged. The message completes "Cannot stage <source>: ..."."""


class NoSpace(Unusable):
    pass


class Damaged(Unusable):
    def __init__(self, evidence: str) -> None:
        super().__init__(f"it is cut short or damaged ({evidence}). Upload or download it again")


class Encrypted(Unusable):
    def __init__(self) -> None:
        super().__init__("it is encrypted. Unpack it with its password, and pack it again without one")


class FreeSpace:
    """Counts what is about to be written against what was free at the start."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        free = shutil.disk_usage(folder).free
        self._bytes = free - min(_SPARE, free // 10)
        inodes = os.statvfs(folder) if hasattr(os, "statvfs") else None
        self._files = inodes.f_favail if inodes and inodes.f_files else MAX_MEMBERS
        self._claimed_bytes = self._claimed_files = 0

    def claim(self, *sizes: int) -> None:
        """Counts one file of each of these sizes, and raises NoSpace if they do not fit."""
        self._claimed_bytes += sum(-(-count // _BLOCK) * _BLOCK for count in sizes)
        self._claimed_files += len(sizes)
        require_within_limit(self._claimed_files)
        if self._claimed_bytes > self._bytes:
            raise NoSpace(
                f"it needs at least {size(self._claimed_bytes)}, and {self._folder} has {size(self._bytes)} to spare"
            )
        if self._claimed_files > self._files:
            raise NoSpace(f"{self._folder} has room for only {self._files:,} more files")


def require_within_limit(members: int) -> None:
    if members > MAX_MEMBERS:
        raise Unusable(f"it has more than {MAX_MEMBERS:,} members, which is the limit. Split it into several")
