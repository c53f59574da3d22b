"""A frozen, keyword-only dataclass whose methods are written once.

`dataclass` compiles six methods for each class, which for the public records is a sixth of the first cell.
"""

from __future__ import annotations

from dataclasses import MISSING, FrozenInstanceError, dataclass
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**options: bool) -> Any:
        return lambda cls: cls


def _field_property(name: str, kind: object) -> property:
    """Makes a read-only property for a field.

    Tab completion after `env.paths.` looks only at the class, and follows only a property's annotation.
    """

    def read(record: object) -> Any:
        return vars(record)[name]

    read.__annotations__["return"] = kind
    return property(read)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(init=False, repr=False, eq=False, kw_only=True)(cls)
        for name, field in vars(cls)["__dataclass_fields__"].items():
            setattr(cls, name, _field_property(name, field.type))

    def __init__(self, **values: Any) -> None:
        fields = vars(type(self))["__dataclass_fields__"]
        vars(self).update({name: values.get(name, field.default) for name, field in fields.items()})
        if wrong := [name for name in (*fields, *values) if vars(self).get(name, MISSING) is MISSING]:
            raise TypeError(f"{type(self).__name__} has a missing or unknown field: {wrong[0]}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(self) is type(other) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
