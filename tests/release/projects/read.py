"""Opens a stored project's checkpoints with this checkout. It runs in a process of its own, since it starts JAX."""

import dataclasses
import warnings
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy
import torch
from PIL import Image

import nbenv


def spell(value):
    """Describes a value as JSON data, so that another type, order or number gives another description."""
    kind = type(value).__name__
    if isinstance(value, dict):
        return [kind, repr(getattr(value, "default_factory", None)), spell(list(value.items()))]
    if isinstance(value, (set, frozenset)):
        return [kind, sorted(map(repr, value))]
    if isinstance(value, (list, tuple, deque)):
        return [kind, getattr(value, "maxlen", None), [spell(item) for item in value]]
    if dataclasses.is_dataclass(value):
        return [kind, spell(vars(value))]
    if isinstance(value, torch.Tensor):
        details = value.dtype, value.shape, value.layout, value.requires_grad, value.to_dense().tolist()
        return [kind, repr(details)]
    if isinstance(value, numpy.ndarray):
        return [kind, repr((value.dtype, value.shape, value.tolist()))]
    if isinstance(value, Image.Image):
        return [kind, value.mode, spell(numpy.asarray(value))]
    return [kind, repr(value)]


def restored(env, folder):
    values = {}
    checkpoints = env.checkpoints({"values": values}, folder=folder)
    checkpoints.restore()
    return values, checkpoints


def experiments(env):
    folders = {each.folder.relative_to(env.paths.model).as_posix().strip("."): each for each in env.experiments()}
    return {
        folder: [
            each.config,
            each.metric,
            [saved.step for saved in env.checkpoints(folder=each.folder).all()],
            each.step,
        ]
        for folder, each in folders.items()
    }


def read(program):
    env = nbenv.setup("pets", show=False)
    # The programs stop at a step that they are given, which would otherwise count as an edit.
    stoppable = SimpleNamespace(checkpoints=partial(env.checkpoints, ignore="until"), loop=env.loop, paths=env.paths)
    found = {"before": experiments(env), "values": {}, "resumed": {}}
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for folder, make in program.VALUES.items():
            values, checkpoints = restored(env, folder)
            checkpoints.save(1)
            found["values"][folder] = [spell(make()), spell(values), spell(restored(env, folder)[0])]
        for folder, run in program.RUNS.items():
            run(stoppable, program.STOPPED_AT + 1)  # so the rest goes on from a checkpoint that this checkout has saved
            nbenv._session.current_registry().turns.clear()  # as in a new process
            found["resumed"][folder] = run(stoppable, program.LAST)
    found["warnings"] = [str(each.message) for each in heard if "nbenv" in str(each.message)]
    found["last.pt"] = torch.load(env.paths.model / "last.pt")["weights"].tolist()
    return {**found, "after": experiments(env)}
