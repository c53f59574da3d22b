"""The line that says where a run resumes, or that it starts afresh."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nbenv._base.threads import within
from nbenv._base.words import first_few, listing, plural
from nbenv._checkpoints.folder import experiments
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.config import Config, differences
from nbenv._checkpoints.trainers import trainer_files
from nbenv._machine.facts import Saved
from nbenv._project.backups import is_backup

_SECONDS = 3.0
_MOST_NAMED, _MOST_VARIABLES = 4, 11
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def age(moment: float) -> str:
    """Says how long ago something was, as in `3 hours ago`."""
    seconds = time.time() - moment
    if seconds < -60:  # by another machine's clock
        return time.strftime("on %Y-%m-%d at %H:%M", time.localtime(moment))
    spans = (plural(int(seconds // length), unit) for unit, length in _UNITS if seconds >= length)
    return f"{next(spans, 'less than a minute')} ago"


def resumed(saved: Saved, moment: float, kept: Sequence[str]) -> str:
    """Words the line that says where a run has resumed.

    `kept` are the key paths in the state that the checkpoint lacks.
    """
    metric = "" if saved.metric is None else f", metric {saved.metric:.4g}"
    lacks = f". It has nothing for {listing(first_few(kept, _MOST_NAMED))}, where your values stay." if kept else ""
    return f"Resumed from step {saved.step}{metric}, saved {age(moment)}: {saved.path}{lacks}"


def loop_resumed(place: str, names: Sequence[str], left_out: Sequence[str], *, has_ended: bool) -> str:
    """Words the line that says where a loop goes on, and which of its variables are back."""
    restored = f" Restored {listing(first_few(names, _MOST_VARIABLES))}." if names else ""
    if not has_ended:
        return f"Resumed at {place}.{restored}"
    unset = f" Not kept, and so not set: {listing(first_few(left_out, _MOST_NAMED))}." if left_out else ""
    return f"Nothing is left to do: the loop has ended with {place}.{restored}{unset}"


def fresh_start_news(folder: Path, config: Config | None, used: Sequence[str]) -> list[str]:
    """Lists, as sentences, the reasons why a fresh start may not be what the user expects.

    `used` names the objects that this process has trained or restored before.
    """
    news = []
    if used:
        news.append(
            f"{listing(map(repr, used))} {'is' if len(used) == 1 else 'are'} not new, though, and nothing has been "
            "reset: for a clean start, run the cell that builds your objects again."
        )
    with suppress(OSError):  # a slow or a missing folder costs only these words
        if config and (change := within(_SECONDS, lambda: _change_since_the_last(folder, config))):
            news.append(change)
        if names := within(_SECONDS, lambda: trainer_files.lookalikes(folder)):
            news.append(
                f"The folder has {listing(first_few(names, _MOST_NAMED))}, which restore() cannot load. "
                "If that is where your run was saved, load it with the tool that wrote it."
            )
    return news


def _change_since_the_last(folder: Path, config: Config) -> str | None:
    others = [
        each
        for each in experiments.checkpoint_folders(folder.parent, depth=1)
        if each and each[0] != folder and not is_backup(each[0])
    ]
    for other, names in sorted(others, key=lambda each: experiments.last_saved(*each), reverse=True):
        manifest = stored.read_manifest(stored.newest_first(other, names)[0][1])
        if manifest and manifest.config is not None:
            return f"It is a new experiment: {differences(manifest.config, config.settings)}. The last one is kept."
        if other == folder.parent:
            return f"It is a new experiment. The checkpoints in {other} have no config, and are kept."
    return None
