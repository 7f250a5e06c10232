"""Initializers, with the formulas and defaults of Keras.

For a `[rows, dim]` table, fan-in is `rows` and fan-out is `dim`: the reverse of `torch.nn.init`. Except
under `Orthogonal`, a row's values depend only on the table's seed and the row's id, so every shard makes
its own rows and the result is the same on every device.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import proto
from torchtpuemb._jit import kernel, scramble
from torchtpuemb.rules.protos import read_field

Fill = Callable[[np.ndarray, Tensor], object]  # writes the rows with these ids into a CPU tensor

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
        return proto.Initializer(**{_KINDS[type(self).__name__]: dataclasses.asdict(self)})


def from_proto(message: proto.Initializer) -> Initializer:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise ValueError(f"the initializer is empty; set one of {', '.join(_KINDS.values())}")
    arguments = getattr(message, kind)
    return globals()[arguments.DESCRIPTOR.name](
        **{field.name: read_field(arguments, field.name) for field, _ in arguments.ListFields()}
    )


@dataclass(frozen=True)
class Constant(Initializer):
    value: float = 0.0

    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return lambda ids, out: out.fill_(self.value)


class Zeros(Initializer):
    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return Constant(0.0).filler(rows, dim, seed)


class Ones(Initializer):
    def filler(self, rows: int, dim: int, seed: int) -> Fill:
        return Constant(1.0).filler(rows, dim, seed)


@dataclass(frozen=True)
class RandomNormal(Initializer):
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


# As the tables that name them are, in config.py.
torch.serialization.add_safe_globals([globals()[name] for name in _KINDS])
