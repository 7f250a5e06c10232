"""The keyed tables' share of a call: keys become rows, and in training new keys are admitted.

Every process has the whole map. They tell each other what they saw, so all make the same decisions.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch, _xla
from torchtpuemb.engines.engine import Engine
from torchtpuemb.engines.gradient import RowGradient
from torchtpuemb.engines.hosts import SHARING, Tag
from torchtpuemb.keys.fresh_rows import Admitted, start_rows
from torchtpuemb.keys.holds import Call, Watch
from torchtpuemb.keys.index import ABSENT, NOTHING
from torchtpuemb.keys.map import Decision
from torchtpuemb.keys.state import Keys
from torchtpuemb.nn.requests import Request
from torchtpuemb.plan.plan import BAGS, FIRST_BAG
from torchtpuemb.traits import Traits


class Member(NamedTuple):
    """A keyed table, which is the table `number` of `engine`."""

    engine: Engine
    number: int
    weight: Tensor
    traits: Traits
    keys: Keys


class _Sighting(NamedTuple):
    """What one process, or all, saw of one table."""

    found: np.ndarray  # rows, if the table evicts
    missing: np.ndarray  # keys
    held: np.ndarray  # rows that the other processes do not know to be held
    open_calls: Any


class _Missing(NamedTuple):
    """Keys that have no row. If they get one, it goes to `rows[places]`."""

    keys: np.ndarray
    rows: np.ndarray
    places: np.ndarray


class _Use:
    """The runs of one call's plans that read one table."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.keys: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []  # views of the requests' `rows`
        self.missing: list[_Missing] = []

    def find(self, keys: np.ndarray, rows: np.ndarray) -> None:
        self.keys.append(keys)
        self.rows.append(rows)
        if len(places := self.member.keys.map.index.find_into(keys, rows)):
            self.missing.append(_Missing(keys[places], rows, places))

    def find_again(self) -> None:
        missing, self.missing = self.missing, []
        for keys, rows, places in missing:
            rows[places] = found = self.member.keys.map.index.find(keys)
            if (is_absent := found == ABSENT).any():
                self.missing.append(_Missing(keys[is_absent], rows, places[is_absent]))

    def sighting(self) -> _Sighting:
        keys, missing = self.member.keys, _join([part.keys for part in self.missing])
        if not keys.table.evict:
            return _Sighting(NOTHING, missing, NOTHING, keys.holds.open_calls())
        _release_dropped_gradients(self.member)
        return _Sighting(_join(self.rows), missing, _join(keys.holds.own_rows()), keys.holds.open_calls())


class KeyedTables:
    """Those of one module, by their group and their number in it."""

    def __init__(self, members: Mapping[tuple[int, int], Member]) -> None:
        self._members = members
        engine = next(iter(members.values())).engine
        self._exchange, self._is_static = engine.exchange, engine.is_static

    def map(self, requests: Sequence[Request], module: int, training: bool) -> tuple[list[Request], Watch]:
        """The requests with their `rows`, and what has to follow their output."""
        uses: dict[tuple[int, int], _Use] = {}
        rows, watch = [self._find(request, uses) for request in requests], Watch()
        # A frozen table is only read: an eviction would lose a row that nothing can train again.
        trained = {place: use for place, use in uses.items() if use.member.weight.requires_grad}
        if not training:
            for use in trained.values():
                _hold_without_counting(use, watch)
        elif _torch.is_in_backward():
            for use in trained.values():
                _replay(use, watch)
        elif trained:
            sightings = {place: use.sighting() for place, use in trained.items()}
            for place, decision in self._admit(self._of_all_ranks(sightings, requests, module)).items():
                _finish(trained[place], decision, watch)

        may_miss = set()
        for place, use in uses.items():
            keys = use.member.keys
            keys.latest_misses = sum(len(part.keys) for part in use.missing)
            # Bags that lose a key are ragged, and XLA must run one program whether any does or not.
            admits_all = training and place in trained and keys.table.admit_after == 1
            if use.missing or (self._is_static and not admits_all):
                may_miss.add(place[0])
        return [
            request if own is None else request._replace(rows=own, may_miss=request.group in may_miss)
            for request, own in zip(requests, rows, strict=True)
        ], watch

    def _find(self, request: Request, uses: dict[tuple[int, int], _Use]) -> np.ndarray | None:
        plan, rows = request.plan, None
        for source, segment in zip(request.sources, plan.segments.tolist(), strict=True):
            if member := self._members.get(place := (request.group, source.table)):
                if rows is None:
                    rows = np.empty_like(plan.ids) if len(request.sources) == 1 else plan.ids.copy()
                if place not in uses:
                    uses[place] = _Use(member)
                first = segment[FIRST_BAG]
                part = slice(plan.offsets[first], plan.offsets[first + segment[BAGS]])
                uses[place].find(plan.ids[part], rows[part])
        return rows

    def _of_all_ranks(
        self, sightings: dict[tuple[int, int], _Sighting], requests: Sequence[Request], module: int
    ) -> dict[tuple[int, int], _Sighting]:
        if not self._exchange.spans_processes:
            if not self._exchange.is_sharded and _torch.ranks_of_enclosing_ddp() > 1:
                raise RuntimeError(
                    f"table {self._members[next(iter(sightings))].traits.name!r} is keyed, and under "
                    "DistributedDataParallel each rank would give its rows to other keys; build it with "
                    "shard_over=<ProcessGroup>, and wrap the model with te.distributed_data_parallel"
                )
            return sightings
        message: list[Any] = []
        for place, sighting in sightings.items():
            key_map = self._members[place].keys.map
            message += [*place, key_map.seed, key_map.totals.clock, key_map.totals.admissions], *sighting
        checksum = zlib.crc32(repr([*sightings, *(request.checksum for request in requests)]).encode())
        return self._merge(self._exchange.hosts.share(message, Tag(module, SHARING, checksum)))

    def serve(self, messages: Sequence[Sequence[np.ndarray]]) -> None:
        """Follow the other ranks' lookup, in a rank that has none of its own."""
        sightings = self._merge(messages)
        for place in sightings:
            _release_dropped_gradients(self._members[place])
        for place, decision in self._admit(sightings).items():
            _hold(self._members[place].keys, decision, NOTHING, NOTHING)

    def _merge(self, messages: Sequence[Sequence[np.ndarray]]) -> dict[tuple[int, int], _Sighting]:
        merged, by_field = {}, list(zip(*filter(None, messages), strict=True))
        for start in range(0, len(by_field), 1 + len(_Sighting._fields)):
            headers, *parts = by_field[start : start + 1 + len(_Sighting._fields)]
            group, number, seed, *progress = headers[0].tolist()
            key_map = self._members[group, number].keys.map
            if any(header[3:].tolist() != progress for header in headers):
                raise RuntimeError(
                    f"table {key_map.table.name!r} has other keys on some ranks; every rank must load the "
                    "same state, and reset the table together"
                )
            key_map.seed = seed  # the ranks may have been seeded differently
            merged[group, number] = _Sighting(*map(np.concatenate, parts))
        return merged

    def _admit(self, sightings: Mapping[tuple[int, int], _Sighting]) -> dict[tuple[int, int], Decision]:
        decisions = {place: _decide(self._members[place].keys, seen) for place, seen in sightings.items()}
        if self._is_static:
            _xla.sync()  # so that the model's program is cut in the same place with new keys and without
        by_engine = defaultdict(list)
        for place, decision in decisions.items():
            engine, number, weight, _, keys = self._members[place]
            if len(decision.rows) and decision.rows[-1] < keys.map.totals.size:
                keys.holds.note_eviction()
            keys.map.apply(decision)
            if len(decision.rows) or self._is_static:  # XLA writes all tables, to keep one program
                by_engine[engine].append(Admitted(number, weight, keys, decision.keys, decision.rows))
        for engine, tables in by_engine.items():
            if any(len(table.rows) for table in tables):
                start_rows(engine, tables)
        return decisions


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays) if arrays else NOTHING


