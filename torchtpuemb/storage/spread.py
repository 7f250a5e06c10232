"""Torch's operations on a table that is spread over processes: those that each can do on its own rows.

They are what `nn.init` and averages of weights are made of. Every process must make the same calls.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchtpuemb import _torch
from torchtpuemb.plan.partition import Partition
from torchtpuemb.storage.layout import Layout
from torchtpuemb.storage.proxy import Proxy, Shortcuts, by_function, functions, is_for_lists
from torchtpuemb.storage.span import SPREAD_OVER_PROCESSES, Span
from torchtpuemb.storage.stack import Stack

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow", "lerp", "addcmul", "addcdiv", "abs", "log", "sqrt")
_IN_PLACE = functions(
    *(f"{start}{name}_" for name in _ARITHMETIC for start in ("", "_foreach_")),
    "clamp_",
    "erfinv_",
    "_foreach_copy_",
) | {Tensor.__itruediv__}
_ELEMENTWISE = _IN_PLACE | functions(
    *(f"{start}{name}" for name in _ARITHMETIC for start in ("", "_foreach_")),
    *(
        "__radd__",
        "rsub",
        "__rmul__",
        "__truediv__",
        "__rtruediv__",
        "clamp",
        "lt",
        "gt",
        "__or__",
        "where",
        "clone",
        "empty_like",
    ),
)
_DRAWS = functions("normal_", "uniform_")
_GET_ITEM = functions("__getitem__")
_FACTORIES = functions("new_empty", "new_tensor")
_ANY, _SET_ITEM, _VIEW_AS = functions("any"), functions("__setitem__"), functions("view_as")


class _Call(NamedTuple):
    """An elementwise function of torch's, and what makes the tensor for a result that is spread too."""

    function: Any
    is_in_place: bool
    present: Callable[[Span], Tensor]


def _span(value: Any) -> Span | None:
    span = getattr(value, "span", None) if isinstance(value, Proxy) else None
    return span if span is not None and span.stack.exchange.spans_processes else None


def run(
    function: Any,
    operation: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    present: Callable[[Span], Tensor],
) -> Any:
    """The result of a function of torch's, or `NotImplemented`.

    Args:
        operation: The function without its overload.
        present: Makes the tensor for a result that is spread too.
    """
    if getattr(function, "__module__", "") == "torch.nn.init":
        with _torch.without_subclasses():  # so its body runs, and each operation in that comes here
            return function(*args, **kwargs)
    call = _Call(function, operation in _IN_PLACE, present)
    if operation in _ELEMENTWISE and is_for_lists(operation):
        return _for_each(call, args, kwargs)
    table: Any = args[0] if args else None
    if operation in _FACTORIES and _span(table):
        return function(torch.empty(0, dtype=table.dtype, device=table.device), *args[1:], **kwargs)
    if _is_tracked((args, kwargs)):
        return NotImplemented
    if operation in _ELEMENTWISE:
        return _elementwise(call, args, kwargs)
    if operation is torch.eye and (span := _span(kwargs.get("out"))) and tuple(args) == kwargs["out"].shape:
        span.fill(lambda ids, out: out.copy_(torch.from_numpy(ids[:, None] == np.arange(out.shape[1]))))
        return kwargs["out"]
    if (span := _span(table)) is None:
        return NotImplemented
    if operation in _DRAWS:
        _draw(span, lambda rows: function(rows, *args[1:], **kwargs), kwargs.get("generator"))
        return table
    if operation in _GET_ITEM and isinstance(args[1], int | slice):
        return _RowsToSet(table, args[1])
    if operation in _SET_ITEM:
        return _set_rows(span, *args[1:])
    if operation in _ANY and len(args) == 1 and not kwargs and _has_one_shard(span):
        own = span.stack.slice(span.number)[: sum(map(len, span.local_ids()))]
        return span.stack.exchange.gather(own.any().int()).any()
    return table if operation in _VIEW_AS and args[1].shape == table.shape else NotImplemented


def _is_tracked(operands: Any) -> bool:
    leaves = _torch.tree_leaves(operands)
    return torch.is_grad_enabled() and any(isinstance(one, Tensor) and one.requires_grad for one in leaves)


def _has_one_shard(span: Span) -> bool:
    """Whether this process's rows are a plain tensor, as they are not on a mesh."""
    return span.stack.exchange.shards_in_whole == 1


