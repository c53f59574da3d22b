"""Made-up machines, and what a report must say of each. A list in `expected` must match item by item."""

from typing import NamedTuple

from tests.rig import parts
from tests.rig.parts import GIB, linux

COLAB = linux(13) | {"/var/colab/hostname": "vm"}
KAGGLE = {"KAGGLE_KERNEL_RUN_TYPE": "Interactive", "COLAB_RELEASE_TAG": "release-colab"}
T4 = {"type": "gpu", "vendor": "nvidia", "name": "Tesla T4", "memory_total": 15 * GIB, "compute_capability": "7.5"}
V5E = {"type": "tpu", "vendor": "google", "name": "TPU v5e", "memory_total": 16 * GIB, "hosts": 1, "holder_pid": None}
TPU_HOST = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_SKIP_MDS_QUERY": "1"}


class Example(NamedTuple):
    files: dict
    expected: dict
    variables: dict = {}  # noqa: RUF012
    gpus: str | None = None
    system: dict = {}  # noqa: RUF012


def merged(tables):
    return {path: content for table in tables for path, content in table.items()}


GALLERY = {
    "colab-t4": Example(
        COLAB,
        {
            "host": {"platform": "colab", "os": "Ubuntu 22.04.5 LTS", "wsl": False},
            "cpu": {"model": "Intel Xeon CPU @ 2.00GHz", "cores": 8, "usable_cores": 8},
            "memory": {"total": 13 * GIB, "usable": 13 * GIB, "used": GIB},
            "accelerators": [{**T4, "driver": "550.54.15", "cuda": "12.4", "visible": True, "memory_used": GIB}],
            "energy": [{"kind": "nvml", "readable": True, "metrics": ["power", "energy"]}],
        },
        gpus="mem_reserved_mib=400",
    ),
    "colab-ram-limit": Example(
        COLAB | parts.colab_cgroups(11 * GIB, used=2 * GIB),
        {"memory": {"total": 13 * GIB, "usable": 11 * GIB, "used": 2 * GIB}},
    ),
    "colab-a100": Example(
        COLAB,
        {
            "accelerators": [
                {
                    "name": "NVIDIA A100-SXM4-40GB",
                    "memory_total": 40 * GIB,
                    "compute_capability": "8.0",
                    "partitions": [],
                }
            ]
        },
        gpus="name=NVIDIA A100-SXM4-40GB;mem_total_mib=40960;cc=80;mig=0",
    ),
    "colab-tpu": Example(
        COLAB | parts.tpus(1),
        {"accelerators": [V5E], "features": {"tpu": True}},
        {**TPU_HOST, "TPU_ACCELERATOR_TYPE": "v5e-1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"},
    ),
    "variables-alone-make-no-tpu": Example(
        linux() | parts.tpus(0), {"accelerators": [], "features": {"tpu": False}}, {"TPU_ACCELERATOR_TYPE": "v9-8"}
    ),
    "kaggle-2xt4": Example(COLAB, {"host": {"platform": "kaggle"}, "accelerators": [T4, T4]}, KAGGLE, "gpus=2"),
    "kaggle-p100": Example(
        COLAB,
        {"accelerators": [{"compute_capability": "6.0"}], "energy": [{"metrics": ["power"]}]},
        KAGGLE,
        "name=Tesla P100-PCIE-16GB;cc=60;err.nvmlDeviceGetTotalEnergyConsumption=3",
    ),
    "kaggle-tpu": Example(
        linux() | parts.tpus(8),
        {"accelerators": [V5E] * 8},
        {**KAGGLE, **TPU_HOST, "TPU_ACCELERATOR_TYPE": "v5litepod-8"},
    ),
    "tpu-7x-pod": Example(
        linux() | parts.tpus(4, 0x0076, functions=2),
        {"accelerators": [{"name": "TPU 7x", "memory_total": 192 * GIB, "hosts": 4}] * 4},
        {"TPU_WORKER_HOSTNAMES": "a,b,c,d"},
    ),
    "tpu-v3": Example(
        linux() | parts.tpus(4, 0x0027, subsystem=0x4F),
        {"accelerators": [{"name": "TPU v3", "memory_total": 32 * GIB}] * 4},
    ),
    "tpu-of-the-future": Example(
        linux() | parts.tpus(2, 0x0099),
        {"accelerators": [{"name": "TPU v9z", "memory_total": None}] * 2},
        {"TPU_ACCELERATOR_TYPE": "v9z-2"},
    ),
    "8xh100-mig": Example(
        linux(2048) | parts.rapl(0, dram=True) | parts.rapl(1) | parts.rapl(2, name="psys"),
        {
            "accelerators": [
                {
                    "visible": True,
                    "partitions": [
                        {"visible": visible, "memory_total": 9984 << 20} for visible in (False, True, False)
                    ],
                },
                *[{"visible": False, "memory_total": 81559 << 20, "partitions": []}] * 7,
            ],
            "energy": [
                {
                    "name": "package-0",
                    "metrics": ["cpu", "dram"],
                    "readable": True,
                    "path": f"{parts.RAPL}/intel-rapl:0",
                },
                {"name": "package-1", "metrics": ["cpu"]},
                {"kind": "zeusd", "path": "/run/zeusd.sock", "readable": None},
                *[{"kind": "nvml"}] * 8,
            ],
        },
        {"CUDA_VISIBLE_DEVICES": "MIG-00000000-0001-4000-8000-000000000000", "ZEUSD_SOCK_PATH": "/run/zeusd.sock"},
        "gpus=8;name=NVIDIA H100 80GB HBM3;cc=90;mem_total_mib=81559;mig=0;mig.0=1;mig_instances=3",
    ),
    "mi300x": Example(
        linux() | merged(parts.amd(n, device=0x74A1, target=90402, vram_gib=192, granted=n < 4) for n in range(8)),
        {
            "accelerators": [
                {"name": "AMD Instinct MI300X", "architecture": "gfx942", "memory_total": 192 * GIB, "visible": n == 3}
                for n in range(4)
            ]
        },
        {"ROCR_VISIBLE_DEVICES": "1,3", "HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"},
    ),
    "mi300x-in-eight": Example(
        linux() | parts.split_mi300x(8),
        {
            "accelerators": [
                {
                    "name": "AMD Instinct MI300X partition",
                    "memory_total": 24 * GIB,
                    "memory_used": None,
                    "visible": n == 2,
                }
                for n in range(8)
            ],
            "energy": [{"kind": "amdgpu"}],
        },
        {"ROCR_VISIBLE_DEVICES": "GPU-b2"},
    ),
    "mi300x-in-one": Example(
        linux() | parts.split_mi300x(1),
        {"accelerators": [{"name": "AMD Instinct MI300X OAM", "memory_total": 192 * GIB, "memory_used": GIB // 4}]},
    ),
    "radeon-780m": Example(
        linux(32) | parts.amd(0, device=0x15BF, target=110003, vram_gib=2),
        {"accelerators": [{"architecture": "gfx1103", "unified_memory": True, "memory_total": 32 * GIB}]},
    ),
    "gb10": Example(
        linux(120),
        {
            "accelerators": [
                {"name": "NVIDIA GB10", "unified_memory": True, "memory_total": 120 * GIB, "memory_used": None}
            ]
        },
        gpus="name=NVIDIA GB10;cc=121;cuda=13000;err.nvmlDeviceGetMemoryInfo_v2=3;err.nvmlDeviceGetMemoryInfo=3",
    ),
    "jetson": Example(
        linux(8) | parts.jetson(),
        {
            "accelerators": [{"name": "NVIDIA Jetson Orin Nano", "unified_memory": True, "memory_total": 8 * GIB}],
            "energy": [{"kind": "jetson", "readable": True, "metrics": ["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"]}],
        },
    ),
    "jetson-with-nvml": Example(
        linux(8) | parts.jetson(),
        {"accelerators": [{"name": "NVIDIA Jetson Orin Nano", "unified_memory": True, "compute_capability": "8.7"}]},
        gpus="name=Orin (nvgpu);cc=87;err.nvmlDeviceGetMemoryInfo_v2=3",
    ),
    "mac": Example(
        parts.mac(),
        {
            "host": {"os": "macOS 15.3", "architecture": "arm64"},
            "cpu": {"model": "Apple M3 Max"},
            "memory": {"shm": None},
            "accelerators": [{"vendor": "apple", "name": "Apple M3 Max", "cores": 40, "unified_memory": True}],
            "energy": [{"kind": "apple", "readable": False, "note": "needs `pip install zeus-apple-silicon`"}],
        },
        system={"platform": "darwin", "machine": "arm64"},
    ),
    "intel-mac": Example(
        parts.mac(arm=0, brand="Intel(R) Core(TM) i7"), {"accelerators": []}, system={"platform": "darwin"}
    ),
    "windows": Example(
        {"/Windows/System32/nvml.dll": ""},
        {
            "host": {"os": "Windows"},
            "cpu": {"model": "AMD64 Family 25"},
            "accelerators": [{"name": "NVIDIA GeForce RTX 4090", "compute_capability": "8.9"}],
            "features": {"rpc": False, "group": False, "fairscale": False},
        },
        {"WINDIR": "/Windows", "PROCESSOR_IDENTIFIER": "AMD64 Family 25"},
        "name=NVIDIA GeForce RTX 4090;cc=89",
        {"platform": "win32", "machine": "AMD64"},
    ),
    "wsl": Example(linux() | {"/proc/sys/kernel/osrelease": "5.15.1-microsoft-standard-WSL2"}, {"host": {"wsl": True}}),
    "limited-container": Example(
        linux(512)
        | {
            "/.dockerenv": "",
            "/proc/self/cgroup": "0::/\n",
            "/sys/fs/cgroup/cpu.max": "250000 100000\n",
            "/sys/fs/cgroup/memory.max": str(4 * GIB),
            "/sys/fs/cgroup/memory.high": "max",
            "/sys/fs/cgroup/memory.current": str(3 * GIB),
            "/sys/fs/cgroup/memory.stat": f"anon 1\ninactive_file {2 * GIB}\n",
        },
        {
            "host": {"container": True},
            "cpu": {"cores": 96, "usable_cores": 3},
            "memory": {"total": 512 * GIB, "usable": 4 * GIB, "used": GIB},
        },
        system={"cores": 96},
    ),
    "slurm-job": Example(
        linux(512),
        {"cpu": {"usable_cores": 4}, "memory": {"usable": 16 * GIB, "used": None}},
        {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_CPU": "2048"},
        system={"cores": 96, "allowed": 8},
    ),
    "mixed-workstation": Example(
        linux()
        | parts.amd(0, device=0x744C, target=110000, vram_gib=24)
        | parts.amd(1, device=0x164E, target=90012, vram_gib=1)
        | parts.intel(2, 0x56A0)
        | parts.intel(3, 0x46A6)
        | parts.pci("05:00.0", 0x1A03, 0x2000, 0x030000, "ast"),
        {
            "accelerators": [
                {"vendor": "nvidia"},
                {"vendor": "amd", "name": "AMD gfx1100", "memory_total": 24 * GIB},
                {"vendor": "intel", "name": "Intel Arc A-series", "memory_total": None},
            ]
        },
        gpus="",
    ),
    "cloud-gpus-known-only-by-id": Example(
        linux() | parts.amd(0, device=0x74B5, target=90402, vram_gib=192) | parts.intel(1, 0x0BE5),
        {"accelerators": [{"name": "AMD Instinct MI300X VF"}, {"name": "Intel Data Center GPU Max"}]},
    ),
    "ascend-and-gaudi": Example(
        linux()
        | dict.fromkeys(("/dev/davinci2", "/dev/davinci_manager", "/dev/accel/accel0", "/dev/accel/accel1"), "")
        | {"/sys/class/accel/accel0/device/vendor": "0x1da3", "/sys/class/accel/accel0/device/device_type": "GAUDI2"}
        | {"/sys/class/accel/accel1/device/vendor": "0x8086"},
        {"accelerators": [{"type": "npu", "index": 2}, {"type": "hpu", "name": "Intel Gaudi2"}]},
    ),
}
