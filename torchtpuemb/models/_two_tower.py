"""Retrieval: queries and candidates mapped into one space, and compared by dot product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchtpuemb import EmbeddingCollection
from torchtpuemb.models._layers import FeatureGroup, Layers, Mlp


class TwoTower(nn.Module):
    """One tower over the `query` features and one over the `candidate` features (Yi et al., 2019).

    The towers' outputs have size `dim` and length 1, and their dot products are divided by `temperature`.
    """

    def __init__(
        self,
        embeddings: EmbeddingCollection,
        query: Sequence[str],
        candidate: Sequence[str],
        dim: int,
        layers: Layers = (),
        temperature: float = 0.1,
    ) -> None:
        super().__init__()
        if temperature <= 0:
            raise ValueError(f"temperature must be above 0, got {temperature}")
        self.embeddings, self.temperature = embeddings, temperature
        self.query_features, self.candidate_features = list(query), list(candidate)
        self.query_tower = Mlp(FeatureGroup(embeddings, query).width, layers, dim)
        self.candidate_tower = Mlp(FeatureGroup(embeddings, candidate).width, layers, dim)

    def forward(self, ids: Any) -> Tensor:
        """The score of every candidate for every query, `[queries, candidates]`.

        The two sides may have different batch sizes, so one call can rank a whole catalogue.
        """
        return self.scores(self.embeddings(ids))

    def scores(self, looked_up: Any) -> Tensor:
        """The same from a result of the collection, for callers that read other features of it too."""
        return self.queries(looked_up) @ self.candidates(looked_up).T / self.temperature

    def queries(self, looked_up: Any) -> Tensor:
        """Query vectors, from a result of the collection that holds the query features."""
        return _unit(self.query_tower(torch.cat([looked_up[name] for name in self.query_features], 1)))

    def candidates(self, looked_up: Any) -> Tensor:
        """Candidate vectors. `te.retrieval.top_k` ranks them as `te.Embedding.from_pretrained(vectors)`."""
        return _unit(
            self.candidate_tower(torch.cat([looked_up[name] for name in self.candidate_features], 1))
        )

    def loss(self, scores: Tensor, candidate_ids: Tensor, probabilities: Tensor | None = None) -> Tensor:
        """Softmax loss in which query i wants candidate i, and the batch's other candidates are negatives.

        Args:
            scores: `[B, B]`, from `forward`.
            candidate_ids: `[B]`. A repeat of a query's own candidate is not held against it.
            probabilities: `[B]`, in proportion to how often each candidate is drawn. Without them popular
                candidates are punished for turning up as negatives so often.
        """
        if probabilities is not None:
            scores = scores - probabilities.detach().log()
        places = torch.arange(len(scores), device=scores.device)
        is_repeat = (candidate_ids[:, None] == candidate_ids) & (places[:, None] != places)
        return functional.cross_entropy(scores.masked_fill(is_repeat, torch.finfo(scores.dtype).min), places)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-12).rsqrt()
