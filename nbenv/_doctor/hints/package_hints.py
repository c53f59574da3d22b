"""Hints for a package that is missing, and for an import, an attribute or a call that fails between two packages.

A hint about two packages names both, and gives the first of these that has evidence: a restart, the line that meets a
requirement, the line that goes back to what worked, or only what the one asks of the other.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import permutations

from nbenv._base.modules import file_of, find_module
from nbenv._base.versions import satisfies
from nbenv._base.words import listing, plural
from nbenv._doctor import advice
from nbenv._doctor.hints import package_files
from nbenv._doctor.hints.past_runs import NEVER_BY_NAME, UNPUBLISHED, Journal, Packages, PastRun
from nbenv._doctor.hints.tracebacks import Demand, Frame, demand_of, frames_of, message_of
from nbenv._doctor.known_failures import COMPILED_AGAINST
from nbenv._doctor.pip_commands import meeting, pinned
from nbenv._machine.facts import Facts
from nbenv._machine.software.distributions import Distribution, Installed, may_provide, normalise, read_installed
from nbenv._machine.software.requirements import requirements_of, unmet_by

_ASKS_FOR_A_PACKAGE = r"(?i)\binstall"
_SAYS_IT_IS_MISSING = r"(?i)\binstall|\brequires\b|\bmissing\b|not (be )?(found|available)|no module named"
_INSTALL_LINE = r"pip3? install (?:-\S+ )*['\"]?([A-Za-z][\w.-]*\w)"
_INSTALLERS = ("pip", "uv", "conda")
_IMPORTERS = ("importlib", "_frozen_importlib")
_MENTION = r"([A-Za-z][\w.-]*\w) ?(>=? ?\d+(?:\.\d+)*)?"

_MOST_INSTALLED = 20  # with more than this gone, the host's image has changed, and only what was imported matters
_MOST_NAMED = 3


def package_hint(
    causes: Sequence[BaseException], glance: Callable[[], Facts], past_runs: Callable[[str], Sequence[Journal]]
) -> str | None:
    installed, runs = cache(read_installed), cache(lambda having: list(map(PastRun, past_runs(having))))
    for error in causes:
        message, frames = message_of(error), frames_of(error)
        demand = demand_of(error, message, frames)
        if not (demand or _may_be_about_a_package(error, message, frames)):
            continue  # before any folder is listed, since most errors are the notebook's own
        if hint := _Case(error, message, frames, installed(), glance, runs).hint(demand):
            return hint
    return None


def _may_be_about_a_package(error: BaseException, message: str, frames: Sequence[Frame]) -> bool:
    if isinstance(error, ImportError) or any(frame.is_an_import for frame in frames):
        return True
    is_from_a_library = any(frame.module != "__main__" for frame in frames[-1:])
    return is_from_a_library and (isinstance(error, NameError) or bool(re.search(_ASKS_FOR_A_PACKAGE, message)))


class _Case:
    """One error, and the evidence on it."""

    def __init__(
        self,
        error: BaseException,
        message: str,
        frames: Sequence[Frame],
        installed: Installed,
        glance: Callable[[], Facts],
        runs: Callable[[str], Sequence[PastRun]],
    ) -> None:
        self._error, self._message, self._frames = error, message, frames
        self._installed, self._glance, self._runs = installed, glance, runs

    def hint(self, demand: Demand | None) -> str | None:
        provider = demand and self._owner_of_module(demand.module)
        if demand and provider:
            return self._for_a_demand(demand, provider)
        return self._for_a_package_that_is_wanted() or self._for_a_failed_import()

    def _owner_of_module(self, module: str | None) -> Distribution | None:
        """Finds a module's package. It need not be loaded: an import that fails takes its modules out again."""
        spec = find_module(module) if module and not file_of(module) else None
        return self._installed.owner_of(spec.origin if spec else file_of(module or ""))

    def _involved(self) -> list[Distribution]:
        """Lists the packages in the traceback, the innermost first."""
        owners = (self._installed.owner_of(frame.file) for frame in reversed(self._frames))
        return list(dict.fromkeys(filter(None, owners)))

    # The three kinds of failure

    def _for_a_demand(self, demand: Demand, provider: Distribution) -> str | None:
        asker = self._installed.owner_of(demand.asker.file)
        if asker is None:  # the user's own code, where a name that is nowhere on the disk is a typo
            restart = self._restart([provider], demand)
            return restart if restart and package_files.has_anywhere(demand.module, demand.name) else None
        if asker is provider:
            return self._restart(self._involved(), demand) or self._for_a_failed_import()
        return (
            self._restart([provider, asker], demand)
            or unmet_requirement(asker, provider, self._glance)
            or self._way_back(asker, provider, demand.asker.module)
            or _what_is_lacking(demand, asker, provider)
        )

    def _for_a_package_that_is_wanted(self) -> str | None:
        """Words a hint for an error that says, rightly or not, that a package is not installed."""
        frame = next((each for each in reversed(self._frames) if not each.module.startswith(_IMPORTERS)), None)
        asker = frame and self._installed.owner_of(frame.file)
        mentions = self._mentions(frame) if frame and asker else {}
        is_right = not all(map(self._installed.get, re.findall(_INSTALL_LINE, self._message)))
        for name, least in mentions.items():
            wanted = None if is_right else self._installed.get(name)
            if frame and asker and wanted and (hint := self._though_installed(wanted, least, asker, frame)):
                return hint
        if not isinstance(self._error, ImportError):
            return None
        module = self._error.name if isinstance(self._error, ModuleNotFoundError) else None
        if module and (late := package_files.needs_a_new_start(module, self._installed)):
            return f"{late.title} was installed after this kernel had set its search path. {self._restart_line()}"
        asked_for = list(mentions) if re.search(_ASKS_FOR_A_PACKAGE, self._message) else []
        return _missing_hint(module, asked_for, asker, self._installed, self._glance, self._runs)

    def _though_installed(self, wanted: Distribution, least: str, asker: Distribution, frame: Frame) -> str | None:
        """Words a hint for an error that speaks of a package that is there. `least` is any version that it asks for."""
        if wanted is asker:
            return None
        if hint := self._restart([wanted, asker]) or unmet_requirement(asker, wanted, self._glance):
            return hint
        says_so = isinstance(self._error, NameError) or re.search(_SAYS_IT_IS_MISSING, self._message)
        is_enough = not least or satisfies(wanted.version or "", least) is not False
        if says_so and is_enough and package_files.came_after(wanted, asker, frame.module):
            came = f"{wanted.title} was installed while this kernel was running"
            return f"{came}, and {asker.title} has not noticed. {self._restart_line()}"
        return None

    def _for_a_failed_import(self) -> str | None:
        """Words a hint for any other error from a package that was being imported."""
        importing = [frame for frame in self._frames if frame.is_an_import]
        asker = self._installed.owner_of(importing[-1].file) if importing else None
        if asker is None:
            return None
        names = [name for signature, name in COMPILED_AGAINST.items() if re.search(signature, self._message)]
        if names and (base := self._installed.get(names[0])) and base is not asker:
            return (
                self._restart([base, asker])
                or unmet_requirement(asker, base, self._glance)
                or self._way_back(asker, base, importing[-1].module)
            )
        if isinstance(self._error, ModuleNotFoundError) and "." not in (self._error.name or ""):
            return None
        involved = self._involved()
        # A second try at an import that failed on torch trips over what the first one left.
        other = self._installed.get("torch") if "partially initialized module" in self._message else involved[0]
        return self._restart(involved) or (
            unmet_requirement(asker, other, self._glance) if other and other is not asker else None
        )

    def _mentions(self, asker: Frame) -> dict[str, str]:
        """Lists what may be the names of the packages that the error is about, each with any least version."""
        if isinstance(self._error, NameError):  # from an import that was skipped for want of the package
            owner = self._owner_of_module(package_files.imported_from(asker.file, self._error.name or ""))
            return {owner.name: ""} if owner else {}
        is_own_words = isinstance(self._error, ImportError) and asker.instruction == "RAISE_VARARGS"
        if not (is_own_words or re.search(_ASKS_FOR_A_PACKAGE, self._message)):
            return {}
        found = ((normalise(name), least) for name, least in re.findall(_MENTION, self._message[:2000]))
        by_version = sorted(found, key=lambda each: each[1])  # so that a version wins over none
        return {name: least for name, least in by_version if name not in _INSTALLERS}

    # The evidence

    def _restart(self, packages: Sequence[Distribution], demand: Demand | None = None) -> str | None:
        modules = [*(frame.module for frame in self._frames), *([demand.module] if demand else [])]
        gained = (demand.module, demand.name) if demand and demand.kind == "name" else None
        for package in packages:
            if old := package_files.old_copy_of(package, self._installed, modules, gained):
                others = [other.title for other in packages[:2] if other is not package]
                beside = f", beside {listing(others)}" if others else ""
                changed = f"{package.title} is now installed{beside}, but this kernel still has {old} loaded."
                return f"{changed} {self._restart_line()}"
        return None

    def _restart_line(self) -> str:
        return advice.sentence(advice.restart(self._glance()))

    def _way_back(self, asker: Distribution, provider: Distribution, module: str) -> str | None:
        now = {normalise(each.name): each for each in (asker, provider)}
        top = module.partition(".")[0]
        for run in self._runs(rf'"{re.escape(top)}"[],]'):  # in a list of imports
            then = run.packages_when_it_worked(top)
            if then is None or normalise(asker.name) not in then.versions:
                continue
            had = {name: then.versions.get(name) for name in now}
            old = {name: version for name, version in had.items() if not now[name].is_at(version)}
            if not old:
                continue
            facts, versions = self._glance(), {name: version for name, version in old.items() if version}
            before = listing(f"{now[name].name} {old[name]}" if old[name] else f"no {now[name].name}" for name in old)
            if versions:
                fix = then.way_back(facts, list(versions))
            else:
                fix = f"run {advice.pip(facts, 'uninstall', '-y', *old)}, then {advice.restart(facts)}"
            failed = f"{asker.title} fails with {provider.title}."
            return f"{failed} An earlier run imported {asker.name} with {before}. To go back, {fix}."
        return None


