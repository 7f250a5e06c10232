"""The exceptions that mean "the user can put this right"."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class JobError(ValueError):
    """A mistake in a job, a data file or the command line. The command line prints it without a traceback."""

    exit_code = 2  # what argparse gives for a mistake


class DataError(JobError):
    """A file or row that cannot be read. Whatever was trained before it is still sound."""


@contextmanager
def blame(source: object) -> Iterator[None]:
    """Turn the complaints of code that was given a user's settings into a `JobError` about `source`."""
    try:
        yield
    except ValueError as error:
        raise JobError(str(error) if str(error).startswith(f"{source}:") else f"{source}: {error}") from error
    except MemoryError as error:
        raise too_large(error) from error


def too_large(error: MemoryError) -> JobError:
    need = str(error).partition(";")[0]  # the advice after it is for those who write Python
    return JobError(
        f"out of memory: {need}; use fewer rows, a smaller dim, storage_dtype, on_host or more shards"
    )


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(repr(name[:60]) for name in names[:10]) + (", ..." if len(names) > 10 else "")
