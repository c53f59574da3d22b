"""Each problem code once in a whole process, and the cases that are about what a probe reads.

The other cases are on hand-built facts, in the files beside this one. The storage codes are in first_cell/, and
probe-failed and rosetta in report/.
"""

import os
import subprocess
import sysconfig
import venv
import zipfile

import pytest

from tests.rig import envs, needs, parts
from tests.rig.tree import write_files

CPU_TORCH, CUDA_12, CUDA_13 = ("2.11.0+cpu", None), ("2.11.0+cu128", "12.8"), ("2.11.0+cu130", "13.0")


def worth_telling(problems):
    return {code: problem["severity"] for code, problem in problems.items() if code != "storage-temporary"}


def test_no_accelerator(bare):
    problems = bare.as_kaggle().problems()
    assert worth_telling(problems) == {"no-accelerator": "info"}
    assert "Settings > Accelerator" in problems["no-accelerator"]["fix"]


@pytest.mark.parametrize(
    ("torch", "gpus", "expected", "fix"),
    [
        (CPU_TORCH, "", {"cpu-only-build": "warning"}, "whl/cu126"),
        (CUDA_13, "cuda=12040", {"driver-too-old": "error"}, "whl/cu126"),
        (CUDA_12, "cuda=13000;cc=60", {"gpu-unsupported": "error"}, "whl/cu126"),
        (CUDA_12, "gpus=2;mem_used_mib.0=14000", {"gpu-busy": "warning"}, "CUDA_VISIBLE_DEVICES=GPU-00000001"),
        (CPU_TORCH, "err.nvmlInitWithFlags=18", {"gpu-driver-broken": "error"}, "Restart the machine"),
        (CPU_TORCH, "err.nvmlInitWithFlags=9", {}, None),
    ],
)
def test_torch_against_the_gpu(bare, torch, gpus, expected, fix):
    problems = bare.install_torch(*torch).with_gpus(gpus).problems()
    assert worth_telling(problems) == expected
    assert all(fix in problem["fix"] for problem in problems.values())


def test_an_imported_framework_is_the_chosen_one(bare):
    bare.with_gpus().install_torch(*CUDA_12).install("jax", "0.7.2")
    severity = "nbenv.setup().problems[0].severity"
    assert bare.run(f"before = {severity}; import jax; tell([before, {severity}])") == ["info", "warning"]


def test_gpu_hidden(bare):
    bare.with_gpus().install("jax", "0.7.2").install("jax-cuda12-plugin", "0.7.2")
    assert worth_telling(bare.with_variables(CUDA_VISIBLE_DEVICES="2").problems()) == {"gpu-hidden": "warning"}


def test_a_variable_that_nbenv_set_is_no_fault(bare):
    bare.with_gpus().install("jax", "0.7.2").install("jax-cuda12-plugin", "0.7.2")
    assert bare.run("""
        import subprocess
        nbenv.setup(accelerator="cpu")
        child = subprocess.check_output([sys.executable, "-m", "nbenv", "--json"])
        tell([os.environ["JAX_PLATFORMS"], nbenv.report().problems, json.loads(child)["problems"]])
    """) == ["cpu", [], []]


def test_memory_that_this_process_took_is_not_busy(bare):
    started = "import types\ncuda = types.SimpleNamespace(is_initialized=lambda: True)"
    bare.with_gpus("mem_used_mib=14000").install_torch(*CUDA_12, code=started)
    assert bare.run("import torch; tell(nbenv.setup().problems)") == []


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (parts.nvidia_card(None), {"gpu-driver-broken": "error"}),
        (parts.nvidia_card("nouveau"), {"gpu-driver-broken": "error"}),
        (parts.nvidia_card("nvidia") | {"/.dockerenv": ""}, {"gpu-driver-broken": "info"}),
        (parts.nvidia_card("vfio-pci"), {}),
        (parts.pci("01:00.1", 0x10DE, 0x10F8, 0x040300), {}),
    ],
)
def test_a_card_with_no_driver(bare, files, expected):
    assert worth_telling(bare.with_files(files).problems()) == expected


def test_version_mismatch(bare):
    bare.install_torch(*CUDA_12).install("vllm", "0.6.3", requires=["torch==2.4.0"])
    problem = bare.problems()["version-mismatch"]
    assert problem["message"] == "torch 2.11.0 is installed, but vllm 0.6.3 needs torch==2.4.0."


