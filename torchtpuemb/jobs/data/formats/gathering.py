"""Stretches of a buffer, copied end to end into one array."""

import numpy as np
import pyarrow as pa

from torchtpuemb import _jit


def gather(buffer: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stretches' bytes, and the offsets at which each starts and the last one ends."""
    offsets = np.zeros(len(starts) + 1, np.int32)
    np.cumsum(stops - starts, out=offsets[1:])
    content = np.empty(offsets[-1], np.uint8)
    _copy(buffer, starts, offsets, content)
    return content, offsets


def gather_strings(buffer: np.ndarray, starts: np.ndarray, stops: np.ndarray, kind: pa.DataType) -> pa.Array:
    """The stretches as an array of binary values or, if they are known to be UTF-8, of texts."""
    content, offsets = gather(buffer, starts, stops)
    return pa.Array.from_buffers(kind, len(starts), [None, pa.py_buffer(offsets), pa.py_buffer(content)])


@_jit.kernel
def _copy(buffer: np.ndarray, starts: np.ndarray, offsets: np.ndarray, content: np.ndarray) -> None:
    # Unsigned, so that Numba does not look for negative indices.
    for stretch in range(len(starts)):
        source, target = np.uint64(starts[stretch]), np.uint64(offsets[stretch])
        for byte in range(np.uint64(offsets[stretch + 1] - offsets[stretch])):
            content[target + np.uint64(byte)] = buffer[source + np.uint64(byte)]
