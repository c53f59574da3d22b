"""`env.loop()` in a real kernel, whose cells are run again, alone or all of them."""

import pytest

from tests.rig import needs

FIRST = "import nbenv, os, random\nenv = nbenv.setup('p', show=False)"
MAKING = "random.seed(0); weights, losses, step = {'w': 1.0}, [], 0"
TRAINING = """
for epoch in env.loop(range({epochs}){options}):
    for batch in env.loop(range(2)):
        step += 1; weights['w'] *= 1 + random.random()
        if step == 5 and os.path.exists('fail'): raise ValueError
    losses.append(loss := weights['w'])
"""
RESULT = "(weights, losses, step, epoch, loss)"


def plain(epochs):
    variables = {"env": type("Bare", (), {"loop": lambda items: items})}
    exec(f"import os, random; {MAKING}{TRAINING.format(epochs=epochs, options='')}", variables)
    return repr(eval(RESULT, variables))


@pytest.mark.parametrize("options", ["", ", every=0"], ids=["before the first save", "after a save"])
def test_only_the_loops_cell_is_run_again(either_stack, options):
    kernel, fail = either_stack.kernel(), either_stack.cwd / "fail"
    kernel.run(FIRST)
    kernel.run(MAKING)
    fail.touch()
    assert kernel.attempt(TRAINING.format(epochs=4, options=options), cell_id="loop").error.startswith("ValueError")
    fail.unlink()
    for epochs in (4, 4, 6):
        said = kernel.run(TRAINING.format(epochs=epochs, options=options), cell_id="loop")
        assert kernel.value(f"repr({RESULT})") == plain(epochs)
        assert said.stderr == ""
    assert "Resumed at epoch 5 of 6. Restored" in said.stdout


def test_run_all_with_two_loops_and_under_the_time_magic(either_stack):
    cells = [FIRST, MAKING, "%%time" + TRAINING.format(epochs=2, options=""), f"first = repr({RESULT})"]
    cells += [TRAINING.format(epochs=3, options="")]
    outcomes = []
    for _ in range(2):
        kernel = either_stack.kernel()
        said = "".join(kernel.run(cell).stdout for cell in cells)
        outcomes.append(kernel.value(f"[first, repr({RESULT})]"))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0] == plain(2)
    assert kernel.value("losses") == eval(plain(5))[1]
    assert said.count("Nothing is left to do") == 2


def test_what_a_magic_in_the_body_changes_comes_back(either_stack):
    training = """
def train():
    global step
    step += 1; losses.append(random.random())
for epoch in env.loop(range(3)):
    %time train()
    !true"""
    outcomes = []
    for _ in range(2):
        kernel = either_stack.kernel()
        said = "".join(kernel.run(cell).stdout for cell in (FIRST, MAKING, training))
        outcomes.append(kernel.value("[step, losses]"))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0] == 3
    assert "Nothing is left to do" in said


def test_an_error_shows_its_advice_first_and_none_of_our_frames(either_stack):
    kernel = either_stack.kernel()
    kernel.run(FIRST)
    shown = kernel.attempt("extra = iter('abc')\nfor n in env.loop(range(3)):\n    next(extra)").traceback
    first, *rest = filter(None, shown.splitlines())
    assert "The loop draws from `extra`" in first
    assert rest == ["Line 2: for n in env.loop(range(3)):"]


