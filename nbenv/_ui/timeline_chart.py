"""Load and memory on one time axis, with the cells as bands.

Positions across are percentages, so the picture fits any width and its text keeps its size.
"""

import base64
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from nbenv._base import escape
from nbenv._base.output import TONES
from nbenv._base.words import GIB, duration, size
from nbenv._record.cells_and_runs import Cell
from nbenv._record.sampling.timeline import OWN_LIMIT, Point, fullness
from nbenv._ui import tables

_TOP, _LANE_TITLE, _PLOT, _AXIS = 32, 17, 38, 20  # pixels
_ACROSS, _UP = 1000, 100  # the steps of a line's own grid
_MOST_BANDS = 200
_NARROW, _WIDE = 190, 520  # the widths, in pixels, that two sets of labels are spaced for
_ONE_LINE = 270  # the width that a lane's title and its limit take side by side
_DIGIT = 7  # pixels
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_BLUE, _GREEN, _RED = (f"rgb({TONES[tone][0]})" for tone in ("info", "ok", "error"))


class Chart(NamedTuple):
    start: float
    end: float
    points: Sequence[Point]
    cells: Sequence[Cell]
    saves: Sequence[Mapping[str, float]]  # each has a `step` and a `time`
    ram_limit: int | None
    gpu_memory_limit: int | None

    def share(self, moment: float) -> float:
        """How far along the axis, as a percentage."""
        return min(100.0, max(0.0, (moment - self.start) / max(self.end - self.start, 1e-3) * 100))


class _Lane(NamedTuple):
    series: str
    title: str
    colour: str
    limit: float | None
    is_memory: bool

    def spell(self, value: float) -> str:
        return size(value) if self.is_memory else f"{value:.0f}%"


def chart_html(chart: Chart, *, as_image: bool) -> str:
    """Draws a run's timeline.

    With the costliest cells beside it. An image has no hover, but also shows on GitHub and when untrusted.
    """
    svg, height = _svg(chart, as_image=as_image)
    if as_image:
        data = base64.b64encode(svg.encode()).decode()
        svg = (
            f'<img alt="Load and memory over time" width="100%" height="{height}" '
            f'style="width:100%;height:{height}px;margin:0;background:none" src="data:image/svg+xml;base64,{data}">'
        )
    table = tables.table_html(tables.costliest(chart.cells), tables.COSTLIEST)
    beside = table and f'<div style="flex:1 1 320px;min-width:0">{table}</div>'
    plot = f'<div class="nbenv-timeline" style="flex:3 1 400px;min-width:0;container-type:inline-size">{svg}</div>'
    return f'<div style="display:flex;flex-wrap:wrap;gap:4px 16px;padding-top:6px">{plot}{beside}</div>'


def _svg(chart: Chart, *, as_image: bool) -> tuple[str, int]:
    chart = _on_one_gpus_scale(chart)
    lanes = [
        _Lane("gpu_percent", "GPU load", _GREEN, 100, is_memory=False),
        _Lane("gpu_memory", "GPU memory", _GREEN, chart.gpu_memory_limit, is_memory=True),
        _Lane("cpu_percent", "CPU", _BLUE, 100, is_memory=False),
        _Lane("ram", "RAM", _BLUE, chart.ram_limit, is_memory=True),
    ]
    if not any("gpu_percent" in point or "gpu_memory" in point for point in chart.points):
        lanes = lanes[2:]
    bottom = _TOP + len(lanes) * (_LANE_TITLE + _PLOT)
    parts = [
        *_bands(chart, bottom, with_titles=not as_image),
        *(_lane(chart, lane, _TOP + place * (_LANE_TITLE + _PLOT)) for place, lane in enumerate(lanes)),
        *_axis(chart, bottom),
        *_marks(chart, bottom),
    ]
    # An image cannot take the page's colour, so it has a grey that reads on white and on black.
    ink, query = ("rgb(128,128,128)", "@media") if as_image else ("currentColor", "@container")
    style = (
        f"<style>.nbt text{{fill:{ink};font:11px system-ui,sans-serif;pointer-events:none}}"
        ".nbt .m{text-anchor:middle}.nbt .e{text-anchor:end}"
        ".nbt line{stroke:rgba(128,128,128,.6)}.nbt :is(line,svg){pointer-events:none}"
        ".nbt rect{fill:rgba(128,128,128,.07)}.nbt .o{fill:rgba(128,128,128,.17)}"
        ".nbt rect:hover{fill:rgba(66,135,235,.2)}"
        ".nbt path{vector-effect:non-scaling-stroke;stroke-width:1.5;stroke-linejoin:round;stroke-linecap:round}"
        f"{query} (max-width:{_ONE_LINE}px){{.nbt .e{{transform:translateY(15px)}}}}"
        f".nbt .w{{display:none}}{query} (min-width:{_WIDE}px){{.nbt .w{{display:inline}}}}</style>"
    )
    height = bottom + _AXIS
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" class="nbt" width="100%" height="{height}" role="img">'
    return f"{opening}{style}{''.join(parts)}</svg>", height


