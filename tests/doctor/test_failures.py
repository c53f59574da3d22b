"""What a failed trial is put down to: each row of the table, what falls short of it, and the clues on the disk."""

import base64
import hashlib
import os
import re

import pytest

from nbenv._base.words import GIB
from nbenv._doctor import evidence
from nbenv._doctor.evidence import failure, telling_lines
from nbenv._doctor.known_failures import KNOWN
from nbenv._machine.facts import Clues, Damage, Lack, Override
from nbenv._machine.software import distributions
from tests.rig import needs
from tests.rig.facts import APPLE, MadeFacts
from tests.rig.tree import write_files

LAPTOP = MadeFacts()
TORCH = LAPTOP.with_gpus().with_torch("2.11.0+cu128")
JAX = LAPTOP.with_gpus().with_framework("jax", "0.7.2", "cuda", cuda=(12,))
MAC = LAPTOP.with_chips(APPLE).with_framework("torch", "2.11.0", "mps")
TPU = LAPTOP.with_tpus().with_framework("jax", "0.7.2", "tpu")
CONDA = LAPTOP.with_gpus(compute_capability="6.0").with_framework("torch", "2.11.0", "cuda", cuda=(12, 8))
NUMPY_1, NUMPY_2 = (TORCH.with_packages(numpy=v).with_host(python="3.11.9") for v in ("1.26.4", "2.1.3"))
OLD_FOLDER = Clues(override=Override("LD_LIBRARY_PATH", "/opt/cuda", "libcusparse.so.12"))
NO_SYMPY = Clues(lacks=(Lack("torch", "sympy", ">=1.13"),))
NO_FILE = Clues(Damage("torch", "2.11.0+cu128", "torch/lib/libc10.so", is_missing=True))
MPS = "MPS backend out of memory (MPS allocated: {}, other allocations: 0 bytes). Tried to allocate 256 bytes"
NO_CUSPARSE, UNKNOWN = "Unable to load cuSPARSE. Is it installed?", "The cause is unknown."
CASES = [
    (TPU, "Unexpected PJRT_Plugin_Attributes_Args size", None, UNKNOWN),
    (TPU, "The TPU is already in use by process with pid 7", None, "Shut down the notebook"),
    (TPU, "The TPU is already in use by another process probably owned by another user", None, "Shut down the"),
    (TORCH, "CUDA error: CUDA-capable device(s) is/are busy or unavailable", None, "Shut down the notebook"),
    (TORCH, "Cannot dlopen some GPU libraries", None, UNKNOWN),
    (TORCH, "libcudart.so.13: cannot open shared object file", None, UNKNOWN),
    (TORCH, "[Errno 16] Device or resource busy", None, UNKNOWN),
    (MAC, MPS.format("0 bytes"), None, "accelerator='cpu'"),
    (MAC, MPS.format("8 GB"), None, UNKNOWN),
    (TORCH, "CUDA error: out of memory", None, "Shut down the notebook"),
    (TORCH.with_fields(started=frozenset({"jax"})), "CUDA error: out of memory", None, "This process has started JAX"),
    (LAPTOP.with_torch("2.11.0+cpu"), "DefaultCPUAllocator: out of memory", None, UNKNOWN),
    (JAX, NO_CUSPARSE, OLD_FOLDER, "Take /opt/cuda out of LD_LIBRARY_PATH"),
    (JAX, NO_CUSPARSE, None, 'install "jax[cuda12]==0.7.2"`.'),
    (TORCH, "undefined symbol: __nvJitLinkAddData_12_1", OLD_FOLDER, "Take /opt/cuda out of LD_LIBRARY_PATH"),
    (TORCH, "undefined symbol: __nvJitLinkAddData_12_1", None, UNKNOWN),
    (TORCH, "cusparse was given a bad argument", OLD_FOLDER, UNKNOWN),
    (JAX.with_variables(JAX_PLATFORMS="cuda,tpu"), "Unable to initialize backend 'tpu'", None, "Unset it"),
    (JAX.with_variables(JAX_PLATFORMS="cuda"), "Unable to initialize backend 'cuda': INTERNAL", None, UNKNOWN),
    (TORCH, "The NVIDIA driver on your system is too old", None, "Update NVIDIA's driver"),
    (CONDA, "CUDA error: no kernel image is available for execution on the device", None, "whl/cu126"),
    (TORCH.with_torch("2.11.0+cu126"), "CUDA error: no kernel image is available", None, "Look for a build"),
    (TORCH, "Error 802: system not yet initialized", None, "nvidia-fabricmanager"),
    (TORCH, "Error 804: forward compatibility was attempted on non supported HW", None, "`compat` folder"),
    (TORCH, "Cannot re-initialize CUDA in forked subprocess", None, "inside the launched function"),
    (NUMPY_2, "Failed to initialize NumPy: _ARRAY_API not found", None, 'install "numpy<2"'),
    (NUMPY_1, "numpy.dtype size changed", None, UNKNOWN),
    (TORCH, "No module named 'sympy'", NO_SYMPY, 'install "sympy>=1.13"`'),
    (TORCH, "No module named 'sympy'", None, UNKNOWN),
    (TORCH, "libstdc++.so.6: version `GLIBCXX_3.4.30' not found", None, "libstdcxx-ng"),
    (TORCH, "libc.so.6: version `GLIBC_2.29' not found", None, "newer Linux"),
    (TORCH, "OMP: Error #15: Initializing libiomp5md.dll", None, "both come from pip"),
    (JAX, "This version of jaxlib was built using AVX instructions", None, "native to this processor"),
    (TORCH, "libc10.so: cannot open", NO_FILE, "--no-deps --force-reinstall torch==2.11.0 --index-url"),
    (TORCH, "undefined symbol: _ZN3c104cuda9SetDeviceEi", None, UNKNOWN),
]