def _release_dropped_gradients(member: Member) -> None:
    """`zero_grad()` may come without a step, as after an overflow."""
    gradient = member.weight.grad
    is_zeroed = type(gradient) is RowGradient and gradient.value.rows is None
    if (gradient is None or is_zeroed) and member.traits.hits is None:
        member.keys.holds.drop_gradients()


def _decide(keys: Keys, seen: _Sighting) -> Decision:
    if not _remembers_calls(keys):
        return keys.map.decide(seen.found, seen.missing, ())
    keys.holds.keep_only(set(seen.open_calls))
    return keys.map.decide(seen.found, seen.missing, [seen.held, *keys.holds.common_rows()])


def _remembers_calls(keys: Keys) -> bool:
    """Otherwise a key gets its row at once and for good, so a later lookup cannot differ."""
    return keys.table.evict is not None or keys.table.admit_after > 1


def _hold(keys: Keys, decision: Decision, own_keys: np.ndarray, own_rows: np.ndarray) -> Call:
    held = np.concatenate([decision.found, decision.rows]) if len(decision.rows) else decision.found
    call = Call(keys.map.totals.clock, own_keys, own_rows, held if keys.table.evict else NOTHING)
    if _remembers_calls(keys):
        keys.holds.add(call)
    return call


def _finish(use: _Use, decision: Decision, watch: Watch) -> None:
    keys = use.member.keys
    if len(decision.rows):
        use.find_again()
    if _remembers_calls(keys):
        call = _hold(keys, decision, _join(use.keys), _join(use.rows))
        if use.member.traits.lookup_rules.counts_hits:
            keys.holds.note_gradient(call)
        elif torch.is_grad_enabled():
            watch.add(keys.holds, call)
        else:
            call.awaits_replay = _torch.is_in_custom_function()


def _hold_without_counting(use: _Use, watch: Watch) -> None:
    """A lookup in `eval()` can have a gradient too."""
    keys = use.member.keys
    if keys.table.evict and torch.is_grad_enabled():
        keys.holds.add(call := Call(None, NOTHING, NOTHING, _join(use.rows)))
        watch.add(keys.holds, call)


def _replay(use: _Use, watch: Watch) -> None:
    """Activation checkpointing is repeating a call. It reads what it read then, and counts nothing."""
    holds = use.member.keys.holds
    if call := holds.replay(_join(use.keys)):
        watch.add(holds, call)
        use.missing, start = [], 0
        for keys, rows in zip(use.keys, use.rows, strict=True):
            rows[:], start = call.rows[start : start + len(rows)], start + len(rows)
            if len(places := np.flatnonzero(rows == ABSENT)):
                use.missing.append(_Missing(keys[places], rows, places))
