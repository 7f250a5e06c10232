"""`torchtpuemb train` on generated Criteo rows, beside the same DLRM on `nn.EmbeddingBag(sparse=True)`."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from harness import CRITEO_ROWS, draw_ids, heading, show, verdict
from torch import nn

import torchtpuemb as te
from torchtpuemb.jobs.data.dataset import Dataset
from torchtpuemb.jobs.job import building, checks

RECIPE = Path(__file__).parents[1] / "recipes" / "criteo_dlrm.pbtxt"
BATCH_SIZE = 2048


def write_log(path, rows):
    generator = np.random.default_rng(0)
    columns = [generator.random(rows) < 0.25, *generator.geometric(0.05, (13, rows))]
    columns = [pa.array(column.astype(np.int32)) for column in columns]
    for count in CRITEO_ROWS:
        count = min(count, 200_000)
        words = pa.array([f"{word:08x}" for word in generator.integers(2**32, size=count)])
        columns.append(words.take(draw_ids(generator, count, (rows,), 1.05)))
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns, names=list(map(str, range(40)))), path, options)


class TorchBags(nn.ModuleList):
    def forward(self, ids):
        self.vectors = [bag(column[:, None]) for bag, column in zip(self, ids, strict=True)]
        return self

    def concat(self):
        return torch.cat(self.vectors, 1)


def plain_loop(job, batches):
    """It is given its batches in memory, already hashed."""
    model = building.build_model(job, torch.device("cpu"))
    tables = [
        nn.EmbeddingBag.from_pretrained(weight.detach(), freeze=False, sparse=True)
        for weight in model.embeddings.parameters()
    ]
    del model.embeddings
    dense = torch.optim.Adam(model.parameters(), job.dense_optimizer.learning_rate)
    model.embeddings = TorchBags(tables)
    sparse = torch.optim.Adagrad(model.embeddings.parameters(), 0.05, initial_accumulator_value=1e-6)
    for labels, numeric, ids in batches:
        nn.functional.binary_cross_entropy_with_logits(model(numeric, ids)[:, 0], labels).backward()
        for optimizer in (dense, sparse):
            optimizer.step()
            optimizer.zero_grad()


def shuffled_batches(data):
    data.read_through(lambda rows: None, to_shuffle=True)
    return [batch for batch, _ in data.batches(epoch=0)]


def tensor(values):
    return torch.tensor(values.to_numpy())


def seconds(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def command(*words):
    """Its seconds from start to exit."""
    program = [sys.executable, "-m", "torchtpuemb", *words]
    return seconds(lambda: subprocess.run(program, check=True, capture_output=True))[0]


def on_other_files():
    heading("Commands with a drafted job (s)", "rows", "columns", "init", "train", "predict")
    generator, words = np.random.default_rng(0), pa.array([f"v{number}" for number in range(3000)])
    for rows, width in ((900, 3), (10_000, 50), (500_000, 2)):
        columns = {f"id{k}": words.take(generator.integers(len(words), size=rows)) for k in range(width)}
        columns |= {f"x{k}": generator.normal(size=rows).round(3) for k in range(width)}
        with tempfile.TemporaryDirectory() as name:
            data, job, run, out = (Path(name, file) for file in ("data.csv", "job.pbtxt", "run", "out.csv"))
            pyarrow.csv.write_csv(pa.table(columns | {"y": generator.integers(2, size=rows)}), data)
            show(
                rows,
                2 * width + 1,
                command("init", data, "--label", "y", "--out", job),
                command("train", job, "--data", data, "--device", "cpu", "--out", run),
                command("predict", run, "--data", data, "--out", out),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    with tempfile.TemporaryDirectory() as name:
        log, test, job_file = (Path(name, file) for file in ("log.tsv", "test.tsv", "job.pbtxt"))
        write_log(log, parser.parse_args().rows), write_log(test, BATCH_SIZE)
        job = checks.read_job(RECIPE)
        job.batch_size = BATCH_SIZE
        job.ClearField("holdout")
        te.proto.write(job_file, job)
        ours = command(
            "train", job_file, "--data", log, "--test", test, "--device", "cpu", "--out", Path(name, "run")
        )
        reading, featurized = seconds(lambda: shuffled_batches(Dataset(job, [log])))

    batches = [
        (tensor(labels), tensor(numeric.flatten()).view(len(labels), -1), list(map(tensor, ids)))
        for labels, numeric, *ids in (batch.columns for batch in featurized)
    ]
    theirs, _ = seconds(lambda: plain_loop(job, batches))
    print("\ntorchtpuemb train, from start to exit\n")
    verdict(f"the plain loop ({theirs:.3g} s) over the command ({ours:.3g} s)", theirs / ours, at_least=1)
    verdict(f"reading and hashing ({reading:.3g} s) over the command", reading / ours, at_most=0.25)
    on_other_files()


if __name__ == "__main__":
    main()
