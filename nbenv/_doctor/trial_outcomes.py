"""What the doctor found. A failure is given a cause only on evidence, and is otherwise quoted."""

import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from nbenv._base.redaction import mask_secrets
from nbenv._doctor import advice
from nbenv._doctor.evidence import names_library
from nbenv._doctor.finding import Finding, build_of, family, owner_of, tools_for, wanted_chips
from nbenv._doctor.known_failures import KNOWN, OUT_OF_MEMORY, Known
from nbenv._machine.facts import Facts, Trial
from nbenv._machine.frameworks import TENSORFLOW, framework_label
from nbenv._machine.report_records import Severity

# Each in the order in which one causes the next.
_BREAK_IT = ("gpu-driver-broken", "driver-too-old", "gpu-unsupported", "version-mismatch", "duplicate-install")
_KEEP_IT_OFF = ("gpu-driver-broken", "gpu-hidden", "rosetta", "cpu-only-build", "tpu-runtime-missing", "tpu-busy")
KEEP_IT_ON_THE_CPU = (*_KEEP_IT_OFF, *_BREAK_IT)
_SOUNDS_LIKE_A_CAUSE = (
    r"(?i)error|fatal|fail|abort|what\(\)|undefined|unable|cannot|could not|not found|no such|warning|mismatch|"
    r"unexpected|incompatible|outdated"
)
_WANTS_A_GPU = r"libcuda\.so|NVIDIA driver|No CUDA GPUs|0 active drivers"
_MOST_QUOTED = 3


def add_outcomes(facts: Facts, findings: list[Finding], check: Callable[[Facts], list[Finding]]) -> list[Finding]:
    """Adds what the doctor's trials showed to the findings.

    `check` gives the findings that held under earlier facts.
    """
    findings = list(findings)
    broken = {trial.framework for trial in facts.trials if trial.error}
    for trial in facts.trials:
        owner, label = owner_of(trial), framework_label(trial.framework)
        if owner == TENSORFLOW and owner in facts.started and re.search(OUT_OF_MEMORY, trial.error or ""):
            trial = Trial(owner, skipped="the GPU is full, as it is once TensorFlow has started in this process")
        then = facts
        if trial.has_failed and trial.ran_under and trial.ran_under.read_at != facts.read_at:
            then = trial.ran_under._replace(frontend=facts.frontend)
        held = findings if then is facts else check(then)
        if trial.skipped and not any(finding.code == "tpu-busy" for finding in findings):
            message = f"{label} was not tried: {trial.skipped}."
            fix = "Ask for `env.device` to try it in earnest."
            if owner == TENSORFLOW:
                fix = "`tf.config.list_physical_devices()` shows what it can use."
            findings.append(Finding("probe-failed", "info", message, fix, owner))
        elif trial.error and (owner == trial.framework or owner not in broken):  # a plugin falls with torch
            cause = known_cause(then, trial, held) or _standing_cause(trial, held)
            _add(findings, held, cause, _seen(facts, trial, owner, "error", "does not work"))
        elif _ignores_the_gpu(then, trial) and not cause_among(held, owner, _KEEP_IT_OFF):
            cause = known_cause(then, trial, held) or cause_among(held, owner, _BREAK_IT)
            seen = _seen(facts, trial, owner, "warning", "is built for the GPU, but started on the CPU")
            _add(findings, held, cause, seen)
        for companion in trial.broken_companions:
            if trial.backend != "cpu" or not re.search(_WANTS_A_GPU, companion.words):
                seen = _seen(facts, companion, owner, "warning", "cannot be imported")
                _add(findings, held, known_cause(then, companion, held), seen._replace(mended_with=None))
    return findings


def cause_among(findings: list[Finding], framework: str | None, codes: tuple[str, ...]) -> Finding | None:
    related = [each for each in findings if each.explains and each.framework in (framework, None)]
    return next((each for code in codes for each in related if each.code == code), None)


def known_cause(facts: Facts, trial: Trial, findings: list[Finding]) -> Finding | None:
    """The cause that the failure's own words point to: one of the findings, or a row of the table."""
    shadows = [each for each in facts.software.shadows if each.module == trial.framework or each.path in trial.words]
    shadow = next((finding for finding in findings for each in shadows if finding.path == each.path), None)
    pins = _unmet_pins(facts, trial, findings)
    grave = next((pin for pin in pins if pin.severity != "info"), None)
    return shadow or grave or _from_table(facts, trial, findings) or next(iter(pins), None)


def cause_in_a_cell(facts: Facts, trial: Trial, findings: list[Finding]) -> Finding | None:
    """The cause of a failure in the user's own code, by the rows of the table that hold there too."""
    return _from_table(facts, trial, findings, [row for row in KNOWN if row.is_a_hint])


