"""`dashboard()`: live readings and the run's timeline, in a widget, with a picture that outlives the kernel."""

import math
import numbers
import os
import threading
import time
from collections import UserList
from typing import Any

import ipywidgets
from IPython.display import display

from nbenv._base.errors import NbenvError
from nbenv._base.output import DIM, frame
from nbenv._base.system import System
from nbenv._base.words import clock
from nbenv._machine.hardware.sensor import Snapshot
from nbenv._machine.hosts.frontends import current_shell, detect_frontend
from nbenv._record.cells_and_runs import Cell, cell_of, moment
from nbenv._record.sampling.live_series import LiveSeries
from nbenv._record.sampling.timeline import POINTS, thinned
from nbenv._session import Session, current_session
from nbenv._ui import html_page, live_tiles, timeline_chart, widgets

_SHORTEST_INTERVAL = 0.02
_LAST_SECONDS = 300
_WHOLE_RUN, _LAST_MINUTES = "Whole run", "Last 5 minutes"
_TIMELINE_SECONDS, _LONGEST_TIMELINE_SECONDS = 5.0, 60.0
_TIMELINE_BYTES_A_SECOND = 2000


class _Default(float):
    """A default value that can be told from the same number given on purpose, so that a rerun changes nothing."""


_ONE_SECOND = _Default(1.0)


class Readings(UserList[dict[str, Any]]):
    """What `%nbenv dashboard stop` returns. Printed whole, it would fill the notebook."""

    def __repr__(self) -> str:
        return (
            f"{len(self):,} readings. `rows = %nbenv dashboard stop` gives them to you, for `pandas.DataFrame(rows)`."
        )


