"""What `te.ops` calls: `te.load` and `te.retrieve`, with TensorFlow's conventions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb.rules import protos
from torchtpuemb.transfer.catalog import check_has_ids
from torchtpuemb.transfer.rows import Array, Config, Part, Transfer, Values

_SCRATCH = "gradient_accumulators"
_IDLE = torch.tensor(1, dtype=torch.int32, device="cpu").view(torch.float32)  # "no gradient yet"


class Attributes(NamedTuple):
    """The arguments by which an op names a shard of a table."""

    num_shards: int
    shard_id: int
    table_id: int
    table_name: str
    config: Config


class AllParameters(NamedTuple):
    """One tensor for each table in each list. Places that a table does not use are `[0, 0]`."""

    parameters: list[Tensor]
    auxiliary1: list[Tensor]
    auxiliary2: list[Tensor]
    auxiliary3: list[Tensor]
    auxiliary4: list[Tensor]
    auxiliary5: list[Tensor]
    auxiliary6: list[Tensor]
    auxiliary7: list[Tensor]


def _part(transfer: Transfer, algorithm: str, attributes: Attributes) -> Part:
    num_shards, shard_id, table_id, table_name, config = attributes
    part = transfer.part(table_name or None, table_id, num_shards, shard_id, None, config)
    check_has_ids(part.state.table)
    if part.state.algorithm != algorithm:
        raise ValueError(
            f"{part.state.table} is trained by {part.state.algorithm or 'no optimizer'}, but this op is for "
            f"{algorithm}; use that algorithm's op, or te.load and te.retrieve"
        )
    return part


def _idle(part: Part) -> Tensor:
    return _IDLE.repeat(part.rows, part.state.weight.shape[1]).to(part.state.weight.dtype)


def _checked(part: Part, values: Values) -> Values | None:
    if _SCRATCH in values:
        part.check(_SCRATCH, scratch := values.pop(_SCRATCH), part.state.weight.shape[1])
        if (torch.as_tensor(scratch).cpu().abs() > _IDLE).any():
            raise ValueError(f"{part.state.table}: {_SCRATCH} hold part of a step; retrieve between steps")
    return part.checked(values)


def load(
    algorithm: str, model: nn.Module, optimizer: Optimizer, values: dict[str, Array],
    attributes: Attributes, step: int | None = None,
) -> None:  # fmt: skip
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        part = _part(transfer, algorithm, attributes)
        checked = _checked(part, values)
    transfer.write([part], [checked], step)


def retrieve(
    algorithm: str, model: nn.Module, optimizer: Optimizer, attributes: Attributes, with_scratch: bool = False
) -> list[Tensor]:
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        part = _part(transfer, algorithm, attributes)
    return [*transfer.read([part])[0].values(), *([_idle(part)] if with_scratch else [])]


def _names(part: Part) -> list[str]:
    """The lists that a table fills."""
    state = part.state
    if state.owner is None:
        return list(state.widths)
    return [variable.name for variable in protos.state_variables(state.owner.rule, state.settings)]


def _all_parts(transfer: Transfer, count: int, config: Config, num_shards: int, shard_id: int) -> list[Part]:
    parts = transfer.all_parts(num_shards, shard_id, None, config)
    if count != len(parts):
        raise ValueError(
            f"expected the {len(parts)} tables {[p.state.table.name for p in parts]}, not {count}"
        )
    for part in parts:
        check_has_ids(part.state.table)
        if not part.rows:
            raise ValueError(
                f"{part.state.table}: {part.shard} is empty; use fewer, or te.load_all and te.retrieve_all"
            )
        if len(_names(part)) > len(AllParameters._fields):
            raise ValueError(f"{part.state.table} has more slots than the op has lists; use te.retrieve_all")
    return parts


def load_all_tpu_embedding_parameters(
    model: nn.Module,
    optimizer: Optimizer,
    parameters: Sequence[Array],
    auxiliary1: Sequence[Array],
    auxiliary2: Sequence[Array],
    auxiliary3: Sequence[Array],
    auxiliary4: Sequence[Array],
    auxiliary5: Sequence[Array],
    auxiliary6: Sequence[Array],
    auxiliary7: Sequence[Array],
    config: Config,
    num_shards: int,
    shard_id: int,
    *,
    step: int | None = None,
) -> None:
    """`LoadAllTPUEmbeddingParameters`: the inverse of `retrieve_all_tpu_embedding_parameters`."""
    lists = [parameters, auxiliary1, auxiliary2, auxiliary3, auxiliary4, auxiliary5, auxiliary6, auxiliary7]
    transfer, values = Transfer(model, optimizer), []
    with transfer.team.together():
        parts = _all_parts(transfer, len(parameters), config, num_shards, shard_id)
        if any(len(tensors) != len(parts) for tensors in lists):
            raise ValueError(f"each list needs {len(parts)} tensors, but they have {list(map(len, lists))}")
        for part, *tensors in zip(parts, *lists, strict=True):
            names = _names(part)
            if any(0 not in unused.shape for unused in tensors[len(names) :]):
                raise ValueError(f"{part.state.table} takes {names}; its other places must be [0, 0] tensors")
            values.append(_checked(part, dict(zip(names, tensors, strict=False))))
    transfer.write(parts, values, step)


def retrieve_all_tpu_embedding_parameters(
    model: nn.Module, optimizer: Optimizer, NumTables: int, config: Config, num_shards: int, shard_id: int
) -> AllParameters:
    """`RetrieveAllTPUEmbeddingParameters`: the slots, then idle gradient_accumulators unless DISABLED."""
    transfer, columns = Transfer(model, optimizer), []
    with transfer.team.together():
        parts = _all_parts(transfer, NumTables, config, num_shards, shard_id)
    for part, state in zip(parts, transfer.read(parts), strict=True):
        tensors = [state[name] if name in state else _idle(part) for name in _names(part)]
        columns.append(
            tensors + [torch.empty(0, 0, device="cpu") for _ in AllParameters._fields[len(tensors) :]]
        )
    return AllParameters(*map(list, zip(*columns, strict=True)))
