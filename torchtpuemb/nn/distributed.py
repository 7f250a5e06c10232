"""Models whose tables are sharded over a process group."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchtpuemb import _torch
from torchtpuemb.distributed.exchange import GroupExchange
from torchtpuemb.lookup import pipeline
from torchtpuemb.nn.module import TableModule
from torchtpuemb.storage.view import exchange_of

RETRIEVAL = 2**31  # stands for the cohort in the tag of the messages of `te.retrieval`
RETRIEVAL_IS_NOT_SERVED = (
    "a rank has left its loop in te.uneven_batches, which serves only lookups; call te.retrieval equally "
    "often on every rank, with queries of length 0 on one that has run out"
)


def _sharded_modules(model: nn.Module) -> tuple[list[TableModule], GroupExchange | None]:
    modules = [
        m for m in model.modules() if isinstance(m, TableModule) and isinstance(m._exchange, GroupExchange)
    ]
    exchanges: set[Any] = {module._exchange for module in modules}
    if len(exchanges) > 1:
        raise ValueError("the model's tables are sharded over different process groups; use one for all")
    return modules, next(iter(exchanges), None)


def distributed_data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """Wrap `model` in DDP, so that its dense layers are replicated and its shards are left alone.

    Every rank must call it. A model with nothing to replicate is returned as it is.

    Args:
        options: For `DistributedDataParallel`. `process_group` defaults to that of the tables.
    """
    if exchange := _sharded_modules(model)[1]:
        options.setdefault("process_group", exchange.group())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    sharded = [name for name, parameter in parameters.items() if exchange_of(parameter).is_sharded]
    if not any(parameter.requires_grad for name, parameter in parameters.items() if name not in sharded):
        return model
    # DDP spells the names of the root's own parameters in two ways.
    _torch.keep_from_ddp(model, [*sharded, *(f".{name}" for name in sharded)])
    return DistributedDataParallel(model, **options)


@contextlib.contextmanager
def uneven_batches(model: nn.Module) -> Iterator[None]:
    """Evaluate a different number of batches on each rank. Every rank must enter it.

    A rank that has finished waits at the end of the block, and serves its rows until all have. Call the
    model itself inside it, not a DDP wrapper, which has collective calls of its own.
    """
    modules, exchange = _sharded_modules(model)
    for number, module in enumerate(modules):  # copies and modules built on `meta` may share a number
        module._number = -1 - number
    yield
    while exchange and (heard := exchange.team.listen()):
        tag, messages = heard
        if tag.cohort == RETRIEVAL:
            raise RuntimeError(RETRIEVAL_IS_NOT_SERVED)
        pipeline.serve(modules[-1 - tag.module]._cohorts(), tag, messages)
