"""TensorFlow's shards: which ids each holds. They are unrelated to how a table is stored here."""

from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from torchtpuemb.config import check_choice
from torchtpuemb.proto import TPUEmbeddingConfiguration

Strategy = Literal["div", "mod"]


class Shard(NamedTuple):
    """One of the parts that TensorFlow would cut a table into."""

    num_shards: int
    shard_id: int
    strategy: Strategy

    def check(self, owner: str) -> None:
        check_choice(owner, "strategy", self.strategy, ("div", "mod"))
        if not isinstance(self.num_shards, Integral) or self.num_shards < 1:
            raise ValueError(f"{owner}: num_shards must be a whole number above 0, not {self.num_shards!r}")
        if not isinstance(self.shard_id, Integral) or not 0 <= self.shard_id < self.num_shards:
            raise ValueError(
                f"{owner}: shard_id must be from 0 to {self.num_shards - 1}, not {self.shard_id!r}"
            )

    def ids(self, rows: int) -> range:
        if self.strategy == "mod":
            return range(self.shard_id, rows, self.num_shards)
        size, longer = divmod(rows, self.num_shards)
        start = self.shard_id * size + min(self.shard_id, longer)
        return range(start, start + size + (self.shard_id < longer))

    def __str__(self) -> str:
        return f"{self.strategy} shard {self.shard_id} of {self.num_shards}"


def strategy_of(config: TPUEmbeddingConfiguration | None) -> Strategy:
    return "mod" if config is not None and config.sharding_strategy == config.MOD else "div"


def ids_of_mod_shards(positions: np.ndarray, rows: int, num_shards: int) -> np.ndarray:
    """The id at each of `positions`, when a table's mod shards are laid end to end."""
    shards = np.arange(min(num_shards, rows))
    starts = shards * (rows // num_shards) + np.minimum(shards, rows % num_shards)
    shard = np.searchsorted(starts, positions, side="right") - 1
    return shard + (positions - starts[shard]) * num_shards
