"""Handlers for the user's own classes: named tuples, enums, dataclasses, and objects with a `state_dict()`.

A file only names the class. It is looked for among those that are defined, and is neither imported nor called.
"""

import dataclasses
import enum
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from nbenv._base.log import log_failure
from nbenv._base.modules import namespace_of
from nbenv._base.words import with_article
from nbenv._checkpoints.ranks import process_group
from nbenv._checkpoints.state.key_paths import KeyPath
from nbenv._checkpoints.state.python_handlers import lacks_its_factory, may_fill
from nbenv._checkpoints.state.state_errors import Misfit, require_same_names
from nbenv._checkpoints.state.walk import Handler, Pending, Restorer, Saver, are_plain, is_stateful

STATE_DICT = ".state_dict()"


def _name_of(value: object) -> list[str]:
    return [type(value).__module__, type(value).__qualname__]


def _class_for(live: Any, name: list[str], fits: Callable[[type], bool], path: KeyPath, restorer: Restorer) -> Any:
    """Returns the live value's class if it has the saved one's name, and else the class of that name."""
    module, qualified = name
    if type(live).__name__ == qualified.rpartition(".")[2] and fits(type(live)):
        return type(live)
    if (module, qualified) not in restorer.classes:
        found = next((kind for kind in classes_named(module, qualified) if fits(kind)), None)
        if found is None:
            raise Misfit(
                f"its {path.short} is {with_article(module)}.{qualified}, so define or import that class first"
            )
        restorer.classes[module, qualified] = found
    kind = restorer.classes[module, qualified]
    if not fits(kind):
        raise Misfit(f"its {path.short} is another kind of {module}.{qualified}")
    return kind


def classes_named(module: str, qualified: str) -> Iterator[type]:
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = namespace_of(found).get(part)
    if isinstance(found, type):
        yield found
    # One that a function defines, or that is kept under another name, is still known to its base class.
    unseen, seen = [object], set()
    while unseen:
        kind = unseen.pop()  # the newest first, since a cell may have been run twice
        if id(kind) not in seen:
            seen.add(id(kind))
            unseen += type.__subclasses__(kind)
            if kind.__qualname__ == qualified and getattr(kind, "__module__", None) == module:
                yield kind


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_asdict")


class NamedTuples(Handler):
    name = "namedtuple"

    def takes(self, value: Any) -> bool:
        return _is_named_tuple(type(value)) and not getattr(value, "__dict__", None)

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        fields = zip(value._fields, value, strict=True)
        return self.tagged([_name_of(value), {name: saver.save(item, path.then(f".{name}")) for name, item in fields}])

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        class_name, fields = saved
        kind = _class_for(live, class_name, _is_named_tuple, path, restorer)
        require_same_names(set(kind._fields) - set(kind._field_defaults), set(fields) - set(kind._field_defaults), path)
        before = live._asdict() if type(live) is kind else {}
        restored = kind._field_defaults | before | _restore_fields(before, fields, path, restorer)
        return tuple.__new__(kind, [restored[name] for name in kind._fields])


def _restore_fields(live: dict[str, Any], saved: dict[str, Any], path: KeyPath, restorer: Restorer) -> dict[str, Any]:
    return {name: restorer.restore(live.get(name), item, path.then(f".{name}")) for name, item in saved.items()}


class Enums(Handler):
    name = "enum"

    def takes(self, value: Any) -> bool:
        return isinstance(value, enum.Enum) and value.name in type(value).__members__

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        return self.tagged([_name_of(value), value.name])

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        class_name, member = saved
        kind = _class_for(live, class_name, lambda kind: issubclass(kind, enum.Enum), path, restorer)
        if member not in kind.__members__:
            raise Misfit(f"its {path.short} is {kind.__name__}.{member}, which there no longer is")
        return kind.__members__[member]


def is_record(kind: type) -> bool:
    """Whether its attributes are all that there is to an instance, and making or dropping one need run no code."""
    if kind is SimpleNamespace or (kind.__module__, kind.__name__) == ("argparse", "Namespace"):
        return True
    return dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__ and not hasattr(kind, "__del__")


