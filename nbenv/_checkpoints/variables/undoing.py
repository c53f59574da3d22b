"""Takes back what a run has done to its variables, so that its cell can be run again without those above it."""

import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from nbenv._base.modules import is_a
from nbenv._checkpoints.state import global_rng, state
from nbenv._checkpoints.state.walk import PLAIN, Pending
from nbenv._checkpoints.variables import arrays, kinds
from nbenv._checkpoints.variables.frames import Locals, Scope
from nbenv._checkpoints.variables.kinds import Kind
from nbenv._checkpoints.variables.loop_variables import ITEMS, Variables
from nbenv._checkpoints.variables.reach import GONE, Node, Step, is_same, value_at
from nbenv._checkpoints.variables.switches import Switches
from nbenv._checkpoints.variables.watches import Watch, optimizer_of, rate_of

_UNBOUND: Any = object()


class _Change(NamedTuple):
    variable: str
    find: Callable[[], Any]  # the value that has changed, or None if it is gone
    undo: Callable[[Any], bool]  # returns False if that cannot be done
    keep: Callable[[Any], Callable[[], None]]  # returns what makes the value again as it is now


class Stuck(NamedTuple):
    """A change that cannot be taken back, since it is not known how the value was before."""

    variable: str
    value: int | None  # the id of what has changed in place


class Undo:
    """The changes of a run that has ended. Each is taken back only if the user has not touched the value since.

    It keeps no model or array alive, and drops what it has of an object as soon as that is gone.
    """

    def __init__(self, variables: Variables, first_generators: dict[str, Any]) -> None:
        self._generators = first_generators, global_rng.capture()
        self._changes: dict[int, list[_Change]] = {}  # by the id of the nearest owner
        donated = [
            node
            for node in variables.reach.nodes.values()
            if is_a(node.value, "jax", "Array") and node.value.is_deleted()
        ]
        variables.reach.forget(donated)
        for node in variables.reach.nodes.values():
            if node.kind is Kind.OUTPUT or type(node.value) in (Locals, Switches) or variables.is_ignored(node):
                continue
            if not node.parent and not str(node.step[1]).startswith(ITEMS):
                self._note_variables(node, variables.ignored)
            elif node.parent:
                self._note_value(node, variables.changes.watches.get(id(node.value)))

    def apply(self, only: Collection[str] | None = None, redo: ExitStack | None = None) -> list[Stuck]:
        """Returns what is still as the run left it.

        Closing `redo` puts everything back as it was before this call.
        """
        found = [(change, change.find()) for changes in list(self._changes.values()) for change in changes]
        found = [(change, value) for change, value in found if only is None or change.variable in only]
        if redo is not None:
            redo.callback(global_rng.put_back, global_rng.capture())
            for change, value in (each for each in found if each[1] is not None):
                redo.callback(change.keep(value))
        stuck = [
            Stuck(change.variable, None if isinstance(value, Scope) else id(value))
            for change, value in found
            if value is not None and not change.undo(value)
        ]
        if global_rng.capture() == self._generators[1]:
            global_rng.put_back(self._generators[0])
        return stuck

    def _add(
        self, node: Node, variable: str, undo: Callable[[Any], bool], keep: Callable[[Any], Callable[[], None]]
    ) -> None:
        change = _Change(variable, _finder(node), undo, keep)
        for owner in reversed(node.lineage()[1:]):
            if id(owner.value) not in self._changes:
                try:
                    weakref.finalize(owner.value, _drop, weakref.ref(self), id(owner.value)).atexit = False
                except TypeError:  # a list or a dict cannot be followed
                    continue
            self._changes.setdefault(id(owner.value), []).append(change)
            return
        self._changes.setdefault(0, []).append(change)

    def _note_variables(self, node: Node, ignored: set[str]) -> None:
        left = node.value.read()
        for name in left.keys() - ignored:
            if (before := node.attributes.get(name, _UNBOUND)) is not left[name]:
                self._add(
                    node,
                    name,
                    _undoing_a_variable(name, before, _Stamp(left[name])),
                    partial(_keeping_a_variable, name),
                )

    def _note_value(self, node: Node, watch: Watch | None) -> None:
        value = node.value
        attributes, content = kinds.attributes_of(value, node.kind), kinds.content_of(value, node.kind)
        if not is_same(node.attributes, attributes):
            self._add(
                node,
                node.variable,
                _undoing_attributes(node.kind, node.attributes, attributes),
                partial(_keeping_attributes, node.kind),
            )
        if not is_same(node.content, content):
            self._add(
                node, node.variable, _undoing_content(node.content, _Stamp(value)), partial(_keeping_content, node.kind)
            )
        if watch and watch.rate is not None and (left := rate_of(value)) != watch.rate:
            self._add(node, node.variable, partial(_undo_a_rate, watch.rate, left), _keeping_a_rate)
        if watch and node.kind is not Kind.OPAQUE and watch.look(is_thorough=watch.copy is not None):
            self._add(
                node,
                node.variable,
                _undoing_values(value, node.kind, watch.copy),
                partial(_keeping_values, node.kind, watch.copy is not None),
            )


