"""Gives each outermost loop a folder of its own, which is the same one each time that the cells are run."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.variables.undoing import Undo
from nbenv._machine.hosts.frontends import current_cell_id, current_cell_source, current_execution

_PREFIX = "loop"


@dataclass(eq=False)
class Turn:
    """One of the loops that have the same label in a folder, such as the second fold's."""

    key: str
    cell_id: str | None = None
    source: str = ""
    execution: object = None  # of the cell that ran it last
    is_over: bool = False  # it ended without an error there
    site: object = None  # its `for` statement
    repeats: int = 0  # how often that has run before, in this run of the cell
    folder: Path | None = None
    undo: Undo | None = None


def next_turn(turns: list[Turn], label: str, site: object) -> Turn:
    """Returns the first turn of this cell that this run of the cell has not finished, or else a new one."""
    execution, cell_id = current_execution(), current_cell_id()
    # More epochs do not make it another cell.
    source = re.sub(r".*loop\(.*", lambda line: re.sub(r"\d+", "", line[0]), current_cell_source())

    def is_free(turn: Turn) -> bool:
        if turn.execution == execution:
            return not turn.is_over
        return turn.cell_id == cell_id if cell_id and turn.cell_id else turn.source == source or not turn.is_over

    turn = next(filter(is_free, turns), None)
    if turn is None:
        turns.append(turn := Turn(f"{label}-{len(turns) + 1}" if turns else label))
    turn.cell_id, turn.source, turn.execution, turn.is_over = cell_id, source, execution, False
    turn.repeats = sum(each.is_over and (each.execution, each.site) == (execution, site) for each in turns)
    turn.site = site
    return turn


def subfolder_of(base: Path, key: str) -> Path:
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", key)[:40]
    name += "" if name == key else f"-{zlib.crc32(key.encode(errors='replace')):08x}"
    return base / (name if re.fullmatch(rf"{_PREFIX}(-\d+)?", name) else f"{_PREFIX}-{name}")


def folder_for(base: Path, key: str, others: Sequence[Turn], *, takes_any: bool) -> Path:
    """The first loop that saves gets the folder itself, and each other one a subfolder.

    With `takes_any`, a loop also gets the folder if that has checkpoints which name no loop.
    """
    own, owner = subfolder_of(base, key), loop_of(base)
    if owner == key:
        return base
    if owner or stored.newest_first(own) or any(turn.folder == base for turn in others):
        return own
    return base if takes_any or not stored.newest_first(base) else own


def loop_of(folder: Path) -> str | None:
    """Returns the key of the loop that has saved in a folder, if one has."""
    manifests = (stored.read_manifest(path) for _, path in stored.newest_first(folder))
    return next((manifest.loop for manifest in manifests if manifest and manifest.loop), None)


def loop_folders(base: Path) -> list[Path]:
    """Lists the subfolders in which loops have saved."""
    return [folder for folder in sorted(base.glob(f"{_PREFIX}*")) if folder.is_dir() and loop_of(folder)]


def used_last(base: Path, in_this_process: Path | None) -> Path:
    """Returns the folder of the run that was used last. Checkpoints that no loop has saved always come first."""
    if stored.newest_first(base) and not loop_of(base):
        return base
    if in_this_process:
        return in_this_process
    newest = {folder: found[0][1] for folder in (base, *loop_folders(base)) if (found := stored.newest_first(folder))}
    return (
        max(newest, key=lambda folder: stored.saved_at(newest[folder]), default=base)
        if len(newest) > 1
        else next(iter(newest), base)
    )
