"""How the columns of a sample are written: their times, decimal marks, units and lists."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data import numbers, times
from torchtpuemb.jobs.data.column import (
    NO_VALUE,
    Column,
    as_mask,
    clean_text,
    is_list,
    is_text,
    list_lengths,
    matches,
    may_contain,
)
from torchtpuemb.jobs.drafting.notes import Notes
from torchtpuemb.jobs.drafting.sample import Sample

_ID_WORD = re.compile(
    r"(u|uu|gu|q|user|item|movie|product|customer|ad|session|device|shop|store|order)?ids?"
    r"|key|(zip|post)?code|zip|sku|token|version"
)
_TIME_WORD = re.compile(r".*(time|timestamp|date)|ts|dt|day|hour|at|epoch|created")
_DATES = [
    *(
        mark.join(order)
        for mark in "/.-"
        for order in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"))
    ),
    *("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y"),
    "%Y年%m月%d日",
]
_CLOCKS = ["%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p"]
_TIME_FORMATS = [
    times.ISO,
    *_DATES,
    *map("".join, itertools.product(_DATES, (" ", ", "), _CLOCKS)),
    *_CLOCKS,
    *("%d/%b/%Y:%H:%M:%S", "%b %d %H:%M:%S %Y", "%b %d %H:%M:%S +0000 %Y", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ"),
]
_COMPACT_TIME_FORMATS = {
    8: ["%Y%m%d", "%y%m%d%H"],
    10: ["%Y%m%d%H"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
}
_LIKE_A_TIME = (
    rf"{times.WEEKDAY}.*\d{{4}}|^\d{{8}}T\d{{6}}|^\d{{4}}年|"
    r"^(\d{1,4}[-/ ]\w{1,9}[-/ ]\d{1,4}|[A-Za-z]{3,9} \d\d?,? \d{4}|\d\d?:\d\d"
    r"|\d\d?\.\d\d?\.\d{4}|\d\d(\d\d)?\.\d\d\.\d\d)"  # not a version such as 9.1.12
)
_YEARS_1980_TO_2100 = 3.2e8, 4.1e9
_BAG_SEPARATORS = "^;, "
_MOST_STRAYS = 10


@dataclass(frozen=True)
class Hints:
    """What the user has said, where a file may be ambiguous."""

    decimal_mark: str | None = None
    day_first: bool | None = None


def is_named_as_id(name: str) -> bool:
    words = _words(name) or [""]
    return bool(_ID_WORD.fullmatch(words[-1])) or words[0] == "id" or name.endswith(":token_seq")


def holds_vectors(column: Column) -> bool:
    """Whether the texts are lists of floats of one length, as pandas, NumPy and RecBole write them."""
    if not (is_text(column.values) and may_contain(column.values, ".")):
        return False
    if not (column.name.endswith(":float_seq") or may_contain(column.values, "[")):
        return False
    lists = numbers.split_vectors(column.values).drop_null()
    return len(set(list_lengths(lists))) == 1 and numbers.plain_numbers(lists.flatten(), False) is not None


def find_spellings(sample: Sample, hints: Hints, notes: Notes, quantities: list[Column]) -> None:
    """Write into the sample's layout what it takes to read its inputs and the other `quantities`."""
    amounts = [column for column in quantities if is_text(column.values)]
    for column in sample.inputs:
        is_id = is_named_as_id(column.name)
        if not is_id and _find_time_format(column, hints, notes):
            continue
        if is_text(column.values) and not (holds_vectors(column) or _find_bag_separator(column) or is_id):
            amounts.append(column)
        elif not is_text(column.values):
            _find_infinities(column, notes)
    marks = {column.name: numbers.shown_decimal_mark(column.values) for column in amounts}
    amounts = [column for column in amounts if _is_mostly_amounts(column, marks[column.name])]
    votes = Counter(marks[column.name] for column in amounts)
    usual = hints.decimal_mark or (max(".,", key=votes.__getitem__) if votes["."] or votes[","] else None)
    sample.layout.decimal_comma = usual == ","
    for column in amounts:
        mark = marks[column.name] or hints.decimal_mark or _unshown_decimal_mark(column, usual, notes)
        if (mark == ",") != sample.layout.decimal_comma:
            sample.layout.spellings[column.name].decimal_comma = mark == ","
        _find_unit(column, notes, may_stray=all(column is not other for other in quantities))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _present(column: Column) -> pa.Array:
    return clean_text(column.texts(), NO_VALUE).drop_null()


