"""The table that queries are scored against."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchtpuemb import _torch
from torchtpuemb.backends.scan import LeftOut, Scan
from torchtpuemb.config import Feature
from torchtpuemb.keys.index import ABSENT
from torchtpuemb.lookup import pipeline
from torchtpuemb.lookup.cohort import BagOptions, Cohorts
from torchtpuemb.lookup.preparing import Preparer
from torchtpuemb.nn.module import TableModule
from torchtpuemb.plan.planner import BoundFeature
from torchtpuemb.storage.view import TableView, span_of
from torchtpuemb.transfer.catalog import NamedTable, check_has_values, find_table, tables_to_move

# For a module's cohorts, those that read one of its tables here. Both go when a weight or a setting changes.
_readers = WeakIdKeyDictionary()


class ScoredTable:
    """One table of a model, with lookups of its own, which give the rows as they are stored.

    Args:
        ignored: A target that those lookups leave out.
    """

    def __init__(self, model: nn.Module, table_name: str | None, ignored: int | None = None) -> None:
        named = _choose(tables_to_move(model), table_name)
        check_has_values(named, named.weight)
        if _torch.is_transforming():
            raise NotImplementedError("te.retrieval does not work under torch.func's transforms")
        self.name, self._holder = named.name, named.holder
        self.module, self._number = next(
            (module, number)
            for module in model.modules()
            if isinstance(module, TableModule)
            for number, holder in enumerate(module._holders())
            if holder is named.holder
        )
        readers = _readers.setdefault(cohorts := self.module._cohorts(), {})
        if (self._number, ignored) not in readers:
            readers[self._number, ignored] = self._reader(cohorts, ignored)
        self._cohorts: Cohorts = readers[self._number, ignored]
        (self.cohort,) = self._cohorts
        ((self.number, member),) = self.cohort.members.items()  # its number is that in the row space
        self.weight, self.keys, self.device = member.weight, member.keys, member.device
        self.space, self.lock = self.cohort.space, self._cohorts.lock
        self.module_exchange = member.exchange  # that of the rows is the space's

    def _reader(self, cohorts: Cohorts, ignored: int | None) -> Cohorts:
        cohort = next(one for one in cohorts if self._number in one.numbers)
        member = cohort.members[cohort.numbers[self._number]]._replace(half=None)
        features = [
            BoundFeature(
                Feature(name, self.name, combine=False, padding_id=skipped), 0, len(member.weight), "sum"
            )
            for name, skipped in (("targets", ignored), ("negatives", None))
        ]
        reader = Cohorts([member], features, BagOptions(sparse=cohort.options.sparse))
        reader[0].spec = reader[0].spec._replace(is_composed=False)  # no simulated quantization
        reader.preparer = Preparer([reader[0].spec])
        return reader

    @property
    def used(self) -> int:
        """How many rows are in use. They are the first ones."""
        return self.keys.map.totals.size if self.keys else len(self.weight)

    @property
    def padding_id(self) -> int | None:
        """The id that all of the table's features take for padding."""
        if isinstance(self._holder, nn.Embedding):
            return self._holder.padding_idx
        ids = {bound.feature.padding_id for bound in self.module._features() if bound.table == self._number}
        return ids.pop() if len(ids) == 1 else None

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """The row of each id or key, or `ABSENT`."""
        if self.keys:
            return self.keys.map.index.find(ids)
        return np.where((ids >= 0) & (ids < len(self.weight)), ids, ABSENT)

    def ids_at(self, rows: np.ndarray) -> np.ndarray:
        """The id or key of each row. All must be in use."""
        return self.keys.map.index.keys(rows) if self.keys else rows

    def look_up(self, feature: str, ids: np.ndarray, training: bool) -> Tensor:
        return pipeline.look_up(self._cohorts, lambda: {feature: ids}, self.module._number, training)[feature]

    def scan(self, queries: Tensor, left_out: LeftOut) -> Scan:
        is_present = left_out.rows != ABSENT
        left_out = LeftOut(left_out.queries[is_present], left_out.rows[is_present])
        with _torch.without_subclasses():
            span = span_of(self.weight if isinstance(self.weight, TableView) else self.weight.detach())
        return self.cohort.backend.scan_class(self.space, span, self.used, queries, left_out)

    def check_queries(self, queries: Any) -> None:
        if not isinstance(queries, Tensor) or not queries.is_floating_point():
            found = queries.dtype if isinstance(queries, Tensor) else type(queries).__name__
            raise TypeError(f"queries must be a tensor of floats, not {found}")
        if queries.dim() < 2 or queries.shape[-1] != self.space.dim:
            raise ValueError(
                f"queries for table {self.name!r} must be [B, {self.space.dim}], not {list(queries.shape)}"
            )
        if queries.device != self.device:
            raise ValueError(
                f"the queries are on {queries.device}, "
                f"but table {self.name!r} gives its vectors on {self.device}"
            )


def _choose(tables: list[NamedTable], name: str | None) -> NamedTable:
    if name is not None:
        return find_table(tables, name)
    if len({id(table.weight) for table in tables}) > 1:
        raise ValueError(f"the model has the tables {[table.name for table in tables]}; give table_name=")
    return tables[0]
