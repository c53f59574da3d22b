"""`env.secret()`: from the environment, then the host's vault, then a `.env` file."""

from __future__ import annotations

import errno
import io
import json
import os
import re
import string
import unicodedata
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.redaction import MASK, export_secret, mask_secrets
from nbenv._base.system import explain
from nbenv._base.threads import within
from nbenv._base.words import listing, size
from nbenv._machine.facts import Platform
from nbenv._machine.hosts.frontends import current_execution
from nbenv._machine.report_records import NbenvError
from nbenv._project.drive.google_drive import Drive
from nbenv._project.vaults import ask_vault, when_silent

_FILE_NAMES = (".env", ".env.txt")  # Notepad adds the suffix, and Explorer hides it
_LARGEST_FILE = 100 << 10  # with a variable of 128 KiB, Linux would start no more programs
_CURLY_QUOTES = ("“", "”", "„", "‘", "’")
# What comes along when a key is copied from a web page, a chat or a PDF: zero-width and other invisible characters.
_INVISIBLE = "\u00a0\u00ad\u200b\u200c\u200d\u200e\u200f\u202a\u202c\u202f\u2060\u2066\u2069\ufeff"


class Secret(str):
    """A string that does not show as a cell's result, or inside a list or a dict. `print()` does show it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(MASK)


def find_secret(
    name: object, default: object, folders: list[Path], platform: Platform, unanswered: dict[str, str]
) -> Any:
    """Looks for a secret in the environment, the host's vault and the `.env` files of `folders`.

    A `default` of `...` means none. `unanswered` has the name for which the vault timed out, with that cell's run.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}.")
    if not re.fullmatch(r"[^\s=\0]+", name):
        raise ValueError("name must be that of a variable, such as 'HF_TOKEN', with no space or '='.")
    advice: list[str] = []
    folders = list(dict.fromkeys(folders))
    value = (
        _without_invisibles(os.environ.get(name, ""), f"The variable {name}")
        or _from_vault(name, platform, unanswered, advice)
        or _from_files(name, folders, advice)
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


def _from_vault(name: str, platform: Platform, unanswered: dict[str, str], advice: list[str]) -> str | None:
    """Asks the host's vault.

    One that has timed out is asked only when a later cell wants the same secret. It may have been showing a dialog.
    """
    this_run = repr(current_execution())
    if unanswered and unanswered.get(name, this_run) == this_run:
        advice.append(f"{when_silent(platform)} To try again, run the cell that asks for {listing(unanswered)}.")
        return None
    answer = ask_vault(platform, name)
    unanswered.clear()
    if answer.timed_out:
        unanswered[name] = this_run
    if answer.advice:
        advice.append(answer.advice)
    value = _without_invisibles(answer.value or "", f"{platform.label}'s secret {name}")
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
                subject = f"The value of {name} in {path}"
                _require_clean(value, subject)
                _require_whole(name, value, text, subject)
                return _without_invisibles(value, subject)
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


def _require_clean(value: str, subject: str) -> None:
    if "\ufffd" in value or "\0" in value:
        raise NbenvError(f"{subject} is not UTF-8. Save the file again, as UTF-8.")
    if value.lstrip(_INVISIBLE).startswith(_CURLY_QUOTES):
        raise NbenvError(f"{subject} is in curly quotes. Use straight ones, or none.")


def _require_whole(name: str, value: str, text: str, subject: str) -> None:
    """Refuses the first line of a value that has several. Without quotes, that is all that dotenv reads."""
    is_open = value.count("{") > value.count("}") or value.count("[") > value.count("]")
    is_cut = value.count("-----BEGIN ") > value.count("-----END ") or (value[0] in "{[" and is_open)
    own_line = rf"(?m)^[ \t]*(?:export +)?{re.escape(name)}[ \t]*=[ \t]*{re.escape(value)}[ \t]*\r?\n"
    # The rest of a key that was wrapped is one word, which is neither a setting nor the name of one.
    more_of_a_key = r"(?![A-Z_][A-Z0-9_]*=?\s*$|[a-z_]+=\s*$)[\w+/.-]+={0,2}\s*$"
    if is_cut or re.search(own_line + more_of_a_key, text):
        raise NbenvError(f"{subject} goes on over several lines. Put it on one, or put all of it in single quotes.")


def _without_invisibles(value: str, subject: str) -> str:
    """Drops the invisible characters at the ends of a key. One inside a key that is otherwise ASCII is an error."""
    if value.strip(string.whitespace).strip(_INVISIBLE) != value.strip(string.whitespace):
        value = value.strip(string.whitespace + _INVISIBLE)
    others = [character for character in value if not character.isascii()]
    if others and all(character in _INVISIBLE for character in others):
        raise NbenvError(f"{subject} has an invisible {unicodedata.name(others[0]).lower()} in it. Copy it again.")
    return value
