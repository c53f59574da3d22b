"""Sums up a loop or a function so that comments, layout, prints and the Python version make no difference."""

import ast
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType

from nbenv._checkpoints.identity import sources
from nbenv._checkpoints.identity.outputs import HARMLESS, Callee, spelling, without_outputs
from nbenv._checkpoints.identity.temporaries import without_temporaries
from nbenv._checkpoints.identity.traits import digest_of
from nbenv._checkpoints.variables import bytecode
from nbenv._checkpoints.variables.bytecode import For, Instruction

_BY_TEXT = ("run_line_magic", "system", "getoutput", "eval", "exec", "globals", "locals")
_NOT_MEANING = ("ctx", "kind", "type_comment")


@dataclass
class Summary:
    """A piece of code, and what it uses. It is the same as another if they have a sum in common."""

    sums: list[str]  # of its syntax tree if there is one, and of its instructions on this Python
    with_temporaries: list[str] = field(default_factory=list)  # a loop's, with the variables that it only prints
    has_a_tree: bool = False
    is_empty: bool = False
    iterated: set[str] = field(default_factory=set)  # the names and attributes that a `for` goes through
    names: list[str] = field(default_factory=list)  # that it reads, in order
    words: set[str] = field(default_factory=set)  # the attributes that it reads, and its texts
    in_head: set[str] = field(default_factory=set)  # the words after a loop's `in`, such as the "epochs" of a config
    wholes: set[str] = field(default_factory=set)  # names and attributes that are used other than as `config["lr"]`
    handed: set[tuple[str, str]] = field(default_factory=set)  # the first name of a call, with each argument's last
    imports: set[str] = field(default_factory=set)
    indexed: set[str] = field(default_factory=set)  # names that are used only as in `texts[start : start + 8]`


def of_a_loop(statement: For, callees: frozenset[Callee]) -> Summary:
    flow = statement.flow
    body = [(number, flow.instructions[number]) for number in sorted(flow.body_of(statement.head))]
    compiled, loop = _of_instructions(body), sources.statement_of(statement)
    if loop is None:
        return compiled
    summary = _of_a_loops_tree(loop, callees)
    return replace(
        summary, sums=summary.sums + compiled.sums, with_temporaries=summary.with_temporaries + compiled.sums
    )


@lru_cache(maxsize=64)
def _of_a_loops_tree(loop: ast.For, callees: frozenset[Callee]) -> Summary:
    # The items count by themselves, so of the head only an `enumerate()` is left.
    items: ast.expr = ast.Constant(None)
    if any(spelling(node) == "enumerate()" for node in ast.walk(loop.iter)):
        items = ast.Call(ast.Name("enumerate", ast.Load()), [items], [])
    whole = [ast.For(loop.target, items, loop.body, [])]
    strict = without_outputs(whole, callees)
    kept = without_temporaries(strict, whole)
    summary = _of_trees(kept, callees)
    summary.with_temporaries = [digest_of(_spelt(strict))]
    summary.in_head = set(_words(ast.walk(loop.iter)))
    summary.indexed = _indexed_by(spelling(loop.target), kept)
    return summary


def of_a_function(code: CodeType, callees: frozenset[Callee] = frozenset()) -> Summary:
    return _of_a_function(code, code.co_filename, callees)  # codes of different files may be equal


def as_a_callee(name: str, code: CodeType) -> Callee:
    summary, parameters = of_a_function(code), tuple(_parameters_of(code).split(","))
    if not summary.has_a_tree or not {"locals", "vars", "eval"}.isdisjoint(summary.names):
        return Callee(name, only_shows=False)
    unused, looked_up = frozenset(parameters).difference(summary.names), frozenset(parameters) - summary.wholes
    return Callee(name, summary.is_empty, parameters, unused, looked_up)


