"""Hardware that is absent, hidden, broken or taken."""

from collections.abc import Iterator

from nbenv._base.words import MIB, listing, plural, size
from nbenv._doctor import advice
from nbenv._doctor.finding import Check, Finding, build_of, installed, sees_a_gpu, tools_for, wanted_chips
from nbenv._machine.facts import Facts, Mask, Trial
from nbenv._machine.frameworks import framework_label, kind_of
from nbenv._machine.report_records import Severity

_BUSY_SHARE = 0.6
_SMALL_SHM = 256 * MIB
_JAX_NAMES = {"gpu": {"gpu", "cuda", "rocm", "metal", "oneapi"}, "tpu": {"tpu"}}


def no_accelerator(facts: Facts) -> Iterator[Finding]:
    hardware, platform = facts.hardware, facts.platform
    known_absent = hardware.complete and not hardware.accelerators and not hardware.driver_fault
    if known_absent and platform.accelerator_menu and facts.request.accelerator != "cpu":
        message = f"This {platform.label} runtime has no GPU or TPU."
        yield Finding("no-accelerator", "info", message, advice.attach(facts, "GPU or TPU"))


def driver_broken(facts: Facts) -> Iterator[Finding]:
    fault = facts.hardware.driver_fault
    if fault is None or kind_of(facts.request.accelerator) in ("cpu", "tpu"):
        return
    severity: Severity = "error"
    if fault == "mismatch":
        message = "NVIDIA's library and its kernel driver are different versions, so no GPU can be used."
        fix = "Restart the machine, which loads the updated driver."
    elif fault == "unknown-error":
        message = "NVIDIA's driver answers 'Unknown Error', so no GPU can be used."
        fix = "Restart the container, which has lost the GPU." if facts.host.container else "Restart the machine."
    elif fault == "missing":
        message = "There is an NVIDIA GPU on the PCI bus, but NVIDIA's driver is not running it."
        fix = "Install NVIDIA's driver (on Ubuntu, `sudo ubuntu-drivers install`) and restart the machine."
    elif fault == "forbidden":
        message = "This process is not allowed to use NVIDIA's driver."
        fix = "Ask the administrator for access to /dev/nvidia*, usually through the `video` group."
    else:
        message = "There is an NVIDIA GPU with a driver, but libnvidia-ml.so.1 is missing or cannot reach it."
        fix = "Install the driver's libraries (on Ubuntu, `sudo ubuntu-drivers install`)."
    if fault in ("no-library", "forbidden") and (facts.host.container or facts.platform.runs_jobs):
        # A container or a job sees its host's PCI bus, whether or not it was given a GPU.
        severity, fix = "info", advice.attach(facts, "GPU")
        message = "This machine has an NVIDIA GPU, but this container or job has not been given it."
    elif fault == "forbidden" and facts.on_windows:  # a laptop answers so while its GPU is switched off
        severity, fix = "info", "Switch the GPU on in the laptop's power settings."
    elif facts.platform.accelerator_menu:
        fix = "Delete this runtime and connect to a new one."
    yield Finding("gpu-driver-broken", severity, message, fix)


def hidden(facts: Facts) -> Iterator[Finding]:
    if kind_of(facts.request.accelerator) in ("auto", "gpu"):
        for mask in facts.hardware.masks:
            gpus = [c for c in facts.hardware.accelerators if c.vendor == mask.vendor and c.type == "gpu"]
            if not gpus or any(gpu.visible is not False for gpu in gpus) or _started_before(facts, mask):
                continue
            on_purpose = mask.value.strip() in ("", "-1", "NoDevFiles") or bool(wanted_chips(facts, "gpu"))
            message = f"{mask.variable}={mask.value!r} hides {'the GPU' if len(gpus) == 1 else f'all {len(gpus)} GPUs'}"
            numbers = listing((str(gpu.index) for gpu in gpus), "or")
            message += "." if on_purpose else f": it must name each at most once, starting with {numbers}."
            yield Finding(
                "gpu-hidden",
                "info" if on_purpose else "warning",
                message,
                advice.set_variable(facts, mask.variable, str(gpus[0].index)),
            )
    platforms = facts.environ.get("JAX_PLATFORMS", "")
    for kind in _JAX_NAMES:
        if (
            _leaves_out(facts, kind)
            and wanted_chips(facts, kind)
            and installed(facts, "jax")
            and _jax_kind(facts) != kind
        ):
            message = f"JAX_PLATFORMS={platforms!r} keeps JAX off the {kind.upper()}."
            yield Finding("gpu-hidden", "info", message, advice.set_variable(facts, "JAX_PLATFORMS", ""), "jax")
    runtime = facts.environ.get("PJRT_DEVICE", "")
    if runtime and not runtime.startswith("TPU") and wanted_chips(facts, "tpu") and installed(facts, "torch_xla"):
        message = f"PJRT_DEVICE={runtime!r} keeps torch_xla off the TPU."
        yield Finding("gpu-hidden", "info", message, advice.set_variable(facts, "PJRT_DEVICE", "TPU"), "torch")


def set_too_late(facts: Facts) -> Iterator[Finding]:
    """Finds variables that were set after their framework had started.

    A framework reads these variables once, as it starts.
    """
    fix = f"{advice.sentence(advice.restart(facts))} Then set it before anything imports a framework."
    for mask in facts.hardware.masks:
        if view := _started_before(facts, mask):
            label = framework_label(view.framework)
            message = (
                f"{mask.variable}={mask.value!r} was set after {label} had started, so it has no effect here: "
                f"{label} still has the {plural(len(view.gpus or view.devices or ()), 'GPU')} that it started with."
            )
            yield Finding("set-too-late", "warning", message, fix)
    kind = _jax_kind(facts)
    if kind and _leaves_out(facts, kind):
        message = (
            f"JAX_PLATFORMS={facts.environ['JAX_PLATFORMS']!r} was set after JAX was imported, so it has no effect "
            f"here: JAX is on the {kind.upper()}."
        )
        yield Finding("set-too-late", "warning", message, fix)


