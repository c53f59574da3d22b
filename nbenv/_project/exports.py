"""Hands a project's folders to child processes, through the environment."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from nbenv._machine.facts import ProjectStorage
from nbenv._machine.report_records import Paths

VARIABLES = {
    "project": "NBENV_PROJECT_DIR",
    "data": "NBENV_DATA_DIR",
    "model": "NBENV_MODEL_DIR",
    "logs": "NBENV_LOG_DIR",
}
# What a child needs beyond the folders. Private: its content may change with any release.
_CONTEXT = "_NBENV_PARENT"


class Parent(NamedTuple):
    name: str | None
    root: Path
    root_variable: str  # NBENV_ROOT as the parent saw it
    temporary: bool
    drive_declined: bool
    folders: dict[str, Path]


def as_parent(storage: ProjectStorage) -> Parent:
    folders = {role: getattr(storage.paths, role) for role in VARIABLES}
    root_variable = os.environ.get("NBENV_ROOT", "")
    return Parent(storage.name, storage.paths.root, root_variable, storage.temporary, storage.drive_declined, folders)


class Exports:
    """The projects that this process has set up, and the one that it inherited."""

    def __init__(self, earlier: Iterable[Paths] = ()) -> None:
        self.parent = _read_parent()  # now, since exporting overwrites it
        self.exported = set(earlier)

    def export(self, paths: Paths, name: str | None, *, temporary: bool, drive_declined: bool) -> None:
        self.exported.add(paths)
        os.environ.update({variable: str(getattr(paths, role)) for role, variable in VARIABLES.items()})
        context = [os.getpid(), name, str(paths.root), os.environ.get("NBENV_ROOT", ""), temporary, drive_declined]
        os.environ[_CONTEXT] = json.dumps(context)

    def known_folders(self) -> set[Path]:
        """The folders of all those projects, and where their logs are copied."""
        folders = {getattr(paths, role) for paths in self.exported for role in (*VARIABLES, "root", "scratch")}
        if self.parent:
            folders |= {self.parent.root, *self.parent.folders.values()}
        return folders | {project / "logs" for project in self._projects()}

    def model_folders(self) -> set[Path]:
        return {project / "model" for project in self._projects()}

    def _projects(self) -> set[Path]:
        inherited = {self.parent.folders["project"]} if self.parent else set()
        return inherited | {paths.project for paths in self.exported}


def _read_parent() -> Parent | None:
    try:
        pid, name, root, root_variable, temporary, drive_declined = json.loads(os.environ[_CONTEXT])
        folders = {role: Path(os.environ[variable]) for role, variable in VARIABLES.items()}
        found = Parent(name, Path(root), root_variable, temporary, drive_declined, folders)
    except (KeyError, TypeError, ValueError):
        return None
    usable = pid != os.getpid() and all(folder.is_absolute() for folder in folders.values())
    return found if usable else None