def attributes_of(record: Any) -> dict[str, Any]:
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    attributes = {field.name: getattr(record, field.name) for field in fields if hasattr(record, field.name)}
    attributes |= getattr(record, "__dict__", {})
    attributes.pop("__orig_class__", None)  # the type arguments of a generic one
    return attributes


def _set_attributes(record: Any, attributes: dict[str, Any]) -> None:
    for name, item in attributes.items():
        object.__setattr__(record, name, item)


class Records(Handler):
    """Dataclasses and namespaces."""

    name = "record"

    def takes(self, value: Any) -> bool:
        return is_record(type(value))

    def can_fill(self, value: Any) -> bool:
        return not (dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen)  # type: ignore[union-attr]

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        attributes = {name: saver.save(item, path.then(f".{name}")) for name, item in attributes_of(value).items()}
        return self.tagged([_name_of(value), attributes])

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        class_name, attributes = saved
        kind = _class_for(live, class_name, is_record, path, restorer)
        fills = type(live) is kind and self.can_fill(live) and may_fill(live, saved, path, restorer)
        before = attributes_of(live) if type(live) is kind else {}
        restored = _restore_fields(before, attributes, path, restorer)
        fields = {field.name: field for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
        if fields and not hasattr(kind.__new__(kind), "__dict__"):
            require_same_names(set(), set(restored) - set(fields), path)
        if fills:
            restorer.kept += [f"{path}.{name}" for name in before if name not in restored]
            restorer.change_later(_set_attributes, live, restored)
            return live
        for name in fields.keys() - restored.keys():  # a field that the class has gained since
            if name in before or fields[name].init:
                restored[name] = before[name] if name in before else _default_of(fields[name], path)
        record = kind.__new__(kind)
        _set_attributes(record, restored)
        return record


def _default_of(field: dataclasses.Field[Any], path: KeyPath) -> Any:
    if field.default is not dataclasses.MISSING:
        return field.default
    if field.default_factory is dataclasses.MISSING:
        raise Misfit(f"its {path.short} has no {field.name}")
    return field.default_factory()


class Stateful(Handler):
    """Objects with `state_dict()`. What that returns is stored as it is, so that it can be loaded by hand."""

    is_object = True

    def takes(self, value: Any) -> bool:
        return is_stateful(value)

    def save(self, value: Any, path: KeyPath, saver: Saver) -> Any:
        content = self.early_state(value) if saver.is_trial else value.state_dict()
        if not (str(getattr(value.load_state_dict, "__module__", "")).startswith("torch.") or self.is_loader(value)):
            saver.loads[path] = value, _load
        return saver.save(content, path.inside(STATE_DICT))

    def early_state(self, value: Any) -> Any:
        """Returns an object's state before the run has begun, or None if asking could do harm or is too early."""
        # Among ranks the answer may need them all, and a data loader would start its workers.
        if process_group() or self.is_loader(value):
            return None
        try:
            return value.state_dict()
        except Exception as error:
            log_failure("Asking an object for its state before the run", error)
            return None

    def is_loader(self, value: Any) -> bool:
        return hasattr(value, "__iter__") or hasattr(value, "__next__")

    def restore(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        restorer.load_later(path, live.load_state_dict, self.content(live, saved, path, restorer))
        return live

    def content(self, live: Any, saved: Any, path: KeyPath, restorer: Restorer) -> Any:
        """Returns what to give to the object's `load_state_dict()`."""
        inside = path.inside(STATE_DICT)
        has_objects = any(other.startswith(inside.text) for other in restorer.notes.objects)
        pattern = self.pattern(live) if has_objects or needs_a_pattern(saved) else None
        return restorer.restore(pattern, saved, inside)

    def pattern(self, live: Any) -> Any:
        """Returns the object's present state, which tells how the saved one's parts are to be built."""
        try:
            return None if self.is_loader(live) else live.state_dict()
        except Exception as error:  # it may have no state before it has run
            log_failure("Asking an object for its state before restoring it", error)
            return None


def _load(value: Any, state: Any) -> None:
    value.load_state_dict(state)


def needs_a_pattern(saved: Any) -> bool:
    if not isinstance(saved, (dict, list, tuple, deque)):
        return isinstance(saved, Pending)
    if lacks_its_factory(saved):
        return True
    values = saved.values() if isinstance(saved, dict) else saved
    return not are_plain(values) and any(map(needs_a_pattern, values))
