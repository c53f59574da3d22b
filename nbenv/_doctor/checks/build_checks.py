"""Frameworks that do not fit the GPU or its driver."""

from collections.abc import Iterator, Sequence

from nbenv._base.versions import dotted, release
from nbenv._doctor import advice, published_wheels
from nbenv._doctor.finding import Check, Finding, build_of, sees_a_gpu, tools_for, wanted_chips
from nbenv._doctor.pip_commands import NO_BUILD, install_for, suitable_cudas
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import CHOICES, framework_label, framework_title
from nbenv._machine.report_records import Accelerator, Framework, Severity

_COMPARED = ("cuda", "rocm", "xpu")  # Apple's GPU needs no build of its own
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def unfit_for_gpu(facts: Facts) -> Iterator[Finding]:
    """Finds the frameworks whose builds cannot use the GPUs.

    At most one finding a framework, whose fix suits the driver and the GPUs together.
    """
    gpus = [gpu for gpu in wanted_chips(facts, "gpu") if tools_for(facts, gpu).backend in _COMPARED]
    for framework in facts.software.frameworks:
        backends = build_of(facts, framework.name).backends
        if not gpus or framework.name not in CHOICES or not backends:
            continue
        served = [gpu for gpu in gpus if tools_for(facts, gpu).backend in backends]
        if not served:
            yield from _wrong_build(facts, framework, gpus)
        elif nvidia := [gpu for gpu in served if gpu.vendor == "nvidia"]:
            yield from _wrong_cuda(facts, framework, nvidia)
        elif framework.name == "torch" and "rocm" in backends:
            yield from _wrong_rocm(facts, framework, served)


def past_the_tables(facts: Facts) -> Iterator[Finding]:
    """Notes a GPU build that is too new to be judged, until it has been seen to work on the GPU."""
    backends = {tools_for(facts, gpu).backend for gpu in wanted_chips(facts, "gpu")} & {"cuda", "rocm"}
    tried = {trial.framework for trial in facts.trials if not trial.skipped}
    for framework in facts.software.frameworks:
        name, build = framework.name, build_of(facts, framework.name)
        if name not in CHOICES or name in tried or backends.isdisjoint(build.backends):
            continue
        if published_wheels.is_past_the_tables(name, framework.version, max(build.cuda, default=())):
            message = (
                f"{framework_title(name, framework.version)} for {framework.build} is newer than the builds that "
                "nbenv knows, so whether it has code for this GPU was not checked."
            )
            yield Finding("probe-failed", "info", message, advice.try_it(facts), name, explains=False)


def _wrong_build(facts: Facts, framework: Framework, gpus: Sequence[Accelerator]) -> Iterator[Finding]:
    gpu = min(gpus, key=lambda each: each.unified_memory)  # a card, rather than built-in graphics
    if framework.name == "mlx" and gpu.vendor != "nvidia":
        return
    what = "for the CPU only" if build_of(facts, framework.name).backends == {"cpu"} else f"for {framework.build}"
    message = (
        f"{framework_title(framework.name, framework.version)} is built {what}, so it cannot use the "
        f"{gpu.name or 'GPU'}."
    )
    # Nobody is surprised that a laptop's built-in graphics goes unused, or that JAX has no CUDA on Windows.
    is_minor = gpu.unified_memory and gpu.vendor != "nvidia"
    finding = Finding("cpu-only-build", "info" if is_minor else "warning", message, "", framework.name)
    if framework.name != "torch" and facts.on_windows:
        fix = f"Run {framework_label(framework.name)} under WSL 2, where it can use the GPU."
        yield finding._replace(severity="info", fix=fix)
    else:
        yield _with_install(facts, finding, [each for each in gpus if each.vendor == gpu.vendor])


