"""Initializers: the formulas and defaults of Keras, and a user's own array or function.

For a `[rows, dim]` table, fan-in is `rows` and fan-out is `dim`: the reverse of `torch.nn.init`. A row's
values depend only on the table's seed and the row's id, so the result is the same on every device and for any
shards. Except under `Orthogonal` and `FromFunction`, each shard makes only its own rows.
"""

import contextlib
import dataclasses
import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import proto
from torchtpuemb._autocast import without_autocast
from torchtpuemb._jit import kernel, scramble
from torchtpuemb.rules.protos import read_field

Fill = Callable[[np.ndarray, Tensor], object]  # writes the rows with these ids into a CPU tensor
Array = Tensor | np.ndarray
RowFunction = Callable[[Tensor], Array]

_ELEMENTS_IN_A_CALL = 1 << 20  # of a `RowFunction`
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_TRUNCATED_STDDEV = 0.87962566103423978  # of a standard normal cut off at -2 and 2
_KINDS = {
    field.message_type.name: field.name for field in proto.Initializer.DESCRIPTOR.fields if field.message_type
}


@kernel
def _draw(seed: int, ids: np.ndarray, middle: float, radius: float, out: np.ndarray) -> None:
    """Uniform values within `radius` of `middle`, never at either end."""
    for row in range(len(ids)):
        stream = scramble(scramble(ids[row]) + np.uint64(seed))
        for column in range(out.shape[1]):
            bits = np.int32(scramble(stream + np.uint64(column) * _GOLDEN_RATIO) >> np.uint64(41))
            out[row, column] = middle + radius * ((bits + 0.5) / 2**22 - 1)


def _normal(seed: int, mean: float, stddev: float, cut_at: float = math.inf) -> Fill:
    def fill(ids: np.ndarray, out: Tensor) -> None:
        _draw(seed, ids, 0.0, math.erf(cut_at / math.sqrt(2)), out.numpy())
        out.erfinv_().mul_(stddev * math.sqrt(2)).add_(mean)

    return fill


@dataclass(frozen=True)
class Initializer(ABC):
    """A table's starting values."""

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not math.isfinite(value) or (name == "stddev" and value < 0):
                wanted = "finite and at least 0" if name == "stddev" else "finite"
                raise ValueError(f"{type(self).__name__}: {name} must be {wanted}, not {value}")

    @abstractmethod
    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        """A function `fill(ids, out)` that writes those rows of a `[rows, dim]` table into `out`."""

    def to_proto(self) -> proto.Initializer:
        if type(self).__name__ not in _KINDS:
            raise TypeError(f"no Initializer message can describe {self!r}")
        return proto.Initializer(**{_KINDS[type(self).__name__]: dataclasses.asdict(self)})


Start = Initializer | Array | RowFunction  # what a table takes as `initializer=`


def from_proto(message: proto.Initializer) -> Initializer:
    """The initializer that an `Initializer` message describes."""
    kind = message.WhichOneof("kind")
    if kind is None:
        raise ValueError(f"the initializer is empty; set one of {', '.join(_KINDS.values())}")
    arguments = getattr(message, kind)
    return globals()[arguments.DESCRIPTOR.name](
        **{field.name: read_field(arguments, field.name) for field, _ in arguments.ListFields()}
    )


@dataclass(frozen=True)
class Constant(Initializer):
    """The same number everywhere."""

    value: float = 0.0

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return lambda ids, out: out.fill_(self.value)


class Zeros(Initializer):
    """0 everywhere."""

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return Constant(0.0).filler(rows, dim, seed)


class Ones(Initializer):
    """1 everywhere."""

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return Constant(1.0).filler(rows, dim, seed)


@dataclass(frozen=True)
class RandomNormal(Initializer):
    """A normal distribution."""

    mean: float = 0.0
    stddev: float = 0.05

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return _normal(seed, self.mean, self.stddev)


@dataclass(frozen=True)
class TruncatedNormal(Initializer):
    """A normal distribution without the values that lie more than two `stddev` from the mean."""

    mean: float = 0.0
    stddev: float = 0.05

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return _normal(seed, self.mean, self.stddev, cut_at=2)


@dataclass(frozen=True)
class RandomUniform(Initializer):
    """A uniform distribution between `minval` and `maxval`."""

    minval: float = -0.05
    maxval: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minval > self.maxval:
            raise ValueError(f"RandomUniform: minval {self.minval} is above maxval {self.maxval}")

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        middle, radius = (self.maxval + self.minval) / 2, (self.maxval - self.minval) / 2
        return lambda ids, out: _draw(seed, ids, middle, radius, out.numpy())


@dataclass(frozen=True)
class Orthogonal(Initializer):
    """Orthonormal columns (rows, if there are fewer), times `gain`. It makes the whole table on the host."""

    gain: float = 1.0

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        table = torch.empty(rows, dim, dtype=torch.float64, device="cpu")
        torch.nn.init.orthogonal_(table, self.gain, torch.Generator().manual_seed(seed))
        return lambda ids, out: out.copy_(table[ids])


@dataclass(frozen=True)
class Identity(Initializer):
    """`gain` where the column is the row's id, and 0 elsewhere."""

    gain: float = 1.0

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return lambda ids, out: out.copy_(torch.from_numpy(self.gain * (ids[:, None] == np.arange(dim))))


