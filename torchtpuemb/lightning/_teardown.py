"""The end of a run, where Lightning moves the model and the optimizers' state to the CPU."""

from collections.abc import Iterable, Mapping

from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtpuemb.optim.optimizer import RowOptimizer


class StaysOnDevice(Strategy):
    """A strategy that leaves the model where it was trained: the host may have no room for its tables.

    List it last among the bases, so that it replaces only the part of the teardown that moves the model.
    """

    def teardown(self) -> None:
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()


def follow_move(optimizers: Iterable[Optimizer], before: Mapping[str, Tensor], module: nn.Module) -> None:
    """Give the optimizers the parameters that a move of `module` has put in the place of those `before`."""
    moved = {before[name]: now for name, now in module.named_parameters() if before.get(name, now) is not now}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(parameter, parameter) for parameter in group["params"]]
        for old in moved.keys() & optimizer.state.keys():
            optimizer.state[moved[old]] = optimizer.state.pop(old)
        if isinstance(optimizer, RowOptimizer):
            optimizer.relink()
