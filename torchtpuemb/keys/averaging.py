"""What arithmetic between copies of a keyed table does to the rows whose keys differ.

Weight averaging, by torch, by Lightning or by hand, is a weighted sum of a table and of older copies of it.
A copy lacks the keys that came since, so its rows for them are unused or another key's. The sum takes the
newest keys, and is computed as if such a key had always had the row that it has now.

To do that without knowing the formula, each tensor carries its *gain*: the sum of the weights in it so far,
which is 1 for a table and 0.9 for `0.9 * table`. It is found by running each operation on the gains.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.keys.map import SavedMap
from torchtpuemb.storage.proxy import functions
from torchtpuemb.storage.view import span_of


def _in_every_form(*names: str) -> set[Any]:
    return functions(
        *(f"{start}{name}{end}" for name in names for start in ("", "_foreach_") for end in ("", "_"))
    )


SCALINGS = _in_every_form("mul", "div", "neg")
SUMS = _in_every_form("add", "sub", "lerp")
_DIFFERENCES = functions("sub", "_foreach_sub")


class Newcomers(NamedTuple):
    """Rows that some terms of a sum have no key for, and their values in the table."""

    rows: np.ndarray
    values: Tensor


class Term(NamedTuple):
    """A tensor in a weighted sum of copies of a keyed table."""

    tensor: Tensor
    saved: SavedMap
    gain: float = 1.0
    newcomers: Newcomers | None = None  # if its values in those rows are still those of plain arithmetic


def gain_of(function: Callable[..., Any], args: Any, kwargs: Any, terms: Sequence[Term]) -> float | None:
    """The gain of an operation's result, or None if it involves other tensors than `terms` and numbers."""
    gains = {id(term.tensor): term.gain for term in terms}
    if any(
        id(one) not in gains and one.numel() != 1
        for one in _torch.tree_leaves((args, kwargs))
        if isinstance(one, Tensor)
    ):
        return None

    def probe(tensor: Tensor) -> Tensor:
        return torch.tensor(
            gains[id(tensor)] if id(tensor) in gains else tensor.item(), dtype=torch.float64, device="cpu"
        )

    args, kwargs = _torch.tree_map_only(Tensor, probe, (args, kwargs))
    result = function(*args, **kwargs)
    return float(_torch.tree_leaves(args if result is None else result)[0])


def newest_of(terms: Sequence[Term]) -> Term:
    return max(terms, key=lambda term: (term.saved.totals.admissions, abs(term.gain)))


def are_related(terms: Sequence[Term]) -> bool:
    """Whether all could be of one table at different times."""
    return all(newest_of(terms).saved.can_follow(term.saved) for term in terms)


def newcomers_of(terms: Sequence[Term]) -> Newcomers | None:
    """The rows of a sum of related terms that plain arithmetic would get wrong."""
    newest = newest_of(terms)
    known = [term.newcomers for term in terms if term.newcomers]
    rows = np.unique(
        np.concatenate([*(newest.saved.rows_unlike(t.saved) for t in terms), *(k.rows for k in known)])
    )
    if not len(rows):
        return None
    values = span_of(newest.tensor).read(rows) / newest.gain
    for earlier in known:
        values[np.searchsorted(rows, earlier.rows)] = earlier.values.to(values.dtype)
    return Newcomers(rows, values)


def stays_plain(function: Any, terms: Sequence[Term]) -> bool:
    """Whether an operation is the difference of two copies, which people also take just to look at."""
    return function in _DIFFERENCES and not any(term.newcomers for term in terms)
