"""Cells, runs and changes as tables. Each column is written once, for both HTML and text."""

from collections import UserList
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nbenv._base import escape
from nbenv._base.output import DIM, MONO, TONES, frame, message_html
from nbenv._base.words import MIB, duration, energy, size
from nbenv._machine.facts import DEATHS, Ending
from nbenv._record.cells_and_runs import AtLeast, Cell
from nbenv._ui import html_page

T = TypeVar("T")

_SHOWN = 40  # rows
_COSTLIEST = 5
_NUMBER = "text-align:right;white-space:nowrap;vertical-align:top;padding:2px 0 2px 14px;border:0"
_WORDS = "text-align:left;overflow-wrap:anywhere;vertical-align:top;padding:2px 0 2px 10px;border:0"
_ONE_LINE = "width:99%;max-width:0;min-width:64px;overflow:hidden;text-overflow:ellipsis;white-space:nowrap"
_LETTER, _GAP = 7, 14  # pixels
_FEWEST_LETTERS = 24  # to which a column of text is squeezed
_WIDEST = 900  # a table that needs more is scrolled
# Where the columns have no room, each row becomes a few lines, and each value has its title in front.
_AS_LINES = """<style>@container (max-width:{width}px){{
.{name},.{name} tbody{{display:block!important}}
.{name} tr{{display:flex;flex-wrap:wrap;column-gap:12px;padding:2px 0}}
.{name} tr:first-child,.{name} td:empty,.{name} .nbenv-unknown,.{name} td div div{{display:none}}
.{name} td{{padding:0!important;width:auto!important;min-width:0!important;max-width:100%!important;
text-align:left!important}}
.{name} td div{{display:inline}}
.{name} td[data-title]::before{{content:attr(data-title) " ";opacity:.72;white-space:normal}}}}</style>"""


class Column(NamedTuple):
    title: str
    value: Callable[[Any], Any]  # None is unknown
    spell: Callable[[Any], str] = str
    has_bar: bool = False
    is_text: bool = False
    is_code: bool = False
    longest: int = 40  # characters, as text


class Layout(NamedTuple):
    columns: tuple[Column, ...]
    if_empty: str
    note: Callable[[Any], tuple[str, str] | None] = lambda item: None  # a tone, and a line under the row
    weight: Callable[[Any], float] | None = None  # which of too many rows to keep besides the last


class Table(UserList[T]):
    """A list that shows as a table."""

    layout: Layout

    def __repr__(self) -> str:
        return table_text(self.data, self._layout())

    def _repr_html_(self) -> str:
        return frame(table_html(self.data, self._layout()))

    def _layout(self) -> Layout:
        return self.layout


def cell_note(cell: Cell) -> tuple[str, str] | None:
    endings = {
        "error": ("error", "It ended in an error."),
        "died": ("error", "The kernel died here."),
        "interrupted": ("warning", "It was interrupted."),
        "running": ("info", "It is still running."),
    }
    tone, words = endings.get(cell.status, ("info", ""))
    note = f"{words} {cell.verdict or ''}".strip()
    return (tone, note) if note else None


def peak(count: int) -> str:
    return f"≥ {size(count)}" if isinstance(count, AtLeast) else size(count)


def _signed(change: int) -> str:
    return "0" if abs(change) < MIB else f"{'+' if change > 0 else '-'}{size(abs(change))}"


_CELL = Column("Cell", lambda cell: cell.number)
_SOURCE = Column("Source", lambda cell: cell.source, is_text=True, is_code=True)
_TIME = Column("Time", lambda item: item.seconds, duration, has_bar=True)
_RAM = Column("RAM peak", lambda cell: cell.ram_peak, peak, has_bar=True)
CELLS = Layout(
    (
        *(_CELL, _SOURCE, _TIME),
        Column("CPU time", lambda cell: cell.cpu_seconds, duration),
        _RAM,
        Column("RAM change", lambda cell: cell.ram_change, _signed),
        Column("GPU memory", lambda cell: cell.gpu_memory_peak, size, has_bar=True),
        Column("GPU load", lambda cell: cell.gpu_percent, "{:.0f}%".format),
        Column("Energy", lambda cell: cell.energy, energy),
    ),
    "No cell has been recorded.",
    cell_note,
    lambda cell: cell.seconds + abs(cell.ram_change or 0) / (50 * MIB),
)
COSTLIEST = CELLS._replace(columns=(_CELL, _SOURCE._replace(title="Costliest"), _TIME, _RAM), if_empty="")
CHANGES = Layout(
    (
        Column("What", lambda change: change.name, is_text=True),
        Column("Before", lambda change: change.before or "none", is_text=True),
        Column("Now", lambda change: change.after or "none", is_text=True),
    ),
    "Nothing has changed, or there is no earlier run to compare with.",
)


def runs_layout(endings: Mapping[str, Ending]) -> Layout:
    """Lays out runs, whose owners and errors are in `endings`, by their ids."""

    def known(field: str) -> Callable[[Any], Any]:
        return lambda run: getattr(endings.get(run.id), field, None)

    def note(run: Any) -> tuple[str, str] | None:
        if run.ending in DEATHS or (run.ending != "running" and known("error")(run)):
            return "error", run.explanation
        return ("info", run.explanation) if run.ending == "terminated" else None

    columns = (
        Column("Run", lambda run: run.id, is_text=True),
        Column("Started", lambda run: run.started, "{:%Y-%m-%d %H:%M}".format),
        _TIME,
        Column("Cells", lambda run: None if run.script else len(run.cells)),
        Column("Step", lambda run: run.saves[-1]["step"] if run.saves else None),
        Column("Notebook", known("notebook"), is_text=True),
        Column("Script", lambda run: run.script, is_text=True),
        Column("Job", known("job"), is_text=True),
        Column("Ending", lambda run: run.ending, is_text=True),
    )
    return Layout(columns, "No run has been recorded.", note)


