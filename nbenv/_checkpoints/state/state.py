"""The objects of a run, into files and back. Reading runs no code from a file, so only plain data is written.

Each kind of object has a handler, in the table below. state_file.py describes the files.
"""

import base64
import tempfile
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from nbenv._checkpoints.state import (
    class_handlers,
    image_handlers,
    jax_handlers,
    keras_handlers,
    mlx_handlers,
    model_handlers,
    numpy_handlers,
    optimizer_handlers,
    pandas_handlers,
    python_handlers,
    secret_handlers,
    state_file,
    torch_handlers,
)
from nbenv._checkpoints.state.buffers import Buffers
from nbenv._checkpoints.state.key_paths import KeyPath, SavedState, Start
from nbenv._checkpoints.state.rows import Copier
from nbenv._checkpoints.state.snapshot import Snapshot
from nbenv._checkpoints.state.state_errors import a_kind
from nbenv._checkpoints.state.tensor_copies import TensorCopies, write_to_each_page
from nbenv._checkpoints.state.walk import KIND, Handlers, Pending, Restorer, Saver

# The first that takes a value handles it. None imports a framework to find that out.
HANDLERS = Handlers(
    python_handlers.Lists(),
    python_handlers.Tuples(),
    *python_handlers.DICTS,
    pandas_handlers.ObjectArrays(),
    numpy_handlers.Arrays(),
    torch_handlers.Tensors(),
    torch_handlers.Shards(),
    jax_handlers.Arrays(),
    mlx_handlers.Arrays(),
    numpy_handlers.Scalars(),
    python_handlers.Deques(),
    *python_handlers.SETS,
    *python_handlers.VALUES,
    secret_handlers.Secrets(),
    pandas_handlers.Tables(),
    pandas_handlers.Indexes(),
    pandas_handlers.Scalars(),
    image_handlers.Pictures(),
    python_handlers.RandomGenerators(),
    numpy_handlers.Generators(),
    numpy_handlers.Dtypes(),
    torch_handlers.Generators(),
    torch_handlers.Descriptions(),
    keras_handlers.Layers(),  # which are torch modules too, on that back end
    keras_handlers.Optimizers(),
    keras_handlers.Variables(),
    model_handlers.Modules(),
    optimizer_handlers.Scalers(),
    optimizer_handlers.FlatOptimizers(),
    optimizer_handlers.Optimizers(),
    jax_handlers.FlaxObjects(),  # of which Rngs has an attribute of any name, state_dict included
    class_handlers.Stateful(),
    mlx_handlers.Modules(),
    mlx_handlers.Optimizers(),
    class_handlers.NamedTuples(),
    class_handlers.Enums(),
    jax_handlers.Trees(),  # of which many are dataclasses too
    class_handlers.Records(),
    earlier=[numpy_handlers.ArraysInOwnFiles()],
)

_MAY_REFUSE = (numpy_handlers.Arrays, pandas_handlers.Tables, pandas_handlers.Indexes, python_handlers.Times)

Packed = dict[str, str]  # each file's content, by its name


