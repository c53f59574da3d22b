"""Cells that are edited and run again in a real kernel: all of them, or only the loop's."""

import pytest

from tests.checkpoints.identity.common import edited
from tests.rig import needs

FIRST = "import nbenv, os, random\nenv = nbenv.setup('p', show=False)"
MAKING = """random.seed(0); weights, losses = {'w': 1.0}, []
def step(rate): weights['w'] *= 1 + rate * random.random()"""
TRAINING = """for epoch in env.loop(range(3), every=0):
    if epoch == 2 and os.path.exists('fail'): raise ValueError
    print('tick'); step(0.5); losses.append(weights['w'])"""


def plain(*cells):
    variables = {"env": type("Bare", (), {"loop": lambda items, every: items}), "print": repr}
    exec("\n".join(["import os, random", *cells]).replace("%%time\n", ""), variables)
    return variables["losses"]


def run_all(kernel, *cells, has_ids=True):
    """Returns how many iterations were done, and the losses."""
    said = [kernel.run(cell, cell_id=str(number) if has_ids else None).stdout for number, cell in enumerate(cells)]
    return "".join(said).count("tick"), kernel.value("losses")


@pytest.mark.parametrize("has_ids", [True, False], ids=["cells with ids", "cells without"])
@pytest.mark.parametrize("magic", ["", "%%time\n"], ids=["plain", "timed"])
def test_run_all_in_the_same_kernel(either_stack, has_ids, magic):
    kernel, below = either_stack.kernel(), "random.seed(7); shown = random.random()"
    for pairs, ticks in [
        ((), 3),
        (
            (
                "losses.append",
                "print(epoch)  # a comment\n    losses.append",
                "def step(rate):",
                "\ndef step(rate):  # more\n   ",
            ),
            0,
        ),
        (("0.5", "0.25"), 3),
        (("1 + rate", "2 + rate"), 3),
        (("seed(0)", "seed(1)"), 3),
        (("range(3)", "range(4)"), 1),
    ]:
        cells = edited(f"{magic}{MAKING}|{magic}{TRAINING}", *pairs).split("|")
        assert run_all(kernel, FIRST, *cells, below, has_ids=has_ids) == (ticks, plain(*cells)), pairs


def test_a_seed_counts_as_it_was_set_though_its_variable_is_used_again(machine):
    seeding, making = "seed = 0\nrandom.seed(seed)", edited(MAKING, "random.seed(0); ", "")
    assert run_all(machine.kernel(), FIRST, seeding, making, "for seed in range(3): pass", TRAINING)[0] == 3
    assert run_all(machine.kernel(), FIRST, seeding, making, TRAINING)[0] == 0
    assert run_all(machine.kernel(), FIRST, edited(seeding, "0", "1"), FIRST, making, TRAINING)[0] == 3


def test_an_edit_that_mends_an_error_begins_where_the_loop_began(machine):
    kernel = machine.kernel()
    (machine.cwd / "fail").touch()
    run_all(kernel, FIRST, MAKING)
    assert kernel.attempt(TRAINING, cell_id="loop").error.startswith("ValueError")
    mended = edited(TRAINING, "epoch == 2", "epoch == 9")
    assert "A new run, since the loop's code has changed" in kernel.run(mended, cell_id="loop").stdout
    assert kernel.value("losses") == plain(MAKING, mended)


def test_an_edited_cell_goes_on_from_what_is_trained_and_never_stands_in_for_a_clean_run(machine):
    kernel, slower = machine.kernel(), edited(TRAINING, "0.5", "0.25")
    run_all(kernel, FIRST, MAKING, TRAINING, "random.seed(9)")
    assert "tick" not in kernel.run(TRAINING, cell_id="2").stdout
    for ticks in (3, 0):
        said = kernel.run(slower, cell_id="2").stdout
        assert (said.count("tick"), kernel.value("losses")) == (ticks, plain(MAKING, TRAINING, slower))
        assert not ticks or "goes on from the present losses and weights" in said
    assert "tick" not in kernel.run(TRAINING, cell_id="2").stdout
    assert kernel.value("losses") == plain(MAKING, TRAINING)
    assert run_all(kernel, FIRST, MAKING, slower) == (3, plain(MAKING, slower))


def test_the_question_about_a_long_run_leaves_the_variables_as_they_were(machine):
    kernel, fail = machine.kernel(), machine.cwd / "fail"
    run_all(kernel, FIRST + "\nimport nbenv._checkpoints.loop.chooser as chooser; chooser.LONG = -1", MAKING)
    fail.touch()
    kernel.attempt(TRAINING, cell_id="loop")
    fail.unlink()
    slower = edited(TRAINING, "0.5", "0.25")
    asked = kernel.attempt(slower, cell_id="loop")
    assert "This loop differs from its last run" in asked.traceback.strip().splitlines()[0]
    assert kernel.value("losses") == plain(MAKING, TRAINING)[:2]
    assert kernel.run(edited(slower, "every=0", "if_edited='continue'"), cell_id="loop").stdout.count("tick") == 1
    in_two_parts = edited(TRAINING, "range(3)", "range(2)"), edited(slower, "range(3)", "range(1)")
    assert kernel.value("losses") == plain(MAKING, *in_two_parts)
    assert "A new run" in kernel.run(edited(TRAINING, "0.5", "0.1"), cell_id="loop").stdout  # it has just been finished


