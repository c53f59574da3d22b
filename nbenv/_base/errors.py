"""The one public error, and how any error is put into words."""

from collections.abc import Iterator

from nbenv._base.redaction import without_exported_secrets


def explain(error: BaseException) -> str:
    """An exception as one short line."""
    if isinstance(error, OSError) and error.errno and error.strerror:
        return error.strerror
    first_line = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, TimeoutError):
        return first_line
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error, and then each that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


class NbenvError(RuntimeError):
    """Something that you asked for explicitly cannot be done. The message has the cause and the way out.

    >>> try:
    ...     env.stage("missing.zip")
    ... except nbenv.NbenvError as error:
    ...     print("Cannot stage" in str(error))
    True
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_exported_secrets(each) if isinstance(each, str) else each for each in args))
