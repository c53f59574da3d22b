"""Writes values as a table of entries, in which each refers to others by their numbers.

A value that was there when the loop began is only the way to it. Any other is written whole. No code is written: a
class or a function is only named.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from nbenv._base.modules import is_a, namespace_of
from nbenv._base.redaction import exported_secrets, without_exported_secrets
from nbenv._base.words import MIB
from nbenv._checkpoints.state import read_only_weights, rows, state, tensor_copies, torch_handlers
from nbenv._checkpoints.state.walk import PLAIN, are_plain, is_stateful
from nbenv._checkpoints.variables import arrays, kinds, library_objects
from nbenv._checkpoints.variables.blocks import Blocks
from nbenv._checkpoints.variables.kinds import Content, Kind
from nbenv._checkpoints.variables.loop_variables import (
    Homes,
    Variables,
    has_own_state,
    is_appending,
)
from nbenv._checkpoints.variables.reach import GONE, Node, is_same, may_be_an_id

SAME, LEFT = [-1], [-2]  # in place of a value: it is as the loop found it, or a resume leaves it as it is then
LARGE, TINY = MIB, 4096  # bytes of one variable
MANY = 256  # items
_LARGEST_MARK = 2 * MIB
_BYTES_OF_AN_ENTRY = 100  # which makes a limit on bytes one on time too
_HARMLESS_MODULES = ("math", "operator", "_operator", "collections", "types", "argparse", "uuid", "statistics")


@dataclass
class Record:
    """What a loop has changed, at one moment. Only the text and the leaves are stored."""

    text: str  # JSON
    leaves: list[Any]  # the arrays, and the other values that a state's handlers store
    size: int = 0
    names: list[str] = field(default_factory=list)  # of the variables that have changed, besides the temporaries
    left_out: list[str] = field(default_factory=list)  # the temporaries that are too large, or cannot be saved
    handled: dict[str, Any] = field(default_factory=dict)  # the objects that a state must save, by name
    files: list[Any] = field(default_factory=list)  # those that are open to append to
    awaiting_backward: set[str] = field(default_factory=set)
    old: list[Node] = field(default_factory=list)  # the values of the loop's start that it refers to
    copier: rows.Copier = field(default_factory=rows.Copier)
    loss_scales: list[float] = field(default_factory=list)  # which the gradients have been multiplied by
    gap: str | None = None  # a variable that the code after a loop reads, and that the record lacks


class Unsavable(Exception):
    def __init__(self, value: object) -> None:
        self.value, self.way = value, ""


class TooLarge(Exception):
    pass


def find_named(module: str, name: str) -> Any:
    """Returns a function or a class of a module that is loaded. Of Python's own, only harmless ones are given."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = namespace_of(found).get(part)
    found = found.__func__ if type(found) is staticmethod else found
    is_plain_class = isinstance(found, type) and (module == "builtins" or issubclass(found, (BaseException, tuple)))
    is_harmless = is_plain_class or module in _HARMLESS_MODULES
    return found if is_harmless or module.partition(".")[0] not in sys.stdlib_module_names else None


