"""Checks the arguments of `setup()`, and other names and paths of the user's, before anything is made or mounted."""

import os
import posixpath
import re
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal, TypeVar

from nbenv._base.system import System
from nbenv._base.words import listing
from nbenv._machine.devices.launchers import is_first
from nbenv._machine.facts import Platform, Request
from nbenv._machine.frameworks import CHOICES, FRAMEWORKS
from nbenv._machine.hosts.frontends import current_shell
from nbenv._machine.hosts.platforms import PLATFORMS, detect_platform
from nbenv._project.drive.google_drive import DRIVES, MOUNT_POINT, without_aliases

_LONGEST_NAME = 255  # bytes, on every common file system

T = TypeVar("T")
Folder = str | os.PathLike[str]

FRAMEWORK_NAMES = {word: name for name in CHOICES for word in (name, *FRAMEWORKS[name].aliases)}
_FRAMEWORKS: dict[str | None, str | None] = dict([*FRAMEWORK_NAMES.items(), (None, None)])
ACCELERATORS = {"auto": "auto", "fastest": "auto", "gpu": "gpu", "tpu": "tpu", "cpu": "cpu"} | {
    backend: backend for backend in ("cuda", "mps", "xla")
}
_DRIVE: dict[object, bool | Literal["auto"]] = {"auto": "auto", True: True, False: False}
_CACHE = {"project": "project", "scratch": "scratch", None: None}
_YES_OR_NO = {True: True, False: False}
_SHOW = {"auto": "auto", "widget": "widget", "html": "html", "text": "text", True: "auto", False: None}


def read_request(
    project: object,
    model: object,
    framework: object,
    accelerator: object,
    root: Folder | Mapping[str, Folder | None] | None,
    drive: object,
    show: object,
    chdir: object,
    cache: object,
    record: object,
) -> Request:
    """Checks the arguments of setup(). Raises ValueError or TypeError for a bad one, and makes nothing."""
    request = Request(
        name=folder_name(project, "project"),
        model=folder_name(model, "model"),
        framework=one_of("framework", framework, _FRAMEWORKS),
        accelerator=one_of("accelerator", accelerator, ACCELERATORS),
        drive=one_of("drive", drive, _DRIVE),
        show=one_of("show", show, _SHOW),
        chdir=one_of("chdir", chdir, _YES_OR_NO),
        cache=one_of("cache", cache, _CACHE),
        record=one_of("record", record, _YES_OR_NO) and _may_record(),
    )
    return _with_root(request, root, detect_platform(System()))._replace(root_as_given=_as_plain(root))


def _with_root(request: Request, root: object, platform: Platform) -> Request:
    """Adds the root: the one that was given, else NBENV_ROOT, else a folder on Drive that the name begins with."""
    root = _root_for(platform, root) if isinstance(root, Mapping) else root
    if root is not None:
        return request._replace(root=absolute_path(_with_variables(root, "root"), "root"), root_is_argument=True)
    if (variable := os.environ.get("NBENV_ROOT", "")).strip():
        return request._replace(root=absolute_path(_with_variables(variable, "NBENV_ROOT"), "NBENV_ROOT"))
    parts = request.name.parts if request.name else ()
    parts = parts[1:] if parts[:1] == ("drive",) else parts
    if platform.mounts_drive and request.drive is not False and parts and parts[0] in DRIVES:
        name = PurePosixPath(*parts[1:]) if parts[1:] else None  # "MyDrive/thesis" is a place on Drive
        return request._replace(name=name, root=MOUNT_POINT / without_aliases(Path(parts[0])), root_is_argument=True)
    return request


def _root_for(platform: Platform, roots: Mapping[Any, object]) -> object:
    known = [*(each.name for _, each in PLATFORMS), "default"]
    for name, folder in roots.items():
        if not isinstance(name, str) or name.lower() not in known:
            raise ValueError(f"root has the key {name!r}. A key is {listing(map(repr, known), 'or')}.")
        if folder is not None:
            _text(folder, f"root[{name!r}]")
    by_name = {name.lower(): folder for name, folder in roots.items()}
    return by_name.get(platform.name, by_name.get("default"))


