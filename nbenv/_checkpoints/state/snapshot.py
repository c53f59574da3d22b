"""A state at one moment, on its way to the disk."""

from functools import cached_property
from pathlib import Path
from typing import Any

from nbenv._base.words import MIB, size
from nbenv._checkpoints.state import dry_run, global_rng, shards, state_file
from nbenv._checkpoints.state.buffers import Buffers, Need
from nbenv._checkpoints.state.secret_handlers import without_secrets
from nbenv._checkpoints.state.tensor_copies import TensorCopies, fetch_from_xla
from nbenv._checkpoints.state.walk import Saver, are_plain

_LARGE = 50 * MIB


class Snapshot:
    """A run's state as plain data. It shares the tensors' memory, so write it or detach it before they change."""

    def __init__(self, saver: Saver, buffers: Buffers) -> None:
        self._data = without_secrets(saver.save_all())
        self._notes, self._arrays, self._needs_torch = saver.notes, saver.arrays, saver.needs_torch
        self._add_rows = saver.rest()
        self._tensors, self._buffers = TensorCopies(saver.tensors), buffers
        self._data = _with_copies(self._data, self._tensors.cut_out_slices() | fetch_from_xla(saver.on_xla))
        self._shards = shards.Writer(saver.shards) if saver.shards else None
        self._is_detached = False
        self._generators = saver.generators
        self.is_sharded = bool(saver.shards)  # every rank has a part to write, so none can write in the background
        self._loads = saver.loads
        self.has_latecomers = bool(saver.latecomers)
        self.note = self._note(saver)  # a sentence for the user, which the caller says once

    @property
    def nbytes(self) -> int:
        """What `detach` would add to the RAM in use."""
        if self._is_detached:
            return 0
        return self._buffers.new_bytes(self._needs) + self._tensors.unbuffered_bytes + self._arrays.bytes_to_fetch()

    def capture_generators(self) -> dict[str, Any]:
        """Returns this rank's random generators."""
        return global_rng.capture(self._generators)

    def first_refusal(self, tried: set[str]) -> str | None:
        """Says which object would not take its state back, if any. It adds to the key paths that have been `tried`."""
        loads, self._loads = self._loads, {}
        for path, (value, load) in loads.items():
            if path.text not in tried and (error := dry_run.refusal_of(value, load)):
                return f"{path.short} does not take back what its own state_dict() gives ({error})"
            tried.add(path.text)
        return None

    def detach(self) -> None:
        """Copies all that it shares with the objects, so that another thread can write it while they change.

        The copies go into the buffers of the last snapshot that was detached, so that one must have been written.
        """
        if self._is_detached:
            return
        buffers, count = self._buffers.take(self._needs), len(self._tensors.needs)
        self._data = _with_copies(self._data, self._tensors.copy_into(buffers[:count]))
        self._arrays.copy_into(buffers[count:])
        self._tensors, self._is_detached = TensorCopies([]), True

    def write(self, folder: Path) -> list[Path]:
        """Writes files whose names start with `nbenv-`, and returns all that it has made. Raises OSError."""
        made = self._shards.write_with_the_others(folder) if self._shards else []
        self._add_rows(without_secrets)
        if self._arrays:
            made.append(self._arrays.write(folder))
        return [*made, state_file.write(self._data, self._notes, folder, with_torch=self._needs_torch)]

    def write_own_part(self) -> None:
        """Writes this rank's shards beside rank 0's, if the state is sharded. Every rank but rank 0 calls this."""
        if self._shards:
            self._shards.join_rank_0()

    def cancel(self) -> None:
        """Tells the ranks that wait in `write_own_part` that rank 0 will not write. After `write` it does nothing."""
        if self._shards:
            self._shards.cancel()

    @cached_property
    def _needs(self) -> list[Need]:
        return [*self._tensors.needs, *self._arrays.needs()]

    def _note(self, saver: Saver) -> str | None:
        if saver.latecomers:
            return (
                f"{saver.latecomers[0]} was not in the state when it was given to env.checkpoints(). It can only be "
                "restored into an object of its kind, so one has to be in that place before restore()."
            )
        frozen = sum(saver.frozen_bytes.values())
        if frozen < _LARGE:
            return None
        total = sum(need.nbytes for need in self._needs) + self._tensors.unbuffered_bytes + saver.other_bytes
        if frozen <= total / 2:
            return None
        return (
            f"{size(frozen)} of each checkpoint's {size(max(frozen, total))} are frozen weights. "
            "`env.checkpoints(..., trainable_only=True)` leaves out those that the run does not change."
        )


def _with_copies(data: Any, copies: dict[int, Any]) -> Any:
    """Puts each tensor's copy in its place. Lists and dicts are changed in place, since they are the snapshot's own."""
    done = dict(copies)
    replaced = []  # these are kept, so that their ids stay their own

    def replace(value: Any) -> Any:
        if id(value) in done or not (isinstance(value, (list, dict)) or type(value) is tuple):
            return done.get(id(value), value)
        done[id(value)] = value
        if are_plain(value.values() if isinstance(value, dict) else value):
            return value
        if isinstance(value, dict):
            value.update({key: replace(item) for key, item in value.items()})
        elif isinstance(value, list):
            value[:] = map(replace, value)
        else:
            replaced.append(value)
            done[id(value)] = tuple(map(replace, value))
        return done[id(value)]

    return replace(data) if copies else data
