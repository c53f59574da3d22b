"""`env.secret()`: from the environment, then the host's vault, then a `.env` file."""

import errno
import importlib
import io
import json
import multiprocessing
import os
import re
import string
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._base.errors import NbenvError, explain
from nbenv._base.redaction import MASK, export_secret, mask_secrets
from nbenv._base.threads import within
from nbenv._base.words import listing, size
from nbenv._machine.facts import Platform
from nbenv._machine.hosts.frontends import current_execution, current_shell, is_colab_shell
from nbenv._project.drive.google_drive import Drive

_FILE_NAMES = (".env", ".env.txt")  # Notepad adds the suffix, and Explorer hides it
_LARGEST_FILE = 100 << 10  # with a variable of 128 KiB, Linux would start no more programs
_CURLY_QUOTES = ("“", "”", "„", "‘", "’")
# What comes along when a key is copied from a web page, a chat or a PDF: zero-width and other invisible characters.
_INVISIBLE = "\u00a0\u00ad\u200b\u200c\u200d\u200e\u200f\u202a\u202c\u202f\u2060\u2066\u2069\ufeff"


def _kept_hidden(method: Any) -> Callable[..., Any]:
    return lambda secret, *arguments, **options: Secret(method(secret, *arguments, **options))


class Secret(str):
    """A string that does not show as a cell's result, or inside a list or a dict. `print()` does show it.

    A trimmed copy stays hidden too. A path or a header made from it is a plain `str`, which any library takes.
    """

    __slots__ = ()

    strip, lstrip, rstrip = map(_kept_hidden, (str.strip, str.lstrip, str.rstrip))
    removeprefix, removesuffix, replace = map(_kept_hidden, (str.removeprefix, str.removesuffix, str.replace))

    def __repr__(self) -> str:
        return repr(MASK)

    def split(self, *arguments: Any, **options: Any) -> list[str]:
        return [Secret(piece) for piece in super().split(*arguments, **options)]

    def splitlines(self, keepends: bool = False) -> list[str]:
        return [Secret(line) for line in super().splitlines(keepends)]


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
                _require_complete(name, value, text, subject)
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


def _require_complete(name: str, value: str, text: str, subject: str) -> None:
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


class Answer(NamedTuple):
    value: str | None = None
    advice: str = ""  # without a value: why, and where to click
    timed_out: bool = False  # the advice is then that of `when_silent()`


def ask_vault(platform: Platform, name: str) -> Answer:
    if platform.vault is None:
        return Answer()
    try:
        return {"colab": _ask_colab, "kaggle": _ask_kaggle}[platform.vault](name, platform)
    except Exception as error:  # only its kind is told, since its text may quote the vault's reply
        advice = f"{platform.label}'s secrets cannot be read ({type(error).__name__}). See {platform.secrets_menu}."
        return Answer(advice=advice)


def when_silent(platform: Platform) -> str:
    """Words the advice for a vault that has timed out."""
    label, menu = platform.label, platform.secrets_menu
    if platform.vault == "colab":
        return f"{label}'s secrets did not answer. They work only in {label}'s own page, under {menu}."
    return f"{label}'s secrets ({menu}) did not answer. Switch on {platform.internet_menu}."


def _ask_colab(name: str, platform: Platform) -> Answer:
    menu = platform.secrets_menu
    # The reply comes from the browser, to the kernel. A fork that listened for it would disturb the kernel's socket.
    if not is_colab_shell(current_shell()) or multiprocessing.parent_process():
        return Answer(advice=f"Only a cell can read {menu}. Call `env.secret({name!r})` there before this starts.")
    userdata = importlib.import_module("google.colab.userdata")
    try:
        return Answer(userdata.get(name), f"It is empty. Give it a value under {menu}.")
    except userdata.SecretNotFoundError:
        return Answer(advice=f"Add it under {menu}, and switch on its Notebook access.")
    except userdata.NotebookAccessError:
        return Answer(advice=f"Colab has it, but not for this notebook. Switch on its Notebook access under {menu}.")
    except userdata.TimeoutException:
        return Answer(advice=when_silent(platform), timed_out=True)


def _ask_kaggle(name: str, platform: Platform) -> Answer:
    menu = platform.secrets_menu
    client = importlib.import_module("kaggle_secrets")
    attach = f"Add it under {menu}, and tick its box to attach it to this notebook."
    try:
        return Answer(client.UserSecretsClient().get_secret(name), f"It is empty. Give it a value under {menu}.")
    except client.BackendError:
        return Answer(advice=attach)
    except ConnectionError as error:
        # The client calls every HTTP error a ConnectionError too. A secret that is not attached gets a 400.
        status = getattr(error.__cause__, "code", None)
        if status in (401, 403):
            return Answer(advice=f"Kaggle no longer accepts this session ({status}). Stop it, and start a new one.")
        if status in (408, 429) or (status or 0) >= 500:
            return Answer(advice=f"Kaggle's secrets ({menu}) are busy or down ({status}). Try again in a minute.")
        if status:
            return Answer(advice=attach)
        cause = getattr(error.__cause__, "reason", error.__cause__)
        return Answer(advice=when_silent(platform), timed_out=isinstance(cause, TimeoutError))
