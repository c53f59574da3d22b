"""When `unattended()` keeps the runtime, and which errors are news. test_overnight.py has the nights that it ends."""

import math
import time

import pytest

import nbenv
from nbenv._session import current_session

FIRST_CELL = "import nbenv, os, time\nenv = nbenv.setup('mnist')"


def block(body, wait=0):
    return f"with env.unattended(wait={wait}):\n    {body}"


def test_the_runtime_is_kept_unless_that_loses_nothing(colab):
    kernel = colab.with_variables(TBE_RUNTIME_ADDR="unused").kernel()
    kernel.run(FIRST_CELL)

    def press_stop(code, once):
        request = kernel.start(code, stop_on_error=False)
        kernel.wait_until(once)
        kernel.manager.interrupt_kernel()
        return kernel.finish(request)

    def has_begun():
        return (colab.tmp / "begun").exists() and not (colab.tmp / "begun").unlink()

    stopped = press_stop(block("open(os.environ['TMPDIR'] + '/begun', 'w'); time.sleep(99)"), has_begun)
    assert stopped.error.startswith("KeyboardInterrupt")
    swallowed = press_stop(block("!touch $TMPDIR/begun; sleep 99"), has_begun)
    assert swallowed.error is None
    assert "You pressed Stop" in swallowed.stdout

    # Stop ends the countdown. The error then reaches the cell, and the next panel.
    kernel.run("from nbenv._checkpoints import unattended; import types")
    kernel.run("def sleep(seconds): open(os.environ['TMPDIR'] + '/begun', 'w'); time.sleep(99)")
    kernel.run("unattended.time = types.SimpleNamespace(**{**vars(time), 'sleep': sleep})")
    assert press_stop(block("1 / 0", wait=99), has_begun).error == "ZeroDivisionError: division by zero"
    kernel.run("x = 1")
    assert "ZeroDivisionError: division by zero" in kernel.run(FIRST_CELL).html
    assert "Last run" not in kernel.run(FIRST_CELL).text
    assert "flushed" not in colab.events

    colab.answer("cannot-flush")
    assert "did not finish its uploads" in kernel.attempt(block("pass")).error
    both = kernel.attempt(block("[][0]"))
    assert both.error.startswith("IndexError")
    assert "The runtime was not given back." in both.stdout
    colab.answer("cannot-unassign")
    assert "did not take the runtime" in kernel.attempt(block("pass")).error
    colab.answer("granted")

    kernel.run("registry = nbenv._session.current_registry()")
    kernel.run("def failed(): raise nbenv.NbenvError('Could not save.')\nregistry.wait_for_saves = failed")
    assert "Could not save. The runtime was not given back." in kernel.attempt(block("pass")).error
    kernel.run("del registry.wait_for_saves")
    local = kernel.run(block("env.checkpoints({'a': []}, folder='/content/elsewhere').save(1)"))
    assert "what was saved to /content/elsewhere is not on Google Drive" in local.stdout
    assert "/content/elsewhere is not on Google Drive" in kernel.run(block("pass")).stdout
    kernel.run("import shutil; shutil.rmtree('/content/elsewhere')")

    kernel.run("""
def save(has_room):
    with nbenv.saving(env.paths.model / "last.pt") as file:
        file.write_text("weights")
        if not has_room: raise OSError(28, "No space left on device")
""")
    full = kernel.attempt(block("save(has_room=False)"))
    assert "The runtime stays, since the last save to /content/drive" in full.stdout
    kernel.run("save(has_room=True)")

    for change, reason in (
        ("env = nbenv.setup('local', drive=False, show=False)", "the project is not on Google Drive"),
        (f"{FIRST_CELL}; open('/var/colab/mp', 'w')", "Google Drive cannot be flushed from here"),
        ("os.remove('/var/colab/mp'); del os.environ['TBE_RUNTIME_ADDR']", "Colab does not manage it"),
    ):
        kernel.run(change)
        said = kernel.run(block("print('working')")).stdout
        assert said.startswith(f"nbenv: The runtime will not be given back when this block ends, since {reason}.\nwork")
    assert "unassigned" not in colab.events

    kernel.run("os.environ['TBE_RUNTIME_ADDR'] = 'unused'; unattended.time = time")
    nested = kernel.run(block("with env.unattended(wait=0): pass\n    print('more work')", wait=0.5)).stdout
    assert nested.index("more work") < nested.index("back in 1 s")
    assert colab.events.count("unassigned") == 1


