"""Lightning over several processes, with tables sharded between them."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from torchtpuemb import _torch
from torchtpuemb.lightning._checkpoints import ShardedCheckpoints
from torchtpuemb.lightning._plan_ahead import PlanAhead
from torchtpuemb.lightning._teardown import StaysOnDevice
from torchtpuemb.nn.distributed import distributed_data_parallel
from torchtpuemb.storage.view import exchange_of


class ProcessGroupStrategy(ShardedCheckpoints, DDPStrategy, StaysOnDevice):
    """`DDPStrategy`, but only the dense layers are replicated and averaged.

    Build the tables in `configure_model`, with `shard_over=torch.distributed.group.WORLD`.
    """

    strategy_name = "torchtpuemb_process_group"

    def model_to_device(self) -> None:
        super().model_to_device()
        # To validate, test or predict, Lightning builds no DDP wrapper but still broadcasts from rank 0.
        if self.model is not None:
            parameters = self.model.named_parameters(remove_duplicate=False)
            _torch.keep_from_ddp(self.model, [name for name, p in parameters if exchange_of(p).is_sharded])

    def process_dataloader(self, dataloader: object) -> object:
        if not isinstance(dataloader, PlanAhead):
            return dataloader
        # Lightning gives a `DistributedSampler` only to a bare `DataLoader`, so all ranks would read alike.
        batches = _torch.as_trainer_loads(self.lightning_module.trainer, dataloader.batches)
        return PlanAhead(batches, dataloader.prepare, dataloader.depth, threads=dataloader.threads)

    def _setup_model(self, model: nn.Module) -> Any:
        return distributed_data_parallel(
            model, device_ids=self.determine_ddp_device_ids(), **_torch.ddp_options(self)
        )

    def teardown(self) -> None:
        if self.lightning_module is not None:
            # A sharded table that has a gradient could not be moved afterwards.
            self.lightning_module.zero_grad()
        super().teardown()
