"""What a panel says, written once. Text, HTML and Markdown each lay out these rows in their own way."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nbenv._base.words import clock, counted, plural, size
from nbenv._machine.facts import Folder, MachineStorage, ProjectStorage, VariableChange
from nbenv._machine.frameworks import FRAMEWORKS, framework_label, framework_title
from nbenv._machine.hosts.frontends import frontend_label
from nbenv._machine.hosts.platforms import platform_label
from nbenv._machine.report_records import Accelerator, EnergyMeter, Host, Problem, ReportFields


class Page(NamedTuple):
    report: ReportFields
    storage: MachineStorage | ProjectStorage = MachineStorage()
    changes: tuple[VariableChange, ...] = ()
    hints: tuple[str, ...] = ()
    read_at: float | None = None
    record_fault: str | None = None
    last_run: str | None = None  # how it ended, if that is news
    has_last_run_failed: bool = False
    has_summary: bool = True  # without one, the details also give what it would have said

    @property
    def project(self) -> ProjectStorage | None:
        return self.storage if isinstance(self.storage, ProjectStorage) else None


class Row(NamedTuple):
    label: str
    parts: Sequence[object] = ()  # the empty ones are left out
    amount: str = ""  # "1.0 of 15.0 GiB used"
    share: float | None = None
    path: str = ""
    verdict: tuple[str, str] | None = None  # a tone, and a word or two
    setting: str = ""  # the name of the setting whose value this is
    has_commands: bool = False  # between backticks

    @property
    def text(self) -> str:
        return f"{self.setting}: {join(*self.parts)}" if self.setting else join(*self.parts)


class Section(NamedTuple):
    rows: Callable[[Page], Iterator[Row]]
    is_detail: bool = False  # folded away
    has_meters: bool = False  # live readings take its place


def join(*parts: object) -> str:
    return " · ".join(str(part) for part in parts if part)


def summary(page: Page) -> list[str]:
    report = page.report
    frameworks = [framework_title(f.name, f.version) for f in report.frameworks if f.name in FRAMEWORKS]
    return [
        *filter(None, [page.project and page.project.name]),
        _where(report.host),
        _accelerators(report),
        *frameworks,
    ]


def status(page: Page) -> tuple[str, str]:
    """The worst severity, or "ok", and the words for it."""
    counts = Counter(problem.severity for problem in page.report.problems)
    words = [plural(counts[severity], severity) for severity in ("error", "warning") if counts[severity]]
    if words:
        return "error" if counts["error"] else "warning", ", ".join(words)
    if page.has_last_run_failed:
        return "warning", "Last run failed"
    if page.project:
        return "ok", "Ready"
    return "ok", plural(counts["info"], "note") if counts["info"] else "No problems"


def _last_run_rows(page: Page) -> Iterator[Row]:
    if page.last_run:
        yield Row("Last run", [page.last_run], has_commands=True)


def _project_rows(page: Page) -> Iterator[Row]:
    if page.project:
        yield from _folder_rows(page.project)
    if page.changes:
        yield Row("Set", [_change(change) for change in page.changes])
    for hint in page.hints:
        yield Row("Hint", [hint], has_commands=True)


def _folder_rows(storage: ProjectStorage) -> Iterator[Row]:
    """A row for each folder. A fate or a disk's free space is said once, and again only where it differs."""
    folders = storage.folders
    disks_told: set[str | None] = set()
    for folder in folders:
        verdict, why = _fate(folder, storage)
        goes_with_project = folder is not folders[0] and (verdict, why) == _fate(folders[0], storage)
        if goes_with_project and not folder.trouble and folder.role != "scratch":
            yield Row(folder.role.capitalize(), path=str(folder.path))
            continue
        free = None if folder.free is None else f"{size(folder.free)} free"
        notes = why, free not in disks_told and free
        disks_told.add(free)
        yield Row(folder.role.capitalize(), notes, path=str(folder.path), verdict=verdict)
    if saved := storage.checkpoint:
        name = saved.path.relative_to(storage.paths.model).as_posix()
        yield Row("Checkpoint", [name, saved.metric is not None and f"metric {saved.metric:.4g}"])


