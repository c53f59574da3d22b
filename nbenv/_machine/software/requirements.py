"""What installed packages require of one another, above all of the frameworks, NumPy and NVIDIA's libraries."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from nbenv._base.versions import dotted, release, satisfies
from nbenv._machine.facts import Companion, Mismatch, Pin
from nbenv._machine.frameworks import FRAMEWORKS, TORCH_PLUGINS
from nbenv._machine.software.distributions import Distribution, Installed, changed_at, normalise

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_FOR_ITS_DEVELOPERS = r"dev|test|doc|lint|quality|ci|benchmark|example|build|typ(e|ing)|min"
TORCH_DOMAINS = ("torchvision", "torchaudio", "torchtext")
_TORCH_PLUGINS = ("torch-xla", *(plugin.distribution for plugin in TORCH_PLUGINS.values()))
_FRAMEWORKS = (*map(normalise, FRAMEWORKS), "jaxlib")
# How the name of everything that `_is_binding` can care about starts.
_WATCHED = ("torch", "pytorch", "triton", "jax", "libtpu", "mlx", "numpy", "nvidia", "cuda")
_LATEST_INSTALLS = 12  # how many of them a first cell has time to read
_FIRST_TORCH_FOR_NUMPY_2 = (2, 3)


def requirements_of(package: Distribution, extra: str = "") -> Iterator[Requirement]:
    """Yields the requirements that apply on this machine, with those of one extra."""
    return _applying(package.requirements(), extra)


def name_in(requirement: str) -> str:
    """The normalised name of the package that a requirement asks for. It does not parse the rest."""
    return normalise(re.split(r"[^\w.-]", requirement)[0])


def unmet_by(needed: Distribution, package: Distribution) -> str | None:
    """The specifier that a package has for another, if the installed version does not meet it.

    An optional requirement counts too, since a package that fails with another was using it.
    """
    name = normalise(needed.name)
    lines = [line for line in package.requirements() if name_in(line) == name]
    extras = re.findall(r"""extra == ['"](.*?)['"]""", " ".join(lines))
    for extra in ("", *(each for each in extras if not re.search(rf"(^|[-_])({_FOR_ITS_DEVELOPERS})", each))):
        if specifier := ",".join(
            dict.fromkeys(str(each.specifier) for each in _applying(lines, extra) if each.specifier)
        ):
            if is_unmet(needed.version or "", specifier):
                return specifier
            if not extra:
                return None
    return None


def _applying(lines: list[str], extra: str) -> Iterator[Requirement]:
    from packaging.requirements import Requirement

    for line in lines:
        with suppress(ValueError):
            requirement = Requirement(line)
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                yield requirement


def mismatches(installed: Installed, thorough: bool) -> tuple[Mismatch, ...]:
    """Finds the requirements that are not met.

    Unless `thorough`, it reads only the frameworks' own packages and the latest installs, while those are met.
    """
    names = sorted(filter(_is_own, installed.by_name))
    if thorough:
        names += sorted(installed.by_name)
    else:
        names += sorted(installed.by_name, key=lambda name: -changed_at(installed.by_name[name][0]))[:_LATEST_INSTALLS]
    pins = [*_undeclared(installed), *(pin for n in dict.fromkeys(names) for pin in _declared(n, installed, thorough))]
    found: dict[tuple[str, str], Mismatch] = {}
    versions = {needs: installed.version(needs) for needs in {pin.needs for pin in pins}}
    fails = cache(is_unmet)  # JAX repeats its pins under each extra
    for pin in pins:
        version = versions[pin.needs]
        if version and fails(version, pin.specifier) and _applies(pin):
            found.setdefault((pin.package, pin.needs), _describe(pin, version, pins, installed))
    if not thorough and any(not each.optional for each in found.values()):
        return mismatches(installed, thorough=True)  # a fix must not break a package that was not read
    return tuple(found.values())


def torch_companions(installed: Installed) -> tuple[Companion, ...]:
    """The packages that are compiled against torch, apart from the plugins, which have trials of their own."""
    found = []
    for name in installed.by_name:
        distribution = installed.get(name) if name not in _TORCH_PLUGINS else None
        if distribution is None or distribution.version is None:
            continue
        pin = next((pin for pin in _pins(name, distribution) if pin.needs == "torch" and not pin.is_extra), None)
        if name in TORCH_DOMAINS or (pin and _is_tight(pin, distribution)):
            modules = distribution.modules()
            own = {module for module in modules if normalise(module) == name}
            # A package may also bring stray folders, such as `tests`, which are not to be imported.
            if module := min(own or modules & distribution.compiled_modules(), key=len, default=None):
                found.append(Companion(name, distribution.version, module, changed_at(distribution)))
    return tuple(sorted(found, key=lambda companion: (companion.name not in TORCH_DOMAINS, companion.name)))


def _is_own(name: str) -> bool:
    """Whether it is a framework, or is released in step with one."""
    return name in (*_FRAMEWORKS, *TORCH_DOMAINS, *_TORCH_PLUGINS) or _is_backend(name)


def _is_backend(name: str) -> bool:
    is_jax_plugin = name.startswith("jax-") and name.endswith(("-plugin", "-pjrt"))
    return is_jax_plugin or name.startswith(("libtpu", "mlx-cpu", "mlx-metal", "mlx-cuda"))


