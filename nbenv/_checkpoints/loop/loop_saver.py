"""Saves and restores a run in the middle of its loops: in the background, on every rank, and with its gradients."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nbenv._base.errors import NbenvError
from nbenv._base.modules import is_a
from nbenv._base.output import warn
from nbenv._base.system import System
from nbenv._base.words import GIB, MIB, size
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.loop import object_settings, random_sources
from nbenv._checkpoints.loop.object_settings import contents, is_model, unwrapped
from nbenv._checkpoints.messages import say, tell
from nbenv._checkpoints.ranks import current_ranks, own_rank
from nbenv._checkpoints.resumer import Loaded, Resumer, does_not_fit
from nbenv._checkpoints.state.snapshot import Snapshot
from nbenv._checkpoints.state.state import Packed, State, pack_snapshot, unpack_into
from nbenv._checkpoints.state.state_errors import Damaged, Misfit
from nbenv._checkpoints.state.walk import is_stateful
from nbenv._machine.hardware import ram

_RAM_KEPT_FREE = GIB
_LARGEST_OWN_VALUE = MIB  # it passes through the ranks' key-value store
_LONGEST_WAIT_FOR_A_STEP = 256  # passes
_GRADIENTS_FOLDER = "nbenv-gradients"


class Keeper:
    """Saves and restores for one outermost loop. `on_written` is called on the thread of a background save."""

    def __init__(self, resumer: Resumer, on_written: Callable[[], None]) -> None:
        self._resumer, self._on_written = resumer, on_written
        self._objects = resumer.state.objects
        self._mid_step = MidStep(self._objects)
        self.ranks = current_ranks()
        self.saved_step: int | None = None  # of the last checkpoint that is on disk
        self._last_positions: dict[str, Any] | None = None
        self._buffered = self._iterations_waited = 0

    # Generators

    def capture_generators(self) -> dict[str, Any]:
        started = self._resumer.registry.framework_notes.started.values()
        return random_sources.capture(self._objects, {trial.backend or "" for trial in started})

    def put_back_generators(self, captured: dict[str, Any]) -> None:
        random_sources.put_back(self._objects, captured)

    # Restoring

    def position_in(self, loaded: Loaded) -> dict[str, Any] | None:
        """Returns this rank's position in a checkpoint, or None if no loop saved it."""
        positions: dict[str, Any] | None = loaded.run.get("loop")
        if not positions:
            return None
        self._last_positions, count = positions, self.ranks.count if self.ranks else 1
        if len(positions) != count and not own_rank() and self._resumer.is_new_topic("ranks"):
            warn(
                f"The checkpoint is from {len(positions)} ranks, and this run has {count}, "
                "so it will not be the same run."
            )
        position: dict[str, Any] = positions.get(str(own_rank()), positions["0"])
        return position

    def put_back_the_rest(self, checkpoint: Path, position: dict[str, Any]) -> None:
        """Restores what only a loop saves."""
        try:
            object_settings.change_again(self._objects, position["changed"])
            self._mid_step.put_back(checkpoint, position["mid_step"])
            for name, packed in position["own_values"].items():
                if name in self._objects:
                    unpack_into({name: self._objects[name]}, packed)
        except (Misfit, Damaged) as misfit:
            raise does_not_fit(checkpoint, misfit) from misfit.__cause__

    def put_back_all(self, checkpoint: Path, position: dict[str, Any]) -> None:
        """Reads a checkpoint once more, and restores it. Keeping it from the first time would double the RAM."""

        def load() -> Loaded:
            try:
                return self._resumer.load(checkpoint)
            except Damaged as damage:
                raise NbenvError(f"{checkpoint} has changed while the loop was resuming: {damage}.") from damage

        self._resumer.put_back(checkpoint, self._resumer.folder.watched(load), position)
        self.put_back_the_rest(checkpoint, position)

    # Saving

    def gather(self, position: str, value: object = None) -> list[Any]:
        return self.ranks.gather(position, value) if self.ranks else [value]

    def is_good_moment(self, step: int, *, can_wait: bool) -> bool:
        """Whether to save now. It is better to wait while gradients are being accumulated out of our sight."""
        prints = self.gather(f"about to save step {step}", repr(self._mid_step.fingerprint()) if self.ranks else "")
        is_exact = len(set(prints)) == 1 and not accelerate_is_accumulating()
        self._iterations_waited += 1
        if not is_exact and can_wait and self._iterations_waited < _LONGEST_WAIT_FOR_A_STEP:
            return False
        if not is_exact and not own_rank() and self._resumer.is_new_topic("accumulating"):
            warn(
                f"Step {step} is saved while accelerate or DDP's no_sync() is accumulating gradients, so the first "
                "update after a resume from it will differ from an unbroken run's."
            )
        self._iterations_waited = 0
        return True

    def save(self, step: int, metric: float | None, position: dict[str, Any], *, wait: bool) -> None:
        """Saves the run. Unless it must `wait`, it returns once the state has been copied, if there is room.

        The last save must have ended, since its buffers are used again.
        """
        resumer = self._resumer
        snapshots = {"": resumer.state.snapshot()}
        if gradients := self._mid_step.snapshot():
            snapshots[_GRADIENTS_FOLDER] = gradients
        position = {**position, "mid_step": self._mid_step.describe(), "own_values": self._own_values()}
        position["changed"] = object_settings.changed_by_the_run(self._objects, resumer.settings)
        gathered = self.gather(f"saving step {step}", [position, snapshots[""].capture_generators()])
        positions, random = ({str(rank): each[part] for rank, each in enumerate(gathered)} for part in (0, 1))
        self._last_positions = positions
        resumer.announce_save(snapshots[""])
        checkpoint = Checkpoint(path=resumer.folder.path / stored.name_of(step), step=step, metric=metric)

        def write() -> Callable[[], None]:
            notes = resumer.write(checkpoint, snapshots, random, positions)
            self.saved_step = step
            return partial(tell, notes)

        if own_rank():
            for snapshot in snapshots.values():
                resumer.write_own_part(snapshot, step)
        elif not wait and self._detach(snapshots.values()):
            resumer.registry.save_in_background(partial(self._write_in_background, write))
        else:
            write()()
        if wait:  # so that no rank exits, or looks for this checkpoint, before it is there
            self.gather(f"waiting for step {step} to be saved")

    def positions_for_a_later_save(self) -> dict[str, Any] | None:
        """Returns the last positions without what only a loop writes, so that `save()` can keep them."""
        return self._last_positions and {
            rank: {**position, "mid_step": {**position["mid_step"], "gradients": []}, "own_values": {}}
            for rank, position in self._last_positions.items()
        }

    def release_buffers(self) -> None:
        self._resumer.state.release_buffers()
        self._mid_step.state.release_buffers()
        self._buffered = 0

    def _write_in_background(self, write: Callable[[], Callable[[], None]]) -> Callable[[], None]:
        try:
            return write()
        finally:
            if self._buffered > ram.free_ram(System()) / 4:  # the run may need it before the next save does
                self.release_buffers()
            self._on_written()

    def _detach(self, snapshots: Iterable[Snapshot]) -> bool:
        """Copies the snapshots to RAM, if that leaves plenty. Workers that were forked may keep the old copy too."""
        snapshots = list(snapshots)
        if any(snapshot.is_sharded for snapshot in snapshots):
            return False
        needed = sum(snapshot.nbytes for snapshot in snapshots)
        if needed + self._buffered > MIB and 2 * needed + self._buffered + _RAM_KEPT_FREE > ram.free_ram(System()):
            self.release_buffers()
            if self._resumer.is_new_topic("room"):
                say("There is too little free RAM for a copy of the state, so the loop waits while it is saved.")
            return False
        for snapshot in snapshots:
            snapshot.detach()
        self._buffered += needed
        return True

    def _own_values(self) -> dict[str, Packed]:
        """Packs the lists, dicts and arrays of the state, in which one rank may have other values than the next."""
        values = {}
        if self.ranks:
            for name, value in self._objects.items():
                if is_stateful(value) or (snapshot := State({name: value}).snapshot()).is_sharded:
                    continue
                packed = pack_snapshot(snapshot) if snapshot.nbytes <= _LARGEST_OWN_VALUE else None
                if packed and sum(map(len, packed.values())) <= 2 * _LARGEST_OWN_VALUE:
                    values[name] = packed
                elif self._resumer.is_new_topic(f"rank 0's {name}"):
                    say(
                        f"{name!r} is over {size(_LARGEST_OWN_VALUE)}, so a resume will give every rank that of rank 0."
                    )
        return values if own_rank() else {}


