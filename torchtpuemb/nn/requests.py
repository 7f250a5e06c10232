"""The stateless half of a call: a batch becomes one checked request for each group of tables."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.bags import Bags
from torchtpuemb.engines.lookup import routes_of
from torchtpuemb.plan import inputs
from torchtpuemb.plan.layout import Layout
from torchtpuemb.plan.packing import ANY_KEY
from torchtpuemb.plan.plan import Plan
from torchtpuemb.plan.planner import Source, make_plan, summing


class GroupSpec(NamedTuple):
    """What planning needs to know of tables that are looked up together."""

    sources: tuple[Source, ...]
    layout: Layout
    composed: bool  # whether its bags are combined by ordinary torch operations, and not by the engine
    keep_repeats: bool
    local_shards: int  # 0 if it is not sharded
    is_fused: bool
    is_static: bool


class Request(NamedTuple):
    group: int
    sources: tuple[Source, ...]
    plan: Plan
    composed: bool = False
    learned_weights: Tensor | None = None  # then the plan's gains are positions among these
    rows: np.ndarray | None = None  # what `forward` maps the plan's ids to, if some are keys
    may_miss: bool = False  # whether `rows` may be negative, for a key that has none

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr([self.composed, *(source.feature.name for source in self.sources)]).encode())


class Preparer:
    """Checks and de-duplicates a batch's ids ahead of the lookup. It holds no table and can be pickled."""

    def __init__(self, groups: Sequence[GroupSpec]) -> None:
        self.groups = groups
        self._names = {source.feature.name: None for group in groups for source in group.sources}
        described = [
            (*map(vars, group.sources), group.layout.rows, group.layout.shards, *group[2:])
            for group in groups
        ]
        self.description = repr(described)

    def __call__(self, batch: Mapping[str, Any]) -> "Prepared":
        batch = inputs.by_feature(batch)
        requests = self.requests(batch, learn_weights=True)
        if any(request.learned_weights is not None for request in requests):
            return Prepared(dict(batch), [], description="")  # it has to be planned inside the autograd graph
        for request in requests:
            self._work_ahead(self.groups[request.group], request)
        return Prepared(
            {name: _as_arrays(given) for name, given in batch.items()}, requests, self.description
        )

    def _work_ahead(self, group: GroupSpec, request: Request) -> None:
        if request.composed or any(source.rows == ANY_KEY for source in request.sources):
            return  # keys get their rows only in `forward`
        if group.local_shards:
            routes_of(request.plan, group.layout, group.local_shards, group.keep_repeats, group.is_static)
        elif not group.is_fused:  # the fused engine finds repeats on all its threads, in `step()`
            request.plan.distinct_rows(group.layout.starts)

    def requests(self, batch: Any, learn_weights: bool) -> list[Request]:
        if isinstance(batch, Prepared):
            if batch.description == self.description:
                return batch.requests
            batch = batch.batch  # it was prepared before the module was moved
        if type(batch) is not dict and not isinstance(batch := inputs.by_feature(batch), Mapping):
            raise TypeError(f"expected a dict from feature names to ids, not {type(batch).__name__}")
        if not batch.keys() <= self._names.keys():
            unknown = next(name for name in batch if name not in self._names)
            raise KeyError(
                f"unknown feature {unknown!r}; the features are {', '.join(map(repr, self._names))}"
            )

        requests = []
        for number, group in enumerate(self.groups):
            fused_sources, fused_inputs = [], []
            for source in group.sources:
                if source.feature.name not in batch:
                    continue
                given = inputs.read(source.feature, batch[source.feature.name])
                if learn_weights and given.weights is not None and given.weights.requires_grad:
                    requests.append(_with_learned_weights(number, source, given))
                elif group.composed:
                    requests.append(Request(number, (source,), make_plan([source], [given]), composed=True))
                else:
                    fused_sources.append(source)
                    fused_inputs.append(given)
            if fused_sources:
                requests.append(Request(number, tuple(fused_sources), make_plan(fused_sources, fused_inputs)))
        return requests


def _with_learned_weights(group: int, source: Source, given: inputs.Input) -> Request:
    positions = torch.arange(given.values.numel(), dtype=torch.float64, device="cpu")
    plan = make_plan([summing(source)], [given._replace(weights=positions)])
    return Request(group, (source,), plan, composed=True, learned_weights=given.weights)


def _as_arrays(given: Any) -> Bags:
    """A `DataLoader` would give each tensor a shared-memory file of its own."""
    bags = inputs.as_bags(given)
    return Bags(_as_array(bags.values), _as_array(bags.offsets), _as_array(bags.weights))


def _as_array(part: Any) -> Any:
    if not isinstance(part, Tensor):
        return part
    return (part.float() if part.dtype is torch.bfloat16 else part).numpy(force=True)


class Prepared:
    """A batch of ids that a `Preparer` has checked. Pass it to the module in place of the batch."""

    def __init__(self, batch: dict[str, Any], requests: list[Request], description: str) -> None:
        self.batch, self.requests, self.description = batch, requests, description

    def to(self, *args: Any, **kwargs: Any) -> "Prepared":
        """Stay on the host when the rest of a batch is moved."""
        return self
