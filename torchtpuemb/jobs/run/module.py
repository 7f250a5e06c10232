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
from torchtpuemb import _xla
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.errors import blame
from torchtpuemb.jobs.job import building, spec
from torchtpuemb.jobs.run.history import History
from torchtpuemb.jobs.run.metrics import row_losses
from torchtpuemb.jobs.run.placement import Place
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
        self.model.eval()
        with self.place.progress_bar(action, data.estimate_rows(), leave=False) as bar:
            for batch in PlanAhead(_Pass(data, self.place), self._batch, depth=8):
                with torch.no_grad():
                    numeric = self.place.strategy.batch_to_device(batch.numeric, self.place.device)
                    outputs = self.model(numeric, batch.ids)
                if outputs.is_xla:
                    _xla.sync()
                is_real = self.place.gather(batch.weights).bool()
                yield self.place.gather(outputs.cpu())[is_real], self.place.gather(batch.labels)[is_real]
                bar.update(int(is_real.sum()))
        self.model.train()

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


class TrainingModule(JobModule):
    """With a loss and an optimizer. It starts wherever its `history` has got to."""

    def __init__(self, job: Job, place: Place, data: Dataset) -> None:
        super().__init__(job, place)
        self.data, self.history = data, History()
        with blame("the job"):
            self.optimizer = building.build_optimizer(job, self.model)
        self._first_step = 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def on_fit_start(self) -> None:
        self._first_step = self.history.steps

    def train_dataloader(self) -> PlanAhead:
        # Far enough ahead to keep the device busy while the shuffle buffer is refilled.
        depth = min(2 + self.job.shuffle_rows // (2 * self.job.batch_size), _MOST_BATCHES_AHEAD)
        rest = _Pass(self.data, self.place, len(self.history.epochs), len(self.history.unscored_rows))
        return PlanAhead(rest, self._batch, depth)

    def training_step(self, batch: Batch) -> Tensor:
        step = self._first_step + self.global_step
        building.set_dynamic_rates(self.job, self.model, self.optimizer, step)
        self._seed_dropout(step)
        losses = row_losses(self.job.label, self.model(batch.numeric, batch.ids), batch.labels)
        return (losses * batch.weights).mean()

    def _seed_dropout(self, step: int) -> None:
        """Anew at each step, so that a resumed run draws the same with no generator to restore."""
        seed = np.random.SeedSequence([self.job.seed % 2**64, step, self.place.rank]).generate_state(1).item()
        match self.place.device.type:  # torch.manual_seed takes as long as a small step, and misses XLA
            case "xla":
                _xla.manual_seed(seed)
            case "cuda":
                torch.cuda.manual_seed(seed)
            case _:
                torch.default_generator.manual_seed(seed)

    def zero_wide_share(self) -> float:
        """The share of wide weights that are exactly zero, among the rows that training looked up."""
        wide = [feature for feature in self.features if feature.block.wide]
        weights = {f.table: te.retrieve(self.model, table_name=f.table)["parameters"] for f in wide}
        # Of a keyed table, only the rows in use are retrieved.
        used = {f.table: np.full(len(weights[f.table]), f.is_keyed) for f in wide}
        for records, _ in self.data.batches():
            for feature, column in zip(wide, records.columns[-len(wide) :], strict=True):
                if not feature.is_keyed:
                    ids = (column.flatten() if feature.block.bags else column).to_numpy()
                    used[feature.table][ids[ids != spec.MISSING_ID]] = True
        return (torch.cat([weights[name][rows] for name, rows in used.items()]) == 0).float().mean().item()


def _tensor(column: pa.Array, dtype: type = np.int64) -> Tensor:
    return torch.from_numpy(column.to_numpy().astype(dtype))  # a copy: Arrow's memory is read-only


def _bags(column: pa.LargeListArray) -> te.Bags:
    offsets = column.offsets.to_numpy()
    return te.Bags(_tensor(column.flatten()), torch.from_numpy(offsets - offsets[0]))
