"""Hand-built `Facts`, for testing checks and views without starting a process.

    made = MadeFacts().on("kaggle").with_gpus(compute_capability="6.0").with_torch("2.11.0+cu128")
    made.severities() == {"gpu-unsupported": "error"}

It starts as a healthy Linux laptop, with no accelerator and no framework, that runs a script.
Each method returns a changed copy, and `facts` is the result.
"""

from dataclasses import replace

from nbenv._base.words import GIB
from nbenv._doctor import diagnosis
from nbenv._machine.facts import Build, Facts, Hardware, Mask, Trial
from nbenv._machine.hardware import amd, nvidia, tpu
from nbenv._machine.hosts import frontends, platforms
from nbenv._machine.report_records import Accelerator, Cpu, Framework, Host, Memory
from nbenv._machine.software import inventory

PYTHON = "/env/bin/python"
T4 = Accelerator(
    type="gpu",
    vendor="nvidia",
    index=0,
    name="Tesla T4",
    memory_total=15 * GIB,
    memory_used=0,
    compute_capability="7.5",
    driver="550.54.15",
    cuda="12.4",
)
RADEON = Accelerator(type="gpu", vendor="amd", index=0, name="Radeon RX 7900 XTX", architecture="gfx1100")
APPLE = Accelerator(type="gpu", vendor="apple", index=0, name="Apple M3 Max", unified_memory=True)
V5E = Accelerator(type="tpu", vendor="google", index=0, name="TPU v5e", architecture="v5e", hosts=1)
_TOOLS = {"nvidia": nvidia._TOOLS, "amd": amd._TOOLS, "google": tpu._TOOLS}
_LAPTOP = Facts(
    platform=platforms.LOCAL,
    frontend=frontends.SCRIPT,
    host=Host(
        platform="local",
        frontend="script",
        os="Ubuntu 22.04.5 LTS",
        architecture="x86_64",
        python="3.13.5",
        executable=PYTHON,
        conda=None,
        venv="/env",
        wsl=False,
        container=False,
    ),
    hardware=Hardware(
        Cpu(model="Intel Xeon", cores=8, usable_cores=8),
        Memory(total=16 * GIB, usable=16 * GIB, used=GIB, shm=8 * GIB),
        tools=_TOOLS,
    ),
    software=inventory.unknown()._replace(imported=frozenset(), complete=True),
    environ={},
    pid=100,
    read_at=1_790_000_000.0,
)


class MadeFacts:
    def __init__(self, facts=_LAPTOP):
        self.facts = facts

    # Any field, by the record that it is in

    def with_fields(self, **fields):
        return MadeFacts(self.facts._replace(**fields))

    def with_host(self, **fields):
        return self.with_fields(host=replace(self.facts.host, **fields))

    def with_hardware(self, **fields):
        return self.with_fields(hardware=self.facts.hardware._replace(**fields))

    def with_software(self, **fields):
        return self.with_fields(software=self.facts.software._replace(**fields))

    def with_storage(self, **fields):
        return self.with_fields(storage=self.facts.storage._replace(**fields))

    def asking(self, **fields):
        """The arguments of setup()."""
        return self.with_fields(request=self.facts.request._replace(**fields))

    # The usual parts

    def on(self, platform):
        """A platform, by name. Those with menus are notebooks."""
        row = next(row for _, row in platforms.PLATFORMS if row.name == platform)
        made = self.with_fields(platform=row).with_host(platform=platform)
        if not row.accelerator_menu:
            return made
        return made.in_notebook(frontends.COLAB if row.is_colab else frontends.JUPYTER)

    def in_notebook(self, frontend=frontends.JUPYTER):
        return self.with_fields(frontend=frontend).with_host(frontend=frontend.name)

    def with_variables(self, **variables):
        return self.with_fields(environ={**self.facts.environ, **variables})

    def with_chips(self, like, count=1, **fields):
        """More accelerators, numbered after those that it has."""
        chips = list(self.facts.hardware.accelerators)
        for index in range(len(chips), len(chips) + count):
            uuid = f"GPU-{index:08}" if like.vendor == "nvidia" else None
            chips.append(replace(like, **{"index": index, "uuid": uuid, **fields}))
        return self.with_hardware(accelerators=tuple(chips))

    def with_gpus(self, count=1, **fields):
        return self.with_chips(T4, count, **fields)

    def with_tpus(self, count=1, **fields):
        return self.with_chips(V5E, count, **fields)

    def with_mask(self, value):
        """CUDA_VISIBLE_DEVICES, applied to the GPUs that it has so far."""
        gpus = self.facts.hardware.accelerators
        chosen = nvidia.select(value, [gpu.uuid for gpu in gpus])
        return self.with_hardware(
            accelerators=tuple(replace(gpu, visible=gpu.index in chosen) for gpu in gpus),
            masks=(Mask("nvidia", nvidia.MASK, value, next(iter(chosen), None)),),
        ).with_variables(CUDA_VISIBLE_DEVICES=value)

    def with_packages(self, **versions):
        return self.with_software(packages={**self.facts.software.packages, **versions})

    def with_framework(self, name, version, *backends, cuda=(), label=None):
        """`with_framework("jax", "0.7.2", "cuda", cuda=(12,))`. With no backend, it is a CPU build."""
        backends = backends or ("cpu",)
        software = self.facts.software
        framework = Framework(name=name, version=version, build=label or " + ".join(map(str.upper, backends)))
        return self.with_packages(**{name: version}).with_software(
            frameworks=(*(each for each in software.frameworks if each.name != name), framework),
            builds={**software.builds, name: Build(frozenset(backends), (cuda,) if cuda else ())},
        )

    def with_torch(self, version):
        """The build that the version's tag names: `+cpu`, `+cu128` or `+rocm6.4`."""
        tag = version.partition("+")[2]
        if tag.startswith("cu"):
            cuda = int(tag[2:-1]), int(tag[-1])
            return self.with_framework("torch", version, "cuda", cuda=cuda, label=f"CUDA {cuda[0]}.{cuda[1]}")
        if tag.startswith("rocm"):
            return self.with_framework("torch", version, "rocm", label=f"ROCm {tag[4:]}")
        return self.with_framework("torch", version)

    def with_trial(self, framework, **fields):
        """What the doctor saw."""
        return self.with_fields(trials=(*self.facts.trials, Trial(framework, **fields)))

    # What the checks make of it

    def problems(self):
        return diagnosis.diagnose(self.facts).problems

    def severities(self):
        """{code: severity}, keeping the worst of each code."""
        return {problem.code: problem.severity for problem in reversed(self.problems())}

    def problem(self, code):
        """The one problem with this code."""
        [problem] = [each for each in self.problems() if each.code == code]
        return problem

    def passed(self):
        return diagnosis.diagnose(self.facts).passed
