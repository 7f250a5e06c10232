"""`nn.EmbeddingBag` and `nn.Embedding`, at the cost of the rows that a batch touches."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torchtpuemb import init
from torchtpuemb.bags import Bags
from torchtpuemb.config import MAX_DIM, MAX_ROWS, Feature, check_choice, check_size
from torchtpuemb.engines.stack import write_rows
from torchtpuemb.nn import storage
from torchtpuemb.nn.groups import Binding, Options
from torchtpuemb.nn.module import TableModule
from torchtpuemb.nn.storage import Weighted
from torchtpuemb.plan.inputs import as_bags
from torchtpuemb.traits import Traits

Model = TypeVar("Model", bound=nn.Module)


class _OneTable(TableModule, Weighted):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    def _build(
        self, shape: tuple[int, int], padding_idx: int | None, options: Options, weight: Tensor | None,
        device: Any, dtype: torch.dtype | None, shard_over: Any,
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
        if weight is not None:
            self._adopt(nn.Parameter(weight), device, dtype, shard_over)
            return
        self._traits = Traits(owner)
        dtype, device = self._settle(device, dtype, shard_over)
        self.weight = nn.Parameter(storage.empty_tables([shape], dtype, device, self._exchange)[0])
        self.reset_parameters()

    def _adopt(self, weight: Tensor, device: Any, dtype: torch.dtype | None, shard_over: Any) -> None:
        self._traits = Traits(type(self).__name__)
        self.weight = weight
        device = weight.device if device is None and (shard_over is None or weight.is_cuda) else device
        dtype, device = self._settle(device, dtype or weight.dtype, shard_over)
        if (weight.dtype, weight.device) != (dtype, device) or not storage.is_in_place(
            [weight], self._exchange
        ):
            storage.move([self], dtype, device, self._exchange)

    @classmethod
    def _pretrained(cls, embeddings: Tensor, freeze: bool, **arguments: Any) -> Any:
        if embeddings.dim() != 2:
            raise ValueError(f"{cls.__name__}: embeddings must be [rows, dim], not {list(embeddings.shape)}")
        return cls(*embeddings.shape, _weight=embeddings, **arguments).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Standard normal values, and zeros in the padding row."""
        storage.initialize(self.weight, init.RandomNormal(stddev=1.0))
        if self.padding_idx is not None and not self.weight.is_meta:
            write_rows(
                self.weight, np.array([self.padding_idx]), torch.zeros(1, self.embedding_dim, device="cpu")
            )

    def _holders(self) -> Sequence[Weighted]:
        return (self,)

    def _options(self) -> Options:
        return Options(self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse)


