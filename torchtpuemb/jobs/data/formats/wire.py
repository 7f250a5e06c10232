"""Protobuf's wire format, taken apart for many messages at once.

The protobuf package costs several Python calls for each feature of each row: too slow to feed a model.
"""

from typing import Any, NamedTuple

import numpy as np

from torchtpuemb import _jit

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


class Malformed(ValueError):
    """Bytes that are not the message that was expected. Its argument is the row that they are in."""


class Spans(NamedTuple):
    """Stretches of a buffer, each of which is a message or a field's value."""

    starts: np.ndarray
    stops: np.ndarray
    numbers: np.ndarray  # of the field
    parents: np.ndarray  # the index of the message that it is a field of
    rows: np.ndarray  # the index of the outermost message

    def taken(self, chosen: Any) -> "Spans":
        return Spans(*(array[chosen] for array in self))

    def numbered(self, number: int) -> "Spans":
        is_chosen = self.numbers == number
        return self if is_chosen.all() else self.taken(np.flatnonzero(is_chosen))


def fields(buffer: np.ndarray, messages: Spans) -> Spans:
    """The fields of all the messages, in order."""
    found = np.empty((4, (messages.stops - messages.starts).sum() // 2), np.int32)  # a field takes two bytes
    count = _find_fields(buffer, messages.starts, messages.stops, found)
    if count < 0:
        raise Malformed(messages.rows[-count - 1])
    starts, stops, numbers, parents = found[:, :count]
    return Spans(starts, stops, numbers, parents, messages.rows[parents])


def integers(buffer: np.ndarray, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
    """The varints that the spans hold, and the offsets at which those of each span start and the last end."""
    values = np.empty((spans.stops - spans.starts).sum(), np.int64)
    offsets = np.zeros(len(spans.starts) + 1, np.int32)
    if (failed := _read_integers(buffer, spans.starts, spans.stops, values, offsets)) >= 0:
        raise Malformed(spans.rows[failed])
    return values[: offsets[-1]], offsets


@_jit.inline
def _varint(buffer: np.ndarray, at: int, stop: int) -> tuple[int, int]:
    """The value and the position after it, which is beyond `stop` if the value does not end in time."""
    value = shift = 0
    while at < stop and shift < 64:
        byte = int(buffer[at])
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    return 0, stop + 1


@_jit.kernel
def _find_fields(buffer: np.ndarray, starts: np.ndarray, stops: np.ndarray, found: np.ndarray) -> int:
    count = 0
    for message in range(len(starts)):
        at, stop = starts[message] + 0, stops[message] + 0  # as 64-bit integers
        while at < stop:
            tag, start = _varint(buffer, at, stop)
            if tag & 7 == _SIZED:
                size, start = _varint(buffer, start, stop)
            elif tag & 7 == _VARINT:
                size = _varint(buffer, start, stop)[1] - start
            else:
                size = 8 if tag & 7 == _FIXED_64 else 4 if tag & 7 == _FIXED_32 else -1
            if tag < 8 or start > stop or not 0 <= size <= stop - start:
                return -message - 1
            at = start + size
            found[0, count], found[1, count], found[2, count], found[3, count] = start, at, tag >> 3, message
            count += 1
    return count


@_jit.kernel
def _read_integers(
    buffer: np.ndarray, starts: np.ndarray, stops: np.ndarray, values: np.ndarray, offsets: np.ndarray
) -> int:
    count = 0
    for span in range(len(starts)):
        at, stop = starts[span] + 0, stops[span] + 0
        while at < stop:
            values[count], at = _varint(buffer, at, stop)
            count += 1
        if at > stop:
            return span
        offsets[span + 1] = count
    return -1