@pytest.mark.full
@pytest.mark.parametrize("width", [16, 1200], ids=["small", "too large to be undone"])
def test_an_unseeded_model_in_a_cell_of_its_own(machine, width):
    needs.module("torch")
    first = FIRST + "\nimport copy, torch"
    making = f"""model = torch.nn.Linear({width}, {width}); losses = []
optimizer = torch.optim.Adam(model.parameters())"""
    training = f"""for epoch in env.checkpoints(config={{'scale': (scale := 1)}}).loop(range(2)):
    print('tick'); optimizer.zero_grad(); (model(torch.ones({width})).sum() * scale).backward(); optimizer.step()
    losses.append(epoch)
    if epoch == 0: best = copy.deepcopy(model.state_dict())
model.load_state_dict(best); model.eval()"""
    kernel, other = machine.kernel(), edited(training, ":= 1", ":= 2")
    assert run_all(kernel, first, making, training, "torch.manual_seed(1); torch.seed()") == (2, [0, 1])
    assert run_all(kernel, "", "", edited(training, "range(2)", "range(3)")) == (1, [0, 1, 2])
    assert run_all(kernel, "", "", other) == (2, [0, 1, 2, 0, 1])
    assert run_all(kernel, first, making, other) == (2, [0, 1])
    assert run_all(machine.kernel(), first, making, other) == (0, [0, 1])
    table = kernel.value("repr(env.experiments())")
    assert table.count("It began from model as another run had trained it") == 1


@pytest.mark.full
def test_a_large_model_that_is_made_anew_is_not_taken_for_the_one_that_a_graph_keeps_alive(machine):
    needs.module("torch")
    making = "import torch; model = torch.nn.Linear(1200, 1200); losses = []"
    training = """for epoch in env.loop(range(2)):
    print('tick'); (loss := model(torch.ones(1200)).sum()).backward(); torch.optim.SGD(model.parameters(), 1).step()"""
    kernel = machine.kernel()
    zeroed = making + "; torch.nn.init.zeros_(model.weight)"
    assert [run_all(kernel, FIRST, each, training)[0] for each in (making, zeroed, making)] == [2, 2, 0]


@pytest.mark.full
def test_arrays_that_jax_has_been_given_for_good_are_not_bound_again(machine):
    needs.module("jax")
    making = (
        "import jax; step = jax.jit(lambda p: {'w': p['w'] + 1}, donate_argnums=0); params = {'w': jax.numpy.ones(3)}"
    )
    training = "for epoch in env.loop(range(3), every=0):\n    params = step(params); 1 / (1 - epoch)"
    kernel = machine.kernel()
    kernel.run(f"{FIRST}\n{making}")
    kernel.attempt(training, cell_id="loop")
    assert "from the present params" in kernel.run(edited(training, "1 - epoch", "9 - epoch"), cell_id="loop").stdout
    assert kernel.value("params['w'].tolist()") == [6] * 3
    assert "A new run" in kernel.run(making + "\n" + edited(training, "1 - epoch", "9 - epoch"), cell_id="loop").stdout
    assert kernel.value("params['w'].tolist()") == [4] * 3


@pytest.mark.full
def test_a_keras_cell_that_is_run_again_and_again_trains_once(machine):
    needs.module("keras")
    making = """os.environ['KERAS_BACKEND'] = 'jax'; import keras, numpy; x, losses = numpy.ones((2, 8)), []
model = keras.Sequential([keras.Input([8]), keras.layers.Dense(8)]); model.compile('sgd', 'mse')"""
    training = "for epoch in env.loop(range(2)): print('tick'); model.train_on_batch(x, x); losses.append(epoch)"
    kernel = machine.kernel()
    run_all(kernel, FIRST, making)
    assert [run_all(kernel, "", "", training) for _ in range(4)] == [(2, [0, 1]), *[(0, [0, 1])] * 3]


@pytest.mark.full
def test_a_split_that_a_cell_above_has_drawn_comes_back_in_a_new_kernel(machine):
    needs.module("torch")
    splitting = (
        "from torch.utils.data import random_split\ntrain, test = random_split(range(50), [40, 10]); losses = []"
    )
    training = "for epoch in env.loop(range(2)): print('tick'); losses += list(train)"
    outcomes = [run_all(machine.kernel(), FIRST, splitting, training, "losses += list(test)") for _ in range(2)]
    assert outcomes == [(2, outcomes[0][1]), (0, outcomes[0][1])]


@pytest.mark.full
def test_a_run_goes_on_under_another_python(machine):
    script = """
        import dataclasses, random
        @dataclasses.dataclass
        class Counter:
            count: int = 0
            def add(self, *parts, by=1):
                try:
                    while parts and not (last := parts[-1]) is None: self.count, parts = self.count + by, parts[:-1]
                finally:
                    return {f"{self.count:>{by}}|{each!r}" for each in sorted({1, 2})}
        random.seed(0)
        counter, seen, halve = Counter(), [], lambda x: x / 2
        for n in nbenv.setup("p", show=False).loop(range(EPOCHS)):
            seen += [halve(each) for each in range(n) if each in {0, 1}] + sorted(counter.add(random.random()))
            print("tick", file=sys.stderr)
        tell(seen)"""
    runs = []
    for epochs, python in enumerate([machine.python, *map(needs.interpreter, ("colab", "oldest"))], 2):
        machine.python = python
        seen = machine.run(script.replace("EPOCHS", str(epochs)))
        runs.append(machine.last.stderr.count("tick"))
    assert (runs, len(seen)) == ([2, 1, 1], 13)
