"""What `describe()` returns."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from torchtpuemb.backends import backend_of
from torchtpuemb.distributed.exchange import GroupExchange
from torchtpuemb.keys.keys import Keys
from torchtpuemb.lookup.cohort import Cohort
from torchtpuemb.nn.holder import Holder
from torchtpuemb.plan.partition import Partition
from torchtpuemb.plan.plan import TABLE
from torchtpuemb.storage.layout import Layout
from torchtpuemb.storage.view import exchange_of, span_of


class TableReport(NamedTuple):
    """One table's sizes, and its share of the latest lookup."""

    name: str
    rows: int
    dim: int
    slots: tuple[str, ...]  # those of the optimizer that was declared or given the table
    bytes: int  # with its slots
    shard_rows: int
    shard_bytes: int
    ids: int  # that this process looked up last
    distinct_ids: int
    storage_dtype: torch.dtype
    on_host: bool


class KeyReport(NamedTuple):
    """A keyed table's counts. The totals are of training, over all ranks, and are saved with the table."""

    name: str
    keys: int
    capacity: int
    waiting: int  # keys that have been seen, but not yet often enough
    admissions: int
    evictions: int
    misses: int  # ids that read as zeros
    latest_misses: int  # in this process's latest lookup, also if that was an evaluation
    bytes: int  # of the map, which each process has on its host

    @property
    def occupancy(self) -> float:
        return self.keys / self.capacity


class ShardReport(NamedTuple):
    """One shard's part of all the tables that are not `on_host`."""

    shard: int
    rows: int
    bytes: int
    rows_read: int | None  # distinct rows, in the latest lookup; None if it is another process's


@dataclass(frozen=True)
class Report:
    """The sizes and counts of a module's tables. It prints as a grid, in a terminal and in a notebook."""

    tables: list[TableReport]
    shards: list[ShardReport]
    padding_waste: float  # the share of the ids on the device that were padding, in the latest lookup
    compiles: int  # by XLA, in this whole process
    keyed: list[KeyReport]

    @property
    def shard_balance(self) -> float:
        """The rows that the busiest shard read, over the mean."""
        counts = [shard.rows_read for shard in self.shards if shard.rows_read is not None]
        return max(counts) * len(counts) / sum(counts) if sum(counts) else 1.0

    @property
    def host_bytes(self) -> int:
        """Of the tables that are `on_host`, with their slots."""
        return sum(table.bytes for table in self.tables if table.on_host)

    @property
    def device_bytes(self) -> int:
        """Of all the others, over all shards."""
        return sum(table.bytes for table in self.tables) - self.host_bytes

    def _grids(self) -> list[list[list[str]]]:
        return [
            _table_grid(self.tables),
            *([_key_grid(self.keyed)] if self.keyed else []),
            _shard_grid(self.shards),
            [
                ["on the devices", "on the host", "padding waste", "shard balance", "compiles"],
                [
                    *map(readable_size, (self.device_bytes, self.host_bytes)),
                    f"{self.padding_waste:.0%}",
                    f"{self.shard_balance:.2f}",
                    str(self.compiles),
                ],
            ],
        ]

    def __repr__(self) -> str:
        return "\n\n".join(map(as_text, self._grids()))

    def _repr_html_(self) -> str:
        return "".join(map(_as_html, self._grids()))


def _table_grid(tables: list[TableReport]) -> list[list[str]]:
    grid = [
        [
            "table",
            "rows",
            "dim",
            "stored",
            "slots",
            "bytes",
            "rows a shard",
            "bytes a shard",
            "ids",
            "distinct",
        ]
    ]
    for t in tables:
        stored = str(t.storage_dtype).removeprefix("torch.") + " on host" * t.on_host
        whole = f"{t.rows:,}", str(t.dim), stored, ", ".join(t.slots) or "-", readable_size(t.bytes)
        shard = f"{t.shard_rows:,}", readable_size(t.shard_bytes)
        grid.append([t.name, *whole, *shard, f"{t.ids:,}", f"{t.distinct_ids:,}"])
    return grid


def _shard_grid(shards: list[ShardReport]) -> list[list[str]]:
    rows = [
        [
            str(s.shard),
            f"{s.rows:,}",
            readable_size(s.bytes),
            "-" if s.rows_read is None else f"{s.rows_read:,}",
        ]
        for s in shards
    ]
    if len(shards) > 1 and not any(shard.rows_read for shard in shards):
        rows = [[f"each of {len(shards)}", *rows[0][1:3], "-"]]
    return [["shard", "rows", "bytes", "rows read"], *rows]


