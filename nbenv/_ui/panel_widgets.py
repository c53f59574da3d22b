"""The widget under the panel's HTML: the details, the buttons, and what they bring up."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from nbenv._ui import escape, html_page, widgets
from nbenv._ui.sections import Page

# Redrawing a <details> closes it. So it is empty and never redrawn, and shows or hides the widget after it.
# Putting a widget before it would redraw it too, so the later ones are added at the end, and moved by `order`.
_FOLD = (
    "<style>.nbenv-live>.nbenv-fold:has(details:not([open]))+.widget-html{display:none}"
    ".nbenv-part-copy{order:-2}.nbenv-part-live{order:-1}.nbenv-part-markdown{order:1}</style>"
    + widgets.STYLE
    + html_page.frame(html_page.fold(""))
)
_HIDE_METERS = widgets.hiding(f".{html_page.METERS}", while_shown=".nbenv-tiles")


class PanelWidgets:
    """The panel's details and buttons.

    Starts with as few widgets as it can. The others are made when there is something to put in them.
    """

    def __init__(self, page: Page, actions: Mapping[str, Callable[[], None]], on_unseen: Callable[[], None]) -> None:
        """`on_unseen` is called when the live readings are no longer on any page."""
        self._set, self._on_unseen = widgets.WidgetSet(), on_unseen
        self._buttons = self._set.buttons(actions)
        self._details = self._set.text(html_page.frame(html_page.details_html(page)))
        children = [self._set.text(_FOLD, "nbenv-fold"), self._details, *self._buttons.values()]
        self._later: dict[str, Any] = {}
        self._box = ipywidgets.Box(children, **self._set.root_options())

    def bundle(self) -> dict[str, Any]:
        return widgets.bundle(self._box)

    def show_details(self, page: Page) -> None:
        self._details.value = html_page.frame(html_page.details_html(page))

    def show_if_output_is_stale(self, body: str, panel_class: str, drawing_class: str) -> None:
        """Keeps a copy of the panel in the widget, hidden while the cell's own output is current.

        After a page reload, and under Voila, an output can no longer be updated. This copy then takes its place.
        """
        stale, copy = f".{panel_class}:not(.{drawing_class})", f"{panel_class}-copy"
        style = (
            f"<style>.{copy},{widgets.CELL}:has(.{copy}) {stale}{{display:none}}"
            f"{widgets.CELL}:has({stale}) .{copy}{{display:block}}</style>"
        )
        self._show("copy", style + html_page.frame(body, copy) + widgets.stale_output_note(stale))

    def show_live(self, body: str) -> None:
        self._buttons["Go live"].description = "Stop live" if body else "Go live"
        self._show("live", body and _HIDE_METERS + html_page.frame(html_page.section(body), "nbenv-tiles"))

    def show_status(self, words: str) -> None:
        self._show("status", words and widgets.status_html(words))

    def show_markdown(self, markdown: str) -> None:
        lines = "\n".join(map(escape.html, markdown.split("\n")))
        style = (
            f"user-select:all;max-height:200px;overflow:auto;margin:6px 0 0;padding:8px;border:{html_page.RULE};"
            "border-radius:5px;font-size:12px;line-height:17px;white-space:pre;background:none;color:inherit"
        )
        self._show("markdown", markdown and html_page.frame(f'<pre style="{style}">{lines}</pre>'))

    def close(self) -> None:
        self._box.close()
        self._set.close()

    def _show(self, part: str, value: str) -> None:
        if part not in self._later and value:
            self._later[part] = self._set.status() if part == "status" else self._set.text("", f"nbenv-part-{part}")
            if part == "live":
                self._later[part]._view_count = 0  # which asks the front end to count its views
                self._later[part].observe(self._count_views, "_view_count")
            self._box.children += (self._later[part],)
        if part in self._later:
            self._later[part].value = value

    def _count_views(self, change: Any) -> None:
        if change["new"] == 0:
            self._on_unseen()
