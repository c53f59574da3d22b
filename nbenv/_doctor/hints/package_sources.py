"""Looks for a name in the installed source files, without importing them."""

from __future__ import annotations

import os
import re
from pathlib import Path

from nbenv._base.modules import file_of
from nbenv._base.system import System
from nbenv._base.threads import Deadline

_LARGEST_FILE = 1 << 21
_SEARCH_SECONDS = 0.1


def _read_source(file: str | None) -> str:
    return (System().read(file, _LARGEST_FILE) if file and file.endswith(".py") else None) or ""


def defines(file: str | None, name: str, *, at_top_level: bool = False) -> bool:
    """Whether a file defines, assigns or imports a name."""
    source, indent = _read_source(file), "" if at_top_level else r"(?:[ \t]*|.*\bself\.)"
    binding = rf"(?:async def|def|class) {name}\b|{name} *(?::[^=\n]*)?=(?!=)|{_import_of(name)}"
    return name.isidentifier() and name in source and bool(re.search(rf"(?m)^{indent}(?:{binding})", source))


def imported_from(file: str, name: str) -> str | None:
    """The top-level module that a file imports a name from."""
    found = re.search(rf"(?m)^[ \t]*{_import_of(name)}", _read_source(file)) if name.isidentifier() else None
    return found and found[0].split()[1].partition(".")[0]


def has_anywhere(module: str, name: str) -> bool:
    """Whether a module's file has a word, or a file below it defines it, as far as a moment's search shows."""
    file, deadline = file_of(module), Deadline(_SEARCH_SECONDS)
    if file is None or re.search(rf"\b{re.escape(name)}\b", _read_source(file)):
        return file is not None
    below = os.walk(os.path.dirname(file)) if Path(file).stem == "__init__" else ()
    for folder, folders, files in below:
        if name in folders or f"{name}.py" in files:
            return True
        folders.sort(key=lambda each: not name.lower().startswith(each.replace("_", "")))  # the likeliest first
        if any(defines(os.path.join(folder, each), name) for each in files):
            return True
        if not deadline.remaining:
            break
    return False


def _import_of(name: str) -> str:
    return rf"(?:from [\w.]+ import (?:\([^)]*|[^\n#(]*)|import (?:[\w.]+ as )?)\b{name}\b(?! as (?!{name}\b))"