@pytest.mark.parametrize(("made", "error", "found", "fix"), CASES)
def test_a_fix_needs_both_the_words_and_the_evidence(made, error, found, fix):
    [problem] = made.with_trial(made.facts.software.frameworks[0].name, error=error, clues=found).problems()
    assert problem.severity == "error"
    assert error in problem.message
    assert fix in problem.fix
    assert ("reinstall" in problem.fix) == (found is NO_FILE)


def test_every_row_has_a_source_and_a_case():
    for row in KNOWN:
        assert row.source, row.cause
        assert any(re.search(row.signature, error) for _, error, _, _ in CASES), row.cause


def test_a_broken_cpu_build_beside_a_gpu_gets_one_fix():
    for found in (None, NO_FILE):
        first, second = TORCH.with_torch("2.11.0+cpu").with_trial("torch", error="OSError: 5", clues=found).problems()
        assert first.fix == second.fix
        assert "whl/cu126" in first.fix


def test_a_bad_driver_is_not_blamed_for_a_failed_import():
    made = TORCH.with_torch("2.11.0+cu130")
    assert set(made.with_trial("torch", error="KeyError: 3").severities()) == {"driver-too-old", "framework-broken"}
    assert set(made.with_trial("torch", error="CUDA error: initialization error").severities()) == {"driver-too-old"}


def test_a_framework_that_is_not_chosen_but_fails_is_a_warning():
    made = JAX.with_torch("2.11.0+cu128").with_trial("jax", error="KeyError: 3")
    assert made.severities() == {"framework-broken": "warning"}


def test_a_failure_keeps_the_explanation_that_held_when_it_ran():
    then = JAX.with_variables(JAX_PLATFORMS="rocm")
    trial = {"error": "Unable to initialize backend 'rocm'", "ran_under": then.facts}
    later = JAX.with_fields(read_at=then.facts.read_at + 60)
    assert later.with_trial("jax", **trial).problems() == then.with_trial("jax", **trial).problems()
    assert "JAX_PLATFORMS='rocm' insists" in later.with_trial("jax", **trial).problems()[0].message


def test_a_cause_that_has_gone_is_still_told():
    then = LAPTOP.with_gpus(memory_used=14 * GIB).with_torch("2.11.0+cu128")
    later = TORCH.with_fields(read_at=then.facts.read_at + 60)
    [problem] = later.with_trial("torch", error="CUDA error: out of memory", ran_under=then.facts).problems()
    assert "Another process holds 14.0 GiB" in problem.message
    assert "run the doctor again" in problem.fix


def test_only_the_decisive_lines_are_quoted_and_no_secret():
    log = """\
I0000 Loading the plugin
ERROR:jax._src.xla_bridge:444: Jax plugin configuration error
Traceback (most recent call last):
  File "/site/jax_plugins/xla_cuda12/__init__.py", line 197, in _version_check
    raise RuntimeError(err_msg) from e
RuntimeError: cuInit failed with HF_TOKEN=hunter2
/site/old.py:3: DeprecationWarning: going away
  warnings.warn("this failed")
WARNING: An NVIDIA GPU may be present on this machine, but a CUDA-enabled jaxlib is not installed.
"""
    [problem] = JAX.with_trial("jax", backend="cpu", output=telling_lines(log)).problems()
    assert (
        problem.message
        == (
            "JAX is built for the GPU, but started on the CPU: ERROR:jax._src.xla_bridge:444: Jax plugin configuration "
            "error; RuntimeError: cuInit failed with HF_TOKEN=***"
        )
        + "."
    )
    assert problem.fix.startswith(UNKNOWN)
    assert "--markdown" in problem.fix


