"""From each device's part of a plan's blocks to the blocks of the global batch, and back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtpuemb.distributed.exchange import Exchange
from torchtpuemb.gradient.space import RowSpace
from torchtpuemb.plan.pieces import parts_of
from torchtpuemb.plan.plan import Block


class Joining:
    """The way for blocks that are all this process's, which its shards share in equal parts."""

    def __init__(self, exchange: Exchange, blocks: tuple[Block, ...]) -> None:
        self._exchange, self._blocks = exchange, blocks
        self.parts = parts_of(blocks, len(exchange.local_shards))  # as each shard has them

    def join(self, parts: list[Tensor]) -> list[Tensor]:
        if self.parts is self._blocks:
            return parts
        blocks = []
        for whole, block in zip(map(self._exchange.to_whole, parts), self._blocks, strict=True):
            if len(whole) != block.length:  # the devices do not divide the batch
                whole = whole[: block.length]
            blocks.append(whole.reshape(*block.shape, whole.shape[1]).detach())
        return blocks

    def split(self, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inverse of `join`."""
        if self.parts is self._blocks:
            return blocks
        parts = []
        for block, part in zip(blocks, self.parts, strict=True):
            whole = block.reshape(-1, block.shape[-1])
            if missing := part.length * self._exchange.shards - len(whole):
                whole = torch.nn.functional.pad(whole, (0, 0, 0, missing))
            parts.append(self._exchange.to_shard(whole.clone()))  # the model may have sharded it otherwise
        return parts


class SharedBlock(NamedTuple):
    """A block to which each host gives some vectors."""

    whole: Block
    lengths: Sequence[int]  # of each host's part, which its shards share equally
    room: int  # for each shard's part of that


class HostsJoining(Joining):
    """The way for blocks that several hosts share. A block that is as long as all the room keeps its gaps."""

    def __init__(self, space: RowSpace, blocks: Sequence[SharedBlock]) -> None:
        self._space, self._exchange, self._shared = space, space.exchange, blocks
        self.parts = tuple(Block((block.room,), block.whole.columns) for block in blocks)

    def join(self, parts: list[Tensor]) -> list[Tensor]:
        return list(map(self._without_gaps, map(self._exchange.to_whole, parts), self._shared))

    def split(self, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(map(self._exchange.to_shard, map(self._with_gaps, blocks, self._shared)))

    def from_host(self, own_blocks: Sequence[Tensor]) -> list[Tensor]:
        """`join`, of this host's part of each block, on the CPU."""
        blocks = []
        for own, block in zip(own_blocks, self._shared, strict=True):
            shards, width = len(self._exchange.local_shards), own.shape[-1]
            padded = own.new_zeros(shards * block.room, width)
            padded[self._places(block, self._exchange.host)] = own.reshape(-1, width)
            whole = self._space.send(padded.view(shards, block.room, width).unbind())
            blocks.append(self._without_gaps(whole, block))
        return blocks

    def to_host(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        """The inverse of `from_host`, as matrices."""
        wholes = list(map(self._with_gaps, blocks, self._shared))
        return [
            torch.cat(parts)[self._places(block, self._exchange.host)]
            for parts, block in zip(self._exchange.all_to_host(wholes), self._shared, strict=True)
        ]

    def _without_gaps(self, whole: Tensor, block: SharedBlock) -> Tensor:
        if len(whole) != block.whole.length:
            whole = whole.index_select(0, self._send(self._all_places(block)))
        return whole.reshape(*block.whole.shape, whole.shape[1]).detach()

    def _with_gaps(self, given: Tensor, block: SharedBlock) -> Tensor:
        whole, size = given.reshape(-1, given.shape[-1]), block.room * self._exchange.shards
        if len(whole) == size:
            return whole.clone()  # the model may have sharded it otherwise
        sources = np.full(size, len(whole))
        sources[self._all_places(block)] = np.arange(len(whole))
        return torch.nn.functional.pad(whole, (0, 0, 0, 1)).index_select(0, self._send(sources))

    def _places(self, block: SharedBlock, host: int) -> np.ndarray:
        """Where a host's vectors are in the room of its shards."""
        length = block.lengths[host]
        shard, place = np.divmod(np.arange(length), max(-(-length // len(self._exchange.local_shards)), 1))
        return shard * block.room + place

    def _all_places(self, block: SharedBlock) -> np.ndarray:
        room = block.room * len(self._exchange.local_shards)
        return np.concatenate([host * room + self._places(block, host) for host in range(len(block.lengths))])

    def _send(self, index: np.ndarray) -> Tensor:
        # As data, so that one program serves every way to deal out a number of examples.
        return self._space.runtime.send(torch.from_numpy(index.astype(np.int32)))
