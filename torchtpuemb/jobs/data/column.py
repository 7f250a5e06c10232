"""A column of values that knows where each came from, so that an error can name the file and the row."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtpuemb.hashing import is_present
from torchtpuemb.jobs.errors import JobError
from torchtpuemb.proto.job_pb2 import Job

FEW_VALUES = 64  # enough to refuse most columns of the wrong kind
# These can only mean "missing" among numbers and times. Among ids, NA may be Namibia.
NO_VALUE = (
    *("NA", "N/A", "n/a", "NaN", "nan", "NaT", "<NA>", "null", "NULL", "None", "\\N", "?"),
    *("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"),
)
_PLAIN = Job.Input.Spelling()
_NO_TEXT = pa.scalar(None, pa.string())


@dataclass
class Column:
    """One column of some rows. Its texts have no spaces around them, and a missing value is null."""

    name: str
    values: pa.Array
    layout: Job.Input
    where: Callable[[int], str]  # the file and row of the value at an index
    numbers: np.ndarray | None = field(default=None, init=False)  # kept, as several features may read them

    def __len__(self) -> int:
        return len(self.values)

    @property
    def spelling(self) -> Job.Input.Spelling:
        return self.layout.spellings.get(self.name, _PLAIN)

    def holding(self, values: pa.Array) -> "Column":
        """The column with another value for each row."""
        return Column(self.name, values, self.layout, self.where)

    def taken(self, indices: np.ndarray) -> "Column":
        return Column(self.name, self.values.take(indices), self.layout, lambda i: self.where(indices[i]))

    def error(self, index: int, problem: str) -> JobError:
        value = self.values[index].as_py()
        shown = "a missing value" if value is None else repr(value)[:60]
        return JobError(f"{self.where(index)}, column {self.name!r}: {shown} {problem}")

    def refuse(self, wrong: np.ndarray | pa.Array, problem: str) -> None:
        """Raise an error about the first value that is `wrong`, if there is one."""
        if (wrong := as_mask(wrong)).any():
            raise self.error(int(wrong.argmax()), problem)

    def scalars(self) -> pa.Array:
        """One value for each row. A list of one is that value, since a `tf.train.Example` has only lists."""
        values = self.values
        if is_list(values):
            lengths = list_lengths(values)
            self.refuse(
                lengths > 1, "is a list, which needs an embedding with bags: true, or a numeric width"
            )
            values = values.flatten()
            if len(values) < len(self):
                values = values.take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
        if pa.types.is_nested(values.type):
            raise JobError(
                f"{self.where(0)}, column {self.name!r}: it holds {values.type}, not single values"
            )
        return values

    def texts(self) -> pa.Array:
        if pa.types.is_floating((values := self.scalars()).type):
            return _number_texts(values)
        return without_zero_fractions(self.cast(values, pa.string(), "is not UTF-8 text"))

    def items(self) -> tuple["Column", np.ndarray]:
        """The values of all the column's lists, and the offsets at which each starts and the last ends."""
        lists = self.values
        if lists.null_count:  # a null may still span values
            offsets = np.append(0, list_lengths(lists).cumsum())
        else:
            offsets = lists.offsets.to_numpy() - np.int64(lists.offsets[0].as_py())

        def where(index: int) -> str:
            return self.where(int(np.searchsorted(offsets, index, "right")) - 1)

        return Column(self.name, lists.flatten(), self.layout, where), offsets

    def cast(self, values: pa.Array, target: pa.DataType, problem: str) -> pa.Array:
        """`values`, one for each row, as the `target` type."""
        result = try_cast(values, target)
        if result is None:  # Arrow does not say which value it failed on
            indices = range(len(values) - 1)
            first = bisect.bisect(indices, False, key=lambda i: try_cast(values[: i + 1], target) is None)
            raise self.error(first, problem)
        return result


