"""Finds the folders of checkpoints in a model folder, and sums each up."""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from nbenv._base.errors import NbenvError, explain
from nbenv._base.output import warn
from nbenv._base.threads import stop_if_abandoned, within
from nbenv._base.words import listing
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.folder.manifest import OWN
from nbenv._checkpoints.folder.rotation import best_of
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.trainers import trainer_files
from nbenv._checkpoints.trainers.trainer_files import is_cut_short
from nbenv._machine.facts import WEIGHTS_SUFFIXES, Saved
from nbenv._project.backups import is_backup
from nbenv._project.caches import weigh

_DEPTH = 4  # a `model=`, a `folder=`, a `config=`, and a backup from `start_over()`
_SECONDS = 10.0
# Only a checkpoint of ours or of Trainer's has one of these.
_TRACES = (OWN, *trainer_files.TRAINER_TRACES)


class Notes(NamedTuple):
    """What the table knows of a run besides its public fields."""

    best: str | None = None  # "min" or "max"
    traits: Mapping[str, Any] = MappingProxyType({})  # as a checkpoint has them
    edited_at: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One run, from `env.experiments()`.

    `step` and `saved` are those of its newest complete checkpoint, `metric` is the best, and `size` is in bytes.
    `settings` has the numbers that it really used, by names such as `optimizer.lr`.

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
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _notes: Notes = field(default=Notes(), repr=False, compare=False)


def checkpoint_folders(
    top: Path, *, depth: int = _DEPTH, with_lightnings: bool = False
) -> Iterator[tuple[Path, list[str]] | None]:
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
        has_lightnings = with_lightnings and any(name.endswith(".ckpt") for name in names)
        yield (folder, names) if checkpoints or has_lightnings else None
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
    size = _size_of(manifests)
    complete, folder = [saved for saved in found if not saved.flaw], run_folders.RunFolder(folder)
    if not complete:
        return Experiment(folder=folder, config=config, size=size)
    best = best_of(complete, newest_manifest)
    saved = datetime.fromtimestamp(stored.saved_at(complete[0].path)).astimezone()
    metric = best.metric if best else None
    settings, notes = _settings_of(folder)
    notes = notes._replace(best=newest_manifest.best if newest_manifest else notes.best)
    return Experiment(
        folder=folder,
        config=config,
        step=complete[0].step,
        metric=metric,
        saved=saved,
        size=size,
        settings=settings,
        _notes=notes,
    )


def _sum_up_lightnings(files: Sequence[Saved]) -> Experiment:
    newest = files[0]
    saved = datetime.fromtimestamp(newest.path.stat().st_mtime).astimezone()
    size = sum(each.path.stat().st_size for each in files)
    return Experiment(folder=run_folders.RunFolder(newest.path.parent), step=newest.step, saved=saved, size=size)


def _size_of(manifests: Mapping[Path, stored.Manifest | None]) -> int:
    return sum(manifest.size if manifest else weigh(path) for path, manifest in manifests.items())


def _settings_of(folder: Path) -> tuple[dict[str, Any], Notes]:
    run = run_folders.read_run(folder)
    with suppress(AttributeError, KeyError, TypeError):  # a record that is damaged
        if run and (identity := run.record.get("identity")):
            traits = identity["traits"]
            shown = {
                name.removesuffix("[]"): each["shown"]
                for name, each in traits.items()
                if "shown" in each and each["sort"] in ("setting", "seed")
            }
            base_rates = {
                name.replace("initial_lr", "lr"): shown.pop(name)
                for name in list(shown)
                if name.endswith(".initial_lr")
            }
            return shown | base_rates, Notes(None, traits, identity["edited_at"])
        parts = run.record.get("settings", {}) if run else {}
        texts = {f"{part}.{key}": text for part, values in parts.items() for key, text in values.items()}
        notes = Notes(run.record.get("best"), edited_at=run.record.get("edited_at", ())) if run else Notes()
        return {name.removesuffix(".class"): _as_a_number(text) for name, text in texts.items()}, notes
    return {}, Notes()


def _as_a_number(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def best_run(experiments: Sequence[Experiment]) -> Experiment:
    """Returns the run with the best metric. Raises NbenvError unless they agree on what is better."""
    rated = [each for each in experiments if each.metric is not None and each._notes.best]
    directions = sorted({str(each._notes.best) for each in rated})
    if len(directions) != 1:
        raise NbenvError(
            f"These runs were given best={listing(map(repr, directions))}, so their metrics cannot be compared."
            if directions
            else "No run has a best metric. Give env.checkpoints() best='min' or best='max', and call `score()`."
        )
    return (min if directions == ["min"] else max)(rated, key=lambda each: each.metric or 0.0)


def size_of_old_runs(folders: Sequence[tuple[Path, list[str]]]) -> int:
    """Adds up the runs that a later one of the same loop has replaced, and those that `start_over()` has put aside."""
    by_loop: dict[tuple[Path, str | None], list[tuple[float, int]]] = {}
    total = 0
    for folder, names in folders:
        stop_if_abandoned()
        manifests = {path: stored.read_manifest(path) for _, path in stored.newest_first(folder, names)}
        size = _size_of(manifests)
        if is_backup(folder) or is_backup(folder.parent):
            total += size
        else:
            loop = next((each.loop for each in manifests.values() if each and each.loop), None)
            base = folder.parent if run_folders.number_of(folder) else folder
            by_loop.setdefault((base, loop), []).append((run_folders.used_at(folder), size))
    return total + sum(size for runs in by_loop.values() for _, size in sorted(runs)[:-1])


def list_experiments(model: Path, registry: Registry) -> list[Experiment]:
    """Lists the folders of checkpoints in a model folder, the most recently saved last."""
    registry.wait_for_saves()
    registry.store.drive.resolve(model)
    found: list[Experiment] = []

    def find() -> None:
        for each in checkpoint_folders(model, with_lightnings=True):
            stop_if_abandoned()
            if each and stored.newest_first(*each):
                found.append(sum_up(*each))
            elif each and (files := trainer_files.lightnings_files(*each)):
                found.append(_sum_up_lightnings(files))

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
