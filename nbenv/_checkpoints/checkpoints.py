"""What `env.checkpoints()` returns."""

import operator
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeVar

from nbenv._base.errors import NbenvError, explain
from nbenv._base.threads import within
from nbenv._checkpoints import edited_settings
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.folder.config import Config, read_config
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.loop.by_hand import noting_the_changes, variables_restorer
from nbenv._checkpoints.loop.edits import recognise
from nbenv._checkpoints.loop.level import Options
from nbenv._checkpoints.loop.loop import Loop, read_if_edited, read_ignore, read_options
from nbenv._checkpoints.loop.starter import Starter
from nbenv._checkpoints.registry import CurrentRegistry, TrainersView
from nbenv._checkpoints.resumer import Resumer
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.trainers.any_callback import make_callback
from nbenv._checkpoints.variables.frames import users_frame, visible_variables
from nbenv._machine.facts import Platform, ProjectStorage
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
        ignore: Iterable[str] | str,
        if_edited: str | None,
        is_quiet: bool,
        platform: Platform,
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
        variables = _variables_holding(objects.objects)
        self._resumer = Resumer(objects, known, variables, self._folder, is_quiet=is_quiet, lacks_drive=lacks_drive)
        is_one_run = isinstance(folder, run_folders.RunFolder) and not settings
        self._starter = Starter(self._resumer, storage.paths, platform, is_one_run=is_one_run)
        self._ignore, self._if_edited = read_ignore(ignore), read_if_edited(if_edited)

    def restore(self, step: SupportsIndex | Literal["best"] | None = None) -> int:
        """Loads a checkpoint into the state's objects, and returns its step. It returns 0 if there is none.

        `step` is None for the newest that is complete, a number, or "best". Looking at an older one changes nothing on
        disk. If you then save, the checkpoints after it move to a backup folder. It raises if the checkpoint would
        override an edit to an optimizer or a scheduler, unless `if_edited=` has been given.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.restore()
        0
        """
        if isinstance(step, str) and step != "best":
            raise ValueError(f"step must be a whole number, 'best' or None, not {step!r}.")
        which = step if step is None or isinstance(step, str) else _complete_number(step, "step", at_least=0)
        edits_since, news = partial(self._resumer.edits_since, with_rates=which is None), ""
        if which is None and self._resumer.state.objects:
            news = edited_settings.choose_a_run(self._starter, edits_since, self._if_edited, self._resumer.used_models)
        resumer = self._with_a_best() if which == "best" else self._starter.used_last()
        found, went_back_to = resumer.find(which), resumer.folder.went_back_to
        if found is None:
            self._starter.go_on_from(resumer.folder.path, None)
            resumer.start_afresh(reason=news)
            return 0
        saved, loaded = found
        newest = None if which is None else resumer.folder.watched(lambda: run_folders.read_run(resumer.folder.path))
        overridden = [edit for edit in edits_since(newest.record if newest else loaded.run) if not edit.is_used]
        if refusal := edited_settings.refusal(overridden, saved.path, self._if_edited):
            raise NbenvError(refusal)
        restorer = variables_restorer(resumer, saved, loaded, only_models=which == "best")
        with noting_the_changes(resumer, loaded, users_frame()):
            resumer.resume(saved, loaded, restorer, overridden)
        if self._starter.open_run():  # a loop keeps its own count of steps
            resumer.folder.went_back_to = went_back_to
        self._starter.go_on_from(resumer.folder.path, None if which is None else saved.step)
        return saved.step or 0

    def start_over(self) -> None:
        """Moves the checkpoints to a backup folder, so that the run starts afresh. It deletes nothing.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)})
        >>> checkpoints.start_over()
        """
        self._refuse_inside_a_loop("start_over()")
        self._starter.start_over()

    def loop(
        self,
        iterable: Iterable[T],
        *,
        desc: str | None = None,
        every: float | str | None = None,
        name: str | None = None,
        progress: bool = True,
        ignore: Iterable[str] | str = (),
        if_edited: str | None = None,
    ) -> Loop[T]:
        """Is `env.loop()` with these checkpoints' folder and rules. It also saves the state, changed or not.

        `name` goes into the name of its folder, if it is not the first to save.

        >>> squares = []
        >>> for number in env.checkpoints(folder="squares").loop(range(4), progress=False):
        ...     squares.append(number**2)
        """
        options = read_options(
            every,
            name,
            desc,
            progress,
            (*self._ignore, *read_ignore(ignore)),
            self._if_edited if if_edited is None else if_edited,
        )
        return Loop(iterable, options, self._starter.open_run, self._starter.start)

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
        run = self._starter.open_run() or self._starter.open_run(of_any_folder=True)
        if run is None:
            raise NbenvError("score() works only inside a loop(). Elsewhere, call `save(step, metric=...)`.")
        if run.base == self._starter.base and self._folder.best:  # `env.loop()` has not been told what is better
            run.resumer.folder.best = self._folder.best
        run.score(number)

    def callback(self, every: float | str | None = None) -> Any:
        """For the `callbacks=[...]` of Hugging Face's Trainer, Keras or Lightning, which then save as `loop()` does.

        Keras's and Lightning's `fit()` also resume by themselves, at the end of an epoch.

        >>> callbacks = [env.checkpoints().callback(every="10min")]
        """
        return make_callback(self._starter, read_options(every, None, None, False, self._ignore, self._if_edited))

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
        resumer, checkpoint = self._own_save(step, metric)
        resumer.save(checkpoint)
        return checkpoint

    def saving(self, step: SupportsIndex, *, metric: SupportsFloat | str | None = None) -> AbstractContextManager[Path]:
        """Yields an empty folder. What the block writes there becomes a checkpoint, with the state if there is one.

        >>> with env.checkpoints().saving(1) as folder:
        ...     torch.save(torch.zeros(4), folder / "weights.pt")
        """
        resumer, checkpoint = self._own_save(step, metric)
        steps = resumer.saving(checkpoint)
        return NeedsWith(
            steps, "checkpoints.saving()", "`with checkpoints.saving(step) as folder:`, and write into `folder`"
        )

    def latest(self) -> Checkpoint | None:
        """The newest complete checkpoint, be it ours, Trainer's, Lightning's or Keras's. None if there is none.

        >>> if latest := env.checkpoints().latest():
        ...     weights = torch.load(latest.path / "weights.pt")
        """
        trainer = self._resumer.registry.trainers.setdefault(self._starter.base, TrainersView())
        if trainer.refusal:  # before Trainer loads the checkpoint into the model
            raise NbenvError(trainer.refusal)
        trainer.latest = self._starter.used_last().latest()
        return trainer.latest

    def best(self) -> Checkpoint | None:
        """The complete checkpoint with the best metric. Without `best=`, it goes by what the run that saved was given.

        >>> checkpoints = env.checkpoints({"model": torch.nn.Linear(4, 1)}, best="min")
        >>> first, second = checkpoints.save(1, metric=0.2), checkpoints.save(2, metric=0.3)
        >>> checkpoints.best().step
        1
        """
        return self._with_a_best().best()

    def all(self) -> list[Checkpoint]:
        """The complete checkpoints, the oldest first.

        >>> steps = [checkpoint.step for checkpoint in env.checkpoints().all()]
        """
        return self._starter.used_last().all()

    def __repr__(self) -> str:
        folder = self._folder
        return f"<nbenv checkpoints in {str(folder.path)!r}, keep={folder.keep}, best={folder.best!r}>"

    def _own_save(self, step: SupportsIndex, metric: Any) -> tuple[Resumer, Checkpoint]:
        number, score = _complete_number(step, "step", at_least=0), _checked_metric(metric)
        self._refuse_inside_a_loop("A save of your own")
        resumer = self._starter.for_a_save()
        self._starter.go_on_from(resumer.folder.path, None)
        return resumer, Checkpoint(path=resumer.folder.path / stored.name_of(number), step=number, metric=score)

    def _with_a_best(self) -> Resumer:
        """Returns the last of these checkpoints' loops that was given a score, or else the run that was used last."""
        self._resumer.registry.wait_for_saves()
        rated = (each for each in reversed(self._starter.used) if each.folder.watched(each.folder.by_metric))
        return next(rated, None) or self._starter.used_last()

    def _refuse_inside_a_loop(self, call: str) -> None:
        if self._starter.open_run():
            raise NbenvError(
                f"{call} cannot be used inside a loop(), which saves by itself. `score(metric)` has it save as this "
                "iteration ends, and `every=0` after each."
            )


def joining_loop(checkpoints: Checkpoints, iterable: Iterable[T], options: Options) -> Loop[T]:
    """Returns a loop that joins any open one, and that otherwise saves with these checkpoints."""
    starter = checkpoints._starter
    return Loop(iterable, options, partial(starter.open_run, of_any_folder=True), starter.start)


def _variables_holding(objects: Mapping[str, Any]) -> dict[str, str]:
    """Finds the caller's variable for each object of a state, so that a loop notices when that is bound anew."""
    visible = visible_variables(users_frame()) if objects else {}
    return {name: name for name, value in objects.items() if visible.get(name) is value}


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
    own = config.folder_among(names)
    if own not in names and config.as_in_0_3 and (earlier := config.as_in_0_3.folder_among(names)) in names:
        run = run_folders.read_run(parent / earlier)
        # The first config of this release that saves there has it for itself.
        if run and run.manifest and run.manifest.config in (config.as_in_0_3.settings, config.settings):
            return parent / earlier
    return parent / own
