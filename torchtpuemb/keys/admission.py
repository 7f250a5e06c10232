"""The keyed tables' stage of a lookup: keys become rows, and in training new keys are admitted.

Every process has the whole map. They tell each other what they saw, so all make the same decisions.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb._recycling import FOR_PLANS
from torchtpuemb._threading import uninterrupted
from torchtpuemb.backends import exchange_over
from torchtpuemb.distributed.team import Message, Tag, Team
from torchtpuemb.gradient.row_gradient import RowGradient
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.keys.fresh_rows import Admitted, start_rows, starting_fill
from torchtpuemb.keys.holds import Call, Watch
from torchtpuemb.keys.index import ABSENT, NOTHING
from torchtpuemb.keys.keys import Keys
from torchtpuemb.keys.map import Decision
from torchtpuemb.plan.plan import TABLE, Plan
from torchtpuemb.storage.view import span_of

ADMISSION = -1  # stands for the cohort in the tag of this stage's messages

Address = tuple[int, int]  # a table's cohort, and its number there


class Member(NamedTuple):
    """One keyed table of a module, with what its lookups need to know of it."""

    space: RowSpace
    parameter: Tensor
    keys: Keys
    is_stand_in: bool  # whether lookups read another tensor than `parameter`, as under `functional_call`
    counts_only_hits: bool


class Mapped(NamedTuple):
    """The rows that one plan's ids stand for."""

    rows: np.ndarray
    may_miss: bool  # whether some may be `ABSENT`


class _Sighting(NamedTuple):
    """What one process, or all, saw of one table."""

    found: np.ndarray  # rows, if the table evicts
    missing: np.ndarray  # keys
    held: np.ndarray  # rows that the other processes do not know to be held
    open_calls: Any


class _Missing(NamedTuple):
    """Keys that have no row. If they get one, it goes to `rows[positions]`."""

    keys: np.ndarray
    rows: np.ndarray
    positions: np.ndarray


