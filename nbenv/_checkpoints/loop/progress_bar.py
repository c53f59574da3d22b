"""One progress bar for a nest of loops. In a notebook it is an output that is redrawn, so no widget is saved."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

from nbenv._base import escape
from nbenv._base.log import failing_alone
from nbenv._base.output import DIM, TONES, frame, write
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.ranks import own_rank
from nbenv._machine.hosts.frontends import current_shell

_SECONDS = 0.5
_SECONDS_IN_A_LOG = 60.0


class ProgressBar:
    """Shows the loops' counts with tqdm's formatting.

    It makes no tqdm object, whose lock would settle multiprocessing's start method before the user has chosen one.
    """

    def __init__(self) -> None:
        self.due_at = math.inf if own_rank() else 0.0
        self._is_in_notebook = hasattr(current_shell(), "kernel")
        self._is_live = self._is_in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._output: Any = None
        self._width = 0
        self._start: tuple[float, float] | None = None  # the time, and the iterations that were done then

    def show(self, levels: Sequence[Level], saved_step: int | None, *, is_last: bool = False) -> None:
        shown = [level for level in levels if level.options.shows_progress and not level.reading.has_bar]
        now = time.monotonic()
        if self.due_at == math.inf or not (is_last or now >= self.due_at):
            return
        self.due_at = now + (_SECONDS if self._is_live or not shown else _SECONDS_IN_A_LOG)
        if not shown:
            return
        from tqdm import tqdm  # not at the top, where it would hang if the working directory is on a Drive that does

        done, total = _iterations_done(shown), shown[0].feed.total
        began, done_then = self._start = self._start or (now, done)
        counts = " › ".join(f"{_label(level)} {_count(level)}" for level in shown)
        postfixes = [
            *(level.options.postfix for level in shown),
            "" if saved_step is None else f"saved at step {saved_step}",
        ]
        notes = tqdm.format_meter(
            done,
            total or 0,
            now - began,
            initial=done_then,
            postfix=", ".join(filter(None, postfixes)) or None,
            bar_format="[{elapsed}<{remaining}{postfix}]" if total else "[{elapsed}{postfix}]",
        )
        with failing_alone("Showing a loop's progress"):
            self._draw(min(1.0, done / total) if total else None, counts, notes, is_last)

    def clear(self) -> None:
        """Takes the bar off a terminal's line, so that something else can be printed there."""
        if self._width:
            print(f"\r{' ' * self._width}", end="\r", file=sys.stderr, flush=True)

    def _draw(self, share: float | None, counts: str, notes: str, is_last: bool) -> None:
        line = escape.printable(f"{counts} {notes}" if share is None else f"{share:4.0%} {counts} {notes}")
        if self._is_in_notebook:
            from IPython.display import display

            bundle = {"text/html": frame(_bar_html(share, counts, notes)), "text/plain": line}
            if self._output is None:
                self._output = display(bundle, raw=True, display_id=True)
            else:
                self._output.update(bundle, raw=True)
        elif self._is_live:
            print(f"\r{line.ljust(self._width)}", end="\n" if is_last else "\r", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            write(line, sys.stderr)


def _iterations_done(levels: Sequence[Level]) -> float:
    """Counts the outermost loop's iterations, with the share of the present one that its first inner loop has done."""
    outer, *inner = levels
    if not inner or not inner[0].feed.total:
        return outer.done
    return outer.done + (1 if inner[0].number else _iterations_done(inner) / inner[0].feed.total)


def _count(level: Level) -> str:
    return f"{level.done}" if level.feed.total is None else f"{level.done}/{level.feed.total}"


def _label(level: Level) -> str:
    return level.options.description or level.options.name or level.noun


def _bar_html(share: float | None, counts: str, notes: str) -> str:
    colour = TONES["ok" if share == 1 else "info"][0]
    filled = f'<div style="height:6px;border-radius:3px;width:{share or 0:.1%};background:rgb({colour})"></div>'
    bar = f'<div style="flex:0 1 240px;border-radius:3px;background:rgba(128,128,128,.25)">{filled}</div>'
    words = f'<b>{escape.html(counts)}</b><span style="{DIM}">{escape.html(notes)}</span>'
    row = "display:flex;flex-wrap:wrap;align-items:center;gap:0 12px"
    return f'<div style="{row}">{"" if share is None else bar}{words}</div>'
