"""Hints from what the doctor knows: its table of failures, and the GPU add-ons that do not fit."""

import re
import sys
from collections.abc import Callable

from nbenv._base.threads import within
from nbenv._doctor.diagnosis import diagnose
from nbenv._doctor.evidence import failure, with_clues
from nbenv._doctor.finding import Finding, family, installed, wanted_chips
from nbenv._doctor.hints.tracebacks import Frame, frames_of, message_of
from nbenv._doctor.known_failures import KNOWN, NO_KERNEL_IMAGE
from nbenv._doctor.trial_outcomes import cause_in_a_cell
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import FRAMEWORKS, TENSORFLOW
from nbenv._machine.software.builds import ADD_ON_NAMES
from nbenv._machine.software.distributions import normalise, read_installed

_SECONDS = 2.0
_FROM_THE_GPU = r"\b(CUDA|HIP|cuDNN|NVIDIA)\b"


def build_hint(error: BaseException, read_facts: Callable[[], Facts]) -> str | None:
    message, frames = message_of(error), frames_of(error)
    if isinstance(error, ModuleNotFoundError):  # which is about packages, not builds
        return None
    rows = [row for row in KNOWN if row.is_a_hint and re.search(row.signature, message)]
    add_ons = _add_ons_behind(message, frames)
    package = within(_SECONDS, lambda: _package_behind(error, message, frames)) if rows else None
    if add_ons and (unfit := _why_unfit(add_ons, diagnose(read_facts()).findings)):
        return f"{unfit.message} {unfit.fix}"
    if re.search(NO_KERNEL_IMAGE, message) and package in (None, "torch"):
        return _no_kernel_image(read_facts())
    if package is None:
        return None
    cause = cause_in_a_cell(read_facts(), with_clues(failure(package, error)), diagnose(read_facts()).findings)
    return cause and f"{cause.message} {cause.fix}"


def _add_ons_behind(message: str, frames: list[Frame]) -> set[str]:
    """Names the add-ons that raised the error, were being imported, or are what it speaks of."""
    modules = [frame.module for frame in frames if frame.is_an_import] + [frame.module for frame in frames[-1:]]
    names = {normalise(module.partition(".")[0]) for module in modules}
    if any(frame.module != "__main__" for frame in frames[-1:]) or "only supports" in message:
        names |= {name for name, spelling in ADD_ON_NAMES.items() if re.search(spelling, message, re.IGNORECASE)}
    return names & ADD_ON_NAMES.keys()


def _why_unfit(add_ons: set[str], findings: list[Finding]) -> Finding | None:
    """Picks a finding that sets one of the add-ons against torch or the GPU, or torch itself against the GPU."""
    for each in findings:
        is_torchs = (each.code, each.framework) == ("cpu-only-build", "torch") and each.severity != "info"
        if is_torchs or (add_ons.intersection(each.packages) and each.packages[0] in (*add_ons, "torch")):
            return each
    return None


def _package_behind(error: BaseException, message: str, frames: list[Frame]) -> str | None:
    """Names the package that failed, if it was being imported or has to do with a framework."""
    packages = read_installed()
    if importing := [frame for frame in frames if frame.is_an_import]:
        owner = packages.owner_of(importing[-1].file)
        module = importing[-1].module.partition(".")[0]
        return (module if module in FRAMEWORKS else normalise(owner.name)) if owner else None
    for module in (*(frame.module for frame in frames[-1:]), type(error).__module__):
        top = module.partition(".")[0]
        if top in (*FRAMEWORKS, TENSORFLOW):
            return top
        if family(top) or normalise(top) in ADD_ON_NAMES:
            return "jax" if top == "jaxlib" else normalise(top)
    # A method of a tensor leaves no frame.
    is_torchs = isinstance(error, RuntimeError) and "torch" in sys.modules and re.search(_FROM_THE_GPU, message)
    return "torch" if is_torchs else None


def _no_kernel_image(facts: Facts) -> str:
    """Words the hint for code that does not suit the GPU. CUDA reports that late, so torch may not be at fault."""
    unfit = (each for each in diagnose(facts).findings if each.code == "gpu-unsupported" and each.explains)
    if found := next(unfit, None):
        return f"{found.message} {found.fix}"
    gpu, torch = next(iter(wanted_chips(facts, "gpu")), None), installed(facts, "torch")
    capability = f" (compute capability {gpu.compute_capability})" if gpu and gpu.compute_capability else ""
    build = f" torch here is {torch.version}, for {torch.build}." if torch and torch.build else ""
    name = f"the {gpu.name}" if gpu and gpu.name else "this GPU"
    return f"The package that raised this was not compiled for {name}{capability}.{build}"
