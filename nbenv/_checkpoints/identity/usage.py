"""Which attributes, methods and keys the code that a loop reaches may use."""

import re
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from nbenv._base.modules import namespace_of
from nbenv._checkpoints.identity.code_summary import Summary
from nbenv._checkpoints.identity.findings import Way
from nbenv._checkpoints.variables.frames import is_users, is_users_class

_READS_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})
_MACHINES_SETTINGS = r"(?i)(num_|n_)?workers|pin_memory|n_jobs|n_?threads?|verbose|verbosity|resume"
_MAKES_AN_OBJECT = ("__init__", "__post_init__", "__new__", "__init_subclass__")
# These bases call no method of a subclass that they do not have themselves.
_KNOWN_BASES = r"builtins\.\w+|(abc|typing|torch\.utils\.data\.dataset|torch\.nn)\..*"


class Usage:
    """Grows as more code is found, so an answer may turn from False to True."""

    def __init__(self) -> None:
        self.words: set[str] = set()
        self.wholes: set[str] = set()
        self.iterated: set[str] = set()
        self._names: set[str] = set()
        self._in_head: set[str] = set()
        self._given_to_libraries: set[str] = set()
        self._ways: dict[type, list[Way]] = {}  # to the objects of each of the user's classes

    def add(self, summary: Summary, namespace: Mapping[str, Any]) -> None:
        self._names.update(summary.names)
        self.words |= summary.words
        self.wholes |= summary.wholes
        self.iterated |= summary.iterated
        self._in_head |= summary.in_head
        self._given_to_libraries |= {last for first, last in summary.handed if _is_a_librarys(namespace.get(first))}

    def note_an_object(self, kind: type, way: Way) -> None:
        for base in kind.__mro__:
            self._ways.setdefault(base, []).append(way)

    def reads(self, attribute: str, way: Way | None = None) -> bool:
        """`way` leads to the attribute's owner, if a library that has it may read any."""
        is_dynamic = not _READS_ANY_ATTRIBUTE.isdisjoint(self._names) or "__dict__" in self.words
        is_open = is_dynamic or "asdict" in self.words or (way is not None and self._is_with_a_library(way))
        return attribute in self.words or (is_open and not self._is_only_for_the_head(attribute))

    def may_use(self, attribute: str) -> bool:
        """Whether an attribute of a library's object may be used."""
        return attribute in self.words or not self._is_only_for_the_head(attribute)

    def needs(self, kind: type, member: str) -> bool:
        """Whether a method or an attribute of one of the user's classes may be used."""
        if member in _MAKES_AN_OBJECT:
            return any(each.__name__ in self._names or each.__name__ in self.words for each in _family(kind))
        if is_called_by_others(kind, member) or self.reads(member):
            return True
        has_unknown_bases = any(
            not is_users_class(base) and not re.fullmatch(_KNOWN_BASES, f"{base.__module__}.{base.__name__}")
            for base in kind.__mro__
        )
        is_open = has_unknown_bases or any(map(self._is_with_a_library, self._ways.get(kind, ())))
        return is_open and not self._is_only_for_the_head(member)

    def looks_up(self, key: object, way: Way) -> bool:
        """Whether the entry of a dict may be used. `way` leads to the dict."""
        is_whole = not way.last or bool(way.library) or way.last in self.wholes
        return type(key) is not str or key in self.words or (is_whole and not self._is_only_for_the_head(key))

    def _is_with_a_library(self, way: Way) -> bool:
        return bool(way.library) or way.last in self._given_to_libraries

    def _is_only_for_the_head(self, word: str) -> bool:
        """Whether a setting says how long the loop runs, or how it uses the machine."""
        return word in self._in_head or bool(re.fullmatch(_MACHINES_SETTINGS, word))


def is_called_by_others(kind: type, member: str) -> bool:
    """Whether Python or a library's base class may call a method, as they do `__len__` and `forward`."""
    is_known = member.startswith("__") or any(member in vars(base) for base in kind.__mro__ if not is_users_class(base))
    return is_known and member not in _MAKES_AN_OBJECT


def _family(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(each for child in children for each in _family(child))]


def _is_a_librarys(value: object) -> bool:
    if isinstance(value, type):
        return not is_users_class(value)
    if type(value) is FunctionType:
        return not is_users(value.__globals__)
    return isinstance(value, ModuleType) and not is_users(namespace_of(value))
