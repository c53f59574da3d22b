"""Reads accelerate's YAML or JSON configuration as it was written, within bounds, with its secrets masked."""

import json
import os
import re
import stat
from typing import Any

import yaml

from nbenv._base.redaction import MASK, is_secret_name, mask_secrets

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"it expands to more than {MAX_VALUES:,} values or 1 MiB of text"
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
# What typing or pasting leaves in a file, and the parser's own words do not name.
_SLIPS = {
    r"^ *\t": "is indented with a tab; use spaces",
    "\xa0": "has a no-break space; type an ordinary one",
    "^```": "is a Markdown fence; delete it",
}


def read_config(path: str) -> dict[str, Any]:
    """Reads a configuration in YAML or JSON. Raises OSError, or ValueError with the cause."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError("it is larger than 1 MiB")
    try:
        document = _parse(raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not UTF-8 or UTF-16; save the file as UTF-8") from None
    if document is not None and not isinstance(document, dict):
        raise ValueError("it does not hold `key: value` settings")
    config: dict[str, Any] = _Copier().copy(document or {}, depth=0, secret=False)
    return config


def _parse(text: str) -> Any:
    uncommented = re.sub(r"(?m)^[ \t]*(//|#).*", "", text)
    try:
        return json.loads(uncommented, parse_constant=str, parse_float=_scalar, parse_int=_scalar)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        return _parse_yaml(text)


def _parse_yaml(text: str) -> Any:
    try:
        _check_size(text)
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        if isinstance(error, yaml.constructor.ConstructorError):
            raise ValueError(f"{place} refers to itself, or has a key that is not a plain name") from None
        raise ValueError(
            f"{place} is not valid YAML or JSON ({_slip(text, error.problem_mark) or error.problem})"
        ) from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters, so it is not text") from None
    if len(documents) > 1:
        raise ValueError("it holds more than one YAML document")
    return documents[0] if documents else None


def _slip(text: str, mark: yaml.Mark | None) -> str | None:
    """Names a common typing mistake near a YAML error, if there is one.

    The parser may stumble one line after the slip.
    """
    lines = text.split("\n")
    if mark:
        for number in (mark.line, mark.line - 1):
            for pattern, words in _SLIPS.items():
                if 0 <= number < len(lines) and re.search(pattern, lines[number]):
                    return f"line {number + 1} {words}"
    return None


def _check_size(text: str) -> None:
    """Refuses YAML that is too large or too deep.

    PyYAML's loader has no limits, and deep nesting crashes the process.
    """
    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH + 1:
            raise ValueError(_TOO_DEEP)
        if count > 4 * MAX_VALUES:  # a value takes at most three events: its key, its start and its end
            raise ValueError(_TOO_MANY)


def _scalar(text: str) -> Any:
    """Gives unquoted text its meaning.

    A number only if it would be written the same way again. YAML 1.1's `NO` and `0123` stay text.
    """
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) < 24 and text[-1].isdigit():
        for kind in (int, float):
            try:
                if str(kind(text)) == text:
                    return kind(text)
            except ValueError:
                continue
    return text


class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """A YAML loader that obeys no tag, and leaves the meaning of unquoted text to `_scalar`."""


_Loader.add_implicit_resolver("!unquoted", re.compile(""), None)
_Loader.add_constructor("!unquoted", lambda loader, node: _scalar(loader.construct_scalar(node)))


class _Copier:
    """Writes aliases out in full, which is where a small file can grow without bound."""

    def __init__(self) -> None:
        self.values = self.characters = 0

    def copy(self, value: Any, depth: int, *, secret: bool) -> Any:
        self.values += 1
        self.characters += len(value) if isinstance(value, str) else 0
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise ValueError(_TOO_MANY)
        if isinstance(value, dict):
            return self._mapping(value, depth, secret=secret)
        if isinstance(value, list):
            return [self.copy(item, depth + 1, secret=secret) for item in value]
        if secret and value not in (None, "") and not isinstance(value, bool):
            return MASK
        return mask_secrets(value) if isinstance(value, str) else value

    def _mapping(self, mapping: dict[Any, Any], depth: int, *, secret: bool) -> dict[str, Any]:
        copied: dict[str, Any] = {}
        for key, value in mapping.items():
            name = key if isinstance(key, str) else json.dumps(key)
            self.characters += len(name)
            item = self.copy(value, depth + 1, secret=secret or is_secret_name(name))
            sources = item if isinstance(item, list) else [item]
            if name == "<<" and all(isinstance(source, dict) for source in sources):  # YAML's way to inherit
                for source in sources:
                    copied |= {inherited: source[inherited] for inherited in source if inherited not in copied}
            else:
                copied[mask_secrets(name)] = item
        return copied
