"""Makes the pictures in docs/images, in real JupyterLab with a simulated Tesla T4. It needs root.

python -m docs.screenshot
"""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import new_machine
from tests.release import test_tutorial as tutorial
from tests.rig import browser
from tests.rig.parts import GIB
from tests.ui.long_run import SIX_HOURS

IMAGES = Path(__file__).with_name("images")
HOME = Path("/home/student")
CGROUP = Path("/sys/fs/cgroup")  # an empty folder in the sandbox, so these limits are only pretend
FIRST_CELL = 'import nbenv\nenv = nbenv.setup("mnist")'
PRETEND = "import time\ndef read_table(name):\n    time.sleep(99)"


def use_ram(gib: float, kills: int = 0) -> None:
    files = {"memory.max": int(11.5 * GIB), "memory.current": int(gib * GIB), "memory.events": f"oom_kill {kills}"}
    for name, content in files.items():
        (CGROUP / "new").write_text(str(content))
        (CGROUP / "new").replace(CGROUP / name)


def photograph(lab: browser.Lab, name: str, first: int, last: int) -> None:
    lab.page.evaluate("document.activeElement.blur()")
    top, bottom = (lab.page.locator(".jp-Notebook .jp-Cell").nth(n).bounding_box() for n in (first, last))
    lab.page.screenshot(path=IMAGES / name, clip={**top, "height": bottom["y"] + bottom["height"] - top["y"]})


def take() -> None:
    with new_machine() as machine:
        subprocess.run(["mount", "--bind", machine.home, HOME], check=True)
        subprocess.run(["mount", "--bind", machine.tmp, "/var/tmp"], check=True)
        machine.cwd = HOME
        machine.with_variables(HOME=str(HOME), TMPDIR="/var/tmp", CGROUP_MEMORY_EVENTS=str(CGROUP / "memory.events"))
        machine.with_gpus("mem_used_mib=400;util=0").install_torch("2.11.0+cu128", "12.8")
        machine.install("jax-cuda12-plugin", "0.10.2").install("mlx-cuda-12", "0.32.5")
        use_ram(1.2)
        dying = 'df = read_table("events.csv")'
        long_run = SIX_HOURS.replace("<b>plot</b>(x, y) & '$a$'", "plot(x, y)")
        cells = (FIRST_CELL, "env.runs()[-2]", PRETEND, dying, long_run, "nbenv.dashboard(interval=0.1)")
        browser.write_notebook(HOME / "mnist.ipynb", *cells)
        with browser.jupyterlab(machine, width=1060, height=3000, scale=1.5) as lab:
            lab.open("mnist.ipynb")
            lab.run(0).get_by_text("Refresh").wait_for()
            photograph(lab, "panel.png", 0, 0)
            run_out_of_ram(lab)
            lab.run(0).get_by_text("Refresh").wait_for()
            lab.run(1).locator("img").wait_for()
            photograph(lab, "death.png", 0, 1)
            lab.theme("Dark")
            lab.run(4)
            dashboard = lab.run(5)
            for tick in range(110):
                load = 25 if tick % 30 < 4 else 88 + int(8 * math.sin(tick))
                power, energy = 25_000 + 450 * load, 123_456_789 + 6000 * tick
                machine.with_gpus(
                    f"util={load};mem_used_mib={min(9800, 400 + tick * 220)};temp={45 + tick // 5};"
                    f"power_mw={power};energy_mj={energy}"
                )
                use_ram(8 + tick / 100)
                time.sleep(0.1)
            dashboard.locator(".nbenv-dashboard").screenshot(path=IMAGES / "dashboard.png")


def follow_the_tutorial() -> None:
    with new_machine() as machine:
        browser.write_notebook(machine.cwd / "new.ipynb", tutorial.FIRST, tutorial.TRAIN, tutorial.TABLE)
        with browser.jupyterlab(machine, width=1060, height=3000, scale=1.5) as lab:
            lab.open("new.ipynb")
            tutorial.lose_the_kernel(lab, machine.cwd / "tutorial", "killed")
            lab.command("notebook:run-all-cells", wait=False)
            lab.output(1).get_by_text("Resumed at").wait_for()
            time.sleep(2)
            lab.output(1).screenshot(path=IMAGES / "resume.png")
            lab.output(1).get_by_text("The loss went").wait_for()
            tutorial.edit_and_run(lab, tutorial.EDITED)
            lab.run(2).screenshot(path=IMAGES / "experiments.png")


def run_out_of_ram(lab: browser.Lab) -> None:
    """The kernel is really killed, as the pretend count of kills rises."""
    lab.run(2)
    lab.run(3, wait=False)
    for tick in range(100):
        use_ram(min(11.4, 1.2 + tick / 8.5))
        time.sleep(0.2)
    [journal] = HOME.glob("mnist/.nbenv/runs/*.jsonl")
    use_ram(1.2, kills=1)
    os.kill(json.loads(journal.read_text().partition("\n")[0])[1]["pid"], signal.SIGKILL)
    lab.page.get_by_role("button", name="Ok").click()
    lab.command("docmanager:save")
    lab.open("mnist.ipynb")


if __name__ == "__main__":
    if sys.argv[1:] == ["--in-sandbox"]:
        take()
    else:  # the sandbox lends it a home folder with an ordinary name
        follow_the_tutorial()
        with new_machine() as outer:
            done = outer.with_files({str(HOME): None}).process(__file__, "--in-sandbox")
            sys.exit(done.stderr if done.returncode else 0)
