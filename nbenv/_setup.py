"""The first cell."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from nbenv._base.system import System
from nbenv._base.words import listing
from nbenv._environment import Environment
from nbenv._machine.devices.launchers import is_first
from nbenv._machine.frameworks import CHOICES, FRAMEWORKS
from nbenv._machine.hosts.frontends import current_shell
from nbenv._machine.hosts.platforms import detect_platform
from nbenv._machine.report_records import NbenvError
from nbenv._project.request import read_request
from nbenv._session import current_session
from nbenv._ui import text_page
from nbenv._ui.panel import show_panel

T = TypeVar("T")
Folder = str | os.PathLike[str]

FRAMEWORK_NAMES = {word: name for name in CHOICES for word in (name, *FRAMEWORKS[name].aliases)}
_FRAMEWORKS: dict[str | None, str | None] = dict([*FRAMEWORK_NAMES.items(), (None, None)])
ACCELERATORS = {"auto": "auto", "fastest": "auto", "gpu": "gpu", "tpu": "tpu", "cpu": "cpu"} | {
    backend: backend for backend in ("cuda", "mps", "xla")
}
_DRIVE: dict[object, bool | Literal["auto"]] = {"auto": "auto", True: True, False: False}
_CACHE = {"project": "project", "scratch": "scratch", None: None}
_YES_OR_NO = {True: True, False: False}
_SHOW = {"auto": "auto", "widget": "widget", "html": "html", "text": "text", True: "auto", False: None}
# A loss of files is told even to someone who asked for silence.
_ALWAYS_TOLD = ("drive-not-mounted", "drive-stale", "storage-temporary")


def setup(
    project: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    framework: str | None = None,
    accelerator: str = "auto",
    root: Folder | Mapping[str, Folder | None] | None = None,
    drive: bool | str = "auto",
    show: bool | str = "auto",
    chdir: bool = False,
    cache: str | None = None,
    record: bool = True,
) -> Environment:
    """Finds out where this is running, makes the project's folders, and shows the hardware.

    project      A name such as "mnist" or "course/week1".
    model        A subfolder of the model folder.
    framework    "torch", "jax" or "mlx". None decides when `env.device` is first used.
    accelerator  "auto" takes a TPU, else a GPU, else the CPU. "gpu", "tpu", "cpu", "cuda", "mps" and "xla" insist.
    root         Where projects go. The default is NBENV_ROOT, else Drive on Colab, else the working directory.
                 A mapping such as {"slurm": "$SCRATCH", "default": "~/ml"} gives each platform its own.
    drive        "auto" mounts Drive on Colab, and falls back loudly. True insists. False leaves it alone.
    show         "auto", "widget", "html" (no widget is created), "text" or False.
    chdir        Whether to enter the project, and make its modules importable.
    cache        "project" or "scratch" moves the libraries' download caches there.
    record       Whether to keep the record behind `env.cells()` and `env.runs()`. NBENV_RECORD=0 also turns it off.

    Raises ValueError or TypeError for a bad argument, and NbenvError when something that you insisted on cannot
    be had. Anything else that is wrong ends up in `env.problems`.

    >>> env = nbenv.setup("mnist", show=False)
    """
    mode = one_of("show", show, _SHOW)
    use_drive, session = one_of("drive", drive, _DRIVE), current_session()
    with session.working_directory.as_before_entering():
        request = read_request(project, model, root, detect_platform(System()), use_drive)
    request = request._replace(
        framework=one_of("framework", framework, _FRAMEWORKS),
        accelerator=one_of("accelerator", accelerator, ACCELERATORS),
        drive=use_drive,
        chdir=one_of("chdir", chdir, _YES_OR_NO),
        cache=one_of("cache", cache, _CACHE),
        record=one_of("record", record, _YES_OR_NO) and _may_record(),
        show=mode,
        root_as_given=_as_plain(root),
    )
    session.look(with_folders=False)
    if request.framework or request.accelerator != "auto":
        from nbenv._doctor.device_requests import why_refused

        if reason := why_refused(session.facts_for(request)):  # before anything is changed, or Drive asks for consent
            raise NbenvError(reason)

    speaks = current_shell() is not None or is_first()
    made = session.set_up(request, _say if speaks else lambda message: None)
    env = Environment(made, mode)
    if request.framework == "mlx":
        env.device  # noqa: B018 - MLX has no `.to(device)`, so its default must be right before the first array
    if " " in str(env.paths.project) and current_shell():
        from nbenv._project.shell_lines import warn_of_split_paths

        session.hooks.add("pre_run_cell", warn_of_split_paths)
    if speaks and mode:
        show_panel(session, made, mode)
    elif speaks:
        if losses := [problem for problem in env.problems if problem.code in _ALWAYS_TOLD]:
            text_page.write(text_page.problems_text(losses), sys.stderr)
        for notice in made.notices:
            text_page.write(f"nbenv: {notice}", sys.stderr)
    return env


def one_of(argument: str, value: object, choices: Mapping[Any, T]) -> T:
    key = value.strip().lower() if isinstance(value, str) else value
    is_right_type = isinstance(value, (str, bool)) or value is None
    if is_right_type and key in choices:
        return choices[key]
    valid = listing(map(repr, choices), "or")
    raise (ValueError if isinstance(value, str) else TypeError)(f"{argument} must be {valid}, not {value!r}.")


def _as_plain(root: Folder | Mapping[str, Folder | None] | None) -> object:
    """Turns the paths in `root=` into strings, which a line of advice can hold without an import."""
    if isinstance(root, Mapping):
        return {platform: _as_plain(folder) for platform, folder in root.items()}
    return root and os.fspath(root)


def _may_record() -> bool:
    """Whether this process should keep a journal.

    Of a launch only the first rank does, and no worker of multiprocessing, which ends without a word.
    """
    processes = sys.modules.get("multiprocessing.process")
    if os.environ.get("NBENV_RECORD", "").strip().lower() in ("0", "false", "no", "off"):
        return False
    return current_shell() is not None or (is_first() and not (processes and processes.parent_process()))


def _say(message: str) -> None:
    text_page.write(message, sys.stdout)