class Entries:
    """The table of one record, while it is being written."""

    def __init__(self, record: Record, variables: Variables, homes: Homes | None, *, is_mark: bool) -> None:
        self._record, self._variables, self._homes, self._is_mark = record, variables, homes, is_mark
        self.table: list[Any] = []
        self.old: dict[int, Node] = {}  # by the entry's number
        self.handled: list[tuple[int, str, Any]] = []  # what only a state can save, with its entry and its name
        self.variable = ""  # the one that is being written, unless that is a temporary
        self.has_left_out = False  # a part of it, for its size
        self._secrets = list(exported_secrets().values())
        self.has_secrets = bool(self._secrets)
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id: the entry's number, and the value, so the id stays its
        self._bases: dict[object, list[Any]] | None = None
        self._limit = float("inf")
        self._blocks = Blocks()

    def all_or_nothing(self, write: Callable[[], Any], limit: float, on_failure: Callable[[Exception], None]) -> Any:
        """Writes at most `limit` bytes. After a failure the record is as it was, and the result is LEFT."""
        record = self._record
        if self._is_mark:
            limit = min(limit, LARGE, max(TINY, _LARGEST_MARK - record.size))
        lists = (self.table, record.leaves, self.handled, record.files)
        lengths, size, known = list(map(len, lists)), record.size, len(self._numbers)
        self._limit = size + limit
        try:
            return write()
        except (Unsavable, TooLarge, RecursionError) as error:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            while len(self._numbers) > known:
                self.old.pop(self._numbers.popitem()[1][0], None)
            self._blocks.forget_from(len(self.table))
            record.size = size
            on_failure(Unsavable(error) if isinstance(error, RecursionError) else error)
            return LEFT
        finally:
            self._limit = float("inf")

    def reference(self, value: Any, *, may_be_left: bool = False) -> Any:
        """Returns a number or a text as it is, and for anything else the number of its entry, in a list."""
        if type(value) in PLAIN:
            if type(value) is not str:
                return self.add(["number", value]) if may_be_an_id(value) else value
            if len(value) < MANY and not (self.has_secrets and without_exported_secrets(value) != value):
                return value
            return self.add(["leaf", self.leaf(value)])
        if known := self._numbers.get(id(value)):
            return [known[0]]
        if (node := self._variables.reach.node_of(value)) and not self._is_written_anew(node):
            return self.add_old(node)
        if place := self._blocks.place_of(id(value)):
            return self.add(["part", *place], value)
        kind = Kind.OUTPUT if id(value) in self._variables.ignored_ids else kinds.kind_of(value)
        if may_be_left and (kind is Kind.OUTPUT or _has_no_content(value, kind)):
            return LEFT
        if kind is Kind.TUPLE:  # which exists only once its items do
            entry = ["tuple", self._class(type(value)), self.content(kinds.content_of(value, kind))]
            entry.append({name: self.reference(each) for name, each in namespace_of(value).items()})
            return [self._numbers[id(value)][0]] if id(value) in self._numbers else self.add(entry, value)
        reference = self.add(None, value)
        self.table[reference[0]] = self._entry(value, kind, reference[0])
        return reference

    def values_so_far(self) -> list[Any]:
        return [value for _, value in self._numbers.values()]

    def resolve_ids(self) -> None:
        """Has each number that is the `id()` of a known value refer to that value. It is called last."""
        for entry in self.table:
            if entry[0] == "number" and (known := self._numbers.get(entry[1])):
                entry[:] = "id", [known[0]]
            elif entry[0] == "number" and (node := self._variables.reach.nodes.get(entry[1])):
                entry[:] = "id", self.add_old(node)
            elif entry[0] == "number" and (place := self._blocks.place_of(entry[1])):
                entry[:] = "id", self.add(["part", *place])

    def _is_written_anew(self, node: Node) -> bool:
        """Whether a value that cannot be filled in place may be another in the next run."""
        variables = self._variables
        if node.kind not in (Kind.VALUE, Kind.TUPLE):
            return False
        if id(node.value) in variables.always_saved:
            return True
        if id(node.value) in variables.reach.nodes:
            return False
        owner = node.parent and node.parent.value
        watch = variables.changes.watches.get(id(owner))
        return id(owner) in variables.always_saved or bool(watch and watch.has_changed)

    def add(self, entry: Any, value: Any = None) -> list[int]:
        self._count(_BYTES_OF_AN_ENTRY)
        self.table.append(entry)
        if value is not None:
            self._numbers[id(value)] = len(self.table) - 1, value
        return [len(self.table) - 1]

    def add_old(self, node: Node) -> list[int]:
        # What is written anew has two entries, so the one for the way through it goes by its node.
        key = node if node.value is GONE or self._is_written_anew(node) else node.value
        if known := self._numbers.get(id(key)):
            return [known[0]]
        entry = ["old", self.add_old(node.parent)[0], *node.step] if node.parent else ["scope", node.step[1]]
        reference = self.add(entry, key)
        self.old[reference[0]] = node
        return reference

    def _count(self, size: int) -> None:
        self._record.size += size
        if self._record.size > self._limit:
            raise TooLarge

    def leaf(self, value: Any) -> int:
        self._count(
            8 * len(value) if type(value) is list else len(value) if type(value) is str else arrays.size_of(value)
        )
        is_shared = type(value) not in (list, str) and hasattr(value, "shape")
        self._record.leaves.append(arrays.copy_of(value) if self._is_mark and is_shared else value)
        return len(self._record.leaves) - 1

    def content(self, content: Content) -> Any:
        if isinstance(content, dict):
            return {"keys": self.content(list(content)), "values": self.content(list(content.values()))}
        if content and len(content) > MANY and are_plain(content) and not self._is_an_id(content[0]):
            return {"leaf": self.leaf(content)}
        self._count(8 * len(content or ()))
        try:
            if content and len(content) > MANY and self._is_mark:
                self._require_room_for(content)
            elif content and len(content) > MANY:
                return {"blocks": [self._block(items) for _, items in rows.in_blocks(content)]}
            return content and [self.reference(item) for item in content]
        except Unsavable as error:
            error.way = f"[...]{error.way}"
            raise

    def _require_room_for(self, items: list[Any]) -> None:
        """Raises TooLarge at once, where writing the items would in the end."""
        most = int(self._limit - self._record.size) // _BYTES_OF_AN_ENTRY if self._limit < float("inf") else len(items)
        if len(items) > most and PLAIN.isdisjoint(map(type, items[: most + 1])):
            raise TooLarge

    def _block(self, items: Sequence[Any]) -> Any:
        """Writes some of a long container's items: as picked from an old one, as plain rows, or one by one."""
        number = self._picked(items) if id(items[0]) in self._variables.reach.ways_into_data() else self.rows(items)
        return [self.reference(item) for item in items] if number is None else number

    def _picked(self, items: Sequence[Any]) -> int | None:
        """Writes only the items' places, if one long container had them all as the loop began."""
        reach, ways = self._variables.reach, self._variables.reach.ways_into_data()
        data, (_, start) = ways[id(items[0])]
        keys: Any = {"from": start, "count": len(items)}
        if not (isinstance(data.content, list) and is_same(data.content[start : start + len(items)], list(items))):
            found = filter(None, map(ways.get, map(id, items)))
            keys = [key for owner, (part, key) in found if owner is data and part == "item"]
            if len(keys) < len(items):
                return None
        one_of_each_class = map(reach.node_of, dict(zip(map(type, items), items, strict=True)).values())
        if any(node is None or self._is_written_anew(node) for node in one_of_each_class):
            return None
        self._count(8 * len(items))
        return self.add(["picked", self.add_old(data)[0], keys])[0]

    def rows(self, items: Sequence[Any], old: Set[int] = frozenset()) -> int | None:
        """Writes plain rows as one entry, and returns its number, unless anything else is known to hold a part.

        `old` has their ids if they were there as the loop began, and then only what they hold is meant.
        """
        block, variables = self._record.copier.copy(items), self._variables
        if block is None or any(secret.encode() in block.pickled for secret in self._secrets):
            return None
        new = block.ids - old if old else block.ids
        homes = self._homes.reach.nodes if self._homes else {}
        known = (self._numbers, self._blocks.by_id, variables.reach.nodes, variables.reach.ways_into_data(), homes)
        if not (variables.ignored_ids.isdisjoint(block.ids) and all(each.keys().isdisjoint(new) for each in known)):
            return None
        if any(self._is_an_id(each) or each in self._blocks.by_id or each in new for each in block.large_numbers):
            return None
        [number] = self.add(["rows", self.leaf(block.pickled.decode("latin-1"))])
        self._blocks.add(number, items, new)
        return number

    def values(self, array: Any) -> Any:
        """Writes what an array that was there before the loop now holds."""
        if is_a(array, "numpy", "ndarray") and array.dtype == object and not state.can_hold(array):
            return self.reference(array.copy())
        return self.add(["leaf", self.leaf(values_of(array))])

    def _is_an_id(self, value: object) -> bool:
        return type(value) is int and (value in self._variables.reach.nodes or value in self._numbers)

    def _class(self, kind: type) -> Any:
        if node := self._variables.reach.nodes.get(id(kind)):
            return self.add_old(node)
        if known := self._numbers.get(id(kind)):
            return [known[0]]
        if not _can_be_named(kind):
            raise Unsavable(kind)
        return self.add(["class", kind.__module__, kind.__qualname__], kind)

    def _home(self, value: Any) -> list[Any] | None:
        node = self._homes and self._homes.reach.nodes.get(id(value))
        return [each.step for each in node.lineage()] if node and node.type is type(value) else None

    def _entry(self, value: Any, kind: Kind, number: int) -> list[Any]:
        home = self._home(value)
        if self._is_mark and self._is_too_large_for_a_mark(value, kind):
            self.has_left_out = True
            return ["present", {"requires_grad": value.requires_grad} if kinds.is_parameter(value) else {}]
        if kind is Kind.VALUE and state.can_hold(value):
            return ["leaf", self.leaf(value)]
        if kind is Kind.ARRAY:
            return self._array(value, home)
        if kind is Kind.GENERATOR:
            return ["generator", home, generator_state(value)]
        if kind is Kind.HOLDER and (home or kinds.can_be_made(type(value))):
            return self._object(value, home, number)
        if type(value) is slice:
            return ["slice", *map(self.reference, (value.start, value.stop, value.step))]
        if kind is Kind.CODE and (entry := self._code(value, home)):
            return entry
        if kind is Kind.OPAQUE and not home and (parts := library_objects.take_apart(value)):
            return ["parts", self.reference(parts)]
        watch = self._homes and self._homes.changes.watches.get(id(value))
        is_moving = kind in (Kind.ITERATOR, Kind.OUTSIDE) or (kind is Kind.FILE and not is_appending(value))
        if home is None or is_moving or (watch and watch.look(is_thorough=True)):
            raise Unsavable(value)
        if kind is Kind.FILE:
            self._record.files.append(value)
        elif kind is Kind.HANDLED:
            self.handled.append((number, self.variable, value))
        elif kind is Kind.POSITIONED:
            return ["positioned", home, self.reference(position_of(value))]
        held = [self.reference(each, may_be_left=True) for each in kinds.links_of(value, kind).values()]
        return ["home", home, held]

    def _is_too_large_for_a_mark(self, value: Any, kind: Kind) -> bool:
        is_an_array = kind in (Kind.ARRAY, Kind.VALUE)
        is_large = is_an_array and self._record.size + arrays.size_of(value) > self._limit - TINY / 2
        return is_large or kinds.is_parameter(value) or kind is Kind.HANDLED

    def _object(self, value: Any, home: list[Any] | None, number: int) -> list[Any]:
        attributes = {}
        for name, item in kinds.attributes_of(value, Kind.HOLDER).items():
            try:
                is_left_out = self._is_mark and name == "state" and kinds.is_optimizer(value)
                attributes[name] = self.add(["present", {}]) if is_left_out else self.reference(item, may_be_left=True)
            except Unsavable as error:
                error.way = f".{name}{error.way}"
                if not (home and has_own_state(value) and error.value is item):
                    raise
                self.table[self._numbers[id(item)][0]] = ["home", None, []]
                attributes[name] = LEFT
                self.handled += [] if self._is_mark else [(number, self.variable, value)]
        content = self.content(kinds.content_of(value, Kind.HOLDER))
        maxlen = value.maxlen if is_a(value, "collections", "deque") else None
        return ["object", home, self._class(type(value)), attributes, content, maxlen]

    def _array(self, array: Any, home: list[Any] | None) -> list[Any]:
        if kinds.is_tensor(array) and array.is_meta:  # as an offloaded weight is
            return ["empty", list(array.shape), self.leaf(array.dtype), array.requires_grad, kinds.is_parameter(array)]
        if read_only_weights.is_quantized(array) and home:
            return [
                "quantized",
                home,
                None if read_only_weights.is_repacked(array) else torch_handlers.fingerprint(array),
            ]
        if is_a(array, "numpy.ma", "MaskedArray"):
            return ["parts", self.reference(library_objects.take_apart(array))]
        if is_a(array, "numpy", "ndarray") and array.dtype == object:
            return ["objects", list(array.shape), self.content(array.ravel().tolist())]
        if self._is_numpy_of_a_known_tensor(array):
            return ["numpy", self.reference(array.base)]
        span, is_parameter = arrays.span_of(array), kinds.is_parameter(array)
        if span and not is_parameter and not getattr(array, "requires_grad", False):
            for base, (_, start, end) in self._bases_of(span[0]):
                is_there = id(base) in self._numbers or id(base) in self._variables.reach.nodes
                if is_there and base is not array and start <= span[1] and span[2] <= end:
                    return ["view", self.reference(base), span[1] - start, list(array.shape), arrays.strides_of(array)]
        is_saved_as_it_lies = span and (not kinds.is_tensor(array) or tensor_copies.keeps_its_strides(array))
        if span and is_saved_as_it_lies and arrays.can_be_viewed(array) and len(self._bases_of(span[0])) < 8:
            self._bases_of(span[0]).append((array, span))
        if not kinds.is_tensor(array):
            return ["array", home, self.leaf(values_of(array)), {}, None]
        if type(array).__name__ not in ("Tensor", "Parameter"):
            raise Unsavable(array)
        is_awaited = bool(self.variable) and not self._is_mark and arrays.awaits_backward(array)
        if is_awaited:
            self._record.awaiting_backward.add(self.variable)
        attributes = {name: self.reference(item) for name, item in kinds.attributes_of(array, Kind.ARRAY).items()}
        details = {"device": str(array.device), "is_parameter": is_parameter, "awaited": is_awaited and self.variable}
        return ["array", home, self.leaf(values_of(array)), attributes, details]

    def _is_numpy_of_a_known_tensor(self, array: Any) -> bool:
        """Whether it is what `numpy()` gives for a tensor that was there before the loop, and so changes with that."""
        tensor = array.base if is_a(array, "numpy", "ndarray") else None
        span = arrays.span_of(tensor) if kinds.is_tensor(tensor) else None
        is_known = span and any(id(base) in self._variables.reach.nodes for base, _ in self._bases_of(span[0]))
        return bool(is_known) and array.__array_interface__ == array.base.numpy().__array_interface__

    def _bases_of(self, memory: object) -> list[Any]:
        """Lists the arrays in a piece of memory, so that another one there can come back as a view of them."""
        if self._bases is None:
            self._bases = {}
            for node in self._variables.reach.nodes.values():
                span = arrays.span_of(node.value) if node.kind is Kind.ARRAY else None
                if span and arrays.can_be_viewed(node.value):
                    self._bases.setdefault(span[0], []).append((node.value, span))
        return self._bases.setdefault(memory, [])

    def _code(self, value: Any, home: list[Any] | None) -> list[Any] | None:
        if isinstance(value, ModuleType):
            return ["module", value.__name__]
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if isinstance(module, str) and isinstance(name, str) and module != "__main__":
            for way in (name, value.__name__):  # torch's own functions belong to a class that it hides
                if find_named(module, way) is value:
                    return ["named", module, way]
        if isinstance(value, type):
            return ["class", module, name] if _can_be_named(value) else None
        if type(value) is weakref.ref:
            return None if value() is None else ["weakref", self.reference(value())]
        if type(value) is FunctionType and not value.__closure__:
            alike = [code for code, _ in self._variables.reach.codes if code.co_name == value.__code__.co_name]
            if places := [place for place, code in enumerate(alike) if code is value.__code__]:
                defaults = map(self.reference, (value.__defaults__, value.__kwdefaults__))
                return ["function", value.__code__.co_name, places[0], *defaults]
        if home:
            return None
        if type(value) is MethodType and getattr(type(value.__self__), value.__name__, None) is value.__func__:
            return ["method of the class", self.reference(value.__self__), value.__name__]
        if type(value) in (MethodType, BuiltinFunctionType) and _comes_from_the_class(value):
            return ["method", self.reference(value.__self__), value.__name__]
        if type(value) is functools.partial:
            return ["partial", *map(self.reference, (value.func, value.args, value.keywords))]
        return None


