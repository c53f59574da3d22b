"""What can go wrong with a state, and how the libraries' own errors are told apart."""

import errno
import re

from nbenv._base.words import with_article
from nbenv._checkpoints.state.key_paths import KeyPath

# torch, XLA and the loader of shared libraries have no exception of their own for this.
_OUT_OF_MEMORY = (
    r"(?i)can(no|')t allocate memory|not enough memory|out of memory|bad.alloc|allocation failed|could not allocate"
    r"|RESOURCE_EXHAUSTED|failed to map segment"
)


class Damaged(Exception):
    """A state's files cannot be read. The message is a clause that says why."""


class Misfit(Exception):
    """What was saved does not fit the objects. The message is a clause that says how."""


def a_kind(value: object) -> str:
    """Names the type of a value, as in `a list` or `an ndarray of float32 with the shape (2, 3)`."""
    words = with_article(type(value).__name__)
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    is_array = dtype is not None and isinstance(shape, tuple)
    return f"{words} of {dtype} with the shape {tuple(shape)}" if is_array and shape else words


def not_data(value: object, path: KeyPath) -> TypeError:
    kind = with_article(f"{type(value).__module__}.{type(value).__qualname__}")
    return TypeError(
        f"{path} is {kind}, which restore() could not rebuild without running code "
        "from the file. Use numbers, strings, Python's containers, dataclasses, tensors and arrays, or an object with "
        "state_dict() and load_state_dict() that turns it into those. Or leave it out, and write it yourself inside "
        "`with checkpoints.saving(step) as folder:`."
    )


def no_object(path: KeyPath, name: str) -> Misfit:
    return Misfit(f"its {path.short} is the state of an object ({name}), and there is none of that kind to take it")


def require_same_names(live: set[str], saved: set[str], path: KeyPath) -> None:
    """Raises Misfit unless an object has the very parts that were saved."""
    if lacking := sorted(live - saved):
        raise Misfit(f"its {path.short} has no {lacking[0]}")
    if extra := sorted(saved - live):
        raise Misfit(f"its {path.short} also has {extra[0]}")


def require_same_shape(live: tuple[int, ...], saved: tuple[int, ...], what: str) -> None:
    if tuple(live) != tuple(saved):
        raise Misfit(f"its {what} has the shape {tuple(saved)}, not {tuple(live)}")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, (RuntimeError, ImportError)):
        return bool(re.search(_OUT_OF_MEMORY, str(error))) or isinstance(error.__context__, MemoryError)
    return isinstance(error, MemoryError)


def in_one_line(error: Exception) -> str:
    """Shortens what an object has raised as it was given a state."""
    return " ".join(str(error).split())[:500]
