"""The table of frameworks. What nbenv does with one is in `_frameworks/`."""

from typing import NamedTuple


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
