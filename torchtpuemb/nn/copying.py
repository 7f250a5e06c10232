"""Deep copies of a user's modules, whatever their attributes hold."""

import copy
import itertools
from collections import ChainMap
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn


def stand_ins(model: nn.Module, memo: dict[int, Any], left_out: Collection[str] = ()) -> dict[int, Any]:
    """Entries for a memo of `deepcopy`, for what it cannot copy among the attributes of `model`'s modules.

    A computed tensor is detached. Anything else, such as a lock or an open file, is shared with the copy.

    Args:
        left_out: The names of attributes that will not be copied.
    """
    found: dict[int, Any] = {}
    buffers = (buffer for buffer in model.buffers() if buffer.is_leaf)
    known = memo | {id(part): part for part in itertools.chain(model.modules(), model.parameters(), buffers)}

    def visit(value: Any) -> None:
        try:
            copy.deepcopy(value, ChainMap({}, known))  # type: ignore[arg-type]
        except Exception:
            known[id(value)] = value  # it may contain itself
            if isinstance(value, dict | list | tuple):
                for item in itertools.chain(*value.items()) if isinstance(value, dict) else value:
                    visit(item)
            else:
                found[id(value)] = value.detach().to("cpu", copy=True) if type(value) is Tensor else value

    for module in model.modules():
        for name, value in vars(module).items():
            if name not in left_out:
                visit(value)
    return found
