"""Meets a request for an accelerator or a framework, or says why it cannot be met."""

import os
import sys
from collections.abc import Callable

from nbenv._base.errors import NbenvError
from nbenv._base.output import warn, write
from nbenv._base.words import with_article
from nbenv._doctor import advice
from nbenv._doctor.checks.hardware_checks import set_too_late
from nbenv._doctor.checks.python_checks import found_elsewhere
from nbenv._doctor.diagnosis import diagnose
from nbenv._doctor.evidence import failure, telling_lines, with_clues
from nbenv._doctor.finding import installed
from nbenv._doctor.trial_outcomes import KEEP_IT_ON_THE_CPU, ask_for_help, cause_among, known_cause, own_words
from nbenv._machine.devices import backends
from nbenv._machine.devices.backends import Started, is_installed
from nbenv._machine.devices.launchers import is_first
from nbenv._machine.devices.started_frameworks import Notes
from nbenv._machine.facts import Facts, Request, Trial
from nbenv._machine.frameworks import CHOICES, TORCH_PLUGINS, TPU_TAKERS, framework_label, kind_of

# nbenv cannot see these vendors' chips, nor AMD's and Intel's outside Linux. Only the framework can tell.
_UNSEEN_BUILDS = frozenset(plugin.backend for plugin in TORCH_PLUGINS.values())
_SEEN_ON_LINUX = frozenset({"rocm", "xpu"})
# What a backend's name insists on, and who makes it. ROCm's devices are called `cuda` too.
_INSISTED_ON = {"cuda": ("GPU", ("nvidia", "amd")), "mps": ("Apple GPU", ("apple",))}


def why_refused(facts: Facts) -> str | None:
    """What keeps setup() from meeting the request, if that is known before any framework starts."""
    request = facts.request
    if request.framework == "mlx" and kind_of(request.accelerator) == "tpu":
        return "MLX does not run on a TPU. Use framework='jax' or framework='torch'."
    return (
        _missing_hardware(facts) or (request.framework and not_installed(facts, request.framework)) or too_late(facts)
    )


def not_installed(facts: Facts, framework: str) -> str | None:
    if installed(facts, framework) or is_installed(framework):
        return None
    if elsewhere := found_elsewhere(facts, [framework]):
        return f"{framework_label(framework)} is not installed here. {elsewhere.message} {elsewhere.fix}"
    chips, requirement = facts.hardware.accelerators, framework
    if framework == "jax" and any(chip.type == "tpu" for chip in chips):
        requirement = "jax[tpu]"
    elif framework != "torch" and any(chip.vendor == "nvidia" for chip in chips):
        requirement = f"{framework}[cuda12]"
    elif framework == "mlx" and sys.platform == "linux":
        requirement = "mlx[cpu]"
    return f"{framework_label(framework)} is not installed. {_install(facts, requirement)}"


def _install(facts: Facts, requirement: str) -> str:
    """Words the install of a missing framework. What has never been imported needs no restart."""
    return advice.sentence(advice.online(facts, f"run {advice.pip(facts, 'install', requirement)}"))


def too_late(facts: Facts) -> str | None:
    """Explains that a framework has already started on another kind of device, if one has.

    JAX and torch_xla choose their platform once in a process.
    """
    accelerator, named = facts.request.accelerator, facts.request.framework
    wanted = kind_of(accelerator)
    if wanted != "auto":
        for view in facts.running:
            owner = TPU_TAKERS.get(view.framework)
            if owner is None or named not in (None, owner) or view.framework not in facts.started:
                continue
            kind = view.backend if view.backend in ("cpu", "tpu") else "gpu"
            # A GPU may still be had through another framework, and torch reaches one without XLA.
            has_other_way = wanted == "gpu" and (owner == "torch" or (not named and "torch" in facts.software.imported))
            if kind != wanted and not has_other_way and (accelerator, view.framework) != ("xla", "torch_xla"):
                return (
                    f"accelerator={accelerator!r} cannot be met: {framework_label(view.framework)} has already "
                    f"started on the {kind.upper()}, and cannot move. {advice.sentence(advice.restart(facts))}"
                )
    return None


def why_no_choice(facts: Facts, candidates: tuple[str, ...]) -> str | None:
    if not candidates:
        elsewhere = found_elsewhere(facts, CHOICES)
        fix = f"{elsewhere.message} {elsewhere.fix}" if elsewhere else _install(facts, "torch")
        return f"None of torch, JAX and MLX is installed. {fix}"
    if len(candidates) > 1:
        return (
            "Both torch and JAX could take this TPU, and the first to start keeps it. "
            "Say which, with framework='torch' or framework='jax' in setup()."
        )
    return not_installed(facts, candidates[0])


