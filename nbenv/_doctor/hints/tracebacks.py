"""Reads an error's frames and causes, and which code asked for what, without running any of that code."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from nbenv._base.log import failing_alone
from nbenv._base.modules import namespace_of

_MOST_CAUSES = 30
_LONGEST_MESSAGE = 100_000
_WRONG_CALL = (
    r"(?P<function>[\w.]+)\(\) (?:got an unexpected keyword argument '(?P<keyword>\w+)'"
    r"|got multiple values for argument|missing \d+ required|takes .* positional arguments? but)"
)
_FORMER_HOMES = {"pkg_resources": "setuptools"}  # modules that a package no longer brings
_ENDS_A_STATEMENT = r"POP_TOP|STORE_[A-Z]+|POP_JUMP\w+|FOR_ITER"
_MOST_ITEMS = 100  # that are looked at in one container


class Frame(NamedTuple):
    frame: FrameType
    offset: int  # of the instruction that failed

    @property
    def file(self) -> str:
        return self.frame.f_code.co_filename

    @property
    def module(self) -> str:
        return str(self.frame.f_globals.get("__name__", ""))

    @property
    def is_an_import(self) -> bool:
        """Whether it is the top level of a module that was being imported."""
        return self.frame.f_code.co_name == "<module>" and self.frame.f_globals.get("__spec__") is not None

    @property
    def instruction(self) -> str:
        names = (dis.opname[number] for number in self.frame.f_code.co_code[self.offset :: -2])
        return next(name for name in names if name != "CACHE")  # a call may have got as far as the room behind it

    @property
    def function(self) -> str:
        return self.frame.f_code.co_name

    def arguments(self) -> list[object]:
        """The values that its function's parameters have now, also those in `*args` and `**kwargs`."""
        info = inspect.getargvalues(self.frame)
        names = [*info.args, info.varargs or "", info.keywords or ""]
        return [each for name in names if name in info.locals for each in _contents(info.locals[name], depth=1)]

    def failed_call(self) -> list[dis.Instruction]:
        """The instructions of the statement that failed, as far as it got."""
        done = reversed([each for each in dis.get_instructions(self.frame.f_code) if each.offset <= self.offset])
        return list(takewhile(lambda each: not re.fullmatch(_ENDS_A_STATEMENT, each.opname), done))[::-1]

    def value_of(self, instruction: dis.Instruction) -> object:
        """The constant or the variable that an instruction loads, if it does."""
        if instruction.opname == "LOAD_CONST":
            return instruction.argval
        if not re.match(r"(STORE_FAST_)?LOAD_(NAME|GLOBAL|FAST|DEREF)", instruction.opname):
            return None
        name = instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval
        return self.frame.f_locals.get(name, self.frame.f_globals.get(name))

    def spells(self, name: str) -> bool:
        """Whether its own code has this name or one below it. Otherwise it only passed on what it was given."""
        code = self.frame.f_code
        constants = (
            each for constant in code.co_consts for each in (constant if type(constant) is tuple else [constant])
        )
        words = (*code.co_names, *(each for each in constants if type(each) is str))
        return any(word == name or word.startswith(f"{name}.") for word in words)


