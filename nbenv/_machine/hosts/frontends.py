"""What shows this process's output, and so what kind of output it can show."""

import os
import re
import sys
import traceback
from typing import Any

from nbenv._base.system import System
from nbenv._machine.facts import Frontend, Names, Platform

COLAB = Frontend("colab", "Colab", "widget")
JUPYTER = Frontend("jupyter", "Jupyter", "widget")
VSCODE = Frontend("vscode", "VS Code", "widget")
VOILA = Frontend("voila", "Voila", "widget")
DATABRICKS = Frontend("databricks", "Databricks", "widget")
BATCH = Frontend("batch", "Batch run", "html")
MARIMO = Frontend("marimo", "marimo", "html", has_magics=False)
IPYTHON = Frontend("ipython", "IPython", "text")
SPYDER = Frontend("spyder", "Spyder", "text")
PYCHARM = Frontend("pycharm", "PyCharm", "text")
SCRIPT = Frontend("script", "Local", "text", has_magics=False)
FRONTENDS = (COLAB, JUPYTER, VSCODE, VOILA, DATABRICKS, BATCH, MARIMO, IPYTHON, SPYDER, PYCHARM, SCRIPT)

# VS Code makes the name of a remote session unique, with UUIDs after the notebook's own name.
_VSCODE_SUFFIX = r"(-jvsc)?-([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})+(?=\.ipynb$)"
_BY_SHELL_CLASS = {"SpyderShell": SPYDER, "PyDevTerminalInteractiveShell": PYCHARM, "DatabricksShell": DATABRICKS}

_ENVIRONMENT = "nbenv._environment", "Environment"  # by its name, since it imports this file


def frontend_label(name: str) -> str:
    return next((frontend.label for frontend in FRONTENDS if frontend.name == name), name)


def current_shell() -> Any:
    """The running IPython shell, if this process owns one. Never imports IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    # A forked worker inherits the kernel's objects, but must not talk over its sockets.
    session = getattr(getattr(shell, "kernel", None), "session", None)
    return shell if getattr(session, "pid", os.getpid()) == os.getpid() else None


def current_execution() -> object:
    """Identifies the present run of a cell. Returns None outside IPython."""
    shell = current_shell()
    # The count alone stands still for a request that is kept out of the history.
    return shell and (shell.execution_count, _request(shell).get("header", {}).get("msg_id"))


def current_cell_id() -> str | None:
    """Identifies the present cell across its runs, where the front end tells."""
    metadata = _request(current_shell()).get("metadata", {})
    cell_id: str | None = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return cell_id


def current_cell_source() -> str:
    """The text of the present cell. It is empty outside IPython."""
    shell = current_shell()
    return str(_request(shell).get("content", {}).get("code") or "".join(typed_cells()[-1:]))


def typed_cells() -> list[str]:
    """The text of each cell that this kernel has run."""
    history = getattr(current_shell(), "history_manager", None)
    return list(history.input_hist_raw) if history else []


def current_notebook() -> str | None:
    """The path of this kernel's notebook, where the front end tells. After a rename it may be the old one."""
    shell = current_shell()
    if not hasattr(shell, "kernel"):  # a script or a terminal only inherits the variable
        return None
    path = str(shell.user_ns.get("__vsc_ipynb_file__") or _without_vscode_suffix(System().env("JPY_SESSION_NAME")))
    is_made_up = os.path.basename(path).startswith("__notebook")  # by Kaggle
    return path if path.endswith(".ipynb") and not is_made_up else None


def _without_vscode_suffix(session: str) -> str:
    return re.sub(_VSCODE_SUFFIX, "", session) if session.count("-") >= 5 else session


def _request(shell: Any) -> dict[str, Any]:
    return getattr(shell, "parent_header", None) or {}


def is_colab_shell(shell: Any) -> bool:
    return any(cls.__module__.startswith("google.colab") for cls in type(shell).__mro__)


def detect_frontend(system: System, shell: Any, platform: Platform) -> Frontend:
    if _in_marimo():
        return MARIMO
    if shell is None:
        return PYCHARM._replace(has_magics=False) if system.env("PYCHARM_HOSTED") else SCRIPT
    for cls in type(shell).__mro__:
        if cls.__name__ in _BY_SHELL_CLASS:
            return _BY_SHELL_CLASS[cls.__name__]
    kernel = getattr(shell, "kernel", None)
    if kernel is None:
        return IPYTHON
    if system.env("SERVER_SOFTWARE").startswith("voila") or system.env("VOILA_PREHEAT") == "True":
        return VOILA
    # papermill and nbclient set no variable. They differ from a person in refusing to answer input().
    if getattr(kernel, "_allow_stdin", True) is False or system.env("KAGGLE_KERNEL_RUN_TYPE") == "Batch":
        return BATCH
    session = system.env("JPY_SESSION_NAME")
    if "__vsc_ipynb_file__" in shell.user_ns or "-jvsc-" in session or session != _without_vscode_suffix(session):
        return VSCODE
    return COLAB if platform.is_colab and is_colab_shell(shell) else JUPYTER


def _in_marimo() -> bool:
    running_in_notebook = getattr(sys.modules.get("marimo"), "running_in_notebook", None)
    return bool(running_in_notebook and running_in_notebook())


def is_called_from(module: str, *functions: str) -> bool:
    """Whether one of these functions of a module is on the stack.

    IPython does not say why it is calling, but its frames are on the stack.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module for frame in frames)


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