def _missing_hardware(facts: Facts) -> str | None:
    """Explains that the wanted hardware is absent. Returns None if it is there, or may be."""
    wanted, hardware = facts.request.accelerator, facts.hardware
    kind = kind_of(wanted)
    if kind not in ("gpu", "tpu") or not hardware.complete or _may_have_unseen(facts):
        return None
    chips = [chip for chip in hardware.accelerators if chip.visible is not False]
    name, vendors = _INSISTED_ON.get(wanted, (kind.upper(), None))
    if any((chip.type == "tpu") == (kind == "tpu") and (not vendors or chip.vendor in vendors) for chip in chips):
        return None
    cause = next((f for f in diagnose(facts).findings if f.code in ("gpu-hidden", "gpu-driver-broken")), None)
    if cause and wanted != "mps":
        return f"accelerator={wanted!r} cannot be met. {cause.message} {cause.fix}"
    there = chips and (chips[0].name or chips[0].type.upper())
    has = f"only {with_article(there)}" if there else f"no {name}"
    has_another_gpu = kind == "gpu" and any(chip.type != "tpu" for chip in chips)
    if wanted == "mps" or has_another_gpu:
        fix = f"Use accelerator={'gpu' if has_another_gpu else 'auto'!r}, which takes what is there."
    else:
        fix = advice.attach(facts, kind.upper())
    return f"accelerator={wanted!r} cannot be met: this machine has {has}. {fix}"


def _may_have_unseen(facts: Facts) -> bool:
    """Whether a framework is built for a device of the wanted kind that nbenv has no way to see."""
    wanted = facts.request.accelerator
    if wanted == "xla":  # torch_xla also drives other chips than TPUs, and the CPU, when it is told to
        return installed(facts, "torch_xla") is not None and facts.environ.get("PJRT_DEVICE", "") not in ("", "TPU")
    unseen = _UNSEEN_BUILDS | _SEEN_ON_LINUX if facts.on_windows or facts.host.wsl else _UNSEEN_BUILDS
    possible = {"gpu": unseen, "cuda": unseen & {"rocm"}}.get(wanted, frozenset())
    return any(build.backends & possible for build in facts.software.builds.values())


def why_not_accelerated(facts: Facts, trial: Trial) -> str:
    """The cause and the fix, as sentences, for a framework that has started on something else than was wanted."""
    findings = diagnose(facts._replace(trials=())).findings
    if cause := cause_among(findings, trial.framework, KEEP_IT_ON_THE_CPU) or known_cause(facts, trial, findings):
        return f"{cause.message} {cause.fix}"
    label = framework_label(trial.framework)
    if trial.framework == "jax" and trial.fallback:  # it keeps the platforms that it started with
        return f"{trial.fallback}. {advice.sentence(advice.restart(facts))}"
    if said := own_words(trial):
        return f"{label} said: {said}. {ask_for_help(facts)}"
    return f"{label} sees no such device. `nbenv.report(probe=True)` may tell more."


def why_broken(facts: Facts, trial: Trial) -> str:
    """The cause and the fix, for a framework that raised when it was started in this process."""
    findings = diagnose(facts._replace(trials=(trial,))).findings
    for cause in findings:
        if cause.code in ("tpu-busy", "restart-needed") and not cause.was_seen:
            return (
                f"{framework_label(trial.framework)} failed to start ({own_words(trial)}). {cause.message} {cause.fix}"
            )
    seen = (f"{each.message} {each.fix}" for each in findings if each.was_seen)
    return next(seen, f"{framework_label(trial.framework)} failed to start: {own_words(trial)}.")


def start_framework(facts: Facts, notes: Notes, read_again: Callable[[Request], Facts]) -> Started:
    """Starts the framework for `env.device`, on the accelerator that was asked for.

    `read_again` reads the machine anew, to explain a failure: packages and variables may have changed since setup().
    """
    request = facts.request
    candidates = backends.choose(facts)
    if reason := why_no_choice(facts, candidates):
        raise NbenvError(reason)
    framework, wanted = candidates[0], request.accelerator
    label = framework_label(framework)
    if request.framework is None:
        _tell_choice(notes, framework)

    def fresh_facts() -> Facts:
        return read_again(request._replace(framework=framework))

    try:
        started = backends.start(framework, backends.request_for(facts))
    except Exception as error:
        raise NbenvError(why_broken(fresh_facts(), with_clues(failure(framework, error)))) from error
    notes.started[framework] = Trial(framework, started.backend, started.names)
    if not started.meets(wanted):
        raise NbenvError(f"accelerator={wanted!r} cannot be met by {label}. {_why(fresh_facts(), framework, started)}")
    beside_one = facts.hardware.accelerators or facts.hardware.driver_fault
    if wanted == "auto" and started.kind == "cpu" and beside_one and is_first():
        warn(f"{label} is using the CPU. {_why(fresh_facts(), framework, started)}")
    elif started.kind == "gpu" and _a_mask_is_set(facts) and (late := next(set_too_late(fresh_facts()), None)):
        warn(f"{late.message} {late.fix}")
    return started


def _tell_choice(notes: Notes, framework: str) -> None:
    """Says once whether `env.device` is torch's or JAX's, when both are imported.

    Either could be meant, and the other's arrays cannot go on this device.
    """
    if sys.modules.get("torch") and sys.modules.get("jax") and not notes.has_told_choice and is_first():
        notes.has_told_choice = True
        other = "jax" if framework == "torch" else "torch"
        write(
            f"nbenv: torch and JAX are both imported, and env.device chose {framework_label(framework)}. "
            f"For {framework_label(other)}, pass framework={other!r} to setup().",
            sys.stderr,
        )


def _why(facts: Facts, framework: str, started: Started) -> str:
    trial = Trial(framework, started.backend, fallback=started.fallback, output=telling_lines(started.log))
    return why_not_accelerated(facts, with_clues(trial) if trial.words else trial)


def _a_mask_is_set(facts: Facts) -> bool:
    return any(tools.mask_variable in os.environ for tools in facts.hardware.tools.values() if tools.mask_variable)
