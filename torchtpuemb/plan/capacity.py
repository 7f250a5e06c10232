"""Buffer sizes for a device that compiles a program for each set of shapes."""

import math
from collections.abc import Sequence

_FIRST_MARGIN, _LATER_MARGIN, _STRAY_MARGIN = 1.08, 1.25, 2.0
_MOST_WASTE = 4


def _with_margin(needs: Sequence[int], margin: float) -> tuple[int, ...]:
    # The root allows for chance, which matters most in small batches.
    return tuple(8 * math.ceil((margin * need + 4 * math.sqrt(need) + 16) / 8) for need in needs)


class Capacities:
    """Sizes that hold every batch and rarely change.

    Batches of about one size share a tier, whose sizes grow together. A much larger or smaller batch gets
    a tier of its own, so that one huge batch does not slow all that follow.
    """

    def __init__(self) -> None:
        self._tiers: list[tuple[int, ...]] = []

    def fit(self, needs: Sequence[int]) -> tuple[int, ...]:
        most = _MOST_WASTE * sum(_with_margin(needs, _FIRST_MARGIN))
        near = [tier for tier in self._tiers if sum(needs) / 2 <= sum(tier) <= most]
        for tier in near:
            if all(need <= size for need, size in zip(needs, tier, strict=True)):
                return tier
        if near:
            self._tiers.remove(near[-1])
            tier = tuple(map(max, near[-1], _with_margin(needs, _LATER_MARGIN)))
        else:
            is_stray = any(sum(tier) > most for tier in self._tiers)  # such as the last batch of an epoch
            tier = _with_margin(needs, _STRAY_MARGIN if is_stray else _FIRST_MARGIN)
        self._tiers = sorted([*self._tiers, tier], key=sum)
        return tier