def frames_of(error: BaseException) -> list[Frame]:
    """Lists an error's frames, the innermost last."""
    frames, entry = [], error.__traceback__
    while entry:
        frames.append(Frame(entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    return frames


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Lists the frames of the notebook's own code."""
    return [frame for frame in frames if frame.module == "__main__"]


def called_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Lists the frames below the notebook's last line, the innermost last."""
    return list(takewhile(lambda frame: frame.module != "__main__", reversed(frames)))[::-1]


def message_of(error: BaseException) -> str:
    with failing_alone("Reading an error's message"):
        return str(error)[:_LONGEST_MESSAGE]
    return ""


def causes_of(error: BaseException) -> list[BaseException]:
    """Lists an error and those that led to it, the deepest cause first."""
    errors = [error]
    for each in errors:
        below = [each.__cause__ or (each.__context__ if _replaces_its_context(each) else None)]
        if any(kind.__name__ == "BaseExceptionGroup" for kind in type(each).__mro__):
            below += getattr(each, "exceptions", ())
        errors += [one for one in below if one is not None and not any(one is known for known in errors)]
        del errors[_MOST_CAUSES:]
    return errors[::-1]


def _replaces_its_context(error: BaseException) -> bool:
    """Whether an error was raised in place of the one being handled. A slip in the handler has a cause of its own."""
    if error.__context__ is None or error.__suppress_context__:
        return False
    own, handled = frames_of(error), frames_of(error.__context__)
    return not own or not handled or (own[-1].frame is handled[0].frame and own[-1].instruction == "RAISE_VARARGS")


class Demand(NamedTuple):
    """Something that a piece of code asked of a module, and did not get."""

    asker: Frame
    module: str
    name: str
    kind: Literal["name", "module", "attribute", "keyword", "arguments"]
    holder: str = ""  # the class that lacks the attribute, or the function that was called
    inherits_from: tuple[str, ...] = ()  # the modules of that class's bases


def demand_of(error: BaseException, message: str, frames: Sequence[Frame]) -> Demand | None:
    if "partially initialized module" in message:  # a circle of imports, or what a failed import left behind
        return None
    if isinstance(error, ModuleNotFoundError):
        module, _, name = (error.name or "").rpartition(".")
        asker = _asker(frames, error.name or "")
        if asker and error.name in _FORMER_HOMES:
            return Demand(asker, _FORMER_HOMES[name], name, "module")
        return Demand(asker, module, name, "name") if asker and module else None
    if isinstance(error, ImportError):
        found = re.match(r"cannot import name '(\w+)' from '([\w.]+)'", message)
        asker = found and _asker(frames, found[1])
        return Demand(asker, found[2], found[1], "name") if found and asker else None
    if isinstance(error, AttributeError):
        return _attribute(error, frames)
    if isinstance(error, TypeError) and (call := re.match(_WRONG_CALL, message)):
        return _call(call["function"], call["keyword"], frames)
    return None


def _asker(frames: Sequence[Frame], name: str) -> Frame | None:
    """Finds the code that wrote the name. A `__getattr__` that lists it as removed is the one that was asked."""
    asking = (each for each in reversed(frames) if each.frame.f_code.co_name != "__getattr__")
    return next((each for each in asking if each.spells(name)), None)


def _attribute(error: AttributeError, frames: Sequence[Frame]) -> Demand | None:
    name, value = error.name, error.obj
    asker = _asker(frames, name) if name else None
    if name is None or asker is None:
        return None
    if issubclass(type(value), ModuleType):
        return Demand(asker, str(namespace_of(value).get("__name__")), name, "name")
    kind: Any = value if issubclass(type(value), type) else type(value)
    # An array, a table or a bag of settings where something else belongs is a mistake in the data.
    is_data = kind is not value and any({"__array__", "__getattr__"} & vars(base).keys() for base in kind.__mro__)
    if is_data or _was_handed_in(value, frames):
        return None
    return Demand(asker, kind.__module__, name, "attribute", kind.__name__, tuple(b.__module__ for b in kind.__mro__))


def _was_handed_in(value: object, frames: Sequence[Frame]) -> bool:
    """Whether the notebook has this object, or passed it in. It may then simply be the wrong one."""
    above = len(frames) - len(called_frames(frames))
    held = [item for each in frames[: above + 1] for item in each.frame.f_locals.values()] if above else []
    return any(item is value for outer in held for item in _contents(outer, depth=2))


def _contents(value: Any, depth: int) -> Iterator[object]:
    yield value
    if depth and type(value) in (list, tuple, dict):
        for item in islice(value.values() if type(value) is dict else value, _MOST_ITEMS):
            yield from _contents(item, depth - 1)


def _call(function: str, keyword: str | None, frames: Sequence[Frame]) -> Demand | None:
    *classes, last = function.split(".")
    if last in ("forward", "__call__"):  # which model is called is the user's choice
        return None
    called = classes[-1] if classes and last in ("__init__", "__new__") else last
    asker = _asker(frames, keyword) if keyword else _caller(frames)
    if asker is None:
        return None
    # A function that it does not name, by any name, was handed to it.
    aliases = (name for name, value in list(asker.frame.f_globals.items()) if _name_of(value) == function)
    if not (keyword and last == "__init__") and not any(map(asker.spells, (called, last, *aliases))):
        return None
    module = _home_of(function, frames[frames.index(asker) :])
    return Demand(asker, module, keyword or called, "keyword" if keyword else "arguments", function) if module else None


def _caller(frames: Sequence[Frame]) -> Frame | None:
    """Finds the code that chose a call's arguments. One that passes on `*args` may have them from anywhere."""
    return frames[-1] if frames and frames[-1].instruction != "CALL_FUNCTION_EX" else None


def _home_of(function: str, frames: Sequence[Frame]) -> str | None:
    """Finds the module of a function that could not be entered, and so is known only by its name."""
    first, _, method = function.partition(".")
    running = [each.frame.f_code for each in frames]
    within_reach = {module.partition(".")[0] for each in frames for module in _modules_used_by(each)}
    homes = {}
    for name, module in list(sys.modules.items()):
        found = namespace_of(module).get(first) if name.partition(".")[0] in within_reach else None
        if _name_of(found) == first and (not method or method in vars(found)):
            # A function of that name that is running is the caller, unless it is only a decorator around this one.
            is_running = type(found) is FunctionType and any(found.__code__ is code for code in running)
            if not is_running or "__wrapped__" in namespace_of(found):
                homes[str(found.__module__).partition(".")[0]] = str(found.__module__)
    return homes.popitem()[1] if len(homes) == 1 else None


def _modules_used_by(frame: Frame) -> Iterator[str]:
    yield frame.module
    for value in (*frame.frame.f_globals.values(), *frame.frame.f_locals.values()):
        if issubclass(type(value), ModuleType):
            yield str(namespace_of(value).get("__name__"))
        elif type(value) in (FunctionType, BuiltinFunctionType):
            yield str(value.__module__)
        else:
            yield from (str(base.__module__) for base in (value if _name_of(value) else type(value)).__mro__)


def _name_of(value: Any) -> str | None:
    """The name of a class or a function. Asking any other object could run its code."""
    return str(value.__qualname__) if issubclass(type(value), (type, FunctionType, BuiltinFunctionType)) else None
