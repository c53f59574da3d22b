"""A line under a traceback, for the errors whose cause there is evidence for.

    machine.py     memory, disks and devices
    packages.py    two packages that do not fit each other
    missing.py     a package that an earlier run had
    builds.py      the doctor's known failures, and GPU add-ons

`tracebacks.py`, `demands.py` and `past.py` gather what those go by.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from nbenv._base.log import failing_alone
from nbenv._base.threads import within
from nbenv._doctor.hints.build_hints import build_hint
from nbenv._doctor.hints.machine_hints import machine_hint
from nbenv._doctor.hints.package_hints import package_hint
from nbenv._doctor.hints.tracebacks import causes_of
from nbenv._machine.facts import Facts
from nbenv._machine.report_records import NbenvError

_PACKAGES_SECONDS = 4.0  # a folder on sys.path may be on a Drive that hangs


def hint_for(
    error: BaseException,
    look: Callable[[], Facts],
    *,
    glance: Callable[[], Facts] | None = None,
    journals: Sequence[Path] = (),
    own_ids: Sequence[str] = (),
    env: str | None = "env",
) -> str | None:
    """Words a hint for an error, or for one that led to it, if nbenv recognises it.

    `look` reads the machine afresh, and is called only for an error that needs it. `glance` is a quicker way to what
    a pip line needs. `journals` are the folders of the project's journals, and `own_ids` name this process's own.
    `env` is the user's name for the result of `setup()`, if it has one.
    """
    if isinstance(error, NbenvError):  # it has said its piece
        return None
    look, causes = cache(look), causes_of(error)
    finders: list[Callable[[], str | None]] = [
        lambda: next(filter(None, (machine_hint(each, look, env) for each in causes)), None),
        lambda: within(_PACKAGES_SECONDS, partial(package_hint, causes, glance or look, journals, own_ids)),
        lambda: next(filter(None, (build_hint(each, look) for each in causes)), None),
    ]
    for find in finders:
        with failing_alone("Looking for a hint"):
            if hint := find():
                return hint
    return None
