"""`available()`, and the report's features."""

import re
import sys

from nbenv._base.modules import find_module, has_code
from nbenv._base.system import System
from nbenv._base.versions import release, satisfies
from nbenv._machine.software.distributions import Distribution, Installed, read_installed

# Lightning's *_AVAILABLE flags, and the module that each stands for.
_FEATURE_MODULES = {
    "apex": "apex.amp",
    "omegaconf": "omegaconf",
    "hydra": "hydra",
    "horovod": "horovod.torch",
    "bolts": "pl_bolts",
    "fairscale": "fairscale.nn.data_parallel",
    "rpc": "torch.distributed.rpc",
    "group": "torch.distributed.distributed_c10d",
    "xla": "torch_xla",
}
_NOT_ON_WINDOWS = ("fairscale", "rpc", "group")
FEATURES = (*_FEATURE_MODULES, "native_amp", "fairscale_pipe", "tpu")


def available(requirement: str) -> bool:
    """Whether a module or distribution is installed, in a fitting version if one is given. Imports nothing.

    >>> nbenv.available("json.decoder"), nbenv.available("no_such_module.torch"), nbenv.available("ipywidgets>=7")
    (True, False, True)
    """
    if not isinstance(requirement, str):
        raise TypeError(f"requirement must be a string, not {type(requirement).__name__}.")
    match = re.fullmatch(r"\s*(\w[\w.-]*)\s*([<>=!~].*)?", requirement)
    if match is None or "" in match[1].split(".") or (match[2] and satisfies("0", match[2]) is None):
        raise ValueError(
            f"{requirement!r} is not a name such as 'horovod.torch' or a requirement such as 'torch>=2.4'."
        )
    name, specifier = match.groups()
    if not specifier and has_code(name):
        return True
    distribution = distribution_of(name, read_installed())
    if distribution is None or distribution.version is None:
        return False
    return not specifier or bool(satisfies(distribution.version, specifier))


def distribution_of(name: str, installed: Installed) -> Distribution | None:
    """Finds a distribution by its own name or by an import name."""
    if distribution := installed.get(name):
        return distribution
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or not find_module(name):
        return None
    spec = find_module(top)
    return (installed.get(top) if spec and spec.origin else None) or installed.providing(name)


def features(torch_version: str | None, system: System) -> dict[str, bool]:
    """Tells which optional features are there, all but `tpu`, which is a matter of hardware."""
    excluded = _NOT_ON_WINDOWS if system.platform == "win32" else ()
    flags = {name: name not in excluded and has_code(module) for name, module in _FEATURE_MODULES.items()}
    flags["native_amp"] = release(torch_version) >= (1, 6)
    flags["fairscale_pipe"] = flags["fairscale"] and (*release(torch_version), 0)[:3] == (1, 6, 0)
    return flags
