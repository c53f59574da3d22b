"""Reads the code that has run before a loop, for what its values do not show: where they have come from."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nbenv._checkpoints.identity import sources
from nbenv._checkpoints.variables import bytecode
from nbenv._checkpoints.variables.bytecode import Instruction
from nbenv._checkpoints.variables.frames import callers, is_users, visible_variables
from nbenv._machine.hosts.frontends import current_cell_source, current_shell

_SETS_UP = r"nbenv\.setup\(|%load_ext +nbenv"
_CLOCKS = frozenset({"time", "time_ns", "monotonic", "perf_counter", "process_time", "default_timer"})
_NAMES_A_RUN = frozenset({"now", "strftime", "ctime", "uuid1", "uuid4", "token_hex", "getpid", "mkdtemp"})


class Statement(NamedTuple):
    """The instructions up to an assignment, or up to the end of a call that stands alone."""

    instructions: Sequence[Instruction]
    variables: Mapping[str, Any]  # as they are now
    is_in_this_cell: bool
    words: frozenset[str]  # the names and attributes that it loads
    assigned: tuple[str, ...]
    is_certain: bool  # no `if` may have passed over it


class Above:
    """The cells that Run all has run so far, and then the functions that have led to a loop.

    `own_cells` are the texts that the loop's cell has had. Of that, only the part above the loop counts.
    """

    def __init__(self, loop: FrameType, own_cells: Collection[str]) -> None:
        self._own_cells = set(map(str.strip, own_cells))
        namespace = getattr(current_shell(), "user_ns", {})
        above, below = self._cells()
        self.statements = [each for cell in above for each in statements_in(_of_a_cell(cell), namespace)]
        self.below = [each for cell in below for each in statements_in(_of_a_cell(cell), namespace)]
        # The kernel's launcher is `__main__` too.
        frames = [
            each for each in callers(loop) if is_users(each.f_globals) and "-packages" not in each.f_code.co_filename
        ]
        for frame in reversed(frames):
            flow, variables = bytecode.flow_of(frame.f_code), visible_variables(frame)
            is_a_cell = frame.f_code.co_name.startswith(("<module>", "<cell line"))
            earlier = _statements_above(frame) if is_a_cell else ()  # IPython runs each of a cell's apart
            for instructions in (earlier, flow.instructions[: flow.number_at(frame.f_lasti)]):
                self.statements += statements_in(instructions, variables, is_in_this_cell=True)

    def _cells(self) -> tuple[list[str], list[str]]:
        """What has run between the loop and the first cell of the last Run all is taken to lie below the loop."""
        cells = [cell.strip() for cell in sources.cells_so_far()]
        first = next((number for number, cell in enumerate(cells) if cell in self._own_cells), len(cells))
        again = max((number for number, cell in enumerate(cells) if re.search(_SETS_UP, cell)), default=0)
        above, below = cells[:first] + cells[max(first, again) :], cells[first:again]
        latest = dict.fromkeys(each for each in reversed(above) if each not in self._own_cells)  # each cell once
        return list(reversed(latest)), list(dict.fromkeys(below))

    def assigned_since(self, count: int) -> set[str]:
        """Names the variables that the other cells have assigned to since so many had run."""
        cells = set(map(str.strip, sources.cells_so_far()[count:])) - self._own_cells
        return {name for cell in cells for each in statements_in(_of_a_cell(cell), {}) for name in each.assigned}

    def made_for_this_run(self) -> set[str]:
        """Names the variables that hold a reading of a clock, or a short name that is made from one or by chance."""
        found: set[str] = set()
        for each in self.statements:
            is_a_clock = bool(each.words & _CLOCKS) and each.words <= _CLOCKS | {"timeit"}
            for name in each.assigned:
                value = each.variables.get(name)
                is_a_name = hasattr(value, "__fspath__") or (type(value) is str and value.count(" ") < 2)
                has_a_call = any(instruction.name.startswith("CALL") for instruction in each.instructions)
                is_made = is_a_name and (each.words & found or (has_a_call and each.words & _NAMES_A_RUN))
                found = found | {name} if is_made or (is_a_clock and has_a_call) else found - {name}
        return found

    def typed_numbers(self) -> set[str]:
        """Names the variables that hold a number which stands in the code, and so has not been read from anywhere."""
        found: set[str] = set()
        for each in self.statements:
            typed = {one.argument for one in each.instructions if type(one.argument) is int and "LOAD" in one.name}
            for name in each.assigned:
                value = each.variables.get(name)
                is_typed = each.is_certain and not each.words and type(value) is int and value in typed
                found = found | {name} if is_typed else found - {name}
        return found

    def loaded_models(self) -> set[str]:
        """Names the variables whose weights have been read from a file."""
        found, from_files = set[str](), {"load", "load_file", "load_state_dict_from_url"}
        for each in self.statements:
            is_from_a_file = bool(each.words & from_files)
            if not each.is_certain or not found.intersection(each.words):
                found.difference_update(each.assigned)
            if not each.is_certain:
                continue
            if "load_weights" in each.words or ("load_state_dict" in each.words and is_from_a_file):
                found.update(each.words)
            elif "from_pretrained" in each.words and not any(word.endswith("Config") for word in each.words):
                found.update(each.assigned)
            elif is_from_a_file:
                from_files.update(each.assigned)
        return found


def statements_in(
    instructions: Sequence[Instruction], variables: Mapping[str, Any], *, is_in_this_cell: bool = False
) -> Iterator[Statement]:
    start = skipped_to = 0
    for end, each in enumerate(instructions, 1):
        if each.target and each.target < len(instructions):  # a jump past the end was not taken
            skipped_to = max(skipped_to, each.target)
        is_last = end == len(instructions)
        if is_last or (
            each.name.startswith(("STORE", "POP_TOP", "RETURN")) and not instructions[end].name.startswith("STORE")
        ):
            part, start = instructions[start:end], end
            words = {one.argument for one in part if one.name in ("LOAD_ATTR", "LOAD_METHOD")}
            words |= {name for one in part for action, name in one.uses if action == "LOAD"}
            assigned = tuple(name for one in part for action, name in one.uses if action == "STORE")
            yield Statement(part, variables, is_in_this_cell, frozenset(words), assigned, end > skipped_to)


@lru_cache(maxsize=1024)
def _of_a_cell(cell: str) -> Sequence[Instruction]:
    tree = sources.parsed(sources.as_python(cell))
    return _instructions(sources.compiled(tree) if tree else None)


def _statements_above(frame: FrameType) -> Sequence[Instruction]:
    is_compiled_whole = not current_cell_source() or frame.f_code.co_filename == sources.TIMED
    tree = None if is_compiled_whole else next(sources.trees_of(frame.f_code), None)
    above = [each for each in tree.body if (each.end_lineno or 0) < frame.f_lineno] if tree else []
    return _instructions(sources.compiled(ast.Module(above, [])))


def _instructions(code: CodeType | None) -> Sequence[Instruction]:
    return bytecode.Flow(code).instructions if code else ()
