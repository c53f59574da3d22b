"""GPU add-ons that do not fit torch's build or the GPU, and TensorFlow, which nbenv checks but does not set up."""

from collections.abc import Iterator, Sequence

from nbenv._base.versions import dotted, release
from nbenv._base.words import listing
from nbenv._doctor import advice
from nbenv._doctor.finding import Check, Finding, build_of, installed, wanted_chips
from nbenv._doctor.pip_commands import same_torch_build, without_tag
from nbenv._machine.facts import AddOn, Facts
from nbenv._machine.frameworks import TENSORFLOW
from nbenv._machine.report_records import Accelerator, Framework

_USE_SDPA = "Use torch's own attention, which in transformers is `attn_implementation='sdpa'`, or a newer GPU."
# From each project's own check: the release from which it holds, the oldest compute capability, and the way round.
_OLDEST_GPUS = {
    "flash-attn": ((2,), (8, 0), _USE_SDPA),
    "flash-attn-3": ((3,), (8, 0), _USE_SDPA),
    "sageattention": ((2,), (7, 5), _USE_SDPA),
    "triton": (
        (2,),
        (7, 0),
        "Leave out `torch.compile` and the libraries that are built on Triton, or use a newer GPU.",
    ),
}


def unfit_add_ons(facts: Facts) -> Iterator[Finding]:
    """Finds the add-ons that cannot work here, with one finding for each. No other build would mend an old GPU."""
    gpus, torch = [gpu for gpu in wanted_chips(facts, "gpu") if gpu.vendor == "nvidia"], installed(facts, "torch")
    if gpus and torch:
        for add_on in facts.software.add_ons:
            if finding := _too_old_a_gpu(add_on, gpus) or _another_build(facts, add_on, torch):
                yield finding._replace(framework="torch", explains=False, packages=(add_on.name,))


def _too_old_a_gpu(add_on: AddOn, gpus: Sequence[Accelerator]) -> Finding | None:
    since, oldest, fix = _OLDEST_GPUS.get(add_on.name, ((), (), ""))
    gpu = next((gpu for gpu in gpus if () < release(gpu.compute_capability) < oldest), None)
    if gpu is None or release(add_on.version) < since:
        return None
    message = (
        f"{add_on.name} {add_on.version} needs compute capability {dotted(oldest)} or more, and the "
        f"{gpu.name or 'GPU'} has {gpu.compute_capability}."
    )
    # Triton comes with torch, whether or not it is wanted.
    return Finding("gpu-unsupported", "info" if add_on.name == "triton" else "warning", message, fix)


def _another_build(facts: Facts, add_on: AddOn, torch: Framework) -> Finding | None:
    cudas, number = build_of(facts, "torch").cuda, release(torch.version)[:2]
    is_pinned = any((each.package, each.needs) == (add_on.name, "torch") for each in facts.software.mismatches)
    if not cudas or is_pinned:  # another check has found more, and its fix comes first
        return None
    if add_on.torch and add_on.torch != number:
        message = f"is compiled for torch {dotted(add_on.torch)}, but torch {torch.version} is installed"
    elif add_on.cudas and not any(cudas[0][: len(each)] == each for each in add_on.cudas):
        is_behind = len(add_on.cudas) > 2 and add_on.cudas[-1] < cudas[0]
        has = f"{dotted(add_on.cudas[-1])} and older" if is_behind else listing(map(dotted, add_on.cudas))
        message = f"is compiled for CUDA {has}, but torch {torch.version} is built for CUDA {dotted(cudas[0])}"
    else:
        return None
    fix = _fix(facts, add_on, torch, cudas[0])
    return Finding("version-mismatch", "warning", f"{add_on.name} {add_on.version} {message}.", fix)


def _fix(facts: Facts, add_on: AddOn, torch: Framework, cuda: tuple[int, ...]) -> str:
    keeping = f"torch=={without_tag(torch.version or '')}"
    if add_on.name == "bitsandbytes" and add_on.cudas[0] < cuda:
        return advice.install(facts, "--upgrade", "bitsandbytes", keeping)
    if add_on.name == "xformers":  # PyTorch's index has one for each of its own builds
        run = advice.run_install(facts, "xformers", keeping, *same_torch_build(facts), removing=["xformers"])
        return advice.sentence(run)
    wanted = f"torch {dotted(release(torch.version)[:2])} and CUDA {dotted(cuda)}"
    return f"Install a build of it for {wanted}, or remove it with {advice.pip(facts, 'uninstall', '-y', add_on.name)}."


def tensorflow_unfit_or_untried(facts: Facts) -> Iterator[Finding]:
    gpus, tensorflow = wanted_chips(facts, "gpu"), facts.software.tensorflow
    if tensorflow is None or not gpus:
        return
    title, gpu = f"{tensorflow.name} {tensorflow.version}", gpus[0]
    if gpu.vendor == "nvidia" and build_of(facts, TENSORFLOW).backends == {"cpu"}:
        message = f"{title} is built for the CPU only, so it cannot use the {gpu.name or 'GPU'}."
        if facts.on_windows:
            yield Finding("cpu-only-build", "info", message, "Run it under WSL 2, where it can.", TENSORFLOW)
        else:
            run = advice.run_install(facts, "tensorflow[and-cuda]", removing=[tensorflow.name])
            yield Finding("cpu-only-build", "warning", message, advice.sentence(run), TENSORFLOW)
    elif not any(trial.framework == TENSORFLOW for trial in facts.trials):
        message = f"Whether {title} can use the {gpu.name or 'GPU'} has not been checked."
        yield Finding("probe-failed", "info", message, advice.try_it(facts), TENSORFLOW, explains=False)


CHECKS = (
    Check(unfit_add_ons, ("gpu-unsupported", "version-mismatch")),
    Check(tensorflow_unfit_or_untried, ("cpu-only-build", "probe-failed")),
)
