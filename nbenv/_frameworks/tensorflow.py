"""The doctor's trial of TensorFlow. It runs only in a child process: nbenv does not set TensorFlow up."""

from __future__ import annotations

import importlib

from nbenv._core.facts import Trial
from nbenv._core.frameworks import TENSORFLOW
from nbenv._frameworks.exercises import exercise


def try_it(accelerator: str) -> Trial:
    config = importlib.import_module(TENSORFLOW).config
    gpus = config.list_physical_devices("GPU") if accelerator != "cpu" else []
    if accelerator == "cpu":
        config.set_visible_devices([], "GPU")
    exercise(TENSORFLOW, "/GPU:0" if gpus else "/CPU:0")
    return Trial(TENSORFLOW, "gpu" if gpus else "cpu", tuple(gpu.name for gpu in gpus))
