"""Takes apart the few objects that keep their content out of their attributes, and that are safe to make again.

Their parts are ordinary values. A checkpoint may name only the makers that are allowed here, so it runs no other code.
"""

import sys
from typing import Any

from nbenv._base.modules import is_a
from nbenv._checkpoints.state.state_errors import Misfit
from nbenv._checkpoints.variables import kinds

_BOOSTERS = ("xgboost.core", "lightgbm.basic")


def take_apart(value: Any) -> tuple[Any, ...] | None:
    """Returns a word for how to make the value, and its parts. It returns None for any other kind of object."""
    base = kinds.native_base(type(value))
    if isinstance(value, BaseException) and base.__module__ == "builtins":
        attributes = kinds.attributes_of(value, kinds.Kind.HOLDER).items()
        given = {name: each for name, each in attributes if each is not None or not hasattr(base, name)}
        return "error", type(value), value.args, given
    if is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return "column", sys.modules["pandas"].Series(value)
    if is_a(value, "numpy.ma", "MaskedArray"):
        return "masked", value.data, value.mask, value.fill_value
    if _is_a_booster(type(value)):
        return "booster", type(value), value.__getstate__()
    if _is_compiled_in_sklearn(type(value)):
        try:
            return "sklearn", *value.__reduce__()[:3]
        except TypeError:
            return None
    return None


def put_together(parts: tuple[Any, ...]) -> Any:
    """Raises Misfit for parts that `take_apart` cannot have given."""
    value: Any
    match parts:
        case ("error", type() as kind, arguments, attributes) if issubclass(kind, BaseException):
            value = kinds.native_base(kind).__new__(kind, *arguments)
            value.args = arguments
            kinds.set_attributes(value, attributes, [])
            return value
        case ("column", column):
            return column.array
        case ("masked", values, mask, fill):
            return sys.modules["numpy"].ma.MaskedArray(values, mask, fill_value=fill)
        case ("booster", kind, state) if _is_a_booster(kind):
            value = object.__new__(kind)
            value.__setstate__(state)
            return value
        case ("sklearn", maker, arguments, *states) if _is_compiled_in_sklearn(maker):
            value = maker(*arguments)
            if _is_compiled_in_sklearn(type(value)):
                for state in filter(lambda each: each is not None, states):
                    value.__setstate__(state)
                return value
    raise Misfit("it has an object that nbenv does not make")


def _is_a_booster(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__ in _BOOSTERS and kind.__name__ == "Booster"


def _is_compiled_in_sklearn(maker: Any) -> bool:
    file = str(getattr(sys.modules.get(getattr(maker, "__module__", "")), "__file__", ""))
    return file.endswith((".so", ".pyd")) and "sklearn" in file.replace("\\", "/").split("/")
