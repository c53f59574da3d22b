"""The pip commands that replace a framework, and leave alone what it shares with other packages."""

import re
from collections.abc import Mapping, Sequence

from nbenv._base.versions import dotted, release
from nbenv._doctor import advice, published_wheels
from nbenv._doctor.finding import build_of
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import framework_label
from nbenv._machine.report_records import Accelerator
from nbenv._machine.software.requirements import TORCH_DOMAINS

NO_BUILD = "No published build suits this GPU. Use another GPU, or accelerator='cpu'."
_PYTHON_FOR_JAX_0_12 = (3, 12)


def install_for(facts: Facts, framework: str, gpus: Sequence[Accelerator]) -> tuple[str, bool]:
    """How to get a build for these GPUs, and whether that replaces the installed one."""
    gpu = min(gpus, key=lambda each: each.unified_memory)  # a card, rather than built-in graphics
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
    return _jax_without_cuda(facts, gpu), True


def suitable_cudas(framework: str, gpus: Sequence[Accelerator], ceiling: tuple[int, ...]) -> list[tuple[int, ...]]:
    capabilities = [release(gpu.compute_capability) for gpu in gpus if gpu.compute_capability]
    return published_wheels.replacements(framework, ceiling, capabilities)


def _jax_without_cuda(facts: Facts, gpu: Accelerator) -> str:
    """Words the install of JAX for an AMD or an Intel GPU. From 0.12 on, its extras bring the GPU's libraries."""
    is_amd = gpu.vendor == "amd"
    if release(facts.host.python) < _PYTHON_FOR_JAX_0_12:
        packages, toolkit = (["jax[rocm7-local]"], "ROCm 7") if is_amd else (["jax", "jax-oneapi-plugin"], "oneAPI")
        return f"{advice.install(facts, '--upgrade', *packages)} On this Python, that needs {toolkit} on the machine."
    packages = ["jax[rocm]", "--extra-index-url", published_wheels.AMD_JAX_INDEX] if is_amd else ["jax[oneapi]"]
    return advice.install(facts, "--upgrade", *packages)


def _swap_torch(facts: Facts, gpu: Accelerator, cudas: Sequence[tuple[int, ...]]) -> str:
    """Words the commands that replace torch with a build for this GPU.

    pip takes one build for as good as another, and `--force-reinstall` would replace NumPy too. So it uninstalls.
    """
    domains, wanted = torch_domains(facts), _wanted_torch(facts)
    number, removing = release(wanted.removeprefix("==")), ["torch", *domains]
    if gpu.architecture in published_wheels.ONLY_FROM_AMD:
        packages = [name if name == "torchaudio" else f"{name}[device-{gpu.architecture}]" for name in removing]
        run = advice.run_install(facts, *packages, "--index-url", published_wheels.AMD_TORCH_INDEX, removing=removing)
        return f"{advice.sentence(run)} That is AMD's own build, which may be another release of torch."
    flavour, has_it, note = "xpu", False, ""
    if cudas:
        published = [cuda for cuda in cudas if published_wheels.torch_is_published(number, cuda)]
        flavour, has_it = "cu" + "".join(map(str, (published or cudas)[0])), bool(published)
        if not published and number[:2] > (last := published_wheels.last_torch_for(cudas[0])):
            note = f" That takes torch back to {dotted(last)}, the last release for CUDA {dotted(cudas[0])}."
    elif gpu.vendor == "amd":
        flavour, has_it = published_wheels.rocm_index(number, gpu.architecture or "")
    if published_wheels.is_past_the_tables("torch", dotted(number)):
        note = f" nbenv does not know where torch {dotted(number[:2])} is published, so that may give an older one."
    torch, index = f"torch{wanted if has_it else ''}", published_wheels.TORCH_INDEX + flavour
    return advice.sentence(advice.run_install(facts, torch, *domains, "--index-url", index, removing=removing)) + note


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


def meeting(facts: Facts, package: str, specifier: str) -> list[str]:
    """Gives pip's arguments for a release that meets a specifier. torch keeps its build, and what goes with it."""
    along = [*torch_domains(facts), *_torch_build_for(facts, specifier)] if package == "torch" else []
    return [package + without_tag(specifier), *along]


def pinned(facts: Facts, versions: Mapping[str, str]) -> list[str]:
    """Gives pip's arguments for exact releases. torch keeps today's build, since the GPU may have changed."""
    index = _torch_build_for(facts, versions["torch"]) if "torch" in versions else ()
    pins = [f"{name}=={without_tag(version)}" for name, version in versions.items()]
    return [*pins, "--extra-index-url", index[1]] if index else pins


def pinned_with_their_build(versions: Mapping[str, str]) -> list[str]:
    """Gives pip's arguments for exact releases, with the build that torch's names. PyPI has no `2.9.0+cu126`."""
    index = _index_of(versions.get("torch"))
    pins = [f"{name}=={version if index else without_tag(version)}" for name, version in versions.items()]
    return [*pins, "--extra-index-url", index] if index else pins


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
    index = _index_of(facts.software.packages.get("torch"))
    return ("--index-url", index) if index else ()


def _torch_build_for(facts: Facts, specifier: str) -> tuple[str, ...]:
    """Gives pip's options for another release of the installed build of torch.

    PyPI has every release, but each CUDA's index has only some.
    """
    cudas = build_of(facts, "torch").cuda
    number = release(specifier.removeprefix("=="))
    if cudas and number and not published_wheels.torch_is_published(number, cudas[0]):
        return ()
    return same_torch_build(facts)


def _index_of(torch_version: str | None) -> str | None:
    """Finds PyTorch's own index for a version with a build's tag."""
    tag = (torch_version or "").partition("+")[2]
    return published_wheels.TORCH_INDEX + tag if tag.startswith(("cpu", "cu", "rocm", "xpu")) else None
