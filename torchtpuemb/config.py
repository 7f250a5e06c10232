"""What a collection holds: tables, and the features that are looked up in them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal

import torch

from torchtpuemb import init, proto
from torchtpuemb.proto import OptimizationParameters
from torchtpuemb.rules import protos

Combiner = Literal["sum", "mean", "sqrtn"]

MAX_ROWS = 2**40
MAX_DIM = 2**16
MAX_KEYS = 2**31 - 1
MAX_ADMIT_AFTER = 2**16 - 1

_MESSAGES = [kind for name in proto.__all__ if isinstance(kind := getattr(proto, name), type)]


def check_size(owner: str, name: str, value: Any, limit: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= int(value) <= limit:
        raise ValueError(f"{owner}: {name} must be a whole number from 1 to {limit:,}, not {value!r}")


def check_choice(owner: str, name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{owner}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _as_initializer(owner: str, given: Any) -> init.Initializer | None:
    if isinstance(given, init.Initializer | None):
        return given
    if isinstance(given, init.Array):
        return init.FromArray(given)
    if callable(given) and not isinstance(given, type):
        return init.FromFunction(given)
    raise TypeError(
        f"{owner}: the initializer must be like te.init.HeNormal(), or a tensor, a NumPy array or a function "
        f"from ids to their rows, not {given!r:.60}"
    )


@dataclass(frozen=True, kw_only=True)
class _AnyTable:
    """What both kinds of table declare and check."""

    initializer: init.Start | None = None
    optimizer: OptimizationParameters | None = None
    initial_slots: Mapping[str, float] = field(default_factory=dict)
    storage_dtype: torch.dtype | None = None
    on_host: bool = False

    def _check(self: Any) -> None:
        owner = f"table {self.name!r}"
        if not self.name or not isinstance(self.name, str):
            raise ValueError(f"{owner}: its name must be a string that is not empty")
        check_size(owner, "dim", self.dim, MAX_DIM)
        check_choice(owner, "combiner", self.combiner, ("sum", "mean", "sqrtn"))
        check_choice(owner, "storage_dtype", self.storage_dtype, (None, torch.bfloat16, torch.float16))
        check_choice(owner, "on_host", self.on_host, (False, True))
        object.__setattr__(self, "initializer", _as_initializer(owner, self.initializer))
        if self.optimizer is not None:
            self._check_optimizer(owner, self.optimizer)
        elif self.initial_slots:
            raise ValueError(f"{owner}: initial_slots belong to an optimizer; give optimizer= too")

    def _check_optimizer(self, owner: str, optimizer: OptimizationParameters) -> None:
        if not isinstance(optimizer, OptimizationParameters):
            raise TypeError(
                f"{owner}: the optimizer must be a te.proto.OptimizationParameters, not {optimizer!r}"
            )
        try:
            protos.settings_of(optimizer, self.initial_slots)
        except ValueError as error:
            raise ValueError(f"{owner}: {error}") from None

    def starting_values(self: Any) -> init.Initializer:
        if self.initializer is not None:
            return self.initializer
        if self.optimizer is not None and self.optimizer.HasField("frequency_estimator"):
            return init.Constant(self.optimizer.frequency_estimator.max_delta)
        return init.TruncatedNormal(stddev=1 / math.sqrt(self.dim))


@dataclass(frozen=True)
class Table(_AnyTable):
    """A `[rows, dim]` table whose ids are `0 .. rows - 1`.

    Args:
        combiner: How a bag's weighted rows are combined: their `sum`, that divided by the sum of the
            weights (`mean`), or by the root of the sum of their squares (`sqrtn`).
        initializer: One of `te.init`, a `[rows, dim]` tensor or NumPy array, or a function from a vector of
            ids to their rows. By default TensorFlow's, a truncated normal with `stddev = 1/sqrt(dim)`.
        optimizer: The proto that `te.optim.for_model` trains this table by.
        initial_slots: Starting values for that optimizer's slots, such as `{"accumulators": 0.5}`.
        storage_dtype: `torch.bfloat16` or `torch.float16`, to keep the rows in half the bytes. The weight,
            its gradient, its slots and the outputs are still float32, and writes round stochastically.
        on_host: Keep the rows and the slots in the host's memory. The outputs are on the module's device.
    """

    name: str
    rows: int
    dim: int
    combiner: Combiner = "mean"

    def __post_init__(self) -> None:
        self._check()
        check_size(f"table {self.name!r}", "rows", self.rows, MAX_ROWS)
        if isinstance(start := self.initializer, init.FromArray) and (values := start.values) is not None:
            init.check_rows(f"table {self.name!r}: the initializer", values, (self.rows, self.dim))


@dataclass(frozen=True)
class KeyedTable(_AnyTable):
    """A table whose ids are any int64 or uint64 keys. Up to `capacity` of them get a row each.

    Keys are admitted by lookups in training mode. A key that has no row reads as zeros. The arguments that
    are not listed here are those of `Table`.

    Args:
        admit_after: How many times a key must be seen to get a row.
        admission_window: A key's count is forgotten once this many other keys have begun to wait after
            it. By default half the capacity, and at least 4,096.
        evict: When the table is full, take the row of the key that was used least recently (`lru`) or
            least often (`lfu`). By default a full table raises.
    """

    name: str
    capacity: int
    dim: int
    combiner: Combiner = "mean"
    _: KW_ONLY
    admit_after: int = 1
    admission_window: int | None = None
    evict: Literal["lru", "lfu"] | None = None

    def __post_init__(self) -> None:
        owner = f"table {self.name!r}"
        self._check()
        check_size(owner, "capacity", self.capacity, MAX_KEYS)
        check_size(owner, "admit_after", self.admit_after, MAX_ADMIT_AFTER)
        check_choice(owner, "evict", self.evict, (None, "lru", "lfu"))
        if self.admission_window is not None:
            check_size(owner, "admission_window", self.admission_window, MAX_KEYS)
            if self.admit_after == 1:
                raise ValueError(
                    f"{owner}: no key waits in an admission_window unless admit_after is above 1"
                )
        if isinstance(self.initializer, init.FromArray):
            raise ValueError(
                f"{owner}: an array does not say which key each row is for; give a function from keys to "
                "rows, or call te.load(..., ids=keys)"
            )
        if isinstance(self.initializer, init.Orthogonal | init.Identity):
            raise ValueError(
                f"{owner}: {type(self.initializer).__name__} needs numbered rows; choose an initializer "
                "that draws each row alone, such as te.init.TruncatedNormal()"
            )

    @property
    def rows(self) -> int:
        return self.capacity


@dataclass(frozen=True)
class Feature:
    """One input of a collection. By default each example has a bag of ids, which gives one vector.

    Args:
        table: The name of the table that it reads. Features may share a table.
        max_sequence_length: Do not combine: give `[B, max_sequence_length, dim]`, padded with zeros.
        keep: Which ids of a longer sequence to keep, the `first` or the `last`. By default it is an error.
        combine: If False, ids of any shape give `[..., dim]`.
        padding_id: An id to leave out, such as -1. It need not be inside the table.
        bags_per_example: Fold the bags, row-major, to give `[B, *bags_per_example, dim]`.
    """

    name: str
    table: str
    _: KW_ONLY
    max_sequence_length: int | None = None
    keep: Literal["first", "last"] | None = None
    combine: bool = True
    padding_id: int | None = None
    bags_per_example: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        owner = f"feature {self.name!r}"
        check_choice(owner, "keep", self.keep, (None, "first", "last"))
        if self.max_sequence_length is not None:
            check_size(owner, "max_sequence_length", self.max_sequence_length, MAX_DIM)
        elif self.keep:
            raise ValueError(f"{owner}: keep={self.keep!r} needs a max_sequence_length")
        for size in self.bags_per_example:
            check_size(owner, "each size in bags_per_example", size, MAX_DIM)
        if not self.combine and (self.max_sequence_length or self.bags_per_example):
            raise ValueError(f"{owner}: combine=False keeps the shape of the ids, so it takes no other shape")
        if self.padding_id is not None and (
            not isinstance(self.padding_id, Integral) or not -(2**63) <= self.padding_id < 2**63
        ):
            raise ValueError(f"{owner}: padding_id must be a 64-bit integer, not {self.padding_id!r}")

    @property
    def is_combined(self) -> bool:
        return self.combine and self.max_sequence_length is None


# `save_hyperparameters()` pickles them into checkpoints, which `torch.load` opens only if it trusts them.
# An empty message is pickled as a call of `bytes`.
torch.serialization.add_safe_globals([Table, KeyedTable, Feature, *_MESSAGES, bytes])