class Dashboard(ipywidgets.Box):  # type: ignore[misc]
    """Live readings. Get it from `dashboard()`."""

    def __init__(self, session: Session, interval: float, *, is_watched: bool) -> None:
        """`is_watched` is False in a batch run, of which only the picture is ever seen."""
        self._session, self._interval, self._is_watched = session, interval, is_watched
        self._id, self._pictures = f"nbenv-still-{os.urandom(6).hex()}", 0
        self._parts = parts = widgets.WidgetSet()
        self._tiles, self._timeline = parts.text(), parts.text("", "nbenv-chart")
        actions = {"Pause": self._toggle, "Refresh": self._refresh, "Stop": self.stop, _LAST_MINUTES: self._zoom}
        self._buttons = parts.buttons(actions)
        self._note = parts.text()
        style = parts.text(widgets.STYLE + live_tiles.STYLE + widgets.hiding(f".{self._id}", while_shown=".nbd"))
        children = [self._tiles, self._timeline, *self._buttons.values(), self._note, style]
        super().__init__(children, **parts.root_options("nbenv-dashboard"))
        self._state, self._shows_whole_run = "Live", True
        self._snapshot: Snapshot | None = None
        self._sparklines = live_tiles.Sparklines()
        self._lock = threading.RLock()
        self._opened, self._timeline_due, self._picture_due = time.time(), 0.0, math.inf
        self._stopped_at: float | None = None
        self._pictured_running = False  # the picture has a cell that had not ended
        session.record.watch_cells()
        self._cell_watcher = cell_watcher = session.record.cell_watcher
        self._last_cell = cell_watcher.cells[-1] if cell_watcher.cells else None
        self._series = LiveSeries(session.sampler(), self._draw, lambda: (cell_watcher.running or {}).get("number"))
        session.start_live(self._series, interval)
        session.hooks.add("post_run_cell", self._after_cell)
        self.comm.on_close(lambda message: self.stop())

    def stop(self) -> None:
        """Ends the sampling. The last readings stay in view, and `history()` still works.

        >>> nbenv.dashboard().stop()
        """
        if self._state != "Stopped" and self._session is current_session():  # a fork must leave it alone
            self._session.stop_live(self._series)
            self._stopped_at = time.time()
            for label in ("Pause", "Refresh", "Stop"):
                self._buttons[label].disabled = True
            self._enter("Stopped")

    def history(self) -> list[dict[str, Any]]:
        """The samples, oldest first, as rows for `pandas.DataFrame`. A missing reading is None.

        >>> rows = nbenv.dashboard().history()
        """
        samples = self._series.samples()
        columns = dict.fromkeys(column for sample in samples for column in sample)
        return [{**columns, **sample, "time": moment(sample["time"] or 0)} for sample in samples]

    def close(self) -> None:
        if hasattr(self, "_series") and self.comm:
            self.stop()
            self._parts.close()
        super().close()

    def __repr__(self) -> str:
        return "nbenv dashboard: run this cell to see live readings."

    def _ipython_display_(self, **options: object) -> None:
        with self._lock:
            self._show_picture(update=False)
        if self.comm and self._is_watched:
            display(widgets.bundle(self), raw=True)

    def _resume(self, interval: float) -> None:
        self._interval = interval
        self._series.run(interval)
        self._enter("Live")

    def _toggle(self) -> None:
        if self._state == "Paused":
            self._resume(self._interval)
        elif self._state == "Live":
            self._series.pause()
            self._enter("Paused")

    def _refresh(self) -> None:
        self._timeline_due = 0.0
        self._series.sample()

    def _zoom(self) -> None:
        self._shows_whole_run = not self._shows_whole_run
        self._buttons[_LAST_MINUTES].description = _LAST_MINUTES if self._shows_whole_run else _WHOLE_RUN
        self._draw_timeline()

    def _enter(self, state: str) -> None:
        with self._lock:
            self._state = state
            self._buttons["Pause"].description = "Resume" if state == "Paused" else "Pause"
            self._timeline_due = 0.0
            self._picture_is_due()
            if self._snapshot:
                self._draw(self._snapshot)

    def _after_cell(self, result: object) -> None:
        """Draws a cell that matters at once, since the next reading may be far off, or never come."""
        cell = self._cell_watcher.cells[-1] if self._cell_watcher.cells else None
        if cell is None or cell is self._last_cell:  # a cell within a cell, or a front end's own request
            return
        self._last_cell, is_news = cell, cell["seconds"] >= 1 or cell["status"] == "error"
        if self._stopped_at:
            self._session.hooks.remove("post_run_cell", self._after_cell)
            is_news = cell["started"] <= self._stopped_at
        with self._lock:
            if not self._is_watched and self._state == "Live":
                self._picture_is_due()  # a batch run takes updates only from a running cell, and this may be its last
                self._series.sample()
            elif (is_news or self._pictured_running) and self.comm:
                self._draw_timeline()
                if self._picture_due != math.inf:
                    self._show_picture(update=True)

    def _picture_is_due(self) -> None:
        if self._picture_due != math.inf:  # it has been displayed
            self._picture_due = 0.0

    def _draw(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._snapshot = snapshot
            self._tiles.value = live_tiles.snapshot_html(snapshot, self._state, self._interval, self._sparklines)
            if snapshot.time >= self._timeline_due:
                self._draw_timeline()
            if snapshot.time >= self._picture_due:
                self._show_picture(update=True)

    def _draw_timeline(self) -> None:
        """Redraws the timeline, and decides when it is due again.

        That is less often than the tiles: the more there is to send, and the slower the chart moves, the rarer.
        """
        with self._lock:
            chart = self._chart(whole=self._shows_whole_run)
            drawn = self._timeline.value = frame(timeline_chart.chart_html(chart, as_image=False))
            one_step = min((chart.end - chart.start) / POINTS, _LONGEST_TIMELINE_SECONDS)
            wait = max(_TIMELINE_SECONDS, one_step, len(drawn) / _TIMELINE_BYTES_A_SECOND)
            self._timeline_due = time.time() + min(wait, time.time() - self._opened)

    def _show_picture(self, *, update: bool) -> None:
        """Draws the picture that a saved notebook keeps.

        Each update marks the notebook as changed, so they grow rarer.
        """
        chart = self._chart(whole=True)
        self._picture_due = time.time() + min(120.0, max(3.0, (time.time() - self._opened) / 2))
        caption = f"nbenv dashboard, as it was at {clock(chart.end, with_date=True)}"
        body = f'<div style="{DIM}">{caption}</div>{timeline_chart.chart_html(chart, as_image=True)}'
        self._pictures += update
        self._pictured_running = any(cell.status == "running" for cell in chart.cells)
        drawing = f"nbenv-drawing-{self._pictures}"
        framed = frame(body, f"nbenv-head {self._id} {drawing}") + html_page.HIDE_DEAD_WIDGET
        display({"text/html": framed, "text/plain": caption}, raw=True, display_id=self._id, update=update)
        self._note.value = widgets.stale_output_note(f".{self._id}:not(.{drawing})")

    def _chart(self, *, whole: bool) -> timeline_chart.Chart:
        """Builds the chart of the whole run, or of its last minutes.

        Before the dashboard was opened, the readings are the run record's.
        """
        assert self._snapshot
        limits, end, cell_watcher = self._snapshot.limits, self._stopped_at or time.time(), self._cell_watcher
        earlier = [p for p in cell_watcher.timeline.points if p["time"] < self._opened]
        points = [*earlier, *self._series.points(recent_only=not whole)]
        start = points[0]["time"] if whole else max(points[0]["time"], end - _LAST_SECONDS)
        start = min(start, end - 10)
        return timeline_chart.Chart(
            start=start,
            end=end,
            points=thinned([point for point in points if point["time"] >= start], (end - start) / POINTS),
            cells=self._cells_between(start, end),
            saves=[save for save in list(cell_watcher.saves) if save["time"] <= end],
            ram_limit=limits.ram,
            gpu_memory_limit=max((chip.memory_total or 0 for chip in limits.chips if chip.visible), default=0) or None,
        )

    def _cells_between(self, start: float, end: float) -> list[Cell]:
        entries = list(self._cell_watcher.cells)
        if running := self._cell_watcher.running:
            entries.append({**running, "seconds": max(0.0, end - running["started"]), "status": "running"})
        worth_showing = (each for each in entries if each["seconds"] >= 0.05 or each["status"] == "error")
        return [cell_of(each) for each in worth_showing if start - each["seconds"] <= each["started"] <= end]


def dashboard(*, interval: float = _ONE_SECOND) -> Dashboard:
    """A widget with live readings of the CPU, RAM, disk, accelerators and power, and a timeline of the run.

    Make it a cell's last line, or `display()` it. It takes a reading every `interval` seconds. Until it is stopped,
    every call returns the same widget, and only a call that gives `interval` changes or resumes it.

    >>> dashboard = nbenv.dashboard(interval=2)
    """
    if isinstance(interval, bool) or not isinstance(interval, numbers.Real):
        raise TypeError(f"interval must be a number of seconds, not {type(interval).__name__}.")
    if not math.isfinite(interval) or interval <= 0:
        raise ValueError(f"interval must be a positive, finite number of seconds, not {interval}.")
    session, shell = current_session(), current_shell()
    shows = detect_frontend(System(), shell, session.platform).shows
    if shell is None or shows == "text":
        raise NbenvError(
            "The dashboard needs a notebook that shows ipywidgets, such as JupyterLab, Colab or VS Code. "
            "Here, `print(nbenv.report())` gives one reading."
        )
    seconds = max(float(interval), _SHORTEST_INTERVAL)
    latest: Dashboard | None = session.dashboard
    if latest is None or latest._state == "Stopped":
        latest = session.dashboard = Dashboard(session, seconds, is_watched=shows == "widget")
    elif interval is not _ONE_SECOND:
        latest._resume(seconds)
    return latest


def stop_dashboard() -> Readings:
    """Stops the latest dashboard and returns its readings, for the magic, whose user has no name for it."""
    latest: Dashboard | None = current_session().dashboard
    if latest is None:
        raise NbenvError("There is no dashboard to stop. `%nbenv dashboard` starts one.")
    latest.stop()
    return Readings(latest.history())
