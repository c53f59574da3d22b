"""Drives a real kernel the way a front end does, and keeps track of its widgets."""

import json
import os
import queue
import re
import subprocess
import time
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


@dataclass
class Cell:
    displays: list = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    error: str | None = None
    first_shown: float | None = None  # by time.perf_counter()

    @property
    def html(self):
        return "".join(bundle.get("text/html", "") for bundle in self.displays)

    @property
    def text(self):
        return "\n".join(bundle.get("text/plain", "") for bundle in self.displays)

    @property
    def widgets(self):
        return [bundle[WIDGET_VIEW]["model_id"] for bundle in self.displays if WIDGET_VIEW in bundle]


class _Manager(KernelManager):
    command = ()

    @property
    def kernel_spec(self):
        return KernelSpec(argv=list(self.command), language="python", interrupt_mode="message")


class Kernel:
    def __init__(self, command, *, environ, cwd, sockets):
        # Sockets in a folder, since a sandboxed kernel has a network of its own.
        address = {"ip": "127.0.0.1"} if os.name == "nt" else {"transport": "ipc", "ip": f"{sockets}/k"}
        self.manager = _Manager(connection_file=f"{sockets}/k.json", **address)
        self.manager.command = [*command, "-f", "{connection_file}"]
        self.manager.start_kernel(env=environ, cwd=str(cwd), independent=True, stdout=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)
        self.models = {}
        self._updatable = {}
        self.last_update = ""  # of any display, as text
        self.bytes_received = 0

    def start(self, code, cell_id=None, **options):
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": True, **options}
        message = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id} if cell_id else {})
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def finish(self, request, timeout=120):
        cell = Cell()
        while True:
            message = self._receive(timeout)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind in ("display_data", "execute_result"):
                cell.displays.append(content["data"])
                cell.first_shown = cell.first_shown or time.perf_counter()
                if display_id := content.get("transient", {}).get("display_id"):
                    self._updatable[display_id] = content["data"]
            elif kind == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif kind == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
                cell.traceback = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                if message["parent_header"]["msg_type"] == "execute_request":
                    self._await_reply(request, timeout)
                return cell

    def attempt(self, code, **options):
        return self.finish(self.start(code, stop_on_error=False, **options))

    def run(self, code, **options):
        cell = self.attempt(code, **options)
        assert cell.error is None, cell.traceback
        return cell

    def value(self, expression):
        code = f"print(__import__('json').dumps({expression}, default=str))"
        return json.loads(self.run(code).stdout.splitlines()[-1])

    def click(self, label, *, wait=True):
        comm = [key for key, state in self.models.items() if state.get("description") == label][-1]
        content = {"comm_id": comm, "data": {"method": "custom", "content": {"event": "click"}}}
        return self.send("comm_msg", content, wait=wait)

    def send(self, kind, content, *, wait=True):
        message = self.client.session.msg(kind, content)
        self.client.shell_channel.send(message)
        return self.finish(message["header"]["msg_id"]) if wait else message["header"]["msg_id"]

    def widget_html(self, model):
        state = self.models[model]
        children = (self.widget_html(child.removeprefix("IPY_MODEL_")) for child in state.get("children", ()))
        return state.get("value", "") + "".join(children)

    def wait_until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the kernel never got there"
            try:
                self._receive(0.1)
            except queue.Empty:
                continue

    def close(self):
        self.client.stop_channels()
        self.manager.provisioner.process.kill()  # a sandbox takes all of its processes with it
        self.manager.provisioner.process.wait()
        self.manager.cleanup_resources()

    def _await_reply(self, request, timeout):
        """ipykernel 7 never reads a request that arrives while it is sending a reply."""
        while self.client.get_shell_msg(timeout=timeout)["parent_header"].get("msg_id") != request:
            pass

    def _receive(self, timeout):
        message = self.client.get_iopub_msg(timeout=timeout)
        content = message["content"]
        self.bytes_received += len(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
        if message["msg_type"] in ("comm_open", "comm_msg"):
            self.models.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
        elif message["msg_type"] == "comm_close":
            self.models.pop(content["comm_id"], None)
        elif message["msg_type"] == "update_display_data":  # the Cell that showed it then has the new content
            self._updatable.get(content["transient"]["display_id"], {}).update(content["data"])
            self.last_update = content["data"].get("text/plain", "")
        return message
