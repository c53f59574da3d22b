"""Version numbers, including the ones that vendors make up."""

from __future__ import annotations

import operator
import re

from packaging.specifiers import SpecifierSet
from packaging.version import Version


def release(version: str | None) -> tuple[int, ...]:
    """The leading numbers: (2, 5, 0) of `2.5.0a0+872d972.nv24.08`. Empty if there are none."""
    numbers = re.match(r"\s*v?([0-9]{1,20}(?:\.[0-9]{1,20})*)", version or "")
    return tuple(map(int, numbers[1].split("."))) if numbers else ()


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def satisfies(version: str, specifier: str) -> bool | None:
    """Whether an installed version meets a specifier such as `>=2.4,<3`. None if either cannot be read."""
    if _is_within_bounds(version, specifier):
        return True
    for spelling in (version, dotted(release(version))):
        try:
            return SpecifierSet(specifier).contains(Version(spelling), prereleases=True)
        except ValueError:
            continue
    return None


def _is_within_bounds(version: str, specifier: str) -> bool:
    """Whether a final release meets plain bounds, as in a sound install. Anything else is for `packaging.specifiers`.

    Importing that would add about a twentieth to the first cell.
    """
    comparisons = {">=": operator.ge, "<=": operator.le, "<": operator.lt, "==": operator.eq}
    try:
        found = Version(version)
        for clause in specifier.split(","):
            bound = clause.lstrip("<>=")
            if "+" in bound or not comparisons[clause.removesuffix(bound)](found, Version(bound)):
                return False
    except (KeyError, ValueError):
        return False
    return not found.is_prerelease
