"""Gives the ranks of `torch_xla.launch` a key-value store, since that starts no process group."""

import os
import socket
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._machine.devices import started_frameworks

_WAIT_SECONDS = 1800.0


def xla_runtime() -> Any:
    """Returns `torch_xla.runtime` in one of several ranks that it has launched, and else None."""
    if "PJRT_LOCAL_PROCESS_RANK" not in os.environ or not started_frameworks.xla_is_started():
        return None
    runtime = sys.modules["torch_xla"].runtime
    return runtime if runtime.global_device_count() > 1 else None


def rank_of_this_thread() -> int:
    """Numbers the ranks that share this process. It is 0 where there is only one."""
    runtime = xla_runtime()
    return int(runtime.global_ordinal() % runtime.addressable_device_count()) if runtime else 0


def store_of_the_launch() -> Any:
    """Returns this rank's connection to the store, which rank 0 serves on the loopback address."""
    return _store_of(xla_runtime().global_ordinal())


@cache  # rank 0's must outlast its thread, since the others may be slower
def _store_of(rank: int) -> Any:
    runtime = xla_runtime()
    if runtime.global_device_count() > runtime.local_device_count():
        raise NbenvError(
            "These ranks are on several hosts, so they need a process group to save together. Call "
            '`torch.distributed.init_process_group("xla", init_method="xla://")` in the launched function.'
        )
    # All the ranks are children of the process that has launched them.
    address = Path(tempfile.gettempdir(), f"nbenv-ranks-{os.getuid()}-{os.getppid()}")
    return _connect(address) if rank else _serve(address)


def _serve(address: Path) -> Any:
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = _store(port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    address.unlink(missing_ok=True)
    address.symlink_to(f"{os.getpid()}-{port}")  # a link is never seen half written
    return store


def _connect(address: Path) -> Any:
    import psutil

    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            process, port = map(int, os.readlink(address).split("-"))
            if psutil.Process(process).ppid() == os.getppid():  # and so not of an earlier launch, which has ended
                return _store(port)
        except (FileNotFoundError, psutil.NoSuchProcess):
            pass
        time.sleep(0.01)
    raise NbenvError("Rank 0 has not come to this loop or this save. Every rank must run each wrapped loop.")


def _store(port: int, **options: Any) -> Any:
    return sys.modules["torch"].distributed.TCPStore("127.0.0.1", port, **options)
