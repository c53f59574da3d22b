"""Finds the seeds that the user has set, and whether `random_split` was given none.

Only torch remembers its seed. The state of another generator would also change with each draw that a cell above makes,
so those seeds are read from the calls that have set them.
"""

import random
import re
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from types import FunctionType
from typing import Any

from nbenv._base.modules import is_a, namespace_of
from nbenv._checkpoints.identity.above import Above, Statement, statements_in
from nbenv._checkpoints.identity.traits import Trait, digest_of
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.variables import bytecode
from nbenv._checkpoints.variables.bytecode import Instruction
from nbenv._checkpoints.variables.frames import is_users_function

LARGEST_TYPED = 2**32  # torch draws a far larger one for itself
_SEEDING = re.compile(r"seed|manual_seed|Random|set_seed|set_random_seed|seed_everything")
_GENERATORS = {"Python": "python", "NumPy": "numpy", "MLX": "mlx"}  # each with its key in a checkpoint
_A_PARAMETER = -0.5  # stands for an argument, while a function is read
_DEEPEST = 2  # of the user's functions, one inside the other

Found = dict[str, list[float] | None]  # by library: the numbers in its seed, or None if they cannot be read


class Seeds:
    def __init__(self, above: Above, *, is_reseeded: bool = False) -> None:
        """If torch `is_reseeded`, a library has just replaced the user's seed with its own."""
        self._above = above
        self._found = _seeds_in(above.statements)
        torch = sys.modules.get("torch")
        is_set_below = "torch" not in self._found and "torch" in _seeds_in(above.below)
        self.of_torch = (
            torch.initial_seed() if torch and torch.initial_seed() < LARGEST_TYPED and not is_set_below else None
        )
        if is_reseeded:
            self.of_torch = next(map(int, self._found.get("torch") or ()), None)

    def traits(self, earlier: Mapping[str, Trait] | None) -> dict[str, Trait]:
        """With `earlier` traits, only the loop's cell is run again, and no seed of a cell below counts."""
        found = (
            self._found
            if earlier is None
            else _seeds_in(each for each in self._above.statements if each.is_in_this_cell)
        )
        if earlier is None or "torch" in found:
            found = {**found, "torch": [] if self.of_torch is None else [self.of_torch]}
        traits = {name: trait for name, trait in (earlier or {}).items() if name.endswith(" seed")}
        for library, numbers in found.items():
            if numbers:
                shown = numbers[0] if len(numbers) == 1 else str(numbers)
                traits[f"{library} seed"] = Trait("seed", [str(numbers)], shown, is_required=True)
            elif numbers is None and library in _GENERATORS:
                state = global_rng.capture().get(_GENERATORS[library])
                traits[f"{library} seed"] = Trait("seed", [digest_of(str(state))])
        return traits

    def draws_of_torch(self) -> str | None:
        """Sums up what torch has drawn since its seed, if it has one and has drawn anything."""
        if self.of_torch is None:
            return None
        torch = sys.modules["torch"]
        state = torch.get_rng_state()
        is_unused = state.equal(torch.Generator().manual_seed(self.of_torch).get_state())
        return None if is_unused else digest_of(global_rng.to_text(state))

    def made_after_torchs_seed(self) -> set[str]:
        before = list(takewhile(lambda each: "torch" not in _seeds_in([each]), self._above.statements))
        later = {name for each in self._above.statements[len(before) :] for name in each.assigned}
        return later.difference(*(each.assigned for each in before))

    def may_be_unseeded(self, array: Any) -> bool:
        if is_a(array, "numpy", "ndarray"):
            return "NumPy" not in self._found or any("default_rng" in each.words for each in self._above.statements)
        return self.of_torch is None if is_a(array, "torch", "Tensor") else not is_a(array, "jax", "Array")

    def splits_at_random(self) -> bool:
        """Whether `random_split` has been called, and never with a generator or after a seed."""
        statements = list(self._above.statements)
        values = list(statements[-1].variables.values()) if statements else []
        values += [member for value in values if isinstance(value, type) for member in vars(value).values()]
        statements += [
            each
            for value in values
            if is_users_function(value) and "random_split" in value.__code__.co_names
            for each in _body_of(value)
        ]
        splitting = [each for each in statements if "random_split" in each.words]
        generator = sys.modules["torch"].Generator
        has_one = any(
            word.lower() == "generator" or type(each.variables.get(word)) is generator
            for each in splitting
            for word in each.words
        )
        return bool(splitting) and not has_one and self.of_torch is None


