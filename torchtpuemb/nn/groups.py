"""The stateful half of a call: requests go through their engines, under one autograd node."""

import operator
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtpuemb import _xla
from torchtpuemb.config import Feature
from torchtpuemb.engines import choice
from torchtpuemb.engines.cpu.engine import is_addressable
from torchtpuemb.engines.gradient import Value
from torchtpuemb.engines.hosts import SHARING, Requests, Tag
from torchtpuemb.engines.lookup import Lookup, ServingLookup, start_lookup
from torchtpuemb.engines.stack import TableView, form_of, place
from torchtpuemb.nn import composed
from torchtpuemb.nn.keyed import KeyedTables, Member
from torchtpuemb.nn.requests import GroupSpec, Preparer, Request
from torchtpuemb.nn.tracking import GradientForm, Tracked, track
from torchtpuemb.plan.layout import Layout
from torchtpuemb.plan.packing import ANY_KEY
from torchtpuemb.plan.plan import Plan
from torchtpuemb.plan.planner import Source
from torchtpuemb.rules.renorm import renorm_update
from torchtpuemb.traits import LookupRules, Traits, keys_of, traits_of

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Options(NamedTuple):
    """The arguments of `nn.EmbeddingBag` that a collection does not have."""

    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False


class Binding(NamedTuple):
    feature: Feature
    table: int  # among the module's
    combiner: str


class LastLookup(NamedTuple):
    ids: Plan
    answers: list[Plan]
    padding: int


def _lookup_rules(weight: Tensor) -> LookupRules:
    traits = traits_of(weight)
    return traits.lookup_rules if traits else LookupRules()


def fingerprint(weights: Sequence[Tensor]) -> list[Any]:
    """Changes whenever the weights would have to be grouped differently, or checked again."""
    return [*map(id, weights), *map(_lookup_rules, weights), *map(form_of, weights)]


class Group:
    """Tables that one engine looks up together."""

    def __init__(self, weights: Mapping[int, Tensor], bindings: Sequence[Binding], options: Options) -> None:
        first = next(iter(weights.values()))
        if choice.is_fused(first.device) and not isinstance(first, TableView):
            layout = Layout([len(weight) for weight in weights.values()])
            self.numbers = {table: number for number, table in enumerate(weights)}
        else:
            layout = place(first)[0].layout
            self.numbers = {table: place(weight)[1] for table, weight in weights.items()}
        self.engine = engine = choice.engine_for(first, layout)
        self.tables = {self.numbers[table]: weight for table, weight in weights.items()}
        self.rules, self.options = _lookup_rules(first), options
        self.last: LastLookup | None = None
        if options.scale_grad_by_freq and engine.exchange.spans_processes:
            raise NotImplementedError(
                "scale_grad_by_freq counts one process's ids, so it cannot be sharded over several"
            )

        rows = {table: ANY_KEY if keys_of(weight) else len(weight) for table, weight in weights.items()}
        sources = tuple(
            Source(feature, self.numbers[table], rows[table], combiner)
            for feature, table, combiner in bindings
            if table in weights
        )
        self.spec = GroupSpec(
            sources,
            layout,
            composed=bool(self.rules.quantization or options.scale_grad_by_freq)
            or any(s.combiner == "max" for s in sources),
            keep_repeats=self.rules.keep_repeats,
            local_shards=len(engine.exchange.local_shards) * engine.exchange.is_sharded,
            is_fused=choice.is_fused(engine.device),
            is_static=engine.is_static,
        )
        as_coo = options.sparse and not (
            engine.is_static or self.spec.local_shards or self.rules.keep_repeats
        )
        self.gradient_form: GradientForm = None if self.rules.counts_hits else "coo" if as_coo else "rows"

    def start(self, request: Request, module: int, training: bool) -> Lookup:
        plan = composed.single_ids(self.engine, request) if request.composed else request.plan
        if request.rows is not None:
            plan = plan.with_ids(request.rows)
            plan = plan.only(request.rows >= 0) if request.may_miss else plan
        tag = Tag(
            module,
            request.group,
            self._checksum(request, plan) if self.engine.exchange.spans_processes else 0,
        )
        lookup = start_lookup(self.engine, plan, tag, training=training, keep_repeats=self.rules.keep_repeats)
        self.last = LastLookup(plan, lookup.answers, lookup.padding)
        self._renormalize(lookup)
        return lookup

    def _checksum(self, request: Request, plan: Plan) -> int:
        """An owner trusts the rows that it is asked for, and the hosts of a mesh run one program."""
        engine = self.engine
        shapes = (plan.blocks, plan.weighted, plan.bag_size) if engine.is_static else None
        return zlib.crc32(
            repr((engine.layout.rows, engine.dim, engine.dtype, shapes)).encode(), request.checksum
        )

    def serve(self, requests: Requests) -> None:
        lookup = ServingLookup(self.engine, requests)
        self._renormalize(lookup)
        lookup.pool(self.tables)

    def _renormalize(self, lookup: Lookup) -> None:
        if self.options.max_norm is not None:
            update = renorm_update(self.options.max_norm, self.options.norm_type)
            with torch.no_grad():
                self.engine.update(
                    lookup.touched(), {number: [table] for number, table in self.tables.items()}, update
                )

    def count_hits(self, lookup: Lookup, tables: Mapping[int, Tensor]) -> None:
        touched = lookup.touched()
        for number, table in tables.items():
            traits: Traits = traits_of(table)  # type: ignore[assignment]
            traits.hits = traits.hits or Value(self.engine, number, None)
            traits.hits.add_rows(Value(self.engine, number, touched))


