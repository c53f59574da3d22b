"""Fixes, worded for the host that the user is on."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nbenv._machine.facts import Facts, Request


def quote(word: str) -> str:
    """Quotes a word of a command, if it needs that. Double quotes work in every shell and in `%pip`."""
    if re.fullmatch(r"[\w@%+=:,./\\-]+" if os.name == "nt" else r"[\w@%+=:,./-]+", word):
        return word
    if os.name != "nt" and not set(word).isdisjoint('"$`\\!'):
        return "'" + word.replace("'", "'\\''") + "'"
    return f'"{word}"'


def pip(facts: Facts, *arguments: str) -> str:
    """A pip command for this very interpreter, in backticks."""
    python = quote(facts.host.executable)
    command = "%pip" if facts.frontend.has_magics else f"{python} -m pip"
    if not facts.software.has_pip:  # as in a venv made by uv
        command = f"{shell_mark(facts)}{python} -m ensurepip && {python} -m pip"
    return f"`{command} {' '.join(map(quote, arguments))}`"


def shell(facts: Facts, *words: str) -> str:
    return f"`{shell_mark(facts)}{' '.join(map(quote, words))}`"


def shell_mark(facts: Facts) -> str:
    return "!" if facts.frontend.has_magics else ""


def restart(facts: Facts) -> str:
    frontend, menu = facts.frontend, facts.platform.restart_menu
    if frontend.shows != "widget":
        return "restart Python" if frontend.has_magics else "start Python again"
    return f"choose {menu}" if menu else "restart the kernel"


def install(facts: Facts, *arguments: str) -> str:
    return sentence(run_install(facts, *arguments))


def run_install(facts: Facts, *arguments: str, removing: Sequence[str] = ()) -> str:
    """Words an install as a clause, with the restart that a kernel needs afterwards."""
    then = f", then {restart(facts)}" if facts.frontend.has_magics else ""
    first = f"{pip(facts, 'uninstall', '-y', *removing)} and " if removing else ""
    return online(facts, f"run {first}{pip(facts, 'install', *arguments)}{then}")


def online(facts: Facts, clause: str) -> str:
    """Words a step that needs the network, which some hosts start without."""
    menu = facts.platform.internet_menu
    return f"switch Internet on under {menu} if it is off, and {clause}" if menu else clause


def bug_report(facts: Facts) -> str:
    """What prints the Markdown report, with the doctor's results, in backticks."""
    if facts.frontend.has_magics:
        return "`print(nbenv.report(probe=True).to_markdown())`"
    return shell(facts, facts.host.executable, "-m", "nbenv", "report", "--probe", "--markdown")


def try_it(facts: Facts) -> str:
    """How to have the doctor try what no check can judge."""
    in_a_shell = shell(facts, facts.host.executable, "-m", "nbenv", "doctor")
    return f"To have it tried, run {'`nbenv.report(probe=True)`' if facts.frontend.has_magics else in_a_shell}."


def set_up_again(facts: Facts, **changes: object) -> str:
    """The user's own setup() call, with these arguments changed, in backticks. One that is None is left out."""
    name = facts.names.env or facts.names.former
    return f"`{_import_nbenv(facts)}{f'{name} = ' if name else ''}{_own_call(facts, **changes)}`"


def set_up_under(facts: Facts, root: Path) -> str:
    """The user's own setup() call, with another root, in backticks."""
    return set_up_again(facts, root=str(root), drive=False if facts.request.drive is False else None)


def for_this_notebook(facts: Facts, advice: str) -> str:
    """Rewrites the Python in a piece of advice, so that it runs as it is copied.

    Advice is written for a notebook that has run `import nbenv` and `env = nbenv.setup()`.
    """
    if facts.project:
        env = facts.names.env or _own_call(facts, show=False)
        advice = advice.replace("your `nbenv.setup()` cell", set_up_again(facts)).replace("`env.", f"`{env}.")
    for start in ("nbenv.", "print(nbenv."):
        advice = advice.replace(f"`{start}", f"`{_import_nbenv(facts)}{start}")
    return advice


def _own_call(facts: Facts, **changes: object) -> str:
    request, usual = facts.request, Request()
    given = {
        "model": request.model and str(request.model),
        "framework": request.framework,
        "accelerator": request.accelerator,
        "root": request.root_as_given,
        "drive": request.drive,
        "show": request.show or False,
        "chdir": request.chdir,
        "cache": request.cache,
        "record": request.record,
        **changes,
    }
    arguments = [repr(facts.project.name)] if facts.project and facts.project.name else []
    arguments += [f"{name}={value!r}" for name, value in given.items() if value not in (None, getattr(usual, name))]
    return f"nbenv.setup({', '.join(arguments)})"


def _import_nbenv(facts: Facts) -> str:
    return "" if facts.names.has_nbenv else "import nbenv; "


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def attach(facts: Facts, kind: str) -> str:
    """How to get a GPU or a TPU on this host."""
    platform = facts.platform
    if platform.accelerator_menu:
        return f"Choose {platform.accelerator_menu}, and pick a {kind}."
    if platform.how_to_get_gpu and kind == "GPU":
        return platform.how_to_get_gpu
    if platform.is_own_machine and facts.host.container and kind == "GPU":
        return "If the machine has one, start the container with `--gpus all`."
    return f"Move to a machine with a {kind}, or use accelerator='auto'."


def set_variable(facts: Facts, variable: str, value: str) -> str:
    if facts.frontend.has_magics:
        return f"Run `%env {variable}={value}` before the framework starts."
    command = "set" if facts.on_windows else "export"
    return f"Run `{command} {variable}={value}` before you start Python."
