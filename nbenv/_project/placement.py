"""Chooses a project's folders and makes them, falling back loudly where the user did not insist."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nbenv._base.errors import NbenvError
from nbenv._base.system import System
from nbenv._base.threads import within
from nbenv._base.words import Say
from nbenv._machine.facts import DriveFault, Platform, ProjectStorage, Request
from nbenv._project.drive import mounting
from nbenv._project.drive.google_drive import MOUNT_POINT, Drive, why_not_shown
from nbenv._project.exports import Parent
from nbenv._project.folders import Blocked, are_blocked, make_folders, temporary_folder, working_directory
from nbenv._project.logs.local_logs import claim
from nbenv._project.saving.swap import recover_noted
from nbenv._project.survey import spare_root, survey

DRIVE_ROOT = "Colab Notebooks"
UNNAMED = PurePosixPath("my-project")


class Layout(NamedTuple):
    root: Path
    folders: dict[str, Path]  # project, data, model, logs
    drive: Path | None = None
    temporary: bool = False
    hints: tuple[str, ...] = ()


class Placement:
    """One attempt to give a request its folders."""

    def __init__(self, request: Request, platform: Platform, drive: Drive, say: Say) -> None:
        self.request, self.platform, self.drive, self.say = request, platform, drive, say
        self.system = System()
        self.drive_fault: DriveFault | None = None
        self.blocked: str | None = None

    def make(self, parent: Parent | None) -> ProjectStorage:
        request = self.request
        inherited = self._inherit(parent) if parent else None
        layout = wanted = inherited or self._on_drive() or self._off_drive()
        try:
            storage = self._make(layout)
        except Blocked as blocked:
            layout, inherited = self._fall_back(layout, blocked), None
            storage = self._make_last_resort(layout)
        name, declined = str(request.name) if request.name else None, request.drive is False
        if parent and inherited:
            name, declined = parent.name, declined or parent.drive_declined
        return storage._replace(
            name=name,
            drive=layout.drive,
            drive_fault=self.drive_fault,
            drive_declined=declined,
            blocked=self.blocked,
            blocked_folders=self._visibly_blocked(wanted) if layout is not wanted else None,
            spare_root=self._spare_root(wanted.root) if self.blocked else None,
            inherited=inherited is not None,
            hints=layout.hints,
        )

    def _visibly_blocked(self, layout: Layout) -> dict[str, Path] | None:
        with suppress(OSError):
            return layout.folders if within(1.0, lambda: are_blocked(layout.folders)) else None
        return None

    def _spare_root(self, instead_of: Path) -> Path | None:
        with suppress(OSError):
            return within(2.0, lambda: spare_root(self.platform, instead_of, self.system))
        return None

    def _inherit(self, parent: Parent) -> Layout | None:
        """The parent's folders, unless this call asks for others or the parent's Drive has gone."""
        request = self.request
        if request.root_is_argument:
            same_root = request.root == parent.root
        else:
            same_root = self.system.env("NBENV_ROOT") == parent.root_variable
        if not same_root or (request.name and str(request.name) != parent.name):
            return None
        located = self._locate(parent.folders["project"])
        if request.drive is (located is None):  # drive=True off Drive, or drive=False on it
            return None
        if located and not self._connect(located[0]):
            return None
        folders = dict(parent.folders)
        if request.model:
            folders["model"] = folders["project"] / "model" / request.model
        return Layout(parent.root, folders, located and located[0], parent.temporary)

    def _on_drive(self) -> Layout | None:
        request = self.request
        located = self._locate(request.root / (request.name or "")) if request.root else None
        self._refuse_contradictions(root_is_on_drive=located is not None)
        if not self.platform.is_colab or request.drive is False or (request.root and not located):
            return None
        my_drive = self._connect(located[0] if located else MOUNT_POINT)
        if my_drive is None:
            return None
        mount_point, name, hints = my_drive.parent, request.name, []
        if request.root is None:
            root = my_drive / DRIVE_ROOT
            if name is None:
                name = UNNAMED
                hints.append('Name the project, as in `nbenv.setup("mnist")`, to give it folders of its own.')
        else:
            root = request.root
            # A second mount would break the first, so a path under another mount point follows Drive.
            root_located = self._locate(root)
            if root_located and root_located[0] != mount_point:
                root = mount_point / root_located[1]
                hints.append(f"Google Drive is already mounted at {mount_point}, so the root is there.")
        folders = self._folders(root, name)
        with suppress(Blocked):  # with no local disk at all, the logs stay with the project
            folders["logs"] = claim(name or folders["project"].name, folders["project"], self.system)
        return Layout(root, folders, mount_point, hints=tuple(hints))

    def _off_drive(self) -> Layout:
        request = self.request
        chosen = None if self.drive_fault else request.root
        default = self.platform.default_root
        root = chosen or (Path(default) if default else working_directory())
        if root is None:
            self.blocked = "The working directory has been deleted."
            return self._temporary(Path("deleted"))
        return Layout(root, self._folders(root, request.name))

    def _refuse_contradictions(self, *, root_is_on_drive: bool) -> None:
        request = self.request
        if request.drive is True and not self.platform.is_colab:
            raise NbenvError(
                f"drive=True needs Colab, and this platform is {self.platform.name!r}. "
                "Use drive='auto', or give a folder that Google Drive for desktop syncs as root=."
            )
        if request.root and request.drive is (not root_is_on_drive):
            raise NbenvError(
                f"{request.root} ({request.root_source}) is {'' if root_is_on_drive else 'not '}on Google "
                f"Drive, but drive={request.drive}. Change one of the two."
            )

    def _locate(self, path: Path) -> tuple[Path, Path] | None:
        # Only another mount than Drive can hang this. Making the folders will then say so.
        with suppress(TimeoutError):
            return within(2.0, lambda: self.drive.locate(path)) if self.platform.is_colab else None
        return None

    def _connect(self, mount_point: Path) -> Path | None:
        if self.drive_fault:  # one attempt, and one wait, for each setup()
            return None
        try:
            return mounting.connect(self.drive, mount_point, self.say, " drive=False skips this.")
        except mounting.DriveUnavailable as failure:
            if self.request.drive is True:
                raise NbenvError(str(failure)) from failure.__cause__
            self.drive_fault = failure.fault
            return None

    def _folders(self, root: Path, name: PurePosixPath | None) -> dict[str, Path]:
        project = root if name is None or _is_named_working_directory(root, name) else root / name
        model = project / "model" / (self.request.model or "")
        return {"project": project, "data": project / "data", "model": model, "logs": project / "logs"}

    def _make(self, layout: Layout) -> ProjectStorage:
        folders = layout.folders

        def make() -> ProjectStorage:
            if self.platform.is_colab:
                for role in ("project", "data", "model"):
                    folder = folders[role]
                    located = self.drive.locate(folder)
                    if located and located[0] != self.drive.mounted_at():
                        raise Blocked(f"{folder} is where Google Drive gets mounted, and Drive is not there now.")
            project, mount_point = folders["project"], layout.drive
            if mount_point and project.is_relative_to(mount_point) and (why := why_not_shown(mount_point, project)):
                raise Blocked(why)
            scratch = temporary_folder("scratch", folders["project"], self.system)
            # A data folder is often a link to a shared dataset that nobody may change.
            make_folders([folders["model"], folders["logs"]], readable=[folders["data"]])
            _recover_killed_saves(folders["project"] / "model", self.system)
            everything = {**folders, "scratch": scratch}
            return survey(
                layout.root, everything, self.platform, self.system, temporary=layout.temporary, with_caches=False
            )

        def announce() -> None:
            self.say(f"nbenv: waiting up to {Drive.ANSWER_SECONDS:.0f} s for {folders['project']}...")

        try:
            return within(Drive.ANSWER_SECONDS, make, announce)
        except TimeoutError as error:
            raise Blocked(f"{folders['project']} cannot be reached: {error}.") from None

    def _fall_back(self, layout: Layout, blocked: Blocked) -> Layout:
        request = self.request
        if request.drive is True or (request.root and not self.drive_fault):
            source = request.root_source if request.root else "drive=True"
            spare = self._spare_root(layout.root)
            example = f", such as root={str(spare)!r}" if spare else ""
            raise NbenvError(f"{blocked} Choose another place than {source} did{example}.") from None
        self.blocked = str(blocked)
        return self._temporary(layout.root)

    def _temporary(self, instead_of: Path) -> Layout:
        try:
            root = temporary_folder("projects", instead_of, self.system)
        except Blocked as blocked:
            raise self._nowhere(blocked) from None
        return Layout(root, self._folders(root, self.request.name), temporary=True)

    def _make_last_resort(self, layout: Layout) -> ProjectStorage:
        try:
            return self._make(layout)
        except Blocked as blocked:
            raise self._nowhere(blocked) from None

    def _nowhere(self, blocked: Blocked) -> NbenvError:
        return NbenvError(f"{self.blocked} No temporary folder works either: {blocked} Set TMPDIR to one that does.")


def likely_folders(project: str | None, platform: Platform, drive: Drive) -> list[Path]:
    """Where a project with this name, or in this folder, may lie already. Nothing is made or mounted."""
    roots = [Path(os.path.expanduser(root)) for root in (os.environ.get("NBENV_ROOT"), platform.default_root) if root]
    if mount_point := drive.mounted_at():
        roots.insert(0, mount_point / "MyDrive" / DRIVE_ROOT)
    if project is None:
        inherited = os.environ.get("NBENV_PROJECT_DIR")
        return [Path(inherited)] if inherited else list(dict.fromkeys([Path.cwd(), *roots]))
    folders = [root / os.path.expanduser(project) for root in (*roots, Path.cwd())]
    if _is_named_working_directory(Path.cwd(), PurePosixPath(project)):
        folders.append(Path.cwd())
    return list(dict.fromkeys(folders))


def _recover_killed_saves(model: Path, system: System) -> None:
    """Puts back what killed saves had moved aside, before the user looks for a checkpoint."""
    if any(name.startswith(".nbenv-") for name in system.listdir(str(model))):
        recover_noted(model)


def _is_named_working_directory(root: Path, name: PurePosixPath) -> bool:
    if root.parts[-len(name.parts) :] != name.parts:
        return False
    return working_directory() in (root, Path(os.path.realpath(root)))
