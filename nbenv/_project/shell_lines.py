"""Warns of a `!` line that would split a project's path at its space, as "Colab Notebooks" invites."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath

from nbenv._base.modules import is_a
from nbenv._machine.facts import ProjectStorage
from nbenv._machine.hosts.frontends import current_shell
from nbenv._machine.report_records import Paths

_SHELL_LINE = r"\s*(?:[\w, ]+=\s*)?!|\s*%(?:pip|run|sx|system|ls|cp|mv|rm|mkdir|cat|tensorboard)\b"
# Quoted text comes first, so that a placeholder inside it is passed over.
_PIECE = (
    r"""'[^']*'|"(?:\{[^{}]*\}|[^"])*"|\{\{|\$\$(?![A-Z])|"""
    r"""(?P<placeholder>\$?\{[^{}]+\}|\$\$?[A-Za-z_][\w.]*(?<!\.))"""
)
_NAME = r"[${\s]*(?:str\(|os\.path\.join\()?([A-Za-z_][\w.]*)"


def warn_of_split_paths(storage: ProjectStorage, cell: str) -> None:
    """Warns, before a cell runs, of shell lines that would split the project's path at a space."""
    folders = [folder.path for folder in storage.folders if " " in str(folder.path)]
    if folders:
        root = storage.paths.root
        for warning in _warnings(cell, current_shell().user_ns, [root] if " " in str(root) else folders):
            print(warning, file=sys.stderr, flush=True)


def _warnings(code: str, variables: Mapping[str, object], folders: Sequence[Path]) -> Iterator[str]:
    """Yields a warning for each such line of a cell. Nothing of the user's is run: only plain names are looked up."""
    is_script = code.lstrip().startswith(("%%bash", "%%sh"))

    def quoted(piece: re.Match[str]) -> str:
        name = re.match(_NAME, piece["placeholder"] or "")
        value = name and _value_of(name[1], {} if is_script else variables)
        is_split = value and any(Path(value).is_relative_to(folder) for folder in folders)
        return f'"{piece[0]}"' if is_split else piece[0]

    for line in code.splitlines():
        # The shell does not split what it assigns.
        is_command = not re.match(r"\s*(#|\w+=\S*$)", line) if is_script else re.match(_SHELL_LINE, line)
        if is_command and (mended := re.sub(_PIECE, quoted, line)) != line:
            yield f"nbenv: the project's path has a space, and this line needs quotes around it:\n    {mended.strip()}"


def _value_of(dotted: str, variables: Mapping[str, object]) -> str | None:
    first, *attributes = dotted.split(".")
    value = variables.get(first, os.environ.get(first))
    for attribute in attributes:
        if attribute == "paths" and is_a(value, "nbenv._environment", "Environment"):
            value = getattr(value, attribute)
        elif isinstance(value, Paths) or (isinstance(value, PurePath) and attribute == "parent"):
            value = getattr(value, attribute, None)
        elif attribute not in ("as_posix", "resolve", "absolute", "joinpath"):
            return None
    return str(value) if isinstance(value, (str, PurePath)) else None
