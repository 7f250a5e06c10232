"""`te.convert`: turning the embeddings of an existing model into ours."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchtpuemb.config import Table
from torchtpuemb.nn.embedding import Embedding, EmbeddingBag
from torchtpuemb.storage.rounding import HALF_DTYPES

_OURS: dict[type, type] = {nn.EmbeddingBag: EmbeddingBag, nn.Embedding: Embedding}


def convert[Model: nn.Module](
    model: Model,
    *,
    device: Any = None,
    shard_over: Any = None,
    storage_dtype: torch.dtype | None = None,
    on_host: bool = False,
) -> Model:
    """Turn each `nn.EmbeddingBag` and `nn.Embedding` in `model` into ours, in place, and return `model`.

    Weights, ties and hooks are kept. A subclass, or one whose weight is computed, is left alone with a
    warning, as it may do something else.

    Args:
        device: Where to move the tables. By default they stay where they are.
        shard_over: A torch_xla `Mesh` or a `ProcessGroup` to deal their rows over.
        storage_dtype, on_host: As for `Table`. With `on_host`, `device` is that of the outputs.
    """
    chosen: dict[str, Any] = {}
    for path, module in model.named_modules():
        if type(module) in _OURS and isinstance(module.weight, nn.Parameter):
            chosen[path] = module
        elif isinstance(module, tuple(_OURS)) and not isinstance(module, tuple(_OURS.values())):
            warnings.warn(
                f"te.convert leaves {path or 'the model'!r}, a {type(module).__name__}, as it is, since it "
                "may compute more than a lookup; its steps cost the whole table. Derive it from "
                "te.Embedding or te.EmbeddingBag",
                stacklevel=2,
            )
    _check_ties(model, chosen, on_host)
    storage: dict[str, Any] = {"storage_dtype": storage_dtype, "on_host": on_host}
    configs = {
        path: Table(path or type(one).__name__, *one.weight.shape, **storage) for path, one in chosen.items()
    }

    converted: dict[Tensor, Tensor] = {}
    for path, module in chosen.items():
        module.__class__, original = _OURS[type(module)], module.weight
        module._adopt(converted.get(original, original), configs[path], device, None, shard_over)
        converted[original] = module.weight
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, converted.get(parameter, parameter))
    return model


def _check_ties(model: nn.Module, chosen: dict[str, Any], on_host: bool) -> None:
    halves = {module.weight: path for path, module in chosen.items() if module.weight.dtype in HALF_DTYPES}
    tables = {module.weight: path for path, module in chosen.items()}
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False) if path not in chosen else ():
            if on_host and parameter in tables:
                raise ValueError(
                    f"{tables[parameter]!r} is tied to {path!r}, which needs all of its rows on the "
                    "device, so it cannot be on_host; convert the other embeddings one by one, or score "
                    "the rows with te.retrieval"
                )
            if parameter in halves:
                raise TypeError(
                    f"{halves[parameter]!r} is tied to {path!r} in {parameter.dtype}, but a table is "
                    "float32, to keep small updates; convert model.float(), and run it under torch.autocast"
                )
