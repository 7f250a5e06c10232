"""A stable hash from strings, integers and feature crosses to ids.

The hash is XXH64. The `xxhash` package costs a Python call for each value, which would be most of the
time spent reading a click log, so the algorithm is compiled here to run over a whole Arrow column.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchtpuemb import _jit

if TYPE_CHECKING:
    import pyarrow as pa

_u64: Any = np.uint64  # Numba turns a mix of signed and unsigned integers into floats
_PRIME_1 = _u64(0x9E3779B185EBCA87)
_PRIME_2 = _u64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = _u64(0x165667B19E3779F9)
_PRIME_4 = _u64(0x85EBCA77C2B2AE63)
_PRIME_5 = _u64(0x27D4EB2F165667C5)


def hash_ids(*columns: Any, rows: int | None = None, seed: int = 0) -> torch.Tensor:
    """Hash values to 64-bit keys or, given `rows`, to ids from 0 to `rows - 1`.

    A value's key is the XXH64 of its bytes, started from `seed` and read as an int64. A string's bytes
    are its UTF-8. An integer's are its decimal digits, so 7 from a Parquet file and "7" from a CSV file
    agree. A missing value is the empty string. With `rows`, the id is the unsigned hash modulo `rows`.
    This definition is the same on every platform and will not change between releases.

    Several columns make a cross: each column's hash is the seed of the next, so their order matters.

    Args:
        columns: Lists, NumPy arrays, tensors or Arrow arrays of strings, bytes or integers. Their
            shapes broadcast against each other.
        rows: The number of rows of the table that the ids are for.
        seed: From 0 to 2**64 - 1. Different seeds give unrelated hashes.

    Returns:
        An int64 tensor on the CPU, in the shape of the columns.

    >>> hash_ids(["red", "green"], rows=1000)
    tensor([506, 677])
    >>> hash_ids(["red", "green"], [38, 42], rows=1000)
    tensor([247, 437])
    """
    if not columns:
        raise TypeError("hash_ids needs at least one column of values")
    if rows is not None and not 0 < operator.index(rows) <= 2**63:
        raise ValueError(f"rows must be from 1 to 2**63, got {rows}")
    if not 0 <= operator.index(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    flattened = [_flatten(column) for column in columns]
    shape = np.broadcast_shapes(*(shape for _, shape in flattened))
    hashes = np.full(shape, seed, np.uint64).reshape(-1)
    for values, own_shape in flattened:
        if own_shape != shape:
            values = values.cast("large_binary")  # repeated, they may pass 2 GiB
            values = values.take(np.broadcast_to(np.arange(len(values)).reshape(own_shape), shape).ravel())
        if len(values):
            starts, stops = (bounds.astype(np.uint64) for bounds in _bounds(values))
            _hash_each(_read_only(np.frombuffer(values.buffers()[2] or b"", np.uint8)), starts, stops, hashes)
    if rows is not None:
        hashes %= _u64(rows)
    return torch.from_numpy(hashes.view(np.int64).reshape(shape))


def _bounds(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Where each of an Arrow array's texts starts and stops in its buffer. A missing one is empty."""
    _, offsets, _ = values.buffers()
    size = 8 if "large" in str(values.type) else 4
    bounds = np.frombuffer(offsets, f"i{size}", len(values) + 1, size * values.offset)
    starts, stops = bounds[:-1], bounds[1:]
    return starts, np.where(is_present(values), stops, starts) if values.null_count else stops


def is_present(values: pa.Array) -> np.ndarray:
    """Which values are not null, in an array that has nulls. Arrow's own call costs more for a few."""
    first, skipped = divmod(values.offset, 8)
    bits = np.frombuffer(values.buffers()[0], np.uint8)[first:]
    return np.unpackbits(bits, count=skipped + len(values), bitorder="little")[skipped:].view(bool)


def _read_only(array: np.ndarray) -> np.ndarray:
    """Numba would otherwise compile the kernel again for each mix of writable and read-only buffers."""
    array.flags.writeable = False
    return array


