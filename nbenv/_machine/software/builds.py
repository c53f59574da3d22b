"""Which frameworks and GPU add-ons are installed, and what each was built for."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from nbenv._base.log import failing_alone
from nbenv._base.modules import find_module, list_folder
from nbenv._base.system import System, parse_fields
from nbenv._base.versions import release
from nbenv._machine.facts import AddOn, Build
from nbenv._machine.frameworks import FRAMEWORKS, TORCH_PLUGINS
from nbenv._machine.report_records import Framework
from nbenv._machine.software.distributions import Distribution, Installed, changed_at, normalise
from nbenv._machine.software.requirements import TORCH_DOMAINS, torch_companions

# The word in the name of a JAX or MLX plugin, and its backend.
_PLUGIN_BACKENDS = {"cuda": "cuda", "rocm": "rocm", "oneapi": "xpu", "metal": "metal", "cpu": "cpu"}
_MIXED_CASE = {"rocm": "ROCm", "metal": "Metal"}
_CUDA_LIBRARIES = ("nvidia-cu", "nvidia-nccl", "nvidia-nv")
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tensorflow-macos", "tf-nightly", "tf-nightly-cpu")

# The add-ons that are looked at whatever their version says, and how a message may spell each.
ADD_ON_NAMES = {
    "bitsandbytes": "bitsandbytes",
    "causal-conv1d": "causal.conv1d",
    "flash-attn": "flash.?att(n|ention)",
    "flash-attn-3": "flash.?att(n|ention)",
    "mamba-ssm": "mamba.ssm",
    "sageattention": "sageattention",
    "triton": "triton",
    "xformers": "xformers",
}
# As in `2.8.3+cu12torch2.8cxx11abiTRUE`, `2.1.2+pt24cu121` and `0.17.1+torch240cu121`.
_TORCH_IN_A_TAG = r"torch(\d)\.(\d+)|pt(\d)(\d+)|torch(\d)(\d+)\d"
_BITSANDBYTES_TAKES_THE_NEAREST = (0, 50)  # from this release on, of its libraries for one major version of CUDA


class _Backend(NamedTuple):
    name: str
    version: str = ""

    @property
    def label(self) -> str:
        return f"{_MIXED_CASE.get(self.name, self.name.upper())} {self.version}".strip()


def frameworks(installed: Installed, system: System, thorough: bool) -> list[tuple[Framework, Build]]:
    found = []
    for name, version, backends in _installed_frameworks(installed, system):
        names = frozenset(backend.name for backend in backends)
        cuda = sorted(filter(None, (release(backend.version) for backend in backends if backend.name == "cuda")))
        label = " + ".join(backend.label for backend in backends) or None
        companions = torch_companions(installed) if thorough and name == "torch" else ()
        build = Build(names, tuple(cuda), _installed_at(name, names, installed), companions)
        found.append((Framework(name=name, version=version, build=label), build))
    return found


def tensorflow(installed: Installed) -> tuple[Framework, Build] | None:
    """Reads which distribution of TensorFlow is installed, and what it was built for."""
    package = next(filter(None, map(installed.get, _TENSORFLOWS)), None)
    if package is None or package.version is None:
        return None
    info = System().read(os.path.join(package.directory, "tensorflow/python/platform/build_info.py")) or ""
    backends = {name for name in ("cuda", "rocm") if f"'is_{name}_build', True" in info}
    if "tensorflow-metal" in installed.by_name:
        backends = {"metal"}
    elif not backends and (info or package.name.endswith("cpu")):
        backends = {"cpu"}
    build = Build(frozenset(backends), installed_at=_installed_at(package.name, frozenset(backends), installed))
    return Framework(name=package.name, version=package.version, build=None), build


def distribution_name(framework: str) -> str:
    return TORCH_PLUGINS[framework].distribution if framework in TORCH_PLUGINS else normalise(framework)


def _installed_frameworks(installed: Installed, system: System) -> Iterator[tuple[str, str, list[_Backend]]]:
    has_libtpu = installed.get("libtpu") or installed.get("libtpu-nightly") or system.env("TPU_LIBRARY_PATH")
    tpu = [_Backend("tpu")] if has_libtpu else []
    version, backends = _torch(installed, system)
    if version:
        yield "torch", version, backends
    if version := _version("torch_xla", installed, system):
        yield "torch_xla", version, tpu or [_Backend("cpu")]
    for name, plugin in TORCH_PLUGINS.items():
        if version := installed.version(plugin.distribution):
            cann = _cann_version(system) if plugin.backend == "npu" else None
            yield name, version, [_Backend(plugin.backend, f"(CANN {cann})" if cann else "")]
    if version := _version("jax", installed, system):
        yield "jax", version, [*_jax_backends(installed), *tpu] or [_Backend("cpu")]
    if version := _version("mlx", installed, system):
        built_in = [_Backend("metal")] if system.platform == "darwin" else []
        yield "mlx", version, _backends(installed.by_name, "mlx-") or built_in


def _installed_at(framework: str, backends: frozenset[str], installed: Installed) -> float | None:
    own = distribution_name(framework), "numpy"
    runtime = FRAMEWORKS[framework].runs_on if framework in FRAMEWORKS else ()
    parts = runtime + (_CUDA_LIBRARIES if "cuda" in backends else ())
    names = [name for name in installed.by_name if name in own or name.startswith(parts)]
    return max((changed_at(each) for name in names for each in installed.by_name[name]), default=None) or None


def _version(name: str, installed: Installed, system: System) -> str | None:
    distribution = installed.get(name)
    if distribution is None:
        return None
    if name in installed.entries[distribution.directory] or find_module(name):
        return distribution.version
    system.fail(distribution.path, f"it is a leftover: {name} itself is gone", minor=True, fix="Delete it.")
    return None


def _torch(installed: Installed, system: System) -> tuple[str | None, list[_Backend]]:
    """Reads torch's version and backends.

    PyPI's metadata says `2.14.1` of every build. torch/version.py says which it is.
    """
    declared, distribution = _version("torch", installed, system), installed.get("torch")
    if distribution and "torch" in installed.entries[distribution.directory]:
        folder: str | None = os.path.join(distribution.directory, "torch")
    else:  # an editable install, or a build on PYTHONPATH
        spec = find_module("torch")
        folder = next(iter((spec and spec.submodule_search_locations) or ()), None)
    text = System().read(os.path.join(folder, "version.py")) if folder else None
    assignments = parse_fields(text or "", "=").items()  # `cuda: Optional[str] = '12.8'`
    values = {name.partition(":")[0]: value.strip("'\"") for name, value in assignments if value.startswith(("'", '"'))}
    version = values.get("__version__")
    if version is None:
        return declared, []
    if values.get("hip"):
        backend = _Backend("rocm", ".".join((values.get("rocm") or values["hip"]).split(".")[:2]))
    elif values.get("cuda"):
        backend = _Backend("cuda", values["cuda"])
    elif values.get("xpu") or version.endswith("+xpu"):
        backend = _Backend("xpu")
    else:
        backend = _Backend("mps" if system.platform == "darwin" and system.machine() == "arm64" else "cpu")
    return version, [backend]


def _jax_backends(installed: Installed) -> list[_Backend]:
    # conda-forge's jaxlib carries its plugin inside, with no distribution of its own.
    jaxlib = installed.get("jaxlib")
    bundled = list_folder(os.path.join(jaxlib.directory, "jax_plugins")) if jaxlib else []
    return (
        _backends(installed.by_name, "jax-")
        or _backends(bundled, "xla_")
        or _backends([((jaxlib and jaxlib.version) or "").partition("+")[2].partition(".")[0]], "")
    )


def _backends(names: Iterable[str], prefix: str) -> list[_Backend]:
    """Reads backends from plugins' names, such as CUDA 12 from `jax-cuda12-plugin` or `mlx-cuda-12`."""
    found = set()
    for name in names:
        if name.startswith(prefix):
            backend = name.removeprefix(prefix).removesuffix("-plugin")
            kind = backend.rstrip("-0123456789")
            if kind in _PLUGIN_BACKENDS:
                found.add(_Backend(_PLUGIN_BACKENDS[kind], backend.removeprefix(kind).lstrip("-")))
    return sorted(found)


