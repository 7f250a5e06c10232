"""A module's tables, sorted into those that one plan can look up together."""

import contextlib
import operator
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.backends import backend_of, exchange_over
from torchtpuemb.distributed.exchange import UNSHARDED, Exchange
from torchtpuemb.distributed.team import Tag
from torchtpuemb.gradient.table_gradient import TableGradient
from torchtpuemb.keys.admission import KeyedTables, Member
from torchtpuemb.keys.keys import Keys
from torchtpuemb.keys.tensors import keys_of
from torchtpuemb.lookup.crossing import Crossed, Crossing, CrossingRouter
from torchtpuemb.lookup.preparing import CohortPlan, CohortSpec, Preparer
from torchtpuemb.lookup.routing import Lookup, Routed, Router, start_lookup
from torchtpuemb.plan.packing import ANY_KEY
from torchtpuemb.plan.pieces import ids_of_sources, one_by_one
from torchtpuemb.plan.plan import Plan
from torchtpuemb.plan.planner import WIDE, BoundFeature, NumberTypes
from torchtpuemb.rules.renorm import renorm_update
from torchtpuemb.storage.stack import TABLE_DTYPES
from torchtpuemb.storage.view import span_of
from torchtpuemb.table import EmbeddingTable

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class TableInUse(NamedTuple):
    """A table with the tensor that a lookup reads, which under `functional_call` is not its parameter."""

    table: EmbeddingTable
    weight: Tensor
    keys: Keys | None  # that the rows of `weight` are for
    half: torch.dtype | None  # the type of its outputs, in a half-precision model
    device: torch.device  # of its outputs
    exchange: Exchange  # of its module


class BagOptions(NamedTuple):
    """The arguments of `nn.EmbeddingBag` that a collection does not have."""

    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False


@dataclass(slots=True)
class LastLookup:
    """What `describe()` reports of a cohort."""

    plan: Plan
    rows_read: Callable[[], list[np.ndarray]]
    ids: int  # that the devices handled
    padding: int


class Cohort:
    """Tables that one plan looks up: they have one width, type and back end, and the same settings.

    Args:
        members: By their number in the module, which is also how `features` name them.
    """

    def __init__(
        self, members: Mapping[int, TableInUse], features: Sequence[BoundFeature], options: BagOptions
    ) -> None:
        first = next(iter(members.values()))
        self.backend, self.settings, self.half = (
            backend_of(first.weight.device),
            first.table.settings,
            first.half,
        )
        self.space, numbers = self.backend.row_space([member.weight for member in members.values()])
        self.numbers = dict(zip(members, numbers, strict=True))  # in the row space
        self.members = dict(zip(numbers, members.values(), strict=True))
        self.weights = {number: member.weight for number, member in self.members.items()}
        self.options, exchange = options, self.space.exchange
        self._renorm = (
            None if options.max_norm is None else renorm_update(options.max_norm, options.norm_type)
        )
        self.last: LastLookup | None = None
        if options.scale_grad_by_freq and exchange.spans_processes:
            raise NotImplementedError(
                "scale_grad_by_freq counts one process's ids, so it cannot be sharded over several"
            )

        self.output_backend, self.module_exchange = backend_of(first.device), first.exchange
        self.crossing: Crossing | None = None
        self._start_lookup: Callable[..., Lookup] = start_lookup
        router: Router | CrossingRouter = Router.of(self.space, self.settings.keep_repeats)
        if self.output_backend is not self.backend:
            devices = first.exchange if first.exchange.device_type else UNSHARDED  # ranks have a device each
            self.crossing = Crossing(self.space, self.output_backend, devices, self.settings.keep_repeats)
            router, self._start_lookup = self.crossing.router, self.crossing.start_lookup

        own = [bound for bound in features if bound.table in members]
        lengths = {table: ANY_KEY if member.keys else len(member.weight) for table, member in members.items()}
        has_max = any(bound.combiner == "max" for bound in own)
        self.spec = CohortSpec(
            tuple(
                replace(bound, table=self.numbers[bound.table], length=lengths[bound.table]) for bound in own
            ),
            router,
            self._number_types(lengths.values()),
            is_composed=bool(self.settings.quantization or options.scale_grad_by_freq or has_max),
        )
        has_no_coo = self.backend.fixed_shapes or exchange.is_sharded or self.settings.keep_repeats
        self.gives_coo = options.sparse and not has_no_coo

    def _number_types(self, lengths: Iterable[int]) -> NumberTypes:
        if not self.backend.takes_narrow_plans:
            return WIDE
        is_short = all(ANY_KEY < length < 2**31 for length in lengths)
        return NumberTypes(np.int32 if is_short else np.int64, self.space.sizing.gain_type)

    def weights_of(self, planned: CohortPlan) -> dict[int, Tensor]:
        """The weights that a plan reads, by their number."""
        return {bound.table: self.weights[bound.table] for bound in planned.features}

    def request(
        self, planned: CohortPlan, weights: Mapping[int, Tensor]
    ) -> tuple[Plan, Routed | Crossed, bool]:
        """A plan of rows, the host's work for it as far as it needs no other, and if it needs a gradient."""
        plan = self._of_single_ids(planned) if planned.is_composed else planned.plan
        if mapped := planned.mapped:
            plan = plan.with_ids(mapped.rows)
            plan = plan.only(mapped.rows >= 0) if mapped.may_miss else plan
        needs_gradient = torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, weights.values()))
        if needs_gradient and self.output_backend.why_no_backward:
            raise RuntimeError(self.output_backend.why_no_backward)
        return plan, planned.routed or self.spec.router.route(plan, needs_gradient), needs_gradient

    def route(self, planned: CohortPlan, module: int, weights: Mapping[int, Tensor]) -> Lookup:
        """Ask the shards for a plan's rows."""
        plan, routed, needs_gradient = self.request(planned, weights)
        lookup = self._start_lookup(
            self.space,
            plan,
            routed,
            self._tag(planned, module) if self.space.exchange.spans_processes else None,
            needs_gradient=needs_gradient,
            keep_repeats=self.settings.keep_repeats,
        )
        self.remember(plan, lookup)
        return lookup

    def remember(self, plan: Plan, lookup: Lookup) -> None:
        self.last = LastLookup(plan, lookup.answering.rows_read, lookup.ids, lookup.padding)

    def _of_single_ids(self, planned: CohortPlan) -> Plan:
        """A plan for a feature's ids one by one, with empty bags as padding if their number varies."""
        (bound,), plan, exchange = planned.features, planned.plan, self.module_exchange
        if exchange.hosts_in_whole > 1:  # each shard has whole bags, so that no padding comes inside one
            counts = ids_of_sources(plan, len(exchange.local_shards))
            return one_by_one(plan, bound.table, counts, counts.max())
        if plan.bag_size or not self.output_backend.fixed_shapes:
            return Plan.of_single_ids(plan.ids, [bound.table], [len(plan.ids)])
        (size,) = self.spec.router.sizing.fit(("composed", bound.feature.name), [len(plan.ids)])
        return one_by_one(plan, bound.table, np.array([len(plan.ids)]), size)

    def _tag(self, planned: CohortPlan, module: int) -> Tag:
        # An owner trusts the rows that it is asked for.
        described = repr((self.space.partition.lengths, self.space.dim, self.space.dtype))
        return Tag(module, planned.cohort, zlib.crc32(described.encode(), planned.checksum))

    def renormalize(self, lookup: Lookup) -> None:
        """Apply `max_norm` to the rows that a lookup is about to read."""
        if update := self._renorm:
            with torch.no_grad():
                states = {number: [weight] for number, weight in self.weights.items()}
                self.backend.update(lookup.answering.touched(), states, update)

    def count_hits(self, lookup: Lookup, weights: Mapping[int, Tensor]) -> None:
        """Leave the rows that a lookup reads on their tables, for an optimizer that counts them."""
        touched, ddp = (
            lookup.answering.touched(),
            None if self.space.exchange.is_sharded else _torch.enclosing_ddp(),
        )
        for number in weights:
            table = self.members[number].table
            table.hits = table.hits or TableGradient(self.space, number, None)
            table.hits.add_sparse(TableGradient(self.space, number, touched))
            table.ddp = weakref.ref(ddp) if ddp else table.ddp


