"""GPU add-ons and TensorFlow, in the doctor, and what the doctor knows as a hint under a traceback."""

import json
import os
import sys

import pytest

from nbenv._base.system import System
from nbenv._doctor.hints.error_hints import hint_for
from nbenv._machine.facts import Build, Mismatch
from nbenv._machine.report_records import Framework
from nbenv._machine.software import distributions
from nbenv._machine.software.builds import add_ons
from nbenv._machine.software.distributions import Installed
from tests.rig.facts import RADEON, MadeFacts
from tests.rig.tree import write_files

LAPTOP = MadeFacts()
T4, A100, P100 = (
    LAPTOP.with_gpus(compute_capability=each).with_torch("2.11.0+cu126") for each in ("7.5", "8.0", "6.0")
)
WHEEL = "https://example.org/flash_attn-2.8.3%2Bcu12torch{}cxx11abiTRUE-cp313-cp313-linux_x86_64.whl"


def libraries(*cudas):
    return {"files": {f"bitsandbytes/libbitsandbytes_cuda{cuda}.so": "" for cuda in cudas}}


def built(torch, cuda, *requires):
    info = json.dumps({"version": {"cuda": cuda, "hip": None, "torch": torch}})
    return {"files": {"xformers/cpp_lib.json": info}, "requires": requires}


def from_wheel(torch):
    return {"files": {"flash_attn-2.8.3.dist-info/direct_url.json": json.dumps({"url": WHEEL.format(torch)})}}


def with_add_ons(made, disk):
    return made.with_software(add_ons=tuple(add_ons(Installed([(str(disk.site), os.listdir(disk.site))], System()))))


@pytest.mark.parametrize(
    ("made", "package", "options", "words"),
    [
        (T4, "bitsandbytes 0.43.1", libraries(118, 121, 124), "CUDA 12.4 and older, but torch 2.11.0+cu126"),
        (T4, "bitsandbytes 0.49.2", libraries(118, 126, 128), None),
        (T4, "bitsandbytes 0.50.0", libraries(118, 124), None),
        (T4, "bitsandbytes 0.50.0", libraries(130), "Install a build of it for torch 2.11 and CUDA 12.6"),
        (T4, "xformers 0.0.29", built("2.6.0+cu124", 1204), "install xformers torch==2.11.0 --index-url"),
        (T4, "xformers 0.0.35", built("2.10.0+cu128", 1208, "torch>=2.10"), None),
        (T4, "xformers 0.0.35", built("2.10.0+cu130", 1300, "torch>=2.10"), "compiled for CUDA 13"),
        (T4, "flash-attn 2.8.3", from_wheel("2.11"), "needs compute capability 8.0 or more, and the Tesla T4 has 7.5"),
        (T4, "flash-attn 1.0.9", {}, None),
        (A100, "flash-attn 2.8.3", from_wheel("2.8"), "compiled for torch 2.8, but torch 2.11.0+cu126"),
        (A100, "flash-attn 2.8.3", from_wheel("2.11"), None),
        (A100, "flash-attn 2.8.3", {}, None),
        (A100, "torch-scatter 2.1.2+pt24cu121", {}, "compiled for torch 2.4"),
        (A100, "torch-scatter 2.1.2+pt211cu128", {}, None),
        (A100, "natten 0.21.0+torch2110cu128", {}, None),
        (P100, "triton 3.6.0", {}, "needs compute capability 7.0"),
        (T4, "triton 3.6.0", {}, None),
        (T4.asking(accelerator="cpu"), "flash-attn 2.8.3", {}, None),
    ],
)
def test_an_add_on_against_torch_and_the_gpu(disk, made, package, options, words):
    problems = with_add_ons(made, disk.install(*package.split(), **options)).problems()
    assert [words in f"{each.message} {each.fix}" for each in problems] == ([True] if words else [])
    assert all(each.severity == ("info" if "triton" in package else "warning") for each in problems)


def test_one_fault_is_one_problem(disk):
    made = with_add_ons(A100, disk.install("xformers", "0.0.29", **built("2.6.0+cu124", 1204)))
    pin = Mismatch("xformers", "0.0.29", "torch", "==2.6.0", "2.11.0", optional=False, is_own=False, is_tight=True)
    assert len(made.with_software(mismatches=(pin,)).problems()) == 1
    seen = LAPTOP.with_trial("xformers", error="undefined symbol: _ZN3c10x").facts.trials
    [problem] = made.with_trial("torch", backend="cuda", broken_companions=seen).problems()
    assert "compiled for torch 2.6" in problem.message
    assert "undefined symbol" in problem.message


@pytest.fixture
def hint(disk, monkeypatch):
    """The hint for an error that a package raises, as it is imported or later."""
    monkeypatch.syspath_prepend(disk.site)
    monkeypatch.setattr(distributions, "search_path", lambda path: [str(disk.site)])

    def find(made, package, error, *, importing):
        module = package.replace("-", "_")
        code = f"def f(): raise {error}\n{'f()' if importing else ''}"
        disk.install(package, "2.8.3", files={f"{module}.py": code})
        with pytest.raises(Exception) as caught, monkeypatch.context() as patch:
            patch.setitem(sys.modules, module, None)
            del sys.modules[module]
            __import__(module).f()
        return hint_for(caught.value, lambda: with_add_ons(made, disk).facts)

    return find


