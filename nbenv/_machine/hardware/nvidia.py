"""NVIDIA GPUs, through NVML, which never starts CUDA. Every driver call fails or hangs alone.

In order: the probe, the mask, the sensors, and the calls into the library that need care.
"""

from __future__ import annotations

import ctypes
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from nbenv._base.system import System
from nbenv._base.threads import Deadline, gather
from nbenv._base.versions import release
from nbenv._machine.facts import Chips, DriverFault, Mask, Tools
from nbenv._machine.hardware import pci
from nbenv._machine.hardware.sensor import Chip, Holder, Sensor, SensorContext, single
from nbenv._machine.hosts.interpreter import in_wsl
from nbenv._machine.report_records import Accelerator, EnergyMeter, Partition

MASK = "CUDA_VISIBLE_DEVICES"
_TOOLS = Tools(("nvidia-smi",), ("nvidia-smi",), MASK, "cuda")
_VENDOR = 0x10DE
_LIBRARY = "libnvidia-ml.so.1"
# Colab, Kaggle and WSL keep it where a process with a trimmed environment does not look.
_HOST_FOLDERS = ("/usr/lib64-nvidia", "/usr/local/nvidia/lib64", "/usr/lib/wsl/lib")

_NOT_SUPPORTED, _NO_PERMISSION, _NOT_FOUND, _DRIVER_NOT_LOADED = 3, 4, 6, 9
_LIBRARY_NOT_FOUND, _FUNCTION_NOT_FOUND, _VERSION_MISMATCH, _UNKNOWN_ERROR = 12, 13, 18, 999
_ABSENT = (_NOT_SUPPORTED, _FUNCTION_NOT_FOUND)  # a feature that this GPU or driver lacks
_FAULTS: dict[int | None, DriverFault] = {
    _VERSION_MISMATCH: "mismatch",
    _NO_PERMISSION: "forbidden",
    _UNKNOWN_ERROR: "unknown-error",  # usually a container that has lost its access
}
# Why the clocks are low. Idling and the ordinary power cap have other bits. Heat also sets _SLOWDOWN.
_SLOWDOWN, _HEAT, _POWER_BRAKE = 0x08, 0x20 | 0x40, 0x80

_SHUTDOWN_SECONDS = 0.1
# Older cards can only drive a display: no framework has a wheel for them.
_FIRST_MAXWELL_ID, _OLDEST_CAPABILITY = 0x1340, (3, 7)
_FIRST_WITH_SEVERAL_INSTANCES = (570,)  # of MIG, in one process
_NOT_TEXT = "\ufffd"  # what stands for bytes that are not UTF-8
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def probe(system: System, deadline: Deadline) -> Chips:
    library = _load(system)
    if library is None:
        chips = _without_driver(system)
    else:
        deadline = deadline.inner()
        found, errors = gather({"NVIDIA GPUs": partial(_with_library, library, system, deadline)}, deadline)
        for what, error in errors.items():
            _fail(system, what, error)
        chips = found.get("NVIDIA GPUs", Chips(complete=False))
    return chips._replace(tools={"nvidia": _TOOLS}) if chips.accelerators or chips.driver_fault else chips


def _fail(system: System, what: str, cause: str | BaseException, *, minor: bool = False) -> None:
    system.fail(what, cause, minor=minor, tool=_TOOLS.status)


def _with_library(library: Any, system: System, deadline: Deadline) -> Chips:
    try:
        library.nvmlInit()
    except library.NVMLError as error:
        code = _code_of(error)
        if code in (_LIBRARY_NOT_FOUND, _DRIVER_NOT_LOADED):
            return _without_driver(system)
        if code in _FAULTS:
            return Chips(driver_fault=_FAULTS[code])
        raise
    reader = _Reader(library, system)
    try:
        return reader.read_all(deadline.inner())
    finally:
        if not reader.hung:  # shutting down under a call in progress can crash the process
            gather({"shutdown": library.nvmlShutdown}, Deadline(_SHUTDOWN_SECONDS))


