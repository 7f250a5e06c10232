"""A lookup on a mesh of several hosts, each of which has its own examples and all of which run one program.

The hosts meet at most twice, however many plans the lookup has. They swap their requests, with the sizes
that each knows beforehand. Only an owner can then count its distinct rows, so in training they meet again to
agree on those. Keyed tables have used one meeting to admit keys, so they make room for every request instead.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.bags import Bags
from torchtpuemb.distributed.exchange import Requests
from torchtpuemb.distributed.team import Message, Tag
from torchtpuemb.lookup import preparing
from torchtpuemb.lookup.cohort import Cohort, Cohorts
from torchtpuemb.lookup.crossing import Crossed, HostsCrossingLookup
from torchtpuemb.lookup.joining import HostsJoining, SharedBlock
from torchtpuemb.lookup.preparing import CohortPlan, HostBatch, Prepared
from torchtpuemb.lookup.routing import Lookup, Routed, ShardedLookup, answer_requests
from torchtpuemb.plan import route
from torchtpuemb.plan.inputs import as_bags
from torchtpuemb.plan.lanes import RAGGED
from torchtpuemb.plan.lining_up import UnsizedLineup
from torchtpuemb.plan.plan import BAG_SIZE, BAGS, BLOCK, COLUMN, SEGMENT_FIELDS, Block
from torchtpuemb.storage.runtime import runtime_of

_WEIGHTED, _HAS_GAPS, _MOST_ASKED, _BAGS, _LONGEST_BAG, _WEIGHTS = range(6)


def plans_of(cohorts: Cohorts, batch: Any) -> tuple[list[CohortPlan], int]:
    """The plans of this host's examples, and a checksum of the ids that were read whole from the mesh."""
    if isinstance(batch, Prepared) and batch.description:
        return cohorts.preparer.plans(batch, learn_weights=False), 0
    own_batch, on_mesh, checksum = {}, {}, 0
    for name, given in preparing.read_batch(batch, cohorts.preparer.names).items():
        bags = as_bags(given)
        values, offsets, of_ids = cohorts.exchange.own_bags(bags.values, bags.offsets)
        checksum += of_ids
        weights = cohorts.exchange.own_copy(bags.weights)
        if isinstance(weights, Tensor) and not runtime_of(weights.device).is_host:
            # They stay on the mesh, as learned ones do. Planning needs only the shape of this host's.
            on_mesh[name] = weights
            shape = np.shape(values)[:1] + weights.shape[1:]
            weights = torch.empty(shape, device="meta", requires_grad=True)
        elif isinstance(weights, Tensor) and weights.requires_grad:
            if torch.is_grad_enabled():
                raise ValueError(
                    f"feature {name!r}: these weights would learn from one host's examples alone; "
                    "compute them on the mesh, for the global batch"
                )
            weights = weights.detach()
        own_batch[name] = values if offsets is weights is None else Bags(values, offsets, weights)
    plans = cohorts.preparer.plans(own_batch, learn_weights=True)
    for planned in plans:
        if planned.learned:
            planned.learned = planned.learned._replace(weights=on_mesh[planned.features[0].feature.name])
    return plans, checksum


class _Sizes(NamedTuple):
    """What a host knows of its part of a plan before the swap. Stacked, it has a first axis of hosts."""

    segments: np.ndarray
    examples: np.ndarray  # of each segment
    ids: np.ndarray  # of each local shard and segment
    asked: np.ndarray  # of each owner
    numbers: np.ndarray

    @classmethod
    def stacked(cls, messages: Sequence[Message]) -> Self:
        segments, examples, ids, *rest = map(np.stack, zip(*messages, strict=True))
        hosts, count = examples.shape
        return cls(segments.reshape(hosts, count, SEGMENT_FIELDS), examples, ids.reshape(-1, count), *rest)


