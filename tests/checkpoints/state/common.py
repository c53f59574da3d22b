"""What the tests of a state share, whether they run in pytest's process or in a script of their own."""

import dataclasses
import tempfile
import threading
from collections import deque
from pathlib import Path
from types import SimpleNamespace

from nbenv._checkpoints.state.state import State


def save(objects, folder, **options):
    folder.mkdir(exist_ok=True)
    return State(objects, **options).snapshot().write(folder)


def restore(objects, folder, **options):
    state = State(objects, **options)
    return state.put_back(state.read(folder))


def carry(saved, live, **options):
    """Saves one state and restores it into another. Returns the places that were kept."""
    return carry_from(State(saved, **options), live, **options)


def carry_from(state, live, *, meanwhile=None, **options):
    """With `meanwhile`, the snapshot is detached, and is written on another thread after that call."""
    with tempfile.TemporaryDirectory() as name:
        snapshot, folder = state.snapshot(), Path(name)
        if meanwhile:
            snapshot.detach()
            meanwhile()
            writer = threading.Thread(target=snapshot.write, args=[folder])
            writer.start()
            writer.join()
        else:
            snapshot.write(folder)
        return restore(live, folder, **options)


def round_trip(value):
    """Returns the value as it comes back where there was nothing."""
    carry({"values": [value]}, {"values": (values := [])})
    return values[0]


def spelled_out(value):
    """Returns all that there is to a value, with its types, in a form that can be compared."""
    kind, library = type(value), type(value).__module__.partition(".")[0]
    if isinstance(value, dict):
        items = [(spelled_out(key), spelled_out(item)) for key, item in value.items()]
        return kind, items, getattr(value, "default_factory", None)
    if isinstance(value, (list, tuple, deque)):
        return kind, list(map(spelled_out, value)), getattr(value, "maxlen", None)
    if isinstance(value, (set, frozenset)):
        return kind, sorted(map(repr, map(spelled_out, value)))
    if dataclasses.is_dataclass(value):
        return kind, [spelled_out(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if kind is SimpleNamespace:
        return kind, spelled_out(vars(value))
    if library == "torch" and hasattr(value, "shape"):
        return kind, value.dtype, value.shape, value.requires_grad, value.layout, repr(value.to_dense().tolist())
    if library in ("numpy", "ml_dtypes") and hasattr(value, "tolist"):
        return kind, value.dtype, value.shape, repr(value.tolist())
    if library == "jaxlib":
        return kind, value.dtype, value.shape, value.weak_type, repr(value.tolist())
    if library == "mlx":
        return kind, str(value.dtype), value.shape, repr(value.tolist())
    return kind, repr(value)
