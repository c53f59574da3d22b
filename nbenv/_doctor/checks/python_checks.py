"""An interpreter that is not the one meant, has been changed, or imports something other than what was installed."""

import os
import re
from collections.abc import Iterator, Sequence

from nbenv._base.words import first_few, listing
from nbenv._doctor import advice
from nbenv._doctor.finding import Check, Finding, family
from nbenv._machine.facts import Facts
from nbenv._machine.frameworks import CHOICES, framework_label
from nbenv._machine.report_records import Severity


def restart_needed(facts: Facts) -> Iterator[Finding]:
    if stale := facts.software.stale:
        changes = [f"{each.package} {each.loaded} is loaded, but {each.installed} is now on disk" for each in stale]
        told = "; ".join(first_few(changes, 4, "more packages have changed"))
        yield Finding("restart-needed", "warning", f"{told}.", advice.sentence(advice.restart(facts)))


def duplicated(facts: Facts) -> Iterator[Finding]:
    for duplicate in facts.software.duplicates:
        message = (
            f"{duplicate.package} is installed more than once in {duplicate.directory}: {listing(duplicate.folders)}."
        )
        old = [os.path.join(duplicate.directory, folder) for folder in duplicate.folders[:-1]]
        remove = ("rmdir", "/s", "/q") if facts.on_windows else ("rm", "-r")
        fix = f"Remove the older record, with {advice.shell(facts, *remove, *old)}."
        # Hosted images carry some for packages that nobody is going to import.
        matters = family(duplicate.package) or duplicate.package.lower() in facts.software.packages
        yield Finding(
            "duplicate-install",
            "warning" if matters else "info",
            message,
            fix,
            family(duplicate.package),
            bool(family(duplicate.package)),
        )


def shadowed(facts: Facts) -> Iterator[Finding]:
    for shadow in facts.software.shadows:
        module, name = shadow.module, os.path.basename(shadow.path)
        owner = "the installed package" if shadow.hides == "package" else "Python's own module"
        if shadow.spare_path:
            message = f"{shadow.path} has the name of {owner} {module}, so `import {module}` can get the wrong one."
            rename = advice.shell(facts, "move" if facts.on_windows else "mv", shadow.path, shadow.spare_path)
            fix = f"Rename it, with {rename}" + (f", then {advice.restart(facts)}." if shadow.is_loaded else ".")
        else:
            message = f"{shadow.path} was imported in place of {owner} {module}, and is still loaded."
            fix = advice.sentence(advice.restart(facts))
        # Research code often has a `datasets` package of its own, on purpose.
        on_purpose = shadow.hides == "package" and name == module and not family(module) and module != "numpy"
        severity: Severity = "info" if on_purpose or shadow.hides == "builtin" else "warning"
        yield Finding("shadowed-module", severity, message, fix, path=shadow.path)


def wrong_kernel(facts: Facts) -> Iterator[Finding]:
    if facts.software.complete and not facts.software.frameworks and (finding := found_elsewhere(facts, CHOICES)):
        yield finding


def found_elsewhere(facts: Facts, frameworks: Sequence[str]) -> Finding | None:
    """Finds frameworks that are not installed here, but are in the environment that the user activated."""
    other = facts.software.activated
    there = [name for name in frameworks if other and name in other.packages]
    if other is None or not there:
        return None
    has_kernel = facts.frontend.shows != "text"
    message = (
        f"The activated environment, {other.prefix}, has {listing(map(framework_label, there))}, but this "
        f"{'kernel' if has_kernel else 'Python'} is {facts.host.executable}, which does not."
    )
    if not has_kernel:
        return Finding("wrong-kernel", "warning", message, f"Run your program with {advice.quote(other.python)}.")
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", os.path.basename(other.prefix))
    steps = [advice.shell(facts, other.python, "-m", "ipykernel", "install", "--user", "--name", name)]
    if "ipykernel" not in other.packages:
        steps.insert(0, advice.shell(facts, other.python, "-m", "pip", "install", "ipykernel"))
    fix = f"Register it as a kernel, with {listing(steps)}. Then change this notebook's kernel to {name}."
    return Finding("wrong-kernel", "warning", message, fix)


def locale_changed(facts: Facts) -> Iterator[Finding]:
    """Finds a locale that has been changed to ASCII since Python started.

    NVIDIA's run-time compiler, among other libraries, leaves it so.
    """
    fails_on_colab = facts.frontend.name == "colab"
    if facts.locale in (None, "ok") or (facts.locale == "variable" and not fails_on_colab):
        return
    effect = "Colab's `!` lines can fail" if fails_on_colab else "`open()` fails on text that is not ASCII"
    message = f"The locale has been reset from UTF-8 to C since Python started, so {effect}."
    if facts.locale == "variable":
        line = "import os; del os.environ['LC_ALL']"
    elif facts.locale == "thread":  # -1 is LC_GLOBAL_LOCALE
        line = "import ctypes; ctypes.CDLL(None).uselocale(ctypes.c_void_p(-1))"
    else:
        name = "en_US.UTF-8" if (facts.host.os or "").startswith("macOS") else "C.UTF-8"
        line = f"import locale; locale.setlocale(locale.LC_CTYPE, {name!r})"
    yield Finding("locale-changed", "warning", message, f"Run `{line}`.")


def pip_mismatch(facts: Facts) -> Iterator[Finding]:
    # With the wrong kernel, it is pip that is right.
    if facts.software.foreign_pip and not any(wrong_kernel(facts)):
        in_notebook = facts.frontend.has_magics
        pip = advice.shell(facts, "pip")
        message = f"{pip} installs for {facts.software.foreign_pip}, but this is {facts.host.executable}."
        fix = f"Install with {advice.pip(facts, 'install')} instead."
        yield Finding("pip-mismatch", "warning" if in_notebook else "info", message, fix)


def _are_still_installed(before: Facts, now: Facts) -> bool:
    """A loaded package that has been uninstalled has no version on disk to differ from."""
    return all(now.software.packages.get(each.package) for each in before.software.stale)


CHECKS = (
    Check(shadowed, ("shadowed-module",)),
    Check(duplicated, ("duplicate-install",)),
    Check(
        restart_needed,
        ("restart-needed",),
        can_pass=lambda facts: not facts.software.duplicates,
        is_comparable=_are_still_installed,
    ),
    Check(wrong_kernel, ("wrong-kernel",), can_pass=lambda facts: bool(facts.software.frameworks)),
    Check(pip_mismatch, ("pip-mismatch",), can_pass=lambda facts: not facts.software.foreign_pip),
    Check(locale_changed, ("locale-changed",), can_pass=lambda facts: facts.locale == "ok"),
)
