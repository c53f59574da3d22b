"""What each cell cost, in real kernels."""

import json

import pytest

from nbenv._record.cell_watcher import first_line
from tests.rig import needs

pytestmark = pytest.mark.stack

MIB = 1 << 20
FIRST_CELL = "import nbenv, time\nenv = nbenv.setup('mnist', show=False)"


def started(machine):
    kernel = machine.kernel()
    cell = kernel.run(FIRST_CELL)
    assert (cell.stdout, cell.stderr, cell.displays) == ("", "", [])
    return kernel


def last_cell(kernel):
    return kernel.value("vars(env.cells()[-1])")


@pytest.mark.parametrize(
    ("code", "source"),
    [
        ("import time\n\nimport torch  # slow\n\ntrain()", "train()"),
        ("from a import (\n    b,\n    c,\n)  # noqa\ntrain()", "train()"),
        ("from a import b, \\\n    c\ntrain()", "train()"),
        ("import os\r\nimportant = 1\r\n", "important = 1"),
        ("# tools\nimport torch\nimport numpy", "import torch"),
        ("import os\nos.environ['HF_TOKEN'] = 'hunter22'", "os.environ['HF_TOKEN'] = ***"),
    ],
)
def test_a_cell_is_known_by_what_follows_its_imports(code, source):
    assert first_line(code) == source


def test_numbers_sources_and_endings(either_stack):
    needs.posix()
    kernel = started(either_stack)
    kernel.run("# a comment\n\nx = 1\ny = 2")
    kernel.run("   ")
    kernel.attempt("%%time\n1 / 0")
    kernel.run("%%capture\nx = 1")
    kernel.run("front_end_request = 1", store_history=False)
    kernel.attempt("def broken(")
    kernel.attempt("import os, signal; os.kill(os.getpid(), signal.SIGINT); time.sleep(9)")
    kernel.run("import asyncio; await asyncio.sleep(0.3)")
    kernel.run(FIRST_CELL)
    cells = kernel.value("[[cell.number, cell.source[:14], cell.status] for cell in env.cells()]")
    assert cells == [
        [1, "env = nbenv.se", "ok"],
        [2, "x = 1", "ok"],
        [3, "1 / 0", "error"],
        [4, "x = 1", "ok"],
        [5, "def broken(", "error"],
        [6, "import os, sig", "interrupted"],
        [7, "import asyncio", "ok"],
        [8, "env = nbenv.se", "ok"],
    ]
    assert kernel.value(
        "[In[cell.number].startswith('import asyncio') for cell in env.cells() if cell.number == 7]"
    ) == [True]
    assert kernel.value("[len(env.runs()), env.runs()[-1].ending, env.cells()[6].seconds >= 0.3]") == [
        1,
        "running",
        True,
    ]


def test_a_peak_inside_one_call_is_exact_and_resets_nothing(either_stack):
    needs.linux()
    kernel = started(either_stack)
    kernel.run("import resource\ndef highest(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10")
    before = last_cell(kernel)["ram_peak"]
    kernel.run("len(b'x' * (300 << 20))")
    spike = last_cell(kernel)
    assert spike["ram_peak"] - before == pytest.approx(300 * MIB, abs=10 * MIB)
    assert abs(spike["ram_change"]) < 10 * MIB
    kernel.run("kept = b'x' * (100 << 20)")
    kept = last_cell(kernel)
    assert kept["ram_change"] == pytest.approx(100 * MIB, abs=10 * MIB)
    assert kept["ram_peak"] < before + 130 * MIB
    assert kernel.value("highest()") >= spike["ram_peak"] - 2 * MIB
    rows = kernel.run("env.cells()").text.splitlines()
    assert ["≥" in row for row in rows if " len(b'x'" in row or " kept = " in row] == [False, True]
    assert (kept["gpu_memory_peak"], kept["gpu_percent"], kept["verdict"]) == (None, None, None)


