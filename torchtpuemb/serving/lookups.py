"""The modules of an exported model, which `torch.export` traces with sizes left open."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtpuemb import _torch
from torchtpuemb.bags import as_traceable
from torchtpuemb.config import Feature
from torchtpuemb.lookup.plain import LookedUp, Rows, look_up_feature, unpack_bags
from torchtpuemb.lookup.preparing import read_batch
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.nn.embedding import Embedding, EmbeddingBag
from torchtpuemb.plan.inputs import given_once
from torchtpuemb.serving.tables import ServingTable, ServingTables


class ServingOutput(dict[str, Tensor]):
    """`te.Embeddings`, for the code of the model around a collection."""

    def __init__(self, results: Mapping[str, LookedUp], combined: Sequence[str]) -> None:
        super().__init__({name: vectors for name, (vectors, _) in results.items()})
        self._results, self._combined = results, combined

    def concat(self) -> Tensor:
        return torch.cat([self[name].flatten(1) for name in self._combined], dim=1)

    def mask(self, name: str) -> Tensor:
        return self._results[name][1]()

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # which the default `torch.load` opens

    def in_torchs_type(self) -> Any:
        """The same, as what a program can return: an `OrderedDict`, which unlike a dict takes attributes."""
        output = OrderedDict(self)
        vars(output).update(concat=self.concat, mask=self.mask)
        return output


# `vmap` and its like take it apart, and make a dict of the parts.
_torch.register_pytree_node(
    ServingOutput,
    lambda output: (list(output.values()), list(output)),
    lambda vectors, names: dict(zip(names, vectors, strict=True)),
)


# For torch.fx each of these is one step, as the lookup of a stock bag is.


@torch.fx.wrap
def _look_up_features(tables: ServingTables, batch: Any) -> ServingOutput:
    features = tables.features
    results = dict(tables.look_up(read_batch(batch, features)))
    output = ServingOutput(results, [name for name, feature in features.items() if feature.is_combined])
    # Any module of the export, or one around it, may be the one whose output the program returns.
    is_traced = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return output.in_torchs_type() if is_traced else output


@torch.fx.wrap
def _look_up_bags(table: ServingTable, mode: str, padding_idx: int | None, has_end: bool, *given: Any) -> Any:
    return table.look_up(Feature("input", "weight", padding_id=padding_idx), mode, _bags(has_end, *given))[0]


@torch.fx.wrap
def _look_up_vectors(table: ServingTable, ids: Any) -> Any:
    values, offsets, _ = unpack_bags(ids)
    vectors, _ = table.look_up(Feature("input", "weight", combine=False), "sum", values)
    return vectors if offsets is None else torch.nested.nested_tensor_from_jagged(vectors, offsets)


def _bags(has_end: bool, input: Any, offsets: Tensor | None, weights: Tensor | None) -> Any:
    """Values, offsets and weights, from the arguments of a bag's `forward`."""
    values, own_offsets, own_weights = unpack_bags(input)
    if offsets is not None and not has_end:
        offsets = torch.cat([offsets, offsets.new_full((1,), values.shape[0])])
    weights = None if weights is None else unpack_bags(weights)[0]
    return values, given_once("offsets", own_offsets, offsets), given_once("weights", own_weights, weights)


def forward_of_stock_bag(
    bag: nn.EmbeddingBag,
    input: Any,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Tensor:
    """Torch's `forward`, and ours for the arguments that only `te.EmbeddingBag` takes."""
    is_plain = isinstance(input, Tensor) and input.dim() < 3
    if is_plain and (per_sample_weights is None or bag.mode == "sum"):
        weights = None if per_sample_weights is None else per_sample_weights.to(bag.weight.dtype)
        return nn.EmbeddingBag.forward(bag, input, offsets, weights)
    bags = _bags(bag.include_last_offset, input, offsets, per_sample_weights)
    feature = Feature("input", "weight", padding_id=bag.padding_idx)
    return look_up_feature(Rows(bag.weight), feature, bag.mode, bags)[0]


class ServingModule(nn.Module):
    """What replaces a `TableModule`. In the copy of a subclass, it comes between that and our class.

    So it has the methods that our `forward` calls.
    """

    _is_exported = True

    def _holders(self) -> Sequence[Any]:
        return ()


class ServingCollection(ServingModule):
    """`te.EmbeddingCollection`. A ragged feature is `(values, offsets)` or `(values, offsets, weights)`."""

    tables: ServingTables

    def forward(self, batch: Mapping[str, Any]) -> ServingOutput:
        return self._look_up(lambda: batch)

    def _look_up(self, read: Callable[[], Any]) -> ServingOutput:
        if type(batch := read()) is dict:
            batch = {name: as_traceable(given) for name, given in batch.items()}
        return _look_up_features(self.tables, batch)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.tables.rename_format_1(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class ServingLoneTable(ServingModule):
    _serving_table: ServingTable

    @property
    def weight(self) -> Any:
        return self._serving_table.weight

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:  # as commit ca46169 named it
            state_dict[f"{prefix}_serving_table.stored"] = state_dict.pop(f"{prefix}weight")
        super()._load_from_state_dict(state_dict, prefix, *args)


class ServingBag(ServingLoneTable):
    """`te.EmbeddingBag`, where torch's will not do."""

    mode: str
    padding_idx: int | None
    include_last_offset: bool

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._combine(input, offsets, per_sample_weights)

    def _combine(self, input: Any, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        options = self.mode, self.padding_idx, self.include_last_offset
        return _look_up_bags(self._serving_table, *options, as_traceable(input), offsets, weights)


class ServingEmbedding(ServingLoneTable):
    """`te.Embedding`, where torch's will not do."""

    def forward(self, input: Tensor) -> Tensor:
        return self._vectors(input)

    def _vectors(self, ids: Any) -> Tensor:
        return _look_up_vectors(self._serving_table, ids)


SERVING: dict[type, type[ServingModule]] = {
    EmbeddingCollection: ServingCollection,
    EmbeddingBag: ServingBag,
    Embedding: ServingEmbedding,
}


def base_of(kind: type) -> type:
    """Which of our modules a class derives from."""
    return next(base for base in SERVING if issubclass(kind, base))


@functools.cache
def serving_class(subclass: type) -> type[nn.Module]:
    """A user's subclass of one of our modules, in which `super().forward` is served."""

    def reduce(module: nn.Module, _protocol: int) -> Any:
        return _new_served, (subclass,), module.__getstate__()  # pickle cannot find this class by name

    between = [kind for kind in SERVING[base_of(subclass)].__mro__ if issubclass(kind, ServingModule)]
    bases = subclass, *between, base_of(subclass)
    return type(f"Serving{subclass.__name__}", bases, {"__reduce_ex__": reduce, "__module__": __name__})


def _new_served(subclass: type) -> nn.Module:
    return object.__new__(serving_class(subclass))
