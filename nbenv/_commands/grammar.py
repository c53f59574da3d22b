"""The one parser behind the `nbenv` command and the `%nbenv` magic."""

import argparse
import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from nbenv._base.errors import NbenvError
from nbenv._base.words import listing
from nbenv._checkpoints.folder.experiments import Experiment, list_experiments
from nbenv._project.placement import likely_folders
from nbenv._record.journal import FOLDER
from nbenv._session import current_registry, current_session
from nbenv._ui.experiments_table import Experiments
from nbenv._ui.report import Report
from nbenv._ui.runs import Run, read_runs
from nbenv._version import __version__

_SETUP_KEYWORDS = ("project", "model", "framework", "accelerator", "root", "drive", "show", "chdir", "cache", "record")


class BadUsage(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise BadUsage(f"{message}\n{self.format_usage().strip()}")


def build_parser(*, magic: bool) -> argparse.ArgumentParser:
    parser = _Parser(prog="%nbenv" if magic else "nbenv", description="With no command, it runs `report`.")
    parser.add_argument("--version", action="version", version=f"nbenv {__version__}")
    commands = parser.add_subparsers(dest="command")

    report = commands.add_parser("report", help="describe this machine; changes nothing")
    formats = report.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="as JSON")
    formats.add_argument("--markdown", action="store_true", help="as Markdown, for a bug report")
    report.add_argument("--probe", action="store_true", help="also try each framework, in a child process")
    report.add_argument("--config-file", metavar="F", help="show this accelerate configuration")
    report.add_argument("--packages", nargs="+", default=(), metavar="NAME", help="add these packages' versions")

    setup = commands.add_parser("setup", help="make a project's folders")
    setup.add_argument("project", nargs="?", help="a name such as mnist")
    setup.add_argument("--model", help="a subfolder of the model folder")
    setup.add_argument("--framework", metavar="{torch,jax,mlx}")
    setup.add_argument("--accelerator", default="auto", metavar="{auto,gpu,tpu,cpu,cuda,mps,xla}")
    setup.add_argument("--root", help="where projects go")
    setup.add_argument("--drive", default="auto", type=_word_or_bool, metavar="{auto,true,false}")
    setup.add_argument("--show", default="auto", type=_word_or_bool, metavar="{auto,widget,html,text,false}")

    statuses = "The exit status is 0 if no error is found, 1 if one is, 2 for bad usage and 130 if it is interrupted."
    doctor = commands.add_parser(
        "doctor", help="try each framework, and list what is wrong", epilog=None if magic else statuses
    )
    doctor.add_argument("--json", action="store_true", help="the whole report, as JSON")

    lists = {"runs": "runs, and how each ended", "experiments": "saved runs, with the settings in which they differ"}
    for name, what in lists.items():
        table = commands.add_parser(name, help=f"list a project's {what}")
        table.add_argument("project", nargs="?", help="its name, or its folder")
        table.add_argument("--json", action="store_true", help="as JSON")

    if magic:  # these three last only as long as the process
        setup.add_argument("--chdir", action="store_true", help="enter the project, and import from it")
        setup.add_argument("--cache", metavar="{project,scratch}", help="where the libraries' downloads go")
        setup.add_argument("--record", default=True, type=_word_or_bool, metavar="{true,false}")
        setup.add_argument("--var", default="env", help="the variable to bind (default: env)")
        commands.add_parser("cells", help="show what each cell has cost")
        commands.add_parser("changes", help="show what differs from the last run")
        commands.add_parser("free", help="release memory, and name the largest variables")
        dashboard = commands.add_parser("dashboard", help="show live readings")
        dashboard.add_argument("action", nargs="?", choices=["stop"], help="stop it, and return its readings")
        dashboard.add_argument("--interval", type=float, metavar="SECONDS")
    else:
        doctor.add_argument("--strict", action="store_true", help="exit with status 1 for a warning too")
    return parser


def parse(words: Sequence[str], *, magic: bool) -> argparse.Namespace:
    """Parses the words of the command or the magic. Raises BadUsage, or SystemExit once help has been printed."""
    if words and words[0] == "help":
        words = [*words[1:2], "--help"]
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words = ["report", *words]
    return build_parser(magic=magic).parse_args(words)


def setup_keywords(options: argparse.Namespace) -> dict[str, Any]:
    return {keyword: getattr(options, keyword) for keyword in _SETUP_KEYWORDS if hasattr(options, keyword)}


def report_keywords(options: argparse.Namespace) -> dict[str, Any]:
    if options.command == "doctor":
        return {"probe": True}
    return {"probe": options.probe, "packages": options.packages, "accelerate_config": options.config_file}


def formatted(report: Report, options: argparse.Namespace) -> str | None:
    """The JSON or Markdown, if either was asked for."""
    if options.json:
        return json.dumps(report.to_dict(), indent=2)
    return report.to_markdown().rstrip() if getattr(options, "markdown", False) else None


def find_runs(options: argparse.Namespace) -> Sequence[Run]:
    """Finds the runs of the project that the options name. It makes no folder, and mounts nothing."""
    folder = _find_in_project(options.project, FOLDER, "No run has been recorded")
    return read_runs([folder], machines_vanish=current_session().platform.lost_when is not None)


def find_experiments(options: argparse.Namespace) -> Sequence[Experiment]:
    """Finds the experiments of the project that the options name. It makes no folder, and mounts nothing."""
    model = _find_in_project(options.project, Path("model"), "There is no model folder")
    return Experiments(list_experiments(model, current_registry()))


def _find_in_project(project: str | None, subfolder: Path, if_missing: str) -> Path:
    places = likely_folders(project, current_session().platform, current_session().store.drive)
    found = next((place / subfolder for place in places if (place / subfolder).is_dir()), None)
    if found is None:
        raise NbenvError(f"{if_missing} in {listing(map(str, places), 'or')}. Give the project's name or its folder.")
    return found


def experiments_json(experiments: Sequence[Experiment]) -> str:
    rows = [
        {name: value for name, value in vars(each).items() if name != "_notes"}
        | {"folder": str(each.folder), "saved": each.saved and each.saved.isoformat()}
        for each in experiments
    ]
    return json.dumps(rows, indent=2)


def runs_json(runs: Sequence[Run]) -> str:
    rows = [{**vars(run), "cells": [vars(cell) for cell in run.cells]} for run in runs]
    return json.dumps(rows, indent=2, default=datetime.isoformat)


def _word_or_bool(word: str) -> str | bool:
    return {"true": True, "false": False}.get(word.lower(), word)
