"""Models that score a row of numbers and ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtpuemb import EmbeddingCollection
from torchtpuemb.models._layers import FeatureGroup, Layers, Mlp, feature_dims


class Perceptron(nn.Module):
    """Hidden layers over `numeric` numbers and, unless `embeddings` is None, its features."""

    def __init__(
        self,
        embeddings: EmbeddingCollection | None,
        numeric: int,
        layers: Layers,
        outputs: int = 1,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.input_dropout = nn.Dropout(input_dropout)
        looked_up = 0 if embeddings is None else sum(feature_dims(embeddings).values())
        self.mlp = Mlp(numeric + looked_up, layers, outputs)

    def forward(self, numeric: Tensor, ids: Any = None) -> Tensor:
        inputs = numeric if self.embeddings is None else _beside(numeric, self.embeddings(ids).concat())
        return self.mlp(self.input_dropout(inputs))


class WideAndDeep(nn.Module):
    """A linear model on the `wide` features plus a perceptron on the rest (Cheng et al., 2016).

    The wide features' tables hold the linear weights, so their dim is `outputs`.
    """

    def __init__(
        self,
        embeddings: EmbeddingCollection,
        numeric: int,
        layers: Layers,
        wide: Sequence[str],
        outputs: int = 1,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.wide, self.deep = _split(embeddings, wide, outputs)
        if not wide or not numeric + self.deep.width:
            raise ValueError("Wide & Deep needs a wide feature, and a number or a feature that is not wide")
        self.mlp = Perceptron(None, numeric + self.deep.width, layers, outputs, input_dropout)

    def forward(self, numeric: Tensor, ids: Any) -> Tensor:
        looked_up = self.embeddings(ids).concat()
        deep = self.mlp(_beside(numeric, self.deep(looked_up)))
        return deep + self.wide(looked_up).unflatten(1, (-1, deep.shape[1])).sum(1)


class DLRM(nn.Module):
    """A perceptron over the dot products of all pairs of features (Naumov et al., 2019).

    All tables have one dim. `bottom` turns the numbers into one more vector, so it ends at that size.
    """

    pairs: Tensor

    def __init__(
        self, embeddings: EmbeddingCollection, numeric: int, bottom: Layers, top: Layers, outputs: int = 1
    ) -> None:
        super().__init__()
        dims = list(feature_dims(embeddings).values())
        if len(set(dims)) != 1:
            raise ValueError(f"DLRM needs tables of one dim, got {sorted(set(dims))}")
        self.embeddings, self.dim = embeddings, dims[0]
        self.bottom = Mlp(numeric, bottom) if numeric else None
        if self.bottom is None and (bottom or len(dims) < 2):
            raise ValueError("without numeric inputs, DLRM has no bottom layers and needs two features")
        if self.bottom is not None and self.bottom.outputs != self.dim:
            raise ValueError(f"DLRM's last bottom layer must have the tables' dim, {self.dim}, as its size")
        vectors = len(dims) + bool(numeric)
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.register_buffer("pairs", first * vectors + second, persistent=False)
        self.top = Mlp(len(self.pairs) + (self.dim if numeric else 0), top, outputs)

    def forward(self, numeric: Tensor, ids: Any) -> Tensor:
        dense = numeric if self.bottom is None else self.bottom(numeric)
        vectors = _beside(dense, self.embeddings(ids).concat()).unflatten(1, (-1, self.dim))
        return self.top(_beside(dense, self.interact(vectors)))

    def interact(self, vectors: Tensor) -> Tensor:
        """From `[B, vectors, dim]` to one number for each pair."""
        return (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)


class DCNv2(nn.Module):
    """Cross layers, `x = x0 * (W x + b) + x`, with a perceptron stacked on them (Wang et al., 2021).

    With a `rank`, each W is the product of two thin matrices. With `bottom`, the numbers first go through
    those layers, as in MLPerf's DLRM-DCNv2.
    """

    def __init__(
        self,
        embeddings: EmbeddingCollection,
        numeric: int,
        layers: Layers,
        cross_layers: int = 2,
        rank: int | None = None,
        outputs: int = 1,
        bottom: Layers = (),
    ) -> None:
        super().__init__()
        if bottom and not numeric:
            raise ValueError("without numeric inputs, DCN-V2 has no bottom layers")
        self.embeddings = embeddings
        self.bottom = Mlp(numeric, bottom)
        width = self.bottom.outputs + sum(feature_dims(embeddings).values())
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            if rank
            else nn.Linear(width, width)
            for _ in range(cross_layers)
        )
        self.mlp = Mlp(width, layers, outputs)

    def forward(self, numeric: Tensor, ids: Any) -> Tensor:
        inputs = crossed = _beside(self.bottom(numeric), self.embeddings(ids).concat())
        for cross in self.crosses:
            crossed = inputs * cross(crossed) + crossed
        return self.mlp(crossed)


class MatrixFactorization(nn.Module):
    """The dot product of two features, plus a global bias and the `biases` features (Koren et al., 2009).

    The collection holds the two factors, such as user and item, and the biases, whose dim is 1.
    """

    def __init__(
        self, embeddings: EmbeddingCollection, biases: Sequence[str] = (), mean: float = 0.0
    ) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.biases, self.factors = _split(embeddings, biases, 1)
        dims = self.factors.dims
        if len(dims) != 2 or dims[0] != dims[1]:
            raise ValueError(
                f"matrix factorization needs two features of one dim beside its biases, got {dims}"
            )
        self.mean = nn.Parameter(torch.tensor([float(mean)]))

    def forward(self, numeric: Tensor | None, ids: Any) -> Tensor:
        """`numeric` is there to match the other models, and must be None or have no columns."""
        if numeric is not None and numeric.shape[1]:
            raise ValueError("matrix factorization takes no numeric inputs")
        looked_up = self.embeddings(ids).concat()
        factors, dim = self.factors(looked_up), self.factors.dims[0]
        terms = _beside(self.biases(looked_up), factors[:, :dim] * factors[:, dim:])
        return terms.sum(1, keepdim=True) + self.mean


def _beside(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], 1) if left.shape[1] else right


def _split(
    embeddings: EmbeddingCollection, added: Sequence[str], dim: int
) -> tuple[FeatureGroup, FeatureGroup]:
    """The features that are added straight to an output of size `dim`, and the others."""
    group = FeatureGroup(embeddings, added)
    if set(group.dims) - {dim}:
        raise ValueError(f"the features {list(added)} need tables of dim {dim}, got {group.dims}")
    return group, FeatureGroup(embeddings, [name for name in feature_dims(embeddings) if name not in added])
