"""This process and its descendants: `!python train.py`, DataLoader workers.

psutil takes a tenth of the first cell to import, so this file is imported only where a process tree is made.
"""

import math
import os
import sys
import time
from contextlib import suppress
from functools import cached_property

import psutil

from nbenv._base.system import System


class ProcessTree:
    def __init__(self, reuse_seconds: float = 0.0) -> None:
        self._reuse_seconds, self._listed_at = reuse_seconds, -math.inf
        self._listed: list[psutil.Process] = []
        self._system = System()
        self._kernel_lists_children = self._system.exists(f"/proc/{os.getpid()}/task/{os.getpid()}/children")
        self._serves_fuse: dict[int, bool] = {}  # by pid

    @cached_property
    def _root(self) -> psutil.Process:
        """This process. It is looked up by a sensor, so that a failure costs only its reading."""
        return psutil.Process()

    def cpu_seconds(self) -> float:
        """Sums the processor time of all the processes.

        A child's time passes to its parent when it ends, so the sum does not drop.
        """
        seconds = 0.0
        for process in self._members():
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def memory(self) -> int:
        """Sums the RAM of all the processes.

        A page that several of them share counts once. Finding that out is slow, so one alone is not asked.
        """
        members = self._members()
        if len(members) == 1:
            return int(self._root.memory_info().rss)
        # Neither sum can be too high. The first misses what only children share. The second, which only Linux has,
        # gives away a part of what is shared with strangers, such as the libraries that another notebook has loaded.
        by_owner = by_share = 0
        for process in members:
            with suppress(psutil.Error):
                info = process.memory_full_info()
                by_owner += info.rss if process is self._root else info.uss
                by_share += getattr(info, "pss", 0)
        return max(by_owner, by_share)

    def bytes_read(self) -> tuple[int, int] | None:
        """Counts the bytes read so far, by calls and from devices. Returns None on macOS.

        The first includes FUSE, the cache and pipes, but no mapped file. The second includes mapped files.
        """
        if not hasattr(self._root, "io_counters"):
            return None
        by_calls = from_devices = 0
        for process in self._without_fuse_daemons():
            with suppress(psutil.Error):
                counts = process.io_counters()
                by_calls += getattr(counts, "read_chars", counts.read_bytes)
                from_devices += counts.read_bytes
        return (by_calls, from_devices) if by_calls else None  # Python has read something, so 0 is "not counted"

    def _without_fuse_daemons(self) -> list[psutil.Process]:
        """Lists the processes, leaving out those that serve a FUSE mount.

        Drive's is a child of the kernel that mounted it, and reads once more all that is read through it.
        """
        head, *children = self._members()
        known = self._serves_fuse
        self._serves_fuse = {c.pid: known[c.pid] if c.pid in known else self._has_fuse_open(c.pid) for c in children}
        return [head, *(child for child in children if not self._serves_fuse[child.pid])]

    def _has_fuse_open(self, pid: int) -> bool:
        folder = f"/proc/{pid}/fd"
        return any(self._system.readlink(f"{folder}/{name}") == "/dev/fuse" for name in self._system.listdir(folder))

    def _members(self) -> list[psutil.Process]:
        """Lists this process and its descendants.

        The sensors of one round share a listing, which costs more than their readings do.
        """
        if time.monotonic() - self._listed_at >= self._reuse_seconds:
            self._listed, self._listed_at = self._list_members(), time.monotonic()
        return self._listed

    def _list_members(self) -> list[psutil.Process]:
        if not _may_have_children():
            return [self._root]
        if not self._kernel_lists_children:  # psutil reads every process on the machine to find them
            return [self._root, *self._root.children(recursive=True)]
        members = [self._root]
        for process in members:
            for thread in self._system.listdir(f"/proc/{process.pid}/task"):
                for pid in (self._system.read(f"/proc/{process.pid}/task/{thread}/children") or "").split():
                    with suppress(psutil.Error):
                        members.append(psutil.Process(int(pid)))
        return members


def _may_have_children() -> bool:
    """Whether this process may have a child.

    One system call, where listing them takes a file for each thread. A child's exit status is left alone.
    """
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True
