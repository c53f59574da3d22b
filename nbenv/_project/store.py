"""The Session's files: Drive, the projects that have been set up, and their log copies."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nbenv._base.system import System
from nbenv._base.threads import Background, Deadline, within
from nbenv._base.words import Say
from nbenv._machine.facts import DriveFault, LogCopies, MachineStorage, Platform, ProjectStorage, Request, Saved
from nbenv._machine.hosts.frontends import current_shell, is_colab_shell
from nbenv._machine.report_records import NbenvError
from nbenv._project.drive.google_drive import SET_UP_AGAIN, Drive, my_drive
from nbenv._project.exports import Exports, Parent
from nbenv._project.folders import are_blocked
from nbenv._project.placement import Placement
from nbenv._project.survey import default_caches, default_disks, spare_root, survey

if TYPE_CHECKING:
    from nbenv._project.logs.log_copy import LogCopy
    from nbenv._project.logs.log_schedule import LogSchedule
    from nbenv._project.saving.safe_save import CheckpointSteps


# For the first cell to look at checkpoints. What it has found by then, the newest first, is reported.
_CHECKPOINT_SECONDS = 1.5


class Store:
    """Acts on the projects' files.

    A project is a `ProjectStorage`, which is plain data, so that an Environment can be pickled. This acts on it.
    """

    def __init__(self, on_change: Callable[[], None], forked_from: Store | None = None) -> None:
        self.drive: Drive = forked_from.drive if forked_from else Drive()
        self.exports: Exports = Exports(forked_from.exports.exported if forked_from else ())
        self._on_change = self.drive.on_change = on_change
        self._logs: LogSchedule | None = None
        self._said: set[str] = set()
        self.deleted_on_drive = 0  # bytes of old checkpoints
        self._pending_save: Background[Callable[[], None]] | None = None
        self._last_placed: tuple[Request, Path] | None = None

    def place(self, request: Request, platform: Platform, say: Say, inherit: Parent | None = None) -> ProjectStorage:
        """Makes a project's folders, exports them to child processes, and starts copying its logs."""
        storage = Placement(request, platform, self.drive, say).make(inherit or self.exports.parent)
        self.exports.export(
            storage.paths, storage.name, temporary=storage.temporary, drive_declined=storage.drive_declined
        )
        if not storage.inherited and (copy := self._log_copy(storage)):
            self._log_schedule().keep_copying(copy)
        hints = (*storage.hints, *self._note_a_move(request, storage.paths.project))
        return _with_checkpoints(storage._replace(hints=hints))

    def survey_machine(self, platform: Platform, system: System) -> MachineStorage:
        """Looks at the disk that a project would get, and at whether a mounted Drive is dead."""
        mount_point, fault = self.drive.mounted_at() if platform.is_colab else None, None
        try:
            fault = self.drive.ask(mount_point) if mount_point else None
        except TimeoutError as error:
            system.fail(f"Google Drive at {mount_point}", error, minor=True)
        return MachineStorage(
            disks=default_disks(platform, system), caches=default_caches(platform, system), drive_fault=fault
        )

    def survey_again(self, storage: ProjectStorage, platform: Platform, system: System) -> ProjectStorage:
        if storage.drive and (self.drive.mounted_at() != storage.drive or self.drive.ask(storage.drive)):
            return storage  # its folders are out of reach, not missing
        folders = {folder.role: folder.path for folder in storage.folders}
        fresh = survey(storage.paths.root, folders, platform, system, temporary=storage.temporary)
        if any(folder.trouble == "read-only" for folder in fresh.folders):
            storage = storage._replace(spare_root=spare_root(platform, storage.paths.root, system))
        if storage.blocked_folders:
            storage = storage._replace(is_unblocked=not are_blocked(storage.blocked_folders))
        if storage.drive_fault and (mount_point := self.drive.mounted_at()) and not self.drive.ask(mount_point):
            cause = "Google Drive works now, but did not when setup() ran."
            storage = storage._replace(drive_fault=DriveFault(False, cause, f"{SET_UP_AGAIN}."))
        storage = _with_checkpoints(storage)
        return storage._replace(paths=fresh.paths, folders=fresh.folders, disks=fresh.disks, caches=fresh.caches)

    def current(self, storage: ProjectStorage) -> ProjectStorage:
        """The last survey, with what has been learnt of Drive since. It touches no file system that can hang."""
        paths = storage.paths
        if copy := self._log_copy(storage):
            storage = storage._replace(log_copies=LogCopies(copy.last_copy, copy.failing))
        fault = self.drive.fault_at(storage.drive) if storage.drive else None
        if fault is None:
            return storage
        why = "while Google Drive is not there"
        folders = tuple(f._replace(persistent=False, why=why) if f.persistent else f for f in storage.folders)
        return storage._replace(paths=replace(paths, persistent=False), folders=folders, drive_fault=fault)

    def saving(
        self, path: str | os.PathLike[str], steps: CheckpointSteps | None = None
    ) -> AbstractContextManager[Path]:
        from nbenv._project.saving.safe_save import save

        return save(path, self.drive, self.exports, self._copy_logs_soon, steps)

    def also_copy(self, storage: ProjectStorage, local_folder: Path, destination: Path) -> None:
        """Has the journals in a local folder copied to Drive whenever the logs are. Off Drive it does nothing."""
        if storage.drive:
            schedule = self._log_schedule()
            schedule.keep_copying(schedule.journal_copy(local_folder, destination, storage.drive))

    def between_copies(self, local_folder: Path, work: Callable[[], None]) -> None:
        """Starts work on Drive in the background. It takes turns with that folder's copies, and so with flush()."""
        from nbenv._project.drive.watchdog import Job
        from nbenv._project.logs.log_copy import copy_lock

        def with_lock() -> None:
            with copy_lock(local_folder, Job()):
                work()

        Background(with_lock, "nbenv-files")

    def sync(self, storage: ProjectStorage) -> None:
        if copy := self._log_copy(storage):
            self._copy_now(copy)
            self._log_schedule().copy_journals(verify=True)

    def restore_logs(self, storage: ProjectStorage) -> None:
        copy = self._log_copy(storage)
        if copy is None:
            return
        from nbenv._project.drive import watchdog
        from nbenv._project.logs.log_restore import restore

        self.drive.resolve(copy.project)
        try:
            with self.drive.in_use(copy.mount_point):
                left = watchdog.run(partial(restore, copy), copy.mount_point)
        except OSError as error:
            raise NbenvError(f"The logs were not all brought to {copy.source}. {watchdog.failure_of(error)}") from error
        if left:
            others = f" and {len(left) - 1} more" if len(left) > 1 else ""
            warnings.warn(
                f"nbenv: {left[0]}{others} stayed on Google Drive, since {copy.source} has the same name already. "
                "Call restore_logs() before anything is logged.",
                stacklevel=3,
            )

    def flush(self, storage: ProjectStorage, platform: Platform, leave: Callable[[], None] | None = None) -> None:
        """Waits until Drive has uploaded everything. Only then is `leave` called, which gives the runtime up."""
        from nbenv._project.drive import mounting, watchdog

        self.wait_for_saves()
        if not storage.drive and (storage.drive_fault or storage.blocked) and platform.is_colab:
            warnings.warn(
                f"nbenv: {storage.paths.project} is not on Google Drive, so flush() cannot keep it.", stacklevel=3
            )
        # The user may have saved to Drive from a project that lives elsewhere.
        may_use_drive = is_colab_shell(current_shell()) and not storage.drive_declined
        mount_point = storage.drive or (self.drive.mounted_at() if may_use_drive else None)
        if mount_point is None:
            return
        self.drive.resolve(mount_point)
        try:
            with self.drive.in_use(mount_point):
                watchdog.run(lambda job: my_drive(mount_point), mount_point)
        except OSError as error:
            raise NbenvError(f"Nothing was flushed. {watchdog.failure_of(error)}") from error
        self._log_copy(storage)  # an unpickled project's own copy is not among the others until it is asked for
        schedule, uncopied = self._log_schedule(), []
        for copy in list(schedule.logs.values()):
            try:
                self._copy_now(copy)
            except NbenvError as error:  # the checkpoints matter more than a log
                uncopied.append(str(error))
        schedule.copy_journals(verify=True)
        try:
            with schedule.paused():
                fault = mounting.flush_and_remount(self.drive, mount_point, None if uncopied else leave)
        except KeyboardInterrupt:
            if self.drive.mounted_at() != mount_point:
                self._warn_of_no_drive(
                    mount_point, "flush() was stopped while Google Drive was unmounted.", f"{SET_UP_AGAIN}."
                )
            raise
        if fault:
            cause = f"Google Drive finished its uploads, but could not be mounted again. {fault.cause}"
            self._warn_of_no_drive(mount_point, cause, fault.fix)
        if uncopied:
            raise NbenvError(f"{uncopied[0]} Everything else was flushed.")

    def copy_logs_now(self) -> None:
        """Copies every project's logs, and waits for it."""
        for copy in list(self._logs.logs.values()) if self._logs else ():
            self._copy_now(copy)

    def copy_soon(self) -> None:
        """Starts a copy of the logs and the journals in the background."""
        if self._logs:
            self._logs.copy_soon()

    def is_new_topic(self, topic: str) -> bool:
        """Whether something that is said only once in a process has yet to be said."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def save_in_background(self, write: Callable[[], Callable[[], None]]) -> None:
        """Starts a save, once the last has ended. What `write` returns is called by whoever waits for it."""
        self.wait_for_saves()
        self._pending_save = Background(write, "nbenv-save")
        atexit.register(self.finish_save)

    def wait_for_saves(self) -> None:
        """Waits for the checkpoint that is being written in the background, if any. Raises its error if it failed."""
        if save := self._pending_save:
            save.join()
            self._pending_save = None
            atexit.unregister(self.finish_save)
            save.result()()

    def finish_save(self) -> None:
        """Waits for a save where no error can be raised. One that failed is printed, and raised by the next wait."""
        if save := self._pending_save:
            save.join()
            try:
                save.result()
            except Exception as error:
                print(f"nbenv: {error}", file=sys.stderr)
                atexit.unregister(self.finish_save)
            else:
                self.wait_for_saves()

    def leave_to_parent(self) -> None:
        atexit.unregister(self.finish_save)
        if self._logs:
            self._logs.leave_to_parent()

    def before_cell(self) -> None:
        if self._logs:
            self._logs.before_cell()

    def after_cell(self) -> None:
        if self._logs:
            self._logs.after_cell()

    def _warn_of_no_drive(self, mount_point: Path, cause: str, fix: str) -> None:
        self._on_change()
        warnings.warn(
            f"nbenv: {cause} saving(), sync() and stage() now refuse paths under {mount_point}. Plain writes there "
            f"cannot be intercepted: they would go to this runtime's own disk, and be lost. {fix}",
            stacklevel=4,
        )

    def _note_a_move(self, request: Request, project: Path) -> tuple[str, ...]:
        """Words a hint if the same arguments led to other folders last time.

        After `%cd`, or once Drive is back, the same words lead to other folders.
        """
        before, there = self._last_placed or (request, project)
        self._last_placed = request, project
        if there != project and request.root == before.root and request.name in (None, before.name):
            return (f"The last setup() used {there}. What was saved there is not in this project's folders.",)
        return ()

    def _log_schedule(self) -> LogSchedule:
        from nbenv._project.logs.log_schedule import LogSchedule

        self._logs = self._logs or LogSchedule(self.drive, self._on_change)
        return self._logs

    def _log_copy(self, storage: ProjectStorage) -> LogCopy | None:
        if storage.drive is None or storage.paths.logs.is_relative_to(storage.drive):
            return None
        return self._log_schedule().log_copy(storage.paths.logs, storage.paths.project, storage.drive)

    def _copy_logs_soon(self, mount_point: Path) -> None:
        """Starts a copy of the logs, after a save to Drive.

        So that the logs on Drive are as new as what was saved. A child process copies those of its parent.
        """
        projects = {(paths.logs, paths.project) for paths in self.exports.exported}
        if parent := self.exports.parent:
            projects.add((parent.folders["logs"], parent.folders["project"]))
        for logs, project in projects:
            if project.is_relative_to(mount_point) and not logs.is_relative_to(mount_point):
                schedule = self._log_schedule()
                schedule.keep_copying(schedule.log_copy(logs, project, mount_point))
                schedule.copy_soon()

    def _copy_now(self, copy: LogCopy) -> None:
        from nbenv._project.drive import watchdog

        self.drive.resolve(copy.project)
        try:
            self._log_schedule().copy_now(copy, verify=True)
        except OSError as error:
            raise NbenvError(f"The logs in {copy.source} were not copied. {watchdog.failure_of(error)}") from error


def _with_checkpoints(storage: ProjectStorage) -> ProjectStorage:
    """Adds the newest checkpoint of the folder that was last saved in, and what is torn."""
    model, deadline = storage.paths.model, Deadline(_CHECKPOINT_SECONDS)
    checkpoints: list[Saved] = []
    files: list[Saved] = []
    examined: list[Path] = []

    def collect(looks: Iterable[Saved | None], found: list[Saved]) -> None:
        for saved in looks:
            found += [saved] if saved else []
            if not deadline.remaining:
                raise TimeoutError

    def examine() -> None:
        names = [name for name in os.listdir(model) if not name.startswith(".")]
        if not names:
            examined.append(model)
            return
        from nbenv._checkpoints.folder import experiments
        from nbenv._checkpoints.folder import manifest as stored
        from nbenv._project.earlier_copies import is_set_aside

        collect(stored.worth_reporting(model, names), checkpoints)
        collect(stored.files_cut_short(model, names), files)
        examined.append(model)
        latest = 0.0
        for each in experiments.checkpoint_folders(model):
            if not deadline.remaining:
                return
            if each and not is_set_aside(each[0]) and (moment := experiments.last_saved(*each)) > latest:
                found: list[Saved] = []
                collect(stored.worth_reporting(*each) if each[0] != model else checkpoints, found)
                if found:
                    latest, checkpoints[:] = moment, found

    with suppress(OSError):  # which a folder that is gone or hung has its own problem for
        within(_CHECKPOINT_SECONDS, examine)
    return storage._replace(
        checkpoint=next((saved for saved in checkpoints if not saved.flaw), None),
        torn=tuple(saved for saved in (*checkpoints, *files) if saved.flaw),
        examined_checkpoints=bool(examined),
    )
