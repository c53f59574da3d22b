"""Makes the values of a record's entries again, or finds them among those that the cells have made."""

import functools
import sys
import weakref
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from types import CellType, FunctionType, MethodType
from typing import Any, Literal, NoReturn

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._base.words import with_article
from nbenv._checkpoints.state import class_handlers, machine_parts, rows, state, torch_handlers
from nbenv._checkpoints.state.pandas_handlers import is_table
from nbenv._checkpoints.state.walk import PLAIN, Pending, is_stateful
from nbenv._checkpoints.variables import arrays, kinds, library_objects
from nbenv._checkpoints.variables.entries import LEFT, SAME, find_named
from nbenv._checkpoints.variables.frames import Scope
from nbenv._checkpoints.variables.kinds import Content, Kind
from nbenv._checkpoints.variables.loop_variables import Homes, Variables
from nbenv._checkpoints.variables.moving import Move
from nbenv._checkpoints.variables.reach import GONE, Missing, Node

# On the way to a checkpoint, code is still to run that makes what is missing. So that is passed over, nothing is
# unbound, and the record's arrays stay as they are for the next time.
Moment = Literal["at a mark", "on the way", "at the checkpoint"]
# By entry: the gradients and the optimizers' tensors that earlier restores of a record have made. The next fills them,
# so that no device holds two copies.
Made = weakref.WeakValueDictionary[int, Any]
NO_VALUE: Any = object()  # in a place that holds none


