"""What earlier runs had installed, from their journals."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nbenv._base.log import failing_alone
from nbenv._base.threads import stop_if_abandoned, within
from nbenv._record import journal

_MOST_RUNS = 10
_SECONDS = 2.0  # the journals may be on a slow Drive
_PIN = r"[a-z0-9][a-z0-9-]*==[0-9][\w.+!]*"  # a journal is a file like any other, and this goes into a command


class Packages(NamedTuple):
    versions: Mapping[str, str]
    imported: frozenset[str]


class PastRun:
    """One earlier run's journal, asked about its packages."""

    def __init__(self, lines: Sequence[journal.Line]) -> None:
        self._lines = lines

    def last_packages(self) -> Packages | None:
        return next((_packages(entry) for kind, entry in reversed(self._lines) if kind == "packages"), None)

    def packages_when_it_worked(self, module: str) -> Packages | None:
        """What was installed when this run imported a module. None if it did not, or may have failed in that.

        A failed import leaves parts of the module behind, and the journal has no errors of quick cells. So the cells
        around the import must have ended well, and so must the last one that did more than install.
        """
        found, has_failed, is_in_a_cell, ended_well = None, False, False, True
        for kind, entry in self._lines:
            if kind == "packages" and found is None:
                packages = _packages(entry)
                found = packages if packages and module in packages.imported else None
                has_failed = has_failed and found is not None
            elif kind == "start" and found is None:
                is_in_a_cell = True
            elif kind == "cell":
                is_error, source = entry.get("status") == "error", str(entry.get("source"))
                has_failed |= is_error and (found is None or is_in_a_cell or module in source)
                ended_well = ended_well if source.startswith(("%pip", "!")) else not is_error
                is_in_a_cell = False
            elif kind == "error":
                ended_well = False
        return found if ended_well and not has_failed else None


def read_past_runs(folders: Sequence[Path], own_ids: Sequence[str]) -> list[PastRun]:
    """Reads the latest runs, the newest first, as far as that can be done in time."""
    runs: list[PastRun] = []

    def read() -> None:
        paths = [path for run_id, path in journal.find_runs(folders).items() if run_id not in own_ids]
        for path in reversed(paths[-_MOST_RUNS:]):
            stop_if_abandoned()
            runs.append(PastRun(journal.read(path)))

    with failing_alone("Reading the earlier runs"):
        within(_SECONDS, read)
    return list(runs)


def _packages(entry: Mapping[str, Any]) -> Packages | None:
    with suppress(KeyError, TypeError, AttributeError):
        versions = {name: each for name, each in entry["versions"].items() if re.fullmatch(_PIN, f"{name}=={each}")}
        return Packages({name: str(each) for name, each in versions.items()}, frozenset(entry["imported"]))
    return None
