"""Text stays text. In messages, and only there, a pair of backticks marks a command."""

from collections.abc import Callable
from html import escape

from nbenv._base.redaction import without_exported_secrets

# `$` starts mathematics, and `@` and `#` notify people and link issues on GitHub.
_MARKDOWN = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;", **{c: "\\" + c for c in "\\`*_[]|$#@"}})


def printable(text: str) -> str:
    """Spells out control characters, which could drive a terminal, and bytes that are not UTF-8.

    All text in every view passes through here, so this is also where a fetched secret is masked.
    """
    text = without_exported_secrets(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\u00a0\u3000" else ascii(c)[1:-1] for c in text)


def html(text: str) -> str:
    return escape(printable(text))


def markdown(text: str) -> str:
    escaped = printable(text).translate(_MARKDOWN)
    return escaped.replace("~", "\\~") if escaped.count("~") > 1 else escaped  # a pair would strike through


def with_code(message: str, prose: Callable[[str], str], code: Callable[[str], str]) -> str:
    parts = message.split("`")
    if len(parts) % 2 == 0 or "" in parts[1::2]:
        return prose(message)
    return "".join(code(part) if index % 2 else prose(part) for index, part in enumerate(parts))
