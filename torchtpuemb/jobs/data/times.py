"""A column as times, on the clock of the place where they were written: an offset from UTC is ignored."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data.column import NO_VALUE, Column, as_mask, clean_text, is_text, matches, try_cast
from torchtpuemb.proto.job_pb2 import Job

ISO = "iso"
PER_SECOND = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_ISO_DATE = r"^\d{4}-\d\d-\d\d($|[T ]\d\d:\d\d(:\d\d)?$)"
_FRACTION_AND_ZONE = r"(:\d\d)([.,]\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)?$"
_YEAR = 365.25 * 86400


def is_time(values: pa.Array) -> bool:
    return pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)


def seconds(column: Column) -> np.ndarray:
    """The column as seconds since 1970, with NaN where a value is missing."""
    values, written = column.scalars(), column.spelling.time_format or ISO
    if is_time(values):
        return _seconds_of(pc.local_timestamp(values) if getattr(values.type, "tz", None) else values)
    if written in PER_SECOND and not is_text(values):
        counts = column.cast(values, pa.float64(), "is not a time")
        return counts.to_numpy(zero_copy_only=False) / PER_SECOND[written]
    texts = clean_text(column.texts(), [*NO_VALUE, *column.spelling.missing])
    found = parse(texts, written)
    if written != ISO and np.isnan(found).sum() > texts.null_count:
        found = np.where(np.isnan(found), parse(texts, ISO), found)
    problem = f"is not a time in the format {written!r}; mend it, or the time_format in input.spellings"
    column.refuse(as_mask(texts.is_valid()) & np.isnan(found), problem)
    return found


def parse(texts: pa.Array, written: str) -> np.ndarray:
    """Seconds since 1970, with NaN where a text is not a time in this format."""
    if written in PER_SECOND:
        counts = pc.if_else(matches(texts, r"^-?\d{1,19}(\.\d+)?$"), texts, None).cast(pa.float64())
        return counts.to_numpy(zero_copy_only=False) / PER_SECOND[written]
    texts = pc.replace_substring_regex(texts, _FRACTION_AND_ZONE, r"\1")
    if written != ISO:
        found = _seconds_of(pc.strptime(texts, written, "s", error_is_null=True))
        return np.where(found > -1000 * _YEAR, found, np.nan)  # strptime takes 24 for a year, too
    texts = pc.if_else(matches(texts, _ISO_DATE), texts, None)
    if (stamps := try_cast(texts, pa.timestamp("s"))) is not None:
        return _seconds_of(stamps)
    if len(texts) == 1:  # a day that does not exist
        return np.array([np.nan])
    return np.concatenate([parse(half, ISO) for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :])])


def calendar_part(since_1970: np.ndarray, part: int) -> np.ndarray:
    """The hour, weekday or month of each time, counted from 0. NaN stays NaN."""
    if part == Job.Embedding.HOUR:
        return since_1970 // 3600 % 24
    if part == Job.Embedding.WEEKDAY:
        return (since_1970 // 86400 + 3) % 7  # 1970 began on a Thursday
    days = np.nan_to_num(since_1970 // 86400).clip(-1e9, 1e9).astype(np.int64).astype("datetime64[D]")
    return np.where(np.isnan(since_1970), np.nan, days.astype("datetime64[M]").astype(np.int64) % 12)


def _seconds_of(stamps: pa.Array) -> np.ndarray:
    whole = stamps.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    return whole.cast(pa.float64()).to_numpy(zero_copy_only=False)