class Groups:
    """A module's tables, grouped for as long as their `fingerprint` holds."""

    def __init__(self, weights: Sequence[Tensor], bindings: Sequence[Binding], options: Options) -> None:
        members: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for table, weight in enumerate(weights):
            _check_table(weight)
            if isinstance(weight, TableView):
                storage: Any = id(weight.stack)
            else:
                storage = (weight.shape[1], weight.dtype) if choice.is_fused(weight.device) else id(weight)
            members[storage, _lookup_rules(weight)][table] = weight
        self.groups = [Group(own, bindings, options) for own in members.values()]
        self.preparer = Preparer([group.spec for group in self.groups])
        keyed = {
            (position, number): Member(group.engine, number, weight, traits, traits.keys)
            for position, group in enumerate(self.groups)
            for number, weight in group.tables.items()
            if (traits := traits_of(weight)) and traits.keys
        }
        self._keyed = KeyedTables(keyed) if keyed else None

    def serve(self, group: int, heard: Any) -> None:
        """Take part in other ranks' call, of which `Hosts.listen` has `heard`."""
        if self._keyed and group == SHARING:
            self._keyed.serve(heard)
        else:
            self.groups[group].serve(heard)

    def look_up(self, requests: Sequence[Request], module: int, counting: bool) -> list[list[Tensor]]:
        """The blocks of each request."""
        blocks, tracked = [], []
        is_grad_enabled = torch.is_grad_enabled()
        if self._keyed:
            requests, watch = self._keyed.map(requests, module, training=counting)
        for request in requests:
            group = self.groups[request.group]
            tables = {source.table: group.tables[source.table] for source in request.sources}
            training = is_grad_enabled and any(map(_REQUIRES_GRAD, tables.values()))
            lookup = group.start(request, module, training)
            if group.rules.counts_hits and counting:
                group.count_hits(lookup, tables)
            blocks.append(lookup.pool(tables))
            if training:
                tracked.append(Tracked(lookup, tables, blocks[-1], group.gradient_form))

        if tracked:
            node = track(tracked)
            if self._keyed:
                watch.follow(node)
        for request, own in zip(requests, blocks, strict=True):
            if request.composed:
                group = self.groups[request.group]
                own[0] = composed.compose(
                    request, own[0], group.rules.quantization, group.options.scale_grad_by_freq
                )
        return blocks


def _check_table(weight: Tensor) -> None:
    if weight.dim() != 2 or not weight.numel() or weight.dtype not in choice.TABLE_DTYPES:
        raise TypeError(
            f"a table must be a float32 or float64 matrix, not {weight.dtype} of shape {list(weight.shape)}; "
            "if a half-precision layer is tied to it, use torch.autocast and leave the model in float32"
        )
    if weight.is_cpu and type(weight) is not TableView and not is_addressable(weight):
        raise TypeError(
            f"a table must be a plain tensor, not a {type(weight).__name__}; to shard it, use shard_over="
        )
    if weight.device.type == "xla" and _xla.replicas() > 1:
        raise RuntimeError(
            "under torch_xla.launch each replica would train its own copy of the table; "
            "run one SPMD process and pass shard_over=<Mesh>"
        )
