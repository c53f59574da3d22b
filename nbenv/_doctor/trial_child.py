"""The child's half of a trial: start one framework, train with it, import its companions, and write down each step."""

from __future__ import annotations

import importlib
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from nbenv._base.log import failing_alone
from nbenv._doctor.evidence import failure, telling_lines
from nbenv._doctor.exercises import exercise
from nbenv._machine.devices import starting, torch_backend
from nbenv._machine.devices.backend import DeviceRequest
from nbenv._machine.facts import Trial
from nbenv._machine.frameworks import TENSORFLOW, TORCH_PLUGINS


def main(framework: str, accelerator: str, has_tpu: str, folder: str, parent: str, *companions: str) -> NoReturn:
    """Tries one framework and its companions, and exits.

    Each companion is a package's name and its module's, with `=` between them.
    """
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    request = DeviceRequest(accelerator, has_tpu == "True")
    if _step(framework, Path(folder), partial(_try, framework, request)):
        for name, module in (companion.split("=") for companion in companions):
            _step(name, Path(folder), partial(_import, name, module))
    os._exit(0)  # a framework's own exit handlers can hang or crash, and are not what is on trial


def _step(name: str, folder: Path, attempt: Callable[[], Trial]) -> bool:
    """Takes one step, writes down its result, and returns whether it worked.

    Each step has a log of its own. One that leaves a log and no result is where the child crashed or hung.
    """
    with (folder / f"{name}.log").open("ab") as log:
        os.dup2(log.fileno(), 2)
    try:
        trial = attempt()
    except Exception as error:
        trial = failure(name, error)
    with failing_alone("Flushing standard error"):
        sys.stderr.flush()
    (folder / f"{name}.json").write_text(json.dumps(trial._asdict()))
    return trial.error is None


def _import(name: str, module: str) -> Trial:
    importlib.import_module(module)
    return Trial(name)


def _try(framework: str, request: DeviceRequest) -> Trial:
    if framework == TENSORFLOW:
        return _try_tensorflow(request.accelerator)
    if framework == "torch_xla":
        started = torch_backend.start_xla()
        started = started._replace(backend=started.kind)
    elif plugin := TORCH_PLUGINS.get(framework):
        import torch

        if not torch_backend.is_usable(torch, plugin.backend):
            return Trial(framework, "cpu", ())
        started = torch_backend.start_backend(plugin.backend, request)
    else:
        # torch_xla has a trial of its own, so this one leaves the TPU alone.
        started = starting.start(framework, request._replace(has_tpu=False))
    exercise(framework, started.device())
    output = telling_lines(started.log)
    return Trial(framework, started.backend, started.names, fallback=started.fallback, output=output)


def _try_tensorflow(accelerator: str) -> Trial:
    """Tries TensorFlow, which has no `start()`, since nbenv does not set it up."""
    config = importlib.import_module(TENSORFLOW).config
    gpus = config.list_physical_devices("GPU") if accelerator != "cpu" else []
    if accelerator == "cpu":
        config.set_visible_devices([], "GPU")
    exercise(TENSORFLOW, "/GPU:0" if gpus else "/CPU:0")
    return Trial(TENSORFLOW, "gpu" if gpus else "cpu", tuple(gpu.name for gpu in gpus))


def _exit_with(parent: int) -> None:
    """Ends this process when its parent ends.

    For a parent that is killed. Waiting on a pipe instead would hang `import numpy` on Windows.
    """
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)
