"""Batches from files of any size: shuffled in bounded memory, repeatable, and split between ranks."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from torchtpuemb._paths import AnyPath
from torchtpuemb.jobs.data import formats, shuffling
from torchtpuemb.jobs.data.chunk import Source
from torchtpuemb.jobs.data.dealing import Cut, Deal, Extent
from torchtpuemb.jobs.data.featurizer import Featurizer
from torchtpuemb.jobs.data.share import Share, Split
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.peers import ALONE, Peers
from torchtpuemb.proto.job_pb2 import Job

type Part = tuple[pa.RecordBatch | None, int]  # a rank's rows of a batch, if any, and how many are real


def require_same_inputs(job: Job, lists: Sequence[Sequence[AnyPath]], peers: Peers) -> None:
    """Ranks that deal out other files would skip some rows and repeat others. Their folders may differ."""
    if peers.size > 1:
        peers.require_alike(
            job.SerializeToString(deterministic=True), "have different jobs; give all the same"
        )
        with peers.together():
            files = repr([[(path.name, path.stat().st_size) for path in paths] for paths in lists])
        checksum = zlib.crc32(files.encode(errors="surrogateescape"))
        peers.require_alike(checksum, "find other files, by name and size; each must see all of them")


def deal_files(paths: Sequence[AnyPath], layout: Job.Input, peers: Peers) -> Deal:
    """A share for each rank. They divide even the work of asking the files for their sizes."""
    if peers.size == 1:
        return Deal.whole(len(paths))
    own = paths[peers.rank :: peers.size]
    found = peers.each(lambda: [(formats.row_groups(Source(p, layout)), p.stat().st_size) for p in own])
    groups, sizes = zip(*(found[n % peers.size][n // peers.size] for n in range(len(paths))), strict=True)
    return Deal.by_size(sizes, groups, peers.size)


class Dataset:
    """The rows of some files, or the split of them that the job's `holdout` keeps or holds out.

    Batches depend only on the rows, the job, the deal and the epoch, never on how a file is read, or by how
    many ranks. `layouts` has one for each file, where they are not the job's. Without a `deal`, all the
    files are one share. `holdout_seeds` has one for each file, where they are not its position.
    """

    def __init__(
        self,
        job: Job,
        paths: Sequence[AnyPath],
        split: Split = "all",
        labelled: bool = True,
        layouts: Sequence[Job.Input] = (),
        deal: Deal | None = None,
        holdout_seeds: Sequence[int] = (),
    ) -> None:
        self.job, self.paths, self.split = job, list(paths), split
        self.holdout_seeds = list(holdout_seeds or range(len(paths)))
        self.featurizer = Featurizer(job, labelled)
        self.sources = [
            Source.of(path, layout, job, labelled)
            for path, layout in zip(paths, layouts or [job.input] * len(paths), strict=True)
        ]
        self.deal = deal or Deal.whole(len(paths))
        self._is_checked = False
        self._shares: dict[tuple[tuple[int, ...], tuple[Extent, ...]], Share] = {}

    def check(self, peers: Peers = ALONE) -> None:
        """Read the start of every file, so that a wrong one is found at once. Each rank has one share."""
        share = self.share(peers.rank)
        with peers.counting(lambda _: None) as progress:
            rows = share.estimate_rows(progress)
        self.deal, self._is_checked = self.deal.with_rows(peers.gather(rows)), True
        formats.require_occurring(share.sources, self.featurizer.columns, peers)
        if self.featurizer.labelled and not any(peers.each(share.has_rows)):
            advice = (
                "" if self.split == "all" else f" that a holdout of {self.job.holdout} leaves {self.split}"
            )
            raise JobError(f"{formats.named(self.paths)}: there are no rows{advice}")

    def estimate_rows(self) -> int:
        """About how many rows there are. Good enough for a progress bar."""
        if not self._is_checked:
            self.check()
        return sum(self.deal.rows)

    def share(self, number: int, deal: Deal | None = None) -> Share:
        shares = (deal or self.deal).shares
        seed, extents = (2, number) if len(shares) > 1 else (), shares[number]
        if (seed, extents) not in self._shares:
            sources = [replace(self.sources[file], start=start, stop=stop) for file, start, stop in extents]
            of_holdout = [self.holdout_seeds[extent.file] for extent in extents]
            self._shares[seed, extents] = Share(self.featurizer, self.split, sources, of_holdout, seed)
        return self._shares[seed, extents]

    def describe_row(self, share: int, index: int) -> str:
        """A share's row, for a message. No rank knows how many the shares before it have."""
        first = self.share(share).sources[0]
        origin = f", counting from {first.where(first.start + 1) if first.start else first.path},"
        return f"data row {index + 1:,}" + origin * bool(share)

    def read_through(
        self,
        progress: Callable[[int], object],
        to_shuffle: bool = False,
        peers: Peers = ALONE,
        deal: Deal | None = None,
    ) -> None:
        """Have every row read, so that a bad one is found before training, and count them.

        Args:
            progress: It is told how many more rows have been read.
            to_shuffle: Keep the rows in a deck, if they are more than the shuffle buffer holds. Without
                this, a row moves no further than the buffer lets it.
            deal: That of an epoch which is to be finished, in place of this one's own.
        """
        rows = {}
        with peers.counting(progress) as report:
            for cut in (deal or self.deal).cuts(peers.rank, peers.size):
                # Ranks that read the same share count it once.
                counted = (lambda _: report(0)) if cut.position else report
                rows[cut.share] = self.share(cut.share, deal).read_through(counted, to_shuffle)
        if deal is None:
            rows = {share: count for theirs in peers.gather(rows) for share, count in theirs.items()}
            self.deal, self._is_checked = self.deal.with_rows([rows[n] for n in sorted(rows)]), True

    def batches(
        self,
        epoch: int | None = None,
        start: int = 0,
        rank: int = 0,
        ranks: int = 1,
        deal: Deal | None = None,
        fill_to: int | None = None,
    ) -> Iterator[Part]:
        """Yield this rank's part of each batch, until it has no more.

        Parts are filled up by repeating rows of the batch, so that they have the usual shape and touch no
        other table rows. Ranks that divide the batches of one share get the same number of equal parts.

        Args:
            epoch: Which shuffle to make. None keeps the order of the files.
            start: How many batches to leave out, to resume an epoch.
            deal: The one that this epoch was begun with.
            fill_to: The length for parts of other deals, which otherwise have only real rows.
        """
        deal, size = deal or self.deal, self.job.batch_size
        if len(deal.shares) == 1 and size % ranks == 0:
            length = size // ranks
            whole = shuffling.regrouped(self.share(0, deal).rows(epoch), size)
            for batch in itertools.islice(whole, start, None):
                real = min(max(len(batch) - rank * length, 0), length)
                yield _filled(batch, size).slice(rank * length, length), real
            return
        steps = itertools.zip_longest(*(self._slices(deal, cut, epoch) for cut in deal.cuts(rank, ranks)))
        for slices in itertools.islice(steps, start, None):
            if found := list(filter(None, slices)):
                part = pa.concat_batches(found)
                yield _filled(part, fill_to or len(part)), len(part)
            else:
                yield None, 0

    def _slices(self, deal: Deal, cut: Cut, epoch: int | None) -> Iterator[pa.RecordBatch]:
        totals = (deal.taken(cut.share, total) for total in itertools.count(0, self.job.batch_size))
        sizes = (after - before for before, after in itertools.pairwise(totals))
        for rows in shuffling.in_sizes(self.share(cut.share, deal).rows(epoch), sizes):
            yield rows[len(rows) * cut.position // cut.slices : len(rows) * (cut.position + 1) // cut.slices]


def _filled(rows: pa.RecordBatch, length: int) -> pa.RecordBatch:
    return rows if len(rows) == length else rows.take(np.arange(length) % len(rows))