class _Use:
    """The segments of one lookup's plans that read one table."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.keys: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []  # views of the result's
        self.missing: list[_Missing] = []

    def find(self, keys: np.ndarray, rows: np.ndarray) -> None:
        self.keys.append(keys)
        self.rows.append(rows)
        if len(positions := self.member.keys.map.index.find_into(keys, rows)):
            self.missing.append(_Missing(keys[positions], rows, positions))

    def find_again(self) -> None:
        missing, self.missing = self.missing, []
        for keys, rows, positions in missing:
            rows[positions] = found = self.member.keys.map.index.find(keys)
            if (is_absent := found == ABSENT).any():
                self.missing.append(_Missing(keys[is_absent], rows, positions[is_absent]))

    def sighting(self) -> _Sighting:
        keys, missing = self.member.keys, _join([missing.keys for missing in self.missing])
        keys.settle()
        if not keys.config.evict:
            return _Sighting(NOTHING, missing, NOTHING, keys.holds.open_calls())
        _release_dropped_gradients(self.member)
        return _Sighting(_join(self.rows), missing, _join(keys.holds.own_rows()), keys.holds.open_calls())


class KeyedTables:
    """The keyed tables of one module. The module's lock must be held around each call."""

    def __init__(self, members: Mapping[Address, Member]) -> None:
        self._members = members
        self._exchange = next(iter(members.values())).space.exchange
        self._runtimes = {member.space.runtime for member in members.values()}
        self._has_compared = self._exchange.is_sharded

    def map(
        self, plans: Sequence[tuple[int, Plan]], tag: Tag | None, training: bool
    ) -> tuple[list[Mapped | None], Watch]:
        """The rows of each (cohort, plan) that has keys, and what has to follow the lookup's output.

        Args:
            tag: That of the messages, if the tables are sharded over processes.
        """
        uses: dict[Address, _Use] = {}
        rows, watch = [(cohort, self._find(cohort, plan, uses)) for cohort, plan in plans], Watch()
        if not self._has_compared and torch.is_grad_enabled() and (ddp := _torch.enclosing_ddp()):
            self._compare_replicas(exchange_over(ddp.process_group).team)
        counted = {}
        for address, use in uses.items():
            # A frozen table is only read: an eviction would lose a row that nothing can train again.
            if not use.member.parameter.requires_grad:
                continue
            if training and _can_admit(use):
                counted[address] = use
            else:
                _hold_without_counting(use, watch)
        if counted and _torch.is_in_backward():
            for use in counted.values():
                _replay(use, watch)
        elif counted:
            sightings = self._of_all_ranks({address: use.sighting() for address, use in counted.items()}, tag)
            for address, decision in self._admit(sightings).items():
                _finish(counted[address], decision, watch)

        may_miss = set()
        for address, use in uses.items():
            keys = use.member.keys
            keys.latest_misses = sum([len(missing.keys) for missing in use.missing])
            # Bags that lose a key are ragged, and a compiled program must serve whether any does or not.
            admits_all = address in counted and keys.config.admit_after == 1
            if use.missing or (use.member.space.runtime.fixed_shapes and not admits_all):
                may_miss.add(address[0])
        return [None if own is None else Mapped(own, cohort in may_miss) for cohort, own in rows], watch

    def _compare_replicas(self, team: Team) -> None:
        """Raise unless all ranks have the same keys. DDP has given them the first's rows, but no keys."""
        for member in self._members.values():
            if len(set(team.gather(zlib.crc32(member.keys.saved().keys.tobytes())))) > 1:
                raise RuntimeError(
                    f"the keyed table {member.keys.config.name!r} has other keys on some ranks, and "
                    "DistributedDataParallel copies only its rows; load the same state on every rank"
                )
        self._has_compared = True

    def _find(self, cohort: int, plan: Plan, uses: dict[Address, _Use]) -> np.ndarray | None:
        members = [self._members.get((cohort, table)) for table in plan.segments[:, TABLE].tolist()]
        if not any(members):
            return None
        rows = FOR_PLANS.empty(plan.ids.shape, np.int64)
        for segment, own in enumerate(plan.segment_slices()):
            if member := members[segment]:
                if (address := (cohort, plan.segments.item(segment, TABLE))) not in uses:
                    uses[address] = _Use(member)
                uses[address].find(plan.ids[own], rows[own])
            else:
                rows[own] = plan.ids[own]
        return rows

    def _of_all_ranks(self, sightings: dict[Address, _Sighting], tag: Tag | None) -> dict[Address, _Sighting]:
        if tag is None:
            if not self._exchange.is_sharded and _torch.enclosing_ddp():
                raise RuntimeError(
                    f"table {self._members[next(iter(sightings))].keys.config.name!r} is keyed, and under "
                    "DistributedDataParallel each rank would give its rows to other keys; build it with "
                    "shard_over=<ProcessGroup>, and wrap the model with te.distributed_data_parallel"
                )
            return sightings
        message: list[Any] = []
        for address, sighting in sightings.items():
            key_map = self._members[address].keys.map
            message += [*address, key_map.seed, key_map.totals.clock, key_map.totals.admissions], *sighting
        tag = Tag(tag.module, ADMISSION, zlib.crc32(repr([*sightings]).encode(), tag.checksum))
        return self._merge(self._exchange.team.share([np.asarray(field, np.int64) for field in message], tag))

    def serve(self, messages: Sequence[Message]) -> None:
        """Follow the other ranks' lookup, in a rank that has none of its own."""
        sightings = self._merge(messages)
        for address in sightings:
            _release_dropped_gradients(self._members[address])
        for address, decision in self._admit(sightings).items():
            _hold(self._members[address].keys, decision, NOTHING, NOTHING)

    def _merge(self, messages: Sequence[Message]) -> dict[Address, _Sighting]:
        merged, by_field = {}, list(zip(*filter(None, messages), strict=True))
        for start in range(0, len(by_field), 1 + len(_Sighting._fields)):
            headers, *fields = by_field[start : start + 1 + len(_Sighting._fields)]
            cohort, number, seed, *progress = headers[0].tolist()
            key_map = self._members[cohort, number].keys.map
            if any(header[3:].tolist() != progress for header in headers):
                raise RuntimeError(
                    f"table {key_map.config.name!r} has other keys on some ranks; every rank must load the "
                    "same state, and reset the table together"
                )
            key_map.seed = seed  # the ranks may have been seeded differently
            merged[cohort, number] = _Sighting(*map(np.concatenate, fields))
        return merged

    def _admit(self, sightings: Mapping[Address, _Sighting]) -> dict[Address, Decision]:
        for runtime in self._runtimes:
            runtime.launch()  # so that the model's program is cut alike with new keys and without
        if sum([len(seen.missing) for seen in sightings.values()]):
            with uninterrupted():
                return self._admit_new_keys(sightings)
        decisions = {}
        for address, seen in sightings.items():  # with no new key, nothing can be refused
            decisions[address] = _decide(member := self._members[address], seen)
            member.keys.map.apply(decisions[address])
        return decisions

    def _admit_new_keys(self, sightings: Mapping[Address, _Sighting]) -> dict[Address, Decision]:
        """Decide for all tables and only then change any, so that an error leaves them as they were."""
        decisions = {address: _decide(self._members[address], seen) for address, seen in sightings.items()}
        by_space = defaultdict(list)
        for (cohort, number), decision in decisions.items():
            space, parameter, keys, *_ = self._members[cohort, number]
            if len(decision.rows) or space.runtime.fixed_shapes:  # writing all keeps to one program
                fill = starting_fill(keys, decision.keys)
                by_space[space].append(Admitted(number, parameter, keys, decision.keys, decision.rows, fill))
        for address, decision in decisions.items():
            keys = self._members[address].keys
            if len(decision.rows) and decision.rows[-1] < keys.map.totals.size:
                keys.holds.note_eviction()
            keys.map.apply(decision)
        for space, tables in by_space.items():
            if any(len(table.rows) for table in tables):
                start_rows(space, tables)
        return decisions


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays) if arrays else NOTHING


