"""Finds the newest checkpoint in a project's model folder, and the damaged ones, for the panel."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from nbenv._base.threads import Deadline, within
from nbenv._checkpoints.folder import experiments, manifest
from nbenv._checkpoints.folder.cut_files import is_cut_short
from nbenv._checkpoints.folder.manifest import (
    OWN,
)
from nbenv._checkpoints.trainers import trainer_files
from nbenv._machine.facts import (
    WEIGHTS_SUFFIXES,
    ProjectStorage,
    Saved,
)
from nbenv._project.earlier_copies import is_set_aside

# For the first cell to look at checkpoints. What it has found by then, the newest first, is reported.
_CHECKPOINT_SECONDS = 1.5
# Only a checkpoint of ours or of Trainer's has one of these.
_TRACES = (OWN, *trainer_files.TRAINER_TRACES)


def with_checkpoints(storage: ProjectStorage) -> ProjectStorage:
    """Adds the newest checkpoint of the folder that was last saved in, and what is torn."""
    model, deadline = storage.paths.model, Deadline(_CHECKPOINT_SECONDS)
    checkpoints: list[Saved] = []
    files: list[Saved] = []
    examined: list[Path] = []

    def collect(looks: Iterable[Saved | None], found: list[Saved]) -> None:
        for saved in looks:
            found += [saved] if saved else []
            if not deadline.remaining:
                raise TimeoutError

    def examine() -> None:
        names = [name for name in os.listdir(model) if not name.startswith(".")]
        if not names:
            examined.append(model)
            return
        collect(worth_reporting(model, names), checkpoints)
        collect(files_cut_short(model, names), files)
        examined.append(model)
        latest = 0.0
        for each in experiments.checkpoint_folders(model):
            if not deadline.remaining:
                return
            if each and not is_set_aside(each[0]) and (moment := experiments.last_saved(*each)) > latest:
                found: list[Saved] = []
                collect(worth_reporting(*each) if each[0] != model else checkpoints, found)
                if found:
                    latest, checkpoints[:] = moment, found

    with suppress(OSError):  # which a folder that is gone or hung has its own problem for
        within(_CHECKPOINT_SECONDS, examine)
    return storage._replace(
        checkpoint=next((saved for saved in checkpoints if not saved.flaw), None),
        torn=tuple(saved for saved in (*checkpoints, *files) if saved.flaw),
        examined_checkpoints=bool(examined),
    )


def worth_reporting(folder: Path, names: list[str]) -> Iterator[Saved | None]:
    """Yields the newest whole checkpoint, and torn ones that are newer.

    It yields None for whatever else it has looked at, so that the caller can stop at any time.
    """
    strangers = []  # which may be whole checkpoints of some other program, unless they lie among known ones
    for step, path in manifest.newest_first(folder, names):
        saved = manifest.examine(step, path)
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
