"""Long work on Drive, which may be unmounted, die or hang at any moment."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nbenv._base.errors import explain
from nbenv._base.threads import Background, stop_if_abandoned, within
from nbenv._project.drive.google_drive import SET_UP_AGAIN, Drive

T = TypeVar("T")

_TICK = 0.2
_TICKS_BETWEEN_CHECKS = 5
_CLEAN_UP_SECONDS = 5.0


def run(work: Callable[[], T], mount_point: Path | None, on_tick: Callable[[], None] | None = None) -> T:
    """Runs `work` for as long as it takes, unless the Drive at `mount_point` stops answering: then raises OSError.

    The caller stays free to take an interrupt, which a thread that is stuck in a FUSE call is not.
    """
    running = Background(work, "nbenv-files")
    try:
        ticks = 0
        while not running.wait(_TICK):
            ticks += 1
            if on_tick:
                on_tick()
            if mount_point and ticks % _TICKS_BETWEEN_CHECKS == 0:
                require_an_answer(mount_point)
    except BaseException as error:
        running.abandon()
        running.wait(0 if isinstance(error, OSError) else _CLEAN_UP_SECONDS)
        raise
    return running.result()


def make_below(mount_point: Path, folder: Path) -> None:
    """Like mkdir -p, but never makes MyDrive itself: if Drive has just gone, this fails instead of blocking it."""
    parts = folder.relative_to(mount_point).parts
    for depth in range(2, len(parts) + 1):
        stop_if_abandoned()
        mount_point.joinpath(*parts[:depth]).mkdir(exist_ok=True)


def failure_of(error: Exception) -> str:
    """What went wrong with Drive, and what to do, as sentences."""
    number, file = getattr(error, "errno", None), getattr(error, "filename", None)
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "Google Drive, or the disk that it is cached on, is full. Empty Drive's Trash, or free some room."
    if file and number in (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
        return f"{file} is in the way or cannot be used ({explain(error)})."
    if number == errno.EIO:
        return (
            f"Google Drive failed ({explain(error)}){f' at {file}' if file else ''}. If it keeps doing so, the usual "
            "cause is a folder with thousands of files: keep them as one archive, and unpack it with `env.stage()`. "
            "The other is Drive's limit on downloads, which passes with time."
        )
    return f"Google Drive failed ({explain(error)}). {SET_UP_AGAIN} to reconnect."


def require_an_answer(mount_point: Path) -> None:
    try:
        within(Drive.ANSWER_SECONDS, lambda: os.listdir(mount_point))
    except TimeoutError as error:
        raise OSError(errno.ETIMEDOUT, str(error)) from None
    except OSError:
        pass  # an error is an answer, and the work will meet it too
