"""Hints for a call that fails inside a package: what has changed since its cell worked, or that its caller is old."""

import ast
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

from nbenv._base.modules import file_of
from nbenv._base.versions import release
from nbenv._base.words import listing, plural
from nbenv._doctor import advice
from nbenv._doctor.hints import package_files
from nbenv._doctor.hints.cell_code import checksum
from nbenv._doctor.hints.package_hints import unmet_requirement
from nbenv._doctor.hints.past_runs import NEVER_BY_NAME, UNPUBLISHED, Journal, Packages, PastRun
from nbenv._doctor.hints.tracebacks import Frame, demand_of, frames_of, message_of
from nbenv._machine.facts import Facts
from nbenv._machine.hosts.frontends import current_shell
from nbenv._machine.software.distributions import Distribution, Installed, normalise, read_installed
from nbenv._machine.software.requirements import requirements_of

_RUN_THE_CELL = ("IPython", "ipykernel", "nbenv")
_ONLY_SHOW = ("print", "display", "len", "type", "dir", "help", "head", "describe", "info", "get_ipython")
_LINES_THAT_ONLY_SHOW = r"[%!] ?(pip|uv pip|nbenv|ls|pwd|cat|head|nvidia-smi)\b.*"
_MOST_NAMED = 3
_YEARS_APART = 2

Cells = Sequence[Mapping[str, Any]]  # as the journal has them


def change_hint(
    causes: Sequence[BaseException], glance: Callable[[], Facts], cells: Cells, last_success: Callable[[str], Journal]
) -> str | None:
    """Words a hint for an error and those that led to it.

    `cells` are this kernel's, with the failed one last. `last_success` finds the latest run in which a cell worked.
    """
    if any(isinstance(each, (OSError, MemoryError)) or "out of memory" in message_of(each) for each in causes):
        return None  # a file, the network or the machine, whatever the versions
    error, frames = causes[-1], _frames_below_the_cell(causes[-1])
    modules = _modules_at_fault(error, frames)
    code = cells[-1].get("code") if cells else None
    if not modules or (code and any(cell.get("code") == code and cell["status"] == "ok" for cell in cells)):
        return None
    installed, journal = read_installed(), last_success(code) if code else ()
    if not journal:
        return _much_older_caller(error, frames, installed, glance)
    run = PastRun(journal)
    then = run.last_packages()
    if then is None or _has_other_code(run, cells[:-1], frames, installed):
        return None
    involved = [package for file in modules.values() if (package := installed.owner_of(file))]
    since = f"This cell worked on {time.strftime('%Y-%m-%d', time.localtime(run.started))}"
    return _what_changed(since, _with_what_they_need(involved, installed), then, installed, list(modules), glance)


def _frames_below_the_cell(error: BaseException) -> list[Frame]:
    frames = dropwhile(lambda frame: frame.module != "__main__", frames_of(error))
    return [frame for frame in frames if _may_be_at_fault(frame.module)]


def _modules_at_fault(error: BaseException, frames: Sequence[Frame]) -> dict[str, str | None]:
    """Lists the modules below the notebook's last line, the innermost first, each with its file."""
    own = max((place for place, frame in enumerate(frames) if frame.module == "__main__"), default=-1)
    files: dict[str, str | None] = {}
    if demand := demand_of(error, message_of(error), frames):  # a call that is refused leaves no frame
        files[demand.module] = file_of(demand.module)
    elif isinstance(error, AttributeError) and error.name:
        files[type(error.obj).__module__] = file_of(type(error.obj).__module__)
    files |= {frame.module: frame.file for frame in reversed(frames[own + 1 :])}
    return {module: file for module, file in files.items() if module != "__main__" and _may_be_at_fault(module)}


def _may_be_at_fault(module: str) -> bool:
    top = module.partition(".")[0]
    return top not in _RUN_THE_CELL and top not in sys.stdlib_module_names


def _has_other_code(run: PastRun, earlier: Cells, frames: Sequence[Frame], installed: Installed) -> bool:
    """Whether this kernel has run code of the user's that the other did not, which may be the cause as well."""
    own_files = {frame.file for frame in frames if frame.module != "__main__" and not installed.owner_of(frame.file)}
    if any(os.path.isfile(file) and os.path.getmtime(file) > run.started for file in own_files):
        return True
    known = run.cells_that_worked()
    new = {cell.get("code", "") for cell in earlier if cell["status"] == "ok"} - known
    history = current_shell().history_manager.input_hist_raw if new and current_shell() else ()
    texts = {checksum(text): text for text in history}
    return not all(code in texts and _only_looks(texts[code]) for code in new)


