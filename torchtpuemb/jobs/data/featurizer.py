"""The step from a chunk of a file's columns to what a model reads: labels, scaled numbers and ids."""

import contextlib
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchtpuemb.hashing import hash_ids
from torchtpuemb.jobs.data import ids, times
from torchtpuemb.jobs.data.alike import ChunkColumns
from torchtpuemb.jobs.data.chunk import Chunk
from torchtpuemb.jobs.data.column import Column
from torchtpuemb.jobs.data.labels import labels, sample_weights
from torchtpuemb.jobs.data.numbers import LARGEST, numbers, signed_log, vectors
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job

_JOINED_VALUES = 8192  # beyond this, a call costs little beside its values


class Inputs(NamedTuple):
    """What a model reads of some rows."""

    numeric: np.ndarray  # [rows, width]
    features: list[Any]  # each one's ids as a NumPy array, or its bags as an Arrow array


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
        self._single_numbers, self._other_numbers = _numbers_by_reading(job)
        self._single_ids, self._other_ids = _features_by_reading(self.features)
        self._scaling = _scaling(job)

    def __call__(self, chunk: Chunk) -> pa.RecordBatch:
        label = self.job.label
        targets = labels(chunk.column(label.column), label) if self.labelled else np.full(len(chunk), np.nan)
        if self.labelled and not (has_label := ~np.isnan(targets)).all():
            chunk, targets = chunk.filtered(has_label), targets[has_label]
        weights = [sample_weights(chunk.column(label.weight_column))] if self.is_weighted else []
        numeric, features = self.inputs(chunk)
        lists = [pa.FixedSizeListArray.from_arrays(numeric.ravel(), self.width)] if self.width else []
        features = list(map(_narrowed, features, self.features))
        return pa.record_batch([targets, *weights, *lists, *features], self._names)

    def inputs(self, chunk: Chunk) -> Inputs:
        if len(chunk) and (most := _JOINED_VALUES // len(chunk)) > 1:
            with contextlib.suppress(JobError):  # then each column is read alone, and an error names it
                return self._inputs(ChunkColumns(chunk, most), len(chunk))
        return self._inputs(ChunkColumns(chunk, 1), len(chunk))

    @cached_property
    def no_rows(self) -> pa.RecordBatch:
        """The columns, with no row in them."""
        number, whole = pa.float32(), pa.int64()
        weighted = pa.struct({"id": whole, "weight": number})
        kinds = [number] * (1 + self.is_weighted) + [pa.list_(number, self.width)] * bool(self.width)
        for block in (feature.block for feature in self.features):
            kinds.append(pa.large_list(weighted if block.weights else whole) if block.bags else whole)
        return pa.record_batch([pa.array([], kind) for kind in kinds], self._names)

    def _inputs(self, columns: ChunkColumns, rows: int) -> Inputs:
        numeric = np.empty((self.width, rows), np.float32)
        for log, (names, places) in self._single_numbers.items():
            for positions, column in columns.alike(names):
                own, found = (
                    [places[position] for position in positions],
                    numbers(column).reshape(len(positions), rows),
                )
                numeric[own] = _scaled(column, found, log, *self._scaling.take(own, 1))
        for name, block, span in self._other_numbers:
            if block.weight_of:
                found = ids.weights_of(columns.bag_items(name), block.weight_of)[None]
            else:
                found = vectors(columns.one(name), block.width).T
            numeric[span] = _scaled(columns.one(name), found, block.log, *self._scaling[:, span])

        features: list[Any] = [None] * len(self.features)
        for names, places in self._single_ids:
            for positions, column in columns.alike(names):
                found = _ids([column], self.features[places[0]]).reshape(len(positions), rows)
                for position, values in zip(positions, found, strict=True):
                    features[places[position]] = values
        for place, feature in self._other_ids:
            if feature.block.bags:
                features[place] = _bags(columns.bag_items(feature.columns[0]), feature)
            else:
                features[place] = _ids(list(map(columns.one, feature.columns)), feature)
        return Inputs(numeric.T, features)


type _Alike = tuple[list[str], list[int]]  # columns that are read in one way, and where each result goes


def _numbers_by_reading(job: Job) -> tuple[dict[bool, _Alike], list[tuple[str, Job.Numeric, slice]]]:
    """The columns of single numbers, by whether they take a logarithm, and the others with their places."""
    single, others, place = defaultdict[bool, _Alike](lambda: ([], [])), [], 0
    for name, block in spec.numbers(job):
        if block.width or block.weight_of:
            others.append((name, block, slice(place, place + (block.width or 1))))
        else:
            single[block.log][0].append(name)
            single[block.log][1].append(place)
        place += block.width or 1
    return dict(single), others


def _features_by_reading(
    features: list[spec.FeatureSpec],
) -> tuple[list[_Alike], list[tuple[int, spec.FeatureSpec]]]:
    """The features of single values that get their ids alike, and the bags and crosses with their places."""
    single, others = defaultdict[object, _Alike](lambda: ([], [])), []
    for place, feature in enumerate(features):
        if feature.block.bags or len(feature.columns) > 1:
            others.append((place, feature))
        else:
            names, places = single[feature.block.ids, feature.rows, feature.boundaries]
            names.append(feature.columns[0])
            places.append(place)
    return list(single.values()), others


def _scaling(job: Job) -> np.ndarray:
    """The center, scale and limit of each number that the model takes, as `[3, width, 1]`."""
    found = [
        (center, scale, block.limit or np.inf)
        for _, block in spec.numbers(job)
        for center, scale in zip(
            block.centers or [block.center] * (block.width or 1),
            block.scales or [block.scale or 1] * (block.width or 1),
            strict=True,
        )
    ]
    return np.array(found).reshape(-1, 3).T[:, :, None]


def _scaled(
    column: Column, found: np.ndarray, log: bool, center: np.ndarray, scale: np.ndarray, limit: np.ndarray
) -> np.ndarray:
    """The column's `[width, rows]` numbers as the model takes them."""
    missing = np.isnan(found)
    found = np.where(missing, 0, found)  # log1p is several times slower on NaN
    scaled = ((signed_log(found) if log else found) - center) / scale * ~missing
    scaled = scaled.clip(-limit, limit, out=scaled)
    column.refuse((np.abs(scaled) > LARGEST).any(0), "is too large for a float32, once scaled")
    return scaled


def _bags(items: ids.BagItems, feature: spec.FeatureSpec) -> pa.Array:
    content = _narrowed(_ids([items.ids], feature), feature)
    if feature.block.ids == Job.Embedding.ROW_NUMBERS and (is_missing := content == spec.MISSING_ID).any():
        items, content = items.without(is_missing), content[~is_missing]  # such as NA
    if feature.block.weights:
        weights = np.ones(len(content)) if items.weights is None else items.weights
        weights = signed_log(weights) if feature.block.weights == Job.Embedding.LOG else weights
        content = pa.StructArray.from_arrays([content, weights.astype(np.float32)], ["id", "weight"])
    elif items.weights is not None:
        items.ids.refuse(items.weights != 1, "has a weight; give its embedding weights: AS_GIVEN")
    return pa.LargeListArray.from_arrays(items.offsets, content)


def _narrowed(found: Any, feature: spec.FeatureSpec) -> Any:
    """Narrow ids halve the shuffle buffer, and the time that it takes."""
    fits = isinstance(found, np.ndarray) and not feature.is_keyed and feature.rows <= 2**31
    return found.astype(np.int32) if fits else found


def _ids(columns: list[Column], feature: spec.FeatureSpec) -> np.ndarray:
    kind = feature.block.ids
    if feature.is_keyed:
        return hash_ids(*map(ids.hashable, columns)).numpy()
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
    return np.where(np.isnan(found), feature.rows - 1, rows).astype(np.int64, copy=False)
