"""Writes the run folder beside this file: one that stops early, and is interrupted in its second epoch.

It was run once, with the commit that added it. Never run it with later code.
"""

import os
import shutil
import signal
from pathlib import Path

from torchtpuemb.cli import main
from torchtpuemb.jobs.run.monitor import Monitor

JOB = """input { separator: ";" skip_rows: 1 missing: "?" }
label { column: "bought" classes: ["no", "yes"] weight_column: "spent" }
embedding { columns: "user" ids: KEYED rows: 40 dim: 4 }
embedding { columns: "city" rows: 20 dim: 4 }
perceptron { layers { size: 6 } }
dense_optimizer { learning_rate: 0.05 }
early_stopping {}
batch_size: 16 epochs: 3 holdout: 0.2
"""
DATA = ["--data", "../../format_1/jobs/sales.csv", "--device", "cpu"]


def stop_in_the_second_epoch(self, *arguments, original=Monitor.on_train_batch_end):
    if arguments[0].global_step == 12:
        signal.raise_signal(signal.SIGTERM)
    original(self, *arguments)


os.chdir(Path(__file__).parent)
Path("job.pbtxt").write_text(JOB)
assert main(["train", "job.pbtxt", *DATA, "--out", "unbroken"]) == 0
assert main(["predict", "unbroken", *DATA, "--out", "unbroken.csv"]) == 0
shutil.rmtree("unbroken")
Monitor.on_train_batch_end = stop_in_the_second_epoch
assert main(["train", "job.pbtxt", *DATA, "--out", "stopped"]) == 128 + signal.SIGTERM
assert main(["predict", "stopped", *DATA, "--out", "stopped.csv"]) == 0
shutil.rmtree("stopped/tensorboard")  # it is written anew from the checkpoint