def _flatten(column: Any) -> tuple[pa.Array, tuple[int, ...]]:
    """The text or bytes of each value of a column, and the column's shape."""
    import pyarrow as pa  # kept out of `import torchtpuemb`

    shape: tuple[int, ...]
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.Array):
        values, shape = column, (len(column),)
    else:
        if isinstance(column, torch.Tensor):
            column = column.numpy(force=True)
        array = column if isinstance(column, np.ndarray) else np.array(column, dtype=object)
        flat: Any = array.ravel()
        if array.dtype == object:
            # Python's integers can span both the signed and the unsigned range, which no Arrow type does.
            flat = [str(value) if type(value) is int else value for value in flat]
        values, shape = pa.array(flat, from_pandas=True), array.shape
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_integer(values.type):
        values = values.cast(pa.large_string())
    elif not any(kind in str(values.type).split("<")[0] for kind in ("string", "binary", "null")):
        raise TypeError(
            f"hash_ids takes strings, bytes and integers, got {values.type}; "
            "put floats in buckets first, and flatten ragged lists"
        )
    if values.type not in (pa.string(), pa.large_string()):
        values = values.cast(pa.large_binary())
    return values, shape


@_jit.inline
def _rotate(value: Any, bits: int) -> Any:
    return (value << _u64(bits)) | (value >> _u64(64 - bits))


@_jit.inline
def _round(accumulator: Any, word: Any) -> Any:
    return _rotate(accumulator + word * _PRIME_2, 31) * _PRIME_1


@_jit.inline
def _little_endian(data: np.ndarray, start: Any, size: int) -> Any:
    word = _u64(0)
    for byte in range(size):
        word |= _u64(data[start + _u64(byte)]) << _u64(8 * byte)
    return word


@_jit.inline
def _hash_stripes(data: np.ndarray, start: Any, stop: Any, seed: Any) -> Any:
    """The state after the whole 32-byte stripes from `start` to `stop`."""
    a, b, c, d = seed + _PRIME_1 + _PRIME_2, seed + _PRIME_2, seed, seed - _PRIME_1
    while start < stop:
        a = _round(a, _little_endian(data, start, 8))
        b = _round(b, _little_endian(data, start + _u64(8), 8))
        c = _round(c, _little_endian(data, start + _u64(16), 8))
        d = _round(d, _little_endian(data, start + _u64(24), 8))
        start += _u64(32)
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _round(_u64(0), lane)) * _PRIME_1 + _PRIME_4
    return state


# Never parallel: a forked DataLoader worker is killed when it enters OpenMP.
@_jit.kernel
def _hash_each(data: np.ndarray, starts: np.ndarray, stops: np.ndarray, hashes: np.ndarray) -> None:
    """Replace each seed in `hashes` by the XXH64 of `data[starts[i]:stops[i]]`."""
    for i in range(len(hashes)):
        start, stop = starts[i], stops[i]
        at = stop - (stop - start) % _u64(32)
        state = _hash_stripes(data, start, at, hashes[i]) if at > start else hashes[i] + _PRIME_5
        state += stop - start
        while at + _u64(8) <= stop:
            state = _rotate(state ^ _round(_u64(0), _little_endian(data, at, 8)), 27) * _PRIME_1 + _PRIME_4
            at += _u64(8)
        if at + _u64(4) <= stop:
            state = _rotate(state ^ (_little_endian(data, at, 4) * _PRIME_1), 23) * _PRIME_2 + _PRIME_3
            at += _u64(4)
        while at < stop:
            state = _rotate(state ^ (_u64(data[at]) * _PRIME_5), 11) * _PRIME_1
            at += _u64(1)
        state = (state ^ (state >> _u64(33))) * _PRIME_2
        state = (state ^ (state >> _u64(29))) * _PRIME_3
        hashes[i] = state ^ (state >> _u64(32))
