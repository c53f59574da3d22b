"""The `nbenv` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from nbenv._base.errors import NbenvError
from nbenv._base.output import write
from nbenv._base.redaction import without_exported_secrets
from nbenv._commands import grammar
from nbenv._environment import setup
from nbenv._ui import text_page
from nbenv._ui.report import report as make_report
from nbenv._ui.sections import Page


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `nbenv` command, and returns its exit status.

    0 if all is well, 1 if the doctor finds an error or a request is unmet, 2 on bad usage.
    """
    try:
        return _run(grammar.parse(sys.argv[1:] if arguments is None else arguments, magic=False))
    except (grammar.BadUsage, ValueError, TypeError, NbenvError) as error:
        write(without_exported_secrets(f"nbenv: {error}"), sys.stderr)
        return 1 if isinstance(error, NbenvError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `nbenv | head`. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _run(options: argparse.Namespace) -> int:
    if options.command == "setup":
        setup(**grammar.setup_keywords(options), record=False)  # making folders is no run
        return 0
    if options.command == "runs":
        runs = grammar.find_runs(options)
        write(grammar.runs_json(runs) if options.json else str(runs), sys.stdout)
        return 0
    if options.command == "experiments":
        experiments = grammar.find_experiments(options)
        write(grammar.experiments_json(experiments) if options.json else str(experiments), sys.stdout)
        return 0
    report = make_report(**grammar.report_keywords(options))
    is_doctor = options.command == "doctor"
    write(grammar.formatted(report, options) or text_page.page_text(Page(report), details=not is_doctor), sys.stdout)
    if not is_doctor:
        return 0
    failing = ("error", "warning") if options.strict else ("error",)
    return int(any(problem.severity in failing for problem in report.problems))
