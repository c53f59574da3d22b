"""Finds the newest checkpoint in a project's model folder, the damaged ones and the old runs, for the panel."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nbenv._base.threads import Deadline, within
from nbenv._machine.facts import ProjectStorage, Saved
from nbenv._project.backups import is_backup

# For the first cell to look at checkpoints. What it has found by then, the newest first, is reported.
_CHECKPOINT_SECONDS = 1.5


def with_checkpoints(storage: ProjectStorage) -> ProjectStorage:
    """Adds the newest checkpoint of the folder that was last saved in, and what is damaged."""
    model, deadline = storage.paths.model, Deadline(_CHECKPOINT_SECONDS)
    checkpoints: list[Saved] = []
    files: list[Saved] = []
    examined: list[Path] = []
    old_runs: list[int] = []

    def collect(results: Iterable[Saved | None], found: list[Saved]) -> None:
        for saved in results:
            found += [saved] if saved else []
            if not deadline.remaining:
                raise TimeoutError

    def examine() -> None:
        names = [name for name in os.listdir(model) if not name.startswith(".")]
        if not names:
            examined.append(model)
            return
        from nbenv._checkpoints.folder import experiments  # a new project's first cell needs none of it

        collect(experiments.worth_reporting(model, names), checkpoints)
        collect(experiments.files_cut_short(model, names), files)
        examined.append(model)
        latest, folders = 0.0, []
        for each in experiments.checkpoint_folders(model):
            if not deadline.remaining:
                return
            folders += [each] if each else []
            if each and not is_backup(each[0]) and (moment := experiments.last_saved(*each)) > latest:
                found: list[Saved] = []
                collect(experiments.worth_reporting(*each) if each[0] != model else checkpoints, found)
                if found:
                    latest, checkpoints[:] = moment, found
        if len(folders) > 1 or (folders and is_backup(folders[0][0])):
            old_runs.append(experiments.size_of_old_runs(folders))

    with suppress(OSError):  # which a folder that is gone or hung has its own problem for
        within(_CHECKPOINT_SECONDS, examine)
    return storage._replace(
        checkpoint=next((saved for saved in checkpoints if not saved.flaw), None),
        damaged=tuple(saved for saved in (*checkpoints, *files) if saved.flaw),
        examined_checkpoints=bool(examined),
        size_of_old_runs=sum(old_runs),
    )
