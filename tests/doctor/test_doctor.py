"""Frameworks are tried in child processes. The broken ones are small packages that really crash or hang."""

import importlib.metadata
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from nbenv._doctor import trial_child, trials
from tests.rig import needs, parts
from tests.rig.tree import write_files

SHORT_DEADLINE = "import nbenv._doctor.trials as trials; trials.SECONDS = 4\n"
HANGS = (
    "import os, subprocess, time\nopen('pids', 'w').write(f'{os.getpid()} {subprocess.Popen([\"sleep\", "
    '"99"]).pid}\')\ntime.sleep(99)'
)


def is_gone(pid):
    try:
        psutil.Process(pid).wait(10)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def pids_of_the_hung(machine):
    path = machine.cwd / "pids"
    while not (path.exists() and path.read_text()):
        time.sleep(0.1)
    return list(map(int, path.read_text().split()))


@pytest.mark.full
def test_real_frameworks_are_tried_elsewhere_and_noise_is_harmless(machine):
    needs.no_accelerator()
    needs.module("mlx")
    (machine.site / "sitecustomize.py").write_text(
        "import sys\nif '-c' in sys.orig_argv: print('noise {'); print('Error?', file=sys.stderr)"
    )
    report, imported = machine.with_variables(JAX_NUM_CPU_DEVICES="2").run(
        "tell([nbenv.report(probe=True).to_dict(), list(sys.modules.keys() & {'torch', 'jax', 'mlx'})])"
    )
    assert [(f["name"], f["backend"], len(f["devices"])) for f in report["frameworks"]] == [
        ("torch", "cpu", 1),
        ("jax", "cpu", 2),
        ("mlx", "cpu", 1),
    ]
    assert (report["problems"], imported) == ([], [])
    assert "Trying torch, JAX and MLX" in machine.last.stderr


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open\\nadvice')", "ImportError: libcudnn.so.9: cannot open."),
        (
            "import os, sys; print('Fatal: no AVX', '@ 0x1 f()', sep='\\n', file=sys.stderr); os.abort()",
            "SIGABRT (Fatal: no AVX)",
        ),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("import os; os._exit(0)", "exited with status 0"),
        ("raise OSError('HF_TOKEN=hunter2 refused')", "HF_TOKEN=*** refused"),
        (
            "import os, warnings; os.write(2, b'hsa: cannot map the queue\\n'); warnings.warn('No card'); 1 / 0",
            "ZeroDivisionError: division by zero (hsa: cannot map the queue; UserWarning: No card).",
        ),
    ],
)
def test_a_broken_framework(machine, code, words):
    needs.linux()
    done = machine.bare().install_torch("2.11.0+cpu", code=code).cli("doctor", "--json")
    report = json.loads(done.stdout)
    [problem] = report["problems"]
    assert (done.returncode, problem["code"], report["frameworks"][0]["backend"]) == (1, "framework-broken", None)
    assert words in problem["message"]
    assert problem["fix"].startswith("The cause is unknown.")
    assert "--markdown" in problem["fix"]
    assert "pip" not in problem["fix"]


@pytest.mark.parametrize(
    ("status", "words"), [(3, "exited with status 3"), (-9, "killed by"), (3221225477, "crashed with 0xC0000005")]
)
def test_how_a_child_ended(status, words):
    assert words in trials._ending(status)


def test_a_hung_framework_and_its_children_are_ended(machine):
    needs.linux()
    machine.bare().install_torch("2.11.0", code=HANGS)
    assert "it hung" in machine.run(SHORT_DEADLINE + "tell(nbenv.report(probe=True).problems[0].message)")
    assert all(map(is_gone, pids_of_the_hung(machine)))


def test_an_interrupt_ends_the_children(machine):
    needs.posix()
    kernel = machine.bare().install_torch("2.11.0", code=HANGS).kernel()
    request = kernel.start("%load_ext nbenv\n%nbenv doctor")
    pids = pids_of_the_hung(machine)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(request).error.startswith("KeyboardInterrupt")
    assert all(map(is_gone, pids))


def test_the_panels_button_survives_an_abort(machine):
    kernel = machine.bare().install_torch("2.11.0", code="import os; os.abort()").kernel()
    [panel] = kernel.run("import nbenv; env = nbenv.setup()").widgets
    kernel.click("Doctor")
    assert "torch does not work" in kernel.widget_html(panel)
    if sys.platform != "win32":  # an abort is no signal there
        assert "SIGABRT" in kernel.widget_html(panel)
    assert kernel.value("[p.code for p in env.problems]") == ["framework-broken"]


def test_a_shadowing_file_is_named_as_the_cause(machine):
    (machine.bare().install_torch("2.11.0").cwd / "torch.py").write_text("")
    kernel = machine.kernel()
    kernel.run("import nbenv")
    assert kernel.value("[[p.code, p.severity] for p in nbenv.report(probe=True).problems]") == [
        ["shadowed-module", "error"]
    ]