def _can_admit(use: _Use) -> bool:
    if not use.member.keys.admits:
        return False
    if use.member.is_stand_in and use.missing:
        raise RuntimeError(
            f"the keyed table {use.member.keys.config.name!r} has no row for some keys, and cannot start one "
            "in the tensor that torch.func.functional_call put in place of its weight; look the batch up "
            "once before you compute that tensor, or call eval() to read such keys as zeros"
        )
    return not use.member.is_stand_in


def _release_dropped_gradients(member: Member) -> None:
    """Release rows whose gradient is gone. `zero_grad()` may come without a step, as after an overflow."""
    gradient = member.parameter.grad
    if gradient is None or (type(gradient) is RowGradient and gradient.value.sparse is None):
        member.keys.holds.drop_gradients()


def _decide(member: Member, seen: _Sighting) -> Decision:
    keys = member.keys
    if len(seen.missing) and span_of(member.parameter).stack.is_shared:
        raise RuntimeError(
            f"the keyed table {keys.config.name!r} is in shared memory, but its keys are not, so the other "
            "processes would misread a new key's row; share it only in eval(), and train it on several "
            "processes with shard_over=<ProcessGroup>"
        )
    if not _remembers_calls(keys):
        return keys.map.decide(seen.found, seen.missing, ())
    keys.holds.keep_only(set(seen.open_calls))
    return keys.map.decide(seen.found, seen.missing, [seen.held, *keys.holds.common_rows()])


def _remembers_calls(keys: Keys) -> bool:
    """Whether a later lookup of the same keys can read other rows."""
    return keys.config.evict is not None or keys.config.admit_after > 1


def _hold(keys: Keys, decision: Decision, own_keys: np.ndarray, own_rows: np.ndarray) -> Call:
    held = np.concatenate([decision.found, decision.rows]) if len(decision.rows) else decision.found
    call = Call(keys.map.totals.clock, own_keys, own_rows, held if keys.config.evict else NOTHING)
    if _remembers_calls(keys):
        keys.holds.add(call)
    return call


def _finish(use: _Use, decision: Decision, watch: Watch) -> None:
    keys = use.member.keys
    if len(decision.rows):
        use.find_again()
    if _remembers_calls(keys):
        call = _hold(keys, decision, _join(use.keys), _join(use.rows))
        if use.member.counts_only_hits:
            keys.holds.note_hits(call)
        elif torch.is_grad_enabled():
            watch.add(keys.holds, call)
        else:
            call.awaits_replay = _torch.is_in_custom_function()


def _hold_without_counting(use: _Use, watch: Watch) -> None:
    """Hold the rows of a lookup that admits nothing, such as one in `eval()`. It can have a gradient too."""
    keys = use.member.keys
    if keys.config.evict and torch.is_grad_enabled():
        watch.hold(keys.holds, _join(use.rows))


def _replay(use: _Use, watch: Watch) -> None:
    """Read what a call read before, and count nothing, when activation checkpointing repeats it."""
    holds = use.member.keys.holds
    if call := holds.replay(_join(use.keys)):
        watch.add(holds, call)
        use.missing, start = [], 0
        for keys, rows in zip(use.keys, use.rows, strict=True):
            rows[:], start = call.rows[start : start + len(rows)], start + len(rows)
            if len(positions := np.flatnonzero(rows == ABSENT)):
                use.missing.append(_Missing(keys[positions], rows, positions))
