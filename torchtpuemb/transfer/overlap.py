"""A load's values that lie in the memory which it writes, such as a table's own `weight`."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from torchtpuemb.init import Array
from torchtpuemb.storage.view import span_of


class Overwritten:
    """The host memory of all the weights and slots that one load writes."""

    def __init__(self, targets: Iterable[Tensor]) -> None:
        self._starts, self._stops = np.array([*map(_addresses, targets)], np.uint64).reshape(-1, 2).T

    def kept_apart(self, values: Array) -> Array:
        """`values`, or a copy if the load could change them before it has read them."""
        start, stop = _addresses(values)
        if not ((self._starts < stop) & (start < self._stops)).any():
            return values
        return values.clone() if isinstance(values, Tensor) else values.copy()


def _addresses(values: Array) -> tuple[int, int]:
    """The range of the host's memory that they lie in. It is empty if they are on a device."""
    if not len(values):
        return 0, 0
    if isinstance(values, Tensor):
        stack, number = span_of(values)
        if not stack.runtime.is_host:
            return 0, 0
        values = stack.stored(number).numpy(force=True)
    return byte_bounds(values)
