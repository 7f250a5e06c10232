import numpy as np
import pytest
import torch

from torchtpuemb._recycling import Recycler

SHAPE = (1000, 100)
HOLDERS = {
    "itself": lambda array: array,
    "a slice": lambda array: array[3:5, 1:],
    "a tensor": lambda array: torch.from_numpy(array[7]),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_is_used_again_only_when_nothing_can_read_it(hold):
    recycler = Recycler(most_kept=4)
    (array := recycler.empty(SHAPE, np.int32)).fill(1)
    address, held = array.ctypes.data, hold(array)
    del array
    (other := recycler.empty(SHAPE, np.int32)).fill(2)
    assert (held == 1).all()
    del held
    assert recycler.empty(SHAPE, np.float32).ctypes.data == address != other.ctypes.data


@pytest.mark.parametrize("limits", [{"most_kept": 2}, {"most_kept": 9, "most_bytes": 1_000_000}])
def test_what_is_kept_is_limited(limits):
    recycler = Recycler(**limits)
    [recycler.empty(SHAPE, np.int32) for _ in range(6)]
    assert len(recycler._free) == 2
