"""Why `saving()` may refuse: the folder must never be replaced, or what the block wrote is not fit to replace it."""

import gc
import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from nbenv._base.errors import explain
from nbenv._base.system import System
from nbenv._machine.mounts import read_mounts
from nbenv._project.drive.google_drive import Drive, without_aliases
from nbenv._project.exports import Exports

_ORBAX_THREAD, _ORBAX_UNFINISHED = "async_save", ".orbax-checkpoint-tmp"
_WATCH_SECONDS = 0.1

Listing = dict[Path, tuple[int, int]]  # the size and the time of everything in a folder


class Refused(Exception):
    """A reason not to go on with a save. `content` says what becomes of what the block wrote."""

    def __init__(self, reason: str, content: Literal["keep", "discard", "leave alone"] = "keep") -> None:
        super().__init__(reason)
        self.content = content


def why_not_replaceable(
    target: Path, mount_point: Path | None, drive: Drive, exports: Exports, *, touch_drive: bool
) -> str | None:
    """Why `target` may not be replaced, if so. Without `touch_drive`, links that lie on Drive are not followed."""
    system = System()

    def real(path: Path) -> Path:
        path = Path(os.path.realpath(path)) if touch_drive else path
        located = drive.locate(path) if drive.was_used() else None
        return located[0] / without_aliases(located[1]) if located else Path(os.path.realpath(path))

    named = [(Path(os.path.expanduser("~")), "your home folder")]
    named += [(folder, "one of a project's own folders") for folder in exports.known_folders()]
    with suppress(OSError):
        named.append((Path.cwd(), "the working directory"))
    target = real(target)
    protected = [(real(folder), what) for folder, what in named]
    protected += [(Path(mount.point), "a mount point") for mount in read_mounts(system)]
    if target.parent in (target, mount_point):
        protected.append((target, "the top of a disk"))
    for folder, what in protected:
        if folder.is_relative_to(target) or (mount_point is None and _differs_only_in_case(folder, target)):
            return (
                f"saving() replaces a folder whole, and {target} {'is' if folder == target else 'holds'} {what}. "
                f"Save to a file or a subfolder, such as {target / 'checkpoint'}."
            )
    return None


def is_special(target: Path) -> bool:
    """Whether it is a pipe, a device or the like. It looks once, since another writer may be moving the target."""
    try:
        mode = target.stat().st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _differs_only_in_case(folder: Path, target: Path) -> bool:
    twin = Path(*folder.parts[: len(target.parts)])
    return str(twin).lower() == str(target).lower() and target.exists() and twin.exists() and twin.samefile(target)


def require_finished(new: Path, threads_before: Collection[threading.Thread], *, is_final: bool) -> Listing:
    """Refuses while something is still writing. Returns what is there, for `require_unchanged`.

    A file that is merely open follows a rename, and is complete once it is closed. That is no help where its content
    `is_final`: it is about to be copied or measured.
    """
    started = [each for each in threading.enumerate() if each not in threads_before and not each.daemon]
    listing = _listing(new.parent)
    if any(each.name == _ORBAX_THREAD for each in started) or any(_ORBAX_UNFINISHED in p.name for p in listing):
        raise Refused(
            "Orbax was still writing when the block ended. Call its `wait_until_finished()` inside the block.",
            "leave alone",
        )
    unclosed = _open_for_writing(new.parent)
    if unclosed:
        gc.collect()  # which closes a file that only garbage refers to
        listing, unclosed = _listing(new.parent), _open_for_writing(new.parent)
    if started and (unclosed or not any(size for size, _ in listing.values())):
        raise _still_writing()
    if started or unclosed:
        time.sleep(_WATCH_SECONDS)
        require_unchanged(new, listing)
    if unclosed and is_final:
        raise Refused(f"{unclosed.name} was still open for writing when the block ended. Close it inside the block.")
    return listing


def require_unchanged(new: Path, listing: Listing) -> None:
    if _listing(new.parent) != listing:
        raise _still_writing()


def require_content(new: Path) -> None:
    others = sorted(
        p.name for p in new.parent.iterdir() if p != new and not p.name.startswith(".") and p.suffix != ".lock"
    )
    if others and not new.exists():
        raise Refused(f"The block wrote {others[0]} instead of {new.name}. Give saving() that name.")
    if others:
        raise Refused(f"The block also wrote {others[0]}. To replace several files as one, save a folder of them.")
    if not new.exists() or (new.is_dir() and not any(files for _, _, files in os.walk(new))):
        raise Refused(
            "The block wrote nothing to the temporary path, the one after `as`. If it wrote to the final path "
            "instead, that write was not protected.",
            "discard",
        )


def require_like_for_like(new: Path, target: Path) -> None:
    with suppress(FileNotFoundError):
        if _is_empty(new) and not _is_empty(target):
            raise Refused("The block wrote nothing into the files that it opened.", "discard")
        if stat.S_ISDIR(target.stat().st_mode) != new.is_dir():
            old, written = ("file", "folder") if new.is_dir() else ("folder", "file")
            raise Refused(f"It is a {old}, and the block wrote a {written}. Save that under another name.")


def plain_content(path: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, os.stat_result]]:
    """A file, or a folder and then all that it holds, with what links lead to in place of the links."""
    try:
        status = path.stat()
        children = sorted(path.iterdir()) if stat.S_ISDIR(status.st_mode) else []
    except OSError as error:
        if path.is_symlink():
            raise Refused(
                f"{path.name} is a link to {os.readlink(path)}, which is not there. Here a link is saved as what it "
                "leads to, so remove it, or write the file itself."
            ) from error
        raise Refused(f"{path.name} cannot be read ({explain(error)}).") from error
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise Refused(f"{path.name} is neither a file nor a folder. Remove it inside the block.")
    real = Path(os.path.realpath(path)) if children else path
    if any(folder.is_relative_to(real) for folder in above):
        raise Refused(f"{path.name} is a link to a folder that holds it, so it has no end. Remove it inside the block.")
    yield path, status
    for child in children:
        yield from plain_content(child, (*above, real))


def _still_writing() -> Refused:
    return Refused(
        "Something in the background was still writing when the block ended. Wait for it inside the block.",
        "leave alone",
    )


def list_files(files: Iterable[Path]) -> Listing:
    listing = {}
    for file in files:
        with suppress(FileNotFoundError):
            status = file.lstat()
            listing[file] = (0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)
    return listing


def _listing(folder: Path) -> Listing:
    listing = {}
    for parent, folders, files in os.walk(folder):
        listing.update({Path(parent, name): (0, 0) for name in folders})
        listing.update(list_files(Path(parent, name) for name in files))
    return listing


def _open_for_writing(folder: Path) -> Path | None:
    """Finds a file in this folder that this process has open for writing. Only Linux tells."""
    system, inside = System(), os.path.join(os.path.realpath(folder), "")
    for number in system.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{number}"
        file = system.readlink(link) or ""
        with suppress(OSError):
            if file.startswith(inside) and os.lstat(link).st_mode & stat.S_IWUSR and os.path.isfile(file):
                return Path(file)
    return None


def _is_empty(path: Path) -> bool:
    return not any(file.lstat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if not file.is_dir())
