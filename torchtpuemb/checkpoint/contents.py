"""How saving and loading both see a model, an optimizer and the extra objects."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb.backends import exchange_over
from torchtpuemb.distributed.dtensors import spread_parameters
from torchtpuemb.distributed.team import Team
from torchtpuemb.optim.combined import Combined
from torchtpuemb.optim.optimizer import RuleOptimizer
from torchtpuemb.storage import view
from torchtpuemb.table import check_current, table_of
from torchtpuemb.transfer.catalog import tables_of, unwrapped_names


class Stateful(Protocol):
    """An object that can be saved as an `extra`."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


def is_table(value: object) -> bool:
    return isinstance(value, view.TableView) or (isinstance(value, Tensor) and table_of(value) is not None)


def team_of(model: nn.Module, extra: Mapping[str, Stateful]) -> Team:
    modules = [model, *(value for value in extra.values() if isinstance(value, nn.Module))]
    team = view.team_of(table.weight for module in modules for table in tables_of(module))
    dense = [one for module in modules for one in spread_parameters(module)]
    if dense and team.size == 1:
        team = exchange_over(dist.group.WORLD).team
    if other := next((size for one in dense if (size := one.device_mesh.size()) != team.size), None):
        raise ValueError(
            f"dense layers are spread over {other} ranks, but {team.size} hold the model between them; "
            "give both the same ranks"
        )
    return team


def check_arguments(optimizer: Optimizer | None, extra: Mapping[str, Stateful]) -> None:
    """Raise for an extra that has no state, or an optimizer that holds a table from before a move."""
    for given in (optimizer, *extra.values()):
        for group in given.param_groups if isinstance(given, Optimizer) else ():
            for parameter in group["params"]:
                check_current(parameter)
    for name, value in extra.items():
        if not (isinstance(name, str) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"extra maps names to objects with state_dict() and load_state_dict(), not {name!r} to "
                f"a {type(value).__name__}"
            )


def module_state(module: nn.Module) -> dict[str, Any]:
    """The module's `state_dict` as if nothing wrapped it, with the parameters themselves."""
    unwrapped = unwrapped_names(module)
    return {unwrapped(key): value for key, value in module.state_dict(keep_vars=True).items()}


def _algorithms(optimizer: Optimizer) -> Iterator[str]:
    if isinstance(optimizer, Combined):
        for member in optimizer.optimizers:
            yield from _algorithms(member)
    else:
        name = optimizer.rule.name if isinstance(optimizer, RuleOptimizer) else type(optimizer).__name__
        yield from [name] * len(optimizer.param_groups)


def trained(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each parameter of the optimizer, in order. Its `state_dict` knows them only by position."""
    unwrapped = unwrapped_names(model)
    names = {id(parameter): unwrapped(name) for name, parameter in model.named_parameters()}
    return [
        {
            "name": names.get(id(parameter)),
            "shape": list(parameter.shape),
            "group": number,
            "algorithm": algorithm,
        }
        for number, (group, algorithm) in enumerate(
            zip(optimizer.param_groups, _algorithms(optimizer), strict=True)
        )
        for parameter in group["params"]
    ]
