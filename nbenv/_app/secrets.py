"""`env.secret()`: from the environment, then the host's vault, then a `.env` file."""

from __future__ import annotations

import errno
import io
import json
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._core.facts import Platform
from nbenv._core.records import NbenvError
from nbenv._core.redaction import MASK, export_secret, mask_secrets
from nbenv._core.system import explain
from nbenv._core.threads import within
from nbenv._core.words import listing, size
from nbenv._hosts.vaults import ask_vault
from nbenv._storage.drive import Drive

_FILE_NAMES = (".env", ".env.txt")  # Notepad adds the suffix, and Explorer hides it
_LARGEST_FILE = 100 << 10  # with a variable of 128 KiB, Linux would start no more programs
_CURLY_QUOTES = ("“", "”", "„", "‘", "’")


class Secret(str):
    """A string that does not show as a cell's result, or inside a list or a dict. `print()` does show it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(MASK)


def find_secret(name: object, default: object, project: Path, platform: Platform, silent_vaults: dict[str, str]) -> Any:
    """Looks for a secret in the environment, the host's vault and `.env` files.

    A `default` of `...` means none. `silent_vaults` has the vaults that have timed out, each with its advice.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}.")
    if not re.fullmatch(r"[^\s=\0]+", name):
        raise ValueError("name must be that of a variable, such as 'HF_TOKEN', with no space or '='.")
    advice: list[str] = []
    folders = [project]
    with suppress(OSError):  # it may have been deleted
        folders.append(Path.cwd())
    folders = list(dict.fromkeys(folders))
    value = (
        os.environ.get(name) or _from_vault(name, platform, silent_vaults, advice) or _from_files(name, folders, advice)
    )
    if not value and default is not ...:
        return default
    if not value:
        files = listing((str(folder / ".env") for folder in folders), "or")
        advice.append(f"{'Or put' if platform.vault else 'Put'} a line that starts with `{name}=` in {files}.")
        raise NbenvError(" ".join([f"The secret {name} is not available.", *advice]).replace(name, mask_secrets(name)))
    try:
        export_secret(name, value)
    except ValueError:  # its text would quote the value
        raise NbenvError(f"{name} has a character that a variable cannot hold here. Try PYTHONUTF8=1.") from None
    return Secret(value)


def _from_vault(name: str, platform: Platform, silent_vaults: dict[str, str], advice: list[str]) -> str | None:
    if platform.name in silent_vaults:
        advice.append(silent_vaults[platform.name])
        return None
    answer = ask_vault(platform, name)
    if answer.timed_out:
        silent_vaults[platform.name] = answer.advice
    if answer.advice:
        advice.append(answer.advice)
    value = answer.value or ""
    # A pasted token often brings a space or a newline along, but a key of several lines needs its last newline.
    return value if "\n" in value.strip() else value.strip()


def _from_files(name: str, folders: list[Path], advice: list[str]) -> str | None:
    from dotenv import dotenv_values

    for folder in folders:
        try:
            texts = within(Drive.ANSWER_SECONDS, partial(_read_files, folder))
        except OSError as error:
            advice.append(f"The .env in {folder} cannot be read ({explain(error)}).")
            continue
        for path, text in texts.items():
            value = dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False).get(name)
            if value:
                _require_clean(name, value, path)
                return value
            if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", text):
                advice.append(f"{path} mentions it, but gives it no value. Check that line's spelling and quotes.")
    return None


def _read_files(folder: Path) -> dict[Path, str]:
    texts = {}
    for path in (folder / name for name in _FILE_NAMES):
        if path.is_file():  # a virtual environment may have that name too
            if path.stat().st_size > _LARGEST_FILE:
                raise OSError(errno.EFBIG, f"it is larger than {size(_LARGEST_FILE)}")
            data = path.read_bytes()
            texts[path] = data.decode(json.detect_encoding(data), errors="replace")  # UTF-8 or 16, by its BOM
    return texts


def _require_clean(name: str, value: str, path: Path) -> None:
    if "\ufffd" in value or "\0" in value:
        raise NbenvError(f"The value of {name} in {path} is not UTF-8. Save the file again, as UTF-8.")
    if value.startswith(_CURLY_QUOTES):
        raise NbenvError(f"The value of {name} in {path} is in curly quotes. Use straight ones, or none.")