def with_tpu(machine, *names):
    versions = {
        "jax": "0.7.2",
        "libtpu": "0.0.23",
        "torch_xla": "2.9.0",
        "tensorflow": "2.20.0",
        "tensorflow-cpu": "2.20.0",
    }
    for name in names:
        machine.install_torch("2.9.0+cpu") if name == "torch" else machine.install(
            name, versions[name], files={f"{name}/__init__.py": ""}
        )
    return machine.with_files(parts.tpus(1))


@pytest.mark.parametrize(
    ("names", "variables", "expected"),
    [
        ("jax", {}, {"tpu-runtime-missing": "error"}),
        ("jax libtpu", {"COLAB_TPU_ADDR": "retired:8470"}, {"tpu-legacy-setup": "warning"}),
        ("torch torch_xla libtpu tensorflow", {}, {"tpu-tensorflow-conflict": "warning"}),
        ("torch torch_xla libtpu tensorflow-cpu", {}, {}),
    ],
)
def test_tpu_software(bare, names, variables, expected):
    assert worth_telling(with_tpu(bare, *names.split()).with_variables(**variables).problems()) == expected


def test_tpu_busy(bare):
    pid, busy, survived, free, own = with_tpu(bare, "jax", "libtpu").run("""
        import subprocess
        def problems(): return [p.message + p.fix for p in nbenv.setup().problems if p.code == "tpu-busy"]
        with open("/dev/vfio/10") as chip:
            holder = subprocess.Popen(["sleep", "60"], stdin=chip)
        busy, survived = problems(), holder.poll() is None
        holder.kill(); holder.wait()
        free = problems()
        with open("/dev/vfio/10"):
            tell([holder.pid, busy, survived, free, problems()])
    """)
    assert f"process {pid}," in busy[0]
    assert f"kill {pid}" in busy[0]
    assert survived
    assert free == own == []