def _can_be_named(kind: type) -> bool:
    is_pythons = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not is_pythons or kind is CellType or find_named(kind.__module__, kind.__qualname__) is kind


def _comes_from_the_class(method: Any) -> bool:
    """Whether an object has this method from the start, and not as one of its attributes."""
    owner, name = method.__self__, method.__name__
    is_an_attribute = not isinstance(owner, type) and name in namespace_of(owner)
    return not is_an_attribute and bool(getattr(owner, name, None) == method)


def _has_no_content(value: Any, kind: Kind) -> bool:
    """Whether it is a tensor without values, as an offloaded weight is, or a grid of plots."""
    if kind is not Kind.ARRAY:
        return False
    if kinds.is_tensor(value):
        return bool(value.is_meta)
    is_of_objects = is_a(value, "numpy", "ndarray") and value.dtype == object and value.size > 0
    return is_of_objects and all(kinds.kind_of(item) is Kind.OUTPUT for item in value.flat)


def values_of(array: Any) -> Any:
    """Returns an array in a form that a state can hold, without its graph."""
    if kinds.is_tensor(array):
        values, plain = array.detach(), sys.modules["torch"].Tensor
        return values if type(values) is plain else values.as_subclass(plain)
    values = array.view(sys.modules["numpy"].ndarray) if is_a(array, "numpy", "memmap") else array
    if not state.can_hold(values):
        raise Unsavable(array)
    return values


def generator_state(generator: Any) -> Any:
    if not state.can_hold(generator):
        raise Unsavable(generator)
    return state.generator_as_data(generator)


def position_of(iterator: Any) -> Any:
    return iterator.state_dict() if is_stateful(iterator) else iterator.get_state()
