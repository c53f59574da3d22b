"""What `env.checkpoints()` returns."""

from __future__ import annotations

import operator
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

from nbenv._app.saving import Save
from nbenv._app.session import current_session
from nbenv._core.facts import ProjectStorage, Saved
from nbenv._core.records import NbenvError
from nbenv._core.system import explain
from nbenv._core.words import listing, size
from nbenv._frameworks import generators
from nbenv._frameworks import state as objects
from nbenv._storage.drive import watch, why_not_shown
from nbenv._storage.earlier import set_aside
from nbenv._storage.names import absolute_path
from nbenv._storage.saving import CheckpointSteps, swap
from nbenv._storage.saving import checkpoints as stored
from nbenv._storage.saving.checkpoints import Checkpoint
from nbenv._storage.saving.refusals import Refused
from nbenv._storage.saving.rotation import best_of, rotate
from nbenv._views import text

T = TypeVar("T")


class Checkpoints:
    """A run's checkpoints, each a folder `checkpoint-<step>`. Get one from `env.checkpoints()`.

    >>> model = torch.nn.Linear(4, 1)
    >>> checkpoints = env.checkpoints({"model": model}, best="min")
    """

    def __init__(
        self,
        storage: ProjectStorage,
        state: Mapping[str, Any] | None,
        folder: str | os.PathLike[str] | None,
        keep: int | None,
        best: str | None,
        *,
        config: object,
        trainable_only: bool,
        is_quiet: bool,
        on_saved: Callable[[Checkpoint], None],
    ) -> None:
        if best not in ("min", "max", None):
            raise (ValueError if isinstance(best, str) else TypeError)(
                f"best must be 'min', 'max' or None, not {best!r}."
            )
        self._state = objects.State(state, trainable_only=trainable_only)
        self._folder = storage.paths.model if folder is None else _folder_under(storage.paths.model, folder)
        self._keep = None if keep is None else _whole_number(keep, "keep", at_least=1)
        self._best, self._on_saved = best, on_saved
        self._lacks_drive = bool(storage.drive_fault and not storage.drive) and folder is None
        self._exchange = generators.Exchange(self._folder)
        self._own: set[Path] = set()  # those that this run has saved or gone on from, and so may replace
        self._unreadable: dict[Path, str] = {}  # those whose damage only showed as they were loaded

    def restore(self) -> int:
        """Loads the newest whole checkpoint into the state's objects. Returns its step, or 0 if there is none.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.restore()
        0
        """
        saved, content = self._newest(self._load)
        if saved is None or content is None:
            return 0
        state, random = content
        try:
            if self._state.objects and state is None:
                raise objects.Misfit("it was not saved with a state, so load its files yourself, from latest()")
            self._state.put_back(state or {})
        except objects.Misfit as misfit:
            raise self._does_not_fit(saved, misfit) from misfit.__cause__
        if unused := [repr(name) for name in state or () if name not in self._state.objects]:
            _warn(f"{saved.path} also holds {listing(unused)}, which the state has no place for.")
        generators.put_back(random)
        return saved.step or 0

    def save(self, step: SupportsIndex, *, metric: SupportsFloat | str | None = None) -> Checkpoint:
        """Saves the state and the random generators, and then deletes the checkpoints that are no longer kept.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.save(1, metric=0.25).path.name
        'checkpoint-1'
        """
        if not self._state.objects:
            raise ValueError(
                'There is no state to save. Give one, as in `env.checkpoints({"model": model})`, or write your own '
                "files inside `with checkpoints.saving(step) as folder:`."
            )
        checkpoint = self._checkpoint(step, metric)
        with self._saving(checkpoint, by_hand=False):
            pass
        return checkpoint

    def saving(self, step: SupportsIndex, *, metric: SupportsFloat | str | None = None) -> AbstractContextManager[Path]:
        """Yields an empty folder. What the block writes there becomes a checkpoint, with the state if there is one.

        >>> with env.checkpoints().saving(1) as folder:
        ...     torch.save(torch.zeros(4), folder / "weights.pt")
        """
        steps = self._saving(self._checkpoint(step, metric), by_hand=True)
        return Save(
            steps, "checkpoints.saving()", "`with checkpoints.saving(step) as folder:`, and write into `folder`"
        )

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, of ours or of Hugging Face's Trainer. None only if there is none at all.

        >>> if latest := env.checkpoints().latest():
        ...     weights = torch.load(latest.path / "weights.pt")
        """
        saved, _ = self._newest(lambda saved: None)
        return _public(saved) if saved else None

    def best(self) -> Checkpoint | None:
        """The whole checkpoint with the best metric. Without `best=`, it goes by what the run that saved was given.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)}, best="min")
        >>> first, second = checkpoints.save(1, metric=0.2), checkpoints.save(2, metric=0.3)
        >>> checkpoints.best().step
        1
        """
        whole = self._whole()
        manifest = self._in_folder(lambda: stored.read_manifest(whole[0].path)) if whole else None
        direction = self._best or (manifest.best if manifest else None)
        if whole and direction is None:
            _warn("No checkpoint is the best until env.checkpoints() is given best='min' or best='max'.")
        found = best_of(whole, direction)
        return _public(found) if found else None

    def all(self) -> list[Checkpoint]:
        """The whole checkpoints, the oldest first.

        >>> steps = [checkpoint.step for checkpoint in env.checkpoints().all()]
        """
        return [_public(saved) for saved in reversed(self._whole())]

    def __repr__(self) -> str:
        return f"<nbenv checkpoints in {str(self._folder)!r}, keep={self._keep}, best={self._best!r}>"

    # Reading

    def _newest(self, load: Callable[[Saved], T]) -> tuple[Saved | None, T | None]:
        passed_over: list[Saved] = []

        def find() -> tuple[Saved | None, T | None]:
            for saved in self._examine():
                try:
                    if not saved.flaw:
                        return saved, load(saved)
                except objects.Damaged as damage:
                    self._unreadable[saved.path] = str(damage)
                passed_over.append(saved._replace(flaw=saved.flaw or self._unreadable[saved.path]))
            return None, None

        saved, content = self._in_folder(find)
        flaws = "; ".join(f"{each.path.name}: {each.flaw}" for each in passed_over[:3])
        flaws += f"; and {len(passed_over) - 3} more" if len(passed_over) > 3 else ""
        if saved:
            self._own.add(saved.path)
            if passed_over:
                _warn(f"Going back to {saved.path}, since what is newer is not whole ({flaws}).")
        elif passed_over:
            raise NbenvError(
                f"No checkpoint in {self._folder} is whole ({flaws}). If another runtime is still uploading them, "
                "wait. To start afresh, delete them, or give another `folder=`."
            )
        elif self._lacks_drive:
            _warn(f"There is no checkpoint in {self._folder}. Any on Google Drive are out of reach: it is not mounted.")
        return saved, content

    def _load(self, saved: Saved) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        try:
            return self._state.read(saved.path), generators.read(saved.path)
        except objects.Misfit as misfit:
            raise self._does_not_fit(saved, misfit) from misfit.__cause__
        except ValueError as error:
            raise objects.Damaged("the state of its random generators is damaged") from error

    def _does_not_fit(self, saved: Saved, misfit: objects.Misfit) -> NbenvError:
        return NbenvError(
            f"{saved.path} does not fit the state: {misfit}. Build the objects as they were then, or give this run "
            "another `folder=`."
        )

    def _whole(self) -> list[Saved]:
        return self._in_folder(lambda: [saved for saved in self._examine() if not saved.flaw])

    def _examine(self, since: int = 0) -> Iterator[Saved]:
        """The newest first."""
        swap.recover(self._folder)
        for step, path in stored.newest_first(self._folder):
            if step >= since:
                saved = stored.examine(step, path)
                yield saved._replace(flaw=saved.flaw or self._unreadable.get(path))

    def _in_folder(self, work: Callable[[], T]) -> T:
        """On Drive, which may hang, the work is watched."""
        drive = current_session().store.drive
        mount_point, folder = drive.resolve(self._folder) or (None, self._folder)

        def on_drive(job: watch.Job) -> T:
            assert mount_point
            if reason := why_not_shown(mount_point, folder):
                raise NbenvError(f"Cannot use {folder}. {reason}")
            return work()

        try:
            if mount_point is None:
                return work()
            with drive.in_use(mount_point):
                return watch.run(on_drive, mount_point)
        except OSError as error:
            cause = watch.failure_of(error) if mount_point else f"{explain(error)}."
            raise NbenvError(f"Cannot use the checkpoints in {self._folder}. {cause}") from error

    # Writing

    def _checkpoint(self, step: SupportsIndex, metric: Any) -> Checkpoint:
        number = _whole_number(step, "step", at_least=0)
        return Checkpoint(path=self._folder / stored.name_of(number), step=number, metric=_checked_metric(metric))

    @contextmanager
    def _saving(self, checkpoint: Checkpoint, *, by_hand: bool) -> Iterator[Path]:
        if generators.rank():
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as unused:
                yield Path(unused)
            if self._state.objects:  # every rank is asked for its state, since a sharded model gathers it from them all
                snapshot = self._state.snapshot()
                self._exchange.offer(checkpoint.step, snapshot.device_types)
                snapshot.write_own_part()
            return
        kept: list[Path] = []

        def finish(folder: Path) -> list[Path]:
            files = self._write_state(folder, checkpoint.step) if by_hand and self._state.objects else []
            return [*files, stored.write_manifest(folder, checkpoint.step, checkpoint.metric, self._best)]

        def make_way(target: Path) -> None:
            self._refuse_to_go_back(checkpoint.step)
            if not self._may_replace(checkpoint) and (earlier := set_aside(target)):
                kept.append(earlier)

        with current_session().store.saving(checkpoint.path, CheckpointSteps(finish, make_way)) as folder:
            folder.mkdir()
            if not by_hand:
                self._write_state(folder, checkpoint.step)
            yield folder
        self._own.add(checkpoint.path)
        self._unreadable.pop(checkpoint.path, None)
        if kept:
            _warn(f"{checkpoint.path} was there already, and not from this run. That one is now {kept[0].name}.")
        self._tell_of_drive(deleted=self._rotate())
        self._on_saved(checkpoint)

    def _write_state(self, folder: Path, step: int) -> list[Path]:
        snapshot = self._state.snapshot()
        try:
            return [
                *snapshot.write(folder),
                generators.write(folder, self._exchange.collect(step, snapshot.device_types)),
            ]
        except OSError as error:
            raise NbenvError(
                f"Could not save step {step} in {self._folder}: {explain(error)}. Earlier checkpoints are unchanged."
            ) from error

    def _refuse_to_go_back(self, step: int) -> None:
        """Rotation would delete the new run's checkpoints, and restore() would return the old run's."""
        if later := next((saved for saved in self._examine(since=step + 1) if not saved.flaw), None):
            raise Refused(
                f"{later.path.name} is later than step {step}. To go on from it, start at the step that restore() "
                "returns. For a new run, give env.checkpoints() another `folder=`, or delete the old checkpoints."
            )

    def _may_replace(self, checkpoint: Checkpoint) -> bool:
        """One of ours that is this run's, or of no use to any."""
        if stored.read_manifest(checkpoint.path) is None:
            return False
        is_whole = checkpoint.path not in self._unreadable and not stored.examine(checkpoint.step, checkpoint.path).flaw
        return checkpoint.path in self._own or not is_whole

    def _rotate(self) -> int:
        keep = self._keep
        try:
            return self._in_folder(lambda: rotate(self._folder, keep, self._best, self._unreadable)) if keep else 0
        except NbenvError as error:
            _warn(f"The checkpoint is saved, but older ones were not deleted. {error}")
            return 0

    def _tell_of_drive(self, deleted: int) -> None:
        store = current_session().store
        if not store.drive.was_used() or not store.drive.locate(self._folder):
            return
        notes = {"flush": "Google Drive uploads in its own time. A checkpoint is safe once `env.flush()` has returned."}
        if deleted:
            notes["trash"] = (
                f"Rotation has put {size(deleted)} in Google Drive's Trash, and adds to that with each save. "
                "It counts against your quota until you empty it."
            )
        for topic, note in notes.items():
            if topic not in store.said:
                store.said.add(topic)
                text.write(f"nbenv: {note}", sys.stdout)


