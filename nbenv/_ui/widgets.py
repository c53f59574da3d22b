"""Stock ipywidgets, styled alike in versions 7 and 8. Each widget costs a millisecond, so parts are shared."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ipywidgets

from nbenv._base import escape
from nbenv._base.output import FONT, frame, message_html
from nbenv._ui import html_page
from nbenv._ui.sections import Page

_COLOUR = "color:var(--jp-content-font-color1,var(--colab-primary-text-color,inherit))"
# A style sheet holds for the whole page, which may have a copy of the cell. This keeps a rule to one cell's outputs.
# The last is for front ends that give each cell a page of its own.
CELL = ":is(.jp-OutputArea,.output_wrapper,body:not(:has(.jp-OutputArea,.output_wrapper)))"
_DEAD = ".jupyter-widgets-disconnected"  # as JupyterLab marks a widget whose kernel has restarted
_NOTE = f"{FONT};font-size:12px;margin:6px 0 0 6px;{_COLOUR}"
# A clicked button keeps the focus until the kernel takes it away. ipywidgets 7 cannot, so there the front end must
# also say that the kernel is busy.
_CAN_BLUR = hasattr(ipywidgets.Button, "blur")
_BUSY = "" if _CAN_BLUR else ":is(.jp-NotebookPanel:has([data-status=busy]),body:has(.kernel_busy_icon)) "
# The view is one wrapping row, in which each block of HTML takes a whole line.
STYLE = f"""<style>
.nbenv-live.widget-box{{flex-flow:row wrap;align-items:center;align-content:flex-start;padding-bottom:4px}}
.jp-OutputArea .nbenv-live{{padding-right:20px}}
.nbenv-live>.widget-html{{flex:1 1 100%;margin:0;min-width:0;{_COLOUR}}}
.nbenv-live>.widget-html>.widget-html-content{{line-height:0;min-width:0}}
.nbenv-live>.widget-html.nbenv-status{{flex:1 1 200px;margin-top:6px}}
.nbenv-live>.jupyter-button{{width:auto;height:24px;line-height:22px;padding:0 10px;margin:6px 2px 0 4px;
font-size:12px;border-radius:5px;border:{html_page.RULE};background:rgba(128,128,128,.1);box-shadow:none;{_COLOUR}}}
.nbenv-live>.jupyter-button:hover:enabled{{background:rgba(128,128,128,.22);box-shadow:none}}
{_BUSY}.nbenv-live:not({_DEAD}):has(>button:focus:not(:focus-visible))::after{{content:"Waiting for the kernel…";
{_NOTE};animation:nbenv-later .4s}}
@keyframes nbenv-later{{from,to{{visibility:hidden}}}}
.nbenv-live{_DEAD}>:not(.nbenv-part-copy),.nbenv-live{_DEAD} {_DEAD}::before{{display:none}}
.nbenv-live{_DEAD}::before{{content:"Its kernel has ended. Run this cell again.";{_NOTE};opacity:.72;
font-weight:400;padding:0;background:none;border:0;order:1}}
</style>"""

# Redrawing a <details> closes it. So it is empty and never redrawn, and shows or hides the widget after it.
# Putting a widget before it would redraw it too, so the later ones are added at the end, and moved by `order`.
_FOLD = (
    "<style>.nbenv-live>.nbenv-fold:has(details:not([open]))+.widget-html{display:none}"
    ".nbenv-part-copy{order:-2}.nbenv-part-live{order:-1}.nbenv-part-markdown{order:1}</style>"
    + STYLE
    + frame(html_page.fold(""))
)


class WidgetSet:
    """Makes the widgets of one view, and closes them together."""

    def __init__(self) -> None:
        self._layout = ipywidgets.Layout()
        self._text_style: Any = None
        self._made: list[Any] = [self._layout]

    def text(self, value: str = "", *classes: str) -> Any:
        shared = {"style": self._text_style} if self._text_style else {}
        widget = ipywidgets.HTML(value, layout=self._layout, _dom_classes=classes, **shared)
        self._text_style = widget.style
        self._made += [widget, widget.style]
        return widget

    def buttons(self, actions: Mapping[str, Callable[[], None]]) -> dict[str, Any]:
        style = ipywidgets.ButtonStyle()
        made = {label: ipywidgets.Button(description=label, layout=self._layout, style=style) for label in actions}
        for label, button in made.items():
            button.on_click(partial(_answer, actions[label]))
        self._made += [style, *made.values()]
        return made

    def close(self) -> None:
        for widget in self._made:
            widget.close()

    def root_options(self, *classes: str) -> dict[str, Any]:
        return {"layout": self._layout, "_dom_classes": ["nbenv-live", *classes]}


def _answer(action: Callable[[], None], button: Any) -> None:
    if _CAN_BLUR:
        button.blur()
    action()


def hiding(selector: str, while_shown: str) -> str:
    """Makes a style that hides a part of a cell's output, while that cell also shows a live part of a widget."""
    return f"<style>{CELL}:has({while_shown}:not({_DEAD} *)) {selector}{{display:none}}</style>"


