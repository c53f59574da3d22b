"""Takes out of a syntax tree what only shows something, tells the time, or picks a part of the machine.

It goes by how a call is spelt, and never by a variable's value. A call inside a `print()` stays, unless it is known to
change nothing.
"""

import ast
import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any, NamedTuple

from nbenv._checkpoints.state.machine_parts import DEVICES

_BAR = r"(.*\.)?(\w*_)?(p?bar|progress|tqdm)(_\w*)?"
SHOWS = (
    r"(\w+\.)*(p?print|display|clear_output|sleep|empty_cache|synchronize)|gc\.collect|warnings\.warn"
    r"|(tqdm|sys\.stdout|sys\.stderr)\.(write|flush)|env\.flush|wandb\.log|mlflow\.log_metrics?|plt\.(?!savefig|imsave)\w+"
    r"|(.*\.)?\w*(?i:log)\w*\.(debug|info|warning|error|exception)"
    r"|.*\.(set_postfix(_str)?|set_description(_str)?|add_(scalars?|histogram|text|images?|figure))"
    r"|(.*\.)?(tb_|summary_)?writer\.flush|accelerator\.log|traceback\.print_exc|logging\.getLogger\(\)\.\w+"
    rf"|{_BAR}\.(update|refresh|close|write|reset)"
)
HARMLESS = (
    r"len|round|float|int|str|repr|format|sum|min|max|abs|bool|list|dict|sorted|range|enumerate|zip|type|divmod|item"
    r"|mean|std|median|norm|exp|log|sqrt|tolist|numpy|cpu|detach|size|numel|items|keys|values|get|join|upper|lower"
    r"|strip|get_last_lr|memory_allocated|max_memory_allocated|memory_reserved|timedelta|strftime|total_seconds"
    r"|time|time_ns|monotonic|perf_counter|process_time|now|default_timer|getLogger|isoformat|ctime|dumps|center|[lr]just|zfill|title|replace"
    r"|arg(min|max)|array|asarray|tensor|stack|cat|concatenate|nan\w+|average|percentile|var|any|all|isnan|floor|ceil"
    r"|(accuracy|f1|precision|recall|roc_auc|r2)_score|mean_\w+_error|confusion_matrix|classification_report"
)
_CLOCKS = r"(time\.)?(time|time_ns|monotonic|perf_counter|process_time)|(\w+\.)*(now|default_timer)"
_WRAPS_ITEMS = r"(\w+\.)*tqdm(_notebook)?|(env|\w*(checkpoints?|ckpts?)|.*checkpoints\(\))\.loop"
_SHELLS_OUTPUTS = r"'(nvidia-smi|free|df|du|ls|date|echo|pwd)\b[^>;&]*'"
_MACHINES_ARGUMENTS = (
    *(
        "device",
        "non_blocking",
        "map_location",
        "num_workers",
        "max_workers",
        "n_jobs",
        "pin_memory",
        "prefetch_factor",
    ),
    *("persistent_workers", "fused", "foreach", "verbose"),
)


class Callee(NamedTuple):
    """One of the user's functions or methods, as far as that decides what a call of it means."""

    name: str  # a method's begins with a dot
    only_shows: bool
    parameters: tuple[str, ...] = ()
    unused: frozenset[str] = frozenset()  # or only shown
    looked_up: frozenset[str] = frozenset()  # those that are used only as in `config["lr"]`


def without_outputs(nodes: Iterable[ast.AST], callees: Iterable[Callee] = ()) -> list[ast.AST]:
    stripper = _Stripper({each.name: each for each in callees})
    return stripper.each(copy.deepcopy(list(nodes)))


