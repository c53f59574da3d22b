"""Writes small programs with nested loops, kills them anywhere, and compares them with themselves without nbenv."""

from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.checkpoints.conftest import serving

pytestmark = [pytest.mark.spawns, pytest.mark.stack]
programs = serving()

START = """
import collections, random
random.seed(0)
class Box:
    def __init__(self): self.count, self.last = 0, None
def counter():
    count = 0
    def more():
        nonlocal count
        count += 1
        return count
    return more
total, log, table, box, dice, more = 0.0, [], {}, Box(), random.Random(1), counter()
order, recent = [0, 1, 2], collections.deque(maxlen=2)
alias = log
"""
STATEMENTS = (
    *(
        "total += random.random()",
        "total = 0.0",
        "own = 2 * own + dice.random()",
        "own = 0",
        "log.append((total, own))",
    ),
    *("alias.append(more())", "table[len(log) % 3] = own", "table.pop(0, None)", "box.count += 1; box.last = [total]"),
    *("box = Box()", "log = log[-3:]", "random.shuffle(order)", "recent.append(box)", "env.checkpoints().score(total)"),
)
ITERABLES = (
    *("env.loop(range({n}))", "env.loop(list(order))", "env.loop(dice.sample(range(9), {n}))"),
    *("enumerate(env.loop('abc'[:{n}]))", "env.loop(zip(range({n}), list(order)))", "range({n})"),
    "env.loop(random.random() for _ in range({n}))",
)
JUMPS = ("", "", "if random.random() < 0.4: break", "if dice.random() < 0.4: continue")
BLOCKS = st.recursive(
    st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=3),
    lambda inner: st.lists(
        st.sampled_from(STATEMENTS)
        | st.tuples(st.sampled_from(ITERABLES), st.integers(1, 3), st.sampled_from(JUMPS), st.booleans(), inner),
        min_size=1,
        max_size=4,
    ),
    max_leaves=5,
)


def write(block, functions, numbers):
    """Returns the lines of a block. A loop may go into a function of its own, whose lines are added to `functions`."""
    lines = []
    for step in block:
        if isinstance(step, str):
            lines.append(step)
            continue
        iterable, length, jump, is_in_function, body = step
        name, inside = f"f{next(numbers)}", write(body, functions, numbers)
        inside.insert(len(inside) * (length > 1), jump or "pass")
        head = f"for {name}_item in {iterable.format(n=length)}:"
        loop = [head, *(f"    {line}" for line in ("print('tick')", f"log.append({name}_item)", *inside))]
        if is_in_function:
            functions += [
                f"def {name}(own):",
                *(f"    {line}" for line in ("global total, log, box", *loop, "return own")),
            ]
        lines += [f"own += {name}(own)"] if is_in_function else loop
    return lines


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    block=BLOCKS,
    jump=st.sampled_from(JUMPS),
    is_in_function=st.booleans(),
    kills=st.lists(st.integers(1, 12), min_size=1, max_size=3),
)
def test_a_program_that_is_killed_ends_as_it_does_without_nbenv(programs, block, jump, is_in_function, kills):
    functions = []
    main = write([(ITERABLES[0], 3, jump, is_in_function, block)], functions, count())
    end = "result = total, own, log, alias, alias is log, table, vars(box), [*map(vars, recent)], order, more()"
    code = "\n".join([START, "own = 1", *functions, *main, f"{end}, random.random(), dice.random()"])
    resumed = programs.require_exact(code, kills, most_redone=None)
    assert resumed.ticks <= programs.run(code, is_plain=True).ticks