def _on_one_gpus_scale(chart: Chart) -> Chart:
    """Where GPUs differ in size, draws each point's share on the scale of the one that got fullest."""
    limit = max(chart.points, key=fullness, default={}).get(OWN_LIMIT)
    if not limit:
        return chart
    points = [{**p, "gpu_memory": fullness(p) * limit} if p.get(OWN_LIMIT) else p for p in chart.points]
    return chart._replace(points=points, gpu_memory_limit=int(limit))


def _span(chart: Chart, cell: Cell) -> tuple[float, float]:
    started = cell.started.timestamp()
    return chart.share(started), chart.share(started + cell.seconds)


def _bands(chart: Chart, bottom: int, *, with_titles: bool) -> Iterator[str]:
    spans = [(cell, *_span(chart, cell)) for cell in chart.cells]
    widest = sorted((span for span in spans if span[2] - span[1] >= 0.1), key=lambda span: span[1] - span[2])
    widest = widest[:_MOST_BANDS]
    for place, (cell, left, right) in enumerate(sorted(widest, key=lambda span: span[1])):
        title = f"<title>{escape.html(_figures(cell))}</title>" if with_titles else ""
        shade = ' class="o"' if place % 2 == 0 else ""
        yield f'<rect{shade} x="{left:.2f}%" width="{right - left:.2f}%" height="{bottom}">{title}</rect>'
    yield from _labels([((left + right) / 2, f"[{cell.number}]") for cell, left, right in widest], y=12)


def _figures(cell: Cell) -> str:
    figures = [duration(cell.seconds), f"RAM peak {tables.peak(cell.ram_peak)}" if cell.ram_peak else ""]
    if cell.gpu_memory_peak and cell.gpu_percent is not None:
        figures.append(f"GPU {cell.gpu_percent:.0f}% busy with {size(cell.gpu_memory_peak)}")
    note = tables.cell_note(cell)
    return f"[{cell.number}] {cell.source[:48]} · {', '.join(filter(None, figures))}. {note[1] if note else ''}".strip()


def _labels(wanted: Sequence[tuple[float, str]], y: int) -> Iterator[str]:
    """Places the labels of a row.

    Those that have room, the earlier in `wanted` first. Where the picture is wide, more of them do.
    """
    placed: list[tuple[float, str]] = []
    for pixels, classes in ((_NARROW, "m"), (_WIDE, "m w")):
        for share, words in wanted:
            reach = _reach(words, pixels)
            x = min(100 - reach, max(reach, share))
            if all(abs(x - other) >= reach + _reach(said, pixels) and said != words for other, said in placed):
                placed.append((x, words))
                yield f'<text class="{classes}" x="{x:.1f}%" y="{y}">{words}</text>'


def _reach(words: str, pixels: int) -> float:
    """Half of a label's width, as a percentage of the picture's."""
    return (len(words) * _DIGIT + 4) / 2 / pixels * 100


def _marks(chart: Chart, bottom: int) -> Iterator[str]:
    """Marks errors and deaths above the lanes, and saves on the time axis, so that neither hides the other.

    Each has a shape, so that it does not depend on its colour. Of those on one spot, the last stands for all.
    """
    marks = {}
    for save in chart.saves:
        if save["time"] >= chart.start:
            marks[round(chart.share(save["time"]) / 1.5), "◆"] = _GREEN, f"Checkpoint {save['step']:g} was saved"
    for cell in chart.cells:
        if cell.status in ("error", "died") and cell.started.timestamp() + cell.seconds >= chart.start:
            marks[round(_span(chart, cell)[1] / 1.5), "✕"] = _RED, _figures(cell)
    for (spot, shape), (colour, title) in marks.items():
        y = bottom + 4 if shape == "◆" else 27
        place = f'x="{min(98.0, max(2.0, spot * 1.5))}%" y="{y}" style="fill:{colour};pointer-events:auto"'
        yield f'<text class="m" {place}>{shape}<title>{escape.html(title)}</title></text>'