class State:
    """The objects that a run saves and restores, by name."""

    def __init__(self, objects: object, *, trainable_only: bool = False, is_tried: bool = True) -> None:
        """Tries a save. Raises TypeError for what can be seen not to come back exactly."""
        if not isinstance(trainable_only, bool):
            raise TypeError(f"trainable_only must be True or False, not {trainable_only!r}.")
        self._given, self._rebound = _by_name(objects), dict[str, Any]()
        self.trainable_only = trainable_only
        self._start, self._buffers = Start(trainable_only), Buffers()
        if is_tried:
            Saver(HANDLERS, self.objects, self._start, is_trial=True).save_all()
            for name, value in self.objects.items():
                _require_in_place(value, KeyPath.of(name))

    @property
    def objects(self) -> Mapping[str, Any]:
        """The objects as they are now. The user may assign to the dict that was given."""
        return {**self._given, **self._rebound}

    def rebind(self, objects: Mapping[str, Any]) -> None:
        """Puts objects in the place of those that were given, whose variables have been bound anew."""
        self._rebound = {name: value for name, value in objects.items() if value is not self._given.get(name)}

    def snapshot(self, others: Mapping[str, Any] | None = None, copier: Copier | None = None) -> Snapshot:
        """Takes the objects' present state, and that of these others. Every rank that saves calls this."""
        saver = Saver(HANDLERS, {**(others or {}), **self.objects}, self._start, others=others or (), copier=copier)
        return Snapshot(saver, self._buffers)

    def prepare_buffers(self, tensors: Iterable[Any], *, at_most: float) -> int:
        """Readies the RAM for a copy of these tensors, unless that takes too many bytes. Returns those it has added."""
        needs = TensorCopies(tensors).needs
        if sum(need.nbytes for need in needs) > at_most:
            return 0
        added = self._buffers.new_bytes(needs)
        self._buffers.prepare(needs, write_to_each_page)
        return added

    def release_buffers(self) -> None:
        """Gives up the RAM that is kept for the next `Snapshot.detach()`."""
        self._buffers.release()

    def read(self, folder: Path) -> SavedState | None:
        """Reads what a Snapshot wrote, by name, and changes no object. Returns None if no Snapshot wrote there.

        Raises Damaged, Misfit, MemoryError or OSError. The caller checks the files' checksums meanwhile.
        """
        reader = state_file.Reader(HANDLERS, folder)
        saved = reader.read()
        if saved is not None and reader.shards and saved.keys() >= self.objects.keys():
            self._plan(saved)  # which finds out the part of each tensor that this rank needs
            reader.read_shards()
        return saved

    def put_back(self, saved: Mapping[str, Any], *, leaving: Collection[str] = (), undoing: bool = False) -> list[str]:
        """Restores what `read` returned into the objects, which may keep parts of it. Raises Misfit.

        What can be seen not to fit is refused before anything has changed. Returns the key paths, such as
        `state['history']['accuracy']`, that the checkpoint lacks, and that have therefore kept their values.
        The objects whose names are in `leaving` are left as they are. With `undoing`, a key that has come since the
        state was given is taken for the work of iterations that are being undone, and is deleted.
        """
        restorer = self._plan(saved, leaving, undoing)
        restorer.apply()
        return restorer.kept

    def _plan(self, saved: Mapping[str, Any], leaving: Collection[str] = (), undoing: bool = False) -> Restorer:
        wanted = {name: value for name, value in self.objects.items() if name not in leaving}
        restorer = Restorer(HANDLERS, wanted, self._start, saved, is_undoing=undoing)
        restorer.plan()
        return restorer


def _by_name(state: object) -> Mapping[str, Any]:
    if state is None:
        return {}
    if not isinstance(state, Mapping) or mlx_handlers.Modules().takes(state):  # an MLX module is a dict
        raise TypeError(f'state must be a dict, such as {{"model": model}}, not {type(state).__name__}.')
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"The names in state must be strings, not {name!r}.")
        if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
            raise TypeError(f"state[{name!r}] is what a model's state_dict() returned. Give the model itself.")
    return state


def _require_in_place(value: Any, path: KeyPath) -> None:
    handler = HANDLERS.of(value)
    if not (handler and handler.can_fill(value)):
        raise TypeError(
            f"{path} is {a_kind(value)}, which cannot be restored in place. Put it in a dict, as in "
            '`run = {"value": value}`, give that dict, and have your loop read and assign `run["value"]`.'
        )


def unpack(packed: Packed) -> Any:
    unpack_into({"value": (box := list[Any]())}, packed)
    return box[0]


def pack_snapshot(snapshot: Snapshot) -> Packed:
    with tempfile.TemporaryDirectory() as folder:
        return {file.name: base64.b64encode(file.read_bytes()).decode() for file in snapshot.write(Path(folder))}


def write_packed(packed: Packed, folder: Path) -> None:
    for name, content in packed.items():
        (folder / Path(name).name).write_bytes(base64.b64decode(content))


def unpack_into(objects: Mapping[str, Any], packed: Packed) -> None:
    state = State(objects)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_packed(packed, Path(folder))
        state.put_back(state.read(Path(folder)) or {}, undoing=True)


def can_hold(value: Any) -> bool:
    """Whether a state can hold a value that is no container."""
    handler = HANDLERS.of(value)
    if isinstance(handler, _MAY_REFUSE):
        try:
            Saver(HANDLERS, {}, Start(False)).save(value, KeyPath.of("value"))
        except TypeError:
            return False
    return handler is not None and not (jax_handlers.is_array(value) and value.is_deleted())


def generator_as_data(generator: object) -> list[Any]:
    """Returns the kind and the state of a random generator as JSON data, from which `Pending` makes it again."""
    tagged = Saver(HANDLERS, {}, Start(False)).save(generator, KeyPath.of("generator"))
    return [tagged[KIND], tagged["value"]]


def revive(saved: Any, live: object = None) -> Any:
    """Finishes one value that has been read. A generator is restored into the live one, if there is one."""
    if not isinstance(saved, Pending):
        return saved
    restorer = Restorer(HANDLERS, {}, Start(False), {}, is_undoing=False)
    value = restorer.restore(live, saved, KeyPath.of("variable").inside(""))
    restorer.apply()
    return value
