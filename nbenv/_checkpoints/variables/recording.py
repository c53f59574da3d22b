"""Writes down what a loop has changed. docs/checkpoint-reference.md describes the record.

A value that was there when the loop began goes by the way to it, and only its changes are written. Any other is
written whole. No code is written: a class or a function is only named.
"""

import functools
import json
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from nbenv._base.modules import is_a, namespace_of
from nbenv._base.redaction import exported_secrets, without_exported_secrets
from nbenv._base.words import MIB
from nbenv._checkpoints.state import state
from nbenv._checkpoints.state.walk import PLAIN, are_plain, is_stateful
from nbenv._checkpoints.variables import arrays, kinds
from nbenv._checkpoints.variables.frames import Scope
from nbenv._checkpoints.variables.kinds import Content, Kind
from nbenv._checkpoints.variables.loop_variables import (
    ITEMS,
    STREAM,
    Homes,
    Variables,
    has_own_state,
    is_appending,
    refusal,
)
from nbenv._checkpoints.variables.reach import GONE, Node, is_same
from nbenv._checkpoints.variables.stack import Stack

# A "mark" holds only the small values. It lets a resume run the code between two loops as it ran the first time.
Purpose = Literal["save", "save with temporaries", "mark", "mark at an end"]
SAME, LEFT = [-1], [-2]  # in place of a value: it is as the loop found it, or a resume leaves it as it is then
_LARGE, _TINY = MIB, 4096  # bytes of one variable
_LARGEST_MARK, _LARGEST_ITEMS, _MOST_TEMPORARIES = 2 * MIB, 16 * MIB, 100_000_000
_BYTES_OF_AN_ENTRY = 100  # which makes a limit on bytes one on time too
_MANY = 256  # items
_HARMLESS_MODULES = ("math", "operator", "_operator", "collections", "types", "argparse", "uuid", "statistics")


@dataclass
class Record:
    """What a loop has changed, at one moment. Only the text and the leaves are stored."""

    text: str  # JSON
    leaves: list[Any]  # the arrays, and the other values that a state's handlers store
    size: int = 0
    names: list[str] = field(default_factory=list)  # of the variables that have changed, besides the temporaries
    too_large: list[str] = field(default_factory=list)  # the temporaries that are left out for that
    handled: dict[str, Any] = field(default_factory=dict)  # the objects that a state must save, by name
    files: list[Any] = field(default_factory=list)  # those that are open to append to
    awaiting_backward: set[str] = field(default_factory=set)
    gap: str | None = None  # a variable that the code after this mark reads, and that the mark lacks


class _Unsavable(Exception):
    def __init__(self, value: object) -> None:
        self.value, self.way = value, ""


class _TooLarge(Exception):
    pass


