"""The parts that the models share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchtpuemb import EmbeddingCollection


class Layer(NamedTuple):
    """A hidden layer. Wherever one is asked for, a plain size means `Layer(size)`."""

    size: int
    activation: Callable[[], nn.Module] = nn.ReLU
    dropout: float = 0.0


Layers = Sequence[int | Layer]


class Mlp(nn.Sequential):
    """Hidden layers, then a linear layer of size `outputs` if that is given."""

    def __init__(self, inputs: int, layers: Layers, outputs: int | None = None) -> None:
        super().__init__()
        for layer in layers:
            size, activation, dropout = layer if isinstance(layer, Layer) else Layer(layer)
            if size < 1:
                raise ValueError(f"a layer's size must be at least 1, got {size}")
            self.extend([nn.Linear(inputs, size), activation(), nn.Dropout(dropout)])
            inputs = size
        if outputs is not None:
            self.append(nn.Linear(inputs, outputs))
        self.outputs = inputs if outputs is None else outputs


def feature_dims(embeddings: EmbeddingCollection) -> dict[str, int]:
    """The width of each part of the collection's `concat()`, in order."""
    return {
        feature.name: embeddings.tables[feature.table].weight.shape[1]
        for feature in embeddings.features.values()
        if feature.is_combined
    }


class FeatureGroup:
    """Takes some features out of `concat()` in as few slices as possible: on XLA each one is traced."""

    def __init__(self, embeddings: EmbeddingCollection, names: Sequence[str]) -> None:
        dims = feature_dims(embeddings)
        if unknown := [name for name in names if name not in dims]:
            raise ValueError(f"{unknown[0]!r} is not one of the combined features {list(dims)}")
        self.dims = [dim for name, dim in dims.items() if name in names]
        self.width = sum(self.dims)
        self._slices: list[slice] = []
        start = 0
        for name, dim in dims.items():
            if name in names:
                continues = self._slices and self._slices[-1].stop == start
                self._slices.append(slice(self._slices.pop().start if continues else start, start + dim))
            start += dim

    def __call__(self, concatenated: Tensor) -> Tensor:
        parts = [concatenated[:, part] for part in self._slices or [slice(0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