@pytest.mark.full
def test_a_plugins_devices_are_named(machine):
    plugin = """
import types, torch
real = torch.device
torch.device = lambda name, index=0: real("cpu", index)
torch.npu = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, get_device_name=lambda i: "Ascend910B")
"""
    machine.install("torch_npu", "2.13.0", files={"torch_npu.py": plugin})
    machine.install("torch_mlu", "2.13.0", files={"torch_mlu.py": "raise OSError('no libcnrt')"})
    machine.install("jax", "0", files={"jax.py": "raise SystemExit"})  # only to save time
    report = machine.report("--probe")
    found = {f["name"]: (f["backend"], f["devices"]) for f in report["frameworks"]}
    assert found["torch"] == found["torch_npu"] == ("npu", ["Ascend910B"] * 2)
    assert "torch_mlu does not work: OSError: no libcnrt." in [problem["message"] for problem in report["problems"]]


def test_a_free_tpu_is_taken_one_at_a_time_and_a_busy_one_never(machine):
    takes = """
import os, time
def note(what): open("log", "a").write(f"{what} {os.environ['XLA_PYTHON_CLIENT_PREALLOCATE']}\\n")
note("in"); time.sleep(1); note("out")
raise SystemExit
"""
    machine.bare().with_files(parts.tpus(1)).install("libtpu", "0.0.21", files={}).install_torch("2.9.0")
    for name in ("jax", "torch_xla"):
        machine.install(name, "2.9.0", files={f"{name}.py": takes})
    machine.report("--probe")
    assert (machine.cwd / "log").read_text() == "in false\nout false\n" * 2
    (machine.cwd / "log").unlink()
    assert "tpu-busy" in machine.run("""
        import subprocess
        subprocess.Popen(["sleep", "60"], stdin=open("/dev/vfio/10"))
        tell([problem.code for problem in nbenv.report(probe=True).problems])
    """)
    assert not (machine.cwd / "log").exists()


@pytest.mark.full
def test_real_torch_xla_beside_the_wrong_torch_is_one_problem(machine):
    [packages] = Path(needs.interpreter("xla")).parents[1].glob("lib/python3.11/site-packages")
    if sys.version_info[:2] != (3, 11):
        pytest.skip("torch_xla's library in .envs/xla is for Python 3.11")
    for path in (*packages.glob("torch_xla*"), *packages.glob("_XLAC*")):
        (machine.site / path.name).symlink_to(path)
    (machine.home / "libpython3.11.so.1.0").symlink_to(packages.parents[1] / "libpython3.11.so.1.0")
    machine.with_files().with_variables(PJRT_DEVICE="CPU", LD_LIBRARY_PATH=str(machine.home))
    done = machine.cli("doctor", "--json")
    [problem] = json.loads(done.stdout)["problems"]
    assert (done.returncode, problem["code"]) == (1, "version-mismatch")
    assert "needs torch==2.9.*" in problem["message"]
    assert "undefined symbol" in problem["message"]


def test_strict_also_fails_for_a_framework_that_is_not_the_chosen_one(machine):
    machine.bare().install("jax", "0.7.2", files={"jax.py": "1 / 0"})
    done = machine.run("""
        from nbenv._commands.cli import main
        sys.modules["torch"] = sys  # as if it had been imported, which makes it the chosen one
        tell([main(["doctor"]), main(["doctor", "--strict"])])
    """)
    assert done == [0, 1]
    assert "JAX does not work: ZeroDivisionError" in machine.last.stdout


def test_a_full_gpu_is_one_problem(machine):
    machine.bare().with_gpus("mem_used_mib=15000")
    machine.install_torch("2.11.0+cu128", "12.8", code="raise RuntimeError('\\nCUDA error: out of memory')")
    [problem] = machine.report("--probe")["problems"]
    assert (problem["code"], problem["severity"]) == ("gpu-busy", "error")
    assert "out of memory" in problem["message"]


@pytest.mark.full
def test_asking_for_the_cpu_does_not_make_a_framework_look_broken(machine):
    machine.with_gpus().install("jax-cuda12-plugin", "0.10.2", files={})
    assert (
        machine.run("""
        nbenv.setup(framework="jax", accelerator="cpu").device
        tell([problem.code for problem in nbenv.report().problems if "JAX" in problem.message])
    """)
        == []
    )


@pytest.mark.full
def test_a_platform_that_jax_cannot_start_is_not_cured_by_reinstalling(machine):
    needs.module("jax")
    error = machine.with_variables(JAX_PLATFORMS="rocm").run(
        "tell(error_of(lambda: nbenv.setup(framework='jax').device))"
    )
    assert "JAX_PLATFORMS='rocm' insists" in error
    assert "reinstall" not in error


@pytest.mark.full
@pytest.mark.parametrize("step", ["nn.functional.conv2d", "Tensor.backward", "Tensor.numpy"])
def test_the_trial_does_what_training_does(step):
    import torch

    trial_child.exercise("torch", torch.device("cpu"))
    with mock.patch(f"torch.{step}", side_effect=RuntimeError(step)), pytest.raises(RuntimeError, match=step):
        trial_child.exercise("torch", torch.device("cpu"))


