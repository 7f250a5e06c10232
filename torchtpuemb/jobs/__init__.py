"""Training runs that a `Job` proto describes.

Each package imports only those before it: `job` (what is declared), `data` (files to batches), `drafting`
(files to a job), `run` (training and its results) and `commands`.
"""
