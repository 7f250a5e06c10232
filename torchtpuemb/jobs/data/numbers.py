"""A column as numbers: plain ones, amounts with a unit or thousands separators, times, and vectors."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.jobs.data import times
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
    try_cast,
)

LARGEST = float(np.finfo(np.float32).max)
_CURRENCY = (
    r"[A-Z]{0,2}\p{Sc}|kr\.?|Rs\.?|Rp\.?|AED|AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|HUF|IDR|INR|JPY|KRW|MXN"
    r"|NOK|NZD|PLN|RUB|SEK|SGD|USD|ZAR"
)
_AMOUNT = (
    rf"^(?P<sign>[-+]?)(?P<before>{_CURRENCY})? *(?P<late_sign>-?)"
    r"(?P<digits>\d(?:[\d.,' ]*\d)?\.?|[.,]\d+)(?P<exponent>[eE][-+]?\d+)?"
    r" ?(?P<after>(?:sq\.? )?[\pL\p{Sc}%°][\pL\p{Sc}°/.]{0,11}[23]?)?$"
)
_ASCII_AMOUNT = _AMOUNT.replace(r"\pL", "A-Za-z")  # the letters of all scripts take long to compile


class Amounts(NamedTuple):
    """Texts taken apart. Where one is no amount, its number is NaN and its unit null."""

    numbers: np.ndarray
    units: pa.Array


def numbers(column: Column) -> np.ndarray:
    """The column as float64, with NaN where a value is missing."""
    if column.numbers is None:
        values = column.scalars()
        if column.spelling.time_format or times.is_time(values):
            found = times.seconds(column)
        elif is_text(values):
            found = _from_texts(column, values)
        elif pa.types.is_integer(values.type):
            found = values.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
        elif pa.types.is_duration(values.type):
            found = values.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
        else:
            if column.spelling.missing and pa.types.is_floating(values.type):
                is_listed = pc.is_in(column.texts(), pa.array(column.spelling.missing))
                values = pc.if_else(is_listed, None, values)
            found = column.cast(values, pa.float64(), "is not a number").to_numpy(zero_copy_only=False)
        column.refuse(np.abs(found) > LARGEST, "is too large for a float32")
        column.numbers = found
    return column.numbers


def vectors(column: Column, width: int) -> np.ndarray:
    """A column of lists as `[rows, width]` numbers. A missing or empty list is all NaN."""
    result, problem = np.full((len(column), width), np.nan), f"is not a list of {width} numbers"
    if is_written := is_text(column.values):
        column = column.holding(split_vectors(column.values))
    if not is_list(column.values):
        column.refuse(pc.invert(column.values.is_null(nan_is_null=True)), problem)
        return result
    lengths = list_lengths(column.values)
    column.refuse((lengths != 0) & (lengths != width), problem)
    items = column.items()[0]
    if is_written:  # by a program, so with a decimal point whatever the other columns have
        items = items.holding(items.cast(items.values, pa.float64(), "is not a number"))
    result[lengths > 0] = numbers(items).reshape(-1, width)
    return result


def split_vectors(texts: pa.Array) -> pa.Array:
    """Texts such as `[0.5, 1.5]` or `0.5 1.5` as lists of texts."""
    inside = clean_text(pc.utf8_trim(texts, "[]"), NO_VALUE)
    return pc.ascii_split_whitespace(pc.replace_substring(inside, ",", " "))


def has_unit(units: pa.Array, unit: str) -> np.ndarray:
    """Which amounts are bare or in this unit. `1 year` goes with `2 years`, but `m` is not `ms`."""
    singular = unit.removesuffix("s")
    forms = [singular, f"{singular}s"] if len(singular) > 1 else []
    return as_mask(pc.is_in(units, pa.array(["", unit, *forms])))


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def uses_decimal_comma(column: Column) -> bool:
    spelling = column.spelling
    return spelling.decimal_comma if spelling.HasField("decimal_comma") else column.layout.decimal_comma


def shown_decimal_mark(texts: pa.Array) -> str | None:
    """The decimal mark that numbers give away, as 1,5 and 1,234,567 do and 1,234 does not."""
    votes = {".": 0, ",": 0}
    for mark, other in (".,", ",."):
        if may_contain(texts, mark):
            decimal = (
                rf"[{mark}](\d\d?|\d{{4,}})(\D*$|[eE])"  # not three digits after it
                rf"|(^|[^\d.,])(0|\d{{4,}})?[{mark}]\d"  # no group of thousands before it
                rf"|\d[{other}' ]\d+[{mark}]\d"  # after another mark
            )
            votes[mark] += matches(texts, decimal).sum()
            votes[other] += matches(texts, rf"[{mark}]\d{{3}}[{mark}]\d{{3}}").sum()
    return None if votes["."] == votes[","] else max(votes, key=lambda mark: votes[mark])


def plain_numbers(texts: pa.Array, decimal_comma: bool) -> np.ndarray | None:
    """The quick way, for texts that are all bare numbers or null."""
    if decimal_comma and may_contain(texts, "."):
        return None
    texts = pc.replace_substring(texts, ",", ".") if decimal_comma else texts
    found = try_cast(texts, pa.float64())
    return None if found is None else found.to_numpy(zero_copy_only=False)


def amounts(texts: pa.Array, decimal_comma: bool) -> Amounts:
    """Read texts such as `$1,200.50`, `3 445,5 kg` and, as accountants write negative ones, `(12)`."""
    if not (is_ascii := pc.all(pc.string_is_ascii(texts)).as_py()):
        # NFKC makes ordinary ones of wide digits and of spaces that do not break.
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\N{MINUS SIGN}", "-")
        texts = pc.replace_substring(texts, "\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if may_contain(texts, "("):
        texts = pc.replace_substring_regex(texts, rf"^({_CURRENCY})? *\((.*)\)$", r"-\1\2")
    if may_contain(texts, "-"):  # accountants' zero, and a sign after the digits
        texts = pc.replace_substring_regex(texts, rf"^({_CURRENCY}) *-$|^- *({_CURRENCY})$", r"\1\2 0")
        texts = pc.replace_substring_regex(texts, r"^([^-]*\d)-$", r"-\1")
    pattern = _ASCII_AMOUNT if is_ascii else _AMOUNT
    sign, before, late_sign, digits, exponent, after = pc.extract_regex(texts, pattern).flatten()
    mark, groups = (",", "[.' ]") if decimal_comma else (".", "[,' ]")
    # Groups of two before the last are India's.
    is_sound = matches(
        digits, rf"^(\d*|[1-9]\d{{0,2}}(({groups}\d{{3}})*|(,\d\d)+){groups}\d{{3}})([{mark}]\d*)?$"
    )
    digits = pc.replace_substring(pc.replace_substring_regex(digits, groups, ""), mark, ".")
    plain = pc.if_else(is_sound, pc.binary_join_element_wise(digits, exponent, ""), None)
    sizes = plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_negative = as_mask(pc.or_(pc.equal(sign, "-"), pc.equal(late_sign, "-")))
    units = pc.if_else(is_sound, pc.binary_join_element_wise(before, after, ""), None)
    return Amounts(np.where(is_negative, -sizes, sizes), units)


def _from_texts(column: Column, texts: pa.Array) -> np.ndarray:
    spelling, decimal_comma = column.spelling, uses_decimal_comma(column)
    if not (spelling.unit or spelling.missing) and (found := plain_numbers(texts, decimal_comma)) is not None:
        return found
    texts = clean_text(texts, [*NO_VALUE, *spelling.missing])
    if not spelling.unit and (found := plain_numbers(texts, decimal_comma)) is not None:
        return found
    found, units = amounts(texts, decimal_comma)
    is_read = has_unit(units, spelling.unit)
    example = f"{'1234,5' if decimal_comma else '1234.5'} {spelling.unit}".strip()
    advice = f"is not a number such as {example}; if it means no value, add it to input.missing (--missing)"
    column.refuse(as_mask(texts.is_valid()) & ~is_read, advice)
    return found
