"""Which GPUs the published wheels have code for. As of 2026-12; of a later release, nbenv says that it does not know.

From PyTorch's build scripts and torch/cuda/__init__.py, AMD's RELEASES.md, JAX's installation guide and MLX's.
"""

import re

from nbenv._base.versions import release

Version = tuple[int, ...]

NEWEST_KNOWN: dict[str, Version] = {"torch": (2, 16), "jax": (0, 12), "mlx": (0, 32)}
_ANY: Version = (99,)
# Framework, first CUDA, first release; then the oldest compute capability, and the first that is too new.
# The last row that applies wins.
_WHEELS: tuple[tuple[str, Version, Version, Version, Version], ...] = (
    ("torch", (11, 0), (0,), (3, 7), (9, 0)),
    ("torch", (11, 8), (0,), (3, 7), (10, 0)),
    ("torch", (12, 0), (0,), (5, 0), (10, 0)),
    ("torch", (12, 8), (0,), (7, 5), _ANY),
    ("torch", (12, 8), (2, 8), (7, 0), _ANY),
    ("torch", (12, 8), (2, 11), (7, 5), _ANY),
    ("torch", (13, 0), (0,), (7, 5), _ANY),
    ("jax", (12,), (0,), (5, 2), _ANY),
    ("jax", (13,), (0,), (7, 5), _ANY),
    ("mlx", (12,), (0,), (7, 5), _ANY),
)
_NEWEST_CUDA = 13
# What to install instead, best first: the CUDA version, and the capabilities that its wheels cover.
_REPLACEMENTS: dict[str, tuple[tuple[Version, Version, Version], ...]] = {
    "torch": (((13, 0), (7, 5), _ANY), ((12, 6), (5, 0), (10, 0)), ((12, 8), (7, 5), _ANY), ((11, 8), (3, 7), (10, 0))),
    "jax": (((13,), (7, 5), _ANY), ((12,), (5, 2), _ANY)),
    "mlx": (((13,), (7, 5), _ANY), ((12,), (7, 5), _ANY)),
}
# The first and the last release of torch for each CUDA version.
_TORCH_RELEASES: dict[Version, tuple[Version, Version]] = {
    (11, 8): ((2, 0), (2, 7)),
    (12, 1): ((2, 1), (2, 5)),
    (12, 4): ((2, 4), (2, 6)),
    (12, 6): ((2, 6), (2, 14)),
    (12, 8): ((2, 7), (2, 11)),
    (13, 0): ((2, 9), (2, 16)),
}
# The same for ROCm, of the versions that a fix may name.
_ROCM_RELEASES: dict[str, tuple[Version, Version]] = {"rocm7.2": ((2, 11), (2, 14)), "rocm10.0": ((2, 15), (2, 16))}
# The AMD architectures that PyTorch's ROCm wheels have code for. A later one has the first release that may have it.
_ROCM_TARGETS: dict[str, Version] = {
    **dict.fromkeys(("gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100"), (0,)),
    "gfx1101": (2, 6),
    **dict.fromkeys(("gfx1102", "gfx1200", "gfx1201"), (2, 7)),
    **dict.fromkeys(("gfx950", "gfx1150", "gfx1151"), (2, 9)),
    "gfx1103": (2, 13),
}
_LAST_LISTED_ROCM = (7, 2)  # later wheels, PyTorch's and AMD's, get their code from a package for each GPU
# Those that only AMD's own wheels have code for.
ONLY_FROM_AMD = ("gfx1010", "gfx1011", "gfx1012", *(f"gfx103{n}" for n in range(1, 7)), "gfx1152", "gfx1153")
# Those that PyTorch's wheels lack, and the HSA_OVERRIDE_GFX_VERSION that runs a near relative's code.
ROCM_STAND_INS = {f"gfx103{n}": "10.3.0" for n in range(1, 8)}
_NEVER_BUILT = ("gfx902", "gfx909", "gfx90c", "gfx101", "gfx103")
TORCH_INDEX = "https://download.pytorch.org/whl/"
AMD_TORCH_INDEX = "https://stable.repo.amd.com/rocm/whl-next/"
AMD_JAX_INDEX = "https://repo.amd.com/rocm/whl-multi-arch/"
NEWEST_TORCH_XLA = (2, 9)


def is_past_the_tables(framework: str, version: str | None, cuda: Version = ()) -> bool:
    """Whether a release, or its CUDA, is newer than any that these tables know."""
    return release(version)[:2] > NEWEST_KNOWN[framework] or cuda[:1] > (_NEWEST_CUDA,)


def capabilities(
    framework: str, version: str | None, cuda: Version, on_windows: bool
) -> tuple[Version, Version] | None:
    """The oldest compute capability that a wheel runs on, and the first that it does not. None if unknown."""
    number = release(version)[:2]
    # Only PyTorch's own wheels have this tag. conda-forge and NVIDIA build for other lists of GPUs.
    if framework == "torch" and "+cu" not in (version or ""):
        return None
    if not number or is_past_the_tables(framework, version, cuda):
        return None
    if framework == "torch" and on_windows and cuda >= (12, 8) and number < (2, 9):
        return None  # Windows dropped the old GPUs later than Linux
    rows = [row for row in _WHEELS if row[0] == framework and row[1] <= cuda and row[2] <= number]
    return rows[-1][3:] if rows else None


def rocm_lacks(version: str | None, architecture: str) -> bool:
    """Whether PyTorch's own wheel is known to have no code for it. AMD's wheels have other lists."""
    number, rocm = release(version)[:2], re.search(r"\+rocm([\d.]+)$", version or "")
    if not rocm or release(rocm[1])[:2] > _LAST_LISTED_ROCM or is_past_the_tables("torch", version):
        return False
    if architecture in _ROCM_TARGETS:
        return number < _ROCM_TARGETS[architecture]
    return architecture.startswith(_NEVER_BUILT)


def rocm_builds_for(architecture: str) -> bool:
    return architecture in _ROCM_TARGETS


def rocm_index(number: Version, architecture: str) -> tuple[str, bool]:
    """Chooses PyTorch's index for an AMD GPU, and tells whether it has this release of torch with code for it."""
    for flavour, (first, last) in _ROCM_RELEASES.items():
        if number[:2] <= last:
            return flavour, number[:2] >= max(first, _ROCM_TARGETS.get(architecture, first))
    return flavour, False


def last_torch_for(cuda: Version) -> Version:
    return _TORCH_RELEASES[cuda][1]


def torch_is_published(number: Version, cuda: Version) -> bool:
    first, last = _TORCH_RELEASES.get(cuda, ((0,), _ANY))
    return first <= number[:2] <= last


def replacements(framework: str, ceiling: Version, gpus: list[Version]) -> list[Version]:
    """The CUDA versions whose wheels suit both the driver and the GPUs, best first."""
    return [
        cuda
        for cuda, oldest, too_new in _REPLACEMENTS[framework]
        if cuda[:1] <= (ceiling[:1] or (12,)) and all(oldest <= gpu < too_new for gpu in gpus)
    ]