def _lane(chart: Chart, lane: _Lane, y: int) -> str:
    points = [point for point in chart.points if lane.series in point and point["time"] >= chart.start]
    values = [point[lane.series] for point in points]
    low, top = _scale(lane, values)
    plot, floor = y + _LANE_TITLE, y + _LANE_TITLE + _PLOT
    state = f"peak {lane.spell(max(values))}" if values else "no reading"
    if lane.is_memory and lane.limit and top <= lane.limit:
        scale = f"limit {lane.spell(lane.limit)}"
    else:
        scale = lane.spell(top) if values or lane.limit else ""
    ceiling = f'<line x2="100%" y1="{plot}" y2="{plot}" stroke-dasharray="3 3"/>'
    ends = ""
    if lane.limit and top - low < lane.limit:
        ceiling = ceiling if top == lane.limit else ""
        ends = (
            f'<text x="2" y="{plot + 10}">{lane.spell(top)}</text><text x="2" y="{floor - 3}">{lane.spell(low)}</text>'
        )
    line = area = ""
    for stretch in _stretches(points, chart):
        xs = [round(chart.share(point["time"]) * _ACROSS / 100) for point in stretch]
        ys = [_UP - round((point[lane.series] - low) / (top - low) * _UP) for point in stretch]
        steps = " ".join(f"{x} {y}" for x, y in zip(xs, ys, strict=True))
        line, area = f"{line}M{steps}h0", f"{area}M{xs[0]} {_UP} {steps}V{_UP}"
    return (
        f'<text x="2" y="{plot - 4}"><tspan font-weight="600">{lane.title}</tspan> {state}</text>'
        f'<text class="e" x="100%" dx="-2" y="{plot - 4}">{scale}</text>'
        f'{ceiling}<line x2="100%" y1="{floor}" y2="{floor}"/>'
        f'<svg y="{plot}" height="{_PLOT}" viewBox="0 0 {_ACROSS} {_UP}" preserveAspectRatio="none" overflow="visible">'
        f'<path d="{area}" fill="{lane.colour}" fill-opacity=".16"/>'
        f'<path d="{line}" fill="none" stroke="{lane.colour}"/></svg><g opacity=".72">{ends}</g>'
    )


def _scale(lane: _Lane, values: Sequence[float]) -> tuple[float, float]:
    """Chooses the values at a lane's bottom and top.

    They are zero and the limit, unless memory has moved so little that it would not show. Then they are whole GiB.
    """
    whole = max([lane.limit or 0, *values]) or 1
    if not (lane.is_memory and values and lane.limit and max(values) <= lane.limit):
        return 0, whole
    low = max(0, math.floor(min(values) / GIB - 0.25)) * GIB
    top = min(lane.limit, math.ceil(max(values) / GIB + 0.25) * GIB)
    return (low, top) if top - low <= whole / 3 else (0, whole)


def _stretches(points: Sequence[Point], chart: Chart) -> Iterator[list[Point]]:
    """Splits the points wherever readings are missing. A time without readings is a gap, not a line."""
    if not points:
        return
    gaps = [later["time"] - earlier["time"] for earlier, later in pairwise(points)]
    longest = max(3 * statistics.median(gaps or [0]), (chart.end - chart.start) / 60, 2.5)
    stretch = [points[0]]
    for gap, point in zip(gaps, points[1:], strict=True):
        if gap > longest:
            yield stretch
            stretch = []
        stretch.append(point)
    yield stretch


def _axis(chart: Chart, bottom: int) -> Iterator[str]:
    span, offset = chart.end - chart.start, time.localtime(chart.end).tm_gmtoff
    step = next((step for step in _STEPS if span / step <= 8), 86400 * (span // (8 * 86400) + 1))
    spelling = "%H:%M:%S" if step < 60 else "%H:%M" if span < 86400 else "%d %b %H:%M"
    counts = range(int((chart.start + offset) // step) + 1, int((chart.end + offset) // step) + 1)
    labels = []
    for count in sorted(counts, key=lambda count: (count % 2, count % 4)):  # so that a narrow axis is evenly thinned
        moment = count * step - offset
        share, words = chart.share(moment), time.strftime(spelling, time.localtime(moment))
        yield f'<line x1="{share:.1f}%" x2="{share:.1f}%" y1="{bottom}" y2="{bottom + 4}"/>'
        if _reach(words, _NARROW) <= share <= 100 - _reach(words, _NARROW):  # moved inwards, it would leave its tick
            labels.append((share, words))
    yield from _labels(labels, y=bottom + 15)