class MidStep:
    """Saves and restores the gradients, and the layers' modes, of a state's models."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._gradients: dict[str, Any] = {}
        self.state = State({"gradients": self._gradients})  # one for all saves, so that its buffers are used again

    def snapshot(self) -> Snapshot | None:
        """Takes the gradients that have been accumulated and not yet cleared, if there are any."""
        self._gradients.update(self._live_gradients())
        try:
            return self.state.snapshot() if self._gradients else None
        finally:
            self._gradients.clear()

    def describe(self) -> dict[str, list[str]]:
        """Names the parameters that have a gradient, and the layers that are not in training mode."""
        return {
            "gradients": list(self._live_gradients()),
            "eval": [name for name, layer in self._layers() if not layer.training],
        }

    def put_back(self, checkpoint: Path, described: Mapping[str, list[str]]) -> None:
        """Restores what `describe` named. Raises Misfit or Damaged."""
        with_gradient, in_eval = set(described["gradients"]), set(described["eval"])
        for name, layer in self._layers():
            layer.training = name not in in_eval
        parameters = dict(self._parameters())
        for parameter in parameters.values():
            parameter.grad = None
        if not with_gradient:
            return
        if missing := with_gradient - parameters.keys():
            raise Misfit(f"it has a gradient for {min(missing)}, which is not there")
        # A sharded gradient is read in place. Any other is taken as it was saved, which may be sparse.
        torch = sys.modules["torch"]
        sharded = [name for name in with_gradient if hasattr(parameters[name], "to_local")]
        self._gradients.update({name: torch.zeros_like(parameters[name]) for name in sharded})
        try:
            self.state.put_back(self.state.read(checkpoint / _GRADIENTS_FOLDER) or {})
            for name, gradient in self._gradients.items():
                parameters[name].grad = gradient if name in sharded else gradient.to(parameters[name].device)
        finally:
            self._gradients.clear()

    def fingerprint(self) -> list[float]:
        """Sums up the gradients that every rank should have alike. They differ while DDP's `no_sync()` holds them."""
        whole = [each for each in self._live_gradients().values() if not hasattr(each, "to_local")]
        return [float(each.sum().real) for each in (*whole[:4], *whole[-4:])]

    def _live_gradients(self) -> dict[str, Any]:
        return {name: each.grad.detach() for name, each in self._parameters() if each.grad is not None}

    def _parameters(self) -> Iterator[tuple[str, Any]]:
        """Yields each parameter once, named by the first object that has it."""
        seen = set()
        for name, value in contents(self._objects):
            if is_a(value, "torch.nn", "Module"):
                parameters = list(value.parameters())
            elif is_a(value, "torch.optim", "Optimizer"):
                parameters = [each for group in value.param_groups for each in group["params"]]
            else:
                parameters = [value] if is_a(value, "torch", "Tensor") and value.is_leaf else []
            for number, parameter in enumerate(parameters):
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield f"{name}/{number}", parameter

    def _layers(self) -> Iterator[tuple[str, Any]]:
        for name, value in contents(self._objects):
            if is_model(value):
                for path, layer in unwrapped(value).named_modules():
                    yield f"{name}.{path}", _MlxLayer(layer) if isinstance(layer, dict) else layer


class _MlxLayer:
    """Sets the mode of one of MLX's layers alone. Its own `train()` also sets those inside it."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    @property
    def training(self) -> bool:
        return bool(self._layer.training)

    @training.setter
    def training(self, is_training: bool) -> None:
        self._layer._training = is_training


def accelerate_is_accumulating() -> bool:
    """Whether accelerate is between two steps of the optimizer. It counts those iterations where no checkpoint sees."""
    shared = getattr(getattr(sys.modules.get("accelerate.state"), "GradientState", None), "_shared_state", {})
    return not shared.get("sync_gradients", True)
