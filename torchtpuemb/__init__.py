"""Large embedding tables for PyTorch on TPU."""

from torchtpuemb import _xla, checkpoint, init, ops, optim, proto
from torchtpuemb._xla import device as xla_device
from torchtpuemb._xla import mesh as xla_mesh
from torchtpuemb.bags import Bags
from torchtpuemb.config import Feature, KeyedTable, Table
from torchtpuemb.engines.gradient import RowGradient
from torchtpuemb.hashing import hash_ids
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.nn.distributed import distributed_data_parallel, uneven_batches
from torchtpuemb.nn.embedding import Embedding, EmbeddingBag, convert
from torchtpuemb.nn.output import Embeddings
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
    "hash_ids",
    "init",
    "load",
    "load_all",
    "ops",
    "optim",
    "proto",
    "retrieve",
    "retrieve_all",
    "uneven_batches",
    "xla_device",
    "xla_mesh",
]

_xla.stay_offline_without_tpu()
