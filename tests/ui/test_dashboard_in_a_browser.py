import os

import pytest

from tests.rig import browser, needs
from tests.ui.long_run import SIX_HOURS

pytestmark = pytest.mark.full

COUNT = "print('threads:', [thread.name for thread in __import__('threading').enumerate()].count('nbenv-monitor'))"


def busy(scope, percent):
    return scope.locator("[data-column=gpu0_percent] b").get_by_text(f"{percent}%", exact=True)


def width_of(scope, selector):
    """Found and measured in one step, since a live element may be replaced between two."""
    return scope.evaluate("(e, selector) => e.querySelector(selector).getBoundingClientRect().width", selector)


def test_in_jupyterlab(machine):
    machine.with_gpus("gpus=8;util=11")
    cells = ("import nbenv\nnbenv.dashboard(interval=0.3)", "import os\nwhile not os.path.exists('stop'): pass", COUNT)
    browser.write_notebook(notebook := machine.cwd / "a.ipynb", *cells)
    with browser.jupyterlab(machine, height=1300) as lab:
        lab.open("a.ipynb")
        busy(output := lab.run(0), 11).wait_for()
        lab.run(1, wait=False)
        lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus == 'busy'")
        for percent in (52, 93):
            machine.with_gpus(f"gpus=8;util={percent}")
            busy(output, percent).wait_for()
        (machine.cwd / "stop").touch()
        busy(lab.run(0), 93).wait_for()
        lab.run(2).get_by_text("threads: 1").wait_for()
        lab.command("docmanager:save")
        assert notebook.stat().st_size < 30_000

        lab.select(0)
        lab.command("notebook:create-output-view")
        tab = lab.page.locator(".jp-LinkedOutputView")
        machine.with_gpus("gpus=8;util=24")
        busy(tab, 24).wait_for()
        assert width_of(tab, ".nbenv-dashboard>.widget-html") > 0.93 * tab.bounding_box()["width"]
        assert width_of(tab, ".nbenv-timeline svg") > 250
        tab.get_by_role("button", name="Pause").click()
        output.get_by_text("Paused · last reading").wait_for()


# Each piece of text that lies on another, or reaches outside the dashboard.
COLLISIONS = """root => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), boxes = [], found = [];
    const frame = root.getBoundingClientRect();
    while (walker.nextNode()) {
        const node = walker.currentNode, parent = node.parentElement, range = document.createRange();
        if (!node.data.trim() || !parent.checkVisibility({visibilityProperty: true})) continue;
        if (parent.closest('title,style') || '◆✕'.includes(node.data)) continue;
        range.selectNodeContents(node);
        const isCut = getComputedStyle(parent.parentElement).textOverflow == 'ellipsis';
        const limit = (isCut ? parent.parentElement : parent.closest('.nbd-tile') || root).getBoundingClientRect();
        for (const box of range.getClientRects()) {
            if (!isCut && (box.right > limit.right + 1 || box.left < frame.left - 1)) found.push('outside: ' + node.data);
            boxes.push({node, left: box.left, right: Math.min(box.right, limit.right), top: box.top, bottom: box.bottom});
        }
    }
    for (const a of boxes) for (const b of boxes)
        if (a.node != b.node && a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 4 && b.top < a.bottom - 4)
            found.push(a.node.data + ' on ' + b.node.data);
    return found;
}"""


def assert_it_fits(dashboard, name):
    """With NBENV_SCREENSHOTS set to a folder, it also leaves the pictures there."""
    for width in (225, 300, 360, 1000):
        dashboard.evaluate("(e, width) => Object.assign(e.style, {width: width + 'px', maxWidth: 'none'})", width)
        assert dashboard.evaluate(COLLISIONS) == [], width
        assert width_of(dashboard, ".nbenv-timeline>svg") > min(250, width - 30)
        if folder := os.environ.get("NBENV_SCREENSHOTS"):
            dashboard.screenshot(path=f"{folder}/{name}-{width}.png")


