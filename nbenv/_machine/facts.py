"""What the probes find, the checks judge and the views show. None of it is public.

There is no `from __future__ import annotations`, with which NamedTuple would compile each annotation.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import Literal, NamedTuple

from nbenv._base.system import Failure
from nbenv._machine.report_records import (
    AccelerateConfig,
    Accelerator,
    Cpu,
    Disk,
    EnergyMeter,
    Framework,
    Host,
    Memory,
    Paths,
)

DriverFault = Literal["mismatch", "missing", "no-library", "forbidden", "unknown-error"]
WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
# "ok", or where the locale has been changed to ASCII since Python started.
LocaleState = Literal["ok", "thread", "process", "variable"]
DEATHS = ("out-of-memory", "crashed", "killed", "vanished")


# Hardware and software, as the probes find them


class Mask(NamedTuple):
    """An environment variable that chooses among a vendor's GPUs."""

    vendor: str
    variable: str
    value: str
    first: int | None = None  # the index of the GPU that becomes device 0


class Tools(NamedTuple):
    """What a fix may tell the user to run or set, for one vendor's chips. A command is empty if there is none."""

    status: tuple[str, ...] = ()  # shows the chips and their driver
    processes: tuple[str, ...] = ()  # lists who holds them
    mask_variable: str | None = None
    backend: str | None = None  # the one of `Build.backends` that runs on them


class Chips(NamedTuple):
    """What one vendor's probe found."""

    accelerators: tuple[Accelerator, ...] = ()
    energy: tuple[EnergyMeter, ...] = ()
    mask: Mask | None = None
    driver_fault: DriverFault | None = None
    rosetta: bool = False
    complete: bool = True
    tools: Mapping[str, Tools] = MappingProxyType({})  # by `Accelerator.vendor`
    architecture_override: str | None = None


class Hardware(NamedTuple):
    cpu: Cpu
    memory: Memory
    accelerators: tuple[Accelerator, ...] = ()
    energy: tuple[EnergyMeter, ...] = ()
    masks: tuple[Mask, ...] = ()
    driver_fault: str | None = None  # NVIDIA's; see Chips
    rosetta: bool = False
    complete: bool = True  # False: a vendor's probe failed, so there may be more accelerators
    tools: Mapping[str, Tools] = MappingProxyType({})  # by `Accelerator.vendor`
    # "gfx1030" under HSA_OVERRIDE_GFX_VERSION=10.3.0: what ROCm takes every AMD GPU for, whatever its `architecture`.
    architecture_override: str | None = None


class Companion(NamedTuple):
    """A package that is compiled against a framework."""

    name: str
    version: str
    module: str
    installed_at: float


class AddOn(NamedTuple):
    """A package with GPU code of its own, and what that was compiled for, as far as its files tell."""

    name: str
    version: str
    torch: tuple[int, ...] | None = None
    cudas: tuple[tuple[int, ...], ...] = ()  # oldest first; a major version alone stands for all of its minor ones


class Build(NamedTuple):
    """What an installed framework was built for."""

    backends: frozenset[str] = frozenset()  # "cuda", "rocm", "tpu"...; "cpu" for a CPU build; empty if unknown
    cuda: tuple[tuple[int, ...], ...] = ()  # the CUDA versions, oldest first
    installed_at: float | None = None  # when it, or a package that it runs on, was last installed
    companions: tuple[Companion, ...] = ()  # known only to a thorough refresh


class Pin(NamedTuple):
    """What one package requires of another."""

    package: str
    version: str
    needs: str
    specifier: str
    marker: str = ""
    extras: str = ""  # those that it asks `needs` for

    @property
    def is_extra(self) -> bool:
        return "extra" in self.marker


class Mismatch(NamedTuple):
    """A pin that is not met."""

    package: str
    version: str
    needs: str
    specifier: str
    found: str
    optional: bool  # on libtpu, of which neighbouring releases usually work
    is_own: bool = True  # the package is a framework, or is released in step with one
    is_tight: bool = False  # the package is compiled, or wants one release exactly
    is_imported: bool = False
    wants_newer: bool = False
    rival: Pin | None = None  # a pin that is met now, and cannot be met together with this one


class Stale(NamedTuple):
    package: str
    loaded: str
    installed: str


class Duplicate(NamedTuple):
    package: str
    directory: str
    folders: tuple[str, ...]


class Shadow(NamedTuple):
    module: str
    path: str
    hides: Literal["builtin", "stdlib", "package"]
    spare_path: str | None  # a name that is free to rename it to; None once a restart is all that it takes
    is_loaded: bool = False


class Activated(NamedTuple):
    """The conda or virtual environment that the shell had activated, when this interpreter is not its own."""

    prefix: str
    python: str
    packages: frozenset[str]  # those of the frameworks, and ipykernel, that it has


