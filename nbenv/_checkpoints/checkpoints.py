"""What `env.checkpoints()` returns."""

import operator
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar

from nbenv._base.errors import NbenvError, explain
from nbenv._base.threads import within
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.folder.config import Config, read_config
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.loop.edits import recognise
from nbenv._checkpoints.loop.loop import Loop
from nbenv._checkpoints.loop.outermost import Loops
from nbenv._checkpoints.registry import CurrentRegistry
from nbenv._checkpoints.resumer import Resumer
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.trainers.trainer_callback import make_callback
from nbenv._machine.facts import ProjectStorage
from nbenv._project.request import absolute_path
from nbenv._project.saving.safe_save import NeedsWith

T = TypeVar("T")

_LISTING_SECONDS = 30.0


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
        current_registry: CurrentRegistry,
    ) -> None:
        if best not in ("min", "max", None):
            raise (ValueError if isinstance(best, str) else TypeError)(
                f"best must be 'min', 'max' or None, not {best!r}."
            )
        keep = None if keep is None else _complete_number(keep, "keep", at_least=1)
        settings = None if config is None else read_config(config, storage.paths.project)
        path = storage.paths.model if folder is None else _folder_under(storage.paths.model, folder)
        path = _folder_of(settings, path) if settings else path
        objects = State(state, trainable_only=trainable_only)
        registry = current_registry()
        known = {
            name: recognise(name, value, registry.known_objects, registry.container_ids)
            for name, value in objects.objects.items()
        }
        self._folder = CheckpointFolder(path, set(known.values()), keep, best, settings, current_registry)
        lacks_drive = bool(storage.drive_fault and not storage.drive) and path.is_relative_to(storage.paths.project)
        self._resumer = Resumer(objects, known, self._folder, is_quiet=is_quiet, lacks_drive=lacks_drive)
        self._loops = Loops(self._resumer)

    def restore(self, step: SupportsIndex | Literal["best"] | None = None) -> int:
        """Loads a checkpoint into the state's objects, and returns its step. It returns 0 if there is none.

        `step` is None for the newest that is complete, a number, or "best". Looking at an older one changes nothing on
        disk. If you then save, the checkpoints after it move to a backup folder.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.restore()
        0
        """
        if isinstance(step, str) and step != "best":
            raise ValueError(f"step must be a whole number, 'best' or None, not {step!r}.")
        which = step if step is None or isinstance(step, str) else _complete_number(step, "step", at_least=0)
        return self._loops.restore(which)

    def start_over(self) -> None:
        """Moves the checkpoints to a backup folder, so that the run starts afresh. It deletes nothing.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.start_over()
        """
        self._loops.start_over()

    def loop(
        self, iterable: Iterable[T], *, every: float | str | None = None, name: str | None = None, progress: bool = True
    ) -> Loop[T]:
        """Wraps a loop, as tqdm does. It saves between iterations and at its end, and a rerun goes on where it was.

        `every` is the time between saves: seconds, or "90s", "10min" or "1h". 0 saves after each iteration, and None
        about every five minutes. Loops may be nested. Those that follow one another each need a `name`.

        >>> squares = []
        >>> for number in env.checkpoints({"squares": squares}).loop(range(4), progress=False):
        ...     squares.append(number**2)
        """
        if not self._resumer.state.objects:
            raise ValueError(
                "A loop needs a state to save. Give what its iterations change, as in "
                '`env.checkpoints({"results": results})`. If they only write files, give `{"done": []}`.'
            )
        return Loop(self._loops, iterable, every, name, progress)

    def score(self, metric: SupportsFloat | str) -> None:
        """Inside a loop, has the run saved as this iteration ends, with a metric for `best=`.

        >>> checkpoints = env.checkpoints({"losses": []}, best="min")
        >>> for loss in checkpoints.loop([0.5, 0.25, 0.75], progress=False):
        ...     checkpoints.score(loss)
        >>> checkpoints.best().step
        2
        """
        number = _checked_metric(metric)
        if number is None:
            raise TypeError("metric must be one number, not None.")
        self._loops.score(number)

    def callback(self, every: float | str | None = None) -> Any:
        """For `Trainer(callbacks=[...])`: has it save as `loop()` does, by time and on a signal, and copies the logs.

        >>> callbacks = [env.checkpoints().callback(every="10min")]
        """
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
        self._resumer.save(checkpoint, self._loops.before_own_save(checkpoint.step))
        return checkpoint

    def saving(self, step: SupportsIndex, *, metric: SupportsFloat | str | None = None) -> AbstractContextManager[Path]:
        """Yields an empty folder. What the block writes there becomes a checkpoint, with the state if there is one.

        >>> with env.checkpoints().saving(1) as folder:
        ...     torch.save(torch.zeros(4), folder / "weights.pt")
        """
        checkpoint = self._checkpoint(step, metric)
        steps = self._resumer.saving(checkpoint, self._loops.before_own_save(checkpoint.step))
        return NeedsWith(
            steps, "checkpoints.saving()", "`with checkpoints.saving(step) as folder:`, and write into `folder`"
        )

    def latest(self) -> Checkpoint | None:
        """The newest complete checkpoint, be it ours, Trainer's, Lightning's or Keras's. None if there is none.

        >>> if latest := env.checkpoints().latest():
        ...     weights = torch.load(latest.path / "weights.pt")
        """
        return self._resumer.latest()

    def best(self) -> Checkpoint | None:
        """The complete checkpoint with the best metric. Without `best=`, it goes by what the run that saved was given.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)}, best="min")
        >>> first, second = checkpoints.save(1, metric=0.2), checkpoints.save(2, metric=0.3)
        >>> checkpoints.best().step
        1
        """
        return self._resumer.best()

    def all(self) -> list[Checkpoint]:
        """The complete checkpoints, the oldest first.

        >>> steps = [checkpoint.step for checkpoint in env.checkpoints().all()]
        """
        return self._resumer.all()

    def __repr__(self) -> str:
        folder = self._folder
        return f"<nbenv checkpoints in {str(folder.path)!r}, keep={folder.keep}, best={folder.best!r}>"

    def _checkpoint(self, step: SupportsIndex, metric: Any) -> Checkpoint:
        number = _complete_number(step, "step", at_least=0)
        return Checkpoint(path=self._folder.path / stored.name_of(number), step=number, metric=_checked_metric(metric))


def _checked_metric(metric: Any) -> float | None:
    try:
        # torch warns of a loss that still has its graph.
        return None if metric is None else float(metric.detach() if hasattr(metric, "detach") else metric)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"metric must be one number ({explain(error)}).") from None


def _complete_number(value: Any, argument: str, *, at_least: int) -> int:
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


def _folder_of(config: Config, parent: Path) -> Path:
    try:
        names = within(_LISTING_SECONDS, lambda: os.listdir(parent))
    except (FileNotFoundError, NotADirectoryError):
        names = []
    except OSError as error:
        raise NbenvError(f"Cannot look for this config's folder in {parent}: {explain(error)}.") from error
    return parent / config.folder_among(names)