class EmbeddingBag(_OneTable, nn.EmbeddingBag):
    """`nn.EmbeddingBag`, whose gradient is a `RowGradient`. Train it with `te.optim`.

    It also has `mode="sqrtn"`, and takes weights in every mode but `max`: `mean` then divides by their sum
    and `sqrtn` by the root of the sum of their squares. `forward` also accepts `Bags`.

    Args:
        shard_over: A torch_xla `Mesh` or a `ProcessGroup` to deal the rows over.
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
    ) -> None:
        check_choice(type(self).__name__, "mode", mode, ("sum", "mean", "sqrtn", "max"))
        self.mode, self.include_last_offset = mode, include_last_offset
        options = Options(max_norm, norm_type, scale_grad_by_freq, sparse)
        self._build((num_embeddings, embedding_dim), padding_idx, options, _weight, device, dtype, shard_over)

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
        """As torch's. `placement` is `device=`, `dtype=` or `shard_over=`."""
        options = Options(max_norm, norm_type, scale_grad_by_freq, sparse)._asdict()
        own = {"mode": mode, "include_last_offset": include_last_offset, "padding_idx": padding_idx}
        return cls._pretrained(embeddings, freeze, **options, **own, **placement)

    def forward(
        self, input: Tensor | Bags, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._look_up(lambda: {"input": self._bags(input, offsets, per_sample_weights)})[1][0][0]

    def _bags(self, input: Any, offsets: Tensor | None, weights: Tensor | None) -> Bags:
        bags = as_bags(input)
        if offsets is None and bags.offsets is None and np.ndim(bags.values) < 2:
            raise ValueError("feature 'input': ids of shape [N] need offsets; B bags of one id are [B, 1]")
        if offsets is not None:
            if bags.offsets is not None or np.ndim(offsets) != 1:
                raise ValueError(
                    "feature 'input': offsets must be [B], and only plain ids of shape [N] take them"
                )
            offsets = torch.as_tensor(offsets).cpu()
            if not self.include_last_offset:
                offsets = torch.cat([offsets, offsets.new_full((1,), len(bags.values))])
        if weights is not None and bags.weights is not None:
            raise ValueError(
                "feature 'input': weights were given twice, in the bags and as per_sample_weights"
            )
        weights = bags.weights if weights is None else as_bags(weights).values  # type: ignore[assignment]
        if weights is not None and self.mode == "max":
            raise ValueError("feature 'input': mode='max' takes no weights")
        return Bags(bags.values, bags.offsets if offsets is None else offsets, weights)

    def _declaration(self) -> Any:
        return self.mode, self.padding_idx, self._options()

    def _bindings(self) -> tuple[Sequence[Binding], Options]:
        feature = Feature("input", self._traits.name, padding_id=self.padding_idx)
        return [Binding(feature, 0, self.mode)], self._options()


class Embedding(_OneTable, nn.Embedding):
    """`nn.Embedding`, whose gradient is a `RowGradient`. Train it with `te.optim`.

    Args:
        shard_over: A torch_xla `Mesh` or a `ProcessGroup` to deal the rows over.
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
    ) -> None:
        options = Options(max_norm, norm_type, scale_grad_by_freq, sparse)
        self._build((num_embeddings, embedding_dim), padding_idx, options, _weight, device, dtype, shard_over)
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
        """As torch's. `placement` is `device=`, `dtype=` or `shard_over=`."""
        options = Options(max_norm, norm_type, scale_grad_by_freq, sparse)._asdict()
        return cls._pretrained(embeddings, freeze, padding_idx=padding_idx, **options, **placement)

    def forward(self, input: Tensor) -> Tensor:
        if getattr(input, "is_nested", False):
            bags = as_bags(input)
            vectors = self._vectors(bags.values)
            return torch.nested.nested_tensor_from_jagged(vectors, bags.offsets.to(vectors.device))  # type: ignore[union-attr]
        return self._vectors(input)

    def _vectors(self, ids: Any) -> Tensor:
        vectors = self._look_up(lambda: {"input": ids})[1][0][0]
        if self.padding_idx is None:
            return vectors
        # The padding row gets no gradient, but it is read, and it need not be zeros.
        is_padding = torch.as_tensor(ids).cpu() == self.padding_idx
        with torch.no_grad():
            wanted = torch.tensor(
                [self.padding_idx] * (self.max_norm is None or bool(is_padding.any())),
                dtype=torch.int64,
                device="cpu",
            )
            row = self._look_up(lambda: {"padding": wanted})[1][0][0][:1].sum(0)
        if row.is_cpu and not row.any():
            return vectors
        return torch.where(self._exchange.for_outputs(is_padding).to(row.device)[..., None], row, vectors)

    def _declaration(self) -> Any:
        return self.padding_idx, self._options()

    def _bindings(self) -> tuple[Sequence[Binding], Options]:
        table = self._traits.name
        features = [
            Feature("input", table, combine=False, padding_id=self.padding_idx),
            Feature("padding", table, combine=False),
        ]
        return [Binding(feature, 0, "sum") for feature in features], self._options()


def convert(model: Model, *, device: Any = None, shard_over: Any = None) -> Model:
    """Turn each `nn.EmbeddingBag` and `nn.Embedding` in `model` into ours, in place, and return `model`.

    Weights, ties and hooks are kept. Subclasses are left alone, as they may compute something else.

    Args:
        device: Where to move the tables. By default they stay where they are.
        shard_over: A torch_xla `Mesh` or a `ProcessGroup` to deal their rows over.
    """
    ours: dict[type, type] = {nn.EmbeddingBag: EmbeddingBag, nn.Embedding: Embedding}
    converted: dict[Tensor, Tensor] = {}
    for path, module in model.named_modules():
        if type(module) in ours:
            module.__class__ = ours[type(module)]
            table: Any = module
            original = table.weight
            table._adopt(converted.get(original, original), device, None, shard_over)
            table._traits.name = path or table._traits.name
            converted[original] = table.weight
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, converted.get(parameter, parameter))
    return model
