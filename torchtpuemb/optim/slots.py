"""Making a parameter's slots, stored as the parameter is."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchtpuemb.backends import backend_of
from torchtpuemb.backends.backend import slot_dtype
from torchtpuemb.keys.keys import SlotStart
from torchtpuemb.rules.rule import Rule, Settings, Slot, start_setting
from torchtpuemb.storage.stack import signature_of
from torchtpuemb.storage.view import HostSlot, TableView, empty_tables, exchange_of, span_of
from torchtpuemb.table import table_of


def slot_shape(parameter: Tensor, slot: Slot) -> tuple[int, ...]:
    return (parameter.shape[0] if parameter.dim() else 1, 1) if slot.per_row else tuple(parameter.shape)


def check_room_for_slots(parameters: Sequence[Tensor], rule: Rule) -> None:
    """Raise unless all the slots of the tables among `parameters` fit together."""
    sizes: Counter[torch.device] = Counter()
    for table in filter(table_of, parameters):
        exchange, backend = exchange_of(table), backend_of(table.device)
        for slot in rule.slots.values():
            layout = backend.layout(slot_shape(table, slot)[1])
            lines = -(-len(table) // (exchange.shards * layout.per_line)) * len(exchange.local_shards)
            sizes[table.device] += lines * layout.width * table.element_size()
    for device, size in sizes.items():
        backend_of(device).check_room(size)


@torch.no_grad()
def make_slots(
    parameters: Sequence[Tensor], rule: Rule, settings: Settings
) -> dict[Tensor, dict[str, Tensor]]:
    """The slots, at their starting values, of one parameter or of tables that are in one stack."""
    if len(parameters) > 1:
        parameters = sorted(parameters, key=lambda parameter: span_of(parameter).number)
    made: dict[Tensor, dict[str, Tensor]] = {parameter: {} for parameter in parameters}
    for name, slot in rule.slots.items():
        starts, tensors = (
            [_start(parameter, name, settings) for parameter in parameters],
            _empty(parameters, slot),
        )
        if isinstance(tensors[0], TableView) and starts[0] is not None and len(set(starts)) == 1:
            tensors[0].span.stack.fill(starts[0])
        else:
            for tensor, parameter, start in zip(tensors, parameters, starts, strict=True):
                tensor.fill_(start) if start is not None else copy_into(tensor, parameter.detach())
        for parameter, tensor in zip(parameters, tensors, strict=True):
            made[parameter][name] = tensor
    if table_of(parameters[0]):
        backend_of(parameters[0].device).materialize(
            sum(slot.nbytes for own in made.values() for slot in own.values())
        )
    return made


def slot_starts(
    parameter: Tensor, state: Mapping[str, Tensor], rule: Rule, settings: Settings
) -> list[SlotStart]:
    """The slots that have been made and still fit their table."""
    return [
        SlotStart(state[name], slot.per_row, _start(parameter, name, settings))
        for name, slot in rule.slots.items()
        if name in state
        and signature_of(state[name]) == (slot_shape(parameter, slot), parameter.dtype, parameter.device)
    ]


def is_misplaced(slot: Tensor, parameter: Tensor) -> bool:
    """Whether a slot is not kept as `make_slots` would keep it."""
    return slot.device != parameter.device or (_stays_on_host(parameter) and not isinstance(slot, HostSlot))


def _stays_on_host(parameter: Tensor) -> bool:
    return bool((table := table_of(parameter)) and table.config.on_host) and not parameter.is_meta


def _start(parameter: Tensor, slot: str, settings: Settings) -> float | None:
    declared = table.config.initial_slots if (table := table_of(parameter)) else {}
    return declared.get(slot, settings[start_setting(slot)])


def _empty(parameters: Sequence[Tensor], slot: Slot) -> list[Tensor]:
    first, backend = parameters[0], backend_of(parameters[0].device)
    if table_of(first) is None and not isinstance(first, TableView):
        if slot.per_row:
            return [first.new_empty(slot_shape(first, slot), dtype=slot_dtype(first))]
        return [torch.empty_like(first, dtype=slot_dtype(first))]
    stacked = len(parameters) > 1 or backend.fixed_shapes  # a stack has a size of its own
    lengths, dim = list(map(len, parameters)), slot_shape(first, slot)[1]
    stays = _stays_on_host(first)
    slots = empty_tables(lengths, dim, first.dtype, backend, exchange_of(first), stacked=stacked or stays)
    return [HostSlot(span_of(one)) for one in slots] if stays else slots


@torch.no_grad()
def copy_into(slot: Tensor, values: Tensor) -> None:
    if isinstance(slot, TableView) or isinstance(values, TableView):
        span_of(slot).copy_from(span_of(values))
    else:
        slot.copy_(values)
