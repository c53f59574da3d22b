"""The only place that registers with IPython: for its events, and to have the magic loaded on demand."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from nbenv._base.log import failing_alone
from nbenv._machine.hosts.frontends import current_shell

Event = Literal["pre_run_cell", "post_run_cell", "exit"]
Callback = Callable[[Any], None]  # takes IPython's `info` before a cell, and its `result` after


class Hooks:
    """Calls nbenv's callbacks around each cell. Each fails alone, and never shows in the user's cell."""

    def __init__(self) -> None:
        self._callbacks: dict[Event, list[Callback]] = {"pre_run_cell": [], "post_run_cell": [], "exit": []}
        self._shell: Any = None

    def add(self, event: Event, callback: Callback) -> None:
        """Has `callback` called at each such event. Adding one again, or outside IPython, does nothing."""
        shell = current_shell()
        if shell is not None and shell is not self._shell:
            self._shell = shell
            shell.events.register("pre_run_cell", self._before_cell)
            shell.events.register("post_run_cell", self._after_cell)
            if shell.has_trait("exit_now"):
                shell.observe(partial(self._call, "exit"), "exit_now")
        if callback not in self._callbacks[event]:
            self._callbacks[event].append(callback)

    def remove(self, event: Event, callback: Callback) -> None:
        with suppress(ValueError):
            self._callbacks[event].remove(callback)

    def _before_cell(self, info: object) -> None:
        self._call("pre_run_cell", info)

    def _after_cell(self, result: object) -> None:
        self._call("post_run_cell", result)

    def _call(self, event: Event, argument: object) -> None:
        for callback in list(self._callbacks[event]):
            with failing_alone(f"The {event} hook"):
                callback(argument)


def offer_the_magic() -> None:
    """Registers a `%nbenv` that loads the real one when it is used, so that the first cell does not wait for it.

    IPython's own `register_lazy()` works only once, and so not after `%unload_ext`.
    """
    shell = current_shell()
    if shell is None or shell.find_line_magic("nbenv"):
        return
    from IPython.core.magic import needs_local_scope, no_var_expand

    def nbenv(line: str, local_ns: dict[str, Any] | None = None) -> object:
        """Set up a project, or look at this machine. `%nbenv help` lists the commands."""
        shell.extension_manager.load_extension("nbenv")
        return shell.find_line_magic("nbenv")(line, local_ns)

    shell.register_magic_function(no_var_expand(needs_local_scope(nbenv)), "line")
