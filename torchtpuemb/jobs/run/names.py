"""The names in a run's folder, for commands that need not import Lightning."""

JOB, CHECKPOINT, CURVES, LOG, METRICS = RUN_FILES = (
    "job.pbtxt",
    "checkpoint",
    "curves.png",
    "metrics.csv",
    "metrics.json",
)
BEST, TENSORBOARD = "best", "tensorboard"  # which only some runs have
