"""A failing or hung probe costs only itself."""

import time

import pytest

from tests.rig import parts

FIELDS = {
    "nvmlDeviceGetName": {"name"},
    "nvmlDeviceGetUUID": {"uuid"},
    "nvmlDeviceGetMemoryInfo_v2": {"memory_total", "memory_used"},
    "nvmlDeviceGetCudaComputeCapability": {"compute_capability"},
    "nvmlDeviceGetMigMode": set(),
    "nvmlDeviceGetPowerUsage": set(),
    "nvmlDeviceGetTotalEnergyConsumption": set(),
}


def differences(one, other):
    return {key for key in one if one[key] != other[key]}


def failures(report):
    return " ".join(problem["message"] for problem in report["problems"] if problem["code"] == "probe-failed")


def test_any_error_on_any_call_costs_one_field_of_one_gpu(machine):
    cases = [(call, code) for call in FIELDS for code in (1, 2, 7, 10, 15, 999, 12345)]
    healthy, *sick = machine.with_gpus("gpus=2").run(f"""
        reports = [nbenv.report().to_dict()]
        for call, code in {cases}:
            Path(os.environ["FAKE_NVML_FILE"]).write_text(f"gpus=2;err.{{call}}.1={{code}}")
            reports.append(nbenv.report().to_dict())
        tell(reports)
    """)
    for (call, _), report in zip(cases, sick, strict=True):
        assert report["accelerators"][0] == healthy["accelerators"][0]
        assert differences(report["accelerators"][1], healthy["accelerators"][1]) == FIELDS[call]
        assert "NVIDIA GPU 1" in failures(report)


@pytest.mark.parametrize(
    ("settings", "names", "words"),
    [
        (b"gpus=3;err.nvmlDeviceGetHandleByIndex_v2.1=15", ["Tesla T4", None, "Tesla T4"], "GPU is lost"),
        (b"gpus=2;name.0=\xf8\x95\x81", [None, "Tesla T4"], "not UTF-8"),
        (b"err.nvmlSystemGetDriverVersion=999", ["Tesla T4"], "driver version"),
        (b"err.nvmlDeviceGetCount_v2=999", [], "NVIDIA GPUs"),
        (b"err.nvmlInitWithFlags=10", [], "NVIDIA GPUs"),
        (b"gpus=2;hang.nvmlDeviceGetHandleByIndex_v2.0=-1", [None, "Tesla T4"], "did not answer"),
        (b"gpus=2;hang.nvmlDeviceGetUUID=-1;hang.nvmlSystemGetDriverVersion=-1", ["Tesla T4"] * 2, "did not answer"),
    ],
)
def test_the_other_gpus_are_still_reported(machine, settings, names, words):
    report = machine.with_gpus(settings).report()
    assert [chip["name"] for chip in report["accelerators"]] == names
    assert words in failures(report)
    assert all("nvidia-smi" in problem["fix"] for problem in report["problems"] if problem["code"] == "probe-failed")


@pytest.mark.parametrize(
    "settings", ["hang.nvmlInitWithFlags=2000", "hang.nvmlShutdown=-1", "err.nvmlDeviceGetMemoryInfo_v2=13"]
)
def test_a_slow_or_old_driver_hides_nothing(machine, settings):
    report = machine.with_gpus(settings).report()
    assert [(chip["name"], chip["memory_total"]) for chip in report["accelerators"]] == [("Tesla T4", 15 << 30)]
    assert failures(report) == ""


def test_an_unknown_error_at_the_start_is_a_broken_driver(machine):
    codes = [problem["code"] for problem in machine.with_gpus("err.nvmlInitWithFlags=999").report()["problems"]]
    assert "gpu-driver-broken" in codes
    assert "probe-failed" not in codes
    assert (
        machine.run("""
        from nbenv._base.system import System
        from nbenv._base.threads import Deadline
        from nbenv._machine.hardware import nvidia
        tell(nvidia.probe(System(), Deadline(30)).driver_fault)
    """)
        == "unknown-error"
    )


def test_with_everything_hung_setup_returns_and_python_exits(machine):
    """Opening a pipe that has no writer blocks for good, as a read of a dead device does."""
    machine.bare().with_gpus("hang.nvmlInitWithFlags=-1").install_torch("2.11.0")
    files = parts.tpus(1) | parts.jetson() | parts.amd(0, device=1, target=90402, vram_gib=1) | parts.rapl(0)
    files = {
        path: content
        for path, content in files.items()
        if not path.startswith(("/sys/bus/i2c", "/sys/firmware", "/sys/devices"))
    }
    hung = [
        *("/etc/os-release", "/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/memory.max", f"{parts.RAPL}/intel-rapl:0/name"),
        *("/sys/bus/pci/devices/0000:00:04.0/vendor", "/sys/class/kfd/kfd/topology/nodes/1/properties"),
        str(machine.site / "torch-2.11.0.dist-info/METADATA"),
    ]
    began = time.monotonic()
    seconds, report, made = machine.with_files(files).run(f"""
        import time
        for path in {hung}:
            Path(path).unlink(missing_ok=True)
            os.mkfifo(path)
        nbenv.setup
        start = time.monotonic()
        env = nbenv.setup("mnist")
        tell([time.monotonic() - start, env.report.to_dict(), env.paths.model.is_dir()])
    """)
    assert seconds < 5
    assert time.monotonic() - began < 60
    assert made
    assert (report["host"]["os"], report["cpu"]["cores"], report["memory"]["total"], report["frameworks"]) == (
        None,
        None,
        None,
        [],
    )
    assert "did not answer in time" in failures(report)


def test_rapl_that_is_forbidden_is_told_from_rapl_that_is_absent(machine):
    assert machine.with_files(parts.rapl(0)).run(f"""
        nbenv.report()
        os.chmod("{parts.RAPL}/intel-rapl:0/energy_uj", 0o400)
        os.seteuid(1234)
        tell([(meter.readable, meter.note) for meter in nbenv.report().energy])
    """) == [[False, "only root may read it"]]


def test_zeusd_is_never_contacted(machine):
    assert machine.with_files().with_variables(ZEUSD_SOCK_PATH="/run/zeusd.sock", ZEUSD_TOKEN="hunter2").run("""
        import select, socket
        server = socket.socket(socket.AF_UNIX)
        server.bind("/run/zeusd.sock")
        server.listen()
        report = nbenv.report()
        tell([report.energy[0].note, select.select([server], [], [], 0.2)[0], "hunter2" in json.dumps(report.to_dict())])
    """) == ["configured; not contacted", [], False]
