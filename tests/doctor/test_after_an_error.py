"""The hint under a traceback, and `env.free_memory()`."""

import errno
import re

import pytest

import nbenv
from nbenv._doctor.hints.error_hints import hint_for
from nbenv._machine.report_records import Disk
from tests.rig import needs
from tests.rig.facts import MadeFacts

GIB = 1 << 30
FIRST_CELL = "import nbenv, os, signal\nenv = nbenv.setup('mnist', show=False)"
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."
WITH_GPU = MadeFacts().on("colab").with_gpus(memory_used=14 * GIB).with_torch("2.11.0+cu128")
TPU = MadeFacts().with_tpus()
NO_HBM = "RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 8.00M. That was not possible."
TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and {}!"
FULL = WITH_GPU.with_storage(disks=(Disk(path="/content", total=100 * GIB, used=100 * GIB, free=0),))


@pytest.mark.parametrize(
    ("made", "error", "words"),
    [
        (WITH_GPU, RuntimeError(OUT_OF_MEMORY), "14.0 GiB of its 15.0 GiB are in use. Run `env.free_memory()`"),
        (WITH_GPU, RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate"), "Tesla T4 is out of"),
        (MadeFacts(), RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes"), None),
        (WITH_GPU, RuntimeError("Invalid buffer size: 64.00 GiB"), "is out of memory"),
        (WITH_GPU, RuntimeError("Invalid buffer size: 3"), None),
        (WITH_GPU, RuntimeError("[metal::malloc] Attempting to allocate 999 bytes"), "is out of memory"),
        (WITH_GPU, RuntimeError("[metal::malloc] Resource limit (499000) exceeded."), None),
        (TPU, ValueError(NO_HBM), "TPU v5e is out of memory"),
        (TPU, RuntimeError("XLA:TPU compile permanent error. Ran out of memory in memory space hbm."), "smaller batch"),
        (TPU, RuntimeError("Ran out of memory in memory space vmem."), None),  # which a smaller batch does not mend
        (WITH_GPU, ValueError(NO_HBM), None),
        (WITH_GPU, RuntimeError(TWO_DEVICES.format("cpu")), "`x = x.to(env.device)`"),
        (WITH_GPU, RuntimeError(TWO_DEVICES.format("cuda:1")), "`x = x.to(y.device)`"),
        (
            WITH_GPU,
            RuntimeError("Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor)"),
            "one device",
        ),
        (WITH_GPU, RuntimeError("Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor)"), None),
        (WITH_GPU, ValueError(OUT_OF_MEMORY), None),
        (WITH_GPU, nbenv.NbenvError(OUT_OF_MEMORY), None),
        (WITH_GPU, RuntimeError("DefaultCPUAllocator: not enough memory"), None),
        (FULL, OSError(errno.ENOSPC, "No space left on device"), "/content has 0 B free"),
        (FULL, RuntimeError("[enforce fail at inline_container.cc:664] . unexpected pos 448 vs 342"), "0 B free"),
        (WITH_GPU, OSError(errno.ENOSPC, "inotify watch limit reached"), None),
        (WITH_GPU, OSError(errno.EDQUOT, "Disk quota exceeded", "/home/a/x"), "Your quota for"),
        (WITH_GPU, OSError(errno.ENOTCONN, "Transport endpoint is not connected"), None),
        (WITH_GPU, RuntimeError("DataLoader worker (pid 7) is killed by signal: Bus error."), "holds 8.0 GiB here"),
        (WITH_GPU, RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), None),
        (WITH_GPU, RuntimeError("CUDA error: no kernel image is available for execution"), "compute capability 7.5"),
        (
            MadeFacts().with_gpus(compute_capability="6.0").with_torch("2.11.0+cu128"),
            RuntimeError("CUDA error: no kernel image is available for execution"),
            "whl/cu126",
        ),
        (WITH_GPU, RuntimeError("CUDA error: device-side assert triggered"), "Runtime > Restart session"),
        (
            MadeFacts(),
            RuntimeError("Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False"),
            "map_location",
        ),
    ],
)
def test_a_hint_only_when_certain(made, error, words):
    wrapped = RuntimeError("training failed")
    wrapped.__cause__ = error
    hint = hint_for(error, lambda: made.facts)
    assert words in hint if words else hint is None
    assert words is None or hint_for(wrapped, lambda: made.facts) == hint


@pytest.mark.parametrize(
    ("handler", "is_its_cause"),
    [
        ("raise KeyError", True),
        ("raise KeyError from None", False),
        ("pritn(error)", False),
        ("(lambda: 1 / 0)()", False),
        ("for _ in range(9):\n        error, error.__cause__ = KeyError(), error\n    raise error", True),
    ],
)
def test_a_cause_is_followed_down_but_an_error_that_was_dealt_with_is_not(handler, is_its_cause):
    with pytest.raises((KeyError, NameError, ZeroDivisionError)) as caught:
        exec(f"try:\n    raise RuntimeError({OUT_OF_MEMORY!r})\nexcept RuntimeError as error:\n    {handler}", {})
    assert (hint_for(caught.value, lambda: WITH_GPU.facts) is not None) == is_its_cause


@pytest.mark.full
def test_two_devices_are_told_by_the_variables_of_the_code_that_failed():
    code = "model, batch = torch.nn.Linear(2, 2, device='meta'), torch.ones(2)\nmodel.bias + batch"
    with pytest.raises(RuntimeError) as caught:
        exec(f"import torch\n{code}", {"__name__": "__main__"})
    hint = hint_for(caught.value, lambda: WITH_GPU.facts, env="lab")
    assert "`model` is on meta and `batch` is on cpu" in hint
    assert "lab.device" in hint


def test_the_hint_comes_under_the_traceback_with_this_moments_figures(either_stack):
    kernel = either_stack.with_gpus().kernel()
    kernel.run(FIRST_CELL)
    either_stack.with_gpus("mem_used_mib=15000")
    for prefix in ("", "%%time\n"):
        cell = kernel.attempt(f"{prefix}raise RuntimeError({OUT_OF_MEMORY!r})")
        assert OUT_OF_MEMORY in cell.error
        assert cell.text.count("14.6 GiB of its 15.0 GiB") == cell.html.count(">14.6 GiB<") == 1
    for naming, line in (("lab = env; env = 'mine'", "`lab.free_memory()`"), ("del lab", "`%nbenv free`")):
        assert line in kernel.attempt(f"{naming}; raise RuntimeError({OUT_OF_MEMORY!r})").text
    assert kernel.run("pass").displays == kernel.attempt("raise RuntimeError('mine')").displays == []


def test_a_really_full_disk_and_a_really_dead_drive(colab):
    kernel = colab.with_files({"/disk": None}).kernel()
    kernel.run(FIRST_CELL + "\nos.system('mount -t tmpfs -o size=1m none /disk')")
    assert (
        "/disk has 0 B free"
        in kernel.attempt(
            "import shutil; shutil.copyfile(os.__file__, '/disk/a'); os.system('cat /dev/zero >/disk/b'); shutil.copyfile(os.__file__, '/disk/c')"
        ).text
    )
    kernel.run("from google.colab import drive; drive.signal_daemon(signal.SIGKILL)")
    assert "Google Drive at /content/drive has disconnected" in kernel.attempt("open(env.paths.model / 'a', 'w')").text


def test_free_memory_releases_a_failed_calls_locals_and_deletes_no_variable(either_stack):
    needs.linux()
    kernel = either_stack.kernel()
    kernel.run(FIRST_CELL + "\nkept = [b'x' * (50 << 20)]; small = 1")
    kernel.attempt(
        "def inner():\n    batch = b'x' * (200 << 20); 1 / 0\ndef step():\n    try: inner()\n    except Exception: raise KeyError\nstep()"
    )
    said = kernel.run("env.free_memory()").stdout
    assert int(re.match(r"Freed (\d+) MiB of RAM", said)[1]) >= 190
    assert said.endswith("  kept: 50 MiB in RAM\n")
    assert kernel.value("[len(kept[0]) >> 20, small]") == [50, 1]


@pytest.mark.full
def test_the_frameworks_values_are_weighed_and_no_other_object_is_touched(machine):
    needs.no_accelerator()
    machine.run("""
        import jax, numpy, pandas, torch
        class Touchy:
            def __getattribute__(self, name): os._exit(9)
        env, touchy = nbenv.setup(show=False), Touchy()
        model = torch.nn.Linear(1024, 2048, bias=False); model(torch.ones(1024)).sum().backward()
        views = (lambda whole: [whole[:1], whole[1:]])(torch.ones(3 << 20))
        array, frame, on_jax = numpy.ones(3 << 20), pandas.DataFrame({"a": numpy.ones(4 << 20)}), jax.numpy.ones(1 << 20)
        env.free_memory(); tell(None)
    """)
    assert re.findall(r"  (\w+): (\d+) MiB", machine.last.stdout) == [
        ("frame", "32"),
        ("array", "24"),
        ("model", "16"),
        ("views", "12"),
        ("on_jax", "4"),
    ]