def _with_variables(value: object, argument: str) -> str:
    """Fills in `$SCRATCH` and `${USER}`, unless a folder really has such a name."""
    text = _text(value, argument)
    if "$" not in text or os.path.lexists(os.path.expanduser(text)):
        return text

    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            raise ValueError(f"{argument}={text!r} uses ${name}, which is not set here. Write the path out.")
        return os.environ[name]

    return re.sub(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})", value_of, text)


def folder_name(value: object, argument: str) -> PurePosixPath | None:
    """A project or model name as a relative path that stays under its parent."""
    if value is None:
        return None
    text = _text(value, argument)
    # Either slash nests, so that a notebook gets the same folders on every system.
    name = PurePosixPath(posixpath.normpath(text.strip().replace("\\", "/") or "."))
    if not name.parts:
        raise ValueError(f"{argument}={text!r} names no folder. Give a name such as 'mnist', or leave it out.")
    if name.is_absolute() or name.parts[0] == "~" or PureWindowsPath(text).is_absolute() or Path(name).drive:
        raise ValueError(f"{argument}={text!r} is a location, not a name. Give the location as root=.")
    if name.parts[0] == "..":
        raise ValueError(f"{argument}={text!r} leads out of its folder. Give the location as root=.")
    if not all(character >= " " for character in str(name)):
        raise ValueError(f"{argument}={text!r} has a control character. Is a backslash unescaped?")
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in name.parts):
        raise ValueError(f"{argument} is longer than the {_LONGEST_NAME} bytes that a folder name may have.")
    return name


def absolute_path(value: object, argument: str, base: Path | None = None) -> Path:
    """Checks a path that the user gave, and makes it absolute.

    Links are left alone, since following one may touch a hung mount, unless a `..` depends on them.
    """
    text = _text(value, argument)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{argument}={text!r} is not a path.")
    if "://" in text:
        raise ValueError(f"{argument}={text!r} is a URL. Download or mount it, and give its path.")
    expanded = os.path.expanduser(text)
    if expanded.startswith(("~", "$")) and not os.path.lexists(os.path.join(base or "", Path(text).parts[0])):
        raise ValueError(f"{argument}={text!r} starts with an unknown user or a variable. Write the path out.")
    try:
        parts = Path(base or "", expanded).absolute().parts
    except OSError:
        raise ValueError(f"{argument}={text!r} is relative, and the working directory is gone.") from None
    climb = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=0)
    return Path(os.path.realpath(Path(*parts[:climb])), *parts[climb:]) if climb else Path(*parts)


def _text(value: object, argument: str) -> str:
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str):
        raise TypeError(f"{argument} must be a string or a Path, not {type(value).__name__}.")
    return text


def one_of(argument: str, value: object, choices: Mapping[Any, T]) -> T:
    key = value.strip().lower() if isinstance(value, str) else value
    is_right_type = isinstance(value, (str, bool)) or value is None
    if is_right_type and key in choices:
        return choices[key]
    valid = listing(map(repr, choices), "or")
    raise (ValueError if isinstance(value, str) else TypeError)(f"{argument} must be {valid}, not {value!r}.")


def _as_plain(root: Folder | Mapping[str, Folder | None] | None) -> object:
    """Turns the paths in `root=` into strings, which a line of advice can hold without an import."""
    if isinstance(root, Mapping):
        return {platform: _as_plain(folder) for platform, folder in root.items()}
    return root and os.fspath(root)


def _may_record() -> bool:
    """Whether this process should keep a journal.

    Of a launch only the first rank does, and no worker of multiprocessing, which ends without a word.
    """
    processes = sys.modules.get("multiprocessing.process")
    if os.environ.get("NBENV_RECORD", "").strip().lower() in ("0", "false", "no", "off"):
        return False
    return current_shell() is not None or (is_first() and not (processes and processes.parent_process()))
