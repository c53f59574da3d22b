"""The two walks through a state, which save it and restore it, and what they ask of a handler at each value."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from nbenv._checkpoints.state import rows
from nbenv._checkpoints.state.array_file import ArrayWriter, Stored
from nbenv._checkpoints.state.key_paths import KeyPath, Notes, Start
from nbenv._checkpoints.state.machine_parts import is_scaler
from nbenv._checkpoints.state.state_errors import Misfit, a_kind, in_one_line, is_out_of_memory, no_object, not_data

# What torch.load(weights_only=True) cannot build is stored as {KIND: a handler's name, "value": something that it can}.
KIND = "__nbenv__"
PLAIN = rows.PLAIN


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def are_plain(values: Iterable[object]) -> bool:
    return PLAIN.issuperset(map(type, values))


class Pending:
    """A value that has been read, but that only its handler's `restore` can finish."""

    def __init__(self, kind: str, content: Any) -> None:
        self.kind, self.content = kind, content


class Handler:
    """Saves and restores one kind of value."""

    name = ""  # its tag in the files, for good. Those without one store their values as they are
    is_object = False  # it can only be restored into a live one, which must therefore never be replaced or dropped
    is_generator = False  # it is stored as JSON data, and each rank gets its own back

    def takes(self, value: Any) -> bool:
        return False

    def can_fill(self, value: Any) -> bool:
        """Whether this value can be restored in place, and so may stand at the top of a state."""
        return self.is_object or self.is_generator

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        """Returns plain data that shares no container with the value. Raises TypeError."""
        raise NotImplementedError

    def load(self, content: Any, stored: Stored) -> Any:
        """Turns what `save` gave to `tagged` into a value again, as far as that needs no live one."""
        return Pending(self.name, content)

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        """Returns what belongs in this place: `live` if it will be filled. Changes are left with the restorer."""
        return saved

    def tagged(self, content: object) -> dict[str, object]:
        return {KIND: self.name, "value": content}


class Handlers:
    """A table of handlers. The `earlier` ones only read what earlier releases wrote."""

    def __init__(self, *handlers: Handler, earlier: Iterable[Handler] = ()) -> None:
        self._handlers = handlers
        self.named = {handler.name: handler for handler in (*handlers, *earlier) if handler.name}

    def of(self, value: Any, *, untagged: bool = False) -> Handler | None:
        if type(value) not in PLAIN:
            for handler in self._handlers:
                if handler.takes(value) and not (untagged and handler.name):
                    return handler
        return None

    def is_object(self, value: Any) -> bool:
        return bool((handler := self.of(value)) and handler.is_object)


class _Walk:
    def __init__(self, handlers: Handlers, objects: Mapping[str, Any], start: Start) -> None:
        self.handlers, self.objects, self.start = handlers, objects, start

    def live_values(self, values: Iterable[Any] | None = None) -> Iterator[Any]:
        """Yields all that the state holds, directly or in its lists and dicts."""
        for value in (self.objects[name] for name in sorted(self.objects)) if values is None else values:
            if type(value) in (list, tuple, deque, dict):
                yield from self.live_values(value.values() if type(value) is dict else value)
            elif type(value) not in PLAIN:
                yield value


class PutOff(NamedTuple):
    """Rows that have been copied, and that have yet to be saved into their places in a list or a dict of the data."""

    block: rows.Block
    live: Sequence[Any]
    data: Any
    keys: Sequence[Any]
    path_of: Callable[[Any], KeyPath]


