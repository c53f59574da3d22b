"""Packages whose requirement on a framework, NumPy, Triton or one of NVIDIA's libraries is not met."""

from collections.abc import Iterator

from nbenv._base.words import first_few
from nbenv._doctor import advice
from nbenv._doctor.finding import WORST_FIRST, Check, Finding, family, installed, sees_a_tpu, wanted_chips
from nbenv._doctor.pip_commands import meeting, torch_domains, without_tag
from nbenv._machine.facts import Facts, Mismatch
from nbenv._machine.report_records import Severity
from nbenv._machine.software.distributions import normalise
from nbenv._machine.software.requirements import TORCH_DOMAINS


def mismatched(facts: Facts) -> Iterator[Finding]:
    """Finds the packages that are out of step: one finding each, however many others say so."""
    doubled = {normalise(duplicate.package) for duplicate in facts.software.duplicates}
    unmet = [each for each in facts.software.mismatches if doubled.isdisjoint((each.package, each.needs))]
    by_needed: dict[str, list[Mismatch]] = {}
    for each in sorted(unmet, key=lambda each: WORST_FIRST.index(_severity(facts, each))):
        if not each.optional or _libtpu_serves_one(facts):
            by_needed.setdefault(each.needs, []).append(each)
    for needed, group in by_needed.items():
        first, severity = group[0], _severity(facts, group[0])
        replaces_it = severity != "info" and not first.rival and family(needed) is not None
        yield Finding(
            "version-mismatch",
            severity,
            _message(group),
            _fix(facts, first, severity, [each[0] for each in by_needed.values()]),
            family(first.package if first.is_own else needed),
            explains=severity == "error" and first.package not in TORCH_DOMAINS,
            packages=(needed, *(each.package for each in group)),
            mended_with=_mended_with(first),
            replaces_it=replaces_it,
        )


def _libtpu_serves_one(facts: Facts) -> bool:
    """Whether an unmet pin on libtpu is to be expected here.

    JAX and torch_xla never pin the same release, so a TPU image with both meets one pin at most, and works.
    """
    return sees_a_tpu(facts) and not (installed(facts, "jax") and installed(facts, "torch_xla"))


def _mended_with(pin: Mismatch) -> str | None:
    """Names the framework whose reinstall would meet this pin.

    Installing torch also installs the Triton and the NVIDIA libraries that it pins.
    """
    return "torch" if pin.package == "torch" and pin.needs != "numpy" else family(pin.needs)


def _severity(facts: Facts, pin: Mismatch) -> Severity:
    """Decides how serious an unmet pin is.

    Hosted images work with many unmet pins, so one is a warning only if there is reason to expect harm.
    """
    if pin.optional:
        return "info"
    if not pin.is_own:
        return "warning" if pin.is_imported or (pin.is_tight and family(pin.needs)) else "info"
    if family(pin.needs) or pin.needs == "numpy":
        return "error"
    # NVIDIA's libraries serve a framework that was built for an earlier release of them.
    is_harmless = pin.needs.startswith("nvidia-") and not pin.wants_newer
    return "warning" if wanted_chips(facts, "gpu") and not is_harmless else "info"


def _message(group: list[Mismatch]) -> str:
    first = group[0]
    wants = [
        f"{each.package} {each.version} {'pins' if each.optional else 'needs'} {each.needs}{each.specifier}"
        for each in group
    ]
    told = "; ".join(first_few(wants, 4, "more need another version too"))
    message = f"{first.needs} {first.found} is installed, but {told}."
    if rival := first.rival:
        message += f" {rival.package} {rival.version} needs {rival.needs}{rival.specifier}, and no version suits both."
    return message


def _fix(facts: Facts, pin: Mismatch, severity: Severity, all_unmet: list[Mismatch]) -> str:
    step = _step(facts, pin, severity, all_unmet)
    if pin.optional:
        return f"Nothing, unless the TPU fails to start. If it does, {step}."
    if severity == "info":
        return f"Nothing, unless {pin.package} fails. If it does, {step}."
    fix = advice.sentence(step)
    if pin.rival and pin.needs.startswith("nvidia-") and pin.is_own:
        return f"{fix} {pin.rival.package} usually accepts the newer library. If not, give each its own environment."
    return (
        f"{fix} A newer torch would do as well."
        if (pin.package, pin.needs) == ("torch", "numpy") and not pin.rival
        else fix
    )


def _step(facts: Facts, pin: Mismatch, severity: Severity, all_unmet: list[Mismatch]) -> str:
    """Words the install that meets a pin or, where that would break another package, upgrades the one behind."""
    wanted, as_it_is = pin.needs + without_tag(pin.specifier), f"{pin.needs}=={without_tag(pin.found)}"
    if pin.is_own and pin.rival and pin.needs.startswith("nvidia-"):
        if not pin.wants_newer:
            return f"give {pin.package} and {pin.rival.package} an environment each"
        return advice.run_install(facts, wanted)
    if pin.rival and pin.wants_newer and severity != "info":
        return _upgrade(facts, pin.rival.package, wanted)
    if pin.rival or not (pin.is_own or (severity != "info" and family(pin.needs))):
        return _upgrade(facts, pin.package, as_it_is)
    if pin.needs == "torch":
        return advice.run_install(facts, *meeting(facts, pin.needs, pin.specifier))
    # Upgrading a framework alone leaves several of its parts behind.
    siblings = [each for each in all_unmet if each.package == pin.package and not each.rival and family(each.needs)]
    if pin in siblings:
        return advice.run_install(facts, *(each.needs + without_tag(each.specifier) for each in siblings))
    return advice.run_install(facts, wanted)


def _upgrade(facts: Facts, package: str, keeping: str) -> str:
    along = torch_domains(facts) if package == "torch" else []
    return advice.run_install(facts, "--upgrade", package, *along, keeping)


CHECKS = (Check(mismatched, ("version-mismatch",), can_pass=lambda facts: not facts.software.duplicates),)