class _Part:
    """This host's part of one plan's lookup, stage by stage."""

    def __init__(self, cohort: Cohort, planned: CohortPlan) -> None:
        self.cohort, self.planned, self.space = cohort, planned, cohort.space
        self.plan, routed, self.needs_gradient = cohort.request(planned, cohort.weights_of(planned))
        self.routes = (routed.routed if isinstance(routed, Crossed) else routed).routes or []
        self.shapes = [planned.plan.blocks[block].shape for block in planned.plan.segments[:, BLOCK]]
        if not all(self.shapes):
            raise ValueError(
                "on several hosts ids need a batch axis, along which the hosts' parts are joined"
            )

    def description(self) -> Any:
        """What must be the same on all hosts. An owner trusts the rows that it is asked for."""
        space, planned = self.space, self.planned
        tables = (planned.cohort, space.partition.lengths, space.dim, space.dtype, space.storage_dtype)
        widths = [shape[1:] for shape in self.shapes]
        return tables, planned.checksum, widths, self.needs_gradient, planned.learned is None

    def messages(self) -> list[Message]:
        """For each rank: the sizes, and then the requests."""
        own, learned = self.planned.plan, self.planned.learned
        asked = np.array([[request.bags for request in one.requests] for one in self.routes])
        longest = np.diff(own.offsets).max(initial=0) if self.planned.is_composed else 0
        weights = learned.given if learned else 0
        sizes = _Sizes(
            self.plan.segments.ravel(),
            np.array([shape[0] for shape in self.shapes]),
            np.concatenate([one.combine.ids_in_segments() for one in self.routes]),
            asked.sum(0),
            np.array([own.weighted, self.plan.has_gaps, asked.max(), own.bags, longest, weights]),
        )
        requests = self.space.exchange.messages_of([one.requests for one in self.routes])
        return [[*sizes, *message] for message in requests]

    def receive(self, sizes: _Sizes, requests: Requests) -> None:
        """Give the plan the form that it has on all hosts, and get ready to answer."""
        self.sizes, self.requests, self.largest = sizes, requests, sizes.numbers.max(0).tolist()
        self.device_space = self.cohort.crossing.device_space if self.cohort.crossing else self.space
        shared = self._compose() if self.planned.is_composed else self._regroup()
        for lengths in sizes.examples.T.tolist():
            self.device_space.exchange.note_cut(lengths)
        self.joining = HostsJoining(self.device_space, shared)
        self.rows = self.most_rows = 0
        if not self.cohort.crossing:
            (room,) = self.space.sizing.fit_agreed("replies", [self.largest[_MOST_ASKED]])
            self.rooms = [room] * self.space.partition.shards
            self.answers = [route.answer(row, self.rooms) for row in requests]
            training = self.needs_gradient and not self.cohort.settings.keep_repeats
            self.answering = UnsizedLineup(
                self.answers, self.space.sizing, of_replies=False, training=training
            )
            if training:
                self.rows = self.answering.distinct_rows
                self.most_rows = min(int(sizes.asked.sum(0).max()), self.space.partition.shard_length)

    def _regroup(self) -> list[SharedBlock]:
        """Features share a block if they do on every host, and bags have a fixed size if it is the same."""
        all_segments, segments = self.sizes.segments, self.plan.segments.copy()
        blocks: dict[bytes, int] = {}
        columns: Counter[int] = Counter()
        firsts: dict[int, int] = {}  # each block's first segment
        for number, segment in enumerate(segments):
            block = blocks.setdefault(all_segments[:, number, BLOCK].tobytes(), len(blocks))
            segment[BLOCK], segment[COLUMN] = block, columns[block]
            columns[block] += 1
            firsts.setdefault(block, number)
        is_fixed = (all_segments[:, :, BAG_SIZE] == segments[:, BAG_SIZE]).all(0)
        segments[~is_fixed, BAG_SIZE] = RAGGED
        own = tuple(Block(self.shapes[first], columns[block]) for block, first in firsts.items())
        self.plan = replace(self.plan, segments=segments, blocks=own)
        self.planned = replace(self.planned, plan=replace(self.planned.plan, segments=segments, blocks=own))
        shards, shared = len(self.device_space.exchange.local_shards), []
        for block, first in firsts.items():
            lengths = all_segments[:, first, BAGS].tolist()
            whole = Block(self._global_shape(first), columns[block])
            shared.append(SharedBlock(whole, lengths, -(-max(lengths) // shards)))
        return shared

    def _compose(self) -> list[SharedBlock]:
        """The vectors of a composed feature's ids keep their padding, so that their number rarely changes."""
        exchange, numbers, name = self.device_space.exchange, self.sizes.numbers, self._name
        if (learned := self.planned.learned) and learned.weights.numel() != numbers[:, _WEIGHTS].sum():
            raise ValueError(
                f"feature {name!r}: weights of shape {list(learned.weights.shape)} for the hosts' "
                f"{numbers[:, _WEIGHTS].sum()} ids; those on the mesh must be for the global batch"
            )
        earlier = numbers[: exchange.host].sum(0).tolist()
        share = HostBatch(
            self._global_shape(0), earlier[_BAGS], earlier[_WEIGHTS], self.largest[_LONGEST_BAG]
        )
        own = self.planned.plan.with_gains() if self.largest[_WEIGHTED] else self.planned.plan
        self.planned = replace(self.planned, plan=own, share=share)
        lengths = self.sizes.segments[:, 0, BAGS].tolist()
        need = max(lengths) // len(exchange.local_shards)
        (room,) = self.device_space.sizing.fit_agreed(("composed", name), [need])
        return [SharedBlock(Block((room * exchange.shards,)), lengths, room)]

    @property
    def _name(self) -> str:
        return self.planned.features[0].feature.name

    def _global_shape(self, segment: int) -> tuple[int, ...]:
        return (int(self.sizes.examples[:, segment].sum()), *self.shapes[segment][1:])

    def start(self, distinct_rows: int) -> Lookup:
        """The lookup, with room for so many `distinct_rows` on each shard."""
        space, plan, keep_repeats = self.space, self.plan, self.cohort.settings.keep_repeats
        if self.cohort.crossing:
            routes = [self._rearranged(one, plan.blocks, [BLOCK, COLUMN]) for one in self.routes]
            on_host = answer_requests(space, plan, routes, self.requests, self.needs_gradient, keep_repeats)
            return HostsCrossingLookup(on_host, plan.blocks, self.joining)
        combines = []
        for one in self.routes:
            combine = route.combine(
                self._rearranged(one, self.joining.parts, [BLOCK, COLUMN, BAG_SIZE]), self.rooms
            )
            if self.largest[_WEIGHTED] and not self.planned.is_composed:
                combine = combine.with_gains()
            combines.append(replace(combine, has_gaps=bool(self.largest[_HAS_GAPS])))
        combining = UnsizedLineup(combines, space.sizing, of_replies=True, training=self.needs_gradient)
        ragged_ids = int(self.sizes.ids[:, plan.segments[:, BAG_SIZE] == RAGGED].sum(1).max())
        routed = Routed(self.answering.sized(0, distinct_rows), combining.sized(ragged_ids, 0))
        repeats = list(zip(self.requests, self.answers, strict=True)) if keep_repeats else None
        return ShardedLookup(
            space, plan, routed, self.rooms, self.rooms, self.needs_gradient, repeats, self.joining
        )

    def _rearranged(self, one: route.Route, blocks: tuple[Block, ...], fields: list[int]) -> route.Route:
        segments = one.combine.segments.copy()
        segments[:, fields] = self.plan.segments[:, fields]
        return one._replace(combine=replace(one.combine, segments=segments, blocks=blocks))


def start_lookups(
    cohorts: Cohorts, plans: Sequence[CohortPlan], module: int, checksum: int
) -> tuple[list[CohortPlan], list[Lookup]]:
    """Tell the shards what the plans ask of them. Also returns the plans as all hosts have them."""
    parts, team = [_Part(cohorts[planned.cohort], planned) for planned in plans], cohorts.exchange.team
    tag = Tag(module, checksum=zlib.crc32(repr([part.description() for part in parts]).encode()))
    by_part = [part.messages() for part in parts]
    messages = [[np.array([checksum])] for _ in range(team.size)]
    for message, *own in zip(messages, *by_part, strict=True):
        message += itertools.chain(*own)
    received = [iter(message) for message in team.swap(messages, tag)]
    if len({next(message).item() for message in received}) > 1:
        raise ValueError(
            "ids on the mesh must be the global batch, but the hosts have different ones; "
            "leave each host's on the CPU, or move them with te.global_batch"
        )
    for part, sent in zip(parts, by_part, strict=True):
        sizes = [list(itertools.islice(message, len(_Sizes._fields))) for message in received]
        requests = [list(itertools.islice(message, len(sent[0]) - len(sizes[0]))) for message in received]
        part.receive(
            _Sizes.stacked(cohorts.exchange.by_host(sizes)), part.space.exchange.requests_in(requests)
        )

    rows = [part.most_rows for part in parts]
    if any(rows) and not cohorts.keyed:
        rows = team.largest([part.rows for part in parts])
    lookups = list(map(_Part.start, parts, rows))
    for part, lookup in zip(parts, lookups, strict=True):
        part.cohort.remember(part.plan, lookup)
    return [part.planned for part in parts], lookups
