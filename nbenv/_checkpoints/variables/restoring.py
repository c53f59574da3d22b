"""Puts a record's changes back: in place what was changed in place, and by its name what was bound anew."""

import functools
import json
import sys
import weakref
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, repeat
from types import CellType, FunctionType
from typing import Any, NoReturn

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._checkpoints.state import class_handlers, global_rng, state, torch_handlers
from nbenv._checkpoints.state.pandas_handlers import is_table
from nbenv._checkpoints.state.state_errors import Misfit, a_kind
from nbenv._checkpoints.state.walk import PLAIN, Pending, is_stateful
from nbenv._checkpoints.variables import arrays, kinds
from nbenv._checkpoints.variables.frames import Scope
from nbenv._checkpoints.variables.kinds import WRAPPED, Content, Kind
from nbenv._checkpoints.variables.loop_variables import ITEMS, STREAM, Homes, Variables
from nbenv._checkpoints.variables.reach import GONE, Missing, Node, is_same
from nbenv._checkpoints.variables.recording import LEFT, SAME, Record, find_named

_NO_VALUE: Any = object()


class Restorer:
    """Puts one record back, once.

    Unless it `is_final`, code is still to run that makes what is missing. So that is passed over, nothing is unbound,
    and the record's arrays stay as they are for the next time.
    """

    def __init__(
        self, variables: Variables, record: Record, scopes: Sequence[Scope], homes: Homes | None, *, is_final: bool
    ) -> None:
        self._variables, self._homes, self._is_final = variables, homes, is_final
        self._record, self._leaves = json.loads(record.text), record.leaves
        self._entries = self._record["entries"]
        self._scopes = {scope.label: Node(scope, Kind.HOLDER, None, ("scope", scope.label)) for scope in scopes}
        for node in self._scopes.values():
            node.attributes = {}
        self._scopes |= variables.reach.scopes
        self._nodes: dict[int, Node] = {}
        self._values: dict[int, Any] = {}
        self._filled: list[Any] = []  # the optimizers and the loaders, which need more
        self._claimed: set[int] = set()  # the ids of the values from `_at` that have been filled
        self._is_mark = False
        self._goes_by_place = "jax" in sys.modules  # what is in a value's place now may be needed

    def restore(self, *, is_mark: bool = False, only: Collection[str] | None = None) -> None:
        """Also undoes each change that the record does not have. `only` limits it to some variables. Raises Misfit."""
        self._is_mark, self._goes_by_place = is_mark, self._goes_by_place or is_mark
        patches: dict[int, tuple[Node, dict[str, Any]]] = {}
        for patch in self._record["patches"]:
            try:
                node = self._target(patch)
            except Missing:
                if self._is_final and only is None and self._entries[patch["of"][0]][0] != "scope":
                    raise
            else:
                patches[id(node.value)] = node, patch
        others: list[tuple[Node, dict[str, Any]]] = [
            (node, {}) for key, node in self._variables.reach.nodes.items() if key not in patches
        ]
        for node, patch in (*patches.values(), *others):
            is_wanted = only is None or not node.parent or node.variable in only
            if is_wanted and not patch.get("left") and not self._variables.is_ignored(node):
                self._put_back(node, patch, is_mark, only)
        for value in self._filled:
            _settle(value)

    def handled_objects(self) -> dict[str, Any]:
        """Returns what a state has to restore, by name, and puts back what their own states leave out."""
        objects = {}
        for described in self._record["handled"]:
            try:
                value = objects[described["name"]] = self._value(described["of"])
            except Missing:
                if self._is_final:
                    raise
                continue
            if "training" in described:
                objects |= self._put_back_mid_step(value, described)
        return objects

    def _put_back_mid_step(self, model: Any, described: Mapping[str, Any]) -> dict[str, Any]:
        for layer, is_training in zip(model.modules(), described["training"], strict=False):
            layer.training = is_training
        shared = {}
        for number, parameter in enumerate(model.parameters()):
            parameter.grad, own = None, described["own"].get(str(number))
            if str(number) in described["shared"]:
                shared[str(number)] = parameter.grad = sys.modules["torch"].zeros_like(parameter)
            elif own and self._value(own).shape == parameter.shape:
                parameter.grad = self._value(own).to(parameter.device)
        return {f"{described['name']} gradients": shared} if shared else {}

    def _target(self, patch: Mapping[str, Any]) -> Node:
        node = self._node(patch["of"][0])
        while node.kind is Kind.WRAPPER:
            node = self._variables.reach.child(node, ("link", WRAPPED))
        if patch.get("was", node.type.__name__) != node.type.__name__:
            raise Misfit(f"its {node.name} is a {patch['was']}, not {a_kind(node.value)}")
        watch = self._variables.changes.watches.get(id(node.value))
        if watch and patch.get("form", watch.form) != watch.form:
            raise Misfit(f"its {node.name} has {patch['form']}, not {watch.form.removeprefix('the shape ')}")
        return node

    def _node(self, number: int) -> Node:
        if number not in self._nodes:
            tag, *rest = self._entries[number]
            if tag == "scope" and rest[0] not in self._scopes:
                raise Missing(f"it has the variables of a {rest[0]}, which is not there")
            reach = self._variables.reach
            self._nodes[number] = (
                self._scopes[rest[0]] if tag == "scope" else reach.child(self._node(rest[0]), (rest[1], rest[2]))
            )
        return self._nodes[number]

    def _put_back(self, node: Node, patch: Mapping[str, Any], is_mark: bool, only: Collection[str] | None) -> None:
        value, watch = node.value, self._variables.changes.watches.get(id(node.value))
        if "generator" in patch:
            state.revive(Pending(*patch["generator"]), value)
        elif patch.get("position", LEFT) != LEFT:
            _set_position(value, self._value(patch["position"]))
        elif patch.get("values", LEFT) != LEFT:
            if patch["device"]:
                value.data = value.data.to(torch_handlers.device_named(patch["device"]) or "cpu")
            values = state.revive(self._leaves[self._entries[patch["values"][0]][1]])
            arrays.fill(value, values.copy() if is_table(values) else values)
        elif "values" not in patch and watch and watch.is_array and watch.copy is not None and not is_mark:
            if watch.sum_up() != watch.total:
                arrays.fill(value, arrays.copy_of(watch.copy))
        elif patch.get("class", LEFT) != LEFT:
            value.__class__ = self._value(patch["class"])
        if watch and not is_mark and ("values" in patch or "data" in patch):
            watch.has_changed = True
        if node.kind in (Kind.HOLDER, Kind.ARRAY, Kind.CODE):
            self._put_back_attributes(node, patch, None if node.parent else only)
        if node.kind is Kind.HOLDER and node.content is not None:
            self._put_back_content(node, patch)

    def _put_back_attributes(self, node: Node, patch: Mapping[str, Any], only: Collection[str] | None) -> None:
        live, is_scope = kinds.attributes_of(node.value, node.kind), not node.parent
        if not patch and is_same(node.attributes, live):
            return
        wanted = {} if patch.get("whole") else dict(node.attributes)
        if is_scope and (node.step[1] not in self._variables.reach.scopes or not self._is_final or not patch):
            wanted = live | wanted
        for name in patch.get("deleted", ()) if self._is_final or not is_scope else ():
            wanted.pop(name, None)
        # A clock goes on from the present, unless the code has not set it yet.
        clocks = {name: each for name, each in patch.get("clocks", {}).items() if name not in live}
        for name, reference in {**patch.get("attributes", {}), **clocks}.items():
            is_optional = name in patch.get("temporaries", ()) or str(node.step[1]).startswith((ITEMS, STREAM))
            wanted[name] = self._slot(reference, live.get(name, _NO_VALUE), is_optional=is_optional or only is not None)
        if only is not None:
            wanted = {name: (wanted if name in only else live).get(name, _NO_VALUE) for name in {**live, **wanted}}
        ignored = self._variables.ignored if is_scope else ()
        self._set(node.value, live, {**wanted, **{name: live.get(name, _NO_VALUE) for name in ignored}})

    def _set(self, value: Any, live: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        wanted = {name: live.get(name, _NO_VALUE) if item is GONE else item for name, item in wanted.items()}
        changed = {name: item for name, item in wanted.items() if live.get(name, _NO_VALUE) is not item}
        changed = {name: item for name, item in changed.items() if item is not _NO_VALUE}
        deleted = [name for name in live if wanted.get(name, _NO_VALUE) is _NO_VALUE]
        if changed.get("grad") is not None and kinds.is_tensor(value):
            changed["grad"] = changed["grad"].to(value.device)
        if changed or deleted:
            kinds.set_attributes(value, changed, deleted)
        if kinds.is_optimizer(value) or (changed.get("_iterator") and kinds.is_loader(value)):
            self._filled.append(value)

    def _put_back_content(self, node: Node, patch: Mapping[str, Any]) -> None:
        live, saved = kinds.content_of(node.value, node.kind), patch.get("content")
        if saved == LEFT:
            return
        try:
            wanted = node.content if saved is None else self._content(saved, live, node.content)
        except Missing:
            if self._is_final:
                raise
            return
        if isinstance(wanted, dict) and isinstance(live, dict):
            wanted = {key: live.get(key, _NO_VALUE) if item is GONE else item for key, item in wanted.items()}
            wanted = {key: item for key, item in wanted.items() if item is not _NO_VALUE}
        elif any(item is GONE for item in wanted or ()):
            return
        if not is_same(live, wanted):
            kinds.set_content(node.value, wanted)
            if node.parent and kinds.is_optimizer(node.parent.value):
                self._filled.append(node.parent.value)

    def _slot(self, reference: Any, live: Any, *, is_optional: bool = False) -> Any:
        """Returns what belongs in a place. That is what is there now, if the record leaves it out."""
        if reference == LEFT:
            return live
        try:
            return self._value(reference, live)
        except Missing:
            if self._is_final and not is_optional:
                raise
            return live

    def _content(self, saved: Any, like: Content, before: Content = None) -> Content:
        if saved is None:
            return None
        if isinstance(saved, list):
            hints = like if self._goes_by_place and isinstance(like, list) else []
            return [self._value(each, hint) for each, hint in zip(saved, chain(hints, repeat(None)), strict=False)]
        if "leaf" in saved:
            return list(self._leaves[saved["leaf"]])
        keys: Any = self._content(saved["keys"], None)
        live = like if isinstance(like, dict) else {}
        if "deleted" not in saved:
            values: Any = self._content(
                saved["values"], [live.get(key) for key in keys] if self._goes_by_place else None
            )
            return dict(zip(keys, values, strict=True))
        assert isinstance(before, dict)
        content = {
            key: before.get(key, _NO_VALUE) if each == SAME else self._slot(each, live.get(key, _NO_VALUE))
            for key, each in zip(keys, saved["values"], strict=True)
        }
        deleted = set(map(self._value, saved["deleted"]))
        return content | {key: item for key, item in before.items() if key not in content and key not in deleted}

    def _value(self, reference: Any, like: Any = None) -> Any:
        """Returns an entry's value. `like` is what is in its place now, from which JAX's arrays take their devices."""
        if type(reference) in PLAIN:
            return reference
        [number] = reference
        if number not in self._values:
            known = len(self._values)
            try:
                self._values[number] = self._make(number, like)
            except Missing:
                while len(self._values) > known:  # they may hold this one, which is only half made
                    self._values.popitem()
                raise
        return self._values[number]

    def _make(self, number: int, like: Any) -> Any:
        match self._entries[number]:
            case ["old" | "scope", *_]:
                return self._node(number).value
            case ["leaf", leaf]:
                return state.revive(self._leaves[leaf], like if is_a(like, "jax", "Array") else None)
            case ["tuple", kind, items]:
                kind, hints = self._value(kind), list(like) if isinstance(like, tuple) else None
                base: Any = frozenset if issubclass(kind, frozenset) else tuple
                return base.__new__(kind, self._content(items, hints))
            case ["object", home, kind, attributes, content, maxlen]:
                return self._object(number, self._at(home), self._value(kind), (attributes, content, maxlen), like)
            case ["array", home, leaf, attributes, details]:
                return self._array(self._at(home), state.revive(self._leaves[leaf]), attributes, details)
            case ["present", attributes]:
                if like is None or like is _NO_VALUE:
                    raise Missing("a mark leaves a large value as it is, and there is none")
                kinds.set_attributes(like, attributes if kinds.is_parameter(like) else {}, [])
                return like
            case ["view", base, offset, shape, strides]:
                return arrays.view_of(self._value(base), offset, shape, strides)
            case ["generator", home, saved]:
                return state.revive(Pending(*saved), self._at(home))
            case ["positioned", home, position]:
                _set_position(iterator := self._required(home), self._value(position))
                return iterator
            case ["home", home, held]:
                value = self._values[number] = self._required(home)
                for reference in held:
                    self._slot(reference, None)
                return value
            case entry:
                return self._code(entry)

    def _code(self, entry: list[Any]) -> Any:
        found: Any = None
        match entry:
            case ["slice", *parts]:
                return slice(*map(self._value, parts))
            case ["weakref", target]:
                return weakref.ref(self._value(target))
            case ["method", owner, name]:
                return getattr(self._value(owner), name)
            case ["partial", function, arguments, keywords]:
                return functools.partial(self._value(function), *self._value(arguments), **self._value(keywords))
            case ["function", name, place, defaults, keywords]:
                alike = [each for each in self._variables.reach.codes if each[0].co_name == name]
                if place < len(alike):
                    code, namespace = alike[place]
                    found = FunctionType(code, namespace, None, self._value(defaults))
                    found.__kwdefaults__ = self._value(keywords)
            case ["module", name]:
                found = sys.modules.get(name)
            case ["named", module, name]:
                found = find_named(module, name)
            case ["class", module, name]:
                is_pythons = module.partition(".")[0] in sys.stdlib_module_names
                classes = () if is_pythons else class_handlers.classes_named(module, name)
                found = find_named(module, name) or next(iter(classes), None)
                found = CellType if (module, name) == ("builtins", "cell") else found
        if found is None:
            raise Missing(f"it needs {'.'.join(map(str, entry[1:3]))}, so define or import that before the loop")
        return found

    def _at(self, home: list[list[Any]] | None) -> Any:
        """Returns what the code between the loops has made in a place, or None."""
        node = self._homes.reach.scopes.get(home[0][1]) if home and self._homes else None
        if not (node and home and self._homes):
            return None
        try:
            for part, key in home[1:]:
                node = self._homes.reach.child(node, (part, key))
        except Missing:
            return None
        return None if self._variables.reach.node_of(node.value) else node.value

    def _required(self, home: list[list[Any]] | None) -> Any:
        if (value := self._at(home)) is None:
            name = ".".join(str(key) for _, key in (home or [])[1:])
            raise Missing(f"it has {name}, which the code before the inner loop has not made this time")
        return value

    def _is_free(self, value: Any) -> bool:
        """Whether a value from `_at` has not been filled for another entry, and takes it for this one."""
        is_free = id(value) not in self._claimed
        self._claimed.add(id(value))
        return is_free

    def _object(self, number: int, made: Any, kind: type, parts: tuple[Any, Any, int | None], like: Any) -> Any:
        attributes, content, maxlen = parts
        if made is None and self._is_mark and not self._variables.reach.node_of(like):
            made = like  # it has the large parts that the mark leaves out, and other values may be holding it
        is_alike = type(made).__name__ == kind.__name__ and getattr(made, "maxlen", None) == maxlen
        if not (is_alike and self._is_free(made)):
            if not kinds.can_be_made(kind):
                raise Missing(f"it has a {kind.__name__}, which the code before the inner loop has not made this time")
            made = kinds.make_empty(kind, maxlen)
        self._values[number] = made
        model = like if self._goes_by_place and type(like) is type(made) else made
        live, hints = kinds.attributes_of(made, Kind.HOLDER), kinds.attributes_of(model, Kind.HOLDER)
        wanted = {
            name: live.get(name, _NO_VALUE) if each == LEFT else self._value(each, hints.get(name))
            for name, each in attributes.items()
        }
        items = self._content(content, kinds.content_of(model, Kind.HOLDER))
        self._set(made, live, wanted)
        if items is not None:
            kinds.set_content(made, items)
        return made

    def _array(self, made: Any, values: Any, attributes: dict[str, Any], details: dict[str, Any] | None) -> Any:
        is_parameter = bool(details and details["is_parameter"])
        if _can_take(made, values) and kinds.is_parameter(made) == is_parameter and self._is_free(made):
            arrays.fill(made, values.copy() if is_table(values) else values)
        else:
            made = values if self._is_final else arrays.copy_of(values)
            if details:
                made = made.detach().to(torch_handlers.device_named(details["device"]) or "cpu")
                made = sys.modules["torch"].nn.Parameter(made, requires_grad=False) if is_parameter else made
        if attributes:
            wanted = {name: self._value(each) for name, each in attributes.items()}
            self._set(made, kinds.attributes_of(made, Kind.ARRAY), wanted)
        if details and details["awaited"]:
            made = made.detach().requires_grad_()
            made.register_hook(functools.partial(_refuse_backward, details["awaited"]))
            made = made.clone()
        return made


def _can_take(made: Any, values: Any) -> bool:
    """Whether an array that has just been made can be filled. A part of a larger one would write over that."""
    if is_table(made):
        return type(made) is type(values)
    if kinds.is_tensor(made) and kinds.is_tensor(values):
        is_own = made.is_leaf and (kinds.is_parameter(made) or not torch_handlers.is_slice(made))
    else:
        is_own = type(made) is type(values) and arrays.can_change(made) and getattr(made, "base", None) is None
    form = (
        [(getattr(each, "shape", None), getattr(each, "dtype", None)) for each in (made, values)] if is_own else [0, 1]
    )
    return form[0] == form[1]


def _refuse_backward(variable: str, gradient: object) -> NoReturn:
    raise NbenvError(
        f"`{variable}` came from a checkpoint without its graph, so this gradient would be wrong. Call backward() in "
        "the iteration that computes a loss, and let the gradients add up."
    )


def _set_position(iterator: Any, position: Any) -> None:
    (iterator.load_state_dict if is_stateful(iterator) else iterator.set_state)(position)


def _settle(value: Any) -> None:
    """Moves an optimizer's state to its weights' device, or starts the workers that a loader had kept."""
    if kinds.is_optimizer(value):
        for weight, values in value.state.items():
            for name, item in values.items() if kinds.is_tensor(weight) else ():
                if kinds.is_tensor(item) and item.ndim and item.device != weight.device:
                    values[name] = item.to(weight.device)
    elif value._iterator is None:  # starting them draws a seed, which the run has drawn already
        before, own = global_rng.capture(()), value.generator and value.generator.get_state()
        iter(value)
        global_rng.put_back(before)
        if value.generator:
            value.generator.set_state(own)
