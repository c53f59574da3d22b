"""Gives traits to the code that a loop reaches, and adds the variables that this code reads."""

import enum
import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from nbenv._base.modules import find_module, namespace_of
from nbenv._checkpoints.identity import code_summary, samples
from nbenv._checkpoints.identity.code_summary import Summary
from nbenv._checkpoints.identity.findings import Findings, Way
from nbenv._checkpoints.identity.outputs import Callee
from nbenv._checkpoints.identity.traits import CODE, TEMPORARIES, Trait, digest_of
from nbenv._checkpoints.identity.usage import Usage, is_called_by_others
from nbenv._checkpoints.state.walk import PLAIN
from nbenv._checkpoints.variables import bytecode, kinds
from nbenv._checkpoints.variables.bytecode import For
from nbenv._checkpoints.variables.calls import Call, Given
from nbenv._checkpoints.variables.frames import Scope, is_users, is_users_class, is_users_function, visible_variables
from nbenv._checkpoints.variables.kinds import Kind
from nbenv._checkpoints.variables.stack import Stack

_OBJECTS = (Kind.HOLDER, Kind.TUPLE, Kind.ARRAY, Kind.HANDLED, Kind.WRAPPER)


class ReachedCode:
    def __init__(self, statements: Sequence[For], findings: Findings, usage: Usage) -> None:
        self._statements, self._findings, self._usage = statements, findings, usage
        self._globals = statements[-1].frame.f_globals
        self._targets = {name for statement in statements for name in statement.targets}
        self._variables: set[tuple[int, str]] = set()  # each with the id of its frame or its namespace
        self._methods: dict[int, list[tuple[str, Any]]] = {}  # of the user's classes, by the id of their namespace
        self._classes: set[type] = set()
        self.objects: dict[str, int] = {}  # the id of each variable's value, where that is a model, a list or the like

    def add_the_loop(self, *, counts_up: bool) -> None:
        """If the loop `counts_up`, data that it only indexes by its count may get more items."""
        stack = Stack([self._statements], "an item")
        for statement in self._statements:
            if isinstance(statement, Call):
                self._add_a_call(statement.given)
                continue
            frame, code = statement.frame, statement.flow.code
            summary = code_summary.of_a_loop(statement, self._callees(code, frame.f_globals))
            visible, own = visible_variables(frame), stack.own[frame]
            self._take(summary, visible, Way.from_variable(CODE))
            if summary.with_temporaries:
                self._findings.note(Trait("code", summary.with_temporaries), Way(TEMPORARIES, CODE, CODE))
            for name in (name for name in summary.names if name in visible and name not in self._targets):
                is_own = own is not None and name in own.read()
                scope = own if own and is_own else Scope("", frame.f_globals)
                is_in_a_text = name not in (*code.co_names, *code.co_varnames)
                if is_in_a_text or stack.fate(scope, name) != "replaced":
                    way = Way.from_variable(name, place=(scope, name), may_grow=counts_up and name in summary.indexed)
                    self._add_variable(frame if is_own else frame.f_globals, name, visible[name], way)

    def _add_a_call(self, given: Given) -> None:
        self._findings.note(Trait("code", ["fit()"]), Way.from_variable(CODE))
        self._usage.wholes.update(given.objects, given.settings)
        for name, value in {**given.objects, **given.settings}.items():
            self._findings.add(value, Way.from_variable(name, is_required=True))
        name, model = next(iter(given.objects.items()))
        self.objects[name] = id(model)
        for word, (name, value) in given.if_read.items():
            self._findings.add_if(partial(self._usage.words.__contains__, word), value, Way.from_variable(name))

    def add_code(self, code: CodeType, namespace: dict[str, Any], way: Way) -> Summary:
        summary = code_summary.of_a_function(code, self._callees(code, namespace))
        self._take(summary, namespace, way._replace(label=f"{way.label}()"))
        used = {name for _, name in bytecode.global_uses(code)}
        own = {name for each in bytecode.nested_codes(code) for name in (*each.co_varnames, *each.co_freevars)}
        is_the_loops = namespace is self._globals
        for name in summary.names:
            is_global = name in namespace and (name in used or name not in (*own, *code.co_cellvars))
            if is_global and not (is_the_loops and name in self._targets):
                full_name = name if is_the_loops else f"{namespace.get('__name__')}.{name}"
                self._add_variable(
                    namespace, name, namespace[name], Way.from_variable(full_name, place=(namespace, name))
                )
        return summary

    def add(self, value: Any, way: Way) -> None:
        """Adds a function, a class, a module or whatever else can be called."""
        if type(value) is FunctionType:
            self._add_function(value, way)
        elif isinstance(value, type):
            self._findings.note_a_class(value.__name__, way)
            self.add_class(value)
            if is_users_class(value) and (schema := _schema_of(value)):
                self._findings.note(Trait("code", [digest_of(repr(schema))]), way.on(".schema", ""))
        elif isinstance(value, ModuleType):
            self._add_module(namespace_of(value))
        elif isinstance(value, (staticmethod, classmethod)):
            self._findings.add(value.__func__, way)
        elif isinstance(value, property):
            self._add_parts({"get": value.fget, "set": value.fset}, way)
        elif type(value) is MethodType:
            self._add_parts({"method": value.__func__, "self": value.__self__}, way)
        elif isinstance(value, partial):
            given = {f"argument_{number}": each for number, each in enumerate(value.args)}
            self._add_parts({"func": value.func, **given, **value.keywords}, way)
        elif wrapped := namespace_of(value).get("__wrapped__"):  # by `jax.jit` or `lru_cache`
            self._findings.add(wrapped, way)
        else:
            self._findings.note_a_class(str(getattr(value, "__name__", type(value).__name__)), way)
            links = kinds.links_of(value, Kind.CODE).items()
            self._add_parts({f"part_{key}": each for key, each in links if type(each) not in PLAIN}, way)

    def add_class(self, kind: type) -> None:
        """Adds the methods and the attributes that the code reads, or that a library may."""
        for each in kind.__mro__:
            if each not in self._classes and is_users_class(each):
                self._classes.add(each)
                way = Way.from_variable(each.__name__)
                self._findings.note_a_class(each.__name__, way)
                for name, member in vars(each).items():
                    if _is_users_member(name, member):
                        own = way.to_attribute(name, each, is_required=is_called_by_others(each, name))
                        self._findings.add_if(partial(self._usage.needs, each, name), member, own)

    def _callees(self, code: CodeType, namespace: Mapping[str, Any]) -> frozenset[Callee]:
        """Describes the user's functions that some code names, and the methods among them that only print."""
        if id(namespace) not in self._methods:
            classes = [each for each in namespace.values() if isinstance(each, type) and is_users_class(each)]
            self._methods[id(namespace)] = [member for each in classes for member in vars(each).items()]
        words = {word for each in bytecode.nested_codes(code) for word in each.co_names}
        found = {
            code_summary.as_a_callee(name, namespace[name].__code__) for name in words if _is_plain(namespace.get(name))
        }
        for name in words:
            methods = [each for key, each in self._methods[id(namespace)] if key == name]
            is_a_report = re.search(r"log|print|report|show|display", name)  # and so no library's method by that name
            if (
                is_a_report
                and methods
                and all(_is_plain(each) and code_summary.of_a_function(each.__code__).is_empty for each in methods)
            ):
                found.add(Callee(f".{name}", only_shows=True))
        return frozenset(found)

    def _take(self, summary: Summary, namespace: Mapping[str, Any], way: Way) -> None:
        self._findings.note(Trait("code", summary.sums), way)
        self._usage.add(summary, namespace)
        for module in sorted(summary.imports):
            for file in _files_of(module):  # all of it counts, since it may not be loaded yet
                whole = code_summary.of_a_text(file.read_text("utf-8", "replace"))
                self._findings.note(Trait("code", whole.sums), Way.from_variable(module))

    def _add_variable(self, home: object, name: str, value: Any, way: Way) -> None:
        if (id(home), name) not in self._variables:
            self._variables.add((id(home), name))
            self._findings.add(value, way)
            if samples.is_array(value) or kinds.kind_of(value) in _OBJECTS:
                self.objects[way.name] = id(value)

    def _add_module(self, namespace: Mapping[str, Any]) -> None:
        for name, value in list(namespace.items()) if is_users(namespace) else ():
            if not name.startswith("__"):
                way = Way.from_variable(f"{namespace['__name__']}.{name}", place=(namespace, name))
                self._findings.add_if(partial(self._usage.reads, name), value, way)

    def _add_function(self, function: FunctionType, way: Way) -> None:
        code, namespace = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        held = {name: each for name, cell in cells for each in kinds.attributes_of(cell, Kind.HOLDER).values()}
        if any(code is each.flow.code and not isinstance(each, Call) for each in self._statements):
            return
        if is_users(namespace):
            summary, last_first = self.add_code(code, namespace, way), code.co_varnames[: code.co_argcount][::-1]
            held |= dict(zip(last_first, (function.__defaults__ or ())[::-1], strict=False))
            held |= function.__kwdefaults__ or {}
            read = {name: each for name, each in held.items() if name in summary.names}
            doc = way.on(".__doc__", library="")
            self._findings.add_if(
                lambda: not self._usage.words.isdisjoint(("__doc__", "getdoc")), function.__doc__, doc
            )
            self._add_parts(read | kinds.attributes_of(function, Kind.CODE), way._replace(library=""))
        elif str(namespace.get("__name__")).startswith("torch._dynamo") and "__wrapped__" in vars(function):
            self._findings.add(vars(function)["__wrapped__"], way)
        else:  # a decorator, or a schedule such as optax's
            self._findings.note_a_class(function.__qualname__.partition(".<locals>")[0], way)
            held["wrapped"] = vars(function).get("__wrapped__")
            given = {name: each for name, each in held.items() if _may_be_an_argument(each)}
            self._add_parts(given, way._replace(library=function.__module__ or "?"))

    def _add_parts(self, parts: Mapping[str, Any], way: Way) -> None:
        for name, part in parts.items():
            self._findings.add(part, way.to_attribute(name, may_grow=False))


