"""Shows a hint under the traceback of a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from IPython.display import display

from nbenv._base.system import System
from nbenv._doctor.hints.error_hints import hint_for
from nbenv._machine.facts import Facts
from nbenv._machine.hosts.frontends import current_shell, detect_frontend
from nbenv._machine.hosts.platforms import detect_platform
from nbenv._machine.hosts.user_names import find_names
from nbenv._machine.probing import glance
from nbenv._ui import escape, html_page


def show_hint(
    error: BaseException, look: Callable[[], Facts], journals: Sequence[Path], own_ids: Sequence[str]
) -> None:
    """Displays the hint for an error, if it has one.

    `journals` are the folders of the project's journals, and `own_ids` name those that this process has written.
    """
    platform = detect_platform(System())
    quick_look = cache(partial(glance, platform, detect_frontend(System(), current_shell(), platform)))
    if hint := hint_for(error, look, glance=quick_look, journals=journals, own_ids=own_ids, env=find_names().env):
        display({"text/html": html_page.hint_html(hint), "text/plain": escape.printable(f"nbenv: {hint}")}, raw=True)
