"""Puts a page in front of the user, in the way that their front end can show it, and keeps it true."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from nbenv._base.errors import explain
from nbenv._base.log import failing_alone, log_failure
from nbenv._base.output import frame, write
from nbenv._base.words import clock, listing, size
from nbenv._doctor.checks.hardware_checks import is_mostly_taken
from nbenv._doctor.diagnosis import diagnose, solved, uninstalled
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import framework_label
from nbenv._machine.hardware.sensor import Snapshot
from nbenv._machine.hosts.frontends import MARIMO, current_cell_id, current_execution, current_shell
from nbenv._session import Project, Session
from nbenv._ui import html_page, text_page
from nbenv._ui.markdown_page import page_markdown
from nbenv._ui.report import build_page, trying
from nbenv._ui.sections import Page

if TYPE_CHECKING:
    from nbenv._record.sampling.live_series import LiveSeries
    from nbenv._ui.live_tiles import Sparklines


_LIVE_INTERVAL = 1.0
_REFRESH_SECONDS = 3.0  # the least time between the refreshes that live readings bring about


def show_panel(session: Session, project: Project | None, mode: str, hints: tuple[str, ...] = ()) -> None:
    """Displays the panel of a project, or of the machine alone.

    `mode` is auto, widget, html or text. One that the front end cannot show gives way to one that it can.
    """
    facts = session.facts(project)
    frontend, page = facts.frontend, build_page(facts, hints)
    mode = frontend.shows if mode == "auto" else mode
    if mode == "text" or not (hasattr(current_shell(), "kernel") or frontend.shows != "text"):
        write(text_page.page_text(page), sys.stdout)
        return
    if frontend is MARIMO:
        marimo = sys.modules["marimo"]
        marimo.output.append(marimo.Html(html_page.page_html(page)))
    elif mode == "widget":
        Panel(session, project, hints, facts).show(page)
    else:
        from IPython.display import display

        display({"text/html": html_page.page_html(page), "text/plain": text_page.page_text(page)}, raw=True)


class Panel:
    """An HTML output, which a saved notebook keeps, and under it a widget with the details and the buttons."""

    def __init__(self, session: Session, project: Project | None, hints: tuple[str, ...], facts: Facts) -> None:
        self._session, self._project, self._hints = session, project, hints
        self._facts = facts  # those that are drawn
        self._frontend = self._facts.frontend
        self._id, self._drawings = os.urandom(6).hex(), 0
        self._execution = current_execution()
        # Where the front end does not say which cell is running, a project has one panel.
        self._place = current_cell_id() or (project and project.storage.folders[0].path)
        self._lock = threading.RLock()
        self._live: LiveSeries | None = None
        self._message = ""
        self._shows_markdown = False
        self._earlier = self._facts  # what "Solved" is measured against

    def show(self, page: Page) -> None:
        from IPython.display import display

        self._page, self._main = page, html_page.main_html(page)
        # First, since importing ipywidgets takes longer than everything before it.
        self._output = display(self._bundle(), raw=True, display_id=self._id)
        try:
            from nbenv._ui.widgets import PanelWidgets

            actions = {
                "Refresh": self._refresh,
                "Go live": self._toggle_live,
                "Doctor": self._doctor,
                "Markdown": self._toggle_markdown,
            }
            guarded = {label: self._guarded(action) for label, action in actions.items()}
            self._widgets = PanelWidgets(page, guarded, on_unseen=self.stop_live)
        except Exception as error:  # ipywidgets is missing or half upgraded; the facts matter more than the buttons
            log_failure("Making the panel's widgets", error)
            self._output.update(
                {"text/html": html_page.page_html(page), "text/plain": text_page.page_text(page)}, raw=True
            )
            return
        self._say("")
        display(self._widgets.bundle(), raw=True)
        for earlier in list(self._session.panels):
            if earlier._place == self._place and earlier._execution != self._execution:
                earlier.close()
        self._session.panels.append(self)

    def redraw(self) -> None:
        with self._lock:
            facts = self._current_facts()
            page = build_page(facts, self._hints)
            if page.report != self._page.report or page.read_at != self._page.read_at:  # it was about the old one
                self._message = ""
            self._facts, self._page = facts, page
            if self._shows_markdown and not self._live:  # a live reading would take the user's selection away
                self._draw_markdown()
            if (main := html_page.main_html(page)) != self._main:
                self._main, self._drawings = main, self._drawings + 1
                self._output.update(self._bundle(), raw=True)
                self._widgets.show_if_output_is_stale(main, *self._classes())
            self._widgets.show_details(page)
            self._say(self._message)

    def stop_live(self) -> None:
        live, self._live = self._live, None
        if live:
            self._session.stop_live(live)
            self._widgets.show_live("")
            self._message = ""
            self.redraw()

    def close(self) -> None:
        self.stop_live()
        self._session.panels.remove(self)
        self._widgets.close()

    def _current_project(self) -> Project | None:
        return self._project and self._session.in_place_of(self._project)

    def _current_facts(self) -> Facts:
        """The facts of the project as it was last set up. News of the last run stays with the panel that told it."""
        facts = self._session.facts(self._current_project())
        return facts._replace(last_run=self._project.last_run) if self._project else facts

    def _bundle(self) -> dict[str, str]:
        framed = frame(self._main, " ".join(["nbenv-head", *self._classes()]))
        return {"text/html": framed + html_page.HIDE_DEAD_WIDGET, "text/plain": text_page.page_text(self._page)}

    def _classes(self) -> tuple[str, str]:
        return f"nbenv-panel-{self._id}", f"nbenv-drawing-{self._drawings}"

    def _refresh(self) -> None:
        before = self._facts
        self._session.refresh(frontend=self._frontend)
        self._draw_markdown()
        self._conclude(f"Read at {clock(self._page.read_at or 0)}.", before)

    def _doctor(self) -> None:
        self.stop_live()  # the meters then show what the doctor saw
        before = self._facts
        self._session.refresh(frontend=self._frontend)
        facts = self._current_facts()
        self._session.try_frameworks(facts, lambda names: self._say(trying(names)))
        if not facts.software.frameworks:
            self._conclude("There is no framework to try.", before)
        else:
            self._conclude(f"The doctor finished at {clock(time.time())}.", before)

    def _toggle_markdown(self) -> None:
        if not self._shows_markdown:
            self._session.refresh(frontend=self._frontend)
        self._shows_markdown = not self._shows_markdown
        self._draw_markdown()
        self._say("Click the text to select it, and copy it into your bug report." if self._shows_markdown else "")

    def _draw_markdown(self) -> None:
        self._widgets.show_markdown(page_markdown(self._page) if self._shows_markdown else "")

    def _toggle_live(self) -> None:
        from nbenv._record.sampling.live_series import LiveSeries
        from nbenv._ui.live_tiles import Sparklines

        if self._live:
            self.stop_live()
            self._refresh()
        else:
            self._message = ""
            self._live = LiveSeries(self._session.sampler(), partial(self._draw_live, Sparklines()))
            self._session.start_live(self._live, _LIVE_INTERVAL)
            self.redraw()

    def _draw_live(self, charts: Sparklines, snapshot: Snapshot) -> None:
        from nbenv._ui import live_tiles

        with self._lock:
            if self._live:
                self._widgets.show_live(
                    live_tiles.STYLE + live_tiles.snapshot_html(snapshot, "Live", _LIVE_INTERVAL, charts)
                )
        self._follow(snapshot)

    def _follow(self, snapshot: Snapshot) -> None:
        """Keeps what the panel says above the tiles in step with them."""
        session, project = self._session, self._current_project()
        may_refresh = snapshot.time > self._facts.read_at + _REFRESH_SECONDS
        if may_refresh and (
            _has_gpu_moved(self._facts, snapshot) or (project and session.have_folders_changed(project))
        ):
            session.refresh(frontend=self._frontend)
        with failing_alone("Measuring the disks"):
            session.measure_disks(project)

    def _conclude(self, done: str, before: Facts) -> None:
        """Says that a button's work is done, and what became of the problems that the panel had before it."""
        now = self._facts
        if _codes(before) == _codes(now):  # the last news stands, so that a double click does not wipe it
            before = self._earlier
        self._earlier = before
        if codes := sorted(solved(before, now)):
            done += f" Solved: {listing(codes)}."
        if gone := uninstalled(before, now):
            done += f" No longer installed: {listing(map(framework_label, gone))}."
            done += "" if now.software.builds else " No framework is left."
        self._say(done)

    def _say(self, message: str) -> None:
        self._message, copies = message, self._page.project.log_copies if self._page.project else None
        if copies and copies.last:
            message = f"{message} Logs last copied to Drive at {clock(copies.last)}.".strip()
        self._widgets.show_status(message)

    def _guarded(self, action: Callable[[], None]) -> Callable[[], None]:
        """Wraps a button's action so that the panel shows its failure.

        An exception in a button's handler goes to a log that nobody has open.
        """

        def run() -> None:
            try:
                action()
            except KeyboardInterrupt:
                self._say("Interrupted.")
            except Exception as error:
                log_failure("A button", error)
                self._say(f"That failed: {explain(error)}.")

        return run


def _codes(facts: Facts) -> set[str]:
    return {problem.code for problem in diagnose(facts).problems}


def _has_gpu_moved(facts: Facts, snapshot: Snapshot) -> bool:
    """Whether a live reading contradicts what the panel says, or does not say, about a GPU that others hold."""
    if facts.started:  # the memory may then be our own, and is not judged
        return False
    gpus = [chip for chip in facts.hardware.accelerators if chip.type == "gpu"]
    for number, gpu in enumerate(gpus):
        before, now = gpu.memory_used, snapshot.recent[-1].get(f"gpu{number}_memory_used")
        if before is None or now is None or size(before) == size(now):
            continue
        if is_mostly_taken(max(before, now), gpu.memory_total):
            return True
    return False
