"""Several ranks may ask at once. One does the work, and the others find it done."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from nbenv._base.system import System
from nbenv._machine.mounts import mount_of, read_mounts
from nbenv._project.drive.watchdog import Job


@contextmanager
def locked(local_folder: Path, job: Job, shared_lock: Path | None = None) -> Iterator[None]:
    """Keeps other processes from staging the same source during the block.

    `shared_lock` lies beside the result. It is taken too where ranks on other machines could see it.
    """
    local_folder.mkdir(parents=True, exist_ok=True)
    mount = mount_of(shared_lock.resolve(), read_mounts(System())) if shared_lock else None
    with ExitStack() as held:
        held.enter_context(_holding(local_folder / "lock", job))
        if shared_lock and mount and mount.is_network:
            with suppress(NotImplementedError):  # Lustre can be mounted without locks
                held.enter_context(_holding(shared_lock, job))
        yield


@contextmanager
def _holding(path: Path, job: Job) -> Iterator[None]:
    lock = filelock.FileLock(path)
    while not lock.is_locked:
        job.check()
        with suppress(filelock.Timeout):
            lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()