def _strays(column: Column, texts: pa.Array, is_read: np.ndarray) -> list[str] | None:
    """The few texts that cannot be read, or None if they are not few."""
    strays = pc.unique(texts.filter(~is_read))
    is_few = len(strays) <= _MOST_STRAYS and len(strays) < len(pc.unique(texts.filter(is_read))) / 2
    return sorted(strays.to_pylist()) if is_few else None


def _take_as_missing(column: Column, strays: list[str], kind: str, notes: Notes) -> None:
    if strays:
        column.layout.spellings[column.name].missing.extend(strays)
        index = int(as_mask(pc.is_in(column.texts(), pa.array(strays))).argmax())
        remark = f"read as {kind}s, with a few other texts as missing"
        notes.add(remark, column.name, column.error(index, f"is not a {kind}"))


def _find_infinities(column: Column, notes: Notes) -> None:
    """A ratio over zero must not cost the rest of its column."""
    column = column.items()[0] if is_list(column.values) else column
    if pa.types.is_floating(column.values.type):
        is_beyond = as_mask(pc.greater(pc.abs(column.values.cast(pa.float64())), numbers.LARGEST))
        if is_beyond.any() and len(strays := pc.unique(column.texts().filter(is_beyond))) <= _MOST_STRAYS:
            _take_as_missing(column, sorted(strays.to_pylist()), "number", notes)


def _find_time_format(column: Column, hints: Hints, notes: Notes) -> bool:
    values, is_named = column.values, any(map(_TIME_WORD.fullmatch, _words(column.name)))
    if not (
        is_text(values)
        or (is_named and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)))
    ):
        return False
    if not is_named and not matches(values[:100], _LIKE_A_TIME).any() and values[:100].null_count < 100:
        return False
    texts = _present(column)
    if matches(texts, _LIKE_A_TIME).sum() > len(texts) / 2:
        candidates = _TIME_FORMATS
    elif is_named and len(texts):
        candidates = [*_COMPACT_TIME_FORMATS.get(len(texts[0].as_py()), []), *times.COUNTS]
        if not {"date", "day"} & set(_words(column.name)):  # a time of 45000 may be a duration
            candidates.remove("serial")
    else:
        return False
    some = pc.unique(texts)[: 2 * _MOST_STRAYS]
    readings = {
        form: _read_times(texts, form) for form in candidates if np.isfinite(_read_times(some, form)).any()
    }
    if not readings:
        return False
    counts = {form: np.isfinite(reading).sum() for form, reading in readings.items()}
    best = [form for form in readings if counts[form] == max(counts.values())]
    is_read = np.isfinite(readings[best[0]]) | np.isfinite(times.parse(texts, times.ISO))
    strays = [] if is_read.all() else _strays(column, texts, is_read)
    if strays is None:
        return False
    if best[0].startswith("%d") and len(best) > 1:
        differs = ~np.isclose(readings[best[0]], readings[best[1]], rtol=0, equal_nan=True)
        if differs.any() and hints.day_first is None:
            problem = "may have the day or the month first; pass --dates day-first or --dates month-first"
            raise column.error(pc.index(column.texts(), texts[differs.argmax()]).as_py(), problem)
        best = best[hints.day_first is False :]
    column.layout.spellings[column.name].time_format = best[0]
    _take_as_missing(column, strays, "time", notes)
    return True


def _read_times(texts: pa.Array, form: str) -> np.ndarray:
    """Digits alone are a time only if it is a likely one."""
    seconds = times.parse(texts, form)
    if form in _TIME_FORMATS:
        return seconds
    earliest, latest = _YEARS_1980_TO_2100
    earliest = -2.3e9 if form == "%Y%m%d" else earliest  # dates of birth
    return np.where((earliest < seconds) & (seconds < latest), seconds, np.nan)


def _find_bag_separator(column: Column) -> bool:
    if may_contain(column.values, "|"):
        return True
    for separator in _BAG_SEPARATORS:
        if may_contain(column.values, separator) and _holds_lists(column, separator):
            column.layout.spellings[column.name].bag_separator = separator
            return True
    return False