@pytest.mark.parametrize(("gpus", "theme"), [(0, "Light"), (1, "Dark"), (8, "Light")])
def test_a_six_hour_run_fits_goes_stale_and_survives_saving(machine, gpus, theme):
    machine.with_gpus(f"gpus={gpus};util=100;mem_used_mib=14000;power_mw=699000;temp=100")
    long_run = (
        SIX_HOURS if gpus else SIX_HOURS.replace('"gpu_percent": load, "gpu_memory": (1 + 10 * trains) * GIB,', "")
    )
    browser.write_notebook(machine.cwd / "a.ipynb", long_run, "nbenv.dashboard(interval=0.5)")
    with browser.jupyterlab(machine, width=1250, height=2400) as lab:
        lab.open("a.ipynb")
        lab.theme(theme)
        lab.run(0)
        output = lab.run(1)
        output.locator(".nbenv-dashboard").get_by_text("The GPU waited for the CPU").last.wait_for()
        assert output.locator("img").count() == 1
        assert not output.locator("img").is_visible()
        assert_it_fits(dashboard := output.locator(".nbenv-dashboard"), f"{gpus}-gpus")
        band = dashboard.locator("rect", has_text="[91] trainer.train")
        band.hover()
        assert "1 h 44 min" in band.text_content()
        assert dashboard.locator("svg b").count() == 0
        assert dashboard.locator("rect", has_text="<b>plot</b>(x, y) & '$a$'").count() > 50
        output.get_by_role("button", name="Last 5 minutes").click()
        band.wait_for(state="detached")

        lab.save_and_end_kernel()
        output.get_by_text("Not updating since").wait_for(timeout=10_000)
        assert not output.get_by_text("Live · last reading").is_visible()
        lab.open("a.ipynb")
        lab.output(1).get_by_text("model not found").wait_for(state="attached")
        assert lab.output(1).locator("img").evaluate("e => e.checkVisibility() && e.naturalHeight > 100")
        assert "trainer.train" in (shown := lab.output(1).inner_text())
        assert "model not found" not in shown


def test_under_voila(machine):
    needs.module("voila")
    browser.write_notebook(machine.cwd / "a.ipynb", "import nbenv\nenv = nbenv.setup()\nnbenv.dashboard(interval=0.3)")
    voila = ("voila", "a.ipynb", "--no-browser", "--Voila.ip=127.0.0.1")
    with browser.server(machine.with_gpus("util=11"), *voila) as address, browser.chromium() as page:
        page.goto(address, wait_until="domcontentloaded")
        busy(page, 11).wait_for()
        machine.with_gpus("util=52")
        busy(page, 52).wait_for()
        assert "Voila" in page.locator(".nbenv-head").first.inner_text()
        machine.with_gpus("mem_used_mib=2048")
        page.get_by_role("button", name="Refresh").first.click()
        page.get_by_text("2.0 GiB of 15.0 GiB used").filter(visible=True).wait_for()
        assert page.locator("body").inner_text().count("GiB of 15.0 GiB used") == 1


def test_with_ipywidgets_7(machine):
    machine.with_gpus("util=11")
    cells = ("import nbenv\nenv = nbenv.setup('mnist')", "nbenv.dashboard(interval=0.3)")
    browser.write_notebook(machine.cwd / "a.ipynb", *cells)
    with browser.classic_notebook(machine, "a.ipynb", height=1100) as page:
        page.evaluate("Jupyter.notebook.execute_all_cells()")
        panel, dashboard = page.locator(".output").nth(0), page.locator(".output").nth(1)
        busy(dashboard, 11).wait_for()
        machine.with_gpus("util=52;mem_used_mib=2048")
        busy(dashboard, 52).wait_for()
        panel.get_by_role("button", name="Refresh").click()
        panel.locator(".nbenv-head").get_by_text("2.0 GiB of 15.0 GiB used").wait_for()
        assert_it_fits(dashboard.locator(".nbenv-dashboard"), "ipywidgets-7")
        assert not dashboard.locator("img").is_visible()
        assert len({button.bounding_box()["y"] for button in panel.get_by_role("button").all()}) == 1
        assert page.evaluate("[...document.querySelectorAll('.nbenv,.nbd')].every(n => n.scrollWidth <= n.clientWidth)")


