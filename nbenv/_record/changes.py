"""What differs between two runs."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbenv._machine.frameworks import FRAMEWORKS
from nbenv._machine.software.conflicts import stale_modules
from nbenv._machine.software.distributions import Installed, normalise, read_installed

_FIRST = ("Python", "image", "accelerator", "driver", *FRAMEWORKS)


def _current_packages() -> dict[str, Any]:
    """Lists every installed version, and what has been imported.

    The versions come from the folders' names: opening 700 files would take too long.
    """
    installed, versions = read_installed(), {}
    for name, found in installed.by_name.items():
        named = found[0].folder.rpartition(".")[0].partition("-")[2].partition("-")[0]
        versions[name] = named if named and len(found) == 1 else installed.version(name)
    modules = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    return {"versions": versions, "imported": sorted(name for name in modules if not name.startswith("_"))}


def packages_in_use(earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """Lists the versions and the imports. A package that was replaced after its import keeps the loaded version.

    `earlier` is what this returned last time.
    """
    installed, packages = read_installed(), _current_packages()
    versions = packages["versions"]
    versions.update({normalise(stale.package): stale.loaded for stale in stale_modules(installed)})
    if earlier:  # not every module states its version
        imported = set(earlier["imported"])
        for name, version in earlier["versions"].items():
            if versions.get(name) != version and _is_imported(name, imported, installed):
                versions[name] = version
    return packages


def _is_imported(name: str, modules: set[str], installed: Installed) -> bool:
    distribution = installed.get(name)
    return name in map(normalise, modules) or bool(distribution and distribution.modules() & modules)


def compare(
    environments: tuple[Mapping[str, Any], Mapping[str, Any]], earlier_packages: Mapping[str, Any] | None
) -> Iterator[tuple[str, str | None, str | None]]:
    """Yields each difference as name, before and after: the machine and frameworks first, then what was imported."""
    before, now = environments
    for name in _FIRST:
        if name in before and name in now and before[name] != now[name]:
            yield name, before[name], now[name]
    if not earlier_packages:
        return
    installed, packages = read_installed(), _current_packages()
    old, new = earlier_packages.get("versions", packages["versions"]), packages["versions"]
    imported = {*earlier_packages.get("imported", ()), *packages["imported"]}
    for name in sorted((old.keys() | new.keys()) - set(map(normalise, FRAMEWORKS))):
        if old.get(name) != new.get(name) and _is_imported(name, imported, installed):
            yield name, old.get(name), new.get(name)
