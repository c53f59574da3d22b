"""Hints for a package that is not installed, though an earlier run had it or another package requires it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nbenv._base.words import listing, plural
from nbenv._doctor import advice
from nbenv._doctor.pip_commands import pinned
from nbenv._machine.facts import Facts
from nbenv._machine.software.distributions import Distribution, Installed, may_provide, normalise
from nbenv._machine.software.requirements import requirements_of

_MOST_INSTALLED = 20  # with more than this gone, the host's image has changed, and only what was imported matters
_MOST_NAMED = 3
# These come with a framework's build for a GPU. And `nbenv` on PyPI is an unrelated package.
_NEVER_BY_NAME = r"nbenv(-setup)?$|nvidia-|cuda-|.*-cu(da)?\d\d"
_UNPUBLISHED = r"\.dev|\+(?!cpu|cu\d|rocm|xpu)"  # a version that was built from a checkout
_PIN = r"[a-z0-9][a-z0-9-]*==[0-9][\w.+!]*"  # a journal is a file like any other, and this goes into a command


def missing_hint(
    module: str | None,
    asked_for: Sequence[str],
    asker: Distribution | None,
    installed: Installed,
    glance: Callable[[], Facts],
    runs: Callable[[], Sequence[PastRun]],
) -> str | None:
    """Words a hint for a `module` that was not found, or for the packages that a library has `asked_for`."""
    for run in runs() if module or asked_for else ():
        then = run.last_packages()
        gone = [name for name in then.versions if name not in installed.by_name] if then else []
        if then is None or not gone:
            continue
        wanted = [name for name in gone if name in asked_for or (module and _is_behind(name, module, then))]
        if wanted:
            return _had_it(wanted[0], gone, then, glance())
    if module is None or asker is None:
        return None
    for requirement in requirements_of(asker):
        if may_provide(requirement.name, module) and not installed.get(requirement.name):
            wanted_line = f"{normalise(requirement.name)}{requirement.specifier}"
            lacking = f"{asker.name} {asker.version} needs {wanted_line}, which is not installed."
            return f"{lacking} {advice.install(glance(), wanted_line)}"
    return None


def _had_it(wanted: str, gone: Sequence[str], then: Packages, facts: Facts) -> str:
    others = [name for name in gone if name != wanted and not re.match(_NEVER_BY_NAME, name)]
    if len(others) > _MOST_INSTALLED:
        others = [name for name in others if any(_is_behind(name, module, then) for module in then.imported)]
    had = f"An earlier run had {wanted} {then.versions[wanted]}, which is not installed now."
    if others:
        named = others if len(others) <= _MOST_NAMED else [plural(len(others), "other package")]
        had += f" Nor {'is' if len(others) == 1 else 'are'} {listing(named)}."
    own_builds = [n for n in (wanted, *others) if n.startswith("nbenv") or re.search(_UNPUBLISHED, then.versions[n])]
    if versions := {name: then.versions[name] for name in (wanted, *others) if name not in own_builds}:
        line = advice.pip(facts, "install", *pinned(facts, versions))
        had += f" {advice.sentence(advice.online(facts, f'run {line}'))}"
    if own_builds:
        had += f" Install {listing(own_builds)} from where you got {'it' if len(own_builds) == 1 else 'them'}."
    return had


def _is_behind(package: str, module: str, then: Packages) -> bool:
    """Whether a package was the source of a module. A looser likeness will do for a module that the run imported."""
    is_variant = module in then.imported and re.fullmatch(rf"{re.escape(normalise(module))}-\w+", package)
    return may_provide(package, module) or bool(is_variant)


class Packages(NamedTuple):
    versions: Mapping[str, str]
    imported: frozenset[str]


class PastRun:
    """One earlier run's journal, asked about its packages."""

    def __init__(self, lines: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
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


def _packages(entry: Mapping[str, Any]) -> Packages | None:
    with suppress(KeyError, TypeError, AttributeError):
        versions = {name: each for name, each in entry["versions"].items() if re.fullmatch(_PIN, f"{name}=={each}")}
        return Packages({name: str(each) for name, each in versions.items()}, frozenset(entry["imported"]))
    return None
