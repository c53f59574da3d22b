"""The variables of one outermost loop, as they were when it began."""

import datetime
import io
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import islice
from pathlib import PurePath
from types import FunctionType
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a, namespace_of
from nbenv._base.words import MIB
from nbenv._checkpoints.state import read_only_weights
from nbenv._checkpoints.state.class_handlers import is_record
from nbenv._checkpoints.state.state_errors import a_kind
from nbenv._checkpoints.state.walk import PLAIN, is_stateful
from nbenv._checkpoints.variables import arrays, bytecode, kinds
from nbenv._checkpoints.variables.bytecode import Fate, For
from nbenv._checkpoints.variables.calls import GIVEN, Call
from nbenv._checkpoints.variables.frames import Scope, is_users_class, visible_variables
from nbenv._checkpoints.variables.kinds import Kind
from nbenv._checkpoints.variables.reach import Node, Reach
from nbenv._checkpoints.variables.stack import Stack
from nbenv._checkpoints.variables.switches import SWITCHES, EnvironmentVariables, Switches
from nbenv._checkpoints.variables.watches import Changes

GLOBALS, NAMED, ITEMS, STREAM = "globals", "state", "items", "stream"  # how the labels of scopes begin
_CLOCKS = (time.time, time.time_ns, time.monotonic, time.perf_counter, time.process_time, datetime.datetime.now)
_WORTH_FREEING = 32 * MIB
_MOST_TEXTS = 250


