"""A column as times, on the clock of the place where they were written: an offset from UTC is ignored."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data.column import NO_VALUE, Column, as_mask, clean_text, is_text, matches, try_cast
from torchtpuemb.proto.job_pb2 import Job

ISO = "iso"
# The formats that count time, with how many of their units make a second, and their count in 1970.
COUNTS = {
    "seconds": (1, 0),
    "milliseconds": (10**3, 0),
    "microseconds": (10**6, 0),
    "nanoseconds": (10**9, 0),
    "serial": (1 / 86400, 25569),
}
_ISO_DATE = r"^\d{4}-\d\d-\d\d($|[T ]\d\d:\d\d(:\d\d)?$)"
_FRACTION_AND_ZONE = r"(:\d\d)([.,]\d+)? ?(Z|UTC|GMT|[A-Z]{2,3}T|[-+]\d\d(:?\d\d)?)?$"
WEEKDAY = r"^(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? "
_YEAR = 365.25 * 86400


def is_time(values: pa.Array) -> bool:
    return (
        pa.types.is_timestamp(values.type) or pa.types.is_date(values.type) or pa.types.is_time(values.type)
    )


def seconds(column: Column) -> np.ndarray:
    """The column as seconds since 1970, with NaN where a value is missing."""
    values, written = column.scalars(), column.spelling.time_format or ISO
    if is_time(values):
        return _seconds_of(pc.local_timestamp(values) if getattr(values.type, "tz", None) else values)
    if written in COUNTS and not (is_text(values) or column.spelling.missing):
        return _counted(column.cast(values, pa.float64(), "is not a time"), written)
    texts = clean_text(column.texts(), [*NO_VALUE, *column.spelling.missing])
    found = parse(texts, written)
    if written != ISO and np.isnan(found).sum() > texts.null_count:
        found = np.where(np.isnan(found), parse(texts, ISO), found)
    problem = f"is not a time in the format {written!r}; write it so, or as in 2024-01-31 13:45"
    column.refuse(as_mask(texts.is_valid()) & np.isnan(found), problem)
    return found


def parse(texts: pa.Array, written: str) -> np.ndarray:
    """Seconds since 1970, with NaN where a text is not a time in this format."""
    if written in COUNTS:
        counts = pc.if_else(matches(texts, r"^-?\d{1,19}(\.\d+)?(e\+\d\d)?$"), texts, None)
        return _counted(counts.cast(pa.float64()), written)
    texts = pc.replace_substring_regex(texts, _FRACTION_AND_ZONE, r"\1")
    if written != ISO:
        texts = (
            pc.replace_substring_regex(texts, WEEKDAY, "")
            if "%b" in written and "%a" not in written.lower()
            else texts
        )
        found = _seconds_of(pc.strptime(texts, written, "s", error_is_null=True))
        return np.where(found > -1000 * _YEAR, found, np.nan)  # strptime takes 24 for a year, too
    return _parse_iso(pc.if_else(matches(texts, _ISO_DATE), texts, None))


def _parse_iso(texts: pa.Array) -> np.ndarray:
    if (stamps := try_cast(texts, pa.timestamp("s"))) is not None:
        return _seconds_of(stamps)
    # Arrow does not say which days do not exist, so halve the different texts until they stand alone.
    distinct = pc.unique(texts)
    if len(distinct) == 1:
        return np.full(len(texts), np.nan)
    halves = distinct[: len(distinct) // 2], distinct[len(distinct) // 2 :]
    return np.concatenate(list(map(_parse_iso, halves)))[pc.index_in(texts, distinct).to_numpy()]


def calendar_part(since_1970: np.ndarray, part: int) -> np.ndarray:
    """The hour, weekday or month of each time, counted from 0. NaN stays NaN."""
    if part == Job.Embedding.HOUR:
        return since_1970 // 3600 % 24
    if part == Job.Embedding.WEEKDAY:
        return (since_1970 // 86400 + 3) % 7  # 1970 began on a Thursday
    days = np.nan_to_num(since_1970 // 86400).clip(-1e9, 1e9).astype(np.int64).astype("datetime64[D]")
    return np.where(np.isnan(since_1970), np.nan, days.astype("datetime64[M]").astype(np.int64) % 12)


def _counted(counts: pa.Array, written: str) -> np.ndarray:
    per_second, in_1970 = COUNTS[written]
    return np.round((counts.to_numpy(zero_copy_only=False) - in_1970) / per_second, 3)


def _seconds_of(stamps: pa.Array) -> np.ndarray:
    if pa.types.is_time(stamps.type):
        stamps = stamps.cast(pa.time64("ns")).view(pa.timestamp("ns"))
    whole = stamps.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    return whole.cast(pa.float64()).to_numpy(zero_copy_only=False)