class Software(NamedTuple):
    packages: Mapping[str, str | None]
    frameworks: tuple[Framework, ...]
    features: Mapping[str, bool]
    accelerate: AccelerateConfig
    imported: frozenset[str] = frozenset()  # the frameworks that this process has imported
    mismatches: tuple[Mismatch, ...] = ()
    stale: tuple[Stale, ...] = ()
    duplicates: tuple[Duplicate, ...] = ()
    shadows: tuple[Shadow, ...] = ()
    foreign_pip: str | None = None  # the interpreter behind `pip`, when it is not this one
    activated: Activated | None = None
    has_pip: bool = True
    complete: bool = True  # False: some of sys.path could not be read
    builds: Mapping[str, Build] = MappingProxyType({})  # by `Framework.name`, and TensorFlow's
    add_ons: tuple[AddOn, ...] = ()  # known only to a thorough refresh
    tensorflow: Framework | None = None  # only if it has been imported, or there is no other framework


# What setup() was asked for, and the project's folders


class Request(NamedTuple):
    """The arguments of `setup()`, checked."""

    name: PurePosixPath | None = None
    model: PurePosixPath | None = None
    root: Path | None = None
    root_is_argument: bool = False  # otherwise it comes from NBENV_ROOT
    drive: bool | Literal["auto"] = "auto"
    framework: str | None = None
    accelerator: str = "auto"
    chdir: bool = False
    cache: str | None = None
    record: bool = True
    show: str | None = "auto"
    root_as_given: object = None  # `root=` with its paths as strings. It may be relative, or one for each platform

    @property
    def root_source(self) -> str:
        return "root=" if self.root_is_argument else "NBENV_ROOT"


class Folder(NamedTuple):
    role: str
    path: Path
    persistent: bool | None
    why: str
    free: int | None
    trouble: Literal["missing", "read-only"] | None = None


class DriveFault(NamedTuple):
    stale: bool  # it is in the mount table, but does not work
    cause: str
    fix: str


class LogCopies(NamedTuple):
    """How the copying of a project's logs to Drive is going."""

    last: float | None = None
    failing: bool = False


class Cache(NamedTuple):
    """Where a library keeps its downloads, and the variable that moves them."""

    owner: str
    variable: str
    path: Path
    persistent: bool | None
    size: int | None = None
    disk: Disk | None = None


class Saved(NamedTuple):
    """A checkpoint's folder, or a file of weights, as it was found."""

    path: Path
    step: int | None = None
    metric: float | None = None
    flaw: str | None = None  # why it cannot be used, as a clause: "optimizer.pt is missing"


class MachineStorage(NamedTuple):
    """The disks and caches that a report with no project has seen."""

    disks: tuple[Disk, ...] = ()
    caches: tuple[Cache, ...] = ()
    drive_fault: DriveFault | None = None


class ProjectStorage(NamedTuple):
    """The folders that a `setup()` has made, and the disks and caches that go with them."""

    paths: Paths
    name: str | None = None
    folders: tuple[Folder, ...] = ()
    disks: tuple[Disk, ...] = ()
    caches: tuple[Cache, ...] = ()
    checkpoint: Saved | None = None  # the newest complete one in the model folder, or in a folder below it
    damaged: tuple[Saved, ...] = ()  # newer ones that are not complete, and files of weights that are cut short
    examined_checkpoints: bool = False  # whether there was time to look at all that matter
    size_of_old_runs: int = 0  # bytes, of those that a later run has replaced
    drive: Path | None = None  # the mount point, when the project is on Drive
    drive_fault: DriveFault | None = None
    drive_declined: bool = False
    log_copies: LogCopies | None = None
    blocked: str | None = None  # why the usual place was given up for a temporary one
    blocked_folders: Mapping[str, Path] | None = (
        None  # that place's, by role, if a refresh can tell that they are blocked
    )
    is_unblocked: bool = False  # they could be used by now
    spare_root: Path | None = None  # a place that works, looked for when this one does not
    temporary: bool = False
    inherited: bool = False
    hints: tuple[str, ...] = ()


# The host, the frameworks, and all of it together


class Platform(NamedTuple):
    """A service or a kind of machine, with everything that nbenv does or says differently there."""

    name: str
    label: str
    default_root: str | None = None  # None: the working directory
    kept: tuple[str, ...] = ()
    kept_only: str | None = None  # the condition under which `kept` is kept, if it has one
    kept_is_volume: bool = False  # `kept` is kept only if something is mounted there
    how_to_keep: str | None = None  # where "pass `kept[0]` as root" would be bad advice
    lost_when: str | None = None  # when everything else goes; None if the disk is an ordinary one
    input_folder: str | None = None  # where attached datasets appear
    accelerator_menu: str | None = None
    restart_menu: str | None = None
    internet_menu: str | None = None  # where the network can be switched off
    vault: Literal["colab", "kaggle"] | None = None  # which reader in _project/secrets.py fetches its secrets
    secrets_menu: str | None = None
    how_to_get_gpu: str | None = None  # where there is no menu
    is_colab: bool = False  # projects belong on Google Drive
    mounts_drive: bool = False
    is_own_machine: bool = False  # the user can change how it, or its container, is started
    runs_jobs: bool = False  # a job gets part of a node, whose disk may be cleared afterwards
    presets_tpu_for_one_process: bool = False


