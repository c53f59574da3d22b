"""Finds the hint for an error, and shows it under the cell's traceback."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from nbenv._base import escape
from nbenv._base.errors import NbenvError
from nbenv._base.log import failing_alone
from nbenv._base.output import hint_html
from nbenv._base.system import System
from nbenv._base.threads import within
from nbenv._doctor.hints.build_hints import build_hint
from nbenv._doctor.hints.change_hints import Cells, change_hint
from nbenv._doctor.hints.file_hints import file_hint
from nbenv._doctor.hints.machine_hints import machine_hint
from nbenv._doctor.hints.package_hints import package_hint
from nbenv._doctor.hints.past_runs import Journal
from nbenv._doctor.hints.tracebacks import causes_of
from nbenv._doctor.hints.worker_hints import worker_hint
from nbenv._machine.facts import Facts
from nbenv._machine.hosts.frontends import current_shell, detect_frontend, find_names
from nbenv._machine.hosts.platforms import detect_platform
from nbenv._machine.probing import glance

_PACKAGES_SECONDS = 4.0  # a folder on sys.path may be on a Drive that hangs
_FILE_SECONDS = 1.0


class Recorded(NamedTuple):
    """What the run record can tell. It reads a file only when it is asked."""

    cells: Cells = ()  # this kernel's, with the failed one last
    past_runs: Callable[[str], Sequence[Journal]] = lambda pattern: ()  # that have this pattern, the newest first
    last_success: Callable[[str], Journal] = lambda code: ()  # the latest run in which a cell worked, by its checksum
    has_seen_a_kill: Callable[[], bool] = lambda: False  # for lack of RAM, during the failed cell


_NOTHING = Recorded()


def hint_for(
    error: BaseException,
    read_facts: Callable[[], Facts],
    *,
    glance: Callable[[], Facts] | None = None,
    recorded: Recorded = _NOTHING,
    env: str | None = "env",
) -> str | None:
    """Words a hint for an error, or for one that led to it, if nbenv recognises it.

    `read_facts` reads the machine afresh, and is called only for an error that needs it. `glance` is a quicker
    way to what a pip line needs. `env` is the user's name for the result of `setup()`, if it has one.
    """
    if isinstance(error, NbenvError):  # it has said its piece
        return None
    read_facts, causes = cache(read_facts), causes_of(error)
    glance = glance or read_facts
    # The surest evidence comes first.
    finders: list[Callable[[], str | None]] = [
        lambda: next(filter(None, (machine_hint(each, read_facts, env) for each in causes)), None),
        lambda: worker_hint(causes, read_facts, recorded.has_seen_a_kill),
        lambda: within(_FILE_SECONDS, partial(file_hint, causes)),
        lambda: within(_PACKAGES_SECONDS, partial(package_hint, causes, glance, recorded.past_runs)),
        lambda: next(filter(None, (build_hint(each, read_facts) for each in causes)), None),
        lambda: within(_PACKAGES_SECONDS, partial(change_hint, causes, glance, recorded.cells, recorded.last_success)),
    ]
    for find in finders:
        with failing_alone("Looking for a hint"):
            if hint := find():
                return hint
    return None


def show_hint(error: BaseException, read_facts: Callable[[], Facts], recorded: Recorded) -> None:
    """Displays the hint for an error, if it has one."""
    from IPython.display import display

    platform = detect_platform(System())
    quick_facts = cache(partial(glance, platform, detect_frontend(System(), current_shell(), platform)))
    if hint := hint_for(error, read_facts, glance=quick_facts, recorded=recorded, env=find_names().env):
        display({"text/html": hint_html(hint), "text/plain": escape.printable(f"nbenv: {hint}")}, raw=True)