def _without_driver(system: System) -> Chips:
    if any(name.removeprefix("nvidia").isdigit() for name in system.listdir("/dev") if name.startswith("nvidia")):
        # CUDA needs no NVML, so a container that was given only "compute" has a GPU that works.
        fix = "Install NVIDIA's utilities, or start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        system.fail("NVIDIA GPUs", "libnvidia-ml.so.1 is missing", fix=fix)
        return Chips(complete=False)
    cards = [card for card in pci.find(system, _VENDOR) if card.base_class == pci.DISPLAY]
    drivers = {card.driver for card in cards if (card.device or 0) >= _FIRST_MAXWELL_ID}
    if "nvidia" in drivers:
        return Chips(driver_fault="no-library")
    # A card under vfio-pci has been set aside for a virtual machine.
    return Chips(driver_fault="missing" if drivers & {None, "nouveau", "nova"} else None)


class _Reader:
    """One round of questions to the driver."""

    def __init__(self, library: Any, system: System) -> None:
        self.library, self.system = library, system
        self.hung = False

    def read_all(self, deadline: Deadline) -> Chips:
        library = self.library
        count = library.nvmlDeviceGetCount()
        shared: dict[str, Callable[[], Any]] = {
            "driver version": partial(_text, library.nvmlSystemGetDriverVersion),
            "CUDA version": library.nvmlSystemGetCudaDriverVersion,
        }
        calls = {f"GPU {index}": partial(self._read_gpu, index, deadline.inner()) for index in range(count)}
        calls["driver"] = partial(self._ask, shared, "NVIDIA's {}", deadline.inner())
        answers = self._ask(calls, "NVIDIA {}", deadline, minor=False)
        driver = answers.get("driver", {})
        readings = [answers.get(f"GPU {index}") for index in range(count)]
        gpus = [_describe(index, fields, driver) for index, fields in enumerate(readings)]
        meters = (_meter(gpu, fields) for gpu, fields in zip(gpus, readings, strict=True) if fields)
        masked, mask = _apply_mask(gpus, self.system)
        return Chips(
            accelerators=tuple(g for g in masked if (release(g.compute_capability) or (99,)) >= _OLDEST_CAPABILITY),
            energy=tuple(meter for meter in meters if meter),
            mask=mask,
        )

    def _read_gpu(self, index: int, deadline: Deadline) -> dict[str, Any]:
        library = self.library
        handle = library.nvmlDeviceGetHandleByIndex(index)
        calls: dict[str, Callable[[], Any]] = {
            **self._identity(handle),
            "compute capability": partial(library.nvmlDeviceGetCudaComputeCapability, handle),
            "MIG instances": partial(self._read_partitions, index, handle, deadline.inner()),
            "power": partial(_supports, library.nvmlDeviceGetPowerUsage, handle),
            "energy": partial(_supports, library.nvmlDeviceGetTotalEnergyConsumption, handle),
        }
        return self._ask(calls, f"the {{}} of NVIDIA GPU {index}", deadline)

    def _read_partitions(self, index: int, handle: Any, deadline: Deadline) -> tuple[Partition, ...]:
        library = self.library
        if not library.nvmlDeviceGetMigMode(handle)[0]:
            return ()
        partitions = []
        for slot in range(library.nvmlDeviceGetMaxMigDeviceCount(handle)):
            try:
                instance = library.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            except library.NVMLError as error:
                if _code_of(error) != _NOT_FOUND:  # that one is an empty slot
                    _fail(self.system, f"MIG instance {slot} of NVIDIA GPU {index}", error, minor=True)
                continue
            fields = self._ask(self._identity(instance), f"the {{}} of a MIG instance of GPU {index}", deadline)
            total = (fields.get("memory") or (None,))[0]
            partitions.append(
                Partition(name=fields.get("name"), uuid=fields.get("UUID"), memory_total=total, visible=None)
            )
        return tuple(partitions)

    def _identity(self, handle: Any) -> dict[str, Callable[[], Any]]:
        return {
            "name": partial(_text, self.library.nvmlDeviceGetName, handle),
            "UUID": partial(_text, self.library.nvmlDeviceGetUUID, handle),
            "memory": partial(_memory, self.library, handle),
        }

    def _ask(
        self, calls: Mapping[str, Callable[[], Any]], subject: str, deadline: Deadline, *, minor: bool = True
    ) -> dict[str, Any]:
        """Makes these calls to the driver, under the deadline.

        The answers. A feature that is absent is None; a call that failed has no key, and is explained.
        """
        answers, errors = gather(calls, deadline)
        if _NOT_TEXT in answers.get("name", ""):
            _fail(self.system, subject.format("name"), "the driver's answer is not UTF-8", minor=True)
            answers["name"] = None
        for name, error in errors.items():
            self.hung |= isinstance(error, TimeoutError)
            code = _code_of(error)
            if minor and code in _ABSENT:
                answers[name] = None
            # Only root may read the memory of a GPU that is split into MIG instances.
            elif not (name == "memory" and code == _NO_PERMISSION and answers.get("MIG instances")):
                _fail(self.system, subject.format(name), error, minor=minor)
        return answers