def stale_output_note(stale: str) -> str:
    """Makes a note that shows only in a cell whose output matches `stale`, since it could not be updated."""
    shown = f"{CELL}:has({stale}) .nbenv-stale{{display:block;animation:nbenv-later 1s}}"
    words = "A saved notebook would show this cell as it was before the page was loaded. Run it again before you save."
    return f"<style>.nbenv-stale{{display:none}}{shown}</style>" + frame(f"<small>{words}</small>", "nbenv-stale")


def bundle(widget: Any) -> dict[str, Any]:
    """Makes the output that displays a widget.

    Where widgets do not render, as in an export or an untrusted notebook, it shows nothing.
    """
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view, "text/html": frame(""), "text/plain": ""}


_HIDE_METERS = hiding(f".{html_page.METERS}", while_shown=".nbenv-tiles")


class PanelWidgets:
    """The panel's details and buttons.

    Starts with as few widgets as it can. The others are made when there is something to put in them.
    """

    def __init__(self, page: Page, actions: Mapping[str, Callable[[], None]], on_unseen: Callable[[], None]) -> None:
        """`on_unseen` is called when the live readings are no longer on any page."""
        self._set, self._on_unseen = WidgetSet(), on_unseen
        self._buttons = self._set.buttons(actions)
        self._details = self._set.text(frame(html_page.details_html(page)))
        children = [self._set.text(_FOLD, "nbenv-fold"), self._details, *self._buttons.values()]
        self._later: dict[str, Any] = {}
        self._box = ipywidgets.Box(children, **self._set.root_options())

    def bundle(self) -> dict[str, Any]:
        return bundle(self._box)

    def show_details(self, page: Page) -> None:
        self._details.value = frame(html_page.details_html(page))

    def show_if_output_is_stale(self, body: str, panel_class: str, drawing_class: str) -> None:
        """Keeps a copy of the panel in the widget, hidden while the cell's own output is current.

        After a page reload, and under Voila, an output can no longer be updated. This copy then takes its place.
        """
        stale, copy = f".{panel_class}:not(.{drawing_class})", f"{panel_class}-copy"
        style = (
            f"<style>.{copy},{CELL}:has(.{copy}) {stale}{{display:none}}"
            f"{CELL}:has({stale}) .{copy}{{display:block}}</style>"
        )
        self._show("copy", style + frame(body, copy) + stale_output_note(stale))

    def show_live(self, body: str) -> None:
        self._buttons["Go live"].description = "Stop live" if body else "Go live"
        self._show("live", body and _HIDE_METERS + frame(html_page.section(body), "nbenv-tiles"))

    def show_status(self, words: str) -> None:
        line = f'<span style="font-size:12px;opacity:0.72;margin-left:4px">{message_html(words)}</span>'
        self._show("status", words and frame(line))

    def show_markdown(self, markdown: str) -> None:
        self._buttons["Markdown"].description = "Close Markdown" if markdown else "Markdown"
        lines = "\n".join(map(escape.html, markdown.split("\n")))
        style = (
            f"user-select:all;max-height:200px;overflow:auto;margin:6px 0 0;padding:8px;border:{html_page.RULE};"
            "border-radius:5px;font-size:12px;line-height:17px;white-space:pre;background:none;color:inherit"
        )
        self._show("markdown", markdown and frame(f'<pre style="{style}">{lines}</pre>'))

    def close(self) -> None:
        self._box.close()
        self._set.close()

    def _show(self, part: str, value: str) -> None:
        if part not in self._later and value:
            self._later[part] = self._set.text("", "nbenv-status" if part == "status" else f"nbenv-part-{part}")
            if part == "live":
                self._later[part]._view_count = 0  # which asks the front end to count its views
                self._later[part].observe(self._count_views, "_view_count")
            self._box.children += (self._later[part],)
        if part in self._later:
            self._later[part].value = value

    def _count_views(self, change: Any) -> None:
        if change["new"] == 0:
            self._on_unseen()
