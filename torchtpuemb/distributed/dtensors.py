"""Dense tensors that torch's own tools spread over the ranks, as FSDP2 does."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn


def mesh_of(value: object) -> Any:
    """A DTensor's mesh, and else None. It does not import the class, which takes longer than a small save."""
    return getattr(value, "device_mesh", None) if isinstance(value, Tensor) else None


def is_dtensor(value: object) -> bool:
    return mesh_of(value) is not None


def spread_parameters(module: nn.Module) -> list[Any]:
    """The module's DTensors. FSDP2 hides those that a forward pass has gathered, so it is told to let go."""
    for member in module.modules():
        if hasattr(member, "unshard") and callable(reshard := getattr(member, "reshard", None)):
            reshard()
    return list(filter(is_dtensor, module.parameters()))


def own_rows(tensor: Any) -> tuple[Tensor, Tensor] | None:
    """The numbers and the values of the rows that this rank saves. None unless it is split by rows alone.

    Of the ranks that have the same rows, the first saves them.
    """
    mesh, kinds = tensor.device_mesh, _module()
    is_by_rows = [type(place) is kinds.Shard and place.dim == 0 for place in tensor.placements]
    others = [place for place, by_rows in zip(tensor.placements, is_by_rows, strict=True) if not by_rows]
    if sum(is_by_rows) != 1 or not all(place.is_replicate() for place in others):
        return None
    coordinates = list(mesh.get_coordinate())
    shard = coordinates.pop(axis := is_by_rows.index(True))
    values = tensor.detach().to_local()[: 0 if any(coordinates) else None]
    first = shard * -(-len(tensor) // mesh.size(axis))  # as `torch.chunk` splits
    return torch.arange(first, first + len(values), device="cpu"), values


def spread_like(model: Any, whole: Any) -> Any:
    """This rank's share of a loaded tensor, if `model` is a DTensor. It does not communicate."""
    if not (is_dtensor(model) and isinstance(whole, Tensor) and whole.dim()):
        return whole
    placements = model.placements if whole.shape == model.shape else None
    spread = _module().distribute_tensor(whole, model.device_mesh, placements, src_data_rank=None)
    return spread.clone()  # a view would keep the whole alive


def _module() -> Any:
    return importlib.import_module("torch.distributed.tensor")