def _elementwise(call: _Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Its operands must be spread alike, or be the same for every row."""
    tensors = [one for one in _torch.tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
    spans = {id(one): span for one in tensors if (span := _span(one))}
    first = next(iter(spans.values()))
    changed = tensors[0] if call.is_in_place else kwargs.get("out")
    if (
        len({(span.length, span.stack.exchange) for span in spans.values()}) > 1
        or not _has_one_shard(first)
        or any(one.shape[:-1].numel() > 1 for one in tensors if id(one) not in spans)
        or (changed is not None and id(changed) not in spans)
    ):
        return NotImplemented
    own = {key: span.stack.slice(span.number) for key, span in spans.items()}
    own_args, own_kwargs = _torch.tree_map_only(
        Tensor, lambda one: own.get(id(one), one), (tuple(args), kwargs)
    )
    result = call.function(*own_args, **own_kwargs)
    if changed is None:
        (rows,), exchange = _torch.tree_leaves(result), first.stack.exchange
        if rows.device != first.stack.runtime.device or rows.element_size() == 2:
            return NotImplemented
        partition, layout = Partition([first.length], exchange.shards), Layout.plain(rows.shape[1])
        return call.present(Span(Stack(rows.contiguous(), partition, layout, exchange, rows.dtype), 0))
    if (span := spans[id(changed)]).stack.is_half:
        span.stack.assign(span.number, own[id(changed)])
        span.set_rounding_state(span.rounding_state + 1)
    return changed


def _for_each(call: _Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    results: list[Tensor] = []
    for position in range(len(args[0])):
        own = [one[position : position + 1] if isinstance(one, list | tuple) else one for one in args]
        if not any(map(_span, _torch.tree_leaves(own))):
            results += call.function(*own, **kwargs) or own[0]
        elif _is_tracked(own) or (result := _elementwise(call, own, kwargs)) is NotImplemented:
            raise RuntimeError(SPREAD_OVER_PROCESSES)
        else:
            results.append(result)
    return results


def _draw(span: Span, draw: Callable[[Tensor], object], generator: torch.Generator | None) -> None:
    """Every process draws all the rows, a chunk at a time, so they are those of a table on one CPU."""
    step = 16 * -(-span.chunk_length // 16)  # torch draws normal values 16 at a time
    device = generator.device if generator else "cpu"
    for start, stop in itertools.pairwise([*range(0, max(span.length - step, 0) + 1, step), span.length]):
        draw(rows := torch.empty(stop - start, span.stack.dim, dtype=span.stack.dtype, device=device))
        span.write(np.arange(start, stop), rows.cpu())


def _set_rows(span: Span, index: Any, value: Any) -> Any:
    rows, *columns = index if isinstance(index, tuple) else (index,)
    if isinstance(value, Proxy) or not all(isinstance(column, int | slice) for column in columns):
        return NotImplemented
    ids = span.ids_of(rows)
    if ids is None or len(np.unique(ids := ids.ravel())) < len(ids):
        return NotImplemented
    row_shape = torch.empty(span.stack.dim, device="meta")[*columns,].shape
    given = torch.as_tensor(value, dtype=span.stack.dtype).detach().cpu().expand(len(ids), *row_shape)
    for start in range(0, len(ids), span.chunk_length):
        values = span.read(chunk := ids[start : start + span.chunk_length])
        values[:, *columns] = given[start : start + len(chunk)]
        span.write(chunk, values)
    return None


class _RowsToSet(Proxy):
    """`table[index]`, which cannot be read, but can be set as in `weight[padding_id].zero_()`."""

    rows: tuple[Span, int | slice]

    @staticmethod
    def __new__(cls: Any, table: Any, index: int | slice) -> Any:
        shape = torch.empty(table.shape, device="meta")[index].shape
        self = _torch.wrapper(cls, shape, dtype=table.dtype, device=table.device)
        self.rows = table.span, index
        return self

    def read(self) -> NoReturn:
        raise RuntimeError(SPREAD_OVER_PROCESSES)

    def _set(self, value: Any) -> Any:
        return self if _set_rows(*self.rows, value) is None else NotImplemented

    shortcuts: ClassVar[Shortcuts] = by_function(copy_=_set, fill_=_set, zero_=lambda self: self._set(0.0))
