"""The names in a run's folder, for commands that need not import Lightning."""

JOB, CHECKPOINT, CURVES, METRICS = RUN_FILES = ("job.pbtxt", "checkpoint", "curves.png", "metrics.json")
