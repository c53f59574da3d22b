"""The self-check notebook: each of its checks passes where it should, is skipped where it is not tried, and can fail."""

import json
import os
import re

import pytest

from tests.release.test_notebooks import code_cells, run_on_the_cpu
from tests.rig import needs, parts
from tests.rig.tree import write_files

_, FIRST, *OTHERS = code_cells("self_check")
T4 = "Tesla T4, 550.54.15, 7.5, 15360, 1024"
# It has one GPU, on which every allocation fails. It cannot train.
TORCH = """
import collections, os, types
version = types.SimpleNamespace(cuda="12.8", hip=None)
float32, float16, bfloat16 = "float32", "float16", "bfloat16"
device = collections.namedtuple("device", "type index", defaults=[None])
backends = types.SimpleNamespace(mps=types.SimpleNamespace(is_available=lambda: False, is_built=lambda: False))
card = types.SimpleNamespace(name="Tesla T4", total_memory=int(os.environ.get("TORCH_MIB", 15095)) << 20)
cuda = types.SimpleNamespace(
    is_available=lambda: True, is_initialized=lambda: False, device_count=lambda: int(os.environ.get("TORCH_GPUS", 1)),
    get_device_properties=lambda index: card, get_device_name=lambda index: card.name, get_device_capability=lambda index: (7, 5),
)
def empty(shape, device):
    assert device.type == "cuda"
    exec(os.environ.get("TORCH_EMPTY", "raise RuntimeError('CUDA out of memory. Tried to allocate 1024.00 GiB.')"))
"""


def table_in(text):
    """Returns {check: "outcome: what was seen"}."""
    rows = re.findall(r"^\| (.*) \| (passed|failed|skipped) \| (.+) \|$", text.partition("### Self-check")[2], re.M)
    return {name: f"{outcome}: {detail}" for name, outcome, detail in rows}


def named(table, outcome):
    return [name for name, row in table.items() if row.startswith(outcome)]


def run_all(kernel, only="", before=""):
    """Runs the cells, of which none may raise. `only` picks checks by name, and `before` follows the first cell."""
    kernel.run(FIRST)
    kernel.run(f"{before}\ndef check(name, *rest, check=check): re.search({only!r}, name) and check(name, *rest)")
    return table_in([kernel.run(cell) for cell in OTHERS][-1].stdout)


def with_programs(machine, **scripts):
    folder = machine.folder / "bin"
    write_files(folder, {name.replace("_", "-"): f"#!/bin/sh\n{script}\n" for name, script in scripts.items()})
    return machine.with_variables(PATH=os.pathsep.join([str(folder), os.defpath, "/usr/sbin", "/sbin"]))


def with_nvidia_smi(machine, cards=T4, sensors="45, 27.00"):
    script = f'case "$1" in *temperature*) echo "{sensors}";; *) printf "{cards}\\n";; esac'
    return with_programs(machine, nvidia_smi=script)


@pytest.mark.full
def test_on_the_cpu_only_what_was_tried_passes(machine):
    table = table_in(run_on_the_cpu(machine, "self_check"))
    resumes = [f"A resume with {framework} on the CPU" for framework in ("torch", "jax", "mlx")]
    assert named(table, "passed") == ["The doctor", *resumes, "A loop with mixed precision", "A loop with QLoRA"]
    assert len(named(table, "skipped")) == 21
    assert table["The out-of-memory hint with jax"] == "skipped: It has no accelerator here."
    assert [path.name for path in machine.cwd.iterdir()] == ["self_check.ipynb"]


@pytest.mark.full
def test_a_resume_fails_if_a_generator_is_lost_or_the_run_starts_afresh(machine):
    needs.no_accelerator()
    needs.module("mlx")
    kernel = machine.kernel()
    for fault, words in (
        (
            "import nbenv._checkpoints.state.global_rng as module; module.put_back = lambda states: None",
            "weights differ",
        ),
        (
            f"import glob, shutil; [*map(shutil.rmtree, glob.glob('{machine.tmp}/*/broken'))]",
            "did 12 steps after the break",
        ),
    ):
        write_files(machine.site, {"sitecustomize.py": fault})
        row = run_all(kernel, only="devices of mlx|mlx on the CPU")["A resume with mlx on the CPU"]
        assert row.startswith("failed")
        assert words in row


