"""`%load_ext nbenv` and `%nbenv`."""

import argparse
import ast
import keyword
import linecache
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display
from IPython.utils.text import DollarFormatter

from nbenv._base.errors import NbenvError, explain
from nbenv._base.output import write
from nbenv._base.redaction import without_exported_secrets
from nbenv._base.words import with_article
from nbenv._commands import grammar
from nbenv._environment import Environment, setup
from nbenv._machine.hosts.frontends import current_shell, is_called_from
from nbenv._record.free_memory import free_memory
from nbenv._session import current_session
from nbenv._ui import text_page
from nbenv._ui.html_page import page_html
from nbenv._ui.panel import show_panel
from nbenv._ui.report import build_page, build_report, facts_for_report

_HINT = "`%nbenv setup my-project` makes your folders and binds `env`. `%nbenv dashboard` shows live readings."
_START_UP = ("init_extensions", "_run_startup_files", "_run_exec_lines", "_run_exec_files")


def load(shell: Any) -> None:
    # IPython would leave the whole line as it is, without a word, if one variable in it is undefined.
    shell.register_magic_function(no_var_expand(needs_local_scope(nbenv)), "line")
    # The panel waits for the end of the cell, which may go on to show one of its own.
    if not is_called_from("IPython.core.shellapp", *_START_UP):
        session = current_session()
        session.owes_greeting = True
        session.hooks.add("post_run_cell", _greet)


def unload(shell: Any) -> None:
    shell.magics_manager.magics["line"].pop("nbenv", None)
    session = current_session()
    session.owes_greeting = False
    if session.dashboard:
        session.dashboard.stop()
    for panel in session.panels:
        panel.stop_live()


def nbenv(line: str, local_ns: dict[str, Any] | None = None) -> object:
    """Set up a project, or look at this machine.

    %nbenv [report] [--json | --markdown] [--probe] [--config-file F] [--packages NAME ...]
        Describe this machine and the latest project, as the panel does. It changes nothing.
    %nbenv setup [PROJECT] [--model M] [--framework F] [--accelerator A] [--root R] [--drive D] [--show S]
                 [--chdir] [--cache C] [--record false]
        Run nbenv.setup() and bind the result to `env`, or to the name after --var.
    %nbenv doctor [--json]
        Try each framework in a child process, and list what is wrong.
    %nbenv dashboard [--interval SECONDS]
        Show live readings. `%nbenv dashboard stop` stops them, and returns the history.
    %nbenv cells
        Show what each cell has cost.
    %nbenv runs [PROJECT] [--json]
        List a project's runs, and how each ended.
    %nbenv experiments [PROJECT] [--json]
        List a project's folders of checkpoints, with their settings, steps and best metrics.
    %nbenv changes
        Show what differs from the last run.
    %nbenv free
        Release memory after an error, and name the largest variables.
    %nbenv help [COMMAND]
        List the commands, or one command's options.
    """
    current_session().owes_greeting = False
    try:
        return _run(_parse(line, {**os.environ, **current_shell().user_ns, **(local_ns or {})}))
    except SystemExit:
        return None  # the help has been printed
    except (grammar.BadUsage, ValueError, TypeError, NbenvError) as error:
        raise UsageError(without_exported_secrets(str(error))) from None


def _run(options: argparse.Namespace) -> object:
    commands: dict[str, Callable[[argparse.Namespace], object]] = {
        "report": _report,
        "doctor": _report,
        "setup": _set_up,
        "dashboard": _dashboard,
        "runs": _runs,
        "experiments": _experiments,
        "cells": lambda options: _latest_environment().cells(),
        "changes": lambda options: _latest_environment().changes(),
        "free": lambda options: free_memory(current_session().framework_notes),
    }
    result = commands[options.command](options)
    if result is not None and _is_thrown_away():
        display(result)
    return result


def _is_thrown_away() -> bool:
    """Whether the magic's result is neither assigned nor the cell's last line, which IPython would show."""
    namespace = current_shell().user_global_ns
    frame = next((frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is namespace), None)
    if frame is None:
        return False
    cell = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    statements = [node for node in ast.walk(cell) if isinstance(node, ast.Expr) and node is not cell.body[-1]]
    return any(node.lineno == frame.f_lineno and ast.unparse(node).startswith("get_ipython()") for node in statements)


