"""Puts a result in place completely or not at all, and only once: in the scratch folder, or where `to=` says.

<scratch>/staged/<key>/data/<name>    the copy
<scratch>/staged/<key>/fingerprint    what it was made from; written last, so a copy without it does not count
<to>                                  the user's copy
.nbenv-staged-<key>, beside <to>      what that was made from, and what it looked like then
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nbenv._base.system import System
from nbenv._base.threads import stop_if_abandoned
from nbenv._machine.mounts import mount_of, read_mounts
from nbenv._staging.limits import NoSpace, Unusable
from nbenv._staging.verify import fingerprint

_NAMES_RECORDED = 20


class Plan(NamedTuple):
    name: str
    made_from: str  # a fingerprint of the source
    fill: Callable[[Path], None]  # makes the file or the folder at a path that does not exist yet


def fill_scratch(area: Path, source: Path, plan: Plan) -> Path:
    name, made_from, fill = plan
    slot = area / _key(source)
    data, record = slot / "data", slot / "fingerprint"

    def drop_old_copy() -> None:
        record.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(data)

    with locked(slot):
        if System().read(str(record)) == made_from and (data / name).exists():
            return data / name
        new = _work_path(slot, "partial-")
        try:
            try:
                fill(new)
            except NoSpace:
                if not data.exists():
                    raise
                drop_old_copy()
                _remove(new)
                fill(new)
            drop_old_copy()
            data.mkdir()
            new.rename(data / name)
            record.write_text(made_from)
        except NoSpace as error:
            raise NoSpace(f"{error}. Free some room, or set TMPDIR to a larger disk before setup()") from None
        finally:
            _remove(new)
    return data / name


def fill_chosen(target: Path, area: Path, source: Path, plan: Plan, notes: list[str]) -> Path:
    """Stages the source in the folder that the user chose.

    What is at `target` is replaced only if it is an empty folder, or our own copy with nothing changed.
    """
    if target.exists() and (os.path.ismount(target) or target.samefile(os.curdir)):
        raise Unusable(f"{target} is the working directory or a mount. Give a `to=` inside it, such as 'data'")
    target.parent.mkdir(parents=True, exist_ok=True)
    record = target.with_name(f".nbenv-staged-{_key(target.name)}")
    with locked(area / f"to-{_key(target)}", record.with_suffix(".lock")):
        try:
            old_source, old_version, old_content, old_names = json.loads(record.read_text())
        except (FileNotFoundError, ValueError):
            old_source, old_version, old_content, old_names = None, None, None, []
        # The record outlives a copy that the user deletes, and something else may have taken its place.
        is_ours = old_source and any(os.path.lexists(target / name) for name in old_names)
        if is_ours and (old_source, old_version) == (str(source), plan.made_from):
            return target

        def require_replaceable() -> None:
            if not os.path.lexists(target) or _is_empty_folder(target) or _content_of(target) == old_content:
                return
            why = "has changed since it was staged" if is_ours else "is there already, and nbenv did not make it"
            raise Unusable(f"{target} {why}. Move or delete it, or give another `to=`")

        require_replaceable()
        new = _work_path(target.parent, f"{record.name}-partial-")
        old = new.with_name(f"{new.name}-old")
        try:
            plan.fill(new)
            require_replaceable()
            names = os.listdir(new)[:_NAMES_RECORDED] if new.is_dir() else []
            description = json.dumps([str(source), plan.made_from, _content_of(new), names or [""]])
            # In this order, a kill at any point leaves the right copy or none.
            with suppress(FileNotFoundError):
                target.rename(old)
            record.write_text(description)
            new.rename(target)
        except NoSpace as error:
            raise NoSpace(f"{error}. Free some room, or give a `to=` on a larger disk") from None
        finally:
            _remove(new)
            _remove(old)
    if is_ours and old_source != str(source):
        notes.append(f"it has replaced the copy of {old_source} at {target}. Give each source its own `to=`")
    return target


def _key(path: Path | str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def _work_path(folder: Path, prefix: str) -> Path:
    """Chooses a hidden path to work in.

    Clears what killed calls left. The name is random, so that no link in an archive can lead out and back by it.
    """
    for leftover in folder.glob(f"{prefix}*"):
        _remove(leftover)
    return folder / f"{prefix}{os.urandom(6).hex()}"


def _content_of(top: Path) -> str:
    """A fingerprint of the names, sizes and times."""
    below = (Path(folder, name) for folder, folders, files in os.walk(top) for name in (*folders, *files))
    facts = []
    for path in below if top.is_dir() else [top]:
        status = path.lstat()
        facts.append((str(path.relative_to(top)), () if path.is_dir() else (status.st_size, status.st_mtime_ns)))
    return fingerprint(sorted(facts))


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not os.listdir(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def locked(local_folder: Path, shared_lock: Path | None = None) -> Iterator[None]:
    """Keeps other processes from staging the same source during the block.

    `shared_lock` lies beside the result. It is taken too where ranks on other machines could see it.
    """
    local_folder.mkdir(parents=True, exist_ok=True)
    mount = mount_of(shared_lock.resolve(), read_mounts(System())) if shared_lock else None
    with ExitStack() as held:
        held.enter_context(_holding(local_folder / "lock"))
        if shared_lock and mount and mount.is_network:
            with suppress(NotImplementedError):  # Lustre can be mounted without locks
                held.enter_context(_holding(shared_lock))
        yield


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    import filelock  # not at the top, where it would hang if the working directory is on a Drive that does

    lock = filelock.FileLock(path)
    while not lock.is_locked:
        stop_if_abandoned()
        with suppress(filelock.Timeout):
            lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()
