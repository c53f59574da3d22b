"""The frameworks that nbenv knows, and which of them `env.device` belongs to."""

from collections.abc import Collection
from typing import NamedTuple

from nbenv._machine.facts import Facts

# The kind of chip that each backend's name stands for, when a user gives one as `accelerator`.
_KINDS = {"cuda": "gpu", "mps": "gpu", "xla": "tpu"}


def framework_label(name: str) -> str:
    return FRAMEWORKS[name].label if name in FRAMEWORKS else name


def framework_title(name: str, version: str | None) -> str:
    return f"{framework_label(name)} {version or ''}".strip()


class KnownFramework(NamedTuple):
    name: str  # of its package
    label: str
    module: str  # the one that holds its code
    chosen_as: str  # the value of `setup(framework=...)` that it serves
    aliases: tuple[str, ...] = ()  # what else `framework=` takes for it
    takes_tpu: bool = False
    runs_on: tuple[str, ...] = ()  # how the names of its runtime's distributions begin
    family: tuple[str, ...] = ()  # the first words of the names of the packages that are released with it


class TorchPlugin(NamedTuple):
    """A vendor's package that adds a type of device to torch."""

    backend: str
    module: str  # the one whose import adds it
    distribution: str


FRAMEWORKS = {
    row.name: row
    for row in (
        KnownFramework(
            name="torch",
            label="torch",
            module="torch",
            chosen_as="torch",
            aliases=("pt", "pytorch"),
            family=("torch", "torchvision", "torchaudio", "torchtext", "habana"),
        ),
        KnownFramework(
            name="torch_xla",
            label="torch_xla",
            module="torch_xla",
            chosen_as="torch",
            takes_tpu=True,
            runs_on=("libtpu",),
        ),
        KnownFramework(
            name="jax",
            label="JAX",
            module="jax",
            chosen_as="jax",
            takes_tpu=True,
            runs_on=("jaxlib", "jax-cuda", "jax-rocm", "jax-oneapi", "jax-metal", "libtpu"),
            family=("jax", "jaxlib"),
        ),
        KnownFramework(
            name="mlx",
            label="MLX",
            module="mlx.core",  # `mlx` itself is a namespace package
            chosen_as="mlx",
            runs_on=("mlx-cpu", "mlx-cuda", "mlx-metal"),
            family=("mlx",),
        ),
    )
}
# By the name of each one's top-level package, in the order in which nbenv prefers them.
TORCH_PLUGINS = {
    "torch_mlu": TorchPlugin("mlu", "torch_mlu", "torch-mlu"),
    "torch_musa": TorchPlugin("musa", "torch_musa", "torch-musa"),
    "torch_npu": TorchPlugin("npu", "torch_npu", "torch-npu"),
    "torch_sdaa": TorchPlugin("sdaa", "torch_sdaa", "torch-sdaa"),
    "habana_frameworks": TorchPlugin("hpu", "habana_frameworks.torch", "habana-torch-plugin"),
}
# The doctor tries it, but it is no row of the table, since nbenv does not set it up.
TENSORFLOW = "tensorflow"
# Those that a user can choose, in the order in which nbenv prefers them.
CHOICES = tuple(name for name, row in FRAMEWORKS.items() if row.chosen_as == name)
# Each of these starts once in a process, and keeps the TPU to itself. The value is what it is chosen as.
TPU_TAKERS = {name: row.chosen_as for name, row in FRAMEWORKS.items() if row.takes_tpu}


def kind_of(accelerator: str) -> str:
    """Reduces a value of `accelerator=` to auto, cpu, gpu or tpu."""
    return _KINDS.get(accelerator, accelerator)


def to_be_tried(facts: Facts) -> list[str]:
    """Lists what the doctor tries: each installed framework, and TensorFlow if it seems to be in use."""
    return [*(each.name for each in facts.software.frameworks), *([TENSORFLOW] if facts.software.tensorflow else [])]


def candidates(
    named: str | None, *, installed: Collection[str], imported: Collection[str], started: Collection[str], tpu: bool
) -> tuple[str, ...]:
    """The framework that `env.device` belongs to, on which the checks and the start-up must agree.

    None if there is none, and both torch and JAX if either might be meant to take a TPU.
    """
    if named:
        return (named,)
    pool = [name for name in CHOICES if name in imported] or [n for n in CHOICES if n in installed]
    if tpu:
        takers = {choice: name for name, choice in TPU_TAKERS.items() if name == choice or name in installed}
        able = [choice for choice in pool if choice in takers]
        holding = [choice for choice in able if takers[choice] in started]
        if able:
            return tuple(holding or able)
    return tuple(pool[:1])
