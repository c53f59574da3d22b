"""Reads and writes the variables of running code, and tells the user's own code from a library's."""

import ctypes
import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

# Not from sysconfig, which opens a file, while this is also asked in the middle of an `open()`.
_STANDARD_LIBRARY = os.path.dirname(inspect.__file__) + os.sep


class Scope:
    """Variables that a dict holds, such as a module's. Only those in `names` count, unless that is None."""

    def __init__(self, label: str, namespace: MutableMapping[str, Any], names: Collection[str] | None = None) -> None:
        self.label, self.namespace = label, namespace  # the label is the same in every run
        self.names = None if names is None else dict.fromkeys(names)

    def read(self) -> dict[str, Any]:
        return self._chosen(self.namespace)

    def write(self, values: Mapping[str, Any], unbound: Collection[str] = ()) -> None:
        self.namespace.update(values)
        for name in unbound:
            self.namespace.pop(name, None)

    def _chosen(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(values) if self.names is None else {name: values[name] for name in self.names if name in values}


class Locals(Scope):
    """The variables of a function that is running. Python cannot unbind one from outside, so that becomes None."""

    def __init__(self, label: str, frame: FrameType, names: Collection[str] | None = None) -> None:
        super().__init__(label, {}, names)
        self.frame = frame

    def read(self) -> dict[str, Any]:
        values = self.frame.f_locals
        chosen = self._chosen(values)
        if sys.version_info < (3, 13):  # it is a copy, which would keep each batch alive until the next look
            values.clear()
        return chosen

    def write(self, values: Mapping[str, Any], unbound: Collection[str] = ()) -> None:
        variables = self.frame.f_locals
        variables.update({**dict.fromkeys(unbound), **values})
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), ctypes.c_int(0))
            variables.clear()


def own_scope(label: str, frame: FrameType) -> Scope | None:
    """Returns the variables that a frame has besides its globals. A cell or a script has none."""
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return Locals(label, frame)
    return None if frame.f_locals is frame.f_globals else Scope(label, frame.f_locals)


def visible_variables(frame: FrameType) -> dict[str, Any]:
    own = own_scope("", frame)
    return {**frame.f_globals, **(own.read() if own else {})}


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame, and then each that has led to it."""
    while frame:
        yield frame
        frame = frame.f_back


def users_frame() -> FrameType:
    """Returns the innermost frame that is not nbenv's."""
    return next(frame for frame in callers(sys._getframe()) if package_of(frame.f_globals) != "nbenv")


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__", "")).partition(".")[0]


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a notebook, a script or a module that has not been installed."""
    package, file = package_of(namespace), namespace.get("__file__")
    if package in ("", "__main__"):
        return True
    if not isinstance(file, str):
        return package not in sys.modules and package not in sys.stdlib_module_names
    return package != "nbenv" and file.endswith(".py") and not _is_installed(file)


def is_users_function(value: object) -> bool:
    return type(value) is FunctionType and is_users(value.__globals__)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return is_users(vars(module) if module else {"__name__": kind.__module__})


@lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    return "-packages" + os.sep in file or file.startswith(_STANDARD_LIBRARY)