class Rebuilder:
    """Gives each entry's value once. One that the code between two loops has made again is filled in place."""

    def __init__(
        self,
        variables: Variables,
        entries: list[Any],
        leaves: list[Any],
        scopes: Sequence[Scope],
        homes: Homes | None,
        moment: Moment,
        made: Made,
        move: Move,
    ) -> None:
        self._move = move
        self._variables, self._entries, self._leaves, self._homes = variables, entries, leaves, homes
        self._is_mark, self._is_final = moment == "at a mark", moment == "at the checkpoint"
        self._scopes = {scope.label: Node(scope, Kind.HOLDER, None, ("scope", scope.label)) for scope in scopes}
        for node in self._scopes.values():
            node.attributes = {}
        self._scopes |= variables.reach.scopes
        self._nodes: dict[int, Node] = {}
        self._values: dict[int, Any] = {}
        self._containers: dict[int, list[Any]] = {}  # of each block of rows, by its entry
        self._storages: dict[Any, Any] = {}  # those that have been copied out of the file
        self._made, self._reusable = made, self._reusable_among(made)
        self._numbers_of_new: dict[int, int] = {}  # for the id of each tensor that it has made, the entry
        self._claimed: set[int] = set()  # the ids of the values from `_at` that have been filled
        self._goes_by_place = self._is_mark or move.has_moved or "jax" in sys.modules  # what is there now is needed
        self.filled: list[Any] = []  # the optimizers and the loaders, which need more

    def _reusable_among(self, made: Made) -> dict[int, Any]:
        """Leaves out those whose memory the code between the loops has given to another value."""
        homes = (self._at(entry[1]) for entry in self._entries if made and entry[0] == "array" and entry[1])
        old = (node.value for node in self._variables.reach.nodes.values() if made and node.kind is Kind.ARRAY)
        taken = {span[0] for each in chain(homes, old) if (span := arrays.span_of(each))}
        return {
            number: each for number, each in made.items() if (span := arrays.span_of(each)) and span[0] not in taken
        }

    def node(self, number: int) -> Node:
        if number not in self._nodes:
            tag, *rest = self._entries[number]
            if tag == "scope" and rest[0] not in self._scopes:
                raise Missing(f"it has the variables of {with_article(rest[0])}, which is not there")
            reach = self._variables.reach
            self._nodes[number] = (
                self._scopes[rest[0]] if tag == "scope" else reach.child(self.node(rest[0]), (rest[1], rest[2]))
            )
        return self._nodes[number]

    def items_of(self, data: Node, places: Any) -> list[Any]:
        """Returns some of the items that a long container had as the loop began: a stretch, or those of some keys."""
        content: Any = data.content
        is_a_stretch = isinstance(places, dict) and "from" in places
        keys: Any = (
            range(places["from"], places["from"] + places["count"]) if is_a_stretch else self.content(places, None)
        )
        try:
            items = [content[key] for key in keys]
        except (LookupError, TypeError):
            items = [None]
        if any(item is GONE or type(item) in PLAIN for item in items):
            raise Missing(f"it has items of {data.name} that are not there")
        return items

    def set_attributes(self, value: Any, live: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        wanted = {name: live.get(name, NO_VALUE) if item is GONE else item for name, item in wanted.items()}
        changed = {name: item for name, item in wanted.items() if live.get(name, NO_VALUE) is not item}
        changed = {name: item for name, item in changed.items() if item is not NO_VALUE}
        deleted = [name for name in live if wanted.get(name, NO_VALUE) is NO_VALUE]
        if changed.get("grad") is not None and kinds.is_tensor(value):
            gradient = changed["grad"]
            changed["grad"] = gradient.to(value.device, getattr(value, "grad_dtype", value.dtype))
            self.keep_for_the_next_restore(gradient, changed["grad"])
        if changed or deleted:
            kinds.set_attributes(value, changed, deleted)
        if kinds.is_optimizer(value) or (changed.get("_iterator") and kinds.is_loader(value)):
            self.filled.append(value)

    def values_so_far(self) -> list[Any]:
        return list(self._values.values())

    def slot(self, reference: Any, live: Any, *, is_optional: bool = False) -> Any:
        """Returns what belongs in a place. That is what is there now, if the record leaves it out."""
        if reference == LEFT:
            return live
        try:
            return self.value(reference, live)
        except Missing:
            if self._is_final and not is_optional:
                raise
            return live

    def content(self, saved: Any, like: Content, before: Content = None) -> Content:
        if saved is None:
            return None
        if isinstance(saved, list):
            hints = like if self._goes_by_place and isinstance(like, list) else []
            return [self.value(each, hint) for each, hint in zip(saved, chain(hints, repeat(None)), strict=False)]
        if "leaf" in saved:
            return list(self._leaves[saved["leaf"]])
        if "blocks" in saved:
            hints, items = like if isinstance(like, list) else [], list[Any]()
            for block in saved["blocks"]:
                own_hints = hints[len(items) : len(items) + rows.BLOCK]
                items += self.value([block]) if type(block) is int else self.content(block, own_hints) or []
            return items
        keys: Any = self.content(saved["keys"], None)
        live = like if isinstance(like, dict) else {}
        if "deleted" not in saved:
            values: Any = self.content(
                saved["values"], [live.get(key) for key in keys] if self._goes_by_place else None
            )
            return dict(zip(keys, values, strict=True))
        assert isinstance(before, dict)
        content = {
            key: before.get(key, NO_VALUE) if each == SAME else self.slot(each, live.get(key, NO_VALUE))
            for key, each in zip(keys, saved["values"], strict=True)
        }
        deleted = set(map(self.value, saved["deleted"]))
        return content | {key: item for key, item in before.items() if key not in content and key not in deleted}

    def value(self, reference: Any, like: Any = None) -> Any:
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
                    self._containers.pop(self._values.popitem()[0], None)
                raise
        value = self._values[number]
        if self._move.is_from_the_cpu and kinds.is_tensor(value) and self._has_new_memory(number):
            # There `x.cpu()` was `x` itself, so one tensor may now belong on two devices.
            return value.to(self._move.device_for("cpu", value, like) or "cpu")
        return value

    def _has_new_memory(self, number: int) -> bool:
        match self._entries[number]:
            case ["view", [base], *_]:
                return self._has_new_memory(base)
        return id(self._values[number]) in self._numbers_of_new and not kinds.is_parameter(self._values[number])

    def _make(self, number: int, like: Any) -> Any:
        match self._entries[number]:
            case ["old" | "scope", *_]:
                return self.node(number).value
            case ["leaf", leaf]:
                return state.revive(self._leaves[leaf], like if is_a(like, "jax", "Array") else None)
            case ["rows", leaf]:
                return rows.read_block(self._leaves[leaf].encode("latin-1"))
            case ["part", block, place]:
                if block not in self._containers:
                    self._containers[block] = rows.containers_in(self.value([block]))
                return self._containers[block][place]
            case ["picked", data, places]:
                return self.items_of(self.node(data), places)
            case ["number", value]:
                return value
            case ["id", value]:
                return id(self.value(value))
            case ["tuple", kind, items, attributes]:
                is_a_model = isinstance(like, tuple) and not self._is_an_old_row(like)
                kind, hints = self.value(kind), list(like) if is_a_model else None
                base: Any = kinds.native_base(kind) if issubclass(kind, tuple) else frozenset
                value = base.__new__(kind, self.content(items, hints))
                for name, each in attributes.items():
                    vars(value)[name] = self.value(each)
                return value
            case ["parts", parts]:
                return library_objects.put_together(self.value(parts))
            case ["object", home, kind, attributes, content, maxlen]:
                return self._object(number, self._at(home), self.value(kind), (attributes, content, maxlen), like)
            case ["array", home, leaf, attributes, details]:
                values = state.revive(self._leaves[leaf])
                return self._array(number, self._at(home), values, attributes, details, like)
            case ["empty", shape, dtype, requires_grad, is_parameter]:
                torch = sys.modules["torch"]
                empty = torch.empty(shape, dtype=self._leaves[dtype], device="meta")
                return torch.nn.Parameter(empty, requires_grad) if is_parameter else empty
            case ["quantized", home, fingerprint]:
                if fingerprint not in (None, torch_handlers.fingerprint(weight := self._required(home))):
                    raise Missing("it has other quantized weights than the code before the inner loop has loaded")
                return weight
            case ["present", attributes]:
                if like is None or like is NO_VALUE:
                    raise Missing("a mark leaves a large value as it is, and there is none")
                kinds.set_attributes(like, attributes if kinds.is_parameter(like) else {}, [])
                return like
            case ["objects", shape, items]:
                return sys.modules["numpy"].fromiter(self.content(items, None), object).reshape(shape)
            case ["numpy", tensor]:
                return self.value(tensor).numpy(force=True)
            case ["view", base, offset, shape, strides]:
                return arrays.view_of(self.value(base), offset, shape, strides)
            case ["generator", home, saved]:
                return state.revive(Pending(*saved), self._at(home))
            case ["positioned", home, position]:
                set_position(iterator := self._required(home), self.value(position))
                return iterator
            case ["home", home, held]:
                value = self._values[number] = self._required(home)
                for reference in held:
                    self.slot(reference, None)
                return value
            case entry:
                return self._code(entry)

    def _code(self, entry: list[Any]) -> Any:
        found: Any = None
        if entry[0] in ("module", "named", "class") and entry[1] not in sys.modules:
            self._variables.reach.import_as_the_code_will(entry[1])
        match entry:
            case ["slice", *parts]:
                return slice(*map(self.value, parts))
            case ["weakref", target]:
                return weakref.ref(self.value(target))
            case ["method", owner, name]:
                return getattr(self.value(owner), name)
            case ["method of the class", owner, name]:  # an attribute of that name may stand before it
                return MethodType(getattr(type(self.value(owner)), name), self.value(owner))
            case ["partial", function, arguments, keywords]:
                return functools.partial(self.value(function), *self.value(arguments), **self.value(keywords))
            case ["function", name, place, defaults, keywords]:
                alike = [each for each in self._variables.reach.codes if each[0].co_name == name]
                if place < len(alike):
                    code, namespace = alike[place]
                    found = FunctionType(code, namespace, None, self.value(defaults))
                    found.__kwdefaults__ = self.value(keywords)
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
                if self._is_an_old_row(node.value):
                    return None
                node = self._homes.reach.child(node, (part, key))
        except Missing:
            return None
        return None if self._variables.reach.node_of(node.value) else node.value

    def _is_an_old_row(self, value: Any) -> bool:
        """Whether it is an item of long data from before the loop, whose parts must not be filled for other values."""
        reach = self._variables.reach
        return id(value) in reach.ways_into_data() and id(value) not in reach.nodes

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
                saved = with_article(kind.__name__)
                raise Missing(f"it has {saved}, which the code before the inner loop has not made this time")
            made = kinds.make_empty(kind, maxlen)
        self._values[number] = made
        if (
            machine_parts.is_scaler(made)
            and vars(made).get("_enabled", attributes["_enabled"]) != attributes["_enabled"]
        ):
            return made
        switches = machine_parts.switches_of(made) if kinds.is_optimizer(made) else []
        is_a_model = self._goes_by_place and type(like) is type(made) and not self._is_an_old_row(like)
        model = like if is_a_model else made
        live, hints = kinds.attributes_of(made, Kind.HOLDER), kinds.attributes_of(model, Kind.HOLDER)
        wanted = {
            name: live.get(name, NO_VALUE)
            if each == LEFT or self._move.keeps(name, live, each)
            else self.value(each, hints.get(name))
            for name, each in attributes.items()
        }
        items = self.content(content, kinds.content_of(model, Kind.HOLDER))
        self.set_attributes(made, live, wanted)
        if items is not None:
            kinds.set_content(made, items)
        for number, own in enumerate(switches[: len(wanted.get("param_groups", ()))]):
            made.param_groups[number].update(own)
        return made

    def _array(
        self,
        number: int,
        at_home: Any,
        values: Any,
        attributes: dict[str, Any],
        details: dict[str, Any] | None,
        like: Any,
    ) -> Any:
        is_parameter = bool(details and details["is_parameter"])
        for made in (at_home, self._reusable.pop(number, None)):
            if _can_take(made, values) and kinds.is_parameter(made) == is_parameter and self._is_free(made):
                arrays.fill(made, values.copy() if is_table(values) else values)
                break
        else:
            if details:
                made = self._new_tensor(
                    values, self._move.device_for(details["device"], values, like), is_parameter=is_parameter
                )
                self._numbers_of_new[id(made)] = number
            else:
                made = values if self._is_final else arrays.copy_of(values)
        if attributes:
            wanted = {name: self.value(each) for name, each in attributes.items()}
            self.set_attributes(made, kinds.attributes_of(made, Kind.ARRAY), wanted)
        if details and details["awaited"]:
            made = made.detach().requires_grad_()
            made.register_hook(functools.partial(_refuse_backward, details["awaited"]))
            made = made.clone()
        return made

    def _new_tensor(self, values: Any, device: Any, *, is_parameter: bool) -> Any:
        made = torch_handlers.own_copy(values, device, self._storages).detach()
        return sys.modules["torch"].nn.Parameter(made, requires_grad=False) if is_parameter else made

    def keep_for_the_next_restore(self, tensor: Any, placed: Any) -> None:
        """Is told of a gradient or a part of an optimizer's state, and of its copy if it went to another device."""
        if (number := self._numbers_of_new.get(id(tensor))) is not None:
            self._made[number] = placed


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


def set_position(iterator: Any, position: Any) -> None:
    (iterator.load_state_dict if is_stateful(iterator) else iterator.set_state)(position)
