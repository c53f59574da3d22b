"""The one door to /sys, /proc, the environment and commands. Tests hand it another root."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from nbenv._base.errors import explain


class Failure(NamedTuple):
    """A reading that could not be taken. A minor one cost a single field."""

    what: str
    cause: str
    minor: bool = False
    fix: str | None = None
    tool: tuple[str, ...] = ()  # a command that shows whether the machine itself is at fault


class System:
    """A view of the machine for one round of probing. It collects that round's failures."""

    def __init__(
        self, *, root: str = "", environ: Mapping[str, str] | None = None, platform: str | None = None
    ) -> None:
        self.root = root
        self.environ = os.environ if environ is None else environ
        self.platform = platform or sys.platform
        self.failures: list[Failure] = []

    def fail(
        self,
        what: str,
        cause: str | BaseException,
        *,
        minor: bool = False,
        fix: str | None = None,
        tool: tuple[str, ...] = (),
    ) -> None:
        self.failures.append(Failure(what, cause if isinstance(cause, str) else explain(cause), minor, fix, tool))

    def env(self, name: str) -> str:
        """A variable's value. Hosts set some to the empty string, which means the same as unset."""
        return self.environ.get(name, "")

    def exists(self, path: str) -> bool:
        return os.path.exists(self.root + path)

    def listdir(self, path: str) -> list[str]:
        """The names in a folder, with `card2` before `card10`; none if it cannot be read."""
        try:
            return sorted(os.listdir(self.root + path), key=lambda name: (len(name), name))
        except OSError:
            return []

    def readlink(self, path: str) -> str | None:
        try:
            return os.readlink(self.root + path)
        except OSError:
            return None

    def read(self, path: str, limit: int = 1 << 16) -> str | None:
        """The start of a text file, stripped; None if it is absent or cannot be read."""
        try:
            with open(self.root + path, "rb") as file:
                return file.read(limit).decode(errors="replace").strip("\0 \t\r\n")
        except OSError:
            return None

    def read_int(self, path: str, base: int = 10) -> int | None:
        """A file's one number. Anything else in the file is recorded as a failure."""
        text = self.read(path, 64)
        if text is None:
            return None
        try:
            return int(text, base)
        except ValueError:
            self.fail(path, f"it holds {text[:20]!r}, not a number", minor=True)
            return None

    def read_fields(self, path: str, separator: str | None = None, limit: int = 1 << 16) -> dict[str, str]:
        return parse_fields(self.read(path, limit) or "", separator)

    def which(self, command: str) -> str | None:
        return shutil.which(command, path=self.env("PATH"))

    def run(self, program: str, *arguments: str, timeout: float = 3.0) -> str | None:
        """What a program, given by its absolute path, prints; None if it is absent or fails."""
        command = [self.root + program, *arguments]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            self.fail(program, f"no answer in {timeout:g} s", minor=True)
            return None
        except OSError:
            return None
        return done.stdout.decode(errors="replace").strip() or None

    def machine(self) -> str:
        """The processor architecture that this interpreter was built for."""
        return os.uname().machine if hasattr(os, "uname") else self.env("PROCESSOR_ARCHITECTURE")

    def cpu_count(self) -> int | None:
        return os.cpu_count()

    def affinity(self) -> set[int] | None:
        """The cores that the scheduler lets this process use."""
        if hasattr(os, "sched_getaffinity"):
            return os.sched_getaffinity(0)
        import psutil

        read_affinity = getattr(psutil.Process(), "cpu_affinity", None)
        return set(read_affinity()) if read_affinity else None

    def disk_usage(self, path: str) -> tuple[int, int, int] | None:
        """Total, used and free bytes."""
        try:
            usage = shutil.disk_usage(self.root + path)
        except OSError:
            return None
        return usage.total, usage.used, usage.free


def parse_fields(text: str, separator: str | None = None) -> dict[str, str]:
    """Parses lines of `key<separator>value`. The first of a repeated key wins."""
    fields: dict[str, str] = {}
    for line in text.splitlines():
        parts = line.split(separator, 1)
        if len(parts) == 2:
            fields.setdefault(parts[0].strip(), parts[1].strip())
    return fields


def whole_number(text: str | None) -> int | None:
    """The value of a short run of ASCII digits, else None."""
    return int(text) if text and len(text) <= 20 and text.isascii() and text.isdigit() else None
