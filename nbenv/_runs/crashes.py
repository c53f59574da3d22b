"""Has Python write its stack to a file if the process crashes, without disturbing the user's own faulthandler."""

from __future__ import annotations

import faulthandler
import weakref
from pathlib import Path


class _Descriptor:
    """What faulthandler is given in place of the file."""

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number


class CrashFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path, self._file = path, path.open("wb")
        descriptor = _Descriptor(self._file.fileno())
        faulthandler.enable(descriptor, all_threads=False)
        # faulthandler cannot be asked where it writes. But it lets go of this object once it is sent elsewhere.
        self._held_by_faulthandler = weakref.ref(descriptor)

    def close(self) -> None:
        """Switches faulthandler off, unless the user has taken it over."""
        if self._held_by_faulthandler():
            faulthandler.disable()
        self._file.close()


def catch_crashes(path: Path) -> CrashFile | None:
    """Starts writing crashes to `path`. Returns None if faulthandler is in use already, or the file cannot be made."""
    if faulthandler.is_enabled():
        return None
    try:
        return CrashFile(path)
    except OSError:
        return None