def test_what_a_block_has_left_on_the_runtimes_disk_is_copied_to_drive_or_keeps_the_runtime(colab):
    kernel = colab.with_variables(TBE_RUNTIME_ADDR="unused", MY_TOKEN="swordfish").kernel()
    kernel.run(f"{FIRST_CELL}\nkey = env.secret('MY_TOKEN')")
    for writing in ("[open(f'many{n}', 'w').close() for n in range(1001)]", "open('large', 'w').truncate(1 << 30)"):
        assert "The runtime stays, since the block has written" in kernel.run(block(writing)).stdout
        time.sleep(0.05)  # so that they are older than the next block
    assert "unassigned" not in colab.events

    lines = [
        "!mkdir out && echo trained > out/model.txt && echo junk > .hidden && ln -s /nowhere link",
        "with open('key.txt', 'w') as file: file.write(key)",
        "for folder in (env.paths.logs, env.paths.scratch, env.paths.model): (folder / 'a').write_text('a')",
    ]
    said = kernel.run(block("\n    ".join(lines))).stdout
    [kept] = colab.my_drive.glob("Colab Notebooks/mnist/unattended-*")
    assert {path.name: path.read_text() for path in kept.rglob("*") if path.is_file()} == {"model.txt": "trained\n"}
    assert (kept / "out/model.txt").exists()
    assert kept.name in said
    assert colab.events.count("unassigned") == 1


def test_a_typo_and_an_error_that_was_gone_on_from_are_not_news(machine):
    def next_panel(kernel, *cells):
        for cell in cells:
            kernel.attempt(cell)
        # Not a request to shut down, over which a busy ipykernel 7.4 can deadlock. Without history, this is no cell.
        kernel.client.execute("exit()", store_history=False)
        kernel.manager.provisioner.process.wait(60)
        kernel = machine.kernel()
        return kernel, kernel.run(FIRST_CELL)

    slow = "import nbenv._record.run_writer as run; run._LONG_SECONDS = 0.2; time.sleep(0.3); raise KeyError('<b>')"
    kernel = machine.kernel()
    kernel, panel = next_panel(kernel, FIRST_CELL, slow, "run._LONG_SECONDS = 99", "tpyo")
    assert "Last run" not in panel.text
    assert "[Ready]" in panel.text
    kernel, panel = next_panel(kernel, slow)
    assert "It failed in cell 2 at " in panel.text
    assert "KeyError: &#x27;&lt;b&gt;&#x27;" in panel.html
    assert "KeyError" in kernel.run("env.runs()").text


def test_off_colab_it_is_silent_and_passes_the_error_on(here, capsys):
    env, waits = nbenv.setup("p", show=False), []
    current_session().registry.wait_for_saves = lambda: waits.append(1)
    with env.unattended():
        pass
    with pytest.raises(SystemExit), env.unattended():
        raise SystemExit(0)
    assert waits
    assert not list(env.paths.logs.iterdir())
    with pytest.raises(RuntimeError, match="second"), env.unattended():
        try:
            open("Zq8xT3vLm9Rk2WpY7bNc")  # noqa: SIM115
        except OSError as error:
            raise RuntimeError("second\nof two lines") from error
    [log] = env.paths.logs.iterdir()
    assert "open(***)" in log.read_text()
    assert "directory: ***\n" in log.read_text()
    assert "Zq8x" not in log.read_text()
    assert log.read_text().endswith("RuntimeError: second\nof two lines\n")
    assert capsys.readouterr() == ("", "")
    assert "RuntimeError: second\n" in str(nbenv.setup("p", show=False))


@pytest.mark.parametrize(
    ("wait", "error"),
    [
        (-1, ValueError),
        (math.nan, ValueError),
        (math.inf, ValueError),
        ("1", TypeError),
        (True, TypeError),
        (None, TypeError),
    ],
)
def test_a_bad_wait_is_refused_before_the_work(here, wait, error):
    with pytest.raises(error, match="wait must be"):
        nbenv.setup("p", show=False).unattended(wait)
