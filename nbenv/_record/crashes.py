"""Has Python write its stack to a file if the process crashes or gets SIGTERM, and reads that file afterwards.

faulthandler writes from C and then lets the signal take its course, so a process that is stuck still ends. Whatever
the user has set up, faulthandler or a handler of their own, is left alone.
"""

import faulthandler
import os
import re
import signal
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbenv._base.system import System


class _Descriptor:
    """What faulthandler is given in place of the file.

    It cannot be asked where it writes. But it lets go of this object once it is sent elsewhere.
    """

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number


class CrashFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path, self._file = path, path.open("wb", buffering=0)
        self._for_crashes: weakref.ref[_Descriptor] | None = None
        self._for_sigterm: weakref.ref[_Descriptor] | None = None
        if not faulthandler.is_enabled():
            faulthandler.enable(descriptor := _Descriptor(self._file.fileno()), all_threads=False)
            self._for_crashes = weakref.ref(descriptor)
        self._passes_to: object = None  # Python's handler for SIGTERM, or the default action
        self.hears_sigterm = self.listen_for_sigterm()

    def listen_for_sigterm(self) -> bool:
        """Starts to listen, if nothing else does. A handler that has come and gone has ended the listening."""
        return _is_sigterm_unhandled() and self._listen()

    def go_on_listening(self) -> None:
        """Listens again after nbenv has itself set or removed a handler, which a stuck process would never run."""
        if self._for_sigterm and self._for_sigterm():
            self._listen()

    def note_signal(self, name: str) -> None:
        with suppress(OSError, ValueError):
            self._file.write(f"{name}\n".encode())

    def close(self) -> None:
        """Switches faulthandler off, unless the user has taken it over."""
        if self._for_crashes and self._for_crashes():
            faulthandler.disable()
        is_ours = self._for_sigterm and self._for_sigterm()
        # Unregistering puts back what was there before, which would remove a handler that came after ours.
        if sys.platform != "win32" and is_ours and signal.getsignal(signal.SIGTERM) == self._passes_to:
            faulthandler.unregister(signal.SIGTERM)
        self._file.close()

    def _listen(self) -> bool:
        if sys.platform == "win32" or self._file.closed:
            return False
        handler = self._passes_to = signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)  # or it would believe that it is listening still
        with suppress(ValueError):  # on another thread than the main one
            signal.signal(signal.SIGTERM, handler)  # since that has put an earlier action back
        descriptor = _Descriptor(self._file.fileno())
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=False, chain=True)
        signal.siginterrupt(signal.SIGTERM, True)  # as Python has it, or a handler would wait for a blocked read
        self._for_sigterm = weakref.ref(descriptor)
        return True


def _is_sigterm_unhandled() -> bool:
    """Whether SIGTERM has its default action. Python knows only of its own handlers, and Linux of all."""
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return False
    caught = (System().read("/proc/self/status") or "").partition("SigCgt:")[2].split()
    return not (caught and int(caught[0], 16) >> (signal.SIGTERM - 1) & 1)


class Trace(NamedTuple):
    """What a process left in its crash file."""

    is_crash: bool
    signal: str  # of a crash, in Python's words
    stack: list[str]
    time: float


def read_trace(path: str | None) -> Trace | None:
    text = System().read(path) if path and os.path.isfile(path) else None
    if not path or not text:
        return None
    # On Windows, faulthandler also notes exceptions that are no crash, by their number.
    *_, crash = [None, *re.finditer(r"(?:Fatal Python error|Windows fatal exception): (?!code 0x)(.+)", text)]
    if crash:
        return Trace(True, crash[1].strip(), _stack(text[crash.end() :]), os.path.getmtime(path))
    # A signal is noted by its name, or by the bare stack that faulthandler writes for SIGTERM.
    names = [] if text.startswith("Windows") else re.findall(r"(?m)^(?:(SIG[A-Z0-9]+)$|Stack \()", text)
    return Trace(False, names[-1] or "SIGTERM", [], os.path.getmtime(path)) if names else None


def _stack(text: str) -> list[str]:
    stack = []
    for file, line, function in re.findall(r'File "(.*)", line (\d+) in (.+)', text):
        if "IPython" in Path(file).parts:  # from here on it is the kernel's own machinery
            break
        is_cell = Path(file).parent.name.startswith("ipykernel_") or file.startswith("<ipython-input")
        function = "the top level" if function.startswith(("<module>", "<cell line")) else function
        stack.append(f"{function} ({'a cell' if is_cell else Path(*Path(file).parts[-2:]).as_posix()}, line {line})")
    return stack[:12]
