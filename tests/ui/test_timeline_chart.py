"""What the timeline draws, from hand-built points."""

import re

import pytest

from nbenv._base.words import GIB, MIB
from nbenv._machine.hardware.sensor import Chip
from nbenv._record.cells_and_runs import cell_of
from nbenv._record.sampling.timeline import point_of, thinned
from nbenv._ui.timeline_chart import Chart, chart_html

PIXELS_A_STEP = 38 / 100


def drawn(ram, cells=(), saves=()):
    points = [{"time": 1000.0 + second, "ram": used} for second, used in enumerate(ram)]
    return chart_html(Chart(1000, 1000 + len(ram), points, cells, saves, 24 * GIB, None), as_image=False)


def heights(svg):
    line = re.findall(r'<path d="M([^"]*)h0" fill="none"', svg)[-1]
    return [PIXELS_A_STEP * (100 - int(y)) for y in line.split()[1::2]]


@pytest.mark.parametrize("base", [0.1, 3.3, 12, 23.4])
def test_a_small_step_in_memory_shows_and_its_scale_is_written_down(base):
    svg = drawn([base * GIB, base * GIB + 500 * MIB])
    before, after = heights(svg)
    assert after - before > 6
    assert "limit 24.0 GiB" in svg
    top, low = (float(number) for number in re.findall(r'y="\d+">([\d.]+) (?:Gi)?B</text>', svg)[-2:])
    assert low + before / 38 * (top - low) == pytest.approx(base, abs=0.03)


def test_a_run_that_fills_the_machine_is_drawn_from_zero_to_the_limit():
    assert heights(drawn([6 * GIB, 24 * GIB])) == pytest.approx([38 / 4, 38])


def test_a_death_does_not_hide_the_save_before_it_and_the_table_has_memory():
    cell = cell_of({"number": 1, "source": "x", "started": 1000, "seconds": 2, "status": "died", "ram_peak": 5 * GIB})
    html = drawn([GIB, GIB], [cell], [{"step": 1, "time": 1001.99}])
    save, death = (int(re.search(rf'y="(\d+)"[^>]*>{shape}', html)[1]) for shape in "◆✕")
    assert abs(save - death) > 14
    assert "5.0 GiB" in html.partition("<table")[2]


def test_thinning_keeps_a_gpus_use_with_its_own_size():
    chips = [Chip("gpu0", "", "A100", 80 * GIB, True), Chip("gpu1", "", "T4", 15 * GIB, True)]
    rows = [(40, 1), (20, 14), (60, 1)]
    points = [
        point_of({"time": 1 + place / 10, "gpu0_memory_used": big * GIB, "gpu1_memory_used": small * GIB}, chips)
        for place, (big, small) in enumerate(rows)
    ]
    assert thinned(points, 1) == [{"time": 1, "gpu_memory": 14 * GIB, "gpu_memory_limit": 15 * GIB}]
