"""How nbenv shows things: a printed line, a warning, and the frame and styles of its HTML.

Styles are inline and literal, since an untrusted notebook loses <style> and var(). Text takes the page's own colour,
and greys are translucent, so one design reads in light and dark themes.
"""

import re
import sys
import warnings
from types import FrameType
from typing import TextIO

from nbenv._base import escape

# A mark always goes with a word, so colour never carries a meaning alone.
TONES = {
    "ok": ("46,160,87", "✓"),
    "info": ("66,135,235", "i"),
    "warning": ("214,143,0", "!"),
    "error": ("229,72,77", "✕"),
    "quiet": ("128,128,128", "–"),
    "unknown": ("128,128,128", "?"),
}
FONT = "font-family:system-ui,'Segoe UI',Roboto,sans-serif;font-size:13px;line-height:20px"
WIDTH = "920px"
MONO = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace;font-size:12px"
DIM = "opacity:0.72"
WRAP = "min-width:0;overflow-wrap:anywhere"

_ASCII = str.maketrans({"·": "|", "×": "x", "–": "-", "…": "...", "≥": ">="})


def hint_html(hint: str) -> str:
    colour = TONES["info"][0]
    return frame(
        f'<div style="background-color:rgba({colour},0.1);border-left:3px solid rgb({colour});border-radius:4px;'
        f'padding:5px 8px;margin:4px 0;{WRAP}"><b style="color:rgb({colour})">nbenv</b> {message_html(hint)}</div>'
    )


def frame(body: str, css_class: str = "") -> str:
    # These classes keep MathJax from typesetting whatever lies between two dollar signs.
    classes = f"nbenv tex2jax_ignore mathjax_ignore {css_class}".strip()
    return f'<div class="{classes}" style="{FONT};max-width:{WIDTH};padding-left:4px;text-align:left">{body}</div>'


def message_html(message: str) -> str:
    style = (
        f"{MONO};background-color:rgba(128,128,128,0.16);color:inherit;border-radius:4px;padding:1px 4px;"
        # A block of its own, so that a click or a triple click takes the command and nothing else.
        "white-space:pre-wrap;display:inline-block;line-height:16px;user-select:all"
    )
    return escape.with_code(message, words_html, lambda code: f'<code style="{style}">{escape.html(code)}</code>')


def words_html(words: str) -> str:
    """Escapes running text, and keeps each size in it on one line with its unit."""
    return re.sub(
        r"\b\d[\d.,]{0,16} ([KMGT]i)?B\b", r'<span style="white-space:nowrap">\g<0></span>', escape.html(words)
    )


def write(text: str, stream: TextIO | None) -> None:
    """Prints whatever the stream's encoding is. Under pythonw there is no stream."""
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        text = text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream, flush=True)


def warn(message: str) -> None:
    """Warns at the user's line. It shows every time, where Python would keep quiet when a cell is run again."""
    frame = _users_frame()
    module = frame.f_globals.get("__name__", "<unknown>")
    warnings.warn_explicit(f"nbenv: {message}", UserWarning, frame.f_code.co_filename, frame.f_lineno, module)


def _users_frame() -> FrameType:
    """Finds the innermost call that is not nbenv's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("nbenv.", "contextlib")):
        frame = frame.f_back
    return frame
