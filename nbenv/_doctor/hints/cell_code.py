"""What a cell's text tells: which cell it is, and whether it changes anything."""

import ast
import re
import zlib

from nbenv._base.redaction import mask_secrets

_LONGEST = 20_000  # characters. A longer cell has data pasted into it
_NO_PART_OF_IT = r"(?m)^[ \t]*(#.*|[%!](uv )?pip3? .*)?(\n|\Z)"  # comments, installs and empty lines
_ONLY_SHOW = ("print", "display", "len", "type", "dir", "help", "head", "describe", "info", "sum", "mean")
_LINES_THAT_ONLY_SHOW = r"[%!] ?(pip|uv pip|nbenv|ls|pwd|cat|head|nvidia-smi)\b.*"


def checksum(code: str) -> str:
    """Sums up a cell's text. A password is masked first, so that the sum cannot confirm a guess at it."""
    text = mask_secrets(re.sub(_NO_PART_OF_IT, "", code[:_LONGEST]).strip()) + str(len(code) // _LONGEST)
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def only_looks(cell: str, *, has_failed: bool = False) -> bool:
    """Whether a cell does no more than import, install and show things. A lone statement that failed did nothing."""
    try:
        statements = ast.parse(re.sub(rf"(?m)^{_LINES_THAT_ONLY_SHOW}", "", cell)).body
    except SyntaxError:  # which has not run, unless it is a magic or a command
        return has_failed and not re.search(r"(?m)^\s*[%!]", cell)
    return all(map(_only_shows, statements)) or (
        has_failed and len(statements) == 1 and not hasattr(statements[0], "body")
    )


def _only_shows(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Expr):
        return isinstance(statement, (ast.Import, ast.ImportFrom))
    outermost = next((node.func for node in ast.walk(statement) if isinstance(node, ast.Call)), None)
    return outermost is None or getattr(outermost, "id", getattr(outermost, "attr", None)) in _ONLY_SHOW
