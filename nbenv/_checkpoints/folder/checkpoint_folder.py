"""One folder of checkpoints, on a disk or on Drive: finds the one to go on from, adds one, and deletes old ones."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from nbenv._base.errors import NbenvError, explain
from nbenv._base.output import warn
from nbenv._base.threads import Background, stop_if_abandoned
from nbenv._base.words import first_few, size
from nbenv._checkpoints.folder import manifest as stored
from nbenv._checkpoints.folder.config import Config
from nbenv._checkpoints.folder.manifest import Checkpoint, Manifest
from nbenv._checkpoints.folder.rotation import Lineage, ranked, unwanted
from nbenv._checkpoints.loop.edits import KnownObject
from nbenv._checkpoints.messages import Note
from nbenv._checkpoints.registry import CurrentRegistry, Registry
from nbenv._checkpoints.state.state_errors import Damaged
from nbenv._checkpoints.trainers import trainer_files
from nbenv._machine.facts import Saved
from nbenv._project.backups import next_backup_name, rename_as_backup
from nbenv._project.drive import watchdog
from nbenv._project.drive.google_drive import why_not_shown
from nbenv._project.saving import swap
from nbenv._project.saving.refusals import Refused
from nbenv._project.saving.safe_save import safe_save

T = TypeVar("T")

_MUCH_FOR_THE_TRASH = 1 << 30


class CheckpointFolder:
    """The folder of one run, with what the run knows of which checkpoints there are its own."""

    def __init__(
        self,
        path: Path,
        known: set[KnownObject],
        keep: int | None,
        best: str | None,
        config: Config | None,
        current_registry: CurrentRegistry,
    ) -> None:
        self.path, self.keep, self.best, self.config = path, keep, best, config
        self.current_registry = current_registry
        self.lineage, self._known, self._has_a_lineage = Lineage(), known, False
        self.went_back_to: int | None = None  # the next save moves the checkpoints after this step to a backup
        self.last_size = 0  # of the checkpoint that it has saved last
        self._damage_cache = stored.DamageCache()

    def beside(self, path: Path) -> "CheckpointFolder":
        """Returns another folder with the same rules."""
        return CheckpointFolder(path, self._known, self.keep, self.best, self.config, self.current_registry)

    @property
    def is_on_drive(self) -> bool:
        return self.current_registry().store.drive.resolve(self.path) is not None

    # Reading

    def watched(self, work: Callable[[], T]) -> T:
        """Does work in the folder. On Drive, which may hang, it gives up once Drive stops answering."""
        drive = self.current_registry().store.drive
        mount_point, folder = drive.resolve(self.path) or (None, self.path)

        def on_drive() -> T:
            assert mount_point
            if reason := why_not_shown(mount_point, folder):
                raise NbenvError(f"Cannot use {folder}. {reason}")
            return work()

        try:
            if mount_point is None:
                return work()
            with drive.in_use(mount_point):
                return watchdog.run(on_drive, mount_point)
        except OSError as error:
            cause = watchdog.failure_of(error) if mount_point else f"{explain(error)}."
            raise NbenvError(f"Cannot use the checkpoints in {self.path}. {cause}") from error

    def examine(self, since: int = 0) -> Iterator[Saved]:
        """Yields the checkpoints from a step on, the newest first, each with its flaw if one is known."""
        swap.recover(self.path)
        for step, path in stored.newest_first(self.path):
            if step >= since:
                saved = stored.examine(step, path)
                yield saved._replace(flaw=saved.flaw or self._damage_cache.known_damage(path))

    def by_metric(self) -> list[Saved] | None:
        """Lists the checkpoints that have a metric, the best first. Returns None if nothing says what is better."""
        found = list(self.examine())
        manifests = {saved: manifest for saved in found if (manifest := stored.read_manifest(saved.path))}
        rated = [saved._replace(metric=manifests[saved].metric) if saved in manifests else saved for saved in found]
        if direction := self.best or next((each.best for each in manifests.values() if each.best), None):
            return ranked(rated, direction)
        # Trainer gives a checkpoint a metric only if it is the best so far.
        trainers = [saved for saved in found if saved not in manifests and saved.metric is not None]
        return trainers if trainers or not found else None

    def first_complete(
        self,
        candidates: Callable[[], Iterable[Saved]],
        load: Callable[[Path], T] | None = None,
        *,
        must_find: bool = True,
    ) -> tuple[Saved, T | None] | None:
        """Finds the first candidate that is complete, and loads it. It warns of those that it passes over.

        Returns None if there is no candidate, and with `must_find` raises if there are only damaged ones.
        """
        passed_over: list[Saved] = []

        def find() -> tuple[Saved, T | None] | None:
            for saved in candidates():
                try:
                    return saved, self._open(saved, load)
                except Damaged as damage:
                    passed_over.append(saved._replace(flaw=str(damage)))
            return None

        found = self.watched(find)
        flaws = "; ".join(first_few((f"{each.path.name}: {each.flaw}" for each in passed_over), 4))
        if passed_over and found:
            warn(f"Going back to {found[0].path}, since the first choice is not complete ({flaws}).")
        elif passed_over and must_find:
            raise NbenvError(
                f"No checkpoint in {self.path} that could serve is complete ({flaws}). If another runtime is still "
                "uploading them, wait. To start afresh, call `checkpoints.start_over()`, which deletes nothing."
            )
        elif passed_over:
            warn(f"No checkpoint in {self.path} that could serve is complete ({flaws}).")
        return found

    def _open(self, saved: Saved, load: Callable[[Path], T] | None) -> T | None:
        """Loads a checkpoint while its checksums are checked. Raises Damaged."""
        if flaw := saved.flaw or (None if load else self._damage_cache.damage(saved.path)):
            raise Damaged(flaw)
        if load is None:
            return None
        checking = Background(lambda: stored.find_damage(saved.path), "nbenv-files")
        try:
            content = load(saved.path)
        except Exception as error:
            damage = checking.outcome() or (str(error) if isinstance(error, Damaged) else None)
            if damage is None:
                raise
        else:
            damage = checking.outcome()
        self._damage_cache.note(saved.path, damage)
        if damage:
            raise Damaged(damage)
        return content

    def go_on_from(self, saved: Saved) -> None:
        """Makes a checkpoint, and those that led to it, this run's own."""
        manifest = self.watched(lambda: stored.read_manifest(saved.path))
        if not manifest:
            return
        earlier = self._lineage_left_by_another()
        if earlier and earlier.has(saved.step or 0, manifest):
            self.lineage = earlier
        elif not self.lineage.has(saved.step or 0, manifest):
            self.lineage = Lineage()
            self.lineage.go_on_from(saved.step or 0, manifest)
        self.claim_lineage()

    def claim_lineage(self) -> None:
        """Settles that this run's lineage is the one that it has, and leaves that for a later object to take up."""
        self._has_a_lineage = True
        self.current_registry().last_lineages[self.path] = self.lineage, weakref.ref(self)

    def _lineage_left_by_another(self) -> Lineage | None:
        """Finds the lineage of the object that last used this folder, if that is gone or has the same state.

        Some programs call `env.checkpoints()` anew for each save, and are one run all the same.
        """
        lineage, reference = self.current_registry().last_lineages.get(self.path, (None, lambda: None))
        other = reference()
        is_same_run = other is None or other._known & self._known or not (other._known or self._known)
        return lineage if is_same_run and not self._has_a_lineage else None

    # Writing

    @contextmanager
    def saving(
        self,
        checkpoint: Checkpoint,
        notes: list[Note],
        finish: Callable[[Path], None] | None = None,
        *,
        loop: str | None = None,
        diverged: str | None = None,
    ) -> Iterator[Path]:
        """Yields an empty folder, which becomes the checkpoint once the block and then `finish` have written in it."""
        registry = self.current_registry()
        registry.store.last_saves[self.path] = False
        is_on_drive = self.is_on_drive
        if (earlier := self._lineage_left_by_another()) and earlier.last_step < checkpoint.step:
            self.lineage = earlier
        self.claim_lineage()
        self._leave_later_ones_behind()

        def add_manifest(folder: Path) -> list[Path]:
            if finish:
                finish(folder)
            summing = Background(lambda: stored.own_checksums(folder), "nbenv-files")
            if not is_on_drive:  # the disk and the processor can work side by side
                swap.make_durable(folder)
            lineage, settings = self.lineage, self.config.settings if self.config else None
            lineage.best, lineage.has_saved, lineage.last_step = self.best or lineage.best, True, checkpoint.step
            manifest = Manifest(
                checkpoint.metric,
                lineage.best,
                checksums=summing.outcome(),
                run=lineage.run,
                earlier_runs=lineage.earlier_runs,
                config=settings,
                loop=loop,
                diverged=diverged,
            )
            self.last_size = stored.write_manifest(folder, checkpoint.step, manifest)
            return stored.own_paths(folder)

        make_way = partial(self._make_way, checkpoint, notes)
        with safe_save(
            checkpoint.path, registry.store, finish=add_manifest, make_way=make_way, series=self.path
        ) as folder:
            folder.mkdir()
            yield folder
        try:
            deleted = self.watched(lambda: self._rotate(checkpoint, is_on_drive, notes))
        except NbenvError as error:
            notes.append(Note(f"The checkpoint is saved, but older ones were not deleted. {error}", is_warning=True))
            deleted = 0
        if is_on_drive:
            notes += notes_on_drive(registry, deleted)
        registry.record.cell_watcher.note_save(checkpoint.step, str(self.path))

    def start_over(self, subfolders: Callable[[], list[Path]]) -> Path | None:
        """Moves every checkpoint, and these subfolders, into a new subfolder, which it returns."""
        self.lineage = Lineage()
        self.claim_lineage()
        self.went_back_to = None

        def move() -> Path | None:
            others = [saved.path for saved in trainer_files.single_files(self.path)]
            return self._move_to_a_backup([*subfolders(), *([saved.path for saved in self.examine()] or others)])

        return self.watched(move)

    def _leave_later_ones_behind(self) -> None:
        """Makes a run that has gone back a new one, so that it cannot be taken for the run that went further."""
        if (step := self.went_back_to) is not None:
            manifest = self.watched(lambda: stored.read_manifest(self.path / stored.name_of(step)))
            if manifest:
                self.lineage = Lineage()
                self.lineage.go_on_from(step, manifest)
                self.claim_lineage()

    def _make_way(self, checkpoint: Checkpoint, notes: list[Note], target: Path) -> None:
        step, back = checkpoint.step, self.went_back_to
        later = [saved for saved in self.examine(since=step + 1) if back is None or (saved.step or 0) <= back]
        if in_the_way := next((saved for saved in later if not saved.flaw), None):
            raise Refused(
                f"{in_the_way.path.name} is later than step {step}. To go on from it, start at the step that "
                "`restore()` returns. To go on from an earlier one, call `restore(step)` first. For a new run, call "
                "`start_over()` first, or give env.checkpoints() another `config=` or `folder=`."
            )
        if back is not None:
            if kept := self._move_to_a_backup([saved.path for saved in self.examine(since=back + 1)]):
                notes.append(Note(f"The run goes on from step {back}. The checkpoints after it are now in {kept}."))
            self.went_back_to = None
        manifest = stored.read_manifest(checkpoint.path)
        if manifest and self.lineage.has(step, manifest):
            return
        # One of ours that is damaged has been warned of already, and may be another runtime's that is still arriving.
        is_damaged = manifest and (
            stored.examine(step, target).flaw or self._damage_cache.known_damage(checkpoint.path)
        )
        if (earlier := rename_as_backup(target)) and not is_damaged:
            words = f"{checkpoint.path} was there already, and not from this run. That one is now {earlier.name}."
            notes.append(Note(words, is_warning=True))

    def _move_to_a_backup(self, newest_first: Sequence[Path]) -> Path | None:
        """Moves checkpoints into a new subfolder. The newest goes last, so that a kill leaves it to be resumed."""
        if not newest_first:
            return None
        kept = next_backup_name(self.path / "checkpoints")
        for path in reversed(newest_first):
            stop_if_abandoned()
            place = kept / path.relative_to(self.path)
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)
        return kept

    def _rotate(self, new: Checkpoint, is_on_drive: bool, notes: list[Note]) -> int:
        """Deletes the checkpoints that this run no longer keeps, and returns their bytes."""
        self._damage_cache.note(new.path, None)
        if self.keep is None:
            return 0
        own, lineage = {}, self.lineage
        for step, path in stored.newest_first(self.path):
            manifest = stored.read_manifest(path)
            if manifest and lineage.has(step, manifest):
                own[Saved(path, step, manifest.metric)] = manifest
            elif manifest and manifest.time > lineage.since and not lineage.has_told_of_others and step < new.step:
                lineage.has_told_of_others = True
                words = (
                    f"{path} is from another run, which this one did not go on from. It will not be deleted, but "
                    "restore() takes the highest step. Give each run a `config=` or a `folder=` of its own."
                )
                notes.append(Note(words))
        flushed_at = self.current_registry().store.drive.flushed_at if is_on_drive else None
        old = unwanted(own, self.keep, lineage.best, self._damage_cache.damage, flushed_at)
        for saved in old:
            swap.remove(saved.path, empty_first=is_on_drive)
        return sum(own[saved].size for saved in old)


def notes_on_drive(registry: Registry, deleted: int) -> Iterator[Note]:
    registry.deleted_on_drive += deleted
    if registry.is_new_topic("flush"):
        yield Note("Google Drive uploads in its own time. A checkpoint is safe once `env.flush()` has returned.")
    if registry.deleted_on_drive >= _MUCH_FOR_THE_TRASH and registry.is_new_topic("trash"):
        yield Note(
            f"{size(registry.deleted_on_drive)} of old checkpoints have been deleted from Google Drive. Each file was "
            "emptied first, so that it should take no room in the Trash. If your quota fills all the same, empty that."
        )