def costliest(cells: Sequence[Cell]) -> list[Cell]:
    assert CELLS.weight
    return sorted(cells, key=CELLS.weight, reverse=True)[:_COSTLIEST]


def table_text(items: Sequence[Any], layout: Layout) -> str:
    shown, columns, footer = _choose(items, layout)
    if not shown:
        return layout.if_empty
    grid = [[column.title for column in columns], *([_spelt(column, item) for column in columns] for item in shown)]
    grid = [[_shortened(words, column) for column, words in zip(columns, row, strict=True)] for row in grid]
    widths = [max(map(len, cells)) for cells in zip(*grid, strict=True)]
    lines = []
    for item, row in zip((None, *shown), grid, strict=True):
        cells = zip(columns, row, widths, strict=True)
        lines.append("  ".join(words.ljust(w) if c.is_text else words.rjust(w) for c, words, w in cells).rstrip())
        if item is not None and (note := layout.note(item)):
            lines.append(escape.printable(f"      {note[1]}"))
    return "\n".join(filter(None, [*lines, footer]))


def table_html(items: Sequence[Any], layout: Layout) -> str:
    shown, columns, footer = _choose(items, layout)
    if not shown:
        return escape.html(layout.if_empty)
    tops = {column: max(column.value(item) or 0 for item in shown) for column in columns if column.has_bar}
    letters = {column: _letters(column, shown) for column in columns}
    titles = "".join(_title_html(column, letters[column]) for column in columns)
    body = [f'<tr style="background:none">{titles}</tr>']
    for item in shown:
        cells = "".join(_cell_html(column, item, tops.get(column)) for column in columns)
        body.append(f'<tr style="background:none;border-top:{html_page.RULE}">{cells}</tr>')
        if note := layout.note(item):
            colour, mark = TONES[note[0]]
            words = f'<b style="color:rgb({colour})">{mark}</b> {message_html(note[1])}'
            style = f"{_WORDS};font-size:12px;padding-top:0;max-width:0"  # or a long note squeezes the first column
            body.append(
                f'<tr style="background:none"><td style="border:0"></td><td colspan="{len(columns) - 1}" '
                f'style="{style}">{words}</td></tr>'
            )
    style = "border-collapse:collapse;border:0;margin:0;width:100%;table-layout:auto;font-size:12px;color:inherit"
    style += ";line-height:17px"
    width = min(_WIDEST, sum(count * _LETTER + _GAP for count in letters.values()))
    name = f"nbenv-table-{width}"
    table = (
        f'<div style="overflow-x:auto;container-type:inline-size">{_AS_LINES.format(name=name, width=width)}'
        f'<table class="{name}" style="{style}">{"".join(body)}</table></div>'
    )
    return table + (footer and f'<div style="font-size:12px;{DIM}">{footer}</div>')


def _choose(items: Sequence[Any], layout: Layout) -> tuple[list[Any], list[Column], str]:
    """The rows to show, the columns that have something to say, and a word on the rows left out."""
    shown, footer = list(items), ""
    if layout.weight and len(items) > _SHOWN:
        weight, last = layout.weight, len(items) - _SHOWN // 2
        heavy = sorted(range(last), key=lambda place: weight(items[place]), reverse=True)[: _SHOWN // 2]
        shown = [items[place] for place in (*sorted(heavy), *range(last, len(items)))]
        footer = f"These are the latest and the costliest of {len(items):,}. A slice or a DataFrame has the others."
    return shown, [c for c in layout.columns if any(c.value(item) is not None for item in shown)], footer


def _shortened(words: str, column: Column) -> str:
    return escape.printable(words if len(words) <= column.longest else words[: column.longest - 1] + "…")


def _spelt(column: Column, item: Any) -> str:
    value = column.value(item)
    return "–" if value is None else column.spell(value)


def _style(column: Column) -> str:
    if column.is_code:  # it takes the width that the others leave
        return f"{_WORDS};{_ONE_LINE}"
    return _WORDS if column.is_text else _NUMBER


def _letters(column: Column, items: Sequence[Any]) -> int:
    """How many letters wide a column must be to be read."""
    if column.is_code:
        return _FEWEST_LETTERS // 2
    longest = max(len(column.title), 8 * column.has_bar, *(len(_spelt(column, item)) for item in items))
    return min(longest, _FEWEST_LETTERS) if column.is_text else longest


def _title_html(column: Column, letters: int) -> str:
    least = f";min-width:{letters}ch" if column.is_text else ""
    return f'<th style="{_style(column)}{least};font-weight:400;{DIM}">{escape.html(column.title)}</th>'


def _cell_html(column: Column, item: Any, top: float | None) -> str:
    title = "" if column.is_code else f' data-title="{escape.html(column.title)}"'
    mark = ' class="nbenv-unknown"' if column.value(item) is None else title
    return f'<td{mark} style="{_style(column)}">{_value_html(column, item, top)}</td>'


def _value_html(column: Column, item: Any, top: float | None) -> str:
    words = _spelt(column, item)
    if column.is_code:
        return f'<span title="{escape.html(words)}" style="{MONO}">{escape.html(words)}</span>'
    if not top:
        return escape.html(words)
    width, colour = (column.value(item) or 0) / top * 100, TONES["info"][0]
    bar = f"height:3px;border-radius:2px;margin:0 0 1px auto;width:{width:.0f}%;background-color:rgb({colour})"
    return f'<div style="min-width:56px">{escape.html(words)}<div style="{bar}"></div></div>'
