"""Version numbers, including the ones that vendors make up."""

import re


def release(version: str | None) -> tuple[int, ...]:
    """The leading numbers: (2, 5, 0) of `2.5.0a0+872d972.nv24.08`. Empty if there are none."""
    numbers = re.match(r"\s*v?([0-9]{1,20}(?:\.[0-9]{1,20})*)", version or "")
    return tuple(map(int, numbers[1].split("."))) if numbers else ()


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def satisfies(version: str, specifier: str) -> bool | None:
    """Whether an installed version meets a specifier such as `>=2.4,<3`. None if either cannot be read."""
    # Here, so that a half-upgraded `packaging` costs one probe, and not the report that could tell of it.
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    for spelling in (version, dotted(release(version))):
        try:
            return SpecifierSet(specifier).contains(Version(spelling), prereleases=True)
        except ValueError:
            continue
    return None
