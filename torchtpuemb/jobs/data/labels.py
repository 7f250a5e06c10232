"""A column as labels, which are classes or a quantity, or as the weights of the labelled rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data.column import NO_VALUE, Column, as_mask, is_text, without_zero_fractions
from torchtpuemb.jobs.data.numbers import LARGEST, numbers
from torchtpuemb.jobs.errors import listed
from torchtpuemb.jobs.job import spec
from torchtpuemb.proto.job_pb2 import Job

BINARY_CLASSES = {"0": 0, "1": 1, "false": 0, "true": 1}
# In lower case. Beside other words, these may also be classes.
PLACEHOLDERS = ("none", "unknown", "missing", "undefined", "nil", "-", "--", ".", "–", "—")  # noqa: RUF001
_NO_LABEL = (*map(str.lower, NO_VALUE), *PLACEHOLDERS, "n.a.", "(blank)", "(null)", "#nv")


def labels(column: Column, label: Job.Label) -> np.ndarray:
    """The number of each row's class, or its scaled quantity, as float32. NaN is a row to leave out."""
    if label.regression:
        center, scale = spec.label_scale(label)
        found = (quantities(column) - center) / scale
        column.refuse(np.abs(found) > LARGEST, "is too large for a float32")
    else:
        found = _class_numbers(column, label)
    if not label.drop_missing:
        column.refuse(np.isnan(found), "is not a label; to leave such rows out, set label.drop_missing")
    return found.astype(np.float32)


def sample_weights(column: Column) -> np.ndarray:
    """How much each row counts, as float32."""
    found = numbers(column)
    column.refuse(
        ~(found >= 0), "is not a weight; label.weight_column needs a number of 0 or more in each row"
    )
    return found.astype(np.float32)


def quantities(column: Column) -> np.ndarray:
    """The labels as numbers, with NaN where there is none."""
    values = column.scalars()
    return numbers(
        column.holding(pc.if_else(means_no_label(values), None, values)) if is_text(values) else column
    )


def means_no_label(texts: pa.Array) -> np.ndarray:
    return as_mask(pc.is_in(pc.utf8_lower(texts), pa.array([None, *_NO_LABEL], pa.string())))


def _class_numbers(column: Column, label: Job.Label) -> np.ndarray:
    spellings = {name: number for number, name in enumerate(label.classes)} or dict(BINARY_CLASSES)
    spellings |= {alias: spellings[name] for alias, name in label.aliases.items()}
    given, known = column.texts(), without_zero_fractions(pa.array(spellings))
    found = pc.coalesce(pc.index_in(given, known), pc.index_in(pc.utf8_lower(given), pc.utf8_lower(known)))
    if found.null_count:
        expected = listed(label.classes or ["0", "1"])
        advice = f"is not one of the labels {expected}; mend it, or set label.classes, aliases or regression"
        column.refuse(as_mask(found.is_null()) & ~means_no_label(given), advice)
    return np.array([*spellings.values(), np.nan])[found.fill_null(len(spellings)).to_numpy()]
