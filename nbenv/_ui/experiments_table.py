"""The table of a project's saved runs, with a column for each thing in which they differ."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from nbenv._base.words import listing, size
from nbenv._checkpoints.folder import config
from nbenv._checkpoints.folder.experiments import Experiment, best_run
from nbenv._checkpoints.identity import traits, wording
from nbenv._checkpoints.identity.traits import CODE, ITEMS, TEMPORARIES, Trait
from nbenv._checkpoints.loop.object_settings import number_in_text
from nbenv._ui.tables import Column, Layout, Table

_MOST_COLUMNS = 6
_USUAL = r".*\b(lr|learning_rate|batch_size)"
_FOLLOWS_ANOTHER = r".*\.(base_lrs|batch_sampler\..*|\w+\.in_features)"

Values = Mapping[Path, Any]  # of one column, by each run's folder


class Experiments(Table[Experiment]):
    """A list that shows as a table, with a column for each setting in which the runs differ."""

    def best(self) -> Experiment:
        """The run with the best metric."""
        return best_run(self.data)

    def _layout(self) -> Layout:
        top = Path(os.path.commonpath([each.folder.parent for each in self.data])) if self.data else Path()
        columns = (
            Column("Folder", lambda each: each.folder.relative_to(top).as_posix(), is_text=True, longest=120),
            *(_column(title, values) for title, values in list(_settings_to_show(self.data).items())[:_MOST_COLUMNS]),
            Column("Step", lambda each: each.step),
            Column("Best metric", lambda each: each.metric, "{:.4g}".format),
            Column("Saved", lambda each: each.saved, "{:%Y-%m-%d %H:%M}".format),
            Column("Size", lambda each: each.size, size),
        )
        return Layout(columns, "No checkpoint has been saved.", _note)


def _column(title: str, values: Values) -> Column:
    return Column(title, lambda each: values.get(each.folder), wording.spell)


def _settings_to_show(runs: Sequence[Experiment]) -> dict[str, Values]:
    """What a run has used comes before what its config says, and takes the place of that where both have one name."""
    given = _by_name(runs, lambda run: {key: config.spell(each) for key, each in config.flat(run.config or {}).items()})
    used = _by_name(runs, lambda run: run.settings)
    used = {name: values for name, values in used.items() if not re.fullmatch(_FOLLOWS_ANOTHER, name)}
    has_config = [run for run in runs if run.config is not None]
    differing = {key: values for key, values in given.items() if _differ(values) or len(values) < len(has_config)}
    shown = dict(differing or given)
    for key, values in given.items():
        alike = [name for name in used if _last_word(name) == _last_word(key) and values.keys() <= used[name].keys()]
        agreeing = [name for name in alike if all(_agree(values[each], used[name][each]) for each in values)]
        if alike and not agreeing:
            shown = {alike[0]: used[alike[0]], **{name: each for name, each in shown.items() if name != key}}
        elif agreeing and key in shown:
            shown[key] = {**values, **used.pop(agreeing[0])}
    shown |= {name: values for name, values in used.items() if _differ(values)}
    shown |= _other_differences(runs, set(used))
    usual = {name: values for name, values in used.items() if re.fullmatch(_USUAL, name)}
    return {wording.readable(name).replace(ITEMS, "items"): values for name, values in (shown or usual).items()}


def _other_differences(runs: Sequence[Experiment], named: set[str]) -> dict[str, Values]:
    """Shows a class by its name. Code, data and texts get a letter for each version."""
    described = {run.folder: {name: Trait.from_data(each) for name, each in run._notes.traits.items()} for run in runs}
    described = {folder: each for folder, each in described.items() if each}
    every = list(described.values())
    found = [
        each for before, after in pairwise(every) for each in traits.differences(before, after, is_same_machine=False)
    ]
    columns: dict[str, Values] = {}
    for difference in wording.in_order([each for each in found if each.saved and each.now]):
        name = difference.name
        values = {folder: each[name] for folder, each in described.items() if name in each}
        if name.removesuffix("[]") in named and all(each.shown is not None for each in values.values()):
            continue
        if difference.sort == "class" and all(each.shown for each in values.values()):
            columns[name] = {folder: each.shown for folder, each in values.items()}
        else:
            title = (
                "code"
                if name in (CODE, TEMPORARIES)
                else name
                if difference.sort in ("code", "setting")
                else difference.variable
            )
            columns[title] = _as_letters(name, values)
    return columns


def _as_letters(name: str, values: Mapping[Path, Trait]) -> Values:
    versions: list[Trait] = []
    letters = {}
    for folder, trait in values.items():
        alike = (
            n
            for n, each in enumerate(versions)
            if not traits.differences({name: each}, {name: trait}, is_same_machine=False)
        )
        if (number := next(alike, len(versions))) == len(versions):
            versions.append(trait)
        letters[folder] = chr(ord("A") + number % 26) + str(number // 26 or "")
    return letters


def _by_name(runs: Sequence[Experiment], read: Callable[[Experiment], Mapping[str, Any]]) -> dict[str, Values]:
    columns: dict[str, dict[Path, Any]] = {}
    for run in runs:
        for name, value in read(run).items():
            columns.setdefault(name, {})[run.folder] = value
    return dict(columns)


def _differ(values: Values) -> bool:
    return len(set(map(wording.spell, values.values()))) > 1


def _agree(given: str, used: object) -> bool:
    number = number_in_text(given) if isinstance(used, (int, float)) else None
    return number is None or f"{number:.7g}" == f"{used:.7g}"


def _last_word(name: str) -> str:
    return "".join(re.findall(r"\w+", name)[-1:]).replace("learning_rate", "lr")


def _note(run: Experiment) -> tuple[str, str] | None:
    if run.step is None:
        return "warning", "None of its checkpoints is complete."
    words = []
    if steps := run._notes.edited_at:
        words.append(f"It was edited at step {listing(map(str, steps))}, and had other settings before.")
    trained = dict.fromkeys(
        re.split(r"[.\[]", name)[0]
        for name, each in run._notes.traits.items()
        if each.get("is_trained") and each.get("is_saved")
    )
    if trained:
        words.append(
            f"It began from {listing(trained)} as another run had trained {'it' if len(trained) == 1 else 'them'}."
        )
    return ("info", " ".join(words)) if words else None
