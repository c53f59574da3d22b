"""Finds the seeds that the user has set, and whether `random_split` was given none.

Only torch remembers its seed. The state of another generator would also change with each draw that a cell above makes,
so those seeds are read from the calls that have set them.
"""

import ast
import random
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from nbenv._base.modules import is_a, namespace_of
from nbenv._checkpoints.identity import sources
from nbenv._checkpoints.variables import bytecode
from nbenv._checkpoints.variables.bytecode import Instruction
from nbenv._checkpoints.variables.frames import callers, is_users, visible_variables
from nbenv._machine.hosts.frontends import current_cell_source, current_shell

_SEEDING = r"seed|Random|(set|fix|setup|init|same)_?(all_|random_|global_)?seeds?|seed_(all|every\w+)"
_LIBRARIES = ("Python", "NumPy", "MLX")
LARGEST_TYPED = 2**32  # torch draws a far larger one for itself


class Ran(NamedTuple):
    """Code that has run before the loop."""

    instructions: Sequence[Instruction]
    variables: Mapping[str, Any]
    is_in_this_cell: bool


def code_before(loop: FrameType, own_cells: Collection[str]) -> list[Ran]:
    """Lists the cells that Run all has run so far, and then the functions that have led to the loop.

    `own_cells` are the texts that the loop's cell has had. Of that, only the part above the loop counts.
    """
    frames = [frame for frame in callers(loop) if is_users(frame.f_globals)][::-1] or [loop]
    cells, namespace = sources.cells_so_far(), getattr(current_shell(), "user_ns", {})
    if starts := [number for number, cell in enumerate(cells) if re.search(r"nbenv\.setup\(|%load_ext +nbenv", cell)]:
        cells = cells[: starts[0]] + cells[starts[-1] :]
    own_cells = {cell.strip() for cell in own_cells}
    cells = [cell for cell in cells if cell.strip() not in own_cells and re.search(r"seed|[Rr]andom", cell)]
    ran = [Ran(_of_a_cell(cell), namespace, False) for cell in cells]
    for frame in frames:
        flow, variables = bytecode.flow_of(frame.f_code), visible_variables(frame)
        if frame.f_code.co_name == "<module>" or frame.f_code.co_name.startswith("<cell line"):
            ran.append(Ran(_statements_above(frame), variables, True))  # IPython runs each of a cell's apart
        ran.append(Ran(flow.instructions[: flow.number_at(frame.f_lasti)], variables, True))
    return ran


def assigned_since(count: int, own_cells: Collection[str]) -> set[str]:
    """Names the variables that the other cells have assigned to since so many had run."""
    cells = set(map(str.strip, sources.cells_so_far()[count:])) - set(map(str.strip, own_cells))
    return {name for cell in cells for each in _of_a_cell(cell) for action, name in each.uses if action == "STORE"}


def seeds_in(ran: Sequence[Ran]) -> dict[str, list[float]]:
    """Returns the numbers in the last seed of each library that has one."""
    seeds: dict[str, list[float]] = {}
    for each in ran:
        for function, arguments in _calls(each, _SEEDING):
            numbers = _numbers(arguments, each.variables)
            if type(function) is FunctionType and is_users(function.__globals__) and not arguments:
                body = Ran(bytecode.flow_of(function.__code__).instructions, function.__globals__, False)
                inner = [_numbers(given, body.variables) for _, given in _calls(body, _SEEDING)]
                numbers = [n for part in (function.__defaults__ or (), *inner) for n in part if type(n) is int]
            seeds |= dict.fromkeys(_libraries_of(function), numbers)
    if (torch := sys.modules.get("torch")) and is_torch_seeded():
        seeds["torch"] = [torch.initial_seed()]
    return {library: numbers for library, numbers in seeds.items() if numbers}


def sets_a_seed(ran: Sequence[Ran]) -> bool:
    return any(any(_calls(each, f"manual_seed|{_SEEDING}")) for each in ran if each.is_in_this_cell)


def is_torch_seeded() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].initial_seed() < LARGEST_TYPED