class Variables:
    """All that a loop's code can reach. `find` fills it, and the loop is then measured against that."""

    def __init__(self) -> None:
        self.ignored_ids: set[int] = set()
        self.reach, self.changes = Reach(follows_code=True, ignored=self.ignored_ids), Changes()
        self.ignored: set[str] = set()
        self.clocks: set[str] = set()
        # By id: what the named state holds, which is saved even if it stays the same, and its plain containers.
        self.always_saved: set[int] = set()
        self.named_containers: set[int] = set()
        self.with_state_dict: set[int] = set()  # the objects whose attributes cannot all be saved
        self._modules_loaded = len(sys.modules)

    def find(self, statements: Sequence[For], others: Iterable[Scope], ignore: Collection[str]) -> None:
        """Starts from the names in a loop's body, and from all the values of the other scopes."""
        stack, reach = Stack([statements], "an item"), self.reach
        self.ignore(ignore, statements)
        reach.add_scope(Scope(GLOBALS, statements[-1].frame.f_globals, ()))
        for statement in statements:
            frame, code = statement.frame, statement.flow.code
            reach.note_code(code, frame.f_globals)
            if (scope := stack.own[frame]) and scope.label not in reach.scopes:
                scope.names = {}
            if isinstance(statement, Call):
                given = {**statement.given.objects, **statement.given.saved}
                reach.add_variables(reach.add_scope(Scope(GIVEN, given)), [n for n in given if n not in self.ignored])
                if scope:  # none of its variables is the loop's
                    reach.add_scope(scope)
            for name in dict.fromkeys(name for each in statement.body for _, name in each.uses):
                if scope and (name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *scope.namespace)):
                    node = reach.add_scope(scope)
                elif scope and scope.namespace:  # as under `exec()` with two dicts
                    reach.add_variables(reach.add_scope(scope), [name])
                    node = reach.globals_node(frame.f_globals)
                else:
                    node = reach.globals_node(frame.f_globals)
                is_read = stack.fate(node.value, name) == "read"
                reach.add_variables(node, [name], are_read=is_read and name not in self.ignored)
            reach.add_hidden_uses(statement.body, frame.f_globals, scope)
            for instruction in statement.body:  # a function that the body defines may run at any later time
                if isinstance(instruction.argument, type(code)) and not instruction.argument.co_name.startswith("<"):
                    reach.add_code(instruction.argument, frame.f_globals)
        reach.walk()
        for scope in (*others, Switches(), EnvironmentVariables(code for code, _ in reach.codes)):
            reach.add_variables(reach.add_scope(scope), scope.read())
        reach.walk()

    def find_in(self, stack: Stack) -> None:
        """Adds the globals of the functions around an inner loop, in case only a library has led to those."""
        known = len(self.reach.nodes)
        for frame in stack.frames:
            if not any(code is frame.f_code for code, _ in self.reach.codes):
                self.reach.add_code(frame.f_code, frame.f_globals)
        self.reach.walk()
        if len(self.reach.nodes) > known:
            self.start_watching()

    def ignore(self, names: Collection[str], statements: Sequence[For]) -> None:
        self.ignored.update(names)
        for statement in statements if names else ():
            visible = visible_variables(statement.frame)
            for name in names:
                first, *rest = name.split(".")
                value = reduce(lambda owner, key: getattr(owner, key, None), rest, visible.get(first))
                if kinds.kind_of(value) not in (Kind.VALUE, Kind.TUPLE):
                    self.ignored_ids.add(id(value))

    def start_watching(self) -> None:
        """Sums up what may change in place. Raises NbenvError for what can be seen not to come back."""
        nodes, codes = list(self.reach.nodes.values()), self.reach.codes
        self.changes.watch(nodes, may_write_items=any(bytecode.may_write_items(code) for code, _ in codes))
        self.clocks = _clocks_in(codes)
        for node in nodes:
            if self._is_out_of_sight(node) and not self.falls_back_on_state_dict(node):
                raise refusal(node.name, node.value)

    def require_no_new_module(self) -> None:
        """Refuses a module with variables that the loop itself has imported, since they were not seen at its start."""
        if self._modules_loaded == len(sys.modules):
            return
        for module in self.reach.imported_modules():
            if _has_variables(vars(module)):
                raise NbenvError(
                    f"The loop imports {module.__name__}, so that module's variables cannot be followed. Add "
                    f"`import {module.__name__}` before the loop."
                )
        self._modules_loaded = len(sys.modules)

    def _is_out_of_sight(self, node: Node) -> bool:
        """Whether a value has a position or a content that the loop may change, and that nothing could put back."""
        if node.kind not in (Kind.ITERATOR, Kind.FILE, Kind.OUTSIDE, Kind.OPAQUE) or self.is_ignored(node):
            return False
        scope, *owners, _ = node.lineage()
        is_users_own = all(
            each.kind is not Kind.HOLDER or each.content is not None or is_users_class(each.type) for each in owners
        )
        if scope.step[1].startswith(ITEMS):
            return False
        if node.kind is Kind.FILE:
            is_used = not node.value.closed and (node.value.writable() or is_users_own)
            return is_used and not is_appending(node.value)
        if node.kind is Kind.OUTSIDE:
            return is_users_own
        return node.kind is Kind.ITERATOR or (is_users_own and self.changes.watches[id(node.value)].total is None)

    def is_ignored(self, node: Node) -> bool:
        return bool(self.ignored) and any(each.name in self.ignored for each in node.lineage()[1:])

    def falls_back_on_state_dict(self, node: Node) -> bool:
        """Has the nearest object around a value that cannot be saved give its `state_dict()`, if there is one."""
        for owner in reversed(node.lineage()):
            if owner.kind is Kind.HOLDER and has_own_state(owner.value):
                self.with_state_dict.add(id(owner.value))
                return True
        return False

    def save_always(self, node: Node, *, has_weights: bool, is_plain: bool = True) -> None:
        """Has the named state saved even where it stays the same, since the next run may begin with other values."""
        value = node.value
        if id(value) in self.always_saved or node.kind in (Kind.CODE, Kind.OUTPUT) or kinds.is_loader(value):
            return
        if read_only_weights.is_quantized(value):
            return
        if node.kind is Kind.HOLDER and has_own_state(value):
            self.with_state_dict.add(id(value))
            return
        is_container = type(value).__module__ in ("builtins", "collections") or is_record(type(value))
        is_plain = is_plain and (node.kind is not Kind.HOLDER or is_container or not node.parent)
        if is_plain or (has_weights and node.kind is not Kind.TUPLE):
            self.always_saved.add(id(value))
        if is_plain and node.parent:
            self.named_containers.add(id(value))
        for _, item in node.children():
            if (child := self.reach.nodes.get(id(item))) and (is_plain or child.parent is node):
                self.save_always(child, has_weights=has_weights, is_plain=is_plain)

    def fate(self, stack: Stack, scope: Scope, variable: str, *, goes_on: bool = False) -> Fate:
        if (id(scope.namespace), variable) in self.reach.read_by_functions:
            return "read"
        return stack.fate(scope, variable, goes_on=goes_on)

    def let_go(self, referred_to: Iterable[Node], stack: Stack) -> None:
        """Stops keeping large values alive that the loop has dropped unchanged, such as JAX's first weights."""
        nodes, watches = self.reach.nodes, self.changes.watches
        sizes = {
            key: arrays.size_of(node.value) for key, node in nodes.items() if node.kind in (Kind.ARRAY, Kind.VALUE)
        }
        if sum(sizes.values()) <= _WORTH_FREEING:
            return
        changed = [watch.node.value for watch in watches.values() if watch.has_changed]
        roots = [*(node.value for node in (*referred_to, *self.reach.scopes.values())), *stack.scopes, *changed]
        for is_thorough in (False, True):  # the first is quick, since it looks neither into data nor into what is new
            kept = _reachable(roots, nodes, is_thorough=is_thorough)
            if sum(size for key, size in sizes.items() if key not in kept) <= _WORTH_FREEING:
                return
        self.changes.wait()
        for key in nodes.keys() - kept:
            watches.pop(key, None)
            self.always_saved.discard(key)
            self.named_containers.discard(key)
        self.reach.forget([nodes[key] for key in nodes.keys() - kept])

    def tensors_in_training(self) -> list[Any]:
        """Lists the tensors that a save is likely to have: those that have changed, and what the optimizers hold."""
        watches = [watch for watch in self.changes.watches.values() if kinds.is_tensor(watch.node.value)]
        found = [watch.node.value for watch in watches if not watch.is_small and watch.look(is_thorough=False)]
        for optimizer in (node.value for node in self.reach.nodes.values() if kinds.is_optimizer(node.value)):
            groups = vars(optimizer).get("param_groups", ())
            weights = [each for group in groups for each in group["params"] if each.requires_grad]
            states = [item for values in vars(optimizer).get("state", {}).values() for item in values.values()]
            found += [*weights, *(each.grad for each in weights), *states]
        return list(filter(kinds.is_tensor, found))

    def sample_of_new_arrays(self, items: Any) -> list[float]:
        """Takes some values from the first arrays in an inner loop's items that its outer iteration has made."""
        reach = Reach(follows_code=False, ignored=self.reach.nodes.keys() | self.ignored_ids)
        reach.add_variables(reach.add_scope(Scope(ITEMS, {"items": items})), ["items"])
        reach.walk()
        values = (arrays.as_numpy(node.value) for node in reach.nodes.values() if node.kind is Kind.ARRAY)
        plain = (each for each in values if each is not None and each.dtype.kind in "biuf")
        return [float(number) for each in islice(plain, 4) for number in arrays.sample_of(each)]

    def texts(self) -> dict[str, str]:
        """Returns what may be a path, in the code and in the variables as they were, each by its name."""
        constants = (each for code, _ in self.reach.codes for each in code.co_consts if _may_be_a_path(each))
        found = {repr(each): each for each in islice(constants, _MOST_TEXTS)}
        holders = [node for node in self.reach.nodes.values() if node.kind in (Kind.HOLDER, Kind.CODE)]
        parts = ((node, step, value) for node in holders for step, value in node.children() if _may_be_a_path(value))
        for node, step, value in islice(parts, _MOST_TEXTS):
            if not self.is_ignored(child := Node(value, Kind.VALUE, node, step)):
                found.setdefault(child.name, str(value))
        return found

    def counts(self) -> dict[str, int]:
        """Returns the whole numbers and the lengths of the variables, and of the attributes of the user's objects."""
        nodes = [node for node in self.reach.nodes.values() if not node.parent or is_users_class(node.type)]
        owners: list[tuple[str, Mapping[str, Any]]]
        owners = [(node.name, node.attributes) for node in nodes[:_MOST_TEXTS] if node.step[1] != SWITCHES]
        owners += [  # these have no node
            (name, namespace_of(attributes[name]))
            for _, attributes in owners
            for name in self.ignored
            if name in attributes and is_users_class(type(attributes[name]))
        ]
        found = {}
        for owner, attributes in owners:
            for name, value in attributes.items():
                is_array = kinds.kind_of(value) is Kind.ARRAY and bool(getattr(value, "shape", None))
                if type(value) in (int, list, set, frozenset, dict) or is_array:
                    found[f"{owner}.{name}".lstrip(".")] = value if type(value) is int else len(value)
        return found

    def present_texts(self, stack: Stack) -> list[str]:
        scopes = (*(node.value for node in self.reach.scopes.values()), *stack.scopes)
        values = (value for scope in scopes for name, value in scope.read().items() if name not in self.ignored)
        return [str(value) for value in values if _may_be_a_path(value)][:_MOST_TEXTS]

    def by_name(self) -> dict[str, Any]:
        """Returns the present values of the variables that the loop's own code names."""
        scopes = [node.value for label, node in self.reach.scopes.items() if label.startswith((GLOBALS, "function"))]
        return {name: value for scope in scopes for name, value in scope.read().items() if name not in self.ignored}


