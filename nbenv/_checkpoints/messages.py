"""How checkpoints, loops and unattended blocks speak to the user."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from nbenv._base import escape
from nbenv._base.output import warn, write
from nbenv._base.words import duration
from nbenv._checkpoints.ranks import own_rank
from nbenv._checkpoints.state.machine_parts import has_hidden_dropout
from nbenv._machine.hosts.frontends import current_shell


class Note(NamedTuple):
    """Something to tell after a save. A save in the background must leave that to the loop's own thread."""

    words: str
    is_warning: bool = False


def say(message: str) -> None:
    """Prints a line, from the first rank only. A script gets it on standard error, so its own output stays clean."""
    if not own_rank():
        write(escape.printable(f"nbenv: {message}"), sys.stdout if current_shell() else sys.stderr)


def say_what_is_lost(step: int, saved_step: int | None, seconds: float, noun: str) -> None:
    """Tells how much of a run that has ended early is not saved, if any. `seconds` have passed since its save."""
    if (lost := step - (saved_step or 0)) > 0:
        count = f"1 finished {noun} is" if lost == 1 else f"{lost:,} finished {noun}s are"
        start = f"goes on from step {saved_step:,}" if saved_step else "starts at the beginning"
        say(f"{count} not saved. A rerun {start}, and repeats {duration(seconds)} of work.")


def tell(notes: Iterable[Note]) -> None:
    for note in notes:
        (warn if note.is_warning else say)(note.words)


def tell_of_hidden_dropout(layers: Iterable[object]) -> None:
    """Is called after a resume, with values among which the models' layers are."""
    if layer := next(filter(has_hidden_dropout, layers), None):
        say(
            f"On this GPU, cuDNN draws the dropout inside your {type(layer).__name__}, and its generator cannot be "
            "saved. The run trains as well as an unbroken one, but with other random numbers. For the same ones, set "
            "`torch.backends.cudnn.enabled = False`."
        )
