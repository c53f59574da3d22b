"""Keeps, of a line of code or an error's message, only what is known to be harmless. The journal stores nothing else.

A key can have any shape, so this looks for words, file names and numbers instead, and masks the rest.
The patterns are strings, so that each is compiled only when it is needed.
"""

import re
from functools import lru_cache
from itertools import pairwise

from nbenv._base.redaction import MASK, is_secret_name, mask_secrets, without_exported_secrets

_LONGEST_WORD = 15  # "hyperparameters". Hardly any key is that short
_LONGEST_NAME = 40  # several words run together, as in a class's name
_LONGEST_MESSAGE = 200
_MOST_LINES = 50
_MOST_ARGUMENTS = 60  # more than a recorded line has room for
# A string may lack its end, since only one line of a cell is read.
_STRING = r"""(?P<quote>"{3}|'{3}|["'])(?P<content>(?:\\.|.)*?)(?:(?P<end>(?P=quote))|$)"""
_PYTHON_PIECE = rf"{_STRING}|#(?P<comment>.*)|(?P<command>(?<=[=:]) *[!%].*)|\w+://\S+|[\w.+/-]+"
_SHELL_ARGUMENT = r"""(?:"[^"]*"?|'[^']*'?|[^\s"'])+"""
_MESSAGE_PIECE = r"""(?<!\w)(?P<quote>["'])(?P<content>.{0,400}?)(?P=quote)(?!\w)|[^\s"']+"""
_URL = r"(?P<scheme>[a-z][a-z0-9+]{0,20}://)(?:[^/?#]*@)?(?P<host>[\w.-]+(?::\d{1,5})?)(?P<rest>[/?#].*)?"
_NUMBER = r"\d{1,5}(\.\d{1,5}){0,3}(e-?\d\d?)?"  # also a version
_AUTOMAGIC = r"(pip|conda|env|set_env|run|cd|ls|cat|cp|mv|mkdir) +[\w/.~-]"


def harmless_code(line: str) -> str:
    """Masks a line of a cell: Python, a magic or a shell command."""
    line = without_exported_secrets(line)
    is_command = line.startswith(("!", "%")) or re.match(_AUTOMAGIC, line)
    return mask_secrets(_command(line) if is_command else _python(line))


def harmless_error(error: BaseException, *, whole: bool = False) -> str:
    """Gives an error's type and its message, masked. Unless it is to be `whole`, that is cut to one short line."""
    try:
        lines = without_exported_secrets(str(error)).strip().splitlines()
    except Exception:  # its own __str__ is broken
        lines = []
    message = "\n".join(mask_secrets(_prose(line[:4000])) for line in lines[: _MOST_LINES if whole else 1])
    if not whole and len(message) > _LONGEST_MESSAGE:
        message = message[: _LONGEST_MESSAGE - 1] + "…"
    return f"{type(error).__name__}: {message.replace('`', chr(39))}" if message else type(error).__name__


def _python(line: str) -> str:
    has_secret = any(mark in line for mark in "\"'#") and _mentions_a_secret(line)

    def keep(piece: re.Match[str]) -> str:
        if piece["quote"]:
            return _quoted(piece["quote"], piece["content"], has_secret) if piece["end"] else MASK
        if piece["comment"] is not None:
            return f"# {MASK}" if has_secret else f"#{_prose(piece['comment'])}"
        if piece["command"]:  # files = !ls
            return f" {_command(piece['command'])}"
        return _url(piece[0]) if "://" in piece[0] else piece[0] if _is_made_of_names(piece[0]) else MASK

    return re.sub(_PYTHON_PIECE, keep, line)


def _command(line: str) -> str:
    """Masks a shell command or a magic. What follows `-p`, or a word such as `login`, may be a password."""
    if timed := re.match(r"%time(it)? +", line):
        return timed[0] + _python(line[timed.end() :])

    program, *arguments = re.findall(_SHELL_ARGUMENT, line)[:_MOST_ARGUMENTS]
    kept = [program if re.fullmatch(r"[!%]*[\w./-]*", program) and _is_made_of_names(program) else MASK]
    has_secret = False
    for before, argument in pairwise([program, *arguments]):
        has_secret = has_secret or _mentions_a_secret(before)
        follows_a_flag = before in ("-p", "-P", "-a", "-k") and not program.endswith(("mkdir", "cp"))
        kept.append(_argument(argument, has_secret or follows_a_flag))
    return " ".join(kept)


def _argument(argument: str, may_be_secret: bool) -> str:
    if re.fullmatch(r"[|&;<>.-]{1,2}|2>&1|-[pP]|-(?![pP])[A-Za-z]{1,4}", argument):
        return argument
    if quoted := re.fullmatch(r"""(["'])([^"']*)\1""", argument):
        return _quoted(quoted[1], quoted[2], may_be_secret)
    if argument.startswith("--") and _is_word(argument[2:]):
        return argument
    if (pair := re.fullmatch(r"([\w.-]+[<>~=]?=)([^=]+)", argument)) and _is_made_of_names(pair[1], _LONGEST_WORD):
        return pair[1] + _argument(pair[2], may_be_secret or _mentions_a_secret(pair[1]))
    if argument.startswith("-"):  # a value can be run together with its flag, as in -pPASSWORD
        return MASK
    if not may_be_secret and re.fullmatch(_NUMBER, argument):
        return argument
    return _quoted("", argument, may_be_secret)


