"""Finds what the notebook calls things, so that advice can be a line that runs."""

from __future__ import annotations

import sys

from nbenv._machine.facts import Names
from nbenv._machine.hosts.frontends import current_shell

_ENVIRONMENT = "nbenv._environment", "Environment"  # by its name, since it imports this file


def find_names(project: object = None) -> Names:
    """Looks for the result of this project's `setup()`, or of any. Outside IPython it gives the usual names."""
    shell = current_shell()
    if shell is None:
        return Names()
    variables = dict(shell.user_ns)
    names = [
        name
        for name, value in variables.items()
        if (type(value).__module__, type(value).__name__) == _ENVIRONMENT
        and not name.startswith("_")  # as IPython's own names for a cell's result do
        and project in (None, value._project)
    ]
    env = "env" if "env" in names else names[-1] if names else None
    return Names(env, has_nbenv=variables.get("nbenv") is sys.modules["nbenv"])
