"""The child's half of a trial: start one framework, train with it, import its companions, and write down each step."""

import importlib
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil

from nbenv._base.log import failing_alone
from nbenv._base.modules import is_regular
from nbenv._doctor.evidence import failure, telling_lines
from nbenv._machine.devices import backends
from nbenv._machine.devices.backends import DeviceRequest
from nbenv._machine.facts import Trial
from nbenv._machine.frameworks import TENSORFLOW, TORCH_PLUGINS

# A 3x3 kernel of ones over a 4x4 image of ones gives four nines. Their 2x2 matrix, times ones, sums to 72.
_LOSS, _GRADIENT = 72.0, 8.0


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
        started = backends.start_xla()
        started = started._replace(backend=started.kind)
    elif plugin := TORCH_PLUGINS.get(framework):
        import torch

        if not backends.is_usable(torch, plugin.backend):
            return Trial(framework, "cpu", ())
        started = backends.start_backend(plugin.backend, request)
    else:
        # torch_xla has a trial of its own, so this one leaves the TPU alone.
        started = backends.start(framework, request._replace(has_tpu=False))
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


class WrongResult(Exception):
    pass


def exercise(framework: str, device: Any) -> None:
    """Runs a step of training in miniature on the device, and checks its loss and gradient.

    A convolution is what loads cuDNN or MIOpen. Every number is a small integer, so the results are exact on any
    device. Whatever the framework raises is passed on.
    """
    loss, gradient = {"jax": _jax, "mlx": _mlx, TENSORFLOW: _tensorflow}.get(framework, _torch)(device)
    if (loss, gradient) != (_LOSS, _GRADIENT):
        raise WrongResult(f"a loss and a gradient came to {loss} and {gradient}, not {_LOSS} and {_GRADIENT}")


def _torch(device: Any) -> tuple[float, float]:
    import torch

    kernel = torch.ones(1, 1, 3, 3, device=device, requires_grad=True)
    features = torch.nn.functional.conv2d(torch.ones(1, 1, 4, 4, device=device), kernel)
    loss = (features.reshape(2, 2) @ torch.ones(2, 2, device=device)).sum()
    loss.backward()
    gradient = kernel.grad.cpu()
    if is_regular("numpy"):  # torch works without it
        gradient = torch.from_numpy(gradient.numpy())
    return loss.item(), gradient.mean().item()


def _jax(device: Any) -> tuple[float, float]:
    import jax
    import numpy

    def ones(*shape: int) -> Any:
        return jax.device_put(numpy.ones(shape, "float32"), device)

    def forward(kernel: Any, image: Any, weights: Any) -> Any:
        return (jax.lax.conv(image, kernel, (1, 1), "VALID").reshape(2, 2) @ weights).sum()

    loss, gradient = jax.jit(jax.value_and_grad(forward))(ones(1, 1, 3, 3), ones(1, 1, 4, 4), ones(2, 2))
    return float(loss), float(numpy.asarray(gradient).mean())


def _tensorflow(device: str) -> tuple[float, float]:
    tf = importlib.import_module(TENSORFLOW)
    with tf.device(device):
        kernel = tf.Variable(tf.ones((3, 3, 1, 1)))
        with tf.GradientTape() as tape:
            features = tf.nn.conv2d(tf.ones((1, 4, 4, 1)), kernel, 1, "VALID")
            loss = tf.reduce_sum(tf.reshape(features, (2, 2)) @ tf.ones((2, 2)))
        return float(loss), float(tape.gradient(loss, kernel).numpy().mean())


def _mlx(device: Any) -> tuple[float, float]:
    """Computes with MLX, whose default the device is already."""
    import mlx.core as mx

    def forward(kernel: Any) -> Any:
        return (mx.conv2d(mx.ones((1, 4, 4, 1)), kernel).reshape(2, 2) @ mx.ones((2, 2))).sum()

    loss, gradient = mx.value_and_grad(forward)(mx.ones((1, 3, 3, 1)))
    if is_regular("numpy"):
        import numpy

        gradient = mx.array(numpy.array(gradient))
    return loss.item(), gradient.max().item()
