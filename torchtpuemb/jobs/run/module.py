"""A job as a LightningModule."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

import torchtpuemb as te
from torchtpuemb.backends import backend_of
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import DataError, blame
from torchtpuemb.jobs.job import building, spec
from torchtpuemb.jobs.run.history import History
from torchtpuemb.jobs.run.metrics import label_totals, row_losses
from torchtpuemb.jobs.run.placement import Place
from torchtpuemb.lightning import PlanAhead
from torchtpuemb.proto.job_pb2 import Job
from torchtpuemb.storage.runtime import fetch
from torchtpuemb.storage.span import Span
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
    label_totals: np.ndarray  # which stay on the host


@dataclass(frozen=True)
class _Pass:
    """Batches that start afresh each time: Lightning begins a loader more than once for an epoch."""

    data: Dataset
    place: Place
    epoch: int | None = None
    start: int = 0

    def __iter__(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        return self.data.batches(self.epoch, self.start, self.place.rank, self.place.ranks)


class JobModule(LightningModule):
    """The job's model, with the batches that it reads."""

    def __init__(self, job: Job, place: Place) -> None:
        super().__init__()
        self.job, self.place, self.features = job, place, spec.features(job)
        with blame("the job"):
            model: Any = building.build_model(job, place.device, place.shard_over)
        self.model = model
        self._prepare = model.embeddings.preparer() if self.features else None

    def outputs(self, data: Dataset, action: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The model's outputs and the labels, on the host, in the order of the rows. Every rank gets all."""
        return ((outputs, labels) for outputs, labels, _ in self.weighted_outputs(data, action))

    def weighted_outputs(self, data: Dataset, action: str) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """`outputs`, and the sample weights if the rows have any."""
        done, gather = 0, self.place.gather
        with self.place.progress_bar(action, data.estimate_rows(), leave=False) as bar:
            for batch in PlanAhead(_Pass(data, self.place), partial(self._batch, data), depth=8):
                is_real = gather(torch.arange(len(batch.labels)) < batch.rows)
                outputs = gather(self.infer(batch))[is_real]
                if len(wrong := (~outputs.isfinite()).any(1).nonzero()):
                    raise DataError(
                        f"the model's output for data row {done + int(wrong[0]) + 1:,} is not finite; "
                        "either that row has a wild number, or training diverged and needs lower rates"
                    )
                weights = gather(batch.weights)[is_real] if data.featurizer.is_weighted else None
                yield outputs, gather(batch.labels)[is_real], weights
                done += len(outputs)
                bar.update(len(outputs))

    def infer(self, batch: Batch) -> Tensor:
        """This rank's outputs for a batch, on the host. Nothing is learnt or admitted."""
        self.model.eval()
        with torch.no_grad():
            numeric = self.place.strategy.batch_to_device(batch.numeric, self.place.device)
            outputs = self.model(numeric, batch.ids)
        self.model.train()
        backend_of(outputs.device).launch()
        return fetch(outputs)

    def _batch(self, data: Dataset, item: tuple[pa.RecordBatch, int]) -> Batch:
        featurized, rows = item
        labels, *columns = featurized.columns
        size, featurizer = len(featurized), data.featurizer
        weights = (np.arange(size) < rows).astype(np.float32)
        if featurizer.is_weighted:
            weights *= columns.pop(0).to_numpy()
        totals = label_totals(self.job, labels.to_numpy(), weights) if featurizer.labelled else np.empty(0)
        numeric = (
            _tensor(columns.pop(0).flatten(), np.float32).view(size, -1)
            if featurizer.width
            else torch.empty(size, 0)
        )
        ids = {
            feature.name: _bags(column) if feature.block.bags else _tensor(column)
            for feature, column in zip(self.features, columns, strict=True)
        }
        prepared = self._prepare(ids) if self._prepare else None
        return Batch(numeric, prepared, _tensor(labels, np.float32), torch.from_numpy(weights), rows, totals)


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

    def train_dataloader(self) -> PlanAhead:
        # Far enough ahead to keep the device busy while the shuffle buffer is refilled.
        depth = min(2 + self.job.shuffle_rows // (2 * self.job.batch_size), _MOST_BATCHES_AHEAD)
        rest = _Pass(self.data, self.place, len(self.history.epochs), len(self.history.unscored_rows))
        return PlanAhead(rest, partial(self._batch, self.data), depth)

    def training_step(self, batch: Batch) -> Tensor:
        step = self._first_step + self.global_step
        building.set_dynamic_rates(self.job, self.model, self.optimizer, step)
        self._seed_dropout(step)
        limit = self.job.label.limit
        labels = batch.labels.clamp(-limit, limit) if limit else batch.labels
        losses = row_losses(self.job.label, self.model(batch.numeric, batch.ids), labels)
        return (losses * batch.weights).mean()

    def is_sound(self, batch: Batch | None) -> bool:
        """Whether all weights are finite, and give a finite loss for a batch. Every rank must ask."""
        checks = [batch is None or bool(self.infer(batch).square().isfinite().all())]
        for parameter in self.model.parameters():
            if table_of(parameter):
                checks.append(_is_finite(span_of(parameter)))
            else:
                state = self.optimizer.state.get(parameter, {}).values()
                tensors = [value for value in (parameter, *state) if isinstance(value, Tensor)]
                checks += [bool(value.detach().cpu().isfinite().all()) for value in tensors]
        return bool(self.place.gather(torch.tensor([all(checks)])).all())

    def _seed_dropout(self, step: int) -> None:
        """Anew at each step, so that a resumed run draws the same with no generator to restore."""
        seed = np.random.SeedSequence([self.job.seed % 2**64, step, self.place.rank]).generate_state(1).item()
        backend_of(self.place.device).seed(seed)

    def zero_wide_share(self) -> float:
        """The share of wide weights that are exactly zero, among the rows that training looked up."""
        wide = [feature for feature in self.features if feature.block.wide]
        weights = {f.table: te.retrieve(self.model, table_name=f.table)["parameters"] for f in wide}
        # Of a keyed table, only the rows in use are retrieved.
        used = {f.table: np.full(len(weights[f.table]), f.is_keyed) for f in wide}
        for featurized, _ in self.data.batches():
            for feature, column in zip(wide, featurized.columns[-len(wide) :], strict=True):
                if not feature.is_keyed:
                    ids = np.asarray(_bags(column).values if feature.block.bags else column)
                    used[feature.table][ids[ids != spec.MISSING_ID]] = True
        return (torch.cat([weights[name][rows] for name, rows in used.items()]) == 0).float().mean().item()


def _is_finite(span: Span) -> bool:
    """Of this process's rows. They are read where they lie: a copy costs more than an incremental save."""
    stack = span.stack
    if stack.runtime.is_host:
        return all(torch.stack(rows.aminmax()).isfinite().all() for rows in span.local_chunks() if len(rows))

    def check(index: Tensor) -> Tensor:
        return (stack.gather(index).abs() < torch.inf).all(1, keepdim=True)

    return all(
        span._fetch(ids, check, torch.empty(len(ids), 1, dtype=torch.bool)).all() for ids in span.local_ids()
    )


def _tensor(column: pa.Array, dtype: type = np.int64) -> Tensor:
    return torch.from_numpy(column.to_numpy().astype(dtype))  # a copy: Arrow's memory is read-only


def _bags(column: pa.LargeListArray) -> te.Bags:
    offsets, items = column.offsets.to_numpy(), column.flatten()
    ids, weights = items.flatten() if pa.types.is_struct(items.type) else (items, None)
    starts = torch.from_numpy(offsets - offsets[0])
    return te.Bags(_tensor(ids), starts, None if weights is None else _tensor(weights, np.float32))
