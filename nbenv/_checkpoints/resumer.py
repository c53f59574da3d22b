"""Saves and restores the objects of one run. `Checkpoints` and its loops both work through this."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._base.errors import NbenvError, explain
from nbenv._base.log import failing_alone
from nbenv._base.output import warn
from nbenv._base.words import listing
from nbenv._checkpoints import start_notice
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.loop import edits, object_settings
from nbenv._checkpoints.loop.edits import KnownObject
from nbenv._checkpoints.messages import Note, say, tell
from nbenv._checkpoints.ranks import Exchange, own_rank
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.snapshot import Snapshot
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Damaged, Misfit
from nbenv._checkpoints.trainers import trainer_files
from nbenv._machine.facts import Saved

_RUN_FILE = "nbenv-run.json"
Snapshots = Mapping[str, Snapshot]  # by subfolder of the checkpoint. The state's own is ""


class TooLittleRam(NbenvError, MemoryError):
    """A checkpoint is complete, and does not fit in the RAM that is free."""


class DoesNotFit(NbenvError):
    """A checkpoint was saved from other objects than the state has."""


class Loaded(NamedTuple):
    """What a checkpoint holds."""

    state: Mapping[str, Any] | None
    random: dict[str, Any]
    run: dict[str, Any]  # "settings", as the run began with them, and "loop", where it was


class Resumer:
    """Ties a state to its folder: restores it, saves it, and tells the user what differs."""

    def __init__(
        self,
        state: State,
        known: Mapping[str, KnownObject],
        folder: CheckpointFolder,
        *,
        is_quiet: bool,
        lacks_drive: bool,
    ) -> None:
        self.state, self.folder, self._known = state, folder, known
        self._is_quiet, self._lacks_drive = is_quiet, lacks_drive
        self._exchange = Exchange(folder.path)
        self._has_started_over = False
        self._told: set[str] = set()
        # Until restore() shows that the objects are new, a plain value may be a result rather than a setting.
        self.settings = {part: values for part, values in self._as_new().items() if object_settings.KIND in values}

    @property
    def registry(self) -> Registry:
        return self.folder.current_registry()

    # Listing

    def latest(self) -> Checkpoint | None:
        self.registry.wait_for_saves()
        found = self.folder.first_complete(self.folder.examine)
        if found is None and not self.state.objects:
            found = self.folder.first_complete(lambda: trainer_files.single_files(self.folder.path))
        if found is None:
            self._warn_if_out_of_reach()
            return None
        if not self.state.objects and not self.folder.lineage.has_saved:  # so a run that loads its own files resumes
            self.folder.go_on_from(found[0])
        return _public(found[0])

    def best(self) -> Checkpoint | None:
        self.registry.wait_for_saves()
        rated = self.folder.watched(self.folder.by_metric)
        if rated is None:
            warn("No checkpoint is the best until env.checkpoints() is given best='min' or best='max'.")
        found = self.folder.first_complete(lambda: rated or (), must_find=False)
        return _public(found[0]) if found else None

    def all(self) -> list[Checkpoint]:
        self.registry.wait_for_saves()
        found = self.folder.watched(lambda: list(self.folder.examine()))
        if not found and not self.state.objects:
            found = self.folder.watched(lambda: trainer_files.single_files(self.folder.path))
        return [_public(saved) for saved in reversed(found) if not saved.flaw]

    # Restoring

    def find(self, which: int | str | None = None) -> tuple[Saved, Loaded] | None:
        """Reads the newest checkpoint, the best or that of a step. It changes no object."""
        self.registry.wait_for_saves()
        if self._has_started_over and which is None:  # rank 0 may still be moving the checkpoints
            return None
        found = self.folder.first_complete(lambda: self._candidates(which), self.load)
        if found is None:
            self._warn_if_out_of_reach()
            return None
        assert found[1]
        return found[0], found[1]

    def load(self, checkpoint: Path) -> Loaded:
        """Reads a checkpoint, and changes no object. Raises Damaged, DoesNotFit or TooLittleRam."""
        try:
            run_file = checkpoint / _RUN_FILE
            run = dict(json.loads(run_file.read_bytes())) if run_file.exists() else {}
            random = global_rng.read(checkpoint)
        except (AttributeError, TypeError, ValueError) as error:
            raise Damaged("the record of its run or of its random generators is damaged") from error
        try:
            return Loaded(self.state.read(checkpoint), random, run)
        except Misfit as misfit:
            raise does_not_fit(checkpoint, misfit) from misfit.__cause__
        except MemoryError as error:
            raise TooLittleRam(
                f"There is too little free RAM to load {checkpoint}. Nothing is wrong with the checkpoint. "
                "Free some memory, or restart the kernel, and restore before you load your data."
            ) from error

    def put_back(self, checkpoint: Path, loaded: Loaded, position: Mapping[str, Any] | None) -> list[str]:
        """Restores the objects and the generators. Returns the key paths in the state that the checkpoint lacks.

        `position` is that of a loop, which has this rank's own values, and undoes all that later iterations have done.
        """
        leaving = position["own_values"] if position else ()
        try:
            if self.state.objects and loaded.state is None:
                raise Misfit("it was not saved with a state, so load its files yourself, from latest()")
            kept = self.state.put_back(loaded.state or {}, leaving=leaving, undoing=position is not None)
        except Misfit as misfit:
            raise does_not_fit(checkpoint, misfit) from misfit.__cause__
        global_rng.put_back(loaded.random)
        return kept

    def resume(
        self, saved: Saved, loaded: Loaded, position: Mapping[str, Any] | None = None, *, looks_for_edits: bool = True
    ) -> None:
        """Restores a checkpoint, makes it this run's own, and tells the user."""
        set_by_hand = edits.rates_set_by_hand(self._known, self.state.objects)
        kept = self.put_back(saved.path, loaded, position)
        self.folder.go_on_from(saved)
        self.mark_used()
        moment = self.folder.watched(lambda: stored.saved_at(saved.path))
        say(start_notice.resumed(saved, moment, kept))
        if unused := [repr(name) for name in loaded.state or () if name not in self.state.objects]:
            warn(f"{saved.path} also holds {listing(unused)}, which the state has no place for.")
        self.note_rates(is_final=False)
        if not looks_for_edits:
            return
        began = loaded.run.get("settings", {})
        found = edits.find_edits(began, self._known, self.state.objects)
        self.settings = edits.settings_in_use(began, self._as_new(), found)
        found += edits.overridden_rates(set_by_hand, self._known)
        if found and not own_rank():
            warn(edits.edits_warning(found, saved.path, has_config=self.folder.config is not None))
        self._warn_of_a_missing_scheduler()

    def start_afresh(self) -> None:
        """Tells the user that there is no checkpoint."""
        self.folder.claim_lineage()
        self.settings = self._as_new()
        used = [name for name, known in self._known.items() if known.is_used]
        news = [] if own_rank() else start_notice.fresh_start_news(self.folder.path, self.folder.config, used)
        if news or not self._is_quiet:
            say(" ".join([f"Starting afresh: there is no checkpoint in {self.folder.path}.", *news]))
        self._warn_of_a_missing_scheduler()

    def start_over(self) -> None:
        self.registry.wait_for_saves()
        if own_rank():
            self._has_started_over = True
        elif kept := self.folder.start_over():
            say(f"The checkpoints are now in {kept}. Take start_over() out again, or the next Run all starts over too.")

    def _warn_if_out_of_reach(self) -> None:
        if self._lacks_drive:
            where = self.folder.path
            warn(f"There is no checkpoint in {where}. Any on Google Drive are out of reach: it is not mounted.")

    def note_rates(self, *, is_final: bool) -> None:
        """Remembers the learning rates. `is_final` if no training can follow before nbenv sees them again."""
        for name, known in self._known.items():
            known.note_rates(self.state.objects[name], is_final=is_final)

    def mark_used(self) -> None:
        for known in self._known.values():
            known.is_used = True

    def _candidates(self, which: int | str | None) -> Iterable[Saved]:
        if which is None:
            return self.folder.examine()
        everything = list(self.folder.examine())
        if which == "best":
            if rated := self.folder.by_metric():
                return rated
            raise NbenvError(
                f"No checkpoint in {self.folder.path} is the best. Give env.checkpoints() best='min' or best='max', "
                "and give each save a metric."
            )
        if wanted := [saved for saved in everything if saved.step == which]:
            return wanted
        steps = [str(saved.step) for saved in reversed(everything) if not saved.flaw]
        others = f", only of {listing(steps[-10:])}" if steps else ""
        raise NbenvError(f"{self.folder.path} has no checkpoint of step {which}{others}.")

    def _as_new(self) -> object_settings.Settings:
        return {part: values for name, known in self._known.items() for part, values in known.settings(name).items()}

    def _warn_of_a_missing_scheduler(self) -> None:
        names: list[str] = []
        with failing_alone("Looking for schedulers"):
            names = [] if own_rank() else object_settings.lacking_a_scheduler(self.state.objects)
        if names and self.is_new_topic("scheduler"):
            warn(
                f"{names[0]!r} has had a scheduler, and none is in the state. After a resume, its learning rate will "
                'not be that of an unbroken run. Make the scheduler first, and add `"scheduler": scheduler`.'
            )

    def is_new_topic(self, topic: str) -> bool:
        """Whether something has yet to be said to the user of these checkpoints."""
        is_new = topic not in self._told
        self._told.add(topic)
        return is_new

    # Saving

    def save(self, checkpoint: Checkpoint, position: object) -> None:
        """Saves the state. `position` is that of a loop which has finished, if one has."""
        self.registry.wait_for_saves()
        if own_rank():
            self._save_on_another_rank(checkpoint.step)
        else:
            snapshots, random = self._collect(checkpoint.step)
            tell(self.write(checkpoint, snapshots, random, position))

    @contextmanager
    def saving(self, checkpoint: Checkpoint, position: object) -> Iterator[Path]:
        """Yields a folder for the user's own files, and then saves the state with them."""
        self.registry.wait_for_saves()
        if own_rank():
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as unused:
                yield Path(unused)
            self._save_on_another_rank(checkpoint.step)
            return

        def add_state(folder: Path) -> None:
            self._write_files(folder, checkpoint.step, *self._collect(checkpoint.step), position)

        notes: list[Note] = []
        with self.folder.saving(checkpoint, notes, add_state if self.state.objects else None) as folder:
            yield folder
            if self.state.objects:
                with self._explaining(checkpoint.step):
                    stored.remove_state(folder)
        tell(notes)

    def announce_save(self, snapshot: Snapshot) -> None:
        """Notes that the objects are being saved, and says what the user should know of that."""
        self._has_started_over = False
        self.mark_used()
        self.note_rates(is_final=False)
        self._warn_of_a_missing_scheduler()
        if snapshot.note and self.is_new_topic(snapshot.note):
            say(snapshot.note)

    def write(
        self, checkpoint: Checkpoint, snapshots: Snapshots, random: dict[str, Any], position: object
    ) -> list[Note]:
        """Writes a checkpoint, on rank 0 and on any thread. Returns what to tell the user."""
        notes: list[Note] = []
        try:
            with self.folder.saving(checkpoint, notes) as folder:
                self._write_files(folder, checkpoint.step, snapshots, random, position)
        finally:
            for snapshot in snapshots.values():
                snapshot.cancel()
        return notes

    def write_own_part(self, snapshot: Snapshot, step: int) -> None:
        """Writes the shards of a rank other than rank 0."""
        with self._explaining(step):
            snapshot.write_own_part()

    def _collect(self, step: int) -> tuple[Snapshots, dict[str, Any]]:
        """Takes the state, and every rank's random generators."""
        snapshot = self.state.snapshot()
        random = self._exchange.collect(step, snapshot.capture_generators())
        self.announce_save(snapshot)
        return {"": snapshot}, random

    def _save_on_another_rank(self, step: int) -> None:
        self._has_started_over = False
        if self.state.objects:  # every rank is asked for its state, since a sharded model gathers it from them all
            snapshot = self.state.snapshot()
            self._exchange.offer(step, snapshot.capture_generators())
            self.write_own_part(snapshot, step)

    def _write_files(
        self, folder: Path, step: int, snapshots: Snapshots, random: dict[str, Any], position: object
    ) -> None:
        with self._explaining(step):
            for name, snapshot in snapshots.items():
                (folder / name).mkdir(exist_ok=True)
                snapshot.write(folder / name)
            global_rng.write(folder, random)
            (folder / _RUN_FILE).write_text(json.dumps({"settings": self.settings, "loop": position}))

    @contextmanager
    def _explaining(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NbenvError(
                f"Could not save step {step} in {self.folder.path}: {explain(error)}. "
                "Earlier checkpoints are unchanged."
            ) from error


def does_not_fit(checkpoint: Path, misfit: Exception) -> DoesNotFit:
    return DoesNotFit(
        f"{checkpoint} does not fit the state: {misfit}. Build the objects as they were then. For a new experiment, "
        "give env.checkpoints() another `config=` or `folder=`, or call `checkpoints.start_over()`."
    )


def _public(saved: Saved) -> Checkpoint:
    return Checkpoint(path=saved.path, step=saved.step or 0, metric=saved.metric)
