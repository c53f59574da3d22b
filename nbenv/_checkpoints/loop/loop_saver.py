"""Writes the checkpoints of one outermost loop: in the background, from every rank, and again after a failure."""

import json
import shutil
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._base.system import System
from nbenv._base.words import GIB, MIB
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.loop import loop_files
from nbenv._checkpoints.loop.save_timer import Timer
from nbenv._checkpoints.messages import Note, say, say_what_is_lost, tell
from nbenv._checkpoints.ranks import current_ranks, own_rank
from nbenv._checkpoints.resumer import LOOP, Contents, Resumer
from nbenv._checkpoints.state import read_only_weights, torch_handlers
from nbenv._checkpoints.state.snapshot import Snapshot
from nbenv._checkpoints.state.state import State, pack_snapshot, write_packed
from nbenv._checkpoints.variables import arrays, kinds
from nbenv._checkpoints.variables.entries import Record
from nbenv._machine.hardware import ram

RANK_FOLDER = "nbenv-rank-{}"
SHARED = "the same as rank 0's leaf"
_RAM_KEPT_FREE = GIB
_SHARE_OF_FREE_RAM = 0.25  # that the buffers may keep between two saves
_WORTH_PREPARING = 32 * MIB
_WORTH_SHARING = 16384  # bytes


class LoopSaver:
    """Saves for one outermost loop. `on_written` is called on the thread of a background save, as that ends."""

    def __init__(self, resumer: Resumer, timer: Timer, on_written: Callable[[], None]) -> None:
        self._resumer, self._timer, self._on_written = resumer, timer, on_written
        self.ranks = current_ranks()
        self.saved_step: int | None = None  # of the last checkpoint that is on disk
        self._saved_at = self._taken_at = time.monotonic()  # of that one, or of the start; and of the last that began
        self._buffered, self._has_saved = 0, False
        self._failure: NbenvError | None = None  # of the last save

    def gather(self, position: str, value: object = None) -> list[Any]:
        return self.ranks.gather(position, value) if self.ranks else [value]

    def save(
        self, checkpoint: Checkpoint, record: Record, own: dict[str, Any], contents: Contents, *, wait: bool
    ) -> None:
        """Saves the run. Unless it must `wait`, it returns once the variables have been copied, if there is room.

        `own` is what this rank has besides its variables. The last save must have ended, since its buffers are used.
        """
        resumer, step, self._taken_at = self._resumer, checkpoint.step, time.monotonic()
        self._has_saved = True
        own = {**own, "variables": [record.text, self._without_rank_0s(record.leaves, step)]}
        if own_rank():
            snapshot = resumer.state.snapshot(record.handled)
        else:
            snapshot = self._snapshot(
                {**readable_models(contents.changed, record), **record.handled, LOOP: own}, record
            )
        generators = self.gather(f"saving step {step}", snapshot.capture_generators())
        packed = own_rank() and json.dumps(pack_snapshot(State({}).snapshot({LOOP: own})))
        others = self.ranks.send_to_first(packed or "") if self.ranks else {}
        resumer.announce_save(snapshot, is_loop=True)
        contents = contents._replace(
            random={str(rank): each for rank, each in enumerate(generators)},
            diverged=None if own_rank() else resumer.find_divergence(contents.changed, contents.place),
            changed={},
            add=partial(_add_files, contents.files, others),
        )
        if own_rank():
            resumer.write_own_part(snapshot, step)
        elif not wait and self._detach(snapshot):
            resumer.registry.save_in_background(partial(self._write_in_background, checkpoint, snapshot, contents))
        else:
            self._write(checkpoint, snapshot, contents)()
        if wait:  # so that no rank exits, or looks for this checkpoint, before it is there
            self.gather(f"waiting for step {step} to be saved")
        if contents.is_last and self._failure:
            self._keep_for_later(checkpoint, snapshot, contents)
            raise NbenvError(f"{self._failure} {_STILL_IN_MEMORY}") from self._failure.__cause__
        resumer.require_a_way_back(snapshot)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def tell_of_lost_work(self, step: int) -> None:
        """Is called as Stop or an error has ended the loop at a step."""
        say_what_is_lost(step, self.saved_step, time.monotonic() - self._saved_at, "iteration")

    def prepare_for(self, find_tensors: Callable[[], Sequence[Any]]) -> None:
        """Readies the RAM for the first save while the loop runs, since a copy into new memory is slow."""
        if own_rank() or self._has_saved:
            return
        whole = [
            each for each in find_tensors() if torch_handlers.has_address(each) and not torch_handlers.is_slice(each)
        ]
        if sum(each.nbytes for each in whole) > _WORTH_PREPARING:
            room = (ram.free_ram(System()) - _RAM_KEPT_FREE) * _SHARE_OF_FREE_RAM
            self._buffered += self._resumer.state.prepare_buffers(whole, at_most=room)

    def release_buffers(self) -> None:
        self._resumer.state.release_buffers()
        self._buffered = 0

    def _snapshot(self, others: Mapping[str, Any], record: Record) -> Snapshot:
        try:
            return self._resumer.state.snapshot(others, record.copier)
        except TypeError as error:
            words = str(error).replace(f"state[{LOOP!r}]", "A part of the loop's variables, ")
            raise NbenvError(f"{words} If the result does not depend on it, name it in `ignore=`.") from None

    def _write(self, checkpoint: Checkpoint, snapshot: Snapshot, contents: Contents) -> Callable[[], None]:
        """Writes a checkpoint, on any thread. Returns what tells the user how it went."""
        began, earlier = time.monotonic(), self._failure
        try:
            notes = self._resumer.write(checkpoint, snapshot, contents)
        except NbenvError as error:
            self._failure, notes = error, []
            self._timer.note_failure()
            if not earlier and not contents.is_last:
                notes.append(Note(f"{error} The loop goes on, and will try again.", is_warning=True))
        else:
            self._failure, self.saved_step, self._saved_at = None, checkpoint.step, self._taken_at
            notes += self._timer.note_written(time.monotonic() - began, self._resumer.folder.last_size)
            notes += [Note(f"Saving works again: {checkpoint.path} is written.")] if earlier else []
        has_a_later_copy = self._failure is None or getattr(self._failure, "kept", None)
        if has_a_later_copy and (kept := getattr(earlier, "kept", None)):
            shutil.rmtree(kept, ignore_errors=True)
        return partial(tell, notes)

    def _write_in_background(
        self, checkpoint: Checkpoint, snapshot: Snapshot, contents: Contents
    ) -> Callable[[], None]:
        try:
            return self._write(checkpoint, snapshot, contents)
        finally:
            # The run may need the RAM before the next save does.
            if self._buffered > ram.free_ram(System()) * _SHARE_OF_FREE_RAM:
                self.release_buffers()
            self._on_written()

    def _keep_for_later(self, checkpoint: Checkpoint, snapshot: Snapshot, contents: Contents) -> None:
        """Has the next run of the cell, or `env.flush()`, write a last save that has failed."""

        def write_again() -> None:
            self._write(checkpoint, snapshot, contents)()
            if self._failure:
                raise NbenvError(f"{self._failure} {_STILL_IN_MEMORY}") from self._failure.__cause__

        if not snapshot.is_sharded:
            self._detach(snapshot)
            self._resumer.registry.failed_saves[checkpoint.path.parent] = write_again

    def _detach(self, snapshot: Snapshot) -> bool:
        """Copies a snapshot to RAM, if that leaves plenty. Workers that were forked may keep the old copy too."""
        if snapshot.is_sharded:
            return False
        needed = snapshot.nbytes
        if needed + self._buffered > MIB and 2 * needed + self._buffered + _RAM_KEPT_FREE > ram.free_ram(System()):
            self.release_buffers()
            if self._resumer.is_new_topic("room"):
                say("There is too little free RAM for a copy of the variables, so the loop waits while they are saved.")
            return False
        snapshot.detach()
        self._buffered += needed
        return True

    def _without_rank_0s(self, leaves: list[Any], step: int) -> list[Any]:
        """Leaves out the arrays that rank 0 has too, such as the weights."""
        if not self.ranks:
            return leaves
        sums = {
            number: f"{leaf.dtype}{tuple(leaf.shape)}{arrays.checksum(leaf)}"
            for number, leaf in enumerate(leaves)
            if kinds.is_tensor(leaf) and arrays.size_of(leaf) >= _WORTH_SHARING and leaf.device.type != "xla"
        }
        firsts = self.gather(f"comparing the arrays of step {step}", None if own_rank() else list(sums.items()))[0]
        places: dict[str, list[int]] = {}
        for number, total in firsts if own_rank() else ():
            places.setdefault(total, []).append(number)
        return [
            {SHARED: places[sums[number]].pop(0)} if places.get(sums.get(number, "")) else leaf
            for number, leaf in enumerate(leaves)
        ]


