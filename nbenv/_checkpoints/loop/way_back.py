"""A checkpoint that the loops are on their way back to. docs/loops.md describes the way."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.output import warn
from nbenv._checkpoints.loop.feeds import NoPosition
from nbenv._checkpoints.loop.level import Level, Mark, Position
from nbenv._checkpoints.loop.loop_saver import RANK_FOLDER, SHARED
from nbenv._checkpoints.ranks import own_rank, rank_count
from nbenv._checkpoints.resumer import LOOP, NEW_RUN, Loaded, Resumer, does_not_fit
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Damaged, Misfit
from nbenv._checkpoints.variables.entries import Record
from nbenv._checkpoints.variables.loop_variables import Homes, Variables
from nbenv._checkpoints.variables.moving import Machine, Move
from nbenv._checkpoints.variables.rebuilding import Made, Moment
from nbenv._checkpoints.variables.restoring import Restorer
from nbenv._checkpoints.variables.stack import Stack
from nbenv._machine.facts import Saved


class WayBack:
    """Where each loop was, and the means to put the variables back there."""

    positions: list[Position]
    ending: str | None = None  # "finished" or "left", if the outermost loop had ended
    has_more_to_give = False  # to the inner loops that begin after the resume
    must_be_saved_anew = False  # since it lies in another loop's folder
    left_out: Sequence[str] = ()  # the temporaries that do not come back
    splits: Sequence[bytes] = ()  # the indices that `random_split` had drawn
    machine: Machine | None = None  # the present one, once a loop has found its variables
    names: list[str]  # of the variables that come back

    def __init__(self, resumer: Resumer, saved: Saved, loaded: Loaded) -> None:
        self.resumer, self.saved, self.loaded = resumer, saved, loaded
        self.bars: Mapping[str, float] = {}  # the counts of tqdm's, by variable
        self.files: Mapping[str, Any] = {"lengths": {}, "carried": [], "written": [], "counts": {}}

    def restore(self, variables: Variables, stack: Stack, homes: Homes | None, *, is_final: bool) -> None:
        """Puts back the variables and the generators as the checkpoint has them."""
        raise NotImplementedError

    def rewind(self, mark: Mark, variables: Variables, stack: Stack, homes: Homes | None) -> None:
        """Puts back the small variables and the generators as they were at a mark."""
        raise NotImplementedError

    def require_the_same_items(self, level: Level) -> None:
        """Raises NoPosition if the outermost loop has others, unless the run's identity has seen to that."""

    def reopen(self, level: Level, position: Position) -> Iterator[Any]:
        items = level.feed.reopen(position.done, position.feed)
        for name in level.feed.drawing_from:
            self.loaded.random.pop(name, None)
        return items

    def prepare(self, levels: list[Level], variables: Variables) -> None:
        """Is called as any inner loop of the run begins."""

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (Misfit, Damaged) as misfit:
            raise does_not_fit(self.saved.path, misfit, is_loop=True) from misfit.__cause__
        except NoPosition as cause:
            raise no_position(self.saved.path, str(cause)) from None

    def warn_of_other_ranks(self, count: int) -> None:
        now = rank_count()
        if count != now and not own_rank():
            warn(f"The checkpoint is from {count} ranks, and this run has {now}, so it will not be the same run.")


class FromRecord(WayBack):
    """A checkpoint with a record of the loop's variables."""

    def __init__(self, resumer: Resumer, saved: Saved, loaded: Loaded) -> None:
        super().__init__(resumer, saved, loaded)
        assert loaded.state
        own = first = loaded.state[LOOP]
        self.warn_of_other_ranks(first["ranks"])
        if 0 < own_rank() < first["ranks"]:
            own = self._read(State({}), saved.path / RANK_FOLDER.format(own_rank()))[LOOP]
        text, leaves = own["variables"]
        shared = first["variables"][1]
        self.record = Record(text, [shared[each[SHARED]] if _is_shared(each) else each for each in leaves])
        self.left_out, self.bars = own["left_out"], own["bars"]
        self.positions = [Position.from_data(each) for each in own["positions"]]
        self.ending, self.files, self.names, self.splits = own["ending"], own["files"], own["names"], own["splits"]
        self._saved_machine, self._accelerator = Machine(*own["machine"]), own["accelerator"]
        self.record.loss_scales = own["loss scales"]
        self.outline, self._made = own["outline"], Made()

    def restore(self, variables: Variables, stack: Stack, homes: Homes | None, *, is_final: bool) -> None:
        moment: Moment = "at the checkpoint" if is_final else "on the way"
        restorer = Restorer(
            variables, self.record, stack.scopes, homes, moment, self.move(variables, homes), self._made
        )
        restorer.restore()
        self.restore_handled(restorer)
        if is_final:
            restorer.rescale_gradients(self.record.loss_scales)
        global_rng.put_back(self.loaded.random)

    def move(self, variables: Variables, homes: Homes | None) -> Move:
        is_other = self.machine is not None and self.machine != self._saved_machine
        return Move(variables, homes, self._accelerator, is_other=is_other)

    def restore_handled(self, restorer: Restorer) -> None:
        if objects := restorer.handled_objects():
            state = State(objects, is_tried=False)
            state.put_back(self._read(state, self.saved.path))  # anew, since an object may keep what it is given

    def rewind(self, mark: Mark, variables: Variables, stack: Stack, homes: Homes | None) -> None:
        record, move = Record(mark.text, mark.leaves), self.move(variables, homes)
        Restorer(variables, record, stack.scopes, homes, "at a mark", move).restore()
        global_rng.put_back(json.loads(mark.generators))

    def _read(self, state: State, folder: Path) -> Mapping[str, Any]:
        return self.resumer.folder.watched(lambda: state.read(folder)) or {}


def _is_shared(leaf: object) -> bool:
    return type(leaf) is dict and SHARED in leaf


def no_position(checkpoint: Path, cause: str) -> NbenvError:
    return NbenvError(f"This loop cannot go on from its checkpoint: {cause}. {NEW_RUN} The checkpoint is {checkpoint}.")
