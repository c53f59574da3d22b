"""`saving()`: a checkpoint is either the old one or the new one."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from nbenv._base.errors import NbenvError, explain
from nbenv._base.system import System
from nbenv._base.threads import stop_if_abandoned, within
from nbenv._project.drive import watchdog
from nbenv._project.drive.google_drive import Drive, why_not_shown
from nbenv._project.exports import Exports
from nbenv._project.folders import Blocked, temporary_folder
from nbenv._project.request import absolute_path
from nbenv._project.saving import refusals, swap
from nbenv._project.saving.refusals import Refused, why_not_replaceable
from nbenv._project.store import Store

_KEPT = ".nbenv-kept-"
_DRIVE_SECONDS = 2.0


@contextmanager
def safe_save(
    path: str | os.PathLike[str],
    store: Store,
    *,
    finish: Callable[[Path], list[Path]] | None = None,
    make_way: Callable[[Path], None] | None = None,
    series: Path | None = None,
) -> Iterator[Path]:
    """Yields a temporary path, and then has what the block wrote there replace `path`.

    A checkpoint adds two steps. `finish` is given what the block wrote, and returns the files that it has added.
    `make_way` is given the target, just before the swap. A save makes up for a failed one of its `series`.
    """
    given = absolute_path(path, "path")
    series = series or given
    store.last_saves[series] = False
    store.drive.refuse_if_stranded(path)
    mount_point, target = store.drive.resolve(given) or (None, Path(os.path.realpath(given)))
    if reason := _why_not_replaceable_soon(target, mount_point, store.drive, store.exports):
        raise ValueError(reason)
    if mount_point is None and refusals.is_special(target):
        raise ValueError(f"{target} is neither a file nor a folder, so it cannot be replaced.")
    work = _prepare(target, mount_point)
    new, threads, is_in_use = work / "new" / target.name, threading.enumerate(), False

    def swap_in(work: Path, target: Path) -> None:
        """Swaps in the content of a work folder that lies beside the target. On Drive, that is a copy of `new`."""
        content = work / "new" / target.name
        swap.make_durable(content)
        refusals.require_unchanged(new, listing)
        stop_if_abandoned()  # a save that was given up on must not land on top of a later one
        if make_way:
            make_way(target)
        refusals.require_like_for_like(content, target)
        swap.put_in_place(work, target, store.exports.model_folders())

    try:
        try:
            yield new
        except Exception as error:
            if not new.exists() and work.name in str(error) and hasattr(error, "add_note"):
                error.add_note("nbenv: the path from saving() does not exist yet. For a folder, call its mkdir().")
            raise
        try:
            listing = refusals.require_finished(new, threads, is_final=bool(mount_point or finish))
            refusals.require_content(new)
            if finish:
                listing.update(refusals.list_files(finish(new)))
            if mount_point:
                with store.drive.in_use(mount_point):
                    watchdog.run(partial(_copy_to_drive, new, target, mount_point, store, swap_in), mount_point)
            else:
                swap_in(work, target)
        except (OSError, Refused) as error:
            is_in_use = isinstance(error, Refused) and error.content == "leave alone"
            raise _failure(error, work, target, on_drive=mount_point is not None) from error
    finally:
        if not is_in_use:  # or the writer would fail too. It is removed once this process has ended
            swap.discard(work)
    store.last_saves[series] = True
    if mount_point:
        store.copy_logs_after_a_save(mount_point)


def _copy_to_drive(
    written: Path,
    target: Path,
    mount_point: Path,
    store: Store,
    swap_in: Callable[[Path, Path], None],
) -> None:
    """Copies what was written on local disk into a work folder on Drive, and swaps it in there."""
    content = [path for path, _ in refusals.plain_content(written)]
    reason = why_not_replaceable(target, mount_point, store.drive, store.exports, touch_drive=True)
    if reason := reason or why_not_shown(mount_point, target):
        raise Refused(reason)
    watchdog.make_below(mount_point, target.parent)
    if target.is_symlink():
        target = Path(os.path.realpath(target))
    swap.recover_and_clean(target.parent)
    work = swap.make_work_folder(target.parent)
    try:
        for path in content:  # not copytree, which fails where Drive refuses to set permissions
            stop_if_abandoned()
            twin = work / "new" / target.name / path.relative_to(written)
            if path.is_dir():
                twin.mkdir()
            else:
                shutil.copyfile(path, twin)
        swap_in(work, target)
    finally:
        swap.discard(work)


def _prepare(target: Path, mount_point: Path | None) -> Path:
    """Makes the work folder that the block writes in.

    For Drive, the block writes to local disk: it then cannot hang, and its work survives Drive's failing.
    """
    try:
        parent = temporary_folder("saving", target.parent, System()) if mount_point else target.parent
        parent.mkdir(parents=True, exist_ok=True)
        swap.recover_and_clean(parent)
        return swap.make_work_folder(parent)
    except (OSError, Blocked) as error:
        cause = explain(error) if isinstance(error, OSError) else str(error).rstrip(".")
        raise NbenvError(f"Cannot save {target}: {cause}. Nothing was changed.") from error


def _failure(error: OSError | Refused, work: Path, target: Path, *, on_drive: bool) -> NbenvError:
    if isinstance(error, Refused):
        cause, keep = str(error), error.content == "keep"
    else:
        cause = watchdog.failure_of(error) if on_drive else f"{explain(error)}."
        # A file that the disk failed to write is not worth keeping. One that only failed to move is.
        keep = on_drive or error.filename2 is not None
    kept = _keep(work) if keep else None
    where = f" The new content is in {kept}." if kept else ""
    if on_drive and isinstance(error, OSError):  # the step that Drive was in may yet have gone through
        failure = NbenvError(f"Could not save {target}. {cause} It will then hold the old content or the new.{where}")
    else:
        failure = NbenvError(f"Could not save {target}, so nbenv replaced nothing. {cause}{where}")
    vars(failure)["kept"] = kept  # a loop that tries again removes it
    return failure


def _keep(work: Path) -> Path | None:
    """Moves the new content to where no later save will clear it away."""
    kept = work.with_name(_KEPT + work.name.rpartition("-")[2])
    try:
        swap.recover_one(work)
        os.rename(work / "new", kept)
        contents = list(kept.iterdir())
    except OSError:
        return None
    return contents[0] if len(contents) == 1 else kept


def _why_not_replaceable_soon(target: Path, mount_point: Path | None, drive: Drive, exports: Exports) -> str | None:
    """Finds out why the target may not be replaced, giving Drive only a moment to answer.

    A Drive that hangs must not keep the block from writing. It is asked again before anything is replaced.
    """
    with suppress(TimeoutError):
        return within(
            _DRIVE_SECONDS,
            lambda: why_not_replaceable(target, mount_point, drive, exports, touch_drive=mount_point is not None),
        )
    return why_not_replaceable(target, mount_point, drive, exports, touch_drive=False)


class NeedsWith(AbstractContextManager[Path]):
    """Tells someone who has forgotten the `with` that nothing is being saved."""

    def __init__(self, steps: AbstractContextManager[Path], name: str, usage: str) -> None:
        self._steps, self._name, self._usage = steps, name, f"Use it as {usage}."

    def __enter__(self) -> Path:
        return self._steps.__enter__()

    def __exit__(self, *outcome: Any) -> bool | None:
        return self._steps.__exit__(*outcome)

    def __fspath__(self) -> NoReturn:
        raise TypeError(f"{self._name} is not a path. {self._usage}")

    def __repr__(self) -> str:
        return f"<{self._name} saves nothing by itself. {self._usage}>"
