"""Takes out of a syntax tree the variables that only its prints have read, such as `mean` in `print(mean)`."""

import ast
import copy
from collections.abc import Collection, Sequence
from typing import Any

from nbenv._checkpoints.identity.outputs import may_change_something, spelling


def without_temporaries(kept: Sequence[ast.AST], whole: Sequence[ast.AST]) -> list[ast.AST]:
    """`kept` is what is left of the `whole` without its outputs."""
    shared = {name for node in _walk(whole) if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
    nodes = copy.deepcopy(list(kept))
    while True:
        before = sum(1 for _ in _walk(nodes))
        nodes = _block(nodes, _read_in(whole) - _read_in(nodes) - shared)
        if sum(1 for _ in _walk(nodes)) == before:
            return nodes


def _walk(trees: Sequence[ast.AST]) -> list[ast.AST]:
    return [node for tree in trees for node in ast.walk(tree)]


def _read_in(trees: Sequence[ast.AST]) -> set[str]:
    nodes = _walk(trees)
    added_to = {spelling(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    return added_to | {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}


def _block(statements: Sequence[Any], unread: Collection[str]) -> list[Any]:
    """Under an `if` that does something else too, a variable may keep an earlier iteration's value, and so stays."""
    kept = []
    for each in statements:
        if isinstance(each, (ast.For, ast.With)):
            each.body = _block(each.body, unread)
        if isinstance(each, ast.For):
            _drop_an_unread_count(each, unread)
        is_idle = isinstance(each, ast.If) and not _block([*each.body, *each.orelse], unread)
        if not (_is_only_shown(each, unread) or (is_idle and not any(may_change_something(each.test)))):
            kept.append(each)
    return kept


def _is_only_shown(statement: ast.AST, unread: Collection[str]) -> bool:
    if not isinstance(statement, ast.Assign) or any(may_change_something(statement.value)):
        return False
    targets = [each for target in statement.targets for each in getattr(target, "elts", [target])]
    return all(spelling(each) in unread for each in targets)


def _drop_an_unread_count(loop: ast.For, unread: Collection[str]) -> None:
    match loop.target, loop.iter:
        case ast.Tuple(elts=[ast.Name(id=count), item]), ast.Call(func=ast.Name(id="enumerate"), args=[items, *_]):
            if count in unread:
                loop.target, loop.iter = item, items
