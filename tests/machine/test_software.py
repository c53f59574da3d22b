import dataclasses
import json
import os
import pickle
import socket

import pytest

import nbenv
from tests.rig.tree import write_files

EXPLODES = "raise SystemExit('this was imported')"


def builds(machine):
    return {
        framework["name"]: (framework["version"], framework["build"]) for framework in machine.report()["frameworks"]
    }


@pytest.mark.parametrize(
    ("version", "options", "build"),
    [
        ("2.14.1+cu130", {"cuda": "13.0"}, "CUDA 13.0"),
        ("2.9.0+rocm6.4", {"hip": "6.4.43484-123eb5128"}, "ROCm 6.4"),
        ("2.9.0+xpu", {}, "XPU"),
        ("2.5.0a0+872d972e41.nv24.08", {"cuda": "12.6"}, "CUDA 12.6"),
    ],
)
def test_torchs_build(machine, version, options, build):
    assert builds(machine.bare().install_torch(version, code=EXPLODES, **options)) == {"torch": (version, build)}


def test_the_other_builds_and_the_plugins(machine):
    machine.bare().with_variables(ASCEND_HOME_PATH=str(machine.home))
    write_files(
        machine.home,
        {
            f"{arch}-linux/ascend_toolkit_install.info": "version=8.1.RC1\n"
            for arch in ("x86_64", "aarch64", "arm64", "AMD64")
        },
    )
    for name in ("jax", "jax-cuda13-plugin", "libtpu", "mlx", "mlx-cuda-12", "torch_npu", "torch_musa", "torch_sdaa"):
        machine.install(name, "1.0", files={f"{name.replace('-', '_')}/__init__.py": EXPLODES})
    machine.install("torch_mlu", "1.17.0_pt113").install("habana-torch-plugin", "1.20")
    assert builds(machine) == {
        "jax": ("1.0", "CUDA 13 + TPU"),
        "mlx": ("1.0", "CUDA 12"),
        "torch_mlu": ("1.17.0_pt113", "MLU"),
        "torch_musa": ("1.0", "MUSA"),
        "torch_npu": ("1.0", "NPU (CANN 8.1.RC1)"),
        "torch_sdaa": ("1.0", "SDAA"),
        "habana_frameworks": ("1.20", "HPU"),
    }


BUILDS = """
    from nbenv._machine.software import inventory
    from nbenv._base.system import System
    from nbenv._base.threads import Deadline
    builds = inventory.probe(System(), Deadline(30), ()).builds
    tell({name: [sorted(build.backends), build.cuda, build.installed_at] for name, build in builds.items()})
"""


