"""How far the work has come, and the bar that shows it."""

from __future__ import annotations

import threading
from typing import Any, TextIO

_TICKS_BEFORE_A_BAR = 5


class Step:
    """One pass over the bytes: downloading, checking or staging. Each gets a bar of its own."""

    def __init__(self, label: str, total: int | None, done: int) -> None:
        self.label, self.total, self.done = label, total, done
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count


class Progress:
    """The progress of one `stage()`. Written by the worker, and shown by its caller once the work has taken a second.

    The bar is plain text, so that no widget ends up in the notebook.
    """

    def __init__(self, name: str, stream: TextIO | None) -> None:
        from tqdm import tqdm  # now, while the mount is known to answer: an import looks in the working directory

        self.name = name
        self.notes: list[str] = []  # to become warnings
        self._make_bar, self._stream = tqdm, stream
        self._ticks = 0
        self._step: Step | None = None
        self._shown: tuple[Step, Any] | None = None

    def begin(self, verb: str, total: int | None, done: int = 0) -> Step:
        self._step = Step(f"{verb} {self.name}", total, done)
        return self._step

    def tick(self) -> None:
        self._ticks += 1
        step = self._step
        if self._stream is None or step is None or self._ticks < _TICKS_BEFORE_A_BAR:
            return
        if self._shown and self._shown[0] is not step:
            self._close()
        if self._shown is None:
            units: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
            bar = self._make_bar(desc=step.label, total=step.total, initial=_done(step), file=self._stream, **units)
            self._shown = step, bar
        else:
            self._shown[1].n = _done(step)
            self._shown[1].refresh()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._shown:
            step, bar = self._shown
            bar.n, self._shown = _done(step), None
            bar.close()


def _done(step: Step) -> int:
    """Counts a step's finished bytes, at most its total: a file may have grown since it was measured."""
    return step.done if step.total is None else min(step.done, step.total)
