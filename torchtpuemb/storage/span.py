"""Moving one table's rows between its stack and the host, in chunks of bounded size."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.plan.capacity import OUTSIDE
from torchtpuemb.storage import fingerprints
from torchtpuemb.storage.rounding import check_range, column_factors, salts_of
from torchtpuemb.storage.runtime import fetch
from torchtpuemb.storage.stack import Stack

_CHUNK_BYTES = 1 << 24  # how much of a table passes through the host at a time

SPREAD_OVER_PROCESSES = (
    "this table is sharded over processes, and no rank has all of it. Train it with te.optim, wrap the model "
    "with te.distributed_data_parallel or give fully_shard the table among its ignored_params, use "
    "te.checkpoint.save and te.checkpoint.load, and read or write rows with te.retrieve and te.load. To use "
    "it as an output layer, call te.retrieval.softmax_loss and te.retrieval.top_k"
)


class Span(NamedTuple):
    """One table's rows in a stack, addressed by id."""

    stack: Stack
    number: int  # of the table in the stack

    @property
    def length(self) -> int:
        return self.stack.partition.lengths[self.number]

    @property
    def rounding_state(self) -> int:
        """What the random bits of the next write in half precision follow from."""
        return int(self.stack.rounding_states[self.number])

    def set_rounding_state(self, state: int) -> None:
        self.stack.rounding_states[self.number] = state

    @property
    def chunk_length(self) -> int:
        """How many rows pass through the host at a time."""
        return max(1, _CHUNK_BYTES // (self.stack.layout.width * self.stack.dtype.itemsize))

    @property
    def shard_bytes(self) -> int:
        """Its share of each shard's buffer, with that of the padding. A stack's shares add up exactly."""
        partition = self.stack.partition
        start, stop = (
            int(row) * self.stack.shard_bytes // partition.shard_length
            for row in partition.starts[self.number :][:2]
        )
        return stop - start

    def view(self) -> Tensor | None:
        """The table as a plain tensor, if all of it is in the host's memory as one."""
        is_at_hand = self.stack.runtime.is_host and not (self.stack.exchange.is_sharded or self.stack.is_half)
        return self.stack.slice(self.number).detach() if is_at_hand else None

    def local_chunks(self) -> Iterator[Tensor]:
        """The values of `local_ids` on the host, in order and as they are stored. They may be views."""
        stack = self.stack
        if stack.runtime.is_host:
            yield (
                stack.stored(self.number)
                .detach()[: sum(map(len, self.local_ids()))]
                .view(stack.storage_dtype)
            )
        else:
            yield from (self.read(ids).to(stack.storage_dtype) for ids in self.local_ids())

    def local_ids(self, chunk_length: int | None = None) -> Iterator[np.ndarray]:
        """The ids that this process holds, in ascending chunks."""
        partition, shards = self.stack.partition, self.stack.exchange.local_shards
        step = max(1, (chunk_length or self.chunk_length) // len(shards))
        for start in range(0, partition.starts[self.number + 1] - partition.starts[self.number], step):
            parts = [partition.ids(self.number, shard, start, start + step) for shard in shards]
            yield parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))

    def ids_of(self, index: Any) -> np.ndarray | None:
        """The rows that an index of torch's takes, if it is a slice, an id or a vector of ids."""
        if isinstance(index, slice):
            return np.arange(*index.indices(self.length)) if (index.step or 1) > 0 else None
        if type(index) not in (int, list, np.ndarray, Tensor):
            return None
        ids, length = np.asarray(fetch(index) if isinstance(index, Tensor) else index), self.length
        is_rows = ids.dtype == np.int64 and ids.ndim < 2 and ((-length <= ids) & (ids < length)).all()
        return np.asarray(ids % length) if is_rows else None

    def in_chunks(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """`ids` in chunks to `read`. Hosts that run one program get as many, so some may be empty."""
        (most,) = self.stack.exchange.agree([len(ids)])
        for start in range(0, max(most, 1), self.chunk_length):
            yield ids[start : start + self.chunk_length]

    def read(self, ids: np.ndarray) -> Tensor:
        """A CPU copy of the rows `ids`, which must be in range. Rows that other processes hold read as 0."""
        return self._fetch(ids, self.stack.gather, self._on_host(len(ids)).zero_())

    def fingerprints(self, ids: np.ndarray) -> np.ndarray:
        """Those of the rows `ids`, which this process holds. A device sends the host nothing else."""
        stack = self.stack
        if stack.runtime.is_host:
            rows = stack.partition.locate(self.number, ids)[1] if stack.exchange.is_sharded else ids
            return fingerprints.on_host(stack.stored(self.number), rows)
        factors = [torch.from_numpy(fingerprints.factors_for(stack.dim))[None]]

        def compute(index: Tensor) -> Tensor:
            sent = stack.exchange.from_host(factors * len(stack.exchange.local_shards), stack.runtime.send)
            return fingerprints.on_device(stack.gather_bits(index), stack.exchange.to_shard(sent))

        found = [
            self._fetch(chunk, compute, torch.empty(len(chunk), 1, dtype=torch.int64, device="cpu"))
            for chunk in self.in_chunks(ids)
        ]
        return torch.cat(found).numpy().ravel()

    def is_finite(self) -> bool:
        """Whether all of this process's rows are. They are tested where they lie."""
        stack = self.stack
        if stack.runtime.is_host:
            return all(
                torch.stack(rows.aminmax()).isfinite().all() for rows in self.local_chunks() if len(rows)
            )

        def test(index: Tensor) -> Tensor:
            return (stack.gather(index).abs() < torch.inf).all(1, keepdim=True)

        # Every chunk, also after a bad one: the hosts of a mesh run the same programs.
        verdicts = [
            bool(self._fetch(ids, test, torch.empty(len(ids), 1, dtype=torch.bool, device="cpu")).all())
            for ids in self.local_ids()
        ]
        return all(verdicts)

    @torch.no_grad()
    def _fetch(self, ids: np.ndarray, compute: Callable[[Tensor], Tensor], out: Tensor) -> Tensor:
        """Set the row of `out` for each of the `ids` that is held here to what its shard computes for it."""
        exchange = self.stack.exchange
        for held, rows, size in self._chunks(ids):
            parts = exchange.to_host(exchange.to_whole(compute(self._send(rows, size))))
            for part, positions in zip(parts, held, strict=True):
                out.index_copy_(0, positions, part[: len(positions)])
        return out

    @torch.no_grad()
    def write(self, ids: np.ndarray, values: Tensor) -> None:
        """Set those of the distinct rows `ids` that this process holds, from a CPU tensor."""
        exchange, runtime, layout = self.stack.exchange, self.stack.runtime, self.stack.layout
        check_range("a table's new rows", values, self.stack.storage_dtype)
        for held, rows, size in self._chunks(ids):
            parts = [self._on_host(size).zero_() for _ in held]
            for part, positions in zip(parts, held, strict=True):
                part[: len(positions)] = values.index_select(0, positions)
            self.stack.scatter(
                self._send(rows, size),
                self._send([*map(layout.leaders, rows)], size) if layout.per_line > 1 else None,
                exchange.to_shard(exchange.from_host(parts, runtime.send)),
            )
            runtime.wait()  # or the chunks would pile up on the host

    @torch.no_grad()
    def fill(self, fill: Callable[[np.ndarray, Tensor], object], stop: int | None = None) -> None:
        """Set this process's rows, or those before the id `stop`, one chunk at a time.

        `fill(ids, out)` writes them into a CPU tensor.
        """
        view = self.view()
        for ids in self.local_ids():
            ids = ids if stop is None else ids[: np.searchsorted(ids, stop)]
            if view is None:
                fill(ids, values := self._on_host(len(ids)))
                self.write(ids, values)
            elif len(ids):
                fill(ids, view[ids[0] : ids[-1] + 1])

    def copy_from(self, other: "Span", *, is_update: bool = False) -> None:
        """Copy a table of the same shape, however either is stored.

        Args:
            is_update: Whether half precision rounds stochastically. Otherwise it takes the nearest values.
        """
        stack, theirs, ours = self.stack, other.stack.exchange, self.stack.exchange
        if theirs.spans_processes and (theirs.shards, theirs.local_shards) != (
            ours.shards,
            ours.local_shards,
        ):
            raise RuntimeError(SPREAD_OVER_PROCESSES)

        def copy(ids: np.ndarray, out: Tensor) -> None:
            out.copy_(other.read(ids))
            if is_update and stack.is_half:
                out.copy_(self.rounded(ids, out))

        self.fill(copy)
        self.set_rounding_state(self.rounding_state + is_update)

    def rounded(self, ids: np.ndarray, values: Tensor) -> Tensor:
        """New values of the rows `ids`, on the host, rounded stochastically to half precision."""
        stack, tables = self.stack, np.full(len(ids), self.number)
        salts = salts_of(stack.rounding_states, stack.partition.length_array, tables, ids)
        return stack.rounded(values, *map(torch.from_numpy, (salts, column_factors(stack.dim))))

    def _on_host(self, length: int) -> Tensor:
        return torch.empty(length, self.stack.dim, dtype=self.stack.dtype, device="cpu")

    def _chunks(self, ids: np.ndarray) -> Iterator[tuple[list[Tensor], list[np.ndarray], int]]:
        """For each chunk: the positions and the rows of each local shard's ids, and a buffer size."""
        partition, exchange, runtime = self.stack.partition, self.stack.exchange, self.stack.runtime
        # Hosts that run one program must all run it, even those that have none of the rows.
        for start in range(0, max(len(ids), exchange.hosts_in_whole > 1), self.chunk_length):
            owners, rows = partition.locate(self.number, ids[start : start + self.chunk_length])
            held = [np.flatnonzero(owners == shard) for shard in exchange.local_shards]
            (size,) = exchange.agree([max(map(len, held))])
            if runtime.fixed_shapes:
                size = 1 << max(size - 1, 0).bit_length()  # few sizes, so few compiles
            positions = [torch.from_numpy(start + own) for own in held]
            yield positions, [rows[own] + partition.starts[self.number] for own in held], size

    def _send(self, indices: list[np.ndarray], size: int) -> Tensor:
        """Each local shard's indices on the device, padded to `size`."""
        exchange, runtime = self.stack.exchange, self.stack.runtime
        padded = np.full((len(indices), size), OUTSIDE, np.int64 if runtime.is_host else np.int32)
        for part, own in zip(padded, indices, strict=True):
            part[: len(own)] = own
        return exchange.to_shard(exchange.from_host([*map(torch.from_numpy, padded)], runtime.send))