def is_numpy_seeded() -> bool:
    module = sys.modules.get("numpy.random")
    return module is not None and module.mtrand._rand._bit_generator._seed_seq is None


def splits_at_random(ran: Sequence[Ran]) -> bool:
    """Whether `random_split` has been called, and never with a generator or after a seed."""
    values = [value for each in ran[-1:] for value in each.variables.values()]
    owners = [each for value in values if isinstance(value, type) for each in vars(value).values()]
    functions = [each for each in (*values, *owners) if type(each) is FunctionType and is_users(each.__globals__)]
    codes = [each.__code__ for each in functions if "random_split" in each.__code__.co_names]
    rests = [
        list(takewhile(lambda later: not later.name.startswith(("STORE", "RETURN")), instructions[number:]))
        for instructions in (*(each.instructions for each in ran), *map(bytecode.all_instructions, codes))
        for number, instruction in enumerate(instructions)
        if instruction.argument == "random_split" and instruction.name.startswith("LOAD")
    ]
    generator = sys.modules["torch"].Generator
    names = {"Generator", *(name for each in ran for name, value in each.variables.items() if type(value) is generator)}
    has_a_generator = any(type(each.argument) is str and each.argument in names for rest in rests for each in rest)
    return bool(rests) and not has_a_generator and not is_torch_seeded()


@lru_cache(maxsize=256)
def _of_a_cell(cell: str) -> Sequence[Instruction]:
    tree = sources.parsed(sources.as_python(cell))
    return _instructions(sources.compiled(tree) if tree else None)


def _statements_above(frame: FrameType) -> Sequence[Instruction]:
    tree = next(sources.trees_of(frame.f_code), None) if current_cell_source() else None
    above = [each for each in tree.body if (each.end_lineno or 0) < frame.f_lineno] if tree else []
    return _instructions(sources.compiled(ast.Module(above, [])))


def _instructions(code: CodeType | None) -> Sequence[Instruction]:
    return bytecode.flow_of(code).instructions if code else ()


def _calls(ran: Ran, name: str) -> Iterator[tuple[Any, list[Instruction]]]:
    """Yields each function of such a name that the code calls, with the instructions that give its arguments."""
    instructions, pattern = ran.instructions, re.compile(name)
    for number, each in enumerate(instructions):
        if each.name.startswith("LOAD") and type(each.argument) is str and pattern.fullmatch(each.argument):
            start = number
            while instructions[start].name in ("LOAD_ATTR", "LOAD_METHOD"):
                start -= 1
            function = _values(instructions[start : number + 1], ran.variables)[-1:]
            if function and callable(function[0]):
                arguments = takewhile(lambda later: not later.name.startswith("CALL"), instructions[number + 1 :])
                yield function[0], list(arguments)


def _numbers(instructions: Sequence[Instruction], variables: Mapping[str, Any]) -> list[float]:
    values = [value.item() if is_a(value, "numpy", "number") else value for value in _values(instructions, variables)]
    return [value for value in values if type(value) in (int, float) and abs(value) < LARGEST_TYPED]


def _values(instructions: Sequence[Instruction], variables: Mapping[str, Any]) -> list[Any]:
    """Reads the constants, variables, attributes and keys that some instructions load. It calls nothing."""
    values: list[Any] = []
    for each in instructions:
        if each.name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            is_a_key = values and isinstance(values[-1], dict) and type(each.argument) is str
            values.append(dict.get(values.pop(), each.argument) if is_a_key else each.argument)
        elif each.name in ("LOAD_ATTR", "LOAD_METHOD") and values:
            owner = values.pop()
            values.append({**vars(type(owner)), **namespace_of(owner)}.get(each.argument))
        else:
            values += [variables.get(name) for action, name in each.uses if action == "LOAD"]
    return values


def _libraries_of(function: Any) -> Sequence[str]:
    if function is random.Random:
        return ["Random()"]
    if function == random.seed:
        return ["Python"]
    module = str(getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__)
    own = {"numpy": ["NumPy"], "mlx": ["MLX"], "torch": [], "random": [], "builtins": []}
    return own.get(module.partition(".")[0], _LIBRARIES)
