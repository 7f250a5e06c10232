"""What can be shown of the CUDA back end without a GPU."""

from unittest.mock import Mock

import torch

from torchtpuemb.backends.tensor.backend import CudaBackend


def test_a_batch_is_sent_from_pinned_memory_without_blocking():
    gpu, batch = torch.device("cuda", 0), Mock(is_cpu=True)
    CudaBackend(gpu).send(batch)
    batch.pin_memory.return_value.to.assert_called_once_with(gpu, non_blocking=True)