def _cann_version(system: System) -> str | None:
    home = (
        system.env("ASCEND_HOME_PATH") or system.env("ASCEND_TOOLKIT_HOME") or "/usr/local/Ascend/ascend-toolkit/latest"
    )
    return system.read_fields(f"{home}/{system.machine()}-linux/ascend_toolkit_install.info", "=").get("version")


def add_ons(installed: Installed) -> Iterator[AddOn]:
    """Yields the known add-ons, and any other package whose version names the torch that it was compiled for."""
    for name, copies in installed.by_name.items():
        may_be_one = name in ADD_ON_NAMES or re.search(rf"\+.*({_TORCH_IN_A_TAG})", copies[0].folder)
        package = installed.get(name) if may_be_one and name not in TORCH_DOMAINS else None
        if package and package.version:
            with failing_alone(f"Reading the build of {name}"):
                yield _READERS.get(name, _from_its_tag)(AddOn(name, package.version), package)


def _from_its_tag(add_on: AddOn, package: Distribution) -> AddOn:
    """Reads the build from the version, or else from the name of the wheel, if it was installed by its address."""
    source = unquote(json.loads("".join(package.lines("direct_url.json")) or "{}").get("url", "")).rpartition("/")[2]
    tag = add_on.version.partition("+")[2] or source.partition("+")[2].partition("-")[0]
    torch, cuda = re.search(_TORCH_IN_A_TAG, tag), re.search(r"cu(1\d)", tag)
    return add_on._replace(
        torch=tuple(int(number) for number in torch.groups() if number) if torch else None,
        cudas=((int(cuda[1]),),) if cuda else (),
    )


def _bitsandbytes(add_on: AddOn, package: Distribution) -> AddOn:
    """Lists the CUDAs that it has a library for. It takes the one for torch's, unless the user has named another."""
    if os.environ.get("BNB_CUDA_VERSION"):
        return add_on
    found = re.findall(r"libbitsandbytes_cuda(\d\d)(\d)", " ".join(package.files()))
    cudas = {(int(major), int(minor)) for major, minor in found}
    if release(add_on.version) >= _BITSANDBYTES_TAKES_THE_NEAREST:
        return add_on._replace(cudas=tuple(sorted({cuda[:1] for cuda in cudas})))
    return add_on._replace(cudas=tuple(sorted(cudas)))


def _xformers(add_on: AddOn, package: Distribution) -> AddOn:
    built = json.loads(System().read(f"{package.directory}/xformers/cpp_lib.json") or "{}").get("version", {})
    # The releases that ask for a range of torch use its stable interface.
    is_tied = not any(re.match(r"torch[ (]*>", line) for line in package.requirements())
    torch = release(built.get("torch"))[:2] if is_tied else ()
    return add_on._replace(torch=torch or None, cudas=((built["cuda"] // 100,),) if built.get("cuda") else ())


_READERS = {"bitsandbytes": _bitsandbytes, "xformers": _xformers}
