"""Checkpoints of a whole model and optimizer, and import from TensorFlow's."""

from torchtpuemb.state.restoring import load
from torchtpuemb.state.saving import save
from torchtpuemb.state.tensorflow_import import Imported, import_tensorflow

__all__ = ["Imported", "import_tensorflow", "load", "save"]
