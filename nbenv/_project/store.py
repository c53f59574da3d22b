"""Sets up the projects' folders, and syncs and flushes them to Drive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from nbenv._base.errors import NbenvError
from nbenv._base.output import warn
from nbenv._base.system import System
from nbenv._base.words import Say
from nbenv._machine.facts import DriveFault, LogCopies, MachineStorage, Platform, ProjectStorage, Request
from nbenv._machine.hosts.frontends import current_shell, is_colab_shell
from nbenv._project.drive import mounting, watchdog
from nbenv._project.drive.google_drive import SET_UP_AGAIN, Drive, my_drive
from nbenv._project.exports import Exports, Parent
from nbenv._project.folders import are_blocked
from nbenv._project.logs.log_copy import LogCopy
from nbenv._project.logs.log_restore import restore
from nbenv._project.logs.log_schedule import LogSchedule
from nbenv._project.placement import Placement
from nbenv._project.survey import default_caches, default_disks, spare_root, survey


class Store:
    """Acts on the projects' files.

    A project is a `ProjectStorage`, which is plain data, so that an Environment can be pickled. This acts on it.
    """

    def __init__(self, on_change: Callable[[], None], forked_from: Store | None = None) -> None:
        self.drive: Drive = forked_from.drive if forked_from else Drive()
        self.exports: Exports = Exports(forked_from.exports.exported if forked_from else ())
        self._on_change = self.drive.on_change = on_change
        self.logs = LogSchedule(self.drive, on_change)
        self._last_placed: tuple[Request, Path] | None = None
        self.last_saves: dict[Path, bool] = {}  # whether the last save of each file or run has reached its place

    def set_up(self, request: Request, platform: Platform, say: Say, inherit: Parent | None = None) -> ProjectStorage:
        """Makes a project's folders, exports them to child processes, and starts copying its logs."""
        storage = Placement(request, platform, self.drive, say).make(inherit or self.exports.parent)
        self.exports.export(
            storage.paths, storage.name, temporary=storage.temporary, drive_declined=storage.drive_declined
        )
        if not storage.inherited and (copy := self._log_copy(storage)):
            self.logs.keep_copying(copy)
        hints = (*storage.hints, *self._note_a_move(request, storage.paths.project))
        return storage._replace(hints=hints)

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

    def survey_again(self, storage: ProjectStorage, platform: Platform, system: System) -> ProjectStorage | None:
        """Surveys a project's folders again. Returns None while Drive is gone: they are out of reach, not missing."""
        if storage.drive and (self.drive.mounted_at() != storage.drive or self.drive.ask(storage.drive)):
            return None
        folders = {folder.role: folder.path for folder in storage.folders}
        fresh = survey(storage.paths.root, folders, platform, system, temporary=storage.temporary)
        if any(folder.trouble == "read-only" for folder in fresh.folders):
            storage = storage._replace(spare_root=spare_root(platform, storage.paths.root, system))
        if storage.blocked_folders:
            storage = storage._replace(is_unblocked=not are_blocked(storage.blocked_folders))
        if storage.drive_fault and (mount_point := self.drive.mounted_at()) and not self.drive.ask(mount_point):
            cause = "Google Drive works now, but did not when setup() ran."
            storage = storage._replace(drive_fault=DriveFault(False, cause, f"{SET_UP_AGAIN}."))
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

    def sync(self, storage: ProjectStorage) -> None:
        if copy := self._log_copy(storage):
            self._copy_now(copy)
            self.logs.copy_journals(verify=True)

    def restore_logs(self, storage: ProjectStorage) -> None:
        copy = self._log_copy(storage)
        if copy is None:
            return
        self.drive.resolve(copy.project)
        try:
            with self.drive.in_use(copy.mount_point):
                left = watchdog.run(partial(restore, copy), copy.mount_point)
        except OSError as error:
            raise NbenvError(f"The logs were not all brought to {copy.source}. {watchdog.failure_of(error)}") from error
        if left:
            others = f" and {len(left) - 1} more" if len(left) > 1 else ""
            warn(
                f"{left[0]}{others} stayed on Google Drive, since {copy.source} has the same name already. "
                "Call restore_logs() before anything is logged.",
            )

    def flush(self, storage: ProjectStorage, platform: Platform, leave: Callable[[], None] | None = None) -> None:
        """Waits until Drive has uploaded everything. Only then is `leave` called, which gives the runtime up."""
        if not storage.drive and (storage.drive_fault or storage.blocked) and platform.is_colab:
            warn(f"{storage.paths.project} is not on Google Drive, so flush() cannot keep it.")
        # The user may have saved to Drive from a project that lives elsewhere.
        may_use_drive = is_colab_shell(current_shell()) and not storage.drive_declined
        mount_point = storage.drive or (self.drive.mounted_at() if may_use_drive else None)
        if mount_point is None:
            return
        self.drive.resolve(mount_point)
        try:
            with self.drive.in_use(mount_point):
                watchdog.run(lambda: my_drive(mount_point), mount_point)
        except OSError as error:
            raise NbenvError(f"Nothing was flushed. {watchdog.failure_of(error)}") from error
        self._log_copy(storage)  # an unpickled project's own copy is not among the others until it is asked for
        uncopied = []
        for copy in list(self.logs.copies.values()):
            try:
                self._copy_now(copy)
            except NbenvError as error:  # the checkpoints matter more than a log
                uncopied.append(str(error))
        self.logs.copy_journals(verify=True)
        try:
            with self.logs.paused():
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
        for copy in list(self.logs.copies.values()):
            self._copy_now(copy)

    def _warn_of_no_drive(self, mount_point: Path, cause: str, fix: str) -> None:
        self._on_change()
        warn(
            f"{cause} saving(), sync() and stage() now refuse paths under {mount_point}. Plain writes there "
            f"cannot be intercepted: they would go to this runtime's own disk, and be lost. {fix}",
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

    def _log_copy(self, storage: ProjectStorage) -> LogCopy | None:
        if storage.drive is None or storage.paths.logs.is_relative_to(storage.drive):
            return None
        return self.logs.log_copy(storage.paths.logs, storage.paths.project, storage.drive)

    def copy_logs_after_a_save(self, mount_point: Path) -> None:
        """Starts a copy of the logs, after a save to Drive.

        So that the logs on Drive are as new as what was saved. A child process copies those of its parent.
        """
        projects = {(paths.logs, paths.project) for paths in self.exports.exported}
        if parent := self.exports.parent:
            projects.add((parent.folders["logs"], parent.folders["project"]))
        for logs, project in projects:
            if project.is_relative_to(mount_point) and not logs.is_relative_to(mount_point):
                self.logs.keep_copying(self.logs.log_copy(logs, project, mount_point))
                self.logs.copy_soon()

    def _copy_now(self, copy: LogCopy) -> None:
        self.drive.resolve(copy.project)
        try:
            self.logs.copy_now(copy, verify=True)
        except OSError as error:
            raise NbenvError(f"The logs in {copy.source} were not copied. {watchdog.failure_of(error)}") from error