def _key_grid(tables: list[KeyReport]) -> list[list[str]]:
    counts = ("keys", "waiting", "admissions", "evictions", "misses", "latest_misses")
    return [
        ["keyed table", "occupancy", *(name.replace("_", " ") for name in counts), "map"],
        *(
            [
                t.name,
                f"{t.occupancy:.1%}",
                *(f"{getattr(t, name):,}" for name in counts),
                readable_size(t.bytes),
            ]
            for t in tables
        ),
    ]


def as_text(grid: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in grid)


def _as_html(grid: list[list[str]]) -> str:
    tags = ["th"] + ["td"] * (len(grid) - 1)
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(tags, grid, strict=True)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def readable_size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def _describe_keys(keys: Keys) -> KeyReport:
    key_map, totals = keys.map, keys.map.totals
    return KeyReport(
        keys.config.name,
        totals.size,
        keys.config.capacity,
        0 if key_map.waiting is None else len(key_map.waiting),
        totals.admissions,
        totals.evictions,
        totals.misses,
        keys.latest_misses,
        key_map.nbytes,
    )


def _sizes(holder: Holder, shards: int, tpu_layout: bool) -> tuple[int, int, int]:
    """The bytes of a table and its slots, and the rows and the bytes of each shard."""
    weight, made, config = holder.weight, holder._table.slot_tensors(), holder._table.config
    if config.on_host:  # only ranks divide it
        shards, tpu_layout = shards if isinstance(holder._exchange, GroupExchange) else 1, False
    (length, dim), shard_length = weight.shape, Partition([len(weight)], shards).shard_length
    slots = holder._table.slots.items()
    stored = [
        (weight, dim, (config.storage_dtype or weight.dtype).itemsize),
        *((made.get(name), 1 if slot.per_row else dim, weight.element_size()) for name, slot in slots),
    ]
    if not (tpu_layout or span_of(weight).stack.layout.is_tiled):
        row_bytes = sum(width * itemsize for _, width, itemsize in stored)
        return length * row_bytes, shard_length, shard_length * row_bytes
    shard_bytes = 0
    for tensor, width, itemsize in stored:
        if (
            tensor is not None
            and (span := span_of(tensor)).stack.layout.is_tiled
            and exchange_of(tensor).shards == shards
        ):
            shard_bytes += span.shard_bytes
        else:  # what it would have in a stack of its own
            layout = Layout.tiled(width, itemsize)
            shard_bytes += layout.lines_for(shard_length) * layout.width * itemsize
    return shard_bytes * shards, shard_length, shard_bytes


def describe(holders: Sequence[Holder], cohorts: Sequence[Cohort], shards: int, tpu_layout: bool) -> Report:
    ids, distinct_ids = np.zeros((2, len(holders)), np.int64)
    rows_read: dict[int, int] = {}
    handled = padding = 0
    for cohort in cohorts:
        if cohort.last is None:
            continue
        plan, partition, exchange = cohort.last.plan, cohort.space.partition, cohort.space.exchange
        whole = Partition(partition.lengths)
        counts = np.bincount(plan.segments[:, TABLE], plan.ids_in_segments(), len(partition.lengths))
        distinct = np.bincount(
            whole.tables_of(np.unique(plan.rows(whole.starts))), minlength=len(partition.lengths)
        )
        for table, number in cohort.numbers.items():
            ids[table], distinct_ids[table] = counts[number], distinct[number]
        if exchange.shards == shards:
            for shard, rows in zip(exchange.local_shards, cohort.last.rows_read(), strict=True):
                rows_read[shard] = rows_read.get(shard, 0) + len(rows)
        handled, padding = handled + cohort.last.ids, padding + cohort.last.padding

    tables = []
    for holder, count, distinct_count in zip(holders, ids.tolist(), distinct_ids.tolist(), strict=True):
        (length, dim), sizes = holder.weight.shape, _sizes(holder, shards, tpu_layout)
        name, slots = holder._table.name, tuple(holder._table.slots)
        config = holder._table.config
        stored = config.storage_dtype or holder.weight.dtype, config.on_host
        tables.append(TableReport(name, length, dim, slots, *sizes, count, distinct_count, *stored))
    shard_rows, shard_bytes = (
        sum(table.shard_rows for table in tables if not table.on_host),
        sum(table.shard_bytes for table in tables if not table.on_host),
    )
    return Report(
        tables,
        [ShardReport(shard, shard_rows, shard_bytes, rows_read.get(shard)) for shard in range(shards)],
        padding / max(handled + padding, 1),
        backend_of(holders[0]._output_device(holders[0].weight)).compiles(),
        [_describe_keys(h._table.keys) for h in holders if h._table.keys and not h.weight.is_meta],
    )
