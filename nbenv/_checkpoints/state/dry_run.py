"""Checks that an object can take its own state back, by giving that to a copy of it."""

import copy
import gc
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._base.modules import namespace_of
from nbenv._base.words import MIB
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.rows import PLAIN
from nbenv._checkpoints.state.state_errors import in_one_line
from nbenv._checkpoints.state.torch_handlers import has_address, is_tensor
from nbenv._checkpoints.variables import bytecode
from nbenv._checkpoints.variables.frames import is_users, is_users_class

Load = Callable[[Any, Any], object]  # is given an object and its state

_MOST_OBJECTS, _MOST_BYTES = 300_000, 64 * MIB  # that are copied
_BYTES_OF_ANY_TENSOR = 16384  # which makes the limit on bytes one on time too
_NOT_COPIED = ("__del__", "__tensor_flatten__")
_STATE_METHODS = (
    *("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict"),
    *("get_extra_state", "set_extra_state", "__setattr__", "__getstate__", "__setstate__", "__deepcopy__"),
)


def refusal_of(value: Any, load: Load) -> str | None:
    """Returns the error with which an object refuses its state. None also if no harmless copy can be made."""
    before, prepared = global_rng.capture(), None
    with failing_alone("Copying an object to try its state on"):
        prepared = _twin_and_state(value)
    try:
        if prepared:
            load(*prepared)
    except Exception as error:
        words = in_one_line(error)
        # What needs the values of a large tensor cannot be tried, since the copy lacks them.
        if not isinstance(error, NotImplementedError) and "meta" not in words.lower().split():
            return f"{type(error).__name__}: {words}"
    finally:
        if global_rng.capture() != before:
            global_rng.put_back(before)
    return None


def _twin_and_state(value: Any) -> tuple[Any, Any] | None:
    parts = _parts_of(value)
    if parts is None or not _keeps_to_itself(parts):
        return None
    twin = copy.deepcopy(value, memo := _stand_ins_for(parts))
    # A class may have its copies leave something out, as torch's optimizers do.
    if any(namespace_of(each).keys() - namespace_of(memo.get(id(each), each)).keys() for each in parts):
        return None
    parts = _parts_of(state := twin.state_dict())
    return None if parts is None else (twin, copy.deepcopy(state, _stand_ins_for(parts)))


def _parts_of(value: Any) -> list[Any] | None:
    """Lists all that a value holds. Returns None if that is too much, or if a copy of it might not be harmless."""
    parts, seen, room = [value], {id(value)}, _MOST_BYTES
    for each in parts:
        if is_tensor(each):
            room -= _BYTES_OF_ANY_TENSOR + (each.untyped_storage().nbytes() if _is_copied(each) else 0)
        elif type(each).__module__.startswith(("numpy", "jax", "mlx")):
            room -= getattr(each, "nbytes", 0)
        # A tensor that is made of others would lack them in its stand-in.
        if room < 0 or len(seen) > _MOST_OBJECTS or any(hasattr(type(each), name) for name in _NOT_COPIED):
            return None
        for part in () if is_tensor(each) or isinstance(each, FunctionType) else gc.get_referents(each):
            if id(part) not in seen and not isinstance(part, (type, ModuleType)):
                seen.add(id(part))
                parts.append(part)
    return parts


def _keeps_to_itself(parts: list[Any]) -> bool:
    """Whether the user's code that gives and takes the state can change nothing that a copy would share."""
    classes = {base for kind in set(map(type, parts)) for base in kind.__mro__ if is_users_class(base)}
    used = [each for each in parts if isinstance(each, FunctionType)]
    used += [vars(kind)[name] for kind in classes for name in _STATE_METHODS if name in vars(kind)]
    seen = set()
    for each in used:
        each = getattr(each, "__func__", getattr(each, "fget", each))
        if id(each) in seen or _is_constant(each):
            continue
        seen.add(id(each))
        if not isinstance(each, FunctionType):
            return False
        used += [cell.cell_contents for cell in each.__closure__ or () if not isinstance(cell.cell_contents, type)]
        if is_users(each.__globals__):
            uses = bytecode.global_uses(each.__code__)
            if any(action != "LOAD" for action, _ in uses):
                return False
            words = {word for code in bytecode.nested_codes(each.__code__) for word in code.co_names}
            used += [each.__globals__[name] for _, name in uses if name in each.__globals__]
            used += [vars(kind)[word] for kind in classes for word in words if word in vars(kind)]
    return True


def _is_constant(value: object) -> bool:
    if isinstance(value, ModuleType):
        return not is_users(namespace_of(value))
    if isinstance(value, FunctionType):
        return not (is_users(value.__globals__) or value.__closure__)
    is_a_librarys = isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, (ModuleType, type(None)))
    return type(value) in PLAIN or is_a_librarys or (isinstance(value, type) and not is_users_class(value))


def _stand_ins_for(parts: list[Any]) -> dict[int, Any]:
    """Returns a memo for `deepcopy()`, with an empty tensor for each large one."""
    return {id(each): _empty_like(each) for each in parts if is_tensor(each) and not _is_copied(each)}


def _is_copied(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and has_address(tensor) and tensor.is_leaf
    return bool(is_plain and tensor.untyped_storage().nbytes() <= MIB)


def _empty_like(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    made = torch.Tensor._make_subclass(type(tensor), empty, tensor.requires_grad) if tensor.is_leaf else empty
    vars(made).update(vars(tensor))
    return made