class Cohorts(list[Cohort]):
    """All the cohorts of a module. They are made again when a weight or a table's settings change."""

    def __init__(
        self, tables: Sequence[TableInUse], features: Sequence[BoundFeature], options: BagOptions
    ) -> None:
        together: dict[Any, dict[int, TableInUse]] = defaultdict(dict)
        for number, member in enumerate(tables):
            backend = backend_of(member.weight.device)
            check_table(member.weight)
            backend.check_weight(member.weight)
            key = (
                backend,
                backend.cohort_key(member.weight),
                member.table.settings,
                member.half,
                member.device,
            )
            together[key][number] = member
        super().__init__(Cohort(members, features, options) for members in together.values())
        self.made_from: Any = None  # what its module compares to see whether it is out of date
        self.has_stand_ins = any(keys and weight is not table.weight for table, weight, keys, *_ in tables)
        self.exchange = tables[0].exchange
        self.preparer = Preparer([cohort.spec for cohort in self])
        self.combined_features = combined_features(features)

        keyed = {
            (position, number): Member(
                cohort.space,
                table.weight,
                keys,
                is_stand_in=weight is not table.weight and keys_of(weight) is not table.keys,
                counts_only_hits=not table.settings.gives_gradient,
            )
            for position, cohort in enumerate(self)
            for number, (table, weight, keys, *_) in cohort.members.items()
            if keys
        }
        spans = [span_of(member.weight) for member in tables]
        self.unaligned = [span for span in spans if span.stack.is_half and not span.stack.exchange.is_sharded]
        self.keyed = KeyedTables(keyed) if keyed else None
        changes_tables = keyed or any(cohort.settings.counts_hits for cohort in self)
        self.lock = tables[0].table.lock if changes_tables else contextlib.nullcontext()

    def align_replicas(self) -> None:
        """Let half-precision tables round as the first rank's do. DDP has sent only their rows."""
        if torch.is_grad_enabled() and (ddp := _torch.enclosing_ddp()):
            team = exchange_over(ddp.process_group).team
            for span, state in zip(
                self.unaligned, team.gather([one.rounding_state for one in self.unaligned])[0], strict=True
            ):
                span.set_rounding_state(state)
            self.unaligned = []

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()  # a copy of the module makes its own


def combined_features(features: Sequence[BoundFeature]) -> list[str]:
    """The names of the features that give one vector for each example."""
    return [bound.feature.name for bound in features if bound.feature.is_combined]


def check_table(weight: Tensor) -> None:
    if weight.dim() != 2 or not weight.numel() or weight.dtype not in TABLE_DTYPES:
        raise TypeError(
            f"a table must be a float32 or float64 matrix, not {weight.dtype} of shape {list(weight.shape)}; "
            "if a half-precision layer is tied to it, use torch.autocast and leave the model in float32"
        )