def test_children_count_for_their_own_cell_only(machine):
    needs.linux()
    kernel = started(machine)
    work = "import time; held = b'x' * (400 << 20)\nwhile time.process_time() < 0.6: pass\n"
    (machine.cwd / "ends.py").write_text(work)
    (machine.cwd / "stays.py").write_text(work + "print(flush=True); time.sleep(99)")
    kernel.run("!python ends.py")
    cell = last_cell(kernel)
    assert cell["ram_peak"] > 400 * MIB > 20 * abs(cell["ram_change"])
    assert cell["cpu_seconds"] >= 0.55
    kernel.run(
        "import subprocess; child = subprocess.Popen(['python', 'stays.py'], stdout=-1); child.stdout.readline()"
    )
    cell = last_cell(kernel)
    assert cell["ram_change"] > 390 * MIB
    assert cell["cpu_seconds"] >= 0.55
    kernel.run("child.kill(); child.wait()")
    cell = last_cell(kernel)
    assert cell["ram_change"] < -390 * MIB
    assert cell["cpu_seconds"] < 0.5
    kernel.run("time.sleep(0.6)")
    assert last_cell(kernel)["ram_peak"] < 300 * MIB


def test_a_child_adds_its_ram_whatever_the_kernel_shares_with_strangers(machine):
    """As two notebooks share torch's libraries. Here the stranger is an orphan, which ends when the kernel does."""
    needs.linux()
    kernel = started(machine)
    (machine.cwd / "stays.py").write_text("held = b'x' * (200 << 20); print(flush=True); input()")
    kernel.run("""
import os, subprocess
shared, (reader, writer) = b"x" * (300 << 20), os.pipe()
if not (parent := os.fork()):
    if not os.fork():
        os.close(writer); os.read(reader, 1)
    os._exit(0)
os.waitpid(parent, 0)
""")
    kernel.run("child = subprocess.Popen(['python', 'stays.py'], stdin=-1, stdout=-1); child.stdout.readline()")
    assert last_cell(kernel)["ram_change"] == pytest.approx(200 * MIB, abs=30 * MIB)


def test_the_gpu_is_sampled_during_a_cell_and_never_while_idle(machine):
    kernel = started(
        machine.with_gpus("gpus=2;util.0=3;util.1=80;mem_used_mib=4096;err.nvmlDeviceGetTotalEnergyConsumption=3")
    )
    kernel.run(
        "import nbenv._record.cell_watcher as r; r.INTERVAL = 0.1; import nbenv._record.cell_samples as s; s.LONG_SECONDS = 1"
    )
    kernel.run("while len(env.runs()[-1].readings) < 10: time.sleep(0.2)")
    cell = last_cell(kernel)
    assert (cell["gpu_percent"], cell["gpu_memory_peak"], cell["verdict"]) == (80, 4096 * MIB, None)
    assert cell["energy"] == pytest.approx(2 * 27 * cell["seconds"], rel=0.02)
    machine.with_gpus("gpus=2;util=90;reasons=32")
    kernel.run("time.sleep(1.5)")
    assert "throttled by heat" in last_cell(kernel)["verdict"]
    [journal] = machine.cwd.glob("mnist/.nbenv/runs/*")
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    cells = [entry for kind, entry in lines if kind == "cell"]
    for moment in (entry["time"] for kind, entry in lines if kind == "reading"):
        assert any(0 <= moment - cell["started"] <= cell["seconds"] + 1 for cell in cells)


def test_the_tables_and_the_magics(either_stack):
    kernel = started(either_stack)
    kernel.run("time.sleep(0.3)  # <img src=x onerror=go()>")
    kernel.run("%load_ext nbenv")
    for code in ("env.cells()", "%nbenv cells", "env.cells()[:2]", "env.runs()[-1]"):
        cell = kernel.run(code)
        assert "&lt;img src=x" in cell.html, code
        assert "<img src=x" not in cell.html, code
        assert "RAM peak" in cell.text, code
    assert "running" in kernel.run("%nbenv runs").html
    assert "Nothing has changed" in kernel.run("%nbenv changes").html
    assert json.loads(kernel.run("%nbenv runs --json").stdout)[0]["cells"][0]["number"] == 1
    assert "Freed" in kernel.run("%nbenv free").stdout


