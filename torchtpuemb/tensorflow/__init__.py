"""TensorFlow's checkpoints, and its ops that load and retrieve tables."""
