"""Lays a page out as HTML, for notebooks."""

import os

from nbenv._base import escape
from nbenv._base.output import DIM, MONO, TONES, WRAP, frame, message_html, words_html
from nbenv._machine.report_records import Problem
from nbenv._ui import sections
from nbenv._ui.sections import SECTIONS, Page, Row

RULE = "1px solid rgba(128,128,128,0.25)"
METERS = "nbenv-meters"  # the class of the rows that live readings cover
_LABEL = f"flex:0 0 84px;{DIM}"
_BODY = "flex:1 1 190px"  # with less room than this beside its label, it goes below that
_ROW = "display:flex;flex-wrap:wrap;align-items:baseline"
_NEARLY_FULL = 0.9
# With a dead kernel, JupyterLab draws an error box where a widget was. This goes in the output before the widget.
HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(.nbenv-head)+.jp-OutputArea-child"
    ":not(:has(.nbenv-live)):not(:has(.nbenv)):has([data-mime-type*=widget-view],.jupyter-widgets)"
    "{display:none}</style>"
)


def page_html(page: Page, *, open_details: bool = False) -> str:
    return frame(main_html(page) + fold(details_html(page), is_open=open_details))


def main_html(page: Page) -> str:
    """Draws all of the panel but the details."""
    parts = [_title(page), *map(_problem, page.report.problems)]
    for each in SECTIONS:
        if not each.is_detail and (rows := "".join(_row(row, page) for row in each.rows(page))):
            parts.append(f'<div class="{METERS}">{section(rows)}</div>' if each.has_meters else section(rows))
    return "".join(parts)


def details_html(page: Page) -> str:
    return "".join(_row(row, page) for row in sections.detail_rows(page))


def fold(body: str, *, is_open: bool = False) -> str:
    style = f"display:list-item;cursor:pointer;{DIM}"  # the classic Notebook's own style takes the triangle away
    return f'<details{" open" if is_open else ""}><summary style="{style}">Details</summary>{body}</details>'


def badge(tone: str, words: str) -> str:
    colour, mark = TONES[tone]
    return (
        f'<span style="background-color:rgba({colour},0.16);border-radius:10px;padding:1px 8px;white-space:nowrap;'
        f'font-size:12px"><b style="color:rgb({colour})">{mark}</b> {escape.html(words)}</span>'
    )


def _title(page: Page) -> str:
    first, *rest = sections.summary(page)
    parts = [f"<b>{escape.html(first)}</b>", *map(words_html, rest)]
    line = f' <span style="{DIM}">·</span> '.join(f'<span style="display:inline-block">{part}</span>' for part in parts)
    return (
        f'<div style="{_ROW};padding-bottom:6px;font-size:14px">'
        f'<b style="flex:0 0 84px;color:rgb({TONES["info"][0]})">nbenv</b>'
        f'<span style="{_BODY};padding-right:12px;{WRAP}">{line}</span>{badge(*sections.status(page))}</div>'
    )


def section(body: str) -> str:
    return f'<div style="border-top:{RULE};padding:6px 0">{body}</div>'


def _line(label: str, body: str) -> str:
    return f'<div style="{_ROW};padding:1px 0"><span style="{_LABEL}">{escape.html(label)}</span>{body}</div>'


def _row(row: Row, page: Page) -> str:
    if row.path:
        verdict = f'<span style="padding-right:6px">{badge(*row.verdict)}</span>' if row.verdict else ""
        return _line(row.label, _columns(_path(row.path, page), verdict and verdict + _aside(row.text)))
    if row.amount:
        meter = "" if row.share is None else _meter(row.share)
        amount = f"{meter}<span>{words_html(row.amount)}</span>"
        return _line(row.label, _columns(amount, _aside(row.text)))
    text = message_html(row.text) if row.has_commands else words_html(row.text)
    return _line(row.label, f'<span style="{_BODY};{WRAP}">{text}</span>')


def _path(path: str, page: Page) -> str:
    project = str(page.project.paths.project) if page.project else ""
    shown = "…" + path[len(project) :] if project and path.startswith(project + os.sep) else path
    return f'<span title="{escape.html(path)}" style="{MONO};{WRAP}">{escape.html(shown)}</span>'


def _columns(left: str, right: str) -> str:
    """Lays two parts out side by side or, where there is no room for that, one above the other."""
    column = "display:flex;align-items:baseline;min-width:0"
    return (
        f'<span style="{_BODY};min-width:0;{_ROW}">'
        f'<span style="{column};flex:1 1 250px;padding-right:16px">{left}</span>'
        f'<span style="{column};flex:1 1 210px;flex-wrap:wrap">{right}</span></span>'
    )


def _aside(words: str) -> str:
    return f'<span style="flex:1 1 100px;font-size:12px;{DIM};{WRAP}">{words_html(words)}</span>'


def _problem(problem: Problem) -> str:
    colour, mark = TONES[problem.severity]
    label = (
        f'<b style="flex:0 0 84px;white-space:nowrap"><span style="color:rgb({colour})">{mark}</span> '
        f"{sections.problem_label(problem)}</b>"
    )
    code = f'<span style="{MONO};{DIM};white-space:nowrap">[{escape.html(problem.code)}]</span>'
    return (
        f'<div style="{_ROW};background-color:rgba({colour},0.1);border-left:3px solid rgb({colour});'
        f'border-radius:4px;padding:5px 8px;margin-bottom:6px">{label}<div style="{_BODY};{WRAP}">'
        f"<div>{message_html(problem.message)} {code}</div><div><b>Fix:</b> "
        f"{message_html(problem.fix)}</div></div></div>"
    )


def _meter(share: float) -> str:
    colour = TONES["warning" if share >= _NEARLY_FULL else "info"][0]
    bar = "display:block;height:8px;border-radius:4px"
    return (
        f'<span style="flex:0 999 36%;min-width:32px;margin-right:10px;{bar};background-color:rgba(128,128,128,0.22)">'
        f'<span style="{bar};width:{share * 100:.1f}%;background-color:rgb({colour})"></span></span>'
    )
