"""Real JupyterLab, Notebook or Voila on a made-up machine, in Chromium."""

import secrets
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import nbformat
import psutil

from tests.rig import needs
from tests.rig.tree import write_files

_OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
_LAB = [
    *("jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--ServerApp.port_retries=0"),
    *("--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
    *("--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"),
]


@contextmanager
def chromium(width=1100, height=900, scale=1):
    needs.module("playwright")
    from playwright.sync_api import sync_playwright

    program = shutil.which("google-chrome") or needs.program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
        page.set_default_timeout(60_000)
        yield page
        browser.close()


@contextmanager
def server(machine, *arguments):
    """Yields the address of `python -m ...`, listening on loopback. It and its kernels are ended afterwards."""
    with socket.socket() as finder:
        finder.bind(("127.0.0.1", 0))
        port = finder.getsockname()[1]
    with (machine.folder / "server.log").open("w") as log:
        command = [machine.python, "-m", *arguments, f"--port={port}"]
        process = subprocess.Popen(command, env=machine.full_environ(), cwd=machine.cwd, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _is_listening(port):
            assert process.poll() is None, (machine.folder / "server.log").read_text()
            assert time.monotonic() < deadline, (machine.folder / "server.log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.kill()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def write_notebook(path, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, path)


class Lab:
    def __init__(self, page, address, token):
        self.page, self._address, self._token = page, address, token

    def open(self, name):
        self.page.goto(f"{self._address}/lab/tree/{name}?reset&token={self._token}")
        self.page.wait_for_selector(".jp-Notebook .jp-Cell")
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")

    def command(self, name, *, wait=True, **arguments):
        call = "jupyterapp.commands.execute(name, arguments)"
        self.page.evaluate(f"async ([name, arguments]) => {{ {'await' * wait} {call}; }}", [name, arguments])

    def select(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)

    def run(self, index, *, wait=True):
        self.select(index)
        self.command("notebook:run-cell", wait=wait)
        return self.output(index)

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def save_and_end_kernel(self):
        self.command("docmanager:save")
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")


@contextmanager
def jupyterlab(machine, **window):
    needs.module("jupyterlab")
    settings = ".jupyter/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    write_files(machine.home, {settings: '{"fetchNews": "false"}'})
    token = secrets.token_hex(16)
    with server(machine, *_LAB, f"--IdentityProvider.token={token}") as address, chromium(**window) as page:
        yield Lab(page, address, token)


@contextmanager
def classic_notebook(machine, name, **window):
    """Notebook 6 on Colab's stack, which draws widgets with ipywidgets 7's own JavaScript. Yields the open page."""
    machine.python, token = needs.interpreter("colab"), secrets.token_hex(16)
    options = ("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port-retries=0", f"--NotebookApp.token={token}")
    with server(machine, "notebook", *options) as address, chromium(**window) as page:
        page.goto(f"{address}/notebooks/{name}?token={token}")
        # The widgets' script loads after the kernel has connected. It then asks twice for the kernel's widgets,
        # and one that is made before the answers may never be updated.
        page.wait_for_function("(k => k?.widget_manager && k.info_reply.status)(window.Jupyter?.notebook?.kernel)")
        for _ in range(3):
            page.evaluate("new Promise(answered => Jupyter.notebook.kernel.kernel_info(() => answered()))")
        yield page


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