@lru_cache(maxsize=2048)
def _of_a_function(code: CodeType, file: str, callees: frozenset[Callee]) -> Summary:
    compiled = _of_instructions(list(enumerate(bytecode.flow_of(code).instructions)), _parameters_of(code))
    definitions = sources.definitions_of(code)
    if not definitions:
        return compiled
    parts: list[ast.AST] = []
    for each in definitions:  # the defaults and the decorators count by their values
        body = _without_its_items(each) if isinstance(each, ast.GeneratorExp) else getattr(each, "body", each)
        parts += body if isinstance(body, list) else [ast.Return(body)]  # type: ignore[arg-type]
    kept = without_temporaries(without_outputs(parts, callees), parts)
    summary = _of_trees([ast.Name(_parameters_of(code), ast.Store()), *kept], callees)
    return replace(summary, sums=summary.sums + compiled.sums, has_a_tree=True, is_empty=not kept)


def _without_its_items(expression: ast.GeneratorExp) -> ast.GeneratorExp:
    """What follows its first `in` has been worked out already, and counts by its value."""
    first, *others = expression.generators
    return ast.GeneratorExp(
        expression.elt, [ast.comprehension(first.target, ast.Constant(None), first.ifs, 0), *others]
    )


def of_a_text(text: str) -> Summary:
    tree = sources.parsed(text)
    return _of_trees(without_outputs(tree.body)) if tree else Summary([digest_of(text)])


def _parameters_of(code: CodeType) -> str:
    return ",".join(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _of_trees(kept: Sequence[ast.AST], callees: Iterable[Callee] = ()) -> Summary:
    nodes = [node for tree in kept for node in _in_order(tree)]
    summary = Summary([digest_of(_spelt(list(kept)))], words=set(_words(nodes)))
    changed = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    summary.words |= {node.attr for node in changed if isinstance(node, ast.Attribute)}
    names = [node for node in nodes if isinstance(node, ast.Name) and (_is_read(node) or node in changed)]
    summary.names = list(dict.fromkeys(node.id for node in names))
    looked_up = {id(owner) for node in nodes if (owner := _looked_up_in(node))}
    looked_up |= {id(each) for callee in callees for each in _only_looked_up_by(callee, nodes)}
    iterated = (spelling(node.iter) for node in nodes if isinstance(node, (ast.For, ast.comprehension)))
    summary.iterated = {re.sub(r"\.(items|keys|values)\(\)$", "", each).rpartition(".")[2] for each in iterated}
    summary.wholes = {_last_name(node) for node in nodes if _is_read(node) and id(node) not in looked_up}
    for node in nodes:
        if isinstance(node, ast.Call):
            first = spelling(node.func).partition(".")[0]
            summary.handed |= {(first, _last_name(each)) for each in (*node.args, *(k.value for k in node.keywords))}
        elif isinstance(node, ast.Import):
            summary.imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            summary.imports.add(node.module)
    return _with_names_in_texts(summary)


def _with_names_in_texts(summary: Summary) -> Summary:
    """Code such as `%time train()` names its variables in a text."""
    if not {*summary.names, *summary.words}.isdisjoint(_BY_TEXT):
        found = sorted({name for text in summary.words for name in re.findall(r"[^\W\d]\w*", text)})
        summary.names += [name for name in found if name not in summary.names]
        summary.words.update(found)
        summary.wholes.update(found)
    return summary


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for part in ast.iter_child_nodes(node):
        yield from _in_order(part)


def _spelt(part: object) -> str:
    """Writes a tree as every Python does. A newer one adds fields, which are empty for older code."""
    if isinstance(part, list):
        return f"[{','.join(map(_spelt, part))}]"
    if isinstance(part, ast.Constant):
        return ascii(part.value)
    if isinstance(part, ast.JoinedStr):
        return "f" + _spelt([each for each in part.values if getattr(each, "value", None) != ""])
    if not isinstance(part, ast.AST):
        return ascii(part)
    fields = [(name, each) for name, each in ast.iter_fields(part) if name not in _NOT_MEANING]
    filled = [f"{name}={_spelt(each)}" for name, each in fields if each is not None and each != []]
    return f"{type(part).__name__}({','.join(filled)})"


def _words(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Attribute) and _is_read(node):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.MatchClass):
            yield from node.kwd_attrs