@pytest.mark.full
def test_the_resume_under_real_torch_xla(machine):
    machine.with_xla()
    cells = "\n".join(
        [
            FIRST,
            "def check(*arguments): pass",
            *OTHERS[:-1],
            "tell([exact_resume('torch_xla', 'xla'), move_from_the_cpu('xla')])",
        ]
    )
    resume, move = machine.run(cells)
    assert re.match("On xla:0, it went on after step [67] of 12, to exactly", resume)
    assert move == "It went from the CPU to the XLA and back."


@pytest.mark.full
def test_the_checks_of_a_real_loop_can_fail(machine):
    needs.no_accelerator()
    needs.module("torch")
    kernel = machine.kernel()
    run_all(kernel, only="devices of torch$")
    # The stand-in for a GPU's count of its memory is higher in a process that has read a checkpoint.
    counting = "import torch; load = torch.load; torch.cpu.max_memory_allocated = lambda: 2**20 * len(loads); loads = [0] * 100\n"
    for fault, words in (
        ("", "passed: The resume took at most 100 MiB"),
        ("torch.load = lambda *a, **k: loads.extend([0] * 50) or load(*a, **k)", "failed: The resume took"),
    ):
        write_files(machine.site, {"sitecustomize.py": counting + fault})
        assert words in kernel.run("check('devices of torch', memory_of_a_resume, 'cpu')").stdout
    write_files(
        machine.site,
        {
            "sitecustomize.py": "import nbenv._checkpoints.variables.arrays as module; module.fill = lambda array, values: None"
        },
    )
    assert (
        "failed: The losses, the weights or the loss scale differ"
        in kernel.run("check('devices of torch', mixed_precision)").stdout
    )


def test_on_colab_it_saves_rotates_and_flushes_twice_and_keeps_the_runtime(colab):
    write_files(colab.my_drive, {"Colab Notebooks/thesis/model/checkpoint-1/weights": "mine"})
    kernel = colab.with_variables(TBE_RUNTIME_ADDR="unused").kernel()
    for flushes in (1, 2):
        table = run_all(kernel)
        assert named(table, "passed") == ["A save on Drive", "A rotation on Drive", "A flush of Drive"]
        assert named(table, "failed") == []
        assert colab.events.count("flushed") == flushes
    root = colab.my_drive / "Colab Notebooks"
    assert sorted(os.listdir(root)) == ["nbenv-self-check", "thesis"]
    assert "unassigned" not in colab.events
    assert [path.name for path in root.glob("*/model/**/*")] == ["checkpoint-1", "weights"]


def test_each_check_of_drive_can_fail_and_none_passes_without_drive(colab):
    colab.answer("refused")
    kernel = colab.kernel()
    assert len(named(run_all(kernel, only="Drive"), "skipped")) == 3
    colab.answer("granted")
    kernel.run("from nbenv._checkpoints.checkpoints import Checkpoints; given = nbenv.Environment.checkpoints")
    for fault, failed in (
        ("nbenv.Environment, 'checkpoints', lambda *a, keep=3, **k: given(*a, keep=None, **k)", "A rotation on Drive"),
        ("nbenv.Environment, 'flush', lambda env: env.sync()", "A flush of Drive"),
        ("Checkpoints, 'restore', lambda self: 5", "A save on Drive"),
    ):
        table = run_all(kernel, only="Drive", before=f"mock.patch.stopall(); mock.patch.object({fault}).start()")
        assert named(table, "failed") == [failed]