_STILL_IN_MEMORY = "The work is still in memory. Once that is mended, run the cell again, or `env.flush()`, to save it."


def readable_models(variables: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """Gives the `state_dict()` of each torch model that has changed, for whoever loads the file by hand.

    Its tensors are in the file already. Those that have not changed are added only if they are small.
    """
    saved = {span[0] for leaf in record.leaves if kinds.is_tensor(leaf) and (span := arrays.span_of(leaf))}
    models = {}
    for name, model in variables.items():
        if not is_a(model, "torch.nn", "Module") or kinds.kind_of(model) is kinds.Kind.HANDLED:
            continue
        if any(map(read_only_weights.is_quantized, model.parameters())):  # state_dict() may lay those out anew
            weights = {key: each.detach() for key, each in model.named_parameters() if each.requires_grad}
        else:
            weights = model.state_dict()
        spans = {key: arrays.span_of(each) for key, each in weights.items() if kinds.is_tensor(each)}
        others = {key for key, span in spans.items() if span and span[0] not in saved}
        is_small = sum(weights[key].untyped_storage().nbytes() for key in others) <= MIB
        models[name] = OrderedDict(
            (key, weights[key]) for key, span in spans.items() if span and (is_small or key not in others)
        )
        vars(models[name]).update(getattr(weights, "__dict__", {}))
    return models


def _add_files(files: Sequence[Path], ranks: Mapping[int, str], folder: Path) -> None:
    for number, file in enumerate(files):
        (folder / loop_files.FOLDER).mkdir(exist_ok=True)
        shutil.copyfile(file, folder / loop_files.FOLDER / str(number))
    for rank, packed in ranks.items():
        (folder / RANK_FOLDER.format(rank)).mkdir()
        write_packed(json.loads(packed), folder / RANK_FOLDER.format(rank))
