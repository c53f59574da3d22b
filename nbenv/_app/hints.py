"""Shows a hint under the traceback of a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from IPython.display import display

from nbenv._app.gathering import glance
from nbenv._core.facts import Facts
from nbenv._core.system import System
from nbenv._hosts.frontends import current_shell, detect_frontend
from nbenv._hosts.platforms import detect_platform
from nbenv._runs.hints import hint_for
from nbenv._views import escape, html

_ENVIRONMENT = "nbenv._app.environment", "Environment"  # by its name, since it imports this file


def show_hint(
    error: BaseException, look: Callable[[], Facts], journals: Sequence[Path], own_ids: Sequence[str]
) -> None:
    """Displays the hint for an error, if it has one.

    `journals` are the folders of the project's journals, and `own_ids` name those that this process has written.
    """
    platform = detect_platform(System())
    quick_look = cache(partial(glance, platform, detect_frontend(System(), current_shell(), platform)))
    if hint := hint_for(error, look, glance=quick_look, journals=journals, own_ids=own_ids, env=_name_of_env()):
        display({"text/html": html.hint_html(hint), "text/plain": escape.printable(f"nbenv: {hint}")}, raw=True)


def _name_of_env() -> str | None:
    """Finds the notebook's variable for the result of `setup()`. IPython's own names for it start with `_`."""
    variables = list(current_shell().user_ns.items())
    names = [name for name, value in variables if (type(value).__module__, type(value).__name__) == _ENVIRONMENT]
    return "env" if "env" in names else next((name for name in reversed(names) if not name.startswith("_")), None)
