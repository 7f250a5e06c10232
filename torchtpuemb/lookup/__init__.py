"""From a batch of ids to vectors. `pipeline.look_up` is the whole of it, and the rest are its stages."""
