"""Puts a page in front of the user, in the way that their front end can show it, and keeps it true."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from nbenv._app.report import build_page, trying
from nbenv._app.session import Project, Session
from nbenv._checks import diagnose
from nbenv._core.log import log_failure
from nbenv._core.system import explain
from nbenv._core.words import clock, listing
from nbenv._hosts.frontends import MARIMO, current_cell_id, current_execution, current_shell
from nbenv._views import text
from nbenv._views.sections import Page

if TYPE_CHECKING:
    from nbenv._core.readings import Snapshot
    from nbenv._monitor.series import LiveSeries
    from nbenv._views.sparklines import Sparklines

_LIVE_INTERVAL = 1.0


def show_panel(session: Session, project: Project | None, mode: str, hints: tuple[str, ...] = ()) -> None:
    """Displays the panel of a project, or of the machine alone.

    `mode` is auto, widget, html or text. One that the front end cannot show gives way to one that it can.
    """
    facts = session.facts(project)
    frontend, page = facts.frontend, build_page(facts, hints)
    mode = frontend.shows if mode == "auto" else mode
    if mode == "text" or not (hasattr(current_shell(), "kernel") or frontend.shows != "text"):
        text.write(text.page_text(page), sys.stdout)
        return
    from nbenv._views import html

    if frontend is MARIMO:
        marimo = sys.modules["marimo"]
        marimo.output.append(marimo.Html(html.page_html(page)))
    elif mode == "widget":
        Panel(session, project, hints).show(page)
    else:
        from IPython.display import display

        display({"text/html": html.page_html(page), "text/plain": text.page_text(page)}, raw=True)


class Panel:
    """An HTML output, which a saved notebook keeps, and under it a widget with the details and the buttons."""

    def __init__(self, session: Session, project: Project | None, hints: tuple[str, ...]) -> None:
        self._session, self._project, self._hints = session, project, hints
        self._frontend = session.facts(project).frontend
        self._id, self._drawings = os.urandom(6).hex(), 0
        self._execution = current_execution()
        # Where the front end does not say which cell is running, a project has one panel.
        self._place = current_cell_id() or (project and project.storage.folders[0].path)
        self._lock = threading.RLock()
        self._live: LiveSeries | None = None
        self._message = ""

    def show(self, page: Page) -> None:
        from IPython.display import display

        from nbenv._views import html

        self._page, self._main = page, html.main_html(page)
        # First, since importing ipywidgets takes longer than everything before it.
        self._output = display(self._bundle(), raw=True, display_id=self._id)
        try:
            from nbenv._views.panel import PanelWidgets

            actions = {
                "Refresh": self._refresh,
                "Go live": self._toggle_live,
                "Doctor": self._doctor,
                "Markdown": self._markdown,
            }
            self._widgets = PanelWidgets(page, {label: self._guarded(action) for label, action in actions.items()})
        except Exception as error:  # ipywidgets is missing or half upgraded; the facts matter more than the buttons
            log_failure("Making the panel's widgets", error)
            self._output.update({"text/html": html.page_html(page), "text/plain": text.page_text(page)}, raw=True)
            return
        self._say("")
        display(self._widgets.bundle(), raw=True)
        for earlier in list(self._session.panels):
            if earlier._place == self._place and earlier._execution != self._execution:
                earlier.close()
        self._session.panels.append(self)

    def redraw(self) -> None:
        from nbenv._views import html

        with self._lock:
            page = build_page(self._session.facts(self._project), self._hints)
            if page.report != self._page.report or page.read_at != self._page.read_at:  # these were about the old one
                self._message = ""
                self._widgets.show_markdown("")
            self._page = page
            if (main := html.main_html(page, with_meters=self._live is None)) != self._main:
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

    def _bundle(self) -> dict[str, str]:
        from nbenv._views import html

        framed = html.frame(self._main, " ".join(["nbenv-head", *self._classes()]))
        return {"text/html": framed + html.HIDE_DEAD_WIDGET, "text/plain": text.page_text(self._page)}

    def _classes(self) -> tuple[str, str]:
        return f"nbenv-panel-{self._id}", f"nbenv-drawing-{self._drawings}"

    def _refresh(self) -> None:
        before = self._codes()
        self._session.look(frontend=self._frontend)
        self._conclude(f"Read at {clock(self._page.read_at or 0)}.", before)

    def _doctor(self) -> None:
        self.stop_live()  # the meters then show what the doctor saw
        before = self._codes()
        self._session.look(frontend=self._frontend)
        facts = self._session.facts(self._project)
        self._session.try_frameworks(facts, lambda names: self._say(trying(names)))
        if not facts.software.frameworks:
            self._conclude("There is no framework to try.", before)
        else:
            self._conclude(f"The doctor finished at {clock(self._page.read_at or 0)}.", before)

    def _markdown(self) -> None:
        from nbenv._views.markdown import page_markdown

        self._session.look(frontend=self._frontend)
        self._widgets.show_markdown(page_markdown(self._page))
        self._say("Click the text to select it, and copy it into your bug report.")

    def _toggle_live(self) -> None:
        from nbenv._monitor.series import LiveSeries
        from nbenv._views.sparklines import Sparklines

        if self._live:
            self.stop_live()
            self._refresh()
        else:
            self._message = ""
            self._live = LiveSeries(self._session.sampler(), partial(self._draw_live, Sparklines()))
            self._session.start_live(self._live, _LIVE_INTERVAL)
            self.redraw()

    def _draw_live(self, charts: Sparklines, snapshot: Snapshot) -> None:
        from nbenv._views import live

        with self._lock:
            if self._live:
                self._widgets.show_live(live.STYLE + live.snapshot_html(snapshot, "Live", _LIVE_INTERVAL, charts))

    def _codes(self) -> set[str]:
        return {problem.code for problem in self._page.report.problems}

    def _conclude(self, done: str, codes_before: set[str]) -> None:
        solved = sorted(codes_before & diagnose(self._session.facts(self._project)).passed)
        self._say(f"{done} Solved: {listing(solved)}." if solved else done)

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
