"""Writes the run folders beside this file. It was run once, with commit ca46169 on the path.

Never run it with later code: the folders stand for what users have stored.
"""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
from torchtpuemb.jobs.monitor import Monitor

from torchtpuemb.cli import main

JOBS = {
    "classifier": """input { separator: ";" skip_rows: 1 missing: "?" }
label { column: "bought" classes: ["no", "yes"] }
numeric { columns: "price" log: true center: 3 scale: 1.5 }
embedding { columns: "city" crosses { columns: ["city", "user"] } rows: 50 dim: 4 }
embedding { columns: "user" ids: KEYED rows: 40 dim: 4 }
embedding { columns: "tags" bags: true rows: 30 dim: 4 }
embedding { columns: "price" ids: BUCKETS boundaries: [10, 30] dim: 4 }
dcn_v2 { cross_layers: 1 rank: 2 layers { size: 6 } }
dense_optimizer { learning_rate: 0.02 }
batch_size: 16 epochs: 3
""",
    "regression": """input { separator: ";" skip_rows: 1 missing: "?" }
label { column: "spent" regression: true }
numeric { columns: "price" center: 30 scale: 30 }
embedding { columns: "city" rows: 50 dim: 4 }
perceptron { layers { size: 6 } }
dense_optimizer { learning_rate: 0.1 }
batch_size: 16 epochs: 3
""",
    "stopped": """input { separator: ";" skip_rows: 1 missing: "?" }
label { column: "spent" regression: true }
numeric { columns: "price" center: 30 scale: 30 }
embedding { columns: "user" ids: KEYED rows: 40 dim: 4 }
perceptron { layers { size: 6 dropout: 0.1 } }
dense_optimizer { learning_rate: 0.05 }
batch_size: 16 epochs: 2 shuffle_rows: 40 holdout: 0.2
""",
}


def write_rows():
    random = np.random.default_rng(0)
    lines = ["Sales", "bought;spent;price;user;city;tags"]
    for _ in range(160):
        user, price = random.integers(30), round(random.lognormal(3, 1), 2)
        city = random.choice(["Zürich", "New York", "7.0", "?"])
        tags = "|".join(f"t{tag}" for tag in random.integers(9, size=random.integers(4)))
        spent = round(50 + price + 5 * (user % 3) + random.normal(), 1)
        shown = "NA" if user == 7 else price
        lines.append(f"{'yes' if user % 2 else 'no'};{spent};{shown};{2**63 + int(user)};{city};{tags}")
    Path("sales.csv").write_text("\n".join([*lines, ""]), encoding="utf-8")


def train(name, out, *more):
    return main(["train", f"{name}.pbtxt", "--data", "sales.csv", "--device", "cpu", "--out", out, *more])


def predict(run, out):
    assert main(["predict", run, "--data", "sales.csv", "--device", "cpu", "--out", out]) == 0


def stop_after_three_steps(self, *arguments, original=Monitor.on_train_batch_end):
    if arguments[0].global_step == 3:
        signal.raise_signal(signal.SIGTERM)
    original(self, *arguments)


os.chdir(Path(__file__).parent)
write_rows()
for name, text in JOBS.items():
    Path(f"{name}.pbtxt").write_text(text)
for name in ("classifier", "regression"):
    assert train(name, name) == 0
    predict(name, f"{name}.csv")
    Path(name, "curves.png").unlink()  # larger than all the rest, and never read
assert train("stopped", "unbroken") == 0
predict("unbroken", "unbroken.csv")
shutil.rmtree("unbroken")
Monitor.on_train_batch_end = stop_after_three_steps
assert train("stopped", "stopped") == 128 + signal.SIGTERM
predict("stopped", "stopped.csv")