def _public(saved: Saved) -> Checkpoint:
    return Checkpoint(path=saved.path, step=saved.step or 0, metric=saved.metric)


def _warn(message: str) -> None:
    """It points at the user's line, however deep the call was."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("nbenv.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"nbenv: {message}", stacklevel=level)


def _checked_metric(metric: Any) -> float | None:
    try:
        # torch warns of a loss that still has its graph.
        return None if metric is None else float(metric.detach() if hasattr(metric, "detach") else metric)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"metric must be one number ({explain(error)}).") from None


def _whole_number(value: Any, argument: str, *, at_least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be a whole number, not {value!r}.")
    if (number := operator.index(value)) < at_least:
        raise ValueError(f"{argument} must be at least {at_least}, not {number}.")
    return number


def _folder_under(model: Path, folder: str | os.PathLike[str]) -> Path:
    """A relative name is under the model folder, which is kept. Trainer would read it from the working directory."""
    path = absolute_path(folder, "folder", model)
    if not os.path.isabs(os.path.expanduser(folder)):
        with suppress(OSError):
            other = Path(folder).absolute()
            if stored.newest_first(other) and os.path.realpath(other) != os.path.realpath(path):
                raise ValueError(
                    f"folder={os.fspath(folder)!r} means {path}, but {other} has checkpoints. Give a full path."
                )
    return path