def _is_plain(function: Any) -> bool:
    """Whether it is a function of the user's that no decorator has wrapped."""
    return is_users_function(function) and not function.__closure__


def _schema_of(kind: Any) -> object:
    """Returns what a class says as a whole, where it is given to a language model or gone through."""
    if issubclass(kind, enum.Enum):
        return [(each.name, each.value) for each in kind]
    return kind.model_json_schema() if hasattr(kind, "__pydantic_fields__") and is_users_class(kind) else None


def _is_users_member(name: str, member: object) -> bool:
    """Leaves out what Python, `dataclass` or a library's base class has put into a class."""
    function = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
    if type(function) is FunctionType:
        function = inspect.unwrap(function)
        is_generated = (
            name.startswith("__")
            and getattr(function, "__code__", None)
            and function.__code__.co_filename == "<string>"
        )
        is_written = is_users(getattr(function, "__globals__", {"__name__": "builtins"})) and not is_generated
        return is_written and name not in ("__repr__", "__del__") and not name.startswith("__annotate")
    is_a_slot = inspect.ismemberdescriptor(member) or type(member).__name__ == "_tuplegetter"
    return not is_a_slot and not re.match(r"__|_abc_|_field|_\w+_$|model_(config|fields|computed)", name)


def _may_be_an_argument(value: object) -> bool:
    """Whether something that a library's function holds may be what the user gave it."""
    return (
        type(value) in (int, float, bool, list)
        or isinstance(value, tuple)
        or kinds.is_users_concern(value)
        or type(value).__module__.startswith("mlx")
        or samples.is_array(value)
    )


def _files_of(module: str) -> list[Path]:
    """Returns the file of one of the user's modules, without importing it."""
    top, *rest = module.split(".")
    spec = find_module(top)
    if not spec or not spec.origin or not is_users({"__name__": top, "__file__": spec.origin}):
        return []
    path = Path(spec.origin).parent.joinpath(*rest)
    files = [path.with_suffix(".py"), path / "__init__.py"] if rest else [Path(spec.origin)]
    return [file for file in files if file.is_file()]
