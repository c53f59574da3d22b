"""How checkpoints, loops and unattended blocks speak to the user."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from nbenv._checkpoints.ranks import own_rank
from nbenv._machine.hosts.frontends import current_shell
from nbenv._ui import escape, text_page


class Note(NamedTuple):
    """Something to tell after a save. A save in the background must leave that to the loop's own thread."""

    words: str
    is_warning: bool = False


def say(message: str) -> None:
    """Prints a line, from the first rank only. A script gets it on standard error, so its own output stays clean."""
    if not own_rank():
        text_page.write(escape.printable(f"nbenv: {message}"), sys.stdout if current_shell() else sys.stderr)


def warn(message: str) -> None:
    """Warns at the user's line. It shows every time, where Python would keep quiet when a cell is run again."""
    frame = _users_frame()
    module = frame.f_globals.get("__name__", "<unknown>")
    warnings.warn_explicit(f"nbenv: {message}", UserWarning, frame.f_code.co_filename, frame.f_lineno, module)


def tell(notes: Iterable[Note]) -> None:
    for note in notes:
        (warn if note.is_warning else say)(note.words)


def _users_frame() -> FrameType:
    """Finds the innermost call that is not nbenv's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("nbenv.", "contextlib")):
        frame = frame.f_back
    return frame
