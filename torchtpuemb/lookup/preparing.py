"""The stage of a lookup that needs no table: a batch becomes checked plans. It can run ahead of time."""

import copy
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchtpuemb._recycling import FOR_PLANS
from torchtpuemb.bags import Bags
from torchtpuemb.keys.admission import Mapped
from torchtpuemb.lookup.crossing import Crossed, CrossingRouter
from torchtpuemb.lookup.plain import is_real_id
from torchtpuemb.lookup.routing import Routed, Router
from torchtpuemb.plan import inputs
from torchtpuemb.plan.packing import ANY_KEY
from torchtpuemb.plan.plan import Plan
from torchtpuemb.plan.planner import BoundFeature, NumberTypes, make_plan, plan_tensors
from torchtpuemb.storage.runtime import fetch, fetch_array


class CohortSpec(NamedTuple):
    """What planning needs to know of a cohort."""

    features: tuple[BoundFeature, ...]
    router: Router | CrossingRouter
    types: NumberTypes
    is_composed: bool  # whether its bags are combined by ordinary torch operations, and not by the back end


class LearnedWeights(NamedTuple):
    """A feature's weights that need a gradient."""

    weights: Tensor
    positions: np.ndarray  # of the plan's ids among them, since padding is left out
    given: int  # how many this process's ids have, padding included


class HostBatch(NamedTuple):
    """One host's place in the global batch of a composed feature."""

    shape: tuple[int, ...]  # of all the hosts' bags
    first_bag: int
    first_weight: int
    longest_bag: int  # of any host


@dataclass(slots=True)
class CohortPlan:
    """The plan of some features of one cohort. A composed one is of a single feature."""

    cohort: int
    features: tuple[BoundFeature, ...]
    plan: Plan
    is_composed: bool = False
    learned: LearnedWeights | None = None
    routed: Routed | Crossed | None = None  # if a preparer has done that too
    mapped: Mapped | None = None  # once its keys, if it has any, have been turned into rows
    share: HostBatch | None = None  # once several hosts have met

    def with_rows(self, mapped: Mapped | None) -> "CohortPlan":
        return CohortPlan(
            self.cohort, self.features, self.plan, self.is_composed, self.learned, self.routed, mapped
        )

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr([self.is_composed, *(bound.feature.name for bound in self.features)]).encode())


class Preparer:
    """A function that checks and de-duplicates a batch's ids ahead of the lookup. It can be pickled."""

    def __init__(self, cohorts: Sequence[CohortSpec]) -> None:
        self._cohorts = cohorts
        self.names = dict.fromkeys(bound.feature.name for cohort in cohorts for bound in cohort.features)
        self.description = repr(list(cohorts))

    def __call__(self, batch: Mapping[str, Any]) -> "Prepared":
        if not isinstance(batch := inputs.by_feature(batch), Mapping):
            raise TypeError(
                f"expected a dict from feature names to ids, not {type(batch).__name__}; "
                "preparer(rehearse=True) takes the arguments of a subclass's own forward"
            )
        plans = self.plans(batch, learn_weights=True)
        if any(planned.learned for planned in plans):  # it has to be planned inside the autograd graph
            return Prepared(_own_copy(batch, []), [], description="")
        return Prepared(_own_copy(batch, plans), list(map(self._work_ahead, plans)), self.description)

    def _work_ahead(self, planned: CohortPlan) -> CohortPlan:
        if planned.is_composed or any(bound.length == ANY_KEY for bound in planned.features):
            return planned  # keys get their rows only in `forward`
        return replace(
            planned, routed=self._cohorts[planned.cohort].router.route(planned.plan, training=True)
        )

    def plans(self, batch: Any, learn_weights: bool) -> list[CohortPlan]:
        """The plans of a batch, or those of one that has been prepared."""
        if isinstance(batch, Prepared) and batch.description == self.description:
            return batch.plans
        batch, plans = read_batch(batch, self.names), []
        for number, cohort in enumerate(self._cohorts):
            features, given = [], []
            for bound in cohort.features:
                if (name := bound.feature.name) in batch:
                    features.append(bound)
                    given.append(batch[name])
            if not features:
                continue
            if not cohort.is_composed and (plan := plan_tensors(own := tuple(features), given, cohort.types)):
                plans.append(CohortPlan(number, own, plan))
            else:
                plans += _plans_of(number, cohort, features, batch, learn_weights)
        return plans


