"""Which rows each rank reads, and how many of them go into each batch."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self


class Extent(NamedTuple):
    """Consecutive rows of one file, counted from 0. Only a Parquet file is ever cut."""

    file: int
    start: int = 0
    stop: int | None = None  # None is the end of the file


class Cut(NamedTuple):
    """What a rank takes of one share's rows in each batch: one of some equal `slices`."""

    share: int
    position: int = 0
    slices: int = 1


class Deal(NamedTuple):
    """The files cut into shares, which end to end are all the rows in order. A share may be empty.

    Each batch has rows of every share, in proportion to its `rows`, so all run out together. What a step
    trains on therefore follows from the deal alone, and any number of ranks can finish an epoch of it.
    """

    shares: tuple[tuple[Extent, ...], ...]
    rows: tuple[int, ...]  # of each share; estimates will do

    @classmethod
    def whole(cls, files: int) -> Self:
        return cls((tuple(map(Extent, range(files))),), (1,))

    @classmethod
    def by_size(cls, sizes: Sequence[int], groups: Sequence[Sequence[int]], count: int) -> Self:
        """`count` shares of about equal bytes.

        Args:
            sizes: The bytes of each file.
            groups: The rows of each row group of each file; none if it cannot be cut.
        """
        units: list[tuple[Extent, int]] = []
        for file, (size, rows) in enumerate(zip(sizes, groups, strict=True)):
            starts = [0, *itertools.accumulate(filter(None, rows))]
            if len(starts) < 3:
                units.append((Extent(file), size + 1))
                continue
            for start, stop in itertools.pairwise(starts):
                extent = Extent(file, start, stop if stop < starts[-1] else None)
                units.append((extent, size * (stop - start) // starts[-1] + 1))
        shares: list[list[Extent]] = [[] for _ in range(count)]
        before, total = 0, sum(size for _, size in units)
        for extent, size in units:
            share = shares[(2 * before + size) * count // (2 * total)]  # where its middle falls
            if share and share[-1].file == extent.file:
                extent = extent._replace(start=share.pop().start)
            share.append(extent)
            before += size
        return cls(tuple(map(tuple, shares)), (1,) * count)

    @classmethod
    def from_lists(cls, stored: Any) -> Self:
        shares, rows = stored
        return cls(tuple(tuple(Extent(*extent) for extent in share) for share in shares), tuple(rows))

    def with_rows(self, rows: Sequence[float]) -> Self:
        """A share that has files gets a place in the batches even if it seems to have no rows."""
        counts = (max(round(count), bool(share)) for share, count in zip(self.shares, rows, strict=True))
        return self._replace(rows=tuple(counts))

    def cuts(self, rank: int, ranks: int) -> list[Cut]:
        """Its own share, if the deal was made for so many ranks. Else several shares, or a slice of one."""
        count = len(self.shares)
        if count >= ranks:
            return list(map(Cut, range(rank * count // ranks, (rank + 1) * count // ranks)))
        share = rank * count // ranks
        first, stop = (-(-number * ranks // count) for number in (share, share + 1))
        return [Cut(share, rank - first, stop - first)]

    def taken(self, share: int, total: int) -> int:
        """How many of an epoch's first `total` rows come from a share, if it has so many."""
        for is_left, left, both in self._halvings(share):
            to_left = total * left // both
            total = to_left if is_left else total - to_left
        return total

    def most_rows(self, batch_size: int, ranks: int) -> int:
        """A bound on the rows that any one rank has of any batch."""

        def most_of(cut: Cut) -> int:
            most = batch_size
            for is_left, left, both in self._halvings(cut.share):
                most = -(-most * (left if is_left else both - left) // both)
            return -(-most // cut.slices)

        return min(max(sum(map(most_of, self.cuts(rank, ranks))) for rank in range(ranks)), batch_size)

    def _halvings(self, share: int) -> list[tuple[bool, int, int]]:
        """The way down to a share: whether it is in the left half, and the rows of that half and of both.

        Rows are apportioned half by half, since then the counts add up exactly and none ever falls.
        """
        first, stop, found = 0, len(self.rows), []
        while stop - first > 1:
            middle = (first + stop) // 2
            found.append((share < middle, sum(self.rows[first:middle]), sum(self.rows[first:stop]) or 1))
            first, stop = (first, middle) if share < middle else (middle, stop)
        return found