@pytest.mark.full
def test_models_that_are_made_anew_are_saved_and_none_is_kept_alive(machine):
    needs.module("torch")
    kernel = machine.kernel()
    kernel.run(f"{FIRST}\nimport gc, torch, weakref")
    making = "model = torch.nn.Linear({0}, {0}); optimizer = torch.optim.Adam(model.parameters()); kept = []"
    training = """
for epoch in {}.loop(range(3)):
    model(torch.ones(model.in_features)).sum().backward(); optimizer.step(); kept.append(torch.ones(1))
    if epoch == 1 and os.path.exists('fail'): raise ValueError
"""
    # A state that was given before the model was made anew.
    kernel.run(making.format(2))
    kernel.run("checkpoints = env.checkpoints({'model': model}, folder='named')")
    kernel.run(making.format(2))
    kernel.run(training.format("checkpoints"), cell_id="named")
    saved = "torch.load(checkpoints.latest().path / 'nbenv-state.pt')['model']['bias']"
    assert kernel.value(f"{saved}.equal(model.bias)")

    # Weights that are too large to keep a copy of cannot be taken back.
    (machine.cwd / "fail").touch()
    kernel.run(making.format(1200))
    kernel.attempt(training.format("env"), cell_id="loop")
    (machine.cwd / "fail").unlink()
    assert "has changed `model`, and has not saved" in kernel.attempt(training.format("env"), cell_id="loop").error
    kernel.run(making.format(1200))
    kernel.run(training.format("env"), cell_id="loop")
    assert kernel.value("int(optimizer.state[model.bias]['step'])") == 3
    kernel.run(
        "alive = [weakref.ref(each) for each in (model.weight, optimizer.state[model.weight]['exp_avg'], kept[0])]"
    )
    kernel.run("del model, optimizer, kept; gc.collect()")
    assert kernel.value("[each() is not None for each in alive]") == [False] * 3


def test_on_colab_what_the_loop_writes_in_the_working_folder_comes_back(colab):
    cell = """
best = 0
for epoch in env.loop(range(4), every=0):
    if epoch == 3 and os.path.exists(env.paths.data / 'fail'): raise ValueError
    if epoch < 2: os.makedirs('out', exist_ok=True); open('out/best.pt', 'w').write(str(epoch))
    with open('log.txt', 'a') as log: log.write(str(epoch))
"""
    new_runtime = "import shutil; os.chdir('/content'); shutil.rmtree('out', True); os.system('rm -f log.txt data.bin')"
    files = "[open(name).read() for name in ('out/best.pt', 'log.txt')], os.path.exists('data.bin')"
    kernel = colab.kernel()
    kernel.run(f"{FIRST}\n{new_runtime}; open('data.bin', 'w'); (env.paths.data / 'fail').touch()")
    kernel.attempt(cell)
    for _ in range(2):
        kernel = colab.kernel()
        kernel.run(f"{FIRST}\n{new_runtime}; (env.paths.data / 'fail').unlink(missing_ok=True)")
        kernel.run(cell)
        assert kernel.value(f"[{files}]") == [["1", "0123"], False]
    refused = kernel.attempt("for n in env.loop(range(3), every=0): open('huge.bin', 'w').truncate(1_100_000_000)")
    assert "Write huge.bin and the like in `env.paths.model`" in refused.error


def test_going_back_to_a_step_and_on_from_there_leaves_checkpoints_that_a_new_kernel_can_use(machine):
    making = "rates, waited, seen = {'lr': 1.0}, 0, []"
    training = """
for epoch in checkpoints.loop(range(6), every=0):
    waited = 1 if epoch == 0 else waited
    rates['lr'] /= 2 if epoch == 3 else 1
    seen.append((waited, rates['lr']))
    if epoch == 4 and os.path.exists('fail'): raise ValueError
"""
    cells = [FIRST, making, "checkpoints = env.checkpoints(keep=None)"]
    kernel = machine.kernel()
    for cell in (*cells, training):
        kernel.run(cell, cell_id=cell[:9])
    expected = kernel.value("seen")
    assert kernel.value("[checkpoints.restore(2), rates, seen]") == [2, {"lr": 1}, expected[:2]]
    (fail := machine.cwd / "fail").touch()
    assert "Resumed at epoch 3 of 6" in kernel.attempt(training, cell_id=training[:9]).stdout
    fail.unlink()
    kernel = machine.kernel()
    assert "Resumed at epoch 5 of 6" in [kernel.run(cell) for cell in (*cells, training)][-1].stdout
    assert kernel.value("seen") == expected