def try_cast(values: pa.Array, target: pa.DataType) -> pa.Array | None:
    if values.type == target:
        return values
    # Arrow goes on after a text that it cannot read, and takes long over each.
    if len(values) > FEW_VALUES and is_text(values) and try_cast(values[:FEW_VALUES], target) is None:
        return None
    try:
        # A large integer may round on its way to a float, but a fraction is not an id.
        return values.cast(target, safe=not pa.types.is_floating(target))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def clean(values: pa.Array, layout: Job.Input) -> pa.Array:
    """Values of any type in the few that a column holds, with nulls where a text file would have them."""
    if isinstance(values, pa.ExtensionArray):  # such as a tensor or a UUID
        values = values.storage
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_map(values.type):
        return _lists(values, pa.StructArray.from_arrays([values.keys, values.items], ["id", "weight"]))
    if isinstance(values.type, pa.LargeListType | pa.FixedSizeListType):
        values = values.cast(pa.list_(values.type.value_type))
    if is_list(values):
        items = values.values
        return values if (cleaned := clean(items, layout)) is items else _lists(values, cleaned)
    if values.type in (pa.string(), pa.large_string(), pa.string_view()):
        values = values if is_text(values) else values.cast(pa.string())
        if layout.compose_accents and _bytes_of(values).min(initial=0) < 0:  # not all ASCII
            values = pc.utf8_normalize(values, "NFC")
        return clean_text(values, layout.missing)
    if layout.missing and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        texts = pa.array([text.removesuffix(".0") for text in layout.missing])  # -1.0 is printed as -1
        return pc.if_else(pc.is_in(_number_texts(values), texts), None, values)
    return values


def _number_texts(numbers: pa.Array) -> pa.Array:
    """With all the digits of an integer that pandas has made a float, where Arrow would print 2e+13."""
    texts = numbers.cast(pa.string())
    if not may_contain(texts, "+"):
        return texts
    floats = numbers.to_numpy(zero_copy_only=False)
    is_whole = is_exact_integer(floats)
    return pc.if_else(
        is_whole, pa.array(np.where(is_whole, floats, 0).astype(np.int64)).cast(pa.string()), texts
    )


def is_exact_integer(floats: np.ndarray) -> np.ndarray:
    """Which are whole, and too small to have been rounded from another integer."""
    return (floats == np.round(floats)) & (np.abs(floats) <= 2.0 ** (np.finfo(floats.dtype).nmant + 1))


def _lists(like: pa.Array, items: pa.Array) -> pa.Array:
    offsets = pa.array(like.offsets.to_numpy())  # Arrow takes a mask only with offsets that are no slice
    return pa.ListArray.from_arrays(offsets, items, mask=like.is_null())


def clean_text(values: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Strip the spaces around each text, and make the empty and the `missing` ones null."""
    if not is_printable_ascii(values):
        values = pc.utf8_trim_whitespace(values)
    elif not missing and not _has_empty(values):
        return values
    return pc.if_else(pc.is_in(values, pa.array(["", *missing], values.type)), _NO_TEXT, values)


def _has_empty(texts: pa.Array) -> bool:
    is_empty = (offsets := _offsets_of(texts))[1:] == offsets[:-1]
    return bool((is_empty & is_present(texts) if texts.null_count else is_empty).any())


def is_printable_ascii(texts: pa.Array) -> bool:
    """Whether there is no space either. So it is with most columns of a click log, and one pass tells."""
    return bool(_bytes_of(texts).min(initial=127) > ord(" "))


def may_contain(texts: pa.Array, character: str) -> bool:
    """Whether the ASCII character is among the texts' bytes. It is far quicker than a regular expression."""
    return bool((_bytes_of(texts) == ord(character)).any())


def _offsets_of(texts: pa.Array) -> np.ndarray:
    if not len(texts):
        return np.zeros(1, np.int32)
    return np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)


def _bytes_of(texts: pa.Array) -> np.ndarray:
    if not len(texts):
        return np.empty(0, np.int8)
    offsets = _offsets_of(texts)
    return np.frombuffer(texts.buffers()[2] or b"", np.int8)[offsets[0] : offsets[-1]]


def without_zero_fractions(texts: pa.Array) -> pa.Array:
    """7 for 7.0: pandas turns a column of integers into floats as soon as one is missing."""
    return pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1") if may_contain(texts, ".") else texts


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type)


def is_list(values: pa.Array) -> bool:
    return pa.types.is_list(values.type)


def list_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def as_mask(flags: np.ndarray | pa.Array) -> np.ndarray:
    """Flags as a NumPy array, with False for null."""
    return flags if isinstance(flags, np.ndarray) else flags.fill_null(False).to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return as_mask(pc.match_substring_regex(texts, pattern))