def own_words(trial: Trial) -> str:
    """The framework's error, and the last few other lines that sound like a cause. Secrets are masked."""
    first = trial.error or trial.fallback or ""
    gist = first.rpartition("Error: ")[2]
    others = [line for line in trial.output if not gist or gist not in line]
    decisive = [line for line in others if re.search(_SOUNDS_LIKE_A_CAUSE, line) or _has_signature(line)]
    # Failing those, what was printed last. The lines that follow an exception's first are mostly advice.
    before = list(takewhile(lambda line: line in others, trial.output))
    lines = [line.rstrip(".") for line in decisive[-_MOST_QUOTED:] or before[-1:]]
    quoted, first = "; ".join(lines), first.rstrip(".")
    return mask_secrets(f"{first} ({quoted})" if first and quoted else first or quoted)


def ask_for_help(facts: Facts) -> str:
    report = advice.bug_report(facts)
    return f"The cause is unknown. Search for those words, or ask for help with the Markdown report from {report}."


def _standing_cause(trial: Trial, findings: list[Finding]) -> Finding | None:
    """A fault that a check has found, if it can lead to this failure. A bad driver does not break an import."""
    codes: tuple[str, ...] = ("version-mismatch", "duplicate-install")
    if re.search(r"(?i)\b(cuda|gpu|nvidia|hip|rocm)|cudnn|cublas", trial.words):
        codes = _BREAK_IT
    if trial.framework != "torch" and "tpu" in trial.words.lower():
        codes = ("tpu-runtime-missing", *codes)
    return cause_among([each for each in findings if each.severity != "info"], owner_of(trial), codes)


def _has_signature(line: str) -> bool:
    return any(row.signature and re.search(row.signature, line) for row in KNOWN)


def _seen(facts: Facts, trial: Trial, owner: str | None, severity: Severity, what: str) -> Finding:
    """Words a failure as it is told if its cause stays unknown."""
    said = own_words(trial)
    message = f"{framework_label(trial.framework)} {what}{': ' if said else ''}{said}"
    message += "" if message.endswith("?") else "."
    return Finding("framework-broken", severity, message, ask_for_help(facts), owner, was_seen=True, mended_with=owner)


def _add(findings: list[Finding], held: list[Finding], cause: Finding | None, seen: Finding) -> None:
    """Adds a failure and its cause to the findings.

    A cause that is among the findings takes the failure in, so that the two are one problem.
    """
    if cause is None:
        findings.append(seen)
    elif cause not in held:
        mended_with = seen.framework if cause.mended_with else None
        message = f"{seen.message} {cause.message}"
        findings.append(seen._replace(code=cause.code, message=message, fix=cause.fix, mended_with=mended_with))
    elif same := next((each for each in findings if _subject(each) == _subject(cause)), None):
        severity = "error" if same.severity == "error" else seen.severity
        merged = same._replace(severity=severity, message=f"{same.message} {seen.message}", was_seen=True)
        findings[findings.index(same)] = merged
    else:
        message = f"{seen.message} When it was tried, this was the cause: {cause.message}"
        findings.append(seen._replace(message=message, fix="That has changed since, so run the doctor again."))


def _subject(finding: Finding) -> object:
    return finding.code, finding.framework, finding.path, finding.packages[:1]


def _unmet_pins(facts: Facts, trial: Trial, findings: list[Finding]) -> list[Finding]:
    """The findings about the failed package's own pins: on its framework, or on a library that it named."""
    name = trial.framework.replace("_", "-")
    needed = {
        pin.needs
        for pin in facts.software.mismatches
        if (pin.package == name or (name == "jax" and pin.is_own and family(pin.package) == name))
        and (family(pin.needs) or pin.needs in trial.words.lower() or names_library(trial.words, pin.needs))
        and not pin.optional
    }
    mismatches = (each for each in findings if each.code == "version-mismatch")
    return [each for each in mismatches if needed.intersection(each.packages[:1]) or each.packages == (name,)]


def _from_table(facts: Facts, trial: Trial, findings: list[Finding], rows: Sequence[Known] = KNOWN) -> Finding | None:
    owner = owner_of(trial)
    for row in rows:
        blanks = row.evidence(facts, trial) if re.search(row.signature, trial.words) else None
        if blanks is None:
            continue
        if row.code != "framework-broken" and (found := cause_among(findings, owner, (row.code,))):
            return found
        blanks |= {"label": framework_label(trial.framework), "restart": advice.restart(facts)}
        code = row.code if row.code.endswith("-busy") else "framework-broken"
        mended_with = owner if row.is_mended_by_replacing else None
        return Finding(code, "error", row.cause.format(**blanks), row.fix.format(**blanks), mended_with=mended_with)
    return None


def _ignores_the_gpu(facts: Facts, trial: Trial) -> bool:
    if trial.framework == TENSORFLOW:  # no check has compared its build with the GPU's maker
        usable = {tools_for(facts, gpu).backend or "metal" for gpu in wanted_chips(facts, "gpu")}
        return trial.backend == "cpu" and not usable.isdisjoint(build_of(facts, TENSORFLOW).backends or {"cuda"})
    is_for_gpu = not build_of(facts, trial.framework).backends.isdisjoint(("cuda", "rocm", "xpu", "mps", "metal"))
    return trial.backend == "cpu" and is_for_gpu and bool(wanted_chips(facts, "gpu"))
