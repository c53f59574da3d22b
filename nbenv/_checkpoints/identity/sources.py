"""Finds the text of running code: in a file, in one of IPython's cells, or in a cell under `%%time`."""

import ast
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType

from nbenv._checkpoints.variables import bytecode
from nbenv._checkpoints.variables.bytecode import For
from nbenv._machine.hosts.frontends import current_cell_source, current_shell
from nbenv._machine.software.conflicts import process_start

TIMED = "<timed exec>"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def statement_of(statement: For) -> ast.For | None:
    for tree in trees_of(statement.flow.code):
        loops = [node for node in _definitions(tree) if isinstance(node, ast.For)]
        found = [node for node in loops if node.lineno <= statement.line <= (node.iter.end_lineno or 0)]
        if found:
            return found[-1]
    return None


def definitions_of(code: CodeType) -> list[ast.AST]:
    """Returns a function's definition. For a lambda it returns those on its line that could be it."""
    for tree in trees_of(code):
        if found := [node for node in _definitions(tree) if _defines(node, code)]:
            return found
    return []


def trees_of(code: CodeType) -> Iterator[ast.Module]:
    """Yields what code may have been compiled from. A file that has been edited since counts only if it still fits."""
    name = code.co_filename
    if name == TIMED:
        cells = [current_cell_source(), *reversed(cells_so_far())]
        texts, is_sure = (as_python(cell) for cell in cells if cell.lstrip().startswith("%%time")), False
    else:
        linecache.checkcache(name)
        texts = (text for text in ["".join(linecache.getlines(name))] if text)
        is_sure = not os.path.isfile(name) or os.path.getmtime(name) < process_start() or _is_a_cell(name)
    for text in texts:
        is_this_cell = name == TIMED and code.co_name == "<module>"
        if (tree := parsed(text)) and (is_sure or is_this_cell or _compiles_to(tree, code)):
            yield tree


def cells_so_far() -> list[str]:
    """Lists the cells that this kernel has run, as they were typed. The present one may be the last."""
    history = getattr(current_shell(), "history_manager", None)
    return list(history.input_hist_raw) if history else []


def as_python(cell: str) -> str:
    """Turns a cell's magics into calls, and takes off a `%%time` or a `%%capture` that only runs the rest."""
    shell, body = current_shell(), re.sub(r"\A\s*%%(time|capture)\b.*\n", "", cell)
    with suppress(SyntaxError, RuntimeError):
        return str(shell.transform_cell(body)) if shell else body
    return ""


@lru_cache(maxsize=64)
def parsed(text: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them already
        return ast.parse(text)
    return None


def compiled(tree: ast.Module) -> CodeType | None:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code: CodeType = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return code
    return None


def _is_a_cell(name: str) -> bool:
    """The debugger writes cells to files, and IPython gives a cell no time in the cache."""
    entry = linecache.cache.get(name, ())
    return len(entry) > 1 and entry[1] is None


def _compiles_to(tree: ast.Module, code: CodeType) -> bool:
    whole = compiled(tree)
    alike = (each for each in bytecode.nested_codes(whole) if each.co_name == code.co_name) if whole else ()
    return any(each.co_firstlineno == code.co_firstlineno and _gist(each) == _gist(code) for each in alike)


def _gist(code: CodeType) -> list[str]:
    """Leaves out how a method is loaded, which depends on whether the same text has the module's `import`."""
    instructions = (each for each in bytecode.all_instructions(code) if not isinstance(each.argument, CodeType))
    return [
        f"{each.name.replace('METHOD', 'ATTR')} {each.argument if not bytecode.is_a_jump(each) else ''}"
        for each in instructions
        if not bytecode.is_idle(each)
    ]


@lru_cache(maxsize=64)
def _definitions(tree: ast.Module) -> list[ast.AST]:
    return [node for node in ast.walk(tree) if isinstance(node, (*_FUNCTIONS, ast.Lambda, ast.GeneratorExp, ast.For))]


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, _FUNCTIONS):
        first_line = min(each.lineno for each in (node, *node.decorator_list))
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    kind = {"<lambda>": ast.Lambda, "<genexpr>": ast.GeneratorExp}.get(code.co_name)
    if not isinstance(node, ast.expr) or type(node) is not kind or node.lineno != code.co_firstlineno:
        return False
    words = {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}
    return words.issuperset(code.co_names)