def _wrong_cuda(facts: Facts, framework: Framework, gpus: Sequence[Accelerator]) -> Iterator[Finding]:
    builds = build_of(facts, framework.name).cuda
    if not builds:
        return
    cuda, ceiling = builds[0], release(gpus[0].cuda)
    built_for = f"{framework_title(framework.name, framework.version)} is built for CUDA {dotted(cuda)}"
    # NVIDIA's forward-compatibility libraries lift the ceiling on data-centre GPUs.
    if ceiling and cuda[0] > ceiling[0] and "/compat" not in facts.environ.get("LD_LIBRARY_PATH", ""):
        message = f"{built_for}, but driver {gpus[0].driver or 'here'} supports only up to CUDA {gpus[0].cuda}."
        yield _with_install(facts, Finding("driver-too-old", "error", message, "", framework.name), gpus)
        return
    covered = published_wheels.capabilities(framework.name, framework.version, cuda, facts.on_windows)
    oldest, too_new = covered or ((), (999,))
    unfit = [g for g in gpus if g.compute_capability and not oldest <= release(g.compute_capability) < too_new]
    if unfit:
        gpu = unfit[0]
        age = "old" if release(gpu.compute_capability) < oldest else "new"
        message = (
            f"{built_for}, and the {gpu.name or 'GPU'} (compute capability {gpu.compute_capability}) is too "
            f"{age} for that build."
        )
        fit = [each for each in gpus if each not in unfit]
        severity: Severity = "error" if not fit else "info" if gpu.visible is None else "warning"
        finding = Finding("gpu-unsupported", severity, message, "", framework.name)
        if fit and not suitable_cudas(framework.name, gpus, ceiling):
            only_fit = advice.set_variable(facts, "CUDA_VISIBLE_DEVICES", fit[0].uuid or str(fit[0].index))
            yield finding._replace(fix=only_fit)
        else:
            yield _with_install(facts, finding, gpus)


def _wrong_rocm(facts: Facts, torch: Framework, gpus: Sequence[Accelerator]) -> Iterator[Finding]:
    override = facts.hardware.architecture_override
    unfit = [gpu for gpu in gpus if published_wheels.rocm_lacks(torch.version, override or gpu.architecture or "")]
    if not unfit:
        return
    gpu, fit = unfit[0], [each for each in gpus if each not in unfit]
    own = gpu.architecture or ""
    message = f"{framework_title('torch', torch.version)} has no code for {override or own}, "
    message += f"which {_OVERRIDE} makes of" if override else "the architecture of"
    message += f" the {gpu.name or 'GPU'}."
    finding = Finding("gpu-unsupported", "info" if gpu.unified_memory else "warning", message, "", "torch")
    if override and not published_wheels.rocm_lacks(torch.version, own):
        yield finding._replace(fix=f"Unset {_OVERRIDE}, and {advice.restart(facts)}.")
    elif fit:  # an override would apply to those too
        yield finding._replace(fix=advice.set_variable(facts, "HIP_VISIBLE_DEVICES", str(fit[0].index)))
    elif own in published_wheels.ROCM_STAND_INS:
        fix = advice.set_variable(facts, _OVERRIDE, published_wheels.ROCM_STAND_INS[own])
        fix += " The GPU then runs a near relative's code, which usually works."
        if own in published_wheels.ONLY_FROM_AMD:
            fix += f" If not, there is a build for it. {install_for(facts, 'torch', [gpu])[0]}"
        yield finding._replace(fix=fix)
    elif published_wheels.rocm_builds_for(own) or own in published_wheels.ONLY_FROM_AMD:
        yield _with_install(facts, finding, gpus)
    else:
        yield finding._replace(fix=NO_BUILD)


def _with_install(facts: Facts, finding: Finding, gpus: Sequence[Accelerator]) -> Finding:
    assert finding.framework
    fix, replaces_it = install_for(facts, finding.framework, gpus)
    return finding._replace(fix=fix, mended_with=finding.framework, replaces_it=replaces_it)


def _can_judge(facts: Facts) -> bool:
    return sees_a_gpu(facts) and not any(past_the_tables(facts))


CHECKS = (
    Check(unfit_for_gpu, ("cpu-only-build", "driver-too-old", "gpu-unsupported"), can_pass=_can_judge),
    Check(past_the_tables, ("probe-failed",)),
)
