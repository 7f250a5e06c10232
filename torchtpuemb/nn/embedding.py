"""`nn.EmbeddingBag` and `nn.Embedding`, at the cost of the rows that a batch touches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb import _torch, init
from torchtpuemb._threading import Lock
from torchtpuemb.backends import HOST, backend_of, exchange_over
from torchtpuemb.bags import Bags
from torchtpuemb.config import MAX_DIM, MAX_ROWS, Feature, Table, check_choice, check_size
from torchtpuemb.lookup.cohort import BagOptions
from torchtpuemb.nn.holder import Holder, restack
from torchtpuemb.nn.homes import Home, empty_weights
from torchtpuemb.nn.module import TableModule
from torchtpuemb.plan.inputs import as_bags, given_once
from torchtpuemb.plan.planner import BoundFeature
from torchtpuemb.storage.runtime import fetch
from torchtpuemb.storage.view import span_of
from torchtpuemb.table import EmbeddingTable, table_of


class _OneTable(TableModule, Holder):
    """A module that is one table, with the attributes of torch's two."""

    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    def _build(
        self, shape: tuple[int, int], padding_idx: int | None, options: BagOptions, weight: Tensor | None,
        device: Any, dtype: torch.dtype | None, shard_over: Any, **storage: Any,
    ) -> None:  # fmt: skip
        nn.Module.__init__(self)  # not that of torch's class, which would make a dense table
        owner = type(self).__name__
        check_size(owner, "num_embeddings", shape[0], MAX_ROWS)
        check_size(owner, "embedding_dim", shape[1], MAX_DIM)
        if padding_idx is not None and not -shape[0] <= padding_idx < shape[0]:
            raise ValueError(f"{owner}: padding_idx {padding_idx} is outside the table's {shape[0]} rows")
        if weight is not None and weight.shape != shape:
            raise ValueError(f"{owner}: the weight's shape is {list(weight.shape)}, not {list(shape)}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % shape[0]
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = options
        config = Table(owner, *shape, **storage)
        if weight is not None:
            return self._adopt(nn.Parameter(weight), config, device, dtype, shard_over)
        dtype, self._half, backend = self._place(device, dtype, shard_over)
        (weight,) = empty_weights([shape], [Home.of(config, dtype, backend, self._exchange)])
        self._hold(nn.Parameter(weight), config)
        self._arrive(backend)
        self.reset_parameters()

    def _adopt(
        self, weight: Tensor, config: Table, device: Any, dtype: torch.dtype | None, shard_over: Any
    ) -> None:
        """Take an existing parameter as the table, and move it only if it has to be stored otherwise."""
        if device is None:
            device = exchange_over(shard_over).device_type or weight.device
        dtype, self._half, backend = self._place(device, dtype or weight.dtype, shard_over)
        self._hold(weight, config)
        restack([self], dtype, backend)

    def _hold(self, weight: Tensor, config: Table) -> None:
        self._table = table_of(weight) or EmbeddingTable(config, weight, Lock(), keys=None)
        self.weight = weight

    @classmethod
    def _pretrained(cls, embeddings: Tensor, freeze: bool, **arguments: Any) -> Any:
        if embeddings.dim() != 2:
            raise ValueError(f"{cls.__name__}: embeddings must be [rows, dim], not {list(embeddings.shape)}")
        return cls(*embeddings.shape, _weight=embeddings, **arguments).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Standard normal values, and zeros in the padding row."""
        if not self.weight.is_meta:
            self._initialize(init.RandomNormal(stddev=1.0))
            if self.padding_idx is not None:
                zeros = torch.zeros(1, self.embedding_dim, device="cpu")
                span_of(self.weight).write(np.array([self.padding_idx]), zeros)

    def _holders(self) -> Sequence[Holder]:
        return (self,)

    def _declaration(self) -> Any:
        return self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse

    def _options(self) -> BagOptions:
        return BagOptions(self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse)


class EmbeddingBag(_OneTable, nn.EmbeddingBag):
    """`nn.EmbeddingBag`, whose gradient is a `RowGradient`. Train it with `te.optim`.

    It also has `mode="sqrtn"`, and takes weights in every mode but `max`: `mean` then divides by their sum
    and `sqrtn` by the root of the sum of their squares. `forward` also accepts `Bags`.

    Args:
        shard_over: A torch_xla `Mesh` or a `ProcessGroup` to deal the rows over.
        storage_dtype, on_host: As for `Table`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        shard_over: Any = None,
        storage_dtype: torch.dtype | None = None,
        on_host: bool = False,
    ) -> None:
        check_choice(type(self).__name__, "mode", mode, ("sum", "mean", "sqrtn", "max"))
        self.mode, self.include_last_offset = mode, include_last_offset
        options = BagOptions(max_norm, norm_type, scale_grad_by_freq, sparse)
        shape, storage = (num_embeddings, embedding_dim), {"storage_dtype": storage_dtype, "on_host": on_host}
        self._build(shape, padding_idx, options, _weight, device, dtype, shard_over, **storage)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **placement: Any,
    ) -> "EmbeddingBag":
        """As torch's. `placement` is `device=`, `dtype=`, or any of the arguments that we add."""
        options = BagOptions(max_norm, norm_type, scale_grad_by_freq, sparse)._asdict()
        own = {"mode": mode, "include_last_offset": include_last_offset, "padding_idx": padding_idx}
        return cls._pretrained(embeddings, freeze, **options, **own, **placement)

    def forward(
        self, input: Tensor | Bags, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._combine(input, offsets, per_sample_weights)

    def _combine(self, input: Any, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        return self._look_up(lambda: {"input": self._bags(input, offsets, weights)})["input"]

    def _bags(self, input: Any, offsets: Tensor | None, weights: Tensor | None) -> Any:
        if offsets is weights is None and type(input) is Tensor and input.dim() > 1 and not input.is_nested:
            return input  # which is the quickest to plan
        bags = as_bags(input)
        if offsets is None and bags.offsets is None and np.ndim(bags.values) < 2:
            raise ValueError("feature 'input': ids of shape [N] need offsets; B bags of one id are [B, 1]")
        if offsets is not None:
            offsets = offsets if isinstance(offsets, Tensor) else torch.as_tensor(offsets)
            if offsets.dim() != 1:
                raise ValueError(f"feature 'input': offsets must be [B], not {list(offsets.shape)}")
            own, offsets, _ = self._exchange.own_bags(bags.values, offsets)
            offsets = offsets if offsets.device == HOST.device or offsets.is_meta else fetch(offsets)
            if not self.include_last_offset:
                count = own.numel() if isinstance(own, Tensor) else len(own)
                offsets = torch.constant_pad_nd(offsets, (0, 1), count)
        weights = given_once("weights", bags.weights, None if weights is None else as_bags(weights).values)
        if weights is not None and self.mode == "max":
            raise ValueError("feature 'input': mode='max' takes no weights")
        return Bags(bags.values, given_once("offsets", bags.offsets, offsets), weights)

    def _declaration(self) -> Any:
        return self.mode, super()._declaration()

    def _features(self) -> Sequence[BoundFeature]:
        feature = Feature("input", self._table.name, padding_id=self.padding_idx)
        return [BoundFeature(feature, 0, self.num_embeddings, self.mode)]


class Embedding(_OneTable, nn.Embedding):
    """`nn.Embedding`, whose gradient is a `RowGradient`. Train it with `te.optim`.

    Args:
        shard_over: A torch_xla `Mesh` or a `ProcessGroup` to deal the rows over.
        storage_dtype, on_host: As for `Table`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        shard_over: Any = None,
        storage_dtype: torch.dtype | None = None,
        on_host: bool = False,
    ) -> None:
        options = BagOptions(max_norm, norm_type, scale_grad_by_freq, sparse)
        shape, storage = (num_embeddings, embedding_dim), {"storage_dtype": storage_dtype, "on_host": on_host}
        self._build(shape, padding_idx, options, _weight, device, dtype, shard_over, **storage)
        self.weight.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        **placement: Any,
    ) -> "Embedding":
        """As torch's. `placement` is `device=`, `dtype=`, or any of the arguments that we add."""
        options = BagOptions(max_norm, norm_type, scale_grad_by_freq, sparse)._asdict()
        return cls._pretrained(embeddings, freeze, padding_idx=padding_idx, **options, **placement)

    def forward(self, input: Tensor) -> Tensor:
        if getattr(input, "is_nested", False):
            bags = as_bags(input)
            vectors = self._vectors(bags.values)
            return torch.nested.nested_tensor_from_jagged(vectors, bags.offsets.to(vectors.device))  # type: ignore[union-attr]
        return self._vectors(input)

    def _vectors(self, ids: Any) -> Tensor:
        vectors = self._look_up(lambda: {"input": ids})["input"]
        return vectors if self.padding_idx is None else self._with_padding_row(vectors, ids, self.padding_idx)

    @_torch.never_compiled
    def _with_padding_row(self, vectors: Tensor, ids: Any, padding_idx: int) -> Tensor:
        """Put in the padding row. It gets no gradient, but it is read, and it need not be zeros."""
        is_padding = torch.eq(torch.as_tensor(ids), padding_idx)
        count = int(self.max_norm is None or vectors.is_meta or bool(is_padding.any()))
        wanted = torch.tensor([padding_idx] * count, dtype=torch.int64, device="cpu")
        with torch.no_grad():
            row = self._look_up(lambda: {"padding": wanted})["padding"][:1].sum(0)
        known = None if _torch.is_transforming() else backend_of(row.device).peek(row)
        if known is not None and not any(known):
            return vectors
        is_padding = backend_of(row.device).send(self._exchange.for_outputs(is_padding))
        return torch.where(is_padding[..., None], row, vectors)

    def _features(self) -> Sequence[BoundFeature]:
        features = [
            Feature("input", self._table.name, combine=False, padding_id=self.padding_idx),
            Feature("padding", self._table.name, combine=False),
        ]
        return [BoundFeature(feature, 0, self.num_embeddings, "sum") for feature in features]
