"""The modules of an exported model, which `torch.export` traces with sizes left open."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtpuemb.config import Feature
from torchtpuemb.lookup.plain import is_real_id, look_up_feature, unpack_bags


class ServingKeys(nn.Module):
    """A keyed table's map. Its rows are in the order of the sorted keys, and end in one of zeros."""

    keys: Tensor

    def __init__(self, sorted_keys: Tensor) -> None:
        super().__init__()
        self.register_buffer("keys", torch.cat([sorted_keys, sorted_keys.new_tensor([2**63 - 1])]))

    def forward(self, feature: Feature, given: Any) -> tuple[Feature, Any]:
        """The same feature and bags, in rows."""
        values, offsets, weights = unpack_bags(given)
        values = values.long().contiguous()
        rows = torch.searchsorted(self.keys, values)
        rows = torch.where(self.keys[rows] == values, rows, self.keys.shape[0] - 1)
        rows = torch.where(is_real_id(values, feature.padding_id), rows, -1)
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
        values, own_offsets, weights = unpack_bags(input)
        if offsets is not None and not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), values.shape[0])])
        bags = (
            values,
            own_offsets if offsets is None else offsets,
            weights if per_sample_weights is None else per_sample_weights,
        )
        return look_up_feature(self.weight, self._feature, self.mode, bags)[0]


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
        return look_up_feature(self.weights[number], feature, self._combiners[feature.table], given)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        if unknown := [name for name in batch if name not in self.features]:
            raise KeyError(f"unknown feature {unknown[0]!r}; the features are {list(self.features)}")
        results = {name: self._read(f, batch[name]) for name, f in self.features.items() if name in batch}
        output = ServingOutput(results, [name for name, f in self.features.items() if f.is_combined])
        return dict(output) if self._is_whole_model else output  # a program returns only torch's own types
