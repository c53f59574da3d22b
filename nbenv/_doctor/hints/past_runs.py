"""What the journal of an earlier run tells of its packages and cells, and the way back to those packages."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nbenv._doctor import advice
from nbenv._doctor.pip_commands import pinned
from nbenv._machine.facts import Facts
from nbenv._machine.software.requirements import TORCH_DOMAINS

# These come with a framework's build for a GPU. And `nbenv` on PyPI is an unrelated package.
NEVER_BY_NAME = r"nbenv(-setup)?$|nvidia-|cuda-|.*-cu(da)?\d\d"
UNPUBLISHED = r"\.dev|\+(?!cpu|cu\d|rocm|xpu)"  # a version that was built from a checkout
_PIN = r"[a-z0-9][a-z0-9-]*==[0-9][\w.+!]*"  # a journal is a file like any other, and this goes into a command

Journal = Sequence[tuple[str, Mapping[str, Any]]]  # the kind and the content of each line


class Packages(NamedTuple):
    versions: Mapping[str, str]
    imported: frozenset[str]

    def way_back(self, facts: Facts, names: Sequence[str]) -> str:
        """Words the install of these packages at their versions of then, as a clause."""
        along = TORCH_DOMAINS if "torch" in names else ()  # these are compiled for one release of it
        versions = {name: self.versions[name] for name in (*names, *along) if name in self.versions}
        return advice.run_install(facts, *pinned(facts, versions))


class PastRun:
    """One earlier run's journal, asked about its packages and its cells."""

    def __init__(self, lines: Journal) -> None:
        self._lines = lines

    @property
    def started(self) -> float:
        return float(self._lines[0][1].get("started", 0))

    @property
    def python(self) -> str | None:
        version: str | None = self._lines[0][1].get("environment", {}).get("Python")
        return version

    def cells_that_worked(self) -> list[Mapping[str, Any]]:
        return [entry for kind, entry in self._lines if kind == "cell" and entry.get("status") == "ok"]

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


def _packages(entry: Mapping[str, Any]) -> Packages | None:
    with suppress(KeyError, TypeError, AttributeError):
        versions = {name: each for name, each in entry["versions"].items() if re.fullmatch(_PIN, f"{name}=={each}")}
        return Packages({name: str(each) for name, each in versions.items()}, frozenset(entry["imported"]))
    return None
