"""The public records that a report is made of. Sizes are bytes, and unknown is None."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Any, Literal, TypeVar

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Something that is wrong or about to go wrong, and one way to fix it.

    >>> fixes = [problem.fix for problem in env.problems]
    """

    code: str
    severity: Severity
    message: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class Paths:
    """A project's folders, all absolute. `persistent` says whether `project` outlives this runtime.

    >>> env.paths.model.is_dir()
    True
    """

    root: Path
    project: Path
    data: Path
    model: Path
    logs: Path
    scratch: Path
    persistent: bool | None


@dataclass(frozen=True, kw_only=True)
class Host:
    """Where this process runs (`platform`), and what shows its output (`frontend`).

    >>> python = env.report.host.python
    """

    platform: str
    frontend: str
    os: str | None
    architecture: str | None
    python: str
    executable: str
    conda: str | None
    venv: str | None
    wsl: bool | None
    container: bool | None


@dataclass(frozen=True, kw_only=True)
class Cpu:
    """Logical cores: the machine's, and those left by affinity, cgroups and SLURM.

    >>> workers = env.report.cpu.usable_cores
    """

    model: str | None = None
    cores: int | None = None
    usable_cores: int | None = None


@dataclass(frozen=True, kw_only=True)
class Memory:
    """RAM: the machine's, the limit for this process, and what is in use within that limit.

    >>> limit = env.report.memory.usable
    """

    total: int | None = None
    usable: int | None = None
    used: int | None = None
    shm: int | None = None


@dataclass(frozen=True, kw_only=True)
class Disk:
    """The file system that holds `path`. What it reserves for itself is neither used nor free.

    >>> free = [disk.free for disk in env.report.disks]
    """

    path: str
    total: int
    used: int
    free: int


@dataclass(frozen=True, kw_only=True)
class Partition:
    """A MIG instance of an NVIDIA GPU.

    >>> names = [part.name for chip in env.report.accelerators for part in chip.partitions]
    """

    name: str | None
    uuid: str | None
    memory_total: int | None
    visible: bool | None


@dataclass(frozen=True, kw_only=True)
class Accelerator:
    """One chip. `visible` says whether a framework started now would be allowed to use it.

    >>> names = [chip.name for chip in env.report.accelerators if chip.visible]
    """

    type: str
    vendor: str
    index: int
    name: str | None = None
    memory_total: int | None = None
    memory_used: int | None = None
    unified_memory: bool = False
    visible: bool | None = True
    uuid: str | None = None
    architecture: str | None = None  # "gfx942", "v5e"
    compute_capability: str | None = None  # "7.5"
    cores: int | None = None
    driver: str | None = None
    cuda: str | None = None  # the newest CUDA that the driver supports
    partitions: tuple[Partition, ...] = ()
    holder_pid: int | None = None  # the process that has a TPU open
    hosts: int | None = None  # the machines in a TPU slice


@dataclass(frozen=True, kw_only=True)
class EnergyMeter:
    """A source of power or energy readings. One that is absent is not listed; one that is forbidden is.

    >>> names = [meter.name for meter in env.report.energy if meter.readable]
    """

    kind: str
    name: str
    readable: bool | None
    metrics: tuple[str, ...] = ()
    path: str | None = None
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class Framework:
    """An installed framework or vendor plugin. `backend` and `devices` are None until it has been started.

    >>> builds = {framework.name: framework.build for framework in env.report.frameworks}
    """

    name: str
    version: str | None
    build: str | None = None
    backend: str | None = None
    devices: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class AccelerateConfig:
    """Hugging Face accelerate's command and its configuration, with secrets masked.

    >>> settings = env.report.accelerate.config or {}
    """

    executable: str | None = None
    config_file: str | None = None
    config: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ReportFields:
    """The fields of a report. `nbenv.Report` adds the views."""

    schema: int = 1
    host: Host
    cpu: Cpu
    memory: Memory
    disks: tuple[Disk, ...]
    accelerators: tuple[Accelerator, ...]
    energy: tuple[EnergyMeter, ...]
    frameworks: tuple[Framework, ...]
    packages: Mapping[str, str | None]
    features: Mapping[str, bool]
    accelerate: AccelerateConfig
    problems: tuple[Problem, ...]


def _completable_field(name: str, kind: object) -> property:
    """Makes a field a property, since Tab after `env.paths.` looks only at the class, and follows only properties."""

    def read(record: object) -> Any:
        return vars(record)[name]

    read.__annotations__["return"] = kind
    return property(read, lambda record, value: vars(record).update({name: value}))


for _record in (Paths, Host, Cpu, Memory, AccelerateConfig, ReportFields):
    for _field in fields(_record):
        setattr(_record, _field.name, _completable_field(_field.name, _field.type))


E = TypeVar("E", bound="CaselessEnum")


class CaselessEnum(str, Enum):
    """Equal to its value in any case. It hashes as the lower-case value."""

    @classmethod
    def from_str(cls: type[E], value: str) -> E | None:
        """The member that equals `value`, or None."""
        return next((member for member in cls if member == value), None)

    @classmethod
    def _missing_(cls: type[E], value: object) -> E | None:
        return cls.from_str(value) if isinstance(value, str) else None

    def __eq__(self, other: object) -> bool:
        return self.lower() == other.lower() if isinstance(other, str) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return self.lower() != other.lower() if isinstance(other, str) else NotImplemented

    __hash__ = str.__hash__
    __str__ = str.__str__


class DeviceType(CaselessEnum):
    """A kind of processor. `DeviceType.GPU == "GPU" == "gpu"`.

    >>> nbenv.DeviceType.GPU == "GPU"
    True
    """

    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"