def test_builds_as_fields_and_a_reinstall_shows(machine):
    machine.bare().install_torch("2.11.0+cu128", cuda="12.8")
    parts = ("jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "libtpu", "nvidia-cudnn-cu12", "mlx-cpu")
    for name in ("jax", "torch_xla", "mlx", "habana-torch-plugin", *parts, "jaxtyping", "mlx-lm", "torchinfo"):
        machine.install(name, "1.0")

    def installed(at, *patterns):
        for pattern in patterns:
            for folder in machine.site.glob(f"{pattern}-*.dist-info"):
                os.utime(folder, (at, at))

    installed(100, "*")
    installed(200, "jaxlib")
    installed(150, "nvidia_cudnn_cu12")
    installed(300, "jaxtyping", "mlx_lm", "torchinfo")
    assert machine.run(BUILDS) == {
        "torch": [["cuda"], [[12, 8]], 150],
        "torch_xla": [["tpu"], [], 100],
        "habana_frameworks": [["hpu"], [], 100],
        "jax": [["cuda", "tpu"], [[12], [13]], 200],
        "mlx": [["cpu"], [], 100],
    }


def test_a_build_that_cannot_be_told_has_no_backend(machine):
    assert machine.bare().install("torch", "2.9.0").run(BUILDS)["torch"][:2] == [[], []]


def test_leftovers_are_not_taken_for_packages(machine):
    machine.bare().install("jax", "0.7.2", files={}).install("transformers", "5.0")
    write_files(
        machine.site, {"torch-2.1.0.dist-info": None, "~umpy-1.0.dist-info/METADATA": "Name: numpy\nVersion: 1.0\n"}
    )
    report = machine.report()
    assert [report["packages"][name] for name in ("torch", "jax", "numpy", "transformers")] == [None, None, None, "5.0"]
    assert report["frameworks"] == []
    messages = " ".join(problem["message"] for problem in report["problems"])
    assert "torch-2.1.0.dist-info" in messages
    assert "jax itself is gone" in messages


def test_packages_by_import_or_distribution_name(machine):
    machine.install("scikit-learn", "1.6", files={"sklearn/__init__.py": EXPLODES})
    write_files(machine.site, {"old_style.egg-info": "Name: old-style\nVersion: 0.3\n"})
    packages = machine.report("--packages", "sklearn", "Scikit_Learn", "old-style", "absent", "json")["packages"]
    assert list(packages.values())[-5:] == ["1.6", "1.6", "0.3", None, None]


def test_available_never_imports_a_parent(machine):
    machine.install(
        "horovod", "0.28.1+cpu", files={"horovod/__init__.py": EXPLODES, "horovod/torch/__init__.py": EXPLODES}
    )
    machine.install("deep-space", "2.0rc1", files={"space/inner/leaf.py": EXPLODES})
    expected = {
        **dict.fromkeys(("horovod.torch", "horovod==0.28.1", "horovod.torch >= 0.20, <1", "os.path"), True),
        **dict.fromkeys(("space.inner.leaf", "deep-space", "space>=1.9"), True),
        **dict.fromkeys(
            ("horovod.mxnet", "horovod.mxnet>=0.1", "horovod>1", "absent.torch", "space.inner.leaf.x"), False
        ),
    }
    assert machine.run(f"tell({{name: nbenv.available(name) for name in {list(expected)}}})") == expected


@pytest.mark.parametrize(
    "requirement", ["", "torch=2", "torch>=", ".torch", "a..b", "two words", "torch>=2; os_name=='nt'"]
)
def test_available_refuses_what_it_cannot_read(requirement):
    with pytest.raises(ValueError, match="is not a name"):
        nbenv.available(requirement)


@pytest.mark.parametrize(
    ("torch", "native_amp", "pipe"), [("1.5.1", False, False), ("1.6.0+cu101", True, True), ("1.10.0", True, False)]
)
def test_features(machine, torch, native_amp, pipe):
    modules = ("apex/amp", "omegaconf", "hydra", "horovod/torch", "pl_bolts", "fairscale/nn/data_parallel", "torch_xla")
    machine.bare().install_torch(torch, code=EXPLODES)
    write_files(machine.site, {f"{module}/__init__.py": EXPLODES for module in (*modules, "torch/distributed/rpc")})
    write_files(machine.site, {"torch/distributed/distributed_c10d.py": EXPLODES})
    on = ("apex", "omegaconf", "hydra", "horovod", "bolts", "fairscale", "rpc", "group", "xla")
    off_on_windows = ("fairscale", "fairscale_pipe", "rpc", "group") if os.name == "nt" else ()
    assert machine.report()["features"] == {
        **dict.fromkeys(on, True),
        "native_amp": native_amp,
        "fairscale_pipe": pipe,
        **dict.fromkeys(off_on_windows, False),
        "tpu": False,
    }


def test_a_report_is_one_frozen_record():
    report = nbenv.report()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.cpu.cores = 1
    for wrong in ({"total": 1}, {"path": "/", "total": 1, "used": 1, "free": 0, "colour": 1}):
        with pytest.raises(TypeError, match=r"missing 3 required|unexpected keyword"):
            nbenv.Disk(**wrong)
    data = report.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    data["packages"].clear()
    assert report.packages
    assert pickle.loads(pickle.dumps(report)) == report
    assert report.cpu != dataclasses.replace(report.cpu, cores=-1)


def test_markdown_names_nobody(machine):
    config = (
        f"note: ran by zelda on {socket.gethostname()}\nout: {machine.home}/runs|<b>\nmain_process_ip: "
        "node7.lab.example\n"
        "drive: /CloudStorage/GoogleDrive-zelda.k@example.com/x\nhub: hf_abcdefghijklmnopqrstuvwx\n"
    )
    write_files(machine.home, {".cache/huggingface/accelerate/default_config.yaml": config, "select.py": ""})
    machine.cwd = machine.home
    markdown = machine.with_variables(LOGNAME="zelda", USERNAME="zelda").cli("--markdown").stdout
    assert "| note: ran by USER on HOST |" in markdown
    assert r"out: ~/runs\|&lt;b&gt;" in markdown
    assert "shadowed-module" in markdown
    for private in (str(machine.home), "zelda", "example", "abcdefgh"):
        assert private not in markdown


def test_a_folder_of_runs_is_no_package_and_a_namespace_has_many_owners(machine):
    write_files(machine.bare().site, {"wandb/run-1/log.txt": "", "hydra": None})
    machine.install("google-api-core", "2.20.0", files={"google/api_core/__init__.py": ""})
    machine.install("protobuf", "5.29.5", files={"google/protobuf/__init__.py": ""})
    assert machine.run("""
        report = nbenv.report(packages=["google.protobuf"])
        tell([nbenv.available("wandb"), report.features["hydra"], report.packages["google.protobuf"]])
    """) == [False, False, "5.29.5"]


def test_markdown_keeps_the_gpus_name_and_hides_other_hosts(machine):
    markdown = (
        machine.with_gpus("name=NVIDIA A100-SXM4")
        .with_variables(ZEUSD_HOST_PORT="gpu7.lab.example:4938")
        .run("""
        import socket
        socket.gethostname = lambda: "a100"
        tell(nbenv.report().to_markdown())
    """)
    )
    assert "| GPU 0 | NVIDIA A100-SXM4" in markdown
    assert "HOST:4938" in markdown
    assert "example" not in markdown
