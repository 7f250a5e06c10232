"""One table's share of a sparse gradient, and the dense value that may replace it."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.gradient.sparse import RowValues, SparseGradient

_NO_DENSE_FORM = (
    "the gradient of a sharded table has no dense form. Train the table with te.optim, and wrap the model "
    "with te.distributed_data_parallel; scaling, clipping, norms and checks for finite values work on it"
)


class TableGradient:
    """The gradient of one table of a row space. A `RowGradient` and its detached aliases share one.

    It is `sparse`, or zero if that is None, until something asks for `densified()`. From then on it is
    `dense`, which may be changed, and `sparse` only says which rows were looked up.

    The replicas of a table under DDP must all update the same rows, but DDP passes nothing between them
    except the sum of their dense values. So where there are several processes, rows that were not looked up
    hold -0: a sum is -0 only if all of its terms are.
    """

    __slots__ = ("dense", "is_magnitude", "space", "sparse", "table")

    def __init__(self, space: RowSpace, table: int, sparse: SparseGradient | None) -> None:
        self.space, self.table, self.sparse = space, table, sparse
        self.dense: Tensor | None = None
        self.is_magnitude = False  # whether it is known to have no negative value

    def copy(self) -> "TableGradient":
        twin = TableGradient(self.space, self.table, self.sparse)
        twin.dense, twin.is_magnitude = None if self.dense is None else self.dense.clone(), self.is_magnitude
        return twin

    def add_sparse(self, other: "TableGradient") -> None:
        """Add the `sparse` of another gradient of this table."""
        if (sparse := other.sparse) is None:
            return
        if (other.space, other.table) != (self.space, self.table):
            sparse = sparse.listed().moved(other.table, self.space, self.table)
        self.sparse, self.is_magnitude = sparse if self.sparse is None else self.sparse.plus(sparse), False

    def densified(self) -> Tensor:
        if self.space.exchange.is_sharded:
            raise RuntimeError(_NO_DENSE_FORM)
        if self.dense is None:
            with torch.inference_mode(False), torch.no_grad():
                if self.sparse is None:
                    self.dense = self.space.zeros(self.space.partition.lengths[self.table])
                else:
                    self.dense = self.sparse.summed().dense(self.table, -0.0 if _may_have_replicas() else 0.0)
        return self.dense

    def ids(self) -> np.ndarray:
        """The distinct ids that were looked up, of a table that is not sharded."""
        if self.sparse is None:
            return np.empty(0, np.int64)
        (rows,), (start, stop) = self.sparse.summed().rows, self.space.partition.starts[self.table :][:2]
        return rows[(start <= rows) & (rows < stop)] - start

    def touched(self) -> Tensor:
        """A mask of the rows to update: those looked up, and any that the dense value reaches."""
        space, dense = self.space, self.densified()
        touched = (dense != 0).any(1)
        if _may_have_replicas():
            untouched = dense.signbit().all(1) & ~touched
            # If there is no such row, a replica gave plain zeros, and only the values can tell.
            return torch.where(untouched.any(), ~untouched, touched)
        if self.sparse is None:
            return touched
        (index,) = space.send_indices(
            [[ids := self.ids()]], space.fit("touched ids", [len(ids)]), [len(dense)]
        )
        return touched.int().index_add(0, index, torch.ones_like(index, dtype=torch.int32)) > 0

    def touched_rows(self) -> RowValues:
        """The gradient of the `touched` rows. The host has to read the mask for that."""
        ids = self.touched().nonzero()[:, 0]
        rows = [ids.numpy() + self.space.partition.starts[self.table]]
        return RowValues(self.space, frozenset([self.table]), rows, self.densified().index_select(0, ids))


def _may_have_replicas() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
