"""Large embedding tables for PyTorch on TPU."""

from torchtpuemb import _xla

_xla.stay_offline_without_tpu()
