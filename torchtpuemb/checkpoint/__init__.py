"""Checkpoints of a whole model and optimizer, and import from TensorFlow's."""

from torchtpuemb.checkpoint.fit import Loaded
from torchtpuemb.checkpoint.restoring import load
from torchtpuemb.checkpoint.saving import save
from torchtpuemb.tensorflow.importing import Imported, import_tensorflow

__all__ = ["Imported", "Loaded", "import_tensorflow", "load", "save"]
