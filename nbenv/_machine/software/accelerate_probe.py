"""Hugging Face accelerate's command and configuration file."""

import os
import shutil
import sys

from nbenv._base.errors import explain
from nbenv._base.system import System
from nbenv._machine.report_records import AccelerateConfig


class BadConfig(Exception):
    """A configuration that cannot be read. The message says what is wrong, and quotes none of the file."""


def _default_file(system: System) -> str:
    cache = os.path.join(system.env("XDG_CACHE_HOME") or os.path.join("~", ".cache"), "huggingface")
    return os.path.expanduser(os.path.join(system.env("HF_HOME") or cache, "accelerate", "default_config.yaml"))


def probe(system: System, explicit: str | None) -> AccelerateConfig:
    """Finds accelerate's command, and reads its configuration.

    Raises BadConfig for an explicit file. A broken default is recorded as a failure.
    """
    beside_python = shutil.which("accelerate", path=os.path.dirname(sys.executable))
    executable = beside_python or system.which("accelerate")
    path = explicit or _default_file(system)
    if not explicit and not os.path.lexists(path):
        return AccelerateConfig(executable=executable)
    from nbenv._machine.software.accelerate_config import read_config  # PyYAML is imported only for a file that exists

    try:
        config = read_config(path)
    except (OSError, ValueError) as error:
        cause = explain(error) if isinstance(error, OSError) else str(error)
        if explicit:
            raise BadConfig(cause) from None
        system.fail(f"accelerate's configuration {path}", cause, fix="Mend the file, or run `accelerate config`.")
        config = None
    return AccelerateConfig(executable=executable, config_file=path, config=config)