@pytest.mark.full
def test_a_real_upgrade_under_a_running_kernel(machine):
    for version in ("1.0", "2.0"):
        info = f"demo_lib-{version}.dist-info"
        files = {
            "demo/__init__.py": f"__version__ = '{version}'",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: demo-lib\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        with zipfile.ZipFile(machine.cwd / f"demo_lib-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in files.items():
                wheel.writestr(name, text)
    venv.create(machine.folder / "venv", symlinks=os.name != "nt")
    machine.python = str(envs.python_in(machine.folder / "venv"))
    machine.environ["PYTHONPATH"] += os.pathsep + sysconfig.get_path("purelib")  # for ipykernel and pip
    kernel = machine.kernel()
    stale = "[p.message for p in nbenv.report().problems if p.code != 'pip-mismatch']"
    kernel.run("%pip install --no-index demo_lib-1.0-py3-none-any.whl\nimport demo, nbenv")
    assert kernel.value(stale) == []
    kernel.run("%pip install --no-index demo_lib-2.0-py3-none-any.whl")
    assert kernel.value(stale) == ["demo-lib 1.0 is loaded, but 2.0 is now on disk."]


@pytest.mark.parametrize(
    ("name", "loaded", "on_disk", "fires"),
    [
        ("numpy", "2.0.2", "1.26.4", True),
        ("torch", "2.11.0+cu128", "2.11.0", False),
        ("cv2", "4.10.0", "4.10.0.84", False),
        ("torch", "2.5.0a0+872d.nv24.08", "2.5.0a0+872d.nv24.8", False),
        ("torch", "2.9.0+cpu", "2.9.0+cu128", True),
    ],
)
def test_restart_needed(bare, name, loaded, on_disk, fires):
    bare.install(name, on_disk, files={f"{name}/__init__.py": ""})
    codes = bare.run(f"import {name}; {name}.__version__ = {loaded!r}; tell([p.code for p in nbenv.report().problems])")
    assert codes == ["restart-needed"] * fires


def test_a_module_that_misstates_its_version_needs_no_restart(bare):
    bare.install("sloppy", "2.0", files={"sloppy.py": "__version__ = '1.0'"})
    assert bare.run("import sloppy; tell(nbenv.report().problems)") == []


def test_duplicate_install_and_its_fix(bare):
    assert bare.install("psutil", "1.0", files={}).problems() == {}  # it overrides the one in site-packages
    bare.install("numpy", "1.26.4")
    os.utime(bare.site / "numpy-1.26.4.dist-info", (0, 0))
    problem = bare.install("numpy", "2.0.2").problems()["duplicate-install"]
    assert problem["severity"] == "warning"
    assert "numpy-1.26.4.dist-info and numpy-2.0.2.dist-info" in problem["message"]
    subprocess.run(problem["fix"].split("`")[1], shell=True, check=True)
    assert (bare.problems(), bare.report()["packages"]["numpy"]) == ({}, "2.0.2")


def test_shadowed_module(bare):
    shadows = ["random.py", "select.py", "torch/__init__.py", "torch.py", "yaml.py"]
    harmless = ["numpy/weights.pt", "utils.py", "test.py", "jax.py", "select.txt"]
    bare.install_torch(*CPU_TORCH).install("numpy", "2.1.3")
    write_files(bare.cwd, dict.fromkeys(shadows + harmless, "raise SystemExit('imported')"))
    assert [(problem["code"], problem["message"].partition(" has ")[0]) for problem in bare.report()["problems"]] == [
        ("shadowed-module", str(bare.cwd / file.partition("/")[0])) for file in shadows
    ]


def test_pip_mismatch(bare):
    write_files(bare.home, {"other/bin/pip": "#!/opt/other/bin/python3.9\n", "shims/pip": "#!/usr/bin/env bash\n"})
    write_files(bare.home, {"other/bin/pip.exe": ""})  # on Windows, the folder says whose it is
    write_files(bare.home, {"user/pip": f"#!{bare.python}\n"})
    kernel = bare.kernel()
    found = {}
    for folder in ("other/bin", "shims", "user"):
        kernel.run(f"%env PATH={bare.home / folder}\nimport nbenv")
        found[folder] = kernel.value("[[p.code, p.severity, p.fix] for p in nbenv.report().problems]")
    assert found == {
        "other/bin": [["pip-mismatch", "warning", "Install with `%pip install` instead."]],
        "shims": [],
        "user": [],
    }


def test_the_summary_counts_notes_when_there_is_nothing_worse(bare):
    assert "[No problems]" in bare.cli().stdout
    bare.install("demo", "1.0").install("demo", "2.0")
    assert "[1 note]" in bare.cli().stdout


def test_shm_small(bare):
    bare.install_torch(*CPU_TORCH).with_files({"/.dockerenv": ""})
    problem = bare.with_variables(SANDBOX_SHM="64m").problems()["shm-small"]
    assert problem["severity"] == "warning"
    assert "64 MiB" in problem["message"]
    assert "--shm-size" in problem["fix"]
    assert bare.with_variables(SANDBOX_SHM="1g").problems() == {}


def test_disk_low(bare):
    assert bare.with_files({"/disk": None}).run("""
        os.system("mount -t tmpfs -o size=200m none /disk")
        os.chdir("/disk")
        def low(): return [p.message for p in (*nbenv.setup().problems, *nbenv.report().problems) if p.code == "disk-low"]
        before = low()
        os.system("fallocate -l 190MiB filler")
        tell([before, low()])
    """) == [[], ["The disk that holds /disk has 10 MiB free, of 200 MiB."] * 2]


@pytest.mark.parametrize("image", ["cpu", "gpu", "tpu"])
def test_colabs_images_raise_no_alarm(colab, image):
    colab.install_image(image).with_files(parts.tpus(1) if image == "tpu" else {})
    if image == "gpu":
        colab.with_gpus()
    kernel = colab.kernel()
    expected = {"cpu": [["no-accelerator", "info"]], "gpu": [], "tpu": []}[image]
    for framework in (None, "torch", "jax"):
        kernel.run(f"import nbenv; env = nbenv.setup('mnist', framework={framework!r})")
        assert kernel.value("[[p.code, p.severity] for p in env.problems]") == expected
    assert kernel.value("[[p.code, p.severity] for p in nbenv.report().problems]") == expected


def test_unlike_and_very_old_gpus_under_a_mask(bare):
    """Which of two unlike GPUs is number 0 is unknown, and one that no framework supports is left out."""
    bare.install_torch(*CUDA_12).with_variables(CUDA_VISIBLE_DEVICES="0")
    assert worth_telling(bare.with_gpus("gpus=2;name.1=GTX 1080;cc.1=61").problems()) == {"gpu-unsupported": "info"}
    assert bare.with_gpus("name=GeForce GT 710;cc=35").problems() == {}


def test_a_gpu_that_only_lacks_nvml_is_left_to_the_framework(bare):
    bare.with_files(parts.nvidia_card("nvidia") | {"/dev/nvidia0": "", "/.dockerenv": ""})
    assert worth_telling(bare.problems("accelerator='gpu'")) == {"probe-failed": "warning"}


def test_a_venv_without_pip_gets_it_first(bare):
    bare.with_gpus().install_torch(*CPU_TORCH)
    fix = bare.run("""
        import pynvml
        sys.path[:] = [folder for folder in sys.path if "site-packages" not in folder]
        tell(nbenv.report().problems[0].fix)
    """)
    assert f"{bare.python} -m ensurepip && {bare.python} -m pip install" in fix


def test_a_shadows_new_name_is_free_and_a_script_elsewhere_is_not_shadowed(bare):
    write_files(bare.cwd, {"code.py": "", "my_code.py": "mine"})
    assert bare.report()["problems"][0]["fix"].endswith("my_my_code.py`.")
    assert bare.problems() == {}


def test_a_mask_that_was_set_too_late(bare):
    """Like the real torch, it counts by the mask as it is now, and only CUDA itself knows better."""
    torch = """
import os, types
version = types.SimpleNamespace(hip=None)
_C = types.SimpleNamespace(_cuda_getDeviceCount=lambda: 2)
cuda = types.SimpleNamespace(
    is_initialized=lambda: True, get_device_name=lambda index: "Tesla T4",
    device_count=lambda: len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")),
)
"""
    assert bare.with_gpus("gpus=2").install_torch(*CUDA_12, code=torch).run("""
        import torch
        def codes(mask):
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
            return [problem.code for problem in nbenv.report().problems]
        tell([codes("0,1"), codes("1")])
    """) == [[], ["set-too-late"]]


def test_each_way_to_reset_the_locale_and_the_line_that_restores_it(colab):
    kernel = colab.kernel()
    kernel.run("import ctypes, locale, os, nbenv; libc = ctypes.CDLL(None); libc.newlocale.restype = ctypes.c_void_p")
    fixes = "[p.fix for p in nbenv.report().problems if p.code == 'locale-changed']"
    encodings = "{locale.getpreferredencoding(), locale.getpreferredencoding(False)} == {'UTF-8'}"
    for reset in (
        "libc.uselocale(ctypes.c_void_p(libc.newlocale(1, b'C', None)))",
        "locale.setlocale(locale.LC_ALL, 'C')",
        "os.environ['LC_ALL'] = 'C'",
    ):
        assert kernel.value(fixes) == []
        kernel.run(reset)
        assert not kernel.value(encodings)
        [fix] = kernel.value(fixes)
        kernel.run(fix.split("`")[1])
        assert kernel.value(encodings)
    kernel.run("locale.setlocale(locale.LC_ALL, 'C'); locale.getpreferredencoding = lambda: 'UTF-8'")
    assert kernel.value(fixes) == []


def test_wrong_kernel(bare):
    needs.posix()
    write_files(bare.home, {"envs/ml/lib/python3.12/site-packages/torch/__init__.py": ""})
    kernel = bare.with_variables(CONDA_PREFIX=str(bare.home / "envs/ml")).kernel()
    kernel.run("import nbenv")
    assert kernel.value("[p.code for p in nbenv.report().problems]") == ["wrong-kernel"]
    for asking in ("nbenv.setup(framework='torch')", "nbenv.setup().device"):
        error = kernel.attempt(asking).error
        assert f"!{bare.home}/envs/ml/bin/python -m ipykernel install --user --name ml" in error
        assert "install torch" not in error


def test_accelerate_config(bare):
    config = "distributed_type: MULTI_GPU\nnum_processes: 4\ngpu_ids: all\n"
    write_files(bare.home, {".cache/huggingface/accelerate/default_config.yaml": config})
    problem = bare.with_gpus("gpus=2").install("accelerate", "1.16.0").problems()["accelerate-config"]
    assert problem["severity"] == "warning"
    assert problem["fix"].startswith(f"Set `num_processes: 2` in {bare.home}")
