"""`saving()`: a file or a folder is either the old one or the new one."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

from nbenv._session import current_session


def saving(path: str | os.PathLike[str]) -> AbstractContextManager[Path]:
    """Yields a temporary path to write a file or a folder to, and then puts that in the place of `path`.

    Whatever happens, `path` holds the old content or the new, whole. A folder is replaced, never merged.

    >>> with nbenv.saving(env.paths.model / "last.pt") as tmp:
    ...     torch.save({"step": 1}, tmp)
    """
    return Save(
        current_session().store.saving(path), "nbenv.saving()", "`with nbenv.saving(path) as tmp:`, and write to `tmp`"
    )


class Save(AbstractContextManager[Path]):
    """Tells someone who has forgotten the `with` that nothing is being saved."""

    def __init__(self, steps: AbstractContextManager[Path], name: str, usage: str) -> None:
        self._steps, self._name, self._usage = steps, name, f"Use it as {usage}."

    def __enter__(self) -> Path:
        return self._steps.__enter__()

    def __exit__(self, *outcome: Any) -> bool | None:
        return self._steps.__exit__(*outcome)

    def __fspath__(self) -> NoReturn:
        raise TypeError(f"{self._name} is not a path. {self._usage}")

    def __repr__(self) -> str:
        return f"<{self._name} saves nothing by itself. {self._usage}>"
