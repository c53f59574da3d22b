"""What `env.experiments()` returns."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.system import explain
from nbenv._base.threads import stop_if_abandoned, within
from nbenv._base.words import size
from nbenv._checkpoints.folder import config
from nbenv._checkpoints.folder.experiments import Experiment as Experiment
from nbenv._checkpoints.folder.experiments import checkpoint_folders, sum_up
from nbenv._checkpoints.messages import warn
from nbenv._machine.report_records import NbenvError
from nbenv._session import current_session
from nbenv._ui import tables

_SECONDS = 10.0
_MOST_SETTINGS = 6  # columns


class Experiments(tables.Table[Experiment]):
    """A list that shows as a table, with a column for each setting in which the experiments differ."""

    def _layout(self) -> tables.Layout:
        top = Path(os.path.commonpath([each.folder.parent for each in self.data])) if self.data else Path()
        configs = [config.flat(each.config) for each in self.data if each.config is not None]
        keys = dict.fromkeys(key for each in configs for key in each)
        differing = [key for key in keys if len({repr(each.get(key, ...)) for each in configs}) > 1]
        columns = (
            tables.Column("Folder", lambda each: each.folder.relative_to(top).as_posix(), is_text=True, longest=120),
            *(tables.Column(key, partial(_setting, key)) for key in (differing or [*keys])[:_MOST_SETTINGS]),
            tables.Column("Step", lambda each: each.step),
            tables.Column("Best metric", lambda each: each.metric, "{:.4g}".format),
            tables.Column("Saved", lambda each: each.saved, "{:%Y-%m-%d %H:%M}".format),
            tables.Column("Size", lambda each: each.size, size),
        )
        return tables.Layout(columns, "No checkpoint has been saved.", _note)


def list_experiments(model: Path) -> Experiments:
    """Lists the folders of checkpoints in a model folder, the most recently saved last."""
    current_session().store.wait_for_saves()
    current_session().store.drive.resolve(model)
    found: list[Experiment] = []

    def look() -> None:
        for each in checkpoint_folders(model):
            stop_if_abandoned()
            if each:
                found.append(sum_up(*each))

    try:
        within(_SECONDS, look)
    except TimeoutError:
        warn(f"{model} is slow to read, so this list has only what was found in {_SECONDS:.0f} s. Try again for more.")
    except OSError as error:
        raise NbenvError(f"Cannot read the experiments in {model}: {explain(error)}.") from error
    return Experiments(sorted(found, key=lambda each: each.saved.timestamp() if each.saved else 0))


def _setting(key: str, experiment: Experiment) -> Any:
    settings = config.flat(experiment.config or {})
    return config.spell(settings[key]) if key in settings else None


def _note(experiment: Experiment) -> tuple[str, str] | None:
    return ("warning", "None of its checkpoints is whole.") if experiment.step is None else None
