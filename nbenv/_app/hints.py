"""Shows a hint under the traceback of a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from nbenv._core.facts import Facts


def show_hint(
    error: BaseException, look: Callable[[], Facts], journals: Sequence[Path], own_ids: Sequence[str]
) -> None:
    """Displays the hint for an error, if it has one.

    `journals` are the folders of the project's journals, and `own_ids` name those that this process has written.
    """
    if not isinstance(error, (OSError, RuntimeError)):
        return
    from IPython.display import display

    from nbenv._runs.hints import hint_for
    from nbenv._views import escape, html

    if hint := hint_for(error, look):
        display({"text/html": html.hint_html(hint), "text/plain": escape.printable(f"nbenv: {hint}")}, raw=True)