class Saver(_Walk):
    """Turns a state into plain data, and gathers its tensors and arrays without copying them.

    A trial is made when the state is given. It raises what a save would, and fills in `start`.
    """

    def __init__(
        self,
        handlers: Handlers,
        objects: Mapping[str, Any],
        start: Start,
        *,
        is_trial: bool = False,
        others: Collection[str] = (),
        copier: rows.Copier | None = None,
    ) -> None:
        """`others` names the objects that a loop has added to the user's, and restores in its own way."""
        super().__init__(handlers, objects, start)
        self._others, self._copier = others, copier or rows.Copier()
        self.is_trial = is_trial
        self.notes = Notes(removed=sorted(start.removed))
        self.arrays = ArrayWriter()
        self.tensors: list[Any] = []  # torch's, which stay in the data, and share the live ones' memory
        self.shards: dict[str, Any] = {}
        self.needs_torch = False
        self.checked_types: set[type] = set()  # the subclasses of Tensor that torch is known to load
        self.on_xla: list[Any] = []  # the tensors that have yet to be fetched from there
        self.generators: dict[str, Any] = {}  # the state's own, as JSON data, by key path
        self.frozen_bytes: dict[int, int] = {}  # by the id of each weight, since some are tied
        self.other_bytes = 0  # of the shards, and of the tensors that have been copied already
        # The objects that take their state with code of their own, each with the call that gives it to them.
        self.loads: dict[KeyPath, tuple[Any, Callable[[Any, Any], object]]] = {}
        self.latecomers: list[KeyPath] = []  # objects that were not in the state when it was given
        # By id: the value, which is kept so that the id stays its own, and its data.
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._open: set[int] = set()
        self._unmoved_slices: set[str] = set()
        self.may_put_off = False
        self._put_off: list[PutOff | None] = []
        self._blocks_by_id: dict[int, int] = {}  # for each container in those, its number there

    def save_all(self) -> dict[str, Any]:
        """The data lacks the rows of long lists until `rest()` has been called."""
        self.may_put_off = not self.is_trial
        try:
            paths = {name: KeyPath.of(name)._replace(in_object=name in self._others) for name in self.objects}
            data = {
                name: self.save(self.objects[name], paths[name])
                for name in sorted(paths, key=self._others.__contains__)
            }
        except RecursionError:
            raise TypeError("The state is nested too deeply to be saved.") from None
        self.notes.replaced = sorted(self.start.slices.keys() - self._unmoved_slices)
        return data

    def save(self, value: Any, path: KeyPath) -> Any:
        """Returns a value as plain data. One that is in the state twice is stored once."""
        if type(value) in PLAIN:
            return value
        if id(value) in self._blocks_by_id:  # a row that is in another place too
            self._save_now(self._blocks_by_id[id(value)])
        handler = self.handlers.of(value)
        if handler is None:
            raise not_data(value, path)
        if handler.is_object:
            self.notes.objects[path.text] = type(value).__name__
            self.needs_a_live_one(path.text, path)
        if id(value) in self._open:
            raise TypeError(f"{path} is a container that it is itself inside of. Leave that reference out.")
        if id(value) not in self._saved:
            self._open.add(id(value))
            self._saved[id(value)] = value, handler.save(value, path, self)
            self._open.remove(id(value))
        data = self._saved[id(value)][1]
        if handler.is_generator:
            self.generators[path.text] = data["value"]
        return data

    def save_into(
        self, data: Any, keys: Sequence[Any], items: Sequence[Any], path_of: Callable[[Any], KeyPath]
    ) -> None:
        """Saves many items into a list or a dict. Plain rows are only copied, so that a loop is not held up."""
        for start, part in rows.in_blocks(items):
            block, own_keys = self._copier.copy(part), keys[start : start + rows.BLOCK]
            if block and all(known.keys().isdisjoint(block.ids) for known in (self._saved, self._blocks_by_id)):
                self._blocks_by_id.update(dict.fromkeys(block.ids, len(self._put_off)))
                self._put_off.append(PutOff(block, part, data, own_keys, path_of))
            else:
                self._save_each(data, own_keys, part, path_of)

    def _save_each(
        self, data: Any, keys: Sequence[Any], items: Sequence[Any], path_of: Callable[[Any], KeyPath]
    ) -> None:
        for key, item in zip(keys, items, strict=True):
            data[key] = self.save(item, path_of(key))

    def _save_now(self, number: int) -> None:
        if put_off := self._put_off[number]:
            self._put_off[number] = None
            self._save_each(put_off.data, put_off.keys, put_off.live, put_off.path_of)

    def rest(self) -> Callable[[Callable[[Any], Any]], None]:
        """Returns what completes the data, on any thread, and passes each row through a function on the way."""
        waiting = [each._replace(live=()) for each in self._put_off if each]
        saver = Saver(self.handlers, {}, self.start)  # which keeps none of the live values alive
        saver.notes = self.notes

        def complete(clean: Callable[[Any], Any]) -> None:
            while waiting:
                each = waiting[-1]
                pairs = list(zip(each.keys, rows.read_block(each.block.pickled), strict=True))
                saved = clean([saver.save(item, each.path_of(key)) for key, item in pairs])
                for key, item in zip(each.keys, saved, strict=True):
                    each.data[key] = item
                waiting.pop()
                saver._saved.clear()

        return complete

    def first_shape(self, shape: tuple[int, ...], path: KeyPath) -> tuple[int, ...] | None:
        """Returns the shape that the value in this place had when the state was given."""
        if self.is_trial:
            self.start.shapes[path.text] = shape
        return self.start.shapes.get(path.text)

    def note_slice(self, value: Any, path: KeyPath) -> None:
        """Notes an array or a tensor that is part of a larger one."""
        if self.is_trial:
            self.start.slices[path.text] = value
        if self.start.slices.get(path.text) is value:
            self._unmoved_slices.add(path.text)

    def needs_a_live_one(self, known_by: str, path: KeyPath) -> None:
        """Notes a value that cannot be rebuilt from the files alone, in case the next run will begin without it."""
        if self.is_trial:
            self.start.objects.add(known_by)
        elif known_by not in self.start.objects and not path.in_object:
            self.latecomers.append(path)