def _only_looks(cell: str) -> bool:
    """Whether a cell does no more than import, install and show things."""
    try:
        statements = ast.parse(re.sub(rf"(?m)^{_LINES_THAT_ONLY_SHOW}", "", cell)).body
    except SyntaxError:  # any other magic or command
        return False
    calls = (node.func for each in statements for node in ast.walk(each) if isinstance(node, ast.Call))
    return all(isinstance(each, (ast.Import, ast.ImportFrom, ast.Expr)) for each in statements) and all(
        getattr(called, "id", getattr(called, "attr", None)) in _ONLY_SHOW for called in calls
    )


def _with_what_they_need(packages: Sequence[Distribution], installed: Installed) -> list[Distribution]:
    lines = (line for package in dict.fromkeys(packages) for line in package.requirements() if "extra" not in line)
    needed = (installed.get(re.split(r"[^\w.-]", line)[0]) for line in lines)
    return list(dict.fromkeys([*packages, *filter(None, needed)]))


def _what_changed(
    since: str,
    suspects: Sequence[Distribution],
    then: Packages,
    installed: Installed,
    modules: Sequence[str],
    glance: Callable[[], Facts],
) -> str | None:
    changed: dict[str, Distribution] = {}
    for package in suspects:
        name = normalise(package.name)
        old = then.versions.get(name)
        if old is None or re.match(NEVER_BY_NAME, name):
            continue
        loaded = package_files.old_copy_of(package, installed, modules, None)
        if package.is_at(old) or f"-{old}.dist-info" in package.folder:
            if loaded:
                back = f"That is installed again, but this kernel still has {loaded} loaded."
                return f"{since}, with {package.title}. {back} {advice.sentence(advice.restart(glance()))}"
        elif loaded != old and not then.imported.isdisjoint(package.modules()):
            changed[name] = package
    if not changed:
        return None
    told = [f"{each.name} from {then.versions[name]} to {each.version}" for name, each in changed.items()]
    if len(told) > _MOST_NAMED:
        told[_MOST_NAMED - 1 :] = [plural(len(told) - _MOST_NAMED + 1, "other package")]
    hint = f"{since}. What it uses has changed since: {listing(told)}."
    published = [name for name in changed if not re.search(UNPUBLISHED, then.versions[name])]
    return f"{hint} To go back, {then.way_back(glance(), published)}." if published else hint


def _much_older_caller(
    error: BaseException, frames: Sequence[Frame], installed: Installed, glance: Callable[[], Facts]
) -> str | None:
    """Words the hint for an error inside one package that another called, if the two are far apart."""
    owners = [installed.owner_of(frame.file) for frame in frames]
    callee = owners[-1] if owners else None
    entry = max((place + 1 for place, owner in enumerate(owners) if owner is not callee), default=0)
    caller = owners[entry - 1] if entry else None
    if caller is None or callee is None or _may_be_the_users_input(error, frames, frames[entry]):
        return None
    if hint := unmet_requirement(caller, callee, glance):
        return hint
    least = _outgrown_requirement(caller, callee) if _is_much_older(caller, callee) else None
    if least is None:
        return None
    upgrade = advice.run_install(glance(), "--upgrade", normalise(caller.name))
    return (
        f"This failed inside {callee.title}, which was called by the much older {caller.title}. That was made "
        f"for {callee.name} from {least} on. If your own code is right, {upgrade}."
    )


def _is_much_older(caller: Distribution, callee: Distribution) -> bool:
    """Whether both signs say so. Either alone would be wrong for many new packages, whose makers neglect it."""
    signs = zip(caller.signs_of_age(), callee.signs_of_age(), strict=True)
    return all(theirs and ours - theirs >= _YEARS_APART for theirs, ours in signs)


def _may_be_the_users_input(error: BaseException, frames: Sequence[Frame], entry: Frame) -> bool:
    """Whether the inner package was handed an array, or its message quotes a string that the notebook passed."""
    if any(hasattr(type(value), "__array__") for value in entry.arguments()):
        return True
    own, message = [frame for frame in frames if frame.module == "__main__"], message_of(error)
    given = (frame.value_of(step) for frame in own for step in frame.failed_call())
    return any(
        type(text) is str and 0 < len(text) < 1000 and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", message)
        for text in given
    )


def _outgrown_requirement(caller: Distribution, callee: Distribution) -> str | None:
    """The least version that the caller asks for, if it sets no limit and the installed one is far past that."""
    name = normalise(callee.name)
    bounds = [bound for each in requirements_of(caller) if normalise(each.name) == name for bound in each.specifier]
    if any(bound.operator not in (">", ">=", "!=") for bound in bounds):  # its makers vouch for this version
        return None
    least = max((bound.version for bound in bounds if bound.operator != "!="), key=release, default=None)
    if least is None:
        return None
    (major, minor, *_), (now_major, now_minor, *_) = (*release(least), 0), (*release(callee.version), 0)
    is_a_year = major > 2000
    is_far = now_major - major >= (2 if is_a_year else 1) or (now_major == 0 and now_minor - minor >= 10)
    return least if is_far else None
