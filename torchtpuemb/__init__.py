"""Large embedding tables for PyTorch on TPU."""

from torchtpuemb import _xla, init, optim, proto
from torchtpuemb._xla import device as xla_device
from torchtpuemb._xla import mesh as xla_mesh
from torchtpuemb.bags import Bags
from torchtpuemb.config import Feature, Table
from torchtpuemb.engines.gradient import RowGradient
from torchtpuemb.hashing import hash_ids
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.nn.distributed import distributed_data_parallel, uneven_batches
from torchtpuemb.nn.embedding import Embedding, EmbeddingBag, convert
from torchtpuemb.nn.output import Embeddings

__all__ = [
    "Bags",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Embeddings",
    "Feature",
    "RowGradient",
    "Table",
    "convert",
    "distributed_data_parallel",
    "hash_ids",
    "init",
    "optim",
    "proto",
    "uneven_batches",
    "xla_device",
    "xla_mesh",
]

_xla.stay_offline_without_tpu()