def _fate(folder: Folder, storage: ProjectStorage) -> tuple[tuple[str, str], str]:
    if folder.trouble:
        return ("error", folder.trouble), ""
    if folder.role == "logs" and storage.log_copies and not folder.persistent:
        if storage.log_copies.failing or storage.drive_fault:
            return ("warning", "not copied"), "copying them to Google Drive is failing"
        return ("ok", "copied"), "to Google Drive, after each cell"
    if folder.persistent is None:
        return ("unknown", "may be lost"), folder.why
    if folder.persistent:
        return ("ok", "kept"), folder.why
    return ("quiet" if folder.role == "scratch" else "warning", "lost"), folder.why


def _change(change: VariableChange) -> str:
    name, old, new = change
    if new is None:
        return f"{name} removed (was {old})"
    return f"{name}={new} (was {old})" if old else f"{name}={new}"


def _hardware_rows(page: Page) -> Iterator[Row]:
    """Yields the rows of the chips, the CPU, RAM and disks.

    Like chips share a row. A model is named here only if the summary could not say which is which.
    """
    report = page.report
    groups: dict[object, list[Accelerator]] = {}
    for chip in report.accelerators:
        groups.setdefault((chip.type, chip.name, chip.memory_total, chip.visible), []).append(chip)
    several_models = len({chip.name for chip in report.accelerators}) > 1
    for chips in groups.values():
        yield _group_row(chips, named=several_models)
    for framework in report.frameworks:
        if framework.backend:
            names = counted(framework.devices or ())
            is_plain = [name.lower() for name in names] == [framework.backend]
            yield Row(
                framework_label(framework.name), [f"runs on {framework.backend}", not is_plain and _briefly(names)]
            )
    cpu, memory = report.cpu, report.memory
    cores = plural(cpu.cores, "core") if cpu.cores else None
    if cores and cpu.usable_cores and cpu.usable_cores != cpu.cores:
        cores = f"{cpu.usable_cores} of {cores} usable"
    yield Row("CPU", [join(cpu.model, cores) or "unknown"])
    is_limited = memory.total and memory.usable and memory.usable < memory.total
    limit = f"limited; the machine has {size(memory.total or 0)}" if is_limited else ""
    yield _meter_row("RAM", [limit], memory.used, memory.usable)
    for disk in report.disks:
        place = disk.path if len(report.disks) > 1 else ""
        yield _meter_row("Disk", [place], disk.used, disk.used + disk.free)


def _system_rows(page: Page) -> Iterator[Row]:
    host = page.report.host
    if page.read_at:
        yield Row("Read at", [clock(page.read_at, with_date=True)])
    if not page.has_summary:
        yield Row("Host", [host.platform, host.frontend])
    yield Row("OS", [host.os or "unknown", host.architecture, host.wsl and "WSL", host.container and "container"])
    yield Row("Python", [host.python, host.conda and f"conda {host.conda}", host.venv and "venv", host.executable])


def _device_rows(page: Page) -> Iterator[Row]:
    report = page.report
    for chip in report.accelerators:
        name = f"{chip.type.upper()} {chip.index}"
        model = [] if page.has_summary else [chip.name or "unknown", chip.memory_total and size(chip.memory_total)]
        if model or chip.uuid:
            yield Row(name, [*model, chip.uuid, _visibility(chip.visible)])
        for part in chip.partitions:
            memory = part.memory_total and size(part.memory_total)
            yield Row(f"{name} MIG", [part.name, memory, part.uuid, part.visible is False and "hidden"])
    if report.memory.shm is not None:
        yield Row("/dev/shm", [size(report.memory.shm)])
    yield from _energy_rows(report.energy)


def _software_rows(page: Page) -> Iterator[Row]:
    report, builds = page.report, []
    for framework in report.frameworks:
        is_in_summary = page.has_summary and framework.name in FRAMEWORKS
        title = framework_title(framework.name, None if is_in_summary else framework.version)
        builds.append(f"{title}: {framework.build or 'unknown'}")
    if builds:
        yield Row("Builds", builds)
    packages = report.packages.items()
    yield Row("Packages", [f"{name} {version}" for name, version in packages if version and name not in FRAMEWORKS])
    if absent := [name for name, version in packages if not version]:
        yield Row("Not found", [", ".join(absent)])
    yield Row("Features", [", ".join(name for name, on in report.features.items() if on) or "none"])
    accelerate = report.accelerate
    if accelerate.executable or accelerate.config_file or report.packages.get("accelerate"):
        yield Row("accelerate", [accelerate.executable or "no command", accelerate.config_file or "no config file"])
    for key, value in (accelerate.config or {}).items():
        yield Row("", [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)], setting=key)