def _report(options: argparse.Namespace) -> None:
    facts = facts_for_report(current_session().latest_project, **grammar.report_keywords(options))
    if words := grammar.formatted(build_report(facts), options):
        write(words, sys.stdout)
        return
    page, details = build_page(facts), options.command != "doctor"
    bundle = {
        "text/html": page_html(page, open_details=details),
        "text/plain": text_page.page_text(page, details=details),
    }
    display(bundle, raw=True)


def _dashboard(options: argparse.Namespace) -> object:
    from nbenv._ui.dashboard import dashboard, stop_dashboard

    if options.action == "stop":
        return stop_dashboard()
    display(dashboard() if options.interval is None else dashboard(interval=options.interval))
    return None


def _experiments(options: argparse.Namespace) -> object:
    return _table(options, Environment.experiments, grammar.find_experiments, grammar.experiments_json)


def _runs(options: argparse.Namespace) -> object:
    return _table(options, Environment.runs, grammar.find_runs, grammar.runs_json)


def _table(
    options: argparse.Namespace,
    own: Callable[[Environment], Any],
    find: Callable[[argparse.Namespace], Any],
    as_json: Callable[[Any], str],
) -> object:
    """Returns a table of the named project, or else of the latest. With --json it prints that instead."""
    is_own = options.project is None and current_session().latest_project is not None
    rows = own(_latest_environment()) if is_own else find(options)
    if options.json:
        write(as_json(rows), sys.stdout)
        return None
    return rows


def _latest_environment() -> Environment:
    project = current_session().latest_project
    if project is None:
        raise NbenvError("There is no project yet. Run `%nbenv setup` or `nbenv.setup()` first.")
    return Environment(project, None)


def _set_up(options: argparse.Namespace) -> None:
    namespace, name = current_shell().user_ns, options.var
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"--var {name!r} is not a name that a variable can have.")
    if name in namespace and not isinstance(namespace[name], Environment):
        kind = with_article(type(namespace[name]).__name__)
        raise ValueError(f"`{name}` already holds {kind}, and was left alone. Choose another name with --var.")
    namespace[name] = setup(**grammar.setup_keywords(options))


def _parse(line: str, variables: dict[str, Any]) -> argparse.Namespace:
    # A comment starts a word, outside quotes: `run#2` is a name.
    line = _expand(re.sub(r"""('[^']*'|"[^"]*")|(?:^|\s)#.*""", lambda match: match[1] or "", line), variables)
    try:
        return grammar.parse(_split(line), magic=True)
    except grammar.BadUsage:
        # The error quotes a word, which may be only a piece of a key. So it is made again, from the masked line.
        grammar.parse(_split(without_exported_secrets(line)), magic=True)
        raise grammar.BadUsage("A key that env.secret() fetched is in this line, where it does not belong.") from None


def _split(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.name == "nt":
        lexer.escape = ""
    return list(lexer)


def _expand(line: str, variables: dict[str, Any]) -> str:
    """Replaces `$name` and `{expression}`, as IPython does."""
    for quoted in re.findall("'[^']*'", line):
        if name := re.search(r"\$[A-Za-z_]\w*", quoted):
            raise ValueError(f"{name[0]} was not replaced by a value, being in single quotes. Use double quotes.")
    try:
        return str(DollarFormatter().vformat(line, args=[], kwargs=variables))
    except NameError as error:
        raise ValueError(f"{error.name} was not replaced by a value. Is that variable defined?") from None
    except Exception as error:
        cause = f"Something in this line was not replaced by a value ({explain(error)})."
        raise ValueError(f"{cause} To keep a $ or a brace as it is, write it twice.") from None


def _greet(result: object) -> None:
    """Shows the panel of `%load_ext`, which has no project."""
    session = current_session()
    session.hooks.remove("post_run_cell", _greet)
    if session.owes_greeting:
        session.refresh()
        show_panel(session, None, "auto", (_HINT,))
