"""Read one column of a chunk as numbers, ids, bags or labels, or say exactly which value is wrong."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data.files import Chunk, clean, clean_text
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.jobs.job.spec import MISSING_ID
from torchtpuemb.proto.job_pb2 import Job

# These can only mean "missing" in a column of numbers. Among ids, NA may be Namibia.
NOT_A_NUMBER = ("NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N", "?")
_LARGEST = float(np.finfo(np.float32).max)
BINARY_CLASSES = {"0": 0, "1": 1, "false": 0, "true": 1}


def numbers(chunk: Chunk, column: str) -> np.ndarray:
    """The column as float64, with NaN where a value is missing."""
    if column in chunk.parsed:  # it is both a number and a bucket
        return chunk.parsed[column]
    advice = "is not a number such as 1234.5; if it means no value, add it to input.missing (--missing)"
    values = _cast(chunk, column, pa.float64(), advice).to_numpy(zero_copy_only=False)
    _refuse(chunk, column, np.abs(values) > _LARGEST, "is too large for a float32")
    chunk.parsed[column] = values
    return values


def row_numbers(chunk: Chunk, column: str, rows: int) -> np.ndarray:
    """The column as ids of a table with `rows` rows, with `MISSING_ID` where a value is missing."""
    advice = f"is not a row number from 0 to {rows - 1}; raise the embedding's rows, or use ids: HASHED"
    values = _cast(chunk, column, pa.int64(), advice)
    _refuse(chunk, column, pc.or_(pc.less(values, 0), pc.greater_equal(values, rows)), advice)
    return values.fill_null(MISSING_ID).to_numpy()


def texts(chunk: Chunk, column: str) -> pa.Array:
    return _without_zero_fractions(_scalars(chunk, column).cast(pa.string()))


def hashable(chunk: Chunk, column: str) -> pa.Array:
    """The column as strings, bytes or integers that hash as the same values in a text file would."""
    values = _scalars(chunk, column)
    if pa.types.is_floating(values.type):
        floats = values.to_numpy(zero_copy_only=False)
        exact = (floats == np.round(floats)) & (np.abs(floats) <= 2.0 ** (np.finfo(floats.dtype).nmant + 1))
        problem = "is a float that holds no exact id; store ids as integers or text, or use ids: BUCKETS"
        _refuse(chunk, column, ~exact & ~np.isnan(floats), problem)
        return pa.array(floats, from_pandas=True).cast(pa.int64())
    return values if "binary" in str(values.type) else texts(chunk, column)


def bags(chunk: Chunk, column: str, layout: Job.Input) -> tuple[Chunk, np.ndarray]:
    """A chunk with one row for each id in the column's lists, and the offsets at which the bags start."""
    lists = chunk.columns[column]
    if not is_list(lists):
        lists = pc.split_pattern(hashable(chunk, column).cast(pa.string()), layout.bag_separator or "|")
    owners = np.repeat(np.arange(len(chunk)), pc.list_value_length(lists).fill_null(0).to_numpy())
    items = clean(lists.flatten(), layout.missing)
    present = ~items.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    owners = owners[present]
    flat = replace(chunk, row_numbers=chunk.row_numbers[owners], columns={column: items.filter(present)})
    return flat, np.searchsorted(owners, np.arange(len(chunk) + 1))


def labels(chunk: Chunk, label: Job.Label) -> np.ndarray:
    """Each row's quantity, or the number of its class, as float32."""
    column = label.column
    if label.regression:
        values = numbers(chunk, column)
        _refuse(chunk, column, np.isnan(values), "is not a label; every row needs one")
        return values.astype(np.float32)
    spellings = {name: number for number, name in enumerate(label.classes)} or dict(BINARY_CLASSES)
    spellings |= {alias: spellings[name] for alias, name in label.aliases.items()}
    given, known = texts(chunk, column), _without_zero_fractions(pa.array(spellings))
    found = pc.coalesce(pc.index_in(given, known), pc.index_in(pc.utf8_lower(given), pc.utf8_lower(known)))
    expected = listed(label.classes or ["0", "1"])
    advice = f"is not one of the labels {expected}; mend it, or set label.classes, aliases or regression"
    _refuse(chunk, column, found.is_null(), advice)
    return np.array(list(spellings.values()), np.float32)[found.to_numpy()]


def is_list(values: pa.Array) -> bool:
    return isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")


def _scalars(chunk: Chunk, column: str) -> pa.Array:
    values = chunk.columns[column]
    if pa.types.is_nested(values.type):
        raise JobError(
            f"{chunk.path}, column {column!r}: it holds {values.type}, not single values; "
            "a list of ids can be used in an embedding with bags: true"
        )
    return values


def _without_zero_fractions(values: pa.Array) -> pa.Array:
    """7 for 7.0: pandas turns a column of integers into floats as soon as one is missing."""
    if b"." not in bytes(values.buffers()[2] or b""):  # far quicker than the regular expression
        return values
    return pc.replace_substring_regex(values, r"^(-?\d+)\.0+$", r"\1")


def _refuse(chunk: Chunk, column: str, wrong: np.ndarray | pa.Array, problem: str) -> None:
    index = pc.index(pa.array(wrong), True).as_py()
    if index >= 0:
        raise _bad_value(chunk, column, index, problem)


def _bad_value(chunk: Chunk, column: str, index: int, problem: str) -> JobError:
    value = chunk.columns[column][index].as_py()
    return chunk.error(index, column, f"{'a missing value' if value is None else repr(value)[:60]} {problem}")


def _cast(chunk: Chunk, column: str, target: pa.DataType, problem: str) -> pa.Array:
    def converted(values: pa.Array) -> pa.Array | None:
        try:
            # A large integer may round on its way to a float, but a fraction is not an id.
            return values.cast(target, safe=pa.types.is_integer(target))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None

    values = _scalars(chunk, column)
    result = converted(values)
    if result is None and values.type == pa.string():
        values = clean_text(_without_zero_fractions(values), NOT_A_NUMBER)
        result = converted(values)
    if result is None:
        # Arrow does not say which value it failed on.
        index = bisect.bisect(range(len(values)), False, key=lambda i: converted(values[: i + 1]) is None)
        raise _bad_value(chunk, column, index, problem)
    return result
