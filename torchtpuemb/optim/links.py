"""A rule optimizer's side of its link to a table."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.backends import exchange_over
from torchtpuemb.distributed.team import Tag
from torchtpuemb.gradient.row_gradient import RowGradient
from torchtpuemb.keys.keys import SlotStart
from torchtpuemb.optim.slots import slot_starts
from torchtpuemb.optim.updates import gradient_of_ids
from torchtpuemb.rules.rule import Rule, Settings
from torchtpuemb.stock_optimizers import watch_stock_optimizers
from torchtpuemb.table import EmbeddingTable, Link


class RuleLink(Link):
    """A rule optimizer's link. Through it the keys reach its slots, and it reaches the table's hits."""

    def __init__(self, table: EmbeddingTable, optimizer: Any, rule: Rule, settings: Settings) -> None:
        super().__init__(table, rule, settings)
        self._optimizer, self._rule = weakref.proxy(optimizer), rule
        if table.keys:
            table.keys.keepers[self] = None
        if rule.counts_hits:
            watch_stock_optimizers()

    def slot_tensors(self) -> Mapping[str, Tensor]:
        return self._optimizer.state.get(self.table.weight, {})

    def slot_starts(self) -> list[SlotStart]:
        weight = self.table.weight
        state = self.slot_tensors()
        return slot_starts(weight, state, self._rule, self._optimizer.owner_of(weight)[1]) if state else []

    def start_afresh(self) -> None:
        """Drop the gradient and the slots. The next step makes new slots."""
        self.table.weight.grad = self.table.hits = None
        for name in self.slots:
            self._optimizer.state.get(self.table.weight, {}).pop(name, None)

    def hits(self) -> RowGradient | None:
        """A gradient of 0 for each row that was looked up; under DDP by any rank, so all must call it."""
        hits, weight = self.table.hits, self.table.weight
        if ddp := self.table.ddp():
            own = np.empty(0, np.int64) if hits is None else hits.ids()
            of_ranks = exchange_over(ddp.process_group).team.share([own], Tag())
            ids = np.unique(np.concatenate([theirs for (theirs,) in of_ranks]))
            hits = gradient_of_ids(weight, ids, torch.zeros(len(ids), weight.shape[1], device="cpu"))
        return None if hits is None else RowGradient(hits)
