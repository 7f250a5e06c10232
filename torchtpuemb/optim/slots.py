"""Making a parameter's slots, stored as the parameter is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchtpuemb.engines import choice
from torchtpuemb.engines.stack import TableView, allocate, copy_rows, exchange_of, place
from torchtpuemb.rules.rule import Rule, Settings, Slot, start_setting
from torchtpuemb.traits import traits_of


def slot_shape(parameter: Tensor, slot: Slot) -> tuple[int, ...]:
    return (parameter.shape[0] if parameter.dim() else 1, 1) if slot.per_row else tuple(parameter.shape)


def slot_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.dtype if parameter.dtype in choice.TABLE_DTYPES else torch.float32


@torch.no_grad()
def make_slots(parameters: Sequence[Tensor], rule: Rule, settings: Settings) -> list[dict[str, Tensor]]:
    """The slots of each parameter, at their starting values. Those of stacked tables are stacked too."""
    together = defaultdict(list)
    for parameter in parameters:
        together[id(parameter.stack if isinstance(parameter, TableView) else parameter)].append(parameter)
    made: dict[int, dict[str, Tensor]] = {id(parameter): {} for parameter in parameters}
    for members in together.values():
        members.sort(key=lambda member: getattr(member, "number", 0))
        for name, slot in rule.slots.items():
            starts = [_start(member, name, settings) for member in members]
            tensors = _empty(members, slot)
            if len(set(starts)) == 1 and starts[0] is not None:
                (place(tensors[0])[0].buffer if isinstance(tensors[0], TableView) else tensors[0]).fill_(
                    starts[0]
                )
            else:
                for tensor, member, start in zip(tensors, members, starts, strict=True):
                    copy_into(
                        tensor, member.detach() if start is None else torch.tensor(start).expand(tensor.shape)
                    )
            for member, tensor in zip(members, tensors, strict=True):
                made[id(member)][name] = tensor
    return [made[id(parameter)] for parameter in parameters]


def fitting_slots(
    parameter: Tensor, state: Mapping[str, Tensor], rule: Rule, settings: Settings
) -> list[tuple[Tensor, bool, float | None]]:
    """Each slot that has been made and still fits: itself, whether it is per row, and its starting value."""
    return [
        (state[name], slot.per_row, _start(parameter, name, settings))
        for name, slot in rule.slots.items()
        if name in state
        and (state[name].shape, state[name].dtype) == (slot_shape(parameter, slot), parameter.dtype)
        and state[name].device == parameter.device
    ]


def _start(parameter: Tensor, slot: str, settings: Settings) -> float | None:
    traits = traits_of(parameter)
    declared: Mapping[str, float] = traits.initial_slots if traits else {}
    return declared.get(slot, settings[start_setting(slot)])


def _empty(members: Sequence[Tensor], slot: Slot) -> list[Tensor]:
    first = members[0]
    if traits_of(first) is None and not isinstance(first, TableView):
        if slot.per_row:
            return [first.new_empty(slot_shape(first, slot), dtype=slot_dtype(first))]
        return [torch.empty_like(first, dtype=slot_dtype(first))]
    stacked = first.device.type == "xla" or isinstance(first, TableView)  # on XLA, for the spare rows
    rows, dim = [len(member) for member in members], slot_shape(first, slot)[1]
    return allocate(rows, dim, first.dtype, first.device, exchange_of(first), stacked=stacked)


@torch.no_grad()
def copy_into(slot: Tensor, source: Tensor) -> None:
    if isinstance(slot, TableView) or isinstance(source, TableView):
        copy_rows(slot, source)
    else:
        slot.copy_(source)
