"""The pip commands that replace a framework, and leave alone what it shares with other packages."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nbenv._checks import advice, compatibility
from nbenv._checks.finding import build_of
from nbenv._core.facts import Facts
from nbenv._core.records import Accelerator
from nbenv._core.versions import dotted, release
from nbenv._core.words import framework_label
from nbenv._software.pins import TORCH_DOMAINS

NO_BUILD = "No published build suits this GPU. Use another GPU, or accelerator='cpu'."


def install_for(facts: Facts, framework: str, gpus: Sequence[Accelerator]) -> tuple[str, bool]:
    """How to get a build for these GPUs, and whether that replaces the installed one."""
    gpu = gpus[0]
    if gpu.architecture == "tegra":
        return f"Install NVIDIA's build of {framework_label(framework)} for this JetPack release.", True
    cudas = suitable_cudas(framework, gpus, release(gpu.cuda)) if gpu.vendor == "nvidia" else None
    if cudas == []:
        can_update = suitable_cudas(framework, gpus, (99,))
        return "Update NVIDIA's driver, and restart the machine." if can_update else NO_BUILD, False
    if framework == "torch":
        return _swap_torch(facts, gpu, cudas or ()), True
    if cudas:
        # The wheels of cuDNN and NCCL for two CUDAs overwrite each other's files.
        torchs = [cuda[:1] for cuda in build_of(facts, "torch").cuda]
        major = next((cuda for cuda in cudas if cuda in torchs), cudas[0])[0]
        return advice.install(facts, "--upgrade", f"{framework}[cuda{major}]"), True
    if gpu.vendor == "amd":
        return advice.install(facts, "--upgrade", f"{framework}[rocm7-local]"), True
    return advice.install(facts, "--upgrade", "jax", "jax-oneapi-plugin"), True


def suitable_cudas(framework: str, gpus: Sequence[Accelerator], ceiling: tuple[int, ...]) -> list[tuple[int, ...]]:
    capabilities = [release(gpu.compute_capability) for gpu in gpus if gpu.compute_capability]
    return compatibility.replacements(framework, ceiling, capabilities)


def _swap_torch(facts: Facts, gpu: Accelerator, cudas: Sequence[tuple[int, ...]]) -> str:
    """Words the commands that replace torch with a build for this GPU.

    pip takes one build for as good as another, and `--force-reinstall` would replace NumPy too. So it uninstalls.
    """
    pin, flavour = "", compatibility.ROCM_FLAVOUR if gpu.vendor == "amd" else "xpu"
    if cudas:
        wanted = _wanted_torch(facts)
        published = [cuda for cuda in cudas if compatibility.torch_is_published(release(wanted[2:]), cuda)]
        pin, flavour = wanted if published else "", "cu" + "".join(map(str, (published or cudas)[0]))
    domains, index = torch_domains(facts), compatibility.TORCH_INDEX + flavour
    run = advice.run_install(facts, f"torch{pin}", *domains, "--index-url", index, removing=["torch", *domains])
    return advice.sentence(run)


def _wanted_torch(facts: Facts) -> str:
    """Chooses the release of torch to install.

    The release that an add-on pins, else the installed one, which other packages may be built for.
    """
    for each in facts.software.mismatches:
        if (
            each.needs == "torch"
            and each.package not in TORCH_DOMAINS
            and not each.rival
            and each.specifier[:2] == "=="
        ):
            return without_tag(each.specifier)
    return f"=={dotted(release(facts.software.packages.get('torch')))}"


def without_tag(text: str) -> str:
    """A version or a specifier, less any `+cu128`."""
    return re.sub(r"\+[\w.]+", "", text)


def torch_domains(facts: Facts) -> list[str]:
    """Lists the installed packages that go with torch, such as torchvision.

    Named together with torch, pip finds versions of these that fit, instead of leaving them out of step.
    """
    return [name for name in ("torchvision", "torchaudio") if facts.software.packages.get(name)]


def same_torch_build(facts: Facts) -> tuple[str, ...]:
    """The options that keep pip from swapping the installed build for PyPI's."""
    tag = (facts.software.packages.get("torch") or "").partition("+")[2]
    return ("--index-url", compatibility.TORCH_INDEX + tag) if tag.startswith(("cpu", "cu", "rocm", "xpu")) else ()


def torch_build_for(facts: Facts, specifier: str) -> tuple[str, ...]:
    """Gives pip's options for another release of the installed build of torch.

    As `same_torch_build`, for another release. PyPI has every release, but each CUDA's index has only some.
    """
    cudas = build_of(facts, "torch").cuda
    number = release(specifier.removeprefix("=="))
    if cudas and number and not compatibility.torch_is_published(number, cudas[0]):
        return ()
    return same_torch_build(facts)
