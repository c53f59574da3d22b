"""Gathers what is known of a failure: the framework's own lines, and the clues on the disk."""

from __future__ import annotations

import re
import traceback
from functools import partial

from nbenv._base.system import explain
from nbenv._base.threads import Deadline, gather
from nbenv._doctor.clues import find_clues
from nbenv._machine.devices import device_variables
from nbenv._machine.facts import Trial

_CLUE_SECONDS = 20.0
_MOST_LINES, _LONGEST_LINE = 40, 400
_LOG_PREFIX = r"^\d{4}-\d\d-\d\d [\d:.]+: [IWEF] \S+:\d+\] "  # XLA's and TensorFlow's, which makes a repeat look new
# Stack frames, and what goes with every failure. JAX says that its plugin "is not installed" when it failed to load.
_NOISE = (
    r"@|#\d|frame #|\*\*\* |Traceback \(|The above exception|During handling|For debugging|Compile with `|"
    r"CUDA kernel errors might|Search for `cuda|For simplicity, JAX|Exception raised from|.*All log messages before|"
    r".*may be present on this machine, but|.*(Deprecation|Future)Warning|\W*$"
)


def telling_lines(text: str) -> tuple[str, ...]:
    """The lines of a traceback, a warning or a log that may hold a cause, in order and without repeats."""
    lines: list[str] = []
    quotes_source = False
    for line in text.splitlines():
        is_indented = line.startswith(" ")
        if line.lstrip().startswith('File "') or (quotes_source and is_indented):
            quotes_source = True
            continue
        warning = re.match(r".+:\d+: (\w*Warning: .*)", line)
        quotes_source = warning is not None
        line = (
            re.sub(_LOG_PREFIX, "", warning[1] if warning else line).partition(" (Triggered")[0].strip()[:_LONGEST_LINE]
        )
        if not re.match(_NOISE, line):
            lines.append(line)
    return tuple(dict.fromkeys(lines))[-_MOST_LINES:]


def failure(name: str, error: BaseException) -> Trial:
    """Makes a failed Trial, with the whole text of the exception and of those that led to it."""
    text = "".join(traceback.format_exception(error))
    if isinstance(error, SyntaxError):  # only a frame names its file
        text += f"{error.filename} cannot be read as Python"
    return Trial(name, error=explain(error), output=telling_lines(text))


def with_clues(trial: Trial) -> Trial:
    """Adds what the installed files tell of a failure's cause.

    A disk that hangs, or a file that cannot be read, only leaves the cause unknown.
    """
    search = partial(find_clues, trial.framework, trial.words, device_variables.users_environ())
    found, _ = gather({"clues": search}, Deadline(_CLUE_SECONDS))
    return trial._replace(clues=found.get("clues"))
