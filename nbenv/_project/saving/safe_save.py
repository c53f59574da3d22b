"""`saving()`: a checkpoint is either the old one or the new one."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nbenv._base.system import System, explain
from nbenv._base.threads import within
from nbenv._machine.report_records import NbenvError
from nbenv._project.drive import watchdog
from nbenv._project.drive.google_drive import Drive, why_not_shown
from nbenv._project.exports import Exports
from nbenv._project.folders import Blocked, temporary_folder
from nbenv._project.request import absolute_path
from nbenv._project.saving import refusals, swap
from nbenv._project.saving.refusals import Refused, why_not_replaceable

_KEPT = ".nbenv-kept-"
_DRIVE_SECONDS = 2.0


class CheckpointSteps(NamedTuple):
    """What the save of a checkpoint adds to that of any folder."""

    finish: Callable[[Path], list[Path]]  # is given what the block wrote, and returns the files that it has added
    make_way: Callable[[Path], None]  # is given the target, just before the swap


@contextmanager
def save(
    path: str | os.PathLike[str],
    drive: Drive,
    exports: Exports,
    on_drive: Callable[[Path], None],
    steps: CheckpointSteps | None = None,
) -> Iterator[Path]:
    """Yields a temporary path, and puts what the block writes there in the place of `path`.

    `on_drive` is given the mount point, once something has been saved there.
    """
    given = absolute_path(path, "path")
    drive.refuse_if_stranded(path)
    mount_point, target = drive.resolve(given) or (None, Path(os.path.realpath(given)))
    if reason := _why_not_replaceable_soon(target, mount_point, drive, exports):
        raise ValueError(reason)
    if mount_point is None and refusals.is_special(target):
        raise ValueError(f"{target} is neither a file nor a folder, so it cannot be replaced.")
    work = _prepare(target, mount_point)
    new, threads, is_in_use = work / "new" / target.name, threading.enumerate(), False
    try:
        try:
            yield new
        except Exception as error:
            if not new.exists() and work.name in str(error) and hasattr(error, "add_note"):
                error.add_note("nbenv: the path from saving() does not exist yet. For a folder, call its mkdir().")
            raise
        try:
            listing = refusals.require_finished(new, threads, is_final=bool(mount_point or steps))
            refusals.require_content(new)
            if steps:
                listing.update(refusals.list_files(steps.finish(new)))
            commit = _Commit(new, listing, exports, steps)
            if mount_point:
                with drive.in_use(mount_point):
                    watchdog.run(lambda job: commit.to_drive(target, mount_point, drive, job), mount_point)
            else:
                commit.swap_in(work, target, watchdog.Job())
        except (OSError, Refused) as error:
            is_in_use = isinstance(error, Refused) and error.content == "leave alone"
            raise _failure(error, work, target, on_drive=mount_point is not None) from error
    finally:
        if not is_in_use:  # or the writer would fail too. It is removed once this process has ended
            swap.discard(work)
    if mount_point:
        on_drive(mount_point)


class _Commit:
    """The last steps of a save, which put what was written in its place."""

    def __init__(
        self, written: Path, listing: refusals.Listing, exports: Exports, steps: CheckpointSteps | None
    ) -> None:
        self._written, self._listing, self._exports, self._steps = written, listing, exports, steps

    def swap_in(self, work: Path, target: Path, job: watchdog.Job) -> None:
        new = work / "new" / target.name
        swap.make_durable(new)
        refusals.require_unchanged(self._written, self._listing)
        job.check()  # a save that was given up on must not land on top of a later one
        if self._steps:
            self._steps.make_way(target)
        refusals.require_like_for_like(new, target)
        swap.put_in_place(work, target, self._exports.model_folders())

    def to_drive(self, target: Path, mount_point: Path, drive: Drive, job: watchdog.Job) -> None:
        content = [path for path, _ in refusals.plain_content(self._written)]
        if reason := why_not_replaceable(target, mount_point, drive, self._exports, touch_drive=True) or why_not_shown(
            mount_point, target
        ):
            raise Refused(reason)
        watchdog.make_below(mount_point, target.parent)
        if target.is_symlink():
            target = Path(os.path.realpath(target))
        swap.recover_and_clean(target.parent)
        work = swap.make_work_folder(target.parent)
        try:
            for path in content:  # not copytree, which fails where Drive refuses to set permissions
                job.check()
                twin = work / "new" / target.name / path.relative_to(self._written)
                if path.is_dir():
                    twin.mkdir()
                else:
                    shutil.copyfile(path, twin)
            self.swap_in(work, target, job)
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
        return NbenvError(f"Could not save {target}. {cause} It will then hold the old content or the new.{where}")
    return NbenvError(f"Could not save {target}, so nbenv replaced nothing. {cause}{where}")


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
