"""Finds the hint for an error, and shows it under the cell's traceback."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from nbenv._base import escape
from nbenv._base.errors import NbenvError
from nbenv._base.log import failing_alone
from nbenv._base.output import hint_html
from nbenv._base.system import System
from nbenv._base.threads import within
from nbenv._doctor.hints.build_hints import build_hint
from nbenv._doctor.hints.machine_hints import machine_hint
from nbenv._doctor.hints.package_hints import Journal, package_hint
from nbenv._doctor.hints.tracebacks import causes_of
from nbenv._machine.facts import Facts
from nbenv._machine.hosts.frontends import current_shell, detect_frontend, find_names
from nbenv._machine.hosts.platforms import detect_platform
from nbenv._machine.probing import glance

_PACKAGES_SECONDS = 4.0  # a folder on sys.path may be on a Drive that hangs


def hint_for(
    error: BaseException,
    read_facts: Callable[[], Facts],
    *,
    glance: Callable[[], Facts] | None = None,
    past_runs: Callable[[], Sequence[Journal]] = list,
    env: str | None = "env",
) -> str | None:
    """Words a hint for an error, or for one that led to it, if nbenv recognises it.

    `read_facts` reads the machine afresh, and is called only for an error that needs it. `glance` is a quicker
    way to what a pip line needs. `past_runs` reads the project's earlier runs, the newest first.
    `env` is the user's name for the result of `setup()`, if it has one.
    """
    if isinstance(error, NbenvError):  # it has said its piece
        return None
    read_facts, causes = cache(read_facts), causes_of(error)
    finders: list[Callable[[], str | None]] = [
        lambda: next(filter(None, (machine_hint(each, read_facts, env) for each in causes)), None),
        lambda: within(_PACKAGES_SECONDS, partial(package_hint, causes, glance or read_facts, past_runs)),
        lambda: next(filter(None, (build_hint(each, read_facts) for each in causes)), None),
    ]
    for find in finders:
        with failing_alone("Looking for a hint"):
            if hint := find():
                return hint
    return None


def show_hint(
    error: BaseException, read_facts: Callable[[], Facts], past_runs: Callable[[], Sequence[Journal]]
) -> None:
    """Displays the hint for an error, if it has one."""
    from IPython.display import display

    platform = detect_platform(System())
    quick_facts = cache(partial(glance, platform, detect_frontend(System(), current_shell(), platform)))
    if hint := hint_for(error, read_facts, glance=quick_facts, past_runs=past_runs, env=find_names().env):
        display({"text/html": hint_html(hint), "text/plain": escape.printable(f"nbenv: {hint}")}, raw=True)