def _host_rows(page: Page) -> Iterator[Row]:
    fates = {True: "kept", False: "lost with this runtime", None: "may be lost"}
    for cache in page.storage.caches:
        yield Row("Cache", [cache.owner, cache.path, fates[cache.persistent]])
    if page.record_fault:
        yield Row("Run record", [f"off, since it could not be started ({page.record_fault})"])
    if page.report.host.frontend == "colab" and page.project:
        line = 'GitHub rejects a notebook that Colab has saved with a widget. `setup(show="html")` makes none.'
        yield Row("Hint", [line], has_commands=True)


# A new section is a function and a row here. The details come last in a view that folds them away.
SECTIONS = (
    Section(_last_run_rows),
    Section(_project_rows),
    Section(_system_rows, is_detail=True),
    Section(_hardware_rows, has_meters=True),
    Section(_device_rows, is_detail=True),
    Section(_software_rows, is_detail=True),
    Section(_host_rows, is_detail=True),
)


def detail_rows(page: Page) -> list[Row]:
    return [row for section in SECTIONS if section.is_detail for row in section.rows(page)]


def problem_label(problem: Problem) -> str:
    return "Note" if problem.severity == "info" else problem.severity.capitalize()


def _where(host: Host) -> str:
    platform, frontend = platform_label(host.platform), frontend_label(host.frontend)
    if host.platform == "local":
        return frontend
    is_own = host.frontend in ("colab", "jupyter", "script", host.platform)
    return platform if is_own else f"{frontend} on {platform}"


def _accelerators(report: ReportFields) -> str:
    names = " + ".join(counted(chip.name or f"unnamed {chip.type.upper()}" for chip in report.accelerators))
    if not names:
        in_doubt = any(
            p.code in ("probe-failed", "gpu-driver-broken") and p.severity != "info" for p in report.problems
        )
        return "no accelerator found" if in_doubt else "CPU only"
    hidden = sum(chip.visible is False for chip in report.accelerators)
    return names + ("" if not hidden else " (hidden)" if hidden == len(report.accelerators) else f" ({hidden} hidden)")


def _group_row(chips: Sequence[Accelerator], *, named: bool) -> Row:
    first = chips[0]
    partitions = sum(len(chip.partitions) for chip in chips)
    holders = sorted({chip.holder_pid for chip in chips if chip.holder_pid})
    parts = (
        named and (first.name or "unknown"),
        _visibility(first.visible),
        first.cores and plural(first.cores, "core"),
        first.compute_capability and f"compute {first.compute_capability}",
        first.vendor == "amd" and first.architecture,
        first.driver and f"driver {first.driver}" + (f" (CUDA {first.cuda})" if first.cuda else ""),
        partitions and plural(partitions, "MIG instance"),
        (first.hosts or 1) > 1 and f"one of {first.hosts} hosts",
        holders and f"open in process {_briefly([str(pid) for pid in holders])}",
        len(chips) > 1 and first.memory_total and f"{size(first.memory_total)} each",
    )
    label = f"{first.type.upper()} {_ranges([chip.index for chip in chips])}"
    if first.unified_memory:
        return Row(label, parts, "shares the RAM")
    used = [chip.memory_used for chip in chips if chip.memory_used is not None]
    total = first.memory_total and first.memory_total * len(chips)
    return _meter_row(label, parts, sum(used) if len(used) == len(chips) else None, total)


def _meter_row(label: str, parts: Sequence[object], used: int | None, total: int | None) -> Row:
    if not total:
        return Row(label, parts, "size unknown")
    if used is None:
        return Row(label, parts, size(total))
    return Row(label, parts, f"{size(used)} of {size(total)} used", min(1.0, max(0.0, used / total)))


def _visibility(visible: bool | None) -> str:
    return {True: "", False: "hidden", None: "may be hidden"}[visible]


def _briefly(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} … {names[-1]}"


def _ranges(numbers: Sequence[int]) -> str:
    """Writes numbers as ranges, as in `0–3, 6`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _energy_rows(meters: Sequence[EnergyMeter]) -> Iterator[Row]:
    groups: dict[str, list[str]] = {}
    for meter in meters:
        state = meter.note or ("not readable" if meter.readable is False else None)
        path = meter.path if meter.kind in ("rapl", "zeusd") else None
        groups.setdefault(join(meter.kind, ", ".join(meter.metrics), path, state), []).append(meter.name)
    for description, names in groups.items():
        yield Row("Energy", [f"{_briefly(names)}: {description}"])
    if not groups:
        yield Row("Energy", ["no meters"])