class Homes:
    """Where the values are that an outer iteration has made, as an inner loop begins.

    A resume runs that code again. It then fills what the code has made, which a closure or a wrapper may be holding.
    """

    def __init__(self, variables: Variables, stack: Stack) -> None:
        self.reach, self.changes = Reach(follows_code=False, ignored=variables.ignored_ids), Changes()
        for scope in (*(node.value for node in variables.reach.scopes.values()), *stack.scopes):
            node = self.reach.add_scope(scope)
            self.reach.add_variables(node, list(node.attributes))
        self.reach.walk()
        new = (node for key, node in self.reach.nodes.items() if key not in variables.reach.nodes)
        self.changes.watch([node for node in new if node.kind is Kind.OPAQUE], may_write_items=False)

    def release(self) -> None:
        """Keeps the ways to the values, but keeps none alive that could be large."""
        for node in self.reach.nodes.values():
            node.attributes, node.content, node.links = {}, None, {}
            if node.kind in (Kind.HOLDER, Kind.TUPLE, Kind.ARRAY, Kind.VALUE, Kind.ITERATOR):
                node.value = None


def _reachable(roots: list[Any], known: Mapping[int, Node], *, is_thorough: bool) -> set[int]:
    waiting, seen = list(roots), set(map(id, roots))
    for value in waiting:
        kind = known[id(value)].kind if id(value) in known else kinds.kind_of(value)
        for _, item in Node(value, kind, None, ("", "")).children(of_data=is_thorough):
            if id(item) not in seen and type(item) not in PLAIN and (is_thorough or id(item) in known):
                seen.add(id(item))
                waiting.append(item)
    return seen


