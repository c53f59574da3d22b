"""A step of training in miniature: a convolution, a matrix product, the gradients, and a trip through NumPy.

A convolution is what loads cuDNN or MIOpen. Every number is a small integer, so the results are exact on any device.
"""

from __future__ import annotations

import importlib
from typing import Any

from nbenv._base.modules import is_regular
from nbenv._machine.frameworks import TENSORFLOW

# A 3x3 kernel of ones over a 4x4 image of ones gives four nines. Their 2x2 matrix, times ones, sums to 72.
_LOSS, _GRADIENT = 72.0, 8.0


class WrongResult(Exception):
    pass


def exercise(framework: str, device: Any) -> None:
    """Computes a loss and its gradient on the device, and checks both. Whatever the framework raises is passed on."""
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