def _holds_lists(column: Column, separator: str) -> bool:
    """Whether the texts are lists of ids, and not names such as `New York`, nor amounts such as `1,200`."""
    texts = _present(column)
    if column.name.endswith(":token_seq") or matches(texts, r"^\[.*\]$").all():
        return True
    if separator == "^" and matches(texts, r"^[\w-]+(\^[\w-]+){2,}$").any():
        return True
    lists = pc.split_pattern(texts, separator)
    items, lengths = pc.utf8_trim_whitespace(lists.flatten()), pc.list_value_length(lists).to_numpy()
    if (lengths > 1).mean() < 0.05:
        return False
    if separator in "^;":
        return True
    if matches(items, r"^[1-9]\d\d$").all() and lengths.max() > 2:
        return True  # amounts would have shorter first groups, and others that start with 0
    if not is_named_as_id(column.name) and _is_mostly_amounts(
        column, numbers.shown_decimal_mark(texts), 0.95
    ):
        return False
    wholes, parts = len(pc.unique(texts)), len(pc.unique(items))
    are_codes = matches(items, r"\d").all() and (np.ptp(lengths) > 0 or lengths.min() > 2)
    return (
        are_codes
        or parts <= wholes / 2
        or (wholes > len(texts) / 2 and parts < len(items) / 2 and np.ptp(lengths) > 0)
    )


def _is_mostly_amounts(column: Column, mark: str | None, share: float = 0.5) -> bool:
    if numbers.plain_numbers(column.values, mark == ",") is not None:
        return True
    texts = pc.unique(_present(column))
    if not matches(texts, r"[0-9\x{ff10}-\x{ff19}]").any():  # the pattern of an amount is slow to compile
        return False
    if matches(texts, "^[0-9a-fA-F]{6,}$").all():  # hashes, which may look like 12345678 or 7e0ccccf
        return False
    found = numbers.amounts(texts, mark == ",").numbers
    return bool(np.isfinite(found).sum() > share * len(found))


def _unshown_decimal_mark(column: Column, usual: str | None, notes: Notes) -> str | None:
    """The mark for numbers such as 1,234, in which each point or comma is followed by three digits."""
    written = [mark for mark in ".," if may_contain(column.values, mark)]
    if len(written) != 1 or not (is_marked := matches(column.values, rf"\d[{written[0]}]\d")).any():
        return usual
    (mark,), texts = written, column.values
    other = "," if mark == "." else "."
    # Beside 987, the 3.445 is thousands: with three decimals, the first would be 987.000.
    if matches(texts, r"^\D*[1-9]\d\d\D*$").any() and (
        mark == "," or len(pc.unique(texts.filter(is_marked))) >= 20
    ):
        if other != usual and mark == ".":
            notes.add(
                "read with points between thousands; if they are decimal, pass --decimal .", column.name
            )
        return other
    if usual:
        return usual
    if mark == "," and column.layout.separator != ",":
        raise column.error(
            int(is_marked.argmax()), "may have a decimal comma or not; pass --decimal , or --decimal ."
        )
    if mark == "." and column.layout.separator == ";":
        notes.add("read with a decimal point; if it stands between thousands, pass --decimal ,", column.name)
    return "."


def _find_unit(column: Column, notes: Notes, may_stray: bool) -> None:
    decimal_comma = numbers.uses_decimal_comma(column)
    plain = numbers.plain_numbers(column.values, decimal_comma)
    if plain is not None and not (np.abs(plain) > numbers.LARGEST).any():
        return
    texts = _present(column)
    found, units = numbers.amounts(texts, decimal_comma)
    counts = Counter(unit for unit in units.to_pylist() if unit)
    unit = counts.most_common(1)[0][0] if counts else ""
    is_read = numbers.has_unit(units, unit) & (np.abs(found) <= numbers.LARGEST)
    strays = [] if is_read.all() else _strays(column, texts, is_read)
    if unit and (strays is not None or not may_stray):
        column.layout.spellings[column.name].unit = unit
    if strays is None and may_stray:
        index = pc.index(column.texts(), texts[is_read.argmin()]).as_py()
        notes.add("like numbers, but not read so", column.name, column.error(index, "is not like the others"))
    elif strays and may_stray:
        _take_as_missing(column, strays, "number", notes)
