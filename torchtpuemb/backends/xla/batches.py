"""The global batch of a mesh, from the examples of each host, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpuemb.backends import exchange_over
from torchtpuemb.backends.xla import xla
from torchtpuemb.backends.xla.backend import keep_host_copy
from torchtpuemb.backends.xla.mesh import MeshExchange
from torchtpuemb.distributed.exchange import Exchange


def global_batch[Batch](batch: Batch, mesh: Any) -> Batch:
    """Put this host's examples on the mesh. Each tensor becomes all the hosts' parts, end to end.

    Every host must call it, with the same structure. Their parts may differ in length, and be empty. A tensor
    whose examples the devices can share equally is split over them, and no host sends its part to another.
    Any other is whole on every device.

    Args:
        batch: A tensor, or dicts, lists, tuples and dataclasses of them. All else stays as it is, and so do
            `Bags`, nested tensors and those that are on the device already.
    """
    exchange = _exchange_of(mesh)
    parts = [tensor for tensor in tensors_in(batch) if _is_to_move(tensor)]
    of_hosts = exchange.of_hosts(list(map(_described, parts)))
    if any(len(theirs) != len(parts) for theirs in of_hosts):
        raise ValueError(f"the hosts' batches have {[len(theirs) for theirs in of_hosts]} tensors")
    uneven = {}
    for number, described in enumerate(zip(*of_hosts, strict=True)):
        shape, dtype = _common_form(number, described)
        # A copy, since a loader may fill its buffers again. An empty part takes the others' form.
        part = parts[number].detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
        parts[number] = part.reshape(part.shape[:1] + shape[1:])
        if shape:
            exchange.note_cut(lengths := [theirs[0][0] for theirs in described])
            if not _is_even(lengths, exchange):
                uneven[number] = parts[number]
    all_uneven = exchange.of_hosts(uneven) if uneven else []

    moved = []
    for number, part in enumerate(parts):
        if number in uneven:
            moved.append(torch.cat([theirs[number] for theirs in all_uneven]).to(xla.device()))
        elif part.dim() and exchange.is_sharded:
            moved.append(exchange.from_host(part.chunk(len(exchange.local_shards)), torch.clone))
        else:
            moved.append(part.to(xla.device()))
        # They may be ids, which a lookup needs on the host.
        if isinstance(exchange, MeshExchange) and exchange.spans_processes:
            exchange.note_own_copy(moved[-1], part)
        elif not part.is_floating_point():
            keep_host_copy(moved[-1], part)
    in_turn = iter(moved)
    return map_leaves(batch, Tensor, lambda tensor: next(in_turn) if _is_to_move(tensor) else tensor)


def local_batch[Batch](outputs: Batch, mesh: Any, size: int) -> Batch:
    """The rows of this host's examples in tensors of the global batch, on the CPU. Every host must call it.

    Args:
        outputs: A tensor on the mesh, or dicts, lists, tuples and dataclasses of them.
        size: How many examples this host gave.
    """
    exchange = _exchange_of(mesh)
    lengths = exchange.of_hosts(size)
    for tensor in tensors_in(outputs):
        if xla.holds(tensor) and tensor.shape[:1] != (sum(lengths),):
            raise ValueError(
                f"a tensor of shape {list(tensor.shape)} has no row for each of the hosts' {lengths} examples"
            )
    return own_rows(outputs, exchange, lambda total: lengths)


def own_rows[Batch](
    outputs: Batch, exchange: Exchange, cut_of: Callable[[int], Sequence[int] | None]
) -> Batch:
    """`local_batch`. `cut_of` a tensor's length gives that of each host's part, or None for the whole."""
    xla.sync()  # or each tensor would run the pending program for itself

    def fetched(tensor: Tensor) -> Tensor:
        if not xla.holds(tensor):
            return tensor
        if isinstance(exchange, MeshExchange) and tensor.dim() and (lengths := cut_of(len(tensor))):
            return exchange.own_rows(tensor.detach(), lengths)
        return xla.to_host(tensor.detach())

    return map_leaves(outputs, Tensor, fetched)


def map_leaves(batch: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """`batch` with `function` of each thing in it that is one of `kinds`, found as Lightning finds them."""
    from lightning_utilities import apply_to_collection  # slow to import

    return apply_to_collection(batch, kinds, function, allow_frozen=True)


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(batch, Tensor, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _exchange_of(mesh: Any) -> Exchange:
    if not xla.is_mesh(mesh):
        raise TypeError(f"expected the mesh of te.xla_mesh(), not {mesh!r}")
    return exchange_over(mesh)


def _is_to_move(tensor: Tensor) -> bool:
    return not (xla.holds(tensor) or tensor.is_nested)


def _described(tensor: Tensor) -> tuple[Any, ...]:
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return tuple(tensor.shape), tensor.dtype, needs_gradient, None if tensor.dim() else repr(tensor.item())


def _common_form(number: int, described: Sequence[tuple[Any, ...]]) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and type of a tensor on the first host that has examples, if all the others agree."""
    shapes, dtypes, need_gradients, values = zip(*described, strict=True)
    where = f"tensor {number} of the batch"
    if any(need_gradients):
        raise ValueError(f"{where} needs a gradient, which cannot reach it on the host; detach it")
    if len(set(values)) > 1:
        raise ValueError(f"{where} has no batch axis, so all hosts must have one value, not {list(values)}")
    forms = [(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True) if shape[:1] != (0,)]
    if len({(shape[1:], dtype) for shape, dtype in forms}) > 1:
        raise ValueError(
            f"{where} may differ between hosts only in its first axis, but is {forms}; "
            "pad it to one shape, or give ids as te.Bags"
        )
    return forms[0] if forms else (shapes[0], dtypes[0])


def _is_even(lengths: Sequence[int], exchange: Exchange) -> bool:
    return len(set(lengths)) == 1 and lengths[0] > 0 and lengths[0] % len(exchange.local_shards) == 0
