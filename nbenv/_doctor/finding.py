"""What a check is, what it yields, and the questions that several checks ask."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from nbenv._machine.facts import Build, Facts, Tools, Trial
from nbenv._machine.frameworks import FRAMEWORKS, TENSORFLOW, candidates, kind_of
from nbenv._machine.report_records import Accelerator, Framework, Severity

WORST_FIRST = ("error", "warning", "info")


class Finding(NamedTuple):
    code: str
    severity: Severity
    message: str
    fix: str
    framework: str | None = None  # the only one that it affects
    explains: bool = True  # whether it can be why that framework fails, or ends on the CPU
    path: str | None = None  # the file that it is about
    packages: tuple[str, ...] = ()  # those whose requirements it is about
    was_seen: bool = False  # a framework was seen to fail because of it
    mended_with: str | None = None  # the framework whose replacement, for whatever reason, would mend this too
    replaces_it: bool = False  # its own fix is such a replacement


class Check(NamedTuple):
    find: Callable[[Facts], Iterable[Finding]]
    codes: tuple[str, ...]
    # Finding nothing is a pass only where this holds. Elsewhere the check had nothing to go on.
    can_pass: Callable[[Facts], bool] = lambda facts: True
    # Whether a later refresh still saw what an earlier one found fault with. If not, its pass solves nothing.
    is_comparable: Callable[[Facts, Facts], bool] = lambda before, now: True


def sees_a_gpu(facts: Facts) -> bool:
    return bool(wanted_chips(facts, "gpu"))


def sees_a_tpu(facts: Facts) -> bool:
    return bool(wanted_chips(facts, "tpu"))


def build_of(facts: Facts, framework: str) -> Build:
    return facts.software.builds.get(framework, Build())


def tools_for(facts: Facts, chip: Accelerator) -> Tools:
    return facts.hardware.tools.get(chip.vendor, Tools())


def chosen_frameworks(facts: Facts) -> tuple[str, ...]:
    return candidates(
        facts.request.framework,
        installed=[framework.name for framework in facts.software.frameworks],
        imported=facts.software.imported,
        started=facts.started,
        tpu=sees_a_tpu(facts),
    )


def wanted_chips(facts: Facts, kind: str) -> list[Accelerator]:
    """The visible chips of a kind, unless the user has asked for another kind."""
    chips = facts.hardware.accelerators if kind_of(facts.request.accelerator) in ("auto", kind) else ()
    return [chip for chip in chips if chip.type == kind and chip.visible is not False]


def installed(facts: Facts, name: str) -> Framework | None:
    return next((framework for framework in facts.software.frameworks if framework.name == name), None)


def owner_of(trial: Trial) -> str | None:
    """The framework whose trouble a trial's failure is."""
    return TENSORFLOW if trial.framework == TENSORFLOW else family(trial.framework)


def family(package: str) -> str | None:
    """The framework that a package belongs to."""
    name = package.lower().replace("_", "-").partition("-")[0]
    return next((row.name for row in FRAMEWORKS.values() if name in row.family), None)