def _plans_of(
    number: int,
    cohort: CohortSpec,
    features: list[BoundFeature],
    batch: Mapping[str, Any],
    learn_weights: bool,
) -> list[CohortPlan]:
    """The plans of some of a cohort's features, however they are given."""
    plans, fused_features, fused_inputs = [], [], []
    for bound in features:
        given = inputs.read(bound.feature, batch[bound.feature.name], fetch)
        if learn_weights and given.weights is not None and given.weights.requires_grad:
            plans.append(_with_learned_weights(number, bound, given, given.weights))
        elif cohort.is_composed:
            plans.append(CohortPlan(number, (bound,), make_plan([bound], [given]), is_composed=True))
        else:
            fused_features.append(bound)
            fused_inputs.append(given)
    if fused_features:
        plan = make_plan(fused_features, fused_inputs, cohort.types)
        plans.append(CohortPlan(number, tuple(fused_features), plan))
    return plans


class Prepared:
    """A batch of ids that a `Preparer` has checked. Pass it to the module in place of the batch."""

    def __init__(self, batch: dict[str, Bags], plans: list[CohortPlan], description: str) -> None:
        self.batch = batch  # for a module that has changed since, and has to plan again
        self.plans, self.description = plans, description

    def to(self, *args: Any, **kwargs: Any) -> "Prepared":
        """Stay on the host when the rest of a batch is moved."""
        return self


def read_batch(batch: Any, names: Mapping[str, Any]) -> Mapping[str, Any]:
    """A batch as a mapping from some of the features `names` to their ids."""
    if type(batch) is not dict:
        batch = batch.batch if isinstance(batch, Prepared) else inputs.by_feature(batch)
        if not isinstance(batch, Mapping):
            raise TypeError(f"expected a dict from feature names to ids, not {type(batch).__name__}")
    for name in batch:
        if name not in names:
            raise KeyError(f"unknown feature {name!r}; the features are {', '.join(map(repr, names))}")
    return batch


@functools.lru_cache(maxsize=1024)
def _summing(bound: BoundFeature) -> BoundFeature:
    return replace(bound, combiner="sum")


def _with_learned_weights(
    cohort: int, bound: BoundFeature, given: inputs.Input, weights: Tensor
) -> CohortPlan:
    plan = make_plan([_summing(bound)], [given._replace(weights=None)])
    positions = np.flatnonzero(is_real_id(given.values, bound.feature.padding_id).numpy())
    return CohortPlan(
        cohort, (bound,), plan, is_composed=True, learned=LearnedWeights(weights, positions, weights.numel())
    )


def _own_copy(batch: Mapping[str, Any], plans: Sequence[CohortPlan]) -> dict[str, Bags]:
    """A batch in memory of its own, since a loader may fill its buffers again. The plans have most of it."""
    in_plans = {}
    for planned in plans:
        for bound, segment in zip(planned.features, planned.plan.segment_slices(), strict=True):
            in_plans[bound.feature.name] = planned.plan.ids[segment]
    copied = {}
    for name, given in batch.items():
        bags, ids = inputs.as_bags(given), in_plans.get(name)
        is_whole = ids is not None and isinstance(bags.values, Tensor) and len(ids) == bags.values.numel()
        values = ids.reshape(bags.values.shape) if ids is not None and is_whole else _own_values(bags.values)
        copied[name] = Bags(values, _own_values(bags.offsets), _own_values(bags.weights))
    return copied


def _own_values(given: Any) -> Any:
    if not isinstance(given, Tensor):
        return copy.deepcopy(given)
    if given.requires_grad:
        return given.clone()
    # An array, because a `DataLoader` would give each tensor a shared-memory file of its own.
    array = fetch_array(given)
    np.copyto(own := FOR_PLANS.empty(array.shape, array.dtype), array)
    return own