@pytest.mark.full
def test_pandas_takes_each_table(machine):
    kernel = started(machine)
    kernel.run("import pandas; cells, runs, changes = map(pandas.DataFrame, (env.cells(), env.runs(), env.changes()))")
    assert kernel.value("[list(cells.number), cells.started.dtype.kind, list(runs.ending), len(changes)]") == [
        [1],
        "M",
        ["running"],
        0,
    ]
    assert "running" in kernel.run("runs").text


@pytest.mark.parametrize("how", ["argument", "variable"])
def test_turned_off_it_writes_nothing(machine, how):
    kernel = machine.with_variables(NBENV_RECORD="0" if how == "variable" else "1").kernel()
    kernel.run(f"import nbenv, threading; env = nbenv.setup('mnist', record={how != 'argument'}); nbenv.report()")
    assert kernel.value("[len(env.cells()), len(env.runs()), len(env.changes())]") == [0, 0, 0]
    assert not kernel.value("'nbenv-record' in [thread.name for thread in threading.enumerate()]")
    assert [path for folder in (machine.cwd, machine.tmp) for path in folder.rglob("*") if path.is_file()] == []


def test_the_journal_is_ignored_by_git_and_holds_no_secret(machine):
    needs.program("git")
    kernel = started(machine)
    token = "hf_" + "a1B2" * 9
    kernel.run(f"token = {token!r}\nsecond_line = 'private'; print(second_line)")
    [journal] = machine.cwd.glob("mnist/.nbenv/runs/*.jsonl")
    assert "token = " in journal.read_text()
    assert token not in journal.read_text()
    assert "private" not in journal.read_text()
    assert kernel.run("!git init -q . 2>&1 && git status --porcelain").stdout == ""


def test_a_full_or_read_only_disk_costs_the_record_and_no_cell(machine):
    kernel = machine.with_files({"/disk": None}).kernel()
    kernel.run("import os; os.system('mount -t tmpfs -o size=256k none /disk'); os.chdir('/disk')\n" + FIRST_CELL)
    kernel.run("os.system('cat /dev/zero > filler 2>&1')")
    for number in range(40):
        cell = kernel.run(f"x = {number}  # {'x' * 90}")
        assert (cell.stdout, cell.stderr, cell.displays) == ("", "", [])
    kernel.run("os.remove('filler')")
    kernel.run("after = 1")
    assert kernel.value("[len(env.cells()), env.runs()[-1].cells[-2].source]") == [44, "after = 1"]
    kernel.run("os.makedirs('other/.nbenv'); os.system('mount -t tmpfs -o ro none other/.nbenv')")
    assert "nbenv/" not in kernel.run("env = nbenv.setup('other', show=False)").stderr
    assert kernel.value("[len(env.runs()), len(env.cells()) > 44]") == [0, True]


def test_a_child_does_not_bring_an_earlier_cells_peak_along(either_stack):
    needs.linux()
    kernel = started(either_stack)
    kernel.run("import subprocess, sys\nlen(b'x' * 500_000_000)")
    kernel.run("subprocess.run(['true'])")
    assert last_cell(kernel)["ram_peak"] < 200 * MIB
    assert "≥" in kernel.run("env.cells()[2:3]").text
    hungry = "subprocess.Popen([sys.executable, '-c', 'len(b\"x\" * {}); print(flush=True)'], stdout=subprocess.PIPE)"
    kernel.run(f"child = {hungry.format(700 * MIB)}; child.stdout.readline()")
    kernel.run("child.wait()")
    assert last_cell(kernel)["ram_peak"] < 200 * MIB
    kernel.run(f"{hungry.format(800 * MIB)}.communicate()")
    assert last_cell(kernel)["ram_peak"] > 800 * MIB
