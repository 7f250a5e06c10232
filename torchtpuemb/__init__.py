"""Large embedding tables for PyTorch on TPU."""

from torchtpuemb import checkpoint, init, ops, optim, proto, retrieval
from torchtpuemb.backends.xla.batches import global_batch, local_batch
from torchtpuemb.backends.xla.xla import device as xla_device
from torchtpuemb.backends.xla.xla import mesh as xla_mesh
from torchtpuemb.bags import Bags
from torchtpuemb.config import Feature, KeyedTable, Table
from torchtpuemb.gradient.row_gradient import RowGradient
from torchtpuemb.hashing import hash_ids
from torchtpuemb.lookup.output import Embeddings
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.nn.converting import convert
from torchtpuemb.nn.distributed import distributed_data_parallel, uneven_batches
from torchtpuemb.nn.embedding import Embedding, EmbeddingBag
from torchtpuemb.serving.export import export
from torchtpuemb.transfer.rows import load, load_all, retrieve, retrieve_all

__all__ = [
    "Bags",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Embeddings",
    "Feature",
    "KeyedTable",
    "RowGradient",
    "Table",
    "checkpoint",
    "convert",
    "distributed_data_parallel",
    "export",
    "global_batch",
    "hash_ids",
    "init",
    "load",
    "load_all",
    "local_batch",
    "ops",
    "optim",
    "proto",
    "retrieval",
    "retrieve",
    "retrieve_all",
    "uneven_batches",
    "xla_device",
    "xla_mesh",
]
