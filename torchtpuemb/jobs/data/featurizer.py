"""Turn chunks of raw columns into what a model reads: labels, scaled numbers and ids."""

import numpy as np
import pyarrow as pa

from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data import values
from torchtpuemb.jobs.data.files import Chunk
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job


class Featurizer:
    """Its records hold the label, then each numeric column, then each feature's id or list of ids.

    Unless `labelled`, the label's column is not read and every label is NaN.
    """

    def __init__(self, job: Job, labelled: bool = True) -> None:
        self.job, self.labelled = job, labelled
        self.features = spec.features(job)
        self.columns = [job.label.column] * labelled + spec.input_columns(job)
        self._names = [job.label.column, *spec.numeric_columns(job), *(f.name for f in self.features)]

    def __call__(self, chunk: Chunk) -> pa.RecordBatch:
        labels = values.labels(chunk, self.job.label) if self.labelled else np.full(len(chunk), np.nan)
        numeric = [_scaled(chunk, column, block) for block in self.job.numeric for column in block.columns]
        ids = [self._bags(chunk, f) if f.block.bags else _ids(chunk, f) for f in self.features]
        return pa.record_batch([labels, *numeric, *ids], self._names)

    def _bags(self, chunk: Chunk, feature: spec.FeatureSpec) -> pa.Array:
        items, offsets = values.bags(chunk, feature.columns[0], self.job.input)
        return pa.LargeListArray.from_arrays(offsets, _ids(items, feature))


def signed_log(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


def _scaled(chunk: Chunk, column: str, block: Job.Numeric) -> np.ndarray:
    numbers = values.numbers(chunk, column)
    missing = np.isnan(numbers)
    numbers = np.where(missing, 0, numbers)  # log1p is several times slower on NaN
    scaled = ((signed_log(numbers) if block.log else numbers) - block.center) / (block.scale or 1)
    return (scaled * ~missing).astype(np.float32)


def _ids(chunk: Chunk, feature: spec.FeatureSpec) -> np.ndarray:
    if feature.is_keyed:
        return _hashed(chunk, feature, None)
    # Narrow ids halve the shuffle buffer, and the time that it takes.
    return _rows_of(chunk, feature).astype(np.int32 if feature.rows <= 2**31 else np.int64, copy=False)


def _hashed(chunk: Chunk, feature: spec.FeatureSpec, rows: int | None) -> np.ndarray:
    return hash_ids(*(values.hashable(chunk, column) for column in feature.columns), rows=rows).numpy()


def _rows_of(chunk: Chunk, feature: spec.FeatureSpec) -> np.ndarray:
    if feature.block.ids == Job.Embedding.HASHED:
        return _hashed(chunk, feature, feature.rows)
    (column,) = feature.columns
    if feature.block.ids == Job.Embedding.ROW_NUMBERS:
        return values.row_numbers(chunk, column, feature.rows)
    numbers = values.numbers(chunk, column)
    return np.where(
        np.isnan(numbers), feature.rows - 1, np.searchsorted(feature.boundaries, numbers, "right")
    )
