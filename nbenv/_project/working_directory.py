"""`setup(chdir=True)`: the project as the working directory, and as a place to import from."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbenv._project.folders import working_directory


class WorkingDirectory:
    """Remembers where a project was entered from, so that the next `setup()` does not nest inside it."""

    def __init__(self) -> None:
        self._entered: Path | None = None
        self._came_from: Path | None = None
        self._first_left: Path | None = None  # usually the notebook's own folder

    def enter(self, project: Path, *, is_on_drive: bool) -> None:
        """Makes the project the working directory, and its modules importable.

        The place of a project on Drive does not depend on the working directory.
        """
        came_from = self._origin()
        self._first_left = self._first_left or came_from
        if self._entered and str(self._entered) in sys.path:
            sys.path.remove(str(self._entered))
        os.chdir(project)
        self._entered, self._came_from = project, None if is_on_drive else came_from
        # After the standard library, which a project's `random.py` would otherwise break.
        index = next((n for n, entry in enumerate(sys.path) if str(entry).endswith("-packages")), len(sys.path))
        sys.path.insert(index, str(project))
        importlib.invalidate_caches()

    def users_own(self) -> list[Path]:
        """Lists the working directory, and those that projects were entered from."""
        return [folder for folder in (working_directory(), self._came_from, self._first_left) if folder]

    @contextmanager
    def as_before_entering(self) -> Iterator[None]:
        origin = self._origin() if self._came_from else None
        if origin is None or origin != self._came_from or not origin.is_dir():
            yield
            return
        here = working_directory() or self._entered
        os.chdir(origin)
        try:
            yield
        finally:
            with suppress(OSError):
                os.chdir(here or origin)

    def _origin(self) -> Path | None:
        """Where the user would be, had no project been entered."""
        with suppress(OSError):
            here = Path.cwd()
            is_inside = self._came_from and self._entered and here.is_relative_to(os.path.realpath(self._entered))
            return self._came_from if is_inside else here
        return self._came_from
