"""The way from files to batches: a format gives chunks of columns, and a dataset featurizes them."""