def _started_before(facts: Facts, mask: Mask) -> Trial | None:
    """A started framework that has other GPUs than the mask leaves."""
    gpus = [chip for chip in facts.hardware.accelerators if chip.vendor == mask.vendor and chip.type == "gpu"]
    if not gpus or any(gpu.visible is None or gpu.partitions for gpu in gpus):
        return None
    left = [(gpu.uuid or "").removeprefix("GPU-") for gpu in gpus if gpu.visible]
    backend = tools_for(facts, gpus[0]).backend
    for view in facts.running:
        if view.gpus is not None and view.backend == backend:
            known = {uuid.removeprefix("GPU-") for uuid in view.gpus if uuid and backend == "cuda" and all(left)}
            if len(view.gpus) != len(left) or not known.issubset(left):
                return view
        # JAX may have fewer on purpose, as one rank of several.
        is_jax_on_them = (
            view.framework == "jax" and view.backend == "gpu" and backend in build_of(facts, "jax").backends
        )
        if is_jax_on_them and len(view.devices or ()) > len(left):
            return view
    return None


def _jax_kind(facts: Facts) -> str | None:
    """The kind of accelerator that JAX has started on in this process."""
    backend = next((view.backend for view in facts.running if view.framework == "jax"), None)
    return next((kind for kind, names in _JAX_NAMES.items() if backend in names), None)


def _leaves_out(facts: Facts, kind: str) -> bool:
    platforms = facts.environ.get("JAX_PLATFORMS", "")
    return bool(platforms) and _JAX_NAMES[kind].isdisjoint(platforms.lower().replace(" ", "").split(","))


def is_mostly_taken(used: float | None, total: int | None) -> bool:
    return bool(used and total and used > _BUSY_SHARE * total)


def busy(facts: Facts) -> Iterator[Finding]:
    gpus = [] if facts.started else wanted_chips(facts, "gpu")
    taken = [g for g in gpus if is_mostly_taken(g.memory_used, g.memory_total)]
    if not taken:
        return
    firsts = {(mask.vendor, mask.first) for mask in facts.hardware.masks}
    default = next((gpu for gpu in gpus if (gpu.vendor, gpu.index) in firsts), gpus[0])
    first, free = default if default in taken else taken[0], [gpu for gpu in gpus if gpu not in taken]
    assert first.memory_used
    assert first.memory_total
    message = f"Another process holds {size(first.memory_used)} of GPU {first.index}'s {size(first.memory_total)}"
    message += f", and most of {plural(len(taken) - 1, 'other GPU')}." if len(taken) > 1 else "."
    fix = "Shut down the notebook or job that holds it."
    if free and (variable := tools_for(facts, free[0]).mask_variable):
        fix = advice.set_variable(facts, variable, free[0].uuid or str(free[0].index))
    elif command := tools_for(facts, first).processes:
        fix += f" {advice.shell(facts, *command)} lists them."
    yield Finding("gpu-busy", "warning" if first is default and first.visible else "info", message, fix)


def shm_small(facts: Facts) -> Iterator[Finding]:
    shm = facts.hardware.memory.shm
    if shm is not None and shm < _SMALL_SHM:
        message = f"/dev/shm holds only {size(shm)}. DataLoader workers die with a bus error when it fills."
        fix = "Give DataLoader `num_workers=0`."
        if facts.platform.is_own_machine:
            in_container = "Start the container with `--shm-size=8g`."
            fix = in_container if facts.host.container else "Run `sudo mount -o remount,size=50% /dev/shm`."
        yield Finding("shm-small", "warning", message, fix, "torch")


def rosetta(facts: Facts) -> Iterator[Finding]:
    if facts.hardware.rosetta:
        message = (
            f"{facts.host.executable} is an Intel program, run through Rosetta: slow, and without MLX or a "
            "current torch."
        )
        fix = "Make a native environment, with `CONDA_SUBDIR=osx-arm64 conda create -n native python`."
        if not facts.host.conda:
            fix = "Install an arm64 Python, with `arch -arm64 /opt/homebrew/bin/brew install python`, and use that."
        yield Finding("rosetta", "warning", message, fix)


def _could_still_be_seen(facts: Facts) -> bool:
    """Whether a variable that hides nothing means that the frameworks have the chip. They read it only once."""
    has_started_well = bool(facts.running) and all(view.backend != "cpu" for view in facts.running)
    return bool(facts.hardware.accelerators) and (has_started_well or not facts.software.imported)


CHECKS = (
    Check(driver_broken, ("gpu-driver-broken",), can_pass=lambda facts: bool(facts.hardware.accelerators)),
    Check(rosetta, ("rosetta",)),
    Check(hidden, ("gpu-hidden",), can_pass=_could_still_be_seen),
    Check(set_too_late, ("set-too-late",), can_pass=lambda facts: bool(facts.running and facts.hardware.accelerators)),
    Check(no_accelerator, ("no-accelerator",), can_pass=lambda facts: bool(facts.hardware.accelerators)),
    Check(busy, ("gpu-busy",), can_pass=lambda facts: sees_a_gpu(facts) and not facts.started),
    Check(shm_small, ("shm-small",), can_pass=lambda facts: facts.hardware.memory.shm is not None),
)
