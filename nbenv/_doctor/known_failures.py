"""The failures whose cause is known, for the doctor and for the hint under a traceback. A new one is a row of KNOWN.

A row applies when its signature is in what the framework said, and its evidence is on this machine.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from nbenv._base.versions import release
from nbenv._base.words import listing
from nbenv._doctor import advice
from nbenv._doctor.finding import build_of, family, installed, sees_a_gpu, sees_a_tpu, wanted_chips
from nbenv._doctor.pip_commands import install_for, same_torch_build, without_tag
from nbenv._machine.facts import Facts, Trial
from nbenv._machine.frameworks import CHOICES, TENSORFLOW, framework_label, framework_title
from nbenv._machine.software.requirements import TORCH_DOMAINS

Blanks = dict[str, str] | None  # what goes into a row's cause and fix; None if the evidence is not there


class Known(NamedTuple):
    signature: str  # a regular expression
    cause: str  # this and the fix may use {label}, {restart} and the evidence's blanks
    fix: str
    source: str  # a report of it, or the code that says those words
    evidence: Callable[[Facts, Trial], Blanks] = lambda facts, trial: {}
    code: str = "framework-broken"  # if a check has found a problem with this code, that is the cause
    is_mended_by_replacing: bool = False
    is_a_hint: bool = True  # False: in a cell these words have other causes too, or a better hint


def _libtpu_pin(facts: Facts, trial: Trial) -> Blanks:
    name = trial.framework.replace("_", "-")
    pin = next((each for each in facts.software.mismatches if each.optional and each.package == name), None)
    if pin is None:
        return None
    other = "torch_xla" if name == "jax" else "jax"
    warning = ""
    if version := facts.software.packages.get(other):
        theirs = f" It pins {pin.needs}{pin.rival.specifier}, so use only one of the two here." if pin.rival else ""
        warning = f" {framework_title(other, version)} shares that libtpu, and may then stop working.{theirs}"
    wanted = pin.needs + pin.specifier
    return {"found": f"{pin.needs} {pin.found}", "wanted": wanted, "fix": advice.install(facts, wanted) + warning}


def _override(facts: Facts, trial: Trial) -> Blanks:
    override = trial.clues and trial.clues.override
    return override._asdict() if override else None


def _jax_libraries(facts: Facts, trial: Trial) -> Blanks:
    cudas, version = build_of(facts, "jax").cuda, facts.software.packages.get("jax")
    if trial.framework != "jax" or not cudas:
        return None
    return {"install": advice.run_install(facts, f"jax[cuda{cudas[-1][0]}]=={version}")}


def _jax_libraries_overridden(facts: Facts, trial: Trial) -> Blanks:
    override, libraries = _override(facts, trial), _jax_libraries(facts, trial)
    return override | libraries if override and libraries else None


def _jax_libraries_not_found(facts: Facts, trial: Trial) -> Blanks:
    blanks = _jax_libraries(facts, trial)
    is_set = facts.environ.get("LD_LIBRARY_PATH")
    return blanks and blanks | {"otherwise": " If pip has them already, try without LD_LIBRARY_PATH." if is_set else ""}


def _absent_platform(facts: Facts, trial: Trial) -> Blanks:
    value = facts.environ.get("JAX_PLATFORMS", "")
    possible = {"cpu"}
    for chip in (*wanted_chips(facts, "gpu"), *wanted_chips(facts, "tpu")):
        tools = facts.hardware.tools.get(chip.vendor)
        if tools and tools.backend in build_of(facts, "jax").backends:
            possible |= {chip.type, tools.backend or chip.type}
    is_absent = value and not possible.issuperset(value.lower().replace(" ", "").split(","))
    return {"value": repr(value)} if trial.framework == "jax" and is_absent else None


def _damage(facts: Facts, trial: Trial) -> Blanks:
    damage = trial.clues and trial.clues.damage
    if not damage:
        return None
    index = same_torch_build(facts) if damage.package in ("torch", *TORCH_DOMAINS) else ()
    pin = f"{damage.package}=={without_tag(damage.version)}"
    return {
        "file": damage.file,
        "package": damage.package,
        "state": "missing" if damage.is_missing else "not as it was installed",
        "fix": advice.install(facts, "--no-deps", "--force-reinstall", pin, *index),
    }


def _lacks(facts: Facts, trial: Trial) -> Blanks:
    lacks = trial.clues.lacks if trial.clues else ()
    if not lacks:
        return None
    wanted = [lack.needs + lack.specifier for lack in lacks]
    return {"package": lacks[0].package, "wanted": listing(wanted), "fix": advice.install(facts, *wanted)}


def _numpy_2(facts: Facts, trial: Trial) -> Blanks:
    version = facts.software.packages.get("numpy")
    if version is None or release(version) < (2,):
        return None
    if release(facts.host.python) >= (3, 13):  # NumPy 1 has no wheel for it
        return {"version": version, "fix": "Upgrade the package that failed to a release for NumPy 2."}
    return {"version": version, "fix": f"{advice.install(facts, 'numpy<2')} A newer {trial.framework} may do as well."}


def _other_torch(facts: Facts, trial: Trial) -> Blanks:
    name, version = trial.framework, facts.software.packages.get("torch")
    if version is None or name in CHOICES:
        return None
    fix = f"Install a build of {name} that is made for torch {version}, or uninstall it."
    if name in TORCH_DOMAINS:
        wanted = name, f"torch=={without_tag(version)}", *same_torch_build(facts)
        fix = advice.sentence(advice.run_install(facts, *wanted, removing=[name]))
    return {"version": version, "fix": fix}


def _another_build(facts: Facts, trial: Trial) -> Blanks:
    gpus, framework = wanted_chips(facts, "gpu"), family(trial.framework)
    if not gpus or framework not in (None, trial.framework):
        return None
    if framework is None:
        return {"gpu": gpus[0].name or "GPU", "fix": "Look for a build of it that lists this GPU, or compile it here."}
    fix = install_for(facts, framework, gpus)[0]
    index = same_torch_build(facts) if framework == "torch" else ()
    if index and index[-1] in fix:  # that is the build that has just failed
        fix = "Look for a build that lists this GPU, or use accelerator='cpu'."
    return {"gpu": gpus[0].name or "GPU", "fix": fix}


def _other_cuda(facts: Facts, trial: Trial) -> Blanks:
    needed, torch = re.search(_NO_CUDA_RUNTIME, trial.words), installed(facts, "torch")
    if needed is None or torch is None or not torch.build or trial.framework in (*CHOICES, TENSORFLOW):
        return None
    if any(cuda[0] == int(needed[1]) for cuda in build_of(facts, "torch").cuda):
        return None
    fix = (_other_torch(facts, trial) or {}).get("fix", "")
    return {"cuda": needed[1], "torch": framework_title("torch", torch.version), "build": torch.build, "fix": fix}


def _tensorflow_libraries(facts: Facts, trial: Trial) -> Blanks:
    tensorflow = facts.software.tensorflow
    if trial.framework != TENSORFLOW or tensorflow is None or trial.backend != "cpu":
        return None
    return {"install": advice.run_install(facts, f"{tensorflow.name}[and-cuda]=={tensorflow.version}")}


def _gpu_holder(facts: Facts, trial: Trial) -> Blanks:
    if not sees_a_gpu(facts) or "MPS backend" in trial.words:
        return None
    if facts.started:
        holders = listing(map(framework_label, sorted(facts.started)))
        return {
            "fix": f"This process has started {holders}, which may be what holds it. If so, {advice.restart(facts)}."
        }
    return {"fix": "Shut down the notebook or job that has it."}


_JAX_CANNOT_LOAD = r"Unable to load (CUDA|cu[A-Z]+|NCCL)|Outdated \w+ installation|The cu[A-Z]+ library was not found"
_NO_CUDA_RUNTIME = r"lib(?:cudart|nvrtc)\.so\.(\d\d)(?:\.\d)?: cannot open shared object"
_FOR_NUMPY_1 = r"compiled using NumPy 1\.x|_ARRAY_API not found|numpy\.dtype size changed|multiarray failed to import"
_FOR_ANOTHER_TORCH = (
    r"operator torch\w+::\w+ does not exist|undefined symbol: _ZN?K?(2at|3c10|5torch)|compiled with different CUDA"
)
_FOR_ANOTHER_PROTOBUF = r"Descriptors cannot (not )?be created directly|Protobuf Gencode/Runtime"
# The words of a package that was compiled against another release of the one that they lead to.
COMPILED_AGAINST = {_FOR_NUMPY_1: "numpy", _FOR_ANOTHER_TORCH: "torch", _FOR_ANOTHER_PROTOBUF: "protobuf"}
NO_KERNEL_IMAGE = (
    r"no kernel image is available|NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu|HIP error: invalid device function"
)
OUT_OF_MEMORY = r"out of memory|RESOURCE_EXHAUSTED|OUT_OF_MEMORY|ALLOC_FAILED"
_TAKE_IT_OUT = "Take {entry} out of {variable} in the shell, and start Python or Jupyter again from there."

KNOWN = (
    Known(
        r"PJRT API version|Unexpected PJRT_\w+ size|PJRT_Api\b.*(version|size)",
        "{found} is installed, but {label} is built for {wanted}.",
        "{fix}",
        "Kaggle/docker-python#1499",
        _libtpu_pin,
    ),
    Known(
        r"already in use by (another )?process|Device or resource busy",
        "Another process has the TPU, which cannot be shared.",
        "Shut down the notebook or job that has it.",
        "google/gvisor#11545",
        lambda facts, trial: {} if sees_a_tpu(facts) else None,
        "tpu-busy",
    ),
    Known(
        r"MPS backend out of memory \(MPS allocated: 0 bytes",
        "Apple's GPU is listed, but gives no memory at all, as happens on a virtual Mac.",
        "Use accelerator='cpu'.",
        "actions/runner-images#9918",
    ),
    Known(
        r"busy or unavailable",
        "The GPU is in use.",
        "{fix}",
        "the CUDA runtime's error 46",
        _gpu_holder,
        "gpu-busy",
    ),
    Known(
        OUT_OF_MEMORY,
        "The GPU is in use, or its memory is full.",
        "{fix}",
        "the CUDA runtime's error 2",
        _gpu_holder,
        "gpu-busy",
        is_a_hint=False,
    ),
    Known(
        r"Cannot dlopen some GPU libraries|Could not find cuda drivers|Could not load dynamic library 'libcu",
        "It cannot load the NVIDIA libraries that it needs.",
        "To get them, {install}.",
        "tensorflow/core/common_runtime/gpu/gpu_device.cc",
        _tensorflow_libraries,
    ),
    Known(
        _JAX_CANNOT_LOAD,
        "{variable} makes JAX load {library} from {entry}, ahead of any that pip installed.",
        _TAKE_IT_OUT + " If JAX then finds none, {install}.",
        "jax-ml/jax#30050",
        _jax_libraries_overridden,
    ),
    Known(
        r"undefined symbol|version \S+ not (found|defined)|cuDNN version incompatibility|Loaded runtime CuDNN",
        "{variable} makes {label} load {library} from {entry}, and that copy does not fit.",
        _TAKE_IT_OUT,
        "pytorch/pytorch#134929",
        _override,
    ),
    Known(
        r"Unable to initialize backend|Unknown backend|known backends",
        "JAX_PLATFORMS={value} insists on a backend that JAX does not have here.",
        "Unset it, and {restart}.",
        "jax/_src/xla_bridge.py",
        _absent_platform,
    ),
    Known(
        r"driver on your system is too old|driver version is insufficient|CUDA_ERROR_INSUFFICIENT_DRIVER",
        "NVIDIA's driver is too old for this build of {label}.",
        "Update NVIDIA's driver and restart the machine, or install a build for an older CUDA.",
        "the CUDA runtime's error 35",
        code="driver-too-old",
    ),
    Known(
        NO_KERNEL_IMAGE,
        "This build of {label} has no code for the {gpu}.",
        "{fix}",
        "the CUDA runtime's error 209",
        _another_build,
        "gpu-unsupported",
    ),
    Known(
        r"Error 802|system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY",
        "NVIDIA's Fabric Manager, which linked GPUs need, is not ready.",
        "Start the nvidia-fabricmanager service, in the driver's version, or ask the administrator to.",
        "pytorch/pytorch#35710",
    ),
    Known(
        r"Error 80[34]|forward compatibility was attempted|SYSTEM_DRIVER_MISMATCH|COMPAT_NOT_SUPPORTED_ON_DEVICE",
        "The CUDA driver library that {label} loaded does not match the kernel's driver.",
        "Restart the machine if the driver was updated. Otherwise, take any `compat` folder out of LD_LIBRARY_PATH.",
        "the CUDA runtime's errors 803 and 804",
        code="gpu-driver-broken",
    ),
    Known(
        r"Cannot re-initialize CUDA in forked subprocess",
        "This process was forked from one that had already started CUDA.",
        "Ask for `env.device` only inside the launched function, or start the workers with `spawn`.",
        "torch/cuda/__init__.py",
    ),
    Known(
        _FOR_NUMPY_1,
        "Something that {label} loads was compiled for NumPy 1, and NumPy {version} is installed.",
        "{fix}",
        "securefederatedai/openfederatedlearning#999",
        _numpy_2,
    ),
    Known(
        _NO_CUDA_RUNTIME,
        "{label} is compiled for CUDA {cuda}, but {torch} is built for {build}.",
        "{fix}",
        "the loader, on the name of CUDA's runtime",
        _other_cuda,
    ),
    Known(
        r"No module named|cannot open shared object|not found in the system path|Unable to load",
        "{package} needs {wanted}, which pip has not installed.",
        "{fix}",
        "the package's own metadata",
        _lacks,
        is_mended_by_replacing=True,
    ),
    Known(
        r"version .GLIBCXX_[\d.]+. not found",
        "The C++ library that was loaded, libstdc++, is older than {label} needs.",
        "Install a newer libstdc++. With conda, that is the package libstdcxx-ng from conda-forge.",
        "pytorch/pytorch#87279",
    ),
    Known(
        r"version .GLIBC_[\d.]+. not found",
        "This Linux's C library is older than this build of {label} needs.",
        "Use an older release of {label}, or a container with a newer Linux.",
        "ai4d-iasc/trixie#97",
    ),
    Known(
        r"OMP: Error #15",
        "Two packages have each loaded their own OpenMP library.",
        "Make an environment in which NumPy and {label} both come from pip, or both from conda.",
        "meta-pytorch/csprng#115",
    ),
    Known(
        r"built using AVX instructions",
        "This build of {label} needs AVX instructions, which this processor or emulator lacks.",
        "Use a Python that is native to this processor, or another machine.",
        "jaxlib's cpu_feature_guard",
        code="rosetta",
    ),
    Known(
        r"",  # a damaged install fails in any words
        "{file}, a file of {package}, is {state}.",
        "{fix}",
        "the package's own RECORD",
        _damage,
        is_mended_by_replacing=True,
        is_a_hint=False,
    ),
    Known(
        _JAX_CANNOT_LOAD,
        "JAX's CUDA plugin is installed, but cannot load the NVIDIA libraries that it needs.",
        "To get them, {install}.{otherwise}",
        "jax-ml/jax#29068",
        _jax_libraries_not_found,
    ),
    Known(
        _FOR_ANOTHER_TORCH,
        "{label} was compiled against another torch than the installed {version}.",
        "{fix}",
        "the loader, on torch's C++ names",
        _other_torch,
        is_mended_by_replacing=True,
    ),
)
