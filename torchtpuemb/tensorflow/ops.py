"""What `te.ops` calls: `te.load` and `te.retrieve`, with TensorFlow's conventions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb.init import Array
from torchtpuemb.rules import protos
from torchtpuemb.transfer.catalog import check_has_ids
from torchtpuemb.transfer.rows import Config, Excerpt, Transfer, Values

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


def _excerpt(transfer: Transfer, algorithm: str, attributes: Attributes) -> Excerpt:
    num_shards, shard_id, table_id, table_name, config = attributes
    excerpt = transfer.excerpt(table_name or None, table_id, num_shards, shard_id, None, config)
    check_has_ids(excerpt.state.table)
    if excerpt.state.algorithm != algorithm:
        raise ValueError(
            f"{excerpt.state.table} is trained by {excerpt.state.algorithm or 'no optimizer'}, "
            f"but this op is for {algorithm}; use that algorithm's op, or te.load and te.retrieve"
        )
    return excerpt


def _idle(excerpt: Excerpt) -> Tensor:
    return _IDLE.repeat(excerpt.rows, excerpt.state.weight.shape[1]).to(excerpt.state.weight.dtype)


def _checked(excerpt: Excerpt, values: Values) -> Values | None:
    if _SCRATCH in values:
        excerpt.check(_SCRATCH, scratch := values.pop(_SCRATCH), excerpt.state.weight.shape[1])
        if (torch.as_tensor(scratch).cpu().abs() > _IDLE).any():
            raise ValueError(f"{excerpt.state.table}: {_SCRATCH} hold part of a step; retrieve between steps")
    return excerpt.checked(values)


def load(
    algorithm: str, model: nn.Module, optimizer: Optimizer, values: dict[str, Array],
    attributes: Attributes, step: int | None = None,
) -> None:  # fmt: skip
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        excerpt = _excerpt(transfer, algorithm, attributes)
        checked = _checked(excerpt, values)
    transfer.write([excerpt], [checked], step)


def retrieve(
    algorithm: str, model: nn.Module, optimizer: Optimizer, attributes: Attributes, with_scratch: bool = False
) -> list[Tensor]:
    transfer = Transfer(model, optimizer)
    with transfer.team.together():
        excerpt = _excerpt(transfer, algorithm, attributes)
    return [*transfer.read([excerpt])[0].values(), *([_idle(excerpt)] if with_scratch else [])]


def _names(excerpt: Excerpt) -> list[str]:
    """The lists that a table fills."""
    state = excerpt.state
    if state.owner is None:
        return list(state.widths)
    return [variable.name for variable in protos.state_variables(state.owner.rule, state.settings)]


def _all_excerpts(
    transfer: Transfer, count: int, config: Config, num_shards: int, shard_id: int
) -> list[Excerpt]:
    excerpts = transfer.all_excerpts(num_shards, shard_id, None, config)
    if count != len(excerpts):
        raise ValueError(
            f"expected the {len(excerpts)} tables {[p.state.table.name for p in excerpts]}, not {count}"
        )
    for excerpt in excerpts:
        check_has_ids(excerpt.state.table)
        if not excerpt.rows:
            raise ValueError(
                f"{excerpt.state.table}: {excerpt.shard} is empty; use fewer, or te.load_all and "
                "te.retrieve_all"
            )
        if len(_names(excerpt)) > len(AllParameters._fields):
            raise ValueError(
                f"{excerpt.state.table} has more slots than the op has lists; use te.retrieve_all"
            )
    return excerpts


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
        excerpts = _all_excerpts(transfer, len(parameters), config, num_shards, shard_id)
        if any(len(tensors) != len(excerpts) for tensors in lists):
            raise ValueError(
                f"each list needs {len(excerpts)} tensors, but they have {list(map(len, lists))}"
            )
        for excerpt, *tensors in zip(excerpts, *lists, strict=True):
            names = _names(excerpt)
            if any(0 not in unused.shape for unused in tensors[len(names) :]):
                raise ValueError(
                    f"{excerpt.state.table} takes {names}; its other places must be [0, 0] tensors"
                )
            values.append(_checked(excerpt, dict(zip(names, tensors, strict=False))))
    transfer.write(excerpts, values, step)


def retrieve_all_tpu_embedding_parameters(
    model: nn.Module, optimizer: Optimizer, NumTables: int, config: Config, num_shards: int, shard_id: int
) -> AllParameters:
    """`RetrieveAllTPUEmbeddingParameters`: the slots, then idle gradient_accumulators unless DISABLED."""
    transfer, columns = Transfer(model, optimizer), []
    with transfer.team.together():
        excerpts = _all_excerpts(transfer, NumTables, config, num_shards, shard_id)
    for excerpt, state in zip(excerpts, transfer.read(excerpts), strict=True):
        tensors = [state[name] if name in state else _idle(excerpt) for name in _names(excerpt)]
        columns.append(
            tensors + [torch.empty(0, 0, device="cpu") for _ in AllParameters._fields[len(tensors) :]]
        )
    return AllParameters(*map(list, zip(*columns, strict=True)))