def unmet_requirement(one: Distribution, other: Distribution, glance: Callable[[], Facts]) -> str | None:
    """Words the hint for two packages of which one requires another version of the other."""
    for package, needed in permutations((one, other)):
        if specifier := unmet_by(needed, package):
            facts, name = glance(), normalise(needed.name)
            unmet = f"{package.title} needs {needed.name}{specifier}, but {needed.title} is installed."
            return f"{unmet} {advice.install(facts, *meeting(facts, name, specifier))}"
    return None


def _what_is_lacking(demand: Demand, asker: Distribution, provider: Distribution) -> str | None:
    """Words what one package asks of the other, if the other's files really do not have it."""
    if demand.kind == "keyword":
        call = f"passes `{demand.name}=` to `{demand.holder}()`"
        return f"{asker.title} {call}, which does not take it in {provider.title}."
    if demand.kind == "arguments":
        return f"{asker.title} calls `{demand.holder}()` with other arguments than it takes in {provider.title}."
    if provider.provides(f"{demand.module}.{demand.name}") or any(
        package_files.defines(file_of(module), demand.name) for module in (demand.module, *demand.inherits_from)
    ):
        return None
    wanted = demand.name if demand.kind == "module" else f"{demand.holder or demand.module}.{demand.name}"
    return f"{asker.title} asks for `{wanted}`, which {provider.title} does not have."