def _pins(name: str, distribution: Distribution) -> Iterator[Pin]:
    for line in distribution.requirements():
        if not line.lower().startswith(_WATCHED):
            continue
        # Not packaging.requirements, whose parser would add a tenth to the first cell.
        if parts := re.match(r"([\w.-]+) *(?:\[(.*?)\])?[ (]*([^;)]*)[ )]*;?(.*)", line):
            needs, extras, specifier, marker = parts.groups("")
            needs, specifier = normalise(needs), specifier.replace(" ", "")
            if needs == "libtpu" and len(release(specifier.removeprefix("=="))) == 3 and specifier[-1].isdigit():
                specifier += ".*"  # a fourth number is the same release, rebuilt for a newer Python
            yield Pin(name, distribution.version or "", needs, specifier, marker.strip(), extras)


def _declared(name: str, installed: Installed, thorough: bool) -> Iterator[Pin]:
    distribution = installed.get(name)
    if distribution:
        for pin in _pins(name, distribution):
            if pin.needs == "cuda-toolkit" and name == "torch" and thorough:
                yield from _through_toolkit(pin, installed)
            elif pin.specifier and pin.needs != name and _is_binding(pin):
                yield pin


def _is_binding(pin: Pin) -> bool:
    """Whether a pin matters enough to be checked.

    An extra's pin matters only for what a framework loads if it is there. JAX's `ci` extra pins an old jaxlib.
    """
    if _is_backend(pin.needs):
        return _is_own(pin.package)
    if pin.needs.startswith("nvidia-"):
        return _is_backend(pin.package) or not pin.is_extra
    is_triton = pin.needs.removeprefix("pytorch-") in ("triton", "triton-rocm", "triton-xpu")
    return (pin.needs in (*_FRAMEWORKS, "numpy") or is_triton) and not pin.is_extra


def _through_toolkit(pin: Pin, installed: Installed) -> Iterator[Pin]:
    """Yields the pins that a pin on cuda-toolkit stands for.

    Since 2.11, torch pins most of NVIDIA's libraries as extras of this otherwise empty package.
    """
    toolkit, extras = installed.get(pin.needs), pin.extras.replace(" ", "").split(",")
    if toolkit and toolkit.version and not is_unmet(toolkit.version, pin.specifier):
        for inner in _pins(pin.needs, toolkit):
            if not set(re.findall(r"""extra == ['"](.*?)['"]""", inner.marker)).isdisjoint(extras):
                yield pin._replace(needs=inner.needs, specifier=inner.specifier)


def _undeclared(installed: Installed) -> Iterator[Pin]:
    """Two requirements that are real, but in no metadata."""
    xla, torch = installed.version("torch-xla"), installed.version("torch")
    if xla and release(xla) and release(torch):
        yield Pin("torch-xla", xla, "torch", f"=={dotted(release(xla)[:2])}.*")
    if torch and (0,) < release(torch) < _FIRST_TORCH_FOR_NUMPY_2:
        yield Pin("torch", torch, "numpy", "<2")


def _describe(pin: Pin, found: str, pins: list[Pin], installed: Installed) -> Mismatch:
    distribution = installed.get(pin.package)
    # torchvision and its kin move along with torch.
    others = (each for each in pins if each.needs == pin.needs and each.package not in (pin.package, *TORCH_DOMAINS))
    met = (each for each in others if not is_unmet(found, each.specifier) and _applies(each))
    return Mismatch(
        package=pin.package,
        version=pin.version,
        needs=pin.needs,
        specifier=pin.specifier,
        found=found,
        optional=pin.needs.startswith("libtpu"),
        is_own=_is_own(pin.package),
        is_tight=distribution is not None and _is_tight(pin, distribution),
        is_imported=distribution is not None and not distribution.modules().isdisjoint(list(sys.modules)),
        wants_newer=all(release(each) > release(found) for each in _samples(pin.specifier)),
        rival=next((each for each in met if not _samples(f"{pin.specifier},{each.specifier}")), None),
    )


def _is_tight(pin: Pin, distribution: Distribution) -> bool:
    return pin.specifier.startswith("==") or bool(distribution.compiled_modules())


def _samples(specifier: str) -> list[str]:
    """Lists versions that meet a specifier, from the ends of its ranges. There is none only if no version can."""
    ends = ["0", *re.findall(r"(?<![\w.+])[0-9]+(?:\.[0-9]+)*", specifier)]
    return [version for end in ends for version in (end, f"{end}.0.1") if not is_unmet(version, specifier)]


def is_unmet(version: str, specifier: str) -> bool:
    if specifier == f"=={version}" or satisfies(version, specifier) is not False:
        return False
    # A local tag, on either side, and a vendor's `2.5.0a0+nv24.08` do not make it another release.
    plain_version, plain_specifier = dotted(release(version)), re.sub(r"\+[\w.]+", "", specifier)
    return satisfies(version, plain_specifier) is False and satisfies(plain_version, plain_specifier) is False


def _applies(pin: Pin) -> bool:
    if not pin.marker or pin.is_extra:
        return True
    from packaging.markers import Marker

    try:
        return Marker(pin.marker).evaluate()
    except ValueError:
        return False