def _is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), (ast.Load, ast.Del))


def _last_name(node: ast.AST) -> str:
    return spelling(node).rpartition(".")[2]


def _looked_up_in(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Subscript(value=owner, slice=ast.Constant()):
            return owner
        case ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[ast.Constant(), *_]):
            return owner
    return None


def _only_looked_up_by(callee: Callee, nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, ast.Call) and spelling(node.func) == callee.name:
            given = [
                *zip(callee.parameters, node.args, strict=False),
                *((each.arg, each.value) for each in node.keywords),
            ]
            yield from (value for parameter, value in given if parameter in callee.looked_up)


def _indexed_by(target: str, kept: Sequence[ast.AST]) -> set[str]:
    nodes = [node for tree in kept for node in ast.walk(tree)]
    indexed: Counter[str] = Counter()
    for node in nodes:
        if isinstance(node, ast.Subscript) and _is_read(node):  # data that it writes to comes back at its old length
            index = node.slice.lower if isinstance(node.slice, ast.Slice) and node.slice.upper else node.slice
            if isinstance(index, ast.Name) and index.id == target:
                indexed[re.sub(r"\.i?loc$", "", spelling(node.value))] += 1
    uses = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    return {name for name, count in indexed.items() if uses[name] == count}


def _of_instructions(numbered: Sequence[tuple[int, Instruction]], parameters: str = "") -> Summary:
    """For code that has no text, as under `exec()`. Of all that only shows something, it knows just `print()`."""
    kept = _without_prints(numbered)
    places = [number for number, _ in kept]
    summary, lines = Summary([]), [sys.implementation.cache_tag, parameters]
    for _, each in kept:
        argument = each.argument
        if each.target is not None:
            argument = sum(place < each.target for place in places)
        elif isinstance(argument, CodeType):
            inner = _of_instructions(list(enumerate(bytecode.flow_of(argument).instructions)), _parameters_of(argument))
            summary.names += inner.names
            summary.words |= inner.words
            argument = inner.sums
        elif isinstance(argument, frozenset):
            argument = sorted(map(ascii, argument))
        elif each.name.startswith(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST")):
            summary.words |= {
                word for word in (argument if type(argument) is tuple else [argument]) if type(word) is str
            }
        summary.names += [name for action, name in each.uses if action != "STORE"]
        lines.append(f"{each.name.replace('METHOD', 'ATTR')} {argument!a}")
    summary.names = list(dict.fromkeys(summary.names))
    summary.sums, summary.wholes = [digest_of("\n".join(lines))], {*summary.names, *summary.words}
    summary.imports = {each.argument for _, each in kept if each.name == "IMPORT_NAME"}
    return _with_names_in_texts(summary)


def _without_prints(numbered: Sequence[tuple[int, Instruction]]) -> list[tuple[int, Instruction]]:
    kept: list[tuple[int, Instruction]] = []
    start = None
    for number, each in numbered:
        start = len(kept) if each.uses == (("LOAD", "print"),) else start
        kept.append((number, each))
        if each.name == "POP_TOP" and start is not None:
            if _is_a_plain_print([instruction for _, instruction in kept[start:]]):
                del kept[start:]
            start = None
    return kept


def _is_a_plain_print(instructions: Sequence[Instruction]) -> bool:
    calls = sum(each.name.startswith("CALL") for each in instructions)
    names = [each.argument for each in instructions if each.name.startswith("LOAD") and "CONST" not in each.name]
    harmless = sum(isinstance(name, str) and bool(re.fullmatch(HARMLESS, name)) for name in names)
    has_a_file = any(type(each.argument) is tuple and "file" in each.argument for each in instructions)
    names_a_keyword = any(each.name == "KW_NAMES" for each in instructions)  # Python 3.11 does not say which
    stores = any(each.name.startswith("STORE") for each in instructions)
    return calls <= 1 + harmless and not (has_a_file or names_a_keyword or stores)
