"""Copies of a trained model that run without this library."""

from torchtpuemb.serving.saving import save

__all__ = ["save"]
