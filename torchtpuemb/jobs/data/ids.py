"""A column as ids: values to hash, row numbers, or bags of either."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data.column import (
    NO_VALUE,
    Column,
    as_mask,
    clean,
    clean_text,
    is_exact_integer,
    is_list,
    is_text,
    try_cast,
    without_zero_fractions,
)
from torchtpuemb.jobs.data.numbers import numbers
from torchtpuemb.jobs.job.spec import MISSING_ID


class BagItems(NamedTuple):
    """The ids of all of a column's bags, end to end."""

    ids: Column
    offsets: np.ndarray  # at which each bag starts, and the last one ends
    weights: np.ndarray | None

    def without(self, is_left_out: np.ndarray) -> "BagItems":
        kept = np.flatnonzero(~is_left_out)
        weights = None if self.weights is None else self.weights[kept]
        return BagItems(self.ids.taken(kept), np.searchsorted(kept, self.offsets), weights)


def row_numbers(column: Column, rows: int) -> np.ndarray:
    """The column as ids of a table with `rows` rows, with `MISSING_ID` where a value is missing."""
    advice = f"is not a row number from 0 to {rows - 1}; raise the embedding's rows, or use ids: HASHED"
    values = column.scalars()
    if (found := try_cast(values, pa.int64())) is None:
        values = pc.if_else(values.is_null(nan_is_null=True), None, values)
        values = clean_text(without_zero_fractions(values), NO_VALUE) if is_text(values) else values
        found = column.cast(values, pa.int64(), advice)
    column.refuse(pc.or_(pc.less(found, 0), pc.greater_equal(found, rows)), advice)
    return found.fill_null(MISSING_ID).to_numpy()


def hashable(column: Column) -> pa.Array:
    """The column as strings, bytes or integers that hash as the same values in a text file would."""
    values = column.scalars()
    if pa.types.is_floating(values.type):
        floats = values.to_numpy(zero_copy_only=False)
        problem = "is a float that holds no exact id; store ids as integers or text, or use ids: BUCKETS"
        column.refuse(~is_exact_integer(floats) & ~np.isnan(floats), problem)
        return pa.array(floats, from_pandas=True).cast(pa.int64())
    if pa.types.is_integer(values.type) or "binary" in str(values.type):
        return values
    return column.holding(values).texts()


def is_weighted(values: pa.Array) -> bool:
    """Whether the values are lists of ids with a weight each."""
    pair = values.type.value_type if is_list(values) else pa.null()
    return pa.types.is_struct(pair) and sorted(field.name for field in pair) == ["id", "weight"]


def bag_items(column: Column) -> BagItems:
    """The ids in a column of lists or of separated text, without the missing ones."""
    own_separator = column.spelling.bag_separator
    if is_weighted(column.values):
        pairs, offsets = column.items()
        ids, weights = (
            pairs.holding(clean(pc.struct_field(pairs.values, name), column.layout))
            for name in ("id", "weight")
        )
        found = numbers(weights)
        return _present(ids, offsets, np.where(np.isnan(found), 0, found))
    if is_list(column.values):
        column, outer = column.items()
        if not (own_separator and is_text(column.values)):
            return _present(column, outer)
    else:
        outer = np.arange(len(column) + 1)
    texts = column.cast(hashable(column), pa.string(), "is not UTF-8 text")
    separator = own_separator or column.layout.bag_separator or "|"
    items, offsets = column.holding(pc.split_pattern(texts, separator)).items()
    texts = pc.utf8_trim(items.values, "[]'\" ") if own_separator else items.values
    return _present(items.holding(clean(texts, column.layout)), offsets[outer])


def _present(items: Column, offsets: np.ndarray, weights: np.ndarray | None = None) -> BagItems:
    found, values = BagItems(items, offsets, weights), items.values
    if values.null_count or pa.types.is_floating(values.type):
        return found.without(as_mask(values.is_null(nan_is_null=True)))
    return found


def weights_of(items: BagItems, wanted: str) -> np.ndarray:
    """The weight of one id in each bag, or 0."""
    ids = items.ids.values
    if is_text(ids):
        ids, wanted = without_zero_fractions(ids), without_zero_fractions(pa.array([wanted]))[0].as_py()
    key = try_cast(pa.array([wanted]), ids.type)
    found = np.flatnonzero([] if key is None else as_mask(pc.equal(ids, key[0])))
    bags, weights = np.searchsorted(items.offsets, found, "right") - 1, items.weights
    return np.bincount(bags, None if weights is None else weights[found], len(items.offsets) - 1).astype(
        np.float64
    )
