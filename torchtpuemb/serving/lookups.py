"""Lookups in ordinary torch operations, which `torch.export` traces with sizes left open."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchtpuemb import _torch
from torchtpuemb.config import Feature


def _parts(given: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Values, offsets and weights, of a tensor, a tuple or `Bags`."""
    if isinstance(given, Tensor):
        return given, None, None
    if isinstance(given, Sequence):
        values, offsets, weights = (*given, None, None)[:3]
        return cast(Tensor, values), offsets, weights
    return given.values, given.offsets, given.weights


def _ragged(values: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Sequence[int]]:
    """Flat ids, their offsets, and the shape of the bags."""
    if offsets is not None:
        return values, offsets, [offsets.shape[0] - 1]
    shape, size = (values.shape, 1) if values.dim() == 1 else (values.shape[:-1], values.shape[-1])
    return values.reshape(-1), torch.arange(math.prod(shape) + 1, device=values.device) * size, shape


def _is_real(ids: Tensor, padding_id: int | None) -> Tensor:
    return torch.ones_like(ids, dtype=torch.bool) if padding_id is None else ids != padding_id


def _vectors(table: Tensor, ids: Tensor, is_real: Tensor) -> Tensor:
    return torch.where(is_real[..., None], functional.embedding(ids * is_real, table), 0)


def _sums(values: Tensor, offsets: Tensor) -> Tensor:
    positions = torch.arange(values.shape[0], device=values.device)
    bags = torch.searchsorted(offsets, positions, right=True) - 1
    return values.new_zeros(offsets.shape[0] - 1, values.shape[1]).index_add(0, bags, values)


def _combined(
    table: Tensor, ids: Tensor, is_real: Tensor, offsets: Tensor, weights: Tensor | None, combiner: str
) -> Tensor:
    gains = (is_real if weights is None else weights.reshape(-1) * is_real).to(table.dtype)[:, None]
    sums = _sums(_vectors(table, ids, is_real) * gains, offsets)
    if combiner == "sum":
        return sums
    divisor = _sums(gains, offsets) if combiner == "mean" else _sums(gains.square(), offsets).sqrt()
    return torch.where(divisor == 0, 0, sums / divisor)


def _sequences(feature: Feature, ids: Tensor, is_real: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, max_sequence_length]` ids, with the padding squeezed out, and which of them are real."""
    length = feature.max_sequence_length or 0
    seen = functional.pad(is_real.cumsum(0), (1, 0))  # real ids before each position
    first, last = seen[offsets[:-1], None], seen[offsets[1:], None]
    if feature.keep is None:
        message = f"feature {feature.name!r}: a sequence is longer than max_sequence_length, {length}"
        _torch.assert_in_program((last - first <= length).all(), message)
    start = torch.maximum(first, last - length) if feature.keep == "last" else first
    wanted = start + torch.arange(length, device=ids.device)
    return functional.pad(ids, (0, 1))[torch.searchsorted(seen, wanted, right=True) - 1], wanted < last


def _look_up(table: Tensor, feature: Feature, combiner: str, given: Any) -> tuple[Tensor, Tensor]:
    """A feature's vectors, and where they come from at least one id."""
    values, offsets, weights = _parts(given)
    if not feature.combine:
        is_real = _is_real(values, feature.padding_id)
        return _vectors(table, values, is_real), is_real
    ids, offsets, shape = _ragged(values, offsets)
    is_real = _is_real(ids, feature.padding_id)
    shape = [-1, *feature.bags_per_example] if feature.bags_per_example else shape
    if feature.max_sequence_length:
        ids, is_real = (
            part.reshape(*shape, feature.max_sequence_length)
            for part in _sequences(feature, ids, is_real, offsets)
        )
        return _vectors(table, ids, is_real), is_real
    vectors = _combined(table, ids, is_real, offsets, weights, combiner)
    return vectors.reshape(*shape, table.shape[1]), _sums(is_real.long()[:, None], offsets).reshape(shape) > 0


class ServingKeys(nn.Module):
    """A keyed table's map. Its rows are in the order of the sorted keys, and end in one of zeros."""

    keys: Tensor

    def __init__(self, sorted_keys: Tensor) -> None:
        super().__init__()
        self.register_buffer("keys", torch.cat([sorted_keys, sorted_keys.new_tensor([2**63 - 1])]))

    def forward(self, feature: Feature, given: Any) -> tuple[Feature, Any]:
        """The same feature and bags, in rows."""
        values, offsets, weights = _parts(given)
        values = values.long().contiguous()
        rows = torch.searchsorted(self.keys, values)
        rows = torch.where(self.keys[rows] == values, rows, self.keys.shape[0] - 1)
        rows = torch.where(_is_real(values, feature.padding_id), rows, -1)
        return dataclasses.replace(feature, padding_id=-1), (rows, offsets, weights)


class ServingBag(nn.Module):
    """`te.EmbeddingBag` in the modes that take weights."""

    def __init__(
        self, weight: nn.Parameter, mode: str, padding_idx: int | None, include_last_offset: bool
    ) -> None:
        super().__init__()
        self.weight, self.mode, self.include_last_offset = weight, mode, include_last_offset
        self.num_embeddings, self.embedding_dim = weight.shape
        self._feature = Feature("input", "weight", padding_id=padding_idx)

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        values, own_offsets, weights = _parts(input)
        if offsets is not None and not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), values.shape[0])])
        bags = (
            values,
            own_offsets if offsets is None else offsets,
            weights if per_sample_weights is None else per_sample_weights,
        )
        return _look_up(self.weight, self._feature, self.mode, bags)[0]


class ServingOutput(dict[str, Tensor]):
    """`te.Embeddings`, for the code of the model around a collection."""

    def __init__(self, results: Mapping[str, tuple[Tensor, Tensor]], combined: Sequence[str]) -> None:
        super().__init__({name: vectors for name, (vectors, _) in results.items()})
        self._results, self._combined = results, combined

    def concat(self) -> Tensor:
        return torch.cat([self[name].flatten(1) for name in self._combined], dim=1)

    def mask(self, name: str) -> Tensor:
        return self._results[name][1]


class ServingCollection(nn.Module):
    """`te.EmbeddingCollection`. A ragged feature is `(values, offsets)` or `(values, offsets, weights)`."""

    def __init__(
        self, weights: Mapping[str, nn.Parameter], combiners: Mapping[str, str],
        features: Mapping[str, Feature], is_whole_model: bool, keys: Mapping[str, Tensor],
    ) -> None:  # fmt: skip
        super().__init__()
        self.weights, self.features = nn.ParameterList(weights.values()), dict(features)
        self._numbers = {name: number for number, name in enumerate(weights)}
        self._combiners, self._is_whole_model = combiners, is_whole_model
        self.maps = nn.ModuleDict({str(self._numbers[name]): ServingKeys(own) for name, own in keys.items()})

    def _read(self, feature: Feature, given: Any) -> tuple[Tensor, Tensor]:
        number = self._numbers[feature.table]
        if str(number) in self.maps:
            feature, given = self.maps[str(number)](feature, given)
        return _look_up(self.weights[number], feature, self._combiners[feature.table], given)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        if unknown := [name for name in batch if name not in self.features]:
            raise KeyError(f"unknown feature {unknown[0]!r}; the features are {list(self.features)}")
        results = {name: self._read(f, batch[name]) for name, f in self.features.items() if name in batch}
        output = ServingOutput(results, [name for name, f in self.features.items() if f.is_combined])
        return dict(output) if self._is_whole_model else output  # a program returns only torch's own types