def _seeds_in(statements: Iterable[Statement], depth: int = _DEEPEST) -> Found:
    """Returns the last seed of each library that has one."""
    found: Found = {}
    constants: dict[str, Any] = {}  # what the variables held at the time, where the code says
    for each in statements:
        variables = ChainMap(constants, each.variables)  # type: ignore[arg-type]  # it is only read
        for function, arguments in _calls(each):
            found |= _seeds_of_a_call(function, _numbers(arguments, variables) if arguments else None, depth)
        first, *rest = each.instructions
        for name in each.assigned:
            constants.pop(name, None)
            if first.name in ("LOAD_CONST", "LOAD_SMALL_INT") and len(rest) == 1:
                constants[name] = first.argument
    return found


def _seeds_of_a_call(function: Any, numbers: list[float] | None, depth: int) -> Found:
    """`numbers` are those among its arguments, or None if it has no arguments."""
    if isinstance(function, type) and function is not random.Random:
        function = vars(function).get("__init__")
    if not is_users_function(function):
        is_seeding = _SEEDING.fullmatch(str(getattr(function, "__name__", "")))
        return dict.fromkeys(_libraries_of(function) if is_seeding else (), numbers or [])
    if numbers is None:
        numbers = [each for each in function.__defaults__ or () if type(each) is int]
    given = numbers if len(numbers) == 1 else None
    inner = _seeds_in(_body_of(function), depth - 1) if depth else {}
    return {library: given if own and _A_PARAMETER in own else own for library, own in inner.items()}


def _body_of(function: FunctionType) -> Iterator[Statement]:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    own = dict.fromkeys(code.co_varnames) | dict.fromkeys(parameters, _A_PARAMETER)
    variables = ChainMap(own, function.__globals__)
    return statements_in(bytecode.flow_of(code).instructions, variables)


def _calls(statement: Statement) -> Iterator[tuple[Any, list[Instruction]]]:
    """Yields each function that a statement may call, with the instructions that give its arguments."""
    instructions = statement.instructions
    for start, each in enumerate(instructions):
        if each.name in ("LOAD_NAME", "LOAD_GLOBAL"):
            rest = instructions[start + 1 :]
            attributes = list(takewhile(lambda later: later.name in ("LOAD_ATTR", "LOAD_METHOD"), rest))
            arguments = list(takewhile(lambda later: not later.name.startswith("CALL"), rest[len(attributes) :]))
            [function] = _values([each, *attributes], statement.variables)
            if callable(function) and len(attributes) + len(arguments) < len(rest):
                yield function, arguments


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
            attribute = namespace_of(owner).get(each.argument, vars(type(owner)).get(each.argument))
            values.append(owner if owner is _A_PARAMETER else attribute)
        else:
            values += [variables.get(name) for action, name in each.uses if action == "LOAD"]
    return values


def _libraries_of(function: Any) -> Sequence[str]:
    if function is random.Random:
        return ["Random()"]
    if function == random.seed:
        return ["Python"]
    module = str(getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__)
    own = {"numpy": ["NumPy"], "mlx": ["MLX"], "torch": ["torch"], "torch_xla": [], "random": [], "builtins": []}
    return own.get(module.partition(".")[0], ["Python", "NumPy", "torch"])
