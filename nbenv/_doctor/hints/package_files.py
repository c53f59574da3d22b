"""What the installed files tell of a package: whether it changed after it was loaded, and which names it defines.

An install is dated by its metadata's folder. The files themselves may be older: uv links them from its cache.
"""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from types import CodeType, FunctionType

from nbenv._base.modules import file_of, namespace_of
from nbenv._base.system import System
from nbenv._base.threads import Deadline
from nbenv._machine.software import conflicts
from nbenv._machine.software.distributions import Distribution, Installed, changed_at, may_provide

_COMPARING_SECONDS = 0.05
_START_UP_SECONDS = 0.1  # the start of a process is known only roughly, and it installs nothing that soon
_LARGEST_FILE = 1 << 21
_SEARCH_SECONDS = 0.1


def old_copy_of(
    package: Distribution, installed: Installed, modules: Iterable[str], gained: tuple[str, str] | None
) -> str | None:
    """Names the copy of a package that is loaded, if it is not the one on disk.

    `modules` are those that took part in a failure. `gained` is a module, and a name that was not found in it.
    """
    if changed_at(package) <= _started():
        return None
    tops = package.modules() & sys.modules.keys()
    if stale := next(filter(None, (conflicts.stale_version(top, package, installed) for top in tops)), None):
        return stale.loaded
    own = [module for module in dict.fromkeys(modules) if installed.owner_of(file_of(module)) is package]
    if gained and gained[0] in own and defines(file_of(gained[0]), gained[1], at_top_level=True):
        return "an older copy"
    if any(package.is_at(namespace_of(sys.modules[top]).get("__version__")) for top in tops):
        return None
    deadline = Deadline(_COMPARING_SECONDS)
    others = [name for name in list(sys.modules) if name.partition(".")[0] in tops]
    compared = chain(own, takewhile(lambda name: deadline.remaining, others))
    return "an older copy" if any(map(_differs_from_its_file, compared)) else None


def came_after(package: Distribution, asker: Distribution, module: str) -> bool:
    """Whether a package may have been installed after `module`, which is the asker's, was loaded.

    Python keeps no time for an import, but does keep their order.
    """
    order, top = list(sys.modules), module.partition(".")[0]
    if top not in order:  # it was being imported, so it has only just looked
        return False
    before = set(takewhile(lambda name: name.partition(".")[0] != top, order))
    earliest = conflicts.IMPORTED_AT if conflicts.__name__ in before else _started()
    return changed_at(package) > max(earliest, changed_at(asker)) and before.isdisjoint(package.modules())


def needs_a_new_start(module: str, installed: Installed) -> Distribution | None:
    """Finds a package that has brought a module since Python started, by way of a `.pth` file, as `pip -e` does."""
    for name in installed.by_name:
        package = installed.get(name) if may_provide(name, module) else None
        if package and changed_at(package) > _started() and any(file.endswith(".pth") for file in package.files()):
            return package
    return None


def _started() -> float:
    return conflicts.process_start() + _START_UP_SECONDS


def _differs_from_its_file(module: str) -> bool:
    """Whether a loaded module has a function that its file, compiled now, does not."""
    file = file_of(module)
    if file is None or not file.endswith(".py"):
        return False
    try:
        with open(file, "rb") as source, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            on_disk = set(_with_inner(compile(source.read(), file, "exec", dont_inherit=True)))
    except (FileNotFoundError, SyntaxError):
        return True
    values = list(namespace_of(sys.modules[module]).values())
    values += [member for value in values if issubclass(type(value), type) for member in vars(value).values()]
    codes = (value.__code__ for value in values if type(value) is FunctionType)
    return any(code.co_filename == file and code not in on_disk for code in codes)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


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