class Frontend(NamedTuple):
    """What shows this process's output."""

    name: str
    label: str
    shows: Literal["widget", "html", "text"]
    has_magics: bool = True


class VariableChange(NamedTuple):
    """An environment variable that nbenv set or, with no `new` value, removed."""

    variable: str
    old: str | None
    new: str | None


class Trial(NamedTuple):
    """What came of starting a framework, here or in a child process."""

    framework: str
    backend: str | None = None
    devices: tuple[str, ...] | None = None
    error: str | None = None
    skipped: str | None = None
    fallback: str | None = None  # the framework's own reason for settling for the CPU
    output: tuple[str, ...] = ()  # the lines of its exception, its warnings and its stderr that may hold a cause
    clues: Clues | None = None
    broken_companions: tuple[Trial, ...] = ()  # the packages compiled against it that could not be imported
    ran_under: Facts | None = None  # a failure is explained by the machine as it was then
    gpus: tuple[str | None, ...] | None = None  # the UUID, where it is known, of each GPU that it has in this process

    @property
    def has_failed(self) -> bool:
        return bool(self.error or self.broken_companions)

    @property
    def words(self) -> str:
        """All that it said."""
        return "\n".join(filter(None, (*self.output, self.fallback, self.error)))


class Names(NamedTuple):
    """What a line of Python can use in the user's notebook."""

    env: str | None = "env"  # the variable that holds the result of `setup()`
    has_nbenv: bool = True
    former: str | None = None  # the variable that held it, until that was given another value


class Facts(NamedTuple):
    platform: Platform
    frontend: Frontend
    host: Host
    hardware: Hardware
    software: Software
    environ: Mapping[str, str]  # the variables that checks read, as the user left them
    pid: int
    read_at: float
    failures: tuple[Failure, ...] = ()
    started: frozenset[str] = frozenset()  # the libraries that hold a device in this process
    launched: bool = False  # this process is one rank of several
    running: tuple[Trial, ...] = ()  # how the frameworks that this process has started see the devices
    trials: tuple[Trial, ...] = ()  # the doctor's
    locale: LocaleState | None = None
    request: Request = Request()
    storage: MachineStorage | ProjectStorage = MachineStorage()
    last_run: LastRun | None = None
    record_fault: str | None = None  # why the run record is off, though it was wanted
    names: Names = Names()

    @property
    def project(self) -> ProjectStorage | None:
        return self.storage if isinstance(self.storage, ProjectStorage) else None

    @property
    def on_windows(self) -> bool:
        return (self.host.os or "").startswith("Windows")


class Ending(NamedTuple):
    """How a run ended, and the last that was heard from it."""

    how: str  # one of DEATHS, or "running", "ended", "stopped" (while idle), "terminated" or "unknown"
    heard: float
    script: str | None = None  # None for a kernel
    cell: int | None = None  # the one that was running
    source: str | None = None
    ram: int | None = None  # in use in the machine, the container or the job, whichever has the limit
    ram_limit: int | None = None
    signal: str | None = None  # of a crash, in Python's words, or the name of the one that stopped it
    stack: Sequence[str] = ()  # of a crash, the innermost call first
    is_certain: bool = True  # False: a kill may have been a restart, or a lack of RAM shows only in the readings
    notebook: str | None = None  # its file's name
    job: str | None = None  # SLURM's
    is_out_of_time: bool = False  # it ended at its job's time limit
    step: int | None = None  # of its last checkpoint
    saved_in: str | None = None
    saved_at: float | None = None
    error: str | None = None  # the type and the message of one that is news
    failed_cell: int | None = None
    failed_at: float | None = None
    last_act: str | None = None  # "flushed" Drive, or also "released" its runtime
    limit_at: float | None = None  # when the time limit of `unattended()` ended its work


class LastRun(NamedTuple):
    id: str
    environment: Mapping[str, str | None]  # as `run_checks.environment` gave it
    death: Ending | None = None  # one that has not been told yet, which need not be the last run's
    ending: Ending | None = None  # the last run's, if it was this notebook's or script's


class Damage(NamedTuple):
    """A file that is not as its package installed it."""

    package: str
    version: str
    file: str
    is_missing: bool


class Lack(NamedTuple):
    """A declared requirement that is not installed at all."""

    package: str
    needs: str
    specifier: str


class Override(NamedTuple):
    """A shared library that a variable makes the loader prefer."""

    variable: str
    entry: str  # the part of the variable's value that does it
    library: str


class Clues(NamedTuple):
    damage: Damage | None = None
    lacks: tuple[Lack, ...] = ()
    override: Override | None = None