def _has_variables(namespace: dict[str, Any]) -> bool:
    """Whether a module holds a value that can change, or has a function that assigns to one of its names."""
    values = [value for name, value in namespace.items() if not name.startswith("__")]
    found = {kinds.kind_of(value) for value in values if type(value).__module__ not in ("typing", "__future__")}
    if found - {Kind.VALUE, Kind.TUPLE, Kind.CODE, Kind.OUTPUT, Kind.FIXED}:
        return True
    codes = [value.__code__ for value in values if type(value) is FunctionType and value.__globals__ is namespace]
    return any(action == "STORE" for code in codes for action, _ in bytecode.global_uses(code))


def _may_be_a_path(value: object) -> bool:
    return isinstance(value, PurePath) or (type(value) is str and 0 < len(value) < 256 and value.isprintable())


def has_own_state(value: object) -> bool:
    """Whether it has a `state_dict()`, and is none of the kinds whose attributes are known to say more."""
    is_known = is_a(value, "torch.nn", "Module") or kinds.is_optimizer(value) or kinds.is_loader(value)
    return hasattr(type(value), "state_dict") and is_stateful(value) and not is_known


def is_appending(file: Any) -> bool:
    """Whether it is an ordinary file that is open to append to."""
    raw = getattr(getattr(file, "buffer", file), "raw", file)
    return type(raw) is io.FileIO and not raw.closed and "a" in raw.mode and not isinstance(raw.name, int)


def _clocks_in(codes: Iterable[tuple[Any, Mapping[str, Any]]]) -> set[str]:
    """Names the variables that are only ever given the time."""
    verdicts: dict[str, bool] = {}
    for code, namespace in codes:
        for variable, call in bytecode.flow_of(code).stored_calls():
            function = namespace.get(call[0]) if call else None
            for name in call[1:]:
                is_class = function is datetime.datetime
                function = getattr(function, name, None) if is_class else namespace_of(function).get(name)
            verdicts[variable] = verdicts.get(variable, True) and callable(function) and function in _CLOCKS
    return {variable for variable, is_clock in verdicts.items() if is_clock}


def refusal(name: str, value: Any, way: str = "") -> NbenvError:
    """Says that a value cannot come back, and how to mend that. `way` leads to it through what the loop has made."""
    variable, kind, name = name.partition("[")[0], kinds.kind_of(value), name + way
    way_out = f'If the result does not depend on it, give loop() `ignore=["{variable}"]`.'
    if kind is Kind.FILE and hasattr(value, "name") and not value.closed and value.writable():
        return NbenvError(
            f"`{name}` is a file that a rerun would empty. Open it to append, as in "
            f'`open({str(value.name)!r}, "a")`, and a resume cuts it back to its length at the checkpoint. {way_out}'
        )
    if kind is Kind.ITERATOR or (kind is Kind.FILE and hasattr(value, "name") and not value.closed):
        return NbenvError(
            f"The loop draws from `{name}`, {a_kind(value)}, whose position cannot be saved. Loop over it, as in "
            f"`for item, other in env.loop(zip(items, {name})):`, with a generator that starts over if it may "
            f"run out. Or take its items from a list by a counter. {way_out}"
        )
    if read_only_weights.is_quantized(value):
        return NbenvError(
            f"The loop changes or copies a quantized weight in `{name.removesuffix(way)}`, which cannot be restored. "
            "Train an adapter instead, copy only its weights, and merge it after the loop."
        )
    if kind is Kind.OUTSIDE or kinds.is_database(value):
        return NbenvError(
            f"`{name}` is {a_kind(value)} ({type(value).__module__}), and what the loop writes to it cannot be saved. "
            f"Collect the results in a list or an array, and write them after the loop. {way_out}"
        )
    return NbenvError(
        f"`{name}` is {a_kind(value)} ({type(value).__module__}), which the loop may change, and which cannot be "
        "saved. Keep what the loop needs of it in numbers, lists or arrays, or in an object with `state_dict()` and "
        f"`load_state_dict()`. {way_out}"
    )
