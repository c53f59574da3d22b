"""Reads from a mount that fails now and then. Drive answers errno 5 when it is busy, and recovers."""

import errno
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from nbenv._base.log import logger
from nbenv._base.threads import sleep_unless_abandoned, stop_if_abandoned

T = TypeVar("T")

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
CHUNK = 1 << 20


def with_retries(call: Callable[[], T]) -> T:
    for pause in PAUSES:
        stop_if_abandoned()
        try:
            return call()
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            logger.debug("Trying again in %g s after: %s", pause, error)
        sleep_unless_abandoned(pause)
    stop_if_abandoned()
    return call()


class RetryingFile(io.RawIOBase):
    """A file that is opened again after an error, and goes on from where it was."""

    def __init__(self, path: Path | str, on_read: Callable[[int], None] | None = None) -> None:
        self._path, self._on_read = path, on_read
        self._file: io.FileIO | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._attempt(lambda file: file.readinto(buffer) or 0)
        self._position += count
        if self._on_read:
            self._on_read(count)
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._attempt(lambda file: file.seek(offset, whence))
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._drop()
        super().close()

    def _attempt(self, action: Callable[[io.FileIO], int]) -> int:
        def once() -> int:
            try:
                if self._file is None:
                    self._file = io.FileIO(self._path)
                    self._file.seek(self._position)
                return action(self._file)
            except OSError:
                self._drop()
                raise

        return with_retries(once)

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()
