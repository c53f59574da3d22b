"""The public calls: `setup()`, the `Environment` that it returns, and `saving()`. They only delegate.

A method imports a large feature itself, so that the first cell does not wait for features that it does not use.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nbenv._base.errors import NbenvError
from nbenv._base.output import write
from nbenv._machine.devices.launchers import current_rank, is_first
from nbenv._machine.hosts.frontends import current_execution, current_shell, is_called_from
from nbenv._machine.report_records import Paths, Problem
from nbenv._project.request import Folder, read_request
from nbenv._record.free_memory import free_memory
from nbenv._session import Project, current_registry, current_session
from nbenv._ui import text_page
from nbenv._ui.html_page import page_html
from nbenv._ui.panel import show_panel
from nbenv._ui.report import Report, build_page, build_report

if TYPE_CHECKING:
    from nbenv._checkpoints.checkpoints import Checkpoints
    from nbenv._checkpoints.loop.loop import Loop
    from nbenv._machine.devices.backends import Started
    from nbenv._record.cells_and_runs import Cell, Change
    from nbenv._ui.experiments_table import Experiments
    from nbenv._ui.runs import Run


T = TypeVar("T")

# What people type, and what they mean by it.
_MEANT = {
    **{
        name: f"env.paths.{folder}"
        for folder in ("root", "project", "data", "model", "logs", "scratch")
        for name in (folder, f"{folder}_dir", f"{folder}_path")
    },
    **{f"is_{name}": f'env.platform == "{name}"' for name in ("colab", "kaggle", "slurm", "local")},
    **{name: f"nbenv.{name}()" for name in ("saving", "dashboard", "available", "pick_devices", "setup")},
    "persistent": "env.paths.persistent",
    "doctor": "nbenv.report(probe=True)",
    "secrets": "env.secret(name)",
    "checkpoint": "env.checkpoints()",
}
# A loss of files is told even to someone who asked for silence.
_ALWAYS_TOLD = ("drive-not-mounted", "drive-stale", "storage-temporary")


class Environment:
    """A project's folders and devices, and the report on the machine. Get one from `setup()`.

    >>> env = nbenv.setup("mnist", show=False)
    """

    def __init__(self, _project: Project, _show: str | None) -> None:
        self._project, self._show = _project, _show
        self._made_in = current_execution()
        self._started_in: dict[object, Started] = {}

    @property
    def paths(self) -> Paths:
        """The folders `root`, `project`, `data`, `model`, `logs` and `scratch`, and whether they are `persistent`.

        >>> file = env.paths.data / "train.csv"
        """
        return current_session().store.current(self._project.storage).paths

    @property
    def report(self) -> Report:
        """The machine as it was last seen, by `setup()`, `report()` or the panel's buttons.

        >>> cores = env.report.cpu.usable_cores
        """
        return build_report(current_session().facts(self._project))

    @property
    def platform(self) -> str:
        """Where this runs: "colab", "kaggle", "slurm", "local" and so on.

        >>> epochs = 10 if env.platform == "colab" else 1
        """
        return current_session().platform.name

    @property
    def problems(self) -> tuple[Problem, ...]:
        """What is about to go wrong, the worst first.

        >>> errors = [problem.message for problem in env.problems if problem.severity == "error"]
        """
        return self.report.problems

    @property
    def device(self) -> Any:
        """The framework's own device object. Asking for it starts the framework.

        >>> model = torch.nn.Linear(4, 1).to(env.device)
        """
        return self._started().device()

    @property
    def devices(self) -> list[Any]:
        """All the devices of that kind that this process should use.

        >>> batch_size = 32 * len(env.devices)
        """
        return list(self._started().devices)

    @property
    def amp_dtype(self) -> Any:
        """The type for mixed precision on this device. It is not meant for casting weights.

        >>> scaler = torch.amp.GradScaler(enabled=env.amp_dtype == torch.float16)
        """
        return self._started().amp_dtype

    def cells(self) -> Sequence[Cell]:
        """What each of this kernel's cells has cost, oldest first. In a notebook it shows as a table.

        >>> sources = [cell.source for cell in env.cells()]
        """
        from nbenv._ui.runs import list_cells

        return list_cells(current_session())

    def runs(self) -> Sequence[Run]:
        """The project's runs, oldest first. The last two are this notebook's previous run, and this one.

        >>> endings = [run.ending for run in env.runs()]
        """
        from nbenv._ui.runs import list_runs

        return list_runs(current_session(), self._project)

    def changes(self, since: Run | str | None = None) -> Sequence[Change]:
        """What differs from the last run, or from the run or id in `since`: Python, hardware and imported packages.

        >>> changes = env.changes(since=env.runs()[0])
        """
        from nbenv._ui.runs import list_changes

        return list_changes(current_session(), self._project, since)

    def free_memory(self) -> None:
        """Releases what the last error still holds and what the framework has cached, and names the largest variables.

        It deletes no variable. Call it after an out-of-memory error.

        >>> env.free_memory()
        Freed ...
        """
        free_memory(current_session().framework_notes)

    def loop(
        self,
        iterable: Iterable[T],
        *,
        desc: str | None = None,
        every: float | str | None = None,
        progress: bool = True,
        ignore: Iterable[str] | str = (),
        if_edited: str | None = None,
    ) -> Loop[T]:
        """Wraps a loop, as tqdm does. It saves the variables that the loop changes, and a rerun goes on where it was.

        `desc` labels the bar. `every` is the time between saves: seconds, or "90s", "10min" or "1h", and 0 saves after
        each iteration. `ignore` names variables to leave alone. A loop inside another one joins that. After an edit,
        `if_edited` chooses between a "new" run and "continue", which goes on from the checkpoint with the edit.

        >>> squares = []
        >>> for number in env.loop(range(4), progress=False):
        ...     squares.append(number**2)
        """
        from nbenv._checkpoints.checkpoints import joining_loop
        from nbenv._checkpoints.loop.loop import read_options

        return joining_loop(self.checkpoints(), iterable, read_options(every, None, desc, progress, ignore, if_edited))

    def checkpoints(
        self,
        state: Mapping[str, Any] | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        keep: int | None = 3,
        best: str | None = None,
        config: Any = None,
        trainable_only: bool = False,
        ignore: Iterable[str] | str = (),
        if_edited: str | None = None,
    ) -> Checkpoints:
        """Saves and restores a run, in `paths.model` or in `folder`. It keeps the newest `keep`, and the best.

        `state` names what to save: models, optimizers, arrays, and lists and dicts. `best` is "min" or "max".
        `config` gives each set of settings a folder of its own. `trainable_only` leaves frozen weights out.
        `ignore` names variables that its loops leave alone. `if_edited` is "new" or "continue", as for `loop()`.

        >>> model = torch.nn.Linear(4, 1)
        >>> checkpoints = env.checkpoints({"model": model})
        >>> for epoch in range(checkpoints.restore(), 3):
        ...     saved = checkpoints.save(epoch + 1)
        """
        from nbenv._checkpoints.checkpoints import Checkpoints

        storage = current_session().store.current(self._project.storage)
        return Checkpoints(
            storage,
            state,
            folder,
            keep,
            best,
            config=config,
            trainable_only=trainable_only,
            ignore=ignore,
            if_edited=if_edited,
            is_quiet=self._show is None,
            platform=current_session().platform,
            current_registry=current_registry,
        )

    def experiments(self) -> Experiments:
        """The project's saved runs, as a table of what differs between them. Its `best()` has the best metric.

        >>> steps = [experiment.step for experiment in env.experiments()]
        """
        from nbenv._checkpoints.folder.experiments import list_experiments
        from nbenv._ui.experiments_table import Experiments

        return Experiments(list_experiments(self.paths.project / "model", current_registry()))

    def stage(
        self,
        source: str | os.PathLike[str],
        *,
        sha256: str | None = None,
        to: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
    ) -> Path:
        """Brings a file, a folder, an archive or a URL to fast local disk, unpacked, and returns where it is.

        A relative name is under `paths.data`, where downloads are kept too. `sha256` is what the file must hash to.
        `to` is where to put a writable copy instead. `encoding` is that of an archive's file names, such as "gbk".

        >>> folder = env.stage("images.zip")
        """
        from nbenv._staging.stage import stage

        session = current_session()
        stream = sys.stdout if current_shell() else sys.stderr if is_first() else None
        drive = session.store.drive
        return stage(source, self.paths, session.platform, drive, stream, sha256=sha256, to=to, encoding=encoding)

    def secret(self, name: str, default: Any = ...) -> Any:
        """A key from the environment, the host's secrets or a `.env` file, as a `str` that a cell does not show.

        It is exported, so that libraries and scripts find it. If there is none, this returns `default` or raises.

        >>> token = env.secret("HF_TOKEN", default=None)
        """
        from nbenv._project.secrets import find_secret

        session = current_session()
        folders = [self.paths.project, *session.working_directory.users_own()]
        return find_secret(name, default, folders, session.platform, session.silent_vaults)

    def sync(self) -> None:
        """Copies changed logs to the project on Drive, now. Elsewhere there is nothing to copy.

        >>> env.sync()
        """
        current_session().store.sync(self._project.storage)

    def restore_logs(self) -> None:
        """Brings the last runtime's logs back from Drive, overwriting nothing. Elsewhere it does nothing.

        >>> env.restore_logs()
        """
        current_session().store.restore_logs(self._project.storage)

    def flush(self) -> None:
        """Syncs, and waits until Drive has uploaded everything. Elsewhere it does nothing.

        >>> env.flush()
        """
        current_session().flush(self._project)

    def unattended(self, wait: float = 60, limit: float | str | None = None) -> AbstractContextManager[None]:
        """Wraps work that you leave running. When the block ends, it flushes and gives Colab's runtime back.

        It first counts down `wait` seconds, which Stop cancels. It keeps the runtime if the project is not safe on
        Drive. An error is logged, and told by the next panel. Off Colab it only waits for the saves.

        `limit`, such as "11h", counts from the start of the runtime. A loop is saved before then, and the block ends
        with no error. In a version on Kaggle it is 11 hours unless you give another, and 8 with a TPU.

        >>> with env.unattended():
        ...     saved = env.checkpoints({"losses": [0.5]}).save(1)
        """
        from nbenv._checkpoints.unattended import Unattended

        return Unattended(self._project.storage, wait, limit, current_session().platform, current_registry)

    def restore_output(self) -> None:
        """On Kaggle, brings in the checkpoints, logs and runs of the earlier version whose output you have attached.

        It overwrites nothing. With no such output, or on another host, it only says so.

        >>> env.restore_output()
        nbenv: There is no earlier output to bring in, since this is not Kaggle.
        """
        current_session().restore_output(self._project)

    def _started(self) -> Started:
        """Starts the framework on first use, and again in each rank that a launcher forks."""
        process = current_session(), current_rank()
        if process not in self._started_in:
            self._started_in[process] = current_session().start_framework(self._project.request)
        return self._started_in[process]

    if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

        def __getattr__(self, name: str) -> object:
            meant = _MEANT.get(name)
            raise AttributeError(f"The environment has no {name!r}." + (f" Use `{meant}`." if meant else ""), name=name)

    def __reduce__(self) -> tuple[object, ...]:
        return Environment, (self._project, self._show)

    def __repr__(self) -> str:
        return f"<nbenv.Environment {str(self.paths.project)!r}, persistent={self.paths.persistent}>"

    def __str__(self) -> str:
        return text_page.page_text(build_page(current_session().facts(self._project)))

    def _ipython_display_(self) -> None:
        if self._made_in is not None and self._made_in == current_execution():
            # `setup(show=False)` as a cell's last line asks for silence. `env` as its last line does not.
            is_named = any(value is self for value in current_shell().user_ns.values())
            if self._show or (not is_named and is_called_from("IPython.core.displayhook", "__call__")):
                return
        show_panel(current_session(), self._project, self._show or "auto")

    def _mime_(self) -> tuple[str, str]:
        """Gives marimo the panel, since there a cell's last expression replaces what the cell has shown."""
        return "text/html", page_html(build_page(current_session().facts(self._project)))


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
    session = current_session()
    with session.working_directory.as_before_entering():
        request = read_request(project, model, framework, accelerator, root, drive, show, chdir, cache, record)
    mode = request.show
    session.refresh(with_folders=False)
    if request.framework or request.accelerator != "auto":
        from nbenv._doctor.device_requests import why_refused

        if reason := why_refused(session.facts_for(request)):  # before anything is changed, or Drive asks for consent
            raise NbenvError(reason)

    speaks = current_shell() is not None or is_first()
    made = session.set_up(request, _say if speaks else lambda message: None)
    env = Environment(made, mode)
    if request.framework == "mlx":
        env.device  # noqa: B018 - MLX has no `.to(device)`, so its default must be right before the first array
    if speaks and mode:
        show_panel(session, made, mode)
    elif speaks:
        if losses := [problem for problem in env.problems if problem.code in _ALWAYS_TOLD]:
            write(text_page.problems_text(losses), sys.stderr)
        for notice in made.notices:
            write(f"nbenv: {notice}", sys.stderr)
    return env


def _say(message: str) -> None:
    write(message, sys.stdout)


def saving(path: str | os.PathLike[str]) -> AbstractContextManager[Path]:
    """Yields a temporary path to write a file or a folder to, and then puts that in the place of `path`.

    Whatever happens, `path` holds the old content or the new, complete. A folder is replaced, never merged.

    >>> with nbenv.saving(env.paths.model / "last.pt") as tmp:
    ...     torch.save({"step": 1}, tmp)
    """
    from nbenv._project.saving.safe_save import NeedsWith, safe_save

    return NeedsWith(
        safe_save(path, current_session().store),
        "nbenv.saving()",
        "`with nbenv.saving(path) as tmp:`, and write to `tmp`",
    )