def _supports(call: Callable[[Any], int], handle: Any) -> bool:
    """True if the reading can be had, False if it is forbidden."""
    try:
        call(handle)
    except Exception as error:
        if _code_of(error) != _NO_PERMISSION:
            raise
        return False
    return True


def _describe(index: int, fields: Mapping[str, Any] | None, driver: Mapping[str, Any]) -> Accelerator:
    cuda = driver.get("CUDA version")
    gpu = Accelerator(
        type="gpu",
        vendor="nvidia",
        index=index,
        visible=None,
        driver=driver.get("driver version"),
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )
    if fields is None:
        return gpu
    total, used = fields.get("memory") or (None, None)
    capability = fields.get("compute capability")
    # A chip that shares the system's RAM says that it has no memory, or that it cannot tell.
    shares_ram = any(model in (fields.get("name") or "") for model in ("GB10", "nvgpu", "Thor"))
    unified = total == 0 or (shares_ram and total is None)
    return replace(
        gpu,
        name=fields.get("name"),
        uuid=fields.get("UUID"),
        visible=True,
        memory_total=total or None,
        memory_used=None if unified else used,
        unified_memory=unified,
        compute_capability=capability and f"{capability[0]}.{capability[1]}",
        partitions=fields.get("MIG instances") or (),
    )


def _meter(gpu: Accelerator, fields: Mapping[str, Any]) -> EnergyMeter | None:
    offered = {metric: fields[metric] for metric in ("power", "energy") if fields.get(metric) is not None}
    readable = tuple(metric for metric, allowed in offered.items() if allowed)
    if not offered:
        return None
    name = f"GPU {gpu.index}"
    return EnergyMeter(kind="nvml", name=name, readable=bool(readable), metrics=readable or tuple(offered))


def select(mask: str, uuids: Sequence[str | None]) -> list[int]:
    """The devices that a CUDA_VISIBLE_DEVICES-style mask leaves, in its order.

    Reading stops at the first entry that names no device, and naming one twice leaves none.
    The first entry decides whether all are indices or all are UUID prefixes.
    """
    entries = [entry.strip() for entry in mask.split(",")]
    by_uuid = entries[0].startswith("GPU-")
    chosen: list[int] = []
    for entry in entries:
        index = _by_prefix(entry, uuids) if by_uuid else _by_number(entry, len(uuids))
        if index is None:
            break
        if index in chosen:
            return []
        chosen.append(index)
    return chosen


def _by_number(entry: str, count: int) -> int | None:
    number = re.match(r"\+?0*([0-9]{1,9})", entry)  # "1gpu2" is 1
    return int(number[1]) if number and int(number[1]) < count else None


def _by_prefix(entry: str, uuids: Sequence[str | None]) -> int | None:
    matches = [index for index, uuid in enumerate(uuids) if uuid and uuid.startswith(entry)]
    return matches[0] if entry.startswith("GPU-") and len(matches) == 1 else None


