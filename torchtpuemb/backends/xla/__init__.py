"""The back end of torch_xla: a TPU, or XLA's CPU device."""