AMPERE = "RuntimeError('FlashAttention only supports Ampere GPUs or newer.')"
NO_RUNTIME = "ImportError('libcudart.so.{}: cannot open shared object file')"
NUMPY_2 = A100.with_packages(numpy="2.1.3").with_host(python="3.11.9")


@pytest.mark.parametrize(
    ("made", "package", "error", "importing", "words"),
    [
        (T4, "flash-attn", AMPERE, False, "attn_implementation='sdpa'"),
        (A100, "flash-attn", "ValueError('head_dim must be at most 256')", False, None),
        (A100.with_torch("2.11.0+cpu"), "bitsandbytes", "RuntimeError('No CUDA')", False, "built for the CPU only"),
        (A100, "flash-attn", "ImportError('a.so: undefined symbol: _ZN3c104cuda')", True, "another torch than"),
        (
            A100,
            "any-kernels",
            NO_RUNTIME.format(13),
            True,
            "any-kernels is compiled for CUDA 13, but torch 2.11.0+cu126",
        ),
        (A100, "any-kernels", NO_RUNTIME.format(12), True, None),
        (A100, "xformers", "RuntimeError('no kernel image is available')", False, "build of xformers has no code for"),
        (NUMPY_2, "old-c", "ValueError('numpy.dtype size changed')", True, 'install "numpy<2"'),
        (A100, "old-c", "ImportError('version `GLIBCXX_3.4.30` not found')", True, "libstdcxx-ng"),
        (A100, "torch", "RuntimeError('Cannot re-initialize CUDA in forked subprocess')", False, "`spawn`"),
        (LAPTOP.with_tpus(), "jax", "RuntimeError('The TPU is already in use by another process')", False, "Shut down"),
        (LAPTOP.with_tpus(), "files", "RuntimeError('Device or resource busy')", False, None),
        (A100, "client", "RuntimeError('Error 802 from the server')", False, None),
        (A100, "torch", "RuntimeError('DefaultCPUAllocator: out of memory')", False, None),
    ],
)
def test_what_the_doctor_knows_is_also_a_hint(hint, made, package, error, importing, words):
    found = hint(made, package, error, importing=importing)
    assert words in found if words else found is None


def with_tensorflow(made, backend="cuda", name="tensorflow"):
    builds = {**made.facts.software.builds, "tensorflow": Build(frozenset({backend}))}
    return made.with_software(tensorflow=Framework(name=name, version="2.20.0", build=None), builds=builds)


def test_tensorflow_is_not_called_healthy_unseen():
    made = with_tensorflow(LAPTOP.with_gpus())
    assert made.severities() == {"probe-failed": "info"}
    assert "framework-broken" not in made.passed()
    assert made.with_trial("tensorflow", backend="gpu").problems() == with_tensorflow(LAPTOP).problems() == ()
    assert "framework-broken" not in with_tensorflow(T4).with_trial("torch", backend="cuda").passed()
    [problem] = made.with_trial("tensorflow", backend="cpu", output=("Cannot dlopen some GPU libraries.",)).problems()
    assert problem.severity == "warning"
    assert '"tensorflow[and-cuda]==2.20.0"' in problem.fix
    assert "The cause is unknown" in made.with_trial("tensorflow", backend="cpu").problems()[0].fix
    assert with_tensorflow(LAPTOP.with_chips(RADEON)).with_trial("tensorflow", backend="cpu").problems() == ()
    for_cpu = with_tensorflow(LAPTOP.with_gpus(), "cpu", "tensorflow-cpu").with_trial("tensorflow", backend="cpu")
    assert for_cpu.severities() == {"cpu-only-build": "warning"}
    holding = made.with_fields(started=frozenset({"tensorflow"}))
    assert holding.with_trial("tensorflow", error="CUDA_ERROR_OUT_OF_MEMORY").severities() == {"probe-failed": "info"}


def test_tensorflow_is_tried_in_a_child_once_it_is_imported_or_alone(machine):
    code = "import os\nif 'TF_FORCE_GPU_ALLOW_GROWTH' in os.environ: raise OSError('no cuDNN')"
    machine.bare().with_gpus().install("tensorflow", "2.20.0", files={"tensorflow/__init__.py": code})
    write_files(
        machine.home, {"jax-0.7.2.dist-info/METADATA": "Name: jax\nVersion: 0.7.2", "jax.py": "raise SystemExit"}
    )
    alone, beside_jax, imported = machine.run(f"""
        def told(): return [p.message for p in nbenv.report(probe=True).problems if "tensorflow" in p.message]
        alone = told(), "tensorflow" in sys.modules
        sys.path.append({str(machine.home)!r})
        os.utime({str(machine.site / "tensorflow-2.20.0.dist-info")!r}, (0, 0))  # which ends the first outcome
        beside_jax = told()
        import tensorflow
        tell([alone, beside_jax, told()])
    """)
    assert imported == ["tensorflow does not work: OSError: no cuDNN."]
    assert (alone, beside_jax) == (
        [imported, False],
        [],
    )