class Restorer(_Walk):
    """Puts a saved state back in two steps: `plan` checks all that it can and changes nothing, and `apply` changes."""

    def __init__(
        self,
        handlers: Handlers,
        objects: Mapping[str, Any],
        start: Start,
        saved: Mapping[str, Any],
        *,
        is_undoing: bool,
    ) -> None:
        super().__init__(handlers, objects, start)
        self.is_undoing = is_undoing  # a key that has come since the state was given is deleted
        notes: Notes | None = getattr(saved, "notes", None)
        self._saved, self.has_notes, self.notes = saved, notes is not None, notes or Notes()
        self._held: Mapping[str, Any] = getattr(saved, "held", {})
        self.removed, self.shrunk = set(self.notes.removed), set(self.notes.shrunk)
        self.classes: dict[tuple[str, str], type] = {}  # those that have been looked up, by module and name
        self._reserved: dict[Hashable, object] = {}
        unmoved = start.slices.keys() - set(self.notes.replaced) if self.has_notes else ()
        self._own_slices = {*map(id, objects.values()), *(id(start.slices[path]) for path in unmoved)}
        self.copied_storages: dict[Any, Any] = {}  # `copy.deepcopy`'s memo, so that saved views stay views of one
        self._begin()

    def _begin(self) -> None:
        self.kept: list[str] = []
        self._claimed = dict(self._reserved)
        self._restored: dict[Hashable, tuple[Any, Any, Any]] = {}  # the saved value, the live one, the result
        self._loads: list[tuple[KeyPath, Callable[[], object]]] = []
        self._changes: list[Callable[[], object]] = []

    def plan(self) -> None:
        for name in [name for name in self.objects if name not in self._saved]:
            if not is_scaler(self.objects[name]):  # which the machine that saved may have had no need of
                raise Misfit(f"it has no {name!r}, only {', '.join(map(repr, self._saved))}")
        self.objects = {name: live for name, live in self.objects.items() if name in self._saved}
        self._plan_each()
        if any(self._claimed[memory] != source for memory, source in self._reserved.items()):
            self._begin()  # something was to be filled whose memory turned out to be a model's
            self._plan_each()

    def _plan_each(self) -> None:
        # Where two places share a value that was saved as two, the first is filled. A name's own value must be.
        for name, live in self.objects.items():
            if self.has_notes and type(live) in (dict, list):
                self._claimed.setdefault(id(live), id(self._saved[name]))

        def objects_first(name: str) -> tuple[bool, bool]:
            return not self.handlers.is_object(self.objects[name]), isinstance(self.objects[name], (dict, list))

        for name in sorted(self.objects, key=objects_first):
            live, path = self.objects[name], KeyPath.of(name)
            result = self.restore(live, self._saved[name], path)
            if result is not live and a_kind(result) == a_kind(live):
                raise Misfit(f"its {path.short} was saved apart from another name, whose object it now is")
            if result is not live:
                raise Misfit(f"its {path.short} is {a_kind(result)}, not {a_kind(live)}")

    def restore(self, live: Any, saved: Any, path: KeyPath) -> Any:
        """Returns what belongs in a place. That is `live`, if it can be filled with what was saved."""
        # What was saved once comes back once. But an object gets a copy, since it cannot wait for a filling.
        key = id(saved), path.in_object, path.is_lent
        earlier = self._restored.get(key)
        if earlier and (live is None or live is earlier[1]):
            return earlier[2]
        handler, content = self._handler_for(live, saved, path)
        if handler is None:
            return saved
        if handler.is_generator and path.text in self._held:
            if self._held[path.text] is None and handler.takes(live):
                self.kept.append(path.text)
                return live
            content = self._held[path.text] or content
        result = handler.restore(live, content, path, self)
        if type(saved) not in PLAIN:
            self._restored[key] = saved, live, result
        return result

    def _handler_for(self, live: Any, saved: Any, path: KeyPath) -> tuple[Handler | None, Any]:
        """Returns the handler that restores this place, and what it restores from. An object is never replaced."""
        own = self.handlers.of(live)
        tagged = self.handlers.named[saved.kind] if isinstance(saved, Pending) else None
        if tagged and tagged is own:
            return own, saved.content
        if tagged and tagged.is_object:
            raise no_object(path, tagged.name)
        if is_stateful(live):
            return self.handlers.of(live, untagged=True), saved
        if own and own.is_object:
            raise Misfit(f"its {path.short} is not the state of {a_kind(live)}")
        if path.text in self.notes.objects and not isinstance(live, dict):  # a dict takes it, for a look at it
            raise no_object(path, self.notes.objects[path.text])
        return (tagged, saved.content) if tagged else (self.handlers.of(saved), saved)

    def may_fill(self, path: KeyPath, memory: Hashable, source: object) -> bool:
        """Whether the live value here is to be filled. Two values that were saved apart never go into one memory."""
        return path.fills and self._claimed.setdefault(memory, source) == source

    def may_fill_slice(self, live: Any) -> bool:
        """Whether the run changed this part of a larger array in place.

        If it assigned something else instead, as in `run["best"] = data[7]`, filling would write over the data.
        """
        return id(live) in self._own_slices

    def reserve(self, memory: Hashable, source: object) -> None:
        """Says that an object will fill this memory itself."""
        self._reserved[memory] = source
        self._claimed.setdefault(memory, source)

    def load_later(self, path: KeyPath, load: Callable[..., object], *arguments: Any) -> None:
        """Plans a call that hands an object its state, which the object may refuse."""
        self._loads.append((path, partial(load, *arguments)))

    def change_later(self, change: Callable[..., object], *arguments: Any) -> None:
        """Plans a change that has been checked."""
        self._changes.append(partial(change, *arguments))

    def apply(self) -> None:
        # Objects go first: if one refuses its state, the lists and dicts are still as they were.
        for path, load in self._loads:
            try:
                load()
            except Misfit:
                raise
            except Exception as error:
                words = in_one_line(error)
                if is_out_of_memory(error):
                    raise MemoryError(words) from error
                raise Misfit(f"{path.short} refused its state ({type(error).__name__}: {words})") from error
        for change in self._changes:
            change()
        self.start.removed |= self.removed
