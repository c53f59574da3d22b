"""Where the libraries keep their downloads, and how `setup(cache=...)` moves them."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbenv._base.modules import find_module, namespace_of
from nbenv._base.versions import release
from nbenv._machine.report_records import Paths
from nbenv._machine.software.distributions import read_installed

_RECORD = "_NBENV_CACHES"  # the values that nbenv gave, here or in a parent process. Any other is the user's
JAX_CACHE = "JAX_COMPILATION_CACHE_DIR"


class Library(NamedTuple):
    name: str
    module: str | None  # while it is not installed, the cache is listed only if it exists
    variable: str
    folder: str  # under ~/.cache, and under our own cache folder
    users_choices: tuple[str, ...] = ()  # other variables that place it
    read_once_by: str | None = None  # the module that takes the variable when it is imported, under the same name
    follows_xdg: bool = True


# HF_HOME is never set, since the login token lives there too.
_HUB_CHOICES = ("HF_HOME", "HUGGINGFACE_HUB_CACHE")
LIBRARIES = (
    Library(
        "Hugging Face", "huggingface_hub", "HF_HUB_CACHE", "huggingface/hub", _HUB_CHOICES, "huggingface_hub.constants"
    ),
    Library("Xet", None, "HF_XET_CACHE", "huggingface/xet", ("HF_HOME",), "huggingface_hub.constants"),
    Library("datasets", "datasets", "HF_DATASETS_CACHE", "huggingface/datasets", ("HF_HOME",), "datasets.config"),
    Library("torch", "torch", "TORCH_HOME", "torch"),
    Library("kagglehub", "kagglehub", "KAGGLEHUB_CACHE", "kagglehub", follows_xdg=False),
    Library("JAX", "jax", JAX_CACHE, "jax"),
)
# Libraries that keep their models in the hub's cache unless the user sets a variable, of which the first counts.
# The number is the first major version that no longer reads them.
_OWN_FOLDERS = (
    ("transformers", ("TRANSFORMERS_CACHE", "PYTORCH_TRANSFORMERS_CACHE", "PYTORCH_PRETRAINED_BERT_CACHE"), 5),
    ("sentence_transformers", ("SENTENCE_TRANSFORMERS_HOME",), None),
)


def move_caches(where: str, paths: Paths) -> tuple[str, ...]:
    """Points the libraries' caches to one of the project's folders.

    `where` is "project" or "scratch". Returns a sentence for each cache that stays, and why.
    """
    before = os.environ.get(JAX_CACHE)
    notices = tuple(dict.fromkeys(_set_variables(where, paths)))
    with suppress(AttributeError, KeyError):  # JAX reads its variable on import, but can be told later
        config = sys.modules["jax"].config
        if config.jax_compilation_cache_dir in (None, before):
            config.update("jax_compilation_cache_dir", os.environ[JAX_CACHE])
    return notices


def _set_variables(where: str, paths: Paths) -> Iterator[str]:
    ours = {}
    with suppress(ValueError):
        ours = json.loads(os.environ.get(_RECORD, "{}"))
    moved = {}
    for library in LIBRARIES:
        names = library.variable, *library.users_choices
        if chosen := next((name for name in names if os.environ.get(name, "") not in ("", ours.get(name))), None):
            yield f"You have set {chosen}, so what it places was not moved."
            continue
        base = paths.project if where == "project" else paths.scratch
        folder = moved[library.variable] = os.environ[library.variable] = str(base / "cache" / library.folder)
        if _read_on_import(library) not in (None, folder):
            module = str(library.read_once_by).partition(".")[0]
            yield f"{module} is imported already, and keeps its cache where it was. Restart, and run `setup()` first."
    os.environ[_RECORD] = json.dumps(moved)
    for library in _with_own_folders():
        yield f"You have set {library.variable}, so the models of {library.name} were not moved."


def installed_caches() -> Iterator[tuple[Library, Path]]:
    for library in (*LIBRARIES, *_with_own_folders()):
        folder = _read_on_import(library) or os.environ.get(library.variable) or _default_folder(library)
        if folder and ((library.module and find_module(library.module)) or os.path.isdir(folder)):
            yield library, Path(os.path.expanduser(folder)).absolute()


def weigh(folder: Path, seconds: float = math.inf) -> int:
    """Counts a folder's bytes, as far as they can be counted in so many seconds."""
    total, deadline = 0, time.monotonic() + seconds
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
            if time.monotonic() > deadline:
                return total
    return total


def _with_own_folders() -> Iterator[Library]:
    """Finds the installed libraries whose models the user has placed outside the hub's cache."""
    for module, variables, ignored_from in _OWN_FOLDERS:
        variable = next((name for name in variables if os.environ.get(name)), None)
        version = variable and read_installed().version(module)
        if variable and version and (ignored_from is None or release(version) < (ignored_from,)):
            yield Library(module, module, variable, "")


def _read_on_import(library: Library) -> str | None:
    value = namespace_of(sys.modules.get(library.read_once_by or "")).get(library.variable)
    return str(value) if value else None


def _default_folder(library: Library) -> str | None:
    if library.module == "jax":  # it keeps no compilations unless it is told where
        return None
    if "HUGGINGFACE_HUB_CACHE" in library.users_choices and os.environ.get("HUGGINGFACE_HUB_CACHE"):
        return os.environ["HUGGINGFACE_HUB_CACHE"]
    if "HF_HOME" in library.users_choices and os.environ.get("HF_HOME"):
        return os.path.join(os.environ["HF_HOME"], Path(library.folder).name)
    base = os.environ.get("XDG_CACHE_HOME") if library.follows_xdg else None
    return os.path.expanduser(os.path.join(base or "~/.cache", library.folder))
