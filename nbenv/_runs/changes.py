"""What differs between two runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbenv._core.frameworks import FRAMEWORKS
from nbenv._software.distributions import normalise, read_installed

_FIRST = ("Python", "image", "accelerator", "driver", *FRAMEWORKS)


def current_packages() -> dict[str, Any]:
    """Lists every installed version, and what has been imported.

    The versions come from the folders' names: opening 700 files would take too long.
    """
    installed, versions = read_installed(), {}
    for name, found in installed.by_name.items():
        named = found[0].folder.rpartition(".")[0].partition("-")[2].partition("-")[0]
        versions[name] = named if named and len(found) == 1 else installed.version(name)
    modules = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    return {"versions": versions, "imported": sorted(name for name in modules if not name.startswith("_"))}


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
    installed, packages = read_installed(), current_packages()
    old, new = earlier_packages["versions"], packages["versions"]
    imported = {*earlier_packages["imported"], *packages["imported"]}
    imported_names = set(map(normalise, imported))
    for name in sorted((old.keys() | new.keys()) - set(map(normalise, FRAMEWORKS))):
        if old.get(name) != new.get(name):
            distribution = installed.get(name)
            if name in imported_names or (distribution and distribution.modules() & imported):
                yield name, old.get(name), new.get(name)
