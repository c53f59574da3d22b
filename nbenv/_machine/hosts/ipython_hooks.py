"""The only place that registers with IPython's events."""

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
