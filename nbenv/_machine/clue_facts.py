"""What the disk says about a framework's failure. It is looked for only after one."""

from __future__ import annotations

from typing import NamedTuple

_LIBRARIES = (
    "cudnn",
    "cublas",
    "cusparse",
    "cusolver",
    "cufft",
    "curand",
    "cufile",
    "cupti",
    "nccl",
    "nvrtc",
    "nvshmem",
)
# The word in the name of each of NVIDIA's files and packages, and how a message may speak of it.
_SPELLINGS = {
    **{name: (name,) for name in _LIBRARIES},
    **dict.fromkeys(("cudart", "cuda-runtime"), ("cudart", "load cuda.")),
    "nvjitlink": ("nvjitlink", "load cusparse"),  # cuSPARSE does not load without the right one
}


class Damage(NamedTuple):
    """A file that is not as its package installed it."""

    package: str
    version: str
    file: str
    is_missing: bool


class Lack(NamedTuple):
    """A declared requirement that is not installed at all."""

    package: str
    needs: str
    specifier: str


class Override(NamedTuple):
    """A shared library that a variable makes the loader prefer."""

    variable: str
    entry: str  # the part of the variable's value that does it
    library: str


class Clues(NamedTuple):
    damage: Damage | None = None
    lacks: tuple[Lack, ...] = ()
    override: Override | None = None


def names_library(message: str, name: str) -> bool:
    """Whether a message speaks of one of NVIDIA's libraries, such as `libcudnn.so.9` or `nvidia-cudnn-cu12`."""
    spellings = (word for key, words in _SPELLINGS.items() if key in name.lower() for word in words)
    return any(word in message.lower() for word in spellings)