def spelling(node: ast.AST) -> str:
    """Writes a name with its attributes, such as `self.bar.update`. A call in it has no arguments."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner, attr=name):
            return f"{spelling(owner)}.{name}"
        case ast.Call(func=function):
            return f"{spelling(function)}()"
    return "?"


class _Stripper(ast.NodeTransformer):
    def __init__(self, callees: Mapping[str, Callee]) -> None:
        self._callees = callees
        self._bars: dict[str, ast.expr | None] = {}  # by variable: the items that each gives

    def each(self, nodes: Iterable[ast.AST]) -> list[Any]:
        results = [self.visit(node) for node in nodes]
        return [node for result in results for node in (result if isinstance(result, list) else [result])]

    def visit_Pass(self, node: ast.Pass) -> Any:
        return []

    def visit_Expr(self, node: ast.Expr) -> Any:
        if self._only_shows(node.value):
            return self._effects(ast.iter_child_nodes(node.value))
        node.value = self.visit(node.value)
        return [] if isinstance(node.value, (ast.Constant, ast.Name)) else node

    def visit_Assign(self, node: ast.Assign) -> Any:
        target = node.targets[0]
        if len(node.targets) == 1 and isinstance(target, ast.Name):
            if self._note_a_bar(target.id, node.value):
                return []
            calls = [spelling(each.func) for each in ast.walk(node.value) if isinstance(each, ast.Call)]
            if any(re.fullmatch(_CLOCKS, call) for call in calls) and not self._effects([node.value]):
                return []
        self.generic_visit(node)
        return [] if list(map(ast.unparse, node.targets)) == [_bare(node.value)] else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit(ast.Assign([node.target], node.value, lineno=0)) if node.value else []

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        is_bar = self._note_a_bar(node.target.id, node.value)
        return (is_bar and self._bars[node.target.id]) or self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return (isinstance(node.ctx, ast.Load) and self._bars.get(node.id)) or node

    def visit_Constant(self, node: ast.Constant) -> Any:
        return ast.Constant("device") if _is_a_device(node) else node

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        return node if node.body or node.orelse else self._effects([node.test])

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        lists_a_dict = spelling(node.iter).endswith((".items()", ".named_parameters()", ".param_groups"))
        return [] if lists_a_dict and not node.body and not node.orelse else node

    def visit_With(self, node: ast.With) -> Any:
        node.items = [item for item in node.items if not self._only_surrounds(item)]
        self.generic_visit(node)
        return node if node.items else node.body

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> Any:
        return ast.arg(node.arg)

    def visit_Call(self, node: ast.Call) -> Any:
        name = spelling(node.func)
        if re.fullmatch(_WRAPS_ITEMS, name) and node.args:
            return self.visit(node.args[0])
        if name.rpartition(".")[2] == "trange":
            node = ast.Call(ast.Name("range", ast.Load()), node.args, [])
        if name.endswith(("Executor", "Pool")):
            node.args = node.args[1:]  # how many workers it has
        if callee := self._callees.get(name):
            self._drop_unused_arguments(node, callee)
        node.keywords = [each for each in node.keywords if each.arg not in _MACHINES_ARGUMENTS]
        if isinstance(node.func, ast.Attribute) and not node.keywords:
            is_moved = node.func.attr == "to" and len(node.args) < 2 and all(map(_is_a_device, node.args))
            if is_moved or node.func.attr in ("cuda", "cpu"):
                return self.visit(node.func.value)
        return self.generic_visit(node)

    def _drop_unused_arguments(self, call: ast.Call, callee: Callee) -> None:
        def is_needed(parameter: str | None, value: ast.expr) -> bool:
            return parameter not in callee.unused or any(may_change_something(value))

        if not any(isinstance(each, ast.Starred) for each in call.args):
            named = zip(chain(callee.parameters, repeat(None)), call.args, strict=False)
            call.args = [value if is_needed(parameter, value) else ast.Constant(None) for parameter, value in named]
        call.keywords = [each for each in call.keywords if is_needed(each.arg, each.value)]

    def _only_shows(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return False
        name = spelling(node.func)
        files = [spelling(each.value) for each in node.keywords if each.arg == "file"]
        is_a_bars = name.count(".") == 1 and name.partition(".")[0] in self._bars
        callee = self._callees.get(name) or self._callees.get("." + name.partition(".")[2].rpartition(".")[2])
        if (callee and callee.only_shows) or (
            name == "get_ipython().system" and re.fullmatch(_SHELLS_OUTPUTS, ast.unparse(node.args[0]))
        ):
            return True
        return (is_a_bars or bool(re.fullmatch(SHOWS, name))) and set(files) <= {"sys.stdout", "sys.stderr"}

    def _only_surrounds(self, item: ast.withitem) -> bool:
        is_named = isinstance(item.optional_vars, ast.Name)
        if is_named and self._note_a_bar(spelling(item.optional_vars), item.context_expr):  # type: ignore[arg-type]
            return True
        return spelling(item.context_expr).endswith("autocast()")

    def _note_a_bar(self, variable: str, value: ast.expr) -> bool:
        if not (isinstance(value, ast.Call) and re.fullmatch(rf"{_WRAPS_ITEMS}|(\w+\.)*trange", spelling(value.func))):
            return False
        self._bars[variable] = self.visit(value) if value.args else None
        return True

    def _effects(self, nodes: Iterable[ast.AST]) -> list[ast.Expr]:
        return [ast.Expr(self.visit(each)) for node in nodes for each in may_change_something(node)]


def may_change_something(node: ast.AST) -> Iterator[ast.AST]:
    is_unknown = isinstance(node, ast.Call) and not re.fullmatch(HARMLESS, spelling(node.func).rpartition(".")[2])
    if is_unknown or isinstance(node, (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)):
        yield node
    elif isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
        if any(any(may_change_something(part)) for part in ast.iter_child_nodes(node)):
            yield node
    else:
        for part in ast.iter_child_nodes(node):
            yield from may_change_something(part)


def _is_a_device(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and bool(re.fullmatch(DEVICES, node.value))
    return spelling(node).lower().endswith(("device", "device()"))


def _bare(node: ast.expr) -> str | None:
    """Spells a variable, or a tuple of them, as is left of `x, y = x.to(device), y.to(device)`."""
    parts = node.elts if isinstance(node, ast.Tuple) else [node]
    return ast.unparse(node) if all(isinstance(part, ast.Name) for part in parts) else None
