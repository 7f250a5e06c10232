"""A job as a LightningModule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

import torchtpuemb as te
from torchtpuemb.jobs import building, spec
from torchtpuemb.jobs.dataset import Dataset
from torchtpuemb.jobs.metrics import row_losses
from torchtpuemb.lightning import PlanAhead
from torchtpuemb.proto.job_pb2 import Job

_MOST_BATCHES_AHEAD = 256


class Batch(NamedTuple):
    numeric: Tensor
    ids: Any
    labels: Tensor
    weights: Tensor  # 0 for the rows that only fill up the last batch
    rows: int  # the others, which come first


@dataclass(frozen=True)
class _Epoch:
    """Batches that start afresh each time: Lightning begins a loader more than once for an epoch."""

    data: Dataset
    number: int | None

    def __iter__(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        return self.data.batches(self.number)


class JobModule(LightningModule):
    """The job's model with its loss and optimizer, trained on `training` and scored on `scoring`."""

    def __init__(
        self, job: Job, training: Dataset, scoring: Dataset, device: torch.device, mesh: Any = None
    ) -> None:
        super().__init__()
        self.job, self.training_data, self.scoring_data = job, training, scoring
        model: Any = building.build_model(job, device, mesh)
        self.model = model
        self.optimizer = building.build_optimizer(job, self.model)
        self.features = spec.features(job)
        self._prepare = model.embeddings.preparer() if self.features else None
        self._wide_rows_used = {f.table: np.zeros(f.rows, bool) for f in self.features if f.block.wide}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def train_dataloader(self) -> PlanAhead:
        # Far enough ahead to keep the device busy while the shuffle buffer is refilled.
        depth = min(2 + self.job.shuffle_rows // (2 * self.job.batch_size), _MOST_BATCHES_AHEAD)
        return PlanAhead(_Epoch(self.training_data, self.current_epoch), self._training_batch, depth)

    def val_dataloader(self) -> PlanAhead:
        return PlanAhead(_Epoch(self.scoring_data, None), self._batch, depth=8)

    def training_step(self, batch: Batch) -> Tensor:
        losses = row_losses(self.job.label, self.model(batch.numeric, batch.ids), batch.labels)
        return (losses * batch.weights).mean()

    def validation_step(self, batch: Batch) -> Tensor:
        return self.model(batch.numeric, batch.ids)

    def zero_wide_share(self) -> float:
        """The share of wide weights that are exactly zero, among the rows that training looked up."""
        tables = self.model.embeddings.tables
        used = [tables[name].weight.detach().cpu()[rows] for name, rows in self._wide_rows_used.items()]
        return (torch.cat(used) == 0).float().mean().item()

    def _training_batch(self, item: tuple[pa.RecordBatch, int]) -> Batch:
        for feature, column in zip(reversed(self.features), reversed(item[0].columns), strict=False):
            if feature.block.wide:
                ids = (column.flatten() if feature.block.bags else column).to_numpy()
                self._wide_rows_used[feature.table][ids[ids != spec.MISSING_ID]] = True
        return self._batch(item)

    def _batch(self, item: tuple[pa.RecordBatch, int]) -> Batch:
        records, rows = item
        labels, *columns = records.columns
        numbers = len(columns) - len(self.features)
        numeric = np.empty((len(records), numbers), np.float32)
        for position, column in enumerate(columns[:numbers]):
            numeric[:, position] = column.to_numpy()
        ids = {
            feature.name: _bags(column) if feature.block.bags else _tensor(column)
            for feature, column in zip(self.features, columns[numbers:], strict=True)
        }
        weights = torch.from_numpy((np.arange(len(records)) < rows).astype(np.float32))
        prepared = self._prepare(ids) if self._prepare else None
        return Batch(torch.from_numpy(numeric), prepared, _tensor(labels, np.float32), weights, rows)


def _tensor(column: pa.Array, dtype: type = np.int64) -> Tensor:
    return torch.from_numpy(column.to_numpy().astype(dtype))  # a copy: Arrow's memory is read-only


def _bags(column: pa.LargeListArray) -> te.Bags:
    offsets = column.offsets.to_numpy()
    return te.Bags(_tensor(column.flatten()), torch.from_numpy(offsets - offsets[0]))
