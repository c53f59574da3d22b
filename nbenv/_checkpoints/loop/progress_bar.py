"""One progress bar for a nest of loops. In a notebook it is an output that is redrawn, so no widget is saved."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

from nbenv._base import escape
from nbenv._base.log import failing_alone
from nbenv._base.output import DIM, TONES, frame, write
from nbenv._base.words import duration
from nbenv._checkpoints.loop.level import Level
from nbenv._checkpoints.ranks import own_rank
from nbenv._machine.hosts.frontends import current_shell

_SECONDS = 0.5
_SECONDS_IN_A_LOG = 60.0


class ProgressBar:
    def __init__(self) -> None:
        self.due_at = math.inf if own_rank() else 0.0
        self._is_in_notebook = hasattr(current_shell(), "kernel")
        self._is_live = self._is_in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._output: Any = None
        self._start: tuple[float, float] | None = None  # the time, and the passes that were done then
        self._width = 0

    def show(self, levels: Sequence[Level], saved_step: int | None, *, is_last: bool = False) -> None:
        shown = [level for level in levels if level.shows_progress]
        now = time.monotonic()
        if self.due_at == math.inf or not (is_last or now >= self.due_at):
            return
        self.due_at = now + (_SECONDS if self._is_live else _SECONDS_IN_A_LOG)
        if not shown:
            self.due_at = now + _SECONDS
            return
        done = _passes_done(shown)
        began, done_then = self._start = self._start or (now, done)
        counts = " › ".join(f"{level.name} {_count(level)}".strip() for level in shown)
        notes = [duration(now - began)] if now - began >= 1 else []
        total = shown[0].total
        if total and notes and done > done_then and not is_last:
            notes.append(f"about {duration(round((total - done) * (now - began) / (done - done_then)) or 1)} left")
        if saved_step is not None:
            notes.append(f"saved at step {saved_step}")
        with failing_alone("Showing a loop's progress"):
            self._draw(min(1.0, done / total) if total else None, counts, " · ".join(notes), is_last)

    def _draw(self, share: float | None, counts: str, notes: str, is_last: bool) -> None:
        line = escape.printable("  ".join(filter(None, (None if share is None else f"{share:4.0%}", counts, notes))))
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


def _passes_done(levels: Sequence[Level]) -> float:
    """Counts the outermost loop's passes, with the share of the present one that its first inner loop has done."""
    outer, *inner = levels
    if not inner or not inner[0].total:
        return outer.index
    return outer.index + (1 if inner[0].number else _passes_done(inner) / inner[0].total)


def _count(level: Level) -> str:
    return f"{level.index}" if level.total is None else f"{level.index}/{level.total}"


def _bar_html(share: float | None, counts: str, notes: str) -> str:
    colour = TONES["ok" if share == 1 else "info"][0]
    filled = f'<div style="height:6px;border-radius:3px;width:{share or 0:.1%};background:rgb({colour})"></div>'
    bar = f'<div style="flex:0 1 240px;border-radius:3px;background:rgba(128,128,128,.25)">{filled}</div>'
    words = f'<b>{escape.html(counts)}</b><span style="{DIM}">{escape.html(notes)}</span>'
    row = "display:flex;flex-wrap:wrap;align-items:center;gap:0 12px"
    return f'<div style="{row}">{"" if share is None else bar}{words}</div>'
