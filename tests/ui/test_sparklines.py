"""The small charts show the readings that they are given."""

import re

from nbenv._ui.live_tiles import sparkline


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
    recent = [None, 0, 50, None, 100, None, None, 400, 0]
    assert strokes(sparkline(recent, 100)) == [[(82, 97), (83, 50)], [(85, 3)], [(88, 3), (89, 97)]]
    assert strokes(sparkline([None] * 9, 100)) == []
