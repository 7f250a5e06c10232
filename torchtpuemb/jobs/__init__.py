"""Training runs that a `Job` proto describes: reading files, building the model, and the commands."""
