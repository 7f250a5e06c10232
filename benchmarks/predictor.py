"""What a `Predictor` adds to its model, for raw rows in Criteo's shape. It needs pandas."""

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet
import torch
from harness import heading, show, verdict

from torchtpuemb import cli
from torchtpuemb.jobs import Predictor
from torchtpuemb.jobs.data.featurizer import Featurizer
from torchtpuemb.jobs.data.in_memory import RowReader
from torchtpuemb.jobs.data.tensors import as_ids, as_tensor
from torchtpuemb.jobs.run.stored import StoredRun

RECIPE = Path(__file__).parents[1] / "recipes" / "criteo_dlrm.pbtxt"
ROWS, REQUESTS, TURNS = 2000, 30, 8
FORMS = {
    "dict of lists": pa.Table.to_pydict,
    "Arrow table": lambda table: table,
    "DataFrame": pa.Table.to_pandas,
}


def click_log():
    """As in Criteo's, about a fifth of the numbers and a tenth of the ids are missing."""
    random = np.random.default_rng(0)
    columns = {"label": random.integers(2, size=ROWS)}
    for number in range(1, 14):
        columns[f"I{number}"] = pa.array(random.geometric(0.05, ROWS), mask=random.random(ROWS) < 0.2)
    for number in range(1, 27):
        ids = [f"{value:08x}" for value in random.integers(2**32, size=ROWS)]
        columns[f"C{number}"] = pa.array(ids, mask=random.random(ROWS) < 0.1)
    return pa.table(columns)


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert cli.main(list(map(str, words))) == 0


def tensors(job, rows):
    featurizer = Featurizer(job, labelled=False)
    numeric, features = featurizer.inputs(next(RowReader(job).chunks(rows, ROWS)))
    return as_tensor(numeric, np.float32), as_ids(featurizer.features, features)


def milliseconds(contenders):
    """For each, the median over its requests of the best time. They take turns."""
    best = {name: [np.inf] * len(requests) for name, (_, requests) in contenders.items()}
    for _ in range(TURNS):
        for name, (function, requests) in contenders.items():
            for number, request in enumerate(requests):
                start = time.perf_counter()
                function(request)
                best[name][number] = min(best[name][number], time.perf_counter() - start)
    return {name: 1000 * statistics.median(times) for name, times in best.items()}


def main():
    table, added = click_log(), {}
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        data, run, exported = (Path(name, file) for file in ("clicks.parquet", "run", "model.pt2"))
        pyarrow.parquet.write_table(table, data)
        with torch.enable_grad():
            command("train", RECIPE, "--data", data, "--out", run, "--device", "cpu")
        command("export", run, "--out", exported)
        job, model = StoredRun(run).on_cpu()
        models = {"a run": (run, model), "an exported file": (exported, torch.export.load(exported).module())}
        heading(
            f"Milliseconds for a request, pandas {pandas.__version__}", "From", "Rows", "Model alone", *FORMS
        )
        for source, (path, model) in models.items():
            predictor = Predictor(path)
            for size, count in ((1, REQUESTS), (100, 5), (1000, 2)):
                requests = [table.slice(number * size, size) for number in range(count)]
                inputs = [tensors(job, request) for request in requests]
                found = milliseconds(
                    {"alone": (lambda pair, model=model: model(*pair), inputs)}
                    | {form: (predictor.predict, list(map(make, requests))) for form, make in FORMS.items()}
                )
                show(source, size, *found.values())
                if size == 1:
                    added |= {f"{source}, {form}": found[form] - found["alone"] for form in FORMS}
    print()
    for what, more in added.items():
        verdict(f"ms added to one row, from {what}", more, at_most=1)


if __name__ == "__main__":
    main()
