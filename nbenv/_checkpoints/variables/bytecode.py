"""Reads a loop's compiled code, since a script, `exec()` or `%%time` may have no source at hand."""

import bisect
import dis
import inspect
import re
from collections.abc import Container, Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

# What becomes of a variable's value from some point on: it may be read, may outlast the code unread, or is replaced.
Fate = Literal["read", "kept", "replaced"]

_IDLE = ("NOP", "EXTENDED_ARG", "NOT_TAKEN", "RESUME", "PRECALL", "PUSH_NULL")
_GOTO = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_PLAIN_RESULT = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE")
_VARIABLE = r"(LOAD|STORE|DELETE)_(NAME|GLOBAL|FAST|DEREF|CLASSDEREF|CLOSURE|FROM_DICT_OR)"
_BY_TEXT = ("globals", "locals", "eval", "exec")
_WRITING_CALLS = frozenset({"at", "copyto", "fill", "inplace", "out", "place", "put", "putmask", "shuffle", "sort"})


class Instruction(NamedTuple):
    name: str
    argument: Any
    target: int | None  # the number of the instruction that it may jump to
    uses: tuple[tuple[str, str], ...]  # "LOAD", "STORE" or "DELETE", each with a variable's name


class Flow:
    """The instructions of one function or cell, and the ways from each to the next."""

    def __init__(self, code: CodeType) -> None:
        self.code, bytecode = code, dis.Bytecode(code)
        everything = list(bytecode)
        kept = [each for each in everything if each.opname not in _IDLE]
        self._all_offsets, self._offsets = [each.offset for each in everything], [each.offset for each in kept]
        self.instructions = [
            Instruction(
                each.opname,
                each.argval,
                self.number_at(each.argval) if each.opcode in (*dis.hasjrel, *dis.hasjabs) else None,
                _uses(each),
            )
            for each in kept
        ]
        self._handlers = [
            (self.number_at(entry.start), self.number_at(entry.end), self.number_at(entry.target))
            for entry in getattr(bytecode, "exception_entries", ())  # from Python 3.11
        ]
        self._fates: dict[tuple[str, tuple[int, ...]], Fate] = {}
        self._bodies: dict[int, frozenset[int]] = {}
        self._handling = set(range(len(kept))) - self.reachable([0], with_errors=False)

    def number_at(self, offset: int) -> int:
        """Returns the number of the instruction at an offset. A frame's may point into the caches behind one."""
        start = self._all_offsets[bisect.bisect_right(self._all_offsets, offset) - 1]
        return bisect.bisect_left(self._offsets, start)

    def following(self, number: int, *, with_errors: bool = False) -> list[int]:
        """Lists the instructions that may come next. A `for` statement is taken to have at least one item."""
        name, _, target, _ = self.instructions[number]
        ways = [] if name in _ENDS or name in _GOTO else [number + 1]
        if target is not None and (with_errors or not name.startswith("SETUP_")):
            ways.append(target)
        if with_errors:
            ways += [handler for start, end, handler in self._handlers if start <= number < end]
        return [way for way in ways if way < len(self.instructions)]

    def reachable(self, starts: Iterable[int], *, stop: int = -1, with_errors: bool = True) -> set[int]:
        seen, waiting = {stop}, list(starts)
        while waiting:
            if (number := waiting.pop()) not in seen:
                seen.add(number)
                waiting += self.following(number, with_errors=with_errors)
        return seen - {stop}

    def body_of(self, head: int) -> frozenset[int]:
        """Returns the instructions that only an iteration of the `for` at `head` can lead to."""
        if head not in self._bodies:
            after = self.reachable([self.exit_of(head)], stop=head)
            self._bodies[head] = frozenset(self.reachable([head + 1], stop=head) - after)
        return self._bodies[head]

    def exit_of(self, head: int) -> int:
        """Returns where the code goes on when a `for` has no more items."""
        number = self.instructions[head].target or 0
        if self.instructions[number].name == "END_FOR":  # from Python 3.12. From 3.13, the iterator is dropped apart
            number += 2 if self.instructions[number + 1].name in ("POP_TOP", "POP_ITER") else 1
        return number

    def fate(self, variable: str, starts: tuple[int, ...]) -> Fate:
        """Follows every way from these instructions until the variable is used."""
        if (variable, starts) not in self._fates:
            self._fates[variable, starts] = self._follow(variable, starts)
        return self._fates[variable, starts]

    def _follow(self, variable: str, starts: tuple[int, ...]) -> Fate:
        fate: Fate = "replaced"
        seen, waiting = set(), list(starts)
        while waiting:
            if (number := waiting.pop()) in seen:
                continue
            seen.add(number)
            instruction = self.instructions[number]
            action = next((action for action, name in instruction.uses if name == variable), None)
            if action in ("LOAD", "DELETE"):
                return "read"
            if action is None and instruction.name == "GET_ITER" and self.instructions[number + 1].name == "FOR_ITER":
                waiting.append(number + 2)
            elif action is None:
                waiting += self.following(number)
                fate = "kept" if instruction.name.startswith("RETURN_") else fate
        if fate == "kept" and any(("LOAD", variable) in self.instructions[number].uses for number in self._handling):
            return "read"
        return fate

    def stored_calls(self) -> Iterator[tuple[str, list[str]]]:
        """Yields each assignment's variable, with `["time", "time"]` if its value is `time.time()`, and else `[]`."""
        for number, instruction in enumerate(self.instructions):
            for place, (action, variable) in enumerate(instruction.uses):
                if action == "STORE":
                    yield variable, self._function_called_at(number - 1) if place == 0 else []

    def _function_called_at(self, number: int) -> list[str]:
        if not self.instructions[number].name.startswith("CALL") or self.instructions[number].argument:
            return []
        attributes: list[str] = []
        while self.instructions[number := number - 1].name in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.insert(0, self.instructions[number].argument)
        first = self.instructions[number]
        return [first.argument, *attributes] if first.name in ("LOAD_NAME", "LOAD_GLOBAL") else []


