"""What one installed package requires of any other. The first cell reads only a few, in `pins.py`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from packaging.requirements import Requirement

from nbenv._machine.software.distributions import Distribution, normalise
from nbenv._machine.software.pins import is_unmet

_FOR_ITS_DEVELOPERS = r"dev|test|doc|lint|quality|ci|benchmark|example|build|typ(e|ing)|min"


def requirements_of(package: Distribution, extra: str = "") -> Iterator[Requirement]:
    """Yields the requirements that apply on this machine, with those of one extra."""
    return _applying(package.requirements(), extra)


def unmet_by(needed: Distribution, package: Distribution) -> str | None:
    """The specifier that a package has for another, if the installed version does not meet it.

    An optional requirement counts too, since a package that fails with another was using it.
    """
    name = normalise(needed.name)
    lines = [line for line in package.requirements() if normalise(re.split(r"[^\w.-]", line)[0]) == name]
    extras = re.findall(r"""extra == ['"](.*?)['"]""", " ".join(lines))
    for extra in ("", *(each for each in extras if not re.search(rf"(^|[-_])({_FOR_ITS_DEVELOPERS})", each))):
        if specifier := ",".join(
            dict.fromkeys(str(each.specifier) for each in _applying(lines, extra) if each.specifier)
        ):
            if is_unmet(needed.version or "", specifier):
                return specifier
            if not extra:
                return None
    return None


def _applying(lines: list[str], extra: str) -> Iterator[Requirement]:
    for line in lines:
        with suppress(ValueError):
            requirement = Requirement(line)
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                yield requirement