class _Scaled(Initializer):
    """A variance that follows the table's shape."""

    variance: ClassVar[Callable[[int, int], float]]
    uniform: ClassVar[bool] = False

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        stddev = math.sqrt(type(self).variance(rows, dim))
        if self.uniform:
            return RandomUniform(-math.sqrt(3) * stddev, math.sqrt(3) * stddev).filler(rows, dim, seed)
        return TruncatedNormal(0.0, stddev / _TRUNCATED_STDDEV).filler(rows, dim, seed)


def _glorot(rows: int, dim: int) -> float:
    return 2 / (rows + dim)


def _he(rows: int, dim: int) -> float:
    return 2 / rows


def _lecun(rows: int, dim: int) -> float:
    return 1 / rows


class GlorotNormal(_Scaled):
    """Truncated normal, with variance `2/(rows + dim)`."""

    variance = _glorot


class GlorotUniform(_Scaled):
    """Uniform, with variance `2/(rows + dim)`."""

    variance, uniform = _glorot, True


class HeNormal(_Scaled):
    """Truncated normal, with variance `2/rows`."""

    variance = _he


class HeUniform(_Scaled):
    """Uniform, with variance `2/rows`."""

    variance, uniform = _he, True


class LecunNormal(_Scaled):
    """Truncated normal, with variance `1/rows`."""

    variance = _lecun


class LecunUniform(_Scaled):
    """Uniform, with variance `1/rows`."""

    variance, uniform = _lecun, True


class FromArray(Initializer):
    """The rows of a `[rows, dim]` tensor or NumPy array. It is not copied, and is read a chunk at a time."""

    def __init__(self, values: Array | None) -> None:
        self._reference: Callable[[], Array | None] = lambda: values

    @property
    def values(self) -> Array | None:
        """The array, or None if this is `weakened` and it is gone."""
        return self._reference()

    def weakened(self) -> "FromArray":
        """An equal initializer that does not keep the array alive, and is pickled without it."""
        weak, values = FromArray(None), self.values
        if values is not None:
            weak._reference = weakref.ref(values)
        return weak

    def required_values(self) -> Array:
        if (values := self.values) is None:
            raise RuntimeError(
                "the array that the table started from is gone, since a module does not keep it alive; hold "
                "on to it in order to call reset_parameters(), or set the rows with te.load"
            )
        return values

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        values = self.required_values()
        on_host = values.detach().cpu() if isinstance(values, Tensor) else values
        return lambda ids, out: out.copy_(_as_tensor(on_host[ids]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FromArray) and self.values is other.values

    def __hash__(self) -> int:
        return hash(FromArray)  # the array may go

    def __repr__(self) -> str:
        return f"FromArray({'gone' if (values := self.values) is None else list(values.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Any:
        values = None if isinstance(self._reference, weakref.ref) else self.values
        # As a tensor, which `torch.load` trusts.
        return FromArray, (None if values is None else _as_tensor(values),)


@dataclass(frozen=True)
class FromFunction(Initializer):
    """The rows that `function` gives for a vector of ids or keys, which is an int64 tensor on the CPU.

    It is given the same vectors however the table is sharded, and torch's CPU generator is seeded for each.
    A lone id is given twice, since NumPy takes an index tensor of one element for a number.
    """

    function: RowFunction

    def __post_init__(self) -> None:
        pass

    def rows_of(self, ids: np.ndarray, dim: int, seed: int) -> Tensor:
        """The checked result of one call, on the host."""
        asked = ids.repeat(2) if len(ids) == 1 else ids
        with torch.no_grad(), without_autocast("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            values = self.function(torch.tensor(asked, device="cpu"))
        check_rows(f"the initializer's result for {len(asked):,} ids", values, (len(asked), dim))
        return _as_tensor(values)[: len(ids)]

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        size = max(_ELEMENTS_IN_A_CALL // dim, 1)

        @functools.lru_cache(maxsize=1)
        def rows_from(start: int) -> Tensor:
            return self.rows_of(np.arange(start, min(start + size, rows)), dim, seed + start)

        def fill(ids: np.ndarray, out: Tensor) -> None:
            starts = ids - ids % size
            for start in np.unique(starts).tolist():
                positions = np.flatnonzero(starts == start)
                out[positions] = rows_from(start)[ids[positions] - start].to(out.dtype)

        return fill

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # the function may be a large model


@contextlib.contextmanager
def naming(table: str) -> Iterator[None]:
    """Say in any error which table was being started. It may be the user's own, so it keeps its type."""
    try:
        yield
    except Exception as error:
        error.add_note(f"while making the starting values of table {table!r}")
        raise


def check_rows(what: str, values: Any, shape: tuple[int, int]) -> None:
    """Raise unless `values` can be the starting values of rows of this shape."""
    if not isinstance(values, Array):
        raise TypeError(f"{what} must be a tensor or a NumPy array, not {type(values).__name__}")
    if values.is_complex() if isinstance(values, Tensor) else values.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold real numbers, not {values.dtype}")
    if isinstance(values, Tensor) and (values.is_meta or values.layout is not torch.strided):
        raise TypeError(f"{what} must be a dense tensor with values, not a sparse or meta one")
    if tuple(values.shape) != shape:
        raise ValueError(f"{what} must have shape {list(shape)}, not {list(values.shape)}")


def _as_tensor(values: Array) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    # torch takes neither negative strides, nor another byte order, nor a read-only array without a warning.
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W", "E"]))


# As the tables that name them are, in config.py.
torch.serialization.add_safe_globals([*(globals()[name] for name in _KINDS), FromArray, FromFunction])
