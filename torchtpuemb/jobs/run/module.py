"""A job as a LightningModule."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

import torchtpuemb as te
from torchtpuemb.backends import backend_of
from torchtpuemb.jobs.data.dataset import Dataset, Part
from torchtpuemb.jobs.data.dealing import Deal
from torchtpuemb.jobs.data.tensors import as_bags, as_ids, as_tensor
from torchtpuemb.jobs.errors import blame
from torchtpuemb.jobs.job import building, spec
from torchtpuemb.jobs.run.history import History
from torchtpuemb.jobs.run.metrics import label_totals, row_losses
from torchtpuemb.jobs.run.outputs import require_finite
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.lightning import PlanAhead
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.storage.view import span_of
from torchtpuemb.table import table_of

_MOST_BATCHES_AHEAD = 256


class Batch(NamedTuple):
    """The rows of one step, as the model takes them."""

    numeric: Tensor
    ids: Any
    labels: Tensor
    weights: Tensor  # how much each row counts: 0 if it only fills up the last batch
    rows: int  # how many are real. They come first.
    length: int  # of this rank's part. On several hosts, the tensors become those of the global batch.
    label_totals: np.ndarray  # which stay on the host


class Outputs(NamedTuple):
    """A model's outputs for some rows, with their labels and weights."""

    outputs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class _Pass:
    """Batches that start afresh each time: Lightning begins a loader more than once for an epoch.

    Every rank gets as many, and a bad row that one rank meets is raised in all at the same step.
    """

    module: "JobModule"
    data: Dataset
    deal: Deal
    depth: int
    epoch: int | None = None
    start: int = 0

    def __iter__(self) -> Iterator[Batch]:
        place, fill_to = self.module.place, None
        if backend_of(place.device).fixed_shapes:
            most = self.deal.most_rows(self.data.job.batch_size, place.ranks)
            fill_to = most + -most % (place.shards // place.ranks)
        parts = self.data.batches(self.epoch, self.start, place.rank, place.ranks, self.deal, fill_to)
        prepare = partial(self.module.batch_of, self.data)
        batches = PlanAhead(parts, prepare, self.depth)
        if self.epoch is not None and len(self.deal.shares) == 1:
            yield from batches  # all read the same rows, and a step need not wait for a message
        else:
            yield from place.peers.in_step(batches, partial(prepare, (None, 0)))


class JobModule(LightningModule):
    """The job's model, with the batches that it reads."""

    def __init__(self, job: Job, place: Place) -> None:
        super().__init__()
        self.job, self.place, self.features = job, place, spec.features(job)
        with blame("the job"):
            model: Any = building.build_model(job, place.device, place.shard_over)
        self.model = model
        self._prepare = model.embeddings.preparer() if self.features else None

    def outputs_by_rank(self, data: Dataset, action: str) -> Iterator[list[Outputs]]:
        """For each batch, what each rank's rows give. Every rank gets all."""
        done = [0] * len(data.deal.shares)
        with self.place.progress_bar(action, data.estimate_rows(), leave=False) as bar:
            for batch in _Pass(self, data, data.deal, depth=8):
                own = (
                    values[: batch.rows].numpy()
                    for values in (self.infer(batch), batch.labels, batch.weights)
                )
                found = self.place.peers.gather(Outputs(*own))
                for rank, (outputs, _, _) in enumerate(found):
                    share = rank if len(done) > 1 else 0
                    require_finite(outputs, partial(data.describe_row, share), done[share])
                    done[share] += len(outputs)
                    bar.update(len(outputs))
                yield found

    def weighted_outputs(self, data: Dataset, action: str) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """The outputs and labels of each batch, and the sample weights if the rows have any."""
        for found in self.outputs_by_rank(data, action):
            outputs, labels, weights = (
                torch.from_numpy(np.concatenate(of)) for of in zip(*found, strict=True)
            )
            yield outputs, labels, weights if data.featurizer.is_weighted else None

    def infer(self, batch: Batch) -> Tensor:
        """This rank's outputs for a batch, on the host. Nothing is learnt or admitted."""
        self.model.eval()
        with torch.no_grad():
            numeric = self.place.strategy.batch_to_device(batch.numeric, self.place.device)
            outputs = self.model(numeric, batch.ids)
        self.model.train()
        return self.place.own_rows(outputs, batch.length)

    def batch_of(self, data: Dataset, part: Part) -> Batch:
        (featurized, rows), featurizer = part, data.featurizer
        labels, *columns = (featurized or featurizer.no_rows).columns
        size = len(labels)
        weights = (np.arange(size) < rows).astype(np.float32)
        if featurizer.is_weighted:
            weights *= columns.pop(0).to_numpy()
        totals = label_totals(self.job, labels.to_numpy(), weights) if featurizer.labelled else np.empty(0)
        numeric = (
            as_tensor(columns.pop(0).flatten(), np.float32).view(size, featurizer.width)
            if featurizer.width
            else torch.empty(size, 0)
        )
        ids = as_ids(self.features, columns)
        if self.place.spans_hosts:  # any batch may be filled up, and a keyed table counts what it sees
            ids |= {f.name: _first_bags(ids[f.name], rows) for f in self.features if f.is_keyed}
        prepared = self._prepare(ids) if self._prepare else None
        targets = as_tensor(labels, np.float32)
        return Batch(numeric, prepared, targets, torch.from_numpy(weights), rows, size, totals)


class TrainingModule(JobModule):
    """The job's model with a loss and an optimizer. It starts wherever its `history` has got to."""

    def __init__(self, job: Job, place: Place, data: Dataset, earlier_job: Job | None = None) -> None:
        super().__init__(job, place)
        self.data, self.earlier_job, self.history = data, earlier_job, History()
        with blame("the job"):
            self.optimizer = building.build_optimizer(job, self.model)
        self._first_step = 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def on_fit_start(self) -> None:
        self._first_step = self.history.earlier_steps + self.history.steps

    def interrupted_deal(self) -> Deal | None:
        """That of the epoch under way, which is finished as it was begun, by however many ranks."""
        if not self.history.unscored_rows:
            return None
        return self.history.deal or Deal.whole(len(self.data.paths))

    def train_dataloader(self) -> _Pass:
        # Far enough ahead to keep the device busy while the shuffle buffer is refilled.
        depth = min(2 + self.job.shuffle_rows // (2 * self.job.batch_size), _MOST_BATCHES_AHEAD)
        history = self.history
        history.deal = self.interrupted_deal() or self.data.deal
        return _Pass(self, self.data, history.deal, depth, len(history.epochs), len(history.unscored_rows))

    def training_step(self, batch: Batch) -> Tensor:
        step = self._first_step + self.global_step
        building.set_dynamic_rates(self.job, self.model, self.optimizer, step)
        self._seed_dropout(step)
        limit = self.job.label.limit
        labels = batch.labels.clamp(-limit, limit) if limit else batch.labels
        losses = row_losses(self.job.label, self.model(batch.numeric, batch.ids), labels)
        # The mean over the global batch, however it is divided: processes' gradients are averaged.
        copies = 1 if self.place.spans_hosts else self.place.ranks
        return (losses * batch.weights).sum() / (self.job.batch_size / copies)

    def is_sound(self, batch: Batch | None) -> bool:
        """Whether all weights are finite, and give a finite loss for a batch. Every rank must ask."""
        checks = [batch is None or bool(self.infer(batch).square().isfinite().all())]
        for parameter in self.model.parameters():
            if table_of(parameter):
                checks.append(span_of(parameter).is_finite())
            else:
                state = self.optimizer.state.get(parameter, {}).values()
                tensors = [value for value in (parameter, *state) if isinstance(value, Tensor)]
                checks += [bool(value.detach().cpu().isfinite().all()) for value in tensors]
        return all(self.place.peers.gather(all(checks)))

    def _seed_dropout(self, step: int) -> None:
        """Anew at each step, so that a resumed run draws the same with no generator to restore."""
        rank = 0 if self.place.spans_hosts else self.place.rank
        seed = np.random.SeedSequence([self.job.seed % 2**64, step, rank]).generate_state(1).item()
        backend_of(self.place.device).seed(seed)

    def zero_wide_share(self) -> float:
        """The share of wide weights that are exactly zero, among the rows that training looked up."""
        wide = [feature for feature in self.features if feature.block.wide]
        weights = {f.table: te.retrieve(self.model, table_name=f.table)["parameters"] for f in wide}
        # Of a keyed table, only the rows in use are retrieved.
        used = {f.table: np.full(len(weights[f.table]), f.is_keyed) for f in wide}
        peers = self.place.peers
        with peers.counting(lambda _: None) as progress:
            (cut,) = self.data.deal.cuts(peers.rank, peers.size)
            for featurized in self.data.share(cut.share).rows(None):
                for feature, column in zip(wide, featurized.columns[-len(wide) :], strict=True):
                    if not feature.is_keyed:
                        ids = np.asarray(as_bags(column).values if feature.block.bags else column)
                        used[feature.table][ids[ids != spec.MISSING_ID]] = True
                progress(len(featurized))
        for name, rows in used.items():
            bits = np.bitwise_or.reduce(peers.gather(np.packbits(rows)))
            used[name] = np.unpackbits(bits, count=len(rows)).astype(bool)
        return (torch.cat([weights[name][rows] for name, rows in used.items()]) == 0).float().mean().item()


def _first_bags(ids: Any, count: int) -> te.Bags:
    """As many bags as `ids` has examples, all empty but the first `count`."""
    bags: Any = ids if isinstance(ids, te.Bags) else te.Bags(ids, torch.arange(len(ids) + 1))
    end = int(bags.offsets[count])
    weights = None if bags.weights is None else bags.weights[:end]
    return te.Bags(bags.values[:end], bags.offsets.clamp(max=end), weights)
