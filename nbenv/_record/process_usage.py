"""What this process and its children have used, read quickly enough for the start and the end of every cell."""

from __future__ import annotations

import os
import sys
import time
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from nbenv._base.system import System

if TYPE_CHECKING:
    from nbenv._machine.hardware.process_tree import ProcessTree


class Usage(NamedTuple):
    cpu_seconds: float
    ram: int | None
    own_peak: int  # the most that this process has ever held. It is never reset: the user can read it too
    child_peak: int  # the same for the largest child that has ended
    childrens_ram: int
    ended_childrens_seconds: float
    children: frozenset[str]  # the ids of those that have not ended, where the system tells


class Meter:
    """Reads the processor time and the RAM of this process and its children.

    Its own figures are always fresh. Asking living children is slow, so theirs stand until there is a reason.
    """

    def __init__(self) -> None:
        self._children = ""
        self._childrens_ram, self._childrens_seconds = 0, 0.0

    @cached_property
    def _process_tree(self) -> ProcessTree:
        from nbenv._machine.hardware.process_tree import ProcessTree

        return ProcessTree()

    def read(self, *, ask_children: bool) -> Usage:
        own, own_peak = _own_memory()
        children = System().read(f"/proc/self/task/{os.getpid()}/children")  # None where it cannot be told
        if (ask_children and children != "") or (children or "") != self._children:
            self._children = children or ""
            self._childrens_ram = max(0, self._process_tree.memory() - (own or 0)) if children != "" else 0
            self.count_childrens_time()
        ended = os.times()
        of_ended = ended.children_user + ended.children_system
        seconds = time.process_time() + of_ended + self._childrens_seconds
        ram = own and own + self._childrens_ram
        living = frozenset(self._children.split())
        return Usage(seconds, ram, own_peak, _peak("CHILDREN"), self._childrens_ram, of_ended, living)

    def count_childrens_time(self) -> None:
        """Reads the children's processor time afresh.

        After a pause, so that what a child did between two cells is billed to neither.
        """
        has_children = self._children or self._childrens_ram
        self._childrens_seconds = (
            max(0.0, self._process_tree.cpu_seconds() - sum(os.times()[:4])) if has_children else 0.0
        )


def _own_memory() -> tuple[int | None, int]:
    """Resident bytes, now and at their highest."""
    if sys.platform != "linux":
        import psutil

        memory = psutil.Process().memory_info()
        return memory.rss, getattr(memory, "peak_wset", 0) or _peak("SELF")
    status = System().read_fields("/proc/self/status", ":")
    now, peak = (int(status.get(field, "0").removesuffix(" kB")) << 10 for field in ("VmRSS", "VmHWM"))
    return now or None, peak


def _peak(who: str) -> int:
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(getattr(resource, f"RUSAGE_{who}")).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
