"""Live readings as tiles and charts. This appears only inside widgets, so it can have a style sheet."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from nbenv._base import escape
from nbenv._base.output import DIM, FONT, TONES, WIDTH, message_html
from nbenv._base.words import clock, energy, first_few, listing, size
from nbenv._machine.frameworks import framework_label
from nbenv._machine.hardware.sensor import CHARTED, Chip, Holder, Reading, Snapshot
from nbenv._ui import html_page
from nbenv._ui.sections import join

_ROOMY_UP_TO = 2  # chips; more get a line each
_MISSING = "–"
_BLUE, _GREEN, _AMBER = (TONES[tone][0] for tone in ("info", "ok", "warning"))
STYLE = f"""<style>
.nbd{{{FONT};font-variant-numeric:tabular-nums;display:flex;flex-direction:column;gap:6px;text-align:left;
container-type:inline-size}}
.nbd-tiles{{display:grid;grid-template-columns:repeat(auto-fit,minmax(124px,1fr));gap:6px;flex:1 1 auto}}
.nbd-tile{{display:flex;flex-direction:column;min-width:0;border:{html_page.RULE};border-radius:6px;overflow:hidden}}
.nbd-tile>div{{padding:0 8px;display:flex;flex-wrap:wrap;column-gap:8px;align-items:baseline}}
.nbd-tile>div:first-child{{padding-top:4px}}
.nbd b{{font-weight:600}}
.nbd-tile b{{font-size:17px;line-height:24px;white-space:nowrap}}
.nbd small{{font-size:11px;line-height:16px;opacity:.72}}
.nbd svg{{display:block;width:100%;height:28px;flex:1 0 28px;margin-top:3px;color:rgb({_BLUE});overflow:hidden}}
.nbd-tile svg{{max-height:28px;margin-top:auto}}
.nbd path{{fill:none;stroke:currentColor;stroke-width:1.5;stroke-linecap:round;stroke-linejoin:round;
vector-effect:non-scaling-stroke}}
.nbd .nbd-chip svg,.nbd-table svg{{color:rgb({_GREEN})}}
.nbd-name{{display:flex;flex-wrap:wrap;column-gap:10px;align-items:baseline;margin-bottom:-3px}}
.nbd-table{{display:grid;grid-template-columns:auto 1fr 1fr auto auto;column-gap:12px;flex:3 1 auto;
grid-template-rows:auto;grid-auto-rows:minmax(30px,auto);border:{html_page.RULE};border-radius:6px;padding:4px 8px 2px}}
.nbd-table>div{{display:flex;align-items:center;gap:6px;min-width:0;border-top:1px solid rgba(128,128,128,.14);
white-space:nowrap}}
.nbd-table>div>span{{display:flex;flex-direction:column;flex:0 0 66px;line-height:16px;padding:1px 0}}
.nbd-table>div small{{font-size:10px;line-height:12px}}
.nbd-table svg{{height:auto;align-self:stretch;contain:size;flex:1 1 0;min-width:0;margin:4px 0 3px}}
@container (max-width:520px){{.nbd .nbd-table{{grid-template-columns:repeat(5,auto);column-gap:10px;font-size:12px;
grid-auto-rows:minmax(22px,auto);padding:2px 6px}}.nbd-table svg,.nbd-table [data-column] small{{display:none}}
.nbd .nbd-table>div>span{{flex:none}}}}
@container (max-width:310px){{.nbd .nbd-table{{grid-template-columns:repeat(4,auto);column-gap:6px;grid-auto-rows:auto}}
.nbd-table>small:first-child{{display:none}}.nbd-table>div[title]{{grid-column:1/-1}}
.nbd-table>div[data-column]{{border:0}}.nbd-table [data-column] b{{font-weight:400}}}}
.nbd-state{{display:grid;font-size:12px}}
.nbd-state>*{{grid-area:1/1}}
.nbd-state>b{{visibility:hidden;color:rgb({_AMBER})}}
.nbd-live>:not(.nbd-state){{animation:nbd-fade .5s var(--patience) forwards}}
.nbd-live>.nbd-state>span{{animation:nbd-hide 0s var(--patience) forwards}}
.nbd-live>.nbd-state>b{{animation:nbd-show 0s var(--patience) forwards}}
@keyframes nbd-fade{{to{{opacity:.35;filter:grayscale(1)}}}}
@keyframes nbd-hide{{to{{visibility:hidden}}}}
@keyframes nbd-show{{to{{visibility:visible}}}}
.nbd-hint{{background:rgba({_AMBER},.1);border-left:3px solid rgb({_AMBER});border-radius:4px;padding:4px 8px}}
.nbenv-dashboard{{max-width:{WIDTH}}}
.jp-LinkedOutputView .jp-OutputArea-child:has(.nbenv-dashboard){{display:flex;height:100%}}
.jp-LinkedOutputView .jp-OutputArea-child:has(.nbenv-dashboard)>.jp-OutputPrompt{{display:none}}
.jp-LinkedOutputView :is(.jp-OutputArea,.jp-OutputArea-output):has(.nbenv-dashboard){{height:100%;display:block}}
.jp-LinkedOutputView .nbenv-dashboard.widget-box{{max-width:none;height:100%;padding:8px;margin:0;overflow:auto}}
.jp-LinkedOutputView .nbenv-dashboard .nbenv{{max-width:none!important}}
</style>"""

_HEIGHT, _MARGIN = 100, 3  # in whole steps
_DOT = "l0 0"  # so that a reading between two gaps shows


class Gauge(NamedTuple):
    label: str
    column: str
    spell: Callable[[float], str]
    top: float | None  # of the chart; None scales it to the peak
    beside: str = ""
    below: str = ""


def snapshot_html(snapshot: Snapshot, state: str, interval: float, charts: Sparklines) -> str:
    """Draws one round of live readings.

    A live one fades, and says so, unless the next drawing replaces it in time and so starts that wait anew.
    """
    chips = snapshot.limits.chips
    blocks = []
    if len(chips) > _ROOMY_UP_TO:
        blocks.append(_table(snapshot, charts))
    else:
        for chip in chips:
            blocks += [_heading(snapshot, chip), _tiles(snapshot, _chip_gauges(chip), charts, "nbd-chip")]
    blocks.append(_tiles(snapshot, list(_machine_gauges(snapshot)), charts))
    # Last, so that the tiles stay where they are when one comes or goes.
    blocks += [f'<div class="nbd-hint"><b>! Hint</b> {message_html(hint)}</div>' for hint in snapshot.hints]
    read_at = clock(snapshot.time)
    stale = f"<b>! Not updating since {read_at}</b>" if state == "Live" else ""
    status = f'<div class="nbd-state"><span style="{DIM}">{state} · last reading {read_at}</span>{stale}</div>'
    attributes = (
        f'class="nbd nbd-{state.lower()} tex2jax_ignore mathjax_ignore" style="--patience:{2 * interval + 2:g}s"'
    )
    return f"<div {attributes}>{status}{''.join(blocks)}</div>"


def _machine_gauges(snapshot: Snapshot) -> Iterator[Gauge]:
    limits, now = snapshot.limits, snapshot.recent[-1]
    cores = f"of {limits.cores:g} {'core' if limits.cores == 1 else 'cores'}" if limits.cores else ""
    yield Gauge(
        "CPU", "cpu_percent", _percent, 100, cores, f"this kernel {_spelt(now.get('cpu_own_percent'), _percent)}"
    )
    yield Gauge(
        "RAM", "ram_used", size, limits.ram, _out_of(limits.ram), f"this kernel {_spelt(now.get('ram_own'), size)}"
    )
    yield Gauge("Disk free", "disk_free", size, limits.disk, _out_of(limits.disk), _tail(limits.disk_path))
    if "disk_read" in snapshot.peaks:
        waiting = now.get("io_wait_percent")
        waits = "" if waiting is None else f"{_percent(waiting)} waiting"
        yield Gauge("Reads", "disk_read", lambda count: f"{size(count)}/s", None, below=waits)
    if limits.shm:
        yield Gauge("/dev/shm", "shm_used", size, limits.shm, _out_of(limits.shm))
    for column in snapshot.peaks:
        if column.endswith("_allocated"):
            yield Gauge(framework_label(column.removesuffix("_allocated")), column, size, None, "allocated")
    if (joules := now.get("energy")) is not None:
        yield Gauge("All power", "power", _watts, None, f"{energy(joules)} so far", _parts(snapshot.counted))


def _chip_gauges(chip: Chip) -> list[Gauge]:
    is_tpu = chip.key.startswith("tpu")
    return [
        Gauge("Duty cycle" if is_tpu else "Busy", f"{chip.key}_percent", _percent, 100),
        Gauge("Memory", f"{chip.key}_memory_used", size, chip.memory_total, _out_of(chip.memory_total)),
        Gauge("Temp.", f"{chip.key}_temperature", lambda degrees: f"{degrees:.0f} °C", 100),
        Gauge("Power", f"{chip.key}_power", _watts, None),
    ]


def _tiles(snapshot: Snapshot, gauges: Sequence[Gauge], charts: Sparklines, css_class: str = "") -> str:
    tiles = (
        f'<div class="nbd-tile" data-column="{gauge.column}">'
        f"<div>{escape.html(gauge.label)}</div>"
        f"<div><b>{_now(snapshot, gauge)}</b><small>{escape.html(gauge.beside)}</small></div>"
        f"<div><small>{_extreme(snapshot, gauge)}</small><small>{escape.html(gauge.below)}</small></div>"
        f"{_chart(snapshot, gauge, charts)}</div>"
        for gauge in gauges
    )
    return f'<div class="nbd-tiles {css_class}">{"".join(tiles)}</div>'


def _heading(snapshot: Snapshot, chip: Chip) -> str:
    notes = join(not chip.visible and "hidden from this kernel", _holders(snapshot.holders.get(chip.key, ())))
    return (
        f'<div class="nbd-name"><b>{chip.label}</b><span>{escape.html(chip.name)}</span><small>'
        f"{escape.html(notes)}</small></div>"
    )


def _table(snapshot: Snapshot, charts: Sparklines) -> str:
    chips = snapshot.limits.chips
    cells = ["<small></small>", *(f"<small>{gauge.label}</small>" for gauge in _chip_gauges(chips[0]))]
    for chip in chips:
        cells.append(
            f'<div title="{escape.html(chip.name)}"><span style="flex:none"><b>{chip.label}</b><small>'
            f"{'' if chip.visible else 'hidden'}</small></span></div>"
        )
        cells += [
            f'<div data-column="{gauge.column}"><span><b>{_now(snapshot, gauge)}</b>'
            f"<small>{_extreme(snapshot, gauge)}</small></span>"
            f"{_chart(snapshot, gauge, charts) if index < 2 else ''}</div>"
            for index, gauge in enumerate(_chip_gauges(chip))  # temperature and power change slowly, and get no chart
        ]
    models = [(chip.name, chip.memory_total) for chip in chips]
    names = (
        join(f"{models.count(model)} × {model[0]}", model[1] and size(model[1])) for model in dict.fromkeys(models)
    )
    held = [f"{chip.label}: {_holders(holders)}" for chip in chips if (holders := snapshot.holders.get(chip.key))]
    footer = f"<small>{escape.html(join(*held))}</small>" if held else ""
    return (
        f'<div class="nbd-name">{escape.html(", ".join(names))}</div><div class="nbd-table">'
        f"{''.join(cells)}</div>{footer}"
    )


def _chart(snapshot: Snapshot, gauge: Gauge, charts: Sparklines) -> str:
    return charts.svg(snapshot.recent, gauge.column, gauge.top or 1.15 * snapshot.peaks.get(gauge.column, 0) or 1)


def _now(snapshot: Snapshot, gauge: Gauge) -> str:
    return _spelt(snapshot.recent[-1].get(gauge.column), gauge.spell)


def _extreme(snapshot: Snapshot, gauge: Gauge) -> str:
    word, extremes = ("low", snapshot.lows) if gauge.column == "disk_free" else ("peak", snapshot.peaks)
    return f"{word} {gauge.spell(extremes[gauge.column])}" if gauge.column in extremes else "no reading"


def _holders(holders: Sequence[Holder]) -> str:
    told = [f"{h.name} ({h.pid})" + (f" {size(h.memory)}" if h.memory is not None else "") for h in holders]
    return ", ".join(first_few(told, 4))


def _parts(counted: Sequence[str]) -> str:
    """Names the parts whose energy is counted, as in `8 GPUs, CPU and DRAM`."""
    kinds = [part.partition(" ")[0] for part in counted]
    names = [f"{kinds.count(k)} {k}s" if k != "DRAM" and kinds.count(k) > 1 else k for k in dict.fromkeys(kinds)]
    return f"counts {listing(names)}" if names else "nothing reports it"


def _spelt(value: Reading, spell: Callable[[float], str]) -> str:
    return _MISSING if value is None else spell(value)


def _tail(path: str) -> str:
    return path if len(path) <= 18 else "…" + path[-17:]


def _out_of(limit: int | None) -> str:
    return f"of {size(limit)}" if limit else ""


def _percent(value: float) -> str:
    return f"{value:.0f}%"


def _watts(value: float) -> str:
    return f"{value:.1f} W" if value < 10 else f"{value:,.0f} W"


class Sparklines:
    """One viewer's charts. Only new readings are drawn, since drawing all of them costs more than taking them."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._newest: dict[str, Mapping[str, Reading]] = {}  # the last sample in each line

    def svg(self, recent: Sequence[Mapping[str, Reading]], column: str, top: float) -> str:
        line, newest = self._lines.get(column), self._newest.get(column)
        new = list(takewhile(lambda sample: sample is not newest, reversed(recent)))[::-1]
        if line is None or line.top != top or len(new) == len(recent):
            line, new = _Line(top), list(recent)
        for sample in new:
            line.add(sample.get(column))
        self._lines[column], self._newest[column] = line, recent[-1]
        return f'<svg viewBox="0 0 {CHARTED - 1} {_HEIGHT}" preserveAspectRatio="none"><path d="{line.path()}"/></svg>'


class _Line:
    """The path of one small chart.

    Each step is relative to the one before, so that it still holds when the chart has moved on.
    """

    def __init__(self, top: float) -> None:
        self.top = top
        self._steps: deque[str] = deque(maxlen=CHARTED)
        self._heights: deque[tuple[int, bool]] = deque(maxlen=CHARTED)  # a height, and whether it was read

    def add(self, value: Reading) -> None:
        last, was_read = self._heights[-1] if self._heights else (0, False)
        if value is None:
            y, step = last, "m1 0"
        else:
            y = max(_MARGIN, _HEIGHT - _MARGIN - int(value / self.top * (_HEIGHT - 2 * _MARGIN)))
            step = f" 1 {y - last}" if was_read else f"m1 {y - last}{_DOT}"
        self._steps.append(step)
        self._heights.append((y, value is not None))

    def path(self) -> str:
        y, was_read = self._heights[0]
        start = f"M{CHARTED - len(self._steps)} {y}{_DOT if was_read else ''}"
        return start + "".join(islice(self._steps, 1, None))
