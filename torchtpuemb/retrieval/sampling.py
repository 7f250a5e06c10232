"""Drawing the negatives of a sampled softmax."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchtpuemb.config import Feature
from torchtpuemb.plan import inputs
from torchtpuemb.retrieval.scored import ScoredTable
from torchtpuemb.storage.runtime import fetch


class Draws(NamedTuple):
    """Ids or keys that were drawn with replacement, and the probability that each had in one draw."""

    ids: np.ndarray
    probabilities: np.ndarray


class Frequencies:
    """A distribution to draw negatives from. Make it once: a draw then costs a binary search.

    Args:
        counts: A vector in proportion to how often each id is to be drawn, such as `counts ** 0.75`.
        ids: The distinct ids or keys that they are for. By default there is a count for every id in turn.
    """

    def __init__(self, counts: Any, ids: Any = None) -> None:
        counts = np.array(
            fetch(counts.detach()).double().numpy() if isinstance(counts, Tensor) else counts, np.float64
        )
        if counts.ndim != 1 or not (np.isfinite(counts) & (counts >= 0)).all() or not counts.any():
            raise ValueError(
                "Frequencies: counts must be a vector of finite numbers from 0 up, and not all 0"
            )
        self._probabilities = counts / counts.sum()
        self._cumulative = np.cumsum(self._probabilities)
        self._ids = None
        if ids is not None:
            self._ids = inputs.read(Feature("ids", "", combine=False), ids, fetch).values.numpy().copy()
            if self._ids.shape != counts.shape or len(np.unique(self._ids)) < len(counts):
                raise ValueError(f"Frequencies: ids must be {len(counts)} distinct ones, one for each count")
        self._range = (0, len(counts) - 1) if self._ids is None else (self._ids.min(), self._ids.max())
        self.checksum = zlib.crc32(self._probabilities, 0 if self._ids is None else zlib.crc32(self._ids))

    def check_fits(self, table: ScoredTable) -> None:
        length, (lowest, highest) = len(table.weight), self._range
        if table.keys and self._ids is None:
            raise ValueError(f"table {table.name!r} is keyed, so its Frequencies need ids=keys")
        if not table.keys and (
            lowest < 0 or highest >= length or (self._ids is None and highest < length - 1)
        ):
            raise ValueError(
                f"the Frequencies are for ids {lowest}..{highest}, "
                f"but table {table.name!r} has 0..{length - 1}"
            )

    def draw(self, count: int, generator: np.random.Generator) -> Draws:
        points = generator.random(count) * self._cumulative[-1]
        places = np.searchsorted(self._cumulative, points, side="right")
        return Draws(places if self._ids is None else self._ids[places], self._probabilities[places])


def draw(table: ScoredTable, count: int, frequencies: Frequencies | None, seed: int) -> Draws:
    """Draws that follow from the seed alone. Without `frequencies`, all rows in use are equally likely."""
    generator = np.random.default_rng(seed)
    if frequencies is not None:
        return frequencies.draw(count, generator)
    if not table.used:  # no key has a row, so any will do
        return Draws(np.zeros(count, np.int64), np.ones(count))
    return Draws(table.ids_at(generator.integers(table.used, size=count)), np.full(count, 1 / table.used))
