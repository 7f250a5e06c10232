"""A copy of a model for serving, in which every lookup is made of ordinary torch operations."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from torchtpuemb.lookup.plain import quantized
from torchtpuemb.nn.collection import EmbeddingCollection
from torchtpuemb.nn.embedding import Embedding, EmbeddingBag
from torchtpuemb.nn.holder import Holder
from torchtpuemb.nn.module import TableModule
from torchtpuemb.serving.lookups import ServingBag, ServingCollection
from torchtpuemb.transfer import catalog
from torchtpuemb.transfer.rows import retrieve_all


def export(model: nn.Module) -> nn.Module:
    """A frozen CPU copy of `model`, in evaluation mode, that `torch.export` can trace.

    The program that `torch.export.save` then writes runs without this library. If tables are sharded over
    processes, every rank must call it, and each gets them whole.
    """
    while child := catalog.wrapped_child(model):
        model = getattr(model, child)
    values = retrieve_all(model)
    # `deepcopy` takes what its memo holds in place of a copy.
    memo: dict[int, Any] = {}
    for table in (tables := catalog.tables_of(model)):
        if "weight" in vars(table.holder):  # a hook sets it at each lookup, so it may be out of date
            raise ValueError(f"{table} is pruned; call torch.nn.utils.prune.remove on it before the export")
        memo[id(table.weight)] = nn.Parameter(values.pop(table.name)[catalog.WEIGHTS], requires_grad=False)
    rows = {table.holder: memo[id(table.weight)] for table in tables}
    for module in model.modules():
        if isinstance(module, TableModule):
            memo[id(module)] = _served(module, rows, is_whole_model=module is model)
    return copy.deepcopy(model, memo).cpu().requires_grad_(False).eval()


def _as_looked_up(module: Any, holder: Holder, plain: nn.Parameter) -> nn.Parameter:
    """The table's rows as a lookup would give them: renormalized and quantized."""
    rows: Tensor = plain
    if (max_norm := getattr(module, "max_norm", None)) is not None:
        rows = rows.renorm(module.norm_type, 0, max_norm)
    if quantization := holder._table.settings.quantization:
        rows = quantized(rows, quantization)
    return plain if rows is plain else nn.Parameter(rows, requires_grad=False)


def _served(module: Any, rows: dict[Holder, nn.Parameter], is_whole_model: bool) -> nn.Module:
    weights = [_as_looked_up(module, holder, rows[holder]) for holder in module._holders()]
    forward, served = type(module).forward, nn.Module()
    if forward is EmbeddingCollection.forward:
        combiners = {name: table.config.combiner for name, table in module.tables.items()}
        by_name, keys = dict(zip(combiners, weights, strict=True)), {}
        for name, table in module.tables.items():
            if table._table.keys:
                keys[name], order = table.keys().sort()
                by_name[name] = nn.Parameter(nn.functional.pad(by_name[name][order], (0, 0, 0, 1)), False)
        served = ServingCollection(by_name, combiners, module.features, is_whole_model, keys)
    elif forward is Embedding.forward:
        served = nn.Embedding.from_pretrained(weights[0], padding_idx=module.padding_idx)
    elif forward is EmbeddingBag.forward:
        options = {name: getattr(module, name) for name in ("mode", "padding_idx", "include_last_offset")}
        served = (nn.EmbeddingBag.from_pretrained if module.mode == "max" else ServingBag)(
            weights[0], **options
        )
    else:
        raise TypeError(
            f"cannot export {type(module).__name__}, which has a forward() of its own; "
            "make it a module that contains the table"
        )
    if isinstance(module, EmbeddingCollection):
        halves = {name: module.tables[feature.table]._half for name, feature in module.features.items()}
    else:
        halves = {"input": module._half}
    if any(halves.values()):
        served.register_forward_hook(_Cast(halves))
    return served


class _Cast:
    """A hook that casts the vectors of a half-precision model, whose tables are float32."""

    def __init__(self, halves: dict[str, torch.dtype | None]) -> None:
        self._halves = halves  # by feature

    def __call__(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return output.to(self._halves["input"])
        output.update(
            {name: vectors.to(self._halves[name] or vectors.dtype) for name, vectors in output.items()}
        )
        return output
