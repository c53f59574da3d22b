"""Pure functions from facts to problems. A new diagnosis is a function, and a row of its file's CHECKS."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbenv._base.errors import explain
from nbenv._base.log import log_failure
from nbenv._base.redaction import without_exported_secrets
from nbenv._base.system import Failure
from nbenv._base.words import first_few, listing
from nbenv._doctor import advice
from nbenv._doctor.checks import (
    accelerate_checks,
    addon_checks,
    build_checks,
    hardware_checks,
    pin_checks,
    python_checks,
    run_checks,
    storage_checks,
    tpu_checks,
)
from nbenv._doctor.finding import WORST_FIRST, Check, Finding, chosen_frameworks, family
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import TENSORFLOW, to_be_tried
from nbenv._machine.report_records import Problem, Severity

# Of two fixes that replace one framework, the earlier stands: the build for the chip comes before the version.
_FILES = (
    run_checks,
    storage_checks,
    hardware_checks,
    python_checks,
    build_checks,
    tpu_checks,
    pin_checks,
    addon_checks,
    accelerate_checks,
)
CHECKS: tuple[Check, ...] = tuple(check for file in _FILES for check in file.CHECKS)
CODES = frozenset({"framework-broken", "probe-failed", *(code for check in CHECKS for code in check.codes)})
STORAGE_CODES = frozenset(code for check in storage_checks.CHECKS for code in check.codes)


class Diagnosis(NamedTuple):
    findings: list[Finding]
    problems: tuple[Problem, ...]  # the worst first
    passed: frozenset[str]  # the codes whose checks ran, and found nothing


def diagnose(facts: Facts) -> Diagnosis:
    findings, undecided = _run_checks(facts)
    try:
        findings = _with_trials(facts, findings)
    except Exception as error:
        log_failure("Judging the doctor's trials", error)
        findings.append(_could_not_check(["framework-broken"], error))
        undecided.add("framework-broken")
    findings = _with_one_plan(findings)
    findings += _unread(facts)

    tried = {trial.framework for trial in facts.trials if not trial.skipped}
    if not tried or not tried.issuperset(to_be_tried(facts)):
        undecided.add("framework-broken")
    if any(not failure.minor for failure in facts.failures):  # any check may have lacked what it needed
        undecided.update(CODES)
    return Diagnosis(findings, _problems(facts, findings), CODES - undecided - {each.code for each in findings})


def solved(before: Facts, now: Facts) -> frozenset[str]:
    """Lists the codes of the problems that have been put right between two refreshes.

    One that only can no longer be seen is not among them, as when its framework was uninstalled.
    """
    awaiting_restart = {family(each.package) for each in now.software.stale}
    out_of_sight = {*uninstalled(before, now), *filter(None, awaiting_restart)}
    findings = diagnose(before).findings
    in_doubt = {finding.code for finding in findings if finding.framework in out_of_sight}
    in_doubt.update(code for check in CHECKS if not check.is_comparable(before, now) for code in check.codes)
    return diagnose(now).passed.intersection(finding.code for finding in findings) - in_doubt


def uninstalled(before: Facts, now: Facts) -> list[str]:
    """Lists the frameworks that have gone between two refreshes."""
    return [name for name in before.software.builds if name not in now.software.builds and now.software.complete]


def _run_checks(facts: Facts) -> tuple[list[Finding], set[str]]:
    """Runs every check. Returns the findings, and the codes whose checks had nothing to go on."""
    findings: list[Finding] = []
    undecided: set[str] = set()
    for check in CHECKS:
        try:
            findings += check.find(facts)
            if not check.can_pass(facts):
                undecided.update(check.codes)
        except Exception as error:
            log_failure(f"The check for {check.codes[0]}", error)
            findings.append(_could_not_check(check.codes, error))
            undecided.update(check.codes)
    return findings, undecided


def _with_one_plan(findings: list[Finding]) -> list[Finding]:
    """Gives one fix to the findings that the same install would mend.

    A fix that replaces a framework is also the fix for whatever else that mends. Two would undo each other.
    """
    plans: dict[str | None, str] = {}
    for finding in findings:
        if finding.replaces_it and finding.severity != "info":
            plans.setdefault(finding.mended_with, finding.fix)
    return [finding._replace(fix=plans.get(finding.mended_with, finding.fix)) for finding in findings]


def _problems(facts: Facts, findings: list[Finding]) -> tuple[Problem, ...]:
    chosen = (*chosen_frameworks(facts), *([TENSORFLOW] if facts.software.tensorflow else []))
    problems = [
        Problem(
            code=finding.code,
            severity=_severity(finding, chosen),
            message=without_exported_secrets(finding.message),
            fix=without_exported_secrets(advice.for_this_notebook(facts, finding.fix)),
        )
        for finding in findings
    ]
    return worst_first(problems)


def worst_first(problems: Sequence[Problem]) -> tuple[Problem, ...]:
    return tuple(sorted(dict.fromkeys(problems), key=lambda problem: WORST_FIRST.index(problem.severity)))


def _severity(finding: Finding, chosen: Sequence[str]) -> Severity:
    """Decides how serious a finding is for this user.

    Trouble with a framework that is not going to be used is an info, or a warning if it was seen to fail.
    """
    if finding.framework is None or finding.framework in chosen:
        return finding.severity
    return "warning" if finding.was_seen else "info"


def _with_trials(facts: Facts, findings: list[Finding]) -> list[Finding]:
    if not facts.trials:
        return findings
    from nbenv._doctor.trial_outcomes import add_outcomes

    return add_outcomes(facts, findings, lambda earlier: _run_checks(earlier)[0])


def _could_not_check(codes: Sequence[str], error: Exception) -> Finding:
    message = f"nbenv's check for {listing(codes)} failed ({explain(error)})."
    return Finding("probe-failed", "warning", message, "Report it, with `print(nbenv.report().to_markdown())`.")


def _unread(facts: Facts) -> Iterator[Finding]:
    """Reports the readings that failed, with one finding for each cause."""
    by_cause: dict[tuple[str, str | None], list[Failure]] = {}
    for failure in sorted(set(facts.failures), key=lambda failure: (failure.minor, failure.what)):
        by_cause.setdefault((failure.cause, failure.fix), []).append(failure)
    for (cause, fix), failures in by_cause.items():
        subjects = listing(first_few(failure.what for failure in failures))
        if fix is None and (tool := next((failure.tool for failure in failures if failure.tool), None)):
            fix = f"See whether {advice.shell(facts, *tool)} fails too. If so, restart the machine."
        fix = fix or "Try again. Until it can be read, it is reported as unknown."
        yield Finding(
            "probe-failed", "info" if failures[0].minor else "warning", f"Could not read {subjects}: {cause}.", fix
        )
