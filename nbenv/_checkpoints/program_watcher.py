"""Notices a `!python train.py` that fails in an unattended block. IPython raises nothing for it."""

import re
import sys
import time
from functools import partial
from typing import Any

from nbenv._base.log import failing_alone
from nbenv._machine.hosts.frontends import current_shell
from nbenv._record.harmless_text import harmless_code

# A quick `!mkdir` or `!grep` fails for harmless reasons. These, and whatever lasts, are the block's work.
_BEFORE_IT = r"(^|&&|;)\s*(\w+=\S*\s+|(time|nohup|env|timeout\s+\S+)\s+)*"
_WORK = r"(\./|\"?\{sys\.executable\}|(\S*/)?(python[\d.]*|torchrun|accelerate|deepspeed|uv|bash|sh)\s)"
_LONG_SECONDS = 10.0


class ProgramFailed(Exception):
    """A `!` line that ended with an exit status. It is recorded, and never raised."""


class ProgramWatcher:
    """Sees the `!` lines that run until it is closed."""

    def __init__(self) -> None:
        self._shell = current_shell()
        self._failures: dict[str, ProgramFailed] = {}  # by command, so that a retry that works takes one back
        if self._shell is not None:
            self._system, self._shell.system = self._shell.system, self._run

    def close(self) -> ProgramFailed | None:
        """Stops watching, and returns the first failure."""
        if self._shell is not None and self._shell.system == self._run:
            self._shell.system = self._system
        return next(iter(self._failures.values()), None)

    def _run(self, cmd: str, *arguments: Any, **options: Any) -> Any:
        began = time.monotonic()
        # IPython fills in `{name}` from its caller's variables, so that caller must have those of ours.
        call = partial(self._system, cmd, *arguments, **options)
        result = eval("_nbenv_call()", {"_nbenv_call": call}, sys._getframe(1).f_locals)
        with failing_alone("Reading a program's exit status"):
            status = self._shell.user_ns.get("_exit_code")
            if not status and not re.search(r"[{$]", cmd):  # with other values filled in, it is no retry
                self._failures.pop(cmd, None)
            elif status and (re.search(_BEFORE_IT + _WORK, cmd) or time.monotonic() - began >= _LONG_SECONDS):
                self._failures[cmd] = ProgramFailed(f"Exit status {status}, from {harmless_code(f'!{cmd}')}")
        return result
