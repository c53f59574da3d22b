"""Finds modules, and recognises their classes, without importing them or their parents."""

import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


def find_module(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        module = sys.modules[name]
        # Read past a lazy module's __getattribute__, which would import it.
        return None if module is None else namespace_of(module).get("__spec__") or ModuleSpec(name, None)
    parent_name, _, last = name.rpartition(".")
    try:
        if not parent_name:
            # Not importlib.util.find_spec: that holds the import lock, so a hung folder would stop every import.
            finders = (finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec"))
            return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        parent = find_module(parent_name)
        folders = parent and parent.submodule_search_locations
        # By its last name alone: under its full name, a namespace package looks for its imported parent.
        return PathFinder.find_spec(last, list(folders)) if folders else None
    except (ImportError, ValueError, AttributeError):
        return None


def is_regular(name: str) -> bool:
    """Whether it is a module, or a package with an `__init__`. Any folder passes for a namespace package."""
    spec = find_module(name)
    return spec is not None and _is_regular(spec)


def has_code(name: str) -> bool:
    """Whether importing this name would give any code.

    Also true of a real namespace package, but not of the `wandb` folder that runs are logged to.
    """
    spec = find_module(name)
    if spec is None or _is_regular(spec):
        return spec is not None
    return any(
        "-packages" in folder or any(file.endswith((".py", ".so", ".pyd")) for file in list_folder(folder))
        for folder in spec.submodule_search_locations or ()
    )


def is_a(value: object, module: str, name: str) -> bool:
    """Whether a value is of a library's class. It imports nothing: without the library, no value can be."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def namespace_of(module: object) -> Mapping[str, Any]:
    try:
        namespace: Mapping[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def file_of(module: str) -> str | None:
    """The file of a module that is loaded. None for a namespace package."""
    file = namespace_of(sys.modules.get(module)).get("__file__")
    return file if isinstance(file, str) else None


def list_folder(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def _is_regular(spec: ModuleSpec) -> bool:
    return bool(spec.origin) or spec.submodule_search_locations is None
