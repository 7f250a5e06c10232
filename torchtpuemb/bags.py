"""Ragged batches of ids."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


def tensor_of_ids(ids: Any) -> Tensor:
    """Python's integers as a tensor. A key from 2**63 up becomes the int64 that has the same bits."""

    def signed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(signed, value))
        if isinstance(value, int | np.uint64):
            return int(value) - 2**64 * (2**63 <= int(value) < 2**64)
        return value

    try:
        return torch.tensor(ids, dtype=None if ids else torch.int64, device="cpu")
    except (TypeError, ValueError, RuntimeError):  # looking at each value first would take ten times as long
        return torch.tensor(signed(ids), device="cpu")


class Bags:
    """A batch of bags: bag `b` holds `values[offsets[b]:offsets[b + 1]]`.

    Args:
        values: The ids of all bags, one after another.
        offsets: `B + 1` positions, from 0 to `len(values)`. If None, the last axis of `values` is the bag.
        weights: A weight for each id. They get a gradient if they require one.

    They are checked at the lookup, where the error can name the feature.
    """

    __slots__ = ("offsets", "values", "weights")

    def __init__(
        self,
        values: Tensor | np.ndarray,
        offsets: Tensor | np.ndarray | None = None,
        weights: Tensor | np.ndarray | None = None,
    ) -> None:
        self.values, self.offsets, self.weights = values, offsets, weights

    @classmethod
    def from_lists(
        cls, ids: Iterable[Sequence[int]], weights: Iterable[Sequence[float]] | None = None
    ) -> Self:
        """`Bags.from_lists([[3, 1], [], [7]])` is three bags, the second of them empty."""
        ids = list(ids)
        lengths = [len(bag) for bag in ids]
        flat = list(itertools.chain.from_iterable(ids))
        values = tensor_of_ids(flat)
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
        if weights is None:
            return cls(values, offsets)
        weights = list(weights)
        if [len(bag) for bag in weights] != lengths:
            raise ValueError("weights must have one list for each bag, as long as the bag")
        flat_weights = list(itertools.chain.from_iterable(weights))
        return cls(values, offsets, torch.tensor(flat_weights, dtype=torch.float64, device="cpu"))

    def __len__(self) -> int:
        return len(self.values) if self.offsets is None else len(self.offsets) - 1

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Stay on the host, where lookups are planned, when the rest of a batch is moved."""
        return self

    def __repr__(self) -> str:
        return f"Bags(values={self.values!r}, offsets={self.offsets!r}, weights={self.weights!r})"


def as_traceable(given: Any) -> Any:
    """`Bags` as `(values, offsets)` or `(values, offsets, weights)`, which a program takes. Others stay."""
    if not isinstance(given, Bags):
        return given
    # torch.compile cannot trace a union of types.
    values = tensor_of_ids(given.values) if isinstance(given.values, (list, tuple)) else given.values
    parts = values, given.offsets, *([] if given.weights is None else [given.weights])
    return tuple(torch.as_tensor(p) if isinstance(p, (list, tuple, np.ndarray)) else p for p in parts)
