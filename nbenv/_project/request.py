"""Checks the names and paths that the user gave, before anything is made or mounted."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from nbenv._base.words import listing
from nbenv._machine.facts import Platform, Request
from nbenv._machine.hosts.platforms import PLATFORMS
from nbenv._project.drive.google_drive import DRIVES, MOUNT_POINT, without_aliases

_LONGEST_NAME = 255  # bytes, on every common file system


def read_request(project: object, model: object, root: object, platform: Platform, use_drive: object) -> Request:
    """Checks the arguments of setup() that name folders.

    Raises ValueError or TypeError for a bad argument. Makes nothing.
    """
    request = Request(folder_name(project, "project"), folder_name(model, "model"))
    root = _root_for(platform, root) if isinstance(root, Mapping) else root
    if root is not None:
        return request._replace(root=absolute_path(_with_variables(root, "root"), "root"), root_is_argument=True)
    if (variable := os.environ.get("NBENV_ROOT", "")).strip():
        return request._replace(root=absolute_path(_with_variables(variable, "NBENV_ROOT"), "NBENV_ROOT"))
    parts = request.name.parts if request.name else ()
    parts = parts[1:] if parts[:1] == ("drive",) else parts
    if platform.mounts_drive and use_drive is not False and parts and parts[0] in DRIVES:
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
    climb = max((place + 1 for place, part in enumerate(parts) if part == ".."), default=0)
    return Path(os.path.realpath(Path(*parts[:climb])), *parts[climb:]) if climb else Path(*parts)


def _text(value: object, argument: str) -> str:
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str):
        raise TypeError(f"{argument} must be a string or a Path, not {type(value).__name__}.")
    return text