def test_with_an_nvidia_gpu(machine):
    with_nvidia_smi(machine.bare().with_gpus().install_torch("2.13.0+cu128", cuda="12.8", code=TORCH))
    kernel = machine.with_variables(USER="alice", LOGNAME="alice").kernel()
    table = run_all(kernel)
    passed = ["NVIDIA's cards", "NVIDIA's sensors", "The devices of torch", "The out-of-memory hint with torch"]
    assert named(table, "passed") == passed
    loops = ["A loop with mixed precision", "A loop that moves from the CPU", "The device's memory in a resume"]
    assert named(table, "failed") == ["The doctor", "A resume with torch on the accelerator", *loops]

    for cards, words in (
        (T4.replace("T4", "P4"), "the name, nbenv says Tesla T4, not Tesla P4"),
        (T4.replace("550", "560"), "the driver"),
        (T4.replace("7.5", "8.0"), "the compute capability"),
        (T4.replace("15360", "[N/A]"), "the MiB of memory"),
        (T4.replace("1024", "4096"), "the MiB in use"),
        (f"{T4}\\n{T4}", "the number of GPUs"),
    ):
        with_nvidia_smi(machine, cards)
        assert run_all(kernel, only="NVIDIA's cards")["NVIDIA's cards"].startswith(f"failed: For {words}")
    for sensors, words in (("70, 27.00", "the temperature"), ("45, 250.00", "the watts")):
        with_nvidia_smi(machine, sensors=sensors)
        assert run_all(kernel, only="sensors")["NVIDIA's sensors"].startswith(f"failed: For {words}")

    private = "/home/alice/hunter2"
    for variable, value, name, words in (
        ("TORCH_GPUS", "0", "The devices of torch", "failed: For the number of devices"),
        ("TORCH_MIB", "8000", "The devices of torch", "failed: For the MiB of memory"),
        ("TORCH_EMPTY", f"raise RuntimeError('No room: {private}')", passed[3], "failed: There was no hint"),
        ("TORCH_EMPTY", f"print({private!r}); os.abort()", passed[3], "failed: Its process ended with status -6"),
        ("TORCH_EMPTY", "pass", passed[3], "skipped: The device did not refuse"),
    ):
        fault = f"mock.patch.stopall(); mock.patch.dict(os.environ, {variable}={value!r}).start()"
        table = run_all(kernel, only="(devices of|hint with) torch$", before=fault)
        assert table[name].startswith(words)
        assert "alice" not in str(table)
    table = run_all(
        kernel, only="cards", before=f"mock.patch('shutil.which', side_effect=OSError({private!r})).start()"
    )
    assert set(table.values()) == {"failed: It raised OSError."}


@pytest.mark.parametrize("tool", ["rocm_smi", "amd_smi"])
def test_with_an_amd_gpu_beside_integrated_graphics(machine, tool):
    def answer(*mibs):
        rocm = {f"card{n}": {"VRAM Total Memory (B)": str(size << 20)} for n, size in enumerate(mibs)}
        amd = {"gpu_data": [{"mem_usage": {"total_vram": {"value": size, "unit": "MB"}}} for size in mibs]}
        with_programs(machine, **{tool: f"echo '{json.dumps(rocm if tool == 'rocm_smi' else amd, indent=4)}'"})

    answer()
    kernel = machine.bare().with_files(parts.amd(0, device=0x740F, target=90010, vram_gib=64)).kernel()
    for mibs, words in (
        ((512, 65536), "passed"),
        ((32768,), "failed: For the MiB of memory"),
        ((65536, 65536), "failed: For the number of GPUs"),
        ((), "skipped"),
    ):
        answer(*mibs)
        assert run_all(kernel, only="AMD")["AMD's cards"].startswith(words)


def test_with_a_macs_sysctl(machine):
    """Only the comparison is tried, on a report that is made up too."""
    needs.posix()
    kernel = with_programs(machine.bare()).kernel()
    as_a_mac = """
from dataclasses import replace
report = replace(
    report, cpu=nbenv.Cpu(model="Apple M3", cores=8), memory=nbenv.Memory(total=2**34),
    accelerators=(nbenv.Accelerator(type="gpu", vendor="apple", index=0, name="Apple M3"),)[:GPUS],
)
nbenv.report, platform.system = lambda report=report: report, lambda: "Darwin"
"""
    for lines, gpus, words in (
        (f"Apple M3\\n8\\n{2**34}", 1, "passed"),
        (f"Apple M4\\n8\\n{2**34}", 1, "failed: For the processor"),
        (f"Apple M3\\n4\\n{2**34}", 1, "failed: For the cores"),
        (f"Apple M3\\n8\\n{2**33}", 1, "failed: For the MiB of RAM"),
        (f"Apple M3\\n8\\n{2**34}", 0, "failed: For Apple's GPU"),
    ):
        with_programs(machine, sysctl=f"printf '{lines}\\n'")
        assert run_all(kernel, only="Mac", before=f"GPUS = {gpus}{as_a_mac}")["The Mac"].startswith(words)