def _drop(reference: weakref.ref[Undo], key: int) -> None:
    if undo := reference():
        undo._changes.pop(key, None)


class _Stamp:
    """Recognises a value as the run left it, without keeping it alive."""

    def __init__(self, value: Any) -> None:
        self._outline, self._reference = _outline(value), None
        with suppress(TypeError):
            self._reference = weakref.ref(value)

    def fits(self, value: Any) -> bool:
        return _outline(value) == self._outline and (self._reference is None or self._reference() is value)


def _outline(value: Any) -> object:
    if type(value) in PLAIN:
        return type(value), repr(value)
    content = kinds.content_of(value, kinds.kind_of(value)) or ()
    return id(value), hash(tuple(map(id, content.values() if isinstance(content, dict) else content)))


def _finder(node: Node) -> Callable[[], Any]:
    """Returns what finds a value again. A list or a dict is kept alive only if no global variable leads to it."""
    value, (scope, *way) = node.value, node.lineage()
    if way:
        with suppress(TypeError):
            return weakref.ref(value)
    find = partial(_at_the_end_of, scope.value, [each.step for each in way], id(value))
    return find if type(scope.value) is not Locals and find() is value else lambda: value


def _at_the_end_of(value: Any, steps: list[Step], wanted: int) -> Any:
    value = value_at(value, steps)
    return value if id(value) == wanted else None


def _undoing_a_variable(name: str, before: Any, left: _Stamp) -> Callable[[Any], bool]:
    def undo(scope: Any) -> bool:
        if not left.fits(scope.namespace.get(name, _UNBOUND)):
            return True
        if before is not GONE:
            scope.write(*(({}, [name]) if before is _UNBOUND else ({name: before},)))
        return before is not GONE

    return undo


def _undoing_attributes(kind: Kind, before: dict[str, Any], now: dict[str, Any]) -> Callable[[Any], bool]:
    names = [name for name in {**before, **now} if before.get(name, _UNBOUND) is not now.get(name, _UNBOUND)]
    changes = {name: (before.get(name, _UNBOUND), _Stamp(now.get(name, _UNBOUND))) for name in names}

    def undo(value: Any) -> bool:
        live = kinds.attributes_of(value, kind)
        first = {name: was for name, (was, left) in changes.items() if left.fits(live.get(name, _UNBOUND))}
        known = {name: was for name, was in first.items() if was is not GONE and was is not _UNBOUND}
        kinds.set_attributes(value, known, [name for name, was in first.items() if was is _UNBOUND])
        return not any(was is GONE for was in first.values())

    return undo


def _undoing_content(before: Any, left: _Stamp) -> Callable[[Any], bool]:

    def undo(value: Any) -> bool:
        if not left.fits(value):
            return True
        if any(item is GONE for item in (before.values() if isinstance(before, dict) else before)):
            return False
        kinds.set_content(value, before)
        return True

    return undo


def _undoing_values(value: Any, kind: Kind, copy: Any) -> Callable[[Any], bool]:
    """For an array or a generator, and for data or a model of which there is only a sum."""

    def glance(value: Any) -> object:
        if kind is Kind.GENERATOR:
            return state.generator_as_data(value)
        return arrays.checksum(value, is_sampled=True) if kind is Kind.ARRAY else _outline(value)

    left = glance(value)

    def undo(value: Any) -> bool:
        if glance(value) != left:
            return True
        if copy is not None and kind is Kind.GENERATOR:
            state.revive(Pending(*copy), value)
        elif copy is not None:
            arrays.fill(value, arrays.copy_of(copy))
        return copy is not None

    return undo


def _undo_a_rate(before: float, left: float | None, model: Any) -> bool:
    """Keras's weights cannot be taken back, but its rate must be, or it would look like an edit."""
    if rate_of(model) == left:
        optimizer_of(model).learning_rate = before
    return True


def _keeping_a_rate(model: Any) -> Callable[[], None]:
    rate = rate_of(model)
    return (lambda: None) if rate is None else partial(setattr, optimizer_of(model), "learning_rate", rate)


def _keeping_a_variable(name: str, scope: Any) -> Callable[[], None]:
    is_bound = name in scope.namespace
    return partial(scope.write, {name: scope.namespace[name]} if is_bound else {}, [] if is_bound else [name])


def _keeping_attributes(kind: Kind, value: Any) -> Callable[[], None]:
    kept = kinds.attributes_of(value, kind)
    return lambda: kinds.set_attributes(value, kept, [*kinds.attributes_of(value, kind).keys() - kept.keys()])


def _keeping_content(kind: Kind, value: Any) -> Callable[[], None]:
    return partial(kinds.set_content, value, kinds.content_of(value, kind))


def _keeping_values(kind: Kind, can_be_undone: bool, value: Any) -> Callable[[], None]:
    if not can_be_undone:
        return lambda: None
    if kind is Kind.GENERATOR:
        return partial(state.revive, Pending(*state.generator_as_data(value)), value)
    return partial(arrays.fill, value, arrays.copy_of(value))
