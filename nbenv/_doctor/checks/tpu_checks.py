"""A TPU that is locked, or that the installed software cannot drive."""

from collections.abc import Iterator

from nbenv._base.versions import dotted, release
from nbenv._base.words import listing
from nbenv._doctor import advice
from nbenv._doctor.finding import Check, Finding, build_of, chosen_frameworks, installed, sees_a_tpu, wanted_chips
from nbenv._doctor.pip_commands import torch_domains
from nbenv._doctor.published_wheels import NEWEST_TORCH_XLA
from nbenv._machine.facts import Facts


def busy(facts: Facts) -> Iterator[Finding]:
    holders = [chip.holder_pid for chip in wanted_chips(facts, "tpu")]
    # If this process has a chip too, the others are its fellow ranks.
    if facts.pid not in holders and not facts.launched and (pids := sorted({str(pid) for pid in holders if pid})):
        message = (
            f"The TPU is open in {'process' if len(pids) == 1 else 'processes'} {listing(pids)}, and cannot be shared."
        )
        fix = f"Shut down that notebook or job. If it is a leftover, run {advice.shell(facts, 'kill', *pids)}."
        yield Finding("tpu-busy", "error", message, fix)


def runtime_missing(facts: Facts) -> Iterator[Finding]:
    chips = wanted_chips(facts, "tpu")
    if not chips or not facts.software.complete:
        return
    torch, xla, jax = (installed(facts, name) for name in ("torch", "torch_xla", "jax"))
    there_is = f"There is a {chips[0].name}, but"
    torch_lacks = torch is not None and "tpu" not in build_of(facts, "torch_xla").backends
    jax_lacks = jax is not None and "tpu" not in build_of(facts, "jax").backends
    for_jax = advice.install(facts, f"jax[tpu]=={jax.version}") if jax else ""
    for_torch = advice.install(facts, *_for_torch_xla(facts)) if torch else ""
    if xla and torch_lacks and jax_lacks:  # they pin different releases of the one libtpu
        for_jax = for_torch = for_jax if chosen_frameworks(facts) == ("jax",) else for_torch
    elif jax and not jax_lacks:
        for_torch += " That replaces the libtpu that JAX uses, so do it only if you want torch on the TPU."
    if torch_lacks:
        message = f"{there_is} torch needs {'libtpu' if xla else 'torch_xla'} to use it."
        finding = Finding("tpu-runtime-missing", "error", message, for_torch, "torch")
        yield finding._replace(mended_with="torch", replaces_it="torch" in chosen_frameworks(facts))
    if jax_lacks:
        yield Finding("tpu-runtime-missing", "error", f"{there_is} JAX needs libtpu to use it.", for_jax, "jax")
    if not torch and not jax:
        message = f"{there_is} neither JAX nor torch_xla is installed."
        yield Finding("tpu-runtime-missing", "error", message, advice.install(facts, "jax[tpu]"))


def _for_torch_xla(facts: Facts) -> list[str]:
    """The release of torch_xla that is installed, else the newest that the installed torch allows."""
    torch, xla = (release(facts.software.packages.get(name))[:2] for name in ("torch", "torch_xla"))
    minor = xla or min(torch or NEWEST_TORCH_XLA, NEWEST_TORCH_XLA)
    pin = f"=={dotted(minor)}.*"
    if minor == (2, 9):  # its extra wants libtpu 0.0.21 exactly, and only 0.0.21.1 has a wheel for Python 3.13
        return [f"torch{pin}", f"torch_xla{pin}", "libtpu==0.0.21.*", *torch_domains(facts)]
    return [f"torch{pin}", f"torch_xla[tpu]{pin}", *torch_domains(facts)]


def legacy_setup(facts: Facts) -> Iterator[Finding]:
    names = [name for name in ("COLAB_TPU_ADDR", "XRT_TPU_CONFIG") if facts.environ.get(name)]
    if names and facts.request.accelerator != "cpu":
        message = (
            f"{names[0]} is set, for the remote TPUs that Google has retired. Current JAX and torch_xla "
            "cannot reach those."
        )
        fix = f"Delete the lines that set {listing(names)} or call `setup_tpu()`: a TPU VM needs neither."
        yield Finding("tpu-legacy-setup", "warning", message, fix)


def tensorflow_conflict(facts: Facts) -> Iterator[Finding]:
    version = facts.software.packages.get("tensorflow")
    if version and installed(facts, "torch_xla") and wanted_chips(facts, "tpu"):
        message = f"tensorflow {version} is installed beside torch_xla, and takes the TPU for itself when imported."
        remove = advice.pip(facts, "uninstall", "-y", "tensorflow")
        fix = f"Run {remove}. If you need TensorFlow, install tensorflow-cpu."
        yield Finding("tpu-tensorflow-conflict", "warning", message, fix, "torch")


CHECKS = (
    Check(busy, ("tpu-busy",), can_pass=lambda facts: sees_a_tpu(facts) and not facts.launched),
    Check(runtime_missing, ("tpu-runtime-missing",), can_pass=sees_a_tpu),
    Check(legacy_setup, ("tpu-legacy-setup",)),
    Check(tensorflow_conflict, ("tpu-tensorflow-conflict",), can_pass=sees_a_tpu),
)