def test_after_a_reload_it_says_that_its_picture_is_behind(machine):
    browser.write_notebook(machine.cwd / "a.ipynb", "import nbenv\nnbenv.dashboard()", "import time; time.sleep(1)")
    with browser.jupyterlab(machine, height=1300) as lab:
        lab.open("a.ipynb")
        lab.run(0).get_by_role("button", name="Pause").click()
        lab.output(0).get_by_role("button", name="Resume").click()
        lab.output(0).get_by_role("button", name="Pause").wait_for()
        note = lab.output(0).get_by_text("Run it again before you save")
        assert note.count() == 1
        assert not note.is_visible()
        lab.command("docmanager:save")
        lab.open("a.ipynb")
        lab.run(1)
        note.wait_for()
        lab.run(0).get_by_role("button", name="Pause").wait_for()
        assert not note.is_visible()


# Each size that is broken between its number and its unit, and each table that is cut at its edge.
BREAKS = r"""root => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), found = [];
    while (walker.nextNode()) for (const size of walker.currentNode.data.matchAll(/[\d.]+ [KMGT]iB/g)) {
        const range = document.createRange();
        range.setStart(walker.currentNode, size.index);
        range.setEnd(walker.currentNode, size.index + size[0].length);
        if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) found.push(size[0]);
    }
    for (const table of root.querySelectorAll('table'))
        if (table.parentElement.scrollWidth > table.parentElement.clientWidth + 1) found.push(table.innerText);
    return found;
}"""
EVERY_VIEW = (
    "import nbenv, time\nenv = nbenv.setup('mnist')",
    "for epoch in env.loop(range(2), progress=False): pixels = b'x' * 50_000_000; time.sleep(0.5)",
    "import pickle; open('model.pkl', 'w').close(); pickle.load(open('model.pkl', 'rb'))",
    *("env.cells()", "env.runs()", "env.experiments()", "%nbenv dashboard"),
)


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_every_view_in_a_narrow_window_and_in_a_wide_one(machine, theme):
    machine.with_gpus("gpus=8;util=15;mem_total_mib=40960;mem_used_mib=35840;power_mw=399000;temp=100")
    browser.write_notebook(machine.cwd / "a notebook with a long name.ipynb", *EVERY_VIEW)
    with browser.jupyterlab(machine, width=1400, height=6000) as lab:
        lab.open("a notebook with a long name.ipynb")
        lab.theme(theme)
        outputs = [lab.run(index) for index in range(len(EVERY_VIEW))]
        busy(outputs[-1], 15).wait_for()
        outputs[2].get_by_text("model.pkl is empty").wait_for()
        outputs[-1].get_by_role("button", name="Pause").click()
        outputs[-1].get_by_text("Paused · last reading").wait_for()
        for width in (1400, 900, 640, 480, 400, 360):
            lab.page.set_viewport_size({"width": width, "height": 6000})
            lab.page.wait_for_function(f"document.querySelector('.jp-Notebook').clientWidth > {width - 100}")
            lab.page.wait_for_function(f"document.querySelector('.jp-Notebook').clientWidth < {width}")
            if folder := os.environ.get("NBENV_SCREENSHOTS"):
                lab.page.screenshot(path=f"{folder}/views-{theme}-{width}.png")
            for output in (outputs[0], *outputs[3:]):
                assert output.evaluate(COLLISIONS) == [], width
                assert output.evaluate(BREAKS) == [], width
            assert outputs[4].locator("table").bounding_box()["height"] < 130, width  # not a letter on each line
            label, load = (outputs[-1].locator(f".nbd-table>div{each} b").first.bounding_box() for each in ("", "+div"))
            assert load["x"] >= label["x"] + label["width"] + 8 or load["y"] > label["y"] + 10, width
