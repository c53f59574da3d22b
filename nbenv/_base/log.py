"""The debug log, which keeps a trace of each failure that nbenv does not pass on to the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("nbenv")


def log_failure(what: str, error: BaseException) -> None:
    """Logs the traceback of an error. `what` names the work, as in "Drawing a panel"."""
    logger.debug("%s failed.", what, exc_info=error)


@contextmanager
def failing_alone(what: str) -> Iterator[None]:
    """Logs an error from the block, and goes on after the block."""
    try:
        yield
    except Exception as error:
        log_failure(what, error)