@pytest.mark.full
def test_wrong_numbers_fail_the_trial():
    import torch

    features = torch.ones(4, requires_grad=True)
    wrong = mock.patch("torch.nn.functional.conv2d", lambda image, kernel: features * kernel.mean())
    with wrong, pytest.raises(trial_child.WrongResult):
        trial_child.exercise("torch", torch.device("cpu"))


@pytest.mark.full
def test_companions_are_imported_and_each_fails_alone_until_it_is_replaced(machine):
    needs.no_accelerator()
    needs.linux()
    nms = "raise RuntimeError('operator torchvision::nms does not exist')"
    machine.install("torchvision", "0.28.0", files={"torchvision/__init__.py": nms})
    kernels = {"fast_ops/__init__.py": "import os; os.abort()", "fast_ops/_C.so": "", "tests/__init__.py": "1 / 0"}
    machine.install("fast-kernels", "1.0", requires=["torch"], files=kernels)
    machine.install("plain", "1.0", requires=["torch"], files={"plain.py": "open('imported', 'w')"})
    for name in ("jax", "mlx"):  # only to save time
        machine.install(name, "9", files={f"{name}.py": "raise SystemExit"})
    backend, first, later, replaced = machine.run(f"""
        def broken(report):
            return [[p.severity, p.message] for p in report.problems if "cannot be imported" in p.message]
        report = nbenv.report(probe=True)
        os.environ["JAX_PLATFORMS"] = "cpu"
        later = broken(nbenv.report())
        os.utime({str(machine.site / "torchvision-0.28.0.dist-info")!r}, (0, 0))
        tell([report.frameworks[0].backend, broken(report), later, broken(nbenv.report())])
    """)
    assert (backend, later, replaced) == ("cpu", first, [])
    assert not (machine.cwd / "imported").exists()
    assert [severity for severity, _ in first] == ["warning"] * 2
    assert "torchvision was compiled against another torch" in first[0][1]
    assert first[1][1] == "fast-kernels cannot be imported: it was killed by SIGABRT."


def test_a_real_library_that_the_path_puts_ahead_of_the_wheels(machine):
    needs.linux()
    needs.program("gcc")
    machine.bare().install_torch(
        "2.11.0+cu128", "12.8", code="import ctypes; ctypes.CDLL(__path__[0] + '/libtorch.so')"
    )
    wheel, old = machine.site / "nvidia/lib", machine.home / "cuda"
    for library, code, options in (
        (wheel / "libnvJitLink.so.12", "void __nvJitLinkComplete_12_4() {}", []),
        (old / "libnvJitLink.so.12", "void older() {}", []),
        (
            machine.site / "torch/libtorch.so",
            "void __nvJitLinkComplete_12_4(); void f() { __nvJitLinkComplete_12_4(); }",
            [f"-L{wheel}", "-l:libnvJitLink.so.12", f"-Wl,--enable-new-dtags,-rpath,{wheel}"],
        ),
    ):
        library.parent.mkdir(parents=True, exist_ok=True)
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, *options]
        subprocess.run(command, input=code, text=True, check=True)
    told, later = machine.with_variables(LD_LIBRARY_PATH=f"{machine.tmp}:{old}").run("""
        told = nbenv.report(probe=True).to_dict()["problems"]
        del os.environ["LD_LIBRARY_PATH"]
        tell([told, nbenv.report().to_dict()["problems"]])
    """)
    assert told == later
    assert len(told) == 1
    assert f"LD_LIBRARY_PATH makes torch load libnvJitLink.so.12 from {old}" in told[0]["message"]
    assert told[0]["fix"].startswith(f"Take {old} out of LD_LIBRARY_PATH")


@pytest.mark.full
def test_real_jax_with_a_plugin_that_cannot_load_cuda(machine):
    plugin = "def initialize(): raise RuntimeError('Unable to load CUDA. Is it installed?')"
    version = importlib.metadata.version("jax")
    machine.with_gpus().install("jax-cuda12-plugin", version, files={"jax_plugins/xla_cuda12/__init__.py": plugin})
    write_files(machine.site, {"torch.py": "raise SystemExit", "mlx.py": "raise SystemExit"})  # only to save time
    [problem], error = machine.run("""
        problems = [p for p in nbenv.report(probe=True).to_dict()["problems"] if p["message"].startswith("JAX")]
        tell([problems, error_of(lambda: nbenv.setup(framework="jax", accelerator="cuda", show=False).device)])
    """)
    assert problem["severity"] == "warning"
    assert "Unable to load CUDA. Is it installed?" in problem["message"]
    for text in (problem["message"] + problem["fix"], error):
        assert f'"jax[cuda12]=={version}"' in text
        assert "reinstall" not in text
        assert "is not installed" not in text
