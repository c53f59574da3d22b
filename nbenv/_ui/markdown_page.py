"""For a bug report: complete, and with nothing that says who or where the user is."""

import getpass
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress

from nbenv._base import escape
from nbenv._base.redaction import mask_secrets
from nbenv._ui import sections
from nbenv._ui.sections import SECTIONS, Page

# These tell nothing about anyone, and turn up as ordinary words.
_COMMON_NAMES = frozenset(
    {"root", "user", "admin", "ubuntu", "debian", "jovyan", "jupyter", "localhost", "local", "python", "linux"}
    | {"gpu", "cpu", "tpu", "nvidia", "jetson", "torch", "jax", "mlx", "colab", "kaggle", "docker", "conda"}
)
# These settings of accelerate name machines, which need not be this one.
_NAME_MACHINES = ("main_process_ip", "rdzv_endpoint", "tpu_name", "tpu_vm")


def page_markdown(page: Page) -> str:
    report, scrub = page.report, _scrubber()
    page = Page(report, read_at=page.read_at, has_summary=False)  # the project's folders are the user's own business
    chips = {chip.name for chip in report.accelerators}
    lines = ["### nbenv report", "", "| | |", "|---|---|"]
    for row in (row for section in SECTIONS for row in section.rows(page)):
        # A machine is often named after its GPU, and a setting's name is not the user's.
        parts = [part if part in chips else scrub(str(part)) for part in row.parts if part]
        if row.setting in _NAME_MACHINES and (report.accelerate.config or {})[row.setting] is not None:
            parts = ["HOST"]
        text = sections.join(row._replace(parts=parts).text, row.amount)
        lines.append(f"| {escape.markdown(row.label)} | {escape.markdown(text)} |")
    if report.problems:
        lines += ["", "#### Problems", ""]
    for problem in report.problems:
        message, fix = (
            escape.with_code(scrub(text), escape.markdown, lambda code: f"`{escape.printable(code)}`")
            for text in (problem.message, problem.fix)
        )
        lines += [f"- **{sections.problem_label(problem)}** `{problem.code}`: {message}", f"  - Fix: {fix}"]
    return "\n".join(lines) + "\n"


def _scrubber() -> Callable[[str], str]:
    home = os.path.expanduser("~")
    homes = sorted({folder for folder in (home, os.path.realpath(home)) if os.path.dirname(folder) != folder}, key=len)
    names = {socket.gethostname(): "HOST", socket.gethostname().partition(".")[0]: "HOST"}
    with suppress(OSError, KeyError, ImportError):  # a container's uid may have no name
        names[getpass.getuser()] = "USER"
    names.setdefault(os.path.basename(home), "USER")
    rules = [(rf"(?<![\w/]){re.escape(folder)}(?![\w-]|\.\w)", "~") for folder in reversed(homes)]
    rules.append((r"[\w.+-]{1,64}@[\w-]{1,63}(\.[\w-]{1,63})+", "USER@HOST"))  # Drive for desktop's folder has one
    rules += [
        (rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in)
        for name, stand_in in names.items()
        if len(name) > 1 and not name.isdigit() and name.lower() not in _COMMON_NAMES
    ]
    rules.append((r"(?<![\w/.:-])[A-Za-z0-9][\w.-]{0,253}(?=:\d{4,5}\b)", "HOST"))  # whatever has a port

    def scrub(text: str) -> str:
        text = mask_secrets(text)
        for pattern, replacement in rules:
            text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
        return text

    return scrub
