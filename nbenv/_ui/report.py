"""`report()`, and the record that it returns."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

from nbenv._base.output import write
from nbenv._base.redaction import without_exported_secrets
from nbenv._base.words import listing
from nbenv._doctor import advice
from nbenv._doctor.checks.run_checks import last_run_news
from nbenv._doctor.diagnosis import STORAGE_CODES, diagnose, worst_first
from nbenv._machine.devices import device_variables
from nbenv._machine.facts import Facts, Frontend
from nbenv._machine.frameworks import framework_label
from nbenv._machine.report_records import ReportFields
from nbenv._session import Project, current_session
from nbenv._ui import text_page
from nbenv._ui.html_page import page_html
from nbenv._ui.markdown_page import page_markdown
from nbenv._ui.sections import Page


class Report(ReportFields):
    """Everything that nbenv knows about this machine. `str()`, HTML, Markdown and the dict are views of it.

    >>> nbenv.report().to_dict()["schema"]
    1
    """

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data. Later releases may add keys, but change none.

        >>> text = json.dumps(nbenv.report().to_dict())
        """
        data: dict[str, Any] = _plain(self)
        return data

    def to_markdown(self) -> str:
        """For a bug report: the home folder is `~`, and there is no user name, host name or token.

        >>> print(nbenv.report().to_markdown())
        ### nbenv report...
        """
        return page_markdown(Page(self))

    def __repr__(self) -> str:
        return text_page.page_text(Page(self), details=True)

    def _repr_html_(self) -> str:
        return page_html(Page(self), open_details=True)


def report(
    *, probe: bool = False, packages: Iterable[str] = (), accelerate_config: str | os.PathLike[str] | None = None
) -> Report:
    """Describes this machine. It makes no folder, mounts nothing and imports no framework.

    After `setup()`, its problems include those of that project's files.
    `probe=True` also tries each installed framework in a child process. `packages` adds versions, by import or
    distribution name. `accelerate_config` names a file to show instead of accelerate's default.

    >>> nbenv.report(packages=["yaml"]).packages["yaml"] is not None
    True
    """
    session = current_session()
    facts = facts_for_report(None, probe=probe, packages=packages, accelerate_config=accelerate_config)
    made = build_report(facts)
    if session.latest_project is None:
        return made
    untold = STORAGE_CODES - {problem.code for problem in made.problems}
    of_project = diagnose(session.facts(session.latest_project, facts)).problems
    return replace(made, problems=worst_first([*(each for each in of_project if each.code in untold), *made.problems]))


def facts_for_report(
    project: Project | None, *, probe: bool, packages: Iterable[str] = (), accelerate_config: object = None
) -> Facts:
    """Checks the arguments of `report()`, and reads the machine, for one project or for none."""
    names = _package_names(packages)
    if not isinstance(accelerate_config, (str, os.PathLike, type(None))):
        raise TypeError(f"accelerate_config must be a path, not {type(accelerate_config).__name__}.")
    config = None if accelerate_config is None else os.path.abspath(os.path.expanduser(accelerate_config))
    session = current_session()
    facts = session.facts(project, session.refresh(packages=names, accelerate_config=config))
    if probe:
        with _progress_line(facts.frontend) as progress:
            facts = session.try_frameworks(facts, progress)
    return facts


def build_page(facts: Facts, hints: tuple[str, ...] = ()) -> Page:
    news, ending = last_run_news(facts), facts.last_run and facts.last_run.ending
    hints = (*facts.project.hints, *hints) if facts.project else hints
    hints = tuple(advice.for_this_notebook(facts, hint) for hint in hints)
    page = Page(
        build_report(facts), facts.storage, device_variables.changes(), hints, facts.read_at, facts.record_fault
    )
    return page._replace(last_run=news, has_last_run_failed=bool(news and ending and ending.error))


def build_report(facts: Facts) -> Report:
    hardware, software = facts.hardware, facts.software
    trials = {trial.framework: trial for trial in (*facts.running, *facts.trials) if not trial.skipped}
    return Report(
        host=facts.host,
        cpu=hardware.cpu,
        memory=hardware.memory,
        disks=facts.storage.disks,
        accelerators=hardware.accelerators,
        energy=hardware.energy,
        frameworks=tuple(
            replace(each, backend=trial.backend, devices=trial.devices) if (trial := trials.get(each.name)) else each
            for each in software.frameworks
        ),
        packages=dict(software.packages),
        features={**software.features, "tpu": any(chip.type == "tpu" for chip in hardware.accelerators)},
        accelerate=software.accelerate,
        problems=diagnose(facts).problems,
    )


def trying(frameworks: Sequence[str]) -> str:
    return f"Trying {listing(map(framework_label, frameworks))}..."


@contextmanager
def _progress_line(frontend: Frontend) -> Iterator[Callable[[Sequence[str]], None]]:
    if frontend.shows != "widget":
        yield lambda frameworks: write(trying(frameworks), sys.stderr)
        return
    from IPython.display import display

    line = display({"text/plain": ""}, raw=True, display_id=True)
    try:
        yield lambda frameworks: line.update({"text/plain": trying(frameworks)}, raw=True)
    finally:
        line.update({"text/plain": ""}, raw=True)


def _package_names(packages: Iterable[str]) -> list[str]:
    names = (
        [packages] if isinstance(packages, str) else list(packages) if isinstance(packages, Iterable) else [packages]
    )
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"packages must be a list of names, and {type(name).__name__} is not a name.")
        if not all(part.replace("-", "").replace("_", "").isalnum() for part in name.split(".")):
            raise ValueError(f"{name!r} in packages is not an import name or a distribution name.")
    return names


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return without_exported_secrets(value)
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
