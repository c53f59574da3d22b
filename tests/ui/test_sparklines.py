"""The small charts, which are drawn bit by bit, always show the readings that they are given."""

import random
import re

import pytest

from nbenv._machine.hardware.sensor import CHARTED
from nbenv._ui.live_tiles import Sparklines


def strokes(svg):
    """What a browser draws: each unbroken line, as its points."""
    lines, x, y = [], 0, 0
    for command, arguments in re.findall("([Mml])([^Mml]+)", re.search(' d="([^"]*)"', svg)[1]):
        numbers = [int(number) for number in arguments.split()]
        for place, (across, down) in enumerate(zip(numbers[::2], numbers[1::2], strict=True)):
            assert command == "l" or place == 0  # after a move, more numbers would draw a line
            x, y = (across, down) if command == "M" else (x + across, y + down)
            if command == "l":
                lines[-1].append((x, y))
            else:
                lines.append([])
    return [line for line in lines if line]


def test_now_is_at_the_right_edge_and_a_missing_reading_is_a_gap():
    recent = [{"load": value} for value in (None, 0, 50, None, 100, None, None, 400, 0)]
    assert strokes(Sparklines().svg(recent, "load", 100)) == [[(82, 97), (83, 50)], [(85, 3)], [(88, 3), (89, 97)]]
    assert strokes(Sparklines().svg(recent, "absent", 100)) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_chart_that_has_moved_on_equals_one_drawn_afresh(seed):
    dice, charts, samples, top = random.Random(seed), Sparklines(), [], 100
    for _ in range(300):
        for _ in range(dice.choice([1] * 20 + [0, 3, CHARTED + 5]) if samples else 1):
            samples.append({"load": dice.choice([None, 0, dice.uniform(0, 120), dice.uniform(0, 120)])})
        top = dice.choice([top] * 20 + [dice.uniform(50, 200)])
        is_late = len(samples) > 1 and dice.random() < 0.05  # Refresh and the sampler can overtake each other
        recent = (samples[:-1] if is_late else samples)[-CHARTED:]
        assert strokes(charts.svg(recent, "load", top)) == strokes(Sparklines().svg(recent, "load", top))
