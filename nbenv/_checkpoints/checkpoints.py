"""What `env.checkpoints()` returns."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar

from nbenv._base.system import explain
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.folder.config import read_config
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.loop.edits import KnownObject, KnownObjects
from nbenv._checkpoints.loop.loop import Loop
from nbenv._checkpoints.loop.outermost import Loops
from nbenv._checkpoints.messages import warn
from nbenv._checkpoints.resumer import Resumer
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.trainers import trainer_files
from nbenv._machine.facts import ProjectStorage, Saved
from nbenv._machine.report_records import NbenvError
from nbenv._project.request import absolute_path
from nbenv._saving import Save
from nbenv._session import current_session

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
        keep = None if keep is None else _whole_number(keep, "keep", at_least=1)
        settings = None if config is None else read_config(config, storage.paths.project)
        path = storage.paths.model if folder is None else _folder_under(storage.paths.model, folder)
        path = path / settings.folder_name if settings else path
        objects = State(state, trainable_only=trainable_only)
        known = _recognise(objects.objects)
        self._folder = CheckpointFolder(path, set(known.values()), keep, best, settings)
        lacks_drive = bool(storage.drive_fault and not storage.drive) and path.is_relative_to(storage.paths.project)
        self._resumer = Resumer(
            objects, known, self._folder, is_quiet=is_quiet, lacks_drive=lacks_drive, on_saved=on_saved
        )
        self._loops = Loops(self._resumer)

    def restore(self, step: SupportsIndex | Literal["best"] | None = None) -> int:
        """Loads a checkpoint into the state's objects, and returns its step. It returns 0 if there is none.

        `step` is None for the newest that is whole, a number, or "best". Looking at an older one changes nothing on
        disk. If you then save, the checkpoints after it are set aside.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.restore()
        0
        """
        if isinstance(step, str) and step != "best":
            raise ValueError(f"step must be a whole number, 'best' or None, not {step!r}.")
        which = step if step is None or isinstance(step, str) else _whole_number(step, "step", at_least=0)
        found = self._resumer.find(which)
        if found is None:
            self._folder.went_back_to = None
            self._loops.note_restore(None)
            self._resumer.start_afresh()
            return 0
        saved, loaded = found
        self._resumer.resume(saved, loaded)
        if not self._loops.nest:  # a loop keeps its own count of steps
            self._folder.went_back_to = None if which is None else saved.step
        self._loops.note_restore(self._folder.went_back_to)
        return saved.step or 0

    def start_over(self) -> None:
        """Sets the folder's checkpoints aside, in a subfolder, so that the run starts afresh. It deletes nothing.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.start_over()
        """
        self._refuse_inside_a_loop("start_over()")
        self._resumer.start_over()
        self._loops.start_over()

    def loop(
        self, iterable: Iterable[T], *, every: float | str | None = None, name: str | None = None, progress: bool = True
    ) -> Loop[T]:
        """Wraps a loop, as tqdm does. It saves between passes and at its end, and a rerun goes on where it was.

        `every` is the time between saves: seconds, or "90s", "10min" or "1h". 0 saves after each pass, and None
        about every five minutes. Loops may be nested. Those that follow one another each need a `name`.

        >>> squares = []
        >>> for number in env.checkpoints({"squares": squares}).loop(range(4), progress=False):
        ...     squares.append(number**2)
        """
        if not self._resumer.state.objects:
            raise ValueError(
                "A loop needs a state to save. Give what its passes change, as in "
                '`env.checkpoints({"results": results})`. If they only write files, give `{"done": []}`.'
            )
        return Loop(self._loops, iterable, every, name, progress)

    def score(self, metric: SupportsFloat | str) -> None:
        """Inside a loop, has the run saved as this pass ends, with a metric for `best=`.

        >>> checkpoints = env.checkpoints({"losses": []}, best="min")
        >>> for loss in checkpoints.loop([0.5, 0.25, 0.75], progress=False):
        ...     checkpoints.score(loss)
        >>> checkpoints.best().step
        2
        """
        number = _checked_metric(metric)
        if number is None:
            raise TypeError("metric must be one number, not None.")
        if self._loops.nest is None:
            raise NbenvError("score() works only inside a loop(). Elsewhere, call `save(step, metric=...)`.")
        self._loops.nest.score(number)

    def callback(self, every: float | str | None = None) -> Any:
        """For `Trainer(callbacks=[...])`: has it save as `loop()` does, by time and on a signal, and copies the logs.

        >>> callbacks = [env.checkpoints().callback(every="10min")]
        """
        from nbenv._checkpoints.trainers.trainer_callback import make_callback

        return make_callback(self._resumer, every)

    def save(self, step: SupportsIndex, *, metric: SupportsFloat | str | None = None) -> Checkpoint:
        """Saves the state and the random generators, and then deletes the checkpoints that are no longer kept.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.save(1, metric=0.25).path.name
        'checkpoint-1'
        """
        if not self._resumer.state.objects:
            raise ValueError(
                'There is no state to save. Give one, as in `env.checkpoints({"model": model})`, or write your own '
                "files inside `with checkpoints.saving(step) as folder:`."
            )
        checkpoint = self._checkpoint(step, metric)
        with self._resumer.saving(checkpoint, self._loops.places_for(checkpoint.step), by_hand=False):
            pass
        return checkpoint

    def saving(self, step: SupportsIndex, *, metric: SupportsFloat | str | None = None) -> AbstractContextManager[Path]:
        """Yields an empty folder. What the block writes there becomes a checkpoint, with the state if there is one.

        >>> with env.checkpoints().saving(1) as folder:
        ...     torch.save(torch.zeros(4), folder / "weights.pt")
        """
        checkpoint = self._checkpoint(step, metric)
        steps = self._resumer.saving(checkpoint, self._loops.places_for(checkpoint.step), by_hand=True)
        return Save(
            steps, "checkpoints.saving()", "`with checkpoints.saving(step) as folder:`, and write into `folder`"
        )

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint: ours, or one of Trainer's, Lightning's or Keras's. None if there is none at all.

        >>> if latest := env.checkpoints().latest():
        ...     weights = torch.load(latest.path / "weights.pt")
        """
        current_session().store.wait_for_saves()
        has_state = bool(self._resumer.state.objects)
        found = self._folder.first_sound(self._folder.examine)
        if found is None and not has_state:
            found = self._folder.first_sound(lambda: trainer_files.single_files(self._folder.path))
        if found is None:
            self._resumer.warn_if_out_of_reach()
            return None
        if not has_state and not self._folder.lineage.has_saved:  # this is how a run that loads its own files resumes
            self._folder.go_on_from(found[0])
        return _public(found[0])

    def best(self) -> Checkpoint | None:
        """The whole checkpoint with the best metric. Without `best=`, it goes by what the run that saved was given.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)}, best="min")
        >>> first, second = checkpoints.save(1, metric=0.2), checkpoints.save(2, metric=0.3)
        >>> checkpoints.best().step
        1
        """
        current_session().store.wait_for_saves()
        rated = self._folder.watched(self._folder.by_metric)
        if rated is None:
            warn("No checkpoint is the best until env.checkpoints() is given best='min' or best='max'.")
        found = self._folder.first_sound(lambda: rated or (), must_find=False)
        return _public(found[0]) if found else None

    def all(self) -> list[Checkpoint]:
        """The whole checkpoints, the oldest first.

        >>> steps = [checkpoint.step for checkpoint in env.checkpoints().all()]
        """
        current_session().store.wait_for_saves()
        found = self._folder.watched(lambda: list(self._folder.examine()))
        if not found and not self._resumer.state.objects:
            found = self._folder.watched(lambda: trainer_files.single_files(self._folder.path))
        return [_public(saved) for saved in reversed(found) if not saved.flaw]

    def __repr__(self) -> str:
        folder = self._folder
        return f"<nbenv checkpoints in {str(folder.path)!r}, keep={folder.keep}, best={folder.best!r}>"

    def _refuse_inside_a_loop(self, call: str) -> None:
        if self._loops.nest:
            raise NbenvError(
                f"{call} cannot be used inside a loop(), which saves by itself. `score(metric)` has it save as this "
                "pass ends, and `every=0` after each pass."
            )

    def _checkpoint(self, step: SupportsIndex, metric: Any) -> Checkpoint:
        self._refuse_inside_a_loop("A save of your own")
        self._loops.note_restore(None)
        number = _whole_number(step, "step", at_least=0)
        return Checkpoint(path=self._folder.path / stored.name_of(number), step=number, metric=_checked_metric(metric))


def _recognise(objects: Mapping[str, Any]) -> dict[str, KnownObject]:
    """Finds what this process knows of each object."""
    session = current_session()
    session.known_objects = session.known_objects or KnownObjects()
    return {name: session.known_objects.meet(name, value) for name, value in objects.items()}


def _public(saved: Saved) -> Checkpoint:
    return Checkpoint(path=saved.path, step=saved.step or 0, metric=saved.metric)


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
    """Resolves `folder=`. A relative name is under the model folder, though Trainer would read it otherwise."""
    path = absolute_path(folder, "folder", model)
    if not os.path.isabs(os.path.expanduser(folder)):
        with suppress(OSError):
            other = Path(folder).absolute()
            if stored.newest_first(other) and os.path.realpath(other) != os.path.realpath(path):
                raise ValueError(
                    f"folder={os.fspath(folder)!r} means {path}, but {other} has checkpoints. Give a full path."
                )
    return path