def find_named(module: str, name: str) -> Any:
    """Returns a function or a class of a module that is loaded. Of Python's own, only harmless ones are given."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = namespace_of(found).get(part)
    is_harmless = module in _HARMLESS_MODULES or (module == "builtins" and isinstance(found, type))
    return found if is_harmless or module.partition(".")[0] not in sys.stdlib_module_names else None


class Recorder:
    """Makes one record."""

    def __init__(self, variables: Variables, stack: Stack, homes: Homes | None, purpose: Purpose) -> None:
        self._variables, self._stack, self._homes, self._purpose = variables, stack, homes, purpose
        self._is_mark, self._has_secrets = purpose.startswith("mark"), bool(exported_secrets())
        self._record = Record("", [])
        self._entries: list[Any] = []
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id: the entry's number, and the value, so the id stays its
        self._old: dict[int, Node] = {}  # by the entry's number
        self._patches: list[dict[str, Any]] = []
        self._handled: list[tuple[int, str, Any]] = []
        self._temporaries: list[tuple[str, Any, bool, dict[str, Any]]] = []
        self._patched_items: set[int] = set()
        self._bases: dict[object, list[Any]] | None = None
        self._has_left_out = False  # a part of the present variable, for its size
        self._limit, self._variable = float("inf"), ""

    def record(self) -> Record:
        """Raises NbenvError for a change that cannot be saved."""
        variables, record = self._variables, self._record
        if not self._is_mark:
            variables.changes.wait()
        scopes = variables.reach.scopes
        new = [Node(scope, Kind.HOLDER, None, ("scope", scope.label)) for scope in self._stack.scopes]
        for node in scopes.values():
            self._patch_scope(node, node.attributes)
        for node in new:
            if node.step[1] not in scopes:
                self._patch_scope(node, {})
        for node in list(variables.reach.nodes.values()):
            if node.parent and node.kind not in (Kind.VALUE, Kind.OUTPUT, Kind.FIXED):
                self._patch(node)
        self._add_temporaries()
        handled = [self._describe_handled(*each) for each in self._handled]
        names = [name for name in dict.fromkeys(record.names) if name]
        content = {"entries": self._entries, "patches": self._patches, "handled": handled}
        record.text, record.names = json.dumps(content, separators=(",", ":")), names
        variables.let_go(self._old.values())
        return record

    # The values that were there when the loop began

    def _patch_scope(self, node: Node, before: dict[str, Any]) -> None:
        scope: Scope = node.value
        now, changed = scope.read(), dict[str, Any]()
        patch: dict[str, Any] = {
            "of": self._add_old(node),
            "attributes": changed,
            "deleted": [n for n in before if n not in now],
        }
        self._patches.append(patch)
        for name, value in now.items():
            if before.get(name, GONE) is value:
                continue
            self._variable, changed[name] = name, LEFT
            if name in self._variables.ignored or not name.isidentifier():
                continue
            if scope.label.startswith((ITEMS, STREAM)):
                limit = _LARGEST_ITEMS if scope.label.startswith(ITEMS) else _LARGE
                changed[name] = self._attempt(value, limit, on_failure=lambda error: None)
            elif name in self._variables.clocks:
                patch.setdefault("clocks", {})[name] = self._attempt(value, _TINY, on_failure=lambda error: None)
            elif self._variables.fate(self._stack, scope, name) == "read":
                changed[name] = self._variable_that_is_read(scope, name, value)
            elif not self._is_mark:
                is_kept = self._variables.fate(self._stack, scope, name, goes_on=True) == "kept"
                self._temporaries.append((name, value, is_kept, patch))

    def _variable_that_is_read(self, scope: Scope, name: str, value: Any) -> Any:
        def fail(error: Exception) -> None:
            if self._purpose == "mark at an end":
                if isinstance(error, _Unsavable) or self._stack.is_about_to_return(scope):
                    self._record.gap = name
            elif (
                isinstance(error, _Unsavable) and self._variables.fate(self._stack, scope, name, goes_on=True) == "read"
            ):
                raise refusal(name + error.way, error.value) from None

        self._has_left_out = False
        reference = self._attempt(value, float("inf"), on_failure=fail)
        if self._has_left_out:
            fail(_TooLarge())
        if reference is not LEFT:
            self._record.names.append(name)
        return reference

    def _add_temporaries(self) -> None:
        """Adds the variables that the loop assigns before it reads them, as far as there is room."""
        room = _MOST_TEMPORARIES if self._purpose == "save with temporaries" else 0
        self._variable = ""
        for name, value, is_kept, patch in self._temporaries:
            before, failures = self._record.size, list[Exception]()
            reference = self._attempt(value, float("inf") if is_kept else max(room, _LARGE), on_failure=failures.append)
            room -= self._record.size - before
            patch["attributes"][name] = reference
            patch.setdefault("temporaries", []).append(name)
            if failures:
                del patch["attributes"][name]
                patch["deleted"].append(name)
                self._record.too_large += [name] if isinstance(failures[0], _TooLarge) else []

    def _patch(self, node: Node, *, is_whole: bool = False) -> None:
        """Writes the changes of one value. An item of data is written whole, since nothing is known of how it was."""
        variables, value = self._variables, node.value
        watch = variables.changes.watches.get(id(value))
        has_changed = is_whole or bool(watch and watch.look(is_thorough=not self._is_mark))
        is_named = id(value) in variables.always_saved
        attributes, content = kinds.attributes_of(value, node.kind), kinds.content_of(value, node.kind)
        has_other_parts = not (is_same(node.attributes, attributes) and is_same(node.content, content))
        is_handled = id(value) in variables.with_state_dict
        if node.kind is Kind.FILE and is_appending(value) and not variables.is_ignored(node):
            self._record.files.append(value)
        if not (has_changed or has_other_parts or is_named or is_handled or node.kind in _ALWAYS_WRITTEN):
            return
        if variables.is_ignored(node):
            self._patches.append({"of": self._add_old(node), "left": True})
            return
        self._variable = node.variable
        patch: dict[str, Any] = {"of": self._add_old(node), "was": node.type.__name__, "whole": is_whole}
        if self._is_mark and any(_is_weights(each) for each in node.lineage()):
            self._patches.append({**patch, "left": True})
            return
        if node.kind is Kind.OPAQUE and has_changed and not variables.falls_back_on_state_dict(node):
            raise refusal(node.name, value)
        if node.kind is Kind.GENERATOR:
            patch["generator"] = self._guarded(node, lambda: _generator_state(value))
        elif node.kind is Kind.POSITIONED:
            patch["position"] = self._slot(node, "", _position_of(value))
        elif node.kind is Kind.ARRAY and (has_changed or is_named) and arrays.can_change(value):
            patch["form"] = watch.form if watch else arrays.form_of(value)
            patch["values"] = self._guarded(node, lambda: self._add(["leaf", self._leaf(_values_of(value))]))
            patch["device"] = str(value.device) if kinds.is_tensor(value) and watch and watch.has_moved else None
        elif node.kind is Kind.HOLDER and type(value) is not node.type:  # as a lazy layer does at its first batch
            patch["class"] = self._slot(node, "", type(value))
        if node.is_data and (has_changed or is_named) and not self._is_mark:
            is_whole = patch["data"] = self._patch_items_of_data(node)
        before: Any = {} if patch["whole"] else node.attributes
        if changed := {name: item for name, item in attributes.items() if self._differs(node, before, name, item)}:
            patch["attributes"] = {name: self._slot(node, f".{name}", item) for name, item in changed.items()}
        if deleted := [name for name in before if name not in attributes]:
            patch["deleted"] = deleted
        if node.kind is Kind.HOLDER and content is not None:
            self._patch_content(node, content, patch, is_whole=is_whole)
        if has_changed or has_other_parts:
            self._record.names.append("" if node.lineage()[0].step[1].startswith(ITEMS) else node.variable)
        is_handled = id(value) in variables.with_state_dict or node.kind is Kind.HANDLED
        if is_handled and not self._is_mark:
            self._handled.append((patch["of"][0], node.name, value))
        if len(patch) > 3:
            self._patches.append(patch)

    def _patch_items_of_data(self, node: Node) -> bool:
        """Writes each item of a long container that something inside has changed. Returns whether tuples were met."""
        has_tuples = not node.has_places
        for _, item in node.children(of_data=True):
            if type(item) in PLAIN or id(item) in self._variables.reach.nodes or id(item) in self._patched_items:
                continue
            self._patched_items.add(id(item))
            child = self._variables.reach.node_of(item)
            if child and child.kind in (Kind.HOLDER, Kind.ARRAY, Kind.GENERATOR):
                self._patch(child, is_whole=True)
            has_tuples |= bool(child and child.kind is Kind.TUPLE)
        return has_tuples

    def _patch_content(self, node: Node, content: Content, patch: dict[str, Any], *, is_whole: bool) -> None:
        is_named = id(node.value) in self._variables.named_containers
        if not isinstance(content, dict) or is_whole or (len(content) > _MANY and are_plain(content.values())):
            if is_whole or is_named or not is_same(node.content, content):
                patch["content"] = self._guarded(node, lambda: self._content(content))
            return
        before: Any = node.content
        changed = {key for key, item in content.items() if self._differs(node, before, key, item)}
        if not changed and is_same(before, content):
            return

        def pairs() -> list[Any]:
            kept = [self._value(key) for key in content]
            gone = [self._value(key) for key in before if key not in content]
            return [kept, gone]

        if (keys := self._guarded(node, pairs)) is LEFT:
            patch["content"] = LEFT
            return
        values = [self._slot(node, f"[{_spell(k)}]", item) if k in changed else SAME for k, item in content.items()]
        patch["content"] = {"keys": keys[0], "values": values, "deleted": keys[1]}

    def _differs(self, node: Node, before: dict[Any, Any], key: Any, item: Any) -> bool:
        variables = self._variables
        if before.get(key, GONE) is not item or id(node.value) in variables.named_containers:
            return True
        return id(item) in variables.always_saved and variables.reach.nodes[id(item)].kind is Kind.VALUE

    def _slot(self, node: Node, step: str, value: Any) -> Any:
        if type(value) in PLAIN and not self._has_secrets and not self._variables.ignored:
            return value
        if self._variables.ignored and node.name + step in self._variables.ignored:
            return LEFT
        return self._guarded(node, lambda: self._value(value, may_be_left=True), step)

    def _guarded(self, node: Node, write: Callable[[], Any], step: str = "") -> Any:
        """Writes a part of a value that was there, and refuses the loop if that cannot be done."""

        def fail(error: Exception) -> None:
            if not isinstance(error, _Unsavable) or self._variables.falls_back_on_state_dict(node):
                return
            if self._purpose != "mark at an end":
                raise refusal(node.name + step + error.way, error.value) from None
            self._record.gap = node.name

        return self._all_or_nothing(write, float("inf"), fail)

    def _attempt(self, value: Any, limit: float, *, on_failure: Callable[[Exception], None]) -> Any:
        return self._all_or_nothing(lambda: self._value(value, may_be_left=True), limit, on_failure)

    def _all_or_nothing(self, write: Callable[[], Any], limit: float, on_failure: Callable[[Exception], None]) -> Any:
        """Writes at most `limit` bytes. After a failure the record is as it was, and the result is LEFT."""
        record = self._record
        if self._is_mark:
            limit = min(limit, _LARGE, max(_TINY, _LARGEST_MARK - record.size))
        lists = (self._entries, record.leaves, self._handled, record.files)
        lengths, size, known = list(map(len, lists)), record.size, len(self._numbers)
        self._limit = size + limit
        try:
            return write()
        except (_Unsavable, _TooLarge, RecursionError) as error:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            while len(self._numbers) > known:
                self._old.pop(self._numbers.popitem()[1][0], None)
            record.size = size
            on_failure(_Unsavable(error) if isinstance(error, RecursionError) else error)
            return LEFT
        finally:
            self._limit = float("inf")

    def _describe_handled(self, number: int, name: str, value: Any) -> dict[str, Any]:
        named = self._variables.reach.scopes.get("state")
        given = [key for key, each in named.value.read().items() if each is value] if named else []
        name = given[0] if given else f"{name} ({number})"
        self._record.handled[name] = value
        described: dict[str, Any] = {"of": [number], "name": name}
        if is_a(value, "torch.nn", "Module"):
            described["training"] = [layer.training for layer in value.modules()]
            gradients = {str(n): each.grad for n, each in enumerate(value.parameters()) if each.grad is not None}
            shared = {key: each for key, each in gradients.items() if hasattr(each, "to_local")}
            described["shared"] = list(shared)
            described["own"] = {key: self._value(each) for key, each in gradients.items() if key not in shared}
            if shared:
                self._record.handled[f"{name} gradients"] = shared
        return described

    # Any value

    def _value(self, value: Any, *, may_be_left: bool = False) -> Any:
        """Returns a number or a text as it is, and for anything else the number of its entry, in a list."""
        if type(value) in PLAIN:
            if type(value) is not str:
                return value
            if len(value) < _MANY and not (self._has_secrets and without_exported_secrets(value) != value):
                return value
            return self._add(["leaf", self._leaf(value)])
        if known := self._numbers.get(id(value)):
            return [known[0]]
        if (node := self._variables.reach.node_of(value)) and not self._is_written_anew(node):
            return self._add_old(node)
        kind = Kind.OUTPUT if id(value) in self._variables.ignored_ids else kinds.kind_of(value)
        if kind is Kind.OUTPUT and may_be_left:
            return LEFT
        if kind is Kind.TUPLE:  # which exists only once its items do
            entry = ["tuple", self._class(type(value)), self._content(kinds.content_of(value, kind))]
            return [self._numbers[id(value)][0]] if id(value) in self._numbers else self._add(entry, value)
        reference = self._add(None, value)
        self._entries[reference[0]] = self._entry(value, kind, reference[0])
        return reference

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

    def _add(self, entry: Any, value: Any = None) -> list[int]:
        self._count(_BYTES_OF_AN_ENTRY)
        self._entries.append(entry)
        if value is not None:
            self._numbers[id(value)] = len(self._entries) - 1, value
        return [len(self._entries) - 1]

    def _add_old(self, node: Node) -> list[int]:
        # What is written anew has two entries, so the one for the way through it goes by its node.
        key = node if node.value is GONE or self._is_written_anew(node) else node.value
        if known := self._numbers.get(id(key)):
            return [known[0]]
        entry = ["old", self._add_old(node.parent)[0], *node.step] if node.parent else ["scope", node.step[1]]
        reference = self._add(entry, key)
        self._old[reference[0]] = node
        return reference

    def _count(self, size: int) -> None:
        self._record.size += size
        if self._record.size > self._limit:
            raise _TooLarge

    def _leaf(self, value: Any) -> int:
        self._count(
            8 * len(value) if type(value) is list else len(value) if type(value) is str else arrays.size_of(value)
        )
        is_shared = type(value) not in (list, str) and hasattr(value, "shape")
        self._record.leaves.append(arrays.copy_of(value) if self._is_mark and is_shared else value)
        return len(self._record.leaves) - 1

    def _content(self, content: Content) -> Any:
        if isinstance(content, dict):
            return {"keys": self._content(list(content)), "values": self._content(list(content.values()))}
        if content and len(content) > _MANY and are_plain(content):
            return {"leaf": self._leaf(content)}
        self._count(8 * len(content or ()))
        return content and [self._value(item) for item in content]

    def _class(self, kind: type) -> Any:
        if node := self._variables.reach.nodes.get(id(kind)):
            return self._add_old(node)
        if known := self._numbers.get(id(kind)):
            return [known[0]]
        return self._add(["class", kind.__module__, kind.__qualname__], kind)

    def _home(self, value: Any) -> list[Any] | None:
        node = self._homes and self._homes.reach.nodes.get(id(value))
        return [each.step for each in node.lineage()] if node and node.type is type(value) else None

    def _entry(self, value: Any, kind: Kind, number: int) -> list[Any]:
        home = self._home(value)
        if self._is_mark and self._is_too_large_for_a_mark(value, kind):
            self._has_left_out = True
            return ["present", {"requires_grad": value.requires_grad} if kinds.is_parameter(value) else {}]
        if kind is Kind.VALUE and state.can_hold(value):
            return ["leaf", self._leaf(value)]
        if kind is Kind.ARRAY:
            return self._array(value, home)
        if kind is Kind.GENERATOR:
            return ["generator", home, _generator_state(value)]
        if kind is Kind.HOLDER and (home or kinds.can_be_made(type(value))):
            return self._object(value, home, number)
        if type(value) is slice:
            return ["slice", *map(self._value, (value.start, value.stop, value.step))]
        if kind is Kind.CODE and (entry := self._code(value, home)):
            return entry
        watch = self._homes and self._homes.changes.watches.get(id(value))
        is_moving = kind is Kind.ITERATOR or (kind is Kind.FILE and not is_appending(value))
        if home is None or is_moving or (watch and watch.look(is_thorough=True)):
            raise _Unsavable(value)
        if kind is Kind.FILE:
            self._record.files.append(value)
        elif kind is Kind.HANDLED:
            self._handled.append((number, self._variable, value))
        elif kind is Kind.POSITIONED:
            return ["positioned", home, self._value(_position_of(value))]
        held = [self._value(each, may_be_left=True) for each in kinds.links_of(value, kind).values()]
        return ["home", home, held]

    def _is_too_large_for_a_mark(self, value: Any, kind: Kind) -> bool:
        is_an_array = kind in (Kind.ARRAY, Kind.VALUE)
        is_large = is_an_array and self._record.size + arrays.size_of(value) > self._limit - _TINY / 2
        return is_large or kinds.is_parameter(value) or kind is Kind.HANDLED

    def _object(self, value: Any, home: list[Any] | None, number: int) -> list[Any]:
        attributes = {}
        for name, item in kinds.attributes_of(value, Kind.HOLDER).items():
            try:
                is_left_out = self._is_mark and name == "state" and kinds.is_optimizer(value)
                attributes[name] = self._add(["present", {}]) if is_left_out else self._value(item, may_be_left=True)
            except _Unsavable as error:
                error.way = f".{name}{error.way}"
                if not (home and has_own_state(value) and error.value is item):
                    raise
                self._entries[self._numbers[id(item)][0]] = ["home", None, []]
                attributes[name] = LEFT
                self._handled += [] if self._is_mark else [(number, self._variable, value)]
        content = self._content(kinds.content_of(value, Kind.HOLDER))
        maxlen = value.maxlen if is_a(value, "collections", "deque") else None
        return ["object", home, self._class(type(value)), attributes, content, maxlen]

    def _array(self, array: Any, home: list[Any] | None) -> list[Any]:
        span, is_parameter = arrays.span_of(array), kinds.is_parameter(array)
        if span and not is_parameter and not getattr(array, "requires_grad", False):
            for base, (_, start, end) in self._bases_of(span[0]):
                is_there = id(base) in self._numbers or id(base) in self._variables.reach.nodes
                if is_there and base is not array and start <= span[1] and span[2] <= end:
                    return ["view", self._value(base), span[1] - start, list(array.shape), arrays.strides_of(array)]
        if span and arrays.can_be_viewed(array) and len(self._bases_of(span[0])) < 8:
            self._bases_of(span[0]).append((array, span))
        if not kinds.is_tensor(array):
            return ["array", home, self._leaf(_values_of(array)), {}, None]
        if type(array).__name__ not in ("Tensor", "Parameter"):
            raise _Unsavable(array)
        is_awaited = bool(self._variable) and not self._is_mark and arrays.awaits_backward(array)
        if is_awaited:
            self._record.awaiting_backward.add(self._variable)
        attributes = {name: self._value(item) for name, item in kinds.attributes_of(array, Kind.ARRAY).items()}
        details = {"device": str(array.device), "is_parameter": is_parameter, "awaited": is_awaited and self._variable}
        return ["array", home, self._leaf(_values_of(array)), attributes, details]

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
            return None if module in sys.stdlib_module_names else ["class", module, name]
        if type(value) is weakref.ref:
            return None if value() is None else ["weakref", self._value(value())]
        if home:
            return None
        if type(value) in (MethodType, BuiltinFunctionType) and getattr(value.__self__, value.__name__, None) == value:
            return ["method", self._value(value.__self__), value.__name__]
        if type(value) is functools.partial:
            return ["partial", *map(self._value, (value.func, value.args, value.keywords))]
        if type(value) is FunctionType and not value.__closure__:
            alike = [code for code, _ in self._variables.reach.codes if code.co_name == value.__code__.co_name]
            if places := [place for place, code in enumerate(alike) if code is value.__code__]:
                defaults = map(self._value, (value.__defaults__, value.__kwdefaults__))
                return ["function", value.__code__.co_name, places[0], *defaults]
        return None


# The next run may begin with another seed, or at another position.
_ALWAYS_WRITTEN = (Kind.GENERATOR, Kind.POSITIONED)


def _is_weights(node: Node) -> bool:
    is_state = node.parent and node.step[1] == "state" and kinds.is_optimizer(node.parent.value)
    return bool(is_state) or kinds.is_parameter(node.value)


def _values_of(array: Any) -> Any:
    """Returns an array in a form that a state can hold, without its graph, and without the rest of a larger one."""
    if kinds.is_tensor(array):
        values, plain = array.detach(), sys.modules["torch"].Tensor
        values = values if type(values) is plain else values.as_subclass(plain)
        is_part = arrays.span_of(values) and values.untyped_storage().nbytes() > 2 * values.nbytes
        return values.clone() if is_part else values
    values = array.view(sys.modules["numpy"].ndarray) if is_a(array, "numpy", "memmap") else array
    if not state.can_hold(values):
        raise _Unsavable(array)
    return values


def _generator_state(generator: Any) -> Any:
    if not state.can_hold(generator):
        raise _Unsavable(generator)
    return state.generator_as_data(generator)


def _position_of(iterator: Any) -> Any:
    return iterator.state_dict() if is_stateful(iterator) else iterator.get_state()


def _spell(key: object) -> str:
    return repr(key) if type(key) in PLAIN else "..."
