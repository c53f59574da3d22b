"""What is installed, from metadata and files alone. Nothing here imports a package that it reports on."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nbenv._base.modules import list_folder
from nbenv._base.system import System
from nbenv._base.threads import Deadline, gather
from nbenv._machine.facts import Software
from nbenv._machine.frameworks import FRAMEWORKS, TENSORFLOW
from nbenv._machine.report_records import AccelerateConfig, Framework
from nbenv._machine.software import availability, builds, conflicts, requirements
from nbenv._machine.software.distributions import Installed, read_installed, search_path
from nbenv._version import __version__

PACKAGES = (
    *("torch", "torch_xla", "torchvision", "torchaudio", "libtpu", "jax", "jaxlib", "mlx", "numpy"),
    *("accelerate", "lightning", "pytorch-lightning", "zeus", "transformers", "tensorflow", "ipywidgets"),
)


def unknown(extra_packages: Sequence[str] = ()) -> Software:
    """What is known when nothing can be read."""
    return Software(
        packages={"nbenv-setup": __version__, **dict.fromkeys((*PACKAGES, *extra_packages))},
        frameworks=(),
        features=dict.fromkeys(availability.FEATURES, False),
        accelerate=AccelerateConfig(),
        imported=frozenset(name for name, row in FRAMEWORKS.items() if sys.modules.get(row.module)),
        complete=False,
    )


def outline() -> Software:
    """Reads only what a pip line depends on: whether there is a pip, and the frameworks' builds."""
    installed = read_installed()
    built = builds.frameworks(installed, System(), thorough=False)
    versions = {name: installed.version(name) for name in requirements.TORCH_DOMAINS}
    return unknown()._replace(
        packages=versions | _framework_versions([framework for framework, _ in built]),
        builds={framework.name: build for framework, build in built},
        has_pip="pip" in installed.by_name,
    )


def probe(system: System, deadline: Deadline, extra_packages: Sequence[str], thorough: bool = False) -> Software:
    # One folder of sys.path may be on Drive or a network disk. It gets half of the time.
    folders = {folder: partial(list_folder, folder) for folder in search_path(sys.path)}
    listings, unlisted = gather(folders, Deadline(deadline.remaining / 2))
    installed = Installed(listings.items(), system)
    calls: dict[str, Callable[[], Any]] = {
        "the package versions": partial(_versions, installed, extra_packages),
        "the frameworks' builds": partial(builds.frameworks, installed, system, thorough),
        "the optional features": lambda: availability.features(installed.version("torch"), system),
        "the packages' requirements": partial(requirements.mismatches, installed, thorough),
        "the loaded modules": partial(conflicts.stale_modules, installed),
        "the duplicate installs": partial(conflicts.duplicates, installed),
        "the working directory": partial(conflicts.shadows, installed),
        "the pip command": partial(conflicts.foreign_pip, system),
        "the activated environment": partial(conflicts.activated, system),
        "the GPU add-ons": lambda: tuple(builds.add_ons(installed)) if thorough else (),
        "TensorFlow's build": partial(builds.tensorflow, installed),
    }
    results, errors = gather(calls, deadline.inner())
    for what, error in (unlisted | errors).items():
        system.fail(what, error)
    versions, built, features, mismatches, stale, duplicates, shadows, pip, activated, add_ons, tensorflow = map(
        results.get, calls
    )
    frameworks = None if built is None else tuple(framework for framework, _ in built)
    base = unknown(extra_packages)
    is_tensorflow_used = tensorflow and (sys.modules.get(TENSORFLOW) or frameworks == ())
    return base._replace(
        packages={**base.packages, **(versions or {}), **_framework_versions(frameworks)},
        frameworks=frameworks or (),
        builds={framework.name: build for framework, build in built or ()}
        | ({TENSORFLOW: tensorflow[1]} if tensorflow else {}),
        add_ons=add_ons or (),
        tensorflow=tensorflow[0] if tensorflow and is_tensorflow_used else None,
        features={**base.features, **(features or {})},
        mismatches=mismatches or (),
        stale=stale or (),
        duplicates=duplicates or (),
        shadows=shadows or (),
        foreign_pip=pip,
        activated=activated,
        has_pip="pip" in installed.by_name or bool(unlisted),
        complete=not unlisted and frameworks is not None,
    )


def _versions(installed: Installed, extra_packages: Sequence[str]) -> dict[str, str | None]:
    plugins = sorted(n for n in installed.by_name if n.startswith("jax-") and n.endswith(("-plugin", "-metal")))
    versions = {name: installed.version(name) for name in (*PACKAGES, *plugins)}
    versions["zeus"] = versions["zeus"] or installed.version("zeus-ml")  # its earlier name
    versions["libtpu"] = versions["libtpu"] or installed.version("libtpu-nightly")
    for name in extra_packages:
        distribution = availability.distribution_of(name, installed)
        versions[name] = __version__ if name == "nbenv" else distribution.version if distribution else None
    return versions


def _framework_versions(frameworks: Sequence[Framework] | None) -> dict[str, str | None]:
    """Gives each framework's version as its build has it.

    These have torch's build tag, and leave out a framework of which only metadata is left.
    """
    if frameworks is None:
        return {}
    versions = {framework.name: framework.version for framework in frameworks}
    return {name: versions.get(name) for name in FRAMEWORKS}
