"""A whole table as a model's output layer: its best rows for a query, and a softmax over them."""

from torchtpuemb.retrieval.ranking import top_k
from torchtpuemb.retrieval.sampling import Frequencies
from torchtpuemb.retrieval.softmax import softmax_loss

__all__ = ["Frequencies", "softmax_loss", "top_k"]
