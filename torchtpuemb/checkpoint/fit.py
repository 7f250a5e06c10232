"""How a checkpoint fits what it is loaded into."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from torchtpuemb.checkpoint.reader import Stored
from torchtpuemb.storage.view import exchange_of, span_of


@dataclass(frozen=True)
class Loaded:
    """What a load did. Entries are named as in the model's `state_dict`, and those of an extra after it.

    Attributes:
        loaded: The entries that took saved values, be it in only some rows.
        new: Those that the checkpoint lacks. They stay as they were.
        gone: Those of the checkpoint that the model lacks.
        resized: The rows that a table had then, and has now.
        skipped: Why an entry, an extra or an optimizer's state was not taken.
        dropped_keys: How many keys a keyed table had no room for.
    """

    loaded: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    resized: dict[str, tuple[int, int]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    dropped_keys: dict[str, int] = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        """Whether everything fitted, as for a strict load."""
        return not (self.new or self.gone or self.resized or self.skipped)

    def __str__(self) -> str:
        return "\n".join(
            [
                f"entries loaded: {len(self.loaded):,}",
                *(f"new: {name}" for name in self.new),
                *(f"gone: {name}" for name in self.gone),
                *(
                    f"resized: {name}, from {then:,} to {now:,} rows"
                    for name, (then, now) in self.resized.items()
                ),
                *(f"dropped: {count:,} keys of {name}" for name, count in self.dropped_keys.items()),
                *(f"skipped: {name}, as {reason}" for name, reason in self.skipped.items()),
            ]
        )


class Fit:
    """The differences that a load finds. A strict one raises at the first, and any other reports them."""

    def __init__(self, strict: bool) -> None:
        self._strict, self.report = strict, Loaded()

    def allow(self, difference: str) -> None:
        if self._strict:
            raise ValueError(f"{difference}; strict=False loads what fits")

    def skip(self, name: str, difference: str) -> None:
        self.allow(difference)
        self.report.skipped[name] = difference


class Filling(NamedTuple):
    """A table or a slot whose rows are streamed into place. Rows beyond the saved ones stay as they are."""

    target: Tensor
    stored: Stored
    sources: np.ndarray | None = None  # the saved row of each of its first rows, if that is not its own

    @property
    def local_bytes(self) -> int:
        exchange = exchange_of(self.target)
        return self._length * self.stored.row_bytes * len(exchange.local_shards) // exchange.shards

    @property
    def _length(self) -> int:
        return min(len(self.target), self.stored.shape[0]) if self.sources is None else len(self.sources)

    def run(self, bar: tqdm) -> None:
        """Set the rows that this process holds."""
        read = self.stored.rows()

        def fill_chunk(ids: np.ndarray, out: Tensor) -> None:
            is_ready = out.dtype is self.stored.dtype and out.is_contiguous()
            rows = out if is_ready else torch.empty(out.shape, dtype=self.stored.dtype, device="cpu")
            read(ids if self.sources is None else self.sources[ids], rows)
            if not is_ready:
                out.copy_(rows)
            bar.update(rows.nbytes)

        span_of(self.target).fill(fill_chunk, self._length)
