"""Buffer sizes for a device that compiles a program for each set of shapes.

They come from a fixed grid, so that another run on similar batches compiles the same programs, and finds
them in a cache that outlives the process.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtpuemb.plan.partition import Partition

OUTSIDE = 2**31 - 1  # an index for padding, past the end of any buffer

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


_FIRST, _GROWN, _LOOSE, _SUMS = _Grid(8, 1.02), _Grid(4, 1.15), _Grid(1, 1.2), _Grid(2, 1.1)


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
        tiers = self._tiers  # never changed in place, since several threads may plan at once
        near = [tier for tier in tiers if sum(needs) / 2 <= sum(tier) <= most]
        for tier in near:
            if all(need <= size for need, size in zip(needs, tier, strict=True)):
                return tier
        is_stray = not near and any(sum(tier) > most for tier in tiers)  # such as an epoch's last batch
        if is_stray or self._changes >= _TIGHT_CHANGES:
            tier = tuple(map(_LOOSE.size_for, needs))
        elif near:
            tier = tuple(map(max, near[-1], map(_GROWN.size_for, needs)))
            tiers = [other for other in tiers if other != near[-1]]
        else:
            tier = tuple(map(_FIRST.size_for, needs))
        self._tiers, self._changes = sorted([*tiers, tier], key=sum), self._changes + 1
        return tier


class Sizing:
    """All that the host needs to know to fill the buffers of one row space, and the sizes that they have had.

    A preparer in a thread shares it with the row space, and one in another process has a copy. Sizes and
    `per_lines` only save work: a lineup that was made with others still gives the right result. But they can
    change at any moment, so a lineup reads each once.

    Args:
        agree: Gives sizes that are large enough for every process that runs the same program.
    """

    def __init__(
        self,
        partition: Partition,
        local_shards: int,
        itemsize: int,
        fixed_shapes: bool,
        agree: Callable[[Sequence[int]], Sequence[int]],
    ) -> None:
        self.partition, self.local_shards, self.fixed_shapes = partition, local_shards, fixed_shapes
        self.shard_partition = Partition(np.diff(partition.starts).tolist())  # of one shard's rows alone
        self.gain_type = np.dtype(f"f{itemsize}").type
        self.per_lines: tuple[int, ...] = ()  # how many rows share a line, in the stacks that are updated
        self._capacities: dict[Hashable, Capacities] = defaultdict(Capacities)
        self._agree = agree

    def fit(self, purpose: Hashable, needs: Sequence[int]) -> Sequence[int]:
        """Buffer sizes of at least `needs`. Each `purpose` keeps its own."""
        return self.fit_agreed(purpose, self._agree(needs)) if self.fixed_shapes else needs

    def fit_agreed(self, purpose: Hashable, needs: Sequence[int]) -> Sequence[int]:
        """`fit`, for `needs` that are the same in every process that runs the same program."""
        return self._capacities[purpose].fit(needs) if self.fixed_shapes else needs

    def learn(self, fitted: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        """Follow the calls of `fit` that a copy has had, so that later copies start with sizes that hold."""
        for purpose, needs in fitted if self.fixed_shapes else ():
            self._capacities[purpose].fit(needs)

    def note_layout(self, per_line: int) -> None:
        """Have later lineups bring the leaders that a stack with `per_line` rows in a line needs."""
        if per_line > 1 and per_line not in self.per_lines:
            self.per_lines += (per_line,)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_agree": list}  # a copy is used only where there is no other process to ask

    def __repr__(self) -> str:
        return f"Sizing({self.partition}, {self.local_shards}, {self.gain_type.__name__})"