def _apply_mask(gpus: list[Accelerator], system: System) -> tuple[list[Accelerator], Mask | None]:
    value = system.environ.get(MASK)
    if value is None:
        return gpus, None
    chosen = select(value, [gpu.uuid for gpu in gpus])
    in_bus_order = system.env("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return _masked(gpus, value, chosen, in_bus_order), Mask("nvidia", MASK, value, next(iter(chosen), None))


def _masked(gpus: Sequence[Accelerator], mask: str, chosen: list[int], in_bus_order: bool) -> list[Accelerator]:
    first = mask.partition(",")[0].strip()
    if first.startswith("MIG-"):
        return _apply_mig_mask(gpus, [entry.strip() for entry in mask.split(",")])
    by_uuid = first.startswith("GPU-")
    # CUDA numbers unlike GPUs fastest first, and does not say which it thinks that is.
    unlike = len({gpu.name for gpu in gpus if gpu.name}) > 1
    order_unknown = unlike and not by_uuid and not in_bus_order and 0 < len(chosen) < len(gpus)

    def masked(gpu: Accelerator) -> Accelerator:
        if order_unknown or (by_uuid and gpu.uuid is None):
            return replace(gpu, visible=None)
        return gpu if gpu.index in chosen else _hidden(gpu)

    return [masked(gpu) for gpu in gpus]


def _apply_mig_mask(gpus: Sequence[Accelerator], entries: list[str]) -> list[Accelerator]:
    """Marks the MIG instances that a mask leaves visible.

    An entry is `MIG-<uuid>`, or `MIG-GPU-<the GPU's uuid>/<gi>/<ci>`. One that names nothing ends the list.
    """
    if any(gpu.driver and release(gpu.driver) < _FIRST_WITH_SEVERAL_INSTANCES for gpu in gpus):
        entries = entries[:1]
    instances = [part for gpu in gpus for part in gpu.partitions]
    split_gpus = [gpu.uuid if gpu.partitions else None for gpu in gpus]
    chosen: list[Partition] = []
    parents: list[int] = []  # named in the second form, which does not tell which of their instances is meant
    for entry in entries:
        matches = [part for part in instances if entry.startswith("MIG-") and (part.uuid or "").startswith(entry)]
        if entry.startswith("MIG-GPU-") and (parent := select(entry[4:].partition("/")[0], split_gpus)):
            parents += parent
        elif len(matches) == 1:
            chosen += matches
        else:
            break
    return [gpu if gpu.index in parents else _with_instances(gpu, chosen) for gpu in gpus]


def _with_instances(gpu: Accelerator, chosen: Sequence[Partition]) -> Accelerator:
    own = [part for part in chosen if part in gpu.partitions]
    # Compute instances such as 1c.3g.20gb may share a GPU instance, and CUDA then takes only one of them.
    in_doubt = [part for part in own if "c." in (part.name or "")][1:]
    partitions = (replace(part, visible=None if part in in_doubt else part in own) for part in gpu.partitions)
    return replace(gpu, visible=bool(own), partitions=tuple(partitions))


def _hidden(gpu: Accelerator) -> Accelerator:
    return replace(gpu, visible=False, partitions=tuple(replace(p, visible=False) for p in gpu.partitions))


def sensors(context: SensorContext) -> Iterator[Sensor]:
    if library := _load(context.system):
        for gpu, chip in context.chips:
            yield from _gpu_sensors(context, _LiveGpu(library, gpu.index), gpu, chip)


def load_sensors(system: System, gpu: Accelerator, chip: Chip) -> Iterator[Sensor]:
    """Yields the sensors of load alone, for a GPU whose other readings come from elsewhere."""
    if library := _load(system):
        yield single(f"{chip.key}_percent", _LiveGpu(library, gpu.index).percent)


def _gpu_sensors(context: SensorContext, live: _LiveGpu, gpu: Accelerator, chip: Chip) -> Iterator[Sensor]:
    key = chip.key
    yield single(f"{key}_percent", live.percent)
    if not gpu.unified_memory:
        yield single(f"{key}_memory_used", live.memory_used)
    yield single(f"{key}_temperature", live.temperature)
    yield single(f"{key}_throttled", live.throttled)
    yield Sensor((f"{key}_power",), lambda: dict.fromkeys((f"{key}_power", f"watts:{chip.label}"), live.watts()))
    yield Sensor((), lambda: {f"joules:{chip.label}": live.joules()})
    if _pids_can_be_trusted(context.system):
        yield Sensor((), lambda: {f"holders:{key}": live.holders()}, costly=True)
    if gpu.name is None or (gpu.memory_total is None and not gpu.partitions):
        yield Sensor((), _LateDescription(live, chip, context.describe), costly=True)


def _pids_can_be_trusted(system: System) -> bool:
    """Whether the driver's pids name this system's processes.

    The driver gives the host's pids, which in a container or under WSL name other processes, or none.
    """
    if system.platform != "linux":
        return True
    return not in_wsl(system) and system.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE


class _LiveGpu:
    def __init__(self, library: Any, index: int) -> None:
        self._library, self._index = library, index
        self._handle: Any = None

    @property
    def handle(self) -> Any:
        # Not cached_property, whose one lock would let a hung GPU block the others before Python 3.12.
        if self._handle is None:
            self._library.nvmlInit()  # never shut down: doing that under a call that has hung can crash the process
            self._handle = self._library.nvmlDeviceGetHandleByIndex(self._index)
        return self._handle

    def name(self) -> str:
        return _text(self._library.nvmlDeviceGetName, self.handle)

    def memory_total(self) -> int:
        return _memory(self._library, self.handle)[0]

    def percent(self) -> int:
        return int(self._library.nvmlDeviceGetUtilizationRates(self.handle).gpu)

    def joules(self) -> float:
        return float(self._library.nvmlDeviceGetTotalEnergyConsumption(self.handle)) / 1000

    def memory_used(self) -> int:
        return _memory(self._library, self.handle)[1]

    def watts(self) -> float:
        return float(self._library.nvmlDeviceGetPowerUsage(self.handle)) / 1000

    def temperature(self) -> int:
        library = self._library
        with suppress(AttributeError, library.NVMLError):  # new in the 570 driver; the other goes in CUDA 14
            return int(library.nvmlDeviceGetTemperatureV(self.handle, library.NVML_TEMPERATURE_GPU))
        return int(library.nvmlDeviceGetTemperature(self.handle, library.NVML_TEMPERATURE_GPU))

    def throttled(self) -> float:
        """Tells why the GPU is slowed: 1 by heat, 2 by a power brake or another hardware slowdown, else 0."""
        try:
            reasons = self._library.nvmlDeviceGetCurrentClocksEventReasons(self.handle)
        except self._library.NVMLError:  # new in the 535 driver; the other goes in CUDA 14
            reasons = self._library.nvmlDeviceGetCurrentClocksThrottleReasons(self.handle)
        if reasons & _HEAT and not reasons & _POWER_BRAKE:
            return 1.0
        return 2.0 if reasons & (_SLOWDOWN | _POWER_BRAKE) else 0.0

    def holders(self) -> list[Holder]:
        found = self._library.nvmlDeviceGetComputeRunningProcesses(self.handle)
        holders = [Holder(process.pid, _process_name(process.pid), process.usedGpuMemory) for process in found]
        return sorted(holders, key=lambda holder: -(holder.memory or 0))


class _LateDescription:
    """A sensor with no readings. It asks a card that failed at the start for its name and size, until it answers."""

    def __init__(self, live: _LiveGpu, chip: Chip, describe: Callable[[Chip], None]) -> None:
        self._live, self._chip, self._describe = live, chip, describe
        self._answered = False

    def __call__(self) -> dict[str, float]:
        if not self._answered:
            name = self._live.name()
            chip = self._chip if _NOT_TEXT in name else self._chip._replace(name=name)
            self._describe(chip)  # at once, since some cards never tell their size
            self._describe(chip._replace(memory_total=chip.memory_total or self._live.memory_total() or None))
            self._answered = True
        return {}


def _process_name(pid: int) -> str:
    import psutil

    if pid == os.getpid():
        return "this kernel"
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "process"


def _load(system: System) -> Any:
    """The pynvml module, or None without the library: the import costs more than all other probes together."""
    if not _library_is_present(system):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # from the `pynvml` distribution, if that is installed
        import pynvml
    return pynvml


def _code_of(error: BaseException) -> int | None:
    code = getattr(error, "value", None)
    return code if isinstance(code, int) else None


def _text(call: Any, *arguments: Any) -> str:
    """A string from the driver. Old bindings return bytes, and WSL drivers have returned non-UTF-8."""
    try:
        value = call(*arguments)
    except UnicodeDecodeError as error:
        value = error.object
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _memory(library: Any, handle: Any) -> tuple[int, int]:
    """Total and used bytes. Version 2, like nvidia-smi, does not count what the driver reserves as used."""
    try:
        info = library.nvmlDeviceGetMemoryInfo(handle, version=library.nvmlMemory_v2)
    except Exception as error:
        if _code_of(error) not in (None, _FUNCTION_NOT_FOUND):
            raise
        info = library.nvmlDeviceGetMemoryInfo(handle)
    return int(info.total), int(info.used)


def _library_is_present(system: System) -> bool:
    if system.platform == "win32":
        places = (
            os.path.join(system.env("WINDIR") or "C:/Windows", "System32", "nvml.dll"),
            os.path.join(system.env("ProgramFiles") or "C:/Program Files", "NVIDIA Corporation/NVSMI/nvml.dll"),
        )
        return any(map(system.exists, places))
    if system.platform != "linux":
        return False
    for name in (_LIBRARY, *(f"{system.root}{folder}/{_LIBRARY}" for folder in _HOST_FOLDERS)):
        try:
            ctypes.CDLL(name)  # once it is loaded, pynvml finds it by name
        except OSError:
            continue
        return True
    return False
