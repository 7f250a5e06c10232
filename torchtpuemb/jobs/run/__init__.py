"""A run: one job trained on some files, the folder that holds it, and what is done with it later."""
