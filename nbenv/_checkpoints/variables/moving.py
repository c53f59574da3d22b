"""Fits a checkpoint's variables to another machine. docs/loops.md has the rules, under "Another machine"."""

import ast
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from nbenv._base.modules import is_a
from nbenv._checkpoints.identity import sources
from nbenv._checkpoints.identity.identity import this_machine
from nbenv._checkpoints.state import machine_parts, torch_handlers
from nbenv._checkpoints.variables import kinds
from nbenv._checkpoints.variables.loop_variables import Homes, Variables
from nbenv._checkpoints.variables.reach import Node
from nbenv._machine.devices import started_frameworks

_MAKES_A_TENSOR = r"tensor|from_numpy|zeros|ones|full|empty|arange|rand(n|int|perm)?|get_rng_state"


class Machine(NamedTuple):
    """What a loop runs on."""

    description: str  # a sum of its GPU's name and its libraries' versions
    is_scaling: bool

    @classmethod
    def of(cls, variables: Variables) -> "Machine":
        return cls(this_machine(), any(machine_parts.is_scaling(node.value) for node in variables.reach.nodes.values()))


def accelerator_in_use() -> str:
    """Names the type of torch's device that this process may have put tensors on."""
    torch = sys.modules.get("torch")
    if started_frameworks.xla_is_started():
        return "xla"
    if torch and torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return "mps"
    name, _ = started_frameworks.torch_backend() or ("cpu", None)
    return name if name in ("cuda", "xpu") else "cpu"


class Move:
    """The way from the machine of a checkpoint to this one, which may well be the same."""

    def __init__(self, variables: Variables, homes: Homes | None, saved_on: str, *, is_other: bool) -> None:
        """`saved_on` is what `accelerator_in_use()` gave then. `is_other` says that the `Machine` differs."""
        self._variables = variables
        nodes = [*variables.reach.nodes.values(), *(homes.reach.nodes.values() if homes else ())]
        self.values = [node.value for node in nodes]
        self._device = _accelerator_among(self.values) if "torch" in sys.modules else None
        is_gone = saved_on != "cpu" and "torch" in sys.modules and not torch_handlers.device_named(saved_on)
        self.has_moved = is_other or is_gone or bool(self._device and self._device.type != saved_on)
        self.is_from_the_cpu = saved_on == "cpu" and self._device is not None
        self._node: Node | None = None
        self._attribute = ""

    def keeps(self, name: str, attributes: Mapping[str, Any], saved: object) -> bool:
        """Whether something that the code between the loops has set stays as this machine has made it."""
        if not self.has_moved or name not in attributes:
            return False
        live = attributes[name]
        has_gained_a_scaler = saved is None and machine_parts.is_scaler(live)
        has_lost_a_scaler = live is None and name.endswith("scaler")
        is_a_context = is_a(live, "torch", "autocast") or is_a(live, "contextlib", "nullcontext")
        is_for_precision = has_gained_a_scaler or has_lost_a_scaler or is_a_context or is_a(live, "torch", "dtype")
        return is_for_precision or machine_parts.is_a_switch(name, live)

    def come_to(self, node: Node, attribute: str = "") -> None:
        """Is told what is restored next, such as `agent.memory`."""
        self._node, self._attribute = node, attribute

    def device_for(self, saved: str, values: Any, live: Any) -> Any:
        """Returns the device for a tensor that the loop has made. `live` is what is in its place now."""
        if saved != "cpu" and (device := torch_handlers.device_named(saved)):
            return device
        if self._device is None or (self._device.type == "mps" and values.dtype is sys.modules["torch"].float64):
            return None
        if saved != "cpu":
            return self._device
        if not self.is_from_the_cpu:
            return None
        # On a machine without a GPU, nothing showed which tensors would have been on one.
        if kinds.is_tensor(live) and not live.is_meta:
            return live.device
        place = f"{self._node.name}.{self._attribute}" if self._node else ""
        return self._device if self._on_the_cpu.isdisjoint(re.findall(r"\w+", place)) else None

    @cached_property
    def _on_the_cpu(self) -> set[str]:
        """Names the variables, attributes and keys to which the loop's code gives tensors that are on the CPU."""
        trees = {id(tree): tree for code, _ in self._variables.reach.codes for tree in sources.trees_of(code)}
        given = [each for tree in trees.values() for node in ast.walk(tree) for each in _given_by(node)]
        names = {name for name, value in given if any(map(_goes_to_the_cpu, ast.walk(value)))}
        made_there = {name for name, value in given if _is_made_on_the_cpu(value)}
        names |= made_there - {name for name, value in given if not _is_made_on_the_cpu(value) and _is_computed(value)}
        return names | {name for name, value in given if isinstance(value, ast.Name) and value.id in names}


def _accelerator_among(values: Sequence[Any]) -> Any:
    """Returns the device of the first tensor that is on one, or else the first that a variable names."""
    devices = [each.device for each in values if kinds.is_tensor(each)]
    devices += [each for each in values if is_a(each, "torch", "device")]
    return next((each for each in devices if each.type not in ("cpu", "meta")), None)


def _given_by(node: ast.AST) -> Iterable[tuple[str, ast.expr]]:
    """Lists what an assignment, or a call such as `append()`, puts where."""
    match node:
        case ast.Assign(targets, value):
            return [(_last_name_in(target), value) for target in targets]
        case ast.AugAssign(target, _, value):
            return [(_last_name_in(target), value)]
        case ast.Expr(ast.Call(ast.Attribute(target), arguments)):
            return [(_last_name_in(target), value) for value in arguments]
    return []


def _last_name_in(target: ast.expr) -> str:
    match target:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str() as name)):
            return name
        case ast.Subscript(owner):
            return _last_name_in(owner)
    return ""


def _goes_to_the_cpu(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, "cpu")) | ast.Call(ast.Attribute(_, "to"), [ast.Constant("cpu"), *_]):
            return True
    return False


def _is_made_on_the_cpu(value: ast.expr) -> bool:
    match value:
        case ast.Call(ast.Attribute(ast.Name("torch"), function), _, keywords):
            return bool(re.fullmatch(_MAKES_A_TENSOR, function)) and all(each.arg != "device" for each in keywords)
    return False


def _is_computed(value: ast.expr) -> bool:
    """Whether it is more than a first value, such as None or an empty list."""
    return any(isinstance(each, ast.Name) for each in ast.walk(value))
