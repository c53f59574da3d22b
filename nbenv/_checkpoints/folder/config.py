"""`config=`: a run's settings as plain data, and the name of the folder that they lead to."""

import argparse
import dataclasses
import enum
import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

from nbenv._base.redaction import MASK, is_secret_name, mask_secrets
from nbenv._base.words import first_few, listing, with_article
from nbenv._checkpoints.state.machine_parts import DEVICES

_LONGEST_NAME = 54  # before the hash. Windows allows a whole path only 260 characters
_LONGEST_VALUE = 24
_DEEPEST = 20
_MOST_DIFFERENCES = 5
_WORD = r"[A-Za-z][A-Za-z0-9_.+-]{0,23}"
# A key has long stretches of letters and digits, or is a UUID. A model's name, such as `resnet50`, has neither.
_RANDOM = r"(?=[A-Za-z+/]{0,64}\d)[A-Za-z0-9+]{16}|[A-Za-z]{32}|[0-9a-f]{8}-[0-9a-f]{4}-"


class Config(NamedTuple):
    settings: dict[str, Any]  # as JSON can hold them, with secrets masked
    folder_name: str
    as_in_0_3: "Config | None" = None  # if release 0.3, which read less of a dataclass, had another hash for it

    def folder_among(self, names: Iterable[str]) -> str:
        """Returns its folder's name. One that is there counts by its hash, whatever settings its name shows."""
        ending = self.folder_name[self.folder_name.rindex("-") :]
        found = [name for name in sorted(names) if name.endswith(ending)]
        return found[0] if found and self.folder_name not in found else self.folder_name


def read_config(config: object, project: Path) -> Config:
    """Checks what was given as `config=`. Raises TypeError for a value that could differ from one run to the next."""
    if _fields(config) is None:
        raise TypeError(f"config must be a dict, a dataclass or an argparse.Namespace, not {type(config).__name__}.")
    now, before = (_named(_plain(config, "config", project, _DEEPEST, reads_classes=each)) for each in (True, False))
    return now._replace(as_in_0_3=before) if before.folder_name != now.folder_name else now


def _named(settings: dict[str, Any]) -> Config:
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    masked = _masked(settings)
    name = ""
    for key, value in flat(masked).items():
        # No dot in the key: Windows reserves `aux.` and the like, whatever follows.
        part = f"{_safe(key).replace('.', '_')}={_safe(spell(value))[:_LONGEST_VALUE]}"
        if _may_be_named(key, value) and len(f"{name}{part}") <= _LONGEST_NAME:
            name += f"{part},"
    return Config(masked, f"{name.rstrip(',') or 'config'}-{digest}")


def flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives nested settings dotted names, such as `optimizer.lr`."""

    def walk(values: Mapping[str, Any], start: str) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            yield from walk(value, f"{start}{key}.") if isinstance(value, dict) and value else [(start + key, value)]

    return dict(walk(settings, ""))


def spell(value: object) -> str:
    return value if isinstance(value, str) else repr(value)


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Says in a clause how two configs differ, as in `lr is 0.001, and was 0.01`."""
    old, new = ({key: repr(value) for key, value in flat(each).items()} for each in (before, now))
    changes = [
        f"{key} is {new.get(key, 'not set')} (was {old.get(key, 'not set')})"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    return (
        listing(first_few(changes, _MOST_DIFFERENCES, "more settings differ"))
        if changes
        else "a hidden setting differs"
    )


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, (argparse.Namespace, SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else None


def _unannotated(kind: type) -> dict[str, Any]:
    """Returns the settings of a dataclass that are no fields, for lack of an annotation, but no device or dtype."""
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items() if name[0] != "_"}
    settings = {}
    for name, value in members.items():
        with suppress(TypeError):  # a method, or another object that is no setting
            _plain(value, name, Path(), _DEEPEST - 1, reads_classes=True)
            if not (isinstance(value, str) and re.fullmatch(DEVICES, value)) and type(value).__name__ != "dtype":
                settings[name] = value
    return settings


def _plain(value: Any, where: str, project: Path, depth: int, *, reads_classes: bool) -> Any:
    """Writes a value in the one form that it has on every machine."""
    if not depth:
        raise TypeError("config is nested too deeply, or holds itself.")
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if library == "numpy" and getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = float(str(value)) if value.dtype.kind == "f" else value.item()  # float32's 0.1 stays 0.1
    if value is None or isinstance(value, (bool, int)):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):  # 1e3 is the same setting as 1000
        return (
            int(value) if value.is_integer() and abs(value) < 2**53 else value if math.isfinite(value) else str(value)
        )
    if isinstance(value, PurePath):  # the project lies elsewhere on each host
        return (value.relative_to(project) if value.is_relative_to(project) else value).as_posix()
    if library == "torch" and type(value).__name__ == "dtype":
        return str(value)
    if (fields := _fields(value)) is not None:
        if reads_classes and not isinstance(value, (Mapping, argparse.Namespace, SimpleNamespace)):
            fields = {
                **_unannotated(type(value)),
                **fields,
                **({"class": type(value).__name__} if depth < _DEEPEST else {}),
            }
        plain = {
            str(key): _plain(item, f"{where}[{key!r}]", project, depth - 1, reads_classes=reads_classes)
            for key, item in fields.items()
            if isinstance(key, (str, int))
        }
        if len(plain) < len(fields):
            raise TypeError(f"The keys of {where} must be strings or whole numbers, and no two may read alike.")
        return dict(sorted(plain.items()))
    if isinstance(value, (Sequence, Set)) and not isinstance(value, (bytes, bytearray)):
        items = [_plain(item, f"an item of {where}", project, depth - 1, reads_classes=reads_classes) for item in value]
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    raise TypeError(
        f"{where} is {with_article(type(value).__name__)}, which has no form that stays the same from one run to the "
        "next. Give a number or a name in its place, or leave it out."
    )


def _masked(value: Any, *, is_secret: bool = False) -> Any:
    """Hides each text that looks like a secret, lies anywhere below a secret's name, or follows one in a list."""
    if isinstance(value, dict):
        return {
            MASK if _looks_secret(key) else key: _masked(item, is_secret=is_secret or is_secret_name(key))
            for key, item in value.items()
        }
    if isinstance(value, list):  # such as ["--token", key], or ("Authorization", key)
        return [
            _masked(item, is_secret=is_secret or (isinstance(before, str) and is_secret_name(before)))
            for before, item in zip([None, *value], value, strict=False)
        ]
    return MASK if isinstance(value, str) and (is_secret or _looks_secret(value)) else value


def _looks_secret(text: str) -> bool:
    return mask_secrets(text) != text or re.search(_RANDOM, text) is not None


def _may_be_named(key: str, value: Any) -> bool:
    """Whether a setting is a number, a switch, a short plain word or a list of those."""
    if MASK in key:
        return False
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, (int, float)) or re.fullmatch(_WORD, spell(item)) for item in items)


def _safe(text: str) -> str:
    """Leaves only what every file system takes, and no shell minds."""
    return re.sub(r"[^A-Za-z0-9.+-]+", "_", text).strip("_.-")
