"""Saves and restores the objects of one run. `Checkpoints` and its loops both work through this."""

import json
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from nbenv._base.errors import NbenvError, explain
from nbenv._base.log import failing_alone
from nbenv._base.modules import is_a
from nbenv._base.output import warn
from nbenv._base.words import listing
from nbenv._checkpoints import start_notice
from nbenv._checkpoints.folder import divergence
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.checkpoint_folder import CheckpointFolder
from nbenv._checkpoints.folder.manifest import Checkpoint
from nbenv._checkpoints.folder.run_folders import RUN_FILE, diverged_in, read_record
from nbenv._checkpoints.loop import edits, object_settings
from nbenv._checkpoints.loop.edits import Edit, KnownObject
from nbenv._checkpoints.messages import Note, say, tell, tell_of_hidden_dropout
from nbenv._checkpoints.ranks import Exchange, own_rank, rank_count
from nbenv._checkpoints.registry import Registry
from nbenv._checkpoints.state import global_rng
from nbenv._checkpoints.state.snapshot import Snapshot
from nbenv._checkpoints.state.state import State
from nbenv._checkpoints.state.state_errors import Damaged, Misfit
from nbenv._checkpoints.state.walk import is_stateful
from nbenv._checkpoints.trainers import trainer_files
from nbenv._checkpoints.variables.frames import visible_variables
from nbenv._machine.facts import Saved

LOOP = "nbenv loop"  # the name under which a state's file holds a loop's variables and its position
NEW_RUN = (
    "For a new run, call `env.checkpoints().start_over()` once, with the same `config=` and `folder=` if you gave any."
)


class TooLittleRam(NbenvError, MemoryError):
    """A checkpoint is complete, and does not fit in the RAM that is free."""


class DoesNotFit(NbenvError):
    """A checkpoint was saved from other objects than the state has."""


class Loaded(NamedTuple):
    """What a checkpoint holds."""

    state: Mapping[str, Any] | None
    random: dict[str, Any]
    run: dict[str, Any]  # its "settings" as it began, the variables that have been "finite", and a loop's "identity"


class Contents(NamedTuple):
    """What goes into a checkpoint besides the state's snapshot, and what is known of it."""

    random: Mapping[str, Any] = {}  # the generators, by rank
    diverged: str | None = None
    # Of a loop's:
    loop: str | None = None
    identity: Mapping[str, Any] | None = None
    changed: Mapping[str, Any] = {}  # the variables
    files: Sequence[Path] = ()
    place: str = ""
    is_last: bool = False
    add: Callable[[Path], None] | None = None  # writes more into its folder


