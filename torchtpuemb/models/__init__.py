"""Small recommendation models to use as they are or to subclass.

Each takes a `te.EmbeddingCollection`. The ranking models are called as `model(numeric, ids)`, with a
`[B, n]` float tensor and whatever the collection accepts, and return `[B, outputs]` logits.
"""

from torchtpuemb.models._layers import Layer, Mlp
from torchtpuemb.models._ranking import DLRM, DCNv2, MatrixFactorization, Perceptron, WideAndDeep
from torchtpuemb.models._two_tower import TwoTower

__all__ = ["DLRM", "DCNv2", "Layer", "MatrixFactorization", "Mlp", "Perceptron", "TwoTower", "WideAndDeep"]
