"""Several optimizers behind one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpuemb.optim.optimizer import Group, RowOptimizer, RuleOptimizer


class Combined(RowOptimizer):
    """Several optimizers as one, whose `param_groups` and `state` are theirs."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        if not optimizers:
            raise ValueError("the model has nothing to train")
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        super().__init__([{"params": group["params"]} for group in groups], {})
        self.optimizers = list(optimizers)
        # Schedulers look here to see which settings every group has.
        self.defaults = {
            k: v for k, v in optimizers[0].defaults.items() if all(k in o.defaults for o in optimizers)
        }
        self._join()

    def _join(self) -> None:
        self.param_groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        states = [item for optimizer in self.optimizers for item in optimizer.state.items()]
        self.state.update(states)
        for optimizer in self.optimizers:
            optimizer.state = self.state

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizers": self.optimizers}

    def add_param_group(self, param_group: Group) -> None:
        if hasattr(self, "optimizers"):
            raise TypeError(
                "a new group would have no algorithm; build the optimizer again with te.optim.for_model"
            )
        super().add_param_group(param_group)

    def _update(self) -> None:
        for optimizer in self.optimizers:
            if isinstance(optimizer, RowOptimizer):
                optimizer._update()
            else:
                optimizer.step()

    def relink(self) -> None:
        for optimizer in self.optimizers:
            if isinstance(optimizer, RowOptimizer):
                optimizer.relink()

    def owner_of(self, parameter: Tensor) -> tuple[torch.optim.Optimizer, Group]:
        _, group = super().owner_of(parameter)
        return next(o for o in self.optimizers if any(own is group for own in o.param_groups)), group

    def slots(self, parameter: Tensor) -> dict[str, Tensor]:
        """The slots of `parameter` by name. They are not copies."""
        owner, _ = self.owner_of(parameter)
        if not isinstance(owner, RuleOptimizer):
            raise TypeError(
                f"that parameter is trained by {type(owner).__name__}, which keeps its own `state`"
            )
        return owner.slots(parameter)

    def set_step(self, count: int, params: Iterable[Tensor] | None = None) -> None:
        """`RuleOptimizer.set_step`, for the parameters that optimizers of `te.optim` train."""
        for parameter in (
            [p for group in self.param_groups for p in group["params"]] if params is None else params
        ):
            if isinstance(owner := self.owner_of(parameter)[0], RuleOptimizer):
                owner.set_step(count, [parameter])

    def _shares(self, state_dict: dict[str, Any]) -> Iterator[tuple[torch.optim.Optimizer, dict[str, Any]]]:
        remaining = iter(state_dict["param_groups"])
        for optimizer in self.optimizers:
            groups = [next(remaining) for _ in optimizer.param_groups]
            keys = {key for group in groups for key in group["params"]}
            yield (
                optimizer,
                {
                    "param_groups": groups,
                    "state": {k: v for k, v in state_dict["state"].items() if k in keys},
                },
            )

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().check_state_dict(state_dict)
        for optimizer, share in self._shares(state_dict):
            if isinstance(optimizer, RowOptimizer):
                optimizer.check_state_dict(share)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.check_state_dict(state_dict)
        for optimizer, share in self._shares(state_dict):
            optimizer.load_state_dict(share)
        self.state.clear()
        self._join()