class Resumer:
    """Ties a state to its folder: restores it, saves it, and tells the user what differs."""

    def __init__(
        self,
        state: State,
        known: Mapping[str, KnownObject],
        variables: Mapping[str, str],
        folder: CheckpointFolder,
        *,
        is_quiet: bool,
        lacks_drive: bool,
    ) -> None:
        """`variables` has, for each name in the state, the variable that held its object."""
        self.state, self.folder, self._known, self._variables = state, folder, known, variables
        self._finite: set[str] = set()
        self._last_finite, self._has_diverged = "", False
        self._passed_over_later_ones = False
        self._is_quiet, self._lacks_drive = is_quiet, lacks_drive
        self._exchange = Exchange(folder.path)
        self._has_started_over = False
        self._edited_at: list[int] = []  # the steps from which the run has gone on with an edit
        self._told: set[str] = set()
        self._tried: set[str] = set()  # the key paths of the objects that have taken their state back
        # Until restore() shows that the objects are new, a plain value may be a result rather than a setting.
        self.settings = {part: values for part, values in self._as_new().items() if object_settings.KIND in values}

    @property
    def registry(self) -> Registry:
        return self.folder.current_registry()

    @property
    def _objects(self) -> dict[str, Any]:
        return {name: each for name, each in self.state.objects.items() if name in self._known}

    @property
    def used_models(self) -> list[str]:
        """Names the models in the state that this process has trained or restored."""
        return [
            name for name, each in self._objects.items() if self._known[name].is_used and object_settings.is_model(each)
        ]

    def in_folder(self, path: Path) -> "Resumer":
        """Returns a resumer of the same state in another folder."""
        folder = self.folder.beside(path)
        return Resumer(
            self.state, self._known, self._variables, folder, is_quiet=self._is_quiet, lacks_drive=self._lacks_drive
        )

    def follow_variables(self, frame: FrameType) -> None:
        """Has each name in the state stand for what its variable holds now, if that is of the same kind."""
        if self._variables:
            values, given = visible_variables(frame), self.state.objects
            now = {name: values.get(variable) for name, variable in self._variables.items() if name in given}
            self.state.rebind({name: each for name, each in now.items() if is_alike(each, given[name])})

    # Listing

    def latest(self) -> Checkpoint | None:
        self.registry.wait_for_saves()
        notes: list[Note] = []
        found = self.folder.first_complete(partial(self._for_a_trainer, notes))
        tell([] if own_rank() else notes)
        if found is None and not self.state.objects:
            found = self.folder.first_complete(lambda: trainer_files.single_files(self.folder.path))
        if found is None:
            self._warn_if_out_of_reach()
            return None
        if not self.state.objects and not self.folder.lineage.has_saved:  # so a run that loads its own files resumes
            self.folder.go_on_from(found[0])
        return _public(found[0])

    def _for_a_trainer(self, notes: list[Note]) -> Iterator[Saved]:
        """Yields the checkpoints, the newest first, but for Trainer's that have diverged, unless all have."""
        diverged: dict[Saved, str] = {}
        for saved in self.folder.examine():
            if not saved.flaw and (variable := diverged_in(saved.path)):
                diverged[saved] = variable
                continue
            if diverged and not saved.flaw and not notes:
                notes.append(_divergence_note(*next(iter(diverged.items())), saved))
            yield saved
        for saved, variable in diverged.items():
            notes.append(_divergence_note(saved, variable, None))
            yield saved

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

    def find(self, which: int | str | None = None, *, of_a_loop: bool = False) -> tuple[Saved, Loaded] | None:
        """Reads the newest checkpoint, the best or that of a step. It changes no object."""
        self.registry.wait_for_saves()
        if self._has_started_over and which is None:  # rank 0 may still be moving the checkpoints
            return None
        notes: list[Note] = []
        self._passed_over_later_ones = which is not None
        candidates = (
            partial(self._newest_first, notes, of_a_loop) if which is None else partial(self._candidates, which)
        )
        found = self.folder.first_complete(candidates, self.load)
        if found is None:
            self._warn_if_out_of_reach()
            return None
        tell([] if own_rank() else notes)
        assert found[1]
        return found[0], found[1]

    def _newest_first(self, notes: list[Note], of_a_loop: bool) -> list[Saved]:
        """Lists the checkpoints to go on from. Those that have diverged count only if there is no other."""
        everything = list(self.folder.examine())
        manifests = {saved: None if saved.flaw else stored.read_manifest(saved.path) for saved in everything}
        usable = everything
        if of_a_loop and any(each and each.loop for each in manifests.values()):
            usable = [saved for saved, each in manifests.items() if saved.flaw or (each and each.loop)]
        diverged = {saved: each.diverged for saved in usable if (each := manifests[saved]) and each.diverged}
        complete = [saved for saved in usable if not saved.flaw]
        if complete and complete[0] in diverged:
            finite = [saved for saved in complete if saved not in diverged]
            usable = [saved for saved in usable if saved not in diverged] if finite else usable
            notes.append(_divergence_note(complete[0], diverged[complete[0]], finite[0] if finite else None))
        self._passed_over_later_ones = usable[:1] != everything[:1]
        return usable

    def load(self, checkpoint: Path) -> Loaded:
        """Reads a checkpoint, and changes no object. Raises Damaged, DoesNotFit or TooLittleRam."""
        try:
            run = read_record(checkpoint) if (checkpoint / RUN_FILE).exists() else {}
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

    def put_back(
        self, checkpoint: Path, loaded: Loaded, *, leaving: Collection[str] = (), undoing: bool = False
    ) -> list[str]:
        """Restores the state and the generators. Returns the key paths in the state that the checkpoint lacks."""
        try:
            if self.state.objects and loaded.state is None:
                raise Misfit("it was not saved with a state, so load its files yourself, from latest()")
            kept = self.state.put_back(loaded.state or {}, leaving=leaving, undoing=undoing)
        except Misfit as misfit:
            raise does_not_fit(checkpoint, misfit) from misfit.__cause__
        global_rng.put_back(loaded.random)
        return kept

    def edits_since(self, record: Mapping[str, Any], *, with_rates: bool) -> list[Edit]:
        """Lists the settings that differ from a checkpoint's, and perhaps the rates that were set by hand."""
        found = edits.before_a_restore(record.get("settings", {}), self._known, self._objects)
        return found + (edits.edits_by_hand(self._known, self._objects) if with_rates else [])

    def resume(
        self, saved: Saved, loaded: Loaded, restore_variables: Callable[[], None] | None, kept_edits: Sequence[Edit]
    ) -> None:
        """Restores a checkpoint that the user has asked for, into the state or else into a loop's variables."""
        put_in_force = edits.keeping(kept_edits, self._objects)
        with self.resuming(saved, loaded, None, kept_edits=kept_edits):
            kept = [] if restore_variables else self.put_back(saved.path, loaded)
            if restore_variables:
                restore_variables()
            put_in_force()
            say(start_notice.resumed(saved, self.folder.watched(lambda: stored.saved_at(saved.path)), kept))
            if kept_edits:
                say(f"It goes on with the edit: {edits.sentence(kept_edits)}.")
        models = [each for _, each in object_settings.contents(self.state.objects) if is_a(each, "torch.nn", "Module")]
        tell_of_hidden_dropout(layer for model in models for layer in model.modules())
        names = loaded.state or ()
        if LOOP not in names and (unused := [repr(name) for name in names if name not in self.state.objects]):
            warn(f"{saved.path} also holds {listing(unused)}, which the state has no place for.")
        if LOOP not in names:
            self._warn_of_a_missing_scheduler()

    @contextmanager
    def resuming(
        self,
        saved: Saved,
        loaded: Loaded,
        notice: str | None,
        *,
        has_ended: bool = False,
        kept_edits: Sequence[Edit] = (),
    ) -> Iterator[None]:
        """Makes the checkpoint that the block restores this run's own, and then tells the user of any edit."""
        set_by_hand = edits.rates_set_by_hand(self._known, self._objects)
        yield
        # The cells after a loop that has ended may save again what they saved before.
        newest = self.folder.first_complete(self.folder.examine) if has_ended and self._passed_over_later_ones else None
        if saved.path.parent == self.folder.path:
            self.folder.go_on_from(newest[0] if newest else saved)
        self.folder.went_back_to = saved.step if self._passed_over_later_ones and not has_ended else None
        self._finite = set(loaded.run.get("finite", ()))
        self._edited_at = [*loaded.run.get("edited_at", ()), *([saved.step or 0] if kept_edits else [])]
        self.mark_used()
        if notice:
            say(notice)
        self.note_rates(is_final=False)
        if notice and "identity" in loaded.run:  # which has seen to the edits
            self.settings = self._as_new()
            return
        began = loaded.run.get("settings", {})
        found = edits.find_edits(began, self._known, self._objects)
        chosen = {(edit.part, edit.setting) for edit in kept_edits}
        found = [edit._replace(is_used=edit.is_used or (edit.part, edit.setting) in chosen) for edit in found]
        self.settings = edits.settings_in_use(began, self._as_new(), found)
        found += edits.overridden_rates(set_by_hand, self._known)
        found = [edit for edit in found if (edit.part, edit.setting) not in chosen]
        if found and not own_rank():
            warn(edits.edits_warning(found, saved.path, has_config=self.folder.config is not None))

    def start_afresh(
        self, *, is_loop: bool = False, is_expected: bool = False, is_repeated: bool = False, reason: str = ""
    ) -> None:
        """Tells the user that there is no checkpoint. It `is_expected` for a later loop, whose objects are not new.

        `reason` says why a run is a new one, if there is an earlier one.
        """
        self.folder.claim_lineage()
        self.settings, self.folder.went_back_to = self._as_new(), None
        used = [name for name, known in self._known.items() if known.is_used and not is_expected]
        news = [] if own_rank() else start_notice.fresh_start_news(self.folder.path, self.folder.config, used)
        if reason:
            say(" ".join([reason, *news[: bool(used)]]))
        elif news or not (self._is_quiet or is_repeated):
            say(" ".join([f"Starting afresh: there is no checkpoint in {self.folder.path}.", *news]))
        if is_loop:
            self.mark_used()
        else:
            self._warn_of_a_missing_scheduler()

    def start_over(self, subfolders: Callable[[], list[Path]]) -> None:
        self.registry.wait_for_saves()
        self.registry.failed_saves.pop(self.folder.path, None)
        self._edited_at = []
        if own_rank():
            self._has_started_over = True
        elif kept := self.folder.start_over(subfolders):
            say(f"The checkpoints are now in {kept}. Take start_over() out again, or the next Run all starts over too.")

    def _warn_if_out_of_reach(self) -> None:
        if self._lacks_drive:
            where = self.folder.path
            warn(f"There is no checkpoint in {where}. Any on Google Drive are out of reach: it is not mounted.")

    def note_rates(self, *, is_final: bool) -> None:
        """Remembers the learning rates. `is_final` if no training can follow before nbenv sees them again."""
        for name, value in self._objects.items():
            self._known[name].note_rates(value, is_final=is_final)

    def mark_used(self) -> None:
        for known in self._known.values():
            known.is_used = True

    def _candidates(self, which: int | str) -> Iterable[Saved]:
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

    def save(self, checkpoint: Checkpoint) -> None:
        self.registry.wait_for_saves()
        if own_rank():
            self._save_on_another_rank(checkpoint.step)
        else:
            diverged = self.find_divergence(self.state.objects, f"step {checkpoint.step}")
            snapshot, contents = self._collect(checkpoint.step)
            tell(self.write(checkpoint, snapshot, contents._replace(diverged=diverged)))
            self.require_a_way_back(snapshot)
        self._after_a_save_by_hand(checkpoint.step)

    @contextmanager
    def saving(self, checkpoint: Checkpoint) -> Iterator[Path]:
        """Yields a folder for the user's own files, and then saves the state with them."""
        self.registry.wait_for_saves()
        if own_rank():
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as unused:
                yield Path(unused)
            self._save_on_another_rank(checkpoint.step)
            return

        snapshots: list[Snapshot] = []

        def add_state(folder: Path) -> None:
            snapshot, contents = self._collect(checkpoint.step)
            snapshots.append(snapshot)
            self._write_files(folder, checkpoint.step, snapshot, contents)

        notes: list[Note] = []
        diverged = self.find_divergence(self.state.objects, f"step {checkpoint.step}")
        with self.folder.saving(
            checkpoint, notes, add_state if self.state.objects else None, diverged=diverged
        ) as folder:
            yield folder
            if self.state.objects:
                with self._explaining(checkpoint.step):
                    stored.remove_state(folder)
        tell(notes)
        for snapshot in snapshots:
            self.require_a_way_back(snapshot)
        self._after_a_save_by_hand(checkpoint.step)

    def require_a_way_back(self, snapshot: Snapshot) -> None:
        """Raises NbenvError if an object that has just been saved for the first time could not be restored."""
        if rank_count() == 1 and (refusal := snapshot.first_refusal(self._tried)):
            self.registry.wait_for_saves()
            raise NbenvError(
                f"This run could not be resumed, since {refusal}. The checkpoint is saved. Mend its "
                "load_state_dict(), or leave it out of the state."
            )

    def _after_a_save_by_hand(self, step: int) -> None:
        # Ranks do not wait for each other there, so they could not end together.
        if rank_count() == 1 and not self.registry.runs:
            self.registry.time_limit.end_unless_another_save_fits(self.folder.path, step)

    def find_divergence(self, variables: Mapping[str, Any], place: str) -> str | None:
        """Names a variable whose weights are not finite, and warns as that is first seen."""
        diverged = None
        with failing_alone("Looking for NaN"):
            diverged, self._finite = divergence.check(variables, self._finite)
        if diverged and not self._has_diverged:
            kept = (
                f" They were finite after {self._last_finite}, and that checkpoint is kept."
                if self._last_finite
                else ""
            )
            warn(f"The weights in `{diverged}` hold NaN or infinity after {place}.{kept}")
        self._has_diverged, self._last_finite = bool(diverged), self._last_finite if diverged else place
        return diverged

    def announce_save(self, snapshot: Snapshot, *, is_loop: bool = False) -> None:
        """Notes that the objects are being saved, and says what the user should know of that."""
        self._has_started_over = False
        self.mark_used()
        self.note_rates(is_final=False)
        if not is_loop:
            self._warn_of_a_missing_scheduler()
        if snapshot.note and not (is_loop and snapshot.has_latecomers) and self.is_new_topic(snapshot.note):
            say(snapshot.note)

    def write(self, checkpoint: Checkpoint, snapshot: Snapshot, contents: Contents) -> list[Note]:
        """Writes a checkpoint, on rank 0 and on any thread. Returns what to tell the user."""
        notes: list[Note] = []
        try:
            with self.folder.saving(checkpoint, notes, loop=contents.loop, diverged=contents.diverged) as folder:
                self._write_files(folder, checkpoint.step, snapshot, contents)
        finally:
            snapshot.cancel()
        return notes

    def write_own_part(self, snapshot: Snapshot, step: int) -> None:
        """Writes the shards of a rank other than rank 0."""
        with self._explaining(step):
            snapshot.write_own_part()

    def _collect(self, step: int) -> tuple[Snapshot, Contents]:
        """Takes the state, and every rank's random generators."""
        snapshot = self.state.snapshot()
        random = self._exchange.collect(step, snapshot.capture_generators())
        self.announce_save(snapshot)
        return snapshot, Contents(random)

    def _save_on_another_rank(self, step: int) -> None:
        self._has_started_over = False
        if self.state.objects:  # every rank is asked for its state, since a sharded model gathers it from them all
            snapshot = self.state.snapshot()
            self._exchange.offer(step, snapshot.capture_generators())
            self.write_own_part(snapshot, step)

    def _write_files(self, folder: Path, step: int, snapshot: Snapshot, contents: Contents) -> None:
        with self._explaining(step):
            snapshot.write(folder)
            if contents.add:
                contents.add(folder)
            global_rng.write(folder, dict(contents.random))
            record = {"settings": self.settings, "finite": sorted(self._finite), "edited_at": self._edited_at}
            (folder / RUN_FILE).write_text(
                json.dumps(record | ({"identity": contents.identity} if contents.identity else {}))
            )

    @contextmanager
    def _explaining(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NbenvError(
                f"Could not save step {step} in {self.folder.path}: {explain(error)}. "
                "Earlier checkpoints are unchanged."
            ) from error


def does_not_fit(checkpoint: Path, misfit: Exception, *, is_loop: bool = False) -> DoesNotFit:
    if is_loop:
        return DoesNotFit(
            f"The checkpoint does not fit this loop's variables: {misfit}. Undo the edit to go on from it. {NEW_RUN} "
            f"The checkpoint is {checkpoint}."
        )
    return DoesNotFit(
        f"{checkpoint} does not fit the state: {misfit}. Build the objects as they were then. For a new experiment, "
        "give env.checkpoints() another `config=` or `folder=`, or call `checkpoints.start_over()`."
    )


def is_alike(value: object, other: object) -> bool:
    """Whether one object can stand for another in a state."""
    return type(value) is type(other) or (is_stateful(value) and is_stateful(other))


def _divergence_note(newest: Saved, variable: str, finite: Saved | None) -> Note:
    way = "No checkpoint is from before that"
    if finite:
        way = f"The run goes back to {finite.path.name}, the last with finite weights"
    advice = "Mend the cause, such as too high a learning rate or a bad batch."
    return Note(f"`{variable}` holds NaN or infinity in {newest.path}. {way}. {advice}", is_warning=True)


def _public(saved: Saved) -> Checkpoint:
    return Checkpoint(path=saved.path, step=saved.step or 0, metric=saved.metric)