def _missing_hint(
    module: str | None,
    asked_for: Sequence[str],
    asker: Distribution | None,
    installed: Installed,
    glance: Callable[[], Facts],
    runs: Callable[[str], Sequence[PastRun]],
) -> str | None:
    """Words a hint for a `module` that was not found, or for the packages that a library has `asked_for`."""
    if module or asked_for:
        for run in runs(""):
            then = run.last_packages()
            gone = [name for name in then.versions if name not in installed.by_name] if then else []
            if then is None or not gone:
                continue
            wanted = [name for name in gone if name in asked_for or (module and _is_behind(name, module, then))]
            if wanted:
                return _had_it(wanted[0], gone, then, glance())
    if module is None or asker is None:
        return None
    for requirement in requirements_of(asker):
        if may_provide(requirement.name, module) and not installed.get(requirement.name):
            wanted_line = f"{normalise(requirement.name)}{requirement.specifier}"
            lacking = f"{asker.title} needs {wanted_line}, which is not installed."
            return f"{lacking} {advice.install(glance(), wanted_line)}"
    return None


def _had_it(wanted: str, gone: Sequence[str], then: Packages, facts: Facts) -> str:
    others = [name for name in gone if name != wanted and not re.match(NEVER_BY_NAME, name)]
    if len(others) > _MOST_INSTALLED:
        others = [name for name in others if any(_is_behind(name, module, then) for module in then.imported)]
    had = f"An earlier run had {wanted} {then.versions[wanted]}, which is not installed now."
    if others:
        named = others if len(others) <= _MOST_NAMED else [plural(len(others), "other package")]
        had += f" Nor {'is' if len(others) == 1 else 'are'} {listing(named)}."
    own_builds = [n for n in (wanted, *others) if n.startswith("nbenv") or re.search(UNPUBLISHED, then.versions[n])]
    if versions := {name: then.versions[name] for name in (wanted, *others) if name not in own_builds}:
        line = advice.pip(facts, "install", *pinned(facts, versions))
        had += f" {advice.sentence(advice.online(facts, f'run {line}'))}"
    if own_builds:
        had += f" Install {listing(own_builds)} from where you got {'it' if len(own_builds) == 1 else 'them'}."
    return had


def _is_behind(package: str, module: str, then: Packages) -> bool:
    """Whether a package was the source of a module. A looser likeness will do for a module that the run imported."""
    is_variant = module in then.imported and re.fullmatch(rf"{re.escape(normalise(module))}-\w+", package)
    return may_provide(package, module) or bool(is_variant)