@lru_cache(maxsize=512)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


class For:
    """A `for` statement that is running in a frame."""

    def __init__(self, frame: FrameType) -> None:
        """Takes a frame that is asking for its next item. `is_one` says whether a `for` does the asking."""
        self.frame, self.flow, self.line = frame, flow_of(frame.f_code), frame.f_lineno
        self.head = self.flow.number_at(frame.f_lasti)
        self.head += self.flow.instructions[self.head].name == "GET_ITER"  # Python 3.10 may not have moved on yet
        self.is_one = self.flow.instructions[self.head].name == "FOR_ITER"

    @property
    def body(self) -> list[Instruction]:
        return [self.flow.instructions[number] for number in sorted(self.flow.body_of(self.head))]

    @property
    def targets(self) -> list[str]:
        """The variables between `for` and `in`."""
        names = []
        for instruction in self.flow.instructions[self.head + 1 :]:
            if not instruction.name.startswith(("STORE_", "UNPACK_")):
                break
            names += [name for action, name in instruction.uses if action == "STORE"]
            if "LOAD" in instruction.name:
                break
        return names

    @property
    def is_comprehension(self) -> bool:
        instructions = self.flow.instructions
        return self.flow.code.co_name == "<genexpr>" or any(
            each.target == self.head and instructions[number - 1].name in ("LIST_APPEND", "SET_ADD", "MAP_ADD")
            for number, each in enumerate(instructions)
        )

    @property
    def yields(self) -> bool:
        is_generator = self.flow.code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)  # or it awaits
        return bool(is_generator) and any(each.name in ("YIELD_VALUE", "YIELD_FROM") for each in self.body)

    @property
    def is_inside(self) -> bool:
        """Whether the frame is still in this statement."""
        number = self.flow.number_at(self.frame.f_lasti)
        return number in (self.head - 1, self.head) or number in self.flow.body_of(self.head)

    @property
    def is_dropping(self) -> bool:
        """Whether the frame is dropping the iterator for a `break` or a `return`. After an error it is elsewhere."""
        return self.flow.instructions[self.flow.number_at(self.frame.f_lasti)].name in ("POP_TOP", "POP_ITER")

    @property
    def is_left_as_at_its_end(self) -> bool:
        """Whether the frame, which is dropping the iterator, goes on just as it would after the last item.

        That holds for a `break`, unless the statement has an `else`.
        """
        instructions, number = self.flow.instructions, self.flow.number_at(self.frame.f_lasti)
        if instructions[number - 1].name in ("SWAP", "ROT_TWO"):
            return self._returns_the_same(number)
        mine, other = number + 1, self.flow.exit_of(self.head)
        while (mine := self._past_jumps(mine)) != (other := self._past_jumps(other)):
            if instructions[mine][:2] != instructions[other][:2]:  # Python copies a short ending in place of a jump
                return False
            if instructions[mine].name in _ENDS:
                break
            mine, other = mine + 1, other + 1
        return True

    def _returns_the_same(self, drop: int) -> bool:
        """Whether a `return` in the body has the same variables as the `return` that follows the loop."""
        instructions, after, inside = self.flow.instructions, list[object](), list[object]()
        end, first = self._past_jumps(self.flow.exit_of(self.head)), drop - 1
        while instructions[end].name.startswith(_PLAIN_RESULT):
            after += instructions[end].uses or [instructions[end].argument]
            end += 1
        while len(inside) < len(after) and instructions[first := first - 1].name.startswith(_PLAIN_RESULT):
            inside[:0] = instructions[first].uses or [instructions[first].argument]
        is_straight = not any(each.target in range(first + 1, drop + 1) for each in instructions)
        return (
            is_straight and inside == after and instructions[end].name == instructions[drop + 1].name == "RETURN_VALUE"
        )

    def _past_jumps(self, number: int) -> int:
        seen = set()
        while self.flow.instructions[number].name in _GOTO and number not in seen:
            seen.add(number)
            number = self.flow.instructions[number].target or 0
        return number


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """Yields a function's code, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


@lru_cache(maxsize=2048)
def global_uses(code: CodeType) -> tuple[tuple[str, str], ...]:
    """Lists what a function, and all that is defined inside it, does with global variables."""
    instructions = all_instructions(code)
    return tuple(use for each in instructions if each.name.endswith(("_GLOBAL", "_NAME")) for use in each.uses)


@lru_cache(maxsize=2048)
def all_instructions(code: CodeType) -> tuple[Instruction, ...]:
    """Lists the instructions of a function, and of all that is defined inside it, without the ways between them."""
    found = (each for inner in nested_codes(code) for each in dis.get_instructions(inner))
    return tuple(Instruction(each.opname, each.argval, None, _uses(each)) for each in found)


def is_idle(instruction: Instruction) -> bool:
    return instruction.name in _IDLE


def is_a_jump(instruction: Instruction) -> bool:
    return dis.opmap[instruction.name] in (*dis.hasjrel, *dis.hasjabs)


def imported_by(instructions: Iterable[Instruction]) -> set[str]:
    return {each.argument for each in instructions if each.name in ("IMPORT_NAME", "IMPORT_FROM")}


def names_by_text(instructions: Iterable[Instruction], defined: Container[str]) -> bool:
    """Whether code may reach any variable, through `globals()`, `eval()` or a magic such as `%time`."""
    for name, argument, *_ in instructions:
        if name in ("LOAD_NAME", "LOAD_GLOBAL") and argument in _BY_TEXT and argument not in defined:
            return True
        if name in ("LOAD_ATTR", "LOAD_METHOD") and argument == "run_line_magic":
            return True
    return False


@lru_cache(maxsize=2048)
def may_write_items(code: CodeType) -> bool:
    """Whether code has an `a[i] = ...`, or names one of the calls with which NumPy and pandas write in place."""
    for each in all_instructions(code):
        words = each.argument if type(each.argument) is tuple else (each.argument,)
        if each.name in ("STORE_SUBSCR", "STORE_SLICE") or _WRITING_CALLS & {w for w in words if type(w) is str}:
            return True
    return False


def _uses(instruction: dis.Instruction) -> tuple[tuple[str, str], ...]:
    if isinstance(instruction.argval, CodeType):  # a comprehension or a function, which is taken to run right there
        return tuple(("LOAD", name) for _, name in global_uses(instruction.argval))
    if not re.match(_VARIABLE, instruction.opname):
        return ()
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return tuple(zip(re.findall("LOAD|STORE|DELETE", instruction.opname), names, strict=True))
