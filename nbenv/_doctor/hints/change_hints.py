"""Hints for a call that fails inside a package: what has changed since its cell worked, or that its caller is old."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import dropwhile, takewhile
from typing import Any

from nbenv._base.modules import file_of
from nbenv._base.versions import release
from nbenv._base.words import first_few, listing
from nbenv._doctor import advice
from nbenv._doctor.hints import package_files
from nbenv._doctor.hints.cell_code import checksum, only_looks
from nbenv._doctor.hints.package_hints import unmet_requirement
from nbenv._doctor.hints.past_runs import NEVER_BY_NAME, UNPUBLISHED, Journal, PastRun
from nbenv._doctor.hints.tracebacks import Demand, Frame, called_frames, demand_of, frames_of, message_of, own_frames
from nbenv._machine.facts import Facts
from nbenv._machine.hosts.frontends import typed_cells
from nbenv._machine.software.distributions import Distribution, Installed, normalise, read_installed
from nbenv._machine.software.requirements import name_in, requirements_of

_RUN_THE_CELL = ("IPython", "ipykernel", "nbenv")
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
    demand = demand_of(error, message_of(error), frames)
    modules = _modules_at_fault(error, frames, demand)
    code = cells[-1].get("code") if cells else None
    if not modules or (code and any(cell.get("code") == code and cell["status"] == "ok" for cell in cells)):
        return None
    if not demand and _is_about_data(error, frames):
        return None
    journal = last_success(code) if code else ()
    if not code or not journal:
        return _much_older_caller(error, frames, glance)
    run, installed = PastRun(journal), read_installed()
    # A name or an argument that a package lacks does not depend on what else has run.
    in_question = [frame.file for frame in frames] if demand else _loaded_files()
    if _has_an_edited_file(in_question, run, installed) or (not demand and _has_other_cells(run, cells[:-1], code)):
        return None
    involved = [package for file in modules.values() if (package := installed.owner_of(file))]
    return _what_changed(run, _with_what_they_need(involved, installed), installed, list(modules), glance)


def _frames_below_the_cell(error: BaseException) -> list[Frame]:
    frames = dropwhile(lambda frame: frame.module != "__main__", frames_of(error))
    return [frame for frame in frames if _may_be_at_fault(frame.module)]


def _modules_at_fault(error: BaseException, frames: Sequence[Frame], demand: Demand | None) -> dict[str, str | None]:
    """Lists the modules below the notebook's last line, the innermost first, each with its file."""
    files: dict[str, str | None] = {}
    if demand:  # a call that is refused leaves no frame
        files[demand.module] = file_of(demand.module)
    elif isinstance(error, AttributeError) and error.name:
        files[type(error.obj).__module__] = file_of(type(error.obj).__module__)
    files |= {frame.module: frame.file for frame in reversed(called_frames(frames))}
    return {module: file for module, file in files.items() if module != "__main__" and _may_be_at_fault(module)}


def _may_be_at_fault(module: str) -> bool:
    top = module.partition(".")[0]
    return top not in _RUN_THE_CELL and top not in sys.stdlib_module_names


def _is_about_data(error: BaseException, frames: Sequence[Frame]) -> bool:
    """Whether a key is missing, or a call with an array has met a bad value. The data may have changed."""
    if isinstance(error, LookupError):
        return True
    called = (frame for frame in frames if frame.module != "__main__")
    return isinstance(error, (ValueError, RuntimeError)) and any(map(_has_an_array, called))


def _has_an_array(frame: Frame) -> bool:
    return any(hasattr(type(value), "__array__") for value in frame.arguments())


def _loaded_files() -> list[str]:
    return [file for name in list(sys.modules) if _may_be_at_fault(name) and (file := file_of(name))]


def _has_an_edited_file(files: Iterable[str], run: PastRun, installed: Installed) -> bool:
    """Whether one of these files is the user's own, and is newer than that run. A cell's file does not exist."""
    homes = tuple({os.path.join(each.directory, "") for copies in installed.by_name.values() for each in copies})
    own = (file for file in files if not file.startswith(homes))
    return any(os.path.isfile(file) and os.path.getmtime(file) > run.started for file in own)


def _has_other_cells(run: PastRun, earlier: Cells, code: str) -> bool:
    """Whether only one of the two kernels has run some cell before this one, which may be the cause as well."""
    now = {cell.get("code", ""): cell["status"] for cell in earlier if cell.get("code") != code}
    before = takewhile(lambda cell: cell.get("code") != code, run.cells_that_worked())
    # Of a cell that has been left out, the journal has only the first line.
    if not all(cell.get("code") in now or only_looks(cell.get("source", "")) for cell in before):
        return True
    new = now.keys() - {cell.get("code") for cell in run.cells_that_worked()}
    texts = {checksum(text): text for text in typed_cells()} if new else {}
    return not all(each in texts and only_looks(texts[each], has_failed=now[each] == "error") for each in new)


def _with_what_they_need(packages: Sequence[Distribution], installed: Installed) -> list[Distribution]:
    lines = (line for package in dict.fromkeys(packages) for line in package.requirements() if "extra" not in line)
    needed = (installed.get(name_in(line)) for line in lines)
    return list(dict.fromkeys([*packages, *filter(None, needed)]))


def _what_changed(
    run: PastRun,
    suspects: Sequence[Distribution],
    installed: Installed,
    modules: Sequence[str],
    glance: Callable[[], Facts],
) -> str | None:
    then, since = run.last_packages(), f"This cell worked on {time.strftime('%Y-%m-%d', time.localtime(run.started))}"
    if then is None:
        return None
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
    hint = f"{since}. What it uses has changed since: {listing(first_few(told, rest='other packages'))}."
    if run.python and release(run.python)[:2] != sys.version_info[:2]:  # the old releases may not be built for this one
        return f"{hint} That run also had Python {run.python}, so going back takes that Python too."
    published = [name for name in changed if not re.search(UNPUBLISHED, then.versions[name])]
    return f"{hint} To go back, {then.way_back(glance(), published)}." if published else hint


def _much_older_caller(error: BaseException, frames: Sequence[Frame], glance: Callable[[], Facts]) -> str | None:
    """Words the hint for an error inside one package that another called, if the two are far apart."""
    if len({frame.module.partition(".")[0] for frame in frames} - {"__main__"}) < 2:
        return None  # before any folder is listed
    installed = read_installed()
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
    if _has_an_array(entry):
        return True
    message = message_of(error)
    given = (frame.value_of(step) for frame in own_frames(frames) for step in frame.failed_call())
    texts = [text for text in given if type(text) is str and 0 < len(text) < 1000]
    quoted = re.findall(r"'(\w[^']*)'", message)
    return any(
        re.search(rf"(?<!\w){re.escape(text)}(?!\w)", message) or any(q in text for q in quoted) for text in texts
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
