"""The step from a chunk of a file's columns to what a model reads: labels, scaled numbers and ids."""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data import ids, times
from torchtpuemb.jobs.data.chunk import Chunk
from torchtpuemb.jobs.data.column import Column
from torchtpuemb.jobs.data.labels import labels, sample_weights
from torchtpuemb.jobs.data.numbers import LARGEST, numbers, signed_log, vectors
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job


class Featurizer:
    """A function from a chunk to its featurized rows.

    Their columns are the label, the sample weight if the job has them, one list of all the numbers if it has
    any, and then each feature's id or bag. Unless `labelled`, every label is NaN and there are no weights.
    """

    def __init__(self, job: Job, labelled: bool = True) -> None:
        self.job, self.labelled = job, labelled
        self.is_weighted = labelled and bool(job.label.weight_column)
        self.features, self.width = spec.features(job), spec.numeric_width(job)
        self.columns = list(dict.fromkeys(spec.label_columns(job) * labelled + spec.input_columns(job)))
        self._names = ["label", *["weight"] * self.is_weighted, *["numeric"] * bool(self.width)]
        self._names += [feature.name for feature in self.features]

    def __call__(self, chunk: Chunk) -> pa.RecordBatch:
        label = self.job.label
        targets = labels(chunk.column(label.column), label) if self.labelled else np.full(len(chunk), np.nan)
        if self.labelled and not (has_label := ~np.isnan(targets)).all():
            chunk, targets = chunk.filtered(has_label), targets[has_label]
        column = cache(chunk.column)
        bag_items = cache(lambda name: ids.bag_items(column(name)))
        weights = [sample_weights(column(label.weight_column))] if self.is_weighted else []
        numeric = [self._numeric(column, bag_items)] if self.width else []
        features = [
            _bags(bag_items(f.columns[0]), f) if f.block.bags else _ids(list(map(column, f.columns)), f)
            for f in self.features
        ]
        return pa.record_batch([targets, *weights, *numeric, *features], self._names)

    @cached_property
    def no_rows(self) -> pa.RecordBatch:
        """The columns, with no row in them."""
        number, whole = pa.float32(), pa.int64()
        weighted = pa.struct({"id": whole, "weight": number})
        kinds = [number] * (1 + self.is_weighted) + [pa.list_(number, self.width)] * bool(self.width)
        for block in (feature.block for feature in self.features):
            kinds.append(pa.large_list(weighted if block.weights else whole) if block.bags else whole)
        return pa.record_batch([pa.array([], kind) for kind in kinds], self._names)

    def _numeric(self, column: Callable[[str], Column], bag_items: Callable[[str], ids.BagItems]) -> pa.Array:
        parts = []
        for block in self.job.numeric:
            for name in block.columns:
                if block.weight_of:
                    found = ids.weights_of(bag_items(name), block.weight_of)[None]
                else:
                    found = (
                        vectors(column(name), block.width).T if block.width else numbers(column(name))[None]
                    )
                parts.append(_scaled(column(name), found, block))
        return pa.FixedSizeListArray.from_arrays(np.concatenate(parts).T.ravel(), self.width)


def _scaled(column: Column, found: np.ndarray, block: Job.Numeric) -> np.ndarray:
    """The column's `[width, rows]` numbers as the model takes them."""
    missing = np.isnan(found)
    found = np.where(missing, 0, found)  # log1p is several times slower on NaN
    center = np.array(block.centers)[:, None] if block.centers else block.center
    scale = np.array(block.scales)[:, None] if block.scales else block.scale or 1
    scaled = ((signed_log(found) if block.log else found) - center) / scale * ~missing
    if block.limit:
        scaled = scaled.clip(-block.limit, block.limit)
    column.refuse((np.abs(scaled) > LARGEST).any(0), "is too large for a float32, once scaled")
    return scaled.astype(np.float32)


def _bags(items: ids.BagItems, feature: spec.FeatureSpec) -> pa.Array:
    content = _ids([items.ids], feature)
    if feature.block.weights:
        weights = np.ones(len(content)) if items.weights is None else items.weights
        weights = signed_log(weights) if feature.block.weights == Job.Embedding.LOG else weights
        content = pa.StructArray.from_arrays([content, weights.astype(np.float32)], ["id", "weight"])
    elif items.weights is not None:
        items.ids.refuse(items.weights != 1, "has a weight; give its embedding weights: AS_GIVEN")
    return pa.LargeListArray.from_arrays(items.offsets, content)


def _ids(columns: list[Column], feature: spec.FeatureSpec) -> np.ndarray:
    if feature.is_keyed:
        return hash_ids(*map(ids.hashable, columns)).numpy()
    # Narrow ids halve the shuffle buffer, and the time that it takes.
    return _rows_of(columns, feature).astype(np.int32 if feature.rows <= 2**31 else np.int64, copy=False)


def _rows_of(columns: list[Column], feature: spec.FeatureSpec) -> np.ndarray:
    kind = feature.block.ids
    if kind == Job.Embedding.HASHED:
        return hash_ids(*map(ids.hashable, columns), rows=feature.rows).numpy()
    (column,) = columns
    if kind == Job.Embedding.ROW_NUMBERS:
        return ids.row_numbers(column, feature.rows)
    if kind in spec.CALENDAR:
        found = numbers(column) if column.spelling.time_format else times.seconds(column)
        rows = times.calendar_part(found, kind)
    else:
        found = numbers(column)
        rows = np.searchsorted(feature.boundaries, found, "right")
    return np.where(np.isnan(found), feature.rows - 1, rows)
