"""What `restore()` and Trainer do after an edit. Neither begins a new run unless `if_edited="new"` says so."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._checkpoints.folder import run_folders
from nbenv._checkpoints.identity.traits import digest_of
from nbenv._checkpoints.loop import edits
from nbenv._checkpoints.loop.edits import Edit
from nbenv._checkpoints.loop.object_settings import KIND, number_in_text
from nbenv._checkpoints.loop.starter import Starter

EditsSince = Callable[[Mapping[str, Any]], list[Edit]]  # is given a checkpoint's `nbenv-run.json`


def choose_a_run(starter: Starter, edits_since: EditsSince, if_edited: str | None, used: Sequence[str]) -> str:
    """Turns to another run than the last one if that has these settings, or if a new one is wanted.

    Returns the words for a new run, and else an empty text. `used` names the models that are not new.
    """
    last, base = starter.used_last().folder, starter.base
    run = last.watched(lambda: run_folders.read_run(last.path))
    found = edits_since(run.record) if run and not run.loop else []
    if not found:
        return ""
    for folder in last.watched(lambda: [base, *run_folders.subfolders(base)]):
        other = last.watched(partial(run_folders.read_run, folder))
        if other and other.record and not other.loop and not edits_since(other.record):
            last.watched(partial(run_folders.note_use, folder, base))
            starter.use(folder)
            return ""
    if if_edited != "new":
        return ""
    first, words = found[0], edits.sentence(found)
    if used:
        raise NbenvError(
            f"A new run would begin, since {words}, but `{used[0]}` has been trained or restored already. Run the cell "
            "that makes it again. To train it further in a run of its own, give env.checkpoints() another `folder=`."
        )
    reason = first.part if number_in_text(first.now) is None or "'" in first.setting else f"{first.setting}={first.now}"
    starter.use(last.watched(lambda: run_folders.new_subfolder(base, reason.partition("[")[0], digest_of(words), [])))
    return f"A new run, since {words}.{first.cause} The earlier run is kept, and resumes if you undo that."


def refusal(found: Sequence[Edit], checkpoint: Path, if_edited: str | None) -> str:
    """Words an error, unless the user has said that a run goes on with these edits, and it can."""
    can_go_on = all(edit.setting != KIND for edit in found)
    if not found or (if_edited == "continue" and can_go_on):
        return ""
    going_on = ', or `if_edited="continue"` to go on with the edit' if can_go_on else ""
    return (
        f"The checkpoint would override an edit: {edits.sentence(found)}. Undo that to resume. Or give "
        f'env.checkpoints() `if_edited="new"` to begin a new run{going_on}.{found[0].cause} '
        f"Nothing is deleted from {checkpoint}."
    )
