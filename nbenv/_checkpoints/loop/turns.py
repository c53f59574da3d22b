"""Tells the outermost loops of one process apart, and knows each again when its cell is run again."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nbenv._checkpoints.identity import code_summary, sources
from nbenv._checkpoints.identity.identity import Identity
from nbenv._checkpoints.identity.trained import Trained
from nbenv._checkpoints.variables.undoing import Undo
from nbenv._machine.hosts.frontends import current_cell_id, current_cell_source, current_execution


class Past(NamedTuple):
    """A time that a turn has run in this process."""

    undo: Undo
    identity: Identity
    objects: dict[str, int]  # the ids of its variables' values as it began
    trained: Trained
    has_ended: bool
    cells_before: int  # how many the kernel had run


@dataclass(eq=False)
class Turn:
    """One of the loops that have the same label in a folder, such as the second fold's."""

    key: str
    order: int  # among all the turns of the process
    cell_id: str | None = None
    source: str = ""  # a sum of the cell
    cells: set[str] = field(default_factory=set)  # each text that the cell has had
    execution: object = None  # of the cell that ran it last
    is_over: bool = False  # it ended without an error there
    site: object = None  # its `for` statement
    repeats: int = 0  # how often that has run before, in this run of the cell
    folder: Path | None = None
    finished: set[Path] = field(default_factory=set)  # the runs that it has worked on to their end
    pasts: list[Past] = field(default_factory=list)  # each began where the one before had ended

    def keeps_its_run_from(self, other: "Turn") -> bool:
        """Whether another turn needs a run of its own, even if that is the same in all else."""
        if self is other or self.execution == other.execution:
            return self is not other
        if self.cell_id and other.cell_id:
            return self.is_over and self.cell_id != other.cell_id
        return self.is_over and self.source != other.source and self.site == other.site


def next_turn(turns: list[Turn], label: str, site: object, order: int) -> Turn:
    """Returns the first turn of this cell that this run of the cell has not finished, or else a new one."""
    execution, cell_id, cell = current_execution(), current_cell_id(), current_cell_source()
    # Neither more epochs nor a comment makes it another cell.
    text = re.sub(r".*loop\(.*", lambda line: re.sub(r"\b\d+\b", "0", line[0]), sources.as_python(cell))
    source = f"{code_summary.of_a_text(text).sums}{cell.lstrip().startswith('%%')}"

    def is_free(turn: Turn) -> bool:
        if turn.execution == execution:
            return not turn.is_over
        return turn.cell_id == cell_id if cell_id and turn.cell_id else turn.source == source or not turn.is_over

    turn = next(filter(is_free, turns), None)
    if turn is None:
        turns.append(turn := Turn(f"{label}-{len(turns) + 1}" if turns else label, order))
    turn.cell_id, turn.source, turn.execution, turn.is_over = cell_id, source, execution, False
    turn.repeats = sum(each.is_over and (each.execution, each.site) == (execution, site) for each in turns)
    turn.site = site
    turn.cells.add(cell)
    return turn
