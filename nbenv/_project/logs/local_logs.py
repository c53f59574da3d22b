"""The local folder for the logs of a project that is on Drive, which does not upload a file while it is open."""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath

from nbenv._base.system import System
from nbenv._project.folders import Blocked, make_folders, temporary_folder

LOCAL_LOGS = Path("/content/logs")
# Two lines: the name of this runtime's folder on Drive, and the project that the logs belong to.
MARKER = ".nbenv-logs"


def claim(name: PurePosixPath | str, project: Path, system: System) -> Path:
    """Chooses and makes the local folder for a project's logs.

    `/content/logs/<name>`, unless a project with another root has that, or it cannot be made.
    """
    owner = ascii(str(project).replace("/My Drive/", "/MyDrive/", 1).split("/", 3)[-1])
    folder = LOCAL_LOGS / name
    if _read(folder)[0] not in ("", owner):
        folder = folder.with_name(folder.name + _suffix(owner))
    try:
        make_folders([folder])
    except Blocked:
        folder = temporary_folder("logs", project, system)
    if not _read(folder)[0]:
        with suppress(OSError):  # a full disk is found out, and told, when the folders are made
            _write(folder, owner)
    return folder


def is_claimed(folder: Path) -> bool:
    """Whether a project logs to this very folder. A copy of such a folder has the marker too."""
    if not folder.is_relative_to(LOCAL_LOGS):
        return False
    owner, name = _read(folder)[0], ascii(f"/{folder.relative_to(LOCAL_LOGS)}")[1:-1]
    return bool(owner) and owner[1:-1].endswith(name.removesuffix(_suffix(owner)))


def runtime_name(folder: Path) -> str:
    """Names the folder on Drive that these logs are copied to. It lasts exactly as long as the local logs do."""
    if not _read(folder)[1].replace("-", "").isalnum():
        _write(folder, _read(folder)[0])
    return _read(folder)[1]


def _suffix(owner: str) -> str:
    return f"-{zlib.crc32(owner.encode()):08x}"


def _read(folder: Path) -> tuple[str, str]:
    runtime, _, owner = (System().read(str(folder / MARKER)) or "").partition("\n")
    return owner, runtime


def _write(folder: Path, owner: str) -> None:
    second, fraction = divmod(time.time(), 1)  # the names sort by age, even within a second
    runtime = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(second))}-{int(fraction * 256):02x}{os.urandom(2).hex()}"
    (folder / MARKER).write_text(f"{runtime}\n{owner}\n")
