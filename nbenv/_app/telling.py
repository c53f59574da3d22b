"""How checkpoints and loops speak to the user."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import TextIO

from nbenv._frameworks.ranks import own_rank
from nbenv._hosts.frontends import current_shell
from nbenv._views import escape, text


def stream() -> TextIO:
    """A notebook's output or, in a script, standard error, which leaves the script's own output clean."""
    return sys.stdout if current_shell() else sys.stderr


def say(message: str) -> None:
    """Prints a line, from the first rank only."""
    if not own_rank():
        text.write(escape.printable(f"nbenv: {message}"), stream())


def warn(message: str) -> None:
    """Warns at the user's line. It shows every time, where Python would keep quiet when a cell is run again."""
    frame = users_frame()
    module = frame.f_globals.get("__name__", "<unknown>")
    warnings.warn_explicit(f"nbenv: {message}", UserWarning, frame.f_code.co_filename, frame.f_lineno, module)


def users_frame() -> FrameType:
    """Finds the innermost call that is not nbenv's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("nbenv.", "contextlib")):
        frame = frame.f_back
    return frame