def test_a_logs_times_are_left_out():
    log = "".join(f"2026-01-02 03:04:0{second}.1: I external/stub.cc:31] No drivers.\n" for second in range(3))
    assert telling_lines(log) == ("No drivers.",)


def test_the_exception_behind_an_exception_is_quoted():
    error = ImportError("Something went wrong.\n\nRead the manual.")
    error.__cause__ = OSError("libopenblas.so.0: cannot open")
    [problem] = TORCH.with_fields(trials=(failure("torch", error),)).problems()
    assert problem.message.endswith("ImportError: Something went wrong (OSError: libopenblas.so.0: cannot open).")


def test_on_kaggle_pip_needs_the_internet():
    for platform, is_told in (("kaggle", True), ("colab", False)):
        fix = TORCH.on(platform).with_torch("2.11.0+cpu").problem("cpu-only-build").fix
        assert ("Internet on under Settings > Internet" in fix) is is_told
        assert "%pip install" in fix


@pytest.fixture
def look(disk, monkeypatch):
    """A sound torch, with a requirement, and a call that looks for clues to its failure."""
    library = b"x" * 100
    digest = base64.urlsafe_b64encode(hashlib.sha256(library).digest()).decode().rstrip("=")
    requires = ["sympy>=1.13", "nvidia-cudnn-cu12==9.1", "networkx", "opt-einsum; extra == 'opt'"]
    files = {"torch/__init__.py": "", "torch/test/test_a.py": "", "torch/lib/libc10.so": library}
    disk.install("torch", "2.11.0", requires=requires, files=files).install(
        "networkx", "3.0", files={"networkx/a.py": ""}
    )
    record = disk.site / "torch-2.11.0.dist-info/RECORD"
    record.write_text(record.read_text().replace("libc10.so,,", f"libc10.so,sha256={digest},100"))
    monkeypatch.setattr(distributions, "search_path", lambda path: [str(disk.site)])
    return lambda words, **environ: evidence.find_clues("torch", words, environ)


@pytest.mark.parametrize(
    ("file", "content", "words", "package"),
    [
        ("torch/lib/libc10.so", b"x" * 100, "libc10.so: bad", None),
        ("torch/lib/libc10.so", None, "", "torch"),
        ("torch/lib/libc10.so", b"x" * 50, "it was killed by SIGBUS", "torch"),
        ("torch/lib/libc10.so", b"y" * 100, "libc10.so: invalid ELF header", "torch"),
        ("torch/test/test_a.py", None, "", None),
        ("networkx/a.py", None, "No module named 'networkx.a'", "networkx"),
        ("networkx/a.py", None, "KeyError", None),
    ],
)
def test_damage(disk, look, file, content, words, package):
    (disk.site / file).unlink()
    write_files(disk.site, {file: content} if content else {})
    damage = look(words).damage
    assert (damage and (damage.package, damage.file)) == (package and (package, file))


@pytest.mark.parametrize(
    ("words", "lacking"),
    [
        ("No module named 'sympy.core'", ["sympy"]),
        ("libcudnn.so.9: cannot open shared object file", ["nvidia-cudnn-cu12"]),
        ("No module named 'opt_einsum'", []),
        ("KeyError", []),
    ],
)
def test_a_missing_requirement_counts_only_if_it_is_named(look, words, lacking):
    assert [lack.needs for lack in look(words).lacks] == lacking


def test_which_library_a_variable_puts_first(disk, look):
    needs.posix()
    write_files(disk.home, {"cuda/libcusparse.so.12": "", "cuda/libnvJitLink.so.12": "", "driver/libcuda.so.1": ""})
    cuda, driver = str(disk.home / "cuda"), str(disk.home / "driver")
    words = "libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1, version libnvJitLink.so.12 libcuda.so.1"
    path = os.pathsep.join([driver, "/absent", cuda])
    assert look(words, LD_LIBRARY_PATH=path).override == ("LD_LIBRARY_PATH", cuda, "libnvJitLink.so.12")
    assert look(words, LD_PRELOAD=f"{cuda}/libnvJitLink.so.12").override.variable == "LD_PRELOAD"
    assert (
        look(words, LD_LIBRARY_PATH=driver).override
        is look("undefined symbol: f", LD_LIBRARY_PATH=path).override
        is None
    )
