"""Finds the folders of checkpoints in a model folder, and sums each up."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError, explain
from nbenv._base.output import warn
from nbenv._base.threads import stop_if_abandoned, within
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.manifest import OWN
from nbenv._checkpoints.folder.rotation import best_of
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.trainers import trainer_files
from nbenv._checkpoints.trainers.trainer_files import is_cut_short
from nbenv._machine.facts import WEIGHTS_SUFFIXES, Saved
from nbenv._project.caches import weigh

_DEPTH = 4  # a `model=`, a `folder=`, a `config=`, and a backup from `start_over()`
_SECONDS = 10.0
# Only a checkpoint of ours or of Trainer's has one of these.
_TRACES = (OWN, *trainer_files.TRAINER_TRACES)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One folder of checkpoints, from `env.experiments()`.

    `step` and `saved` are those of its newest complete checkpoint, `metric` is the best, and `size` is in bytes.

    >>> saved = env.checkpoints({"losses": [0.5]}, config={"lr": 0.1}).save(1)
    >>> env.experiments()[-1].config
    {'lr': 0.1}
    """

    folder: Path
    config: Mapping[str, Any] | None = None
    step: int | None = None
    metric: float | None = None
    saved: datetime | None = None
    size: int = 0


def checkpoint_folders(top: Path, *, depth: int = _DEPTH) -> Iterator[tuple[Path, list[str]] | None]:
    """Yields each folder that has checkpoints, with the names in it, the nearest first.

    It yields None for every other folder, so that the caller can stop at any time.
    """
    waiting = deque([(top, 0)])
    while waiting:
        folder, level = waiting.popleft()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        names = [entry.name for entry in entries]
        checkpoints = {path.name for _, path in stored.newest_first(folder, names)}
        yield (folder, names) if checkpoints else None
        if level < depth:
            for entry in entries:
                if entry.name not in checkpoints and not entry.name.startswith((".", "checkpoint-")) and entry.is_dir():
                    waiting.append((Path(entry.path), level + 1))


def last_saved(folder: Path, names: list[str]) -> float:
    """The time of a folder's highest checkpoint, complete or not."""
    try:
        return stored.saved_at(stored.newest_first(folder, names)[0][1])
    except FileNotFoundError:
        return 0.0


def sum_up(folder: Path, names: list[str]) -> Experiment:
    found = [stored.examine(step, path) for step, path in stored.newest_first(folder, names)]
    manifests = {saved.path: stored.read_manifest(saved.path) for saved in found}
    newest_manifest = next(filter(None, manifests.values()), None)
    config = newest_manifest.config if newest_manifest else None
    size = sum(sum(manifest.files.values()) if manifest else weigh(path) for path, manifest in manifests.items())
    complete = [saved for saved in found if not saved.flaw]
    if not complete:
        return Experiment(folder=folder, config=config, size=size)
    best = best_of(complete, newest_manifest)
    saved = datetime.fromtimestamp(stored.saved_at(complete[0].path)).astimezone()
    metric = best.metric if best else None
    return Experiment(folder=folder, config=config, step=complete[0].step, metric=metric, saved=saved, size=size)


def list_experiments(model: Path, registry: Registry) -> list[Experiment]:
    """Lists the folders of checkpoints in a model folder, the most recently saved last."""
    registry.wait_for_saves()
    registry.store.drive.resolve(model)
    found: list[Experiment] = []

    def find() -> None:
        for each in checkpoint_folders(model):
            stop_if_abandoned()
            if each:
                found.append(sum_up(*each))

    try:
        within(_SECONDS, find)
    except TimeoutError:
        warn(f"{model} is slow to read, so this list has only what was found in {_SECONDS:.0f} s. Try again for more.")
    except OSError as error:
        raise NbenvError(f"Cannot read the experiments in {model}: {explain(error)}.") from error
    return sorted(found, key=lambda each: each.saved.timestamp() if each.saved else 0)


def worth_reporting(folder: Path, names: list[str]) -> Iterator[Saved | None]:
    """Yields the newest complete checkpoint, and damaged ones that are newer.

    It yields None for whatever else it has looked at, so that the caller can stop at any time.
    """
    strangers = []  # which may be complete checkpoints of some other program, unless they lie among known ones
    for step, path in stored.newest_first(folder, names):
        saved = stored.examine(step, path)
        if saved.flaw and not _has_traces(path):
            strangers.append(saved)
            yield None
            continue
        yield from strangers
        strangers.clear()
        yield saved
        if not saved.flaw:
            break


def files_cut_short(folder: Path, names: list[str]) -> Iterator[Saved | None]:
    """Yields the files of weights that are cut short, and None for each that is not."""
    for name in sorted(names, key=lambda name: (len(name), name), reverse=True):
        if name.endswith(WEIGHTS_SUFFIXES) and not name.startswith(".") and os.path.isfile(folder / name):
            yield Saved(folder / name, flaw="it is cut short") if is_cut_short(folder / name) else None


def _has_traces(folder: Path) -> bool:
    names = os.listdir(folder) if folder.is_dir() else ["a file"]
    return not names or any(name.startswith(_TRACES) for name in names)
