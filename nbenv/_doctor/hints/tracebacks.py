"""Reads an error's frames and its causes, without running any of the code that they belong to."""

from __future__ import annotations

import dis
from types import FrameType
from typing import NamedTuple

from nbenv._base.log import failing_alone

_MOST_CAUSES = 30
_LONGEST_MESSAGE = 100_000


class Frame(NamedTuple):
    frame: FrameType
    offset: int  # of the instruction that failed

    @property
    def file(self) -> str:
        return self.frame.f_code.co_filename

    @property
    def module(self) -> str:
        return str(self.frame.f_globals.get("__name__", ""))

    @property
    def is_an_import(self) -> bool:
        """Whether it is the top level of a module that was being imported."""
        return self.frame.f_code.co_name == "<module>" and self.frame.f_globals.get("__spec__") is not None

    @property
    def instruction(self) -> str:
        return dis.opname[self.frame.f_code.co_code[self.offset]]

    def spells(self, name: str) -> bool:
        """Whether its own code has this name or one below it. Otherwise it only passed on what it was given."""
        code = self.frame.f_code
        constants = (
            each for constant in code.co_consts for each in (constant if type(constant) is tuple else [constant])
        )
        words = (*code.co_names, *(each for each in constants if type(each) is str))
        return any(word == name or word.startswith(f"{name}.") for word in words)


def frames_of(error: BaseException) -> list[Frame]:
    """Lists an error's frames, the innermost last."""
    frames, entry = [], error.__traceback__
    while entry:
        frames.append(Frame(entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    return frames


def message_of(error: BaseException) -> str:
    with failing_alone("Reading an error's message"):
        return str(error)[:_LONGEST_MESSAGE]
    return ""


def causes_of(error: BaseException) -> list[BaseException]:
    """Lists an error and those that led to it, the deepest cause first."""
    errors = [error]
    for each in errors:
        below = [each.__cause__ or (each.__context__ if _replaces_its_context(each) else None)]
        if any(kind.__name__ == "BaseExceptionGroup" for kind in type(each).__mro__):
            below += getattr(each, "exceptions", ())
        errors += [one for one in below if one is not None and not any(one is known for known in errors)]
        del errors[_MOST_CAUSES:]
    return errors[::-1]


def _replaces_its_context(error: BaseException) -> bool:
    """Whether an error was raised in place of the one being handled. A slip in the handler has a cause of its own."""
    if error.__context__ is None or error.__suppress_context__:
        return False
    own, handled = frames_of(error), frames_of(error.__context__)
    return not own or not handled or (own[-1].frame is handled[0].frame and own[-1].instruction == "RAISE_VARARGS")
