"""Buffer sizes for a device that compiles a program for each set of shapes.

They come from a fixed grid, so that another run on similar batches compiles the same programs, and finds
them in a cache that outlives the process.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

_MOST_WASTE = 4
_TIGHT_CHANGES = 3  # after so many, the batches are too varied for tight sizes to pay


class _Grid(NamedTuple):
    """Sizes that are spaced evenly by their logarithm, and the margin that a size has over its need."""

    per_doubling: int
    margin: float

    def size_for(self, need: int) -> int:
        # The root allows for chance, which matters most in small batches.
        step = math.ceil(self.per_doubling * math.log2(self.margin * need + 4 * math.sqrt(need) + 16))
        return 8 * math.ceil(2 ** (step / self.per_doubling) / 8)


_FIRST, _GROWN, _LOOSE, _SUMS = _Grid(4, 1.02), _Grid(4, 1.15), _Grid(1, 1.2), _Grid(2, 1.1)


def size_of_sums(need: int) -> int:
    """A size for gradients that are being accumulated, which vary more than single batches."""
    return _SUMS.size_for(need)


class Capacities:
    """Sizes that hold every batch and rarely change.

    Batches of about one size share a tier, whose sizes grow together. A much larger or smaller batch gets
    a tier of its own, so that one huge batch does not slow all that follow.
    """

    def __init__(self) -> None:
        self._tiers: list[tuple[int, ...]] = []
        self._changes = 0

    def fit(self, needs: Sequence[int]) -> tuple[int, ...]:
        most = _MOST_WASTE * sum(map(_FIRST.size_for, needs))
        near = [tier for tier in self._tiers if sum(needs) / 2 <= sum(tier) <= most]
        for tier in near:
            if all(need <= size for need, size in zip(needs, tier, strict=True)):
                return tier
        is_stray = not near and any(sum(tier) > most for tier in self._tiers)  # such as an epoch's last batch
        if is_stray or self._changes >= _TIGHT_CHANGES:
            tier = tuple(map(_LOOSE.size_for, needs))
        elif near:
            tier = tuple(map(max, near[-1], map(_GROWN.size_for, needs)))
            self._tiers.remove(near[-1])
        else:
            tier = tuple(map(_FIRST.size_for, needs))
        self._tiers, self._changes = sorted([*self._tiers, tier], key=sum), self._changes + 1
        return tier