def _prose(text: str) -> str:
    has_secret = _mentions_a_secret(text)

    def keep(piece: re.Match[str]) -> str:
        if piece["quote"]:
            return _quoted(piece["quote"], piece["content"], has_secret)
        if url := re.search(r"[a-z][a-z0-9+]{0,20}://.*", piece[0]):
            return _url(url[0])
        core = piece[0].strip("()[]{}<>.,:;!?`")
        if has_secret:
            is_kept = not core or _is_word(core) or (core.isdigit() and len(core) <= 3)
        else:
            is_kept = len(core) < 3 or (not re.search(r"[^\w.,:=/\\()\[\]<>%+~-]", core) and _is_made_of_names(core))
        return piece[0] if is_kept else MASK

    return re.sub(_MESSAGE_PIECE, keep, text)


def _quoted(quote: str, content: str, may_be_secret: bool) -> str:
    """Keeps a string or an argument that is a word or a file's name. Beside talk of a secret, a word may be one."""
    if "://" in content:
        return f"{quote}{_url(content)}{quote}"
    is_variable = re.fullmatch(r"\$?[A-Z]+(_[A-Z]+)+|\{[a-z_.]+\}", content) and _is_made_of_names(content)
    is_plain = (len(content) <= 4 and not content.isdigit()) or _is_word(content) or _is_file_name(content)
    return f"{quote}{content}{quote}" if len(content) < 3 or is_variable or (is_plain and not may_be_secret) else MASK


def _url(url: str) -> str:
    """Keeps a URL's scheme and host."""
    parts = re.fullmatch(_URL, url)
    if parts is None or not _is_made_of_names(parts["host"]):
        return MASK
    return parts["scheme"] + parts["host"] + (f"/{MASK}" if parts["rest"] else "")


def _mentions_a_secret(text: str) -> bool:
    names = {name.lower(): name for name in re.findall(r"\w+", text[:1000])}
    everyday = ("key", "pass")  # `mask_secrets` judges what is given to these
    return any(
        not {"pw", "login"}.isdisjoint(lowered.split("_")) or (lowered not in everyday and is_secret_name(name))
        for lowered, name in names.items()
    )


def _is_word(text: str) -> bool:
    """Whether it is a word, or a few that are joined, as in `bert-base-uncased`. A digit makes it a password."""
    return bool(re.fullmatch(r"[^\W\d]+([.-][^\W\d]+)*", text)) and _is_made_of_names(text, _LONGEST_WORD)


def _is_file_name(text: str) -> bool:
    has_a_folder_or_a_suffix = re.search(r"[/\\]|\.(7z|[a-z][a-z\d]{0,10})$", text)
    has_shape = has_a_folder_or_a_suffix and re.fullmatch(r"([A-Z]:)?[\w./\\{}$*~ -]+", text)
    return bool(has_shape) and _is_made_of_names(text, _LONGEST_WORD)


@lru_cache(maxsize=256)  # this runs before every cell, and cells share most of their names
def _is_made_of_names(text: str, longest: int = _LONGEST_NAME) -> bool:
    """Whether each run of letters and digits is a name or a number, and they are not a key's even groups."""
    runs = re.findall(r"[A-Za-z0-9]+", text)  # keys are made of these
    is_grouped = text.count("-") >= 3 and re.search(r"\b(\w{4}(-\w{4}){3}|\w{5}(-\w{5}){3})\b", text, re.ASCII)
    is_number = re.fullmatch(r"[+-]?\d{1,12}\.\d+(e[+-]?\d+)?", text)
    return bool(is_number) or (not is_grouped and all(len(run) <= longest and _is_name(run) for run in runs))


def _is_name(run: str) -> bool:
    """Whether letters and digits read as a name, such as `csv`, `resnet50` or `AutoModelForCausalLM`, or a number."""
    if len(run) <= 4:
        return True
    if re.fullmatch(r"\d{1,12}|\d{1,5}(x\d{1,5})+", run):
        return True
    if not re.fullmatch(r"[A-Za-z]+(\d{1,3}([a-z]?|[a-z]?[A-Z][A-Za-z]*))?", run):
        return False
    parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", run.lower() if run.isupper() else run)
    letters, in_words = sum(map(len, parts)), sum(len(part) for part in parts if _can_be_said(part))
    if len(run) <= 9:  # cudnn, MSELoss
        return in_words >= 4 or (len(run) <= 6 and len(parts) == 1)
    return in_words >= 0.6 * letters and letters >= 3 * len(parts) - 1 and letters - in_words <= 6


def _can_be_said(word: str) -> bool:
    is_right_size = 3 <= len(word) <= _LONGEST_WORD and not word.isupper()
    vowels = sum(map(word.lower().count, "aeiouy"))
    has_odd_letters = re.search(r"[^aeiouy]{6}|q[^u]|[jvz][^aeiouyz]|[^aeinouy]x", word.lower().removesuffix("s"))
    return is_right_size and 6 * vowels >= len(word.removesuffix("s")) - 2 and vowels > 0 and not has_odd_letters
