"""What a draft tells its user."""

from collections import defaultdict
from collections.abc import Iterator

from torchtpuemb.jobs.errors import listed


class Notes:
    """Remarks on a draft's guesses. One is made once, however many columns it is about."""

    def __init__(self) -> None:
        self._columns: dict[str, list[str]] = defaultdict(list)
        self._examples: dict[str, str] = {}

    def add(self, remark: str, column: str | None = None, example: object = None) -> None:
        """A sentence or, given a column, what follows its name and "is"."""
        self._columns[remark] += [] if column is None else [column]
        if example:
            self._examples.setdefault(remark, f" See {example}.")

    def __iter__(self) -> Iterator[str]:
        for remark, columns in self._columns.items():
            subject = f"{listed(columns)} {'is' if len(columns) == 1 else 'are'} " if columns else ""
            yield " ".join(f"{subject}{remark}.{self._examples.get(remark, '')}".splitlines())
