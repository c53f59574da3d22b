"""Checks that an object can take its own state back, by giving that to a copy of it."""

import copy
import gc
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._base.words import MIB
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.torch_handlers import is_tensor

Load = Callable[[Any, Any], object]  # is given an object and its state

_MOST_OBJECTS, _MOST_BYTES = 300_000, 64 * MIB  # that are copied


def refusal_of(value: Any, load: Load) -> str | None:
    """Returns the error with which an object refuses its state. None also if no harmless copy can be made."""
    before, prepared = global_rng.capture(), None
    with failing_alone("Copying an object to try its state on"):
        prepared = _twin_and_state(value)
    try:
        if prepared:
            load(*prepared)
    except Exception as error:
        words = " ".join(str(error).split())[:500]
        # What needs the values of a large tensor cannot be tried, since the copy lacks them.
        if not isinstance(error, NotImplementedError) and "meta" not in words.lower().split():
            return f"{type(error).__name__}: {words}"
    finally:
        if global_rng.capture() != before:
            global_rng.put_back(before)
    return None


def _twin_and_state(value: Any) -> tuple[Any, Any] | None:
    if (stand_ins := _stand_ins_for(value)) is None:
        return None
    twin = copy.deepcopy(value, stand_ins)
    state = twin.state_dict()
    stand_ins = _stand_ins_for(state)
    return None if stand_ins is None else (twin, copy.deepcopy(state, stand_ins))


def _stand_ins_for(value: Any) -> dict[int, Any] | None:
    """Returns a memo for `deepcopy()`, with an empty tensor for each large one. None if too much else is left."""
    waiting, seen, room, memo = [value], {id(value)}, _MOST_BYTES, dict[int, Any]()
    for each in waiting:
        if is_tensor(each):
            if hasattr(each, "__tensor_flatten__"):  # it is made of other tensors, which a stand-in would lack
                return None
            if each.nbytes > min(room, MIB) or type(each) not in _plain_classes() or not each.is_leaf:
                memo[id(each)] = _empty_like(each)
            else:
                room -= each.nbytes
            continue
        has_size = type(each).__module__.startswith(("numpy", "jax", "mlx")) and hasattr(each, "nbytes")
        room -= each.nbytes if has_size else 0
        if room < 0 or len(seen) > _MOST_OBJECTS or hasattr(type(each), "__del__"):
            return None
        for part in gc.get_referents(each):
            if id(part) not in seen and not isinstance(part, (type, ModuleType, FunctionType)):
                seen.add(id(part))
                waiting.append(part)
    return memo


def _plain_classes() -> tuple[type, type]:
    return sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter


def _empty_like(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    made = torch.Tensor._make_subclass(type(tensor), empty, tensor.requires_grad) if tensor.is_leaf else empty
    vars(made).update(vars(tensor))
    return made
